//! `lockstep backup` and `lockstep restore`.

use super::{printed, ready_cluster, ready_node};
use crate::client::{Shorthand, body, numbered, table};
use crate::raw::Raw;
use crate::start_up::complaint;
use lapin::BasicProperties;
use lapin::types::AMQPValue;
use lockstep_protocol::Name;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;
use serde_json::{Value, json};

#[tokio::test]
async fn a_running_node_is_restored_into_a_cluster_with_its_users_and_messages_in_order() {
    let (source, directory) = (ready_node().await, tempfile::tempdir().unwrap());
    source.add_user("ann", "").await;
    source.grant("ann", [".*"; 3]).await;
    let (_connection, channel) = source.channel().await;
    channel.declare_with("ranked", table([("x-max-priority", AMQPValue::LongInt(5))])).await.unwrap();
    for queue in ["left", "right"] {
        channel.declare(queue).await;
        channel.bind(queue, "amq.fanout", "").await;
    }
    let bodies = numbered(0..300);
    for text in &bodies {
        channel.send("amq.fanout", "key", &format!("{text:<4000}")).await;
    }
    for (text, priority) in [("low", 1), ("high", 5)] {
        channel.send_with("", "ranked", text, BasicProperties::default().with_priority(priority)).await.await.unwrap();
    }
    channel.get("left").await.unwrap().ack(Default::default()).await.unwrap();
    let _held = channel.get("left").await;

    let file = directory.path().join("backup");
    assert!(printed(source.cli(&["backup"]).arg(&file)).contains("601 messages"));
    assert!(file.metadata().unwrap().len() < 400 * 4000, "a body is saved once for all its queues");
    let mut nodes = ready_cluster().await;
    assert!(printed(nodes[0].cli(&["restore"]).arg(&file)).contains("601 messages"));
    assert!(complaint(nodes[1].cli(&["restore"]).arg(&file)).contains("purge or delete them first"));
    nodes[0].kill();
    nodes[1].restart();

    nodes[1].ready().await;
    let (_connection, channel) = nodes[1].channel_of("ann").await;
    let first = channel.get("left").await.unwrap();
    assert_eq!(
        (&*body(&first), first.redelivered, first.exchange.as_str(), first.routing_key.as_str()),
        ("1", true, "amq.fanout", "key")
    );
    assert_eq!(channel.drain("left").await, bodies[2..]);
    assert_eq!(channel.drain("right").await, bodies);
    assert_eq!(channel.drain("ranked").await, ["high", "low"]);
}

#[tokio::test]
async fn a_damaged_backup_changes_nothing() {
    let (node, directory) = (ready_node().await, tempfile::tempdir().unwrap());
    let ((_connection, channel), file) = (node.channel().await, directory.path().join("backup"));
    channel.declare("q").await;
    channel.fill("q", ["a message"]).await;
    printed(node.cli(&["backup"]).arg(&file));
    printed(&mut node.cli(&["queues", "delete", "q"]));
    let whole = std::fs::read(&file).unwrap();
    let changed = |place: usize| [&whole[..place], &[!whole[place]], &whole[place + 1..]].concat();
    for (bytes, cause) in [
        (whole[..whole.len() - 9].to_vec(), "cut short"),
        (changed(whole.len() - 16), "damaged"),
        (changed(7), "upgrade Lockstep"),
        (changed(0), "not a Lockstep backup"),
    ] {
        std::fs::write(&file, bytes).unwrap();
        assert!(complaint(node.cli(&["restore"]).arg(&file)).contains(cause), "{cause}");
    }
    assert_eq!(node.fetch("queues").await, json!([]));
}

#[tokio::test]
async fn neither_a_binary_name_nor_a_stuck_dead_letter_loses_or_holds_up_a_message() {
    let (source, target, directory) = (ready_node().await, ready_node().await, tempfile::tempdir().unwrap());
    let mut raw = Raw::open(&source).await;
    let [queue, exchange, routing_key] = [&[0xff; 100][..], b"amq.fanout", b""].map(Name::from);
    let ([passive, durable, exclusive, auto_delete, no_wait], arguments) = ([false; 5], Table::default);
    raw.ask(
        1,
        Method::QueueDeclare {
            queue: queue.clone(),
            passive,
            durable,
            exclusive,
            auto_delete,
            no_wait,
            arguments: arguments(),
        },
    )
    .await;
    raw.ask(1, Method::QueueBind { queue, exchange, routing_key, no_wait, arguments: arguments() }).await;
    let patient = json!({
        "x-message-ttl": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "later",
        "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
    });
    source.call("PUT", "queues/%2F/delay", json!({ "arguments": patient })).await;
    let (_connection, channel) = source.channel().await;
    channel.send("amq.fanout", "", "orphan").await;
    channel.fill("delay", ["stuck"]).await;
    source.queue_when("delay", |queue| queue["messages_dlx"] == 1).await;

    let file = directory.path().join("backup");
    printed(source.cli(&["backup"]).arg(&file));
    let (_connection, channel) = target.channel().await;
    channel.declare("later").await;
    let report = printed(target.cli(&["restore"]).arg(&file));
    assert!(!report.contains("Not honoured"), "{report}");
    channel.fill("delay", ["next"]).await;
    target.queue_when("later", |queue| queue["messages"] == 2).await;
    let listed = target.fetch("queues?sort=name").await[2]["name"].take();
    assert!(printed(&mut target.cli(&["queues"])).contains(&format!(" {} ", listed.as_str().unwrap())));
    assert_eq!(printed(&mut target.cli(&["consume", listed.as_str().unwrap()])), "orphan\n");
    assert_eq!(target.fetch(&format!("queues/%2F/{}/bindings", "%FF".repeat(100))).await[1]["destination"], listed);
}

#[tokio::test]
async fn a_restored_link_takes_nothing_until_it_is_resumed() {
    let (production, mut scratch, file) =
        (ready_node().await, ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let shovel = json!({ "src-uri": production.uri(), "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out" });
    production.call("PUT", "parameters/shovel/%2F/s", json!({ "value": shovel })).await;
    production.queue_when("in", |queue| queue["consumers"] == 1).await;
    printed(production.cli(&["backup"]).arg(file.path()));
    assert!(printed(scratch.cli(&["restore"]).arg(file.path())).contains("Paused: shovel 's'"));
    scratch.restart();
    let is_paused =
        async || Some(scratch.ready().await.fetch("links").await[0].take()).filter(|it| it["node"].is_string());
    assert_eq!(crate::eventually("the link", is_paused).await["state"], "paused");
    let (_connection, channel) = production.channel().await;
    channel.fill("in", numbered(0..20)).await;
    production.holds("out", 20).await;

    production.call("DELETE", "parameters/shovel/%2F/s", serde_json::Value::Null).await;
    production.queue_when("in", |queue| queue["consumers"] == 0).await;
    channel.fill("in", ["after the drill"]).await;
    assert_eq!(printed(&mut scratch.cli(&["links", "resume", "--all"])), "Resumed shovel 's' in vhost '/'.\n");
    scratch.holds("out", 1).await;
}

#[tokio::test]
async fn the_shovel_of_a_virtual_host_that_is_restored_under_another_name_works_in_the_copy() {
    let (node, file) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let (run, path) = (async |line: &str| node.run(&Vec::from_iter(line.split(' '))).await, file.path().display());
    run("vhosts add shop").await;
    run("queues declare in --vhost shop").await;
    run("links set shovel s src-uri=amqp:// src-queue=in dest-uri=amqp:// dest-queue=out --vhost shop").await;
    run(&format!("backup {path}")).await;
    run(&format!("restore {path} --only-vhost shop --as drill")).await;
    run("links resume --all").await;
    for host in ["shop", "drill"] {
        run(&format!("publish in {host} --vhost {host}")).await;
        let moved = async || node.connect_to(host).await.create_channel().await.unwrap().count("out").await.ok();
        crate::eventually("the shovel", async || moved().await.filter(|count| *count == 1)).await;
        assert_eq!(run(&format!("consume out --vhost {host}")).await, format!("{host}\n"));
    }
}

#[tokio::test]
async fn a_queue_that_is_restored_under_another_name_dead_letters_nothing_by_itself() {
    let (node, file) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let ((_connection, channel), path) = (node.channel().await, file.path().to_str().unwrap());
    let patient = json!({
        "x-message-ttl": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work",
        "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
    });
    node.call("PUT", "queues/%2F/retry", json!({ "arguments": patient })).await;
    channel.fill("retry", ["job"]).await;
    node.queue_when("retry", |queue| queue["messages_dlx"] == 1).await;
    node.run(&["backup", path]).await;
    channel.declare("work").await;
    node.holds("work", 1).await;
    node.run(&["restore", path, "--queue", "retry", "--as", "copy"]).await;
    channel.fill("copy", ["new"]).await;
    node.holds("work", 2).await;
    assert_eq!(channel.drain("work").await, ["job", "new"]);
    assert_eq!(channel.drain("copy").await, ["job"]);
}

#[tokio::test]
async fn a_restore_names_a_link_whose_user_is_missing_and_a_stream_that_is_in_its_way() {
    let (node, file) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let path = file.path().to_str().unwrap();
    node.add_user("ann", "policymaker").await;
    node.grant("ann", [".*"; 3]).await;
    let shovel = json!({ "src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out" });
    let link = json!({ "vhost": "/", "component": "shovel", "name": "s", "value": shovel, "user": "ann" });
    node.call("POST", "definitions", json!({ "parameters": [link] })).await;
    node.run(&["queues", "declare", "log", "--arg", "x-queue-type=stream"]).await;
    node.run(&["publish", "log", "first"]).await;
    node.run(&["backup", path]).await;
    node.call("DELETE", "users/ann", Value::Null).await;
    let refusal = complaint(&mut node.cli(&["restore", path, "--append"]));
    assert!(refusal.contains("stream 'log' in vhost '/' has had messages") && !refusal.contains("--append"));
    let report = node.run(&["restore", path, "--only-vhost", "/", "--as", "drill"]).await;
    assert!(report.contains("it acts as 'ann', who is no user here"), "{report}");
}

#[tokio::test]
async fn a_backup_is_listed_and_one_queue_or_virtual_host_of_it_comes_into_a_cluster_in_use() {
    let (node, file) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let ((_connection, channel), path) = (node.channel().await, file.path().to_str().unwrap());
    for queue in ["left", "right"] {
        channel.declare(queue).await;
        channel.bind(queue, "amq.fanout", "").await;
    }
    channel.send("amq.fanout", "", "both").await;
    channel.fill("left", ["own"]).await;
    node.run(&["backup", path]).await;
    let offline = |flag| printed(crate::process::lockstep().args(["backup", path, flag]));
    assert!(offline("--verify").ends_with("is whole: it has 2 queues and 3 messages.\n"));
    assert_eq!(
        Vec::from_iter(offline("--list").split_whitespace())[5..].join(" "),
        "/ left queue 2 7 / right queue 1 4"
    );

    node.run(&["queues", "delete", "left"]).await;
    channel.fill("right", ["since"]).await;
    assert!(node.run(&["restore", path, "--queue", "left"]).await.contains("2 messages"));
    assert!(complaint(&mut node.cli(&["restore", path, "--queue", "right"])).contains("--append"));
    assert!(complaint(&mut node.cli(&["restore", path, "--queue", "none"])).contains("no queue 'none'"));
    node.run(&["queues", "declare", "log", "--arg", "x-queue-type=stream"]).await;
    assert!(complaint(&mut node.cli(&["restore", path, "--queue", "left", "--as", "log"])).contains("is a stream"));
    node.run(&["restore", path, "--queue", "right", "--append"]).await;
    node.run(&["restore", path, "--queue", "left", "--as", "copy"]).await;
    node.run(&["restore", path, "--only-vhost", "/", "--as", "drill"]).await;
    channel.send("amq.fanout", "", "bound").await.await.unwrap();
    assert_eq!(channel.drain("left").await, ["both", "own", "bound"]);
    assert_eq!(channel.drain("right").await, ["both", "since", "both", "bound"]);
    assert_eq!(channel.drain("copy").await, ["both", "own"]);
    assert_eq!(node.run(&["consume", "left", "--vhost", "drill"]).await, "both\nown\n");
    std::fs::write(path, "precious").unwrap();
    assert!(complaint(&mut node.cli(&["backup", path])).contains("is not a backup"));
}

#[tokio::test]
async fn an_interrupted_restore_goes_on_where_it_stopped_through_another_node() {
    let (source, file) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let ((_connection, channel), bodies) = (source.channel().await, numbered(0..1500));
    channel.declare("q").await;
    channel.fill("q", bodies.iter().map(|text| format!("{text:<8000}"))).await;
    printed(source.cli(&["backup"]).arg(file.path()));
    let (whole, mut nodes) = (std::fs::read(&file).unwrap(), ready_cluster().await);
    let (path, login) = ("/api/restore?id=monday", super::basic(super::ADMIN));

    let (status, answer) = nodes[0].request("POST", path, &login, &whole[..whole.len() * 3 / 4]).await.unwrap();
    assert!(status == 400 && answer.contains("goes on from there"), "{answer}");
    nodes[1].queue_when("q", |queue| queue["messages"] != 0).await;
    nodes[0].kill();
    let (status, answer) = nodes[1].request("POST", path, &login, &whole).await.unwrap();
    assert!(status == 200 && answer.contains(r#""resumed":true"#), "{answer}");
    assert_eq!(nodes[2].take_all("q").await, bodies);

    // A repeat after a lost answer adds nothing, and one after the progress has been forgotten adds everything.
    let (keeping, mut answer) = (format!("{path}&keep=true&append=true"), Value::Null);
    for _ in 0..2 {
        answer = serde_json::from_str(&nodes[1].request("POST", &keeping, &login, &whole).await.unwrap().1).unwrap();
    }
    assert_eq!(nodes[2].take_all("q").await, bodies);
    nodes[1]
        .call("DELETE", &format!("restore/%2F/{}", answer["kept"][0]["progress"].as_str().unwrap()), Value::Null)
        .await;

    // What a purge has taken is not left out, whatever has come into the queue since.
    nodes[1].request("POST", path, &login, &whole[..whole.len() * 3 / 4]).await.unwrap();
    for command in [&["purge", "q"][..], &["publish", "q", "since"]] {
        nodes[1].run(command).await;
    }
    assert_eq!(nodes[1].request("POST", path, &login, &whole).await.unwrap().0, 400);
    assert_eq!(nodes[1].request("POST", &format!("{path}&append=true"), &login, &whole).await.unwrap().0, 200);
    assert_eq!(nodes[2].take_all("q").await[1..], bodies);
}
