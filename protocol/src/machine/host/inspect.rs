//! A virtual host as an operator sees it.

use super::VirtualHost;
use super::target::Target;
use crate::log::{Binding, Destination, ExchangeDefinition, Fate, QueueDefinition};
use crate::machine::saving::stored_as;
use crate::{ConsumerId, Name, NodeId, QueueId};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct QueueInfo {
    pub id: QueueId,
    pub definition: QueueDefinition,
    pub ready: u64,
    pub ready_bytes: u64,
    /// The mirror whose copy it is.
    pub copied_by: Option<Name>,
    pub unacked: u64,
    /// Those that wait for their time, for a retry, or for room.
    pub delayed: u64,
    /// The last of those: they have fallen due in a delaying exchange.
    pub overdue: u64,
    /// The ordered groups that have a message.
    pub groups: u64,
    pub ids: IdCounts,
    pub consumers: u64,
    /// Dead letters that nothing has taken yet.
    pub undelivered: u64,
    /// In milliseconds.
    pub consumer_timeout: Option<u64>,
    /// Where the connection is to which it is exclusive.
    pub owner: Option<NodeId>,
    /// If only one consumer is served at a time.
    pub single_active: Option<(NodeId, ConsumerId)>,
    pub counters: Counters,
    pub fates: Vec<(Fate, u64)>,
}

/// The sums of a virtual host.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Summary {
    pub totals: Totals,
    /// With those that wait in delaying exchanges.
    pub messages: u64,
    /// Dead letters, and messages that have fallen due in an exchange, which the leader has yet to pass on.
    pub parked: u64,
    pub queues: u64,
    pub exchanges: u64,
    pub unroutable: u64,
    pub stale_settlements: u64,
    pub counters: Counters,
    /// If they are asked for: in order, without those that have counted nothing.
    pub of_queues: Vec<(QueueId, Counters)>,
}

/// Of all the queues of a virtual host.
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
    /// Forgotten within their window, for the sake of the limit.
    pub evicted: u64,
}

/// What has happened in a queue, or in all that a virtual host has had. They are state, so every node has the same.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub enqueued: u64,
    /// To consumers and gets.
    pub delivered: u64,
    pub acked: u64,
    /// Requeued, or taken back from a channel.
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

impl VirtualHost {
    /// In order.
    pub fn queue_names(&self) -> impl Iterator<Item = &Name> {
        self.queue_ids.keys()
    }

    pub fn queue_info(&self, name: &[u8]) -> Option<QueueInfo> {
        let id = *self.queue_ids.get(name)?;
        self.queues.get(id).map(|queue| QueueInfo {
            id,
            definition: queue.definition.clone(),
            ready: queue.waiting(),
            ready_bytes: queue.bytes() + queue.standby.as_ref().map_or(0, |standby| standby.bytes),
            copied_by: queue.standby.as_ref().map(|standby| standby.owner.1.clone()),
            unacked: queue.unacked,
            delayed: queue.delayed(),
            overdue: queue.overdue(),
            fates: queue.fates.counts.iter().map(|(fate, count)| (*fate, *count)).collect(),
            groups: queue.sidings.as_ref().map_or(0, |sidings| sidings.groups.count()),
            ids: queue.sidings.as_ref().map_or_else(IdCounts::default, |it| IdCounts {
                remembered: it.ids.len(),
                duplicates: it.ids.duplicates,
                evicted: it.ids.evicted,
            }),
            consumers: queue.consumers.len(),
            undelivered: queue.undelivered.with_retried(),
            consumer_timeout: queue.settings.consumer_timeout,
            owner: queue.owner.map(|owner| owner.node),
            single_active: queue.consumers.single_active().map(|(channel, consumer)| (channel.node, consumer)),
            counters: queue.counters,
        })
    }

    /// Whether it is empty while a consumer has room, not counting those with a priority below zero.
    pub fn is_starved(&self, queue: &[u8]) -> bool {
        let queue = self.queue_ids.get(queue).and_then(|id| self.queues.get(*id));
        queue.is_some_and(|queue| queue.ready.len() == 0 && queue.consumers.first_priority() >= Some(0))
    }

    /// It takes a look at every queue.
    pub fn summary(&self, with_queues: bool) -> Summary {
        let totals = self.totals();
        let counted = self.queue_counters().filter(|(_, counters)| *counters != Counters::default());
        Summary {
            totals,
            messages: totals.messages() + self.postponed.len(),
            parked: self.dead_letters.len(),
            queues: self.queue_ids.len() as u64,
            exchanges: self.exchanges.len() as u64,
            unroutable: self.unroutable,
            stale_settlements: self.stale_settlements,
            counters: self.counters(),
            of_queues: if with_queues { counted.collect() } else { Vec::new() },
        }
    }

    fn queue_counters(&self) -> impl Iterator<Item = (QueueId, Counters)> {
        self.queues.0.iter().map(|(id, queue)| (*id, queue.counters))
    }

    /// Of all queues, deleted ones included.
    pub fn counters(&self) -> Counters {
        self.queue_counters().fold(self.deleted_counters, |sum, (_, counters)| sum + counters)
    }

    pub fn totals(&self) -> Totals {
        let each = self.queues.0.values().map(|queue| Totals {
            ready: queue.waiting(),
            delayed: queue.delayed(),
            unacked: queue.unacked,
            undelivered: queue.undelivered.with_retried(),
            consumers: queue.consumers.len(),
        });
        each.fold(Totals::default(), |sum, totals| sum + totals)
    }

    /// How many publishes have found no queue.
    pub fn unroutable(&self) -> u64 {
        self.unroutable
    }

    /// The number of deliveries that were settled after their epoch had been retired.
    pub fn stale_settlements(&self) -> u64 {
        self.stale_settlements
    }

    /// In order, without the default one.
    pub fn exchanges(&self) -> impl Iterator<Item = (&Name, &ExchangeDefinition)> {
        self.exchanges.iter().map(|(name, exchange)| (name, &exchange.definition))
    }

    pub fn exchange_definition(&self, name: &[u8]) -> Option<&ExchangeDefinition> {
        self.exchanges.get(name).map(|exchange| &exchange.definition)
    }

    pub fn bindings_from(&self, source: &Name) -> impl Iterator<Item = Binding> {
        let bindings = self.exchanges.get(source).into_iter().flat_map(|exchange| exchange.bindings());
        bindings.filter_map(|(key, target, arguments)| {
            let destination = match target {
                Target::Queue(id) => Destination::Queue(self.queues.get(*id)?.name.clone()),
                Target::Exchange(name) => Destination::Exchange(name.clone()),
            };
            Some(Binding { source: source.clone(), destination, key: key.clone(), arguments: arguments.clone() })
        })
    }

    pub fn bindings_to(&self, destination: &Destination) -> impl Iterator<Item = Binding> {
        let inbound = match destination {
            Destination::Queue(name) => self.queue_ids.get(name).and_then(|id| Some(&self.queues.get(*id)?.bindings)),
            Destination::Exchange(name) => self.exchanges.get(name).map(|exchange| &exchange.inbound),
        };
        let inbound = inbound.into_iter().flat_map(|all| all.keys()).cloned();
        inbound.map(|(source, key, arguments)| Binding { source, destination: destination.clone(), key, arguments })
    }
}
