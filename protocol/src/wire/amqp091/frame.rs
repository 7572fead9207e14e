//! Framing, and the content that follows a publish or a delivery.

use super::{Method, MethodId};
use crate::archive::{Cursor, put_long_with, put_short};
use crate::{Cause, Fault};

pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\0\0\x09\x01";
pub const HEARTBEAT_FRAME: &[u8; 8] = b"\x08\0\0\0\0\0\0\xce";
/// The header and end marker around each payload.
pub const FRAME_OVERHEAD: usize = 8;

const FRAME_END: u8 = 0xce;
const BASIC_CLASS: u16 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub kind: FrameKind,
    pub channel: u16,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame at the start of `input`, once all of it is there. A bad size is refused from the header alone.
    #[inline]
    pub fn parse(input: &'a [u8], frame_max: usize) -> Result<Option<Self>, Fault> {
        let Some((&[kind, c0, c1, s0, s1, s2, s3], rest)) = input.split_first_chunk() else { return Ok(None) };
        let kind = match kind {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 => FrameKind::Heartbeat,
            _ => return Err(Cause::FrameError.because(format!("unknown frame type {kind}"))),
        };
        let size = u32::from_be_bytes([s0, s1, s2, s3]) as usize;
        // Like RabbitMQ, this forgives clients that leave the overhead out of their count.
        if size > frame_max {
            return Err(Cause::FrameError.because(format!("a frame of {size} bytes exceeds frame_max {frame_max}")));
        }
        match rest.get(size) {
            None => Ok(None),
            Some(&FRAME_END) => Ok(Some(Self { kind, channel: u16::from_be_bytes([c0, c1]), payload: &rest[..size] })),
            Some(end) => Err(Cause::FrameError.because(format!("invalid frame end marker {end:#04x}"))),
        }
    }

    pub fn wire_len(&self) -> usize {
        self.payload.len() + FRAME_OVERHEAD
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ContentHeader<'a> {
    pub body_len: u64,
    pub properties: &'a [u8],
    /// See [`ORIGINALS_CAPABILITY`](super::ORIGINALS_CAPABILITY).
    pub is_original: bool,
}

impl<'a> ContentHeader<'a> {
    #[inline]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Fault> {
        let mut fields = Cursor(payload);
        let (class, weight, body_len) = (fields.u16()?, fields.u16()?, fields.u64()?);
        if class != BASIC_CLASS {
            return Err(Cause::UnexpectedFrame.because(format!("expected content of class 60, got class {class}")));
        }
        Ok(Self { body_len, properties: fields.0, is_original: weight == 1 })
    }
}

#[inline]
fn put_frame(out: &mut Vec<u8>, kind: FrameKind, channel: u16, fill: impl FnOnce(&mut Vec<u8>)) {
    let [high, low] = channel.to_be_bytes();
    out.extend_from_slice(&[kind as u8, high, low]);
    put_long_with(out, fill);
    out.push(FRAME_END);
}

pub fn put_method(out: &mut Vec<u8>, channel: u16, method: &Method) {
    put_frame(out, FrameKind::Method, channel, |out| method.write(out));
}

/// Writes `basic.deliver` without building a [`Method`].
#[inline]
pub fn put_deliver(
    out: &mut Vec<u8>,
    channel: u16,
    consumer: &[u8],
    tag: u64,
    redelivered: bool,
    [exchange, routing_key]: [&[u8]; 2],
) {
    put_frame(out, FrameKind::Method, channel, |out| {
        out.extend_from_slice(&MethodId::BASIC_DELIVER.to_bytes());
        put_short(out, consumer);
        out.extend_from_slice(&tag.to_be_bytes());
        out.push(redelivered.into());
        put_short(out, exchange);
        put_short(out, routing_key);
    });
}

/// Writes as many `link.events` as it takes to fit `frame_max`.
pub fn put_feed_events(out: &mut Vec<u8>, channel: u16, bytes: &[u8], frame_max: usize) {
    for part in bytes.chunks(frame_max - FRAME_OVERHEAD - 8) {
        put_frame(out, FrameKind::Method, channel, |out| {
            out.extend_from_slice(&MethodId::FEED_EVENTS.to_bytes());
            crate::archive::put_long(out, part);
        });
    }
}

/// The size of the frame that holds a message's properties, which cannot be split.
pub fn content_header_bytes(properties: &[u8]) -> usize {
    FRAME_OVERHEAD + 12 + properties.len()
}

/// Writes a content header, and the body in frames that fit `frame_max`.
#[inline]
pub fn put_content(out: &mut Vec<u8>, channel: u16, properties: &[u8], body: &[u8], frame_max: usize) {
    put_weighted_content(out, channel, (0, properties), body, frame_max);
}

#[inline]
pub(super) fn put_weighted_content(
    out: &mut Vec<u8>,
    channel: u16,
    (weight, properties): (u8, &[u8]),
    body: &[u8],
    frame_max: usize,
) {
    put_frame(out, FrameKind::Header, channel, |out| {
        out.extend_from_slice(&[0, BASIC_CLASS as u8, 0, weight]);
        out.extend_from_slice(&(body.len() as u64).to_be_bytes());
        out.extend_from_slice(properties);
    });
    for part in body.chunks(frame_max - FRAME_OVERHEAD) {
        put_frame(out, FrameKind::Body, channel, |out| out.extend_from_slice(part));
    }
}
