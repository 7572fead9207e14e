//! Every AMQP operation without the right to it, and rights that change under a connection.

use super::{ready_cluster, ready_node};
use crate::client::{Shorthand, next, refusal, table, text};
use crate::raw::{Raw, assert_closes_connection};
use crate::{eventually, soon};
use lapin::{BasicProperties, Channel, ExchangeKind, types::AMQPValue};
use serde_json::{Value, json};

const KINDS: [&str; 3] = ["configure", "write", "read"];

/// Each with the permissions that it needs, in an order in which all can succeed.
const OPERATIONS: [(&str, &[(&str, &str)]); 17] = [
    ("exchange.declare", &[("configure", "x")]),
    ("exchange.declare with an alternate", &[("configure", "y"), ("read", "y"), ("write", "x")]),
    ("queue.declare", &[("configure", "q")]),
    ("queue.declare with dead letters", &[("configure", "r"), ("read", "r"), ("write", "x")]),
    ("queue.bind", &[("write", "q"), ("read", "x")]),
    ("exchange.bind", &[("write", "y"), ("read", "x")]),
    ("basic.publish", &[("write", "x")]),
    ("basic.publish to the default exchange", &[("write", "amq.default")]),
    ("basic.publish of a direct reply", &[("write", "amq.default")]),
    ("tx.commit", &[("write", "x")]),
    ("basic.get", &[("read", "q")]),
    ("basic.consume", &[("read", "q")]),
    ("queue.purge", &[("read", "q")]),
    ("queue.unbind", &[("write", "q"), ("read", "x")]),
    ("exchange.unbind", &[("write", "y"), ("read", "x")]),
    ("queue.delete", &[("configure", "q")]),
    ("exchange.delete", &[("configure", "x")]),
];

async fn perform(channel: &Channel, operation: &str) -> lapin::Result<()> {
    let [x, y, q] = ["x", "y", "q"].map(|name| move || name.into());
    let exchange = async |name, arguments| {
        channel.exchange_declare(name, ExchangeKind::Fanout, Default::default(), arguments).await
    };
    match operation {
        "exchange.declare" => exchange(x(), table([])).await,
        "exchange.declare with an alternate" => exchange(y(), table([("alternate-exchange", text("x"))])).await,
        "queue.declare" => channel.declare_with("q", table([])).await.map(drop),
        "queue.declare with dead letters" => {
            channel.declare_with("r", table([("x-dead-letter-exchange", text("x"))])).await.map(drop)
        }
        "queue.bind" => channel.queue_bind(q(), x(), "".into(), Default::default(), table([])).await,
        "exchange.bind" => channel.exchange_bind(y(), x(), "".into(), Default::default(), table([])).await,
        "basic.publish" => publish(channel, "x", "", Default::default()).await,
        "basic.publish to the default exchange" => publish(channel, "", "q", Default::default()).await,
        "basic.publish of a direct reply" => {
            publish(channel, "", "amq.rabbitmq.reply-to.1.1.a", Default::default()).await
        }
        "tx.commit" => {
            channel.tx_select().await?;
            channel.basic_publish(x(), "".into(), Default::default(), b"", Default::default()).await?;
            channel.tx_commit().await
        }
        "basic.get" => channel.basic_get(q(), Default::default()).await.map(drop),
        "basic.consume" => channel.basic_consume(q(), "".into(), Default::default(), table([])).await.map(drop),
        "queue.purge" => channel.queue_purge(q(), Default::default()).await.map(drop),
        "queue.unbind" => channel.queue_unbind(q(), x(), "".into(), table([])).await,
        "exchange.unbind" => channel.exchange_unbind(y(), x(), "".into(), Default::default(), table([])).await,
        "queue.delete" => channel.queue_delete(q(), Default::default()).await.map(drop),
        "exchange.delete" => channel.exchange_delete(x(), Default::default()).await,
        other => unreachable!("{other}"),
    }
}

async fn publish(channel: &Channel, exchange: &str, key: &str, properties: BasicProperties) -> lapin::Result<()> {
    channel.confirm_select(Default::default()).await?;
    soon(channel.send_with(exchange, key, "m", properties).await).await.map(drop)
}

#[tokio::test]
async fn every_operation_needs_just_its_permissions() {
    let node = ready_node().await;
    node.add_user("ann", "").await;
    assert_eq!(refusal(node.log_in("ann:ann").await).0, 530);
    node.grant("ann", [""; 3]).await;
    let connection = node.log_in("ann:ann").await.unwrap();
    for (operation, needs) in OPERATIONS {
        for lacking in needs.iter().map(Some).chain([None]) {
            let patterns = KINDS.map(|kind| {
                let granted = needs.iter().filter(|need| need.0 == kind && Some(*need) != lacking);
                Vec::from_iter(granted.map(|(_, name)| format!("^{name}$"))).join("|")
            });
            node.grant("ann", patterns.each_ref().map(String::as_str)).await;
            let channel = connection.create_channel().await.unwrap();
            let result = soon(perform(&channel, operation)).await;
            match lacking {
                Some((kind, _)) => {
                    let (code, words) = refusal(result);
                    assert!(code == 403 && words.contains(&format!("{kind} access")), "{operation}: {code} {words}");
                }
                None => result
                    .and(channel.close(200, "".into()).await)
                    .unwrap_or_else(|error| panic!("{operation}: {error}")),
            }
        }
    }
}

#[tokio::test]
async fn topic_permissions_cover_every_key_and_a_refusal_spares_what_came_before() {
    let node = ready_node().await;
    node.add_user("a.n", "").await;
    node.grant("a.n", [".*"; 3]).await;
    let topics = json!({ "exchange": "amq.topic", "write": r"^{username}\.", "read": "^#$" });
    node.call("PUT", "topic-permissions/%2F/a.n", topics).await;
    let (connection, channel) = node.channel_of("a.n").await;
    channel.declare("q").await;
    channel.bind("q", "amq.topic", "#").await;
    assert_eq!(
        refusal(channel.queue_bind("q".into(), "amq.topic".into(), "*".into(), Default::default(), table([])).await).0,
        403
    );

    let copied =
        BasicProperties::default().with_headers(table([("BCC", AMQPValue::FieldArray(vec![text("bob.x")].into()))]));
    for (key, properties) in [("ann.x", Default::default()), ("a.n.x", copied)] {
        let channel = connection.create_channel().await.unwrap();
        channel.send("amq.topic", "a.n.x", key).await;
        assert_eq!(refusal(publish(&channel, "amq.topic", key, properties).await).0, 403);
    }
    assert_eq!(node.channel().await.1.drain("q").await, ["ann.x", "a.n.x"]);

    let channel = connection.create_channel().await.unwrap();
    let roundabout =
        channel.exchange_bind("amq.topic".into(), "amq.fanout".into(), "a.n.x".into(), Default::default(), table([]));
    assert_eq!(refusal(roundabout.await).0, 403);
    node.call("PUT", "topic-permissions/%2F/a.n", json!({ "exchange": "amq.default", "write": "^own$", "read": "" }))
        .await;
    assert_eq!(refusal(publish(&connection.create_channel().await.unwrap(), "", "q", Default::default()).await).0, 403);
}

#[tokio::test]
async fn only_an_impersonator_publishes_under_another_name() {
    let node = ready_node().await;
    for (tags, expected) in [("administrator", Err(406)), ("impersonator", Ok(()))] {
        node.add_user("ann", tags).await;
        node.grant("ann", [".*"; 3]).await;
        let (_connection, channel) = node.channel_of("ann").await;
        let result = publish(&channel, "", "q", BasicProperties::default().with_user_id("bob".into())).await;
        assert_eq!(result.map_err(|error| refusal::<()>(Err(error)).0), expected);
    }
}

#[tokio::test]
async fn revoking_reaches_open_connections_on_other_nodes() {
    let [asked, used, _third] = ready_cluster().await;
    asked.add_user("ann", "").await;
    asked.grant("ann", [".*"; 3]).await;
    let (connection, consuming) = used.channel_of("ann").await;
    consuming.declare("q").await;
    consuming.fill("q", ["held"]).await;
    let mut consumer = consuming.subscribe("q").await;
    next(&mut consumer).await;

    let staging = connection.create_channel().await.unwrap();
    staging.tx_select().await.unwrap();
    staging.send("", "q", "staged").await;
    staging.count("q").await.unwrap();

    asked.grant("ann", [".*", "", ""]).await;
    assert!(soon(staging.tx_commit()).await.is_err());
    assert_eq!(refusal(publish(&connection.create_channel().await.unwrap(), "", "q", Default::default()).await).0, 403);
    eventually("the consumer's channel to close", async || (!consuming.status().connected()).then_some(())).await;
    asked.queue_when("q", |queue| queue["messages_ready"] == 1 && queue["consumers"] == 0).await;

    for (path, words) in
        [("permissions/%2F/ann", "access to vhost '/' refused"), ("users/ann", "user 'ann' is deleted")]
    {
        asked.grant("ann", [".*"; 3]).await;
        let mut raw = Raw::connect(&used).await;
        raw.enter_as(b"\0ann\0ann", "/").await;
        asked.call("DELETE", path, Value::Null).await;
        assert_closes_connection(&raw.method().await, 320, words);
    }
    assert_eq!(refusal(used.log_in("ann:ann").await).0, 403);
}
