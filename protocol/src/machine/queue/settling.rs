//! Deliveries that their channel has settled or released, on their way back into their queue or out of it.
//!
//! A close can return millions, which takes several entries. Until the last is back the queue delivers nothing, so the
//! order is what it would have been after one step.

use super::{Deliveries, Held, Item};
use crate::checkpoint::{QueueRecord, chunks};
use crate::log::Outcome;
use crate::{LogTime, checkpoint};
use std::collections::VecDeque;

/// Runs of deliveries, with no outcome if the broker took them back. No run is empty, and all count as unacked.
#[derive(Clone, Debug, Default)]
pub struct Settling(VecDeque<(Option<Outcome>, Deliveries)>);

impl Settling {
    pub fn items(&self) -> impl Iterator<Item = (Option<Outcome>, Item)> {
        self.0.iter().flat_map(|(outcome, run)| run.values().map(|held| (*outcome, held.item)))
    }

    /// Neighbouring runs with one outcome count as one.
    pub fn save(&self, out: &mut dyn FnMut(QueueRecord)) {
        let mut all = self.items().peekable();
        while let Some(&(outcome, _)) = all.peek() {
            let alike = std::iter::from_fn(|| all.next_if(|(next, _)| *next == outcome).map(|(_, item)| item.into()));
            chunks(alike).for_each(|items| out(QueueRecord::Settling { outcome, items }));
        }
    }

    pub fn restore(&mut self, outcome: Option<Outcome>, items: Vec<checkpoint::Item>) {
        let held =
            |item: checkpoint::Item| Held { item: item.into(), consumer: None, no_ack: false, since: LogTime(0) };
        let mut run = Deliveries::default();
        run.append((0..).zip(items.into_iter().map(held)));
        self.0.extend((!run.is_empty()).then_some((outcome, run)));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, outcome: Option<Outcome>, run: Deliveries) {
        self.0.push_back((outcome, run));
    }

    pub fn pop(&mut self) -> Option<(Option<Outcome>, Item)> {
        let (outcome, run) = self.0.front_mut()?;
        let next = (*outcome, run.pop_first()?.1.item);
        if run.is_empty() {
            self.0.pop_front();
        }
        Some(next)
    }
}
