//! Windows, credit and transfers, frame by frame.

use super::{Wire, node_with_queue};
use crate::client::{Shorthand, numbered};
use crate::peer::{Heard, Peer, encode, message};
use lockstep_protocol::wire::amqp10::{Descriptor, Sections};
use serde_json::json;

#[tokio::test]
async fn credit_and_the_window_both_hold_deliveries_back_and_a_drain_follows_them() {
    let node = node_with_queue(json!({})).await;
    node.channel().await.1.fill("q", numbered(0..4)).await;
    let mut wire = Wire::dial(&node, Peer::new("guest:guest", 0, 1)).await;
    wire.peer.receiver(0, "q");
    wire.peer.flow(Some((0, 0, 3, false)));
    assert_eq!(wire.hear().await, Heard::Begun);
    assert_eq!(wire.message().await.text(), "0");
    node.queue_when("q", |queue| queue["messages_ready"] == 1).await;
    wire.peer.sender(1, "q");
    assert_eq!(wire.hear().await, Heard::Attached(1));
    wire.peer.window = 100;
    wire.peer.flow(Some((0, 1, 10, true)));
    for expected in numbered(1..4) {
        assert_eq!(wire.message().await.text(), expected);
    }
    assert_eq!(wire.news().await, Heard::Flow { handle: 0, count: 11, credit: 0, is_drained: true });
    wire.peer.send(1, None, &message("4"));
    assert_eq!(wire.outcome().await.0, Descriptor::Accepted);
    wire.peer.flow(Some((0, 11, 0, false)));
    assert_eq!(wire.hear().await, Heard::Flow { handle: 0, count: 11, credit: 0, is_drained: false });
    wire.peer.detach(0);
    assert_eq!(wire.news().await, Heard::Detached(0, String::new()));
    assert_eq!(node.take_all("q").await, numbered(0..5));
}

#[tokio::test]
async fn the_bare_message_survives_many_frames_a_restart_and_dead_lettering_byte_for_byte() {
    let mut node = node_with_queue(json!({ "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead" })).await;
    node.call("PUT", "queues/%2F/dead", json!({ "durable": true })).await;
    // An id in a wider form than it needs, and types that 0-9-1 lacks.
    let mut bare = b"\0\x53\x73\xc0\x07\x01\xb1\0\0\0\x01a\0\x53\x74\xc1\x09\x02\xa1\x01c\x73\0\0\0x".to_vec();
    bare.extend(encode(|it| {
        it.describe(Descriptor::Data).binary(&[1; 20_000]).describe(Descriptor::Data).binary(b"more");
        it.describe(Descriptor::Footer).map(|entries| _ = entries.symbol("x-sum").ulong(7));
    }));
    let mut wire = Wire::open(&node).await;
    wire.sender(0, "q").await;
    wire.peer.transfer(0, None, &message("aborted"), [true, false]);
    wire.peer.transfer(0, None, b"", [false, true]);
    let id = wire.peer.send(0, None, &bare);
    assert_eq!(wire.news().await, Heard::Settled(id..=id, Some(Descriptor::Accepted), Vec::new()));
    node.restart();
    let mut wire = Wire::open(node.ready().await).await;
    for (handle, queue, outcome) in [(0, "q", Descriptor::Rejected), (1, "dead", Descriptor::Accepted)] {
        wire.peer.receiver(handle, queue);
        wire.peer.flow(Some((handle, 0, 5, false)));
        let received = wire.message().await;
        assert!(Sections::checked(&received.payload).unwrap().bare == bare);
        wire.peer.settle(received.id, outcome, None);
    }
    wire.peer.put(Descriptor::Close, |_| {});
    assert_eq!(wire.news().await, Heard::Closed(String::new()));
    assert_eq!([node.take_all("q").await.len(), node.take_all("dead").await.len()], [0, 0]);
}

#[tokio::test]
async fn an_idle_connection_is_kept_alive_and_a_deleted_queue_ends_its_links() {
    let node = node_with_queue(json!({})).await;
    let mut idle = Wire::dial(&node, Peer::new("guest:guest", 100, 1)).await;
    assert_eq!([idle.hear().await, idle.hear().await], [Heard::Begun, Heard::Heartbeat]);
    let mut wire = Wire::open(&node).await;
    wire.peer.receiver(1, "q");
    wire.sender(0, "q").await;
    node.call("DELETE", "queues/%2F/q", json!(null)).await;
    wire.fails_with("link amqp:resource-deleted").await;
    wire.peer.send(0, None, &message("m"));
    assert_eq!(wire.outcome().await.0, Descriptor::Released);
    wire.fails_with("link amqp:resource-deleted").await;
}

#[tokio::test]
async fn what_a_link_has_prefetched_counts_towards_no_limit() {
    let node = node_with_queue(json!({ "x-delivery-limit": 0 })).await;
    node.channel().await.1.fill("q", ["held"]).await;
    let mut wire = Wire::open(&node).await;
    for (handle, default_outcome) in [(0, Some(Descriptor::Released)), (1, None), (2, Some(Descriptor::Accepted))] {
        wire.peer.attach(handle, Descriptor::Source, |fields| {
            fields.string("/queues/q").null().null().null().null().null().null().null();
            if let Some(outcome) = default_outcome {
                fields.describe(outcome).list(|_| {});
            }
        });
        wire.peer.flow(Some((handle, 0, 1, false)));
        assert_eq!(wire.message().await.text(), "held");
        wire.peer.detach(handle);
        assert_eq!(wire.news().await, Heard::Detached(handle, String::new()));
    }
    assert_eq!(node.take_all("q").await, ["held"]);
}

#[tokio::test]
async fn the_messages_of_one_application_are_in_no_group_when_they_are_sent_on() {
    let node = node_with_queue(json!({})).await;
    let (_connection, channel) = node.channel().await;
    channel.declare("next").await;
    let mut wire = Wire::open(&node).await;
    wire.sender(0, "next").await;
    wire.peer.receiver(1, "q");
    wire.peer.flow(Some((1, 0, 2, false)));
    for body in ["first", "second"] {
        channel.send_with("", "q", body, lapin::BasicProperties::default().with_app_id("shop".into())).await;
        let payload = wire.message().await.payload;
        wire.peer.send(0, None, &payload);
        assert_eq!(wire.outcome().await.0, Descriptor::Accepted);
    }
    for _ in 0..2 {
        assert_eq!(channel.get("next").await.unwrap().properties.app_id(), &Some("shop".into()));
    }
}

#[tokio::test]
async fn a_drain_gives_more_than_a_consumer_may_have_unwritten() {
    let node = node_with_queue(json!({})).await;
    node.channel().await.1.fill("q", vec!["x".repeat(1 << 20); 20]).await;
    let mut wire = Wire::open(&node).await;
    wire.peer.receiver(0, "q");
    wire.peer.flow(Some((0, 0, 30, true)));
    for _ in 0..20 {
        wire.message().await;
    }
    assert_eq!(wire.news().await, Heard::Flow { handle: 0, count: 30, credit: 0, is_drained: true });
}

#[tokio::test]
async fn a_range_settles_only_the_ids_that_it_names() {
    let node = node_with_queue(json!({})).await;
    node.channel().await.1.fill("q", numbered(0..2)).await;
    let mut wire = Wire::open(&node).await;
    wire.peer.receiver(0, "q");
    wire.peer.flow(Some((0, 0, 2, false)));
    wire.message().await;
    wire.message().await;
    for [first, last] in [[u32::MAX - 9, u32::MAX], [1, 0]] {
        wire.peer.put(Descriptor::Disposition, |fields| {
            fields.bool(true).uint(first).uint(last).bool(true).describe(Descriptor::Accepted).list(|_| {});
        });
    }
    wire.fails_with("session amqp:invalid-field").await;
    assert_eq!(node.take_all("q").await, numbered(0..2));
}

#[tokio::test]
async fn each_receiver_hears_whether_it_is_the_single_active_one() {
    let node = node_with_queue(json!({ "x-queue-type": "quorum", "x-single-active-consumer": true })).await;
    let mut wire = Wire::open(&node).await;
    for handle in [1, 2] {
        wire.peer.receiver(handle, "q");
        assert_eq!(wire.news().await, Heard::Turn(handle, handle == 1));
    }
    wire.peer.detach(1);
    let news = [wire.news().await, wire.news().await];
    assert!(news.contains(&Heard::Turn(2, true)), "{news:?}");
}

#[tokio::test]
async fn what_a_jms_consumer_has_only_prefetched_does_not_count_as_failed() {
    let node = node_with_queue(json!({ "x-queue-type": "quorum", "x-delivery-limit": 1 })).await;
    node.channel().await.1.fill("q", ["prefetched"]).await;
    let mut wire = Wire::open(&node).await;
    for handle in 0..3 {
        wire.peer.attach(handle, Descriptor::Source, |fields| {
            fields.string("q").null().null().null().null().null().null().null();
            fields.describe(Descriptor::Modified).list(|it| _ = it.bool(true)).null().symbol("queue");
        });
        wire.peer.flow(Some((handle, 0, 1, false)));
        assert_eq!(wire.message().await.text(), "prefetched");
        wire.peer.detach(handle);
        wire.news().await;
    }
}

#[tokio::test]
async fn a_browser_at_the_end_gets_a_message_whose_delay_ends() {
    let node = node_with_queue(json!({})).await;
    let mut wire = Wire::open(&node).await;
    wire.peer.attach(0, Descriptor::Source, |it| _ = it.string("q").null().null().null().null().null().symbol("copy"));
    wire.peer.flow(Some((0, 0, 1, false)));
    let properties = json!({ "headers": { "x-delay": 1000 } });
    let message =
        json!({ "routing_key": "q", "payload": "late", "payload_encoding": "string", "properties": properties });
    node.call("POST", "exchanges/%2F/amq.default/publish", message).await;
    assert_eq!(wire.message().await.text(), "late");
}
