//! What a leader knows of its followers, and which of them it hands over to.

use super::Driver;
use lockstep_protocol::peer::{RaftKind, RaftMessage};
use lockstep_protocol::{GroupId, NodeId};
use std::time::Duration;
use tokio::time::Instant;

/// After this many ticks of silence a follower is not counted on.
const PRESENCE_TICKS: u64 = 3;

/// How long the preferred leader has to have been fit before it is handed to, and the pause between tries.
const STEADY_TICKS: u64 = 30;

#[derive(Clone, Copy, Default)]
pub(super) struct Follower {
    pub silent_ticks: u64,
    /// Whether the follower last said that it lacks nothing of its log, and that it would lead. Both begin as false.
    pub is_whole: bool,
    would_lead: bool,
    steady_ticks: u64,
    /// When the last heartbeat went out, until it is answered.
    heartbeat_sent: Option<Instant>,
    pub round_trip: Duration,
}

impl Follower {
    pub fn tick(&mut self) {
        (self.silent_ticks, self.heartbeat_sent) = (self.silent_ticks + 1, Some(Instant::now()));
        self.steady_ticks = if self.is_present() && self.would_lead { self.steady_ticks + 1 } else { 0 };
    }

    pub fn hear(&mut self, message: &RaftMessage) {
        (self.silent_ticks, self.is_whole, self.would_lead) = (0, message.is_whole, message.would_lead);
        if let Some(sent) = self.heartbeat_sent.take_if(|_| matches!(message.kind, RaftKind::HeartbeatResponse)) {
            self.round_trip = sent.elapsed();
        }
    }

    pub fn is_present(&self) -> bool {
        self.silent_ticks <= PRESENCE_TICKS
    }
}

impl Driver {
    pub(super) fn follower(&self, peer: NodeId) -> Follower {
        self.leadership.as_ref().and_then(|leadership| leadership.followers.get(&peer).copied()).unwrap_or_default()
    }

    pub(super) fn matched(&self, peer: NodeId) -> u64 {
        self.node.raft.prs().get(peer.0).map_or(0, |progress| progress.matched)
    }

    pub(super) fn would_lead(&self) -> bool {
        !self.should_yield() && !self.context.is_drained() && self.proposer.is_registered
    }

    /// The leader that the placement names. With one virtual host there is none, since there is no load to spread.
    pub(super) fn preferred_leader(&self) -> Option<NodeId> {
        let are_several = self.context.read_metadata(|metadata| metadata.virtual_hosts.len() > 1)?;
        self.placement(|placement| placement.leader).filter(|_| are_several && self.replica.group != GroupId::METADATA)
    }

    /// Hands over to the best voter that is present. Only a leader that cannot go on takes an unwilling one.
    pub(super) fn hand_over(&mut self) {
        let is_fit = |peer: &NodeId| {
            let follower = self.follower(*peer);
            follower.is_present() && (follower.would_lead || self.should_yield() || !self.is_voter())
        };
        let rank = |peer: &NodeId| {
            let is_wanted = self.placement(|placement| placement.wanted.contains(peer));
            (self.follower(*peer).would_lead, is_wanted, self.matched(*peer))
        };
        let voters = self.in_force.configuration.voters.iter().copied().filter(|node| *node != self.context.id);
        if let Some(successor) = voters.filter(is_fit).max_by_key(rank).filter(|_| self.leadership.is_some()) {
            self.node.transfer_leader(successor.0);
        }
    }

    pub(super) fn yield_to_preferred_leader(&mut self, recent_commit: u64) {
        let Some(successor) = self.preferred_leader().filter(|successor| *successor != self.context.id) else { return };
        let is_ready =
            self.in_force.configuration.voters.contains(&successor) && self.matched(successor) >= recent_commit;
        let follower = self.leadership.as_mut().and_then(|leadership| leadership.followers.get_mut(&successor));
        if let Some(follower) = follower.filter(|follower| is_ready && follower.steady_ticks >= STEADY_TICKS) {
            follower.steady_ticks = 0;
            self.node.transfer_leader(successor.0);
        }
    }
}
