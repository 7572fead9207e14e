//! Deliveries that their channel has settled or released, on their way back into their queue or out of it.
//!
//! A close can return millions, which takes several entries. Until the last is back the queue delivers nothing, so the
//! order is what it would have been after one step.

use super::settings::Return;
use super::{Deliveries, Held, Item, Queue};
use crate::checkpoint::{QueueRecord, chunks};
use crate::log::Outcome;
use crate::machine::Step;
use crate::machine::dead_letters::DeadLetters;
use crate::message::Reason;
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

    fn pop(&mut self) -> Option<(Option<Outcome>, Item)> {
        let (outcome, run) = self.0.front_mut()?;
        let next = (*outcome, run.pop_first()?.1.item);
        if run.is_empty() {
            self.0.pop_front();
        }
        Some(next)
    }
}

impl Queue {
    pub fn is_settling(&self) -> bool {
        !self.settling.0.is_empty()
    }

    /// Settles a run of deliveries, or begins to. The queue has to be marked dirty.
    pub fn settle(&mut self, run: Deliveries, outcome: Option<Outcome>, parked: &mut DeadLetters, step: &mut Step) {
        let has_groups = self.held_back.as_ref().is_some_and(|held_back| held_back.groups.count() > 0);
        if outcome == Some(Outcome::Ack) && !has_groups && !self.watches_messages() {
            // No feed, selection or message group needs to hear of the single messages.
            self.unacked -= run.len() as u64;
            self.counters.acked += run.len() as u64;
        } else if !run.is_empty() {
            step.ask_for_work(run.len() as u64);
            self.settling.0.push_back((outcome, run));
            self.resume_settling(parked, step);
        }
    }

    /// Settles deliveries for as long as the step's work lasts, and there is room for dead letters.
    pub fn resume_settling(&mut self, dead_letters: &mut DeadLetters, step: &mut Step) {
        let (parked_max, now) = (self.parked_max(dead_letters, step), step.now);
        while self.is_settling()
            && (dead_letters.len() < parked_max || !self.may_park_next())
            && (!step.is_bounded || step.spend())
            && let Some((outcome, item)) = self.settling.pop()
        {
            self.unacked -= 1;
            step.goes_on_after(self.selections_work());
            match outcome {
                None => self.take_back(item),
                Some(Outcome::Ack) => {
                    self.counters.acked += 1;
                    self.note_removal(&item);
                }
                Some(Outcome::Requeue) => self.requeue(item, Some((Return::Given, now)), dead_letters),
                Some(Outcome::Fail) => self.requeue(item, Some((Return::Failed, now)), dead_letters),
                Some(Outcome::Release) => self.release(item, now),
                Some(Outcome::Discard) => self.discard(&item, Reason::Rejected, dead_letters),
            }
        }
    }

    /// Parks the rejected messages of a queue that is being removed, since they are owed to its dead-letter exchange.
    pub fn park_settling(&self, dead_letters: &mut DeadLetters) {
        if self.settings.dead_letter_exchange.is_some() {
            let dying =
                self.settling.items().filter_map(|(outcome, item)| Some((self.death_of(outcome, &item)?, item)));
            dying.for_each(|(reason, item)| _ = self.park(item.message, reason, dead_letters));
        }
    }

    fn may_park_next(&self) -> bool {
        self.settling.items().next().is_some_and(|(outcome, item)| self.death_of(outcome, &item).is_some())
    }

    fn death_of(&self, outcome: Option<Outcome>, item: &Item) -> Option<Reason> {
        let is_at_limit = self.settings.delivery_limit.is_some_and(|limit| u64::from(item.failures()) >= limit);
        match outcome? {
            Outcome::Discard => Some(Reason::Rejected),
            Outcome::Requeue | Outcome::Fail if is_at_limit => Some(Reason::DeliveryLimit),
            _ => None,
        }
    }
}
