//! Finds the publishers that outrun fast consumers. Slowing them a little keeps a queue short, and costs no throughput.
//!
//! Slow consumers hold nobody back, since a backlog is then what the queue is for.

use lockstep_protocol::QueueId;
use lockstep_protocol::machine::{Burst, Counters, VirtualHost};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

/// A channel that publishes fewer messages than this in an entry is never held back.
const BURST_MIN: u32 = 32;

/// Consumers are fast if in such a time they take this many messages, and at least half of what arrives.
const PERIOD: Duration = Duration::from_millis(20);
const DELIVERIES_MIN: u64 = 400;

const WATCHED_MAX: usize = 1024;

#[derive(Default)]
pub(super) struct Pacer(BTreeMap<QueueId, Watched>);

struct Watched {
    /// The start of the present period, and the counters then.
    since: Instant,
    counters: Counters,
    /// By how much the backlog may grow, if the consumers are fast: by what they take in half a period.
    growth_max: Option<u64>,
    /// The shortest that the backlog has been while they were.
    least_ready: u64,
}

impl Pacer {
    pub fn is_outrunning(&mut self, burst: &Burst, host: &VirtualHost) -> bool {
        let Some((totals, counters)) = host.figures_of(burst.queue).filter(|_| burst.count >= BURST_MIN) else {
            return false;
        };
        if self.0.len() > WATCHED_MAX {
            self.0.clear();
        }
        let fresh = || Watched { since: Instant::now(), counters, growth_max: None, least_ready: totals.ready };
        let watched = self.0.entry(burst.queue).or_insert_with(fresh);
        let periods = watched.since.elapsed().div_duration_f32(PERIOD) as u64;
        if periods > 0 {
            let delivered = counters.delivered.saturating_sub(watched.counters.delivered);
            let enqueued = counters.enqueued.saturating_sub(watched.counters.enqueued);
            let are_consumers_fast = delivered >= (periods * DELIVERIES_MIN).max(enqueued / 2);
            let least_ready = if are_consumers_fast { watched.least_ready } else { totals.ready };
            let growth_max = are_consumers_fast.then(|| (delivered / periods / 2).max(2 * u64::from(burst.count)));
            *watched = Watched { growth_max, least_ready, ..fresh() };
        }
        watched.least_ready = watched.least_ready.min(totals.ready);
        watched.growth_max.is_some_and(|growth| totals.ready > watched.least_ready + growth)
    }
}
