//! Routing the dead letters that the leader has rewritten.

use super::VirtualHost;
use crate::QueueId;
use crate::log::DeadLetter;
use crate::machine::queue::{Offer, Queue};
use crate::machine::step::Step;
use crate::machine::topology::Route;
use crate::message::{Fate, Reason};

impl VirtualHost {
    pub(super) fn move_dead_letter(&mut self, DeadLetter { letter_id, letter }: &DeadLetter, step: &mut Step) {
        let Some((death, original)) = self.dead_letters.take(*letter_id) else { return };
        let (origin, reason) = (&death.queue, death.reason);
        let (mut route, offer) = (Route::new(step), Offer::new(letter, step).undelayed(step.now));
        self.topology.route(&self.queues, &letter.message, &mut route);
        // Each queue is looked for in the letter's history.
        step.cost += route.take_cost() + (1 + route.queues.len() as u64) * offer.reading_cost();
        let is_routed = !route.queues.is_empty();
        route.queues.retain(|id| self.queues.get(*id).is_some_and(|queue| !letter.message.would_cycle(&queue.name())));
        // In version 1, a letter that was dropped to end a cycle counted as taken.
        let is_routed = if step.version < 2 { is_routed } else { !route.queues.is_empty() };

        let origin = self.queues.id_of(origin);
        if let Some(id) = origin.filter(|id| self.queues.get(*id).is_some_and(|it| it.follows_letter(reason, step))) {
            // The letter waits until all its targets have room, since a retry would give it to some of them twice.
            let is_taken = is_routed && !route.queues.iter().any(|id| self.refuses(&offer, *id, step));
            if self
                .queues
                .change(id)
                .is_some_and(|queue| queue.keeps_back((original, reason), is_taken, &mut self.dead_letters, step.now))
            {
                return;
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
            && let Some(queue) = self.queues.change(id)
        {
            queue.count(Fate::NotTaken);
        }
    }

    /// Offers a queue a message that has waited in its exchange. Returns whether the queue took it or keeps it for later.
    fn offer_due(&mut self, offer: &Offer, id: QueueId, step: &mut Step) -> bool {
        let may_wait = |queue: &Queue| queue.copy_owner().is_none() && !queue.dead_letters_refusals();
        if self.refuses(offer, id, step)
            && self.queues.get(id).is_some_and(may_wait)
            && let Some(queue) = self.queues.change(id)
        {
            queue.keep_overdue(offer, step);
            return true;
        }
        self.offer(offer, &[id], step)
    }
}
