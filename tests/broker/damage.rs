//! Damaged and missing files, on a real disk.

use crate::client::{Shorthand, numbered, table, text};
use crate::eventually;
use crate::operations::streams::{declare_stream, replay};
use crate::process::{GUEST, Node, files_under, lockstep};
use crate::start_up::complaint;
use futures_lite::StreamExt;
use std::{fs, path::PathBuf};

/// Each is alone in its entry, and long enough to be found in a file.
fn bodies(numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|number| format!("the body of message {number:03}")).collect()
}

async fn publish_in_turn(node: &Node, bodies: &[String]) {
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    for body in bodies {
        channel.fill("q", [body]).await;
    }
}

fn files(node: &Node, ending: &str) -> Vec<PathBuf> {
    files_under(&node.data_dir().join("group-1"))
        .into_iter()
        .filter(|file| file.to_str().unwrap().ends_with(ending))
        .collect()
}

/// Flips a bit wherever the text is, and gives the name of the first file that had it.
fn damage(node: &Node, text: &str) -> String {
    let hits = |bytes: &[u8]| {
        (0..bytes.len()).filter(|start| bytes[*start..].starts_with(text.as_bytes())).collect::<Vec<_>>()
    };
    let mut damaged = [files(node, ".log"), files(node, ".journal")].concat();
    damaged.retain(|file| {
        let mut bytes = fs::read(file).unwrap();
        let found = hits(&bytes);
        found.iter().for_each(|start| bytes[*start] ^= 1);
        !found.is_empty() && fs::write(file, bytes).is_ok()
    });
    damaged[0].to_str().unwrap().into()
}

/// Repairs the node's directory, checks that the original is untouched, and starts the node on the copy.
fn repair(node: &mut Node) -> String {
    let contents = || files_under(&node.data_dir()).iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>();
    let before = contents();
    let output = lockstep().args(["repair", "--node", "solo", "--data-dir"]).arg(node.data_dir()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(contents() == before);
    assert!(complaint(lockstep().args(["repair", "--data-dir"]).arg(node.data_dir())).contains("not empty"));
    node.flags = vec![format!("--data-dir={}-repaired", node.data_dir().display())];
    node.start();
    String::from_utf8(output.stdout).unwrap()
}

async fn checkpointed(node: &Node) {
    let is_adopted = || fs::metadata(node.data_dir().join("group-1/manifest")).unwrap().modified().unwrap();
    let written =
        eventually("a checkpoint", async || files(node, ".checkpoint").pop()?.metadata().ok()?.modified().ok()).await;
    eventually("its adoption", async || (is_adopted() >= written).then_some(())).await;
}

#[tokio::test]
async fn a_lone_node_names_the_damaged_file_and_repair_loses_only_the_damaged_message() {
    for victim in [10, 19] {
        let mut node = Node::alone();
        let mut expected = bodies(0..20);
        publish_in_turn(&node, &expected).await;
        node.kill();
        let file = damage(&node, &expected.remove(victim));
        let text = complaint(node.command().arg("--log=error"));
        assert!(text.contains(&file) && text.contains("lockstep repair"), "{text}");

        let report = repair(&mut node);
        assert!(report.contains("lost: ") && report.contains("kept: 19 messages"), "{report}");
        assert_eq!(node.channel().await.1.drain("q").await, expected);
    }
}

#[tokio::test]
async fn repair_counts_a_lost_message_by_its_queue_if_a_checkpoint_knew_it() {
    let mut node = Node::alone();
    let mut expected = bodies(0..5);
    expected.push("large ".repeat(100_000) + "end");
    publish_in_turn(&node, &expected).await;
    checkpointed(&node).await;
    node.kill();
    damage(&node, &expected.remove(2));
    let report = repair(&mut node);
    assert!(report.contains("lost: 1 message of queue 'q'"), "{report}");
    assert_eq!(node.channel().await.1.drain("q").await, expected);
}

#[tokio::test]
async fn repair_needs_none_of_the_small_files() {
    let mut node = Node::alone();
    publish_in_turn(&node, &bodies(0..5)).await;
    node.kill();
    fs::remove_file(&files(&node, "manifest")[0]).unwrap();
    assert!(complaint(node.command().arg("--log=error")).contains("manifest is damaged: it is missing"));
    fs::write(node.data_dir().join("identity"), "").unwrap();
    fs::remove_file(&files(&node, "mark")[0]).unwrap();
    assert!(complaint(&mut node.command()).contains("identity is damaged"));
    let report = repair(&mut node);
    assert!(!report.contains("lost:") && report.contains("not known: how much"), "{report}");
    assert_eq!(node.channel().await.1.drain("q").await, bodies(0..5));
}

#[tokio::test]
async fn messages_whose_queue_was_lost_go_to_the_salvage_queue() {
    let mut node = Node::alone();
    let (_connection, channel) = node.channel().await;
    channel.declare_with("q", crate::client::table([("note", crate::client::text("the declaration"))])).await.unwrap();
    channel.fill("q", numbered(0..5)).await;
    node.kill();
    damage(&node, "the declaration");
    assert!(repair(&mut node).contains("5 messages, which may have been meant"));
    assert_eq!(node.channel().await.1.drain("lockstep.salvaged").await, numbered(0..5));
}

#[tokio::test]
async fn a_virtual_host_whose_name_was_lost_keeps_its_messages_to_itself() {
    let channel = async |node: &Node, host: &str| {
        let connection = node.connect_to(host).await;
        (connection.create_channel().await.unwrap(), connection)
    };
    for is_all_lost in [false, true] {
        let mut node = Node::alone();
        node.connect().await;
        for host in ["the-first-host", "the-second-host"] {
            node.http("PUT", &format!("/api/vhosts/{host}"), GUEST).await.unwrap();
            let (channel, _connection) = channel(&node, host).await;
            channel.confirm_select(Default::default()).await.unwrap();
            channel.declare("q").await;
            channel.fill("q", [host.to_uppercase()]).await;
        }
        node.kill();
        let metadata = files_under(&node.data_dir().join("group-0"));
        if is_all_lost {
            metadata.iter().for_each(|file| fs::remove_file(file).unwrap());
        } else {
            for file in &metadata {
                let mut bytes = fs::read(file).unwrap();
                while let Some(place) = bytes.windows(14).position(|window| window == b"the-first-host") {
                    bytes[place] ^= 1;
                }
                fs::write(file, bytes).unwrap();
            }
        }
        assert!(repair(&mut node).contains("virtual host 'lockstep.salvaged-3'"));
        node.connect().await;
        assert_eq!(node.http("PUT", "/api/vhosts/new", GUEST).await.unwrap().0, 201);
        assert!(channel(&node, "new").await.0.count("q").await.is_err());
        for (host, body) in [("lockstep.salvaged-2", "THE-FIRST-HOST"), ("lockstep.salvaged-3", "THE-SECOND-HOST")] {
            assert_eq!(channel(&node, host).await.0.drain("q").await, [body]);
        }
    }
}

#[tokio::test]
async fn a_member_repairs_itself_from_its_peers() {
    let mut nodes = Node::cluster();
    publish_in_turn(&nodes[2], &bodies(0..20)).await;
    nodes[2].kill();
    damage(&nodes[2], &bodies(10..11)[0]);
    assert!(
        complaint(lockstep().args(["repair", "--data-dir"]).arg(nodes[2].data_dir())).contains("its peers repair it")
    );
    nodes[2].start();
    let (_connection, channel) = nodes[2].channel().await;
    assert!(nodes[2].log().contains("is damaged"));
    nodes[0].kill();
    assert_eq!(channel.drain("q").await, bodies(0..20));
}

#[tokio::test]
async fn what_a_lost_binding_would_have_routed_is_in_the_salvage_queue() {
    let mut node = Node::alone();
    let (_connection, channel) = node.channel().await;
    for queue in ["a", "b"] {
        channel.declare(queue).await;
        channel.bind(queue, "amq.fanout", &format!("the binding of {queue}")).await;
    }
    channel.send("amq.fanout", "", "for both").await.await.unwrap();
    node.kill();
    damage(&node, "the binding of b");
    repair(&mut node);
    let (_connection, channel) = node.channel().await;
    assert_eq!([channel.drain("a").await, channel.drain("lockstep.salvaged").await], [["for both"], ["for both"]]);
}

#[tokio::test]
async fn a_missing_group_is_not_reported_as_whole_and_an_unfinished_copy_does_not_start() {
    let mut node = Node::alone();
    publish_in_turn(&node, &bodies(0..1)).await;
    node.kill();
    fs::remove_dir_all(node.data_dir().join("group-1")).unwrap();
    assert!(repair(&mut node).contains("virtual host '/':\n  not known: how much"));
    node.kill();
    fs::write(format!("{}-repaired/unfinished-repair", node.data_dir().display()), "").unwrap();
    assert!(complaint(&mut node.command()).contains("did not finish"));
}

#[tokio::test]
async fn a_streams_damaged_chunk_is_never_delivered_and_comes_from_a_peer() {
    let nodes = Node::cluster();
    let (_connection, channel) = nodes[2].channel().await;
    declare_stream(&channel, "s", []).await;
    // The padding pushes the first messages out of every cache.
    let expected = [bodies(0..20), vec!["large".repeat(200_000); 80]].concat();
    channel.fill("s", &expected).await;
    damage(&nodes[2], &expected[10]);
    let read = async || {
        let (_connection, channel) = nodes[2].channel().await;
        let from_first = table([("x-stream-offset", text("first"))]);
        let mut reader = channel.basic_consume("s".into(), "".into(), Default::default(), from_first).await.ok()?;
        for body in &expected[..20] {
            assert_eq!(reader.next().await?.ok()?.data, body.as_bytes());
        }
        Some(())
    };
    eventually("a whole replay", read).await;
    assert!(nodes[2].log().contains("is damaged"));
}

#[tokio::test]
async fn repair_keeps_the_rest_of_a_stream_at_its_offsets() {
    let mut node = Node::alone();
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    let all = [bodies(0..5), vec!["large ".repeat(100_000) + "end"]].concat();
    for body in &all {
        channel.fill("s", [body]).await;
    }
    checkpointed(&node).await;
    node.kill();
    damage(&node, &all[2]);
    let report = repair(&mut node);
    assert!(report.contains("lost: 1 message of queue 's'"), "{report}");
    let expected = Vec::from_iter((0..).zip(all).filter(|(offset, _)| *offset != 2));
    assert_eq!(replay(&node.channel().await.1, "s").await, expected);
}
