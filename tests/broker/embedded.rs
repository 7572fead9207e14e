//! A broker in this process, through its handles.

use crate::client::{Shorthand, body, next};
use crate::process::Node;
use crate::{eventually, soon};
use futures_lite::future::poll_once;
use lockstep::ractor::{Actor, ActorProcessingErr, ActorRef};
use lockstep::{Broker, Channel, Delivery, Error, Exchange, Message, Queue, StartError, Subscribe, Value};
use std::time::Duration;
use tokio::sync::mpsc;

async fn with_queue(bodies: &[&str]) -> (Broker, Channel) {
    let broker = Broker::throwaway().await.unwrap();
    let channel = broker.channel().await.unwrap();
    soon(channel.declare_queue("q")).await.unwrap();
    for body in bodies {
        channel.publish("", "q", *body).await.unwrap().await.unwrap();
    }
    (broker, channel)
}

pub async fn drain(channel: &Channel, queue: &str) -> Vec<String> {
    let mut bodies = Vec::new();
    while let Some(delivery) = channel.get(queue).await.unwrap() {
        bodies.push(String::from_utf8_lossy(delivery.body()).into());
        delivery.ack();
    }
    bodies
}

async fn until_ready(channel: &Channel, ready: u64) {
    eventually("the messages to return", async || (channel.stats("q").await.unwrap().ready == ready).then_some(()))
        .await;
}

#[tokio::test]
async fn each_error_has_its_type_and_leaves_the_channel_working() {
    let (broker, channel) = with_queue(&["held"]).await;
    let mut consumer = channel.consume(Subscribe::to("q").exclusive()).await.unwrap();
    let other = broker.channel().await.unwrap();
    let own = other.declare_queue(Queue::temporary()).await.unwrap();
    let full = Queue::named("full").with_argument("x-max-length", 0).with_argument("x-overflow", "reject-publish");
    channel.declare_queue(full).await.unwrap();

    assert!(matches!(channel.consume("missing").await, Err(Error::NotFound(_))));
    assert!(matches!(channel.consume("q").await, Err(Error::Forbidden(_))));
    assert!(matches!(channel.purge(&own).await, Err(Error::Locked(_))));
    assert!(matches!(channel.declare_queue("full").await, Err(Error::Invalid(_))));
    assert!(matches!(channel.declare_exchange(Exchange::direct("x".repeat(256))).await, Err(Error::Invalid(_))));
    assert!(matches!(
        channel.publish("", "q", Message::new("").with_reply_to(&"x".repeat(256))).await,
        Err(Error::Invalid(_))
    ));
    assert!(matches!(channel.publish("", "q", vec![0; (16 << 20) + 1]).await, Err(Error::Invalid(_))));

    let mut confirms = Vec::new();
    for (exchange, key) in [("", "q"), ("missing", "q"), ("", "full"), ("", "nowhere"), ("", "q")].repeat(300) {
        confirms.push(channel.publish(exchange, key, Message::new("").mandatory()).await.unwrap());
    }
    let missing = Error::NotFound("no exchange 'missing'".into());
    for (confirm, expected) in confirms
        .into_iter()
        .zip([Ok(()), Err(missing), Err(Error::Full), Err(Error::Unroutable), Ok(())].iter().cycle())
    {
        assert_eq!(&soon(confirm).await, expected);
    }
    assert_eq!(consumer.next().await.unwrap().unwrap().body(), "held");
}

#[tokio::test]
async fn whatever_is_dropped_returns_its_messages_to_their_places() {
    let (broker, channel) = with_queue(&["a", "b", "c"]).await;
    let mut consumer = channel.consume("q").await.unwrap();
    let first = consumer.next().await.unwrap().unwrap();
    drop(consumer);
    until_ready(&channel, 2).await;

    let mut transaction = channel.transaction();
    transaction.publish("", "q", "never").unwrap();
    transaction.ack(first).unwrap();
    drop(transaction);
    until_ready(&channel, 3).await;

    // Futures that are dropped before their answer has come, and after.
    for waits in [false, true] {
        let (mut get, mut consume) = (Box::pin(channel.get("q")), Box::pin(channel.consume("q")));
        assert!(poll_once(&mut get).await.is_none() && poll_once(&mut consume).await.is_none());
        if waits {
            assert_eq!(channel.stats("q").await.unwrap().unacked, 3);
        }
        drop((get, consume));
        until_ready(&channel, 3).await;
    }

    let other = broker.channel().await.unwrap();
    let own = other.declare_queue(Queue::temporary()).await.unwrap();
    drop(other);
    eventually("the temporary queue to go", async || channel.stats(&own).await.err()).await;
    assert_eq!(drain(&channel, "q").await, ["a", "b", "c"]);
}

#[tokio::test]
async fn a_refused_transaction_publishes_nothing_and_returns_its_deliveries() {
    let (_broker, channel) = with_queue(&["job"]).await;
    let mut transaction = channel.transaction();
    transaction.ack(channel.get("q").await.unwrap().unwrap()).unwrap();
    transaction.publish("", "q", "result").unwrap();
    transaction.publish("missing", "", "").unwrap();
    assert!(matches!(transaction.commit().await, Err(Error::NotFound(_))));
    assert_eq!(drain(&channel, "q").await, ["job"]);
}

#[tokio::test]
async fn a_consumer_without_a_prefetch_that_does_not_read_holds_only_its_credit_and_blocks_no_confirm() {
    let (_broker, channel) = with_queue(&[]).await;
    let mut consumer = channel.consume(Subscribe::to("q").with_prefetch(0)).await.unwrap();
    for _ in 0..30 {
        soon(channel.publish("", "q", vec![0; 1 << 20]).await.unwrap()).await.unwrap();
    }
    assert!(channel.stats("q").await.unwrap().ready >= 20);
    for _ in 0..30 {
        soon(consumer.next()).await.unwrap().unwrap().ack();
    }
    channel.delete_queue("q").await.unwrap();
    assert!(soon(consumer.next()).await.is_none());
}

#[tokio::test]
async fn headers_of_every_type_come_back_as_they_were_set() {
    let (_broker, channel) = with_queue(&[]).await;
    let values =
        [Value::Null, true.into(), (-7).into(), 0.5.into(), "é".into(), Value::Bytes(vec![255]), Value::Timestamp(9)];
    let nested = Value::Table(vec![
        ("list".into(), Value::Array(values.into())),
        ("price".into(), Value::Decimal { scale: 2, digits: -5 }),
    ]);
    let message =
        Message::new("").with_header("a", 1).with_header("a", nested.clone()).with_priority(3).with_kind("test");
    let message = message.with_timestamp(9).with_ttl(Duration::from_secs(600)).with_header("b", 1).without_header("b");
    channel.publish("", "q", message).await.unwrap();
    let delivery = channel.get("q").await.unwrap().unwrap();
    assert_eq!(
        (delivery.headers(), delivery.priority(), delivery.kind()),
        (vec![("a".into(), nested)], 3, Some("test"))
    );

    assert_eq!((delivery.timestamp(), delivery.ttl()), (Some(9), Some(Duration::from_secs(600))));

    let too_deep = (0..100).fold(Value::Null, |inner, _| Value::Array(vec![inner]));
    assert!(matches!(
        channel.publish("", "q", Message::new("").with_header("a", too_deep)).await,
        Err(Error::Invalid(_))
    ));
}

#[tokio::test]
async fn shutdown_keeps_the_last_acks_ends_the_handles_and_leaves_no_task_or_lock() {
    let directory = tempfile::tempdir().unwrap();
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let builder = || Broker::builder().data_dir(directory.path()).amqp_addr("127.0.0.1:0");
    let broker = builder().start().await.unwrap();
    assert!(matches!(builder().start().await, Err(StartError::DataDir(_))));
    let channel = broker.channel().await.unwrap();
    channel.declare_queue("q").await.unwrap();
    for body in ["acked", "held"] {
        channel.publish("", "q", body).await.unwrap();
    }
    let mut consumer = channel.consume("q").await.unwrap();
    let [acked, _held] = [consumer.next().await.unwrap().unwrap(), consumer.next().await.unwrap().unwrap()];
    acked.ack();
    broker.shutdown().await;

    assert_eq!(tasks(), 0);
    assert!(matches!(consumer.next().await, Some(Err(Error::Closed(_)))) && consumer.next().await.is_none());
    assert!(matches!(channel.get("q").await, Err(Error::Closed(_))));
    assert!(matches!(broker.channel().await, Err(Error::Closed(_))));
    let again = builder().amqp_addr(broker.amqp_addr().unwrap().to_string()).start().await.unwrap();
    assert_eq!(drain(&again.channel().await.unwrap(), "q").await, ["held"]);
}

#[tokio::test]
async fn brokers_in_one_process_share_nothing_and_a_bad_start_says_why() {
    let ((first, _), (_second, channel)) = (with_queue(&["first"]).await, with_queue(&[]).await);
    assert!(drain(&channel, "q").await.is_empty());
    let taken = Broker::builder().amqp_addr(first.amqp_addr().unwrap().to_string());
    assert!(matches!(taken.start().await, Err(StartError::Listen { .. })));
    let forgetful = Broker::builder().cluster([("lockstep", "127.0.0.1:0")], "hunter2");
    assert!(!format!("{forgetful:?}").contains("hunter2"));
    assert!(matches!(forgetful.start().await, Err(StartError::Settings(cause)) if cause.contains("data_dir")));
}

/// Hands its deliveries on, so that they outlive it.
pub struct Hoarder;

impl Actor for Hoarder {
    type Msg = Delivery;
    type State = mpsc::UnboundedSender<Delivery>;
    type Arguments = Self::State;

    async fn pre_start(&self, _: ActorRef<Delivery>, hoard: Self::State) -> Result<Self::State, ActorProcessingErr> {
        Ok(hoard)
    }

    async fn handle(
        &self,
        _: ActorRef<Delivery>,
        delivery: Delivery,
        hoard: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        Ok(hoard.send(delivery).map_err(|_| "nobody is listening")?)
    }
}

#[tokio::test]
async fn what_a_dead_actor_held_is_requeued_even_if_it_still_exists() {
    let (broker, channel) = with_queue(&["a", "b", "c"]).await;
    let (sender, mut hoard) = mpsc::unbounded_channel();
    let (actor, _) = Actor::spawn(None, Hoarder, sender).await.unwrap();
    drop(broker.subscribe(Subscribe::to("q").with_prefetch(2), actor.clone(), |delivery| delivery).await.unwrap());
    let held = [soon(hoard.recv()).await.unwrap(), soon(hoard.recv()).await.unwrap()];
    actor.kill();
    until_ready(&channel, 3).await;
    held.into_iter().for_each(Delivery::ack);
    assert_eq!(drain(&channel, "q").await, ["a", "b", "c"]);
}

#[tokio::test]
async fn an_embedded_member_trades_messages_with_a_client_of_two_processes_through_a_failover() {
    let [own, mut second, mut third] = Node::members();
    let members = own.peers.as_ref().unwrap().split(',').map(|member| member.split_once('=').unwrap());
    let broker =
        Broker::builder().node(&own.name).data_dir(own.data_dir()).cluster(members, &own.secret).start().await.unwrap();
    second.start();
    third.start();
    let (channel, (_connection, client)) = (soon(broker.channel()).await.unwrap(), third.channel().await);
    for queue in ["questions", "answers"] {
        channel.declare_queue(queue).await.unwrap();
    }
    let (mut questions, mut answers) = (channel.consume("questions").await.unwrap(), client.subscribe("answers").await);
    for round in ["before", "after"] {
        client.fill("questions", [round]).await;
        let (question, mut transaction) = (soon(questions.next()).await.unwrap().unwrap(), channel.transaction());
        transaction.publish("", "answers", question.message().clone()).unwrap();
        transaction.ack(question).unwrap();
        second.kill();
        soon(transaction.commit()).await.unwrap();
        assert_eq!(body(&next(&mut answers).await), round);
    }
    broker.shutdown().await;
}

#[tokio::test]
async fn a_handle_delays_groups_and_unbinds() {
    let (_broker, channel) = with_queue(&[]).await;
    channel.bind_exchange("amq.direct", "amq.fanout", "").await.unwrap();
    channel.bind("q", "amq.direct", "k").await.unwrap();
    let publish = async |message: Message| channel.publish("amq.fanout", "k", message.mandatory()).await.unwrap().await;
    publish(Message::new("late").with_delay(Duration::from_secs(3600))).await.unwrap();
    for body in ["first", "second"] {
        publish(Message::new(body).with_group("g")).await.unwrap();
    }
    let first = channel.get("q").await.unwrap().unwrap();
    assert!(first.body() == "first" && channel.get("q").await.unwrap().is_none());
    first.ack();
    assert_eq!(drain(&channel, "q").await, ["second"]);
    channel.unbind_exchange("amq.direct", "amq.fanout", "").await.unwrap();
    assert!(matches!(publish(Message::new("astray")).await, Err(Error::Unroutable)));
}

#[tokio::test]
async fn a_consumer_with_a_selector_leaves_the_other_messages() {
    let (_broker, channel) = with_queue(&["plain"]).await;
    channel.publish("", "q", Message::new("urgent").with_header("level", 9)).await.unwrap().await.unwrap();
    assert!(matches!(channel.consume(Subscribe::to("q").with_selector("level >")).await, Err(Error::Invalid(_))));
    let mut consumer = channel.consume(Subscribe::to("q").with_selector("level > 5")).await.unwrap();
    let delivery = soon(consumer.next()).await.unwrap().unwrap();
    assert_eq!((&delivery.body()[..], drain(&channel, "q").await), (&b"urgent"[..], vec!["plain".into()]));
}

#[tokio::test]
async fn handles_reach_other_virtual_hosts_and_only_a_broker_in_memory_skips_time() {
    let (broker, home) = with_queue(&["at home"]).await;
    assert!(matches!(broker.in_virtual_host("shop").channel().await, Err(Error::NotFound(_))));
    let shop = broker.add_virtual_host("shop").await.unwrap().channel().await.unwrap();
    shop.declare_queue(Queue::named("q").with_argument("x-message-ttl", 3_600_000)).await.unwrap();
    shop.publish("", "q", "in the shop").await.unwrap().await.unwrap();
    assert_eq!(shop.stats("q").await.unwrap().ready, 1);
    let hour = std::time::Duration::from_hours(1);
    broker.advance_clock(hour).await.unwrap();
    assert_eq!((drain(&shop, "q").await, drain(&home, "q").await), (vec![], vec!["at home".into()]));

    let directory = tempfile::tempdir().unwrap();
    let stored = Broker::builder().data_dir(directory.path()).start().await.unwrap();
    assert!(matches!(stored.advance_clock(hour).await, Err(Error::Invalid(_))));
}
