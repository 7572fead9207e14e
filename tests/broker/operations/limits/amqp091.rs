use super::{Bystander, capped_node};
use crate::client::{Shorthand, next};
use crate::raw::{Raw, assert_closes_connection};
use lockstep_protocol::message::{Properties, Property, Table};
use lockstep_protocol::wire::amqp091::{Method, put_content, put_method};

fn publish(channel: u16, out: &mut Vec<u8>) {
    let (exchange, routing_key) = ("".into(), "q".into());
    put_method(out, channel, &Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false });
}

/// A publish whose body never comes.
fn announce(channel: u16, bytes: u64) -> Vec<u8> {
    let mut out = Vec::new();
    publish(channel, &mut out);
    [&out, &[2][..], &channel.to_be_bytes(), b"\0\0\0\x0e\0\x3c\0\0", &bytes.to_be_bytes(), b"\0\0\xce"].concat()
}

#[track_caller]
fn assert_closes_channel(method: &Method, words: &str) {
    let is_expected = matches!(method, Method::ChannelClose { code: 406, text, .. } if text.to_text().contains(words));
    assert!(is_expected, "expected 406 with {words:?}, got {method:?}");
}

/// With all that the broker offers, and channel 1 open.
async fn roomy(node: &crate::process::Node) -> Raw {
    let mut raw = Raw::connect(node).await;
    raw.log_in("PLAIN", b"\0guest\0guest", Table::default()).await;
    raw.send(0, Method::ConnectionTuneOk { channel_max: 0, frame_max: 0, heartbeat: 0 }).await;
    raw.ask(0, Method::ConnectionOpen { virtual_host: "/".into(), capabilities: "".into(), insist: false }).await;
    assert_eq!(raw.ask(1, Method::ChannelOpen).await, Method::ChannelOpenOk);
    raw
}

#[tokio::test]
async fn frames_nesting_and_channels() {
    let node = capped_node().await;
    let bystander = Bystander::at(&node).await;
    let padding = Table::default().with_string("padding", "x".repeat(31 << 10));
    let tune = Raw::connect(&node).await.log_in("PLAIN", b"\0guest\0guest", padding).await;
    assert!(matches!(tune, Method::ConnectionTune { .. }));
    let mut raw = Raw::connect(&node).await;
    raw.write(b"AMQP\0\0\x09\x01\x01\0\0\0\x01\0\0").await;
    raw.method().await;
    assert_closes_connection(&raw.method().await, 501, "32768");

    let nested = |depth| (1..depth).fold(Table::default(), |inner, _| Table::default().with("k", inner.as_value()));
    for (depth, is_taken) in [(100, true), (101, false), (10_000, false)] {
        let (mut raw, mut out, headers) = (roomy(&node).await, Vec::new(), nested(depth));
        let properties = Properties::default().with(Property::Headers, Some(headers.view().as_bytes())).to_bytes();
        publish(1, &mut out);
        put_content(&mut out, 1, &properties, &vec![0; if is_taken { 1 << 20 } else { 0 }], 128 << 10);
        raw.write(&out).await;
        match raw.ask(1, Method::TxSelect).await {
            answer if is_taken => assert_eq!(answer, Method::TxSelectOk),
            answer => assert_closes_connection(&answer, 501, "nested"),
        }
    }

    let mut raw = roomy(&node).await;
    for channel in 2..=2047 {
        assert_eq!(raw.ask(channel, Method::ChannelOpen).await, Method::ChannelOpenOk);
    }
    assert_closes_connection(&raw.ask(u16::MAX, Method::ChannelOpen).await, 530, "channel_max");
    bystander.is_unharmed().await;
}

#[tokio::test]
async fn bodies_transactions_and_what_is_unfinished() {
    let node = capped_node().await;
    let (bystander, (_connection, channel)) = (Bystander::at(&node).await, node.channel().await);
    channel.declare("q").await;
    let mut raw = Raw::open(&node).await;
    raw.write(&announce(1, u64::MAX)).await;
    assert_closes_channel(&raw.method().await, "16777216");

    let (mut raw, largest) = (Raw::open(&node).await, vec![0; 16 << 20]);
    raw.ask(1, Method::TxSelect).await;
    for body in [&largest[..]; 9].into_iter().chain([&largest[..15 << 20]]) {
        raw.publish("q", body).await;
    }
    assert_eq!(raw.ask(1, Method::TxCommit).await, Method::TxCommitOk);
    for _ in 0..70 {
        raw.publish("q", &largest).await;
    }
    assert_closes_channel(&raw.method().await, "transaction");
    assert_eq!(channel.count("q").await.unwrap(), 10);

    let mut raw = Raw::open(&node).await;
    for channel in 2..=32 {
        assert_eq!(raw.ask(channel, Method::ChannelOpen).await, Method::ChannelOpenOk);
        raw.write(&announce(channel, 16 << 20)).await;
    }
    assert_eq!(raw.ask(33, Method::ChannelOpen).await, Method::ChannelOpenOk);
    raw.write(&[announce(33, 16 << 20), announce(1, 16 << 20)].concat()).await;
    assert_closes_channel(&raw.method().await, "unfinished");
    bystander.is_unharmed().await;
}

#[tokio::test]
async fn direct_replies_that_are_not_read_are_dropped_past_their_limit() {
    let node = capped_node().await;
    let (_connection, server) = node.channel().await;
    server.declare("q").await;
    let mut raw = Raw::open(&node).await;
    let (queue, consumer_tag, arguments) = ("amq.rabbitmq.reply-to".into(), "".into(), Table::default());
    let ([no_local, exclusive, no_wait], no_ack) = ([false; 3], true);
    raw.ask(1, Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments }).await;
    let properties = Properties::default().with(Property::ReplyTo, Some(b"amq.rabbitmq.reply-to"));
    raw.publish_with("q", &properties.to_bytes(), b"").await;
    let address = next(&mut server.subscribe("q").await).await.properties.reply_to().clone().unwrap();
    server.fill(address.as_str(), [&"x".repeat(1 << 20); 200]).await;
    raw.send(1, Method::TxSelect).await;
    let mut kept = 0;
    while raw.method().await != Method::TxSelectOk {
        kept += 1;
    }
    assert!((63..120).contains(&kept), "{kept}");
}
