//! Each fault ends no more than it has to, with the specification's condition.

use super::{Wire, node_with_queue};
use crate::peer::{Heard, Peer, encode, message};
use lockstep_protocol::wire::amqp10::{Descriptor, SASL_HEADER, Writer};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

type Misbehaviour = fn(&mut Peer);

/// Lists within lists.
pub(super) fn nested(depth: u32) -> Vec<u8> {
    let heads =
        (0..depth).rev().map(|within| [&[0xd0][..], &(within * 9 + 5).to_be_bytes(), &1u32.to_be_bytes()].concat());
    heads.flatten().chain([0x45]).collect()
}

pub(super) fn value_section(value: &[u8]) -> Vec<u8> {
    [&encode(|it| _ = it.describe(Descriptor::Value)), value].concat()
}

fn source(peer: &mut Peer, later_fields: impl FnOnce(&mut Writer)) {
    peer.attach(1, Descriptor::Source, |fields| {
        later_fields(fields.string("/queues/q").null().null().null().null().null())
    });
}

#[tokio::test]
async fn each_fault_gets_its_condition_and_the_node_goes_on() {
    let node = node_with_queue(json!({})).await;
    let cases: [(&str, Misbehaviour); _] = [
        ("connection amqp:connection:framing-error", |it| it.unsent.extend(b"\xff\xff\xff\xff\x02\0\0\0")),
        ("connection amqp:connection:framing-error", |it| it.unsent.extend(b"\0\0\0\x08\x01\0\0\0")),
        ("connection amqp:decode-error", |it| it.unsent.extend(b"\0\0\0\x0c\x02\0\0\0\0\x53\x12\xd0")),
        ("connection amqp:decode-error", |it| it.put(Descriptor::Attach, |fields| _ = fields.uint(1))),
        ("connection amqp:illegal-state", |it| it.put(Descriptor::Open, |fields| _ = fields.string("again"))),
        ("connection amqp:connection:framing-error", |it| it.sender(5000, "q")),
        ("session amqp:session:handle-in-use", |it| it.sender(0, "q")),
        ("session amqp:session:unattached-handle", |it| _ = it.send(9, None, &message("m"))),
        ("session amqp:session:unattached-handle", |it| it.detach(9)),
        ("session amqp:session:window-violation", |it| {
            it.put(Descriptor::Flow, |it| _ = it.uint(7).uint(1).uint(0).uint(1))
        }),
        ("link amqp:not-found", |it| it.sender(1, "absent")),
        ("link amqp:not-found", |it| it.receiver(1, "absent")),
        ("link amqp:invalid-field: direct replies", |it| it.receiver(1, "amq.rabbitmq.reply-to")),
        ("link amqp:invalid-field", |it| it.attach(1, Descriptor::Target, |fields| _ = fields.string("/topic/news"))),
        ("link amqp:not-implemented: the filter 'xpath'", |it| {
            source(it, |fields| _ = fields.null().map(|filters| _ = filters.symbol("xpath").string("/a")));
        }),
        ("link amqp:invalid-field: invalid selector at position 11", |it| it.select(1, "q", "a = 1 AND ) b", 0)),
        ("link amqp:not-implemented: distributed transactions (XA)", |it| {
            it.attach(1, Descriptor::Coordinator, |it| _ = it.symbol("amqp:distributed-transactions"))
        }),
        ("link amqp:link:transfer-limit-exceeded", |it| {
            it.sender(1, "q");
            it.send(1, None, &message("before any credit"));
        }),
        ("delivery amqp:decode-error", |it| _ = it.send(0, None, b"no section")),
        ("delivery amqp:decode-error", |it| _ = it.send(0, None, &value_section(&nested(200_000)))),
        ("delivery amqp:decode-error", |it| _ = it.send(0, None, &value_section(b"\xd0\0\0\0\x04\xff\xff\xff\xff"))),
        ("delivery amqp:link:message-size-exceeded", |it| _ = it.send(0, None, &vec![0; 17 << 20])),
        ("delivery amqp:transaction:unknown-id", |it| _ = it.send(0, Some(b"none"), &message("m"))),
    ];
    for (expected, misbehave) in cases {
        let mut wire = Wire::open(&node).await;
        wire.sender(0, "q").await;
        misbehave(&mut wire.peer);
        wire.fails_with(expected).await;
        if expected.starts_with("link") {
            wire.peer.send(0, None, &message("the other link lives"));
            assert_eq!(wire.outcome().await.0, Descriptor::Accepted);
        }
    }
    assert_eq!(node.take_all("q").await, ["the other link lives"; 8]);
}

#[tokio::test]
async fn a_client_has_to_log_in() {
    let node = node_with_queue(json!({})).await;
    assert_eq!(Wire::dial(&node, Peer::new("guest:wrong", 0, 1)).await.hear().await, Heard::LoginRefused);
    let (mut wire, mut answer) = (Wire::dial(&node, Peer::default()).await, Vec::new());
    wire.socket.write_all(b"AMQP\0\x01\0\0").await.unwrap();
    wire.socket.read_to_end(&mut answer).await.unwrap();
    assert_eq!(answer, SASL_HEADER);
    Wire::dial(&node, Peer::new("guest:guest", 5, 1)).await.fails_with("connection amqp:not-allowed").await;
}

#[tokio::test]
async fn damaged_frames_never_crash_an_actor() {
    let (node, mut random) = (node_with_queue(json!({})).await, fastrand::Rng::with_seed(10));
    for _ in 0..200 {
        let mut wire = Wire::open(&node).await;
        wire.peer.attach(2, Descriptor::Coordinator, |_| {});
        wire.sender(0, "q").await;
        let peer = &mut wire.peer;
        peer.declare(2);
        peer.send(0, Some(&1u64.to_be_bytes()), &message("m"));
        peer.discharge(2, &1u64.to_be_bytes(), false);
        peer.receiver(1, "q");
        peer.flow(Some((1, 0, 5, true)));
        peer.settle(0, Descriptor::Modified, None);
        peer.detach(1);
        peer.put(Descriptor::Close, |_| {});
        for _ in 0..2 {
            let place = random.usize(..peer.unsent.len());
            peer.unsent[place] = random.u8(..);
        }
        wire.socket.write_all(&peer.unsent).await.and(wire.socket.shutdown().await).unwrap();
        let _ = crate::soon(wire.socket.read_to_end(&mut peer.arrived)).await;
    }
    assert!(!node.log().contains("panicked"));
    node.queue_when("q", |queue| queue["messages_unacknowledged"] == 0 && queue["consumers"] == 0).await;
}
