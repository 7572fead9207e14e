//! Looking through a queue without touching it, and taking chosen messages out of it.

use super::{Caller, VirtualHost, lane::Item, queue::Queue};
use crate::log::{MessageRef, Serial, Withdrawal};
use crate::machine::Step;
use crate::{Code, Fault, LogTime, QueueId};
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
    /// When a delayed one becomes ready.
    pub due: Option<LogTime>,
}

impl VirtualHost {
    /// The ready ones by priority and then in order, with those behind others of their groups last. Then the delayed
    /// ones by their times, and those that are unacked.
    pub fn browse(&self, queue: &[u8], state: MessageState) -> Option<Box<dyn Iterator<Item = Browsed> + '_>> {
        let id = *self.queue_ids.get(queue)?;
        let queue = self.queues.get(id)?;
        let of = move |message, returns, due| Browsed { message, state, returns, due };
        let of_item = move |item: Item| of(item.message, item.returns, None);
        let sidings = queue.sidings.iter();
        Some(match state {
            MessageState::Ready => {
                let items = queue.ready.iter().chain(sidings.flat_map(|it| it.groups.iter().copied())).map(of_item);
                Box::new(items.chain(queue.standby.iter().flat_map(|it| it.messages()).map(move |it| of(it, 0, None))))
            }
            MessageState::Delayed => {
                let retrying = sidings.clone().flat_map(|it| it.retrying.iter());
                let delayed = sidings
                    .flat_map(|it| it.overdue.messages.iter().chain(it.delayed.iter()))
                    .map(move |it| of(it.message, 0, Some(it.due)));
                Box::new(retrying.map(move |it| of(it.item.message, it.item.returns, Some(it.due))).chain(delayed))
            }
            MessageState::Unacked => Box::new(self.held_of(id, queue).map(of_item)),
            MessageState::Undelivered => {
                let letters = queue.undelivered.messages().chain(queue.undelivered.retried.iter().copied());
                Box::new(letters.map(move |message| of(message, 0, None)))
            }
        })
    }

    /// By consumers, gets and links.
    pub(super) fn held_of<'a>(&'a self, id: QueueId, queue: &'a Queue) -> impl Iterator<Item = Item> {
        let pairs = queue.channels.iter().filter_map(|key| self.channels.get(*key)).flat_map(|it| it.pairs.values());
        let held = pairs.filter(move |pair| pair.queue == id).flat_map(|pair| pair.held.values().map(|it| it.item));
        held.chain(queue.feeds.taken()).chain(queue.settling.items().map(|(_, item)| item))
    }

    /// Changes nothing.
    pub(super) fn check_withdrawal(
        &self,
        caller: Caller,
        withdrawal: &Withdrawal,
        step: &mut Step,
    ) -> Result<(), Fault> {
        let Withdrawal { queue: name, messages, .. } = withdrawal;
        if messages.is_empty() {
            return self.accessible_queue(caller, name).map(drop);
        }
        let mut missing = BTreeSet::from_iter(messages.iter().copied());
        let queue = self.queues.get(self.consumable_queue(caller, name)?);
        step.cost += queue.map_or(0, |queue| queue.occupancy().0 / 4);
        let undelivered =
            queue.filter(|_| step.version >= 2).into_iter().flat_map(|queue| queue.undelivered.messages());
        for message in queue.into_iter().flat_map(Queue::unheld).chain(undelivered) {
            if is_among(&missing, message) && missing.remove(&message.into()) && missing.is_empty() {
                break;
            }
        }
        missing.first().map_or(Ok(()), |id| {
            Err(Code::PreconditionFailed.because(format!("message {id} is not waiting in queue '{name}'")))
        })
    }

    pub(super) fn withdraw(&mut self, withdrawal: &Withdrawal, step: &Step) {
        let mut picked = BTreeSet::from_iter(withdrawal.messages.iter().copied());
        if let Some(id) = self.queue_ids.get(&withdrawal.queue).copied().filter(|_| !picked.is_empty())
            && let Some(queue) = self.queues.get_mut(id)
        {
            // The order decides which group's next message is ready first. In version 1 it depended on where the
            // queue's chunks began, and so did whether a message that was there twice went twice.
            let mut items = queue.withdraw(picked.len(), |message| {
                is_among(&picked, message) && (step.version < 2 || picked.remove(&message.into()))
            });
            if step.version >= 2 {
                items.sort_by_key(|item| item.message);
                if !picked.is_empty() {
                    queue.undelivered.retain(|message| !picked.remove(&message.into()));
                }
            }
            items.iter().for_each(|item| queue.let_go(item));
            queue.stir(id, &mut self.stirred);
        }
    }
}

/// The chosen ones mostly lie together, so the ends of the set rule out nearly all the others.
fn is_among(serials: &BTreeSet<Serial>, message: MessageRef) -> bool {
    let serial = message.into();
    serials.first().zip(serials.last()).is_some_and(|(first, last)| (*first..=*last).contains(&serial))
        && serials.contains(&serial)
}
