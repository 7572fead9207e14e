//! A virtual host in a checkpoint of version 1. Its indexes are read only because they lie between the other fields.

use super::queue::{Bound, Item, Queue, Timetable};
use crate::checkpoint::{ChannelRecord, Counters, HostRecord, Progress, chunks};
use crate::command::{ExchangeDefinition, Policy, PolicyKind};
use crate::message::{Death, MessageRef, Table};
use crate::{ChannelKey, ConnectionId, ConsumerId, Epoch, LogTime, Name, NodeId, QueueId, checkpoint};
use rkyv::{Archive, Deserialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

#[derive(Archive, Deserialize)]
pub(super) struct VirtualHost {
    exchanges: BTreeMap<Name, Arc<Exchange>>,
    queues: BTreeMap<QueueId, Arc<Queue>>,
    queue_ids: Arc<BTreeMap<Name, QueueId>>,
    last_queue: QueueId,
    exclusive_queues: BTreeSet<((NodeId, ConnectionId), QueueId)>,
    channels: BTreeMap<ChannelKey, Arc<Channel>>,
    dead_letters: DeadLetters,
    delayed: BTreeMap<Name, Timetable<(LogTime, MessageRef)>>,
    stale_settlements: u64,
    unroutable: u64,
    deleted_counters: Counters,
    policies: Arc<BTreeMap<(PolicyKind, Name), Policy>>,
    reply_addresses: BTreeSet<Name>,
    deadlines: BTreeSet<(LogTime, QueueId)>,
    leases: Leases,
    feed_ids: BTreeMap<Epoch, Progress>,
    copies: BTreeMap<(Name, Name), QueueId>,
    topology_version: u64,
    dirty: Vec<QueueId>,
    with_room: Vec<ChannelKey>,
}

#[derive(Archive, Deserialize)]
struct Exchange {
    definition: ExchangeDefinition,
    alternate: Option<Name>,
    inbound: BTreeSet<Bound>,
    kind: Kind,
    bindings: BTreeMap<Name, BTreeSet<(Target, Table)>>,
}

#[derive(Archive, Deserialize)]
enum Kind {
    Direct,
    Fanout,
    Topic(Topics),
    Headers,
    ConsistentHash(Buckets),
    Plugin,
}

#[derive(Archive, Deserialize)]
struct Topics {
    nodes: BTreeMap<u64, Node>,
    last_node: u64,
}

#[derive(Archive, Deserialize)]
struct Node {
    children: BTreeMap<Name, u64>,
    pattern: Option<Name>,
    repeats: bool,
}

#[derive(Archive, Deserialize)]
struct Buckets {
    hashed: Hashed,
    targets: Vec<(Target, u32)>,
}

#[derive(Archive, Deserialize)]
enum Hashed {
    RoutingKey,
    Header(Name),
    CorrelationId,
    MessageId,
    Timestamp,
}

#[derive(Archive, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
enum Target {
    Queue(QueueId),
    Exchange(Name),
}

#[derive(Archive, Deserialize)]
struct Channel {
    failed: bool,
    pairs: BTreeMap<Epoch, Pair>,
    epochs: BTreeMap<QueueId, Epoch>,
    consumers: BTreeMap<ConsumerId, QueueId>,
    shared_prefetch: u16,
    prefetched: u64,
    awaiting_room: VecDeque<ConsumerId>,
    reply_address: Option<Name>,
    leases: Vec<Name>,
    feed_end: Option<FeedEnd>,
}

#[derive(Archive, Deserialize)]
struct Pair {
    queue: QueueId,
    held: Ledger,
}

#[derive(Archive, Deserialize, Clone, Copy)]
struct Held {
    item: Item,
    consumer: Option<ConsumerId>,
    no_ack: bool,
    since: LogTime,
}

#[derive(Archive, Deserialize)]
struct Ledger {
    rows: VecDeque<(u64, Option<Held>)>,
    occupied: u64,
    last_number: u64,
}

#[derive(Archive, Deserialize)]
enum FeedEnd {
    Reads(QueueId, Name),
    Writes(Epoch),
    Copies(QueueId),
}

#[derive(Archive, Deserialize)]
struct DeadLetters {
    runs: VecDeque<(Death, VecDeque<MessageRef>)>,
    last_moved: u64,
    len: u64,
}

#[derive(Archive, Deserialize)]
struct Leases {
    held: BTreeSet<Name>,
    last_epoch: u64,
}

impl VirtualHost {
    pub fn convert(self, out: &mut dyn FnMut(HostRecord)) {
        out(HostRecord::Totals {
            last_queue: self.last_queue,
            topology_version: self.topology_version,
            last_letter_id_moved: self.dead_letters.last_moved,
            last_lease: self.leases.last_epoch,
            stale_settlements: self.stale_settlements,
            unroutable: self.unroutable,
            of_deleted_queues: self.deleted_counters,
        });
        for ((kind, name), policy) in Arc::unwrap_or_clone(self.policies) {
            out(HostRecord::Policy { kind, name, policy });
        }
        for (name, exchange) in &self.exchanges {
            let (definition, is_plugin_type) = (exchange.definition.clone(), matches!(exchange.kind, Kind::Plugin));
            out(HostRecord::Exchange { name: name.clone(), definition, is_plugin_type });
        }
        for (id, queue) in self.queues {
            queue.convert(id, out);
        }
        self.exchanges.iter().for_each(|(name, exchange)| exchange.convert_bindings(name, out));
        for (exchange, waiting) in self.delayed {
            chunks(waiting.items())
                .for_each(|messages| out(HostRecord::Delayed { exchange: exchange.clone(), messages }));
        }
        for (death, messages) in self.dead_letters.runs {
            out(HostRecord::Parked { death, messages: messages.into() });
        }
        for (key, channel) in self.channels {
            channel.convert(&mut |record| out(HostRecord::OfChannel { key, record }));
        }
        self.reply_addresses.into_iter().map(HostRecord::ReplyAddress).for_each(&mut *out);
        for (feed_id, progress) in self.feed_ids {
            out(HostRecord::FeedProgress { feed_id, progress });
        }
        out(HostRecord::Pending { queues: self.dirty, channels: self.with_room });
    }
}

impl Exchange {
    fn convert_bindings(&self, name: &Name, out: &mut dyn FnMut(HostRecord)) {
        for (key, bound) in &self.bindings {
            for (target, arguments) in bound {
                let (source, key, arguments) = (name.clone(), key.clone(), arguments.clone());
                out(HostRecord::Binding { source, key, target: target.convert(), arguments });
            }
        }
        let Kind::ConsistentHash(buckets) = &self.kind else { return };
        for (target, weight) in &buckets.targets {
            out(HostRecord::HashTarget { exchange: name.clone(), target: target.convert(), weight: *weight });
        }
    }
}

impl Target {
    fn convert(&self) -> checkpoint::Target {
        match self {
            Self::Queue(id) => checkpoint::Target::Queue(*id),
            Self::Exchange(name) => checkpoint::Target::Exchange(name.clone()),
        }
    }
}

impl Channel {
    fn convert(&self, out: &mut dyn FnMut(ChannelRecord)) {
        let &Self { failed, shared_prefetch, prefetched, .. } = self;
        let awaiting_room = self.awaiting_room.clone().into();
        out(ChannelRecord::Open { failed, shared_prefetch, prefetched, awaiting_room });
        self.epochs.iter().for_each(|(&queue, &epoch)| out(ChannelRecord::Epoch { queue, epoch }));
        for (&epoch, Pair { queue, held }) in &self.pairs {
            out(ChannelRecord::Pair { epoch, queue: *queue, last_number: held.last_number });
            let deliveries = held.rows.iter().filter_map(|&(number, held)| {
                let Held { item, consumer, no_ack, since } = held?;
                Some((number, checkpoint::Held { item: item.convert(), consumer, no_ack, since }))
            });
            chunks(deliveries).for_each(|deliveries| out(ChannelRecord::Held { epoch, deliveries }));
        }
        self.reply_address.iter().cloned().map(ChannelRecord::ReplyAddress).for_each(&mut *out);
        self.leases.iter().cloned().map(ChannelRecord::Lease).for_each(&mut *out);
        match &self.feed_end {
            Some(FeedEnd::Reads(queue, feed)) => out(ChannelRecord::ReadsFeed { queue: *queue, feed: feed.clone() }),
            Some(FeedEnd::Writes(feed_id)) => out(ChannelRecord::WritesFeed(*feed_id)),
            Some(FeedEnd::Copies(queue)) => out(ChannelRecord::WritesCopy(*queue)),
            None => {}
        }
    }
}
