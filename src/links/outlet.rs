//! The destination's half of a relay: what it has been sent, and what it has confirmed.

use super::ends::{unexpected, unexpected_content};
use super::plan::Target;
use super::rewrite::Rewriter;
use crate::client::{Client, Failure, Received};
use lockstep_protocol::log::Event;
use lockstep_protocol::message::{Message, Properties};
use lockstep_protocol::wire::amqp10::put_changed;
use lockstep_protocol::wire::amqp091::Method;
use lockstep_protocol::{Name, Sequence};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// The most output to buffer for a destination that is not reading. It is more than a feed sends ahead.
const WAITING_BYTES_MAX: usize = 12 << 20;

pub(super) struct Outlet<'a> {
    pub client: Client,
    rewriter: Rewriter<'a>,
    /// A mirror's events that have yet to be framed. `None` for other links.
    events: Option<Vec<u8>>,
    /// The tags of a feed's confirms count from this number.
    base: u64,
    pub last: u64,
    pub received: Sequence,
    pub confirmed: u64,
    /// The numbers that were confirmed out of order, as RabbitMQ may do.
    confirmed_early: BTreeSet<u64>,
    /// The unconfirmed deliveries from a plain source, whose prefetch bounds them.
    unconfirmed: VecDeque<Delivery>,
    /// How many of `unconfirmed` need not be sent over this connection any more.
    sent: usize,
    /// The source's number for each awaited confirm tag, or `None` once the message was returned. Unused for a feed.
    awaited: Option<BTreeMap<u64, Option<u64>>>,
    last_tag: u64,
    /// The first refusal. It ends the connection once all other confirms are in, so that those are not sent again.
    refusal: Option<String>,
    /// After a failure one message is sent alone, so that another failure does not duplicate those behind it.
    is_probing: bool,
}

pub(super) struct Delivery {
    pub tag: u64,
    /// The message in its stored form, which has been checked.
    pub stored: Vec<u8>,
}

impl Delivery {
    fn message(&self) -> Message<'_> {
        Message::parse(&self.stored).expect("the link wrote it")
    }

    fn bytes(&self) -> usize {
        self.stored.len()
    }
}

impl<'a> Outlet<'a> {
    pub fn new(client: Client, rewriter: Rewriter<'a>, target: &Target, start: &Start) -> Self {
        Self {
            events: matches!(target, Target::Copy(_)).then(Vec::new),
            base: start.taken,
            last: start.last,
            received: Sequence::after(start.acknowledged),
            confirmed: start.taken,
            confirmed_early: BTreeSet::new(),
            unconfirmed: VecDeque::new(),
            sent: 0,
            awaited: (!start.is_feed).then(BTreeMap::new),
            last_tag: 0,
            refusal: None,
            is_probing: false,
            client,
            rewriter,
        }
    }

    pub fn has_room(&self) -> bool {
        self.client.unsent() < WAITING_BYTES_MAX
    }

    /// Returns the mean size of the last `count` unconfirmed messages.
    pub fn message_bytes(&self, count: usize) -> Option<usize> {
        let latest = self.unconfirmed.iter().rev().take(count).map(Delivery::bytes);
        let count = latest.len();
        latest.sum::<usize>().checked_div(count)
    }

    /// Switches to a new connection, over which all unconfirmed messages are sent again.
    pub fn start_over(&mut self, client: Client) {
        self.unconfirmed.retain(|delivery| delivery.tag > self.confirmed);
        (self.client, self.awaited, self.last_tag, self.refusal) = (client, Some(BTreeMap::new()), 0, None);
        (self.sent, self.is_probing) = (0, !self.unconfirmed.is_empty());
    }

    pub fn take_delivery(&mut self, delivery: Delivery) -> Result<(), Failure> {
        if self.is_due(delivery.tag)? {
            self.unconfirmed.push_back(delivery);
        }
        Ok(())
    }

    /// Sends as many deliveries as there is room for.
    pub fn send_waiting(&mut self) -> Result<(), Failure> {
        while self.has_room()
            && self.refusal.is_none()
            && let Some(awaited) = self.awaited.as_mut().filter(|awaited| !self.is_probing || awaited.is_empty())
            && let Some(delivery) = self.unconfirmed.get(self.sent)
        {
            if !self.confirmed_early.contains(&delivery.tag) {
                publish(&mut self.client, &self.rewriter, &delivery.message())?;
                self.last_tag += 1;
                awaited.insert(self.last_tag, Some(delivery.tag));
            }
            self.sent += 1;
        }
        Ok(())
    }

    pub fn frame_events(&mut self) {
        if let Some(events) = &mut self.events {
            self.client.send_events(events);
            events.clear();
        }
    }

    /// Counts a message from the source, and returns whether the destination still needs it.
    fn is_due(&mut self, number: u64) -> Result<bool, Failure> {
        if !self.received.take(number) {
            return Err(format!("message {number} came after {}", self.received.last()).into());
        }
        Ok(number > self.base && number <= self.last)
    }

    pub fn take_event(&mut self, number: u64, event: &Event) -> Result<(), Failure> {
        match (self.is_due(number)?, &mut self.events, event) {
            (false, ..) => {}
            (true, Some(events), _) => event.write(number, events),
            (true, None, Event::Message(_, stored)) => {
                publish(&mut self.client, &self.rewriter, &Message::parse(stored)?)?
            }
            (true, None, _) => return Err("the broker sent a mirror's event out of turn".into()),
        }
        Ok(())
    }

    pub fn take_confirms(&mut self) -> Result<(), Failure> {
        while let Some(received) = self.client.receive()? {
            match received {
                Received::Method(Method::BasicAck { tag, multiple }) => self.take_ack(tag, multiple)?,
                Received::Method(Method::BasicNack { tag, multiple, .. }) => {
                    self.answered(tag, multiple);
                    let cause = self.client.take_refusal().map_or(String::new(), |cause| format!(": {cause}"));
                    self.refusal.get_or_insert(format!("the broker refused a message{cause}"));
                }
                Received::Method(Method::BasicReturn { exchange, routing_key, .. }) => {
                    self.take_return((exchange, routing_key))
                }
                Received::Method(method) => return Err(unexpected(&method)),
                _ if self.refusal.is_some() => {}
                _ => return Err(unexpected_content()),
            }
        }
        while self.unconfirmed.pop_front_if(|delivery| delivery.tag <= self.confirmed).is_some() {
            (self.sent, self.is_probing) = (self.sent.saturating_sub(1), false);
        }
        let is_all_answered = self.awaited.as_ref().is_none_or(BTreeMap::is_empty);
        self.refusal.take_if(|_| is_all_answered).map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    fn take_ack(&mut self, tag: u64, multiple: bool) -> Result<(), Failure> {
        if self.awaited.is_some() {
            let numbers = self.answered(tag, multiple);
            self.confirmed_early.extend(numbers);
        } else if tag <= self.received.last().saturating_sub(self.base) && self.refusal.is_none() {
            self.confirmed_early.insert(self.base + tag);
            self.confirmed = self.confirmed.max(if multiple { self.base + tag } else { 0 });
        } else {
            return Err("the broker sent a confirm out of turn".into());
        }
        while let Some(next) = self.confirmed_early.first().copied().filter(|next| *next <= self.confirmed + 1) {
            self.confirmed_early.remove(&next);
            self.confirmed = self.confirmed.max(next);
        }
        Ok(())
    }

    /// Removes the answered tags, and returns the source's numbers of the messages that were not returned.
    fn answered(&mut self, tag: u64, multiple: bool) -> Vec<u64> {
        let tags = if multiple { 0..=tag } else { tag..=tag };
        let answered = self.awaited.iter_mut().flat_map(|awaited| awaited.extract_if(tags.clone(), |_, _| true));
        answered.filter_map(|(_, number)| number).collect()
    }

    /// Handles a return. It does not say which message it is, so no message with that address counts as taken.
    fn take_return(&mut self, address: (Name, Name)) {
        let first = self.unconfirmed.front().map_or(0, |delivery| delivery.tag);
        for number in self.awaited.iter_mut().flat_map(BTreeMap::values_mut) {
            number.take_if(|number| {
                self.rewriter.address(&self.unconfirmed[(*number - first) as usize].message()) == address
            });
        }
        self.refusal.get_or_insert(match address {
            (exchange, key) if exchange.is_empty() => format!("no queue '{key}'"),
            (exchange, key) => format!("exchange '{exchange}' routes the key '{key}' to no queue"),
        });
    }
}

fn publish(client: &mut Client, rewriter: &Rewriter, message: &Message) -> Result<(), Failure> {
    Properties::checked(message.properties)?;
    let Some(properties) = rewriter.properties(message) else {
        client.send(&Method::FeedSkip);
        return Ok(());
    };
    let (exchange, routing_key) = rewriter.address(message);
    let mandatory = exchange.is_empty() || rewriter.needs_a_queue();
    let method = Method::BasicPublish { exchange, routing_key, mandatory, immediate: false };
    let changed = Message { properties: &properties, ..*message };
    if message.original.is_none() || *properties == *message.properties {
        return client.pass_on(&method, &changed);
    }
    let mut stored = Vec::new();
    put_changed(&mut stored, message, &changed);
    client.pass_on(&method, &Message::parse(&stored)?)
}

/// The progress of a link that ends when its plain source is empty.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Drain {
    No,
    Consuming,
    /// Only a `basic.get` on a channel that holds nothing shows for sure that the queue is empty.
    Confirming,
    Confirmed,
}

pub(super) struct Start {
    pub is_feed: bool,
    pub is_flowing: bool,
    pub acknowledged: u64,
    /// The destination has every message up to this number.
    pub taken: u64,
    pub last: u64,
    pub drain: Drain,
}
