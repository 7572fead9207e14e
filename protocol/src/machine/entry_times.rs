//! When the entries of the log were applied, roughly, which gives any message's age without a time for each.

use crate::LogTime;
use std::sync::Arc;

/// Entries that follow a sample this closely get none of their own.
const INTERVAL_MILLIS: u64 = 1000;
/// Old samples are thinned out to this share of their age, which keeps a few hundred for a year.
const PRECISION: u64 = 16;

/// The indexes and times of some entries, in order.
#[derive(Clone, Debug, Default)]
pub struct EntryTimes(pub Arc<Vec<(u64, LogTime)>>);

impl EntryTimes {
    #[inline]
    pub fn note(&mut self, index: u64, now: LogTime) {
        if self.0.last().is_none_or(|(_, last)| last.plus(INTERVAL_MILLIS) <= now) {
            self.add(index, now);
        }
    }

    fn add(&mut self, index: u64, now: LogTime) {
        let mut kept = Vec::with_capacity(self.0.len() + 1);
        for &sample @ (_, time) in self.0.iter().chain([&(index, now)]) {
            if let [.., (_, before), _] = kept[..]
                && span(before, time) <= span(time, now) / PRECISION
            {
                kept.pop();
            }
            kept.push(sample);
        }
        self.0 = kept.into();
    }

    /// An entry from before the first sample counts as of that sample's time.
    pub fn of(&self, index: u64) -> Option<LogTime> {
        let later = self.0.partition_point(|(sampled, _)| *sampled <= index);
        self.0.get(later.saturating_sub(1)).map(|(_, time)| *time)
    }
}

fn span(from: LogTime, to: LogTime) -> u64 {
    to.0.saturating_sub(from.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_is_off_by_at_most_a_second_or_a_sixteenth() {
        let (mut random, mut times, mut all) = (fastrand::Rng::with_seed(1), EntryTimes::default(), vec![LogTime(0)]);
        for index in 0..20_000 {
            times.note(index, all[index as usize]);
            let pause = if random.u16(..2000) == 0 { 86_400_000 } else { random.u64(..3000) };
            all.push(all[index as usize].plus(pause));
        }
        all.pop();
        for (index, time) in (0..).zip(&all) {
            let error = time.0 - times.of(index).unwrap().0;
            assert!(error <= INTERVAL_MILLIS.max(span(*time, all[19_999]) / PRECISION), "{index} is off by {error}");
        }
        assert!(times.0.len() < 400);
    }
}
