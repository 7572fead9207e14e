//! One queue.

use super::consumers::Consumers;
use super::ready::{Item, Ready};
use super::{Owner, channel::ChannelKey, wire_count};
use crate::{Name, amqp091::Table, log::QueueDefinition, machine::Answer};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Queue {
    pub name: Name,
    pub definition: QueueDefinition,
    pub owner: Option<Owner>,
    pub ready: Ready,
    pub unacked: u64,
    pub consumers: Consumers,
    /// The channels that have an epoch with this queue.
    pub channels: BTreeSet<ChannelKey>,
    /// The exchange, key and arguments of each binding to this queue.
    pub bindings: std::sync::Arc<BTreeSet<(Name, Name, Table)>>,
}

/// A queue as an operator sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueInfo {
    pub definition: QueueDefinition,
    pub ready: u64,
    pub unacked: u64,
    pub consumers: u64,
}

impl Queue {
    pub fn requeue(&mut self, item: Item) {
        self.ready.put_back(Item { returns: item.returns.saturating_add(1), ..item });
    }

    pub fn summary(&self) -> Answer {
        let (messages, consumers) = (wire_count(self.ready.len()), wire_count(self.consumers.len()));
        Answer::Queue { name: self.name.clone(), messages, consumers }
    }

    pub fn info(&self) -> QueueInfo {
        QueueInfo {
            definition: self.definition.clone(),
            ready: self.ready.len(),
            unacked: self.unacked,
            consumers: self.consumers.len(),
        }
    }
}

impl QueueDefinition {
    /// The `x-queue-type`, which is only remembered: there is one kind of queue.
    pub fn kind(&self) -> &[u8] {
        self.arguments.get("x-queue-type").and_then(|value| value.as_string()).unwrap_or(b"classic")
    }
}
