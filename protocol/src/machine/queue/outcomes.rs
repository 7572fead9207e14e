//! What a queue does with each delivery that is settling, by its outcome.

use super::settings::Return;
use super::{Deliveries, Item, Queue};
use crate::log::Outcome;
use crate::machine::Step;
use crate::machine::dead_letters::DeadLetters;
use crate::message::Reason;

impl Queue {
    pub fn is_settling(&self) -> bool {
        !self.settling.is_empty()
    }

    /// Settles a run of deliveries, or begins to. The queue has to be marked dirty.
    pub fn settle(
        &mut self,
        run: Deliveries,
        outcome: Option<Outcome>,
        dead_letters: &mut DeadLetters,
        step: &mut Step,
    ) {
        let has_groups = self.held_back.as_ref().is_some_and(|held_back| held_back.groups.count() > 0);
        if outcome == Some(Outcome::Ack) && !has_groups && self.feeds.0.is_empty() {
            // No feed or message group needs to hear of the single messages.
            self.unacked -= run.len() as u64;
            self.counters.acked += run.len() as u64;
        } else if !run.is_empty() {
            step.ask_for_work(run.len() as u64);
            self.settling.push(outcome, run);
            self.go_on_settling(dead_letters, step);
        }
    }

    /// Settles deliveries for as long as the step's work lasts, and there is room for dead letters.
    pub fn go_on_settling(&mut self, dead_letters: &mut DeadLetters, step: &mut Step) {
        let (parked_max, now) = (self.parked_max(dead_letters, step), step.now);
        while self.is_settling()
            && (dead_letters.len() < parked_max || !self.may_park_next())
            && (!step.is_bounded || step.spend())
            && let Some((outcome, item)) = self.settling.pop()
        {
            self.unacked -= 1;
            match outcome {
                None => self.take_back(item),
                Some(Outcome::Ack) => {
                    self.counters.acked += 1;
                    self.let_go(&item);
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
