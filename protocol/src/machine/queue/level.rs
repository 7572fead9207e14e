//! The ready messages of one priority, in order, and which of them expires first.

use crate::checkpoint::{ReadyRecord, stored_as};
use crate::machine::collections::{SharedMap, SharedSet, last_chunk_len_max, room_for};
use crate::message::{GroupKey, MessageRef};
use crate::{LogTime, checkpoint};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

/// A checkpoint shares the chunks, so a change copies at most this many messages.
const CHUNK_LEN: usize = 1024;

/// A message with all that its queue knows of it. Fresh ready messages are stored more compactly, in columns.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub message: MessageRef,
    pub body_len: u32,
    pub expires: LogTime,
    pub level: u8,
    /// The message's place in its priority level, which it is given when it first leaves and then keeps.
    pub place: u64,
    pub returns: u32,
    /// The returns that the broker caused. They show in `x-delivery-count`, and count towards no limit.
    pub excused: u32,
    /// Whether the message has been out, though perhaps not for a delivery that counts.
    pub is_released: bool,
    pub group: Option<GroupKey>,
}

stored_as!(Item, checkpoint::Item, { message, body_len, expires, level, place, returns, excused, is_released, group });

impl Item {
    /// A message that has never left its queue.
    #[inline]
    pub fn fresh(message: MessageRef, body_len: u32, expires: LogTime, level: u8, group: Option<GroupKey>) -> Self {
        Self { message, body_len, expires, level, place: 0, returns: 0, excused: 0, is_released: false, group }
    }

    fn expiry(&self) -> Option<Expiry> {
        (self.expires != LogTime::NEVER).then_some((self.expires, self.message))
    }

    pub fn failures(&self) -> u32 {
        self.returns.saturating_sub(self.excused)
    }
}

/// The order in which messages expire. It depends on the messages alone, so every replica finds the same one first.
pub type Expiry = (LogTime, MessageRef);

#[derive(Clone, Debug, Default)]
pub struct Level {
    /// The messages that have places: those that were returned, or placed for a selector. They come before the fresh ones.
    returned: SharedMap<u64, Item>,
    /// The places of the returned messages that expire.
    returned_expiries: SharedSet<(Expiry, u64)>,
    /// The messages that have never left. No chunk is empty.
    fresh: VecDeque<Arc<Chunk>>,
    /// The first expiry and the number of each chunk but the front one, so that a delivery changes nothing here.
    chunk_expiries: BTreeSet<(Expiry, u64)>,
}

#[derive(Clone, Debug, Default)]
struct Chunk {
    /// Each chunk's number is higher than that of the chunk before it.
    number: u64,
    messages: VecDeque<MessageRef>,
    body_lens: VecDeque<u32>,
    /// This column stops at the last message that expires, so a queue without TTLs pays nothing.
    expiries: VecDeque<LogTime>,
    /// This column stops at the last message that has a group.
    groups: VecDeque<Option<GroupKey>>,
    first_expiry: Option<Expiry>,
    /// Whether a message may expire before one that is ahead of it, so that finding the first takes a search.
    is_unordered: bool,
}

impl Level {
    pub fn len(&self) -> usize {
        self.returned.len() + self.fresh.iter().map(|chunk| chunk.messages.len()).sum::<usize>()
    }

    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.returned.is_empty()
    }

    #[inline]
    pub fn push(&mut self, item: Item) {
        if self.fresh.back().is_none_or(|chunk| chunk.messages.len() >= last_chunk_len_max(chunk, CHUNK_LEN)) {
            self.fresh.push_back(Chunk { number: self.next_number(), ..Chunk::default() }.into());
        }
        self.change_chunk(self.fresh.len() - 1, |chunk| {
            chunk.make_room();
            chunk.push(item)
        });
    }

    pub fn put_back(&mut self, item: Item) {
        self.returned_expiries.extend(item.expiry().map(|expiry| (expiry, item.place)));
        self.returned.insert(item.place, item);
    }

    pub fn pop_returned(&mut self) -> Option<Item> {
        self.take_returned(*self.returned.first()?.0)
    }

    #[inline]
    pub fn pop_fresh(&mut self, level: u8) -> Option<Item> {
        self.change_chunk(0, |chunk| chunk.remove(0, level))?
    }

    pub fn head_expiry(&self) -> LogTime {
        let fresh = || self.fresh.front()?.expiries.front().copied();
        self.returned.first().map(|(_, item)| item.expires).or_else(fresh).unwrap_or(LogTime::NEVER)
    }

    pub fn first_expiry(&self) -> Option<Expiry> {
        let indexed = [self.returned_expiries.keys().next(), self.chunk_expiries.first()].map(|first| Some(first?.0));
        indexed.into_iter().chain(self.fresh.front().map(|chunk| chunk.first_expiry)).flatten().min()
    }

    pub fn take_first_to_expire(&mut self, level: u8) -> Option<Item> {
        let first = self.first_expiry()?;
        if let Some((&(_, place), ())) = self.returned_expiries.first().filter(|((expiry, _), ())| *expiry == first) {
            return self.take_returned(place);
        }
        let is_behind_front = self.fresh.front().is_some_and(|front| front.first_expiry != Some(first));
        let place = match self.chunk_expiries.first().filter(|_| is_behind_front) {
            Some((_, number)) => self.fresh.binary_search_by_key(number, |chunk| chunk.number).ok()?,
            None => 0,
        };
        self.change_chunk(place, |chunk| {
            let position = chunk.expiries().position(|expiry| expiry == first)?;
            chunk.remove(position, level)
        })?
    }

    /// Moves the picked messages to `taken`, until it has `count`. Only the chunks that have one are copied.
    pub fn extract(
        &mut self,
        level: u8,
        count: usize,
        is_picked: &mut impl FnMut(MessageRef) -> bool,
        taken: &mut Vec<Item>,
    ) {
        let places = Vec::from_iter(self.returned().filter(|item| is_picked(item.message)).map(|item| item.place));
        taken.extend(places.into_iter().filter_map(|place| self.take_returned(place)));
        let mut place = 0;
        while let Some(chunk) = self.fresh.get(place).filter(|_| taken.len() < count) {
            let picked =
                Vec::from_iter(chunk.messages.iter().enumerate().filter(|(_, it)| is_picked(**it)).map(|it| it.0));
            let survives = picked.len() < chunk.messages.len();
            if !picked.is_empty() {
                self.change_chunk(place, |chunk| {
                    taken.extend(picked.into_iter().rev().filter_map(|at| chunk.remove(at, level)))
                });
            }
            place += usize::from(survives);
        }
    }

    pub fn returned_at(&self, place: u64) -> Option<&Item> {
        self.returned.get(&place)
    }

    pub fn has_fresh(&self) -> bool {
        !self.fresh.is_empty()
    }

    pub fn returned(&self) -> impl Iterator<Item = &Item> {
        self.returned.values()
    }

    pub fn fresh_items(&self, level: u8) -> impl Iterator<Item = Item> + Send {
        self.fresh.iter().flat_map(move |chunk| (0..chunk.messages.len()).filter_map(move |at| chunk.get(at, level)))
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        let fresh = self.fresh.iter().flat_map(|chunk| chunk.messages.iter().copied());
        self.returned().map(|item| item.message).chain(fresh)
    }

    pub fn grouped(&self) -> impl Iterator<Item = GroupKey> {
        let fresh = self.fresh.iter().flat_map(|chunk| chunk.groups.iter().copied());
        self.returned().map(|item| item.group).chain(fresh).flatten()
    }

    /// The chunks in memory begin where their history left them, so they are cut afresh.
    pub fn save_fresh(&self, level: u8, out: &mut dyn FnMut(ReadyRecord)) {
        let mut items = self.fresh_items(level).peekable();
        while items.peek().is_some() {
            let mut chunk = Chunk::default();
            items.by_ref().take(checkpoint::CHUNK_LEN).for_each(|item| chunk.push(item));
            let Chunk { messages, body_lens, expiries, groups, .. } = chunk;
            let (messages, body_lens) = (messages.into(), body_lens.into());
            out(ReadyRecord::Fresh { level, messages, body_lens, expiries: expiries.into(), groups: groups.into() });
        }
    }

    /// Returns `None` if the columns do not fit each other.
    pub fn restore_fresh(&mut self, record: ReadyRecord) -> Option<()> {
        let ReadyRecord::Fresh { messages, body_lens, expiries, groups, .. } = record else { return None };
        let (len, number) = (messages.len(), self.next_number());
        (len > 0 && body_lens.len() == len && expiries.len().max(groups.len()) <= len).then_some(())?;
        self.fresh.push_back(Chunk { number, ..Chunk::default() }.into());
        self.change_chunk(self.fresh.len() - 1, |chunk| {
            (chunk.messages, chunk.body_lens) = (messages.into(), body_lens.into());
            (chunk.expiries, chunk.groups) = (expiries.into(), groups.into());
            chunk.search_expiries();
        })
    }

    fn next_number(&self) -> u64 {
        self.fresh.back().map_or(0, |chunk| chunk.number + 1)
    }

    pub fn take_returned(&mut self, place: u64) -> Option<Item> {
        let item = self.returned.remove(&place)?;
        item.expiry().into_iter().for_each(|expiry| _ = self.returned_expiries.remove(&(expiry, place)));
        Some(item)
    }

    /// Keeps the index in step with the change, and drops the chunk if that leaves it empty.
    #[inline]
    fn change_chunk<T>(&mut self, place: usize, change: impl FnOnce(&mut Chunk) -> T) -> Option<T> {
        let chunk = Arc::make_mut(self.fresh.get_mut(place)?);
        let (before, result) = (chunk.first_expiry, change(chunk));
        if place > 0 && chunk.first_expiry != before {
            if let Some(expiry) = before {
                self.chunk_expiries.remove(&(expiry, chunk.number));
            }
            self.chunk_expiries.extend(chunk.first_expiry.map(|expiry| (expiry, chunk.number)));
        }
        if chunk.messages.is_empty() {
            self.fresh.remove(place);
            let front = self.fresh.front().and_then(|chunk| Some((chunk.first_expiry?, chunk.number)));
            front.iter().for_each(|entry| _ = self.chunk_expiries.remove(entry));
        }
        Some(result)
    }
}

impl Chunk {
    #[inline]
    fn make_room(&mut self) {
        let len = self.messages.len();
        if len == self.messages.capacity() {
            let room = room_for(self, len, 2).min(CHUNK_LEN - len);
            self.messages.reserve_exact(room);
            self.body_lens.reserve_exact(room);
        }
    }

    #[inline]
    fn push(&mut self, Item { message, body_len, expires, group, .. }: Item) {
        if expires != LogTime::NEVER {
            self.expiries.reserve_exact(self.messages.capacity() - self.expiries.len());
            self.expiries.resize(self.messages.len(), LogTime::NEVER);
            self.is_unordered |= self.expiries.back().zip(self.messages.back()) > Some((&expires, &message));
            self.first_expiry = self.first_expiry.into_iter().chain([(expires, message)]).min();
            self.expiries.push_back(expires);
        }
        if group.is_some() {
            self.groups.reserve_exact(self.messages.capacity() - self.groups.len());
            self.groups.resize(self.messages.len(), None);
            self.groups.push_back(group);
        }
        self.messages.push_back(message);
        self.body_lens.push_back(body_len);
    }

    #[inline]
    fn get(&self, position: usize, level: u8) -> Option<Item> {
        let (message, body_len) = (*self.messages.get(position)?, *self.body_lens.get(position)?);
        let expires = self.expiries.get(position).copied().unwrap_or(LogTime::NEVER);
        Some(Item::fresh(message, body_len, expires, level, self.groups.get(position).copied().flatten()))
    }

    #[inline]
    fn remove(&mut self, position: usize, level: u8) -> Option<Item> {
        let item = self.get(position, level)?;
        remove(&mut self.messages, position);
        remove(&mut self.body_lens, position);
        remove(&mut self.expiries, position);
        remove(&mut self.groups, position);
        match self.first_expiry {
            first if first.is_none() || first != item.expiry() => {}
            _ if self.is_unordered => self.search_expiries(),
            _ => self.first_expiry = { self.expiries().next() }.filter(|(time, _)| *time != LogTime::NEVER),
        }
        Some(item)
    }

    fn expiries(&self) -> impl Iterator<Item = Expiry> {
        self.expiries.iter().copied().zip(self.messages.iter().copied())
    }

    fn search_expiries(&mut self) {
        let first = self.expiries().min().filter(|(time, _)| *time != LogTime::NEVER);
        (self.first_expiry, self.is_unordered) = (first, !self.expiries().is_sorted());
    }
}

/// A delivery takes the front, for which `VecDeque::remove` does needless work.
#[inline]
fn remove<T>(column: &mut VecDeque<T>, position: usize) {
    if position == 0 {
        column.pop_front()
    } else {
        column.remove(position)
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_that_fill_together_allocate_at_different_times() {
        let mut levels = vec![Level::default(); 500];
        let capacity = |level: &Level| -> usize {
            let columns = |it: &Arc<Chunk>| {
                it.messages.capacity() + it.body_lens.capacity() + it.expiries.capacity() + it.groups.capacity()
            };
            level.fresh.iter().map(columns).sum()
        };
        for index in 0..CHUNK_LEN as u64 + 10 {
            let item = Item::fresh(MessageRef { index, offset: 0, len: 0 }, 0, LogTime(index), 0, None);
            let before: usize = levels.iter().map(capacity).sum();
            levels.iter_mut().for_each(|level| level.push(item));
            let for_each_column = (levels.iter().map(capacity).sum::<usize>() - before) / levels.len() / 3;
            assert!(for_each_column <= 16, "message {index} made room for {for_each_column}");
        }
        assert!(levels.iter().all(|level| level.fresh[0].messages.capacity() == CHUNK_LEN));
    }

    #[test]
    fn the_first_to_expire_is_found_wherever_it_waits() {
        let (mut random, mut level, mut model) = (fastrand::Rng::with_seed(4), Level::default(), BTreeSet::new());
        for index in 0..20_000 {
            let message = MessageRef { index, offset: 0, len: 0 };
            let expires = match (index / 2500 % 2, random.u8(..4)) {
                (0, _) => LogTime(index + 5000),
                (_, 0) => LogTime::NEVER,
                _ => LogTime(index + random.u64(..10_000)),
            };
            let item = Item { place: index, ..Item::fresh(message, 0, expires, 0, None) };
            if random.u8(..20) == 0 {
                level.put_back(item)
            } else {
                level.push(item)
            }
            model.extend(item.expiry());
            let mut taken = Vec::new();
            match random.u16(..1000) {
                0 => level.extract(0, usize::MAX, &mut |message| message.index.is_multiple_of(97), &mut taken),
                1..250 => taken.extend(level.pop_returned().or_else(|| level.pop_fresh(0))),
                250..500 => {
                    taken.extend(level.take_first_to_expire(0));
                    assert_eq!(taken.first().and_then(Item::expiry), model.first().copied());
                }
                _ => {}
            }
            taken.iter().filter_map(Item::expiry).for_each(|expiry| assert!(model.remove(&expiry)));
            assert_eq!(level.first_expiry(), model.first().copied());
        }
        assert!(level.fresh.len() > 4);
    }
}
