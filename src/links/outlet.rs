//! The destination's half of a relay: what it has been sent, and what it has confirmed.

use super::ends::unexpected;
use super::plan::Target;
use super::rewrite::Rewriter;
use crate::client::{Client, Failure, Heard};
use lockstep_protocol::Name;
use lockstep_protocol::amqp091::{Method, Properties};
use lockstep_protocol::log::{Event, Message, Past};
use std::collections::{BTreeSet, VecDeque};

/// With this much waiting for the destination, the source is not read. It is more than a feed sends ahead.
const WAITING_BYTES_MAX: usize = 12 << 20;

pub(super) struct Outlet<'a> {
    pub client: Client,
    rewriter: Rewriter<'a>,
    /// For a copy: the events that have yet to be framed.
    events: Option<Vec<u8>>,
    /// A confirm's tag counts from this number.
    base: u64,
    pub last: u64,
    pub received: u64,
    pub confirmed: u64,
    /// RabbitMQ may confirm out of order.
    confirmed_early: BTreeSet<u64>,
    unconfirmed: VecDeque<Delivery>,
    unconfirmed_bytes: usize,
}

pub(super) struct Delivery {
    pub tag: u64,
    pub exchange: Name,
    pub routing_key: Name,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
    /// Absent until its header has come.
    pub body_len: Option<usize>,
}

impl Delivery {
    fn message(&self) -> Message<'_> {
        let Self { exchange, routing_key, properties, body, .. } = self;
        Message { past: Past::None, exchange, routing_key, properties, body, original: None }
    }

    fn bytes(&self) -> usize {
        self.properties.len() + self.body.len()
    }
}

impl<'a> Outlet<'a> {
    pub fn new(client: Client, rewriter: Rewriter<'a>, target: &Target, start: &Start) -> Self {
        Self {
            events: matches!(target, Target::Copy(_)).then(Vec::new),
            base: start.taken,
            last: start.last,
            received: start.acknowledged,
            confirmed: start.taken,
            confirmed_early: BTreeSet::new(),
            unconfirmed: VecDeque::new(),
            unconfirmed_bytes: 0,
            client,
            rewriter,
        }
    }

    pub fn has_room(&self) -> bool {
        self.client.unwritten().max(self.unconfirmed_bytes) < WAITING_BYTES_MAX
    }

    /// Sends all that has not been confirmed again, over another connection.
    pub fn start_over(&mut self, client: Client) -> Result<(), Failure> {
        (self.client, self.base, self.confirmed_early) = (client, self.confirmed, BTreeSet::new());
        let mut deliveries = std::mem::take(&mut self.unconfirmed);
        self.unconfirmed_bytes = 0;
        deliveries.retain(|delivery| delivery.tag > self.confirmed);
        deliveries.into_iter().try_for_each(|delivery| self.send(delivery))
    }

    pub fn take_delivery(&mut self, delivery: Delivery) -> Result<(), Failure> {
        if self.is_due(delivery.tag)? { self.send(delivery) } else { Ok(()) }
    }

    fn send(&mut self, delivery: Delivery) -> Result<(), Failure> {
        self.publish(&delivery.message())?;
        self.unconfirmed_bytes += delivery.bytes();
        self.unconfirmed.push_back(delivery);
        Ok(())
    }

    pub fn frame_events(&mut self) {
        if let Some(events) = &mut self.events {
            self.client.send_events(events);
            events.clear();
        }
    }

    /// Counts what has come. Whether the destination has yet to get it.
    fn is_due(&mut self, number: u64) -> Result<bool, Failure> {
        if number != self.received + 1 {
            return Err(format!("message {number} came after {}", self.received).into());
        }
        self.received = number;
        Ok(number > self.base && number <= self.last)
    }

    pub fn take_event(&mut self, number: u64, event: &Event) -> Result<(), Failure> {
        match (self.is_due(number)?, &mut self.events, event) {
            (false, ..) => {}
            (true, Some(events), _) => event.write(number, events),
            (true, None, Event::Message(_, stored)) => self.publish(&Message::parse(stored)?)?,
            (true, None, Event::Removed(_)) => return Err("the broker sent a removal out of turn".into()),
        }
        Ok(())
    }

    fn publish(&mut self, message: &Message) -> Result<(), Failure> {
        Properties::checked(message.properties)?;
        let Some(properties) = self.rewriter.properties(message) else {
            self.client.send(&Method::LinkSkip);
            return Ok(());
        };
        let (exchange, routing_key) = self.rewriter.address(message);
        // There the key names one queue, and it is a mistake if that is missing.
        let mandatory = exchange.is_empty();
        self.client.send(&Method::BasicPublish { exchange, routing_key, mandatory, immediate: false });
        self.client.send_content(&properties, message.body);
        Ok(())
    }

    pub fn take_confirms(&mut self) -> Result<(), Failure> {
        while let Some(heard) = self.client.hear()? {
            match heard {
                Heard::Method(Method::BasicAck { tag, multiple }) if tag <= self.received.saturating_sub(self.base) => {
                    self.confirmed_early.insert(self.base + tag);
                    self.confirmed = self.confirmed.max(if multiple { self.base + tag } else { 0 });
                    while let Some(next) =
                        self.confirmed_early.first().copied().filter(|next| *next <= self.confirmed + 1)
                    {
                        self.confirmed_early.remove(&next);
                        self.confirmed = self.confirmed.max(next);
                    }
                }
                Heard::Method(Method::BasicNack { .. }) => return Err("the broker refused a message".into()),
                Heard::Method(Method::BasicReturn { .. }) => {
                    return Err("the queue that a message is for is missing".into());
                }
                Heard::Method(method) => return Err(unexpected(&method)),
                _ => return Err("the broker sent content out of turn".into()),
            }
        }
        while let Some(delivery) = self.unconfirmed.pop_front_if(|delivery| delivery.tag <= self.confirmed) {
            self.unconfirmed_bytes -= delivery.bytes();
        }
        Ok(())
    }
}

pub(super) struct Start {
    pub is_feed: bool,
    pub is_flowing: bool,
    pub acknowledged: u64,
    /// The destination has all up to this number.
    pub taken: u64,
    pub last: u64,
}
