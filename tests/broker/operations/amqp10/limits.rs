//! Each at its limit, and far above it.

use super::super::limits::{Bystander, capped_node};
use super::Wire;
use crate::peer::{Heard, Peer, encode, message};
use lockstep_protocol::wire::amqp10::{Descriptor, put_frame};
use serde_json::json;

fn with_property(bytes: usize) -> Vec<u8> {
    encode(|sections| {
        sections.describe(Descriptor::ApplicationProperties).map(|it| _ = it.string("k").string("x".repeat(bytes)));
        sections.describe(Descriptor::Data).binary(b"");
    })
}

fn with_body(bytes: usize) -> Vec<u8> {
    encode(|sections| _ = sections.describe(Descriptor::Data).binary(&vec![0; bytes]))
}

fn with_depth(depth: usize) -> Vec<u8> {
    super::bad_input::value_section(&super::bad_input::nested(depth as u32))
}

#[tokio::test]
async fn of_a_message() {
    let node = capped_node().await;
    let bystander = Bystander::at(&node).await;
    node.call("PUT", "queues/%2F/q", json!({ "durable": true })).await;
    for (make, fits, refusal) in [
        (with_property as fn(usize) -> Vec<u8>, 89 << 10, "delivery amqp:link:message-size-exceeded"),
        (with_body, (16 << 20) - 100, "delivery amqp:link:message-size-exceeded"),
        (with_depth, 95, "delivery amqp:decode-error"),
    ] {
        let mut wire = Wire::open(&node).await;
        wire.sender(0, "q").await;
        wire.peer.send(0, None, &make(fits));
        assert_eq!(wire.outcome().await.0, Descriptor::Accepted);
        wire.peer.send(0, None, &make(2 * fits));
        wire.fails_with(refusal).await;
    }
    bystander.is_unharmed().await;
}

#[tokio::test]
async fn of_a_connection() {
    let node = capped_node().await;
    let bystander = Bystander::at(&node).await;
    node.call("PUT", "queues/%2F/q", json!({ "durable": true })).await;
    let mut wire = Wire::open(&node).await;
    for handle in 1..4096 {
        wire.sender(handle, "q").await;
    }
    wire.peer.attach(0, Descriptor::Coordinator, |_| {});
    wire.credit_for(0).await;
    for _ in 0..4096 {
        wire.peer.declare(0);
        assert_eq!(wire.outcome().await.0, Descriptor::Declared);
    }
    wire.peer.declare(0);
    wire.fails_with("delivery amqp:resource-limit-exceeded").await;
    wire.peer.send(4095, None, &message("m"));
    assert_eq!(wire.outcome().await.0, Descriptor::Accepted);
    wire.peer.sender(u32::MAX, "q");
    wire.fails_with("connection amqp:connection:framing-error").await;

    let mut wire = Wire::open(&node).await;
    for channel in (1..2047).chain([u16::MAX]) {
        put_frame(&mut wire.peer.unsent, channel, Descriptor::Begin, |it| _ = it.null().uint(0).uint(1).uint(1));
    }
    for _ in 1..2047 {
        assert_eq!(wire.hear().await, Heard::Begun);
    }
    wire.fails_with("connection amqp:connection:framing-error").await;

    let mut wire = Wire::open(&node).await;
    wire.peer.sender(0, &"q".repeat(100 << 10));
    wire.fails_with("session amqp:resource-limit-exceeded").await;
    bystander.is_unharmed().await;
}

#[tokio::test]
async fn an_answer_that_would_outgrow_the_clients_frames_ends_the_connection() {
    let node = super::node_with_queue(json!({})).await;
    let mut wire = Wire::open(&node).await;
    wire.peer.put(Descriptor::Attach, |fields| {
        fields.string("n".repeat(5000)).uint(0).bool(true).null().null();
        fields.describe(Descriptor::Source).list(|source| _ = source.string("q"));
    });
    wire.fails_with("connection amqp:frame-size-too-small").await;
}

#[tokio::test]
async fn of_flows_that_wait_for_a_window() {
    let node = super::node_with_queue(json!({})).await;
    node.run(&["publish", "q", "waiting"]).await;
    let mut wire = Wire::dial(&node, Peer::new(super::super::ADMIN, 0, 0)).await;
    wire.peer.receiver(0, "q");
    wire.peer.flow(Some((0, 0, 1, false)));
    assert_eq!([wire.hear().await, wire.hear().await], [Heard::Begun, Heard::Attached(0)]);
    let is_held = async || (node.fetch("queues/%2F/q").await["messages_unacknowledged"] == 1).then_some(());
    crate::eventually("the delivery", is_held).await;
    (0..200_000).for_each(|_| wire.peer.flow(Some((0, 0, 1, false))));
    wire.fails_with("session amqp:resource-limit-exceeded").await;
}
