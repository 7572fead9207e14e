//! Nodes of different versions: a rolling upgrade to a made-up next one, and what a node does with what it cannot read.

use super::contents;
use crate::client::{Shorthand, refusal};
use crate::operations::members::Load;
use crate::operations::{column, ready_node};
use crate::process::{Node, example};
use crate::start_up::complaint;
use crate::{eventually, soon};
use lapin::Connection;
use lockstep_protocol::log::{Entry, GroupCommand, Origin, put_command};
use lockstep_protocol::{GroupId, Incarnation, NodeId, VERSION, Version};
use lockstep_storage::{Append, DataDir, Identity, OsDisk, SEGMENT_BYTES_DEFAULT};
use serde_json::json;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// How much one publish that finds no queue adds to the count, which the next version doubles.
async fn count_of_one_unroutable(node: &Node) -> u64 {
    let count = async || node.fetch("overview").await["message_stats"]["drop_unroutable"].as_u64().unwrap();
    let before = count().await;
    node.channel().await.1.fill("nowhere", [""]).await;
    count().await - before
}

/// `RELEASED_BIN` names a binary to begin with that was built without the next version's code.
#[tokio::test]
async fn three_nodes_roll_to_the_next_version_under_load_and_one_goes_back_on_the_way() {
    let (mut nodes, next) = (Node::members(), example("next-version"));
    let present = std::env::var_os("RELEASED_BIN").map_or(nodes[0].program.clone(), Into::into);
    for node in &mut nodes {
        node.program = present.clone();
        node.start();
    }
    nodes[0].channel().await.1.declare("q").await;
    let load = Arc::new(Load::default());
    *load.addresses.lock() = nodes.iter().map(|node| node.amqp.clone()).collect();
    let publisher = tokio::spawn(load.clone().publish());

    for (number, program) in [(0, &next), (1, &next), (0, &present), (2, &next), (0, &next)] {
        load.goes_on().await;
        // With the old and the new side by side, the new behaviour is off and the digests are the same.
        assert_eq!(count_of_one_unroutable(&nodes[number]).await, 1);
        nodes[number].all_agree("q").await;
        if nodes[1].program == next {
            let (code, text) = refusal(nodes[1].channel().await.1.count("volume-of:q").await);
            assert!(code == 406 && text.contains("Lockstep 0.3.0-test or later on every node"), "{text}");
        }
        let node = &mut nodes[number];
        node.signal("TERM");
        assert!(node.exit().await.success());
        node.program = program.clone();
        node.start();
        let version = VERSION + u32::from(*program == next);
        let is_known = async || node.fetch("cluster").await["nodes"][number]["machine_version"] == version;
        node.ready().await;
        eventually("its version to be known", async || is_known().await.then_some(())).await;
    }

    let versions = async || column(&nodes[0].replicas_of("q").await["replicas"], "machine_version");
    eventually("the switch", async || (versions().await == json!([3, 3, 3])).then_some(())).await;
    load.goes_on().await;
    assert_eq!(count_of_one_unroutable(&nodes[0]).await, 2);
    load.is_over.store(true, SeqCst);
    let confirmed = publisher.await.unwrap();
    nodes[0].all_agree("q").await;
    let volume = nodes[1].channel().await.1.count("volume-of:q").await.unwrap();
    assert!(volume > 0);

    nodes[2].kill();
    nodes[2].program = present;
    let before = contents(&nodes[2]);
    assert!(complaint(&mut nodes[2].command()).contains("needs Lockstep 0.3.0-test or later"));
    assert!(contents(&nodes[2]) == before);
    nodes[2].program = next;
    nodes[2].start();
    assert_eq!(nodes[2].channel().await.1.count("volume-of:q").await.unwrap(), volume);

    let kept = nodes[2].take_all("q").await;
    let distinct = BTreeSet::from_iter(&kept);
    assert_eq!(distinct.len(), kept.len(), "a message is there twice");
    assert!(confirmed.iter().all(|body| distinct.contains(body)), "a confirmed message is lost");
    for log in nodes.iter().map(Node::log) {
        assert!(!["ERROR", "diverged", "dropped a link"].iter().any(|text| log.contains(text)), "{log}");
    }
}

#[tokio::test]
async fn a_node_of_the_first_release_is_refused_with_the_step_to_take() {
    let [mut node, ..] = Node::members();
    node.start();
    let peers = node.peers.clone().unwrap();
    let address = peers.split([',', '=']).nth(1).unwrap();
    let mut socket = eventually("its peer port", async || tokio::net::TcpStream::connect(address).await.ok()).await;
    socket.write_all(&[&b"LOCKSTEP\x01\x01"[..], &[0; 32]].concat()).await.unwrap();
    let mut answer = Vec::new();
    soon(socket.read_to_end(&mut answer)).await.unwrap();
    // From the opening alone, 0.1.0 says that it is too old.
    assert!(answer.starts_with(b"LOCKSTEP\x02\x02") && answer.len() == 8 + 34);
    node.logs("it runs Lockstep 0.1.0, which cannot be in a cluster with").await;
    node.logs("stop every node, and start each with the new release").await;
}

/// Adds a committed entry with these records to the log of a stopped lone node.
fn append_to_log(node: &Node, group: GroupId, records: &[u8]) {
    let identity = Identity { node: node.name.clone(), founders: vec![node.name.clone()], ..Identity::default() };
    let members = lockstep_protocol::log::Members::founders([(NodeId(0), Default::default())]);
    let directory =
        DataDir::open(Arc::new(OsDisk), &node.data_dir(), Identity { members, ..identity }, SEGMENT_BYTES_DEFAULT)
            .unwrap();
    let (store, recovered) = directory.open_group(group, None, None).unwrap();
    let (tail, mut data) = (recovered.tail, Vec::new());
    Origin { node: NodeId(1), incarnation: Incarnation(1), number: Origin::UNNUMBERED }.write(&mut data);
    let (index, term, vote, time) = (tail.last_index + 1, tail.term, tail.vote, tail.time);
    let entries = vec![Entry { index, term, time, data: [&data, records].concat().into() }];
    store.append(&Append { entries, term, vote, commit: index, time, ..Append::default() }).unwrap();
    directory.close();
}

#[tokio::test]
async fn an_entry_that_cannot_be_read_stops_only_its_virtual_host_and_says_what_it_needs() {
    let mut upgrade = Vec::new();
    put_command(&mut upgrade, GroupCommand::Upgrade(Version { number: 9, release: "1.4.0".into() }));
    let unknown = vec![9, 0, 0, 0, 2, 1, 77];
    for (records, need) in [(upgrade, "needs Lockstep 1.4.0 or later"), (unknown, "kind 77 of GroupCommand")] {
        let mut node = ready_node().await;
        node.call("PUT", "vhosts/other", json!({})).await;
        let (_connection, channel) = node.channel().await;
        channel.declare("q").await;
        channel.fill("q", ["kept"]).await;
        node.connect_to("other").await;
        node.kill();
        append_to_log(&node, GroupId(1), &records);

        node.start();
        node.logs(need).await;
        let refused = refusal(soon(Connection::connect(&format!("amqp://{}", node.amqp), Default::default())).await);
        assert!(refused.0 == 320 && refused.1.contains(need), "{refused:?}");
        node.connect_to("other").await.create_channel().await.unwrap().declare("served").await;
        let (status, reason) = node.request("GET", "/health/ready", "", b"").await.unwrap();
        assert!(status == 503 && reason.contains(need), "{reason}");

        // Lists give the rest and say so, but an export is whole or nothing.
        let (page, alarms) = (node.fetch("queues?page=1").await, node.fetch("alarms").await);
        assert_eq!((&page["items"][0]["name"], &page["total_count"]), (&json!("served"), &json!(1)));
        assert_eq!([&page["unavailable_vhosts"], &alarms["unavailable_vhosts"]], [&json!(["/"]); 2]);
        let listed = node.cli(&["queues"]).output().unwrap();
        assert!(listed.status.success() && String::from_utf8_lossy(&listed.stderr).contains("are left out: /"));
        for (path, status) in [
            ("exchanges", 200),
            ("bindings", 200),
            ("policies", 200),
            ("consumers", 200),
            ("queues/%2F", 503),
            ("definitions", 503),
        ] {
            assert_eq!(node.call_as("guest:guest", "GET", path, serde_json::Value::Null).await.0, status, "{path}");
        }

        // The entry and all before it are still there, for an operator who chooses to go on without it.
        let log = node.log();
        let index = log.split("cannot read entry ").nth(1).unwrap().split(' ').next().unwrap();
        node.kill();
        let mut set_aside = node.cli(&["set-aside", "--group", "1", "--entry", index, "--data-dir"]);
        super::printed(set_aside.arg(node.data_dir()));
        node.start();
        assert_eq!(node.channel().await.1.drain("q").await, ["kept"]);
    }
}
