//! How the channel, queue, consumer and replication supervisors watch each other.

use crate::runtime::{Address, Exit};
use ractor::ActorId;
use std::sync::Arc;
use std::time::Duration;

/// The pause before a restart, which keeps an actor that dies at once from spinning.
pub(crate) const RESTART_DELAY: Duration = Duration::from_millis(50);

/// A supervisor's part in watching the other three.
pub(crate) struct Siblings {
    pub root: Address<ToRoot>,
    pub watched: Arc<std::sync::OnceLock<[ActorId; 4]>>,
}

impl Siblings {
    /// Whether the exit is a sibling's, which is then reported.
    pub fn report(&self, exit: &Exit) -> bool {
        let is_sibling = self.watched.get().is_some_and(|siblings| siblings.contains(&exit.actor));
        if is_sibling {
            self.root.send(ToRoot::SupervisorLost(exit.actor));
        }
        is_sibling
    }
}

pub(crate) enum ToRoot {
    /// Starts whatever is not running.
    StartMissing,
    SupervisorLost(ActorId),
}
