//! A queue as its channels see it: consumers come and go, take their turns, and hold messages until they settle them.

use super::consumers::Consumer;
use super::{ConsumerKey, Item, Queue};
use crate::checkpoint::stored_as;
use crate::log::Subscription;
use crate::machine::collections::SharedMap;
use crate::machine::dead_letters::DeadLetters;
use crate::machine::step::Step;
use crate::machine::{Checkout, Effect};
use crate::{Cause, ChannelKey, ConsumerId, Epoch, Fault, LogTime, QueueId};
use std::collections::BTreeSet;

/// Unsettled deliveries, by their numbers.
pub type Deliveries = SharedMap<u64, Held>;

#[derive(Clone, Debug)]
pub struct Held {
    pub item: Item,
    /// The consumer, which is absent for a get.
    pub consumer: Option<ConsumerId>,
    pub no_ack: bool,
    pub since: LogTime,
}

stored_as!(Held, crate::checkpoint::Held, { item, consumer, no_ack, since });

impl Held {
    pub fn is_prefetched(&self) -> bool {
        self.consumer.is_some() && !self.no_ack
    }
}

impl Queue {
    pub fn check_admits(&self, subscription: &Subscription) -> Result<(), Fault> {
        match self.consumers.admits(subscription) && self.mirror_copy.is_none() {
            true => Ok(()),
            false => Err(Cause::AccessRefused.because(format!("queue '{}' in exclusive use", self.name))),
        }
    }

    pub fn add_consumer(&mut self, key: ChannelKey, subscription: &Subscription, step: &mut Step) {
        self.channels.insert(key);
        self.consumers.add(key, subscription);
        step.cost += self.consumers.cost_of_change();
    }

    /// Returns whether the queue is to be deleted, because it is auto-delete and that was its last consumer.
    pub fn remove_consumer(&mut self, key: ConsumerKey, step: &mut Step) -> bool {
        self.consumers.remove(key);
        self.forget_selector(key);
        step.cost += self.consumers.cost_of_change();
        self.last_used = step.now;
        self.definition.auto_delete && self.consumers.len() == 0
    }

    pub fn update_consumer(&mut self, key: ConsumerKey, change: impl FnOnce(&mut Consumer)) {
        self.consumers.update(key, change);
    }

    pub fn consumers(&self) -> impl Iterator<Item = ConsumerKey> {
        self.consumers.keys()
    }

    pub fn channels(&self) -> &BTreeSet<ChannelKey> {
        &self.channels
    }

    pub fn forget_channel(&mut self, key: ChannelKey) {
        self.channels.remove(&key);
    }

    pub fn has_ready(&self) -> bool {
        self.ready.len() > 0
    }

    /// Whether a consumer has room beside a ready message, which happens only when a step's work ran out.
    pub fn has_deliveries_due(&self) -> bool {
        self.consumers.is_waiting() && self.has_ready()
    }

    /// Whether matches may be among the messages that have yet to be given their places.
    pub fn has_placing_due(&self) -> bool {
        self.ready.has_placing_due()
    }

    pub fn has_expiries_due(&self, now: LogTime) -> bool {
        self.ready.next_expiry(self.settings.version) < now
    }

    /// Takes the message for a channel's get.
    pub fn get(&mut self, key: ChannelKey, dead_letters: &mut DeadLetters, step: &mut Step) -> Option<Item> {
        self.last_used = step.now;
        self.end_abandoned_feeds(true, step.now, dead_letters);
        // The queue must not look empty while there is more to expire. From version 2 on, the get has waited for most.
        let item = loop {
            match self.pop(dead_letters, step) {
                None if self.has_ready() => {}
                item => break item?,
            }
        };
        step.effects.needs_sync |= self.channels.insert(key);
        step.effects.has_classic_deliveries |= !self.settings.shows_delivery_count;
        self.note_checkout(1, step.now);
        Some(item)
    }

    /// A checkout with no messages yet, and with its epoch and first number still to be filled in.
    pub fn new_checkout(&self, queue: QueueId) -> Checkout {
        let (shows_count, doubted_through) = (self.settings.shows_delivery_count, self.doubted_through);
        Checkout { queue, epoch: Epoch::default(), shows_count, doubted_through, first_number: 0, messages: Vec::new() }
    }

    pub fn note_checkout(&mut self, count: u64, now: LogTime) {
        self.unacked += count;
        self.counters.delivered += count;
        if let Some(timeout) = self.settings.consumer_timeout {
            self.next_timeout = self.next_timeout.min(now.plus(timeout));
        }
    }

    /// Begins the processing of the queue. Returns false if it has been unused for so long that it has to be deleted.
    pub fn begin_processing(&mut self, dead_letters: &mut DeadLetters, step: &mut Step) -> bool {
        self.is_dirty = false;
        self.resume_settling(dead_letters, step);
        self.note_draining(step.now);
        if self.unused_until() <= step.now {
            return false;
        }
        self.advance_held_back(step);
        if !self.feeds.0.is_empty() {
            self.end_abandoned_feeds(self.consumers.len() > 0, step.now, dead_letters);
        }
        self.announce_turns(step);
        self.offer_matches(step);
        true
    }

    /// Tells the consumers of a queue with a single active one where they stand, if that has changed.
    pub(super) fn announce_turns(&mut self, step: &mut Step) {
        for ((channel, consumer), is_active) in self.consumers.take_untold() {
            (step.version >= 2).then(|| step.send(channel, Effect::Turn(consumer, is_active)));
        }
    }

    /// The consumer timeout, if a delivery may have passed it.
    pub fn timeout_to_check(&self, now: LogTime) -> Option<u64> {
        self.settings.consumer_timeout.filter(|_| self.next_timeout <= now)
    }

    /// Sets the next check for timeouts. A check scans every channel, so checks are kept some way apart.
    pub fn set_next_timeout(&mut self, next: Option<LogTime>, timeout: u64, now: LogTime) {
        self.next_timeout = next.map_or(LogTime::NEVER, |next| next.max(now.plus(1000.min(timeout / 10))));
    }

    /// Calls `serve` for each consumer in turn, with the most that it may take, until `serve` reports an empty queue.
    pub fn take_turns(
        &mut self,
        step: &mut Step,
        mut serve: impl FnMut(&mut Self, ConsumerKey, &mut Consumer, usize, &mut Step) -> bool,
    ) {
        if !self.has_deliveries_due() || self.is_settling() {
            return;
        }
        let (mut consumers, mut is_empty) = (std::mem::take(&mut self.consumers), false);
        // Each delivery has to be struck off every selection.
        let weight = 1 + self.selections_work();
        while !is_empty && consumers.is_waiting() && step.deliveries_left > 0 {
            let (before, most) = (self.counters.delivered, step.deliveries_left.div_ceil(weight as usize));
            consumers.take_turn(|key, consumer, is_alone| {
                is_empty = serve(self, key, consumer, if is_alone { most } else { 1 }, step);
            });
            step.delivered(((self.counters.delivered - before) * weight).min(step.deliveries_left as u64));
        }
        self.consumers = consumers;
    }

    pub fn doubt_lost_deliveries(&mut self, index: u64) {
        if !self.settings.shows_delivery_count {
            self.doubted_through = index;
        }
    }
}
