//! Counting the messages that a queue drops, dead-letters, refuses or has to keep back.

use crate::Name;
use crate::machine::{Notice, Step};
use crate::message::Fate;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct Fates {
    pub counts: BTreeMap<Fate, u64>,
    /// The fates that have just been counted for the first time. Empty between entries.
    unannounced: Vec<Fate>,
}

impl Fates {
    pub fn count(&mut self, fate: Fate) {
        let count = self.counts.entry(fate).or_default();
        *count += 1;
        self.unannounced.extend((*count == 1).then_some(fate));
    }

    pub fn announce(&mut self, queue: &Name, step: &mut Step) {
        for fate in self.unannounced.drain(..) {
            step.effects.announce(Notice::FirstFate { queue: queue.clone(), fate });
        }
    }
}
