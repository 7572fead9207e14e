//! Shovels with a broker at one end that speaks only AMQP 0-9-1.

use super::super::ready_node;
use crate::client::{Shorthand, numbered};
use crate::eventually;
use crate::process::Node;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::{Frame, FrameKind, Method, put_method};
use serde_json::json;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// Makes a node look like a busy RabbitMQ: it has no links, and gives every queue's length as 0.
struct Disguise {
    uri: String,
    /// What its clients have taken.
    sent_bytes: Arc<AtomicUsize>,
}

impl Disguise {
    async fn of(node: &Node) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), node.amqp.clone());
        let disguise = Self { uri: format!("amqp://{}", listener.local_addr().unwrap()), sent_bytes: Arc::default() };
        let sent_bytes = disguise.sent_bytes.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass_on(client, TcpStream::connect(&target).await.unwrap(), sent_bytes.clone()));
            }
        });
        disguise
    }
}

async fn pass_on(client: TcpStream, broker: TcpStream, sent_bytes: Arc<AtomicUsize>) -> std::io::Result<()> {
    let ((mut requests, mut to_client), (mut replies, mut to_broker)) = (client.into_split(), broker.into_split());
    tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_broker).await });
    let mut input = Vec::with_capacity(1 << 18);
    while replies.read_buf(&mut input).await? > 0 {
        while let Some(frame) = Frame::parse(&input, 1 << 20).unwrap() {
            let (mut out, len) = (Vec::new(), frame.wire_len());
            match (frame.kind == FrameKind::Method).then(|| Method::parse(frame.payload).unwrap()) {
                Some(mut method) => {
                    match &mut method {
                        Method::ConnectionStart { properties, .. } => *properties = Table::default(),
                        Method::QueueDeclareOk { messages, .. } => *messages = 0,
                        _ => {}
                    }
                    put_method(&mut out, frame.channel, &method);
                }
                None => out.extend(&input[..len]),
            }
            input.drain(..len);
            to_client.write_all(&out).await?;
            sent_bytes.fetch_add(len, SeqCst);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_stalled_destination_does_not_stop_the_reading_and_the_prefetch_bounds_the_bytes() {
    let (source, stalled) = (ready_node().await, Node::alone_with(&["--memory-limit=1"]));
    let (disguise, (_connection, channel)) = (Disguise::of(&source).await, source.channel().await);
    channel.declare("q").await;
    channel.fill("q", vec![" ".repeat(1 << 20); 100]).await;
    let value = json!({ "src-uri": disguise.uri, "src-queue": "q", "dest-uri": stalled.ready().await.uri(), "dest-queue": "q" });
    source.set_link("shovel", "s", value).await;
    let held = source.queue_when("q", |queue| queue["messages_unacknowledged"].as_u64() > Some(64)).await;
    let held = held["messages_unacknowledged"].as_u64().unwrap() as usize;
    eventually("all that is held to be read", async || (disguise.sent_bytes.load(SeqCst) > held << 20).then_some(()))
        .await;
    assert!(source.fetch("queues/%2F/q").await["messages_ready"].as_u64() >= Some(20));
}

#[tokio::test]
async fn a_shovel_that_deletes_itself_trusts_no_count_and_creates_no_source() {
    let (source, node) = (ready_node().await, ready_node().await);
    let (disguise, (_connection, channel)) = (Disguise::of(&source).await, source.channel().await);
    channel.declare("q").await;
    channel.fill("q", numbered(0..2000)).await;
    for (name, uri, queue) in [("mistaken", &source.uri(), "other"), ("move", &disguise.uri, "q")] {
        let value = json!({ "src-uri": uri, "src-queue": queue, "src-delete-after": "queue-length", "dest-uri": "amqp://", "dest-queue": "q" });
        node.set_link("shovel", name, value).await;
    }
    let names = async || super::super::column(&node.fetch("parameters/shovel").await, "name");
    eventually("its end", async || (names().await == json!(["mistaken"])).then_some(())).await;
    assert_eq!(node.take_all("q").await, numbered(0..2000));
    node.link_when("mistaken", |link| link["last_error"].as_str().is_some_and(|it| it.contains("no queue 'other'")))
        .await;
    assert_eq!(super::super::column(&source.fetch("queues").await, "name"), json!(["q"]));
}

#[tokio::test]
async fn a_message_that_its_exchange_routes_nowhere_waits_and_the_status_says_for_what() {
    let (node, destination) = (ready_node().await, ready_node().await);
    let (disguise, (_one, here), (_other, there)) =
        (Disguise::of(&destination).await, node.channel().await, destination.channel().await);
    for (name, uri) in [("plain", disguise.uri), ("lockstep", destination.uri())] {
        here.declare(name).await;
        here.fill(name, numbered(0..50)).await;
        let value = json!({ "src-uri": "amqp://", "src-queue": name, "dest-uri": uri, "dest-exchange": "amq.direct", "reconnect-delay": 1 });
        node.set_link("shovel", name, value).await;
        let cause = format!("exchange 'amq.direct' routes the key '{name}' to no queue");
        node.link_when(name, |link| {
            link["failures"].as_u64() > Some(1) && link["last_error"].to_string().contains(&cause)
        })
        .await;
        there.declare(name).await;
        there.bind(name, "amq.direct", name).await;
        node.holds(name, 0).await;
        assert_eq!(destination.take_all(name).await, numbered(0..50));
    }
}

#[tokio::test]
async fn those_behind_a_message_that_waits_arrive_once_and_a_delayed_one_is_waited_for() {
    let (node, destination) = (ready_node().await, ready_node().await);
    let (disguise, (_one, here), (_other, there)) =
        (Disguise::of(&destination).await, node.channel().await, destination.channel().await);
    for channel in [&here, &there] {
        channel.declare("q").await;
    }
    here.bind("q", "amq.fanout", "").await;
    there.bind("q", "amq.direct", "bound").await;
    for (number, body) in numbered(0..10).iter().enumerate() {
        here.send("amq.fanout", if number == 3 { "unbound" } else { "bound" }, body).await;
    }
    let delayed = lapin::BasicProperties::default().with_headers(crate::client::table([("x-delay", 5000.into())]));
    here.send_with("amq.fanout", "bound", "delayed", delayed).await.await.unwrap();
    let value = json!({
        "src-uri": "amqp://", "src-queue": "q", "src-delete-after": "queue-length",
        "dest-uri": [disguise.uri, format!("amqp://{}", crate::process::free_address())], "dest-exchange": "amq.direct", "reconnect-delay": 1,
    });
    node.set_link("shovel", "s", value).await;
    node.link_when("s", |link| link["failures"].as_u64() > Some(3)).await;
    assert_eq!(node.fetch("queues/%2F/q").await["message_stats"]["redeliver"], 0);
    there.bind("q", "amq.direct", "unbound").await;
    eventually("its end", async || (node.fetch("parameters/shovel").await == json!([])).then_some(())).await;
    destination.holds("q", 11).await;
    node.holds("q", 0).await;
}
