//! Routes for exchanges.

use super::call::{Call, Host, aside, done, saved};
use super::fields::Fields;
use super::json::joined;
use super::{Problem, Reply, json};
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::ExchangeDefinition;
use lockstep_protocol::machine::{Subject, VirtualHost};
use lockstep_protocol::message::Table;
use serde_json::{Value, json};

pub(super) async fn list(call: Call) -> Reply {
    let states = call.states(Subject::Exchanges).await?;
    aside(move || {
        let default = Name::default();
        call.list(states.iter().flat_map(|(host, state)| {
            let names = [&default].into_iter().chain(state.topology().exchanges().map(|(name, _)| name));
            names.filter_map(|name| describe(host, state, name))
        }))
    })
    .await
}

pub(super) async fn get(call: Call) -> Reply {
    call.one(find(&call, &call.host().await?).await?)
}

pub(super) async fn put(call: Call, body: Fields) -> Reply {
    let (host, definition) = (call.host().await?, parse(&body)?);
    let (name, existed) = (call.exchange("name"), find(&call, &host).await.is_ok());
    call.perform(host, Request::DeclareExchange { name, definition }).await.and(saved(existed))
}

pub(super) async fn delete(call: Call) -> Reply {
    let (host, exchange, if_unused) = (call.host().await?, call.exchange("name"), call.flag("if-unused"));
    find(&call, &host).await?;
    call.perform(host, Request::DeleteExchange { name: exchange, if_unused }).await.and(done())
}

/// Describes the exchange that the path names.
pub(super) async fn find(call: &Call, host: &Host) -> Reply<Value> {
    let name = call.exchange("name");
    let state = call.api.state(host.group, Subject::Exchange(name.clone())).await?;
    describe(host, &state, &name).ok_or_else(|| Problem::missing(format!("no exchange '{name}'")))
}

pub(super) fn parse(fields: &Fields) -> Reply<ExchangeDefinition> {
    let flag = |key| fields.flag(key).map(Option::unwrap_or_default);
    Ok(ExchangeDefinition {
        kind: fields.short("type")?.unwrap_or("direct".into()),
        durable: flag("durable")?,
        auto_delete: flag("auto_delete")?,
        internal: flag("internal")?,
        arguments: fields.arguments("arguments")?,
    })
}

/// Returns the exchange as a definitions file has it.
pub(super) fn declared(name: &Name, definition: &ExchangeDefinition) -> Value {
    json!({
        "name": name.to_text(),
        "type": definition.kind.to_text(),
        "durable": definition.durable,
        "auto_delete": definition.auto_delete,
        "internal": definition.internal,
        "arguments": json::of_arguments(definition.arguments.view()),
    })
}

fn describe(host: &Host, state: &VirtualHost, name: &Name) -> Option<Value> {
    let (kind, arguments) = ("direct".into(), Table::default());
    let default = ExchangeDefinition { kind, durable: true, auto_delete: false, internal: false, arguments };
    let (definition, policy) = match name.is_empty() {
        true => (&default, None),
        false => (
            state.topology().exchange_definition(name)?,
            state.topology().policy_of_exchange(name).map(|(name, _)| name.to_text()),
        ),
    };
    Some(joined(
        declared(name, definition),
        json!({ "vhost": host.name.to_text(), "policy": policy, "messages_delayed": state.topology().delayed_in(name) }),
    ))
}
