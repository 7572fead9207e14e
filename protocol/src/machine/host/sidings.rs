//! What a queue keeps beside its line: delays, retries, groups and ids. A queue that uses none of them has none.

use super::arrival::Arrival;
use super::deduplication::SeenIds;
use super::groups::Groups;
use super::lane::Item;
use super::overdue::Overdue;
use super::roster::Listed;
use super::timetable::{Timed, Timetable};
use crate::LogTime;
use crate::log::MessageRef;

#[derive(Clone, Debug, Default)]
pub(super) struct Sidings {
    pub delayed: Timetable<Arrival>,
    pub retrying: Timetable<Retrying>,
    /// Of the bodies of both.
    pub delayed_bytes: u64,
    pub overdue: Overdue,
    pub groups: Groups,
    pub ids: SeenIds,
}

/// It is still its group's message in play, and keeps its place in the line.
#[derive(Clone, Copy, Debug)]
pub(super) struct Retrying {
    pub due: LogTime,
    pub item: Item,
}

impl Listed for Retrying {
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

impl Sidings {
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
