//! Starting and stopping.

use crate::client::Shorthand;
use crate::process::{Node, files_under, free_address};
use crate::raw::{Raw, assert_closes_connection};
use std::{fs, process::Command};

/// The one line with which the command gives up.
#[track_caller]
pub fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && text.lines().count() == 1, "{text}");
    text
}

#[tokio::test]
async fn a_signal_tells_the_clients_and_stops_the_node_cleanly() {
    let mut node = Node::new("solo");
    for (signal, held) in [("TERM", 0), ("INT", 1)] {
        node.start();
        let (_connection, channel) = node.channel().await;
        assert_eq!(channel.declare("q").await, held);
        channel.fill("q", [signal]).await;
        let mut raw = Raw::open(&node).await;
        node.signal(signal);
        assert_closes_connection(&raw.method().await, 320, "shutdown");
        assert!(node.exit().await.success());
    }
    assert!(node.log().contains(&node.amqp) && node.log().contains(&node.http));
}

#[tokio::test]
async fn what_is_in_use_is_named_with_the_flag_that_changes_it() {
    let mut node = Node::alone();
    node.logs("serving clients").await;
    let text = complaint(&mut node.command());
    assert!(text.contains(&node.amqp) && text.contains("--amqp-addr"), "{text}");
    (node.amqp, node.http) = (free_address(), free_address());
    let text = complaint(&mut node.command());
    assert!(text.contains("in use by another process") && text.contains("--data-dir"), "{text}");
}

#[tokio::test]
async fn a_directory_that_is_not_this_nodes_is_refused_and_left_as_it_is() {
    let mut node = Node::alone();
    node.logs("serving clients").await;
    node.kill();
    let contents =
        |node: &Node| files_under(&node.data_dir()).iter().map(|it| fs::read(it).unwrap()).collect::<Vec<_>>();
    let before = contents(&node);

    node.name = "other".into();
    assert!(complaint(&mut node.command()).contains("--node solo"));
    (node.name, node.peers) = ("solo".into(), Some(format!("solo={},n2={}", free_address(), free_address())));
    assert!(complaint(&mut node.command()).contains("--peers"));
    assert_eq!(contents(&node), before);
}

#[tokio::test]
async fn a_newer_format_asks_for_an_upgrade() {
    let mut node = Node::alone();
    node.logs("serving clients").await;
    node.kill();
    let path = node.data_dir().join("identity");
    let mut bytes = fs::read(&path).unwrap();
    bytes[8..12].copy_from_slice(&99u32.to_be_bytes());
    let end = bytes.len() - 4;
    let crc = crc32fast::hash(&bytes[..end]);
    bytes[end..].copy_from_slice(&crc.to_be_bytes());
    fs::write(&path, &bytes).unwrap();
    assert!(complaint(&mut node.command()).contains("format version 99"));
    assert_eq!(fs::read(&path).unwrap(), bytes);
}

#[test]
fn a_cluster_needs_a_secret_and_a_place_for_this_node() {
    let [mut node, ..] = Node::members();
    assert!(complaint(node.command().env_remove("LOCKSTEP_CLUSTER_SECRET")).contains("LOCKSTEP_CLUSTER_SECRET"));
    node.name = "n4".into();
    assert!(complaint(&mut node.command()).contains("does not list this node"));
    assert!(!node.data_dir().exists());
}
