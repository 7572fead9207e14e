//! `lockstep migrate`, with another Lockstep as the source.

use super::{column, ready_cluster, ready_node};
use crate::client::{Shorthand, numbered, table, text};
use crate::eventually;
use crate::process::{Node, leader_of};
use crate::start_up::complaint;
use lapin::BasicProperties;
use lapin::options::QueueDeclareOptions;
use lapin::types::AMQPValue;
use serde_json::{Value, json};
use std::process::{Command, Stdio};

fn command(from: &Node, to: &Node, flags: &[&str]) -> Command {
    let mut command = to.cli(&["migrate", "--json", "--from", &format!("http://guest:guest@{}", from.http)]);
    command.args(flags);
    command
}

/// Returns the exit code and the report.
fn migrate(from: &Node, to: &Node, flags: &[&str]) -> (i32, Value) {
    let output = command(from, to, flags).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code().unwrap(), report)
}

#[tokio::test]
async fn what_cannot_be_moved_is_named_and_a_second_run_brings_it() {
    let (from, to) = tokio::join!(ready_node(), ready_node());
    let ((_connection, channel), (_other, there)) = (from.channel().await, to.channel().await);
    from.add_user("ann", "").await;
    from.grant("ann", [".*"; 3]).await;
    from.call("PUT", "vhosts/shop", Value::Null).await;
    let shovel = json!({ "src-uri": "amqp:///shop", "src-queue": "a", "dest-uri": "amqp:///shop", "dest-queue": "b" });
    from.call("PUT", "parameters/shovel/shop/old", json!({ "value": shovel })).await;
    from.running("old").await;
    channel.declare("events").await;
    channel.bind("events", "amq.topic", "order.*").await;
    let properties = BasicProperties::default().with_user_id("ann".into()).with_headers(table([("a", text("b"))]));
    from.channel_of("ann")
        .await
        .1
        .send_with("amq.topic", "order.new", "event", properties.clone())
        .await
        .await
        .unwrap();
    channel.declare("jobs").await;
    channel.fill("jobs", numbered(0..3)).await;
    let held = channel.get("jobs").await.unwrap();
    for end in [&channel, &there] {
        end.declare_with("short", table([("x-max-length", AMQPValue::LongInt(2))])).await.unwrap();
        end.fill("short", ["x", "y"]).await;
    }
    for (name, exclusive) in [("own", true), ("passing", false)] {
        let options = QueueDeclareOptions { exclusive, auto_delete: true, ..Default::default() };
        channel.queue_declare(name.into(), options, table([])).await.unwrap();
        channel.fill(name, ["kept"]).await;
    }

    assert!(complaint(&mut command(&from, &from, &[])).contains("the same cluster"));
    let before = to.fetch("definitions").await;
    let foreseen = migrate(&from, &to, &["--dry-run"]);
    assert_eq!((to.fetch("definitions").await, channel.count("jobs").await.unwrap()), (before, 2));
    let (code, report) = migrate(&from, &to, &[]);
    assert_eq!((code, &report), (foreseen.0, &foreseen.1));
    assert_eq!((code, column(&report["moved"], "messages")), (3, json!([1, 2])));
    assert_eq!(column(&report["left"], "queue"), json!(["jobs", "own", "passing", "short"]));
    for (place, cause) in ["consumers hold", "exclusive", "auto-delete", "max-length of 2"].into_iter().enumerate() {
        assert!(report["left"][place]["reason"].as_str().unwrap().contains(cause), "{report}");
    }
    let event = there.get("events").await.unwrap();
    assert_eq!((event.routing_key.as_str(), &event.properties), ("order.new", &properties));
    assert_eq!(column(&to.fetch("links").await, "state"), json!(["paused"]));
    assert_eq!(column(&to.fetch("users").await, "name"), json!(["ann", "guest"]));
    assert!(!to.fetch("definitions").await.to_string().contains("lockstep-migrate"));

    held.nack(lapin::options::BasicNackOptions { requeue: true, multiple: false }).await.unwrap();
    for queue in ["own", "passing"] {
        channel.drain(queue).await;
    }
    assert_eq!(there.drain("short").await, ["x", "y"]);
    assert_eq!(migrate(&from, &to, &[]).0, 0);
    assert_eq!([there.drain("jobs").await, there.drain("short").await].concat(), ["1", "2", "0", "x", "y"]);
}

#[tokio::test]
async fn a_move_survives_an_interruption_and_a_failover_and_a_refused_message_stays() {
    let (from, mut nodes) = tokio::join!(ready_node(), ready_cluster());
    let (_connection, channel) = from.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..500)).await;
    // The limit holds the move up halfway.
    let limit = json!({ "pattern": "^q$", "definition": { "max-length": 200, "overflow": "reject-publish" } });
    nodes[0].call("PUT", "policies/%2F/limit", limit).await;
    let is_refused = |(_, report): &(i32, Value)| report["left"].to_string().contains("is full");
    let run = async || Some(migrate(&from, &nodes[0], &["--timeout", "1"])).filter(is_refused);
    let (code, report) = eventually("a refusal", run).await;
    assert_eq!((code, column(&report["left"], "messages")), (3, json!([300])), "{report}");

    let mut child = command(&from, &nodes[0], &[]).stdout(Stdio::null()).spawn().unwrap();
    eventually("the shovel", async || nodes[0].fetch("links").await[0]["last_error"].as_str().map(drop)).await;
    child.kill().and_then(|()| child.wait()).unwrap();
    let leader = leader_of(&nodes, 0, "q").await;
    nodes[leader].restart();
    nodes[leader].ready().await;
    nodes[leader].call("DELETE", "policies/%2F/limit", Value::Null).await;
    assert_eq!(migrate(&from, &nodes[leader], &[]).0, 0);
    assert_eq!(nodes[leader].take_all("q").await, numbered(0..500));
    from.holds("q", 0).await;
}
