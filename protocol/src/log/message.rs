//! A message as it is stored.

use crate::amqp091::{Properties, Property, Table, Value};
use crate::archive::{Cursor, Malformed, put_long, put_short};
use rkyv::{Archive, Deserialize, Serialize};

/// The low half of a message's first byte says which protocol the properties are in. The high half is its [`Past`].
const FORMAT_AMQP_091: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Past {
    None = 0,
    /// It is a dead letter, and its `x-death` is the broker's.
    Died = 1,
    /// It is a dead letter that has been given another routing key, so its `CC` and `BCC` no longer count.
    Rerouted = 2,
}

/// Where a message lies in the log. It stays valid when the entry around it has been thinned out.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageRef {
    pub index: u64,
    pub offset: u32,
    pub len: u32,
}

impl MessageRef {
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
    /// Flags and values, as on the wire.
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Message<'a> {
    #[inline]
    pub fn parse(stored: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Cursor(stored);
        let first = input.u8()?;
        let past = match (first & 0xf, first >> 4) {
            (FORMAT_AMQP_091, 0) => Past::None,
            (FORMAT_AMQP_091, 1) => Past::Died,
            (FORMAT_AMQP_091, 2) => Past::Rerouted,
            _ => return Err(Malformed("message: unknown format")),
        };
        Ok(Self {
            past,
            exchange: input.short()?,
            routing_key: input.short()?,
            properties: input.long()?,
            body: input.0,
        })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        Self::write_address(out, self.past, self.exchange, self.routing_key);
        put_long(out, self.properties);
        out.extend_from_slice(self.body);
    }

    #[inline]
    pub(super) fn write_address(out: &mut Vec<u8>, past: Past, exchange: &[u8], routing_key: &[u8]) {
        out.push((past as u8) << 4 | FORMAT_AMQP_091);
        put_short(out, exchange);
        put_short(out, routing_key);
    }

    /// Tells from the flags alone.
    #[inline]
    pub fn has_any<const N: usize>(&self, properties: [Property; N]) -> bool {
        let flags = self.properties.first_chunk().map_or(0, |flags| u16::from_be_bytes(*flags));
        properties.into_iter().any(|property| flags & 0x8000 >> property as u16 != 0)
    }

    /// Whether it has a `CC` or `BCC` header.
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
