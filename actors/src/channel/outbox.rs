//! What is to go to the client, in order. A delivery waits here as a reference, and gets its body and tag as it leaves.

use super::presentation::{address, present};
use super::submission::Unacked;
use super::{Channel, REPLY_BYTES};
use crate::content::parse;
use crate::mailboxes::{Ending, Loaded, Output, ToChannel, ToClient};
use crate::replica::{Load, ToQueues};
use crate::siblings::RESTART_DELAY;
use bytes::Bytes;
use lockstep_protocol::amqp091::{Method, MethodId, content_header_bytes};
use lockstep_protocol::log::{ChannelCommand, Event, MessageRef, Outcome, Span};
use lockstep_protocol::machine::{Checkout, Fed, FeedEvent};
use lockstep_protocol::{Code, ConsumerId, Fault, Name, QueueId};
use lockstep_storage::Bodies;
use std::collections::VecDeque;

/// How much is passed on at a time, so that the client can write one parcel while the next is made.
const PARCEL_BYTES: usize = 256 << 10;

/// How many spans a load may name, and how many deliveries are looked through to find them.
const LOAD_SPANS_MAX: usize = 256;
const LOAD_LOOKAHEAD: usize = 8192;

/// A requester that leaves this much unread loses further direct replies, since their senders cannot be held back.
const DIRECT_REPLY_BYTES_MAX: usize = 64 << 20;

pub(super) enum Item {
    Method(Method),
    /// Of the next so many publishes.
    Outcomes {
        count: u64,
        is_taken: bool,
    },
    Returned(Bytes),
    Lease(Option<u64>),
    Declined {
        fault: Fault,
        publishing: bool,
    },
    /// A direct reply, for the consumer with this tag.
    Reply(Name, Bytes),
    Deliveries {
        to: Recipient,
        checkout: Checkout,
        written: usize,
    },
    Events(Fed),
    /// A drain has been answered. Unless it was declined, the consumer's allowance is used up to here.
    Drained(ConsumerId, Option<u64>),
    /// Nothing more will come for this consumer.
    Forget(ConsumerId),
}

#[derive(Clone, Copy)]
pub(super) enum Recipient {
    Consumer(ConsumerId),
    Get { no_ack: bool, remaining: u32 },
}

#[derive(Default)]
pub(super) struct Outbox {
    items: VecDeque<Item>,
    reply_bytes: usize,
    direct_reply_bytes: usize,
    last_confirmed: u64,
    loaded: Loaded,
    /// For room or for a load. Its end comes as a message.
    is_waiting: bool,
    /// Something could not be written, and so nothing after it is.
    is_cut_off: bool,
}

#[derive(Default)]
struct Parcel {
    outputs: Vec<Output>,
    bytes: usize,
    /// Those of the last delivery, which the next is likely to share.
    bodies: Option<(Span, Option<Bodies>)>,
    /// Why the next message cannot be given to this client.
    misfit: Option<Fault>,
}

impl Item {
    pub fn deliveries(to: Recipient, checkout: Checkout) -> Self {
        Self::Deliveries { to, checkout, written: 0 }
    }

    /// A consumer's deliveries are bounded by its credit. Counting them here would stop its acks from being read.
    fn reply_bytes(&self) -> usize {
        match self {
            Self::Deliveries { to: Recipient::Consumer(_), .. } | Self::Events(_) | Self::Reply(..) => 0,
            Self::Returned(message) => REPLY_BYTES + message.len(),
            _ => REPLY_BYTES,
        }
    }

    /// Where the bodies are that it has yet to write.
    fn unwritten(&self) -> impl Iterator<Item = Span> {
        let (deliveries, events) = match self {
            Self::Deliveries { checkout, written, .. } => (&checkout.messages[*written..], None),
            Self::Events(fed) => (&[][..], Some(&fed.events)),
            _ => Default::default(),
        };
        let of_event =
            |event: &FeedEvent| if let FeedEvent::Message(message) = event { Some(message.span()) } else { None };
        deliveries.iter().map(|it| it.message.span()).chain(events.into_iter().flatten().filter_map(of_event))
    }
}

impl Outbox {
    pub fn push(&mut self, item: Item) {
        if self.is_cut_off {
            return;
        }
        if let Item::Reply(_, stored) = &item {
            self.direct_reply_bytes += REPLY_BYTES + stored.len();
        }
        match (self.items.back_mut(), item) {
            (Some(Item::Outcomes { count, is_taken }), Item::Outcomes { count: more, is_taken: same })
                if *is_taken == same =>
            {
                *count += more;
            }
            (_, item) => {
                self.reply_bytes += item.reply_bytes();
                self.items.push_back(item);
            }
        }
    }

    pub fn has_room_for_replies(&self) -> bool {
        self.direct_reply_bytes < DIRECT_REPLY_BYTES_MAX
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn reply_bytes(&self) -> usize {
        self.reply_bytes
    }

    pub fn resume(&mut self) {
        self.is_waiting = false;
    }

    pub fn take_back_deliveries_to(&mut self, consumer: ConsumerId) {
        self.items
            .retain(|item| !matches!(item, Item::Deliveries { to: Recipient::Consumer(id), .. } if *id == consumer));
    }

    /// Drops the unwritten deliveries, which the machine has returned to their queues or is about to.
    pub fn take_back_deliveries(&mut self) {
        self.items.retain_mut(|item| {
            if let Item::Deliveries { to: Recipient::Get { .. }, .. } = item {
                *item = Item::Method(Method::BasicGetEmpty);
            }
            !matches!(item, Item::Deliveries { .. } | Item::Events(_))
        });
    }
}

impl Channel {
    pub(super) fn take_loaded(&mut self, loaded: Loaded) {
        match loaded.is_empty() {
            true => self.myself.send_after(RESTART_DELAY, ToChannel::Resume),
            false => (self.outbox.loaded, self.outbox.is_waiting) = (loaded, false),
        }
    }

    pub(super) fn write_outbox(&mut self) {
        while !self.outbox.is_waiting && !self.outbox.is_empty() {
            let (budget, mut parcel) = (self.client.output.clone(), Parcel::default());
            let room = budget.room().min(PARCEL_BYTES);
            if room == 0 {
                self.outbox.is_waiting = true;
                self.myself.send_when(async move { budget.wait_for_room().await }, ToChannel::Resume);
                break;
            }
            while parcel.bytes < room
                && !self.outbox.is_waiting
                && let Some(item) = self.outbox.items.pop_front()
            {
                self.outbox.reply_bytes -= item.reply_bytes();
                let rest = self.write_item(item, &mut parcel, room);
                if let Some(fault) = parcel.misfit.take() {
                    self.end_for_misfit(fault);
                } else if let Some(rest) = rest {
                    self.outbox.reply_bytes += rest.reply_bytes();
                    self.outbox.items.push_front(rest);
                    if parcel.bytes < room {
                        self.load();
                    }
                }
            }
            let Parcel { outputs, bytes, .. } = parcel;
            if !outputs.is_empty() {
                let permit = budget.take(bytes);
                let _ = self.client.inbox.send(ToClient::Outputs { channel: self.last_word.number, outputs, permit });
            }
        }
        // Keeping the next one means that a load is never in vain, however long the wait for room.
        let next = self.outbox.items.front().and_then(|item| item.unwritten().next());
        self.outbox.loaded.retain(|span, _| Some(*span) == next);
    }

    /// It is no fault of the messages, so their return counts towards no limit. No later confirm may pass a lost return.
    fn end_for_misfit(&mut self, fault: Fault) {
        if !matches!(self.last_word.ending, Ending::Failed(..)) {
            self.last_word.ending = Ending::Failed(fault, MethodId::default());
        }
        self.end_with(ChannelCommand::Dismiss);
        self.outbox = Outbox { is_cut_off: true, ..Outbox::default() };
    }

    #[inline]
    fn fits(&self, stored: &Bytes, parcel: &mut Parcel) -> bool {
        let is_small = self.client.login.frame_max.is_none_or(|limit| content_header_bytes(stored) <= limit as usize);
        is_small || self.has_frame_for("a message's properties", content_header_bytes(parse(stored).properties), parcel)
    }

    /// A channel may consume from many queues, and its operator has to find the message.
    fn name_the_queue(&self, to: Recipient, parcel: &mut Parcel) {
        if let (Recipient::Consumer(id), Some(fault)) = (to, &mut parcel.misfit) {
            fault.cause += &format!("; it is in queue '{}'", self.consumers.by_id[&id].queue_name);
        }
    }

    /// Notes a misfit if not.
    fn has_frame_for(&self, what: &str, bytes: usize, parcel: &mut Parcel) -> bool {
        let Some(limit) = self.client.login.frame_max.filter(|limit| bytes > *limit as usize) else { return true };
        let cause = format!("{what} need a frame of {bytes} bytes, and this connection's frame_max is {limit}");
        parcel.misfit = Some(Code::PreconditionFailed.because(cause));
        false
    }

    /// Gives back what could not be written, for want of room or of a body.
    fn write_item(&mut self, item: Item, parcel: &mut Parcel, room: usize) -> Option<Item> {
        let output = match item {
            Item::Method(Method::LinkAttachOk { arguments, .. })
                if !self.has_frame_for("the queue's arguments", arguments.view().as_bytes().len() + 64, parcel) =>
            {
                return None;
            }
            Item::Method(method) => Output::Method(method),
            Item::Lease(epoch) => Output::Lease(epoch),
            Item::Declined { fault, publishing } => Output::Declined { fault, publishing },
            Item::Outcomes { count, is_taken } => {
                self.outbox.last_confirmed += count;
                let (tag, multiple) = (self.outbox.last_confirmed, count > 1);
                Output::Method(match is_taken {
                    true => Method::BasicAck { tag, multiple },
                    false => Method::BasicNack { tag, multiple, requeue: false },
                })
            }
            Item::Reply(consumer, stored) => {
                self.outbox.direct_reply_bytes -= REPLY_BYTES + stored.len();
                let stored = Some(present(stored, None)).filter(|stored| self.fits(stored, parcel))?;
                parcel.bytes += stored.len();
                Output::Deliveries {
                    consumer,
                    first_tag: self.unacked.skip(),
                    messages: vec![(stored, false)],
                    credit: None,
                }
            }
            Item::Returned(stored) => {
                let stored = Some(present(stored, None)).filter(|stored| self.fits(stored, parcel))?;
                let (exchange, routing_key) = address(&stored);
                let (code, text) = (Code::NoRoute.number(), Code::NoRoute.word().into());
                parcel.bytes += stored.len();
                Output::Content(Method::BasicReturn { code, text, exchange, routing_key }, stored)
            }
            Item::Deliveries { to, checkout, mut written } => {
                written += self.write_deliveries(to, &checkout, written, parcel, room);
                return (written < checkout.messages.len()).then_some(Item::Deliveries { to, checkout, written });
            }
            Item::Events(fed) => return self.write_events(fed, parcel, room).map(Item::Events),
            Item::Drained(id, through) => {
                self.consumers.by_id.get_mut(&id)?.end_drain(through);
                return None;
            }
            Item::Forget(consumer) => {
                self.consumers.by_id.remove(&consumer);
                return None;
            }
        };
        parcel.bytes += REPLY_BYTES;
        parcel.outputs.push(output);
        None
    }

    /// Gives the number that were dealt with.
    fn write_deliveries(
        &mut self,
        to: Recipient,
        checkout: &Checkout,
        from: usize,
        parcel: &mut Parcel,
        room: usize,
    ) -> usize {
        let no_ack = match to {
            Recipient::Consumer(id) => self.consumers.by_id[&id].subscription.no_ack,
            Recipient::Get { no_ack, .. } => no_ack,
        };
        let first_tag = self.unacked.last_number() + 1;
        let (mut messages, mut count, mut cost) = (Vec::new(), 0, 0);
        for (delivery, number) in checkout.messages[from..].iter().zip(checkout.first_number + from as u64..) {
            let Some(found) = self.body_of(delivery.message, parcel).filter(|_| parcel.bytes < room) else { break };
            (count, cost) = (count + 1, cost + delivery.message.cost());
            // It has been collected, so it was taken back, and the effect that says so is on its way.
            let Some(stored) = found else { continue };
            let is_redelivery = checkout.is_redelivery(delivery);
            let shows_count =
                if self.client.login.has_links { is_redelivery } else { checkout.shows_count && delivery.returns > 0 };
            let stored = present(stored, shows_count.then_some(delivery.returns));
            if !self.fits(&stored, parcel) {
                self.name_the_queue(to, parcel);
                count -= 1;
                break;
            }
            let unacked = Unacked { epoch: checkout.epoch, number };
            if no_ack {
                self.unacked.skip();
                self.submission.settle(unacked, Outcome::Ack);
            } else {
                self.unacked.push(unacked);
            }
            parcel.bytes += stored.len() + 64;
            messages.push((stored, is_redelivery));
        }
        match (to, messages.last()) {
            (Recipient::Consumer(id), last) => {
                let consumer = self.consumers.by_id.get_mut(&id).expect("it was there above");
                let credit = consumer.actor.spend(cost);
                consumer
                    .subscription
                    .allowance
                    .iter_mut()
                    .for_each(|allowance| allowance.used += messages.len() as u64);
                if last.is_some() {
                    parcel.outputs.push(Output::Deliveries {
                        consumer: consumer.subscription.tag.clone(),
                        first_tag,
                        messages,
                        credit,
                    });
                }
            }
            (Recipient::Get { remaining, .. }, Some((stored, redelivered))) => {
                let ((exchange, routing_key), redelivered) = (address(stored), *redelivered);
                let method =
                    Method::BasicGetOk { tag: first_tag, redelivered, exchange, routing_key, messages: remaining };
                parcel.outputs.push(Output::Content(method, stored.clone()));
            }
            (Recipient::Get { .. }, None) if count > 0 => parcel.outputs.push(Output::Method(Method::BasicGetEmpty)),
            (Recipient::Get { .. }, None) => {}
        }
        count
    }

    /// Gives back those that are left.
    fn write_events(&self, mut fed: Fed, parcel: &mut Parcel, room: usize) -> Option<Fed> {
        let mut out = Vec::new();
        while parcel.bytes + out.len() < room
            && let Some(event) = fed.events.front_mut()
        {
            match event {
                FeedEvent::Ids(ids) => Event::Ids(std::mem::take(ids)).write(fed.first_number, &mut out),
                FeedEvent::Removed(serials) => {
                    Event::Removed(std::mem::take(serials)).write(fed.first_number, &mut out)
                }
                FeedEvent::Message(message) => match self.body_of(*message, parcel) {
                    Some(Some(stored)) => {
                        Event::Message((*message).into(), &present(stored, None)).write(fed.first_number, &mut out);
                    }
                    // Another reader has taken over, and this one will notice the gap.
                    Some(None) => {}
                    None => break,
                },
            }
            fed.events.pop_front();
            fed.first_number += 1;
        }
        parcel.bytes += out.len();
        parcel.outputs.push(Output::Events(out));
        Some(fed).filter(|fed| !fed.events.is_empty())
    }

    /// `None` if it has to be loaded, and `Some(None)` if it has been collected.
    fn body_of(&self, message: MessageRef, parcel: &mut Parcel) -> Option<Option<Bytes>> {
        let span = message.span();
        if parcel.bodies.as_ref().is_none_or(|(known, _)| *known != span) {
            let loaded = self.outbox.loaded.get(&span).cloned();
            parcel.bodies = Some((span, loaded.or_else(|| self.client.replica.cache.bodies(span).map(Some))?));
        }
        parcel.bodies.as_ref().map(|(_, bodies)| bodies.as_ref()?.get(message))
    }

    fn load(&mut self) {
        let mut spans = Vec::new();
        for span in self.outbox.items.iter().take(LOAD_LOOKAHEAD).flat_map(Item::unwritten).take(LOAD_LOOKAHEAD) {
            if spans.last() != Some(&span) && spans.len() < LOAD_SPANS_MAX {
                spans.push(span);
            }
        }
        let queue = match self.outbox.items.front() {
            Some(Item::Deliveries { checkout, .. }) => checkout.queue,
            Some(Item::Events(fed)) => fed.queue,
            _ => QueueId::default(),
        };
        let (platform, replica) = (self.client.context.platform.clone(), self.client.replica.clone());
        let load = Load { platform, replica, queue, spans, channel: self.myself.clone(), answer: Loaded::new() };
        self.client.replica.supervisors.queue.send(ToQueues::Load(load));
        self.outbox.is_waiting = true;
    }
}
