//! Parking dead letters, and taking them back once the leader has rewritten them.

use super::VirtualHost;
use super::arrival::Offer;
use super::dead_letters::DeadLetters;
use super::queue::Queue;
use super::route::Route;
use crate::log::{DeadLetter, Death, Fate, MessageRef, Reason};
use crate::machine::Step;
use crate::{LogTime, QueueId};

/// While nothing takes a queue's dead letters, this many are tried again at a time.
const RETRIED_AT_ONCE: usize = 16;

impl Queue {
    /// Dead-letters a message that has left the queue, or drops it if there is no exchange for that.
    pub fn bury(&mut self, message: MessageRef, reason: Reason, dead_letters: &mut DeadLetters) {
        let is_parked = self.park(message, reason, dead_letters);
        self.count(if is_parked { Fate::DeadLettered(reason) } else { Fate::Dropped(reason) });
    }

    /// Whether the queue has an exchange to park it for.
    pub fn park(&self, message: MessageRef, reason: Reason, dead_letters: &mut DeadLetters) -> bool {
        let Some(exchange) = &self.settings.dead_letter_exchange else { return false };
        dead_letters.park((&self.name, reason, exchange, self.settings.dead_letter_routing_key.as_ref()), message);
        true
    }

    /// The number of parked letters at which the queue stops adding to them for now.
    pub fn parked_max(&self, dead_letters: &DeadLetters, step: &Step) -> u64 {
        self.settings.dead_letter_exchange.as_ref().map_or(u64::MAX, |_| dead_letters.len_max(step))
    }

    /// Whether it is so full that another message would make a dead letter.
    pub fn would_park(&self) -> bool {
        self.settings.dead_letter_exchange.is_some() && self.is_too_long()
            || self.dead_letters_refusals() && self.would_refuse(1, 0)
    }

    pub fn retry_undelivered(&mut self, now: LogTime, dead_letters: &mut DeadLetters) {
        if self.undelivered.next_try() <= now {
            self.undelivered.postpone(now);
            self.bury_again(RETRIED_AT_ONCE, dead_letters);
        }
    }

    fn bury_again(&mut self, count: usize, dead_letters: &mut DeadLetters) {
        let has_nowhere_to_go = self.settings.dead_letter_exchange.is_none() && self.settings.version >= 2;
        for _ in 0..count {
            let is_free_to_go = |(_, reason): &&(_, Reason)| !(has_nowhere_to_go && self.settings.keeps(*reason));
            let Some(&(message, reason)) = self.undelivered.messages.first().filter(is_free_to_go) else { return };
            self.undelivered.messages.pop_first();
            self.undelivered.bytes -= u64::from(message.len);
            self.undelivered.retried.extend(self.settings.keeps(reason).then_some(message));
            if !self.park(message, reason, dead_letters) {
                self.count(Fate::Dropped(reason));
            }
        }
    }

    /// Sees to one of the queue's dead letters that has been routed. Whether the queue keeps it, to try it again.
    fn keeps_back(
        &mut self,
        (original, reason): (MessageRef, Reason),
        is_taken: bool,
        dead_letters: &mut DeadLetters,
        now: LogTime,
    ) -> bool {
        let earlier = self.undelivered.retried.iter().position(|retried| *retried == original);
        let is_retry = earlier.map(|position| self.undelivered.retried.drain(..=position)).is_some();
        let is_kept = !is_taken && self.settings.keeps(reason);
        if is_kept {
            self.undelivered.bytes += u64::from(original.len);
            if self.undelivered.next_try <= now {
                self.undelivered.postpone(now);
            }
            self.undelivered.messages.push((original, reason));
            (!is_retry).then(|| self.count(Fate::Kept));
        } else if is_retry {
            // Each that gets through at last lets two more try, so a backlog clears quickly.
            self.undelivered.interval = 0;
            self.bury_again(2, dead_letters);
        }
        is_kept
    }
}

impl VirtualHost {
    /// The last ticket, while any letter is parked.
    pub fn last_parked(&self) -> Option<u64> {
        (self.dead_letters.len() > 0).then_some(self.dead_letters.last_moved + self.dead_letters.len())
    }

    /// The parked letters in order, with their tickets.
    pub fn parked(&self) -> impl Iterator<Item = (u64, &Death, MessageRef)> {
        let tickets = self.dead_letters.last_moved + 1..;
        tickets.zip(self.dead_letters.iter()).map(|(ticket, (death, message))| (ticket, death, message))
    }

    pub(super) fn move_dead_letter(&mut self, DeadLetter { ticket, letter }: &DeadLetter, step: &mut Step) {
        let Some((death, original)) = self.dead_letters.take(*ticket) else { return };
        let (origin, reason) = (&death.queue, death.reason);
        let (mut route, offer) = (Route::new(step), Offer::new(letter, step).undelayed(step.now));
        self.route(&letter.message, &mut route);
        // Each queue is looked for in the letter's history.
        step.cost += route.take_cost() + (1 + route.queues.len() as u64) * offer.reading_cost();
        let is_routed = !route.queues.is_empty();
        route.queues.retain(|id| self.queues.get(*id).is_some_and(|queue| !letter.message.would_cycle(&queue.name)));
        // In version 1 a letter that a cycle ended counted as taken.
        let is_routed = if step.version < 2 { is_routed } else { !route.queues.is_empty() };

        let origin = self.queue_ids.get(origin).copied();
        let may_keep =
            |queue: &Queue| queue.settings.keeps(reason) || step.version >= 2 && !queue.undelivered.retried.is_empty();
        if let Some(id) = origin.filter(|id| self.queues.get(*id).is_some_and(may_keep)) {
            // It waits until all its targets have room, since trying again would give it to some of them twice.
            let is_taken = is_routed && !route.queues.iter().any(|id| self.refuses(&offer, *id, step));
            if let Some(queue) = self.queues.get_mut(id) {
                queue.stir(id, &mut self.stirred);
                if queue.keeps_back((original, reason), is_taken, &mut self.dead_letters, step.now) {
                    return;
                }
            }
        }

        let mut is_taken = is_routed;
        for &id in &route.queues {
            is_taken &= match reason {
                _ if step.version < 2 => self.offer(&offer, &[id], step),
                Reason::Due => self.offer_due(&offer, id, step),
                _ if route.behind_delays.contains(&id) => self.offer(&offer.delayed_again(step), &[id], step),
                _ => self.offer(&offer, &[id], step),
            };
        }
        self.unroutable += u64::from(reason == Reason::Due && !is_taken);
        if let Some(id) = origin.filter(|_| !is_taken && step.version >= 2)
            && let Some(queue) = self.queues.get_mut(id)
        {
            queue.count(Fate::NotTaken);
            queue.stir(id, &mut self.stirred);
        }
    }

    /// Gives a queue a message that has waited in its exchange. Whether the queue has taken it, or keeps it for later.
    fn offer_due(&mut self, offer: &Offer, id: QueueId, step: &mut Step) -> bool {
        let may_wait = |queue: &&mut Queue| queue.standby.is_none() && !queue.dead_letters_refusals();
        if self.refuses(offer, id, step)
            && let Some(queue) = self.queues.get_mut(id).filter(may_wait)
        {
            queue.keep_overdue(offer, step);
            queue.stir(id, &mut self.stirred);
            return true;
        }
        self.offer(offer, &[id], step)
    }
}
