//! SUBSCRIBE and UNSUBSCRIBE, and the messages that a subscription gets.

use super::sends::definition_of;
use super::{Awaited, Stomp};
use crate::shared::content::parse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{self, Binding, QueueDefinition, Selector};
use lockstep_protocol::message::{Table, Value};
use lockstep_protocol::reading::Reading;
use lockstep_protocol::selector::SELECTOR_ARGUMENT;
use lockstep_protocol::wire::stomp::{Destination, Frame, Writer};
use lockstep_protocol::{Cause, Fault, Name};
use md5::{Digest, Md5};
use std::collections::BTreeMap;

const QUEUE_PREFIX: &str = "stomp-subscription-";

#[derive(Default)]
pub(super) struct Subscriptions {
    /// Each lasts until its consumer's last delivery. A consumer's tag is the number.
    by_number: BTreeMap<u64, Subscription>,
    /// The numbers of those that the client has not ended, by their ids or else by their destinations.
    numbers: BTreeMap<Name, u64>,
    last_number: u64,
}

struct Subscription {
    id: Option<Name>,
    mode: AckMode,
    /// The queue that was declared for a topic or an exchange.
    own_queue: Option<Name>,
}

#[derive(Clone, Copy, PartialEq)]
enum AckMode {
    Auto,
    Client,
    ClientIndividual,
}

impl Subscriptions {
    pub fn forget(&mut self, number: u64) {
        self.by_number.remove(&number);
    }
}

fn number_of(consumer: &Name) -> u64 {
    consumer.to_text().parse().expect("the adapter has chosen the tag")
}

fn name_of(frame: &Frame) -> Result<Name, Fault> {
    Ok(frame.short("id")?.map_or_else(|| frame.require("destination"), Ok)?.into())
}

fn is_durable(frame: &Frame) -> Result<bool, Fault> {
    Ok(frame.flag("durable")?.or(frame.flag("persistent")?) == Some(true))
}

/// The name that RabbitMQ gives a durable subscription's queue: the MD5 of its key and id as a term of Erlang.
fn durable_queue(key: &[u8], id: &[u8]) -> Name {
    let text = |it: &[u8]| if it.is_empty() { vec![106] } else { [&[107, 0, it.len() as u8], it].concat() };
    let hash = Md5::digest([vec![131, 104, 2], text(key), text(id)].concat());
    format!("{QUEUE_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(hash)).into()
}

/// How a stream is to be read, if any of the headers is about that.
fn reading_of(frame: &Frame) -> Result<Option<Box<Reading>>, Fault> {
    let mut arguments = Table::default();
    if let Some(start) = frame.short("x-stream-offset")? {
        let seconds = start.strip_prefix(b"timestamp=").and_then(|it| Value::string(it).as_number()?.try_into().ok());
        arguments = match seconds {
            Some(seconds) => arguments.with_timestamp("x-stream-offset", seconds),
            None => arguments.with_string("x-stream-offset", start.strip_prefix(b"offset=").unwrap_or(start)),
        };
    }
    if let Some(values) = frame.get("x-stream-filter") {
        arguments = arguments.with_array("x-stream-filter", values.split(|byte| *byte == b',').map(Value::string));
    }
    if let Some(takes) = frame.flag("x-stream-match-unfiltered")? {
        arguments = arguments.with_bool("x-stream-match-unfiltered", takes);
    }
    if let Some(name) = frame.get("x-stream-reader-name") {
        arguments = arguments.with_string("x-stream-reader-name", name);
    }
    let invalid = |(name, cause)| Cause::SyntaxError.because(format!("header '{name}': {cause}"));
    Ok(Reading::of(arguments.view()).map_err(invalid)?.map(Box::new))
}

impl Stomp {
    pub(super) fn subscribe(&mut self, frame: &Frame) -> Result<(), Fault> {
        let (destination, name) = (Destination::parse(frame.require("destination")?)?, name_of(frame)?);
        if self.subscriptions.numbers.contains_key(&name) {
            return Err(Cause::NotAllowed.because(format!("there is a subscription '{name}' already")));
        }
        let selecting = frame
            .get("selector")
            .into_iter()
            .fold(Table::default(), |it, text| it.with_string(SELECTOR_ARGUMENT, text));
        let selector = Selector::of_consumer(selecting.view())?;
        let mode = match frame.get("ack").unwrap_or(b"auto") {
            b"auto" => AckMode::Auto,
            b"client" => AckMode::Client,
            b"client-individual" => AckMode::ClientIndividual,
            _ => return Err(Cause::SyntaxError.because("header 'ack' is auto, client or client-individual")),
        };
        let (count, priority) =
            (frame.number("prefetch-count")?.unwrap_or(0), frame.number("x-priority")?.unwrap_or(0));
        let (reading, (exchange, key)) = (reading_of(frame)?, destination.address());
        // The selector of a topic or an exchange is its binding's, so that what does not match is not kept.
        let arguments = if selector.is_some() { selecting } else { Table::default() };
        let binding = |queue| {
            let (destination, arguments) = (log::Destination::Queue(queue), arguments.clone());
            Box::new(Binding { source: exchange.into(), destination, key: key.into(), arguments })
        };
        let own_queue = (!exchange.is_empty()).then(|| self.declare_own_queue(frame, key, binding)).transpose()?;
        if let Destination::Queue(name) = &destination {
            self.declare(name.clone(), frame)?;
        }
        self.ask(Request::Prefetch { count, is_shared: false, resizes_consumers: false }, Awaited::Step);
        let subscription = Subscription { id: frame.get("id").map(Name::from), mode, own_queue: own_queue.clone() };
        let selector = selector.filter(|_| own_queue.is_none());
        let number = self.consume(own_queue.clone().unwrap_or(key.into()), subscription, priority, (reading, selector));
        self.subscriptions.numbers.insert(name, number);
        // The consumer comes first, so that a queue which deletes itself does so if the binding is refused.
        if let Some(queue) = own_queue {
            self.ask(Request::Bind(binding(queue)), Awaited::Step);
        }
        Ok(())
    }

    fn declare_own_queue(
        &mut self,
        frame: &Frame,
        key: &[u8],
        binding: impl Fn(Name) -> Box<Binding>,
    ) -> Result<Name, Fault> {
        let (durable, given) = (is_durable(frame)?, frame.short("x-queue-name")?.filter(|name| !name.is_empty()));
        let name = match given {
            Some(name) => name.into(),
            None if durable => durable_queue(key, frame.require("id")?),
            None => self.io.broker.generate_name(QUEUE_PREFIX),
        };
        let defaults = QueueDefinition {
            durable,
            exclusive: given.is_none() && !durable,
            auto_delete: true,
            ..Default::default()
        };
        let definition = definition_of(frame, defaults)?;
        // This replaces a subscription that has another selector, whose binding would otherwise stay.
        if durable && given.is_none() {
            let (binding, definition) = (binding(name.clone()), definition.clone());
            self.ask(Request::DeclareSubscription { binding, definition }, Awaited::Step);
        }
        self.ask(Request::declare_queue(name.clone(), definition), Awaited::Step);
        Ok(name)
    }

    pub(super) fn subscribe_to_replies(&mut self, queue: Name, id: Name) {
        self.consume(queue, Subscription { id: Some(id), mode: AckMode::Auto, own_queue: None }, 0, (None, None));
    }

    fn consume(
        &mut self,
        queue: Name,
        subscription: Subscription,
        priority: i64,
        (reading, selector): (Option<Box<Reading>>, Option<Box<Selector>>),
    ) -> u64 {
        self.subscriptions.last_number += 1;
        let (number, no_ack) = (self.subscriptions.last_number, subscription.mode == AckMode::Auto);
        self.subscriptions.by_number.insert(number, subscription);
        let (consumer, exclusive, has_allowance) = (number.to_string().into(), false, false);
        self.ask(
            Request::Subscribe { queue, consumer, no_ack, exclusive, priority, has_allowance, reading, selector },
            Awaited::Step,
        );
        number
    }

    pub(super) fn unsubscribe(&mut self, frame: &Frame) -> Result<(), Fault> {
        let (name, is_durable) = (name_of(frame)?, is_durable(frame)?);
        let number = self.subscriptions.numbers.remove(&name);
        let number = number.ok_or_else(|| Cause::NotFound.because(format!("there is no subscription '{name}'")))?;
        self.sends.declared.retain(|_, deletes_itself| !*deletes_itself);
        self.ask(Request::Cancel(number.to_string().into()), Awaited::Cancel(number));
        if let Some(name) = self.subscriptions.by_number[&number].own_queue.clone().filter(|_| is_durable) {
            self.ask(Request::DeleteQueue { name, if_unused: false, if_empty: false }, Awaited::Step);
        }
        Ok(())
    }

    pub(super) fn deliver(&mut self, consumer: &Name, first_tag: u64, messages: Vec<(Bytes, bool)>) {
        let number = number_of(consumer);
        let Subscription { id, mode, .. } = &self.subscriptions.by_number[&number];
        for ((stored, is_redelivered), tag) in messages.into_iter().zip(first_tag..) {
            let message_id = self.message_id((number, tag));
            let mut frame = Writer::begin(&mut self.io.output.bytes, self.minor, "MESSAGE");
            if let Some(id) = id {
                frame.header("subscription", &**id);
            }
            frame.header("message-id", &message_id).header("redelivered", is_redelivered.to_string());
            if *mode != AckMode::Auto {
                self.settlement.unacked.insert((number, tag), *mode == AckMode::Client);
                frame.header("ack", &message_id);
            }
            frame.finish_message(&parse(&stored));
        }
    }

    /// Ends the connection, unless the client has ended that subscription itself.
    pub(super) fn lose_consumer(&self, consumer: &Name) -> Result<(), Fault> {
        let number = number_of(consumer);
        let Some((name, _)) = self.subscriptions.numbers.iter().find(|(_, own)| **own == number) else { return Ok(()) };
        Err(Cause::NotFound.because(format!("subscription '{name}' has ended: its queue was deleted, or it timed out")))
    }
}
