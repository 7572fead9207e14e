//! What applying an entry asks the world to do.

use crate::command::{QueueDescription, SessionState, StreamState};
use crate::ids::FeedId;
use crate::log::{AgedId, Binding, Serial};
use crate::message::{Fate, MessageRef, Table};
use crate::{ChannelId, ConnectionId, ConsumerId, Digest, Epoch, Fault, Incarnation, Name, NodeId, QueueId};
use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

/// Collects the effects that concern one incarnation. So a replayed entry, whose channels are gone, does nothing twice.
#[derive(Debug)]
pub struct Effects {
    node: NodeId,
    incarnation: Incarnation,
    registered: bool,
    /// Each channel's effects, in the order in which they were made.
    pub channels: BTreeMap<ChannelId, Vec<Effect>>,
    pub notices: Vec<Notice>,
    /// Whether something was applied that no delivery may build on before it is synced.
    pub needs_sync: bool,
    /// Whether a client of any node was given a delivery that may precede its sync.
    pub has_classic_deliveries: bool,
    /// The first few runs of publishes of this node's channels.
    pub bursts: Vec<Burst>,
    /// How the publishes of this node's clients were routed, by exchange.
    pub routed: BTreeMap<Name, Routed>,
    /// Those of them that found no queue and were not mandatory.
    pub dropped: u64,
}

/// Consecutive publishes of one channel, and the first queue that they went to.
#[derive(Debug)]
pub struct Burst {
    pub channel: ChannelId,
    pub queue: QueueId,
    pub count: u32,
}

const BURSTS_MAX: usize = 16;

/// The publishes to an exchange, and the queues that they were routed to.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Routed {
    pub publishes: u64,
    pub copies: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// This many of the channel's next publishes are safe.
    Confirmed(u32),
    /// A full queue has refused this many of the channel's next publishes.
    Refused(u32),
    /// A mandatory message found no queue.
    Returned(Bytes),
    Delivered(ConsumerId, Checkout),
    Fed(Fed),
    Answered(Answer),
    /// Whether a reader is now the active one of its group, or a consumer its queue's single active one.
    Turn(ConsumerId, bool),
    /// The consumer waits to be told which of its queue's messages match its selector. The number names the scan.
    Scan(ConsumerId, u64),
    /// The consumer is gone, though its channel did not ask for that.
    Cancelled(ConsumerId),
    /// The consumer held a message for longer than these milliseconds. It is gone, and what it held has been returned.
    TimedOut(ConsumerId, u64),
    /// The node was given up for lost: the channel's epochs are retired, and these consumers removed.
    Retired(Vec<ConsumerId>),
    /// The channel's later commands are ignored, and what it held has been returned.
    Failed {
        fault: Fault,
        /// Whether a publish was at fault, and not the command that is next to be answered.
        publishing: bool,
    },
    /// Like `Failed`, for a channel that goes on. It stands for the answer, or comes before the publish's outcome.
    Declined {
        fault: Fault,
        publishing: bool,
    },
    Closed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Queue {
        name: Name,
        messages: u32,
        consumers: u32,
    },
    /// The number of messages that a purge or a delete removed.
    Removed(u32),
    Consuming(QueueId),
    Got {
        checkout: Checkout,
        remaining: u32,
    },
    Empty,
    /// The lease's fencing token, unless another channel holds the lease.
    Lease(Option<u64>),
    Attached {
        feed_id: FeedId,
        acknowledged: u64,
        /// The event number at which the feed stops taking messages.
        last: Option<u64>,
        /// The arguments of the feed's queue.
        arguments: Table,
    },
    Unacknowledged(u64),
    /// How many of the feed's events have been taken, unless some are missing that the source no longer has.
    Resumed(Option<u64>),
    /// This also answers a consumer of a stream, which the machine then does not keep.
    Stream(StreamState),
    Partitions(Vec<(Name, Name)>),
    /// The state of the MQTT session, unless it is a new one.
    Session(Option<Box<SessionState>>),
    /// Where the search for a subscription's retained messages goes on, unless it has ended.
    Replayed(Option<Name>),
    Described(Box<QueueDescription>),
    Bindings(Vec<Binding>),
}

/// The next events of the feed that a channel reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Fed {
    pub queue: QueueId,
    pub first_number: u64,
    pub events: VecDeque<FeedEvent>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FeedEvent {
    Message(MessageRef),
    Removed(Vec<Serial>),
    Ids(Vec<AgedId>),
}

/// Messages that a channel now holds, numbered upward from `first_number`.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkout {
    pub queue: QueueId,
    pub epoch: Epoch,
    /// Whether a redelivery gets the header `x-delivery-count`.
    pub shows_count: bool,
    /// A message from an entry up to this one may have been delivered before, by an entry that a crash lost.
    pub doubted_through: u64,
    pub first_number: u64,
    pub messages: Vec<Delivery>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delivery {
    pub message: MessageRef,
    /// How often the message has come back to this queue.
    pub returns: u32,
    pub is_released: bool,
    /// The message's priority level, and its place in its queue, which stays the same in every redelivery.
    pub level: u8,
    pub place: u64,
}

/// An effect for the replica itself.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Checkpoint,
    Report(DigestReport),
    Adopt(DigestReport),
    /// One of this incarnation's channels settled deliveries that it no longer held.
    StaleSettlement {
        count: u64,
        epoch: Epoch,
        numbers: Vec<std::ops::Range<u64>>,
    },
    /// These records of this incarnation were not applied, nor is any later one of the connection until it resumes.
    Deferred {
        connection: ConnectionId,
        records: Vec<u8>,
    },
    /// One of this incarnation's connections lost an exclusive queue while the node was away.
    ExclusiveQueueLost {
        connection: ConnectionId,
        queue: Name,
    },
    /// A change, and the connection that asked for it unless the broker or an operator did.
    Topology(Change, Option<(NodeId, ConnectionId)>),
    FirstFate {
        queue: Name,
        fate: Fate,
    },
    /// A lease is free to be claimed.
    LeaseFreed,
    /// A stream may have more for its readers, or has been deleted.
    Stream {
        id: QueueId,
        is_deleted: bool,
    },
}

/// The digest that a node found at a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DigestReport {
    pub node: NodeId,
    pub checkpoint: u64,
    pub digest: Digest,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    QueueDeclared(Name),
    QueueDeleted(Name),
    ExchangeDeclared { name: Name, kind: Name },
    ExchangeDeleted(Name),
    Bound(Binding),
    Unbound(Binding),
}

impl Effect {
    /// Whether a replica may act on the effect before the sync. A counted delivery has to be remembered.
    pub fn may_precede_sync(&self) -> bool {
        match self {
            Self::Delivered(_, checkout) | Self::Answered(Answer::Got { checkout, .. }) => !checkout.shows_count,
            _ => false,
        }
    }
}

impl Checkout {
    pub fn is_redelivery(&self, delivery: &Delivery) -> bool {
        delivery.returns > 0 || delivery.is_released || delivery.message.index <= self.doubted_through
    }
}

impl std::ops::AddAssign for Routed {
    fn add_assign(&mut self, more: Self) {
        self.publishes += more.publishes;
        self.copies += more.copies;
    }
}

impl Effects {
    pub fn new(node: NodeId, incarnation: Incarnation) -> Self {
        let (registered, channels, notices, needs_sync, has_classic_deliveries, bursts, routed, dropped) =
            Default::default();
        Self {
            node,
            incarnation,
            registered,
            channels,
            notices,
            needs_sync,
            has_classic_deliveries,
            bursts,
            routed,
            dropped,
        }
    }

    pub(super) fn tune(&mut self, incarnation_of: impl Fn(NodeId) -> Option<Incarnation>) {
        self.registered = incarnation_of(self.node) == Some(self.incarnation);
    }

    pub(super) fn concerns(&self, node: NodeId) -> bool {
        self.registered && node == self.node
    }

    #[inline]
    pub(super) fn count_routing(&mut self, exchange: &[u8], queues: usize) {
        let routed = Routed { publishes: 1, copies: queues as u64 };
        match self.routed.get_mut(exchange) {
            Some(sum) => *sum += routed,
            None => _ = self.routed.insert(exchange.into(), routed),
        }
    }

    #[inline]
    pub(super) fn count_burst(&mut self, channel: ChannelId, queue: QueueId) {
        let has_room = self.bursts.len() < BURSTS_MAX;
        match self.bursts.last_mut() {
            Some(last) if (last.channel, last.queue) == (channel, queue) => last.count = last.count.saturating_add(1),
            _ => self.bursts.extend(has_room.then_some(Burst { channel, queue, count: 1 })),
        }
    }

    pub(super) fn notify(&mut self, node: NodeId, notice: Notice) {
        if self.concerns(node) {
            self.notices.push(notice);
        }
    }

    /// Reports a notice on every node, except in a replay.
    pub(super) fn announce(&mut self, notice: Notice) {
        self.notify(self.node, notice);
    }

    pub(super) fn send(&mut self, node: NodeId, channel: ChannelId, effect: Effect) {
        if !self.concerns(node) {
            return;
        }
        let effects = self.channels.entry(channel).or_default();
        match (effects.last_mut(), effect) {
            (Some(Effect::Confirmed(count)), Effect::Confirmed(more))
            | (Some(Effect::Refused(count)), Effect::Refused(more)) => *count += more,
            (Some(Effect::Delivered(consumer, checkout)), Effect::Delivered(same, mut more))
                if *consumer == same && checkout.epoch == more.epoch =>
            {
                checkout.messages.append(&mut more.messages);
            }
            (Some(Effect::Fed(fed)), Effect::Fed(mut more)) => fed.events.append(&mut more.events),
            (_, effect) => effects.push(effect),
        }
    }
}
