//! A queue as an operator sees it: its counts, browsing its messages, and taking chosen ones out.

use super::settings::DELIVERY_LIMIT_DEFAULT;
use super::{Held, Item, Queue};
use crate::checkpoint::{StreamTotals, stored_as};
use crate::log::{QueueDefinition, Serial};
use crate::machine::step::Step;
use crate::message::{Fate, MessageRef, Reason};
use crate::{Cause, ChannelKey, ConsumerId, Fault, LogTime, Name, NodeId, QueueId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueInfo {
    pub id: QueueId,
    pub definition: QueueDefinition,
    pub ready: u64,
    pub ready_bytes: u64,
    /// The index of the entry that has the oldest ready message.
    pub oldest_entry: Option<u64>,
    /// The mirror whose copy the queue is.
    pub copied_by: Option<Name>,
    pub unacked: u64,
    /// The messages that wait for their time, for a retry, or for room.
    pub delayed: u64,
    /// The delayed messages that wait for room, having fallen due in a delaying exchange.
    pub overdue: u64,
    /// The message groups that have a message.
    pub groups: u64,
    pub ids: IdCounts,
    pub consumers: u64,
    /// Dead letters that nothing has taken yet.
    pub undelivered: u64,
    pub dead_letter_exchange: Option<Name>,
    /// The consumer timeout in milliseconds.
    pub consumer_timeout: Option<u64>,
    /// How often a message may come back before it is dead-lettered, dropped or slowed.
    pub delivery_limit: Option<u64>,
    /// The node of the connection to which the queue is exclusive.
    pub owner: Option<NodeId>,
    /// The single active consumer, if the queue has one.
    pub single_active: Option<(NodeId, ConsumerId)>,
    pub counters: Counters,
    pub fates: Vec<(Fate, u64)>,
    pub stream: Option<StreamTotals>,
}

/// The message and consumer counts of a queue, or of all queues of a virtual host.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub ready: u64,
    pub delayed: u64,
    pub unacked: u64,
    pub undelivered: u64,
    pub consumers: u64,
}

impl Totals {
    pub fn messages(&self) -> u64 {
        self.ready + self.delayed + self.unacked + self.undelivered
    }
}

impl std::ops::Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            ready: self.ready + other.ready,
            delayed: self.delayed + other.delayed,
            unacked: self.unacked + other.unacked,
            undelivered: self.undelivered + other.undelivered,
            consumers: self.consumers + other.consumers,
        }
    }
}

/// How a queue's deduplication is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IdCounts {
    pub remembered: u64,
    pub duplicates: u64,
    /// The ids that were forgotten within their window, to stay under the limit.
    pub evicted: u64,
}

/// What has happened in a queue, or in all that a virtual host has had. Every replica has the same counts.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    pub enqueued: u64,
    /// Deliveries to consumers and gets.
    pub delivered: u64,
    pub acked: u64,
    /// Messages that were requeued, or taken back from a channel.
    pub returned: u64,
}

stored_as!(Counters, crate::checkpoint::Counters, { enqueued, delivered, acked, returned });

impl std::ops::Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            enqueued: self.enqueued + other.enqueued,
            delivered: self.delivered + other.delivered,
            acked: self.acked + other.acked,
            returned: self.returned + other.returned,
        }
    }
}

impl QueueInfo {
    pub fn totals(&self) -> Totals {
        let Self { ready, delayed, unacked, undelivered, consumers, .. } = *self;
        Totals { ready, delayed, unacked, undelivered, consumers }
    }

    pub fn messages(&self) -> u64 {
        self.totals().messages()
    }
}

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
    pub holding: Option<Holding>,
    /// Why a dead letter that nothing has taken has died.
    pub reason: Option<Reason>,
}

/// Who holds an unacked message, and since when.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Holding {
    pub channel: ChannelKey,
    pub consumer: Option<ConsumerId>,
    pub since: LogTime,
}

impl Browsed {
    pub fn new(message: MessageRef, state: MessageState) -> Self {
        Self { message, state, returns: 0, due: None, holding: None, reason: None }
    }
}

impl QueueDefinition {
    /// Every argument that some type of queue knows.
    pub fn known_arguments() -> impl Iterator<Item = &'static str> {
        [super::COMPARED, super::UNCOMPARED, crate::machine::stream::STREAM_ARGUMENTS]
            .into_iter()
            .flatten()
            .map(|it| it.0)
    }
}

/// Looks the message up. The chosen messages mostly lie together, so the set's ends rule out nearly all others.
fn is_among(serials: &BTreeSet<Serial>, message: MessageRef) -> bool {
    let serial = message.into();
    serials.first() <= Some(&serial) && Some(&serial) <= serials.last() && serials.contains(&serial)
}

impl Queue {
    pub fn info(&self, id: QueueId) -> QueueInfo {
        let default_limit = self.settings.has_default_limit.then_some(DELIVERY_LIMIT_DEFAULT.into());
        QueueInfo {
            id,
            definition: self.definition.clone(),
            ready: self.waiting(),
            oldest_entry: self.ready.oldest_entry(),
            stream: self.stream().map(|stream| *stream.totals()),
            ready_bytes: self.stream().map_or(self.bytes(), |stream| stream.totals().bytes)
                + self.mirror_copy.as_ref().map_or(0, |copy| copy.bytes),
            copied_by: self.mirror_copy.as_ref().map(|copy| copy.owner.1.clone()),
            unacked: self.unacked,
            delayed: self.delayed(),
            overdue: self.overdue(),
            fates: self.fates.counts.iter().map(|(fate, count)| (*fate, *count)).collect(),
            groups: self.held_back.as_ref().map_or(0, |it| it.groups.count()),
            ids: self.held_back.as_ref().map_or_else(IdCounts::default, |it| IdCounts {
                remembered: it.ids.len(),
                duplicates: it.ids.duplicates,
                evicted: it.ids.evicted,
            }),
            consumers: self.consumers.len(),
            undelivered: self.undelivered.with_retried(),
            dead_letter_exchange: self.settings.dead_letter_exchange.clone(),
            consumer_timeout: self.settings.consumer_timeout,
            delivery_limit: self.settings.delivery_limit.or(default_limit),
            owner: self.owner.map(|owner| owner.node),
            single_active: self.consumers.single_active().map(|(channel, consumer)| (channel.node, consumer)),
            counters: self.counters,
        }
    }

    pub fn totals(&self) -> Totals {
        let (unacked, undelivered) = (self.unacked, self.undelivered.with_retried());
        Totals { ready: self.waiting(), delayed: self.delayed(), unacked, undelivered, consumers: self.consumers.len() }
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Whether the queue is empty while a consumer has room, not counting those with a priority below zero.
    pub fn is_starved(&self) -> bool {
        !self.has_ready() && self.consumers.first_priority() >= Some(0)
    }

    /// Ready messages come by priority and then in order, with those behind others of their groups last. Delayed ones
    /// come by their times. `in_channels` are the messages that its channels hold.
    pub fn browse<'a>(
        &'a self,
        state: MessageState,
        in_channels: impl Iterator<Item = (ChannelKey, &'a Held)> + 'a,
    ) -> Box<dyn Iterator<Item = Browsed> + 'a> {
        let of = move |message, returns, due| Browsed { returns, due, ..Browsed::new(message, state) };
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
            MessageState::Unacked => {
                let held = in_channels.map(move |(channel, &Held { item, consumer, since, .. })| Browsed {
                    holding: Some(Holding { channel, consumer, since }),
                    ..of_item(item)
                });
                Box::new(held.chain(self.out_of_channels().map(of_item)))
            }
            MessageState::Undelivered => {
                let waiting = self.undelivered.messages.iter().map(|&(message, reason)| (message, Some(reason)));
                let letters = waiting.chain(self.undelivered.retried.iter().map(|message| (*message, None)));
                Box::new(letters.map(move |(message, reason)| Browsed { reason, ..of(message, 0, None) }))
            }
        }
    }

    /// The unacked messages that no channel holds: feeds have them, or they are being settled.
    pub fn out_of_channels(&self) -> impl Iterator<Item = Item> {
        self.feeds.taken().chain(self.settling.items().map(|(_, item)| item))
    }

    pub fn may_have_bodies(&self) -> bool {
        self.totals().messages() > 0 || !self.feeds.0.is_empty() || self.stream.is_some()
    }

    /// Every message whose body is needed, except those that channels hold.
    pub fn live_messages(&self) -> impl Iterator<Item = MessageRef> {
        let chunks = self.stream().into_iter().flat_map(|stream| stream.chunks_from(0)).map(|chunk| chunk.records);
        let out = self.feeds.messages().chain(self.settling.items().map(|(_, item)| item.message));
        self.unheld().chain(self.undelivered.messages()).chain(out).chain(self.copied()).chain(chunks)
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
