//! Routes for bindings. Each queue's binding to the default exchange is listed too, though it is not stored.

use super::call::{Call, Host, blocking, done};
use super::json::joined;
use super::listing::Row;
use super::{Problem, Reply, exchanges, json, queues};
use crate::input::{Object, Short};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{Binding, Destination};
use lockstep_protocol::machine::{Subject, VirtualHost};
use lockstep_protocol::message::Table;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};
use std::borrow::Cow;
use std::collections::BTreeMap;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct BindingKeys {
    routing_key: Short,
    arguments: Object,
}

struct Listed<'a>(&'a Host, Binding);

pub(super) async fn list(call: Call) -> Reply {
    let states = call.states(Subject::Everything).await?;
    blocking(move || {
        call.list(states.iter().flat_map(|(host, state)| {
            state.queue_names().map(implicit).chain(all(state)).map(move |it| Listed(host, it))
        }))
    })
    .await
}

pub(super) async fn of_queue(call: Call) -> Reply {
    let host = call.host().await?;
    queues::find(&call, &host).await?;
    let bindings = to(&call, &host, Destination::Queue(call.name("name"))).await?;
    blocking(move || call.list(bindings.into_iter().map(|binding| Listed(&host, binding)))).await
}

pub(super) async fn of_exchange(call: Call) -> Reply {
    let (host, name) = (call.host().await?, call.exchange("name"));
    exchanges::find(&call, &host).await?;
    let bindings = match call.part("end") {
        Some("source") if name.is_empty() => {
            let state = call.api.state(host.group, Subject::Queues).await?;
            blocking(move || state.queue_names().map(implicit).collect()).await
        }
        Some("source") => {
            let state = call.api.state(host.group, Subject::BindingsFrom(name.clone())).await?;
            blocking(move || state.bindings_from(&name).collect()).await
        }
        Some("destination") => to(&call, &host, Destination::Exchange(name)).await?,
        _ => return Err(Problem::missing("an exchange's bindings are under 'source' and 'destination'")),
    };
    blocking(move || call.list(bindings.into_iter().map(|binding| Listed(&host, binding)))).await
}

pub(super) async fn between(call: Call) -> Reply {
    let host = call.host().await?;
    call.list(named(&call, &host).await?.into_iter().map(|binding| Listed(&host, binding)))
}

pub(super) async fn get(call: Call) -> Reply {
    let host = call.host().await?;
    call.one(Listed(&host, find(&call, &host).await?).describe())
}

pub(super) async fn post(call: Call, body: Object) -> Reply {
    let binding = parse(&body, call.exchange("source"), destination(&call)?)?;
    let (Destination::Queue(name) | Destination::Exchange(name)) = &binding.destination;
    let location = format!("{}/{}", escape(name), escape(properties_key(&binding).as_bytes()));
    call.perform(call.host().await?, Request::Bind(binding.into())).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, location)]).into_response())
}

pub(super) async fn delete(call: Call) -> Reply {
    let host = call.host().await?;
    let binding = find(&call, &host).await?;
    call.perform(host, Request::Unbind(binding.into())).await.and(done())
}

pub(super) fn parse(fields: &Object, source: Name, destination: Destination) -> Reply<Binding> {
    let BindingKeys { routing_key: Short(key), arguments } = fields.read()?;
    Ok(Binding { source, destination, key, arguments: arguments.into_arguments()?.sorted() })
}

/// Returns the binding as a definitions file has it.
pub(super) fn declared(binding: &Binding) -> Value {
    let (kind, destination) = match &binding.destination {
        Destination::Queue(name) => ("queue", name),
        Destination::Exchange(name) => ("exchange", name),
    };
    json!({
        "source": binding.source.to_text(),
        "destination": destination.to_text(),
        "destination_type": kind,
        "routing_key": binding.key.to_text(),
        "arguments": json::of_arguments(binding.arguments.view()),
    })
}

/// Returns the stored bindings, which leaves out those to the default exchange.
pub(super) fn all(state: &VirtualHost) -> impl Iterator<Item = Binding> {
    state.topology().exchanges().flat_map(|(name, _)| state.bindings_from(name))
}

fn implicit(queue: &Name) -> Binding {
    let destination = Destination::Queue(queue.clone());
    Binding { source: Name::default(), destination, key: queue.clone(), arguments: Table::default() }
}

fn destination(call: &Call) -> Reply<Destination> {
    match call.part("kind") {
        Some("q") => Ok(Destination::Queue(call.name("destination"))),
        Some("e") => Ok(Destination::Exchange(call.exchange("destination"))),
        _ => Err(Problem::missing("a binding leads to 'q' or to 'e'")),
    }
}

async fn to(call: &Call, host: &Host, destination: Destination) -> Reply<Vec<Binding>> {
    let state = call.api.state(host.group, Subject::BindingsTo(destination.clone())).await?;
    let read = move || {
        let own = match &destination {
            Destination::Queue(name) => state.queue_info(name).map(|_| implicit(name)),
            Destination::Exchange(_) => None,
        };
        own.into_iter().chain(state.bindings_to(&destination)).collect()
    };
    Ok(blocking(read).await)
}

/// Returns the bindings between the source and the destination in the path.
async fn named(call: &Call, host: &Host) -> Reply<Vec<Binding>> {
    let (source, mut bindings) = (call.exchange("source"), to(call, host, destination(call)?).await?);
    bindings.retain(|binding| binding.source == source);
    Ok(bindings)
}

async fn find(call: &Call, host: &Host) -> Reply<Binding> {
    let (wanted, bindings) = (call.part("properties_key").unwrap_or_default(), named(call, host).await?);
    // Some tools send the routing key in place of the properties key.
    let is_plainly =
        |binding: &&Binding| binding.key == Name::from_text(wanted) && binding.arguments == Table::default();
    let found = bindings.iter().find(|binding| properties_key(binding) == wanted).or(bindings.iter().find(is_plainly));
    found.cloned().ok_or_else(|| Problem::missing("there is no such binding"))
}

/// Returns the key that tells apart the bindings between one source and one destination.
fn properties_key(Binding { key, arguments, .. }: &Binding) -> String {
    match (escape(key).replace("%20", "+"), arguments.view().as_bytes()) {
        (key, []) if key.is_empty() => "~".into(),
        (key, []) => key,
        (key, arguments) => format!("{key}~{:08x}", crc32fast::hash(arguments)),
    }
}

fn escape(name: &[u8]) -> String {
    percent_encode(name, ESCAPED).to_string()
}

impl Row for Listed<'_> {
    fn name(&self) -> Cow<'_, str> {
        let (Destination::Queue(name) | Destination::Exchange(name)) = &self.1.destination;
        name.to_text().into()
    }

    fn describe(&self) -> Value {
        joined(declared(&self.1), json!({ "vhost": self.0.name.to_text(), "properties_key": properties_key(&self.1) }))
    }
}

/// The stored bindings that have arguments, by their JSON. That loses a number's width, so several may be alike in it.
pub(super) fn by_json(state: &VirtualHost) -> BTreeMap<String, Vec<Binding>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for binding in all(state).filter(|binding| binding.arguments != Table::default()) {
        found.entry(declared(&binding).to_string()).or_default().push(binding);
    }
    found
}
