//! Reads a client that sends many small writes only once a millisecond, so that they share a wake-up, an entry and a sync.
//!
//! That must not slow a client which waits for answers. So it is tried, and kept only while the client sends as fast.

use std::time::Duration;
use tokio::time::Instant;

/// The timer rounds this up to its next millisecond, at which all paused connections are read together.
pub(super) const READ_PAUSE: Duration = Duration::from_micros(1);

/// Rates are compared over such periods.
const PERIOD: Duration = Duration::from_millis(20);

/// A client is worth a try if it is read this often in a period, a little at a time, and if one read in so many
/// comes before the last has been answered.
const READS_MIN: u32 = 30;
const READ_BYTES_MAX: u64 = 8 << 10;
const PIPELINED_SHARE: u32 = 10;

/// After so many periods the rate without pauses is measured again.
const COALESCED_PERIODS_MAX: u32 = 100;
/// A try that has failed is not repeated for so many periods. That doubles with each failure in a row.
const RETRY_PERIODS: u32 = 3;
const DOUBLINGS_MAX: u32 = 8;

#[derive(Default)]
pub(super) struct Coalescing {
    period: Option<Period>,
    is_answered: bool,
    /// The bytes a second that have come lately.
    rate: f32,
    /// The bytes a second that came without pauses, while there are pauses.
    prompt_rate: Option<f32>,
    /// For how many periods that has been so, or else the client has been worth a try.
    periods: u32,
    failures: u32,
}

struct Period {
    began: Instant,
    bytes_before: u64,
    reads: u32,
    pipelined: u32,
}

impl Coalescing {
    pub fn note_answer(&mut self) {
        self.is_answered = true;
    }

    /// Notes a read, after which `bytes` have come in all. Returns whether to pause before the next.
    pub fn note_read(&mut self, now: Instant, bytes: u64) -> bool {
        if let Some(period) = self.period.take_if(|period| now - period.began >= PERIOD) {
            self.end_period(&period, (now - period.began).as_secs_f32(), bytes - period.bytes_before);
        }
        let period = self.period.get_or_insert(Period { began: now, bytes_before: bytes, reads: 0, pipelined: 0 });
        period.reads += 1;
        period.pipelined += u32::from(!std::mem::take(&mut self.is_answered));
        self.prompt_rate.is_some()
    }

    fn end_period(&mut self, &Period { reads, pipelined, .. }: &Period, seconds: f32, bytes: u64) {
        let rate = self.rate.midpoint(bytes as f32 / seconds);
        (self.rate, self.periods) = (rate, self.periods + 1);
        match self.prompt_rate {
            Some(prompt_rate) if rate < 0.85 * prompt_rate || self.periods > COALESCED_PERIODS_MAX => {
                let has_failed = self.periods <= RETRY_PERIODS;
                self.failures = if has_failed { DOUBLINGS_MAX.min(self.failures + 1) } else { 0 };
                (self.prompt_rate, self.periods) = (None, 0);
            }
            Some(_) => {}
            None if reads < READS_MIN
                || pipelined * PIPELINED_SHARE < reads
                || bytes > u64::from(reads) * READ_BYTES_MAX =>
            {
                self.periods = self.periods.saturating_sub(2)
            }
            None if self.periods >= RETRY_PERIODS << self.failures => {
                (self.prompt_rate, self.periods) = (Some(rate), 0)
            }
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of ten seconds in which a client's reads are paused. `bytes` is what each read brings, by whether they are.
    fn paused_share(answers_each: bool, bytes: impl Fn(bool) -> u64) -> f32 {
        let (mut coalescing, start, mut total) = (Coalescing::default(), Instant::now(), 0);
        let (mut micros, mut paused_micros, mut is_paused) = (0, 0, false);
        while micros < 10_000_000 {
            micros += if is_paused { 1000 } else { 100 };
            (paused_micros, total) = (paused_micros + 1000 * u64::from(is_paused), total + bytes(is_paused));
            is_paused = coalescing.note_read(start + Duration::from_micros(micros), total);
            answers_each.then(|| coalescing.note_answer());
        }
        paused_micros as f32 / micros as f32
    }

    #[test]
    fn only_a_client_that_loses_nothing_by_it_is_read_in_bulk() {
        assert!(paused_share(false, |is_paused| if is_paused { 1000 } else { 100 }) > 0.95);
        assert!(paused_share(false, |is_paused| if is_paused { 500 } else { 100 }) < 0.03);
        assert_eq!(paused_share(true, |_| 100), 0.0);
    }
}
