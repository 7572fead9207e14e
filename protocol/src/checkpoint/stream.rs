//! The records of one stream, beside those that it has as a queue.

use crate::command::{Chunk, Compaction};
use crate::kinds::kinds;
use crate::{ChannelKey, ConsumerId, Name};
use rkyv::{Archive, Deserialize, Serialize};

kinds! {
    #[derive(Clone, Debug)]
    pub enum StreamRecord {
        Totals(StreamTotals) = 1,
        Compaction(Compaction) = 2,
        /// The next chunks. A topology summary has none.
        Chunks(Vec<Chunk>) = 3,
        /// The next stored offsets, and the next producers' sequence numbers, by their names.
        Offsets(Vec<(Name, u64)>) = 4,
        Sequences(Vec<(Name, u64)>) = 5,
        ReaderGroup { name: Name, group: ReaderGroup } = 6,
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct StreamTotals {
    /// The first offset that is retained, and the one that the next message gets.
    pub first: u64,
    pub next: u64,
    /// The offset after the last retained message. It is lower than `next` if compaction has dropped the last.
    pub end: u64,
    /// The first offset of the latest append, the index of its entry, and its time in milliseconds since 1970.
    pub last_append: u64,
    pub last_index: u64,
    pub last_time: u64,
    /// The retained messages, and the bytes of their records.
    pub messages: u64,
    pub bytes: u64,
    /// The messages that were dropped as duplicates.
    pub duplicates: u64,
    /// A running hash of all that has been appended, which puts the content into the checkpoint's digest.
    pub hash: u64,
    /// Changes with each rewrite.
    pub revision: u64,
}

/// The readers that share a name, of which one reads at a time.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub struct ReaderGroup {
    /// The members in the order in which they joined.
    pub members: Vec<(ChannelKey, ConsumerId)>,
    pub active: Option<(ChannelKey, ConsumerId)>,
    pub is_stepping_down: bool,
    /// The stream's place in its super stream, which spreads the partitions over the members.
    pub partition: Option<u64>,
}
