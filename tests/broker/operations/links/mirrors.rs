//! Mirrors.

use super::super::{printed, ready_cluster, ready_node};
use super::{restart_owner, two_nodes};
use crate::client::{Shorthand, body, next, numbered, refusal, table};
use crate::process::Node;
use futures_lite::StreamExt;
use lapin::options::{BasicNackOptions, BasicRejectOptions};
use lapin::{BasicProperties, Confirmation, types::AMQPValue};
use serde_json::{Value, json};

const BACKLOG: usize = 500;

/// Takes a message and adds one, `count` times. One in fifty stays held, so that removals are not only from the head.
async fn alternate(source: &Node, numbers: std::ops::Range<usize>) {
    let (connection, channel) = source.channel().await;
    let mut consumer = channel.subscribe("jobs").await;
    for number in numbers {
        let mut delivery = crate::soon(consumer.next()).await.unwrap().unwrap();
        if number % 50 == 0 && number % 10_000 < 1000 {
            delivery = next(&mut consumer).await;
        }
        channel.send_with("", "jobs", &number.to_string(), BasicProperties::default().with_delivery_mode(2)).await;
        delivery.ack(Default::default()).await.unwrap();
    }
    connection.close(200, "".into()).await.unwrap();
}

/// `LINK_MESSAGES=1000000` runs it in full, which takes about ten minutes with a release build of the nodes.
#[tokio::test]
async fn a_copy_that_acknowledges_in_fives_ends_equal_to_its_source_through_kills_on_both_sides() {
    const ROUNDS: usize = 8;
    let each = std::env::var("LINK_MESSAGES").map_or(8000, |count| count.parse().unwrap()) / ROUNDS;
    let (mut source, mut cluster) = (ready_node().await, ready_cluster().await);
    let (_connection, channel) = source.channel().await;
    channel.declare_with("jobs", table([])).await.unwrap();
    channel.fill("jobs", numbered(0..BACKLOG)).await;
    let value = json!({ "src-uri": source.uri(), "src-queue": "jobs", "dest-queue": "copy", "ack-batch-size": 5 });
    cluster[0].set_link("mirror", "m", value).await;
    for round in 0..ROUNDS {
        let numbers = BACKLOG + round * each..BACKLOG + (round + 1) * each;
        let strike = async {
            cluster[0].link_when("m", |link| link["state"] == "running" && link["forwarded"].as_u64() > Some(0)).await;
            match round % 3 {
                0 => restart_owner(&mut cluster, "m").await,
                1 => {
                    let leader = crate::process::leader_of(&cluster, 0, "copy").await;
                    cluster[leader].restart();
                    cluster[leader].ready().await;
                }
                _ => {}
            }
        };
        tokio::join!(alternate(&source, numbers), strike);
        if round % 3 != 0 {
            source.restart();
        }
    }
    source.holds("jobs", BACKLOG).await;
    let (_connection, channel) = source.channel().await;
    channel.fill("jobs", ["last"]).await;
    cluster[0].link_when("m", |link| link["lag"] == 0 && link["state"] == "running").await;
    cluster[0].holds("copy", BACKLOG + 1).await;
    let agree = async || (cluster[0].fetch("queues/%2F/copy/replicas").await["agreement"] == "agreed").then_some(());
    crate::eventually("the digests to agree", agree).await;
    assert!(cluster.iter().all(|node| !node.log().contains("diverged")));
    printed(&mut cluster[1].cli(&["links", "promote", "m"]));
    assert_eq!(cluster[2].take_all("copy").await, source.take_all("jobs").await);
}

#[tokio::test]
async fn a_copy_follows_every_kind_of_removal_and_can_only_be_counted_until_it_is_promoted() {
    let [source, standby] = two_nodes().await;
    let (_connection, channel) = source.channel().await;
    channel.declare_with("q", table([("x-max-length", AMQPValue::LongInt(6))])).await.unwrap();
    channel.fill("q", ["held", "purged"]).await;
    let held = channel.get("q").await.unwrap();
    printed(&mut standby.cli(&["links", "set", "mirror", "m", &format!("src-uri={}", source.uri()), "src-queue=q"]));
    standby.holds("q", 2).await;
    channel.queue_purge("q".into(), Default::default()).await.unwrap();
    standby.holds("q", 1).await;

    channel.fill("q", ["dropped", "acked", "rejected", "requeued", "a", "b", "c"]).await;
    channel.get("q").await.unwrap().ack(Default::default()).await.unwrap();
    channel.get("q").await.unwrap().reject(BasicRejectOptions { requeue: false }).await.unwrap();
    channel.get("q").await.unwrap().nack(BasicNackOptions { requeue: true, multiple: false }).await.unwrap();
    channel.fill("q", ["d"]).await;
    standby.link_when("m", |link| link["lag"] == 0).await;
    standby.holds("q", 6).await;
    assert_eq!((source.fetch("queues/%2F/q").await["consumers"].clone(), body(&held)), (json!(0), "held".into()));

    let (connection, copy) = standby.channel().await;
    assert_eq!((copy.count("q").await.unwrap(), &standby.fetch("queues/%2F/q").await["mirror"]), (6, &json!("m")));
    assert_eq!(copy.send("", "q", "intruder").await.await.unwrap(), Confirmation::Nack(None));
    let (code, text) = refusal(copy.basic_get("q".into(), Default::default()).await);
    assert!(code == 405 && text.contains("mirror 'm'"), "{text}");
    let backup = tempfile::NamedTempFile::new().unwrap();
    printed(source.cli(&["backup"]).arg(backup.path()));
    let refusal = crate::start_up::complaint(standby.cli(&["restore", "--append"]).arg(backup.path()));
    assert!(refusal.contains("the copy of the mirror 'm'"), "{refusal}");
    drop(source);
    standby.call("DELETE", "parameters/mirror/%2F/m", Value::Null).await;
    assert_eq!(connection.create_channel().await.unwrap().drain("q").await, ["held", "requeued", "a", "b", "c", "d"]);
}

#[tokio::test]
async fn it_takes_no_queue_that_has_messages_and_is_not_emptied_by_a_source_that_has_lost_its_data() {
    let [mut source, standby] = two_nodes().await;
    let fails_with = async |cause: &str| {
        standby.link_when("m", |link| link["last_error"].as_str().is_some_and(|it| it.contains(cause))).await;
    };
    for (node, bodies) in [(&source, ["1", "2"].as_slice()), (&standby, &["its own"])] {
        let (_connection, channel) = node.channel().await;
        channel.declare("q").await;
        channel.fill("q", bodies).await;
    }
    standby.set_link("mirror", "m", json!({ "src-uri": source.uri(), "src-queue": "q", "reconnect-delay": 1 })).await;
    fails_with("holds messages of its own").await;
    for _ in 0..2 {
        standby.call("DELETE", "queues/%2F/q", Value::Null).await;
        standby.holds("q", 2).await;
    }
    source.kill();
    std::fs::remove_dir_all(source.data_dir()).unwrap();
    source.start();
    source.channel().await.1.declare("q").await;
    fails_with("a copy from another cluster").await;
    standby.holds("q", 2).await;
}
