//! Counting the messages that a queue drops, dead-letters, refuses or has to keep back.

use super::queue::Queue;
use crate::log::Fate;
use crate::machine::{Notice, Step};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub(super) struct Fates {
    pub counts: BTreeMap<Fate, u64>,
    /// Those that have just been counted for the first time. Empty between entries.
    unannounced: Vec<Fate>,
}

impl Queue {
    /// The queue has to be stirred, for the first of each to be announced.
    pub fn count(&mut self, fate: Fate) {
        if self.settings.version >= 2 {
            let count = self.fates.counts.entry(fate).or_default();
            *count += 1;
            self.fates.unannounced.extend((*count == 1).then_some(fate));
        }
    }

    pub fn announce_fates(&mut self, step: &mut Step) {
        for fate in self.fates.unannounced.drain(..) {
            step.effects.announce(Notice::FirstFate { queue: self.name.clone(), fate });
        }
    }
}
