//! No frame is larger than its receiver has agreed to. The raw client agrees on 4,096 bytes, and fails on any more.

use super::super::ready_node;
use crate::client::{Shorthand, next, table, text};
use crate::raw::Raw;
use lapin::BasicProperties;
use lockstep_protocol::amqp091::Method;

#[track_caller]
fn assert_misfit(method: &Method) {
    let is_expected = matches!(method, Method::ChannelClose { code: 406, text, .. } if text.to_text().contains("frame_max is 4096"));
    assert!(is_expected, "{method:?}");
}

#[tokio::test]
async fn a_message_whose_headers_outgrow_a_consumers_frames_closes_its_channel_and_is_kept() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare_with("q", table([("x-delivery-limit", 0.into())])).await.unwrap();
    let large = BasicProperties::default().with_headers(table([("padding", text(&" ".repeat(20_000)))]));
    channel.send_with("", "q", "large", large).await.await.unwrap();
    channel.fill("q", ["behind"]).await;

    let mut consumer = Raw::open(&node).await;
    consumer.consume("q").await;
    assert_misfit(&consumer.method().await);
    assert_misfit(&Raw::open(&node).await.ask(1, Method::BasicGet { queue: "q".into(), no_ack: true }).await);
    assert_eq!(channel.drain("q").await, ["large", "behind"]);
}

#[tokio::test]
async fn so_does_one_whose_headers_have_grown_by_its_death() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("dead").await;
    let arguments = [("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text("dead")), ("x-message-ttl", 0.into())];
    channel.declare_with("q", table(arguments)).await.unwrap();
    let almost = BasicProperties::default().with_headers(table([("padding", text(&" ".repeat(4000)))]));
    channel.send_with("", "q", "grown", almost).await.await.unwrap();

    let mut consumer = Raw::open(&node).await;
    consumer.consume("dead").await;
    assert_misfit(&consumer.method().await);
    assert_eq!(next(&mut channel.subscribe("dead").await).await.data, b"grown");
}
