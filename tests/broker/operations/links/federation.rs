//! Federated exchanges and queues.

use super::two_nodes;
use crate::client::{Shorthand, body, next, numbered, table};
use crate::eventually;
use crate::process::Node;
use serde_json::{Value, json};

impl Node {
    async fn federate(&self, pattern: &str, applies_to: &str) {
        let definition = json!({ "federation-upstream-set": "all" });
        let policy = json!({ "pattern": pattern, "apply-to": applies_to, "definition": definition });
        assert_eq!(self.call("PUT", "policies/%2F/federated", policy).await, Value::Null);
    }

    /// Waits until this many bindings lead from the exchange to links.
    async fn is_tapped(&self, exchange: &str, count: usize) {
        let path = format!("exchanges/%2F/{exchange}/bindings/source");
        let is_so = async || {
            let bindings = self.fetch(&path).await;
            let to_links = bindings.as_array()?.iter().filter(|it| it["destination_type"] == "exchange");
            let ends: Vec<_> = to_links.filter_map(|it| it["destination"].as_str()).collect();
            (ends.len() == count && ends.iter().all(|end| end.ends_with(" A"))).then_some(())
        };
        eventually("the upstream's bindings", is_so).await;
    }
}

#[tokio::test]
async fn an_exchange_receives_what_its_bindings_ask_for_also_while_it_is_away() {
    let [up, mut down] = two_nodes().await;
    let ((_one, publisher), (_other, channel)) = (up.channel().await, down.channel().await);
    channel.declare("q").await;
    channel.bind("q", "amq.topic", "a.*").await;
    down.set_link("federation-upstream", "up", json!({ "uri": up.uri() })).await;
    down.federate("^amq.topic$", "exchanges").await;
    up.is_tapped("amq.topic", 1).await;
    channel.bind("q", "amq.topic", "b.*").await;
    up.is_tapped("amq.topic", 2).await;
    channel.queue_unbind("q".into(), "amq.topic".into(), "a.*".into(), table([])).await.unwrap();
    up.is_tapped("amq.topic", 1).await;
    let link = &down.fetch("federation-links").await[0];
    assert_eq!(
        ["status", "upstream", "exchange"].map(|key| link[key].as_str().unwrap()),
        ["running", "up", "amq.topic"]
    );

    down.kill();
    for key in ["a.1", "b.1", "c.1", "b.2"] {
        publisher.send("amq.topic", key, key).await.await.unwrap();
    }
    down.start();
    down.holds("q", 2).await;
    let (_connection, channel) = down.channel().await;
    let first = channel.get("q").await.unwrap();
    assert_eq!((first.routing_key.as_str(), channel.drain("q").await), ("b.1", vec!["b.2".to_owned()]));
    assert!(first.properties.headers().as_ref().unwrap().contains_key("x-received-from"));

    down.call("DELETE", "policies/%2F/federated", Value::Null).await;
    eventually("its queue to go", async || (up.fetch("queues").await == json!([])).then_some(())).await;
    up.is_tapped("amq.topic", 0).await;
}

#[tokio::test]
async fn in_a_ring_a_message_goes_as_far_as_max_hops_and_never_comes_back() {
    let nodes = [Node::alone(), Node::alone(), Node::alone()];
    let mut channels = Vec::new();
    for node in &nodes {
        let (connection, channel) = node.channel().await;
        channel.declare("q").await;
        channel.bind("q", "amq.fanout", "").await;
        node.federate("^amq.fanout$", "exchanges").await;
        channels.push((connection, channel));
    }
    for (hops, bindings, reached) in [(1, 1, [1, 1, 0]), (5, 2, [1, 1, 1])] {
        for (node, before) in nodes.iter().zip([2, 0, 1]) {
            node.set_link("federation-upstream", "up", json!({ "uri": nodes[before].uri(), "max-hops": hops })).await;
        }
        for node in &nodes {
            node.is_tapped("amq.fanout", bindings).await;
        }
        channels[0].1.send("amq.fanout", "", "round").await.await.unwrap();
        // A link acknowledges a message only once it is in the next link's queue, so this follows it all the way.
        for node in &nodes {
            let is_passed_on = async || {
                let queues = node.fetch("queues").await;
                queues.as_array()?.iter().all(|queue| queue["name"] == "q" || queue["messages"] == 0).then_some(())
            };
            eventually("the message to be passed on", is_passed_on).await;
        }
        for ((_, channel), count) in channels.iter().zip(reached) {
            assert_eq!(channel.drain("q").await.len(), count, "with {hops} hops");
        }
    }
}

#[tokio::test]
async fn a_queue_pulls_only_for_its_idle_consumers_and_nothing_goes_back_and_forth() {
    let nodes @ [up, down] = &two_nodes().await;
    let ((_one, publisher), (_other, channel)) = (up.channel().await, down.channel().await);
    for (node, other) in nodes.iter().zip([down, up]) {
        node.channel().await.1.declare("q").await;
        node.set_link("federation-upstream", "other", json!({ "uri": other.uri(), "prefetch-count": 5 })).await;
        node.federate("^q$", "queues").await;
        node.running("other").await;
    }
    publisher.fill("q", numbered(0..200)).await;
    assert_eq!(publisher.count("q").await.unwrap(), 200);

    channel.basic_qos(1, Default::default()).await.unwrap();
    let mut consumer = channel.subscribe("q").await;
    let first = next(&mut consumer).await;
    let upstream = up.queue_when("q", |queue| queue["messages_unacknowledged"] == 0).await;
    assert!(upstream["messages"].as_u64() >= Some(190), "{upstream}");
    first.ack(Default::default()).await.unwrap();
    for expected in numbered(1..200) {
        let delivery = next(&mut consumer).await;
        assert_eq!(body(&delivery), expected);
        delivery.ack(Default::default()).await.unwrap();
    }
    up.holds("q", 0).await;
    assert_eq!(up.running("other").await["forwarded"], 0);
}

#[tokio::test]
async fn two_upstreams_on_one_broker_share_nothing() {
    let [up, down] = two_nodes().await;
    let (_connection, channel) = down.channel().await;
    channel.declare("q").await;
    channel.bind("q", "amq.fanout", "").await;
    for name in ["old", "new"] {
        down.set_link("federation-upstream", name, json!({ "uri": up.uri() })).await;
    }
    down.federate("^amq.fanout$", "exchanges").await;
    up.is_tapped("amq.fanout", 2).await;
    down.call("DELETE", "parameters/federation-upstream/%2F/old", Value::Null).await;
    up.is_tapped("amq.fanout", 1).await;
    up.channel().await.1.send("amq.fanout", "", "one").await.await.unwrap();
    down.holds("q", 1).await;
    assert_eq!(down.running("new").await["failures"], 0);
}

#[tokio::test]
async fn an_upstreams_backlog_stays_when_its_link_is_changed_or_cannot_run() {
    let [up, down] = two_nodes().await;
    let ((_one, publisher), (_other, channel)) = (up.channel().await, down.channel().await);
    let full = json!({ "x-max-length": 0, "x-overflow": "reject-publish" });
    down.call("PUT", "queues/%2F/q", json!({ "durable": true, "arguments": full })).await;
    channel.bind("q", "amq.topic", "a").await;
    down.federate("^amq.topic$", "exchanges").await;
    down.set_link("federation-upstream", "up", json!({ "uri": up.uri() })).await;
    up.is_tapped("amq.topic", 1).await;
    publisher.send("amq.topic", "a", "first").await.await.unwrap();

    down.set_link("federation-upstream", "up", json!({ "uri": up.uri(), "exchange": "amq.direct" })).await;
    up.is_tapped("amq.topic", 0).await;
    up.is_tapped("amq.direct", 1).await;
    publisher.send("amq.direct", "a", "second").await.await.unwrap();

    let value = json!({ "uri": format!("amqps://{}?verify=verify_none", up.amqp), "exchange": "amq.direct" });
    let parameter = json!({ "vhost": "/", "component": "federation-upstream", "name": "up", "value": value });
    down.call("POST", "definitions", json!({ "parameters": [parameter] })).await;
    up.is_tapped("amq.direct", 0).await;
    let ready = async || super::super::column(&up.fetch("queues").await, "messages_ready");
    eventually("both backlogs", async || (ready().await == json!([1, 1])).then_some(())).await;
    assert_eq!(down.log().matches("leaves the queue").count(), 2);
}
