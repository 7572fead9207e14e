//! What the recorded data directories were filled with, and how it is checked.

use crate::client::{Shorthand, body, numbered, refusal, table, text};
use crate::eventually;
use crate::operations::amqp10::Wire;
use crate::process::Node;
use lapin::options::{BasicRejectOptions, ConfirmSelectOptions};
use lapin::types::AMQPValue;
use lapin::{BasicProperties, Channel, Connection};
use lockstep_protocol::wire::amqp10::Descriptor;
use serde_json::{Value, json};

/// The longest time that there is. Ten years after a recording, what it delayed is due.
pub const LONG: i64 = 315_360_000_000;

/// The first one's state is in a checkpoint and thinned bodies, and the second's only in its log.
pub const HOSTS: [&str; 2] = ["/", "logged"];

/// More messages than one record of a checkpoint holds.
pub const LONG_QUEUE_LEN: usize = 2500;

pub fn escaped(name: &str) -> String {
    percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string()
}

pub async fn channel_to(node: &Node, host: &str) -> (Connection, Channel) {
    let connection = node.connect_to(&escaped(host)).await;
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    (connection, channel)
}

fn definitions(vhost: &str) -> Value {
    let queue = |name, arguments| json!({ "vhost": vhost, "name": name, "durable": true, "arguments": arguments });
    let exchange = |name, kind, arguments| json!({ "vhost": vhost, "name": name, "type": kind, "durable": true, "arguments": arguments });
    let bind = |source, kind, destination, key, arguments| json!({ "vhost": vhost, "source": source, "destination_type": kind, "destination": destination, "routing_key": key, "arguments": arguments });
    let parameter =
        |component, value| json!({ "vhost": vhost, "component": component, "name": component, "value": value });
    let (here, none) = (format!("amqp:///{}", escaped(vhost)), json!({}));
    json!({
        "vhosts": [{ "name": vhost, "description": "recorded", "tags": ["old"], "default_queue_type": "classic" }],
        "users": [{ "name": "ann", "password": "ann", "tags": ["management"], "limits": { "max-connections": 9 } }],
        "permissions": [
            { "vhost": vhost, "user": "guest", "configure": ".*", "write": ".*", "read": ".*" },
            { "vhost": vhost, "user": "ann", "configure": "", "write": "^topic$", "read": "^(?!dead)" },
        ],
        "topic_permissions": [{ "vhost": vhost, "user": "ann", "exchange": "topic", "write": "^{username}", "read": "" }],
        "global_parameters": [{ "name": "cluster_name", "value": "recorded" }, { "name": "note", "value": [1] }],
        "policies": [{ "vhost": vhost, "name": "p", "pattern": "^plain", "definition": { "message-ttl": LONG } }],
        "parameters": [
            parameter("operator_policy", json!({ "pattern": "^plain", "definition": { "max-length": 50 } })),
            parameter("vhost-limits", json!({ "max-queues": 99 })),
            parameter("mirror", json!({ "src-uri": here, "src-queue": "plain", "dest-queue": "copy" })),
            parameter("shovel", json!({ "src-uri": here, "src-queue": "out", "dest-uri": here, "dest-queue": "in" })),
        ],
        "exchanges": [
            exchange("direct", "direct", json!({ "alternate-exchange": "fanout" })),
            exchange("fanout", "fanout", none.clone()),
            exchange("topic", "topic", none.clone()),
            exchange("headers", "headers", none.clone()),
            exchange("hash", "x-consistent-hash", json!({ "hash-header": "h" })),
            exchange("later", "x-delayed-message", json!({ "x-delayed-type": "fanout" })),
        ],
        "queues": [
            queue("plain", none.clone()),
            queue("routed", none.clone()),
            queue("held", none.clone()),
            queue("out", none.clone()),
            queue("in", none.clone()),
            queue("dead", none.clone()),
            queue("grouped", json!({ "x-single-active-consumer": true })),
            queue("ranked", json!({ "x-max-priority": 9, "x-expires": LONG })),
            queue("once", json!({ "x-deduplication-window": LONG })),
            queue("retried", json!({ "x-queue-type": "quorum", "x-delayed-retry-min": LONG })),
            queue("dying", json!({ "x-max-length": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead" })),
            queue("stuck", json!({
                "x-queue-type": "quorum", "x-message-ttl": 0, "x-overflow": "reject-publish",
                "x-dead-letter-exchange": "nowhere", "x-dead-letter-strategy": "at-least-once",
            })),
        ],
        "bindings": [
            bind("fanout", "exchange", "topic", "", none.clone()),
            bind("topic", "queue", "routed", "*.b.#", none.clone()),
            bind("headers", "queue", "routed", "", json!({ "x-match": "any", "h": "v" })),
            bind("hash", "queue", "routed", "3", none),
        ],
    })
}

/// Gives the connection that holds a message.
pub async fn populate(node: &Node, host: &str) -> Connection {
    node.call("POST", "definitions", definitions(host)).await;
    let (connection, channel) = channel_to(node, host).await;
    let (plain, with) =
        (BasicProperties::default, |name, value| BasicProperties::default().with_headers(table([(name, value)])));
    let described =
        plain().with_content_type("text/plain".into()).with_timestamp(7).with_expiration(LONG.to_string().into());
    for (exchange, key, body, properties) in [
        ("", "plain", "described", described),
        ("", "plain", "delayed", with("x-delay", AMQPValue::LongLongInt(LONG))),
        ("later", "", "postponed", with("x-delay", AMQPValue::LongLongInt(LONG))),
        ("", "ranked", "low", plain().with_priority(1)),
        ("", "ranked", "high", plain().with_priority(8)),
        ("", "grouped", "first", with("x-group-id", text("g"))),
        ("", "grouped", "second", with("x-group-id", text("g"))),
        ("", "once", "once", plain().with_message_id("id".into())),
    ] {
        channel.send_with(exchange, key, body, properties).await.await.unwrap();
    }
    for queue in ["held", "retried", "stuck", "out", "dying", "dying"] {
        channel.fill(queue, [queue]).await;
    }
    channel.get("retried").await.unwrap().reject(BasicRejectOptions { requeue: true }).await.unwrap();
    assert!(channel.get("held").await.is_some());
    for (queue, count) in [("dead", 1), ("in", 1), ("copy", 2)] {
        let path = format!("queues/{}/{queue}", escaped(host));
        let has_all = async || {
            (node.call_as(crate::operations::ADMIN, "GET", &path, Value::Null).await.1["messages"] == count)
                .then_some(())
        };
        eventually(queue, has_all).await;
    }
    connection
}

fn message_of_1_0() -> Vec<u8> {
    crate::peer::encode(|sections| {
        _ = sections.describe(Descriptor::Value).list(|items| _ = items.symbol("of").uint(10))
    })
}

/// All that has to outlive an upgrade, as the API shows it.
pub async fn shown(node: &Node) -> Value {
    let mut shown = json!({ "definitions": node.fetch("definitions").await });
    shown["definitions"].as_object_mut().unwrap().retain(|key, _| !key.ends_with("version"));
    for host in HOSTS.map(escaped) {
        shown[&host]["later"] = node.fetch(&format!("exchanges/{host}/later")).await["messages_delayed"].take();
        let queues = node.fetch(&format!("queues/{host}")).await;
        for queue in queues.as_array().unwrap().iter().filter(|it| it["name"] != "held" && it["name"] != "long") {
            let (name, mut messages) = (queue["name"].as_str().unwrap(), Vec::new());
            for state in ["ready", "delayed"] {
                let path = format!("queues/{host}/{}/messages?state={state}", escaped(name));
                messages.append(node.fetch(&path).await.as_array_mut().unwrap());
            }
            messages.iter_mut().for_each(|message| _ = message.as_object_mut().unwrap().remove("due_in"));
            shown[&host][name] = json!({ "count": queue["messages"], "messages": messages });
        }
    }
    shown
}

/// A later release may show more fields.
pub fn assert_still_shows(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, then)| assert_still_shows(&now[key], then, &format!("{path}/{key}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_still_shows(now, then, path));
        }
        _ => assert_eq!(now, then, "at {path}"),
    }
}

pub async fn send_over_1_0(node: &Node) {
    node.channel().await.1.declare("of-1.0").await;
    let mut wire = Wire::open(node).await;
    wire.sender(0, "of-1.0").await;
    wire.peer.send(0, None, &message_of_1_0());
    assert_eq!(wire.outcome().await.0, Descriptor::Accepted);
}

/// Logs in, consumes and publishes, as the recorded users, messages and definitions should allow.
pub async fn assert_works_as_it_did(node: &Node) {
    let (_connection, ann) = node.channel_of("ann").await;
    assert_eq!(refusal(ann.send("topic", "bob", "").await.await).0, 403);
    let mut wire = Wire::open(node).await;
    wire.peer.receiver(0, "of-1.0");
    wire.peer.flow(Some((0, 0, 1, false)));
    assert!(wire.message().await.payload.ends_with(&message_of_1_0()));
    assert_eq!(node.take_all("long").await, numbered(0..LONG_QUEUE_LEN));
    for host in HOSTS {
        behaves_as_it_did(node, host).await;
    }
}

async fn behaves_as_it_did(node: &Node, host: &str) {
    let (_connection, channel) = channel_to(node, host).await;
    let held = channel.get("held").await.unwrap();
    assert_eq!((body(&held), held.redelivered), ("held".into(), true));
    let marked = BasicProperties::default().with_message_id("id".into()).with_headers(table([("h", text("v"))]));
    for (exchange, key) in [("", "once"), ("direct", "a.b"), ("headers", ""), ("hash", "")] {
        channel.send_with(exchange, key, exchange, marked.clone()).await.await.unwrap();
    }
    assert_eq!(channel.drain("routed").await, ["direct", "headers", "hash"]);
    assert_eq!(channel.drain("once").await, ["once"]);
    assert_eq!(channel.drain("ranked").await, ["high", "low"]);
    assert_eq!(channel.drain("plain").await, ["described"]);

    eventually("the mirror", async || (channel.count("copy").await.unwrap() == 1).then_some(())).await;
    channel.fill("out", ["again"]).await;
    eventually("the shovel", async || (channel.count("in").await.unwrap() > 1).then_some(())).await;
    assert_eq!(channel.drain("in").await, ["out", "again"]);
    assert_eq!(refusal(channel.basic_get("copy".into(), Default::default()).await).0, 405);
}
