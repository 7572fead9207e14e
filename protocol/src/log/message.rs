//! A message as it is stored.

use crate::amqp091::Properties;
use crate::archive::{Cursor, Malformed, put_long, put_short};
use rkyv::{Archive, Deserialize, Serialize};

/// Says which protocol the properties are in.
const FORMAT_AMQP_091: u8 = 1;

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
        if input.u8()? != FORMAT_AMQP_091 {
            return Err(Malformed("message: unknown format"));
        }
        Ok(Self { exchange: input.short()?, routing_key: input.short()?, properties: input.long()?, body: input.0 })
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        Self::write_address(out, self.exchange, self.routing_key);
        put_long(out, self.properties);
        out.extend_from_slice(self.body);
    }

    #[inline]
    pub(super) fn write_address(out: &mut Vec<u8>, exchange: &[u8], routing_key: &[u8]) {
        out.push(FORMAT_AMQP_091);
        put_short(out, exchange);
        put_short(out, routing_key);
    }

    /// The properties were checked on their way in; any that do not parse count as absent.
    #[inline]
    pub fn parsed_properties(&self) -> Properties<'a> {
        Properties::parse(self.properties).unwrap_or_default()
    }
}
