//! What a client sends.

use super::frame::{Fields, Frame};
use super::{RESPONSE, key::*, syntax_error};
use crate::archive::Malformed;
use crate::log::Payload;
use crate::reading::Start;
use crate::{Cause, Fault};

pub type Pairs<'a> = Vec<(&'a [u8], &'a [u8])>;

#[derive(Clone, Debug)]
pub enum Command<'a> {
    PeerProperties(Pairs<'a>),
    SaslHandshake,
    SaslAuthenticate {
        mechanism: &'a [u8],
        response: &'a [u8],
    },
    Tune {
        frame_max: u32,
        heartbeat_seconds: u32,
    },
    Open(&'a [u8]),
    CommandVersions,
    Heartbeat,
    Close,
    /// The answer to the broker's close.
    Closed,
    DeclarePublisher {
        publisher: u8,
        name: &'a [u8],
        stream: &'a [u8],
    },
    DeletePublisher(u8),
    Publish {
        publisher: u8,
        payloads: Published<'a>,
    },
    QuerySequence {
        name: &'a [u8],
        stream: &'a [u8],
    },
    Subscribe {
        subscription: u8,
        stream: &'a [u8],
        start: Start,
        credit: u16,
        properties: Pairs<'a>,
    },
    Unsubscribe(u8),
    Credit {
        subscription: u8,
        credit: u16,
    },
    /// The answer to a consumer update, with where the reader wants to start if it says so.
    ConsumerUpdated(Option<Start>),
    StoreOffset {
        name: &'a [u8],
        stream: &'a [u8],
        offset: u64,
    },
    QueryOffset {
        name: &'a [u8],
        stream: &'a [u8],
    },
    Create {
        stream: &'a [u8],
        arguments: Pairs<'a>,
    },
    Delete(&'a [u8]),
    Metadata(Vec<&'a [u8]>),
    StreamStats(&'a [u8]),
    CreateSuperStream {
        name: &'a [u8],
        partitions: Vec<&'a [u8]>,
        keys: Vec<&'a [u8]>,
        arguments: Pairs<'a>,
    },
    DeleteSuperStream(&'a [u8]),
    Partitions(&'a [u8]),
    Route {
        key: &'a [u8],
        super_stream: &'a [u8],
    },
}

/// The payloads of a publish, each with its publishing id and its filter value.
#[derive(Clone, Debug)]
pub struct Published<'a> {
    fields: Fields<'a>,
    has_filters: bool,
}

impl<'a> Command<'a> {
    /// Returns the command with its correlation id, which is zero if it has none.
    pub fn parse(Frame { key, version, fields }: Frame<'a>) -> Result<(u32, Self), Fault> {
        let unknown = || Cause::CommandInvalid.because(format!("there is no command {key:#06x} in version {version}"));
        Self::read_with_id(key, version, &mut { fields }).map_err(syntax_error)?.ok_or_else(unknown)
    }

    fn read_with_id(key: u16, version: u16, input: &mut Fields<'a>) -> Result<Option<(u32, Self)>, Malformed> {
        let has_id = !matches!(key & !RESPONSE, PUBLISH | CREDIT | STORE_OFFSET | TUNE | HEARTBEAT);
        let id = if has_id { input.0.u32()? } else { 0 };
        let command = match (key, version) {
            (PUBLISH, 1 | 2) => {
                let (publisher, _count) = (input.0.u8()?, input.0.u32()?);
                Some(Self::Publish { publisher, payloads: Published { fields: *input, has_filters: version == 2 } })
            }
            (_, 1) => Self::read(key, input)?,
            _ => None,
        };
        Ok(command.map(|command| (id, command)))
    }

    fn read(key: u16, input: &mut Fields<'a>) -> Result<Option<Self>, Malformed> {
        let pairs = |input: &mut Fields<'a>| input.array(|it| Ok((it.string()?, it.string()?)));
        Ok(Some(match (key & !RESPONSE, key & RESPONSE != 0) {
            // Some clients send their tune as a response.
            (TUNE, _) => Self::Tune { frame_max: input.0.u32()?, heartbeat_seconds: input.0.u32()? },
            (CLOSE, true) => Self::Closed,
            (CONSUMER_UPDATE, true) => Self::ConsumerUpdated(input.0.u16().and_then(|_| read_start(input))?),
            (_, true) => return Ok(None),
            (PEER_PROPERTIES, _) => Self::PeerProperties(pairs(input)?),
            (SASL_HANDSHAKE, _) => Self::SaslHandshake,
            (SASL_AUTHENTICATE, _) => Self::SaslAuthenticate { mechanism: input.string()?, response: input.bytes()? },
            (OPEN, _) => Self::Open(input.string()?),
            (COMMAND_VERSIONS, _) => Self::CommandVersions,
            (HEARTBEAT, _) => Self::Heartbeat,
            (CLOSE, _) => Self::Close,
            (DECLARE_PUBLISHER, _) => {
                Self::DeclarePublisher { publisher: input.0.u8()?, name: input.string()?, stream: input.string()? }
            }
            (DELETE_PUBLISHER, _) => Self::DeletePublisher(input.0.u8()?),
            (QUERY_SEQUENCE, _) => Self::QuerySequence { name: input.string()?, stream: input.string()? },
            (SUBSCRIBE, _) => Self::Subscribe {
                subscription: input.0.u8()?,
                stream: input.string()?,
                start: read_start(input)?.unwrap_or_default(),
                credit: input.0.u16()?,
                properties: if input.0.0.is_empty() { Vec::new() } else { pairs(input)? },
            },
            (UNSUBSCRIBE, _) => Self::Unsubscribe(input.0.u8()?),
            (CREDIT, _) => Self::Credit { subscription: input.0.u8()?, credit: input.0.u16()? },
            (STORE_OFFSET, _) => {
                Self::StoreOffset { name: input.string()?, stream: input.string()?, offset: input.0.u64()? }
            }
            (QUERY_OFFSET, _) => Self::QueryOffset { name: input.string()?, stream: input.string()? },
            (CREATE, _) => Self::Create { stream: input.string()?, arguments: pairs(input)? },
            (DELETE, _) => Self::Delete(input.string()?),
            (METADATA, _) => Self::Metadata(input.array(Fields::string)?),
            (STREAM_STATS, _) => Self::StreamStats(input.string()?),
            (CREATE_SUPER_STREAM, _) => Self::CreateSuperStream {
                name: input.string()?,
                partitions: input.array(Fields::string)?,
                keys: input.array(Fields::string)?,
                arguments: pairs(input)?,
            },
            (DELETE_SUPER_STREAM, _) => Self::DeleteSuperStream(input.string()?),
            (PARTITIONS, _) => Self::Partitions(input.string()?),
            (ROUTE, _) => Self::Route { key: input.string()?, super_stream: input.string()? },
            _ => return Ok(None),
        }))
    }
}

fn read_start(input: &mut Fields) -> Result<Option<Start>, Malformed> {
    Ok(Some(match input.0.u16()? {
        0 => return Ok(None),
        1 => Start::First,
        2 => Start::Last,
        3 => Start::Next,
        4 => Start::Offset(input.0.u64()?),
        5 => Start::Time((input.0.u64()? as i64).max(0) as u64),
        _ => return Err(Malformed("offset: unknown type")),
    }))
}

/// A payload's publishing id, its filter value, and itself.
type PublishedPayload<'a> = (u64, &'a [u8], Payload<'a>);

impl<'a> Published<'a> {
    pub fn check(mut self) -> Result<(), Malformed> {
        while self.read()?.is_some() {}
        Ok(())
    }

    /// Returns the next payload, if there is one.
    #[inline]
    pub fn read(&mut self) -> Result<Option<PublishedPayload<'a>>, Malformed> {
        if self.fields.0.0.is_empty() {
            return Ok(None);
        }
        let (id, filter) = (self.fields.0.u64()?, if self.has_filters { self.fields.string()? } else { &[] });
        Ok(Some((id, filter, Payload::read(&mut self.fields.0)?)))
    }
}
