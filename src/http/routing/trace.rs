//! Where a message would go and why, without publishing it.

use super::{end, exchange, keys};
use crate::http::call::{Call, blocking};
use crate::http::{Problem, Reply, exchanges, messages};
use crate::input::{Object, Short};
use lockstep_protocol::log::Destination;
use lockstep_protocol::machine::{Hop, Subject, VirtualHost};
use lockstep_protocol::message::{Message, Past};
use lockstep_protocol::{Name, NodeId};
use serde_json::{Value, json};
use std::collections::{BTreeSet, VecDeque};

/// The most steps that are described. The queues are all counted.
const STEPS_MAX: usize = 200;

pub(in crate::http) async fn trace(call: Call, body: Object) -> Reply {
    let (host, first) = (call.host().await?, call.exchange("name"));
    if exchanges::find(&call, &host).await?["internal"] == true {
        return Err(Problem::invalid(format!("exchange '{first}' is internal, so no client can publish to it")));
    }
    let Short(routing_key) = body.get("routing_key")?.unwrap_or_default();
    let properties = messages::parse_properties(&body.get("properties")?.unwrap_or_default())?;
    let (state, node) = (call.api.state(host.group, Subject::Everything).await?, call.api.operator.id());
    let walk = move || {
        let (exchange, routing_key, properties) = (&first, &routing_key, &properties);
        walk(&state, &Message { original: None, past: Past::None, exchange, routing_key, properties, body: &[] }, node)
    };
    call.one(blocking(walk).await)
}

fn walk(state: &VirtualHost, message: &Message, node: NodeId) -> Value {
    let (mut pending, mut passed) = (VecDeque::from([Name::from(message.exchange)]), BTreeSet::new());
    let (mut steps, mut queues) = (Vec::new(), BTreeSet::new());
    while let Some(name) = pending.pop_front() {
        if !passed.insert(name.clone()) {
            continue;
        }
        let is_plugins = state.topology().is_plugin_type(&name);
        let hops = if is_plugins { Vec::new() } else { state.hops(&name, message, (node, steps.len() as u64)) };
        let from = end(&exchange(&name));
        steps.extend(hops.is_empty().then(|| json!({ "from": from, "why": why_not(state, &name) })));
        for hop in hops {
            if steps.len() < STEPS_MAX {
                let matching = state
                    .bindings_to(&hop.destination)
                    .filter(|it| it.source == name && state.topology().would_follow(it, message));
                steps.push(json!({ "from": from, "to": end(&hop.destination), "why": why(state, &name, &hop), "bindings": keys(matching) }));
            }
            match hop.destination {
                Destination::Queue(queue) => _ = queues.insert(queue),
                Destination::Exchange(next) => pending.push_back(next),
            }
        }
    }
    json!({ "queue_count": queues.len(), "queues": Value::from_iter(queues.iter().take(STEPS_MAX).map(Name::to_text)), "steps": steps })
}

fn why(state: &VirtualHost, name: &Name, hop: &Hop) -> &'static str {
    match state.topology().exchange_definition(name).map(|it| &*it.kind) {
        _ if hop.is_alternate => "No binding matches, so the alternate exchange takes the message.",
        None => "The default exchange routes to the queue that has the key as its name.",
        Some(b"direct") => "A binding has the same key.",
        Some(b"topic") => "A binding's pattern matches the key.",
        Some(b"headers") => "A binding's arguments match the headers.",
        Some(b"x-consistent-hash" | b"x-modulus-hash") => "The message's hash picks this binding.",
        Some(b"x-random" | b"x-local-random") => {
            "One binding is picked at random, so the next message may go elsewhere."
        }
        Some(b"x-delayed-message") => "A binding matches, once any delay has passed.",
        Some(_) => "The exchange passes every message to every binding.",
    }
}

fn why_not(state: &VirtualHost, name: &Name) -> &'static str {
    match state.topology().exchange_definition(name) {
        None if name.is_empty() => "No queue has the key as its name.",
        None => "The exchange does not exist.",
        Some(_) if state.topology().is_plugin_type(name) => {
            "A plugin chooses from here on, and it is asked only about real messages."
        }
        Some(_) if state.bindings_from(name).next().is_none() => {
            "The exchange has no bindings, and no alternate exchange."
        }
        Some(_) => "No binding matches, and there is no alternate exchange.",
    }
}
