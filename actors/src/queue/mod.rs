//! The queue supervisor and its queue actors, which read message bodies from disk for a queue's consumers.
//!
//! A queue's state is in the machine. It has an actor only while its messages are being read from disk, so an idle
//! queue costs nothing here.

mod actor;
mod reader;

pub(crate) use reader::{Body, BodyReader};

use crate::runtime::{Address, Behaviour, Exit, Platform, Siblings, spawn};
use crate::shared::replica::{Load, ToQueues};
use lockstep_protocol::{GroupId, QueueId};
use ractor::ActorCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const IDLE_MAX: Duration = Duration::from_secs(10);

pub(crate) struct QueueSupervisor {
    myself: Address<ToQueues>,
    siblings: Siblings,
    platform: Arc<dyn Platform>,
    /// Each actor with whether it has been used since the last sweep.
    queues: BTreeMap<(GroupId, QueueId), (Address<Load>, bool)>,
    is_sweep_due: bool,
}

impl QueueSupervisor {
    pub fn start(parent: &ActorCell, siblings: Siblings, platform: Arc<dyn Platform>) -> Address<ToQueues> {
        spawn(Some(parent), |myself| Self { myself, siblings, platform, queues: BTreeMap::new(), is_sweep_due: false })
    }
}

impl Behaviour for QueueSupervisor {
    type Message = ToQueues;

    async fn handle(&mut self, message: ToQueues) {
        match message {
            ToQueues::Load(load) => {
                let start = || (actor::start(&self.myself, self.platform.clone()), true);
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
