//! The dead letters that wait for the leader to rewrite them.
//!
//! The machine has no headers to rewrite, so it parks the message under an id, and the leader answers with the letter.
//! Only the next id is accepted, so a letter moves once and in order however many leaders answer.

use super::collections::Chunks;
use crate::Name;
use crate::checkpoint::{HostRecord, chunks};
use crate::limits::PARKED_MAX;
use crate::machine::{Step, WORK_PER_QUEUE};
use crate::message::{Death, MessageRef, Reason};
use crate::sequence::Sequence;
use crate::topic::TOPIC_EXCHANGE;
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct DeadLetters {
    /// Neighbouring letters with equal deaths share one `Death`.
    parked: Chunks<(Arc<Death>, MessageRef), 1024>,
    /// The ids of the letters that have been moved.
    moved: Sequence,
    /// The id of the last letter that was an MQTT will.
    last_will: u64,
}

/// The fields of a [`Death`].
type DeathKey<'a> = (&'a Name, Reason, &'a Name, Option<&'a Name>);

impl DeadLetters {
    /// The state after the letter with this id has been moved.
    pub fn after(last_moved: u64) -> Self {
        Self { moved: Sequence::after(last_moved), ..Self::default() }
    }

    pub fn last_moved(&self) -> u64 {
        self.moved.last()
    }

    /// The id of the last parked letter, if there is one.
    pub fn last_parked(&self) -> Option<u64> {
        (self.len() > 0).then_some(self.last_moved() + self.len())
    }

    /// The id of the last parked will, if there is one.
    pub fn last_parked_will(&self) -> Option<u64> {
        self.last_parked().map(|last| last.min(self.last_will)).filter(|will| *will > self.last_moved())
    }

    /// The parked letters in order, with their ids.
    pub fn parked(&self) -> impl Iterator<Item = (u64, &Death, MessageRef)> {
        (self.last_moved() + 1..).zip(self.iter()).map(|(letter_id, (death, message))| (letter_id, death, message))
    }

    pub fn len(&self) -> u64 {
        self.parked.len()
    }

    /// Whether each queue may now add only a few letters at a time, so that one's flood leaves room for the others.
    pub fn is_crowded(&self) -> bool {
        self.len() >= PARKED_MAX / 2
    }

    /// The number of parked letters at which a queue or an exchange has to end its turn.
    pub(super) fn len_max(&self, step: &Step) -> u64 {
        let share = (self.len() + u64::from(WORK_PER_QUEUE)).clamp(PARKED_MAX / 2, PARKED_MAX);
        if step.is_bounded { share } else { u64::MAX }
    }

    pub fn park(&mut self, cause @ (queue, reason, exchange, routing_key): DeathKey, message: MessageRef) {
        let is_alike = |it: &&Arc<Death>| (&it.queue, it.reason, &it.exchange, it.routing_key.as_ref()) == cause;
        let death = self.parked.last().map(|(death, _)| death).filter(is_alike).cloned().unwrap_or_else(|| {
            Death { queue: queue.clone(), reason, exchange: exchange.clone(), routing_key: routing_key.cloned() }.into()
        });
        self.parked.push((death, message));
        self.note_will();
    }

    pub fn restore(&mut self, death: Death, messages: Vec<MessageRef>) {
        self.parked.append(std::iter::repeat(Arc::new(death)).zip(messages));
        self.note_will();
    }

    fn note_will(&mut self) {
        let is_will =
            |it: &Death| it.reason == Reason::Due && it.queue.is_empty() && *it.exchange == *TOPIC_EXCHANGE.as_bytes();
        if self.parked.last().is_some_and(|(death, _)| is_will(death)) {
            self.last_will = self.last_moved() + self.len();
        }
    }

    pub fn take(&mut self, letter_id: u64) -> Option<(Arc<Death>, MessageRef)> {
        (self.len() > 0 && self.moved.take(letter_id)).then(|| self.parked.pop_first())?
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
