//! Looking through a queue without touching it, and taking chosen messages out of it.

use super::{Item, Queue};
use crate::log::Serial;
use crate::machine::step::Step;
use crate::message::MessageRef;
use crate::{Cause, Fault, LogTime};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageState {
    Ready,
    Delayed,
    Unacked,
    /// A dead letter that nothing has taken yet.
    Undelivered,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Browsed {
    pub message: MessageRef,
    pub state: MessageState,
    pub returns: u32,
    /// When a delayed message becomes ready.
    pub due: Option<LogTime>,
}

impl Queue {
    /// Ready messages come by priority and then in order, with those behind others of their groups last. Delayed ones
    /// come by their times. `in_channels` are the messages that its channels hold.
    pub fn browse<'a>(
        &'a self,
        state: MessageState,
        in_channels: impl Iterator<Item = Item> + 'a,
    ) -> Box<dyn Iterator<Item = Browsed> + 'a> {
        let of = move |message, returns, due| Browsed { message, state, returns, due };
        let of_item = move |item: Item| of(item.message, item.returns, None);
        let held_back = self.held_back.iter();
        match state {
            MessageState::Ready => {
                let items = self.ready.iter().chain(held_back.flat_map(|it| it.groups.iter().copied())).map(of_item);
                Box::new(items.chain(self.copied().map(move |message| of(message, 0, None))))
            }
            MessageState::Delayed => {
                let retrying = held_back.clone().flat_map(|it| it.retrying.iter());
                let delayed = held_back.flat_map(|it| it.overdue.messages.iter().chain(it.delayed.iter()));
                let delayed = delayed.map(move |it| of(it.message, 0, Some(it.due)));
                Box::new(retrying.map(move |it| of(it.item.message, it.item.returns, Some(it.due))).chain(delayed))
            }
            MessageState::Unacked => Box::new(in_channels.chain(self.out_of_channels()).map(of_item)),
            MessageState::Undelivered => {
                let letters = self.undelivered.messages().chain(self.undelivered.retried.iter().copied());
                Box::new(letters.map(move |message| of(message, 0, None)))
            }
        }
    }

    /// The unacked messages that no channel holds: feeds have them, or they are being settled.
    pub fn out_of_channels(&self) -> impl Iterator<Item = Item> {
        self.feeds.taken().chain(self.settling.items().map(|(_, item)| item))
    }

    /// Every message whose body is needed, except those that channels hold.
    pub fn live_messages(&self) -> impl Iterator<Item = MessageRef> {
        let out = self.feeds.messages().chain(self.settling.items().map(|(_, item)| item.message));
        self.unheld().chain(self.undelivered.messages()).chain(out).chain(self.copied())
    }

    pub fn check_withdrawal(&self, messages: &[Serial], step: &mut Step) -> Result<(), Fault> {
        let mut missing = BTreeSet::from_iter(messages.iter().copied());
        step.cost += self.occupancy().0 / 4;
        for message in self.unheld().chain(self.undelivered.messages().filter(|_| step.version >= 2)) {
            if is_among(&missing, message) && missing.remove(&message.into()) && missing.is_empty() {
                break;
            }
        }
        let Some(id) = missing.first() else { return Ok(()) };
        Err(Cause::PreconditionFailed.because(format!("message {id} is not waiting in queue '{}'", self.name)))
    }

    pub fn withdraw_chosen(&mut self, messages: &[Serial], step: &Step) {
        let mut picked = BTreeSet::from_iter(messages.iter().copied());
        // The order decides which group's next message is ready first. In version 1 it depended on where the
        // queue's chunks began, and so did whether a message that was there twice went twice.
        let mut items = self.withdraw(picked.len(), |message| {
            is_among(&picked, message) && (step.version < 2 || picked.remove(&message.into()))
        });
        if step.version >= 2 {
            items.sort_by_key(|item| item.message);
            if !picked.is_empty() {
                self.undelivered.retain(|message| !picked.remove(&message.into()));
            }
        }
        items.iter().for_each(|item| self.note_removal(item));
    }

    /// Drops the waiting messages that `keep` refuses, for a repair.
    pub fn retain(&mut self, mut keep: impl FnMut(MessageRef) -> bool) {
        self.withdraw(usize::MAX, |message| !keep(message)).iter().for_each(|item| self.note_removal(item));
        self.undelivered.retried.clear();
        self.undelivered.retain(keep);
    }
}

/// Looks the message up. The chosen messages mostly lie together, so the set's ends rule out nearly all others.
fn is_among(serials: &BTreeSet<Serial>, message: MessageRef) -> bool {
    let serial = message.into();
    serials.first().zip(serials.last()).is_some_and(|(first, last)| (*first..=*last).contains(&serial))
        && serials.contains(&serial)
}
