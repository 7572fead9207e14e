//! A list that is cheap to clone: clones share its chunks, and a change copies only the chunk that it falls in.

use super::growth::{SHORT_CHUNK_LEN, last_chunk_len_max, room_for};
use std::collections::VecDeque;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Chunks<T, const CHUNK_LEN: usize> {
    /// No chunk is empty.
    chunks: VecDeque<Arc<VecDeque<T>>>,
    len: u64,
}

/// A chunk, and a position in it. The end of the list is the start of the chunk after the last.
#[derive(Clone, Copy)]
pub struct Place(usize, usize);

impl<T, const CHUNK_LEN: usize> Default for Chunks<T, CHUNK_LEN> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), len: 0 }
    }
}

impl<T: Clone, const CHUNK_LEN: usize> Chunks<T, CHUNK_LEN> {
    /// A list that has a length but no items, for a topology summary.
    pub fn counted(len: u64) -> Self {
        Self { len, ..Self::default() }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.chunks.iter().flat_map(|chunk| chunk.iter())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.chunks.iter_mut().flat_map(|chunk| Arc::make_mut(chunk).iter_mut())
    }

    pub fn iter_from(&self, Place(chunk, position): Place) -> impl Iterator<Item = &T> {
        let first = self.chunks.get(chunk).into_iter().flat_map(move |chunk| chunk.range(position..));
        first.chain(self.chunks.iter().skip(chunk + 1).flat_map(|chunk| chunk.iter()))
    }

    pub fn first(&self) -> Option<&T> {
        self.chunks.front()?.front()
    }

    pub fn last(&self) -> Option<&T> {
        self.chunks.back()?.back()
    }

    #[inline]
    pub fn last_mut(&mut self) -> Option<&mut T> {
        Arc::make_mut(self.chunks.back_mut()?).back_mut()
    }

    /// The item that comes before a place.
    pub fn before(&self, Place(chunk, position): Place) -> Option<&T> {
        match position.checked_sub(1) {
            Some(position) => self.at(Place(chunk, position)),
            None => self.chunks.get(chunk.checked_sub(1)?)?.back(),
        }
    }

    /// In a list that is sorted, the place of the first item that is not before the one sought.
    #[inline]
    pub fn seek(&self, is_before: impl Fn(&T) -> bool) -> Place {
        if self.first().is_none_or(|first| !is_before(first)) {
            return Place(0, 0);
        }
        if self.last().is_some_and(&is_before) {
            return Place(self.chunks.len(), 0);
        }
        let chunk = self.chunks.partition_point(|chunk| chunk.back().is_some_and(&is_before));
        Place(chunk, self.chunks.get(chunk).map_or(0, |chunk| chunk.partition_point(is_before)))
    }

    #[inline]
    pub fn at(&self, Place(chunk, position): Place) -> Option<&T> {
        self.chunks.get(chunk)?.get(position)
    }

    #[inline]
    pub fn at_mut(&mut self, Place(chunk, position): Place) -> Option<&mut T> {
        Arc::make_mut(self.chunks.get_mut(chunk)?).get_mut(position)
    }

    pub fn insert_at(&mut self, Place(number, position): Place, item: T) {
        let Some(chunk) = self.chunks.get_mut(number).map(Arc::make_mut) else { return self.push(item) };
        make_room(chunk, CHUNK_LEN + 1);
        chunk.insert(position, item);
        // An insertion moves a part of its chunk, and a clone counts every chunk. The square root keeps both costs low.
        if chunk.len() > (self.len.isqrt() as usize).clamp(SHORT_CHUNK_LEN, CHUNK_LEN) {
            let back = chunk.split_off(chunk.len() / 2);
            chunk.shrink_to_fit();
            self.chunks.insert(number + 1, back.into());
        }
        self.len += 1;
    }

    pub fn push(&mut self, item: T) {
        match self.chunks.back_mut().filter(|last| last.len() < last_chunk_len_max(last, CHUNK_LEN)).map(Arc::make_mut)
        {
            Some(last) => {
                make_room(last, CHUNK_LEN);
                last.push_back(item);
            }
            None => self.chunks.push_back(Arc::new([item].into())),
        }
        self.len += 1;
    }

    /// Adds the items at the end, faster than pushing them one by one.
    pub fn append(&mut self, mut items: impl Iterator<Item = T>) {
        while let Some(next) = items.next() {
            let is_long = self.len >= CHUNK_LEN as u64;
            self.push(next);
            let Some(last) = self.chunks.back_mut().map(Arc::make_mut) else { return };
            let (before, room) = (last.len(), CHUNK_LEN - last.len());
            last.reserve_exact(if is_long { room } else { 0 });
            last.extend(items.by_ref().take(room));
            self.len += (last.len() - before) as u64;
            if last.len() < CHUNK_LEN {
                return;
            }
        }
    }

    pub fn pop_first(&mut self) -> Option<T> {
        self.remove_at(Place(0, 0))
    }

    pub fn remove_at(&mut self, Place(number, position): Place) -> Option<T> {
        let item = Arc::make_mut(self.chunks.get_mut(number)?).remove(position)?;
        self.len -= 1;
        self.trim(number);
        Some(item)
    }

    /// Takes out the items from one place up to a later one. Whole chunks are moved, and not copied.
    pub fn cut(&mut self, Place(first, start): Place, Place(last, end): Place) -> Self {
        let mut taken = Self::default();
        let drain = |list: &mut Self, number: usize, start: usize, end: usize| {
            let chunk = Arc::make_mut(list.chunks.get_mut(number).filter(|_| start < end)?);
            let part = VecDeque::from_iter(chunk.drain(start..end.min(chunk.len())));
            list.trim(number);
            Some(Arc::new(part))
        };
        if first == last {
            taken.chunks.extend(drain(self, first, start, end));
        } else if first < last {
            let back = drain(self, last, 0, end);
            let whole = self.chunks.drain(first + usize::from(start > 0)..last).collect::<Vec<_>>();
            let front = if start > 0 { drain(self, first, start, CHUNK_LEN) } else { None };
            taken.chunks.extend(front.into_iter().chain(whole).chain(back));
        }
        taken.len = taken.chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.len -= taken.len;
        taken
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        let all = std::mem::take(self);
        self.append(all.iter().filter(|item| keep(item)).cloned());
    }

    /// Frees the spare capacity of a chunk that has lost most of its items.
    fn trim(&mut self, number: usize) {
        match self.chunks.get_mut(number) {
            Some(chunk) if chunk.is_empty() => drop(self.chunks.remove(number)),
            Some(chunk) if 4 * chunk.len() < chunk.capacity() => Arc::make_mut(chunk).shrink_to_fit(),
            _ => {}
        }
    }
}

/// Grows a full chunk by about an eighth, since doubling would leave up to half of it empty.
fn make_room<T>(chunk: &mut VecDeque<T>, len_max: usize) {
    if chunk.len() == chunk.capacity() {
        chunk.reserve_exact(room_for(chunk, chunk.len(), 16).min(len_max - chunk.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type List = Chunks<u64, 1024>;

    #[test]
    fn lists_that_fill_together_allocate_at_different_times() {
        let mut lists = vec![List::default(); 500];
        let capacities = |lists: &[List]| Vec::from_iter(lists.iter().map(|list| list.chunks[0].capacity()));
        lists.iter_mut().for_each(|list| (0..100).for_each(|item| list.push(item)));
        for item in 100..1024 {
            let before = capacities(&lists);
            lists.iter_mut().for_each(|list| list.push(item));
            let grown = before.iter().zip(capacities(&lists)).filter(|(before, now)| *before != now).count();
            assert!(grown < lists.len() / 4, "{grown} lists grew at item {item}");
        }
        assert!(capacities(&lists).iter().all(|capacity| *capacity == 1024));
    }

    #[test]
    fn a_push_copies_no_long_chunk_of_a_clone() {
        let mut list = List::default();
        list.append(0..500);
        let clone = list.clone();
        list.push(500);
        assert!(Arc::ptr_eq(&list.chunks[0], &clone.chunks[0]));
        assert!(list.iter().copied().eq(0..=500) && clone.iter().copied().eq(0..500));
    }

    #[test]
    fn insertions_keep_the_chunks_of_a_short_list_short() {
        let (mut random, mut list) = (fastrand::Rng::with_seed(3), List::default());
        list.push(u64::MAX);
        for item in std::iter::repeat_with(|| random.u64(..)).take(4095) {
            list.insert_at(list.seek(|other| *other < item), item);
        }
        assert!(list.iter().is_sorted() && list.chunks.iter().all(|chunk| (16..=64).contains(&chunk.len())));
    }
}
