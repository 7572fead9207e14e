//! Ordered groups. Each has one message in play, in its queue's line or out with a consumer, and the rest wait here.
//!
//! So the line holds only what can be delivered, and no delivery ever looks past a group that is busy.

use super::ready::Item;
use super::roster::{Listed, Roster};
use crate::checkpoint::{GroupRecord, chunks};
use crate::log::GroupKey;

/// Its `place` is its number among all that wait here.
#[derive(Clone, Copy, Debug)]
struct Behind(Item);

#[derive(Clone, Copy, Debug)]
struct ByAge(u64, Option<GroupKey>);

#[derive(Clone, Debug, Default)]
pub(super) struct Groups {
    in_play: Roster<GroupKey>,
    behind: Roster<Behind>,
    by_age: Roster<ByAge>,
    last_place: u64,
    bytes: u64,
}

impl Listed for GroupKey {
    type Key = Self;

    fn key(&self) -> Self {
        *self
    }
}

impl Listed for Behind {
    type Key = (Option<GroupKey>, u64);

    fn key(&self) -> Self::Key {
        (self.0.group, self.0.place)
    }
}

impl Listed for ByAge {
    type Key = u64;

    fn key(&self) -> u64 {
        self.0
    }
}

impl Groups {
    pub fn count(&self) -> u64 {
        self.in_play.len()
    }

    /// Of the messages that wait here.
    pub fn len(&self) -> u64 {
        self.behind.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Gives the message back if it is its group's turn.
    pub fn enter(&mut self, group: GroupKey, item: Item) -> Option<Item> {
        if self.in_play.insert(group) {
            return Some(item);
        }
        (self.last_place, self.bytes) = (self.last_place + 1, self.bytes + u64::from(item.body_len));
        self.behind.insert(Behind(Item { place: self.last_place, ..item }));
        self.by_age.insert(ByAge(self.last_place, item.group));
        None
    }

    /// The group's message in play has gone for good. Gives the next.
    pub fn advance(&mut self, group: GroupKey) -> Option<Item> {
        let next = self.behind.first_from((Some(group), 0)).filter(|Behind(item)| item.group == Some(group));
        match next.map(|Behind(item)| item.place) {
            Some(place) => self.take(ByAge(place, Some(group))),
            None => self.in_play.remove(group).and(None),
        }
    }

    pub fn oldest(&self) -> Option<&Item> {
        self.iter().next()
    }

    /// What is taken out here was never in play, so it comes without its group.
    pub fn pop_oldest(&mut self) -> Option<Item> {
        self.take(*self.by_age.first()?).map(|item| Item { group: None, ..item })
    }

    /// Likewise.
    pub fn extract(&mut self, mut is_picked: impl FnMut(&Item) -> bool) -> Vec<Item> {
        let picked = self.behind.iter().filter(|Behind(item)| is_picked(item));
        let picked = Vec::from_iter(picked.map(|Behind(item)| ByAge(item.place, item.group)));
        picked.into_iter().filter_map(|it| self.take(it)).map(|item| Item { group: None, ..item }).collect()
    }

    /// The groups that are in play stay so.
    pub fn clear(&mut self) {
        (self.behind, self.by_age, self.bytes) = Default::default();
    }

    /// The oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Item> + Send {
        self.by_age.iter().filter_map(|ByAge(place, group)| Some(&self.behind.first_from((*group, *place))?.0))
    }

    /// Faster, and by group.
    pub fn unordered(&self) -> impl Iterator<Item = &Item> {
        self.behind.iter().map(|Behind(item)| item)
    }

    pub fn save(&self, out: &mut dyn FnMut(GroupRecord)) {
        let &Self { ref in_play, ref behind, last_place, by_age: _, bytes: _ } = self;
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
        (self.in_play, self.behind, self.bytes) = (Roster::counted(groups), Roster::counted(messages), bytes);
    }

    pub fn finish_restoring(&mut self) {
        self.by_age = Roster::of_unordered(self.behind.iter().map(|Behind(item)| ByAge(item.place, item.group)));
    }

    fn take(&mut self, ByAge(place, group): ByAge) -> Option<Item> {
        self.by_age.remove(place);
        let Behind(item) = self.behind.remove((group, place))?;
        self.bytes -= u64::from(item.body_len);
        Some(item)
    }
}
