//! TTLs, length limits and priorities, and the faults that other brokers have had with them.

use crate::client::{Shorthand, body, next, numbered, refusal, table, text};
use crate::dead_letters::{dead_letters_to, deaths, with};
use crate::eventually;
use crate::process::Node;
use crate::raw::Raw;
use lapin::BasicProperties;
use lapin::options::BasicRejectOptions;
use lapin::types::AMQPValue;
use lockstep_protocol::wire::amqp091::Method;

#[tokio::test]
async fn no_cumulative_ack_passes_a_publish_that_a_full_queue_refuses() {
    let nodes = Node::cluster();
    let (_connection, channel) = nodes[0].channel().await;
    channel.declare("open").await;
    channel
        .declare_with("full", table([("x-max-length", 3.into()), ("x-overflow", text("reject-publish"))]))
        .await
        .unwrap();
    let mut raw = Raw::open(&nodes[1]).await;
    raw.ask(1, Method::ConfirmSelect { no_wait: false }).await;
    let queue_of = |number: usize| if number % 7 < 3 { "full" } else { "open" };
    for number in 0..200 {
        raw.publish(queue_of(number), number.to_string().as_bytes()).await;
    }
    let mut outcomes = Vec::new();
    while outcomes.len() < 200 {
        let (tag, multiple, is_ack) = match raw.method().await {
            Method::BasicAck { tag, multiple } => (tag as usize, multiple, true),
            Method::BasicNack { tag, multiple, .. } => (tag as usize, multiple, false),
            other => panic!("{other:?}"),
        };
        assert!(tag == outcomes.len() + 1 || multiple && tag > outcomes.len());
        outcomes.resize(tag, is_ack);
    }
    assert_eq!(outcomes, (0..200).map(|number| number < 3 || queue_of(number) == "open").collect::<Vec<_>>());
    assert_eq!(channel.drain("full").await, numbered(0..3));
}

#[tokio::test]
async fn a_transaction_that_does_not_fit_changes_no_queue() {
    let node = Node::alone();
    let (connection, channel) = node.channel().await;
    channel.declare("open").await;
    channel
        .declare_with("small", table([("x-max-length-bytes", 5.into()), ("x-overflow", text("reject-publish"))]))
        .await
        .unwrap();
    let sender = connection.create_channel().await.unwrap();
    sender.tx_select().await.unwrap();
    for queue in ["open", "small", "small"] {
        sender.send("", queue, "abc").await;
    }
    let (code, text) = refusal(sender.tx_commit().await);
    assert!(code == 406 && text.contains("'small'"), "{text}");
    assert_eq!([channel.count("open").await.unwrap(), channel.count("small").await.unwrap()], [0, 0]);
}

#[tokio::test]
async fn a_retry_loop_through_a_ttl_queue_is_no_cycle() {
    let nodes = Node::cluster();
    let (_connection, channel) = nodes[2].channel().await;
    channel.declare_with("work", dead_letters_to("wait")).await.unwrap();
    channel.declare_with("wait", with(dead_letters_to("work"), "x-message-ttl", 5)).await.unwrap();
    channel.fill("work", ["job"]).await;
    let mut consumer = channel.subscribe("work").await;
    for _ in 0..5 {
        next(&mut consumer).await.reject(BasicRejectOptions { requeue: false }).await.unwrap();
    }
    assert_eq!(deaths(&next(&mut consumer).await), ["wait expired 5", "work rejected 5"]);
}

#[tokio::test]
async fn a_cycle_without_a_rejection_is_cut_for_its_own_target_only() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("witness").await;
    channel
        .declare_with("loop", table([("x-dead-letter-exchange", text("amq.fanout")), ("x-message-ttl", 0.into())]))
        .await
        .unwrap();
    channel.bind("witness", "amq.fanout", "").await;
    channel.bind("loop", "amq.fanout", "").await;
    let mut witness = channel.subscribe("witness").await;
    for job in ["first", "second", "third"] {
        channel.fill("loop", [job]).await;
        let seen = next(&mut witness).await;
        assert_eq!((body(&seen), deaths(&seen)), (job.into(), vec!["loop expired 1".into()]));
    }
}

#[tokio::test]
async fn two_full_queues_that_dead_letter_into_each_other_come_to_rest() {
    for overflow in ["drop-head", "reject-publish-dlx"] {
        let node = Node::alone();
        let (_connection, channel) = node.channel().await;
        for (queue, other) in [("a", "b"), ("b", "a"), ("marker", "done")] {
            let arguments = with(with(dead_letters_to(other), "x-max-length", 1), "x-overflow", text(overflow));
            channel.declare_with(queue, arguments).await.unwrap();
            channel.fill(queue, [queue]).await;
        }
        channel.declare("done").await;
        for number in numbered(0..20) {
            channel.send("", "a", &number).await.await.unwrap();
        }
        // Letters move in order, so each of these passes one more round of them.
        let mut done = channel.subscribe("done").await;
        for _ in 0..30 {
            channel.send("", "marker", "").await;
            next(&mut done).await;
        }
        let (a, b) = (channel.drain("a").await, channel.drain("b").await);
        assert_eq!((a.len(), b.len()), (1, 1));
        channel.send("", "marker", "").await;
        next(&mut done).await;
        assert_eq!([channel.count("a").await.unwrap(), channel.count("b").await.unwrap()], [0, 0]);
    }
}

#[tokio::test]
async fn repeated_get_and_requeue_gives_the_same_message() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    for (queue, argument) in [
        ("classic", ("x", 0.into())),
        ("quorum", ("x-queue-type", text("quorum"))),
        ("ranked", ("x-max-priority", 9.into())),
    ] {
        channel.declare_with(queue, table([argument])).await.unwrap();
        for (number, priority) in [9, 9, 0, 9].into_iter().enumerate() {
            channel.send_with("", queue, &number.to_string(), BasicProperties::default().with_priority(priority)).await;
        }
        for _ in 0..6 {
            let delivery = channel.get(queue).await.unwrap();
            assert_eq!(body(&delivery), "0");
            delivery.reject(BasicRejectOptions { requeue: true }).await.unwrap();
        }
    }
}

/// The orders are those of RabbitMQ 4.2.5.
#[tokio::test]
async fn priorities_are_strict_up_to_the_maximum_or_two_to_one_on_a_quorum_queue() {
    let mut node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare("quorum").await;
    channel.declare_with("strict", table([("x-max-priority", 7.into())])).await.unwrap();
    for (queue, priority) in
        ["quorum", "strict"].into_iter().flat_map(|queue| [0, 1, 9, 5, 4, 7, 8, 9].map(|it| (queue, it)))
    {
        channel
            .send_with("", queue, &priority.to_string(), BasicProperties::default().with_priority(priority))
            .await
            .await
            .unwrap();
    }
    node.restart();
    let (_connection, channel) = node.channel().await;
    assert_eq!(
        [channel.drain("quorum").await.concat(), channel.drain("strict").await.concat()],
        ["95078194", "97895410"]
    );
}

#[tokio::test]
async fn a_queue_expires_only_once_it_is_unused() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare_with("used", table([("x-expires", 1000.into())])).await.unwrap();
    let consumer = channel.subscribe("used").await;
    channel.declare_with("unused", table([("x-expires", 1001.into())])).await.unwrap();
    let is_gone =
        async |queue| node.http_get(&format!("/api/queues/%2F/{queue}"), crate::process::GUEST).await.unwrap().0 == 404;
    eventually("the unused queue to go", async || is_gone("unused").await.then_some(())).await;
    assert!(!is_gone("used").await);
    channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    eventually("the other to go", async || is_gone("used").await.then_some(())).await;
}

#[tokio::test]
async fn an_invalid_or_changed_argument_is_refused_by_name() {
    let node = Node::alone();
    let connection = node.connect().await;
    let declare = async |arguments| connection.create_channel().await.unwrap().declare_with("q", arguments).await;
    for (name, value) in [
        ("x-queue-type", text("stack")),
        ("x-message-ttl", (-1).into()),
        ("x-message-ttl", AMQPValue::LongLongInt(315_360_000_001)),
        ("x-expires", 0.into()),
        ("x-max-length", text("5")),
        ("x-overflow", text("drop-tail")),
        ("x-max-priority", 256.into()),
        ("x-single-active-consumer", 1.into()),
        ("x-dead-letter-exchange", AMQPValue::Void),
        ("x-dead-letter-routing-key", text("without an exchange")),
    ] {
        let (code, text) = refusal(declare(table([(name, value)])).await);
        assert!(code == 406 && text.starts_with("PRECONDITION_FAILED - invalid arg") && text.contains(name), "{text}");
    }
    declare(table([("x-message-ttl", AMQPValue::ShortShortInt(5))])).await.unwrap();
    declare(table([
        ("x-message-ttl", AMQPValue::LongLongInt(5)),
        ("unknown", 1.into()),
        ("x-delivery-limit", 3.into()),
    ]))
    .await
    .unwrap();
    assert!(refusal(declare(table([])).await).1.contains("inequivalent arg 'x-message-ttl'"));
}
