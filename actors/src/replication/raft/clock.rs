//! A Raft group's clock.
//!
//! It runs on the leader's monotonic clock, and followers set theirs by it. The wall clock is used only to count the
//! time for which a node was down, and a new leader checks that against its voters, so one wrong clock cannot expire
//! anything.

use lockstep_protocol::{LogTime, NodeId};
use lockstep_storage::Tail;
use std::collections::BTreeMap;
use tokio::time::Instant;

pub(super) struct Clock {
    reading: LogTime,
    read_at: Instant,
    /// The time of the latest entry, behind which no leader may go.
    latest_entry: LogTime,
    /// What time it was for each voter of the present election.
    pub voters: BTreeMap<NodeId, LogTime>,
}

impl Clock {
    pub fn resume(tail: &Tail, wall_millis: u64) -> Self {
        let downtime = if tail.wall_millis == 0 { 0 } else { wall_millis.saturating_sub(tail.wall_millis) };
        Self { reading: tail.time.plus(downtime), read_at: Instant::now(), latest_entry: LogTime(0), voters: [].into() }
    }

    pub fn now(&self) -> LogTime {
        self.reading.plus(self.read_at.elapsed().as_millis() as u64)
    }

    pub fn set(&mut self, now: LogTime) {
        (self.reading, self.read_at) = (now.max(self.latest_entry), Instant::now());
    }

    pub fn see_entry(&mut self, time: LogTime) {
        self.latest_entry = self.latest_entry.max(time);
        if self.now() < time {
            self.set(time);
        }
    }

    /// Sets the clock to the voters' lower median, since expiring a message late does less harm than doing so early.
    pub fn begin_leading(&mut self) {
        let mut readings: Vec<_> = self.voters.values().copied().chain([self.now()]).collect();
        readings.sort();
        self.set(readings[(readings.len() - 1) / 2]);
    }
}
