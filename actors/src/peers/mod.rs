//! Links between nodes.
//!
//! A node dials each peer twice and sends only on those connections: one lane for votes, heartbeats and answers, and one
//! for all that is bulky, so that a heartbeat never waits behind a message. A frame that cannot be sent is dropped.

mod admission;
mod dial;
mod handshake;
mod receive;
mod survey;

pub(crate) use dial::{apply, call, keep_lane};
pub(crate) use receive::receive;
pub(crate) use survey::survey;

use crate::context::Context;
use crate::runtime::Watched;
use lockstep_protocol::NodeId;
use lockstep_protocol::peer::{Frame, Head, RaftKind};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::Notify;

const PING_INTERVAL: Duration = Duration::from_millis(500);

/// After this a connection is given up. TCP's own retries would keep a healed partition waiting for much longer.
const SILENCE_MAX: Duration = Duration::from_secs(3);

const CONTROL_ANSWER_BYTES_MAX: usize = 256 << 10;

const LANE_BYTES_MAX: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LaneKind {
    Control,
    Bulk,
}

#[derive(Default)]
pub(crate) struct Peers {
    /// It also changes when a lane connects or is lost.
    links: Watched<BTreeMap<NodeId, Arc<Link>>>,
    /// The addresses of a cluster that has a member of this node's name, while this node is in none.
    missed_by: Watched<Vec<String>>,
    /// What was last logged about refused connections, since a refused node keeps trying.
    refusals: Mutex<VecDeque<String>>,
    asked: survey::Asked,
}

#[derive(Default)]
struct Link {
    /// By kind.
    lanes: [Lane; 2],
    /// Where the peer last said that it is.
    address: Mutex<Option<String>>,
    /// Where it last answered.
    dialled: Mutex<String>,
    is_drained: AtomicBool,
}

#[derive(Default)]
struct Lane {
    /// Absent while the lane is not connected.
    queue: Mutex<Option<Queue>>,
    filled: Notify,
    /// The peer has dialled in, so it is worth dialling now.
    beckoned: Notify,
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    bytes: usize,
}

impl Peers {
    fn link(&self, peer: NodeId) -> Arc<Link> {
        self.links.update(|links| links.entry(peer).or_default().clone())
    }

    pub fn forget(&self, peer: NodeId) {
        self.links.update(|links| links.remove(&peer));
    }

    pub fn reaches(&self, peer: NodeId) -> bool {
        self.links.read(|links| links.get(&peer).is_some_and(|link| link.is_up()))
    }

    pub fn is_drained(&self, peer: NodeId) -> bool {
        self.links.read(|links| links.get(&peer).is_some_and(|link| link.is_drained.load(Ordering::Relaxed)))
    }

    /// Resolves once the peer has been out of reach for longer than it takes to dial it again.
    pub async fn lost(&self, peer: NodeId) {
        loop {
            self.links.wait(|links| links.get(&peer).is_none_or(|link| !link.is_up()).then_some(())).await;
            tokio::time::sleep(2 * PING_INTERVAL).await;
            if !self.reaches(peer) {
                return;
            }
        }
    }

    pub fn missed_by(&self) -> Vec<String> {
        self.missed_by.read(Vec::clone)
    }

    pub async fn missed_by_some(&self) {
        self.missed_by.wait(|addresses| addresses.first().map(drop)).await;
    }

    /// Whether the frame was queued.
    pub fn send(&self, to: NodeId, frame: impl Into<Frame>) -> bool {
        let frame = frame.into();
        let kind = match &frame.head {
            Head::Raft(_, message) if message.kind != RaftKind::Append => LaneKind::Control,
            Head::Ping { .. } | Head::Usage(_) | Head::Ask { .. } => LaneKind::Control,
            Head::Told { .. } if frame.weight() < CONTROL_ANSWER_BYTES_MAX => LaneKind::Control,
            _ => LaneKind::Bulk,
        };
        self.links.read(|links| links.get(&to).is_some_and(|link| link.lanes[kind as usize].push(frame)))
    }

    /// Tells them now what the next ping would.
    pub fn announce(&self, context: &Context) {
        context.peer_ids().into_iter().for_each(|peer| _ = self.send(peer, ping(context)));
    }
}

fn ping(context: &Context) -> Head {
    Head::Ping { alarms: context.alarms.of(context.id), is_drained: context.is_drained() }
}

impl Link {
    fn is_up(&self) -> bool {
        self.lanes[LaneKind::Control as usize].queue.lock().is_some()
    }
}

impl Lane {
    fn push(&self, frame: Frame) -> bool {
        let mut queue = self.queue.lock();
        let Some(queue) = queue.as_mut().filter(|queue| queue.bytes < LANE_BYTES_MAX) else { return false };
        queue.bytes += frame.weight();
        queue.frames.push_back(frame);
        self.filled.notify_one();
        true
    }

    fn pop(&self) -> Option<Frame> {
        let mut queue = self.queue.lock();
        let queue = queue.as_mut()?;
        queue.frames.pop_front().inspect(|frame| queue.bytes -= frame.weight())
    }
}

fn silence() -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::TimedOut, "it has gone silent")
}
