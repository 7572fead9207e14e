//! The messages that wait in a queue, and which priority's turn it is.

use super::Item;
use super::level::Lane;
use super::settings::Priorities;
use crate::LogTime;
use crate::checkpoint::{ReadyRecord, chunks};
use crate::log::{GroupKey, MessageRef};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct Ready {
    /// By priority. None is empty.
    lanes: BTreeMap<u8, Lane>,
    last_place: u64,
    /// How many have left a higher lane since one left the lowest.
    streak: u8,
    len: u64,
    bytes: u64,
}

impl Ready {
    /// One that is only to be counted, with this many messages and bytes.
    pub fn counted((len, bytes): (u64, u64)) -> Self {
        Self { len, bytes, ..Self::default() }
    }

    pub fn save(&self, out: &mut dyn FnMut(ReadyRecord)) {
        let &Self { ref lanes, last_place, streak, len: _, bytes: _ } = self;
        if (last_place, streak) != (0, 0) {
            out(ReadyRecord::Order { last_place, streak });
        }
        chunks(self.returned().map(|item| (*item).into())).map(ReadyRecord::Returned).for_each(&mut *out);
        lanes.iter().for_each(|(number, lane)| lane.save_fresh(*number, out));
    }

    /// `None` if the record's columns do not fit each other.
    pub fn restore(&mut self, record: ReadyRecord) -> Option<()> {
        match record {
            ReadyRecord::Order { last_place, streak } => (self.last_place, self.streak) = (last_place, streak),
            ReadyRecord::Returned(items) => items.into_iter().for_each(|item| self.put_back(item.into())),
            ReadyRecord::Fresh { lane, messages, body_lens, expiries, groups } => {
                self.len += messages.len() as u64;
                self.bytes += body_lens.iter().copied().map(u64::from).sum::<u64>();
                self.lanes.entry(lane).or_default().restore_fresh(messages, body_lens, expiries, groups)?;
            }
        }
        Some(())
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Of the bodies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// At the back, as one that has never left.
    #[inline]
    pub fn push(&mut self, item: Item) {
        (self.len, self.bytes) = (self.len + 1, self.bytes + u64::from(item.body_len));
        self.lanes.entry(item.lane).or_default().push(item);
    }

    pub fn put_back(&mut self, item: Item) {
        (self.len, self.bytes) = (self.len + 1, self.bytes + u64::from(item.body_len));
        self.lanes.entry(item.lane).or_default().put_back(item);
    }

    pub fn pop(&mut self, priorities: Priorities) -> Option<Item> {
        let mut lane = *self.lanes.last_key_value()?.0;
        if priorities == Priorities::TwoToOne && self.lanes.len() > 1 {
            // What has come back goes first, in the order in which it left.
            if let Some(item) = self.lanes.values().filter_map(|lane| lane.returned().next()).min_by_key(|it| it.place)
            {
                return self.pop_from(item.lane);
            }
            (lane, self.streak) = if self.streak < 2 { (lane, self.streak + 1) } else { (0, 0) };
        }
        self.pop_from(lane)
    }

    /// In version 1 a message expired only when nothing of its priority was ahead of it.
    pub fn next_expiry(&self, version: u32) -> LogTime {
        let of_lane = |lane: &Lane| if version < 2 { Some(lane.head_expiry()) } else { Some(lane.first_expiry()?.0) };
        self.lanes.values().filter_map(of_lane).min().unwrap_or(LogTime::NEVER)
    }

    pub fn pop_expired(&mut self, now: LogTime, version: u32) -> Option<Item> {
        if version < 2 {
            let (lane, _) = self.lanes.iter().rfind(|(_, lane)| lane.head_expiry() <= now)?;
            return self.pop_from(*lane);
        }
        let first = self.lanes.iter().filter_map(|(number, lane)| Some((lane.first_expiry()?, *number))).min();
        let (_, number) = first.filter(|((time, _), _)| *time <= now)?;
        self.take_from(number, |lane, _| lane.take_first_to_expire(number))
    }

    #[inline]
    fn pop_from(&mut self, number: u8) -> Option<Item> {
        self.take_from(number, |lane, last_place| {
            lane.pop_returned().or_else(|| {
                *last_place += 1;
                Some(Item { place: *last_place, ..lane.pop_fresh(number)? })
            })
        })
    }

    #[inline]
    fn take_from(&mut self, number: u8, take: impl FnOnce(&mut Lane, &mut u64) -> Option<Item>) -> Option<Item> {
        let lane = self.lanes.get_mut(&number)?;
        let item = take(lane, &mut self.last_place)?;
        if lane.is_empty() {
            self.lanes.remove(&number);
        }
        (self.len, self.bytes) = (self.len - 1, self.bytes - u64::from(item.body_len));
        Some(item)
    }

    pub fn clear(&mut self) {
        *self = Self { last_place: self.last_place, ..Self::default() };
    }

    /// Takes out those that are picked, of which there are at most `count`.
    pub fn extract(&mut self, count: usize, mut is_picked: impl FnMut(MessageRef) -> bool) -> Vec<Item> {
        let mut taken = Vec::new();
        self.lanes.retain(|number, lane| {
            lane.extract(*number, count, &mut is_picked, &mut taken);
            !lane.is_empty()
        });
        self.len -= taken.len() as u64;
        self.bytes -= taken.iter().map(|item| u64::from(item.body_len)).sum::<u64>();
        taken
    }

    /// The highest priority first.
    pub fn iter(&self) -> impl Iterator<Item = Item> {
        self.lanes.iter().rev().flat_map(|(number, lane)| lane.returned().copied().chain(lane.fresh_items(*number)))
    }

    pub fn grouped(&self) -> impl Iterator<Item = GroupKey> {
        self.lanes.values().flat_map(Lane::grouped)
    }

    /// Behind all that have left so far.
    pub fn new_place(&mut self) -> u64 {
        self.last_place += 1;
        self.last_place
    }

    pub fn returned(&self) -> impl Iterator<Item = &Item> {
        self.lanes.values().flat_map(Lane::returned)
    }

    /// For each lane, the messages that have never left it.
    pub fn fresh(&self) -> impl Iterator<Item = impl Iterator<Item = Item> + Send> {
        self.lanes.iter().map(|(number, lane)| lane.fresh_items(*number))
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.lanes.values().flat_map(Lane::messages)
    }
}
