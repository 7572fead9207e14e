//! The topology of a virtual host: its exchanges, bindings and policies, and routing by them.
//!
//! Routing only names queues and never changes one, so that the two could be put on different logs.

mod bindings;
mod delayed;
mod exchange;
mod exchanges;
mod hashing;
mod headers;
mod policies;
mod policy_change;
mod records;
mod route;

mod topic;

pub use exchange::BUILT_IN_EXCHANGE_TYPES;
pub use route::{Route, no_route};

use super::collections::{SharedMap, SharedSet};
use super::step::Step;
use super::{Change, Notice};
use crate::checkpoint::Target;
use crate::limits::ROUTING_STEPS_MAX;
use crate::message::Table;
use crate::{LogTime, Name};
use std::sync::Arc;

/// A search in an index takes about as long as following this many bindings.
const STEPS_PER_LOOKUP: u64 = 8;
/// The work of each change to the topology.
const CHANGE_COST: u64 = 64;

/// The work of removing a binding together with its queue or its exchange.
pub const UNBINDING_COST: u64 = 16;

/// A binding as its target knows it: the source, the key and the arguments.
type Bound = (Name, Name, Table);

#[derive(Clone, Debug, Default)]
pub struct Topology {
    exchanges: SharedMap<Name, Arc<exchange::Exchange>>,
    /// Every binding again, by its target.
    inbound: SharedSet<(Target, Bound)>,
    delayed: delayed::Delayed,
    policies: policies::Policies,
    policy_change: Option<policy_change::PolicyChange>,
    /// Counts the changes to queues, exchanges, bindings and policies.
    version: u64,
    /// The changes to announce at the end of the entry.
    changes: Vec<Change>,
    /// The work of the changes since the last `take_cost`.
    cost: u64,
}

/// The work of routing one message, which ends at a limit.
#[derive(Default)]
struct Steps {
    taken: u64,
    is_limited: bool,
}

impl Steps {
    pub fn look_up(&mut self, count: usize) {
        self.taken += count as u64 * STEPS_PER_LOOKUP;
    }

    pub fn follow<T>(&mut self, target: T) -> T {
        self.taken += 1;
        target
    }

    pub fn are_spent(&self) -> bool {
        self.is_limited && self.taken > ROUTING_STEPS_MAX
    }
}

impl Topology {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn note(&mut self, change: Change) {
        (self.version, self.cost) = (self.version + 1, self.cost + CHANGE_COST);
        self.changes.push(change);
    }

    pub(super) fn take_cost(&mut self) -> u64 {
        std::mem::take(&mut self.cost)
    }

    pub(super) fn announce_changes(&mut self, step: &mut Step) {
        self.changes.drain(..).for_each(|change| step.effects.announce(Notice::Topology(change)));
    }

    /// When an entry is next needed, for a delayed message or to go on with a change of policy.
    pub(super) fn next_deadline(&self) -> Option<LogTime> {
        self.policy_change.as_ref().map(|_| LogTime(0)).or_else(|| self.delayed.next_due())
    }
}
