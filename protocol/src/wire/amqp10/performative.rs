//! What the broker reads of each performative.

use super::{Descriptor, Failure, Value, Writer};
use crate::archive::Malformed;
use crate::log::Outcome;

#[derive(Debug)]
pub struct Open<'a> {
    pub container_id: &'a [u8],
    pub hostname: Option<&'a [u8]>,
    pub frame_max: u32,
    pub channel_max: u16,
    pub idle_millis: u32,
    pub properties: Value<'a>,
}

#[derive(Debug)]
pub struct Begin {
    pub is_answer: bool,
    pub next_outgoing_id: u32,
    pub incoming_window: u32,
}

#[derive(Debug)]
pub struct Attach<'a> {
    pub name: &'a [u8],
    pub handle: u32,
    pub is_receiver: bool,
    pub sender_mode: u8,
    pub receiver_mode: u8,
    pub source: Value<'a>,
    pub target: Value<'a>,
    pub initial_delivery_count: u32,
    pub message_bytes_max: Option<u64>,
    pub desired_capabilities: Value<'a>,
    pub properties: Value<'a>,
}

/// A source or a target.
#[derive(Debug)]
pub struct Terminus<'a> {
    pub address: Option<&'a [u8]>,
    pub is_durable: bool,
    pub is_dynamic: bool,
    pub distribution_mode: Option<&'a [u8]>,
    pub filters: Value<'a>,
    pub default_outcome: Value<'a>,
    pub outcomes: Value<'a>,
    pub capabilities: Value<'a>,
}

#[derive(Debug)]
pub struct Flow<'a> {
    pub next_incoming_id: u32,
    pub incoming_window: u32,
    pub handle: Option<u32>,
    pub delivery_count: Option<u32>,
    pub credit: u32,
    pub drain: bool,
    pub echo: bool,
    pub properties: Value<'a>,
}

#[derive(Debug)]
pub struct Transfer<'a> {
    pub handle: u32,
    pub delivery_id: Option<u32>,
    pub format: u32,
    pub is_settled: bool,
    pub has_more: bool,
    pub state: State<'a>,
    pub is_aborted: bool,
}

#[derive(Debug)]
pub struct Disposition<'a> {
    pub is_receiver: bool,
    pub first: u32,
    pub last: u32,
    pub is_settled: bool,
    pub state: State<'a>,
}

/// A delivery's state, as a client gives it.
#[derive(Clone, Copy, Debug, Default)]
pub struct State<'a> {
    pub transaction: Option<&'a [u8]>,
    pub outcome: Option<Outcome>,
    /// The annotations that a `modified` outcome adds to the message.
    pub annotations: Option<Value<'a>>,
}

/// A delivery's state, as the broker gives it.
#[derive(Clone, Copy, Debug)]
pub enum Verdict<'a> {
    Accepted,
    Released,
    Rejected(&'a Failure),
    Declared(u64),
    AcceptedIn(u64),
    /// A delivery is acquired within this transaction.
    AcquiredIn(u64),
}

/// What is sent to a coordinator.
#[derive(Debug)]
pub enum Control<'a> {
    Declare { is_distributed: bool },
    Discharge { transaction: &'a [u8], fails: bool },
}

impl<'a> Open<'a> {
    pub fn parse(value: Value<'a>) -> Result<Self, Malformed> {
        let [container_id, hostname, frame_max, channel_max, idle, _, _, _, _, properties] = value.fields()?;
        Ok(Self {
            container_id: container_id.optional()?.unwrap_or_default(),
            hostname: hostname.optional()?,
            frame_max: frame_max.optional()?.unwrap_or(u32::MAX),
            channel_max: channel_max.optional()?.unwrap_or(u16::MAX),
            idle_millis: idle.optional()?.unwrap_or(0),
            properties,
        })
    }
}

impl Begin {
    pub fn parse(value: Value) -> Result<Self, Malformed> {
        let [remote_channel, next_outgoing_id, incoming_window] = value.fields()?;
        let (next_outgoing_id, incoming_window) = (next_outgoing_id.required()?, incoming_window.required()?);
        Ok(Self { is_answer: !remote_channel.is_null(), next_outgoing_id, incoming_window })
    }
}

impl<'a> Attach<'a> {
    /// The sender's mode in which it settles each delivery as it sends it.
    pub const SETTLED: u8 = 1;

    pub fn parse(value: Value<'a>) -> Result<Self, Malformed> {
        let [name, handle, role, sender_mode, receiver_mode, source, target, _, _, count, size, _, desired, properties] =
            value.fields()?;
        Ok(Self {
            name: name.required()?,
            handle: handle.required()?,
            is_receiver: role.required()?,
            sender_mode: sender_mode.optional()?.unwrap_or(2),
            receiver_mode: receiver_mode.optional()?.unwrap_or(0),
            source,
            target,
            initial_delivery_count: count.optional()?.unwrap_or(0),
            message_bytes_max: size.optional()?.filter(|bytes| *bytes > 0),
            desired_capabilities: desired,
            properties,
        })
    }
}

impl<'a> Terminus<'a> {
    pub fn parse(value: Value<'a>) -> Result<Self, Malformed> {
        let [address, durability, _, _, dynamic, _, seventh, filters, default_outcome, outcomes, capabilities] =
            value.fields()?;
        let is_source = value.descriptor() == Some(Descriptor::Source);
        Ok(Self {
            address: address.optional()?.filter(|address: &&[u8]| !address.is_empty()),
            is_dynamic: dynamic.flag()?,
            is_durable: durability.optional::<u32>()?.is_some_and(|durability| durability > 0),
            distribution_mode: if is_source { seventh.optional()? } else { None },
            filters,
            default_outcome,
            outcomes,
            capabilities: if is_source { capabilities } else { seventh },
        })
    }
}

impl<'a> Flow<'a> {
    pub fn parse(value: Value<'a>) -> Result<Self, Malformed> {
        let [next_incoming_id, window, _, _, handle, delivery_count, credit, _, drain, echo, properties] =
            value.fields()?;
        Ok(Self {
            next_incoming_id: next_incoming_id.optional()?.unwrap_or(0),
            incoming_window: window.required()?,
            handle: handle.optional()?,
            delivery_count: delivery_count.optional()?,
            credit: credit.optional()?.unwrap_or(0),
            drain: drain.flag()?,
            echo: echo.flag()?,
            properties,
        })
    }
}

impl<'a> Transfer<'a> {
    #[inline]
    pub fn parse(value: Value<'a>) -> Result<Self, Malformed> {
        let [handle, delivery_id, _, format, settled, more, _, state, _, aborted] = value.fields()?;
        Ok(Self {
            handle: handle.required()?,
            delivery_id: delivery_id.optional()?,
            format: format.optional()?.unwrap_or(0),
            is_settled: settled.flag()?,
            has_more: more.flag()?,
            state: if state.is_null() { State::default() } else { State::parse(state)? },
            is_aborted: aborted.flag()?,
        })
    }
}

impl<'a> Disposition<'a> {
    #[inline]
    pub fn parse(value: Value<'a>) -> Result<Self, Malformed> {
        let [role, first, last, settled, state] = value.fields()?;
        let (first, is_receiver) = (first.required()?, role.required()?);
        let last = last.optional()?.unwrap_or(first);
        Ok(Self { is_receiver, first, last, is_settled: settled.flag()?, state: State::parse(state)? })
    }
}

impl<'a> State<'a> {
    #[inline]
    pub fn parse(value: Value<'a>) -> Result<Self, Malformed> {
        let (transaction, outcome) = match value.descriptor() {
            Some(Descriptor::TransactionalState) => {
                let [id, outcome] = value.fields()?;
                (Some(id.required()?), outcome)
            }
            _ => (None, value),
        };
        let mut annotations = None;
        let outcome = match outcome.descriptor() {
            Some(Descriptor::Accepted) => Some(Outcome::Ack),
            Some(Descriptor::Rejected) => Some(Outcome::Discard),
            Some(Descriptor::Released) => Some(Outcome::Release),
            // As in RabbitMQ, what is undeliverable here is dead-lettered, and not kept for another consumer.
            Some(Descriptor::Modified) => {
                let [failed, undeliverable, added] = outcome.fields()?;
                annotations = Some(added).filter(|added| added.is_map() && added.pairs().next().is_some());
                Some(match (undeliverable.flag()?, failed.flag()?) {
                    (true, _) => Outcome::Discard,
                    (_, true) => Outcome::Fail,
                    _ => Outcome::Release,
                })
            }
            Some(Descriptor::Received) => None,
            None if outcome.is_null() => None,
            _ => return Err(Malformed("delivery state: it is of an unknown type")),
        };
        Ok(Self { transaction, outcome, annotations })
    }
}

impl<'a> Control<'a> {
    /// Parses a message's `amqp-value` section.
    pub fn parse(section: Value<'a>) -> Result<Self, Malformed> {
        let value = section.described();
        match (value.descriptor(), value.fields()) {
            (Some(Descriptor::Declare), Ok([global_id, _])) => {
                Ok(Self::Declare { is_distributed: !global_id.is_null() })
            }
            (Some(Descriptor::Discharge), Ok([id, fail])) => {
                Ok(Self::Discharge { transaction: id.required()?, fails: fail.flag()? })
            }
            _ => Err(Malformed("message to a coordinator: it is neither a declare nor a discharge")),
        }
    }
}

impl Writer<'_> {
    pub fn verdict(&mut self, verdict: Verdict) -> &mut Self {
        match verdict {
            Verdict::Accepted => self.describe(Descriptor::Accepted).list(|_| {}),
            Verdict::Released => self.describe(Descriptor::Released).list(|_| {}),
            Verdict::Rejected(failure) => {
                self.describe(Descriptor::Rejected).list(|fields| _ = fields.failure(failure))
            }
            Verdict::Declared(id) => self.describe(Descriptor::Declared).list(|it| _ = it.binary(&id.to_be_bytes())),
            Verdict::AcquiredIn(id) => {
                self.describe(Descriptor::TransactionalState).list(|fields| _ = fields.binary(&id.to_be_bytes()))
            }
            Verdict::AcceptedIn(id) => self
                .describe(Descriptor::TransactionalState)
                .list(|fields| _ = fields.binary(&id.to_be_bytes()).verdict(Verdict::Accepted)),
        }
    }
}
