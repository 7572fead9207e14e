//! Links to and from a real RabbitMQ, run by either broker.
//!
//! It needs one that is new and has the plugins `rabbitmq_shovel` and `rabbitmq_federation_management`,
//! at `RABBITMQ_URI` and `RABBITMQ_HTTP` (`HOST:PORT`).

use super::super::{basic, ready_node};
use crate::client::{Shorthand, body, next, numbered, table, text};
use crate::eventually;
use crate::process::Node;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::{Channel, ExchangeKind, types::AMQPValue};
use serde_json::{Value, json};

const COUNT: usize = 3000;

/// Lockstep first.
async fn brokers() -> [Node; 2] {
    let (mut rabbitmq, uri) = (Node::new("rabbitmq"), std::env::var("RABBITMQ_URI").unwrap());
    rabbitmq.amqp = uri.rsplit(['@']).next().unwrap().trim_start_matches("amqp://").split('/').next().unwrap().into();
    rabbitmq.http = std::env::var("RABBITMQ_HTTP").unwrap();
    [ready_node().await, rabbitmq]
}

async fn put(broker: &Node, path: &str, value: Value) {
    let headers = basic("guest:guest") + "Content-Type: application/json\r\n";
    let (status, answer) =
        broker.request("PUT", &format!("/api/{path}"), &headers, value.to_string().as_bytes()).await.unwrap();
    assert!(status < 300, "{path}: {answer}");
}

async fn receive(channel: &Channel, queue: &str, count: usize) -> Vec<String> {
    let (mut consumer, mut bodies) = (channel.subscribe(queue).await, Vec::new());
    for _ in 0..count {
        let delivery = next(&mut consumer).await;
        bodies.push(body(&delivery));
        delivery.ack(Default::default()).await.unwrap();
    }
    channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    bodies
}

#[tokio::test]
#[ignore = "it needs a RabbitMQ"]
async fn either_broker_shovels_in_either_direction() {
    let brokers = brokers().await;
    for (owner, from, to) in [(0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1)] {
        let (name, [source, destination]) = (format!("shovel-{owner}{from}"), [from, to].map(|it| &brokers[it]));
        let ((_one, publisher), (_other, receiver)) = (source.channel().await, destination.channel().await);
        for channel in [&publisher, &receiver] {
            channel.declare(&name).await;
        }
        publisher.fill(&name, numbered(0..COUNT)).await;
        let uri = |end: usize| if end == owner { "amqp://".into() } else { brokers[end].uri() };
        let value = json!({
            "src-uri": uri(from), "src-queue": name, "dest-uri": uri(to), "dest-queue": name,
            "src-delete-after": "queue-length",
        });
        put(&brokers[owner], &format!("parameters/shovel/%2F/{name}"), json!({ "value": value })).await;
        assert_eq!(receive(&receiver, &name, COUNT).await, numbered(0..COUNT), "{name}");
        let is_gone = async || (brokers[owner].fetch("parameters/shovel").await == json!([])).then_some(());
        eventually("the shovel to delete itself", is_gone).await;
        assert_eq!((publisher.count(&name).await.unwrap(), receiver.count(&name).await.unwrap()), (0, 0), "{name}");
    }
}

#[tokio::test]
#[ignore = "it needs a RabbitMQ"]
async fn both_federate_each_other_and_nothing_goes_round() {
    let (brokers, mut channels) = (brokers().await, Vec::new());
    for (broker, other) in brokers.iter().zip(brokers.iter().rev()) {
        let (connection, channel) = broker.channel().await;
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel.exchange_declare("fed.x".into(), ExchangeKind::Topic, durable, table([])).await.unwrap();
        for queue in ["bound", "fed.q"] {
            channel.declare(queue).await;
        }
        channel.bind("bound", "fed.x", "wanted.*").await;
        let upstream = json!({ "value": { "uri": other.uri(), "max-hops": 3 } });
        put(broker, "parameters/federation-upstream/%2F/other", upstream).await;
        let policy = json!({ "pattern": "^fed\\.", "definition": { "federation-upstream": "other" } });
        put(broker, "policies/%2F/federated", policy).await;
        channels.push((connection, channel));
    }
    for broker in &brokers {
        let are_running = async || {
            let links = broker.fetch("federation-links").await;
            (super::super::column(&links, "status") == json!(["running", "running"])).then_some(())
        };
        eventually("both links", are_running).await;
    }
    for ((_, here), (_, there)) in channels.iter().zip(channels.iter().rev()) {
        here.send("fed.x", "unwanted", "unwanted").await;
        for number in numbered(0..COUNT) {
            here.send("fed.x", "wanted.a", &number).await;
        }
        // Any that had come back, or come twice, would be ahead of those of the next round.
        for channel in [here, there] {
            assert_eq!(receive(channel, "bound", COUNT).await, numbered(0..COUNT));
        }
        here.fill("fed.q", numbered(0..COUNT)).await;
        assert_eq!(receive(there, "fed.q", COUNT).await, numbered(0..COUNT));
    }
    for (_, channel) in &channels {
        assert_eq!(channel.count("bound").await.unwrap(), 0);
    }
}

#[tokio::test]
#[ignore = "it needs a RabbitMQ"]
async fn neither_a_full_destination_nor_an_auto_delete_source_loses_a_message() {
    let [node, rabbitmq] = brokers().await;
    let ((_one, here), (_other, there)) = (node.channel().await, rabbitmq.channel().await);
    let fragile = table([("x-queue-type", text("quorum")), ("x-delivery-limit", AMQPValue::LongInt(1))]);
    there.declare_with("fragile", fragile).await.unwrap();
    let capped = table([("x-max-length", AMQPValue::LongInt(5)), ("x-overflow", text("reject-publish"))]);
    here.declare_with("capped", capped).await.unwrap();
    let passing = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    here.queue_declare("passing".into(), passing, table([])).await.unwrap();
    there.declare("passed").await;
    there.fill("fragile", numbered(0..20)).await;
    here.fill("passing", numbered(0..20)).await;
    let pull =
        json!({ "src-uri": rabbitmq.uri(), "src-queue": "fragile", "dest-uri": "amqp://", "dest-queue": "capped" });
    let push =
        json!({ "src-uri": "amqp://", "src-queue": "passing", "dest-uri": rabbitmq.uri(), "dest-queue": "passed" });
    node.set_link("shovel", "pull", pull).await;
    node.set_link("shovel", "push", push).await;
    node.link_when("pull", |link| link["failures"].as_u64() > Some(3)).await;
    assert_eq!(receive(&here, "capped", 20).await, numbered(0..20));
    assert_eq!(receive(&there, "passed", 20).await, numbered(0..20));
}

#[tokio::test]
#[ignore = "it needs a RabbitMQ"]
async fn a_destination_that_stalls_for_longer_than_rabbitmq_waits_to_write_costs_no_delivery() {
    let ([node, rabbitmq], mut stalled) = (brokers().await, Node::alone_with(&["--memory-limit=1"]));
    let (_connection, there) = rabbitmq.channel().await;
    let fragile = table([("x-queue-type", text("quorum")), ("x-delivery-limit", AMQPValue::LongInt(1))]);
    there.declare_with("large", fragile).await.unwrap();
    there.fill("large", numbered(0..200).iter().map(|number| format!("{number}{}", " ".repeat(256 << 10)))).await;
    let value = json!({ "src-uri": rabbitmq.uri(), "src-queue": "large", "dest-uri": stalled.ready().await.uri(), "dest-queue": "large" });
    node.set_link("shovel", "large", value).await;
    // RabbitMQ gives a write 30 s, and the second return would drop the messages.
    tokio::time::sleep(std::time::Duration::from_secs(75)).await;
    assert_eq!(node.link_when("large", |_| true).await["failures"], 0);
    stalled.flags.clear();
    stalled.restart();
    assert_eq!(receive(&stalled.channel().await.1, "large", 200).await, numbered(0..200));
}

#[tokio::test]
#[ignore = "it needs a RabbitMQ"]
async fn a_uri_without_a_virtual_host_leads_to_the_same_one_in_both_brokers() {
    let brokers = brokers().await;
    for (number, broker) in brokers.iter().enumerate() {
        let host = format!("own-{number}");
        for broker in &brokers {
            put(broker, &format!("vhosts/{host}"), json!({})).await;
        }
        let (shovelled, federated) = (format!("shovelled-{number}"), format!("pulled-{number}"));
        let shovel =
            json!({ "src-uri": "amqp://", "src-queue": shovelled, "dest-uri": "amqp://", "dest-queue": "nowhere" });
        put(broker, &format!("parameters/shovel/{host}/s"), json!({ "value": shovel })).await;
        let upstream = json!({ "value": { "uri": brokers[1 - number].uri() } });
        put(broker, &format!("parameters/federation-upstream/{host}/u"), upstream).await;
        put(
            broker,
            &format!("policies/{host}/p"),
            json!({ "pattern": "^pulled", "definition": { "federation-upstream": "u" } }),
        )
        .await;
        put(broker, &format!("queues/{host}/{federated}"), json!({ "durable": true })).await;
        for (broker, path) in
            [(broker, format!("%2F/{shovelled}")), (&brokers[1 - number], format!("{host}/{federated}"))]
        {
            let look = async || broker.http_get(&format!("/api/queues/{path}"), crate::process::GUEST).await;
            eventually(&path, async || look().await.filter(|(status, _)| *status == 200)).await;
        }
        broker.call("DELETE", &format!("vhosts/{host}"), Value::Null).await;
    }
}
