//! Turns a channel's methods into the broker's requests, and notes the method that is to answer each.

use super::Channel;
use crate::connection::adapter::Broker;
use lockstep_protocol::channel::{Label, Request};
use lockstep_protocol::log::{
    Attachment, Binding, CopyDefinition, Destination, ExchangeDefinition, FeedCommand, Outcome, QueueDefinition, Quota,
    Selector, Taking,
};
use lockstep_protocol::message::{REPLY_QUEUE, Table, Value};
use lockstep_protocol::reading::Reading;
use lockstep_protocol::wire::amqp091::Method;
use lockstep_protocol::{Cause, Fault, Name};

/// A placeholder among the awaited methods, for one that is made from its reply alone.
const FROM_REPLY: Method = Method::BasicGetEmpty;

impl Channel {
    #[inline]
    pub(super) fn take_method(&mut self, method: Method, wire_bytes: usize, broker: &dyn Broker) {
        let label = Label::from(method.id());
        let request = self.request_of(method, broker).unwrap_or_else(Request::Refuse);
        self.assembly.requests.push_labelled(request, label, wire_bytes);
    }

    #[inline]
    fn request_of(&mut self, method: Method, broker: &dyn Broker) -> Result<Request, Fault> {
        let settle = |tag, multiple, outcome| match multiple {
            true => Request::SettleThrough { tag, outcome },
            false => Request::settle(tag, outcome),
        };
        let feed = |command: FeedCommand| Request::Feed(command.into());
        Ok(match method {
            Method::BasicAck { tag, multiple } => settle(tag, multiple, Outcome::Ack),
            Method::BasicNack { tag, multiple, requeue: true } => settle(tag, multiple, Outcome::Requeue),
            Method::BasicNack { tag, multiple, requeue: false } => settle(tag, multiple, Outcome::Discard),
            Method::BasicReject { tag, requeue: true } => settle(tag, false, Outcome::Fail),
            Method::BasicReject { tag, requeue: false } => settle(tag, false, Outcome::Discard),
            Method::BasicRecoverAsync { requeue: true } => Request::Recover,
            Method::FeedEvents { bytes } => Request::CopyEvents(bytes),
            Method::FeedSkip => Request::Skip,
            Method::FeedAck { through } => feed(FeedCommand::Acknowledge(through)),
            Method::FeedFlow { active } => feed(FeedCommand::Flow(active)),
            Method::FeedWatchIds => feed(FeedCommand::WatchIds),
            method => {
                let (request, answer, no_wait) = self.question_of(method, broker)?;
                self.awaited.push_back((!no_wait).then_some(answer));
                request
            }
        })
    }

    /// Returns the request, the method that answers it, and whether the client wants no answer.
    fn question_of(&mut self, method: Method, broker: &dyn Broker) -> Result<(Request, Method, bool), Fault> {
        use Method::*;
        let feed = |command: FeedCommand| Request::Feed(command.into());
        let to_exchange = |source, name, key, arguments| {
            Box::new(Binding { source, destination: Destination::Exchange(name), key, arguments })
        };
        Ok(match method {
            ExchangeDeclare { exchange, passive: true, no_wait, .. } => {
                (Request::CheckExchange(exchange), ExchangeDeclareOk, no_wait)
            }
            ExchangeDeclare { exchange: name, kind, durable, auto_delete, internal, no_wait, arguments, .. } => {
                let definition = ExchangeDefinition { kind, durable, auto_delete, internal, arguments };
                (Request::DeclareExchange { name, definition }, ExchangeDeclareOk, no_wait)
            }
            ExchangeDelete { exchange: name, if_unused, no_wait } => {
                (Request::DeleteExchange { name, if_unused }, ExchangeDeleteOk, no_wait)
            }
            ExchangeBind { destination, source, routing_key, no_wait, arguments } => {
                (Request::Bind(to_exchange(source, destination, routing_key, arguments)), ExchangeBindOk, no_wait)
            }
            ExchangeUnbind { destination, source, routing_key, no_wait, arguments } => {
                (Request::Unbind(to_exchange(source, destination, routing_key, arguments)), ExchangeUnbindOk, no_wait)
            }
            QueueDeclare { queue, passive: true, no_wait, .. } => {
                let name = self.queue_name(queue.without_line_breaks())?;
                (Request::CheckQueue(self.last_queue.insert(name).clone()), FROM_REPLY, no_wait)
            }
            QueueDeclare { queue, durable, exclusive, auto_delete, no_wait, arguments, .. } => {
                let (name, definition) =
                    (queue.without_line_breaks(), QueueDefinition { durable, exclusive, auto_delete, arguments });
                let is_generated = name.is_empty();
                let name = self.last_queue.insert(if is_generated { broker.generate_name("amq.gen-") } else { name });
                (Request::DeclareQueue { name: name.clone(), definition, is_generated }, FROM_REPLY, no_wait)
            }
            QueueBind { queue, exchange, routing_key, no_wait, arguments } => {
                (Request::Bind(self.to_queue(exchange, queue, routing_key, arguments)?), QueueBindOk, no_wait)
            }
            QueueUnbind { queue, exchange, routing_key, arguments } => {
                (Request::Unbind(self.to_queue(exchange, queue, routing_key, arguments)?), QueueUnbindOk, false)
            }
            QueuePurge { queue, no_wait } => {
                (Request::Purge(self.queue_name(queue)?), QueuePurgeOk { messages: 0 }, no_wait)
            }
            QueueDelete { queue, if_unused, if_empty, no_wait } => {
                let name = self.queue_name(queue.without_line_breaks())?;
                (Request::DeleteQueue { name, if_unused, if_empty }, QueueDeleteOk { messages: 0 }, no_wait)
            }

            BasicQos { prefetch_size: size @ 1.., .. } => {
                return Err(Cause::NotImplemented.because(format!("prefetch_size!=0 ({size})")));
            }
            BasicQos { prefetch_count: count, global: is_shared, .. } => {
                (Request::Prefetch { count, is_shared, resizes_consumers: self.resizes_consumers }, BasicQosOk, false)
            }
            BasicConsume { queue, consumer_tag: tag, no_ack, exclusive, no_wait, arguments, .. } => {
                let consumer = if tag.is_empty() { broker.generate_name("amq.ctag-") } else { tag };
                let (queue, answer) = (self.queue_name(queue)?, BasicConsumeOk { consumer_tag: consumer.clone() });
                let (priority, reading) = if *queue == *REPLY_QUEUE { (0, None) } else { options(&queue, &arguments)? };
                let (selector, has_allowance) = (Selector::of_consumer(arguments.view())?, false);
                let request = Request::Subscribe {
                    queue,
                    consumer,
                    no_ack,
                    exclusive,
                    priority,
                    has_allowance,
                    reading,
                    selector,
                };
                (request, answer, no_wait)
            }
            BasicCancel { consumer_tag, no_wait } => {
                (Request::Cancel(consumer_tag.clone()), BasicCancelOk { consumer_tag }, no_wait)
            }
            BasicGet { queue, no_ack } => {
                (Request::Get { queue: self.queue_name(queue)?, no_ack }, BasicGetEmpty, false)
            }
            BasicRecover { requeue: true } => {
                self.assembly.requests.push(Request::Recover);
                (Request::Flush, BasicRecoverOk, false)
            }
            BasicRecover { .. } | BasicRecoverAsync { .. } => {
                return Err(Cause::NotImplemented.because("requeue=false"));
            }
            ConfirmSelect { no_wait } => (Request::SelectConfirms, ConfirmSelectOk, no_wait),
            TxSelect => (Request::SelectTransactions, TxSelectOk, false),
            TxCommit => (Request::Commit, TxCommitOk, false),
            TxRollback => (Request::RollBack, TxRollbackOk, false),
            ChannelFlow { active: true } => (Request::Flush, ChannelFlowOk { active: true }, false),
            ChannelFlow { active: false } => return Err(Cause::NotImplemented.because("active=false")),
            AccessRequest { .. } => (Request::Flush, AccessRequestOk { ticket: 1 }, false),

            FeedAttach { queue, feed: name, window, takes, flowing, priority, quota, revision } => {
                let ((consumer, feed_id), quota) = (Default::default(), Quota::from_wire(quota));
                let taking = takes.then_some(Taking { consumer, priority, is_flowing: flowing, quota, revision });
                let attachment = Attachment { queue, feed: name, feed_id, window, taking };
                (feed(FeedCommand::Attach(attachment)), FROM_REPLY, false)
            }
            FeedResume { feed_id, acknowledged } => {
                (feed(FeedCommand::Resume { feed_id, acknowledged }), FROM_REPLY, false)
            }
            FeedResumeCopy { feed_id, acknowledged, queue, component, parameter, origin } => {
                let copy = CopyDefinition { queue, owner: (component, parameter), origin };
                (feed(FeedCommand::ResumeCopy { feed_id, acknowledged, copy }), FROM_REPLY, false)
            }
            FeedCount => (feed(FeedCommand::Count), FROM_REPLY, false),
            FeedRelease => (feed(FeedCommand::Release), FeedReleaseOk, false),
            other => return Err(Cause::CommandInvalid.because(format!("a client cannot send '{}'", other.name()))),
        })
    }

    fn queue_name(&self, name: Name) -> Result<Name, Fault> {
        let named = Some(name).filter(|name| !name.is_empty()).or_else(|| self.last_queue.clone());
        named.ok_or_else(|| Cause::NotFound.because("no previously declared queue"))
    }

    /// Makes a binding to a queue. If the queue and the key are both empty, both are the last declared queue's name.
    fn to_queue(&self, source: Name, queue: Name, key: Name, arguments: Table) -> Result<Box<Binding>, Fault> {
        let queue = queue.without_line_breaks();
        let key = if queue.is_empty() { self.queue_name(key)? } else { key };
        Ok(Box::new(Binding { source, destination: Destination::Queue(self.queue_name(queue)?), key, arguments }))
    }
}

/// Returns a consumer's priority, and how it wants a stream read.
fn options(queue: &Name, arguments: &Table) -> Result<(i64, Option<Box<Reading>>), Fault> {
    let invalid =
        |name, cause| Cause::PreconditionFailed.because(format!("invalid arg '{name}' for queue '{queue}': {cause}"));
    let reading = Reading::of(arguments.view()).map_err(|(name, cause)| invalid(name, cause))?;
    let integer = |value: Value| {
        value.as_integer().ok_or_else(|| invalid("x-priority", format!("expected an integer, got {value}")))
    };
    Ok((arguments.get("x-priority").map_or(Ok(0), integer)?, reading.map(Box::new)))
}
