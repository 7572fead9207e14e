//! What RabbitMQ's monitoring and provisioning tools read: its metrics, its statistics and the routes that they probe.

use super::{ADMIN, basic, column, ready_cluster, ready_node};
use crate::client::{Shorthand, next, table, text};
use crate::eventually;
use crate::process::{Node, leader_of};
use lapin::types::AMQPValue;
use serde_json::{Value, json};

async fn scrape(node: &Node, path: &str) -> String {
    node.request("GET", path, &basic(ADMIN), b"").await.unwrap().1
}

/// The values that the nodes report for one series.
async fn values(nodes: &[Node], path: &str, series: &str) -> Vec<u64> {
    let mut values = Vec::new();
    for node in nodes {
        let (metrics, start) = (scrape(node, path).await, format!("rabbitmq_{series} "));
        values.extend(metrics.lines().filter_map(|line| line.strip_prefix(&start)?.parse::<u64>().ok()));
    }
    values
}

#[tokio::test]
async fn sums_over_the_nodes_count_each_queue_and_message_once_also_after_a_failover() {
    let mut nodes = Vec::from(ready_cluster().await);
    nodes[0].call("PUT", "queues/%2F/q", json!({ "durable": true })).await;
    let leader = leader_of(&nodes, 0, "q").await;
    nodes.swap(leader, 2);
    let (_connection, channel) = nodes[0].channel().await;
    channel.fill("q", ["a", "b", "c", &"d".repeat(101)]).await;
    channel.fill("nowhere", ["e"]).await;
    channel.basic_qos(1, Default::default()).await.unwrap();
    let mut consumer = channel.subscribe("q").await;
    next(&mut consumer).await.ack(Default::default()).await.unwrap();
    let _held = next(&mut consumer).await;
    for (series, expected) in [
        ("queues", [0, 0, 1]),
        ("queues_created_total", [0, 0, 1]),
        ("queue_messages_ready", [0, 0, 2]),
        ("queue_messages_unacked", [0, 0, 1]),
        ("channels_opened_total", [1, 0, 0]),
        ("global_publishers", [1, 0, 0]),
        ("global_consumers", [1, 0, 0]),
        ("global_messages_received_total", [5, 0, 0]),
        ("global_messages_confirmed_total", [5, 0, 0]),
        ("global_messages_routed_total", [4, 0, 0]),
        ("global_messages_delivered_consume_manual_ack_total", [2, 0, 0]),
        ("global_messages_acknowledged_total", [1, 0, 0]),
        ("message_size_bytes_bucket{le=\"100.0\"}", [4, 0, 0]),
    ] {
        assert_eq!(values(&nodes, "/metrics", series).await, expected, "{series}");
    }
    let routed = &nodes[1].fetch("exchanges/%2F/amq.default").await["message_stats"];
    assert_eq!(["publish_in", "publish_out"].map(|key| &routed[key]), [5, 4]);
    let (detailed, depth) = ("/metrics/detailed?family=queue_coarse_metrics", r#"queue_messages{vhost="/",queue="q"}"#);
    assert_eq!(values(&nodes, "/metrics/per-object", depth).await, [3]);
    assert_eq!(values(&nodes, &format!("{detailed}&vhost=x&vhost=%2F"), &format!("detailed_{depth}")).await, [3]);
    for path in [&format!("{detailed}&vhost=x"), "/metrics/detailed?family=queue_consumer_count"] {
        assert!(!scrape(&nodes[2], path).await.contains(depth), "{path}");
    }

    nodes.pop();
    eventually("the next leader", async || (values(&nodes, "/metrics/per-object", depth).await == [3]).then_some(()))
        .await;
    channel.close(200, "".into()).await.unwrap();
    eventually("no consumers", async || (values(&nodes, "/metrics", "global_consumers").await == [0, 0]).then_some(()))
        .await;

    let check = "health/checks/quorum-queues-without-elected-leaders/vhost/%2F/pattern";
    nodes[0].fetch(&format!("{check}/q")).await;
    nodes.pop();
    let failed = async || {
        Some(nodes[0].call_as(ADMIN, "GET", &format!("{check}/q"), Value::Null).await).filter(|it| it.0 == 503)
    };
    assert_eq!(column(&eventually("no leader", failed).await.1["queues"], "name"), json!(["q"]));
    nodes[0].fetch(&format!("{check}/other")).await;
}

#[tokio::test]
async fn figures_have_a_history_which_a_request_can_ask_for_or_leave_out() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", ["a", "b", "c"]).await;
    let stats = &node.fetch("channels").await[0]["message_stats"];
    assert_eq!(["publish", "confirm", "deliver_get"].map(|key| &stats[key]), [3, 3, 0]);
    for (path, figure) in [("queues/%2F/q", "/messages_details"), ("overview", "/queue_totals/messages_details")] {
        let sampled = async || {
            let details = node.fetch(&format!("{path}?lengths_age=60&lengths_incr=5")).await.pointer(figure)?.clone();
            (details["samples"][0]["sample"] == 3 && details["samples"][0]["timestamp"].as_u64()?.is_multiple_of(5000))
                .then_some(())
        };
        eventually("a sample", sampled).await;
    }
    assert_eq!(node.fetch("overview").await["churn_rates"]["queue_created"], 1);

    let list = "queues?disable_stats=true&columns=name,messages,messages_details,message_stats";
    assert_eq!(node.fetch(list).await, json!([{ "name": "q" }]));
    assert_eq!(node.fetch(&format!("{list}&enable_queue_totals=true")).await, json!([{ "name": "q", "messages": 3 }]));
    for number in 0..35 {
        channel.declare(&number.to_string()).await;
    }
    for (query, cause) in
        [("lengths_age=x&lengths_incr=5", "'lengths_age'"), ("lengths_age=3600&lengths_incr=1", "limit")]
    {
        let (status, answer) = node.call_as(ADMIN, "GET", &format!("queues?{query}"), Value::Null).await;
        assert!(status == 400 && answer["reason"].as_str().unwrap().contains(cause), "{answer}");
    }
}

#[tokio::test]
async fn tools_find_what_they_probe_for() {
    let node = ready_node().await;
    let versions = json!({ "rabbitmq_version": "4.2.5", "product_version": env!("CARGO_PKG_VERSION"), "node": "solo" });
    assert_eq!(node.fetch("overview?columns=rabbitmq_version,product_version,node").await, versions);
    assert_eq!(column(&node.fetch("feature-flags?name=stream_queue").await, "state"), json!(["enabled"]));
    assert_eq!(node.call_as(ADMIN, "PUT", "feature-flags/unheard_of/enable", Value::Null).await.0, 400);
    let memory = &node.fetch("nodes/solo/memory").await["memory"];
    assert_eq!(memory["total"]["rss"], memory["other_system"].as_u64().unwrap() + memory["mgmt_db"].as_u64().unwrap());
    let (status, answer) = node.call_as(ADMIN, "GET", "health/checks/protocol-listener/amqp,gopher", Value::Null).await;
    assert_eq!((status, &answer["missing"]), (503, &json!(["gopher"])));
    let missing = json!({ "error": "Object Not Found", "reason": "Not Found", "detail": "no queue 'a'" });
    assert_eq!(node.call_as(ADMIN, "GET", "queues/%2F/a", Value::Null).await, (404, missing));

    let ((_connection, channel), quorum) = (node.channel().await, || ("x-queue-type", text("quorum")));
    channel.declare_with("a", table([])).await.unwrap();
    channel.declare_with("b", table([quorum()])).await.unwrap();
    channel.declare_with("c", table([quorum(), ("x-delivery-limit", AMQPValue::LongInt(-1))])).await.unwrap();
    channel.declare_with("d", table([quorum()])).await.unwrap();
    node.call("PUT", "policies/%2F/p", json!({ "pattern": "d", "definition": { "delivery-limit": 3 } })).await;
    assert_eq!(column(&node.fetch("queues").await, "delivery_limit"), json!([null, 20, "unlimited", 3]));
}
