//! Long jobs on the disk go in synced steps with rests between, since a log's sync waits behind all that the disk was given.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// A disk whose syncs are merely slow to answer is not busy for all of that time.
const REST_MAX: Duration = Duration::from_millis(10);

pub struct Pace<'a> {
    pub step_bytes: u64,
    step_began: Instant,
    is_hurried: &'a AtomicBool,
}

impl<'a> Pace<'a> {
    pub fn new(segment_bytes: u64, is_hurried: &'a AtomicBool) -> Self {
        Self { step_bytes: (segment_bytes / 64).max(16 << 10), step_began: Instant::now(), is_hurried }
    }

    /// For a job that a replica is waiting for. It takes longer steps, and no rests.
    pub fn hurried(segment_bytes: u64) -> Self {
        static ALWAYS: AtomicBool = AtomicBool::new(true);
        Self::new(4 * segment_bytes, &ALWAYS)
    }

    /// Somebody is waiting for the job to end.
    pub fn is_hurried(&self) -> bool {
        self.is_hurried.load(Ordering::Relaxed)
    }

    /// Leaves two thirds of the time to others.
    pub fn rest(&mut self) {
        if !self.is_hurried() {
            std::thread::sleep(REST_MAX.min(2 * self.step_began.elapsed()));
        }
        self.step_began = Instant::now();
    }
}
