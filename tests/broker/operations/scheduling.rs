//! Delays, deduplication, groups, retries, browsing and redrives.

use super::{column, printed, ready_cluster, ready_node};
use crate::client::{Shorthand, body, next, numbered, refusal, table, text};
use crate::process::{Node, leader_of};
use crate::soon;
use crate::start_up::complaint;
use lapin::options::{BasicNackOptions, BasicRejectOptions};
use lapin::types::AMQPValue::{self, Boolean, Double, LongInt, LongLongInt};
use lapin::{BasicProperties, Channel, Confirmation, ExchangeKind};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

const HOUR: AMQPValue = LongInt(3_600_000);

fn with(header: &str, value: AMQPValue) -> BasicProperties {
    BasicProperties::default().with_headers(table([(header, value)]))
}

async fn send(channel: &Channel, queue: &str, body: &str, properties: BasicProperties) -> Confirmation {
    soon(channel.send_with("", queue, body, properties).await).await.unwrap()
}

async fn send_in_groups(channel: &Channel, queue: &str, bodies: &[&str]) {
    for body in bodies {
        send(channel, queue, body, with("x-group-id", text(&body[..1]))).await;
    }
}

async fn declare_delaying(channel: &Channel, kind: &str) -> lapin::Result<()> {
    let (delaying, arguments) =
        (ExchangeKind::Custom("x-delayed-message".into()), table([("x-delayed-type", text(kind))]));
    let options = lapin::options::ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare("later".into(), delaying, options, arguments).await
}

impl Node {
    async fn browse(&self, queue: &str, query: &str) -> Value {
        self.fetch(&format!("queues/%2F/{queue}/messages?{query}")).await
    }
}

#[tokio::test]
async fn a_delayed_message_is_never_early_and_outlives_its_leader() {
    let mut nodes = ready_cluster().await;
    nodes[0].channel().await.1.declare("q").await;
    let leader = leader_of(&nodes, 0, "q").await;
    let (_connection, channel) = nodes[(leader + 1) % 3].channel().await;
    let began = Instant::now();
    for (body, delay) in [("hour", HOUR), ("1500", text("1500")), ("700", Double(700.0)), ("0", LongInt(0))] {
        send(&channel, "q", body, with("x-delay", delay)).await;
    }
    nodes[leader].kill();
    let mut consumer = channel.subscribe("q").await;
    let mut bodies = Vec::new();
    for _ in 0..3 {
        bodies.push(body(&next(&mut consumer).await));
        assert!(began.elapsed() >= Duration::from_millis(bodies.last().unwrap().parse().unwrap()));
    }
    bodies.sort();
    assert_eq!((bodies, channel.count("q").await.unwrap()), (["0", "1500", "700"].map(String::from).into(), 0));
    assert_eq!(nodes[(leader + 1) % 3].fetch("queues/%2F/q").await["messages_delayed"], 1);
    assert_eq!(channel.queue_purge("q".into(), Default::default()).await.unwrap(), 1);
}

#[tokio::test]
async fn a_delaying_exchange_routes_by_the_bindings_of_the_time_when_the_delay_ends() {
    let mut node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_delaying(&channel, "topic").await.unwrap();
    channel.declare("q").await;
    channel.send_with("later", "a.b", "m", with("x-delay", LongInt(2000))).await;
    channel.bind("q", "later", "a.*").await;
    assert_eq!(refusal(declare_delaying(&channel, "direct").await).0, 406);
    node.restart();
    let (_connection, channel) = node.channel().await;
    let delivery = next(&mut channel.subscribe("q").await).await;
    assert_eq!((delivery.exchange.as_str(), delivery.routing_key.as_str(), &*body(&delivery)), ("later", "a.b", "m"));
    assert_eq!(delivery.properties, with("x-delay", LongInt(2000)));
}

#[tokio::test]
async fn a_delay_that_is_not_positive_or_is_no_time_is_none() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_delaying(&channel, "fanout").await.unwrap();
    channel.declare("q").await;
    channel.bind("q", "later", "").await;
    for value in [LongInt(-10_000), LongLongInt(i64::MAX), text("soon"), text("-5"), Double(0.5), Boolean(true)] {
        for exchange in ["", "later"] {
            assert!(
                soon(channel.send_with(exchange, "q", "now", with("x-delay", value.clone())).await)
                    .await
                    .unwrap()
                    .is_ack()
            );
            assert_eq!(channel.drain("q").await, ["now"], "{value:?}");
        }
    }
}

#[tokio::test]
async fn a_delaying_exchange_delays_a_dead_letter_each_time() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_delaying(&channel, "fanout").await.unwrap();
    channel.declare_with("work", table([("x-dead-letter-exchange", text("later"))])).await.unwrap();
    channel.bind("work", "later", "").await;
    send(&channel, "work", "retried", with("x-delay", LongInt(400))).await;
    let mut consumer = channel.subscribe("work").await;
    let mut delivery = next(&mut consumer).await;
    for _ in 0..2 {
        let began = Instant::now();
        delivery.reject(Default::default()).await.unwrap();
        delivery = next(&mut consumer).await;
        assert!(began.elapsed() >= Duration::from_millis(400));
    }
}

#[tokio::test]
async fn what_falls_due_for_a_full_queue_waits_for_room() {
    let mut node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_delaying(&channel, "fanout").await.unwrap();
    channel
        .declare_with("q", table([("x-max-length", LongInt(2)), ("x-overflow", text("reject-publish"))]))
        .await
        .unwrap();
    channel.bind("q", "later", "").await;
    for body in numbered(0..5) {
        assert!(
            soon(channel.send_with("later", "", &body, with("x-delay", LongInt(50))).await).await.unwrap().is_ack()
        );
    }
    node.queue_when("q", |queue| queue["messages_ready"] == 2 && queue["messages_awaiting_room"] == 3).await;
    node.restart();
    assert_eq!(node.channel().await.1.drain("q").await, numbered(0..5));
}

#[tokio::test]
async fn a_backup_and_a_mirror_carry_the_ids_of_messages_that_have_gone() {
    let ([source, restored, standby], file) =
        ([ready_node().await, ready_node().await, ready_node().await], tempfile::NamedTempFile::new().unwrap());
    let id = |id: &str| BasicProperties::default().with_message_id(id.into());
    let (_connection, channel) = source.channel().await;
    channel.declare_with("q", table([("x-deduplication-window", HOUR)])).await.unwrap();
    send(&channel, "q", "paid", id("paid")).await;
    assert_eq!(channel.drain("q").await, ["paid"]);
    printed(source.cli(&["backup"]).arg(file.path()));
    printed(restored.cli(&["restore"]).arg(file.path()));
    let mirror = json!({ "value": { "src-uri": source.uri(), "src-queue": "q" } });
    standby.call("PUT", "parameters/mirror/%2F/m", mirror).await;
    standby.queue_when("q", |queue| queue["deduplication"]["ids"] == 1).await;
    printed(&mut standby.cli(&["links", "promote", "m"]));
    for node in [restored, standby] {
        let (_connection, channel) = node.channel().await;
        for body in ["paid", "new"] {
            send(&channel, "q", body, id(body)).await;
        }
        assert_eq!(channel.drain("q").await, ["new"]);
    }
}

#[tokio::test]
async fn a_bad_value_is_refused_by_its_name() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    let (code, reason) = refusal(soon(channel.send_with("", "q", "", with("x-group-id", Boolean(true))).await).await);
    assert!(code == 406 && reason.contains("x-group-id"), "{reason}");
    for (name, value) in [
        ("x-deduplication-window", LongInt(0)),
        ("x-delayed-retry-min", text("1s")),
        ("x-delayed-retry-type", text("some")),
    ] {
        let (code, reason) = refusal(node.channel().await.1.declare_with("q", table([(name, value)])).await);
        assert!(code == 406 && reason.contains(name), "{reason}");
    }
    assert!(refusal(declare_delaying(&node.channel().await.1, "x-delayed-message").await).1.contains("x-delayed-type"));
    let (_connection, channel) = node.channel().await;
    for window in [text("500"), LongInt(500)] {
        channel.declare_with("q", table([("x-deduplication-window", window)])).await.unwrap();
    }
}

#[tokio::test]
async fn a_duplicate_is_confirmed_and_left_out_until_its_id_is_forgotten_which_shows() {
    let mut node = ready_node().await;
    let definition = json!({ "deduplication-window": "3600000", "deduplication-max-ids": 3, "max-length": 4, "overflow": "reject-publish" });
    node.call("PUT", "policies/%2F/once", json!({ "pattern": "^q$", "definition": definition })).await;
    let id = |id: &str| BasicProperties::default().with_message_id(id.into());
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    for body in ["a", "b", "a", "c"] {
        send(&channel, "q", body, id(body)).await;
    }
    node.restart();
    let (_connection, channel) = node.channel().await;
    for (body, is_taken) in [("b", true), ("d", true), ("d", true), ("e", false)] {
        assert_eq!(send(&channel, "q", body, id(body)).await.is_ack(), is_taken, "{body}");
    }
    assert_eq!(node.fetch("queues/%2F/q").await["deduplication"], json!({ "ids": 3, "duplicates": 3, "evicted": 1 }));
    assert_eq!(channel.drain("q").await, ["a", "b", "c", "d"]);
    send(&channel, "q", "e", id("e")).await;
    assert_eq!(channel.drain("q").await, ["e"]);

    channel.declare_with("brief", table([("x-deduplication-window", LongInt(1))])).await.unwrap();
    for _ in 0..2 {
        send(&channel, "brief", "a", id("a")).await;
        node.queue_when("brief", |queue| queue["deduplication"]["ids"] == 0).await;
    }
    assert_eq!(channel.drain("brief").await, ["a", "a"]);
}

#[tokio::test]
async fn a_busy_group_holds_up_only_itself_and_a_retry_keeps_its_order() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    let arguments = table([
        ("x-delayed-retry-type", text("failed")),
        ("x-delayed-retry-min", LongInt(200)),
        ("x-delayed-retry-max", HOUR),
    ]);
    channel.declare_with("q", arguments).await.unwrap();
    send_in_groups(&channel, "q", &["a1", "a2", "a3", "b1", "b2"]).await;
    let (a1, b1) = (channel.get("q").await.unwrap(), channel.get("q").await.unwrap());
    assert_eq!(([body(&a1), body(&b1)], channel.count("q").await.unwrap()), (["a1", "b1"].map(String::from), 3));
    assert!(channel.get("q").await.is_none());
    b1.ack(Default::default()).await.unwrap();
    assert_eq!(channel.drain("q").await, ["b2"]);

    a1.nack(BasicNackOptions { requeue: true, multiple: false }).await.unwrap();
    let (a1, began) = (channel.get("q").await.unwrap(), Instant::now());
    a1.reject(BasicRejectOptions { requeue: true }).await.unwrap();
    let mut consumer = channel.subscribe("q").await;
    for expected in ["a1", "a2", "a3"] {
        let delivery = next(&mut consumer).await;
        assert!(body(&delivery) == expected && began.elapsed() >= Duration::from_millis(400));
        delivery.ack(Default::default()).await.unwrap();
    }
    node.queue_when("q", |queue| queue["groups"] == 0).await;
}

#[tokio::test]
async fn a_group_pushes_out_its_own_oldest_and_a_purge_leaves_it_held() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel
        .declare_with("q", table([("x-max-length", LongInt(3)), ("x-group-header", text("customer"))]))
        .await
        .unwrap();
    send(&channel, "q", "a1", with("customer", text("a"))).await;
    let held = channel.get("q").await.unwrap();
    send_in_groups(&channel, "q", &["a2", "a3", "b1", "a4"]).await;
    assert_eq!(column(&node.browse("q", "state=ready").await, "payload"), json!(["b1", "a3", "a4"]));
    assert_eq!(channel.queue_purge("q".into(), Default::default()).await.unwrap(), 3);
    send_in_groups(&channel, "q", &["a5", "b2"]).await;
    assert_eq!(channel.drain("q").await, ["b2"]);
    held.ack(Default::default()).await.unwrap();
    assert_eq!(channel.drain("q").await, ["a5"]);
}

fn dying_into(queue: &str, limit: &'static str, value: i32) -> lapin::types::FieldTable {
    table([("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text(queue)), (limit, LongInt(value))])
}

#[tokio::test]
async fn a_group_is_pushed_out_and_redriven_in_its_order() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare_with("q", dying_into("dead", "x-max-length", 4)).await.unwrap();
    channel.declare_with("dead", table([("x-delayed-retry-min", HOUR)])).await.unwrap();
    channel.declare("other").await;
    send_in_groups(&channel, "q", &["a1", "a2", "a3", "b1", "c1", "d1", "e1"]).await;
    node.holds("dead", 3).await;
    assert_eq!(column(&node.browse("dead", "").await, "payload"), json!(["a1", "a2", "a3"]));
    channel.get("dead").await.unwrap().reject(BasicRejectOptions { requeue: true }).await.unwrap();
    assert_eq!(channel.count("dead").await.unwrap(), 2);
    assert_eq!(node.fetch("overview").await["queue_totals"]["messages"], 7);
    let redrive = json!({ "ids": column(&node.browse("dead", "").await, "id"), "to": "other" });
    node.call("POST", "queues/%2F/dead/messages/redrive", redrive).await;
    assert_eq!(column(&node.browse("other", "").await, "payload"), json!(["a1", "a2", "a3"]));
}

#[tokio::test]
async fn a_redriven_message_can_die_the_same_deaths_again() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("archive").await;
    for (queue, next) in [("dead", "archive"), ("q", "dead")] {
        channel.declare_with(queue, dying_into(next, "x-message-ttl", 0)).await.unwrap();
    }
    channel.send("", "q", "again").await;
    node.holds("archive", 1).await;
    printed(&mut node.cli(&["redrive", "archive", "--all", "--to", "q"]));
    node.holds("archive", 1).await;
    let deaths = &node.browse("archive", "").await[0]["properties"]["headers"]["x-death"];
    assert_eq!(column(deaths, "count"), json!([2, 2]));
}

#[tokio::test]
async fn a_promoted_copy_keeps_the_groups_that_its_queue_reads_from_another_header() {
    let (source, standby) = (ready_node().await, ready_node().await);
    let (_connection, channel) = source.channel().await;
    channel.declare_with("q", table([("x-group-header", text("customer"))])).await.unwrap();
    for body in ["a1", "a2"] {
        send(&channel, "q", body, with("customer", text("a"))).await;
    }
    standby
        .call("PUT", "parameters/mirror/%2F/m", json!({ "value": { "src-uri": source.uri(), "src-queue": "q" } }))
        .await;
    standby.holds("q", 2).await;
    standby.call("DELETE", "parameters/mirror/%2F/m", Value::Null).await;
    standby.queue_when("q", |queue| queue["groups"] == 1).await;
}

#[tokio::test]
async fn browsing_changes_nothing_and_a_change_takes_all_of_its_messages_or_none() {
    let nodes = ready_cluster().await;
    let [node, other, _] = &nodes;
    node.call("DELETE", "replicas/%2F/n2", Value::Null).await;
    crate::eventually("its files to go", async || (!other.data_dir().join("group-1").exists()).then_some(())).await;
    let (_connection, channel) = node.channel().await;
    let dying = table([("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text("dead"))]);
    channel.declare_with("q", dying).await.unwrap();
    channel.declare("dead").await;
    channel.bind("q", "amq.direct", "key").await;
    for body in numbered(0..5) {
        channel.send("amq.direct", "key", &body).await;
    }
    send(&channel, "q", "late", with("x-delay", HOUR)).await;
    let held = channel.get("q").await.unwrap();
    let all = other.browse("q", "").await;
    assert_eq!(column(&all, "payload"), json!(["1", "2", "3", "4", "late", "0"]));
    assert_eq!(column(&other.browse("q", "offset=3&count=3").await, "state"), json!(["ready", "delayed", "unacked"]));
    assert!(printed(&mut other.cli(&["browse", "q", "--state", "delayed"])).ends_with("late\n"));
    let id = |place: usize| all[place]["id"].as_str().unwrap();

    assert!(complaint(&mut other.cli(&["redrive", "q", id(0), id(5), "--delete"])).contains(id(5)));
    assert!(complaint(&mut other.cli(&["redrive", "q", id(0), "--to", "missing"])).contains("no queue 'missing'"));
    assert!(complaint(&mut other.cli(&["redrive", "q", id(0)])).contains("never dead-lettered"));
    node.add_user("ann", "management").await;
    for (rights, status) in [(["", "", "^dead$"], 401), (["", "", "^q$"], 200)] {
        node.grant("ann", rights).await;
        assert_eq!(node.call_as("ann:ann", "GET", "queues/%2F/q/messages", Value::Null).await.0, status);
        let redrive = json!({ "ids": [id(0)], "to": "dead" });
        assert_eq!(node.call_as("ann:ann", "POST", "queues/%2F/q/messages/redrive", redrive).await.0, 401);
    }
    assert_eq!(column(&node.browse("q", "").await, "id"), column(&all, "id"));

    assert_eq!(printed(&mut other.cli(&["redrive", "q", id(1), id(4), "--delete"])), "Deleted 2 messages.\n");
    held.reject(Default::default()).await.unwrap();
    let first = channel.get("q").await.unwrap();
    assert!(body(&first) == "1" && !first.redelivered);
    first.reject(Default::default()).await.unwrap();
    node.holds("dead", 2).await;
    assert_eq!(printed(&mut other.cli(&["redrive", "dead", "--all"])), "Moved 2 messages.\n");
    assert_eq!(column(&node.browse("q", "").await, "routing_key"), json!(vec!["key"; 4]));
    assert_eq!(
        (channel.drain("q").await, channel.count("dead").await.unwrap()),
        (["3", "4", "0", "1"].map(String::from).into(), 0)
    );
}

#[tokio::test]
async fn a_backup_keeps_delays_and_the_order_of_groups() {
    let (node, restored, file) = (ready_node().await, ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let (_connection, channel) = node.channel().await;
    channel.declare_with("q", table([("x-delayed-retry-min", HOUR)])).await.unwrap();
    declare_delaying(&channel, "fanout").await.unwrap();
    channel.send_with("later", "", "postponed", with("x-delay", HOUR)).await;
    send(&channel, "q", "late", with("x-delay", LongInt(7_200_000))).await;
    send_in_groups(&channel, "q", &["a1", "b1", "a2", "b2", "b3"]).await;
    channel.get("q").await.unwrap().reject(BasicRejectOptions { requeue: true }).await.unwrap();
    assert_eq!(channel.count("q").await.unwrap(), 4);
    printed(node.cli(&["backup"]).arg(file.path()));
    printed(restored.cli(&["restore"]).arg(file.path()));
    let delayed = restored.browse("q", "state=delayed").await;
    assert_eq!(column(&delayed, "payload"), json!(["a1", "late"]));
    assert!((3_500_000..=3_600_001).contains(&delayed[0]["due_in"].as_u64().unwrap()));
    assert_eq!(restored.fetch("exchanges/%2F/later").await["messages_delayed"], 1);
    let (_connection, channel) = restored.channel().await;
    let mut consumer = channel.subscribe("q").await;
    for expected in ["b1", "b2", "b3"] {
        let delivery = next(&mut consumer).await;
        assert_eq!(body(&delivery), expected);
        delivery.ack(Default::default()).await.unwrap();
    }
    assert_eq!(channel.count("q").await.unwrap(), 1);
}

#[tokio::test]
async fn the_example_processes_each_message_once_while_leaders_are_killed() {
    let report = printed(&mut std::process::Command::new(crate::process::example("exactly_once")));
    assert!(report.contains("each exactly once"), "{report}");
}
