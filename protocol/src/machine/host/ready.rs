//! The messages that wait in a queue, in order.

use super::settings::Priorities;
use crate::checkpoint::{self, ReadyRecord, chunks};
use crate::machine::saving::stored_as;
use crate::{LogTime, log::GroupKey, log::MessageRef};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// A checkpoint shares the chunks, so a change copies at most this many messages.
const CHUNK_LEN: usize = 1024;

/// A message with all that its queue knows of it. Only those outside the plain line take this much room.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    pub message: MessageRef,
    pub body_len: u32,
    pub expires: LogTime,
    pub lane: u8,
    /// Its place in its lane, which it is given when it first leaves and keeps for life.
    pub place: u64,
    pub returns: u32,
    /// It has been out, though perhaps not for a delivery that counts.
    pub is_released: bool,
    pub group: Option<GroupKey>,
}

stored_as!(Item, checkpoint::Item, { message, body_len, expires, lane, place, returns, is_released, group });

#[derive(Clone, Debug, Default)]
pub(super) struct Ready {
    /// By priority. None is empty.
    lanes: BTreeMap<u8, Lane>,
    last_place: u64,
    /// How many have left a higher lane since one left the lowest.
    streak: u8,
    len: u64,
    bytes: u64,
}

#[derive(Clone, Debug, Default)]
struct Lane {
    /// By place. All of them come before the fresh ones.
    returned: BTreeMap<u64, Item>,
    /// None is empty.
    fresh: VecDeque<Arc<Chunk>>,
}

#[derive(Clone, Debug, Default)]
struct Chunk {
    messages: VecDeque<MessageRef>,
    body_lens: VecDeque<u32>,
    /// It stops at the last message that expires, so a queue without TTLs pays nothing.
    expiries: VecDeque<LogTime>,
    /// Likewise.
    groups: VecDeque<Option<GroupKey>>,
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
        for (&lane, messages) in lanes {
            // The chunks in memory begin where their history left them, so they are cut afresh.
            let mut items = messages.fresh_items(lane).peekable();
            while items.peek().is_some() {
                let mut chunk = Chunk::default();
                items.by_ref().take(checkpoint::CHUNK_LEN).for_each(|item| chunk.push(item));
                let Chunk { messages, body_lens, expiries, groups } = chunk;
                let (messages, body_lens) = (messages.into(), body_lens.into());
                out(ReadyRecord::Fresh { lane, messages, body_lens, expiries: expiries.into(), groups: groups.into() });
            }
        }
    }

    /// `None` if the record's columns do not fit each other.
    pub fn restore(&mut self, record: ReadyRecord) -> Option<()> {
        match record {
            ReadyRecord::Order { last_place, streak } => (self.last_place, self.streak) = (last_place, streak),
            ReadyRecord::Returned(items) => items.into_iter().for_each(|item| self.put_back(item.into())),
            ReadyRecord::Fresh { lane, messages, body_lens, expiries, groups } => {
                let len = messages.len();
                (len > 0 && body_lens.len() == len && expiries.len().max(groups.len()) <= len).then_some(())?;
                self.len += len as u64;
                self.bytes += body_lens.iter().copied().map(u64::from).sum::<u64>();
                let (messages, body_lens) = (messages.into(), body_lens.into());
                let chunk = Chunk { messages, body_lens, expiries: expiries.into(), groups: groups.into() };
                self.lanes.entry(lane).or_default().fresh.push_back(chunk.into());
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
        let fresh = &mut self.lanes.entry(item.lane).or_default().fresh;
        if fresh.back().is_none_or(|chunk| chunk.messages.len() >= CHUNK_LEN) {
            fresh.push_back(Arc::default());
        }
        fresh.back_mut().into_iter().for_each(|chunk| Arc::make_mut(chunk).push(item));
    }

    pub fn put_back(&mut self, item: Item) {
        (self.len, self.bytes) = (self.len + 1, self.bytes + u64::from(item.body_len));
        self.lanes.entry(item.lane).or_default().returned.insert(item.place, item);
    }

    pub fn pop(&mut self, priorities: Priorities) -> Option<Item> {
        let mut lane = *self.lanes.last_key_value()?.0;
        if priorities == Priorities::TwoToOne && self.lanes.len() > 1 {
            // What has come back goes first, in the order in which it left.
            let returned =
                self.lanes.values().filter_map(|lane| lane.returned.first_key_value()).min_by_key(|(place, _)| **place);
            if let Some((_, item)) = returned {
                return self.pop_from(item.lane);
            }
            (lane, self.streak) = if self.streak < 2 { (lane, self.streak + 1) } else { (0, 0) };
        }
        self.pop_from(lane)
    }

    /// As in RabbitMQ, a message expires only when nothing of its priority is ahead of it.
    pub fn next_expiry(&self) -> LogTime {
        self.lanes.values().map(Lane::head_expiry).min().unwrap_or(LogTime::NEVER)
    }

    pub fn pop_expired(&mut self, now: LogTime) -> Option<Item> {
        let (lane, _) = self.lanes.iter().rfind(|(_, lane)| lane.head_expiry() <= now)?;
        self.pop_from(*lane)
    }

    fn pop_from(&mut self, number: u8) -> Option<Item> {
        let lane = self.lanes.get_mut(&number)?;
        let item = match lane.returned.pop_first() {
            Some((_, item)) => item,
            None => {
                self.last_place += 1;
                lane.pop_fresh(number, self.last_place)?
            }
        };
        if lane.fresh.is_empty() && lane.returned.is_empty() {
            self.lanes.remove(&number);
        }
        (self.len, self.bytes) = (self.len - 1, self.bytes - u64::from(item.body_len));
        Some(item)
    }

    pub fn clear(&mut self) {
        *self = Self { last_place: self.last_place, ..Self::default() };
    }

    /// Takes out those that are picked, of which there are at most `count`. Only the chunks that have one are copied.
    pub fn extract(&mut self, count: usize, mut is_picked: impl FnMut(MessageRef) -> bool) -> Vec<Item> {
        let mut taken = Vec::new();
        self.lanes.retain(|number, lane| {
            taken.extend(lane.returned.extract_if(.., |_, item| is_picked(item.message)).map(|(_, item)| item));
            lane.fresh.retain_mut(|chunk| {
                if taken.len() >= count {
                    return true;
                }
                let picked =
                    Vec::from_iter(chunk.messages.iter().enumerate().filter(|(_, it)| is_picked(**it)).map(|it| it.0));
                taken.extend(
                    picked.into_iter().rev().filter_map(|position| Arc::make_mut(chunk).remove(position, *number)),
                );
                !chunk.messages.is_empty()
            });
            !lane.fresh.is_empty() || !lane.returned.is_empty()
        });
        self.len -= taken.len() as u64;
        self.bytes -= taken.iter().map(|item| u64::from(item.body_len)).sum::<u64>();
        taken
    }

    /// The highest priority first.
    pub fn iter(&self) -> impl Iterator<Item = Item> {
        self.lanes
            .iter()
            .rev()
            .flat_map(|(number, lane)| lane.returned.values().copied().chain(lane.fresh_items(*number)))
    }

    pub fn grouped(&self) -> impl Iterator<Item = GroupKey> {
        let fresh = self.lanes.values().flat_map(|lane| &lane.fresh).flat_map(|chunk| chunk.groups.iter().copied());
        self.returned().map(|item| item.group).chain(fresh).flatten()
    }

    /// Behind all that have left so far.
    pub fn new_place(&mut self) -> u64 {
        self.last_place += 1;
        self.last_place
    }

    pub fn returned(&self) -> impl Iterator<Item = &Item> {
        self.lanes.values().flat_map(|lane| lane.returned.values())
    }

    /// For each lane, the messages that have never left it.
    pub fn fresh(&self) -> impl Iterator<Item = impl Iterator<Item = Item> + Send> {
        self.lanes.iter().map(|(number, lane)| lane.fresh_items(*number))
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.lanes.values().flat_map(|lane| {
            let returned = lane.returned.values().map(|item| item.message);
            returned.chain(lane.fresh.iter().flat_map(|chunk| chunk.messages.iter().copied()))
        })
    }
}

impl Lane {
    fn head_expiry(&self) -> LogTime {
        let fresh = || self.fresh.front()?.expiries.front().copied();
        self.returned.first_key_value().map(|(_, item)| item.expires).or_else(fresh).unwrap_or(LogTime::NEVER)
    }

    fn pop_fresh(&mut self, lane: u8, place: u64) -> Option<Item> {
        let chunk = Arc::make_mut(self.fresh.front_mut()?);
        let (message, body_len) = (chunk.messages.pop_front()?, chunk.body_lens.pop_front()?);
        let (expires, group) =
            (chunk.expiries.pop_front().unwrap_or(LogTime::NEVER), chunk.groups.pop_front().flatten());
        if chunk.messages.is_empty() {
            self.fresh.pop_front();
        }
        Some(Item { message, body_len, expires, lane, place, returns: 0, is_released: false, group })
    }

    fn fresh_items(&self, lane: u8) -> impl Iterator<Item = Item> + Send {
        self.fresh
            .iter()
            .flat_map(move |chunk| (0..chunk.messages.len()).filter_map(move |position| chunk.get(position, lane)))
    }
}

impl Chunk {
    #[inline]
    fn push(&mut self, Item { message, body_len, expires, group, .. }: Item) {
        if expires != LogTime::NEVER {
            self.expiries.resize(self.messages.len(), LogTime::NEVER);
            self.expiries.push_back(expires);
        }
        if group.is_some() {
            self.groups.resize(self.messages.len(), None);
            self.groups.push_back(group);
        }
        self.messages.push_back(message);
        self.body_lens.push_back(body_len);
    }
    fn get(&self, position: usize, lane: u8) -> Option<Item> {
        let (message, body_len) = (*self.messages.get(position)?, *self.body_lens.get(position)?);
        let (expires, group) = (self.expiries.get(position).copied(), self.groups.get(position).copied().flatten());
        Some(Item {
            message,
            body_len,
            expires: expires.unwrap_or(LogTime::NEVER),
            lane,
            place: 0,
            returns: 0,
            is_released: false,
            group,
        })
    }

    fn remove(&mut self, position: usize, lane: u8) -> Option<Item> {
        let item = self.get(position, lane)?;
        self.messages.remove(position);
        self.body_lens.remove(position);
        self.expiries.remove(position);
        self.groups.remove(position);
        Some(item)
    }
}
