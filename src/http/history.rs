//! An hour of samples of counters and gauges, in bounded memory, and the rates that follow from them.

use lockstep_protocol::GroupId;
use std::collections::BTreeMap;

/// The time between samples. A rate is measured from the sample before the last, so over one to two intervals.
pub(super) const INTERVAL_MILLIS: u64 = 5000;
/// Samples older than this are thinned to one for each minute.
pub(super) const FINE_MILLIS: u64 = 600_000;
pub(super) const MINUTE_MILLIS: u64 = 60_000;
pub(super) const KEPT_MILLIS: u64 = 3_600_000;

/// Past this, the longest series lose their oldest points.
const BYTES_MAX: usize = 32 << 20;
/// A rate needs this many points, so a series keeps them whatever the limit.
const POINTS_MIN: usize = 2;
const POINTS_MAX: usize = (FINE_MILLIS / INTERVAL_MILLIS + KEPT_MILLIS / MINUTE_MILLIS) as usize;
/// Roughly what a series takes beside its points.
const SERIES_BYTES: usize = 96;

/// The key of a scope's own totals, which are never cut short.
pub(super) const WHOLE: u64 = u64::MAX;

/// The things that are sampled together. A node is known by the hash of its name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Host(GroupId),
    Node(u64),
    Exchanges(u64),
    Connections(u64),
    Channels(u64),
}

/// Times are in milliseconds since 1970.
#[derive(Default)]
pub(super) struct History(BTreeMap<Scope, Samples>);

struct Samples {
    began: u64,
    /// The times of the last two samples.
    taken: [u64; 2],
    /// A key that is absent has had only zeros.
    series: BTreeMap<u64, Series>,
}

/// A point is a time and then the values. There is one only where a value has changed, so an idle series costs nothing.
struct Series {
    /// Nothing is known before this time. From then until the first point, the values were zero.
    since: u64,
    width: usize,
    points: Vec<u64>,
}

/// The samples that a request asks for.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub age_millis: u64,
    pub step_millis: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Trend {
    pub value: u64,
    /// The change in a second.
    pub rate: f64,
    /// Times and values, the latest first, if they were asked for.
    pub samples: Option<Vec<(u64, u64)>>,
}

impl History {
    /// Takes a sample of everything in the scope, and forgets the keys that are not among the rows.
    pub fn record<R: AsRef<[u64]>>(&mut self, scope: Scope, time: u64, rows: impl IntoIterator<Item = (u64, R)>) {
        let stamp = time - time % INTERVAL_MILLIS;
        let samples =
            self.0.entry(scope).or_insert(Samples { began: stamp, taken: [time; 2], series: BTreeMap::new() });
        let mut old = std::mem::take(&mut samples.series);
        let updated = rows.into_iter().map(|(key, values)| {
            let new = Series { since: samples.began, width: values.as_ref().len() + 1, points: Vec::new() };
            let mut series = old.remove(&key).unwrap_or(new);
            series.push(stamp, values.as_ref());
            (key, series)
        });
        samples.series = updated.collect();
        self.repeat(scope, time);
    }

    /// Takes a sample in which nothing has changed.
    pub fn repeat(&mut self, scope: Scope, time: u64) {
        self.0.entry(scope).and_modify(|samples| samples.taken = [samples.taken[1], time]);
    }

    /// Forgets the scopes that are gone, and keeps the rest within the limit. Returns the bytes in use.
    pub fn trim(&mut self, stays: impl Fn(Scope) -> bool) -> usize {
        self.0.retain(|scope, _| stays(*scope));
        let bytes_with = |points_max: usize| -> usize {
            let all = self.0.values().flat_map(|samples| &samples.series);
            let kept = |key, it: &Series| if key == WHOLE { it.len() } else { it.len().min(points_max) };
            all.map(|(key, it)| SERIES_BYTES + kept(*key, it) * it.width * size_of::<u64>()).sum()
        };
        let mut limits = std::iter::successors(Some(POINTS_MAX), |max| (*max > POINTS_MIN).then_some(max * 7 / 8));
        let points_max = limits.find(|max| bytes_with(*max) <= BYTES_MAX).unwrap_or(POINTS_MIN);
        let bytes = bytes_with(points_max);
        for (_, series) in self.0.values_mut().flat_map(|it| &mut it.series).filter(|(key, _)| **key != WHOLE) {
            series.drop_oldest(series.len().saturating_sub(points_max));
        }
        bytes
    }

    /// Returns the values at a time, if that is known. There are none if all were zero.
    pub fn at(&self, (scope, key): (Scope, u64), time: u64) -> Option<Vec<u64>> {
        let samples = self.0.get(&scope)?;
        let series = samples.series.get(&key);
        let values = || series.and_then(|series| series.at(time)).unwrap_or_default().to_vec();
        (series.map_or(samples.began, |series| series.since) + INTERVAL_MILLIS <= time).then(values)
    }

    /// Returns how each of the current values has changed. `window` says which samples are wanted of a column.
    pub fn trends(
        &self,
        (scope, key): (Scope, u64),
        now: u64,
        values: &[u64],
        window: impl Fn(usize) -> Option<Window>,
    ) -> Vec<Trend> {
        let samples = self.0.get(&scope);
        let series = samples.and_then(|samples| samples.series.get(&key));
        let since = series.map(|series| series.since).or(samples.map(|samples| samples.began)).unwrap_or(u64::MAX);
        let at = |time, column: usize| series.and_then(|series| series.at(time)).map_or(0, |values| values[column]);
        let earlier = samples.map(|samples| samples.taken[0]).filter(|time| *time >= since);
        let trend = |(column, &value): (usize, &u64)| {
            let seconds = |time| (now.saturating_sub(time) as f64 / 1000.0).max(1.0);
            let rate = earlier.map_or(0.0, |time| (value as f64 - at(time, column) as f64) / seconds(time));
            let samples = window(column).map(|Window { age_millis, step_millis }| {
                let times =
                    (0..=age_millis / step_millis).map(|back| (now / step_millis).saturating_sub(back) * step_millis);
                let known =
                    Vec::from_iter(times.take_while(|time| *time >= since).map(|time| (time, at(time, column))));
                if known.is_empty() { vec![(now, value)] } else { known }
            });
            Trend { value, rate, samples }
        };
        values.iter().enumerate().map(trend).collect()
    }
}

impl Series {
    fn len(&self) -> usize {
        self.points.len() / self.width
    }

    fn time(&self, point: usize) -> u64 {
        self.points[point * self.width]
    }

    fn at(&self, time: u64) -> Option<&[u64]> {
        self.points.rchunks_exact(self.width).find(|point| point[0] <= time).map(|point| &point[1..])
    }

    fn push(&mut self, time: u64, values: &[u64]) {
        if self.at(u64::MAX).map_or(values.iter().all(|value| *value == 0), |last| last == values) {
            return;
        }
        // The last point of a minute stands for it, and the last one before the hour for the hour's start.
        let is_older = |point: u64, millis| point + millis <= time;
        for point in (2..self.len()).rev() {
            let [before, this] = [point - 1, point].map(|point| self.time(point));
            if before.div_ceil(MINUTE_MILLIS) == this.div_ceil(MINUTE_MILLIS) && is_older(this, FINE_MILLIS) {
                self.points.drain((point - 1) * self.width..point * self.width);
            }
        }
        self.drop_oldest((1..self.len()).take_while(|point| is_older(self.time(*point), KEPT_MILLIS)).count());
        self.points.reserve_exact(self.width);
        self.points.push(time);
        self.points.extend(values);
        self.points.shrink_to_fit();
    }

    fn drop_oldest(&mut self, count: usize) {
        if count > 0 {
            self.points.drain(..count * self.width);
            self.points.shrink_to_fit();
            self.since = self.time(0);
        }
    }
}

impl Trend {
    /// Adds another's values. Where its history is shorter, it adds nothing.
    pub fn add(&mut self, other: Self) {
        self.value += other.value;
        self.rate += other.rate;
        if let Some((own, mut more)) = self.samples.as_mut().zip(other.samples) {
            if own.len() < more.len() {
                std::mem::swap(own, &mut more);
            }
            own.iter_mut().zip(more).for_each(|((_, sum), (_, value))| *sum += value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: Scope = Scope::Host(GroupId(1));

    fn trend(history: &History, key: u64, now: u64, value: u64, [age_millis, step_millis]: [u64; 2]) -> Trend {
        history.trends((HOST, key), now, &[value], |_| Some(Window { age_millis, step_millis })).remove(0)
    }

    #[test]
    fn an_hour_is_kept_by_the_minute_and_its_end_by_the_interval() {
        let (mut history, end) = (History::default(), 2 * KEPT_MILLIS);
        for time in (0..=end).step_by(INTERVAL_MILLIS as usize) {
            history.record(HOST, time + 3, [(1, [time / 100]), (2, [7])]);
            assert!(history.trim(|_| true) <= 2 * SERIES_BYTES + (POINTS_MAX + 1) * 16);
        }
        for (window, count) in [([KEPT_MILLIS, MINUTE_MILLIS], 61), ([FINE_MILLIS, INTERVAL_MILLIS], 121)] {
            let Trend { rate, samples, .. } = trend(&history, 1, end + 3, end / 100, window);
            let expected = Vec::from_iter((0..count).map(|back| end - back * window[1]).map(|time| (time, time / 100)));
            assert_eq!((rate, samples), (10.0, Some(expected)));
        }
        assert_eq!(trend(&history, 2, end, 7, [KEPT_MILLIS; 2]).samples.unwrap(), [(end, 7), (KEPT_MILLIS, 7)]);
        assert_eq!(history.0[&HOST].series[&2].len(), 1);
    }

    #[test]
    fn what_is_new_starts_from_zero_and_nothing_is_claimed_of_the_time_before_the_first_sample() {
        let mut history = History::default();
        history.record(HOST, 50_000, [(1, [900])]);
        history.record(HOST, 55_000, [(1, [850]), (2, [20])]);
        let [old, new] = [(1, 850), (2, 20)].map(|(key, value)| trend(&history, key, 55_000, value, [30_000, 5000]));
        assert_eq!((old.rate, old.samples.unwrap()), (-10.0, vec![(55_000, 850), (50_000, 900)]));
        assert_eq!((new.rate, new.samples.unwrap()), (4.0, vec![(55_000, 20), (50_000, 0)]));
    }

    #[test]
    fn past_the_limit_the_oldest_points_go_and_rates_and_totals_stay() {
        let mut history = History::default();
        for step in 1..=20 {
            history.record(HOST, step * 5000, (0..600).chain([WHOLE]).map(|key| (key, vec![step * 5; 511])));
            let bytes = history.trim(|_| true);
            assert!(
                bytes <= BYTES_MAX
                    && history.0[&HOST].series.values().map(|it| it.points.capacity() * 8).sum::<usize>() < bytes
            );
        }
        let [part, whole] = [1, WHOLE].map(|key| trend(&history, key, 100_000, 100, [100_000, 5000]));
        assert_eq!((part.rate, part.samples.unwrap().len(), whole.samples.unwrap().len()), (1.0, 13, 20));
    }
}
