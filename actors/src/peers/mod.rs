//! Links between nodes.
//!
//! A node dials each peer twice and sends only on those connections: one lane for votes, heartbeats and answers, and one
//! for all that is bulky, so that a heartbeat never waits behind a message. A frame that cannot be sent is dropped.

mod dial;
mod handshake;
mod receive;
mod survey;

pub(crate) use dial::keep_lane;
pub(crate) use receive::receive;
pub(crate) use survey::survey;

use lockstep_protocol::NodeId;
use lockstep_protocol::peer::{Alarms, Frame, Head, RaftKind};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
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

pub(crate) struct Peers {
    lanes: BTreeMap<(NodeId, LaneKind), Lane>,
    /// What was last logged about refused connections, since a refused node keeps trying.
    refusals: Mutex<VecDeque<String>>,
    asked: survey::Asked,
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
    pub fn new(own: NodeId, members: usize) -> Self {
        let peers = (1..=members as u64).map(NodeId).filter(|id| *id != own);
        let keys = peers.flat_map(|id| [(id, LaneKind::Control), (id, LaneKind::Bulk)]);
        Self {
            lanes: keys.map(|key| (key, Lane::default())).collect(),
            refusals: Mutex::default(),
            asked: Default::default(),
        }
    }

    pub fn lanes(&self) -> impl Iterator<Item = (NodeId, LaneKind)> {
        self.lanes.keys().copied()
    }

    pub fn reaches(&self, peer: NodeId) -> bool {
        self.lanes.get(&(peer, LaneKind::Control)).is_some_and(|lane| lane.queue.lock().is_some())
    }

    /// Whether the frame was queued.
    pub fn send(&self, to: NodeId, frame: impl Into<Frame>) -> bool {
        let frame = frame.into();
        let kind = match &frame.head {
            Head::Raft(_, message) if message.kind != RaftKind::Append => LaneKind::Control,
            Head::Ping(_) | Head::Usage(_) | Head::Ask { .. } => LaneKind::Control,
            Head::Told { .. } if frame.weight() < CONTROL_ANSWER_BYTES_MAX => LaneKind::Control,
            _ => LaneKind::Bulk,
        };
        self.lanes.get(&(to, kind)).is_some_and(|lane| lane.push(frame))
    }

    pub fn announce(&self, alarms: Alarms) {
        for (peer, _) in self.lanes().filter(|(_, kind)| *kind == LaneKind::Control) {
            self.send(peer, Head::Ping(alarms));
        }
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
