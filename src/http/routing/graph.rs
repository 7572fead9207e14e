//! The exchanges, queues and links from which messages can come to one of them, and to which they can go from it.

use super::{end, exchange, keys};
use crate::http::call::{Call, Host, blocking};
use crate::http::exchanges::Published;
use crate::http::history::Scope;
use crate::http::json::joined;
use crate::http::statistics::{self, Kind};
use crate::http::{Reply, exchanges, links, queues};
use lockstep_protocol::Name;
use lockstep_protocol::log::{Binding, Destination};
use lockstep_protocol::machine::{Subject, VirtualHost};
use serde_json::{Value, json};
use std::collections::VecDeque;

/// A picture of more than this cannot be read.
const NODES_MAX: usize = 40;
/// The most bindings of one exchange or queue that are looked at.
const BINDINGS_READ_MAX: usize = 1000;

#[derive(Clone, PartialEq)]
enum Node {
    Own(Destination),
    /// A link, by its place in the list.
    Link(usize),
}

#[derive(Clone, PartialEq)]
struct Edge {
    from: Node,
    to: Node,
    kind: &'static str,
    bindings: Vec<Binding>,
}

pub(in crate::http) async fn around_queue(call: Call) -> Reply {
    let host = call.host().await?;
    queues::find(&call, &host).await?;
    let centre = Destination::Queue(call.name("name"));
    around(call, host, centre).await
}

pub(in crate::http) async fn around_exchange(call: Call) -> Reply {
    let host = call.host().await?;
    exchanges::find(&call, &host).await?;
    let centre = Destination::Exchange(call.exchange("name"));
    around(call, host, centre).await
}

async fn around(call: Call, host: Host, centre: Destination) -> Reply {
    let (state, published) = (call.api.state(host.group, Subject::Everything).await?, Published::gather(&call).await);
    // A caller who may not list the links gets the graph without them.
    let links = links::visible(&call).await.unwrap_or_default();
    blocking(move || {
        let (nodes, edges, is_complete) = explore(&state, &other_edges(&state, &host, &links), Node::Own(centre));
        let place = |wanted: &Node| nodes.iter().position(|node| node == wanted);
        let edges = edges.into_iter().map(|it| {
            json!({ "from": place(&it.from), "to": place(&it.to), "kind": it.kind, "bindings": keys(it.bindings.into_iter()) })
        });
        let describe = |node: &Node| match node {
            Node::Link(place) => links[*place].clone(),
            Node::Own(own @ Destination::Exchange(name)) => {
                let kind = state.topology().exchange_definition(name).map(|it| it.kind.to_text());
                let facts = json!({ "exists": kind.is_some() || name.is_empty(), "type": kind });
                joined(joined(end(own), facts), published.describe(&call, host.group, name))
            }
            Node::Own(own @ Destination::Queue(name)) => {
                let facts = state.queue_info(name).map_or(json!({ "exists": false }), |info| {
                    let figures = statistics::of_queue(info.counters, info.totals());
                    let rates = call.statistics((Scope::Host(host.group), info.id.0), &figures).describe(Kind::Messages);
                    json!({ "exists": true, "messages": info.messages(), "consumers": info.consumers, "message_stats": rates })
                });
                joined(end(own), facts)
            }
        };
        call.one(json!({ "nodes": Value::from_iter(nodes.iter().map(describe)), "edges": Value::from_iter(edges), "complete": is_complete }))
    })
    .await
}

/// The edges that are not bindings, and so are in no index.
fn other_edges(state: &VirtualHost, host: &Host, links: &[Value]) -> Vec<Edge> {
    let edge = |from, to, kind| Edge { from, to, kind, bindings: Vec::new() };
    let mut edges = Vec::new();
    for (name, _) in state.topology().exchanges() {
        let alternate = state.topology().alternate_of(name);
        edges.extend(alternate.map(|it| edge(Node::Own(exchange(name)), Node::Own(exchange(it)), "alternate")));
    }
    for (queue, outlet, key) in state.dead_letter_routes() {
        let to =
            key.filter(|_| outlet.is_empty()).map_or_else(|| exchange(outlet), |key| Destination::Queue(key.clone()));
        edges.push(edge(Node::Own(Destination::Queue(queue.clone())), Node::Own(to), "dead_letter"));
    }
    for (place, link) in links.iter().enumerate() {
        let local = |side: &str| {
            let name = |kind: &str| link[format!("{side}_{kind}")].as_str().map(Name::from_text);
            let own = name("queue").map(Destination::Queue).or(name("exchange").map(Destination::Exchange));
            own.filter(|_| links::ends_in(link, side, &host.name)).map(Node::Own)
        };
        edges.extend(local("src").map(|from| edge(from, Node::Link(place), "link")));
        edges.extend(local("dest").map(|to| edge(Node::Link(place), to, "link")));
    }
    edges
}

/// Goes downstream and upstream from the centre, the nearest first. Returns whether nothing had to be left out.
fn explore(state: &VirtualHost, others: &[Edge], centre: Node) -> (Vec<Node>, Vec<Edge>, bool) {
    let (mut nodes, mut edges, mut is_complete) = (vec![centre.clone()], Vec::<Edge>::new(), true);
    let (mut pending, mut explored) = (VecDeque::from([(centre.clone(), true), (centre, false)]), Vec::new());
    while let Some(next) = pending.pop_front() {
        if explored.contains(&next) {
            continue;
        }
        let (node, is_downstream) = &next;
        let bindings: Vec<_> = match node {
            Node::Own(Destination::Exchange(name)) if *is_downstream => {
                state.bindings_from(name).take(BINDINGS_READ_MAX).collect()
            }
            Node::Own(own) if !is_downstream => state.bindings_to(own).take(BINDINGS_READ_MAX).collect(),
            _ => Vec::new(),
        };
        is_complete &= bindings.len() < BINDINGS_READ_MAX;
        let bound = bindings.into_iter().map(|it| Edge {
            from: Node::Own(exchange(&it.source)),
            to: Node::Own(it.destination.clone()),
            kind: "binding",
            bindings: vec![it],
        });
        for edge in
            others.iter().filter(|it| node == if *is_downstream { &it.from } else { &it.to }).cloned().chain(bound)
        {
            let far = if *is_downstream { &edge.to } else { &edge.from };
            if !nodes.contains(far) && nodes.len() == NODES_MAX {
                is_complete = false;
                continue;
            }
            nodes.extend((!nodes.contains(far)).then(|| far.clone()));
            pending.push_back((far.clone(), *is_downstream));
            match edges.iter_mut().find(|it| (&it.from, &it.to, it.kind) == (&edge.from, &edge.to, edge.kind)) {
                Some(same) if edge.bindings.iter().all(|it| same.bindings.contains(it)) => {}
                Some(same) => same.bindings.extend(edge.bindings),
                None => edges.push(edge),
            }
        }
        explored.push(next);
    }
    (nodes, edges, is_complete)
}
