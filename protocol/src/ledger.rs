//! Outstanding deliveries by number.

use std::collections::VecDeque;

/// Numbers values from 1 and never reuses a number. Removal in order, the usual case, costs no search.
#[derive(Clone, Debug)]
pub struct Ledger<T> {
    /// The values, sorted by number. The first row is never vacant.
    rows: VecDeque<(u64, Option<T>)>,
    occupied: u64,
    last_number: u64,
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self { rows: VecDeque::new(), occupied: 0, last_number: 0 }
    }
}

impl<T> Ledger<T> {
    pub fn push(&mut self, value: T) -> u64 {
        self.last_number += 1;
        self.occupied += 1;
        self.rows.push_back((self.last_number, Some(value)));
        self.last_number
    }

    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    pub fn len(&self) -> usize {
        self.occupied as usize
    }

    pub fn is_empty(&self) -> bool {
        self.occupied == 0
    }

    pub fn get(&self, number: u64) -> Option<&T> {
        self.rows[self.row_of(number)?].1.as_ref()
    }

    /// The value with the lowest number that is no lower than this one.
    #[inline]
    pub fn first_from(&mut self, number: u64) -> Option<(u64, &mut T)> {
        let row =
            if self.rows.front()?.0 >= number { 0 } else { self.rows.partition_point(|(found, _)| *found < number) };
        self.rows.range_mut(row..).find_map(|(number, value)| Some((*number, value.as_mut()?)))
    }

    pub fn remove(&mut self, number: u64) -> Option<T> {
        let row = self.row_of(number)?;
        let value = self.rows[row].1.take()?;
        self.occupied -= 1;
        while self.rows.front().is_some_and(|(_, value)| value.is_none()) {
            self.rows.pop_front();
        }
        // One old delivery must not keep a row for each that came after it.
        if self.rows.len() as u64 > 2 * self.occupied + 64 {
            self.rows.retain(|(_, value)| value.is_some());
        }
        Some(value)
    }

    /// Uses up a number for a delivery that needs no settling.
    pub fn skip(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Removes the oldest value, if its number is at most `limit`.
    pub fn pop_through(&mut self, limit: u64) -> Option<(u64, T)> {
        let number = self.rows.front()?.0;
        if number > limit { None } else { Some((number, self.remove(number)?)) }
    }

    /// Puts removed values back under their old numbers.
    pub fn restore(&mut self, values: impl IntoIterator<Item = (u64, T)>) {
        let (mut values, mut rowless) = (Vec::from_iter(values), Vec::new());
        values.sort_by_key(|(number, _)| std::cmp::Reverse(*number));
        self.occupied += values.len() as u64;
        for (number, value) in values {
            match self.row_of(number) {
                Some(row) => self.rows[row].1 = Some(value),
                None if self.rows.front().is_none_or(|(first, _)| number < *first) => {
                    self.rows.push_front((number, Some(value)))
                }
                None => rowless.push((number, Some(value))),
            }
        }
        // Only this goes through every row, and only after a removal that has done so too.
        if !rowless.is_empty() {
            self.rows.extend(rowless);
            self.rows.make_contiguous().sort_by_key(|(number, _)| *number);
        }
    }

    fn row_of(&self, number: u64) -> Option<usize> {
        if self.rows.front()?.0 == number {
            return Some(0);
        }
        self.rows.binary_search_by_key(&number, |(number, _)| *number).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn behaves_like_a_map_and_stays_small() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ledger, mut model) = (Ledger::default(), BTreeMap::new());
        model.insert(ledger.push(0), 0);
        for value in 1..5000 {
            model.insert(ledger.push(value), value);
            for _ in 0..4 {
                let number = random.u64(ledger.last_number().saturating_sub(8).max(2)..=ledger.last_number());
                assert_eq!(ledger.remove(number), model.remove(&number));
            }
            assert!(ledger.rows.len() <= 2 * model.len() + 65);
        }
        assert!(ledger.len() == model.len() && model.iter().all(|(number, value)| ledger.get(*number) == Some(value)));
        for percent in [1, 50, 90, 100] {
            let chosen = model.keys().filter(|number| **number == 1 || random.u8(..100) < percent);
            let removed = Vec::from_iter(chosen.map(|number| (*number, ledger.remove(*number).unwrap())));
            ledger.restore(removed);
            let mut copy = ledger.clone();
            assert!(ledger.len() == model.len() && std::iter::from_fn(|| copy.pop_through(u64::MAX)).eq(model.clone()));
        }
    }
}
