//! The messages that wait in a queue, and which priority's turn it is.

use super::level::Level;
use super::selections::{Position, Selections};
use super::settings::Priorities;
use super::{ConsumerKey, Item};
use crate::LogTime;
use crate::checkpoint::{ReadyRecord, chunks};
use crate::message::{GroupKey, MessageRef};
use std::cmp::Reverse;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct Ready {
    /// The priority levels, of which none is empty.
    levels: BTreeMap<u8, Level>,
    last_place: u64,
    /// How many messages have left a higher level since one left the lowest.
    streak: u8,
    len: u64,
    bytes: u64,
    /// Present while the queue has consumers with selectors.
    pub selections: Option<Box<Selections>>,
    /// The entry of the oldest message, in a topology summary.
    pub summarised_oldest: Option<std::num::NonZero<u64>>,
}

impl Ready {
    /// Has only the number and size of its messages, for a topology summary.
    pub fn counted((len, bytes): (u64, u64)) -> Self {
        Self { len, bytes, ..Self::default() }
    }

    pub fn save(&self, out: &mut dyn FnMut(ReadyRecord)) {
        let &Self { ref levels, last_place, streak, ref selections, len: _, bytes: _, summarised_oldest: _ } = self;
        if (last_place, streak) != (0, 0) {
            out(ReadyRecord::Order { last_place, streak });
        }
        chunks(self.returned().map(|item| (*item).into())).map(ReadyRecord::Returned).for_each(&mut *out);
        levels.iter().for_each(|(number, level)| level.save_fresh(*number, out));
        selections.iter().for_each(|selections| selections.save(out));
    }

    /// Returns `None` if the record's columns do not fit each other.
    pub fn restore(&mut self, record: ReadyRecord) -> Option<()> {
        match record {
            ReadyRecord::Order { last_place, streak } => (self.last_place, self.streak) = (last_place, streak),
            ReadyRecord::Returned(items) => items.into_iter().for_each(|item| self.put_back(item.into())),
            ReadyRecord::Fresh { level, ref messages, ref body_lens, .. } => {
                self.len += messages.len() as u64;
                self.bytes += body_lens.iter().copied().map(u64::from).sum::<u64>();
                self.levels.entry(level).or_default().restore_fresh(record)?;
            }
            ReadyRecord::Selection { consumer, record } => {
                self.selections.get_or_insert_default().restore(consumer, record)?
            }
            ReadyRecord::PlacedInScan(messages) => self.selections.as_mut()?.restore_placed(messages),
        }
        Some(())
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The index of the earliest entry among the messages that are first at their priorities.
    pub fn oldest_entry(&self) -> Option<u64> {
        let firsts = self.levels.values().filter_map(|level| level.messages().next());
        firsts.map(|message| message.index).min().or(self.summarised_oldest.map(u64::from))
    }

    pub fn len_of(&self, level: u8) -> usize {
        self.levels.get(&level).map_or(0, Level::len)
    }

    /// The total size of the bodies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds a message that has never left, at the back.
    #[inline]
    pub fn push(&mut self, item: Item) {
        (self.len, self.bytes) = (self.len + 1, self.bytes + u64::from(item.body_len));
        self.levels.entry(item.level).or_default().push(item);
    }

    pub fn put_back(&mut self, item: Item) {
        (self.len, self.bytes) = (self.len + 1, self.bytes + u64::from(item.body_len));
        self.levels.entry(item.level).or_default().put_back(item);
        self.selections.iter_mut().for_each(|selections| selections.note_placed(&item));
    }

    /// Whether a message that matches a selector may be among those that have no places yet.
    #[inline]
    pub fn has_placing_due(&self) -> bool {
        self.selections.as_ref().is_some_and(|it| self.levels.values().any(Level::has_fresh) && it.have_matches())
    }

    /// Gives the first message without a place its place, at the highest priority that has one.
    pub fn place_next(&mut self) {
        let Some((&number, level)) = self.levels.iter_mut().rfind(|(_, level)| level.has_fresh()) else { return };
        let Some(fresh) = level.pop_fresh(number) else { return };
        self.last_place += 1;
        let item = Item { place: self.last_place, ..fresh };
        level.put_back(item);
        self.selections.iter_mut().for_each(|selections| selections.note_placed(&item));
    }

    pub fn at(&self, (Reverse(level), place): Position) -> Option<&Item> {
        self.levels.get(&level)?.returned_at(place)
    }

    /// Takes the next message that matches the consumer's selector.
    pub fn pop_match(&mut self, key: ConsumerKey) -> Option<Item> {
        let (Reverse(level), place) = self.selections.as_ref()?.next_for(key)?;
        self.take_from(level, |level, _| level.take_returned(place))
    }

    pub fn pop(&mut self, priorities: Priorities, version: u32) -> Option<Item> {
        let mut level = *self.levels.last_key_value()?.0;
        if priorities == Priorities::TwoToOne && self.levels.len() > 1 {
            // Returned messages go first, in the order in which they left. Others have a place for a selector's sake.
            let returned = self.levels.values().filter_map(|level| level.returned().next());
            let returned = returned.filter(|item| version < 2 || item.returns > 0 || item.is_released);
            if let Some(item) = returned.min_by_key(|item| item.place) {
                return self.pop_from(item.level);
            }
            (level, self.streak) = if self.streak < 2 { (level, self.streak + 1) } else { (0, 0) };
        }
        self.pop_from(level)
    }

    /// In version 1 a message expired only when nothing of its priority was ahead of it.
    pub fn next_expiry(&self, version: u32) -> LogTime {
        let of_level =
            |level: &Level| if version < 2 { Some(level.head_expiry()) } else { Some(level.first_expiry()?.0) };
        self.levels.values().filter_map(of_level).min().unwrap_or(LogTime::NEVER)
    }

    pub fn pop_expired(&mut self, now: LogTime, version: u32) -> Option<Item> {
        if version < 2 {
            let (level, _) = self.levels.iter().rfind(|(_, level)| level.head_expiry() <= now)?;
            return self.pop_from(*level);
        }
        let first = self.levels.iter().filter_map(|(number, level)| Some((level.first_expiry()?, *number))).min();
        let (_, number) = first.filter(|((time, _), _)| *time <= now)?;
        self.take_from(number, |level, _| level.take_first_to_expire(number))
    }

    #[inline]
    fn pop_from(&mut self, number: u8) -> Option<Item> {
        self.take_from(number, |level, last_place| {
            level.pop_returned().or_else(|| {
                *last_place += 1;
                Some(Item { place: *last_place, ..level.pop_fresh(number)? })
            })
        })
    }

    #[inline]
    fn take_from(&mut self, number: u8, take: impl FnOnce(&mut Level, &mut u64) -> Option<Item>) -> Option<Item> {
        let level = self.levels.get_mut(&number)?;
        let item = take(level, &mut self.last_place)?;
        if level.is_empty() {
            self.levels.remove(&number);
        }
        (self.len, self.bytes) = (self.len - 1, self.bytes - u64::from(item.body_len));
        self.selections.iter_mut().for_each(|selections| selections.note_taken(&item));
        Some(item)
    }

    /// The selections are left as they are, for the caller to start over.
    pub fn clear(&mut self) {
        *self = Self { last_place: self.last_place, selections: self.selections.take(), ..Self::default() };
    }

    /// Removes and returns the picked messages, of which there are at most `count`.
    pub fn extract(&mut self, count: usize, mut is_picked: impl FnMut(MessageRef) -> bool) -> Vec<Item> {
        let mut taken = Vec::new();
        self.levels.retain(|number, level| {
            level.extract(*number, count, &mut is_picked, &mut taken);
            !level.is_empty()
        });
        if let Some(selections) = &mut self.selections {
            taken.iter().for_each(|item| selections.note_taken(item));
        }
        self.len -= taken.len() as u64;
        self.bytes -= taken.iter().map(|item| u64::from(item.body_len)).sum::<u64>();
        taken
    }

    /// The messages in order, the highest priority first.
    pub fn iter(&self) -> impl Iterator<Item = Item> {
        self.levels.iter().rev().flat_map(|(number, level)| level.returned().copied().chain(level.fresh_items(*number)))
    }

    pub fn grouped(&self) -> impl Iterator<Item = GroupKey> {
        self.levels.values().flat_map(Level::grouped)
    }

    /// Returns a place behind all messages that have left so far.
    pub fn new_place(&mut self) -> u64 {
        self.last_place += 1;
        self.last_place
    }

    pub fn returned(&self) -> impl Iterator<Item = &Item> {
        self.levels.values().flat_map(Level::returned)
    }

    /// For each priority level, the messages that have never left it.
    pub fn fresh(&self) -> impl Iterator<Item = impl Iterator<Item = Item> + Send> {
        self.levels.iter().map(|(number, level)| level.fresh_items(*number))
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.levels.values().flat_map(Level::messages)
    }
}
