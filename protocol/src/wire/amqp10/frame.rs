//! Frames, each with a performative and perhaps a part of a message.

use super::{Condition, Descriptor, Failure, Value, Writer};
use crate::archive::{Cursor, Malformed};

pub const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\x00\x00";
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";
pub const EMPTY_FRAME: &[u8; 8] = b"\x00\x00\x00\x08\x02\x00\x00\x00";

/// The frame size that every peer has to accept.
pub const FRAME_BYTES_MIN: u32 = 512;

const HEADER_LEN: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub is_sasl: bool,
    pub channel: u16,
    /// Empty for a heartbeat.
    pub body: &'a [u8],
    pub wire_len: usize,
}

impl<'a> Frame<'a> {
    /// The frame at the start of `input`, once all of it is there.
    #[inline]
    pub fn parse(input: &'a [u8], bytes_max: u32) -> Result<Option<Self>, Failure> {
        let Some(&[a, b, c, d, words, kind, high, low]) = input.first_chunk() else { return Ok(None) };
        let (size, offset) = (u32::from_be_bytes([a, b, c, d]), usize::from(words) * 4);
        if size > bytes_max {
            let cause = format!("a frame of {size} bytes is larger than the max-frame-size of {bytes_max}");
            return Err(Condition::FRAMING_ERROR.because(cause));
        }
        let wire_len = size as usize;
        if !(HEADER_LEN..=wire_len).contains(&offset) || kind > 1 {
            return Err(Condition::FRAMING_ERROR.because("a frame's header is malformed"));
        }
        let channel = u16::from_be_bytes([high, low]);
        Ok(input.get(offset..wire_len).map(|body| Self { is_sasl: kind == 1, channel, body, wire_len }))
    }

    /// The frame's performative, and the payload behind it.
    #[inline]
    pub fn split(&self) -> Result<(Descriptor, Value<'a>, &'a [u8]), Malformed> {
        let mut input = Cursor(self.body);
        let value = Value::read(&mut input)?;
        let descriptor = value.descriptor().ok_or(Malformed("frame: unknown performative"))?;
        // Nothing of a transfer is passed on, or read beyond its fields.
        if descriptor != Descriptor::Transfer {
            value.check()?;
        }
        Ok((descriptor, value, input.0))
    }
}

pub fn put_frame(out: &mut Vec<u8>, channel: u16, descriptor: Descriptor, fill: impl FnOnce(&mut Writer)) {
    put_frame_with(out, channel, descriptor, fill, []);
}

#[inline]
pub fn put_frame_with<const N: usize>(
    out: &mut Vec<u8>,
    channel: u16,
    descriptor: Descriptor,
    fill: impl FnOnce(&mut Writer),
    payload: [&[u8]; N],
) {
    let (start, [high, low]) = (out.len(), channel.to_be_bytes());
    out.extend_from_slice(&[0, 0, 0, 0, 2, (descriptor >= Descriptor::SaslMechanisms).into(), high, low]);
    Writer::new(out).describe(descriptor).list(fill);
    for part in payload {
        out.extend_from_slice(part);
    }
    let size = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
}
