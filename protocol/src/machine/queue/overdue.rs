//! Messages that have fallen due in a delaying exchange, and wait for room in a queue that refuses publishes.
//!
//! Their publishers were given confirms long ago, so a refusal would reach nobody.

use super::Queue;
use super::arrival::Offer;
use super::settings::Overflow;
use crate::machine::Step;
use crate::message::Fate;

impl Queue {
    pub fn overdue(&self) -> u64 {
        self.held_back.as_ref().map_or(0, |held_back| held_back.overdue.messages.len())
    }

    /// Whether the queue is set to dead-letter the messages that it refuses.
    pub fn dead_letters_refusals(&self) -> bool {
        self.settings.overflow == Overflow::RefuseAndDeadLetter && self.settings.dead_letter_exchange.is_some()
    }

    pub fn keep_overdue(&mut self, offer: &Offer, step: &mut Step) {
        if self.admits_once(offer, step) {
            let arrival = offer.arrival_under(&self.settings, step.now);
            self.note_arrival(arrival.message);
            self.count(Fate::Overdue);
            self.held_back.get_or_insert_default().overdue.insert(arrival);
        }
    }

    /// An empty queue has room for any one message, or one that is over the limit by itself would wait for ever.
    pub fn has_room_for_overdue(&self) -> bool {
        let Some(overdue) = self.held_back.as_ref().map(|held_back| &held_back.overdue) else { return false };
        overdue.messages.first().is_some_and(|next| {
            let (count, bytes) = self.occupancy();
            let (count, bytes) = (count - overdue.messages.len(), bytes - overdue.bytes);
            count == 0
                || self.settings.overflow == Overflow::DropHead
                || !self.settings.is_exceeded_by(count + 1, bytes + u64::from(next.body_len))
        })
    }

    /// Makes as many overdue messages ready as there is room and work for. Returns whether there were any.
    pub fn admit_overdue(&mut self, step: &mut Step) -> bool {
        let before = self.overdue();
        while self.has_room_for_overdue()
            && step.spend()
            && let Some(overdue) = self.held_back.as_mut().map(|held_back| &mut held_back.overdue)
            && let Some(arrival) = overdue.messages.pop_first_if(|_| true)
        {
            overdue.bytes -= u64::from(arrival.body_len);
            self.line_up(&arrival, step.now);
        }
        self.overdue() < before
    }
}
