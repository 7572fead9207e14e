//! Routes for exchanges.

use super::call::{Call, Host, blocking, done, saved};
use super::json::joined;
use super::{Problem, Reply, json};
use crate::input::{Flag, Object, Short};
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::ExchangeDefinition;
use lockstep_protocol::machine::{Subject, VirtualHost};
use lockstep_protocol::message::Table;
use serde_json::{Value, json};

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct ExchangeKeys {
    r#type: Option<Short>,
    durable: Flag,
    auto_delete: Flag,
    internal: Flag,
    arguments: Object,
}

pub(super) async fn list(call: Call) -> Reply {
    let states = call.states(Subject::Exchanges).await?;
    blocking(move || {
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

pub(super) async fn put(call: Call, body: Object) -> Reply {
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

pub(super) fn parse(fields: &Object) -> Reply<ExchangeDefinition> {
    let keys: ExchangeKeys = fields.read()?;
    Ok(ExchangeDefinition {
        kind: keys.r#type.map_or("direct".into(), |kind| kind.0),
        durable: keys.durable.0,
        auto_delete: keys.auto_delete.0,
        internal: keys.internal.0,
        arguments: keys.arguments.into_arguments()?,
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
    let topology = state.topology();
    let (definition, policy) = match name.is_empty() {
        true => (&default, None),
        false => (topology.exchange_definition(name)?, topology.policy_of_exchange(name).map(|it| it.0.to_text())),
    };
    let more = json!({ "vhost": host.name.to_text(), "policy": policy, "messages_delayed": topology.delayed_in(name) });
    Some(joined(declared(name, definition), more))
}
