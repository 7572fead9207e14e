//! One queue.

use super::consumers::Consumers;
use super::dead_letters::DeadLetters;
use super::ready::{Item, Ready};
use super::settings::Settings;
use super::{Owner, channel::ChannelKey, wire_count};
use crate::log::{Death, MessageRef, Reason};
use crate::{Name, amqp091::Table, log::QueueDefinition, machine::Answer};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Queue {
    pub name: Name,
    pub definition: QueueDefinition,
    pub settings: Settings,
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
    /// Puts a message back in its place, unless it has come back too often.
    pub fn requeue(&mut self, item: Item, dead_letters: &mut DeadLetters) {
        let returns = item.returns.saturating_add(1);
        match self.settings.delivery_limit {
            Some(limit) if u64::from(returns) > limit => self.bury(item.message, Reason::DeliveryLimit, dead_letters),
            _ => self.ready.put_back(Item { returns, ..item }),
        }
    }

    /// Dead-letters a message that has left the queue, or drops it if there is no exchange for that.
    pub fn bury(&self, message: MessageRef, reason: Reason, dead_letters: &mut DeadLetters) {
        if let Some(exchange) = self.settings.dead_letter_exchange.clone() {
            let routing_key = self.settings.dead_letter_routing_key.clone();
            dead_letters.park(Death { queue: self.name.clone(), reason, exchange, routing_key }, message);
        }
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
