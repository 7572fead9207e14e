//! A message as it is stored, and its headers and properties. The stored form never changes once released.

mod death;
mod fate;
mod properties;
mod scheduling;
mod table;

pub use death::{Death, Reason};
pub use fate::Fate;
pub use properties::{Properties, Property, parse_expiration};
pub use scheduling::*;
pub use table::{Table, TableRef, Value};

use crate::archive::{Cursor, Malformed, put_long, put_short};
use rkyv::{Archive, Deserialize, Serialize};

/// The low half of a message's first byte says which protocol it came by. The high half is its [`Past`].
///
/// The exchange, the key and the 0-9-1 properties follow, and then the body, or for AMQP 1.0 an [`Original`].
pub(crate) const FORMAT_AMQP_091: u8 = 1;
pub(crate) const FORMAT_AMQP_10: u8 = 2;

pub const EVENT_EXCHANGE: &str = "amq.rabbitmq.event";
/// The exchange of the firehose.
pub const TRACE_EXCHANGE: &str = "amq.rabbitmq.trace";

pub const DELIVERY_COUNT_HEADER: &str = "x-delivery-count";
/// A stream adds the first header to each delivery. Its readers can choose messages by the second.
pub const OFFSET_HEADER: &str = "x-stream-offset";
pub const FILTER_HEADER: &str = "x-stream-filter-value";

/// The pseudo-queue of direct reply-to. With a dot and more after it, it is the address of one channel.
pub const REPLY_QUEUE: &[u8] = b"amq.rabbitmq.reply-to";

pub fn is_reply_address(name: &[u8]) -> bool {
    name.strip_prefix(REPLY_QUEUE).is_some_and(|rest| rest.starts_with(b"."))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Past {
    None = 0,
    /// The message is a dead letter, and its `x-death` is the broker's.
    Died = 1,
    /// The message is a dead letter with another routing key, so its `CC` and `BCC` no longer count.
    Rerouted = 2,
}

/// Where a message lies in the log. It stays valid when the entry around it has been thinned out.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageRef {
    pub index: u64,
    pub offset: u32,
    pub len: u32,
}

/// A large entry is stored, read and cached in blocks of this size.
pub const BLOCK_BYTES: u32 = 1 << 20;

/// The blocks of an entry in which a message lies. Nearly every entry has just one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub index: u64,
    pub first_block: u32,
    pub last_block: u32,
}

impl Span {
    #[inline]
    pub fn whole(index: u64) -> Self {
        Self { index, first_block: 0, last_block: u32::MAX }
    }
}

impl MessageRef {
    #[inline]
    pub fn span(&self) -> Span {
        let last = self.offset.saturating_add(self.len.saturating_sub(1));
        Span { index: self.index, first_block: self.offset / BLOCK_BYTES, last_block: last / BLOCK_BYTES }
    }
    /// What delivering this message takes from a consumer's credit.
    pub fn cost(&self) -> u32 {
        self.len.saturating_add(crate::limits::DELIVERY_OVERHEAD_BYTES)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub past: Past,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    /// The properties' flags and values, as on the wire.
    pub properties: &'a [u8],
    pub body: &'a [u8],
    /// The AMQP 1.0 message as it was sent, if it came that way. The body then lies in it.
    pub original: Option<Original<'a>>,
}

/// Where the body begins and its length, and then the message as its AMQP 1.0 sender sent it, behind a length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Original<'a>(&'a [u8]);

pub enum OriginalBody {
    /// Where the body begins in the payload, and its length.
    Within(usize, usize),
    /// The body was sent in pieces, and is stored once more behind the payload.
    Joined(Vec<u8>),
}

impl<'a> Original<'a> {
    #[inline]
    pub(crate) fn write(out: &mut Vec<u8>, payload: &[u8], body: OriginalBody) {
        let (start, len, joined) = match body {
            OriginalBody::Within(start, len) => (start, len, Vec::new()),
            OriginalBody::Joined(joined) => (payload.len(), joined.len(), joined),
        };
        for number in [start, len] {
            out.extend_from_slice(&(number as u32).to_be_bytes());
        }
        put_long(out, payload);
        out.extend_from_slice(&joined);
    }

    /// `bytes` are what [`Self::write`] has written.
    pub(crate) fn of(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    fn body(self) -> Result<&'a [u8], Malformed> {
        let mut input = Cursor(self.0);
        let (start, len, _) = (input.u32()?, input.u32()?, input.u32()?);
        input.take(start as usize).and_then(|_| input.take(len as usize))
    }

    #[inline]
    pub fn payload(self) -> &'a [u8] {
        Cursor(self.0.get(8..).unwrap_or_default()).long().unwrap_or_default()
    }
}

impl<'a> Message<'a> {
    #[inline]
    pub fn parse(stored: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Cursor(stored);
        let first = input.u8()?;
        let past = match (first & 0xf, first >> 4) {
            (FORMAT_AMQP_091 | FORMAT_AMQP_10, 0) => Past::None,
            (FORMAT_AMQP_091 | FORMAT_AMQP_10, 1) => Past::Died,
            (FORMAT_AMQP_091 | FORMAT_AMQP_10, 2) => Past::Rerouted,
            _ => return Err(Malformed("message: unknown format")),
        };
        let (exchange, routing_key, properties) = (input.short()?, input.short()?, input.long()?);
        let original = (first & 0xf == FORMAT_AMQP_10).then_some(Original(input.0));
        let body = original.map_or(Ok(input.0), Original::body)?;
        Ok(Self { past, exchange, routing_key, properties, body, original })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let (format, rest) =
            self.original.map_or((FORMAT_AMQP_091, self.body), |original| (FORMAT_AMQP_10, original.0));
        Self::write_address(out, (self.past as u8) << 4 | format, self.exchange, self.routing_key);
        put_long(out, self.properties);
        out.extend_from_slice(rest);
    }

    #[inline]
    pub(crate) fn write_address(out: &mut Vec<u8>, first: u8, exchange: &[u8], routing_key: &[u8]) {
        out.push(first);
        put_short(out, exchange);
        put_short(out, routing_key);
    }

    /// Whether the message has any of these properties, going by the flags alone.
    #[inline]
    pub fn has_any<const N: usize>(&self, properties: [Property; N]) -> bool {
        let flags = self.properties.first_chunk().map_or(0, |flags| u16::from_be_bytes(*flags));
        properties.into_iter().any(|property| flags & 0x8000 >> property as u16 != 0)
    }

    /// Whether the message has a `CC` or `BCC` header.
    #[inline]
    pub fn has_copies(&self) -> bool {
        self.has_any([Property::Headers])
            && self.parsed_properties().headers().iter().any(|(name, _)| matches!(name, b"CC" | b"BCC"))
    }

    /// The further routing keys in the header `CC` or `BCC`.
    pub fn copy_keys(&self, header: &str) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let keys = self.parsed_properties().headers().get(header).filter(|_| self.past != Past::Rerouted);
        keys.and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_string)
    }

    /// The same message, stored with other headers.
    pub fn with_headers(&self, headers: &Table) -> Vec<u8> {
        let properties = self.parsed_properties().with(Property::Headers, Some(headers.view().as_bytes())).to_bytes();
        let mut out = Vec::with_capacity(properties.len() + self.body.len() + 520);
        Message { properties: &properties, ..*self }.write(&mut out);
        out
    }

    /// The properties were checked on their way in; any that do not parse count as absent.
    #[inline]
    pub fn parsed_properties(&self) -> Properties<'a> {
        Properties::parse(self.properties).unwrap_or_default()
    }
}
