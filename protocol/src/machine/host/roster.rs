//! An ordered set that is cheap to clone and takes little more memory than its items.

use crate::log::{MessageRef, Serial};
use std::collections::VecDeque;
use std::sync::Arc;

/// A checkpoint shares the chunks, so a change copies about this many items.
const CHUNK_LEN: usize = 1024;

pub(super) trait Listed: Clone {
    type Key: Copy + Ord;

    fn key(&self) -> Self::Key;
}

impl Listed for MessageRef {
    type Key = Serial;

    fn key(&self) -> Serial {
        (*self).into()
    }
}

#[derive(Clone, Debug)]
pub(super) struct Roster<T> {
    /// None is empty.
    chunks: VecDeque<Arc<VecDeque<T>>>,
    len: u64,
}

impl<T> Default for Roster<T> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), len: 0 }
    }
}

impl<T: Listed> Extend<T> for Roster<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        items.into_iter().for_each(|item| _ = self.insert(item));
    }
}

impl<T: Listed> FromIterator<T> for Roster<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut roster = Self::default();
        roster.extend(items);
        roster
    }
}

impl<T: Listed> Roster<T> {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.chunks.iter().flat_map(|chunk| chunk.iter())
    }

    pub fn first(&self) -> Option<&T> {
        self.chunks.front()?.front()
    }

    /// The first whose key is no lower.
    pub fn first_from(&self, key: T::Key) -> Option<&T> {
        let chunk = self.chunks.get(self.chunk_for(key))?;
        chunk.get(chunk.partition_point(|item| item.key() < key))
    }

    /// Takes out those that are picked. It looks at every one.
    pub fn extract(&mut self, mut is_picked: impl FnMut(&T) -> bool) -> Vec<T> {
        let picked = Vec::from_iter(self.iter().filter(|item| is_picked(item)).map(T::key));
        picked.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    /// The same, with no room to spare.
    pub fn packed(&self) -> Self {
        let mut items = self.iter().cloned();
        let chunks = std::iter::from_fn(|| {
            let mut chunk = VecDeque::with_capacity(CHUNK_LEN);
            chunk.extend(items.by_ref().take(CHUNK_LEN));
            (!chunk.is_empty()).then(|| chunk.into())
        });
        Self { chunks: chunks.collect(), len: self.len }
    }

    /// One that is only to be counted.
    pub fn counted(len: u64) -> Self {
        Self { len, ..Self::default() }
    }

    /// Faster than adding the items one by one, where they come in no order.
    pub fn of_unordered(items: impl Iterator<Item = T>) -> Self {
        let mut items = Vec::from_iter(items);
        items.sort_unstable_by_key(T::key);
        items.into_iter().collect()
    }

    /// Whether it was not there already.
    pub fn insert(&mut self, item: T) -> bool {
        let place = self.chunk_for(item.key());
        if let Some(chunk) = self.chunks.get_mut(place).map(Arc::make_mut) {
            let Err(position) = chunk.binary_search_by_key(&item.key(), T::key) else { return false };
            make_room(chunk);
            chunk.insert(position, item);
            if chunk.len() > CHUNK_LEN {
                let back = chunk.split_off(CHUNK_LEN / 2);
                chunk.shrink_to_fit();
                self.chunks.insert(place + 1, back.into());
            }
        } else if let Some(last) = self.chunks.back_mut().filter(|last| last.len() < CHUNK_LEN) {
            let last = Arc::make_mut(last);
            make_room(last);
            last.push_back(item);
        } else {
            self.chunks.push_back(Arc::new([item].into()));
        }
        self.len += 1;
        true
    }

    pub fn remove(&mut self, key: T::Key) -> Option<T> {
        let place = self.chunk_for(key);
        let position = self.chunks.get(place)?.binary_search_by_key(&key, T::key).ok()?;
        self.remove_at(place, position)
    }

    pub fn pop_first(&mut self) -> Option<T> {
        self.remove_at(0, 0)
    }

    fn remove_at(&mut self, place: usize, position: usize) -> Option<T> {
        let chunk = Arc::make_mut(self.chunks.get_mut(place)?);
        let item = chunk.remove(position)?;
        if chunk.is_empty() {
            self.chunks.remove(place);
        } else if 4 * chunk.len() < chunk.capacity() {
            chunk.shrink_to_fit();
        }
        self.len -= 1;
        Some(item)
    }

    /// The first chunk that reaches as far, which for a new item is mostly none.
    fn chunk_for(&self, key: T::Key) -> usize {
        let ends_before = |chunk: &Arc<VecDeque<T>>| chunk.back().is_some_and(|last| last.key() < key);
        if self.chunks.back().is_none_or(ends_before) {
            self.chunks.len()
        } else {
            self.chunks.partition_point(ends_before)
        }
    }
}

/// Doubling would leave up to half of it empty.
fn make_room<T>(chunk: &mut VecDeque<T>) {
    if chunk.len() == chunk.capacity() {
        chunk.reserve_exact(4.max(chunk.len() / 8));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn it_behaves_as_an_ordered_set() {
        let (mut random, mut roster, mut model) = (fastrand::Rng::with_seed(8), Roster::default(), BTreeSet::new());
        for step in 0..30_000 {
            let index = if random.bool() { step } else { random.u64(..=step) };
            let message = MessageRef { index, offset: 0, len: 0 };
            match random.u8(..8) {
                0 => assert_eq!(roster.pop_first(), model.pop_first()),
                1 | 2 => assert_eq!(roster.remove(message.into()), model.take(&message)),
                _ => assert_eq!(roster.insert(message), model.insert(message)),
            }
        }
        assert!(roster.chunks.len() > 4 && roster.len() == model.len() as u64 && roster.iter().eq(&model));
    }
}
