//! Parking dead letters, and taking them back once the leader has rewritten them.

use super::VirtualHost;
use super::arrival::Offer;
use super::dead_letters::DeadLetters;
use super::queue::Queue;
use super::route::Route;
use crate::log::{DeadLetter, Death, MessageRef, Reason};
use crate::machine::Step;
use crate::{LogTime, QueueId};

/// While nothing takes a queue's dead letters, this many are tried again, at intervals that double between these bounds.
const RETRIED_AT_ONCE: usize = 16;

impl Queue {
    pub fn retry_undelivered(&mut self, now: LogTime, dead_letters: &mut DeadLetters) {
        if self.undelivered.next_try() <= now {
            self.undelivered.postpone(now);
            self.bury_again(RETRIED_AT_ONCE, dead_letters);
        }
    }

    fn bury_again(&mut self, count: usize, dead_letters: &mut DeadLetters) {
        for _ in 0..count {
            let Some((message, reason)) = self.undelivered.messages.pop_front() else { return };
            self.undelivered.bytes -= u64::from(message.len);
            self.undelivered.retried.extend(self.settings.keeps_dead_letters.then_some(message));
            self.bury(message, reason, dead_letters);
        }
    }
}

impl VirtualHost {
    /// The last ticket, while any letter is parked.
    pub fn last_parked(&self) -> Option<u64> {
        (self.dead_letters.len > 0).then_some(self.dead_letters.last_moved + self.dead_letters.len)
    }

    /// The parked letters in order, with their tickets.
    pub fn parked(&self) -> impl Iterator<Item = (u64, &Death, MessageRef)> {
        let tickets = self.dead_letters.last_moved + 1..;
        tickets.zip(self.dead_letters.iter()).map(|(ticket, (death, message))| (ticket, death, message))
    }

    pub(super) fn move_dead_letter(&mut self, DeadLetter { ticket, letter }: &DeadLetter, step: &mut Step) {
        let Some((origin, reason, original)) = self.dead_letters.take(*ticket) else { return };
        let (mut route, offer) = (Route::default(), Offer::new(letter, step).undelayed(step.now));
        self.route(&letter.message, &mut route);
        let is_routed = !route.queues.is_empty();
        route.queues.retain(|id| self.queues.get(*id).is_some_and(|queue| !letter.message.would_cycle(&queue.name)));

        let keeps = |id: &QueueId| self.queues.get(*id).is_some_and(|queue| queue.settings.keeps_dead_letters);
        if let Some(id) = self.queue_ids.get(&origin).copied().filter(keeps) {
            // It waits until all its targets have room, since trying again would give it to some of them twice.
            let is_taken = is_routed && !route.queues.iter().any(|id| self.refuses(&offer, *id, step));
            if let Some(queue) = self.queues.get_mut(id) {
                queue.stir(id, &mut self.stirred);
                let earlier = queue.undelivered.retried.iter().position(|retried| *retried == original);
                let is_retry = earlier.map(|position| queue.undelivered.retried.drain(..=position)).is_some();
                if !is_taken {
                    queue.undelivered.bytes += u64::from(original.len);
                    if queue.undelivered.next_try <= step.now {
                        queue.undelivered.postpone(step.now);
                    }
                    return queue.undelivered.messages.push_back((original, reason));
                }
                // Each that gets through at last lets two more try, so a backlog clears quickly.
                if is_retry {
                    queue.undelivered.interval = 0;
                    queue.bury_again(2, &mut self.dead_letters);
                }
            }
        }
        let is_taken = self.offer(&offer, &route.queues, step) && is_routed;
        self.unroutable += u64::from(reason == Reason::Due && !is_taken);
    }
}
