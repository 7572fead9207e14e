//! What is read from a message on its way into queues.

use super::settings::Settings;
use crate::LogTime;
use crate::checkpoint::stored_as;
use crate::log::{Publish, Serial};
use crate::machine::Step;
use crate::machine::collections::{Keyed, Timed};
use crate::message::{
    DELAY_HEADER, GROUP_HEADER, GroupKey, Message, MessageRef, Past, Property, parse_delay, parse_expiration,
};
use crate::wire::amqp10::{DEFAULT_PRIORITY, expiry_time};

/// What a queue needs to know of a new message. Delayed messages wait in this form, so it is kept to 48 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub message: MessageRef,
    /// When the message is due, or zero if it names no delay.
    pub due: LogTime,
    /// The TTL in milliseconds from then. `u64::MAX` is for ever.
    pub ttl: u64,
    pub group: Option<GroupKey>,
    pub body_len: u32,
    pub priority: u8,
}

stored_as!(Arrival, crate::checkpoint::Arrival, { message, due, ttl, group, body_len, priority });

const _: () = assert!(size_of::<Arrival>() <= 48);

/// A message while it is being applied, when each queue can still read what it has a use for.
#[derive(Clone, Copy)]
pub struct Offer<'a> {
    pub arrival: Arrival,
    pub content: Message<'a>,
    /// Whether the message has been in no queue here. Only then do queues delay and deduplicate it.
    pub is_new: bool,
    /// Where the record around the message begins.
    record_offset: u32,
}

impl Keyed for Arrival {
    type Key = (LogTime, Serial);

    fn key(&self) -> Self::Key {
        (self.due, self.message.into())
    }
}

impl Timed for Arrival {
    fn message(&self) -> MessageRef {
        self.message
    }
}

impl Arrival {
    /// The TTL of a message whose absolute expiry time had passed. One with a TTL of zero could still go out at once.
    pub const EXPIRED: u64 = u64::MAX - 1;

    pub fn time_left(&self) -> u64 {
        if self.ttl == Self::EXPIRED { 0 } else { self.ttl }
    }

    pub fn plain(message: MessageRef, body_len: u32) -> Self {
        Self { message, due: LogTime(0), ttl: u64::MAX, group: None, body_len, priority: 0 }
    }
}

/// The end of a delay. The log's clock counts whole milliseconds, so up to one may have passed unseen.
pub fn after(now: LogTime, delay: u64) -> LogTime {
    if delay == 0 { now } else { now.plus(delay).plus(1) }
}

impl<'a> Offer<'a> {
    #[inline]
    pub fn new(publish: &Publish<'a>, step: &Step) -> Self {
        let (content, is_new) = (publish.message, publish.message.past == Past::None);
        let mut arrival = Arrival::plain(publish.reference(step.index), content.body.len() as u32);
        if content.original.is_some() {
            arrival.priority = DEFAULT_PRIORITY;
        }
        if content.has_any([Property::Priority, Property::Expiration, Property::Headers]) {
            let properties = content.parsed_properties();
            arrival.priority =
                properties.get(Property::Priority).and_then(<[u8]>::first).copied().unwrap_or(arrival.priority);
            arrival.ttl = properties.get(Property::Expiration).and_then(parse_expiration).unwrap_or(u64::MAX);
            if arrival.ttl == 0 && step.version >= 2 && content.original.and_then(expiry_time).is_some() {
                arrival.ttl = Arrival::EXPIRED;
            }
            for (name, value) in properties.headers().iter() {
                if name == GROUP_HEADER.as_bytes() {
                    arrival.group = GroupKey::of(value);
                } else if is_new && name == DELAY_HEADER.as_bytes() {
                    arrival.due = parse_delay(value, step.version).map_or(arrival.due, |delay| after(step.now, delay));
                }
            }
        }
        Self { arrival, content, is_new, record_offset: publish.record_offset }
    }

    /// The record that ends with the message. A stream keeps whole records, so that neighbours make one chunk.
    #[inline]
    pub fn record(&self) -> MessageRef {
        let MessageRef { index, offset, len } = self.arrival.message;
        MessageRef { index, offset: self.record_offset, len: offset + len - self.record_offset }
    }

    pub fn undelayed(self, now: LogTime) -> Self {
        Self { arrival: Arrival { due: now, ..self.arrival }, ..self }
    }

    /// The offer of a dead letter that passes through a delaying exchange.
    pub fn delayed_again(self, step: &Step) -> Self {
        let delay =
            self.content.parsed_properties().headers().get(DELAY_HEADER).and_then(|it| parse_delay(it, step.version));
        Self { arrival: Arrival { due: after(step.now, delay.unwrap_or(0)), ..self.arrival }, ..self }
    }

    /// The offer of a message that an operator has moved or restored.
    pub fn again(self, now: LogTime) -> Self {
        Self { is_new: false, ..self.undelayed(now) }
    }

    /// The work of one pass through the message's properties.
    pub fn reading_cost(&self) -> u64 {
        4 + self.content.properties.len() as u64 / 64
    }

    /// The id by which the message is deduplicated.
    pub fn id(&self) -> Option<&'a [u8]> {
        let properties = self.content.parsed_properties();
        // A binary or long id of AMQP 1.0.
        let in_header = || Some(self.content.original.and(properties.headers().get("x-message-id"))?.as_bytes());
        properties.get(Property::MessageId).or_else(in_header).filter(|id| self.is_new && !id.is_empty())
    }

    /// The arrival with a queue's default delay and group header applied.
    #[inline]
    pub fn arrival_under(&self, settings: &Settings, now: LogTime) -> Arrival {
        let mut arrival = self.arrival;
        if let Some(delay) = settings.default_delay.filter(|_| self.is_new && arrival.due == LogTime(0)) {
            arrival.due = after(now, delay);
        }
        if let Some(header) = &settings.group_header {
            arrival.group =
                self.content.parsed_properties().headers().get(&**header).and_then(GroupKey::of).or(arrival.group);
        }
        arrival
    }
}
