//! What channels and the stream worker ask of a stream.

use crate::kinds::kinds;
use crate::message::MessageRef;
use crate::{ConsumerId, Name, QueueId};
use rkyv::{Archive, Deserialize, Serialize};

kinds! {
    /// Those before `Advance` get exactly one answer.
    #[derive(Clone, Debug, PartialEq)]
    pub enum StreamCommand {
        /// Gets the stream's state, with the offset and the sequence number that it has under this name.
        Inspect { stream: Name, name: Name, purpose: StreamUse } = 1,
        /// Adds a reader to the reader group of this name, of which one member reads at a time. Gets the state too.
        Join { stream: Name, name: Name, consumer: ConsumerId, super_stream: Option<Name> } = 2,
        /// Stores an offset under a name, or with `None` forgets the name.
        Store { stream: Name, name: Name, offset: Option<u64> } = 3,
        /// Gets the streams that are bound to this exchange, in their order.
        Partitions(Name) = 4,
        Advance(Advance) = 5,
        /// The reader has stopped as it was asked to, so the next of its group may start.
        StepDown(ConsumerId) = 6,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub enum StreamUpkeep {
        Compacted { stream: QueueId, compaction: Compaction } = 1,
        /// Follows a stream's messages in a backup.
        Restore { stream: Name, next: u64, offsets: Vec<(Name, u64)>, sequences: Vec<(Name, u64)> } = 2,
    }
}

impl From<StreamCommand> for super::ChannelCommand {
    fn from(command: StreamCommand) -> Self {
        Self::Stream(command.into())
    }
}

/// What a stream is looked at for, which decides the permission that it takes.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum StreamUse {
    Locate,
    Read,
    /// Reading on from the offset that is stored under the name.
    Resume,
    Write,
}

/// Moves a stored offset on, for a reader whose messages up to there have been acked.
///
/// In a transaction the stored offset has to be `after`, so that of two readers only one commits each message.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Advance {
    pub stream: QueueId,
    pub name: Name,
    pub after: Option<u64>,
    pub offset: u64,
}

/// How far a stream has been compacted.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Compaction {
    /// The header that held the keys.
    pub key: Name,
    /// No two messages before this offset have the same key.
    pub end: u64,
    /// The time of the oldest tombstone among those.
    pub oldest_tombstone: Option<u64>,
}

/// Consecutive records of one entry that hold a stream's messages. It is all that the machine keeps of them.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Chunk {
    pub records: MessageRef,
    /// The first offset, and the one after the last. Compaction leaves fewer messages than offsets.
    pub first: u64,
    pub end: u64,
    pub messages: u32,
    /// The most bytes that unpacking its sub-batches adds.
    pub growth: u32,
    /// How many payloads at the start of the records were duplicates.
    pub skipped: u32,
    /// When the first message was appended, in milliseconds since 1970.
    pub time: u64,
    /// When the last one was, on the log's clock. Retention goes by this, so that a wrong wall clock drops nothing.
    pub appended: i64,
}

/// A stream's offsets at one moment.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct StreamState {
    pub id: QueueId,
    /// The first offset that is retained, and the one that the next message gets.
    pub first: u64,
    pub next: u64,
    /// The first offset that the latest append gave out, or the last retained one if that is lower.
    pub last_append: u64,
    /// The offset after the last retained message.
    pub end: u64,
    pub stored_offset: Option<u64>,
    /// The highest publishing id of the named producer.
    pub sequence: Option<u64>,
}
