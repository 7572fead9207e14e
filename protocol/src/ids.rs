//! The numbers that name things in the log.

use rkyv::{Archive, Deserialize, Serialize};
use std::fmt;
use uuid::Uuid;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// A member of the cluster. Never zero.
    NodeId(u64);
    /// A Raft group: the metadata group, or one virtual host.
    GroupId(u64);
    /// One run of a replica. Its connections and channels end with it.
    Incarnation(u64);
    /// A connection's id, which is unique within an incarnation.
    ConnectionId(u64);
    /// A channel's id, which is unique within an incarnation, unlike its number on the wire.
    ChannelId(u64);
    /// A consumer's id, which is unique within an incarnation, unlike its tag.
    ConsumerId(u64);
    /// A queue's id. It is never reused, so a redeclared queue is another queue.
    QueueId(u64);
    /// One lifetime of a channel-queue pair. Delivery numbers mean something only within it.
    Epoch(Uuid);
    /// Milliseconds on the Raft group's own clock, which never goes back.
    LogTime(u64);
    /// The hash of a checkpoint.
    Digest(u128);
}

/// Names a feed: the numbered events that a queue keeps for one shovel, federation link or mirror.
pub type FeedId = Epoch;

impl GroupId {
    /// The Raft group that holds users and the list of virtual hosts.
    pub const METADATA: Self = Self(0);
}

/// Records that come from no connection keep their order under these.
impl ConnectionId {
    pub const OPERATOR: Self = Self(0);
    pub const DEAD_LETTERS: Self = Self(u64::MAX);
}

impl LogTime {
    pub const NEVER: Self = Self(u64::MAX);

    pub fn plus(self, millis: u64) -> Self {
        Self(self.0.saturating_add(millis))
    }
}

/// Names a channel among all of a virtual host's.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub struct ChannelKey {
    pub node: NodeId,
    pub id: ChannelId,
}

/// A place in a Raft log, ordered as elections order logs: by term, then by index.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub term: u64,
    pub index: u64,
}

impl Position {
    /// Stands for a history of which nothing is known, so that no log is sure to cover it.
    pub const UNKNOWN: Self = Self { term: u64::MAX, index: u64::MAX };
}
