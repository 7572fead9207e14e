//! The records of a virtual host. Policies come first, and whatever a record refers to comes before it.

use super::{Counters, Item, MqttSession, Progress, QueueRecord, RetainedMessage};
use crate::command::{ExchangeDefinition, Policy, PolicyKind, QueueDefinition};
use crate::ids::FeedId;
use crate::kinds::kinds;
use crate::message::{Death, MessageRef, Table};
use crate::{ChannelKey, ConnectionId, ConsumerId, Epoch, LogTime, Name, NodeId, QueueId};
use rkyv::{Archive, Deserialize, Serialize};

kinds! {
    #[derive(Clone, Debug)]
    pub enum HostRecord {
        /// The last numbers that were given out, and the counts that belong to no queue.
        Totals {
            last_queue: QueueId,
            topology_version: u64,
            last_letter_id_moved: u64,
            last_lease: u64,
            stale_settlements: u64,
            unroutable: u64,
            of_deleted_queues: Counters,
        } = 1,
        Policy { kind: PolicyKind, name: Name, policy: Policy } = 2,
        Exchange { name: Name, definition: ExchangeDefinition, is_plugin_type: bool } = 3,
        Queue {
            id: QueueId,
            name: Name,
            definition: QueueDefinition,
            owner: Option<(NodeId, ConnectionId)>,
            last_used: LogTime,
        } = 4,
        OfQueue { id: QueueId, record: QueueRecord } = 5,
        Binding { source: Name, key: Name, target: Target, arguments: Table } = 6,
        /// The next target of a consistent-hash exchange. Their order decides which keys each gets.
        HashTarget { exchange: Name, target: Target, weight: u32 } = 7,
        /// Messages that wait in a delaying exchange, each with the time at which it is due.
        Delayed { exchange: Name, messages: Vec<(LogTime, MessageRef)> } = 8,
        /// Stands for the `Delayed` records in a topology summary.
        DelayedCount { exchange: Name, count: u64 } = 9,
        /// The next of the dead letters that wait to be rewritten.
        Parked { death: Death, messages: Vec<MessageRef> } = 10,
        OfChannel { key: ChannelKey, record: ChannelRecord } = 11,
        ReplyAddress(Name) = 12,
        /// How much of the feed of a shovel or federation link has been taken.
        FeedProgress { feed_id: FeedId, progress: Progress } = 13,
        /// The queues and channels that the next entry has to look at. Only a repair leaves any.
        Pending { queues: Vec<QueueId>, channels: Vec<ChannelKey> } = 14,
        /// A policy has changed, and the exchanges and queues from these on still go by what it was before.
        PolicyChange {
            kind: PolicyKind,
            name: Name,
            before: Option<Policy>,
            next_exchange: Option<Name>,
            next_queue: QueueId,
        } = 15,
        /// The next of the messages that an `x-recent-history` exchange keeps.
        History { exchange: Name, messages: Vec<MessageRef> } = 16,
        /// The id of the last dead letter that was a replay of such a history.
        ReplayedThrough(u64) = 17,
        /// How many milliseconds the wall clock is ahead of the log's.
        WallClock(i64) = 18,
        MqttSession { client: Name, session: MqttSession } = 19,
        /// The next retained messages, with their topics.
        Retained(Vec<(Name, RetainedMessage)>) = 20,
        /// The last term whose leader has doubted the deliveries before it.
        DoubtingTerm(u64) = 21,
        /// The indexes and times of some entries, by which a message's age is known.
        EntryTimes(Vec<(u64, LogTime)>) = 22,
        /// A queue or an exchange that an unfinished restore has put messages into.
        Restored { name: Name, restore: FeedId } = 23,
    }

    /// Where a binding leads.
    #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum Target {
        Queue(QueueId) = 1,
        Exchange(Name) = 2,
    }

    #[derive(Clone, Debug)]
    pub enum ChannelRecord {
        /// Every channel has this record.
        Open { failed: bool, shared_prefetch: u16, prefetched: u64, awaiting_room: Vec<ConsumerId> } = 1,
        /// The epoch that the channel has with a queue that exists.
        Epoch { queue: QueueId, epoch: Epoch } = 2,
        /// A live epoch, and the last delivery number that was given out in it.
        Pair { epoch: Epoch, queue: QueueId, last_number: u64 } = 3,
        /// The next of an epoch's unsettled deliveries, with their numbers.
        Held { epoch: Epoch, deliveries: Vec<(u64, Held)> } = 4,
        ReplyAddress(Name) = 5,
        Lease(Name) = 6,
        ReadsFeed { queue: QueueId, feed: Name } = 7,
        WritesFeed(FeedId) = 8,
        WritesCopy(QueueId) = 9,
        InReaderGroup { consumer: ConsumerId, stream: QueueId, name: Name } = 10,
        /// The client id of the MQTT session that the channel has.
        MqttClient(Name) = 11,
    }
}

/// An unsettled delivery.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Held {
    pub item: Item,
    pub consumer: Option<ConsumerId>,
    pub no_ack: bool,
    pub since: LogTime,
}
