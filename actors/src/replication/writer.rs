//! The log writer. All that gathers during one sync shares the next, and syncs are reported in the order of the log.
//!
//! It is a job on a disk thread and not an actor, which spares a lone confirm two wake-ups.

use crate::shared::context::Context;
use crate::shared::replica::{Replica, ToRaft};
use lockstep_storage::Append;
use parking_lot::Mutex;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// After so long a busy writer queues again, since there are fewer disk threads than there may be virtual hosts.
const TURN: Duration = Duration::from_millis(10);

pub(super) struct Writer {
    context: Arc<Context>,
    replica: Arc<Replica>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What waits for the next sync, with the number of the last write in it.
    gathered: Option<(u64, Append)>,
    /// This stays set after a failure, since a later write that succeeded would pass for proof of the one that failed.
    is_running: bool,
}

impl Writer {
    pub fn new(context: Arc<Context>, replica: Arc<Replica>) -> Arc<Self> {
        Arc::new(Self { context, replica, state: Mutex::default() })
    }

    pub fn write(self: &Arc<Self>, number: u64, append: Append) {
        let mut state = self.state.lock();
        match &mut state.gathered {
            Some((last_number, earlier)) => {
                *last_number = number;
                earlier.absorb(append);
            }
            nothing => *nothing = Some((number, append)),
        }
        if !std::mem::replace(&mut state.is_running, true) {
            drop(state);
            self.start_job();
        }
    }

    fn start_job(self: &Arc<Self>) {
        let writer = self.clone();
        drop(self.context.platform.run_blocking(Box::new(move || {
            if catch_unwind(AssertUnwindSafe(|| writer.run())).is_err() {
                writer.replica.restart("writing the log panicked");
            }
        })));
    }

    fn take_gathered(&self) -> Option<(u64, Append)> {
        let mut state = self.state.lock();
        state.is_running = state.gathered.is_some();
        state.gathered.take()
    }

    fn run(self: &Arc<Self>) {
        let turn_end = Instant::now() + TURN;
        while let Some((number, append)) = self.take_gathered() {
            let began = Instant::now();
            let written = self.replica.store.append(&append);
            if self.context.data_dir.take_news_of_shortage() {
                self.context.alarms.check_now.notify_one();
            }
            if let Err(error) = written {
                return self.replica.fail(error);
            }
            self.context.meters.syncs.record(began.elapsed());
            self.replica.actors().raft.send(ToRaft::Synced(number));
            if Instant::now() > turn_end && self.state.lock().gathered.is_some() {
                return self.start_job();
            }
        }
    }
}
