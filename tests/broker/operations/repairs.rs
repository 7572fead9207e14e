//! What a cluster mends by itself, and the repairs that take one command.

use super::members::grown_with;
use super::{ADMIN, column};
use crate::client::{Shorthand, numbered};
use crate::eventually;
use crate::process::{GUEST, Node, example};
use serde_json::{Value, json};

impl Node {
    async fn voters_of(&self, host: &str) -> Value {
        let all = self.run_for_json(&["replicas"]).await;
        all.as_array().unwrap().iter().find(|it| it["vhost"] == host).unwrap()["voters"].clone()
    }

    async fn has_finding(&self, kind: &str, host: &str) {
        let kinds = async || self.http_get("/api/findings", GUEST).await.filter(|it| it.0 == 200).map(|it| it.1);
        let has = |all: &Value| all.as_array().unwrap().iter().any(|it| it["kind"] == kind && it["vhost"] == host);
        eventually(kind, async || kinds().await.filter(has)).await;
    }

    /// Returns what the command says that it would do.
    fn declines(&self, arguments: &[&str]) -> String {
        let output = self.cli(arguments).stdin(std::process::Stdio::null()).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap()
    }
}

#[tokio::test]
async fn a_virtual_host_that_has_lost_its_majority_is_recovered_while_the_others_serve() {
    let mut nodes = grown_with::<3>(&["--node-timeout", "1"]).await;
    nodes[0].run(&["vhosts", "add", "pair", "--replicas", "2"]).await;
    nodes[0].settles_on(&["n1", "n2", "n3"]).await;
    let channel = nodes[0].connect_to("pair").await.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    channel.declare("q").await;
    channel.fill("q", numbered(0..50)).await;
    assert!(nodes[0].declines(&["cluster", "recover", "pair", "--yes"]).contains("needs no recovery"));

    let voters = nodes[0].voters_of("pair").await;
    let [lost, survivor] = [0, 1].map(|place| nodes.iter().position(|node| voters[place] == node.name).unwrap());
    let asked = 3 - lost - survivor;
    nodes[lost].kill();
    nodes[asked].has_finding("no_leader", "pair").await;
    let planned = async || Some(nodes[asked].declines(&["cluster", "recover", "pair"]));
    let plan = eventually("a plan", async || planned().await.filter(|it| it.contains("is lost"))).await;
    assert!(plan.contains(&format!("Node {} copies", nodes[survivor].name)), "{plan}");
    assert_eq!(nodes[asked].call_as(ADMIN, "POST", "vhosts/pair/recovery?plan=old", Value::Null).await.0, 400);
    assert_eq!(nodes[asked].run(&["cluster", "recover", "pair", "--yes"]).await, "Vhost 'pair' serves again.\n");
    nodes[asked].run(&["publish", "q", "50", "--vhost", "pair"]).await;

    nodes[lost].start();
    nodes[survivor].restart();
    nodes[lost].ready().await.settles_on(&["n1", "n2", "n3"]).await;
    let is_whole = async || (nodes[lost].voters_of("pair").await.as_array().unwrap().len() == 2).then_some(());
    eventually("a second replica", is_whole).await;
    let channel = nodes[lost].connect_to("pair").await.create_channel().await.unwrap();
    assert_eq!(channel.drain("q").await, numbered(0..51));
    eventually("the old replica to go", async || (!nodes[lost].data_dir().join("group-2").exists()).then_some(()))
        .await;
}

#[tokio::test]
async fn a_virtual_host_whose_only_replica_was_on_an_emptied_disk_is_recovered_empty() {
    let mut nodes = Node::cluster();
    nodes[0].ready().await.run(&["vhosts", "add", "single", "--replicas", "1"]).await;
    nodes[0].connect_to("single").await.create_channel().await.unwrap().declare("q").await;
    let voters = nodes[0].voters_of("single").await;
    let emptied = nodes.iter_mut().find(|node| voters[0] == node.name).unwrap();
    emptied.kill();
    std::fs::remove_dir_all(emptied.data_dir()).unwrap();
    emptied.start();
    let planned = async || Some(emptied.declines(&["cluster", "recover", "single"]));
    eventually("a plan", async || planned().await.filter(|it| it.contains("begins empty"))).await;
    assert_eq!(emptied.run(&["cluster", "recover", "single", "--yes"]).await, "Vhost 'single' serves again.\n");
    assert_eq!(emptied.run_for_json(&["queues", "--vhost", "single"]).await, json!([]));
}

#[tokio::test]
async fn an_entry_that_stops_every_replica_is_set_aside_by_one_command() {
    let mut nodes = Node::members();
    for node in &mut nodes {
        node.program = example("next-version");
        node.start();
    }
    let (_connection, channel) = nodes[0].channel().await;
    channel.declare("q").await;
    channel.fill("q", ["before"]).await;
    let versions = async || column(&nodes[0].fetch("queues/%2F/q/replicas").await["replicas"], "machine_version");
    eventually("the next version", async || (versions().await == json!([3, 3, 3])).then_some(())).await;
    assert!(nodes[1].declines(&["cluster", "set-aside", "/", "--yes"]).contains("no entry stops"));

    assert!(channel.count("fails-to-apply").await.is_err());
    nodes[1].has_finding("entry_failing", "/").await;
    assert!(nodes[1].declines(&["cluster", "set-aside", "/"]).contains("None of that had been confirmed"));
    let done = nodes[1].run_for_json(&["cluster", "set-aside", "/", "--yes"]).await;
    nodes[2].channel().await.1.fill("q", ["after"]).await;
    for node in &mut nodes {
        let copy = node.data_dir().join(format!("set-aside-1-{}", done["entry"]));
        eventually("a copy of the entry", async || copy.exists().then_some(())).await;
        node.restart();
    }
    assert_eq!(nodes[0].take_all("q").await, ["before", "after"]);
    assert!(nodes.iter().all(|node| !node.log().contains("diverged")));
}

#[tokio::test]
async fn a_new_node_gets_its_share_and_a_dead_ones_replicas_are_rebuilt_with_no_command() {
    let flags = ["--node-timeout", "1", "--replace-after", "2"];
    let mut nodes = Vec::from(grown_with::<3>(&flags).await);
    for host in ["a", "b", "c"] {
        nodes[0].run(&["vhosts", "add", host]).await;
        nodes[0].run(&["queues", "declare", "q", "--vhost", host]).await;
        nodes[0].run(&["publish", "q", host, "--vhost", host]).await;
    }
    nodes.push(Node::joined_with("n4", nodes.first(), &flags).await);
    let shares = async || {
        let cluster = nodes[1].fetch("cluster").await;
        let is_done =
            column(&cluster["nodes"], "awaits_share") == json!(vec![false; 4]) && cluster["moves"] == json!([]);
        is_done.then(|| column(&cluster["nodes"], "replicas"))
    };
    assert_eq!(eventually("the new node's share", shares).await, json!([3, 3, 3, 3]));

    nodes[0].kill();
    for host in ["/", "a", "b", "c"] {
        let is_rebuilt = async || (nodes[3].voters_of(host).await == json!(["n2", "n3", "n4"])).then_some(());
        eventually("three live replicas", is_rebuilt).await;
    }
    nodes[1].kill();
    for host in ["a", "b", "c"] {
        assert_eq!(nodes[3].connect_to(host).await.create_channel().await.unwrap().drain("q").await, [host]);
    }
}
