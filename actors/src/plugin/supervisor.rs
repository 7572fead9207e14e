//! The plugin supervisor, which restarts each plugin by itself, with back-off.

use super::Spawn;
use crate::runtime::{Address, Behaviour, Exit, RESTART_DELAY, spawn};
use crate::shared::context::Context;
use ractor::{ActorCell, ActorId};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

const RESTART_DELAY_MAX: Duration = Duration::from_secs(10);

pub(crate) struct PluginSupervisor {
    context: Arc<Context>,
    myself: Address<usize>,
    spawns: Arc<[Spawn]>,
    runs: Vec<Run>,
}

#[derive(Clone)]
struct Run {
    actor: Option<ActorId>,
    since: Instant,
    restart_delay: Duration,
    /// The plugin's count of answered calls when this run began.
    answered: u64,
}

impl PluginSupervisor {
    pub fn start(parent: &ActorCell, context: Arc<Context>, spawns: Arc<[Spawn]>) -> ActorCell {
        let count = spawns.len();
        let runs = vec![Run { actor: None, since: Instant::now(), restart_delay: RESTART_DELAY, answered: 0 }; count];
        let supervisor = spawn(Some(parent), |myself| Self { context, myself, spawns, runs });
        (0..count).for_each(|place| supervisor.send(place));
        ActorCell::clone(&supervisor)
    }
}

impl Behaviour for PluginSupervisor {
    /// The index of a plugin to start.
    type Message = usize;

    async fn handle(&mut self, place: usize) {
        if !self.context.directory.read(|directory| directory.is_stopping) {
            let actor = self.spawns[place](&self.myself, self.context.clone());
            (self.runs[place].actor, self.runs[place].since) = (Some(actor.get_id()), Instant::now());
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        let Some(place) = self.runs.iter().position(|run| run.actor == Some(exit.actor)) else { return };
        let (run, slot) = (&mut self.runs[place], &self.context.plugins.slots[place]);
        let has_answered = slot.state.update(|state| {
            (state.address, state.has_tried) = (None, true);
            std::mem::replace(&mut run.answered, state.answered) != state.answered
        });
        // One client's input that crashes a plugin must not keep it from all the others for ever longer.
        if has_answered || run.since.elapsed() > RESTART_DELAY_MAX {
            run.restart_delay = RESTART_DELAY;
        }
        tracing::info!("restarting the plugin '{}' in {:?}", slot.name, run.restart_delay);
        self.myself.send_after(run.restart_delay, place);
        (run.actor, run.restart_delay) = (None, RESTART_DELAY_MAX.min(2 * run.restart_delay));
    }
}
