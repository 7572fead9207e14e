//! Dead letters on their way.
//!
//! The machine has no headers to rewrite, so it parks the message under a ticket, and the leader answers with the letter.
//! Only the next ticket is honoured, so a letter moves once and in order however many leaders answer.

use crate::checkpoint::{HostRecord, chunks};
use crate::log::{Death, MessageRef, Reason};
use crate::{LogTime, Name};
use std::collections::VecDeque;

/// The intervals between tries double between these bounds.
const RETRY_MILLIS: std::ops::RangeInclusive<u64> = 250..=30_000;

/// The dead letters that a queue keeps because nothing took them.
#[derive(Clone, Debug, Default)]
pub(super) struct Undelivered {
    pub messages: VecDeque<(MessageRef, Reason)>,
    /// Of the whole messages, properties included.
    pub bytes: u64,
    /// Those that have been parked again, in order.
    pub retried: VecDeque<MessageRef>,
    pub next_try: LogTime,
    pub interval: u64,
}

impl Undelivered {
    pub fn len(&self) -> u64 {
        self.messages.len() as u64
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
    /// Neighbours that died alike share a run. None is empty.
    runs: VecDeque<(Death, VecDeque<MessageRef>)>,
    pub last_moved: u64,
    pub len: u64,
}

impl DeadLetters {
    pub fn park(&mut self, death: Death, message: MessageRef) {
        self.len += 1;
        match self.runs.back_mut() {
            Some((last, messages)) if *last == death => messages.push_back(message),
            _ => self.runs.push_back((death, [message].into())),
        }
    }

    pub fn take(&mut self, ticket: u64) -> Option<(Name, Reason, MessageRef)> {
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

    /// Neighbouring runs that died alike count as one, as they would be had they been parked without a gap.
    pub fn save(&self, out: &mut dyn FnMut(HostRecord)) {
        let mut letters = self.iter().peekable();
        while let Some(&(death, _)) = letters.peek() {
            let alike = std::iter::from_fn(|| letters.next_if(|(next, _)| *next == death).map(|(_, message)| message));
            chunks(alike).for_each(|messages| out(HostRecord::Parked { death: death.clone(), messages }));
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Death, MessageRef) -> bool) {
        self.runs.retain_mut(|(death, messages)| {
            messages.retain(|message| keep(death, *message));
            !messages.is_empty()
        });
        self.len = self.iter().count() as u64;
    }
}
