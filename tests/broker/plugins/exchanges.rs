//! Exchange types.

use super::{broker_with, confirming, connect};
use crate::client::Shorthand;
use crate::{embedded::drain, soon};
use futures_lite::future::poll_once;
use lockstep::plugin::{Context, Hooks, Plugin, Result, Route};
use lockstep::{Broker, Error, Exchange, Message, Queue, StartError};

/// Routes to the queues that are bound with a part of the body.
struct Search;

impl Plugin for Search {
    const NAME: &str = "search";
    type Config = &'static str;

    fn hooks(hooks: &mut Hooks<Self>, kind: &&str) {
        hooks.exchange_type(*kind, Self::route);
    }

    async fn start(_: Context, _: &str) -> Result<Self> {
        Ok(Self)
    }
}

impl Search {
    async fn route(&mut self, batch: &mut [Route]) -> Result {
        for route in batch {
            let (body, exchange) = (String::from_utf8(route.body().to_vec())?, route.exchange_info());
            exchange.bindings.iter().filter(|it| body.contains(&it.key)).for_each(|it| route.send_to(&it.queue));
            exchange.exchange_bindings.iter().filter(|it| body.contains(&it.key)).for_each(|it| route.follow(it));
            route.send_to("no such queue");
        }
        Ok(())
    }
}

#[tokio::test]
async fn each_publish_is_routed_by_the_bindings_before_it_and_once_to_each_queue() {
    let (broker, handle) = broker_with::<Search>("x-search").await;
    handle.declare_queue("other").await.unwrap();
    // Nothing is awaited, so all of it reaches the plugin together.
    poll_once(handle.declare_exchange(Exchange::of_kind("find", "x-search"))).await;
    let early = handle.publish("find", "", Message::new("early cat").mandatory()).await.unwrap();
    for (queue, key) in [("q", "cat"), ("q", "dog"), ("other", "dog")] {
        poll_once(handle.bind(queue, "find", key)).await;
    }
    handle.publish("find", "", "cat and dog").await.unwrap();
    poll_once(handle.unbind("other", "find", "dog")).await;
    handle.publish("find", "", "dog").await.unwrap().await.unwrap();
    assert_eq!(early.await, Err(Error::Unroutable));

    let connection = connect(&broker, "guest:guest").await.unwrap();
    let client = confirming(&connection).await;
    assert!(soon(client.send("find", "", "a client's cat").await).await.unwrap().is_ack());
    let mut transaction = handle.transaction();
    transaction.publish("find", "", "a transaction's cat").unwrap();
    transaction.commit().await.unwrap();
    assert_eq!(drain(&handle, "q").await, ["cat and dog", "dog", "a client's cat", "a transaction's cat"]);
    assert_eq!(drain(&handle, "other").await, ["cat and dog"]);
}

#[tokio::test]
async fn it_is_a_dead_letter_exchange_and_an_alternate_and_is_bound_to_and_from() {
    let (_broker, channel) = broker_with::<Search>("x-search").await;
    let exchange = Exchange::of_kind("find", "x-search").with_argument("alternate-exchange", "amq.fanout");
    channel.declare_exchange(exchange).await.unwrap();
    channel.declare_exchange(Exchange::direct("front").with_argument("alternate-exchange", "find")).await.unwrap();
    channel.declare_exchange(Exchange::fanout("back")).await.unwrap();
    let mortal = Queue::named("mortal").with_argument("x-dead-letter-exchange", "find");
    for queue in [mortal.with_argument("x-message-ttl", 0), "rest".into(), "behind".into()] {
        channel.declare_queue(queue).await.unwrap();
    }
    for (queue, exchange, key) in [("q", "find", "cat"), ("rest", "amq.fanout", ""), ("behind", "back", "")] {
        channel.bind(queue, exchange, key).await.unwrap();
    }
    channel.bind_exchange("find", "amq.direct", "in").await.unwrap();
    channel.bind_exchange("back", "find", "dog").await.unwrap();

    for (exchange, key) in [("amq.direct", "in"), ("front", ""), ("", "mortal")] {
        for body in ["cat", "dog", "bird"] {
            channel.publish(exchange, key, body).await.unwrap().await.unwrap();
        }
        for (queue, body) in [("q", "cat"), ("behind", "dog"), ("rest", "bird")] {
            let arrived = async || Some(drain(&channel, queue).await).filter(|bodies| !bodies.is_empty());
            assert_eq!(crate::eventually(body, arrived).await, [body], "through {exchange:?}");
        }
    }
}

#[tokio::test]
async fn a_dead_letter_waits_for_the_plugin_that_routes_it() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Broker::builder().data_dir(directory.path());
    let broker = builder.clone().plugin::<Search>("x-search").start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.declare_exchange(Exchange::of_kind("find", "x-search")).await.unwrap();
    channel.declare_queue(Queue::named("mortal").with_argument("x-dead-letter-exchange", "find")).await.unwrap();
    channel.declare_queue("q").await.unwrap();
    channel.bind("q", "find", "cat").await.unwrap();
    broker.shutdown().await;

    let broker = builder.clone().start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.publish("", "mortal", "cat").await.unwrap().await.unwrap();
    channel.get("mortal").await.unwrap().unwrap().reject();
    assert_eq!(channel.stats("q").await.unwrap().ready, 0);
    broker.shutdown().await;

    let broker = builder.plugin::<Search>("x-search").start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    let letter = soon(channel.consume("q").await.unwrap().next()).await.unwrap().unwrap();
    assert_eq!(letter.body(), "cat");
}

#[tokio::test]
async fn without_its_plugin_the_exchange_refuses_publishes_and_keeps_its_messages() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Broker::builder().data_dir(directory.path());
    let broker = builder.clone().plugin::<Search>("x-search").start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.declare_queue("q").await.unwrap();
    channel.declare_exchange(Exchange::of_kind("find", "x-search")).await.unwrap();
    channel.bind("q", "find", "").await.unwrap();
    channel.publish("find", "", "stored").await.unwrap().await.unwrap();
    broker.shutdown().await;

    let broker = builder.start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    let refused = channel.publish("find", "", "").await.unwrap().await;
    assert!(matches!(refused, Err(Error::Invalid(cause)) if cause.contains("this node has no plugin")));
    assert_eq!(drain(&channel, "q").await, ["stored"]);
}

#[tokio::test]
async fn a_type_needs_a_name_of_its_own() {
    for kind in ["topic", "x-consistent-hash", "x-a b"] {
        let started = Broker::builder().plugin::<Search>(kind).start().await;
        assert!(matches!(started, Err(StartError::Settings(cause)) if cause.contains(kind)));
    }
}
