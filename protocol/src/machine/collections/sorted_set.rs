//! An ordered set that is cheap to clone and takes little more memory than its items.

use super::chunks::{Chunks, Place};
use crate::log::Serial;
use crate::message::MessageRef;

pub trait Keyed: Clone {
    type Key: Copy + Ord;

    fn key(&self) -> Self::Key;
}

impl Keyed for MessageRef {
    type Key = Serial;

    fn key(&self) -> Serial {
        (*self).into()
    }
}

pub type SortedSet<T> = Chunks<T, 1024>;

impl<T: Keyed> Extend<T> for SortedSet<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        for item in items {
            self.insert(item);
        }
    }
}

impl<T: Keyed> FromIterator<T> for SortedSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut set = Self::default();
        set.extend(items);
        set
    }
}

impl<T: Keyed> SortedSet<T> {
    pub fn get(&self, key: T::Key) -> Option<&T> {
        self.at(self.find(key).ok()?)
    }

    /// The first item whose key is at least `key`.
    pub fn first_from(&self, key: T::Key) -> Option<&T> {
        self.at(self.seek(|item| item.key() < key))
    }

    /// Removes and returns the picked items. It scans the whole set.
    pub fn extract(&mut self, mut is_picked: impl FnMut(&T) -> bool) -> Vec<T> {
        let picked = Vec::from_iter(self.iter().filter(|item| is_picked(item)).map(T::key));
        picked.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    /// Builds a set from unordered items, faster than inserting them one by one.
    pub fn of_unordered(items: impl Iterator<Item = T>) -> Self {
        let mut items = Vec::from_iter(items);
        items.sort_unstable_by_key(T::key);
        items.into_iter().collect()
    }

    /// Returns whether the item is new.
    pub fn insert(&mut self, item: T) -> bool {
        // Most items come in order, and then the rest of the set need not be in the cache.
        if self.last().is_some_and(|last| last.key() < item.key()) {
            self.push(item);
            return true;
        }
        self.find(item.key()).map_err(|place| self.insert_at(place, item)).is_err()
    }

    pub fn remove(&mut self, key: T::Key) -> Option<T> {
        self.remove_at(self.find(key).ok()?)
    }

    fn find(&self, key: T::Key) -> Result<Place, Place> {
        let place = self.seek(|item| item.key() < key);
        if self.at(place).is_some_and(|item| item.key() == key) { Ok(place) } else { Err(place) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn it_behaves_as_an_ordered_set() {
        let (mut random, mut set, mut model) = (fastrand::Rng::with_seed(8), SortedSet::default(), BTreeSet::new());
        for step in 0..30_000 {
            let index = if random.bool() { step } else { random.u64(..=step) };
            let message = MessageRef { index, offset: 0, len: 0 };
            match random.u8(..8) {
                0 => assert_eq!(set.pop_first(), model.pop_first()),
                1 | 2 => assert_eq!(set.remove(message.into()), model.take(&message)),
                _ => assert_eq!(set.insert(message), model.insert(message)),
            }
        }
        assert!(set.len() > 4096 && set.len() == model.len() as u64 && set.iter().eq(&model));
    }
}
