//! How a leader brings its Raft configuration to what the placement wants, one voter at a time.
//!
//! Each step follows from the log and the placement alone, so the next leader goes on where this one died.

use super::Driver;
use crate::shared::replica::Batch;
use lockstep_protocol::log::{Configuration, GroupCommand, MetadataCommand, PlacementCommand};
use lockstep_protocol::{GroupId, NodeId};
use std::collections::BTreeSet;

/// For how long a voter that has been demoted stays a learner, so that it can close its clients' connections.
const DEMOTED_TICKS: u64 = 5;

/// The pause between two tries at a proposal that may be lost on the way.
const RETRY_TICKS: u64 = 5;

enum Step {
    Reconfigure(Configuration),
    HandOver,
    Wait,
    Done,
}

impl Driver {
    /// Takes one step. `recent_commit` is how far a replica has to have come to count as caught up.
    pub(super) fn reconfigure(&mut self, recent_commit: u64) {
        if self.applied.as_ref().is_none_or(|it| it.position.term != self.node.raft.term) {
            return;
        }
        // Until this term has committed an entry, an earlier leader's configuration in another log could prevail.
        if !self.proposer.is_registered
            || !self.is_configuration_committed()
            || self.node.raft.lead_transferee.is_some()
        {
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
            Some((Step::Reconfigure(configuration), revision)) => {
                let configuration = Configuration { revision, ..configuration };
                self.propose_housekeeping(GroupCommand::Reconfigure(configuration.into()));
                self.handle_ready();
            }
            Some((Step::HandOver, _)) => self.hand_over(),
            Some((Step::Done, revision)) if is_retry_due => {
                let settled =
                    MetadataCommand::Placements(PlacementCommand::Settled { group: self.replica.group, revision });
                if let Some(metadata) = self.context.replica(GroupId::METADATA).filter(|metadata| metadata.is_led()) {
                    metadata.submit(Batch::of(settled));
                }
            }
            Some(_) => {}
            None => self.yield_to_preferred_leader(recent_commit),
        }
    }

    fn next_step(&self, wanted: &BTreeSet<NodeId>, revision: u64, recent_commit: u64) -> Step {
        let (own, mut configuration) = (self.context.id, self.in_force.configuration.clone());
        // A replica that has the last configuration was there after the move began, and not just lately.
        let reach = recent_commit.max(self.in_force.index);
        let is_able = |node: &NodeId| {
            let follower = self.follower(*node);
            *node == own || follower.is_present() && follower.is_whole && self.matched(*node) >= reach
        };
        let with_majority =
            |configuration: Configuration| match configuration.voters.iter().filter(|node| is_able(node)).count() {
                able if able >= configuration.majority() => Step::Reconfigure(configuration),
                _ => Step::Wait,
            };
        if configuration.revision < revision || wanted.iter().any(|node| !configuration.includes(*node)) {
            configuration.learners.extend(wanted.difference(&configuration.voters));
            return Step::Reconfigure(configuration);
        }
        if let Some(ready) = configuration.learners.intersection(wanted).copied().find(is_able) {
            configuration.learners.remove(&ready);
            configuration.voters.insert(ready);
            return with_majority(configuration);
        }
        // A voter stays until its successor votes, so that a move never leaves fewer copies than it found.
        let spare =
            configuration.voters.difference(wanted).copied().filter(|_| wanted.is_subset(&configuration.voters));
        match spare.min_by_key(|node| (*node == own, is_able(node))) {
            Some(node) if node == own => Step::HandOver,
            Some(node) => {
                configuration.voters.remove(&node);
                configuration.learners.insert(node);
                with_majority(configuration)
            }
            None if configuration.learners.is_subset(wanted) && configuration.voters == *wanted => Step::Done,
            None if configuration.learners.is_subset(wanted) => Step::Wait,
            None if self.ticks < self.in_force.since_tick + DEMOTED_TICKS => Step::Wait,
            None => {
                configuration.learners.retain(|node| wanted.contains(node));
                Step::Reconfigure(configuration)
            }
        }
    }
}
