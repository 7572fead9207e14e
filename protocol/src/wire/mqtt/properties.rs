//! The fields of a packet, and the properties of MQTT 5.

use super::{Failure, Reason};
use crate::archive::Cursor;
use crate::limits::SECTION_BYTES_MAX;

/// The identifiers of the properties.
pub mod property {
    pub const PAYLOAD_FORMAT: u8 = 0x01;
    pub const MESSAGE_EXPIRY: u8 = 0x02;
    pub const CONTENT_TYPE: u8 = 0x03;
    pub const RESPONSE_TOPIC: u8 = 0x08;
    pub const CORRELATION_DATA: u8 = 0x09;
    pub const SUBSCRIPTION_ID: u8 = 0x0b;
    pub const SESSION_EXPIRY: u8 = 0x11;
    pub const ASSIGNED_CLIENT_ID: u8 = 0x12;
    pub const AUTHENTICATION_METHOD: u8 = 0x15;
    pub const AUTHENTICATION_DATA: u8 = 0x16;
    pub const REQUEST_PROBLEM_INFORMATION: u8 = 0x17;
    pub const WILL_DELAY: u8 = 0x18;
    pub const REQUEST_RESPONSE_INFORMATION: u8 = 0x19;
    pub const REASON_STRING: u8 = 0x1f;
    pub const RECEIVE_MAXIMUM: u8 = 0x21;
    pub const TOPIC_ALIAS_MAXIMUM: u8 = 0x22;
    pub const TOPIC_ALIAS: u8 = 0x23;
    pub const USER_PROPERTY: u8 = 0x26;
    pub const MAXIMUM_PACKET_SIZE: u8 = 0x27;
}

use property::*;

/// The properties that a client may give each kind of packet, beside user properties.
pub(super) const OF_CONNECT: &[u8] = &[
    SESSION_EXPIRY,
    AUTHENTICATION_METHOD,
    AUTHENTICATION_DATA,
    REQUEST_PROBLEM_INFORMATION,
    REQUEST_RESPONSE_INFORMATION,
    RECEIVE_MAXIMUM,
    TOPIC_ALIAS_MAXIMUM,
    MAXIMUM_PACKET_SIZE,
];
pub(super) const OF_WILL: &[u8] =
    &[PAYLOAD_FORMAT, MESSAGE_EXPIRY, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA, WILL_DELAY];
pub(super) const OF_PUBLISH: &[u8] =
    &[PAYLOAD_FORMAT, MESSAGE_EXPIRY, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA, TOPIC_ALIAS];

/// Reads a number of up to four bytes with seven bits in each. Returns `None` if the input ends within it.
#[inline]
pub(super) fn read_varint(input: &mut Cursor) -> Result<Option<u32>, Failure> {
    let mut number = 0;
    for shift in [0, 7, 14, 21] {
        let Ok(byte) = input.u8() else { return Ok(None) };
        number |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(Some(number));
        }
    }
    Err(Reason::MALFORMED.because("a length has more than four bytes"))
}

fn read_whole_varint(input: &mut Cursor) -> Result<u32, Failure> {
    read_varint(input)?.ok_or_else(|| Reason::MALFORMED.because("a packet ends in the middle of a length"))
}

#[inline]
pub(super) fn read_binary<'a>(input: &mut Cursor<'a>) -> Result<&'a [u8], Failure> {
    let length = input.u16()?;
    Ok(input.take(length.into())?)
}

/// Whether the bytes can be sent as a string.
pub(super) fn is_string(bytes: &[u8]) -> bool {
    bytes.len() <= u16::MAX.into() && !bytes.contains(&0) && str::from_utf8(bytes).is_ok()
}

#[inline]
pub(super) fn read_string<'a>(input: &mut Cursor<'a>) -> Result<&'a [u8], Failure> {
    let not_text = || Reason::MALFORMED.because("a string is not UTF-8, or has a zero byte");
    Some(read_binary(input)?).filter(|bytes| is_string(bytes)).ok_or_else(not_text)
}

#[derive(Clone, Copy, Debug)]
pub enum PropertyValue<'a> {
    Number(u32),
    Bytes(&'a [u8]),
    Pair(&'a [u8], &'a [u8]),
}

/// The properties of a packet, which have been checked.
#[derive(Clone, Copy, Debug, Default)]
pub struct PropertyList<'a>(&'a [u8]);

fn read_property<'a>(input: &mut Cursor<'a>) -> Result<(u8, PropertyValue<'a>), Failure> {
    use PropertyValue::*;
    let id = input.u8()?;
    let value = match id {
        PAYLOAD_FORMAT | REQUEST_PROBLEM_INFORMATION | REQUEST_RESPONSE_INFORMATION => Number(input.u8()?.into()),
        RECEIVE_MAXIMUM | TOPIC_ALIAS_MAXIMUM | TOPIC_ALIAS => Number(input.u16()?.into()),
        MESSAGE_EXPIRY | SESSION_EXPIRY | WILL_DELAY | MAXIMUM_PACKET_SIZE => Number(input.u32()?),
        SUBSCRIPTION_ID => Number(read_whole_varint(input)?),
        CONTENT_TYPE | RESPONSE_TOPIC | AUTHENTICATION_METHOD | REASON_STRING => Bytes(read_string(input)?),
        CORRELATION_DATA | AUTHENTICATION_DATA => Bytes(read_binary(input)?),
        USER_PROPERTY => Pair(read_string(input)?, read_string(input)?),
        _ => return Err(Reason::MALFORMED.because(format!("a client has no property {id:#04x}"))),
    };
    match (id, value) {
        (PAYLOAD_FORMAT | REQUEST_PROBLEM_INFORMATION | REQUEST_RESPONSE_INFORMATION, Number(2..))
        | (RECEIVE_MAXIMUM | MAXIMUM_PACKET_SIZE | SUBSCRIPTION_ID, Number(0)) => {
            Err(Reason::PROTOCOL_ERROR.because(format!("property {id:#04x} has a value that is not allowed")))
        }
        _ => Ok((id, value)),
    }
}

impl<'a> PropertyList<'a> {
    /// Takes the properties, of which there are none before MQTT 5.
    #[inline]
    pub(super) fn read(input: &mut Cursor<'a>, version: u8, allowed: &[u8]) -> Result<Self, Failure> {
        let length = if version < 5 { 0 } else { read_whole_varint(input)? as usize };
        if length > SECTION_BYTES_MAX {
            return Err(Reason::TOO_LARGE.because(format!("a packet's properties have over {SECTION_BYTES_MAX} bytes")));
        }
        let (list, mut seen) = (input.take(length)?, 0u64);
        let mut rest = Cursor(list);
        while !rest.0.is_empty() {
            let (id, _) = read_property(&mut rest)?;
            if id != USER_PROPERTY && (!allowed.contains(&id) || seen & 1 << id != 0) {
                return Err(Reason::PROTOCOL_ERROR.because(format!("property {id:#04x} is repeated or out of place")));
            }
            seen |= 1 << id;
        }
        Ok(Self(list))
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = (u8, PropertyValue<'a>)> {
        let mut rest = Cursor(self.0);
        std::iter::from_fn(move || (!rest.0.is_empty()).then(|| read_property(&mut rest).ok())?)
    }

    #[inline]
    pub fn number(self, wanted: u8) -> Option<u32> {
        let (_, PropertyValue::Number(number)) = self.iter().find(|(id, _)| *id == wanted)? else { return None };
        Some(number)
    }

    pub fn has(self, wanted: u8) -> bool {
        self.iter().any(|(id, _)| id == wanted)
    }
}
