//! Dead letters on their way.
//!
//! The machine has no headers to rewrite, so it parks the message under a ticket, and the leader answers with the letter.
//! Only the next ticket is honoured, so a letter moves once and in order however many leaders answer.

use super::chunks::Chunks;
use crate::checkpoint::{HostRecord, chunks};
use crate::limits::PARKED_MAX;
use crate::log::{Death, MessageRef, Reason};
use crate::machine::{Step, WORK_PER_QUEUE};
use crate::{LogTime, Name};
use std::collections::VecDeque;
use std::sync::Arc;

/// The intervals between tries double between these bounds.
const RETRY_MILLIS: std::ops::RangeInclusive<u64> = 250..=30_000;

/// The dead letters that a queue keeps because nothing took them.
#[derive(Clone, Debug, Default)]
pub(super) struct Undelivered {
    pub messages: Chunks<(MessageRef, Reason), 1024>,
    /// Of the whole messages, properties included.
    pub bytes: u64,
    /// Those that have been parked again, in order.
    pub retried: VecDeque<MessageRef>,
    pub next_try: LogTime,
    pub interval: u64,
}

impl Undelivered {
    pub fn len(&self) -> u64 {
        self.messages.len()
    }

    /// Those that are being tried again will mostly be back, so an operator is shown them too.
    pub fn with_retried(&self) -> u64 {
        self.len() + self.retried.len() as u64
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
    }

    pub fn postpone(&mut self, now: LogTime) {
        self.interval = (2 * self.interval).clamp(*RETRY_MILLIS.start(), *RETRY_MILLIS.end());
        self.next_try = now.plus(self.interval);
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct DeadLetters {
    /// Neighbours that died alike share their death.
    parked: Chunks<(Arc<Death>, MessageRef), 1024>,
    pub last_moved: u64,
}

/// The fields of a [`Death`].
type Cause<'a> = (&'a Name, Reason, &'a Name, Option<&'a Name>);

impl DeadLetters {
    pub fn len(&self) -> u64 {
        self.parked.len()
    }

    /// From here on a queue adds only a few at a time, so that a flood from one leaves room for the others.
    pub fn is_crowded(&self) -> bool {
        self.len() >= PARKED_MAX / 2
    }

    /// How many there may be when a queue or an exchange has had its turn.
    pub fn len_max(&self, step: &Step) -> u64 {
        let share = (self.len() + u64::from(WORK_PER_QUEUE)).clamp(PARKED_MAX / 2, PARKED_MAX);
        if step.is_bounded { share } else { u64::MAX }
    }

    pub fn park(&mut self, cause @ (queue, reason, exchange, routing_key): Cause, message: MessageRef) {
        let is_alike = |it: &&Arc<Death>| (&it.queue, it.reason, &it.exchange, it.routing_key.as_ref()) == cause;
        let death = self.parked.last().map(|(death, _)| death).filter(is_alike).cloned().unwrap_or_else(|| {
            Death { queue: queue.clone(), reason, exchange: exchange.clone(), routing_key: routing_key.cloned() }.into()
        });
        self.parked.push((death, message));
    }

    pub fn restore(&mut self, death: Death, messages: Vec<MessageRef>) {
        self.parked.append(std::iter::repeat(Arc::new(death)).zip(messages));
    }

    pub fn take(&mut self, ticket: u64) -> Option<(Arc<Death>, MessageRef)> {
        let taken = (ticket == self.last_moved + 1).then(|| self.parked.pop_first())??;
        self.last_moved = ticket;
        Some(taken)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Death, MessageRef)> {
        self.parked.iter().map(|(death, message)| (&**death, *message))
    }

    pub fn save(&self, out: &mut dyn FnMut(HostRecord)) {
        let mut letters = self.iter().peekable();
        while let Some(&(death, _)) = letters.peek() {
            let alike = std::iter::from_fn(|| letters.next_if(|(next, _)| *next == death).map(|(_, message)| message));
            chunks(alike).for_each(|messages| out(HostRecord::Parked { death: death.clone(), messages }));
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Death, MessageRef) -> bool) {
        self.parked.retain(|(death, message)| keep(death, *message));
    }
}
