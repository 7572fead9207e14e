//! Prefetch, and the kinds of consumer.

use crate::client::{Shorthand, body, next, numbered, refusal, table, text};
use crate::process::Node;
use crate::raw::Raw;
use lapin::options::*;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;

fn qos(prefetch_count: u16) -> Method {
    Method::BasicQos { prefetch_size: 0, prefetch_count, global: false }
}

#[tokio::test]
async fn qos_resizes_a_running_consumer_only_for_a_client_that_expects_it() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    for (product, held) in [("py-amqp", 3), ("Pika Python Client Library", 1)] {
        let queue = &held.to_string();
        channel.declare(queue).await;
        let mut raw = Raw::open_with(&node, Table::default().with_string("product", product), 0).await;
        raw.ask(1, qos(1)).await;
        raw.consume(queue).await;
        raw.ask(1, qos(3)).await;
        channel.fill(queue, numbered(0..10)).await;
        assert_eq!(channel.count(queue).await.unwrap(), 10 - held);
    }
}

#[tokio::test]
async fn a_shared_prefetch_takes_turns_among_the_queues() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.basic_qos(1, BasicQosOptions { global: true }).await.unwrap();
    for queue in ["a", "b"] {
        channel.declare(queue).await;
        channel.fill(queue, numbered(0..5)).await;
    }
    let mut consumers = [channel.subscribe("a").await, channel.subscribe("b").await];
    for turn in [0, 0, 1, 0, 1, 0, 1] {
        let delivery = next(&mut consumers[turn]).await;
        assert_eq!(
            channel.count("a").await.unwrap() + channel.count("b").await.unwrap(),
            10 - delivery.delivery_tag as u32
        );
        delivery.ack(Default::default()).await.unwrap();
    }
}

#[tokio::test]
async fn a_single_active_consumer_yields_to_a_higher_priority_once_it_has_settled_and_fails_over() {
    let mut nodes = Node::cluster();
    let ((_first, low), (_second, high)) = (nodes[0].channel().await, nodes[1].channel().await);
    low.declare_with("q", table([("x-single-active-consumer", true.into()), ("x-queue-type", text("quorum"))]))
        .await
        .unwrap();
    let mut first = low.subscribe("q").await;
    low.fill("q", ["0"]).await;
    let held = next(&mut first).await;
    let mut second =
        high.basic_consume("q".into(), "".into(), Default::default(), table([("x-priority", 1.into())])).await.unwrap();
    low.fill("q", ["1"]).await;
    assert_eq!(low.count("q").await.unwrap(), 1);
    held.ack(Default::default()).await.unwrap();
    assert_eq!(body(&next(&mut second).await), "1");
    nodes[1].restart();
    assert_eq!(body(&next(&mut first).await), "1");
}

#[tokio::test]
async fn an_exclusive_consumer_keeps_others_out_on_every_node_until_it_leaves() {
    let nodes = Node::cluster();
    let (_connection, owner) = nodes[0].channel().await;
    owner.declare("q").await;
    let exclusive = BasicConsumeOptions { exclusive: true, ..Default::default() };
    owner.basic_consume("q".into(), "only".into(), exclusive, table([])).await.map(std::mem::forget).unwrap();
    let consume =
        async || nodes[2].channel().await.1.basic_consume("q".into(), "".into(), Default::default(), table([])).await;
    assert_eq!(refusal(consume().await).0, 403);
    owner.basic_cancel("only".into(), Default::default()).await.unwrap();
    consume().await.unwrap();
}

#[tokio::test]
async fn a_client_that_did_not_ask_for_notices_gets_none() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("deleted").await;
    channel.declare_with("timed", table([("x-consumer-timeout", 50.into())])).await.unwrap();
    let mut raw = Raw::open(&node).await;
    raw.consume("deleted").await;
    channel.queue_delete("deleted".into(), Default::default()).await.unwrap();
    raw.consume("timed").await;
    channel.fill("timed", ["held"]).await;
    assert!(matches!(raw.method().await, Method::BasicDeliver { .. }));
    assert!(
        matches!(raw.method().await, Method::ChannelClose { code: 406, text, .. } if text.to_text().contains("timeout"))
    );
    assert_eq!(channel.drain("timed").await, ["held"]);
}

#[tokio::test]
async fn a_channel_that_deletes_its_consumers_queue_is_answered_before_the_cancel() {
    let node = Node::alone();
    node.channel().await.1.declare("q").await;
    let capabilities = Table::default().with_bool("consumer_cancel_notify", true);
    let mut raw = Raw::open_with(&node, Table::default().with("capabilities", capabilities.as_value()), 0).await;
    raw.consume("q").await;
    let delete = Method::QueueDelete { queue: "q".into(), if_unused: false, if_empty: false, no_wait: false };
    assert_eq!(raw.ask(1, delete).await, Method::QueueDeleteOk { messages: 0 });
    assert!(matches!(raw.method().await, Method::BasicCancel { .. }));
}
