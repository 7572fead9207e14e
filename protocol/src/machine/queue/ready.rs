//! The messages that wait in a queue, and which priority's turn it is.

use super::Item;
use super::level::Level;
use super::settings::Priorities;
use crate::LogTime;
use crate::checkpoint::{ReadyRecord, chunks};
use crate::message::{GroupKey, MessageRef};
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
}

impl Ready {
    /// Has only the number and size of its messages, for a topology summary.
    pub fn counted((len, bytes): (u64, u64)) -> Self {
        Self { len, bytes, ..Self::default() }
    }

    pub fn save(&self, out: &mut dyn FnMut(ReadyRecord)) {
        let &Self { ref levels, last_place, streak, len: _, bytes: _ } = self;
        if (last_place, streak) != (0, 0) {
            out(ReadyRecord::Order { last_place, streak });
        }
        chunks(self.returned().map(|item| (*item).into())).map(ReadyRecord::Returned).for_each(&mut *out);
        levels.iter().for_each(|(number, level)| level.save_fresh(*number, out));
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
        }
        Some(())
    }

    pub fn len(&self) -> u64 {
        self.len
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
    }

    pub fn pop(&mut self, priorities: Priorities) -> Option<Item> {
        let mut level = *self.levels.last_key_value()?.0;
        if priorities == Priorities::TwoToOne && self.levels.len() > 1 {
            // Returned messages go first, in the order in which they left.
            let returned = self.levels.values().filter_map(|level| level.returned().next());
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
        Some(item)
    }

    pub fn clear(&mut self) {
        *self = Self { last_place: self.last_place, ..Self::default() };
    }

    /// Removes and returns the picked messages, of which there are at most `count`.
    pub fn extract(&mut self, count: usize, mut is_picked: impl FnMut(MessageRef) -> bool) -> Vec<Item> {
        let mut taken = Vec::new();
        self.levels.retain(|number, level| {
            level.extract(*number, count, &mut is_picked, &mut taken);
            !level.is_empty()
        });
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
