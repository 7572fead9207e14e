//! A client's mistake gets a code and a cause, and harms nobody else.

use crate::client::{Shorthand, refusal};
use crate::process::{GUEST, Node};
use crate::raw::{Raw, assert_closes_connection};
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::{HEARTBEAT_FRAME, Method, PROTOCOL_HEADER};

#[tokio::test]
async fn malformed_frames_close_only_their_own_connection() {
    let node = Node::alone();
    let (_connection, bystander) = node.channel().await;
    bystander.declare("q").await;
    let publish = b"\x01\0\x01\0\0\0\x0a\0\x3c\0\x28\0\0\0\x01q\0\xce";
    let header = b"\x02\0\x01\0\0\0\x0e\0\x3c\0\0\0\0\0\0\0\0\0\x01\0\0\xce";
    let cases: [(&[&[u8]], u16, &str); 9] = [
        (&[b"\x08\0\0\0\0\0\0\0"], 501, "frame end"),
        (&[b"\x09\0\0\0\0\0\0\xce"], 501, "frame type 9"),
        (&[b"\x03\0\x01\xff\xff\xff\xff"], 501, "exceeds frame_max"),
        (&[b"\x01\0\x01\0\0\0\x04\0\x63\0\x63\xce"], 540, "unknown method"),
        (&[b"\x01\0\x01\0\0\0\x05\0\x32\0\x0a\0\xce"], 501, "past the end"),
        (&[b"\x03\0\x01\0\0\0\x01x\xce"], 505, "content body"),
        (&[b"\x01\0\x02\0\0\0\x04\0\x5a\0\x0a\xce"], 504, "channel.open"),
        (&[publish, publish], 505, "content header"),
        (&[publish, header, b"\x03\0\x01\0\0\0\x02xx\xce"], 501, "longer than"),
    ];
    for (frames, code, words) in cases {
        let mut raw = Raw::open(&node).await;
        raw.write(&frames.concat()).await;
        assert_closes_connection(&raw.method().await, code, words);
    }
    bystander.fill("q", ["unharmed"]).await;
    assert_eq!(bystander.drain("q").await, ["unharmed"]);
}

#[tokio::test]
async fn another_protocol_is_told_which_one_is_spoken() {
    let node = Node::alone();
    let mut raw = Raw::connect(&node).await;
    raw.write(b"GET / HT").await;
    assert_eq!(raw.rest().await, PROTOCOL_HEADER);
}

#[tokio::test]
async fn both_mechanisms_check_the_password_and_it_is_never_logged() {
    let node = Node::alone();
    let amqplain = |password| Table::default().with_string("LOGIN", "guest").with_string("PASSWORD", password);
    let log_in = async |mechanism, response: &[u8]| {
        Raw::connect(&node).await.log_in(mechanism, response, Table::default()).await
    };
    assert!(matches!(log_in("AMQPLAIN", amqplain("guest").view().as_bytes()).await, Method::ConnectionTune { .. }));
    assert_closes_connection(&log_in("AMQPLAIN", amqplain("hunter2").view().as_bytes()).await, 403, "ACCESS_REFUSED");
    assert_closes_connection(&log_in("PLAIN", b"\0gu\nest\0hunter2").await, 403, "ACCESS_REFUSED");
    node.logs("user 'gu\\nest'").await;
    assert!(!node.log().contains("hunter2"));
}

#[tokio::test]
async fn a_message_one_byte_too_large_closes_its_channel_after_those_before_it() {
    let node = Node::alone_with(&["--max-message-size", "10000"]);
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    let mut raw = Raw::open(&node).await;
    raw.publish("q", &[b'x'; 10_000]).await;
    raw.publish("q", &[b'x'; 10_001]).await;
    raw.publish("q", b"after").await;
    let closed = raw.method().await;
    assert!(
        matches!(&closed, Method::ChannelClose { code: 406, text, class: 60, method: 40 } if text.to_text().contains("10001"))
    );
    raw.send(1, Method::ChannelCloseOk).await;
    assert_eq!(raw.ask(1, Method::ChannelOpen).await, Method::ChannelOpenOk);
    assert_eq!(channel.drain("q").await, ["x".repeat(10_000)]);
}

#[tokio::test]
async fn what_follows_a_failed_command_is_not_applied() {
    let node = Node::alone();
    let (connection, channel) = node.channel().await;
    channel.declare("q").await;
    let doomed = connection.create_channel().await.unwrap();
    doomed.tx_select().await.unwrap();
    doomed.send("", "q", "in the same transaction").await;
    doomed.send("missing", "q", "").await;
    let (code, text) = refusal(doomed.tx_commit().await);
    assert!(code == 404 && text.starts_with("NOT_FOUND - no exchange 'missing'"), "{text}");
    assert_eq!(channel.count("q").await.unwrap(), 0);
}

#[tokio::test]
async fn a_silent_client_gets_heartbeats_and_is_then_dropped() {
    let node = Node::alone();
    let rest = Raw::open_with(&node, Table::default(), 1).await.rest().await;
    assert!(rest.starts_with(HEARTBEAT_FRAME));
}

#[tokio::test]
async fn the_api_wants_a_password_and_a_queue_that_exists() {
    let node = Node::alone();
    node.logs("serving clients").await;
    let status = async |path, credentials| node.http_get(path, credentials).await.unwrap().0;
    assert_eq!(status("/api/queues/%2F/q", "Z3Vlc3Q6d3Jvbmc=").await, 401);
    assert_eq!(status("/api/queues/%2F/q", "not base 64").await, 401);
    assert_eq!(status("/api/queues/%2F/q", GUEST).await, 404);
    assert_eq!(status("/api/queues/elsewhere/q", GUEST).await, 404);
}

#[tokio::test]
async fn a_client_is_held_to_the_channels_that_it_asked_for_and_to_the_handshakes_time() {
    let node = Node::alone();
    let mut raw = Raw::open(&node).await;
    let silent = Raw::connect(&node).await;
    for channel in 902..=1000 {
        assert_eq!(raw.ask(channel, Method::ChannelOpen).await, Method::ChannelOpenOk);
    }
    assert_closes_connection(&raw.ask(101, Method::ChannelOpen).await, 530, "channel_max");
    assert!(silent.rest().await.is_empty());
}
