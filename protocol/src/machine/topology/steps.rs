//! The work of routing one message, which ends at a limit.

use crate::limits::ROUTING_STEPS_MAX;

/// A search in an index takes about as long as following this many bindings.
const STEPS_PER_LOOKUP: u64 = 8;

#[derive(Default)]
pub(super) struct Steps {
    pub taken: u64,
    pub is_limited: bool,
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
