//! Puts a delivery from a plain source together.

use super::ends::unexpected_content;
use super::outlet::Delivery;
use crate::client::Failure;
use lockstep_protocol::Name;
use lockstep_protocol::limits::MESSAGE_BYTES_MAX;
use lockstep_protocol::message::{Message, Past, Properties};
use lockstep_protocol::wire::amqp091::{ContentHeader, stored_of_whole};

pub(super) struct Arrival {
    tag: u64,
    exchange: Name,
    routing_key: Name,
    stored: Vec<u8>,
    /// How much of the body is missing, once the content header has come.
    missing: Option<usize>,
    is_original: bool,
}

impl Arrival {
    pub fn new(tag: u64, exchange: Name, routing_key: Name) -> Self {
        Self { tag, exchange, routing_key, stored: Vec::new(), missing: None, is_original: false }
    }

    pub fn take_header(&mut self, header: &[u8]) -> Result<(), Failure> {
        let ContentHeader { body_len, properties, is_original } = ContentHeader::parse(header)?;
        if body_len > MESSAGE_BYTES_MAX as u64 {
            return Err(format!("a message is larger than the limit of {MESSAGE_BYTES_MAX} bytes").into());
        } else if self.missing.replace(body_len as usize).is_some() {
            return Err(unexpected_content());
        }
        Properties::checked(properties)?;
        let (exchange, routing_key) = (&*self.exchange, &*self.routing_key);
        Message { past: Past::None, exchange, routing_key, properties, body: &[], original: None }
            .write(&mut self.stored);
        self.is_original = is_original;
        Ok(())
    }

    /// A stored message ends with its body.
    pub fn take_body(&mut self, part: &[u8]) -> Result<(), Failure> {
        self.missing =
            Some(self.missing.and_then(|missing| missing.checked_sub(part.len())).ok_or_else(unexpected_content)?);
        self.stored.extend_from_slice(part);
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.missing == Some(0)
    }

    pub fn finish(self) -> Result<Delivery, Failure> {
        let stored = if self.is_original { stored_of_whole(&Message::parse(&self.stored)?)? } else { self.stored };
        Ok(Delivery { tag: self.tag, stored })
    }
}
