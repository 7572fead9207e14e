//! What a queue does with the messages that it does not deliver: it counts them, parks them as dead letters, and
//! keeps and retries those that nothing takes.

use super::Queue;
use crate::LogTime;
use crate::limits::PARKED_MAX;
use crate::machine::Step;
use crate::machine::collections::Chunks;
use crate::machine::dead_letters::DeadLetters;
use crate::message::{Fate, MessageRef, Reason};
use std::collections::{BTreeMap, VecDeque};

/// The intervals between tries double between these bounds.
const RETRY_MILLIS: std::ops::RangeInclusive<u64> = 250..=30_000;
/// While nothing takes a queue's dead letters, this many are tried again at a time.
const RETRIED_AT_ONCE: usize = 16;
/// Retries grow no further once so many letters are parked, which leaves the room to other queues.
const RETRIED_MAX: u64 = PARKED_MAX / 16;

#[derive(Clone, Debug, Default)]
pub struct Fates {
    pub counts: BTreeMap<Fate, u64>,
    /// The fates that have just been counted for the first time. Empty between entries.
    pub unannounced: Vec<Fate>,
}

#[derive(Clone, Debug, Default)]
pub struct Undelivered {
    pub messages: Chunks<(MessageRef, Reason), 1024>,
    /// The total size of the messages, properties included.
    pub bytes: u64,
    /// The letters that have been parked again, in order.
    pub retried: VecDeque<MessageRef>,
    /// Those that were parked when the queue was purged, and so must not come back.
    pub purged: Vec<MessageRef>,
    pub next_try: LogTime,
    pub interval: u64,
}

impl Undelivered {
    pub fn len(&self) -> u64 {
        self.messages.len()
    }

    /// The count that an operator is shown. It includes the letters being retried, which will mostly be back.
    pub fn with_retried(&self) -> u64 {
        self.len() + self.retried.len() as u64
    }

    pub fn next_try(&self) -> LogTime {
        if self.messages.is_empty() { LogTime::NEVER } else { self.next_try }
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.messages.iter().map(|(message, _)| *message)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(MessageRef) -> bool) {
        self.messages.retain(|(message, _)| keep(*message));
        self.bytes = self.messages().map(|message| u64::from(message.len)).sum();
    }

    /// Returns the number of letters that it removed.
    pub fn purge(&mut self, version: u32) -> u64 {
        let old = std::mem::take(self);
        if version < 2 {
            return old.len();
        }
        self.purged = old.purged.iter().chain(&old.retried).copied().collect();
        old.with_retried()
    }

    pub fn postpone(&mut self, now: LogTime) {
        self.interval = (2 * self.interval).clamp(*RETRY_MILLIS.start(), *RETRY_MILLIS.end());
        self.next_try = now.plus(self.interval);
    }
}

impl Queue {
    /// Counts a fate. The queue has to be marked dirty, for the first of each fate to be announced.
    pub fn count(&mut self, fate: Fate) {
        if self.settings.version >= 2 {
            let count = self.fates.counts.entry(fate).or_default();
            *count += 1;
            self.fates.unannounced.extend((*count == 1).then_some(fate));
        }
    }

    /// Dead-letters a message that has left the queue, or drops it if there is no exchange for that.
    pub fn dead_letter(&mut self, message: MessageRef, reason: Reason, dead_letters: &mut DeadLetters) {
        let is_parked = self.park(message, reason, dead_letters);
        self.count(if is_parked { Fate::DeadLettered(reason) } else { Fate::Dropped(reason) });
    }

    /// Parks the message if the queue has a dead-letter exchange, and returns whether it has.
    pub fn park(&self, message: MessageRef, reason: Reason, dead_letters: &mut DeadLetters) -> bool {
        let Some(exchange) = &self.settings.dead_letter_exchange else { return false };
        dead_letters.park((&self.name, reason, exchange, self.settings.dead_letter_routing_key.as_ref()), message);
        true
    }

    /// The number of parked letters at which the queue stops adding to them for now.
    pub fn parked_max(&self, dead_letters: &DeadLetters, step: &Step) -> u64 {
        self.settings.dead_letter_exchange.as_ref().map_or(u64::MAX, |_| dead_letters.len_max(step))
    }

    /// Whether the queue is so full that another message would make a dead letter.
    pub fn would_park(&self) -> bool {
        self.settings.dead_letter_exchange.is_some() && self.is_too_long()
            || self.dead_letters_refusals() && self.would_refuse(1, 0)
    }

    /// Whether the outcome of routing one of its dead letters concerns the queue.
    pub fn follows_letter(&self, reason: Reason, step: &Step) -> bool {
        self.settings.keeps(reason)
            || step.version >= 2 && !(self.undelivered.retried.is_empty() && self.undelivered.purged.is_empty())
    }

    pub fn retry_undelivered(&mut self, now: LogTime, dead_letters: &mut DeadLetters) {
        if self.undelivered.next_try() <= now {
            self.undelivered.postpone(now);
            self.dead_letter_again(RETRIED_AT_ONCE, dead_letters);
        }
    }

    fn dead_letter_again(&mut self, count: usize, dead_letters: &mut DeadLetters) {
        let has_nowhere_to_go = self.settings.dead_letter_exchange.is_none() && self.settings.version >= 2;
        for _ in 0..count {
            let is_free_to_go = |(_, reason): &&(_, Reason)| !(has_nowhere_to_go && self.settings.keeps(*reason));
            let Some(&(message, reason)) = self.undelivered.messages.first().filter(is_free_to_go) else { return };
            self.undelivered.messages.pop_first();
            self.undelivered.bytes -= u64::from(message.len);
            let is_followed = if self.settings.version < 2 { self.settings.keeps(reason) } else { !has_nowhere_to_go };
            self.undelivered.retried.extend(is_followed.then_some(message));
            if !self.park(message, reason, dead_letters) {
                self.count(Fate::Dropped(reason));
            }
        }
    }

    /// Handles the outcome of routing one of the queue's dead letters. Returns whether it goes no further for now.
    pub fn keep_if_untaken(
        &mut self,
        (original, reason): (MessageRef, Reason),
        (is_taken, must_wait): (bool, bool),
        dead_letters: &mut DeadLetters,
        now: LogTime,
    ) -> bool {
        if let Some(position) = self.undelivered.purged.iter().position(|purged| *purged == original) {
            self.undelivered.purged.drain(..=position);
            return !is_taken;
        }
        let earlier = self.undelivered.retried.iter().position(|retried| *retried == original);
        let is_retry = earlier.map(|position| self.undelivered.retried.drain(..=position)).is_some();
        let is_kept = !is_taken && (must_wait || self.settings.keeps(reason));
        if is_kept {
            self.undelivered.bytes += u64::from(original.len);
            if self.undelivered.next_try <= now {
                self.undelivered.postpone(now);
            }
            self.undelivered.messages.push((original, reason));
            (!is_retry).then(|| self.count(Fate::Kept));
        } else if is_retry {
            // Each retry that gets through lets two more try, so a backlog clears quickly.
            self.undelivered.interval = 0;
            let has_enough = self.settings.version >= 2 && dead_letters.len() >= RETRIED_MAX;
            self.dead_letter_again(if has_enough { 1 } else { 2 }, dead_letters);
        }
        is_kept
    }
}
