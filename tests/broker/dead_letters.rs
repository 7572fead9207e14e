//! Delivery limits and dead-lettering, with the headers that RabbitMQ 4.2 gives.

use crate::client::{Shorthand, body, next, refusal, table, text};
use crate::process::Node;
use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::options::BasicRejectOptions;
use lapin::types::{AMQPValue, FieldTable};

pub fn header(delivery: &Delivery, name: &str) -> Option<AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name).cloned()
}

/// The queue, reason and count of each death.
pub fn deaths(delivery: &Delivery) -> Vec<String> {
    let describe = |death: &AMQPValue| {
        let field = |name| &death.as_field_table().unwrap().inner()[name];
        let [queue, reason] = ["queue", "reason"].map(|name| field(name).as_long_string().unwrap());
        format!("{queue} {reason} {}", field("count").as_long_long_int().unwrap())
    };
    header(delivery, "x-death").unwrap().as_array().unwrap().as_slice().iter().map(describe).collect()
}

pub fn dead_letters_to(queue: &str) -> FieldTable {
    table([("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text(queue))])
}

pub fn with(mut arguments: FieldTable, name: &str, value: impl Into<AMQPValue>) -> FieldTable {
    arguments.insert(name.into(), value.into());
    arguments
}

#[tokio::test]
async fn a_message_that_comes_back_too_often_is_dead_lettered_with_its_count_kept_across_a_restart() {
    let mut node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("dead").await;
    channel.declare_with("q", with(dead_letters_to("dead"), "x-delivery-limit", 2)).await.unwrap();
    channel.fill("q", ["poison"]).await;
    let first = channel.get("q").await.unwrap();
    assert_eq!(header(&first, "x-delivery-count"), None);
    first.reject(BasicRejectOptions { requeue: true }).await.unwrap();
    channel.get("q").await.unwrap();
    node.restart();

    let (_connection, channel) = node.channel().await;
    // The restart's return shows in the count, and is left out of the limit.
    for count in [2, 3] {
        let delivery = channel.get("q").await.unwrap();
        assert_eq!(header(&delivery, "x-delivery-count"), Some(AMQPValue::LongLongInt(count)));
        delivery.reject(BasicRejectOptions { requeue: true }).await.unwrap();
    }
    let dead = next(&mut channel.subscribe("dead").await).await;
    assert_eq!(
        (body(&dead), dead.redelivered, deaths(&dead)),
        ("poison".into(), false, vec!["q delivery_limit 1".into()])
    );
    assert_eq!(channel.count("q").await.unwrap(), 0);
}

#[tokio::test]
async fn a_quorum_queue_dead_letters_after_twenty_returns_unless_told_otherwise() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    let quorum = || with(dead_letters_to("dead"), "x-queue-type", text("quorum"));
    channel.declare("dead").await;
    for (queue, arguments, expected) in [
        ("default", quorum(), 21),
        ("unlimited", with(quorum(), "x-delivery-limit", -1), 30),
        ("classic", table([]), 30),
    ] {
        channel.declare_with(queue, arguments).await.unwrap();
        channel.fill(queue, ["again"]).await;
        let mut deliveries = 0;
        while let Some(delivery) = channel.get(queue).await.filter(|_| deliveries < 30) {
            delivery.reject(BasicRejectOptions { requeue: true }).await.unwrap();
            deliveries += 1;
        }
        assert_eq!(deliveries, expected);
    }
    assert_eq!(deaths(&next(&mut channel.subscribe("dead").await).await), ["default delivery_limit 1"]);
    let (code, text) = refusal(channel.declare_with("bad", with(quorum(), "x-delivery-limit", true)).await);
    assert!(code == 406 && text.contains("x-delivery-limit"), "{text}");
}

#[tokio::test]
async fn deaths_are_counted_latest_first_and_a_clients_own_are_replaced() {
    let nodes = Node::cluster();
    let (_connection, channel) = nodes[1].channel().await;
    channel.declare_with("a", dead_letters_to("b")).await.unwrap();
    channel.declare_with("b", dead_letters_to("a")).await.unwrap();
    let headers = table([("x-death", text("forged")), ("x-first-death-queue", text("forged")), ("mine", 7.into())]);
    channel
        .send_with("", "a", "", BasicProperties::default().with_headers(headers).with_expiration("60000".into()))
        .await;
    let mut consumers = [channel.subscribe("a").await, channel.subscribe("b").await];
    for turn in 0..3 {
        next(&mut consumers[turn % 2]).await.reject(BasicRejectOptions { requeue: false }).await.unwrap();
    }
    let last = next(&mut consumers[1]).await;
    assert_eq!(deaths(&last), ["a rejected 2", "b rejected 1"]);
    assert_eq!([header(&last, "x-first-death-queue"), header(&last, "mine")], [Some(text("a")), Some(7.into())]);
    assert_eq!((last.routing_key.as_str(), last.properties.expiration()), ("b", &None));
}
