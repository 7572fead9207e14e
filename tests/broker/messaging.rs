//! What a client does from day to day.

use crate::client::{Shorthand, body, next, numbered, refusal, table, text};
use crate::process::Node;
use crate::raw::Raw;
use crate::{eventually, soon};
use futures_lite::StreamExt;
use lapin::options::*;
use lapin::{BasicProperties, Confirmation, ExchangeKind};
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;

#[tokio::test]
async fn what_was_confirmed_and_not_acked_survives_a_kill() {
    let mut node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel
        .exchange_declare(
            "x".into(),
            ExchangeKind::Fanout,
            ExchangeDeclareOptions { durable: true, ..Default::default() },
            table([]),
        )
        .await
        .unwrap();
    channel.bind("q", "x", "").await;
    channel.queue_declare("transient".into(), Default::default(), table([])).await.unwrap();
    channel.fill("q", numbered(0..100)).await;
    channel.get("q").await.unwrap().ack(Default::default()).await.unwrap();
    channel.get("q").await.unwrap();

    node.restart();
    let (_connection, channel) = node.channel().await;
    channel.send("x", "", "100").await.await.unwrap();
    let held = channel.get("q").await.unwrap();
    assert_eq!((body(&held), held.redelivered), ("1".into(), true));
    assert_eq!(channel.drain("q").await, numbered(2..101));
    assert_eq!(refusal(channel.count("transient").await).0, 404);
}

#[tokio::test]
async fn each_kind_of_exchange_routes_and_the_unroutable_comes_back() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    for (queue, key) in [("direct", "a.b"), ("fanout", "ignored"), ("topic", "*.b.#")] {
        channel.declare(queue).await;
        channel.bind(queue, &format!("amq.{queue}"), key).await;
    }
    channel.declare("headers").await;
    let wanted = table([("x-match", text("any")), ("key", text("a.b")), ("other", text("x"))]);
    channel.queue_bind("headers".into(), "amq.headers".into(), "".into(), Default::default(), wanted).await.unwrap();
    for (queue, expected) in [
        ("direct", &["a.b"][..]),
        ("fanout", &["a.b", "c.b.d", "b"]),
        ("topic", &["a.b", "c.b.d"]),
        ("headers", &["a.b"]),
    ] {
        for key in ["a.b", "c.b.d", "b"] {
            let properties = BasicProperties::default().with_headers(table([("key", text(key))]));
            channel.send_with(&format!("amq.{queue}"), key, key, properties).await;
        }
        assert_eq!(channel.drain(queue).await, expected);
    }

    channel.queue_unbind("direct".into(), "amq.direct".into(), "a.b".into(), table([])).await.unwrap();
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    let confirm =
        channel.basic_publish("amq.direct".into(), "a.b".into(), mandatory, b"back", Default::default()).await;
    let Confirmation::Ack(Some(returned)) = soon(confirm.unwrap()).await.unwrap() else {
        panic!("it was not returned")
    };
    assert_eq!((returned.reply_code, body(&returned)), (312, "back".into()));
}

#[tokio::test]
async fn prefetch_holds_deliveries_back_and_requeues_keep_their_places() {
    let node = Node::alone();
    let (connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..6)).await;
    let worker = connection.create_channel().await.unwrap();
    worker.basic_qos(3, Default::default()).await.unwrap();
    let mut consumer = worker.subscribe("q").await;
    let [first, second, third] = [next(&mut consumer).await, next(&mut consumer).await, next(&mut consumer).await];
    let queue = node.queue_when("q", |queue| queue["messages_unacknowledged"] == 3).await;
    assert_eq!([&queue["messages"], &queue["messages_ready"]], [6, 3]);
    assert_eq!([&queue["type"], &queue["leader"], &queue["members"][0]], ["quorum", "solo", "solo"]);

    worker.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    third.reject(BasicRejectOptions { requeue: true }).await.unwrap();
    second.nack(BasicNackOptions { requeue: false, multiple: false }).await.unwrap();
    assert_eq!(body(&first), "0");
    worker.basic_recover(BasicRecoverOptions { requeue: true }).await.unwrap();
    assert_eq!(channel.drain("q").await, ["0", "2", "3", "4", "5"]);
}

#[tokio::test]
async fn a_dropped_connection_returns_its_messages_and_loses_its_exclusive_queue() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..5)).await;
    let mut raw = Raw::open(&node).await;
    let [passive, durable, auto_delete, no_wait] = [false; 4];
    let (queue, arguments) = ("".into(), Table::default());
    let declare = Method::QueueDeclare { queue, passive, durable, exclusive: true, auto_delete, no_wait, arguments };
    let Method::QueueDeclareOk { queue: own, .. } = raw.ask(1, declare).await else { panic!("it was not declared") };
    for _ in 0..3 {
        raw.ask(1, Method::BasicGet { queue: "q".into(), no_ack: false }).await;
    }
    let ask = async || refusal(node.channel().await.1.count(&own.to_text()).await).0;
    assert_eq!(ask().await, 405);

    drop(raw);
    eventually("the exclusive queue to go", async || (ask().await == 404).then_some(())).await;
    assert_eq!(channel.drain("q").await, numbered(0..5));
}

#[tokio::test]
async fn a_transaction_moves_a_message_between_queues_or_does_nothing() {
    let node = Node::alone();
    let (connection, channel) = node.channel().await;
    channel.declare("from").await;
    channel.declare("to").await;
    channel.fill("from", ["job"]).await;
    let mover = connection.create_channel().await.unwrap();
    mover.tx_select().await.unwrap();
    let tag = mover.get("from").await.unwrap().delivery_tag;
    mover.basic_ack(tag, Default::default()).await.unwrap();
    mover.send("", "to", "rolled back").await;
    mover.tx_rollback().await.unwrap();
    mover.basic_ack(tag, Default::default()).await.unwrap();
    mover.send("", "to", "committed").await;
    assert_eq!(mover.count("to").await.unwrap(), 0);
    mover.tx_commit().await.unwrap();
    mover.close(200, "".into()).await.unwrap();
    assert_eq!(channel.count("from").await.unwrap(), 0);
    assert_eq!(channel.drain("to").await, ["committed"]);
}

#[tokio::test]
async fn deleting_a_queue_cancels_its_consumer_and_cancelling_deletes_an_auto_delete_queue() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..3)).await;
    assert_eq!(channel.queue_purge("q".into(), Default::default()).await.unwrap(), 3);
    let mut consumer = channel.subscribe("q").await;
    channel.queue_delete("q".into(), Default::default()).await.unwrap();
    assert!(soon(consumer.next()).await.is_none());

    let auto_delete = QueueDeclareOptions { auto_delete: true, ..Default::default() };
    channel.queue_declare("brief".into(), auto_delete, table([])).await.unwrap();
    let consumer = channel.subscribe("brief").await;
    channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    assert_eq!(refusal(channel.count("brief").await).0, 404);
}

#[tokio::test]
async fn a_consumer_that_does_not_read_holds_only_its_credit_and_a_drain_gives_the_disk_back() {
    let mut node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", (0..80).map(|number| number.to_string() + &" ".repeat(1 << 20))).await;
    let mut stuck = Raw::open(&node).await;
    stuck.consume("q").await;
    channel.fill("q", ["80"]).await;
    assert!(channel.count("q").await.unwrap() > 40);

    node.restart();
    let (_connection, channel) = node.channel().await;
    assert!(node.disk_bytes() > 80 << 20);
    let mut consumer = channel.subscribe("q").await;
    for expected in numbered(0..81) {
        let delivery = next(&mut consumer).await;
        assert_eq!(body(&delivery), expected);
        delivery.ack(Default::default()).await.unwrap();
    }
    eventually("the disk to be given back", async || (node.disk_bytes() < 8 << 20).then_some(())).await;
}
