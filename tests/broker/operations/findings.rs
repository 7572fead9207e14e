//! The list of what is wrong, in the API, the metrics and `lockstep status`.

use super::{basic, column, printed, ready_cluster};
use crate::client::{Shorthand, numbered};
use crate::eventually;
use crate::process::Node;
use serde_json::json;

async fn finds(node: &Node, kinds: &[&str]) {
    eventually("the findings", async || (column(&node.fetch("findings").await, "kind") == json!(kinds)).then_some(()))
        .await;
}

#[tokio::test]
async fn findings_come_and_go_with_their_causes_and_an_error_fails_the_status() {
    let mut nodes = ready_cluster().await;
    let queue = json!({ "durable": true, "arguments": { "x-dead-letter-exchange": "dead" } });
    nodes[0].call("PUT", "queues/%2F/q", queue).await;
    let shovel = json!({ "src-uri": "amqp://", "src-queue": "absent", "src-predeclared": true, "dest-uri": "amqp://", "dest-queue": "q" });
    nodes[0].call("PUT", "parameters/shovel/%2F/s", json!({ "value": shovel })).await;
    finds(&nodes[1], &["dead_letter_exchange_missing", "link_failing"]).await;
    assert!(
        printed(&mut nodes[1].cli(&["status"]))
            .contains("warning: q in vhost /: The queue's dead-letter exchange 'dead'")
    );
    let metrics = nodes[1].request("GET", "/metrics", &basic(super::ADMIN), b"").await.unwrap().1;
    assert!(metrics.contains("lockstep_findings{kind=\"link_failing\"} 1\n"), "{metrics}");

    nodes[0].call("PUT", "exchanges/%2F/dead", json!({ "type": "fanout", "durable": true })).await;
    nodes[0].call("DELETE", "parameters/shovel/%2F/s", json!({})).await;
    finds(&nodes[1], &[]).await;
    nodes[0].kill();
    finds(&nodes[1], &["node_down"]).await;
    nodes[2].kill();
    finds(&nodes[1], &["no_leader", "node_down", "node_down"]).await;
    let status = nodes[1].cli(&["status"]).output().unwrap();
    assert!(!status.status.success() && String::from_utf8_lossy(&status.stdout).contains("error: vhost /: "));
}

#[tokio::test]
async fn one_message_that_keeps_returning_is_found_among_others_that_are_acked() {
    let node = super::ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..30)).await;
    for _ in 0..10 {
        let poison = channel.get("q").await.unwrap();
        for _ in 0..2 {
            channel.get("q").await.unwrap().ack(Default::default()).await.unwrap();
        }
        poison.reject(lapin::options::BasicRejectOptions { requeue: true }).await.unwrap();
    }
    finds(&node, &["messages_returning"]).await;
}
