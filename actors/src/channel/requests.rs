//! From a client's methods to commands.

use super::{Awaited, Channel, Reply};
use lockstep_protocol::amqp091::{Method, MethodId, Table};
use lockstep_protocol::log::{Binding, ChannelCommand, Destination, ExchangeDefinition, Outcome, QueueDefinition};
use lockstep_protocol::{Code, Epoch, Fault, Name};
use std::sync::atomic::Ordering;

/// What a method comes to, unless it has no reply at all.
pub(super) enum Request {
    Command(ChannelCommand, Reply),
    /// The command has been submitted already.
    Submitted(Reply),
    Local(Method),
}

impl Channel {
    pub(super) fn request(&mut self, method: Method) -> Result<(), Fault> {
        let id = method.id();
        let (request, no_wait) = match method {
            Method::BasicAck { tag, multiple } => return self.settle(tag, multiple, Outcome::Ack),
            Method::BasicNack { tag, multiple, requeue } => return self.settle(tag, multiple, refusal(requeue)),
            Method::BasicReject { tag, requeue: true } => return self.settle(tag, false, Outcome::Fail),
            Method::BasicReject { tag, requeue: false } => return self.settle(tag, false, Outcome::Discard),
            Method::BasicRecoverAsync { requeue } => return self.recover(requeue),
            method if matches!(id, MethodId(40 | 50, _)) => self.topology_request(without_line_breaks(method))?,
            method if id.0 == MethodId::LINK_EVENTS.0 => match self.link_request(method)? {
                Some(request) => (request, false),
                None => return Ok(()),
            },
            method => self.messaging_request(method)?,
        };
        let reply = match request {
            Request::Command(command, reply) => {
                self.submission.question(self.screened(command)?);
                reply
            }
            Request::Submitted(reply) => reply,
            // The reply must not come before the failure of a publish that preceded it.
            Request::Local(method) if self.submission.has_unanswered() => {
                self.submission.question(ChannelCommand::Barrier);
                Reply::Fixed(method)
            }
            Request::Local(method) => Reply::Local(method),
        };
        self.awaiting.push_back(Awaited { method: id, reply, no_wait });
        self.release_local_replies();
        Ok(())
    }

    /// Gives the request, and whether the client wants no reply.
    fn topology_request(&mut self, method: Method) -> Result<(Request, bool), Fault> {
        use ChannelCommand::*;
        let (command, reply, no_wait) = match method {
            Method::ExchangeDeclare { exchange, passive: true, no_wait, .. } => {
                (CheckExchange(exchange), Reply::Fixed(Method::ExchangeDeclareOk), no_wait)
            }
            Method::ExchangeDeclare {
                exchange: name,
                kind,
                durable,
                auto_delete,
                internal,
                no_wait,
                arguments,
                ..
            } => {
                let has_plugin = self.client.context.plugins.exchange_type(&kind).is_some();
                let definition = ExchangeDefinition { kind, durable, auto_delete, internal, arguments };
                (DeclareExchange { name, definition, has_plugin }, Reply::Fixed(Method::ExchangeDeclareOk), no_wait)
            }
            Method::ExchangeDelete { exchange: name, if_unused, no_wait } => {
                (DeleteExchange { name, if_unused }, Reply::Fixed(Method::ExchangeDeleteOk), no_wait)
            }
            Method::ExchangeBind { destination, source, routing_key, no_wait, arguments } => {
                let binding = binding(source, Destination::Exchange(destination), routing_key, arguments);
                (Bind(binding), Reply::Fixed(Method::ExchangeBindOk), no_wait)
            }
            Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments } => {
                let binding = binding(source, Destination::Exchange(destination), routing_key, arguments);
                (Unbind(binding), Reply::Fixed(Method::ExchangeUnbindOk), no_wait)
            }
            #[cfg(feature = "next-version")]
            Method::QueueDeclare { ref queue, passive: true, no_wait, .. }
                if let Some(name) = queue.strip_prefix(b"volume-of:")
                    && self.client.context.settings.machine_version >= 3 =>
            {
                (CheckVolume(name.into()), Reply::QueueDeclared, no_wait)
            }
            Method::QueueDeclare { queue, passive: true, no_wait, .. } => {
                let name = self.queue_name(queue)?;
                (CheckQueue(self.last_queue.insert(name).clone()), Reply::QueueDeclared, no_wait)
            }
            Method::QueueDeclare { queue, durable, exclusive, auto_delete, no_wait, arguments, .. } => {
                let generated = queue.is_empty();
                let name =
                    self.last_queue.insert(if generated { self.generate_name("amq.gen-") } else { queue }).clone();
                self.client.has_exclusive_queues.fetch_or(exclusive, Ordering::Relaxed);
                let definition = QueueDefinition { durable, exclusive, auto_delete, arguments };
                (self.queue_declaration(name, definition, generated), Reply::QueueDeclared, no_wait)
            }
            Method::QueueBind { queue, exchange: source, routing_key, no_wait, arguments } => {
                let (queue, key) = self.queue_and_key(queue, routing_key)?;
                (
                    Bind(binding(source, Destination::Queue(queue), key, arguments)),
                    Reply::Fixed(Method::QueueBindOk),
                    no_wait,
                )
            }
            Method::QueueUnbind { queue, exchange: source, routing_key, arguments } => {
                let (queue, key) = self.queue_and_key(queue, routing_key)?;
                (
                    Unbind(binding(source, Destination::Queue(queue), key, arguments)),
                    Reply::Fixed(Method::QueueUnbindOk),
                    false,
                )
            }
            Method::QueuePurge { queue, no_wait } => (Purge(self.queue_name(queue)?), Reply::QueuePurged, no_wait),
            Method::QueueDelete { queue, if_unused, if_empty, no_wait } => {
                (DeleteQueue { name: self.queue_name(queue)?, if_unused, if_empty }, Reply::QueueDeleted, no_wait)
            }
            other => return Err(unexpected(&other)),
        };
        Ok((Request::Command(command, reply), no_wait))
    }

    fn messaging_request(&mut self, method: Method) -> Result<(Request, bool), Fault> {
        let request = match method {
            Method::BasicConsume { queue, consumer_tag, no_ack, exclusive, no_wait, arguments, .. } => {
                return Ok((
                    self.consume(self.queue_name(queue)?, consumer_tag, no_ack, exclusive, &arguments)?,
                    no_wait,
                ));
            }
            Method::BasicCancel { consumer_tag, no_wait } => return Ok((self.cancel(consumer_tag), no_wait)),
            Method::ConfirmSelect { no_wait } => return Ok((self.select_confirms()?, no_wait)),
            Method::BasicQos { prefetch_size, prefetch_count, global } => {
                self.qos(prefetch_size, prefetch_count, global)?
            }
            Method::BasicGet { queue, no_ack } => {
                self.is_known_to_machine = true;
                let get = ChannelCommand::Get { queue: self.queue_name(queue)?, epoch: self.mint_epoch(), no_ack };
                Request::Command(get, Reply::Got { no_ack })
            }
            Method::BasicRecover { requeue } => {
                self.recover(requeue).map(|()| Request::Local(Method::BasicRecoverOk))?
            }
            Method::TxSelect => self.select_transactions()?,
            Method::TxCommit => self.commit()?,
            Method::TxRollback => self.roll_back()?,
            Method::ChannelFlow { active: true } => Request::Local(Method::ChannelFlowOk { active: true }),
            Method::ChannelFlow { active: false } => return Err(Code::NotImplemented.because("active=false")),
            Method::AccessRequest { .. } => Request::Local(Method::AccessRequestOk { ticket: 1 }),
            other => return Err(unexpected(&other)),
        };
        Ok((request, false))
    }

    fn queue_name(&self, name: Name) -> Result<Name, Fault> {
        match name.is_empty() {
            true => self.last_queue.clone().ok_or_else(|| Code::NotFound.because("no previously declared queue")),
            false => Ok(name),
        }
    }

    /// If both are empty, both are the last declared queue's name.
    fn queue_and_key(&self, queue: Name, key: Name) -> Result<(Name, Name), Fault> {
        let are_empty = queue.is_empty() && key.is_empty();
        let queue = self.queue_name(queue)?;
        Ok((queue.clone(), if are_empty { queue } else { key }))
    }

    pub(super) fn mint_epoch(&self) -> Epoch {
        Epoch(self.client.context.platform.uuid())
    }

    pub(super) fn generate_name(&self, prefix: &str) -> Name {
        const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
        let suffix = self.client.context.platform.random::<22>().map(|byte| ALPHABET[usize::from(byte % 64)]);
        Name::from(&[prefix.as_bytes(), &suffix].concat()[..])
    }
}

fn binding(source: Name, destination: Destination, key: Name, arguments: Table) -> Box<Binding> {
    Box::new(Binding { source, destination, key, arguments })
}

/// RabbitMQ takes them out of the names in these methods, which forgives a name that was read from a file.
fn without_line_breaks(mut method: Method) -> Method {
    let names = match &mut method {
        Method::ExchangeDeclare { exchange: name, .. }
        | Method::ExchangeDelete { exchange: name, .. }
        | Method::QueueDeclare { queue: name, .. }
        | Method::QueueDelete { queue: name, .. } => [Some(name), None],
        Method::QueueBind { queue: one, exchange: other, .. }
        | Method::QueueUnbind { queue: one, exchange: other, .. }
        | Method::ExchangeBind { source: one, destination: other, .. }
        | Method::ExchangeUnbind { source: one, destination: other, .. } => [Some(one), Some(other)],
        _ => [None, None],
    };
    for name in names.into_iter().flatten() {
        *name = name.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect::<Vec<_>>()[..].into();
    }
    method
}

fn refusal(requeue: bool) -> Outcome {
    if requeue { Outcome::Requeue } else { Outcome::Discard }
}

pub(super) fn unexpected(method: &Method) -> Fault {
    Code::CommandInvalid.because(format!("a client cannot send '{}'", method.name()))
}
