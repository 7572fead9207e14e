//! Words a change to a virtual host's topology as the event that RabbitMQ has for it.

use crate::shared::context::{ACTING_USER, Context};
use lockstep_protocol::Name;
use lockstep_protocol::log::Destination;
use lockstep_protocol::machine::{Change, VirtualHost};
use lockstep_protocol::message::Table;

pub(super) fn publish(context: &Context, (virtual_host, state): (&Name, &VirtualHost), change: &Change, user: &Name) {
    let key = match change {
        Change::QueueDeclared(_) => "queue.created",
        Change::QueueDeleted(_) => "queue.deleted",
        Change::ExchangeDeclared { .. } => "exchange.created",
        Change::ExchangeDeleted(_) => "exchange.deleted",
        Change::Bound(_) => "binding.created",
        Change::Unbound(_) => "binding.deleted",
    };
    let user = if user.is_empty() { b"rmq-internal" } else { &**user };
    context.publish_event(virtual_host, key, |headers| describe(state, change, headers.with_string(ACTING_USER, user)));
}

fn describe(state: &VirtualHost, change: &Change, headers: Table) -> Table {
    let declared = |headers: Table, durable, auto_delete, arguments: &Table| {
        headers
            .with_bool("durable", durable)
            .with_bool("auto_delete", auto_delete)
            .with("arguments", arguments.as_value())
    };
    match change {
        Change::QueueDeclared(name) if let Some(queue) = state.queue_info(name).map(|it| it.definition) => {
            let kind = format!("rabbit_{}_queue", Name::from(queue.kind()));
            let headers = headers.with_string("name", &**name).with_string("type", kind);
            declared(
                headers.with_bool("exclusive", queue.exclusive),
                queue.durable,
                queue.auto_delete,
                &queue.arguments,
            )
        }
        Change::ExchangeDeclared { name, kind } if let Some(it) = state.topology().exchange_definition(name) => {
            let headers = headers.with_string("name", &**name).with_string("type", &**kind);
            declared(headers.with_bool("internal", it.internal), it.durable, it.auto_delete, &it.arguments)
        }
        Change::QueueDeclared(name)
        | Change::QueueDeleted(name)
        | Change::ExchangeDeclared { name, .. }
        | Change::ExchangeDeleted(name) => headers.with_string("name", &**name),
        Change::Bound(binding) | Change::Unbound(binding) => {
            let (kind, name) = match &binding.destination {
                Destination::Queue(name) => ("queue", name),
                Destination::Exchange(name) => ("exchange", name),
            };
            let headers = headers.with_string("source_name", &*binding.source).with_string("source_kind", "exchange");
            let headers = headers.with_string("destination_name", &**name).with_string("destination_kind", kind);
            headers.with_string("routing_key", &*binding.key).with("arguments", binding.arguments.as_value())
        }
    }
}
