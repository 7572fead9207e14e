//! Dead letters on their way.
//!
//! The machine has no headers to rewrite, so it parks the message under a ticket, and the leader answers with the letter.
//! Only the next ticket is honoured, so a letter moves once and in order however many leaders answer.

use super::{VirtualHost, publish::Route};
use crate::log::{DeadLetter, Death, MessageRef};
use crate::machine::Step;
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::VecDeque;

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

    fn take(&mut self, ticket: u64) -> Option<MessageRef> {
        let (_, messages) = self.runs.front_mut().filter(|_| ticket == self.last_moved + 1)?;
        let message = messages.pop_front()?;
        if messages.is_empty() {
            self.runs.pop_front();
        }
        (self.last_moved, self.len) = (ticket, self.len - 1);
        Some(message)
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
        if self.dead_letters.take(*ticket).is_none() {
            return;
        }
        let mut route = Route::default();
        // Like any message that nothing takes, it is dropped if its exchange is missing.
        if self.route(&letter.message, &mut route).is_ok() {
            route
                .queues
                .retain(|id| self.queues.get(*id).is_some_and(|queue| !letter.message.would_cycle(&queue.name)));
            self.enqueue(letter.reference(step.index), &route.queues);
        }
    }
}
