//! When to stand for election: after a timeout, or at once when there is good reason to think that nobody leads.

use super::Driver;
use crate::shared::replica::{Majority, ToRaft};
use lockstep_protocol::NodeId;
use std::ops::Range;
use std::time::Duration;

/// How long a follower waits for a silent leader.
pub(super) const TIMEOUT_TICKS: Range<usize> = 5..8;

/// A candidate waits twice as long after each term without a leader, since a vote on a slow disk takes several syncs.
pub(super) const DOUBLINGS_MAX: usize = 3;

const WARNING_TICKS: usize = 20;
/// After so long without a leader, connections are told that they are blocked, and then they are closed.
const BLOCKING_TICKS: usize = 14;
const CLOSING_TICKS: usize = 300;

/// In a fast election, which waits for no timeout, voters take turns of this length so as not to split the vote.
const TURN: Duration = Duration::from_millis(20);
const TURNS: usize = 25;

/// The turns for which a member stands back when another's election is under way.
const HOLD_TURNS: usize = 8;

#[derive(Default)]
pub(super) struct Election {
    /// The election timeout. It is drawn here, since raft-rs would draw it from a generator that no seed replays.
    timeout_ticks: usize,
    fast: Option<FastElection>,
    hold: usize,
    leaderless_terms: usize,
    leaderless_ticks: usize,
}

struct FastElection {
    turn: usize,
    /// Which turns are this member's: `rank` of every `of`.
    rank: usize,
    of: usize,
}

impl Election {
    pub fn begin_term(&mut self) {
        self.leaderless_terms += 1;
        self.hold_back();
    }

    pub fn note_leader(&mut self) {
        (self.leaderless_terms, self.leaderless_ticks) = (0, 0);
    }

    pub fn hold_back(&mut self) {
        self.hold = HOLD_TURNS;
    }
}

impl Driver {
    /// Tells the connections whether there is a majority. They stay for as long as what they hold may still be theirs.
    pub(super) fn tell_of_majority(&self) {
        let majority = match self.election.leaderless_ticks {
            ..BLOCKING_TICKS => Majority::Present,
            ticks if ticks < CLOSING_TICKS.max(self.node_timeout_ticks() as usize) => Majority::Missing,
            _ => Majority::Lost,
        };
        if std::mem::replace(&mut *self.replica.majority.lock(), majority) != majority {
            self.context.client_table.review_group(self.replica.group);
        }
    }

    pub(super) fn tick_election(&mut self) {
        self.election.leaderless_ticks += usize::from(self.leader().is_none());
        if self.election.leaderless_ticks == WARNING_TICKS {
            let group = self.replica.group;
            tracing::warn!(
                "group {group} has no leader: its clients are blocked until a majority can be reached{}",
                self.context.host_note(self.replica.group)
            );
        }
        // With a vote on its way to the disk, the election has not begun for the others.
        if self.leader().is_none() && !self.writes.is_idle() {
            return;
        }
        if self.is_short_of_floor() || !self.is_voter() && self.leadership.is_none() {
            return self.tick_without_standing();
        }
        if self.election.timeout_ticks == 0 || self.node.raft.election_elapsed == 1 && self.leadership.is_none() {
            let [draw] = self.context.platform.random();
            self.election.timeout_ticks = TIMEOUT_TICKS.start + usize::from(draw) % TIMEOUT_TICKS.len();
        }
        let doublings = self.election.leaderless_terms.saturating_sub(1).min(DOUBLINGS_MAX);
        self.node.raft.set_randomized_election_timeout(self.election.timeout_ticks << doublings);
        let followed = self.leader().filter(|leader| *leader != self.context.id);
        self.node.tick();
        // If the vote is split, the next try should not take another whole timeout.
        if followed.is_some() && self.leader().is_none() {
            self.start_fast_election(followed);
        }
    }

    fn tick_without_standing(&mut self) {
        // The lease on the last leader still has to run out, or this replica would never vote.
        self.node.raft.election_elapsed += 1;
        if self.node.raft.election_elapsed < 2 * TIMEOUT_TICKS.end {
            return;
        }
        if self.is_demoted_in_doubt() && !self.is_short_of_floor() && self.writes.is_idle() {
            self.node.raft.election_elapsed = 0;
            let _ = self.node.campaign();
        } else if self.leader().is_some() {
            self.node.raft.become_follower(self.node.raft.term, raft::INVALID_ID);
        }
    }

    /// Stands in turns, without a timeout. A needless try is harmless: those who hear a leader ignore pre-votes.
    pub(super) fn start_fast_election(&mut self, dead: Option<NodeId>) {
        if !self.is_voter() {
            return;
        }
        let (living, first) =
            (self.in_force.configuration.voters.iter().filter(|it| Some(**it) != dead), self.preferred_leader());
        let order = |node: NodeId| (Some(node) != first, node);
        let rank = living.clone().filter(|node| order(**node) < order(self.context.id)).count();
        let fast = FastElection { turn: 0, rank, of: living.count() };
        if dead.is_some() || self.ticks == 0 && self.election.fast.is_none() {
            self.election.hold = 0;
        }
        if self.election.fast.replace(fast).is_none() {
            self.take_election_turn();
        }
    }

    pub(super) fn take_election_turn(&mut self) {
        let is_leaderless = self.leader().is_none();
        let Some(fast) = self.election.fast.take().filter(|fast| is_leaderless && fast.turn < TURNS) else {
            return;
        };
        if self.writes.is_idle() {
            self.election.hold = self.election.hold.saturating_sub(1);
        }
        let is_own_turn = fast.turn % fast.of == fast.rank && self.election.hold == 0;
        let is_fit = self.is_voter() && !self.is_short_of_floor() && !self.should_yield() && !self.context.is_drained();
        if is_own_turn && is_fit && self.writes.is_idle() {
            let _ = self.node.campaign();
        }
        self.election.fast = Some(FastElection { turn: fast.turn + 1, ..fast });
        self.myself.send_after(TURN, ToRaft::FastElection);
    }
}
