//! Routes that show how messages are routed: a graph around one exchange or queue, and the way of one message.

mod graph;
mod trace;

pub(super) use graph::{around_exchange, around_queue};
pub(super) use trace::trace;

use lockstep_protocol::Name;
use lockstep_protocol::log::{Binding, Destination};
use serde_json::{Value, json};

/// The most bindings that are named for one pair of a source and a destination.
const BINDINGS_MAX: usize = 10;

fn end(destination: &Destination) -> Value {
    match destination {
        Destination::Queue(name) => json!({ "kind": "queue", "name": name.to_text() }),
        Destination::Exchange(name) => json!({ "kind": "exchange", "name": name.to_text() }),
    }
}

fn exchange(name: &Name) -> Destination {
    Destination::Exchange(name.clone())
}

fn keys(bindings: impl Iterator<Item = Binding>) -> Value {
    let describe = |it: Binding| json!({ "routing_key": it.key.to_text(), "arguments": crate::json::of_arguments(it.arguments.view()) });
    bindings.take(BINDINGS_MAX).map(describe).collect()
}
