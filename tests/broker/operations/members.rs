//! Growing, shrinking and mending a live cluster, and working through a node that has no replica.

use super::{column, printed};
use crate::client::{Shorthand, numbered};
use crate::process::{Node, free_address, lockstep};
use crate::start_up::complaint;
use crate::{eventually, soon};
use lapin::{Confirmation, Connection};
use lockstep::ractor::Actor;
use lockstep::{Broker, Error, Subscribe};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

impl Node {
    /// With no contact it begins a cluster of one.
    async fn joined(name: &str, contact: Option<&Self>) -> Self {
        Self::joined_with(name, contact, &[]).await
    }

    pub(super) async fn joined_with(name: &str, contact: Option<&Self>, flags: &[&str]) -> Self {
        let mut node = Self::new(name);
        node.flags.extend(flags.iter().map(|flag| flag.to_string()));
        node.peer_addr = Some(free_address());
        node.flags.extend(contact.into_iter().flat_map(|it| ["--join".into(), it.peer_addr.clone().unwrap()]));
        node.start();
        node.ready().await;
        node
    }

    /// Waits until just these are members and running, and nothing moves.
    pub(super) async fn settles_on(&self, names: &[&str]) {
        let is_settled = |cluster: &Value| {
            column(&cluster["nodes"], "name") == json!(names)
                && column(&cluster["nodes"], "state") == json!(vec!["running"; names.len()])
                && cluster["moves"] == json!([])
        };
        let look = async || self.http_get("/api/cluster", crate::process::GUEST).await;
        eventually("the members to settle", async || look().await.filter(|it| it.0 == 200 && is_settled(&it.1))).await;
    }

    fn voters(&self) -> Value {
        serde_json::from_str::<Value>(&printed(&mut self.cli(&["replicas", "--json"]))).unwrap()[0]["voters"].clone()
    }
}

pub(super) async fn grown<const N: usize>() -> [Node; N] {
    grown_with(&[]).await
}

pub(super) async fn grown_with<const N: usize>(flags: &[&str]) -> [Node; N] {
    let mut nodes = Vec::new();
    for number in 1..=N {
        nodes.push(Node::joined_with(&format!("n{number}"), nodes.first(), flags).await);
        nodes[0].settles_on(&Vec::from_iter(nodes.iter().map(|node| &*node.name))).await;
    }
    nodes.try_into().ok().unwrap()
}

#[derive(Default)]
pub(super) struct Load {
    pub addresses: parking_lot::Mutex<Vec<String>>,
    confirmed: AtomicUsize,
    pub is_over: AtomicBool,
}

impl Load {
    /// Publishes numbers, each once, through any node that takes it. Gives those that were confirmed.
    pub async fn publish(self: Arc<Self>) -> Vec<String> {
        let (mut confirmed, mut numbers, mut turns) = (Vec::new(), 0.., 0..);
        while !self.is_over.load(SeqCst) {
            let addresses = self.addresses.lock().clone();
            let url = format!("amqp://{}", addresses[turns.next().unwrap() % addresses.len()]);
            let session = async {
                let connection = Connection::connect(&url, Default::default()).await?;
                let channel = connection.create_channel().await?;
                channel.confirm_select(Default::default()).await?;
                for _ in 0..20 {
                    let mut sent = Vec::new();
                    for body in numbers.by_ref().take(20).map(|number: u64| number.to_string()) {
                        let (options, properties) = Default::default();
                        let confirm =
                            channel.basic_publish("".into(), "q".into(), options, body.as_bytes(), properties);
                        sent.push((confirm.await?, body));
                    }
                    for (confirm, body) in sent {
                        assert_eq!(confirm.await?, Confirmation::Ack(None));
                        confirmed.push(body);
                        self.confirmed.fetch_add(1, SeqCst);
                    }
                }
                connection.close(200, "".into()).await
            };
            // lapin can leave a confirm waiting when its connection is closed.
            let _ = tokio::time::timeout(std::time::Duration::from_secs(5), session).await;
        }
        confirmed
    }

    pub async fn goes_on(&self) {
        let before = self.confirmed.load(SeqCst);
        eventually("more confirms", async || (self.confirmed.load(SeqCst) > before + 100).then_some(())).await;
    }
}

#[tokio::test]
async fn a_cluster_goes_from_one_node_to_three_to_five_and_back_and_replaces_them_all_under_load() {
    let mut nodes = vec![Node::joined("n1", None).await];
    nodes[0].channel().await.1.declare("q").await;
    let load = Arc::new(Load { addresses: vec![nodes[0].amqp.clone()].into(), ..Load::default() });
    let publisher = tokio::spawn(load.clone().publish());
    for step in ["+n2", "+n3", "+n4", "+n5", "-n1", "xn2", "+n6", "-n3"] {
        load.goes_on().await;
        match step.split_at(1) {
            ("+", name) => nodes.push(Node::joined(name, nodes.last()).await),
            ("-", name) => {
                let mut leaving = nodes.remove(0);
                assert_eq!(leaving.run(&["cluster", "remove", name]).await, format!("Removed node {name}.\n"));
                assert!(leaving.exit().await.success());
                assert!(complaint(&mut leaving.command()).contains("was removed"));
            }
            (_, name) => {
                nodes.remove(0).kill();
                nodes[0].run(&["cluster", "remove", name]).await;
            }
        }
        *load.addresses.lock() = nodes.iter().map(|node| node.amqp.clone()).collect();
        nodes[0].settles_on(&Vec::from_iter(nodes.iter().map(|node| &*node.name))).await;
        assert_eq!(nodes[0].voters().as_array().unwrap().len(), nodes.len().min(3));
    }
    load.goes_on().await;
    load.is_over.store(true, SeqCst);
    let confirmed = publisher.await.unwrap();

    // The nodes that they joined through are gone.
    nodes.iter_mut().for_each(Node::restart);
    nodes[0].settles_on(&["n4", "n5", "n6"]).await;
    let kept = nodes[2].take_all("q").await;
    let distinct = BTreeSet::from_iter(&kept);
    assert_eq!(distinct.len(), kept.len(), "a message is there twice");
    assert!(confirmed.iter().all(|body| distinct.contains(body)), "a confirmed message is lost");
    assert!(nodes.iter().all(|node| !node.log().contains("diverged")));
}

#[tokio::test]
async fn a_node_without_a_replica_serves_clients_the_api_and_backups_as_if_it_had_one() {
    let [first, second] = grown().await;
    first.run(&["replicas", "remove", "/", "n2"]).await;
    eventually("its files to go", async || (!second.data_dir().join("group-1").exists()).then_some(())).await;
    second.add_user("ann", "").await;
    second.grant("ann", ["^q$", ".*", ".*"]).await;
    let (connection, channel) = second.channel_of("ann").await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..100)).await;
    assert_eq!(crate::client::refusal(channel.declare_with("other", Default::default()).await).0, 403);
    let listed = &second.fetch("connections").await[0];
    assert_eq!((&listed["user"], &listed["node"]), (&json!("ann"), &json!("n1")));
    assert!(listed["name"].as_str().unwrap().ends_with(&second.amqp));

    second.call("PUT", "policies/%2F/p", json!({ "pattern": "", "definition": { "max-length": 500 } })).await;
    second.run(&["publish", "q", "100"]).await;
    let queue = second.fetch("queues/%2F/q").await;
    assert_eq!([&queue["messages"], &queue["members"], &queue["policy"]], [&json!(101), &json!(["n1"]), &json!("p")]);
    assert_eq!(second.fetch("definitions").await, first.fetch("definitions").await);
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("backup").to_str().unwrap().to_owned();
    for command in [["backup", &file], ["purge", "q"], ["restore", &file]] {
        second.run(&command).await;
    }

    let get = json!({ "count": 2, "ackmode": "ack_requeue_false", "encoding": "auto" });
    assert_eq!(column(&second.call("POST", "queues/%2F/q/get", get).await, "payload"), json!(["0", "1"]));
    first.holds("q", 99).await;

    second.run(&["cluster", "drain", "n2"]).await;
    eventually("the connection to be closed", async || (!connection.status().connected()).then_some(())).await;
    assert_eq!(crate::client::refusal(second.log_in("ann:ann").await).0, 320);
    first.run(&["cluster", "resume", "n2"]).await;
    assert_eq!(second.take_all("q").await, numbered(2..101));
}

#[tokio::test]
async fn handles_work_in_a_member_that_has_no_replica_and_follow_a_failover() {
    let mut nodes = grown::<3>().await;
    let (directory, contacts) = (tempfile::tempdir().unwrap(), nodes[0].peer_addr.clone());
    let builder =
        Broker::builder().node("app").data_dir(directory.path()).join(free_address(), contacts, &nodes[0].secret);
    let broker = builder.start().await.unwrap();
    let channel = soon(broker.channel()).await.unwrap();
    nodes[0].settles_on(&["app", "n1", "n2", "n3"]).await;
    channel.declare_queue("q").await.unwrap();
    assert!(matches!(channel.consume("missing").await, Err(Error::NotFound(_))));
    // More than a consumer's credit, so that this has to be renewed.
    for number in 0..12 {
        channel.publish("", "q", vec![number; 1 << 20]).await.unwrap().await.unwrap();
    }
    let mut consumer = channel.consume("q").await.unwrap();
    for number in 0..12 {
        let (delivery, mut transaction) = (soon(consumer.next()).await.unwrap().unwrap(), channel.transaction());
        assert_eq!(delivery.body()[..], vec![number; 1 << 20]);
        transaction.ack(delivery).unwrap();
        transaction.commit().await.unwrap();
    }
    drop(consumer);
    channel.publish("", "q", "kept").await.unwrap().await.unwrap();

    nodes.iter_mut().for_each(Node::restart);
    assert!(matches!(soon(channel.stats("q")).await, Err(Error::Closed(_))));
    let channel = soon(broker.channel()).await.unwrap();
    assert_eq!(channel.stats("q").await.unwrap().ready, 1);
    assert_eq!(crate::embedded::drain(&channel, "q").await, ["kept"]);
    broker.shutdown().await;
    nodes[0].holds("q", 0).await;
    assert!(!directory.path().join("group-1").exists());
}

#[tokio::test]
async fn an_actors_exclusive_subscription_outlives_the_node_that_served_it() {
    let mut nodes = grown_with::<3>(&["--node-timeout", "2"]).await;
    let (directory, contacts) = (tempfile::tempdir().unwrap(), nodes[0].peer_addr.clone());
    let builder =
        Broker::builder().node("app").data_dir(directory.path()).join(free_address(), contacts, &nodes[0].secret);
    let (broker, (sender, mut hoard)) = (builder.start().await.unwrap(), tokio::sync::mpsc::unbounded_channel());
    nodes[0].settles_on(&["app", "n1", "n2", "n3"]).await;
    nodes[0].run(&["queues", "declare", "q"]).await;
    let (actor, _) = Actor::spawn(None, crate::embedded::Hoarder, sender).await.unwrap();
    drop(broker.subscribe(Subscribe::to("q").exclusive(), actor, |delivery| delivery).await.unwrap());
    // One of them is the node that serves it.
    for victim in 0..3 {
        nodes[victim].kill();
        nodes[(victim + 1) % 3].ready().await.run(&["publish", "q", &victim.to_string()]).await;
        loop {
            let delivery = soon(hoard.recv()).await.unwrap();
            let is_latest = delivery.body()[..] == *victim.to_string().as_bytes();
            delivery.ack();
            if is_latest {
                break;
            }
        }
        nodes[victim].start();
        nodes[victim].ready().await;
    }
}

#[tokio::test]
async fn a_node_comes_back_at_another_address_or_with_an_empty_disk_and_a_change_that_cannot_work_is_refused() {
    let [first, mut second, mut third] = grown().await;
    let (_connection, channel) = first.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..10)).await;

    let mut twin = Node::new("n2");
    (twin.peer_addr, twin.flags) = (Some(free_address()), second.flags.clone());
    twin.start();
    twin.logs("a member named 'n2' is running").await;
    twin.kill();
    let mut lone = super::ready_node().await;
    lone.kill();
    (lone.peer_addr, lone.flags) = (Some(free_address()), second.flags.clone());
    assert!(complaint(&mut lone.command()).contains("holds a cluster of its own"));

    third.kill();
    let refusal = complaint(&mut first.cli(&["cluster", "remove", "n2"]));
    assert!(refusal.contains("would have no majority") && refusal.contains("n3"), "{refusal}");
    assert!(complaint(&mut first.cli(&["cluster", "rebalance"])).contains("n3 is down"));
    second.kill();
    assert!(complaint(&mut first.cli(&["vhosts", "add", "/", "--replicas", "1"])).contains("has no majority"));
    second.start();
    third.peer_addr = Some(free_address());
    third.start();
    first.settles_on(&["n1", "n2", "n3"]).await;
    let has_moved =
        async || (first.fetch("cluster").await["nodes"][2]["address"] == json!(third.peer_addr)).then_some(());
    eventually("its new address", has_moved).await;

    first.run(&["replicas", "remove", "/", "n3"]).await;
    second.kill();
    twin.start();
    twin.logs("vhost '/' has no majority without the old 'n2'").await;
    twin.kill();
    // It has drawn its number, which nothing but its directory can tell it.
    std::fs::remove_file(second.data_dir().join("identity")).unwrap();
    second.start();
    second.ready().await.settles_on(&["n1", "n2", "n3"]).await;
    second.run(&["replicas", "add", "/", "n3"]).await;
    second.kill();
    twin.start();
    twin.ready().await.settles_on(&["n1", "n2", "n3"]).await;
    second.start();
    assert!(second.exit().await.success() && second.log().contains("has been removed"));
    assert_eq!(twin.take_all("q").await, numbered(0..10));
}

#[tokio::test]
async fn a_new_node_is_ready_only_once_it_votes_where_a_voter_was_missing() {
    let first = Node::joined("n1", None).await;
    let _second = Node::joined("n2", Some(&first)).await;
    let third = Node::joined("n3", Some(&first)).await;
    drop(first);
    eventually("a new leader", async || {
        third.http_get("/api/aliveness-test/%2F", crate::process::GUEST).await.filter(|it| it.0 == 200)
    })
    .await;
}

#[tokio::test]
async fn a_survivor_becomes_a_new_cluster_that_the_old_members_cannot_enter() {
    let [mut survivor, mut second, mut third] = grown().await;
    let (_connection, channel) = survivor.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..10)).await;
    survivor.run(&["vhosts", "add", "elsewhere"]).await;
    survivor.run(&["replicas", "remove", "elsewhere", "n1"]).await;
    eventually("its files to go", async || (!survivor.data_dir().join("group-2").exists()).then_some(())).await;
    [&mut second, &mut third].into_iter().for_each(Node::kill);
    for command in [&["cluster", "recover", "/"][..], &["cluster", "remove", "n2"]] {
        let advice = async || Some(complaint(&mut survivor.cli(command))).filter(|it| it.contains("`lockstep recover"));
        eventually("the advice", advice).await;
    }
    survivor.kill();

    let (old, copy) = (survivor.data_dir(), survivor.data_dir().with_extension("new"));
    let report = printed(lockstep().arg("recover").arg("--data-dir").arg(&old).arg("--into").arg(&copy));
    for line in ["kept: 10 messages", "may be lost: whatever came after", "this node had no replica of it"] {
        assert!(report.contains(line), "{report}");
    }
    std::fs::remove_dir_all(&old).and_then(|()| std::fs::rename(&copy, &old)).unwrap();
    survivor.start();
    second.start();
    survivor.ready().await.logs("has the data of another cluster").await;
    let newcomer = Node::joined("n4", Some(&survivor)).await;
    survivor.settles_on(&["n1", "n4"]).await;
    newcomer.connect_to("elsewhere").await;
    assert_eq!(newcomer.take_all("q").await, numbered(0..10));
}
