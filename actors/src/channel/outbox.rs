//! The events that wait to go to a channel's client, in order.
//!
//! Deliveries are handed to their consumer when their turn comes, and nothing else leaves until it has prepared them.

use super::submission::{Held, Unacked};
use super::{Channel, REPLY_BYTES};
use crate::consumer::{ConsumerHandle, EVENT_BATCH_BYTES, Job, Prepared, present};
use crate::runtime::{Guard, Permit};
use crate::shared::mailboxes::{Ending, ToChannel, ToClient};
use bytes::Bytes;
use lockstep_protocol::channel::{Event, Got, Label, Reply};
use lockstep_protocol::log::{ChannelCommand, Outcome, Subscription};
use lockstep_protocol::peer::Activity;
use lockstep_protocol::{ConsumerId, Fault, Name};
use std::collections::VecDeque;

/// A requester that leaves this much unread loses further direct replies, since their senders cannot be held back.
const DIRECT_REPLY_BYTES_MAX: usize = 64 << 20;

pub(super) enum Item {
    Event(Event, Option<Guard>),
    DirectReply {
        consumer: Name,
        stored: Bytes,
        has_tag: bool,
    },
    Job(Recipient, Job),
    /// What a reader has found.
    Read(ConsumerId, Vec<(u64, Bytes)>, Option<Guard>),
    /// A drain has been answered. Unless it was declined, the consumer's allowance is used up to here.
    Drained(ConsumerId, Option<u64>),
    /// Nothing more will come for this consumer.
    Forget(ConsumerId),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Recipient {
    Consumer(ConsumerId),
    Get { no_ack: bool, remaining: u32 },
    Feed,
}

#[derive(Default)]
pub(super) struct Outbox {
    items: VecDeque<Item>,
    /// The recipient whose jobs are under way.
    busy: Option<Recipient>,
    pub reply_bytes: usize,
    direct_reply_bytes: usize,
    pub is_waiting_for_room: bool,
    /// Something was too large for the client, and so nothing after it is passed on.
    is_cut_off: bool,
}

/// The events that go to the client together.
struct EventBatch {
    events: Vec<(Event, Option<Guard>)>,
    permit: Permit,
}

impl Item {
    /// A consumer's deliveries are bounded by its credit. Counting them here would stop its acks from being read.
    fn reply_bytes(&self) -> usize {
        match self {
            Self::Job(Recipient::Consumer(_) | Recipient::Feed, _) | Self::Read(..) | Self::DirectReply { .. } => 0,
            Self::Event(Event::Returned(message), _) => REPLY_BYTES + message.len(),
            _ => REPLY_BYTES,
        }
    }
}

impl From<Event> for Item {
    fn from(event: Event) -> Self {
        Self::Event(event, None)
    }
}

impl Outbox {
    pub fn push(&mut self, item: impl Into<Item>) {
        match (self.items.back_mut(), item.into()) {
            _ if self.is_cut_off => {}
            (
                Some(Item::Event(Event::Confirmed { count, is_taken }, _)),
                Item::Event(Event::Confirmed { count: more, is_taken: same }, _),
            ) if *is_taken == same => *count += more,
            (_, item) => {
                if let Item::DirectReply { stored, .. } = &item {
                    self.direct_reply_bytes += REPLY_BYTES + stored.len();
                }
                self.reply_bytes += item.reply_bytes();
                self.items.push_back(item);
            }
        }
    }

    pub fn has_room_for_replies(&self) -> bool {
        self.direct_reply_bytes < DIRECT_REPLY_BYTES_MAX
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && self.busy.is_none()
    }

    fn pop(&mut self, has_room: bool) -> Option<Item> {
        let item = self.items.pop_front_if(|item| match (item, self.busy) {
            (Item::Job(next @ (Recipient::Consumer(_) | Recipient::Feed), _), Some(busy)) => *next == busy,
            (_, busy) => busy.is_none() && has_room,
        })?;
        self.reply_bytes -= item.reply_bytes();
        Some(item)
    }
}

impl Channel {
    /// Drops unsent deliveries, which the machine has requeued or is about to.
    pub(super) fn take_back(&mut self, is_affected: impl Fn(Recipient) -> bool) {
        if let Some(busy) = self.outbox.busy.filter(|busy| is_affected(*busy)) {
            self.consumer_of(busy).take_back();
        }
        self.outbox.items.retain_mut(|item| match item {
            Item::Job(to @ Recipient::Get { .. }, _) if is_affected(*to) => {
                *item = Event::Reply(Reply::Got(None)).into();
                true
            }
            Item::Job(to, _) => !is_affected(*to),
            _ => true,
        });
    }

    fn consumer_of(&mut self, recipient: Recipient) -> &mut ConsumerHandle {
        match recipient {
            Recipient::Consumer(id) => &mut self.consumers.known(id).handle,
            _ => self.consumers.unnamed.get_or_insert_with(|| ConsumerHandle::new(&self.outlet, None)),
        }
    }

    pub(super) fn write_outbox(&mut self) {
        while !self.outbox.is_empty() {
            let mut batch = EventBatch { events: Vec::new(), permit: self.outlet.output.take(0) };
            let is_full = self.fill(&mut batch).unwrap_or_else(|fault| self.cut_off(fault));
            if let EventBatch { events, permit } = batch
                && !events.is_empty()
            {
                let _ = self.client.inbox.send(ToClient::Events { channel: self.end_notice.number, events, permit });
            }
            if !is_full {
                break;
            }
        }
        let outbox = &mut self.outbox;
        if outbox.busy.is_none() && !outbox.is_empty() && !std::mem::replace(&mut outbox.is_waiting_for_room, true) {
            let budget = self.outlet.output.clone();
            self.outlet.channel.send_when(async move { budget.wait_for_room().await }, ToChannel::Resume);
        }
    }

    /// Fills the batch, and returns whether it is full. Fails if something is too large for the client.
    fn fill(&mut self, batch: &mut EventBatch) -> Result<bool, Fault> {
        loop {
            self.take_prepared(batch)?;
            if batch.permit.bytes() >= EVENT_BATCH_BYTES {
                return Ok(true);
            }
            let Some(item) = self.outbox.pop(self.outlet.output.has_room()) else { return Ok(false) };
            if let Some((event, guard, bytes)) = self.unpack(item)? {
                batch.permit.grow(REPLY_BYTES + bytes);
                batch.events.push((event, guard));
            }
        }
    }

    /// Fails the channel without blaming its messages, and sends no more, since no confirm may pass a lost return.
    fn cut_off(&mut self, fault: Fault) -> bool {
        if !matches!(self.end_notice.ending, Ending::Failed(..)) {
            self.end_notice.ending = Ending::Failed(fault, Label::default());
        }
        self.end_with(ChannelCommand::Dismiss);
        self.outbox = Outbox { is_cut_off: true, ..Outbox::default() };
        false
    }

    /// Returns the item's event if it has one, with the size of the message in it.
    fn unpack(&mut self, item: Item) -> Result<Option<(Event, Option<Guard>, usize)>, Fault> {
        let format = self.outlet.format;
        let checked = |stored| {
            let stored = present(stored, None);
            format.check_message(&stored).map(|()| (stored.len(), stored))
        };
        Ok(match item {
            Item::Event(Event::Returned(stored), _) => {
                checked(stored).map(|(bytes, stored)| Some((Event::Returned(stored), None, bytes)))?
            }
            Item::Event(event, guard) => {
                if let Event::Reply(Reply::Attached { arguments, .. }) = &event {
                    format.check_frame("the queue's arguments", arguments.view().as_bytes().len() + 64)?;
                }
                Some((event, guard, 0))
            }
            Item::DirectReply { consumer, stored, has_tag } => {
                self.outbox.direct_reply_bytes -= REPLY_BYTES + stored.len();
                let (bytes, messages) = checked(stored).map(|(bytes, stored)| (bytes, vec![(stored, false)]))?;
                let event = match has_tag {
                    true => Event::Delivered { consumer, first_tag: self.unacked.skip(), messages },
                    false => Event::Browsed { consumer, messages },
                };
                Some((event, None, bytes))
            }
            Item::Read(id, items, guard) => {
                let bytes = items.iter().map(|(_, bytes)| bytes.len()).sum();
                Some((self.present_found(id, items)?, guard, bytes))
            }
            Item::Job(recipient, job) => {
                self.outbox.busy = Some(recipient);
                self.consumer_of(recipient).add(job);
                None
            }
            Item::Drained(id, through) => self.consumers.by_id.get_mut(&id).map(|consumer| {
                consumer.end_drain(through);
                (Event::Drained { consumer: consumer.subscription.tag.clone(), through }, None, 0)
            }),
            Item::Forget(id) => {
                self.publish_consumer_event("consumer.deleted", id);
                self.consumers.by_id.remove(&id);
                self.forget_progress(id);
                None
            }
        })
    }

    fn take_prepared(&mut self, batch: &mut EventBatch) -> Result<(), Fault> {
        let Some(recipient) = self.outbox.busy else { return Ok(()) };
        let (prepared, has_more) = self.consumer_of(recipient).take_prepared();
        self.outbox.busy = has_more.then_some(recipient);
        if let (Recipient::Get { .. }, [], false) = (recipient, &prepared[..], has_more) {
            batch.events.push((Event::Reply(Reply::Got(None)), None));
        }
        for (prepared, permit) in prepared {
            batch.permit.absorb(permit);
            let event = match (prepared, recipient) {
                (Prepared::Messages { epoch, first_number, messages, places, credit }, _) => {
                    batch.events.extend((!places.is_empty()).then(|| (Event::Placed(places), None)));
                    (self.tag(recipient, Held { epoch, number: first_number }, messages), credit)
                }
                (Prepared::FeedEvents(bytes), _) => (Event::FeedEvents(bytes), None),
                // A channel may consume from many queues, and its operator has to find the message.
                (Prepared::TooLarge(Fault { cause, text }), Recipient::Consumer(id)) => {
                    let queue = &self.consumers.known(id).queue_name;
                    return Err(cause.because(format!("{text}; it is in queue '{queue}'")));
                }
                (Prepared::TooLarge(fault), _) => return Err(fault),
            };
            batch.events.push(event);
        }
        Ok(())
    }

    /// Assigns each message the next delivery tag.
    fn tag(&mut self, recipient: Recipient, first: Held, mut messages: Vec<(Bytes, bool)>) -> Event {
        let (first_tag, count) = (self.unacked.last_number() + 1, messages.len());
        let queue = match recipient {
            Recipient::Consumer(id) => self.is_traced().then(|| self.consumers.known(id).queue_name.clone()),
            _ => self.traced_gets.get(&first.epoch).filter(|_| self.is_traced()).cloned(),
        };
        if let Some(queue) = queue {
            messages.iter().for_each(|(stored, is_redelivered)| self.trace_delivery(&queue, stored, *is_redelivered));
        }
        self.count(Activity::Redelivered, messages.iter().filter(|(_, is_redelivered)| *is_redelivered).count());
        let (no_ack, event) = match recipient {
            Recipient::Consumer(id) => {
                let consumer = self.consumers.known(id);
                consumer.count_deliveries(count);
                let Subscription { no_ack, tag, .. } = &consumer.subscription;
                (*no_ack, Event::Delivered { consumer: tag.clone(), first_tag, messages })
            }
            Recipient::Get { no_ack, remaining } => {
                let got = |(stored, is_redelivered)| Got { tag: first_tag, stored, is_redelivered, remaining };
                (no_ack, Event::Reply(Reply::Got(messages.pop().map(got))))
            }
            Recipient::Feed => unreachable!("a feed's messages are within its events"),
        };
        let activity = match (recipient, no_ack) {
            (Recipient::Get { .. }, false) => Activity::Got,
            (Recipient::Get { .. }, true) => Activity::GotNoAck,
            (_, false) => Activity::Delivered,
            (_, true) => Activity::DeliveredNoAck,
        };
        self.count(activity, count);
        for number in (first.number..).take(count) {
            self.hold_or_ack(Unacked::Held(Held { number, ..first }), no_ack);
        }
        event
    }

    /// Gives a delivery the next tag.
    #[inline]
    pub(super) fn hold_or_ack(&mut self, delivery: Unacked, no_ack: bool) {
        if no_ack {
            self.unacked.skip();
            self.pass_on_settlement(delivery, Outcome::Ack);
        } else {
            self.unacked.push(delivery);
        }
    }
}
