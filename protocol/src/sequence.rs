//! Taking numbered things once each and in order, however often and in whatever order they are offered.
//!
//! Whoever sends them may then send them again after any doubt. Proposals, dead letters and feed events all rely on it.

/// The last number that has been taken. Numbers count from 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sequence(u64);

impl Sequence {
    pub fn after(last: u64) -> Self {
        Self(last)
    }

    pub fn last(self) -> u64 {
        self.0
    }

    /// Moves on if this is the next number, and returns whether it is. Any other number changes nothing.
    pub fn take(&mut self, number: u64) -> bool {
        let is_next = number.checked_sub(1) == Some(self.0);
        self.0 += u64::from(is_next);
        is_next
    }
}
