//! SEND, and the queues that it declares: a destination's, and the temporary ones for replies.

use super::{Awaited, Stomp};
use crate::channel::check_publishes;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::QueueDefinition;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::stomp::{Destination, Frame, TEMP_QUEUE, put_send};
use lockstep_protocol::{Fault, Name};
use std::collections::btree_map::{BTreeMap, Entry};

/// How many queues are remembered as declared. Past it they are declared again.
const DECLARED_MAX: usize = 1024;

const NUMBER_ARGUMENTS: [&str; 8] = [
    "x-expires",
    "x-message-ttl",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-delivery-limit",
    "x-stream-max-segment-size-bytes",
    "x-stream-filter-size-bytes",
];
const TEXT_ARGUMENTS: [&str; 5] =
    ["x-queue-type", "x-dead-letter-exchange", "x-dead-letter-routing-key", "x-max-age", "x-overflow"];

#[derive(Default)]
pub(super) struct Sends {
    /// The queues that have been declared, each with whether it deletes itself after its last consumer.
    pub declared: BTreeMap<Name, bool>,
    /// The queue of each `/temp-queue/` destination.
    reply_queues: BTreeMap<Name, Name>,
}

/// The queue that a frame's headers ask for. What they leave open is as in `defaults`.
pub(super) fn definition_of(frame: &Frame, defaults: QueueDefinition) -> Result<QueueDefinition, Fault> {
    let mut arguments = Table::default();
    for name in NUMBER_ARGUMENTS {
        arguments = frame.number(name)?.into_iter().fold(arguments, |all, number| all.with_integer(name, number));
    }
    for name in TEXT_ARGUMENTS {
        arguments =
            frame.short(name)?.into_iter().fold(arguments, |all, text| all.with_string(name, text.trim_ascii()));
    }
    Ok(QueueDefinition {
        durable: frame.flag("durable")?.unwrap_or(defaults.durable),
        exclusive: frame.flag("exclusive")?.unwrap_or(defaults.exclusive),
        auto_delete: frame.flag("auto-delete")?.unwrap_or(defaults.auto_delete),
        arguments,
    })
}

impl Stomp {
    pub(super) fn send(&mut self, frame: &Frame) -> Result<(), Fault> {
        let destination = Destination::parse(frame.require("destination")?)?;
        if let Destination::Queue(name) = &destination
            && !self.sends.declared.contains_key(name)
        {
            self.declare(name.clone(), frame)?;
        }
        let reply_to = frame.short("reply-to")?.map(|reply_to| self.reply_address(reply_to.into()));
        let broker = &self.io.broker;
        let write = |out: &mut Vec<u8>| {
            put_send(out, frame, (&destination, reply_to.as_deref()), |properties, len| {
                broker.validate(properties, len)
            })
        };
        if frame.get("transaction").is_some() {
            return self.settlement.open(frame)?.publish(Some(broker.unfinished()), write);
        }
        write(self.requests.records())?;
        self.awaited.push_back((Awaited::Receipt, self.receipt.clone()));
        Ok(())
    }

    /// Declares the queue of a `/queue/` destination, unless this connection has.
    pub(super) fn declare(&mut self, name: Name, frame: &Frame) -> Result<(), Fault> {
        if self.sends.declared.len() == DECLARED_MAX {
            self.sends.declared.clear();
        }
        let definition = definition_of(frame, QueueDefinition { durable: true, ..Default::default() })?;
        if let Entry::Vacant(entry) = self.sends.declared.entry(name.clone()) {
            entry.insert(definition.auto_delete);
            self.ask(Request::declare_queue(name, definition), Awaited::Step);
        }
        Ok(())
    }

    /// A `/temp-queue/` stands for a queue of this connection's own, to which it is subscribed at the first use.
    fn reply_address(&mut self, reply_to: Name) -> Name {
        if !reply_to.starts_with(TEMP_QUEUE.as_bytes()) {
            return reply_to;
        } else if let Some(queue) = self.sends.reply_queues.get(&reply_to) {
            return queue.clone();
        }
        let name = self.io.broker.generate_name("amq.gen-");
        let definition = QueueDefinition { exclusive: true, auto_delete: true, ..Default::default() };
        self.ask(Request::DeclareQueue { name: name.clone(), definition, is_generated: true }, Awaited::Step);
        self.subscribe_to_replies(name.clone(), reply_to.clone());
        self.sends.reply_queues.insert(reply_to, name.clone());
        name
    }

    pub(super) fn commit(&mut self, frame: &Frame) -> Result<(), Fault> {
        let (records, settled) = self.settlement.commit(frame)?;
        // A channel checks rights only for what it has gathered itself.
        self.io.broker.publishing_rights().map_or(Ok(()), |rights| check_publishes(&rights, &records).1)?;
        let bytes = records.len();
        self.requests.push_labelled(Request::Transaction { records, settled }, Default::default(), bytes);
        self.awaited.push_back((Awaited::Step, self.receipt.clone()));
        Ok(())
    }
}
