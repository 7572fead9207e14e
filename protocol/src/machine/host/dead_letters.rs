//! Dead letters on their way.
//!
//! The machine has no headers to rewrite, so it parks the message under a ticket, and the leader answers with the letter.
//! Only the next ticket is honoured, so a letter moves once and in order however many leaders answer.

use super::{VirtualHost, arrival::Offer, queue::Queue, route::Route};
use crate::log::{DeadLetter, Death, MessageRef, Reason};
use crate::machine::Step;
use crate::{LogTime, Name, QueueId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::VecDeque;

/// While nothing takes a queue's dead letters, this many are tried again, at intervals that double between these bounds.
const RETRIED_AT_ONCE: usize = 16;
const RETRY_MILLIS: std::ops::RangeInclusive<u64> = 250..=30_000;

/// The dead letters that a queue keeps because nothing took them.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Undelivered {
    messages: VecDeque<(MessageRef, Reason)>,
    /// Of the whole messages, properties included.
    bytes: u64,
    /// Those that have been parked again, in order.
    retried: VecDeque<MessageRef>,
    next_try: LogTime,
    interval: u64,
}

impl Undelivered {
    pub fn len(&self) -> u64 {
        self.messages.len() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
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
        self.retried.clear();
    }

    fn postpone(&mut self, now: LogTime) {
        self.interval = (2 * self.interval).clamp(*RETRY_MILLIS.start(), *RETRY_MILLIS.end());
        self.next_try = now.plus(self.interval);
    }
}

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

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct DeadLetters {
    /// Neighbours that died alike share a run. None is empty.
    runs: VecDeque<(Death, VecDeque<MessageRef>)>,
    last_moved: u64,
    len: u64,
}

impl DeadLetters {
    pub fn park(&mut self, death: Death, message: MessageRef) {
        self.len += 1;
        match self.runs.back_mut() {
            Some((last, messages)) if *last == death => messages.push_back(message),
            _ => self.runs.push_back((death, [message].into())),
        }
    }

    fn take(&mut self, ticket: u64) -> Option<(Name, Reason, MessageRef)> {
        let (death, messages) = self.runs.front_mut().filter(|_| ticket == self.last_moved + 1)?;
        let taken = (death.queue.clone(), death.reason, messages.pop_front()?);
        if messages.is_empty() {
            self.runs.pop_front();
        }
        (self.last_moved, self.len) = (ticket, self.len - 1);
        Some(taken)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Death, MessageRef)> {
        self.runs.iter().flat_map(|(death, messages)| messages.iter().map(move |message| (death, *message)))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Death, MessageRef) -> bool) {
        self.runs.retain_mut(|(death, messages)| {
            messages.retain(|message| keep(death, *message));
            !messages.is_empty()
        });
        self.len = self.iter().count() as u64;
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
