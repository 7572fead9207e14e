//! One link's state, and its back-off between a failure and the next try.

use super::ends::{Side, SideError};
use super::plan::{Job, Plan};
use super::status::{State, Status};
use super::task_set::Updates;
use lockstep_actors::plugin::Context;
use lockstep_protocol::Name;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const DELAY_MIN: Duration = Duration::from_millis(100);

struct BackOff {
    /// The number of failures since the link last worked.
    failures: usize,
    /// When the last try began, and how much had been forwarded then.
    began: Instant,
    forwarded: u64,
    logged: String,
}

pub(super) struct Link {
    pub context: Context,
    pub plan: Arc<Plan>,
    pub jobs: Updates<Job>,
    pub status: Arc<Mutex<Status>>,
    /// How many messages are left to move, if the link has a quota that its source does not count.
    pub quota_left: Option<u64>,
    /// The last session ended as [`Idle`](super::ends::Ending::Idle).
    pub seems_drained: bool,
    back_off: BackOff,
}

impl Link {
    pub fn new(context: Context, plan: Arc<Plan>, jobs: Updates<Job>, status: Arc<Mutex<Status>>) -> Self {
        let back_off = BackOff { failures: 0, began: Instant::now(), forwarded: 0, logged: String::new() };
        Self { context, plan, jobs, status, quota_left: None, seems_drained: false, back_off }
    }

    pub fn is_superseded(&self) -> bool {
        self.jobs.borrow().as_ref().is_none_or(|job| job.plan != self.plan)
    }

    pub async fn superseded(&mut self) {
        while !self.is_superseded() && self.jobs.changed().await.is_ok() {}
    }

    /// Records the failure and waits before the next try, unless the plan is superseded.
    pub async fn wait_after(&mut self, error: &SideError) {
        let (plan, cause) = (self.plan.clone(), Name::from(error.to_string()).to_string());
        let (forwarded, delay_max) = (self.note(error.side, &cause), plan.pace.reconnect_delay_max);
        let back_off = &mut self.back_off;
        let has_lasted = back_off.began.elapsed() > 2 * delay_max;
        back_off.failures = if has_lasted || forwarded > back_off.forwarded { 0 } else { back_off.failures + 1 };
        if has_lasted || back_off.failures <= 1 && back_off.logged != cause {
            tracing::warn!("{plan} has failed, and will try again: {cause}");
            back_off.logged = cause;
        }
        // Every URI is tried once before the delay grows.
        let rounds = back_off.failures / plan.source_uris.len().max(plan.destination_uris.len());
        tokio::select! {
            biased;
            () = self.superseded() => {}
            () = sleep(delay_max.min(DELAY_MIN * (1 << rounds.min(20)))) => {}
        }
        (self.back_off.began, self.back_off.forwarded) = (Instant::now(), forwarded);
    }

    /// Records a failure and moves on to that side's next URI. Returns how many messages have been forwarded.
    fn note(&self, side: Side, cause: &str) -> u64 {
        let mut status = self.status.lock();
        status.choices[side as usize] = (status.choices[side as usize] + 1) % self.plan.uris(side).len();
        (status.state, status.last_error, status.lag) = (State::Failed, Some(cause.into()), None);
        status.failures += 1;
        status.forwarded
    }
}
