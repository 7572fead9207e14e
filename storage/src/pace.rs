//! Pacing long disk jobs as synced steps with rests between, since a log's sync waits behind all earlier writes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The longest rest. A disk whose syncs are merely slow to answer is not busy for all of that time.
const REST_MAX: Duration = Duration::from_millis(10);

pub struct Pace<'a> {
    pub step_bytes: u64,
    step_began: Instant,
    is_urgent: &'a AtomicBool,
}

impl<'a> Pace<'a> {
    pub fn new(segment_bytes: u64, is_urgent: &'a AtomicBool) -> Self {
        Self { step_bytes: (segment_bytes / 64).max(16 << 10), step_began: Instant::now(), is_urgent }
    }

    /// Returns the pace for a job that a replica is waiting for: longer steps, and no rests.
    pub fn urgent(segment_bytes: u64) -> Self {
        static ALWAYS: AtomicBool = AtomicBool::new(true);
        Self::new(4 * segment_bytes, &ALWAYS)
    }

    /// Whether something is waiting for the job to end.
    pub fn is_urgent(&self) -> bool {
        self.is_urgent.load(Ordering::Relaxed)
    }

    /// Sleeps after a step, to leave two thirds of the disk's time to others.
    pub fn rest(&mut self) {
        if !self.is_urgent() {
            std::thread::sleep(REST_MAX.min(2 * self.step_began.elapsed()));
        }
        self.step_began = Instant::now();
    }
}
