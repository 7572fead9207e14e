//! An ordered map and set whose clones share their [chunks](super::chunks), so that neither a checkpoint nor a reader
//! makes the applying thread copy a large one.

use super::chunks::{Chunks, Place};
use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct SharedMap<K, V>(Chunks<(K, V), 128>);

pub type SharedSet<T> = SharedMap<T, ()>;

/// A map of large values, each of which is copied only if it changes while a clone has it.
#[derive(Clone, Debug)]
pub struct Shared<K, V>(pub SharedMap<K, Arc<V>>);

impl<K, V> Default for SharedMap<K, V> {
    fn default() -> Self {
        Self(Chunks::default())
    }
}

impl<K, V> Default for Shared<K, V> {
    fn default() -> Self {
        Self(SharedMap::default())
    }
}

impl<K: Ord + Clone, V: Clone> SharedMap<K, V> {
    pub fn len(&self) -> usize {
        self.0.len() as usize
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.0.iter().map(|(key, value)| (key, value))
    }

    /// Iterates from the first key for which `is_before` is false.
    pub fn iter_from<F: Fn(&K) -> bool>(&self, is_before: F) -> impl Iterator<Item = (&K, &V)> + use<'_, K, V, F> {
        self.0.iter_from(self.0.seek(|(key, _)| is_before(key))).map(|(key, value)| (key, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.0.iter_mut().map(|(key, value)| (&*key, value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.0.iter().map(|(_, value)| value)
    }

    pub fn first(&self) -> Option<(&K, &V)> {
        self.0.first().map(|(key, value)| (key, value))
    }

    pub fn last_key(&self) -> Option<&K> {
        self.0.last().map(|(key, _)| key)
    }

    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.find(key).is_ok()
    }

    #[inline]
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.0.at(self.find(key).ok()?).map(|(_, value)| value)
    }

    #[inline]
    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.0.at_mut(self.find(key).ok()?).map(|(_, value)| value)
    }

    #[expect(clippy::expect_used, reason = "it is put there two lines before")]
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        if let Err(place) = self.find(&key) {
            self.0.insert_at(place, (key.clone(), make()));
        }
        self.get_mut(&key).expect("it is there")
    }

    /// Returns the value that it replaces.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        match self.find(&key) {
            Ok(place) => self.0.at_mut(place).map(|(_, old)| std::mem::replace(old, value)),
            Err(place) => {
                self.0.insert_at(place, (key, value));
                None
            }
        }
    }

    /// The new keys have to ascend, and be higher than all present ones.
    pub fn append(&mut self, entries: impl Iterator<Item = (K, V)>) {
        self.0.append(entries);
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.0.remove_at(self.find(key).ok()?).map(|(_, value)| value)
    }

    pub fn pop_first(&mut self) -> Option<(K, V)> {
        self.0.pop_first()
    }

    pub fn take_range(&mut self, Range { start, end }: Range<K>) -> Self {
        let [start, end] = [start, end].map(|bound| self.0.seek(|(key, _)| *key < bound));
        Self(self.0.cut(start, end))
    }

    #[inline]
    fn find<Q: Ord + ?Sized>(&self, sought: &Q) -> Result<Place, Place>
    where
        K: Borrow<Q>,
    {
        let place = self.0.seek(|(key, _)| key.borrow() < sought);
        if self.0.at(place).is_some_and(|(key, _)| key.borrow() == sought) { Ok(place) } else { Err(place) }
    }
}

impl<T: Ord + Clone> SharedSet<T> {
    /// Returns whether the item is new.
    pub fn add(&mut self, item: T) -> bool {
        self.insert(item, ()).is_none()
    }
}

impl<T: Ord + Clone> Extend<T> for SharedSet<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        for item in items {
            self.add(item);
        }
    }
}

/// A set that holds an item as often as it was added.
impl<T: Ord + Clone> SharedMap<T, u32> {
    /// Adds the item once more, and returns whether it is new.
    pub fn count_in(&mut self, item: T) -> bool {
        let count = self.get_or_insert_with(item, || 0);
        *count += 1;
        *count == 1
    }

    /// Removes the item once, and returns whether it is now gone.
    pub fn count_out(&mut self, item: &T) -> bool {
        let Some(count) = self.get_mut(item) else { return false };
        *count -= 1;
        *count == 0 && self.remove(item).is_some()
    }
}

impl<K: Ord + Copy, V: Clone + Default> Shared<K, V> {
    #[inline]
    pub fn get(&self, key: K) -> Option<&V> {
        self.0.get(&key).map(Arc::as_ref)
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        self.0.get_mut(&key).map(Arc::make_mut)
    }

    pub fn get_or_default(&mut self, key: K) -> &mut V {
        Arc::make_mut(self.0.get_or_insert_with(key, Arc::default))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (K, &mut V)> {
        self.0.iter_mut().map(|(key, value)| (*key, Arc::make_mut(value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn it_behaves_as_an_ordered_map_and_a_clone_stays_as_it_was() {
        let (mut random, mut map, mut model) = (fastrand::Rng::with_seed(2), SharedMap::default(), BTreeMap::new());
        let (mut end, mut clones) = (1, Vec::new());
        for step in 0..8000_u64 {
            let key = random.u64(..end);
            match random.u8(..40) {
                0 => {
                    let range = key..key + random.u64(..400);
                    let expected = Vec::from_iter(model.extract_if(range.clone(), |_, _| true));
                    assert!(map.take_range(range).iter().map(|(key, value)| (*key, *value)).eq(expected));
                }
                1 => {
                    let entries = (end..end + random.u64(..300)).map(|key| (key, step));
                    end += 300;
                    map.append(entries.clone());
                    model.extend(entries);
                }
                2 => clones.push((map.clone(), model.clone())),
                3 => assert_eq!(map.pop_first(), model.pop_first()),
                4..12 => assert_eq!(map.remove(&key), model.remove(&key)),
                12..20 => assert!(map.iter_from(|it| *it < key).take(150).eq(model.range(key..).take(150))),
                _ => assert_eq!(map.insert(key, step), model.insert(key, step)),
            }
        }
        assert!(model.len() > 2000);
        assert!(clones.iter().all(|(map, model)| map.len() == model.len() && map.iter().eq(model)));
    }
}
