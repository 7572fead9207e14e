//! What a node counts of itself, since its process started.

use lockstep_protocol::peer::{Activity, Process, Traffic};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The upper bounds of a histogram's buckets, in microseconds.
const BOUNDS: [u64; 14] =
    [100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000, 2_500_000, 10_000_000];

/// The upper bounds of the buckets of message sizes, in bytes, which are RabbitMQ's.
const SIZE_BOUNDS: [u64; 8] = [100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000];

#[derive(Default)]
pub struct Meters {
    /// The time of a write to a log, with its sync.
    pub syncs: Histogram,
    /// The time from when this node proposes an entry until it has applied it.
    pub commits: Histogram,
    /// The time spent in the two actors of which a virtual host has only one.
    pub raft_nanos: Counter,
    pub applier_nanos: Counter,
    /// The elections that this node has won.
    pub elections: Counter,
    pub digest_mismatches: Counter,
    /// Checkpoints at which a counter did not match what it counts.
    pub failed_audits: Counter,
    /// The times that the machine has sent a connection's records back, to be proposed in smaller pieces.
    pub deferrals: Counter,
    pub failed_logins: Counter,
    /// The events that could not be put into the log of a virtual host that listens to them.
    pub dropped_events: Counter,
    traffic: [Counter; Traffic::KINDS],
    pub sizes: Mutex<Sizes>,
    pub consumers: Gauge,
    /// The open channels that have published.
    pub publishers: Gauge,
    /// Whoever serves the API measures this.
    pub process: Mutex<Process>,
}

/// A histogram of the sizes of published bodies.
#[derive(Clone, Copy, Default)]
pub struct Sizes {
    buckets: [u64; SIZE_BOUNDS.len() + 1],
    pub bytes: u64,
}

/// The sum of the shares that actors have in something.
#[derive(Default)]
pub struct Gauge(Counter);

#[derive(Default)]
pub struct Counter(AtomicU64);

#[derive(Default)]
pub struct Histogram {
    buckets: [Counter; BOUNDS.len() + 1],
    micros: Counter,
}

impl Meters {
    pub(crate) fn count(&self, activity: Activity, count: u64) {
        self.traffic[activity as usize].add(count);
    }

    pub fn traffic(&self) -> Traffic {
        Traffic(self.traffic.each_ref().map(Counter::get))
    }
}

impl Sizes {
    #[inline]
    pub(crate) fn record(&mut self, bytes: u64) {
        self.buckets[SIZE_BOUNDS.iter().take_while(|bound| **bound < bytes).count()] += 1;
        self.bytes += bytes;
    }

    pub(crate) fn add(&mut self, more: &Self) {
        self.buckets.iter_mut().zip(more.buckets).for_each(|(sum, count)| *sum += count);
        self.bytes += more.bytes;
    }

    /// Returns the count of the sizes up to each bound, and then of all.
    pub fn cumulative(&self) -> impl Iterator<Item = u64> {
        (1..=self.buckets.len()).map(|end| self.buckets[..end].iter().sum())
    }
}

impl Gauge {
    pub(crate) fn replace(&self, share: &mut u64, new: u64) {
        if *share != new {
            self.0.add(new.wrapping_sub(std::mem::replace(share, new)));
        }
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

impl Counter {
    pub(crate) fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Histogram {
    pub(crate) fn record(&self, time: Duration) {
        let micros = time.as_micros() as u64;
        self.buckets[BOUNDS.partition_point(|bound| *bound < micros)].add(1);
        self.micros.add(micros);
    }

    /// Returns each bound in seconds, the last of them infinite, with the count of times that were no longer.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = BOUNDS.iter().map(|micros| *micros as f64 / 1e6).chain([f64::INFINITY]);
        bounds.zip(self.buckets.iter().scan(0, |sum, bucket| {
            *sum += bucket.get();
            Some(*sum)
        }))
    }

    pub(crate) fn count(&self) -> u64 {
        self.buckets.iter().map(Counter::get).sum()
    }

    pub fn total(&self) -> Duration {
        Duration::from_micros(self.micros.get())
    }
}
