//! The dead letters that a queue keeps because nothing took them, and when they are tried again.

use crate::LogTime;
use crate::machine::collections::Chunks;
use crate::message::{MessageRef, Reason};
use std::collections::VecDeque;

/// The intervals between tries double between these bounds.
const RETRY_MILLIS: std::ops::RangeInclusive<u64> = 250..=30_000;

#[derive(Clone, Debug, Default)]
pub struct Undelivered {
    pub messages: Chunks<(MessageRef, Reason), 1024>,
    /// The total size of the messages, properties included.
    pub bytes: u64,
    /// The letters that have been parked again, in order.
    pub retried: VecDeque<MessageRef>,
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
