//! Selectors as they are stored, and what is found by them.

use crate::message::MessageRef;
use crate::{ChannelId, ConsumerId};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector {
    pub dialect: Dialect,
    pub text: String,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dialect {
    Jms,
    /// AMQP's SQL filter expressions, as RabbitMQ has them.
    Sql,
}

/// Messages that were in a queue before one of its consumers, and match that consumer's selector.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Matches {
    pub channel: ChannelId,
    pub consumer: ConsumerId,
    /// The index of the entry that asked for the scan.
    pub scan: u64,
    /// Each message, with its priority level and its place if it had one.
    pub messages: Vec<(MessageRef, u8, u64)>,
    pub is_last: bool,
}
