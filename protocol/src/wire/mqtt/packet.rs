//! Reading the packets that a client sends.

use super::properties::{
    OF_CONNECT, OF_PUBLISH, OF_WILL, PropertyList, property, read_binary, read_string, read_varint,
};
use super::{Failure, Reason};
use crate::archive::Cursor;
use crate::command::{RetainHandling, SubscriptionOptions};

/// The first byte of each kind of packet. A PUBLISH has flags of its own in the low half.
pub mod kind {
    pub const CONNECT: u8 = 0x10;
    pub const CONNACK: u8 = 0x20;
    pub const PUBLISH: u8 = 0x30;
    pub const PUBACK: u8 = 0x40;
    pub const PUBREC: u8 = 0x50;
    pub const PUBREL: u8 = 0x62;
    pub const PUBCOMP: u8 = 0x70;
    pub const SUBSCRIBE: u8 = 0x82;
    pub const SUBACK: u8 = 0x90;
    pub const UNSUBSCRIBE: u8 = 0xa2;
    pub const UNSUBACK: u8 = 0xb0;
    pub const PINGREQ: u8 = 0xc0;
    pub const PINGRESP: u8 = 0xd0;
    pub const DISCONNECT: u8 = 0xe0;
}

/// The limit on the filters of one packet, each of which becomes a command.
const FILTERS_MAX: usize = crate::limits::MQTT_SUBSCRIPTIONS_MAX;

/// A whole packet that has not been looked into.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub first: u8,
    pub fields: &'a [u8],
    pub wire_len: usize,
}

#[derive(Debug)]
pub struct Connect<'a> {
    pub is_clean: bool,
    pub keep_alive_seconds: u16,
    pub properties: PropertyList<'a>,
    pub client: &'a [u8],
    pub will: Option<Publish<'a>>,
    pub user: Option<&'a [u8]>,
    pub password: Option<&'a [u8]>,
}

#[derive(Clone, Copy, Debug)]
pub struct Publish<'a> {
    pub qos: u8,
    pub retain: bool,
    pub topic: &'a [u8],
    /// Zero at QoS 0.
    pub id: u16,
    pub properties: PropertyList<'a>,
    pub payload: &'a [u8],
}

/// What a client may send after its CONNECT.
#[derive(Debug)]
pub enum Packet<'a> {
    Publish(Publish<'a>),
    /// A PUBACK, a PUBREC, a PUBREL or a PUBCOMP.
    Ack {
        kind: u8,
        id: u16,
        reason: Reason,
    },
    Subscribe {
        id: u16,
        filters: Vec<(&'a [u8], SubscriptionOptions)>,
    },
    Unsubscribe {
        id: u16,
        filters: Vec<&'a [u8]>,
    },
    Ping,
    Disconnect {
        reason: Reason,
        expiry: Option<u32>,
    },
}

fn malformed<T>(text: &str) -> Result<T, Failure> {
    Err(Reason::MALFORMED.because(text))
}

fn read_id(input: &mut Cursor) -> Result<u16, Failure> {
    Some(input.u16()?).filter(|id| *id > 0).ok_or_else(|| Reason::PROTOCOL_ERROR.because("a packet id is zero"))
}

fn at_end<T>(input: Cursor, parsed: T) -> Result<T, Failure> {
    if input.0.is_empty() { Ok(parsed) } else { malformed("a packet has stray bytes at its end") }
}

/// Reads a reason code and properties, either of which may be left out at the end of a packet.
fn read_reason<'a>(input: &mut Cursor<'a>, version: u8, allowed: &[u8]) -> Result<(Reason, PropertyList<'a>), Failure> {
    let reason = if version < 5 { Reason::SUCCESS } else { input.u8().map_or(Reason::SUCCESS, Reason) };
    Ok((
        reason,
        if input.0.is_empty() { PropertyList::default() } else { PropertyList::read(input, version, allowed)? },
    ))
}

fn read_filters<'a, T>(
    input: &mut Cursor<'a>,
    read: impl Fn(&mut Cursor<'a>) -> Result<T, Failure>,
) -> Result<Vec<T>, Failure> {
    let mut filters = Vec::new();
    while filters.is_empty() || !input.0.is_empty() {
        if filters.len() == FILTERS_MAX {
            return Err(Reason::TOO_LARGE.because(format!("a packet has more than {FILTERS_MAX} filters")));
        }
        filters.push(read(input)?);
    }
    Ok(filters)
}

fn options_of(bits: u8, version: u8, id: Option<u32>) -> Result<SubscriptionOptions, Failure> {
    use RetainHandling::*;
    let (qos, handling) = (bits & 3, [Always, IfNew, Never].get(usize::from(bits >> 4)));
    let Some(&retain_handling) = handling.filter(|_| qos < 3 && (version == 5 || bits == qos)) else {
        return malformed("a subscription has options that do not exist");
    };
    Ok(SubscriptionOptions { qos, no_local: bits & 4 != 0, retain_as_published: bits & 8 != 0, retain_handling, id })
}

impl<'a> Frame<'a> {
    /// Returns the packet at the front of the input, once all of it is there.
    #[inline]
    pub fn parse(input: &'a [u8], bytes_max: usize) -> Result<Option<Self>, Failure> {
        let Some((&first, rest)) = input.split_first() else { return Ok(None) };
        let mut rest = Cursor(rest);
        let Some(length) = read_varint(&mut rest)? else { return Ok(None) };
        let wire_len = input.len() - rest.0.len() + length as usize;
        if wire_len > bytes_max {
            return Err(
                Reason::TOO_LARGE.because(format!("a packet has {wire_len} bytes, and the limit is {bytes_max}"))
            );
        }
        Ok(rest.0.get(..length as usize).map(|fields| Self { first, fields, wire_len }))
    }

    pub fn is_publish(&self) -> bool {
        self.first & 0xf0 == kind::PUBLISH
    }
}

impl<'a> Connect<'a> {
    /// Notes the version as soon as it is known, since a refusal has to be written in it.
    pub fn parse(frame: Frame<'a>, version: &mut u8) -> Result<Self, Failure> {
        let mut input = Cursor(frame.fields);
        // A bridge of Mosquitto's sets the top bit, and tries again without it when that is refused.
        *version = match (read_string(&mut input)?, input.u8()?) {
            (b"MQIsdp", level @ 3) | (b"MQTT", level @ (4 | 5)) => level,
            (b"MQIsdp" | b"MQTT", level) => {
                return Err(Reason::UNSUPPORTED_VERSION.because(format!("there is no MQTT of level {level}")));
            }
            _ => return malformed("the protocol's name is not MQTT"),
        };
        let (flags, keep_alive_seconds) = (input.u8()?, input.u16()?);
        let has = |bit: u8| flags & 1 << bit != 0;
        let (qos, retain) = (flags >> 3 & 3, has(5));
        if has(0) || qos == 3 || !has(2) && (qos > 0 || retain) || *version < 5 && has(6) && !has(7) {
            return malformed("a CONNECT has flags that do not go together");
        }
        let (properties, client) = (PropertyList::read(&mut input, *version, OF_CONNECT)?, read_string(&mut input)?);
        let mut read_will = || -> Result<_, Failure> {
            let (properties, topic) = (PropertyList::read(&mut input, *version, OF_WILL)?, read_string(&mut input)?);
            Ok(Publish { qos, retain, topic, id: 0, properties, payload: read_binary(&mut input)? })
        };
        let will = has(2).then(&mut read_will).transpose()?;
        let user = has(7).then(|| read_string(&mut input)).transpose()?;
        let password = has(6).then(|| read_binary(&mut input)).transpose()?;
        at_end(input, Self { is_clean: has(1), keep_alive_seconds, properties, client, will, user, password })
    }
}

impl<'a> Packet<'a> {
    #[inline]
    pub fn parse(frame: Frame<'a>, version: u8) -> Result<Self, Failure> {
        let mut input = Cursor(frame.fields);
        if frame.is_publish() {
            let (qos, topic) = (frame.first >> 1 & 3, read_string(&mut input)?);
            let id = match qos {
                0 => 0,
                1 | 2 => read_id(&mut input)?,
                _ => return malformed("there is no QoS 3"),
            };
            let (properties, retain) = (PropertyList::read(&mut input, version, OF_PUBLISH)?, frame.first & 1 != 0);
            return Ok(Self::Publish(Publish { qos, retain, topic, id, properties, payload: input.0 }));
        }
        // MQTT 3.1 marks every packet that it sends again, and not only a PUBLISH.
        let packet = match if version == 3 { frame.first & !8 } else { frame.first } {
            kind @ (kind::PUBACK | kind::PUBREC | kind::PUBREL | kind::PUBCOMP) => {
                let id = read_id(&mut input)?;
                Self::Ack { kind, id, reason: read_reason(&mut input, version, &[property::REASON_STRING])?.0 }
            }
            kind::SUBSCRIBE => {
                let id = read_id(&mut input)?;
                let properties = PropertyList::read(&mut input, version, &[property::SUBSCRIPTION_ID])?;
                let own_id = properties.number(property::SUBSCRIPTION_ID);
                let read = |it: &mut Cursor<'a>| Ok((read_string(it)?, options_of(it.u8()?, version, own_id)?));
                Self::Subscribe { id, filters: read_filters(&mut input, read)? }
            }
            kind::UNSUBSCRIBE => {
                let id = read_id(&mut input)?;
                PropertyList::read(&mut input, version, &[])?;
                Self::Unsubscribe { id, filters: read_filters(&mut input, read_string)? }
            }
            kind::PINGREQ => Self::Ping,
            kind::DISCONNECT => {
                let allowed = [property::SESSION_EXPIRY, property::REASON_STRING];
                let (reason, properties) = read_reason(&mut input, version, &allowed)?;
                Self::Disconnect { reason, expiry: properties.number(property::SESSION_EXPIRY) }
            }
            first => {
                return Err(
                    Reason::PROTOCOL_ERROR.because(format!("a packet that begins {first:#04x} has no place here"))
                );
            }
        };
        at_end(input, packet)
    }
}
