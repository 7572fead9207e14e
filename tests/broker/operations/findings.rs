//! The list of what is wrong, in the API, the metrics and `lockstep status`.

use super::{basic, column, printed, ready_cluster};
use crate::client::{Shorthand, numbered};
use crate::eventually;
use crate::process::{Node, free_address};
use lockstep::plugin::{Context, Plugin, Result};
use serde_json::json;
use tokio::sync::mpsc;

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
    let cause = "The node does not answer. One more failure may lose a majority.";
    assert_eq!(column(&nodes[1].fetch("findings").await, "cause"), json!([cause]));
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

/// Hands its context to the test.
struct Ailing;

impl Plugin for Ailing {
    const NAME: &str = "ailing";
    type Config = mpsc::UnboundedSender<Context>;

    async fn start(context: Context, test: Self::Config) -> Result<Self> {
        test.send(context).map_err(|_| "the test is over")?;
        Ok(Self)
    }
}

#[tokio::test]
async fn a_plugins_trouble_is_found_at_another_node_until_it_is_over() {
    let nodes = super::members::grown::<2>().await;
    let (directory, (sender, mut contexts)) = (tempfile::tempdir().unwrap(), mpsc::unbounded_channel());
    let builder = lockstep::Broker::builder().node("app").data_dir(directory.path()).plugin::<Ailing>(sender);
    let broker = builder.join(free_address(), nodes[0].peer_addr.clone(), &nodes[0].secret).start().await.unwrap();
    let context = crate::soon(contexts.recv()).await.unwrap();
    context.set_trouble(Some("its database is away"));
    finds(&nodes[0], &["plugin_unhealthy"]).await;
    let finding = nodes[0].fetch("findings").await[0].to_string();
    assert!(finding.contains("The plugin 'ailing' is in trouble: its database is away"), "{finding}");
    context.set_trouble(None);
    finds(&nodes[0], &[]).await;
    broker.shutdown().await;
}
