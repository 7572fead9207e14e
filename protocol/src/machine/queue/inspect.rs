//! A queue as an operator sees it.

use super::Queue;
use crate::checkpoint::stored_as;
use crate::log::QueueDefinition;
use crate::message::Fate;
use crate::{ConsumerId, Name, NodeId, QueueId};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct QueueInfo {
    pub id: QueueId,
    pub definition: QueueDefinition,
    pub ready: u64,
    pub ready_bytes: u64,
    /// The mirror whose copy the queue is.
    pub copied_by: Option<Name>,
    pub unacked: u64,
    /// The messages that wait for their time, for a retry, or for room.
    pub delayed: u64,
    /// The delayed messages that wait for room, having fallen due in a delaying exchange.
    pub overdue: u64,
    /// The message groups that have a message.
    pub groups: u64,
    pub ids: IdCounts,
    pub consumers: u64,
    /// Dead letters that nothing has taken yet.
    pub undelivered: u64,
    /// The consumer timeout in milliseconds.
    pub consumer_timeout: Option<u64>,
    /// The node of the connection to which the queue is exclusive.
    pub owner: Option<NodeId>,
    /// The single active consumer, if the queue has one.
    pub single_active: Option<(NodeId, ConsumerId)>,
    pub counters: Counters,
    pub fates: Vec<(Fate, u64)>,
}

/// The message and consumer counts of all queues of a virtual host.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub ready: u64,
    pub delayed: u64,
    pub unacked: u64,
    pub undelivered: u64,
    pub consumers: u64,
}

impl Totals {
    pub fn messages(&self) -> u64 {
        self.ready + self.delayed + self.unacked + self.undelivered
    }
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            ready: self.ready + other.ready,
            delayed: self.delayed + other.delayed,
            unacked: self.unacked + other.unacked,
            undelivered: self.undelivered + other.undelivered,
            consumers: self.consumers + other.consumers,
        }
    }
}

/// How a queue's deduplication is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IdCounts {
    pub remembered: u64,
    pub duplicates: u64,
    /// The ids that were forgotten within their window, to stay under the limit.
    pub evicted: u64,
}

/// What has happened in a queue, or in all that a virtual host has had. Every replica has the same counts.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub enqueued: u64,
    /// Deliveries to consumers and gets.
    pub delivered: u64,
    pub acked: u64,
    /// Messages that were requeued, or taken back from a channel.
    pub returned: u64,
}

stored_as!(Counters, crate::checkpoint::Counters, { enqueued, delivered, acked, returned });

impl std::ops::Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            enqueued: self.enqueued + other.enqueued,
            delivered: self.delivered + other.delivered,
            acked: self.acked + other.acked,
            returned: self.returned + other.returned,
        }
    }
}

impl QueueInfo {
    pub fn messages(&self) -> u64 {
        self.ready + self.delayed + self.unacked + self.undelivered
    }
}

impl Queue {
    pub fn info(&self, id: QueueId) -> QueueInfo {
        QueueInfo {
            id,
            definition: self.definition.clone(),
            ready: self.waiting(),
            ready_bytes: self.bytes() + self.mirror_copy.as_ref().map_or(0, |copy| copy.bytes),
            copied_by: self.mirror_copy.as_ref().map(|copy| copy.owner.1.clone()),
            unacked: self.unacked,
            delayed: self.delayed(),
            overdue: self.overdue(),
            fates: self.fates.counts.iter().map(|(fate, count)| (*fate, *count)).collect(),
            groups: self.held_back.as_ref().map_or(0, |it| it.groups.count()),
            ids: self.held_back.as_ref().map_or_else(IdCounts::default, |it| IdCounts {
                remembered: it.ids.len(),
                duplicates: it.ids.duplicates,
                evicted: it.ids.evicted,
            }),
            consumers: self.consumers.len(),
            undelivered: self.undelivered.with_retried(),
            consumer_timeout: self.settings.consumer_timeout,
            owner: self.owner.map(|owner| owner.node),
            single_active: self.consumers.single_active().map(|(channel, consumer)| (channel.node, consumer)),
            counters: self.counters,
        }
    }

    pub fn totals(&self) -> Totals {
        let (unacked, undelivered) = (self.unacked, self.undelivered.with_retried());
        Totals { ready: self.waiting(), delayed: self.delayed(), unacked, undelivered, consumers: self.consumers.len() }
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Whether the queue is empty while a consumer has room, not counting those with a priority below zero.
    pub fn is_starved(&self) -> bool {
        !self.has_ready() && self.consumers.first_priority() >= Some(0)
    }
}
