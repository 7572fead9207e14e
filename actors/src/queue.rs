//! Queue actors: a node's front for a queue whose messages have to be read from disk. An unused queue has none.

use crate::mailboxes::Loaded;
use crate::replica::{Load, Replica, ToQueues};
use crate::runtime::{Address, Behaviour, Exit, spawn};
use crate::siblings::Siblings;
use lockstep_protocol::{GroupId, QueueId, log::Span};
use lockstep_storage::{Bodies, Result};
use ractor::ActorCell;
use std::collections::BTreeMap;
use std::time::Duration;

const IDLE_MAX: Duration = Duration::from_secs(10);

/// A load stops once it has read this much.
const LOAD_BYTES: usize = 2 << 20;

pub(crate) struct QueueSupervisor {
    myself: Address<ToQueues>,
    siblings: Siblings,
    /// Each with whether it has been used since the last sweep.
    queues: BTreeMap<(GroupId, QueueId), (Address<Load>, bool)>,
    is_sweep_due: bool,
}

impl QueueSupervisor {
    pub fn start(parent: &ActorCell, siblings: Siblings) -> Address<ToQueues> {
        spawn(Some(parent), |myself| Self { myself, siblings, queues: BTreeMap::new(), is_sweep_due: false })
    }
}

impl Behaviour for QueueSupervisor {
    type Message = ToQueues;

    async fn handle(&mut self, message: ToQueues) {
        match message {
            ToQueues::Load(load) => {
                let start = || (spawn(Some(&self.myself), |_| Queue), true);
                let (queue, is_used) = self.queues.entry((load.replica.group, load.queue)).or_insert_with(start);
                *is_used = true;
                queue.send(load);
            }
            ToQueues::StopIdle => {
                self.is_sweep_due = false;
                for (_, (idle, _)) in self.queues.extract_if(.., |_, (_, is_used)| !std::mem::take(is_used)) {
                    let _ = idle.drain();
                }
            }
        }
        if !self.queues.is_empty() && !std::mem::replace(&mut self.is_sweep_due, true) {
            self.myself.send_after(IDLE_MAX, ToQueues::StopIdle);
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        if !self.siblings.report(&exit)
            && let Some(crash) = exit.crash
        {
            tracing::error!("a queue actor crashed: {crash}");
            self.queues.retain(|_, (queue, _)| queue.get_id() != exit.actor);
        }
    }
}

/// Loads are made one at a time, so the consumers of a queue find each other's in the cache.
struct Queue;

impl Behaviour for Queue {
    type Message = Load;

    async fn handle(&mut self, mut load: Load) {
        let (replica, spans) = (load.replica.clone(), std::mem::take(&mut load.spans));
        match load.platform.blocking(move || read(&replica, spans)).await {
            Ok(loaded) => load.answer = loaded,
            Err(error) => load.replica.fail(error),
        }
    }
}

fn read(replica: &Replica, spans: Vec<Span>) -> Result<Loaded> {
    let (mut loaded, mut bytes) = (Loaded::new(), 0);
    for span in spans {
        let bodies = replica.load_bodies(span)?;
        bytes += bodies.as_ref().map_or(0, Bodies::weight);
        loaded.insert(span, bodies);
        if bytes >= LOAD_BYTES {
            break;
        }
    }
    Ok(loaded)
}
