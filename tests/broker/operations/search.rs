//! Finding messages, changing all that match, and seeing who holds them.

use super::members::grown;
use super::{ADMIN, column, printed, ready_node, variants};
use crate::client::{Shorthand, next, numbered, table, text};
use crate::eventually;
use crate::process::Node;
use crate::start_up::complaint;
use lapin::options::BasicNackOptions;
use lapin::types::AMQPValue;
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use serde_json::{Value, json};

impl Node {
    async fn finds(&self, queue: &str, criteria: &[&str]) -> Value {
        column(&self.run_for_json(&[&["browse", queue], criteria].concat()).await, "payload")
    }
}

/// Order 1234 has the id `m1234`, and the header `total` with its number. Every thousandth has a `region`.
async fn publish_orders(channel: &Channel, queue: &str, count: i32) {
    for number in 0..count {
        let mut headers = table([("total", AMQPValue::LongInt(number))]);
        if number % 1000 == 0 {
            headers.insert("region".into(), text("EU"));
        }
        let properties = BasicProperties::default().with_message_id(format!("m{number}").into()).with_headers(headers);
        channel.send_with("", queue, &format!("Order {number}."), properties).await;
    }
    channel.wait_for_confirms().await.unwrap();
}

/// Has each of the bodies rejected in `queue`, from where it goes to the queue `dead`.
async fn reject_all(channel: &Channel, queue: &str, bodies: &[String]) {
    let arguments = table([("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text("dead"))]);
    channel.declare_with(queue, arguments).await.unwrap();
    channel.fill(queue, bodies).await;
    let mut consumer = channel.subscribe(queue).await;
    for _ in bodies {
        next(&mut consumer).await;
    }
    channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
    channel.basic_nack(0, BasicNackOptions { multiple: true, requeue: false }).await.unwrap();
}

#[tokio::test]
async fn a_message_is_found_by_each_criterion_in_a_queue_and_a_stream_through_a_node_without_a_replica() {
    let [holder, asked] = grown().await;
    holder.run(&["replicas", "remove", "/", "n2"]).await;
    let (_connection, channel) = holder.channel().await;
    for (queue, kind) in [("q", "quorum"), ("log", "stream")] {
        channel.declare_with(queue, table([("x-queue-type", text(kind))])).await.unwrap();
        publish_orders(&channel, queue, 2500).await;
        for node in [&holder, &asked] {
            assert_eq!(node.finds(queue, &["--id", "m2417"]).await, json!(["Order 2417."]));
            assert_eq!(node.finds(queue, &["--text", "oRDER 77."]).await, json!(["Order 77."]));
            assert_eq!(node.finds(queue, &["--header", "total=12"]).await, json!(["Order 12."]));
            assert_eq!(node.finds(queue, &["--header", "region", "--offset", "2"]).await, json!(["Order 2000."]));
            let selector = ["--selector", "region = 'EU' AND total > 0", "-n", "1"];
            assert_eq!(node.finds(queue, &selector).await, json!(["Order 1000."]));
            assert_eq!(node.finds(queue, &["--text", "Order 1.", "--id", "m2"]).await, json!([]));
            let summary = node.run(&["browse", queue, "--summary", "--header", "region=EU"]).await;
            assert_eq!(summary, "3 of 2500 messages match.\n");
        }
    }
    assert_eq!(asked.finds("log", &["--header", "region", "--from", "1001"]).await, json!(["Order 2000."]));
    assert!(complaint(&mut asked.cli(&["browse", "q", "--selector", "total >"])).contains("position"));
    assert!(complaint(&mut asked.cli(&["redrive", "log", "--all", "--delete"])).contains("cannot be moved"));
    let misspelt = json!({ "txet": "nothing", "action": "delete" });
    assert_eq!(asked.call_as(ADMIN, "POST", "queues/%2F/q/messages/search", misspelt).await.0, 400);
    assert!(complaint(&mut asked.cli(&["redrive", "q", "--all", "--delete", "--text", ""])).contains("every message"));

    let deleted = asked.run(&["redrive", "q", "--all", "--delete", "--selector", "total >= 3"]).await;
    assert_eq!(deleted, "Deleted 2497 messages.\n");
    assert_eq!(channel.drain("q").await, ["Order 0.", "Order 1.", "Order 2."]);
}

#[tokio::test]
async fn dead_letters_are_grouped_and_redriven_but_for_those_whose_queue_is_gone() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("dead").await;
    let (many, few) = (numbered(0..1500), numbered(0..2));
    reject_all(&channel, "gone", &few).await;
    reject_all(&channel, "work", &many).await;
    node.holds("dead", 1502).await;
    channel.fill("dead", ["never died"]).await;
    node.call("DELETE", "queues/%2F/gone", Value::Null).await;

    let group = |queue, count| json!({ "queue": queue, "reason": "rejected", "count": count });
    let summary = node.run_for_json(&["browse", "dead", "--summary"]).await;
    assert_eq!(summary["deaths"], json!([group("work", 1500), group("gone", 2)]));
    let first = &node.run_for_json(&["browse", "dead", "--died-in", "work", "--reason", "rejected"]).await[0];
    assert!(first["death_reason"] == "rejected" && first["died_at"].is_u64() && first["payload"] == "0", "{first}");

    let output = node.cli(&["redrive", "dead", "--all"]).output().unwrap();
    let rest = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b"Moved 1500 messages.\n"[..]), "{rest}");
    assert!(rest.contains("2 messages for queue 'gone'") && rest.contains("1 message: they were never"), "{rest}");
    assert_eq!(node.take_all("work").await, many);
    assert_eq!(channel.drain("dead").await, ["0", "1", "never died"]);
}

#[tokio::test]
async fn a_move_that_a_crash_interrupts_has_moved_each_message_once_or_not_at_all() {
    let mut node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    for queue in ["from", "to"] {
        channel.declare(queue).await;
    }
    let bodies = numbered(0..20_000);
    channel.fill("from", &bodies).await;
    let arguments = ["redrive", "from", "--all", "--to", "to"];
    let mut moving = node.cli(&arguments).stderr(std::process::Stdio::null()).spawn().unwrap();
    node.queue_when("to", |queue| queue["messages"] != 0).await;
    node.restart();
    moving.wait().unwrap();
    node.ready().await.run(&arguments).await;
    assert_eq!(node.take_all("to").await, bodies);
    node.holds("from", 0).await;
}

#[tokio::test]
async fn the_holder_of_a_message_is_shown_and_closed_by_its_clients_name_with_a_reason() {
    let node = ready_node().await;
    let named = ConnectionProperties::default().with_connection_name("billing".into());
    let connection = Connection::connect(&format!("amqp://{}", node.amqp), named).await.unwrap();
    let (channel, (_other, publisher)) = (connection.create_channel().await.unwrap(), node.channel().await);
    for queue in ["idle", "q"] {
        channel.declare(queue).await;
    }
    publisher.fill("q", numbered(0..5)).await;
    channel.basic_qos(2, Default::default()).await.unwrap();
    let mut consumer = channel.subscribe("q").await;
    let _held = [next(&mut consumer).await, next(&mut consumer).await];

    for listed in [&["consumers"][..], &["channels", "--filter", "BILL"]] {
        let rows = node.run_for_json(listed).await;
        assert_eq!(column(&rows, "messages_unacknowledged"), json!([2]));
        assert!(rows[0]["unacknowledged_since"].is_u64(), "{rows}");
    }
    let held = &node.run_for_json(&["browse", "q", "--state", "unacked"]).await[1];
    assert_eq!([&held["holder"]["client_name"], &held["holder"]["consumer_tag"]], ["billing", consumer.tag().as_str()]);
    let queues = node.run_for_json(&["queues", "--sort", "ready"]).await;
    assert!(queues[0]["oldest_message_age"].is_u64() && queues[1]["oldest_message_age"].is_null(), "{queues}");
    let top = node.run(&["top"]).await;
    assert!(top.find(" q ") < top.find(" idle ") && top.contains(" q "), "{top}");

    node.run(&["connections", "close", "billing", "--reason", "it is stuck"]).await;
    let cause = futures_lite::StreamExt::next(&mut consumer).await.unwrap().unwrap_err();
    assert!(cause.to_string().contains("it is stuck"), "{cause}");
    let returned = async || Some(node.finds("q", &["--returns", "1"]).await).filter(|it| *it != json!([]));
    assert_eq!(eventually("their return", returned).await, json!(["0", "1"]));
}

#[tokio::test]
async fn publish_reads_what_consume_writes_however_the_file_was_saved() {
    let (node, file) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    node.run(&["queues", "declare", "q"]).await;
    node.run(&["publish", "q", "zwölf\nzeilen", "--header", "n=1234567890123456789", "--property", "priority=3"]).await;
    std::fs::write(&file, [0xff, 0, b'\n']).unwrap();
    printed(node.cli(&["publish", "q"]).stdin(file.reopen().unwrap()));
    let exotic = table([("bytes", AMQPValue::ByteArray(vec![0xff].into())), ("time", AMQPValue::Timestamp(7))]);
    let (_connection, channel) = node.channel().await;
    channel.send_with("", "q", "", BasicProperties::default().with_headers(exotic.clone())).await.await.unwrap();
    let lines = node.run(&["consume", "q", "--json"]).await;
    for saved in variants(&lines) {
        std::fs::write(&file, saved).unwrap();
        let published = printed(node.cli(&["publish", "--json-lines"]).stdin(file.reopen().unwrap()));
        assert_eq!((&*published, &node.run(&["consume", "q", "--json"]).await), ("Published 3 messages.\n", &lines));
    }
    std::fs::write(&file, lines + "{\"payload\":").unwrap();
    let refusal = complaint(node.cli(&["publish", "--json-lines"]).stdin(file.reopen().unwrap()));
    assert!(refusal.contains("line 4") && refusal.contains("published before it: 3 messages"), "{refusal}");

    let mut source = node.cli(&["consume", "q", "--json"]).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let (directory, mut sink) = (tempfile::tempdir().unwrap(), node.cli(&["publish", "--json-lines", "misspelt"]));
    let refusal = complaint(sink.current_dir(&directory).stdin(source.stdout.take().unwrap()));
    source.wait().unwrap();
    let saved = std::fs::File::open(directory.path().join(refusal.trim().rsplit(' ').next().unwrap())).unwrap();
    assert_eq!(printed(node.cli(&["publish", "--json-lines"]).stdin(saved)), "Published 3 messages.\n");
    let last = [channel.get("q").await, channel.get("q").await, channel.get("q").await][2].take().unwrap();
    assert_eq!(last.properties.headers(), &Some(exotic));
}
