//! The records of one queue. Each is written only where it differs from a queue that has just been declared.

use crate::command::{Allowance, IdHash, Outcome, Selector, Serial};
use crate::ids::FeedId;
use crate::kinds::kinds;
use crate::message::{Fate, GroupKey, MessageRef, Reason};
use crate::{ChannelKey, ConsumerId, LogTime, Name};
use rkyv::{Archive, Deserialize, Serialize};

kinds! {
    #[derive(Clone, Debug)]
    pub enum QueueRecord {
        Counters(Counters) = 1,
        Times { deadline: Option<LogTime>, next_timeout: LogTime, is_draining: bool, doubted_through: u64 } = 2,
        /// How many of the queue's messages channels and feeds hold.
        Unacked(u64) = 3,
        /// The next of the channels that have an epoch with the queue.
        Channels(Vec<ChannelKey>) = 4,
        Consumers(ConsumerRecord) = 5,
        Ready(ReadyRecord) = 6,
        Delayed(Vec<Arrival>) = 7,
        /// Messages that have been returned, each with the time at which it is ready again.
        Retrying(Vec<(LogTime, Item)>) = 8,
        Groups(GroupRecord) = 9,
        Deduplication(DeduplicationRecord) = 10,
        /// The next of the dead letters that nothing has taken, and of those that are being tried again.
        Undelivered(Vec<(MessageRef, Reason)>) = 11,
        UndeliveredRetried(Vec<MessageRef>) = 12,
        UndeliveredPurged(Vec<MessageRef>) = 22,
        UndeliveredTimer { next_try: LogTime, interval: u64 } = 13,
        Feed { name: Name, record: FeedRecord } = 14,
        /// The queue is a mirror's copy. Its messages follow.
        Copy { feed_id: FeedId, progress: Progress, owner: (Name, Name), origin: Name } = 15,
        Copied(Vec<(Serial, Arrival)>) = 16,
        /// Stands for all of the queue's messages and ids in a topology summary.
        Counts(Box<Counts>) = 17,
        Fate { fate: Fate, count: u64 } = 18,
        /// The next of the messages that have fallen due in an exchange, and wait for room.
        Overdue(Vec<Arrival>) = 19,
        /// The next of the deliveries that are being settled. With no outcome, the broker took them back.
        Settling { outcome: Option<Outcome>, items: Vec<Item> } = 20,
        Stream(super::StreamRecord) = 21,
        /// The entry of the oldest ready message, in a topology summary.
        OldestEntry(u64) = 23,
        /// The bytes that have been enqueued.
        #[cfg(feature = "next-version")]
        Volume(u64) = 200 since 3,
    }

    #[derive(Clone, Debug)]
    pub enum ConsumerRecord {
        Turns { last_turn_number: u64, is_exclusive: bool } = 1,
        Consumer { channel: ChannelKey, id: ConsumerId, consumer: Consumer } = 2,
        /// The single active consumer, and the one that is to take over from it.
        Single { active: Option<(ChannelKey, ConsumerId)>, successor: Option<(ChannelKey, ConsumerId)> } = 3,
        /// No ready message is known to match this consumer's selector.
        AwaitsMatch { channel: ChannelKey, id: ConsumerId } = 4,
    }

    #[derive(Clone, Debug)]
    pub enum ReadyRecord {
        Order { last_place: u64, streak: u8 } = 1,
        Returned(Vec<Item>) = 2,
        /// The next messages of one priority that have never left the queue, as columns. The last two columns stop at
        /// the last message that has an expiry or a group.
        Fresh {
            level: u8,
            messages: Vec<MessageRef>,
            body_lens: Vec<u32>,
            expiries: Vec<LogTime>,
            groups: Vec<Option<GroupKey>>,
        } = 3,
        Selection { consumer: (ChannelKey, ConsumerId), record: SelectionRecord } = 4,
        /// The next of the messages that have taken a place during a scan, each with its priority level and that place.
        PlacedInScan(Vec<(MessageRef, u8, u64)>) = 5,
    }

    #[derive(Clone, Debug)]
    pub enum SelectionRecord {
        /// Each selector begins with this record, under its first consumer.
        Open { selector: Selector, others: Vec<(ChannelKey, ConsumerId)> } = 1,
        Matches(Vec<MessageRef>) = 2,
        /// The priority levels and the places of the next matches that are ready.
        Ready(Vec<(u8, u64)>) = 3,
        /// The first and the last entry of an unfinished scan, and who has been asked to do it.
        Scan { entries: (u64, u64), by: Option<(ChannelKey, ConsumerId)> } = 4,
        RemovedInScan(Vec<MessageRef>) = 5,
    }

    #[derive(Clone, Debug)]
    pub enum GroupRecord {
        LastPlace(u64) = 1,
        /// The message groups that have a message ready or unacked.
        InPlay(Vec<GroupKey>) = 2,
        /// The messages that wait for an earlier one of their group.
        Behind(Vec<Item>) = 3,
    }

    #[derive(Clone, Debug)]
    pub enum DeduplicationRecord {
        Counters { duplicates: u64, evicted: u64 } = 1,
        /// When each id was first seen, and its hash. The oldest come first.
        Ids(Vec<(i64, IdHash)>) = 2,
    }

    #[derive(Clone, Debug)]
    pub enum FeedRecord {
        /// Every feed begins with this record.
        Open {
            feed_id: FeedId,
            reader: Option<Reader>,
            absent_since: LogTime,
            acknowledged: u64,
            quota: Option<(u64, u64)>,
            is_watching: bool,
        } = 1,
        /// Each of these three is the next unacknowledged event.
        Taken(Item) = 2,
        Seen(MessageRef) = 3,
        Removed(Vec<Serial>) = 4,
        /// The messages, and the removals, of which a mirror has yet to be told.
        UnsentMessages(Vec<MessageRef>) = 5,
        UnsentRemovals(Vec<MessageRef>) = 6,
        /// The next unacknowledged event: ids, each with the time at which it was first seen.
        Ids(Vec<(i64, IdHash)>) = 7,
        /// The mirror has asked for the queue's ids. Those of which it has yet to be told follow.
        WatchesIds = 8,
        UnsentIds(Vec<(i64, IdHash)>) = 9,
        /// Amended messages, each with the earlier form that the mirror has.
        Amended(Vec<(MessageRef, MessageRef)>) = 10,
    }
}

/// A message with all that its queue knows of it.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Item {
    pub message: MessageRef,
    pub body_len: u32,
    pub expires: LogTime,
    pub level: u8,
    pub place: u64,
    pub returns: u32,
    /// The returns that the broker caused.
    pub excused: u32,
    pub is_released: bool,
    pub group: Option<GroupKey>,
}

/// A message that has yet to become ready for the first time.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Arrival {
    pub message: MessageRef,
    pub due: LogTime,
    pub ttl: u64,
    pub group: Option<GroupKey>,
    pub body_len: u32,
    pub priority: u8,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Counters {
    pub enqueued: u64,
    pub delivered: u64,
    pub acked: u64,
    pub returned: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Consumer {
    pub no_ack: bool,
    pub prefetch: u16,
    pub awaits_room: bool,
    pub allowance: Option<Allowance>,
    pub unacked: u64,
    pub credit: i64,
    pub priority: i64,
    pub arrival: u64,
    pub turn_number: Option<u64>,
}

/// The channel that reads a feed.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Reader {
    pub channel: ChannelKey,
    pub consumer: Option<ConsumerId>,
    pub window: u16,
    pub is_flowing: bool,
}

/// How many of a feed's events have been taken, which channel writes it, and when it was last resumed.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default)]
pub struct Progress {
    pub writer: Option<ChannelKey>,
    pub taken: u64,
    pub resumed: LogTime,
}

/// Each pair is a number of messages, and the bytes of their bodies.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default)]
pub struct Counts {
    pub ready: (u64, u64),
    pub delayed: (u64, u64),
    pub overdue: (u64, u64),
    pub behind: (u64, u64),
    pub copied: (u64, u64),
    pub groups: u64,
    pub ids: u64,
}
