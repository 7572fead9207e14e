//! The graph of the routing, and the way that one message would take.

use super::{column, ready_node};
use serde_json::{Value, json};

#[tokio::test]
async fn the_graph_and_a_trace_show_where_messages_go_and_nothing_is_published() {
    let node = ready_node().await;
    let exchange = |name, kind, arguments| json!({ "name": name, "type": kind, "arguments": arguments });
    let binding = |source, kind, destination, key, arguments| json!({ "source": source, "destination_type": kind, "destination": destination, "routing_key": key, "arguments": arguments });
    let definitions = json!({
        "exchanges": [
            exchange("events", "topic", json!({ "alternate-exchange": "amq.fanout" })),
            exchange("regions", "headers", json!({})),
        ],
        "queues": [{ "name": "eu", "arguments": { "x-dead-letter-exchange": "gone" } }, { "name": "rest" }, { "name": "apart" }],
        "bindings": [
            binding("events", "exchange", "regions", "order.*", json!({})),
            binding("regions", "queue", "eu", "", json!({ "region": "EU" })),
            binding("amq.fanout", "queue", "rest", "", json!({})),
        ],
    });
    node.call("POST", "definitions/%2F", definitions).await;
    let shovel = json!({ "src-uri": "amqp://", "src-queue": "rest", "dest-uri": "amqp://", "dest-queue": "archive" });
    node.call("PUT", "parameters/shovel/%2F/keep", json!({ "value": shovel })).await;
    node.queue_when("rest", |queue| queue["consumers"] == 1).await;

    let graph = node.fetch("exchanges/%2F/events/routing").await;
    let name = |place: &Value| graph["nodes"][place.as_u64().unwrap() as usize]["name"].as_str().unwrap();
    let edge = |it: &Value| format!("{} {} {}", name(&it["from"]), it["kind"].as_str().unwrap(), name(&it["to"]));
    let mut edges = Vec::from_iter(graph["edges"].as_array().unwrap().iter().map(edge));
    edges.sort();
    let expected = "amq.fanout binding rest, eu dead_letter gone, events alternate amq.fanout, events binding regions, \
                    keep link archive, regions binding eu, rest link keep";
    assert_eq!(edges.join(", "), expected);
    let upstream = node.fetch("queues/%2F/eu/routing").await;
    assert_eq!(column(&upstream["nodes"], "name"), json!(["eu", "gone", "regions", "events"]));
    assert_eq!(upstream["nodes"][1]["exists"], false);

    for (key, region, queues, why) in [
        ("order.new", "EU", json!(["eu"]), "arguments match the headers"),
        ("order.new", "US", json!([]), "No binding matches, and there is no alternate"),
        ("refund", "EU", json!(["rest"]), "every message to every binding"),
    ] {
        let message = json!({ "routing_key": key, "properties": { "headers": { "region": region } } });
        let trace = node.call("POST", "exchanges/%2F/events/trace", message).await;
        assert!(trace["queues"] == queues && trace["steps"][1]["why"].as_str().unwrap().contains(why), "{trace}");
    }
    assert_eq!(node.fetch("overview").await["message_stats"]["publish"], 0);
}
