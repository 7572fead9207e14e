//! The messages that a replica's actors are sent.

use super::Replica;
use super::batch::Batch;
use crate::runtime::{Address, Permit};
use bytes::Bytes;
use lockstep_protocol::log::{Entry, GroupCommand};
use lockstep_protocol::machine::{DigestReport, Machine};
use lockstep_protocol::message::Span;
use lockstep_protocol::peer::{Fetch, Fetched, RaftMessage};
use lockstep_protocol::{ConnectionId, Incarnation, LogTime, NodeId, Position, QueueId};
use lockstep_storage::{Bodies, Error, Snapshot};
use ractor::ActorCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::oneshot;

pub(crate) struct Actors {
    pub raft: Address<ToRaft>,
    pub applier: Address<ToApplier>,
    pub checkpointer: Address<ToCheckpointer>,
    pub snapshot_sender: Address<FetchRequest>,
    pub dead_letter_worker: Address<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PeerEvent {
    /// What was sent to the peer before now may have been lost.
    Connected,
    /// The peer's end of a connection was closed, as happens when its process dies.
    Reset,
    /// Nothing has come from the peer for longer than a leader is ever silent.
    Silent,
}

pub(crate) enum ToGroup {
    Open,
    Failed(Incarnation, Error),
    /// This incarnation can no longer serve, for this reason.
    Spent(Incarnation, &'static str),
    Install(Incarnation, Snapshot),
    /// The state that was agreed on at this index cannot be had from anybody.
    VerdictLost(Incarnation, u64),
}

pub(crate) enum ToRaft {
    Start,
    Tick,
    /// A step of an election that does not wait for a timeout.
    FastElection,
    /// The machine's next deadline may have come.
    Deadline,
    /// An application's test skips this many milliseconds.
    AdvanceClock(u64),
    /// Goes to the back of the mailbox, so that all that is waiting shares one round.
    Flush,
    Submit(Batch),
    Ping(oneshot::Sender<()>),
    /// The batches that could wait have done so for long enough.
    WaitOver,
    Housekeeping(GroupCommand),
    Message(NodeId, RaftMessage, Vec<Bytes>),
    Forwarded {
        proposal: Bytes,
        oldest: u64,
        /// The only term in which it may be appended.
        term: u64,
    },
    Received(NodeId, Position),
    Peer(NodeId, PeerEvent),
    Synced(u64),
    /// Records of this connection that the machine has not applied. It comes ahead of the `Applied` for their entry.
    Deferred(ConnectionId, Vec<u8>),
    Applied(Applied),
    /// Old entries from this index, for a follower.
    Read(u64, Vec<Entry>),
    Collected(Position),
    /// This replica's machine is wrong, so another should lead.
    Yield,
    HandOver,
}

pub(crate) enum ToApplier {
    /// All entries up to this index are committed, and on this node's disk.
    Committed(u64),
    /// The next entries, which a majority has received and only a crash can keep from being committed.
    Appended(Vec<Entry>, Permit),
    Inspect(Box<dyn FnOnce(&Machine) + Send>),
    /// Asks for [`Applied::messages_removed`] afresh, which means going through every queue.
    Recount,
    /// The state is known to be wrong.
    Halt,
}

/// What Raft needs to know of the machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct Applied {
    pub position: Position,
    pub time: LogTime,

    /// This node's registered incarnation, and the number of its last applied proposal.
    pub incarnation: Option<Incarnation>,
    pub number: u64,
    /// The peers whose clients hold something.
    pub holders: Vec<(NodeId, Incarnation)>,
    /// The id of the last parked dead letter.
    pub last_parked: Option<u64>,
    pub deadline: Option<LogTime>,
    pub last_checkpoint: u64,
    /// The weight of the entries since the last checkpoint, not counting those that only compare checkpoints.
    pub bytes_since_checkpoint: u64,
    /// How many fewer messages there are than at that checkpoint.
    pub messages_removed: u64,
    /// Whether any node's client was given a delivery that need not have waited for a sync.
    pub has_classic_deliveries: bool,
}

pub(crate) enum ToCheckpointer {
    Checkpoint(Box<Machine>),
    Report(DigestReport),
    Adopt(DigestReport),
    /// The leader's log starts after this index, which this replica has not reached.
    Behind {
        leader: NodeId,
        index: u64,
    },

    Review,
}

pub(crate) struct FetchRequest {
    pub fetch: Fetch,
    pub asker: tokio::sync::oneshot::Sender<(Fetched, Vec<Bytes>)>,
}

pub(crate) enum ToQueues {
    Load(Load),
    StopIdle,
}

/// Asks a queue actor to read message bodies from disk.
pub(crate) struct Load {
    pub replica: Arc<Replica>,
    pub queue: QueueId,
    /// The most urgent span comes first.
    pub spans: Vec<Span>,
    pub asker: tokio::sync::oneshot::Sender<Loaded>,
}

/// The messages of each span that was read, or `None` for a span that has been collected.
pub(crate) type Loaded = BTreeMap<Span, Option<Bodies>>;

/// The supervisors under which a client's actors are started.
#[derive(Clone)]
pub(crate) struct Supervisors {
    pub channel: ActorCell,
    pub consumer: ActorCell,
    pub queue: Address<ToQueues>,
}
