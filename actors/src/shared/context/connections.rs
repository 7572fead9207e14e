//! The frames that wait for each peer, and whether it is within reach.

use super::Context;
use crate::runtime::Watched;
use bytes::Bytes;
use lockstep_protocol::NodeId;
use lockstep_protocol::archive::Encode;
use lockstep_protocol::peer::{Frame, Head, Question, RaftKind};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{Notify, oneshot};

pub(crate) const PING_INTERVAL: Duration = Duration::from_millis(500);

const CONTROL_ANSWER_BYTES_MAX: usize = 256 << 10;

const QUEUED_BYTES_MAX: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ConnectionKind {
    Control,
    Bulk,
}

#[derive(Default)]
pub(crate) struct Peers {
    /// Each peer's state. Its watchers are also woken when a peer connection is made or lost.
    pub states: Watched<BTreeMap<NodeId, Arc<Peer>>>,
    /// The addresses of a cluster that has a member of this node's name, while this node is in none.
    pub missed_by: Watched<Vec<String>>,
    /// What was last logged about refused connections, since a refused node keeps trying.
    pub refusals: Mutex<VecDeque<String>>,
    /// A node with which this one shares no version has dialled it since the last check.
    pub has_unreadable_caller: AtomicBool,
    /// The members that have been admitted since the start, each with whether it knew of a founded cluster.
    pub met: Watched<BTreeMap<NodeId, bool>>,
    /// Held while generations are compared, so that no second connection gets past an old copy meanwhile.
    pub comparing: tokio::sync::Mutex<()>,
    /// Where the answer to each open question goes.
    pub asked: Mutex<BTreeMap<u64, oneshot::Sender<Vec<Bytes>>>>,
}

#[derive(Default)]
pub(crate) struct Peer {
    /// The two peer connections, indexed by [`ConnectionKind`].
    pub connections: [PeerConnection; 2],
    /// Where the peer last said that it is.
    pub address: Mutex<Option<String>>,
    /// The address at which the peer last answered.
    pub dialled: Mutex<String>,
    pub is_drained: AtomicBool,
    /// The generations that go in each direction's pings. Zero is none yet.
    pub told: AtomicU64,
    pub heard: AtomicU64,
    /// When a frame last began to come from the peer, unless it has been reported as silent since.
    pub last_frame: Mutex<Option<tokio::time::Instant>>,
}

#[derive(Default)]
pub(crate) struct PeerConnection {
    /// The frames to send, which are absent while the peer is not connected.
    pub queue: Mutex<Option<Queue>>,
    pub filled: Notify,
    /// The peer has dialled in, so it is worth dialling now.
    pub has_dialled_in: Notify,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// The latest format version that the peer and this node share.
    version: u32,
    frames: Frames,
    /// Nothing holds back the sender of direct replies, so they wait apart, and cannot crowd out Raft's frames.
    replies: Frames,
    /// How many bytes of other frames go ahead of the next reply.
    bytes_before_reply: usize,
}

#[derive(Default)]
struct Frames {
    all: VecDeque<Frame>,
    bytes: usize,
}

impl Queue {
    pub fn of_version(version: u32) -> Self {
        Self { version, ..Self::default() }
    }

    fn push(&mut self, frame: Frame) -> bool {
        let frames = if matches!(frame.head, Head::Reply { .. }) { &mut self.replies } else { &mut self.frames };
        let is_taken = frames.bytes < QUEUED_BYTES_MAX && frame.head.version() <= self.version;
        if is_taken {
            frames.bytes += frame.weight();
            frames.all.push_back(frame);
        }
        is_taken
    }

    /// Gives the replies and the other frames equal shares of the bytes, while both wait.
    fn pop(&mut self) -> Option<Frame> {
        let is_reply = !self.replies.all.is_empty() && (self.bytes_before_reply == 0 || self.frames.all.is_empty());
        let frames = if is_reply { &mut self.replies } else { &mut self.frames };
        let frame = frames.all.pop_front()?;
        let bytes = frame.weight();
        frames.bytes -= bytes;
        self.bytes_before_reply = if is_reply { bytes } else { self.bytes_before_reply.saturating_sub(bytes) };
        Some(frame)
    }
}

impl Peers {
    pub fn state(&self, peer: NodeId) -> Arc<Peer> {
        self.states.update(|states| states.entry(peer).or_default().clone())
    }

    pub fn reaches(&self, peer: NodeId) -> bool {
        self.states.read(|states| states.get(&peer).is_some_and(|state| state.is_up()))
    }

    /// The generations that peers have told this process.
    pub fn heard(&self) -> BTreeMap<NodeId, u64> {
        let heard = |(peer, state): (&NodeId, &Arc<Peer>)| (*peer, state.heard.load(Ordering::SeqCst));
        self.states.read(|states| states.iter().map(heard).filter(|(_, generation)| *generation > 0).collect())
    }

    pub fn is_drained(&self, peer: NodeId) -> bool {
        self.states.read(|states| states.get(&peer).is_some_and(|state| state.is_drained.load(Ordering::Relaxed)))
    }

    /// Resolves once the peer has been out of reach for longer than it takes to dial it again.
    pub async fn lost(&self, peer: NodeId) {
        loop {
            self.states.wait(|states| states.get(&peer).is_none_or(|state| !state.is_up()).then_some(())).await;
            tokio::time::sleep(2 * PING_INTERVAL).await;
            if !self.reaches(peer) {
                return;
            }
        }
    }

    pub fn missed_by(&self) -> Vec<String> {
        self.missed_by.read(Vec::clone)
    }

    /// Queues a frame, and returns whether it did. A frame of a kind that the peer does not know is not queued.
    pub fn send(&self, to: NodeId, frame: impl Into<Frame>) -> bool {
        let frame = frame.into();
        let kind = match &frame.head {
            Head::Raft { message, .. } if message.kind != RaftKind::Append => ConnectionKind::Control,
            Head::Ask { question: Question::Fetch { .. }, .. } => ConnectionKind::Bulk,
            Head::Ping { .. } | Head::Usage(_) | Head::Ask { .. } | Head::Received { .. } => ConnectionKind::Control,
            Head::Told { .. } if frame.weight() < CONTROL_ANSWER_BYTES_MAX => ConnectionKind::Control,
            _ => ConnectionKind::Bulk,
        };
        self.states.read(|states| states.get(&to).is_some_and(|state| state.connections[kind as usize].push(frame)))
    }

    /// Pings every peer now, so that they hear of a change at once.
    pub fn announce(&self, context: &Context) {
        for state in self.states.read(BTreeMap::clone).into_values() {
            state.connections[ConnectionKind::Control as usize].push(ping(context, &state).into());
        }
    }
}

pub(crate) fn reached(states: &BTreeMap<NodeId, Arc<Peer>>) -> Vec<NodeId> {
    states.iter().filter(|(_, state)| state.is_up()).map(|(peer, _)| *peer).collect()
}

pub(crate) fn ping(context: &Context, state: &Peer) -> Head {
    let generation = state.told.load(Ordering::SeqCst);
    Head::Ping { alarms: context.alarms.of(context.id), is_drained: context.is_drained(), generation }
}

impl Peer {
    pub fn is_up(&self) -> bool {
        self.connections[ConnectionKind::Control as usize].queue.lock().is_some()
    }
}

impl PeerConnection {
    pub fn push(&self, frame: Frame) -> bool {
        let is_taken = self.queue.lock().as_mut().is_some_and(|queue| queue.push(frame));
        is_taken.then(|| self.filled.notify_one());
        is_taken
    }

    pub fn pop(&self) -> Option<Frame> {
        self.queue.lock().as_mut()?.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use lockstep_protocol::{ChannelId, GroupId};

    #[test]
    fn direct_replies_neither_crowd_out_other_frames_nor_starve_behind_them() {
        let (mut queue, blobs, group) = (Queue::of_version(2), vec![Bytes::from(vec![0; 1 << 20])], GroupId(1));
        let reply = || Frame { head: Head::Reply { group, channel: ChannelId(1) }, blobs: blobs.clone() };
        while queue.push(reply()) {}
        for _ in 0..3 {
            assert!(queue.push(Frame { head: Head::Propose { group, oldest: 0, term: 0 }, blobs: blobs.clone() }));
        }
        let are_replies = [(); 7].map(|()| matches!(queue.pop().unwrap().head, Head::Reply { .. }));
        assert_eq!(are_replies, [true, false, true, false, true, false, true]);
    }
}
