//! What becomes of a message that is not delivered, and how an operator sees it.

use super::{basic, column, printed, ready_cluster, ready_node};
use crate::client::{Shorthand, body, next, numbered, table, text};
use crate::dead_letters::{dead_letters_to, header, with};
use crate::start_up::complaint;
use lapin::options::BasicRejectOptions;
use lapin::{BasicProperties, types::AMQPValue};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

#[tokio::test]
async fn restarts_of_a_worker_drop_nothing_and_past_twenty_the_message_waits_for_the_others() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", ["poison", "healthy"]).await;
    let mut began = Instant::now();
    for _ in 0..21 {
        let (worker, channel) = node.channel().await;
        assert_eq!(body(&channel.get("q").await.unwrap()), "poison");
        began = Instant::now();
        worker.close(200, "".into()).await.unwrap();
    }
    let mut consumer = channel.subscribe("q").await;
    let mut bodies = [body(&next(&mut consumer).await), body(&next(&mut consumer).await)];
    bodies.sort();
    assert_eq!(bodies, ["healthy", "poison"]);
    assert!(began.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_return_that_the_broker_caused_counts_towards_no_limit() {
    let mut nodes = ready_cluster().await;
    let (_connection, channel) = nodes[0].channel().await;
    channel.declare_with("q", table([("x-delivery-limit", AMQPValue::LongInt(0))])).await.unwrap();
    channel.fill("q", ["kept"]).await;
    for cause in ["kill", "stop", "drain"] {
        let (_holder, held) = nodes[1].channel().await;
        assert_eq!(body(&held.get("q").await.unwrap()), "kept");
        match cause {
            "kill" => nodes[1].restart(),
            "stop" => {
                nodes[1].signal("TERM");
                nodes[1].exit().await;
                nodes[1].start();
            }
            _ => drop(nodes[0].call("PUT", "cluster/nodes/n2/drain", Value::Null).await),
        }
        let queue = nodes[0].queue_when("q", |queue| queue["messages_unacknowledged"] == 0).await;
        assert_eq!(queue["messages_ready"], 1, "after a {cause}");
    }
    assert_eq!(header(&channel.get("q").await.unwrap(), "x-delivery-count"), Some(AMQPValue::LongLongInt(3)));
}

#[tokio::test]
async fn a_message_expires_at_its_own_time_behind_one_that_lasts_longer() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("dead").await;
    channel.declare_with("q", dead_letters_to("dead")).await.unwrap();
    for millis in ["3600000", "200", "7200000", "100"] {
        channel.send_with("", "q", millis, BasicProperties::default().with_expiration(millis.into())).await;
    }
    node.holds("dead", 2).await;
    assert_eq!(channel.drain("q").await, ["3600000", "7200000"]);
}

#[tokio::test]
async fn dead_letters_that_wait_are_counted_browsable_and_logged_and_a_purge_says_so() {
    let mut nodes = ready_cluster().await;
    let arguments = json!({
        "x-message-ttl": 0, "x-dead-letter-exchange": "missing",
        "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
    });
    nodes[0].call("PUT", "queues/%2F/q", json!({ "durable": true, "arguments": arguments })).await;
    nodes[0].channel().await.1.fill("q", numbered(0..10)).await;
    nodes[1].logs("keeps a dead letter").await;
    nodes[0].kill();
    let node = &nodes[1];
    node.queue_when("q", |queue| queue["messages_dlx"] == 10 && queue["messages"] == 10).await;
    assert_eq!(printed(&mut node.cli(&["queues"])).lines().nth(1).unwrap().split_whitespace().nth(6), Some("10"));
    assert_eq!(column(&node.fetch("queues/%2F/q/messages").await, "state"), json!(vec!["dead"; 10]));
    assert!(complaint(&mut node.cli(&["purge", "q"])).contains("0 delayed and 10 dead-lettered"));
    assert_eq!(printed(&mut node.cli(&["redrive", "q", "--all", "--state", "dead"])), "Moved 10 messages.\n");
    node.queue_when("q", |queue| queue["messages_dlx"] == 10).await;
    assert!(printed(&mut node.cli(&["purge", "q", "--force"])).contains("10 dead-lettered"));
    node.holds("q", 0).await;
}

#[tokio::test]
async fn every_drop_and_dead_letter_is_counted_by_its_reason_and_the_first_is_logged() {
    let mut node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    let bounded = table([("x-max-length", AMQPValue::LongInt(1)), ("x-delivery-limit", AMQPValue::LongInt(0))]);
    channel.declare_with("plain", bounded).await.unwrap();
    channel.declare_with("astray", with(table([]), "x-dead-letter-exchange", text("missing"))).await.unwrap();
    channel.fill("plain", numbered(0..4)).await;
    channel.fill("astray", ["lost"]).await;
    for (queue, requeue) in [("plain", true), ("astray", false)] {
        channel.get(queue).await.unwrap().reject(BasicRejectOptions { requeue }).await.unwrap();
    }
    node.logs("has dropped a dead letter").await;
    assert_eq!(node.log().matches("has dropped a message (maxlen)").count(), 1);
    node.restart();
    let metrics = node.ready().await.request("GET", "/metrics", &basic(super::ADMIN), b"").await.unwrap().1;
    for (queue, fate, reason, count) in [
        ("plain", "dropped", "maxlen", 3),
        ("plain", "dropped", "delivery_limit", 1),
        ("astray", "dead_lettered", "rejected", 1),
        ("astray", "dropped", "dead_letter_not_taken", 1),
    ] {
        let fates = node.fetch(&format!("queues/%2F/{queue}")).await["fates"].take();
        assert!(
            fates.as_array().unwrap().contains(&json!({ "fate": fate, "reason": reason, "count": count })),
            "{fates}"
        );
        assert!(metrics.contains(&format!("queue=\"{queue}\",fate=\"{fate}\",reason=\"{reason}\"}} {count}\n")));
    }
}
