//! Routing beyond one exchange and one key.

use crate::client::{Shorthand, body, next, numbered, refusal, table, text};
use crate::dead_letters::{dead_letters_to, header};
use crate::process::Node;
use crate::raw::Raw;
use crate::soon;
use lapin::options::*;
use lapin::types::{AMQPValue, FieldArray, FieldTable};
use lapin::{BasicProperties, Channel, ExchangeKind};
use lockstep_protocol::message::{Properties, Property};
use lockstep_protocol::wire::amqp091::Method;

async fn exchange(channel: &Channel, name: &str, kind: &str, options: ExchangeDeclareOptions, arguments: FieldTable) {
    channel.exchange_declare(name.into(), ExchangeKind::Custom(kind.into()), options, arguments).await.unwrap();
}

async fn link(channel: &Channel, source: &str, destination: &str) {
    channel.exchange_bind(destination.into(), source.into(), "".into(), Default::default(), table([])).await.unwrap();
}

#[tokio::test]
async fn a_cycle_of_exchanges_delivers_once_and_an_auto_delete_chain_unravels() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    for name in ["a", "b", "c"] {
        let options = ExchangeDeclareOptions { auto_delete: true, internal: name == "c", ..Default::default() };
        exchange(&channel, name, "fanout", options, table([])).await;
    }
    for (source, destination) in [("a", "b"), ("a", "c"), ("b", "c"), ("c", "a")] {
        link(&channel, source, destination).await;
    }
    channel.bind("q", "c", "").await;
    channel.send("a", "", "once").await;
    assert_eq!(channel.drain("q").await, ["once"]);
    assert_eq!(refusal(soon(node.channel().await.1.send("c", "", "").await).await).0, 403);

    channel.exchange_unbind("a".into(), "c".into(), "".into(), Default::default(), table([])).await.unwrap();
    channel.queue_delete("q".into(), Default::default()).await.unwrap();
    assert_eq!(refusal(soon(channel.send("a", "", "").await).await).0, 404);
}

#[tokio::test]
async fn copies_go_by_cc_and_bcc_and_do_not_follow_the_next_message() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    for queue in ["to", "cc", "bcc"] {
        channel.declare(queue).await;
        channel.bind(queue, "amq.topic", &format!("{queue}.#")).await;
    }
    let keys = |key| AMQPValue::FieldArray(FieldArray::from(vec![text(key)]));
    let copies = BasicProperties::default().with_headers(table([("CC", keys("cc.x")), ("BCC", keys("bcc.x"))]));
    channel.send("amq.topic", "to", "before").await;
    channel.send_with("amq.topic", "to", "copied", copies).await;
    channel.send("amq.topic", "to", "after").await;
    let blind = channel.get("bcc").await.unwrap();
    assert_eq!((header(&blind, "CC"), header(&blind, "BCC")), (Some(keys("cc.x")), None));
    assert_eq!(channel.drain("cc").await, ["copied"]);
    assert_eq!(channel.drain("to").await, ["before", "copied", "after"]);
}

#[tokio::test]
async fn consistent_hashing_follows_the_weights_and_keeps_each_key_on_one_queue_across_a_failover() {
    let mut nodes = Node::cluster();
    let (_connection, channel) = nodes[0].channel().await;
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    exchange(&channel, "hash", "x-consistent-hash", durable, table([("hash-property", text("message_id"))])).await;
    for (queue, weight) in [("light", "1"), ("heavy", "3")] {
        channel.declare(queue).await;
        channel.bind(queue, "hash", weight).await;
    }
    let spread = async |channel: &Channel| {
        for id in numbered(0..200) {
            channel
                .send_with("hash", "same", &id, BasicProperties::default().with_message_id(id.as_str().into()))
                .await;
        }
        [channel.drain("light").await, channel.drain("heavy").await]
    };
    let before = spread(&channel).await;
    assert!((30..70).contains(&before[0].len()) && before.concat().len() == 200);
    channel.close(200, "".into()).await.unwrap();
    nodes[0].kill();
    let (_connection, channel) = nodes[1].channel().await;
    assert_eq!(spread(&channel).await, before);
    assert_eq!(
        refusal(channel.queue_bind("light".into(), "hash".into(), "many".into(), Default::default(), table([])).await)
            .0,
        406
    );
}

#[tokio::test]
async fn a_direct_reply_crosses_nodes_and_its_address_dies_with_its_channel() {
    let nodes = Node::cluster();
    let ((_first, client), (connection, server)) = (nodes[0].channel().await, nodes[1].channel().await);
    server.declare("rpc").await;
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut replies = client.basic_consume("amq.rabbitmq.reply-to".into(), "".into(), no_ack, table([])).await.unwrap();
    client
        .send_with("", "rpc", "question", BasicProperties::default().with_reply_to("amq.rabbitmq.reply-to".into()))
        .await;
    let address = next(&mut server.subscribe("rpc").await).await.properties.reply_to().clone().unwrap().to_string();
    assert_eq!(server.count(&address).await.unwrap(), 0);

    server.fill(&format!("{address}x"), ["guessed"]).await;
    let transaction = connection.create_channel().await.unwrap();
    transaction.tx_select().await.unwrap();
    transaction.send("", &address, "rolled back").await;
    transaction.tx_rollback().await.unwrap();
    transaction.send("", &address, "committed").await;
    transaction.tx_commit().await.unwrap();
    server.declare("audit").await;
    let copied =
        BasicProperties::default().with_headers(table([("CC", AMQPValue::FieldArray(vec![text("audit")].into()))]));
    assert!(soon(server.send_with("", &address, "answer", copied).await).await.unwrap().is_ack());
    assert_eq!(server.drain("audit").await, ["answer"]);
    assert_eq!([body(&next(&mut replies).await), body(&next(&mut replies).await)], ["committed", "answer"]);

    client.close(200, "".into()).await.unwrap();
    assert_eq!(refusal(server.count(&address).await).0, 404);
}

#[tokio::test]
async fn a_user_id_must_be_the_publishers() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    let send = async |user: &str| {
        soon(channel.send_with("", "q", "", BasicProperties::default().with_user_id(user.into())).await).await
    };
    assert!(send("guest").await.unwrap().is_ack());
    assert_eq!(refusal(send("admin").await).0, 406);
}

#[tokio::test]
async fn every_property_and_field_type_passes_through_byte_for_byte_also_as_a_dead_letter() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("dead").await;
    channel.declare_with("q", dead_letters_to("dead")).await.unwrap();
    let mut headers = Vec::new();
    for (kind, value) in [
        ("tbB", &b"\x81"[..]),
        ("su", b"\x80\x01"),
        ("Iif", b"\xff\xc0\0\x01"),
        ("D", b"\x02\xff\0\0\x01"),
        ("lLdT", b"\xff\xf8\0\0\0\0\0\x01"),
        ("Sx", b"\0\0\0\x02\xff\0"),
        ("A", b"\0\0\0\x03Vt\x01"),
        ("F", b"\0\0\0\x03\x01\xffV"),
        ("V", b""),
    ] {
        kind.bytes().for_each(|kind| headers.extend([&[1, kind, kind], value].concat()));
    }
    let table = [&(headers.len() as u32).to_be_bytes()[..], &headers].concat();
    let rest = b"\x02\x07\x01\xfe\x01r\x01m\0\0\0\0\0\0\0\x09\x01t\x05guest\x01a\x01c";
    let sent = [&b"\xfe\xfc\x01\xff\0"[..], &table, rest].concat();

    let mut raw = Raw::open(&node).await;
    raw.publish_with("q", &sent, b"body").await;
    raw.ask(1, Method::BasicGet { queue: "q".into(), no_ack: false }).await;
    assert_eq!(raw.properties().await, sent);
    raw.send(1, Method::BasicReject { tag: 1, requeue: false }).await;
    node.queue_when("dead", |queue| queue["messages"] == 1).await;
    raw.ask(1, Method::BasicGet { queue: "dead".into(), no_ack: true }).await;
    let letter = raw.properties().await;
    let letter = Properties::parse(&letter).unwrap();
    assert!(letter.headers().as_bytes().starts_with(&headers));
    assert_eq!(letter.with(Property::Headers, Some(&headers)).to_bytes(), sent);
}
