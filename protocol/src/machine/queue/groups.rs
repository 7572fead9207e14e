//! Message groups. Each has one current message, which is ready or out with a consumer, and the rest wait here.
//!
//! So every ready message can be delivered, and no delivery ever looks past a busy message group.

use super::Item;
use crate::LogTime;
use crate::checkpoint::{GroupRecord, chunks};
use crate::machine::collections::{Keyed, SortedSet};
use crate::message::GroupKey;

/// A waiting message. Its `place` is its number among all that wait here.
#[derive(Clone, Copy, Debug)]
struct Behind(Item);

#[derive(Clone, Copy, Debug)]
struct ByAge(u64, Option<GroupKey>);

#[derive(Clone, Copy, Debug)]
struct ByExpiry(LogTime, ByAge);

#[derive(Clone, Debug, Default)]
pub struct Groups {
    in_play: SortedSet<GroupKey>,
    behind: SortedSet<Behind>,
    by_age: SortedSet<ByAge>,
    /// The messages that expire before an older one. So the first to expire is the oldest, or the first of these.
    early: SortedSet<ByExpiry>,
    latest_expiry: LogTime,
    last_place: u64,
    bytes: u64,
}

impl Keyed for ByExpiry {
    type Key = (LogTime, u64);

    fn key(&self) -> Self::Key {
        (self.0, self.1.0)
    }
}

impl Keyed for GroupKey {
    type Key = Self;

    fn key(&self) -> Self {
        *self
    }
}

impl Keyed for Behind {
    type Key = (Option<GroupKey>, u64);

    fn key(&self) -> Self::Key {
        (self.0.group, self.0.place)
    }
}

impl Keyed for ByAge {
    type Key = u64;

    fn key(&self) -> u64 {
        self.0
    }
}

impl Groups {
    pub fn count(&self) -> u64 {
        self.in_play.len()
    }

    /// The number of messages that wait here.
    pub fn len(&self) -> u64 {
        self.behind.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns the message if it becomes its group's current one, and otherwise keeps it.
    pub fn enter(&mut self, group: GroupKey, item: Item) -> Option<Item> {
        let end_of_group = self.behind.seek(|Behind(other)| other.group <= item.group);
        let has_waiting = self.behind.before(end_of_group).is_some_and(|Behind(other)| other.group == item.group);
        if !has_waiting && self.in_play.insert(group) {
            return Some(item);
        }
        (self.last_place, self.bytes) = (self.last_place + 1, self.bytes + u64::from(item.body_len));
        self.behind.insert_at(end_of_group, Behind(Item { place: self.last_place, ..item }));
        if self.by_age.is_empty() {
            self.latest_expiry = item.expires;
        }
        self.by_age.insert(ByAge(self.last_place, item.group));
        self.note_expiry(ByExpiry(item.expires, ByAge(self.last_place, item.group)));
        None
    }

    /// Returns the message group's next message, once its current one has gone for good.
    pub fn advance(&mut self, group: GroupKey) -> Option<Item> {
        let next = self.behind.first_from((Some(group), 0)).filter(|Behind(item)| item.group == Some(group));
        match next.map(|Behind(item)| item.place) {
            Some(place) => self.take(ByAge(place, Some(group))),
            None => self.in_play.remove(group).and(None),
        }
    }

    /// The message was never its group's current one, so it is returned without its group.
    pub fn pop_oldest(&mut self) -> Option<Item> {
        self.take(*self.by_age.first()?).map(|item| Item { group: None, ..item })
    }

    pub fn next_expiry(&self, version: u32) -> Option<LogTime> {
        self.first_to_expire(version).map(|ByExpiry(time, _)| time)
    }

    /// Returns the message without its group.
    pub fn pop_expired(&mut self, now: LogTime, version: u32) -> Option<Item> {
        let ByExpiry(_, first) = self.first_to_expire(version).filter(|ByExpiry(time, _)| *time <= now)?;
        self.take(first).map(|item| Item { group: None, ..item })
    }

    /// In version 1 only the oldest message could expire.
    fn first_to_expire(&self, version: u32) -> Option<ByExpiry> {
        let oldest = self.iter().next().map(|item| ByExpiry(item.expires, ByAge(item.place, item.group)));
        oldest.into_iter().chain(self.early.first().copied().filter(|_| version >= 2)).min_by_key(ByExpiry::key)
    }

    /// Indexes an expiry. Call it for each message, the oldest first.
    fn note_expiry(&mut self, expiry: ByExpiry) {
        if expiry.0 < self.latest_expiry { _ = self.early.insert(expiry) } else { self.latest_expiry = expiry.0 }
    }

    /// Returns the picked messages without their groups.
    pub fn extract(&mut self, mut is_picked: impl FnMut(&Item) -> bool) -> Vec<Item> {
        let picked = self.behind.iter().filter(|Behind(item)| is_picked(item));
        let picked = Vec::from_iter(picked.map(|Behind(item)| ByAge(item.place, item.group)));
        picked.into_iter().filter_map(|it| self.take(it)).map(|item| Item { group: None, ..item }).collect()
    }

    /// Drops the waiting messages. The groups keep their current ones.
    pub fn clear(&mut self) {
        (self.behind, self.by_age, self.early, self.bytes) = Default::default();
    }

    /// The waiting messages, the oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Item> + Send {
        self.by_age.iter().filter_map(|ByAge(place, group)| Some(&self.behind.first_from((*group, *place))?.0))
    }

    /// The waiting messages by group, which is faster than `iter`.
    pub fn unordered(&self) -> impl Iterator<Item = &Item> {
        self.behind.iter().map(|Behind(item)| item)
    }

    pub fn save(&self, out: &mut dyn FnMut(GroupRecord)) {
        let &Self { ref in_play, ref behind, last_place, by_age: _, early: _, latest_expiry: _, bytes: _ } = self;
        if last_place > 0 {
            out(GroupRecord::LastPlace(last_place));
        }
        chunks(in_play.iter().copied()).map(GroupRecord::InPlay).for_each(&mut *out);
        chunks(behind.iter().map(|&Behind(item)| item.into())).map(GroupRecord::Behind).for_each(out);
    }

    pub fn restore(&mut self, record: GroupRecord) {
        match record {
            GroupRecord::LastPlace(place) => self.last_place = place,
            GroupRecord::InPlay(groups) => self.in_play.extend(groups),
            GroupRecord::Behind(items) => {
                self.bytes += items.iter().map(|item| u64::from(item.body_len)).sum::<u64>();
                self.behind.extend(items.into_iter().map(|item| Behind(item.into())));
            }
        }
    }

    pub fn restore_counts(&mut self, groups: u64, (messages, bytes): (u64, u64)) {
        (self.in_play, self.behind, self.bytes) = (SortedSet::counted(groups), SortedSet::counted(messages), bytes);
    }

    pub fn finish_restoring(&mut self) {
        let mut all =
            Vec::from_iter(self.unordered().map(|item| ByExpiry(item.expires, ByAge(item.place, item.group))));
        all.sort_unstable_by_key(|ByExpiry(_, by_age)| by_age.key());
        self.by_age = all.iter().map(|ByExpiry(_, by_age)| *by_age).collect();
        for expiry in all {
            self.note_expiry(expiry);
        }
    }

    fn take(&mut self, ByAge(place, group): ByAge) -> Option<Item> {
        self.by_age.remove(place);
        let Behind(item) = self.behind.remove((group, place))?;
        self.early.remove((item.expires, place));
        self.bytes -= u64::from(item.body_len);
        Some(item)
    }
}
