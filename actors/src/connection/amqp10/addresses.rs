//! What an address calls for, whether a link names it or a message does.

use super::Shared;
use super::requests::Awaited;
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{Binding, Destination, QueueDefinition};
use lockstep_protocol::message::Table;
use lockstep_protocol::topic::TOPIC_EXCHANGE;
use lockstep_protocol::wire::amqp10::{Address, Condition, Failure};

pub(super) const VOLATILE_QUEUE: &str = "rabbitmq:volatile-queue";

/// Declares the queue of a bare address, as RabbitMQ and Artemis do. A conflict or a lack of rights is ignored.
/// Returns the request that binds it, if the address names a topic too.
pub(super) fn declare_if_bare(address: &Address, shared: &mut Shared) -> Option<Request> {
    let definition = address.is_bare.then(|| QueueDefinition { durable: true, ..QueueDefinition::default() })?;
    shared.requests.ask(Request::declare_queue(address.key.clone(), definition), Awaited::Nothing);
    Some(Request::Bind(to_topic(address.key.clone(), address.topic.clone()?, Table::default())))
}

pub(super) fn to_topic(queue: Name, key: Name, arguments: Table) -> Box<Binding> {
    Binding { source: TOPIC_EXCHANGE.into(), destination: Destination::Queue(queue), key, arguments }.into()
}

pub(super) fn no_pseudo_queue() -> Failure {
    let cause = format!("direct replies come to a dynamic source with the capability '{VOLATILE_QUEUE}'");
    Condition::INVALID_FIELD.because(cause)
}
