//! Routes for exchanges.

use super::call::{Call, Host, blocking, done, saved_but};
use super::history::Scope;
use super::json::joined;
use super::listing::Lazy;
use super::queues::idle_arguments;
use super::rates::key;
use super::statistics::{self, Kind, Statistics};
use super::{Problem, Reply, json};
use crate::input::{Flag, Object, Short};
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::ExchangeDefinition;
use lockstep_protocol::machine::{BUILT_IN_EXCHANGE_TYPES, LATER_EXCHANGE_TYPES, Routed, Subject, VirtualHost};
use lockstep_protocol::message::Table;
use lockstep_protocol::{GroupId, Name};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The arguments that some built-in type of exchange reads.
const ARGUMENTS: [&str; 7] = [
    "alternate-exchange",
    "x-delayed-type",
    "hash-header",
    "hash-property",
    "x-recent-history-length",
    "x-super-stream",
    "x-max-hops",
];

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct ExchangeKeys {
    r#type: Option<Short>,
    durable: Flag,
    auto_delete: Flag,
    internal: Flag,
    arguments: Object,
}

/// What each node's clients have published, by exchange.
pub(super) struct Published(BTreeMap<(GroupId, Name), Vec<(Scope, Routed)>>);

impl Published {
    pub async fn gather(call: &Call) -> Self {
        let mut all = Self(BTreeMap::new());
        for (node, rows) in call.api.operator.routed().await {
            for (group, name, routed) in rows.into_iter().flatten() {
                all.0.entry((group, name)).or_default().push((Scope::Exchanges(key(&node)), routed));
            }
        }
        all
    }

    /// Returns no figures for an exchange that has had no publish, as in RabbitMQ.
    pub fn describe(&self, call: &Call, group: GroupId, name: &Name) -> Value {
        let of_node =
            |&(scope, routed): &_| call.statistics((scope, key((group.0, &**name))), &statistics::of_exchange(routed));
        let sum =
            self.0.get(&(group, name.clone())).and_then(|nodes| nodes.iter().map(of_node).reduce(Statistics::plus));
        json!({ "message_stats": sum.map(|sum| sum.describe(Kind::Messages)) })
    }
}

pub(super) async fn list(call: Call) -> Reply {
    let (states, published) = (call.states(Subject::Exchanges).await?, Published::gather(&call).await);
    blocking(move || {
        let (call, published, default) = (&call, &published, Name::default());
        call.list(states.iter().flat_map(|(host, state)| {
            let names = [&default].into_iter().chain(state.topology().exchanges().map(|(name, _)| name));
            names.map(move |name| {
                let fields = move || describe(host, state, name).unwrap_or_default();
                Lazy(name.to_text(), move || joined(fields(), published.describe(call, host.group, name)))
            })
        }))
    })
    .await
}

pub(super) async fn get(call: Call) -> Reply {
    let host = call.host().await?;
    let (fields, published) = (find(&call, &host).await?, Published::gather(&call).await);
    call.one(joined(fields, published.describe(&call, host.group, &call.exchange("name"))))
}

pub(super) async fn put(call: Call, body: Object) -> Reply {
    let (host, definition) = (call.host().await?, parse(&body)?);
    let (name, existed) = (call.exchange("name"), find(&call, &host).await.is_ok());
    let is_plugins =
        !BUILT_IN_EXCHANGE_TYPES.iter().chain(&LATER_EXCHANGE_TYPES).any(|it| it.as_bytes() == &*definition.kind);
    let idle =
        if is_plugins { Vec::new() } else { idle_arguments(&call, &definition.arguments, || ARGUMENTS.into_iter())? };
    call.perform(host, Request::DeclareExchange { name, definition }).await.and(saved_but(existed, idle))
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
