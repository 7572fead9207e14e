//! Reading a stream over AMQP 0-9-1 and through the handles.

use super::super::{ready_cluster, ready_node};
use super::{append_with_header, declare_stream, own_offsets, read_from, replay, subscribe, take};
use crate::client::{Shorthand, next, numbered, refusal, table, text};
use crate::process::leader_of;
use crate::soon;
use futures_lite::StreamExt;
use lapin::options::{BasicConsumeOptions, BasicRejectOptions};
use lapin::types::AMQPValue::{self, Boolean, FieldArray, LongInt, LongLongInt, Timestamp};
use lockstep::{Broker, Message, Offset, Queue, Subscribe};

#[tokio::test]
async fn a_reader_starts_where_it_asks_to_and_takes_nothing_away() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    for body in numbered(0..5) {
        channel.fill("s", [body]).await;
    }
    let starts = [
        (text("first"), 0),
        (text("last"), 4),
        (text("next"), 5),
        (LongInt(2), 2),
        (LongLongInt(99), 5),
        (Timestamp(1), 0),
        (text("1h"), 0),
    ];
    let mut readers = vec![(channel.subscribe("s").await, 5)];
    for (start, first) in starts {
        readers.push((read_from(&channel, "s", start).await, first));
    }
    channel.fill("s", ["5"]).await;
    for (mut reader, first) in readers {
        assert_eq!(take(&mut reader, 6 - first as usize).await, own_offsets(first..6));
    }
    assert_eq!(channel.count("s").await.unwrap(), 6);
}

#[tokio::test]
async fn prefetch_holds_a_reader_back_until_it_settles() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    channel.fill("s", numbered(0..10)).await;
    channel.basic_qos(2, Default::default()).await.unwrap();
    let mut reader = read_from(&channel, "s", text("first")).await;
    let held = [next(&mut reader).await, next(&mut reader).await];
    let stream = node.queue_when("s", |stream| stream["consumer_details"][0]["offset"] == 2).await;
    assert!(stream["offset_lag"] == 8 && stream["consumer_details"][0]["offset_lag"] == 8, "{stream}");

    // A rejection only gives credit back.
    held[0].reject(BasicRejectOptions { requeue: true }).await.unwrap();
    assert_eq!(take(&mut reader, 8).await, own_offsets(2..10));
}

#[tokio::test]
async fn a_filter_passes_exactly_the_messages_with_its_values() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    for (value, body) in [("red", "0"), ("green", "1"), ("blue", "2")] {
        append_with_header(&channel, "s", ("x-stream-filter-value", value), body).await;
    }
    channel.fill("s", ["3"]).await;
    append_with_header(&channel, "s", ("x-stream-filter-value", "red"), "4").await;
    let both = FieldArray(vec![text("red"), text("blue")].into());
    for (filter, takes_unfiltered, expected) in [(both, false, [0, 2, 4]), (text("red"), true, [0, 3, 4])] {
        let arguments = [
            ("x-stream-offset", text("first")),
            ("x-stream-filter", filter),
            ("x-stream-match-unfiltered", Boolean(takes_unfiltered)),
        ];
        let taken = take(&mut subscribe(&channel, "s", table(arguments)).await.unwrap(), 3).await;
        assert_eq!(taken, expected.map(|offset| (offset, offset.to_string())));
    }
}

#[tokio::test]
async fn a_stream_takes_what_exchanges_route_and_what_queues_dead_letter() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    channel.bind("s", "amq.topic", "orders.*").await;
    let expires = [
        ("x-message-ttl", LongInt(0)),
        ("x-dead-letter-exchange", text("amq.topic")),
        ("x-dead-letter-routing-key", text("orders.late")),
    ];
    channel.declare_with("q", table(expires)).await.unwrap();
    let mut reader = channel.subscribe("s").await;
    channel.send("amq.topic", "orders.new", "routed").await.await.unwrap();
    channel.fill("q", ["expired"]).await;
    for expected in [("orders.new", "routed"), ("orders.late", "expired")] {
        let delivery = next(&mut reader).await;
        assert_eq!((delivery.routing_key.as_str(), &delivery.data[..]), (expected.0, expected.1.as_bytes()));
    }
    channel.queue_delete("s".into(), Default::default()).await.unwrap();
    assert!(soon(reader.next()).await.is_none(), "the reader is cancelled");
}

#[tokio::test]
async fn what_a_stream_cannot_do_is_refused_with_the_cause() {
    let node = ready_node().await;
    let (connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    channel.declare("q").await;
    let fresh = async || connection.create_channel().await.unwrap();
    let declare = async |name: &str, value: AMQPValue| {
        refusal(fresh().await.declare_with("t", table([("x-queue-type", text("stream")), (name, value)])).await)
    };
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let if_unused = lapin::options::QueueDeleteOptions { if_unused: true, ..Default::default() };
    let refusals = [
        (refusal(fresh().await.basic_get("s".into(), Default::default()).await), "stream"),
        (refusal(fresh().await.queue_purge("s".into(), Default::default()).await), "stream"),
        (refusal(fresh().await.queue_delete("s".into(), if_unused).await), "unused"),
        (refusal(subscribe(&fresh().await, "s", table([("x-stream-offset", text("soon"))])).await), "x-stream-offset"),
        (refusal(subscribe(&fresh().await, "q", table([("x-stream-offset", text("first"))])).await), "not a stream"),
        (declare("x-max-age", text("a while")).await, "x-max-age"),
        (declare("x-message-ttl", LongInt(1)).await, "x-message-ttl"),
    ];
    for ((code, text), cause) in refusals {
        assert!(code == 406 && text.contains(cause), "{code} {text}");
    }
    channel.fill("s", ["0"]).await;
    let unacked = table([("x-stream-offset", text("first"))]);
    let mut reader = channel.basic_consume("s".into(), "".into(), no_ack, unacked).await.unwrap();
    assert_eq!(next(&mut reader).await.data, b"0");
}

#[tokio::test]
async fn every_node_has_the_same_message_at_each_offset_through_a_failover_and_a_restart() {
    let mut nodes = ready_cluster().await;
    declare_stream(&nodes[0].channel().await.1, "s", []).await;
    let leader = leader_of(&nodes, 0, "s").await;
    let (_connection, channel) = nodes[(leader + 1) % 3].channel().await;
    let mut reader = read_from(&channel, "s", text("first")).await;
    channel.fill("s", numbered(0..500)).await;
    nodes[leader].kill();
    channel.fill("s", numbered(500..1000)).await;
    assert_eq!(take(&mut reader, 1000).await, own_offsets(0..1000));

    nodes.iter_mut().for_each(|node| node.restart());
    for node in &nodes {
        let (_connection, channel) = node.channel().await;
        assert_eq!(replay(&channel, "s").await, own_offsets(0..1000));
    }
}

#[tokio::test]
async fn the_handles_replay_a_stream_and_go_on_from_a_stored_offset() {
    let broker = Broker::throwaway().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.declare_queue(Queue::stream("s")).await.unwrap();
    for body in numbered(0..3) {
        channel.publish("", "s", body).await.unwrap().await.unwrap();
    }
    for offset in 0..3 {
        let subscribe = Subscribe::to("s").starting_at(Offset::First).with_reader_name("billing");
        let delivery = soon(channel.consume(subscribe).await.unwrap().next()).await.unwrap().unwrap();
        assert_eq!((delivery.offset(), &delivery.body()[..]), (Some(offset), offset.to_string().as_bytes()));
        delivery.ack();
    }
}

#[tokio::test]
async fn a_handles_reader_gets_only_the_filter_values_that_it_names() {
    let broker = Broker::throwaway().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.declare_queue(Queue::stream("s")).await.unwrap();
    for region in ["east", "west", "north", "west", "east"] {
        let message = Message::new(region).with_header("x-stream-filter-value", region);
        channel.publish("", "s", message).await.unwrap().await.unwrap();
    }
    let subscribe = Subscribe::to("s").starting_at(Offset::First).with_filter(["north", "east"]);
    let mut reader = channel.consume(subscribe).await.unwrap();
    for offset in [0, 2, 4] {
        assert_eq!(soon(reader.next()).await.unwrap().unwrap().offset(), Some(offset));
    }
}

#[tokio::test]
async fn a_handles_reader_that_is_left_alone_holds_up_no_other_on_its_channel() {
    let broker = Broker::throwaway().await.unwrap();
    let (channel, mut readers) = (broker.channel().await.unwrap(), Vec::new());
    for name in ["a", "b"] {
        channel.declare_queue(Queue::stream(name)).await.unwrap();
        channel.publish("", name, vec![0; 9 << 20]).await.unwrap().await.unwrap();
        let mut reader = channel.consume(Subscribe::to(name).starting_at(Offset::First)).await.unwrap();
        assert_eq!(soon(reader.next()).await.unwrap().unwrap().offset(), Some(0));
        readers.push(reader);
    }
}
