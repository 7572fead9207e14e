//! Items that are added in any order and taken out the lowest first, in millions.
//!
//! In one sorted set, each addition would fall in another chunk, so all would be copied while a checkpoint shares them.

use super::{Keyed, SortedSet};
use crate::message::MessageRef;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

const RUN_LEN: u64 = 32 << 10;

/// A message that waits for a time.
pub trait Timed: Keyed {
    fn message(&self) -> MessageRef;
}

#[derive(Clone, Debug)]
pub struct Timetable<T> {
    last_added: Option<MessageRef>,
    recent: SortedSet<T>,
    /// The full runs, which only shrink. None is empty, and the last has the lowest item.
    sealed: Vec<SortedSet<T>>,
    len: u64,
}

impl<T> Default for Timetable<T> {
    fn default() -> Self {
        Self { last_added: None, recent: SortedSet::default(), sealed: Vec::new(), len: 0 }
    }
}

impl<T: Timed> Timetable<T> {
    /// A timetable that has a length but no items, for a topology summary.
    pub fn counted(len: u64) -> Self {
        Self { len, ..Self::default() }
    }
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Returns whether the item was added. A repeat of one that has just been added is not.
    pub fn insert(&mut self, item: T) -> bool {
        // A run ends only between messages, so whether a repeat is noticed does not depend on where the runs end.
        if self.last_added.replace(item.message()) != Some(item.message()) && self.recent.len() >= RUN_LEN {
            let run = std::mem::take(&mut self.recent);
            self.file(run);
        }
        let is_new = self.recent.insert(item);
        self.len += u64::from(is_new);
        is_new
    }

    pub fn first(&self) -> Option<&T> {
        self.sealed.last().filter(|_| self.is_led_by_sealed()).unwrap_or(&self.recent).first()
    }

    pub fn pop_first_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        self.first().filter(|first| is_wanted(first))?;
        self.len -= 1;
        if !self.is_led_by_sealed() {
            return self.recent.pop_first();
        }
        let mut run = self.sealed.pop()?;
        let item = run.pop_first();
        self.file(run);
        item
    }

    pub fn unordered(&self) -> impl Iterator<Item = &T> {
        self.runs().flat_map(SortedSet::iter)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        merge(self.runs().map(SortedSet::iter).collect(), |item| item.key())
    }

    /// Removes the picked items, and returns them in order. It scans the whole timetable.
    pub fn extract(&mut self, mut is_picked: impl FnMut(&T) -> bool) -> Vec<T> {
        let mut taken = self.recent.extract(&mut is_picked);
        for mut run in std::mem::take(&mut self.sealed) {
            taken.extend(run.extract(&mut is_picked));
            self.file(run);
        }
        self.len -= taken.len() as u64;
        taken.sort_by_key(T::key);
        taken
    }

    fn runs(&self) -> impl Iterator<Item = &SortedSet<T>> {
        self.sealed.iter().chain([&self.recent])
    }

    fn is_led_by_sealed(&self) -> bool {
        let sealed = self.sealed.last().and_then(SortedSet::first);
        sealed.is_some_and(|sealed| self.recent.first().is_none_or(|recent| sealed.key() < recent.key()))
    }

    fn file(&mut self, run: SortedSet<T>) {
        let head = |run: &SortedSet<T>| run.first().map(T::key);
        if !run.is_empty() {
            self.sealed.insert(self.sealed.partition_point(|other| head(other) > head(&run)), run);
        }
    }
}

/// Takes the lowest of the runs' first items each time, so each run keeps its order.
pub fn merge<I: Iterator, K: Ord>(runs: Vec<I>, key: impl Fn(&I::Item) -> K) -> impl Iterator<Item = I::Item> {
    let mut runs: Vec<_> = runs.into_iter().map(Iterator::peekable).collect();
    let heads = runs.iter_mut().enumerate().filter_map(|(number, run)| Some(Reverse((key(run.peek()?), number))));
    let mut heads: BinaryHeap<_> = heads.collect();
    std::iter::from_fn(move || {
        let Reverse((_, number)) = heads.pop()?;
        let run = runs.get_mut(number)?;
        let next = run.next();
        heads.extend(run.peek().map(|item| Reverse((key(item), number))));
        next
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    impl Timed for MessageRef {
        fn message(&self) -> MessageRef {
            *self
        }
    }

    #[test]
    fn it_gives_its_items_in_order_across_runs() {
        let (mut random, mut timetable, mut model) =
            (fastrand::Rng::with_seed(9), Timetable::default(), BTreeSet::new());
        for offset in 0..4 * RUN_LEN as u32 {
            let message = MessageRef { index: random.u64(..1000) + u64::from(offset) / 256, offset, len: 0 };
            assert_eq!((timetable.insert(message), timetable.insert(message)), (model.insert(message), false));
            if offset % 4 == 0 {
                assert_eq!(timetable.pop_first_if(|_| true), model.pop_first());
            }
        }
        let is_picked = |message: &MessageRef| message.offset.is_multiple_of(7);
        assert!(timetable.extract(is_picked).into_iter().eq(model.extract_if(.., is_picked)));
        assert!(timetable.sealed.len() > 1 && timetable.len() == model.len() as u64 && timetable.iter().eq(&model));
        assert!(std::iter::from_fn(|| timetable.pop_first_if(|_| true)).eq(model));
    }
}
