//! What a queue keeps beside its ready messages: delays, retries, message groups and deduplication ids.
//!
//! An empty `HeldBack` is not saved, so nothing that the machine does may depend on whether a queue has one.

use super::Item;
use super::arrival::Arrival;
use super::groups::Groups;
use super::seen_ids::SeenIds;
use crate::LogTime;
use crate::machine::collections::{Keyed, Timed, Timetable};
use crate::message::MessageRef;

#[derive(Clone, Debug, Default)]
pub struct HeldBack {
    pub delayed: Timetable<Arrival>,
    pub retrying: Timetable<Retrying>,
    /// The total size of the delayed and retrying bodies.
    pub delayed_bytes: u64,
    pub overdue: Overdue,
    pub groups: Groups,
    pub ids: SeenIds,
}

/// A message that waits for a retry. It stays its group's current message, and keeps its place in the queue.
#[derive(Clone, Copy, Debug)]
pub struct Retrying {
    pub due: LogTime,
    pub item: Item,
}

impl Keyed for Retrying {
    type Key = (LogTime, u64);

    fn key(&self) -> Self::Key {
        (self.due, self.item.place)
    }
}

impl Timed for Retrying {
    fn message(&self) -> MessageRef {
        self.item.message
    }
}

impl HeldBack {
    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        let items = self.retrying.unordered().map(|it| &it.item).chain(self.groups.unordered());
        self.delayed
            .unordered()
            .chain(self.overdue.messages.unordered())
            .map(|arrival| arrival.message)
            .chain(items.map(|item| item.message))
    }

    pub fn finish_restoring(&mut self) {
        self.groups.finish_restoring();
        self.ids.finish_restoring();
    }
}

/// The messages that have fallen due in a delaying exchange, and wait for room in a queue that refuses publishes.
/// Their publishers were given confirms long ago, so a refusal would reach nobody.
#[derive(Clone, Debug, Default)]
pub struct Overdue {
    pub messages: Timetable<Arrival>,
    /// The total size of the bodies.
    pub bytes: u64,
}

impl Overdue {
    pub fn insert(&mut self, arrival: Arrival) {
        self.bytes += u64::from(arrival.body_len) * u64::from(self.messages.insert(arrival));
    }

    pub fn extract(&mut self, mut is_picked: impl FnMut(MessageRef) -> bool) -> Vec<Arrival> {
        let taken = self.messages.extract(|it| is_picked(it.message));
        self.bytes -= taken.iter().map(|it| u64::from(it.body_len)).sum::<u64>();
        taken
    }
}
