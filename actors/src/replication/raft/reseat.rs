//! How a leader brings its group's seats to what the registry wants, one voter at a time.
//!
//! Each step follows from the log and the placement alone, so the next leader goes on where this one died.

use super::Driver;
use crate::shared::replica::Batch;
use lockstep_protocol::log::{GroupCommand, LayoutCommand, RegistryCommand, Seats};
use lockstep_protocol::{GroupId, NodeId};
use std::collections::BTreeSet;

/// For how long a voter that has been demoted stays a learner, so that it can take leave of its clients.
const PARTING_TICKS: u64 = 5;

/// The rest between two tries at what may be lost on the way.
const RETRY_TICKS: u64 = 5;

enum Step {
    Seat(Seats),
    HandOver,
    Wait,
    Done,
}

impl Driver {
    /// `recent_commit` is how far a replica has to have come to count as caught up.
    pub(super) fn reseat(&mut self, recent_commit: u64) {
        if self.applied.as_ref().is_none_or(|it| it.position.term != self.node.raft.term) {
            return;
        }
        // Without an entry of this term committed, seats that an earlier leader left in some other log could still prevail.
        if !self.proposer.is_registered() || !self.is_seating_committed() || self.node.raft.lead_transferee.is_some() {
            return;
        }
        let is_retry_due = self.ticks.is_multiple_of(RETRY_TICKS);
        if is_retry_due {
            self.consider_upgrade();
        }
        let aim = self.placement(|it| {
            it.is_moving.then(|| (self.next_step(&it.wanted, it.revision, recent_commit), it.revision))
        });
        match aim.flatten() {
            Some((Step::Seat(seats), revision)) => {
                self.propose_upkeep(GroupCommand::Seat(Seats { revision, ..seats }.into()));
                self.handle_ready();
            }
            Some((Step::HandOver, _)) => self.hand_over(),
            Some((Step::Done, revision)) if is_retry_due => {
                let settled = RegistryCommand::Layout(LayoutCommand::Settled { group: self.replica.group, revision });
                if let Some(registry) = self.context.replica(GroupId::REGISTRY).filter(|registry| registry.is_led()) {
                    registry.submit(Batch::of(settled));
                }
            }
            Some(_) => {}
            None => self.defer_to_the_appointed(recent_commit),
        }
    }

    fn next_step(&self, wanted: &BTreeSet<NodeId>, revision: u64, recent_commit: u64) -> Step {
        let (own, mut seats) = (self.context.id, self.seating.seats.clone());
        // One that has the last seats was there after the move began, and not just lately.
        let reach = recent_commit.max(self.seating.index);
        let is_able = |node: &NodeId| {
            let follower = self.follower(*node);
            *node == own || follower.is_present() && follower.is_whole && self.matched(*node) >= reach
        };
        let with_majority = |seats: Seats| match seats.voters.iter().filter(|node| is_able(node)).count() {
            able if able >= seats.majority() => Step::Seat(seats),
            _ => Step::Wait,
        };
        if seats.revision < revision || wanted.iter().any(|node| !seats.includes(*node)) {
            seats.learners.extend(wanted.difference(&seats.voters));
            return Step::Seat(seats);
        }
        if let Some(ready) = seats.learners.intersection(wanted).copied().find(is_able) {
            seats.learners.remove(&ready);
            seats.voters.insert(ready);
            return with_majority(seats);
        }
        // A voter stays until its successor votes, so that a move never leaves fewer copies than it found.
        let spare = seats.voters.difference(wanted).copied().filter(|_| wanted.is_subset(&seats.voters));
        match spare.min_by_key(|node| (*node == own, is_able(node))) {
            Some(node) if node == own => Step::HandOver,
            Some(node) => {
                seats.voters.remove(&node);
                seats.learners.insert(node);
                with_majority(seats)
            }
            None if seats.learners.is_subset(wanted) => {
                if seats.voters == *wanted {
                    Step::Done
                } else {
                    Step::Wait
                }
            }
            None if self.ticks < self.seating.since_tick + PARTING_TICKS => Step::Wait,
            None => {
                seats.learners.retain(|node| wanted.contains(node));
                Step::Seat(seats)
            }
        }
    }
}
