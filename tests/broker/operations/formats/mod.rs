//! What a release stored opens whole, and a cluster is upgraded while it serves.
//!
//! `tests/formats/N/` has archives of the data directories that version N wrote, each with what the API showed of it.

mod content;
mod content_of_2;
mod recording;
mod types;
mod upgrades;

use super::{column, printed, ready_node};
use crate::client::{Shorthand, numbered};
use crate::eventually;
use crate::process::{Node, files_under};
use crate::start_up::complaint;
use content::{assert_still_shows, assert_works_as_it_did};
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

fn formats() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats")
}

/// Gives each node its recorded directory, and gives what the API showed.
fn unpack(recording: &str, nodes: &[Node]) -> Value {
    let unpacked = TempDir::new().unwrap();
    printed(Command::new("tar").arg("-xzf").arg(formats().join(recording)).arg("-C").arg(unpacked.path()));
    nodes.iter().for_each(|node| fs::rename(unpacked.path().join(&node.name), node.data_dir()).unwrap());
    serde_json::from_slice(&fs::read(unpacked.path().join("shown.json")).unwrap()).unwrap()
}

const SINCE_2: &str = "since version 2";

/// What the API shows of the recorded content.
async fn shown(node: &Node) -> Value {
    let mut all = content::shown(node).await;
    if all["%2F"].get("log").is_some() {
        all[SINCE_2] = content_of_2::shown(node).await;
    }
    all
}

fn contents(node: &Node) -> Vec<(PathBuf, Vec<u8>)> {
    files_under(&node.data_dir()).into_iter().map(|file| (file.clone(), fs::read(file).unwrap())).collect()
}

impl Node {
    /// How each replica of `/` is doing.
    async fn replicas_of(&self, queue: &str) -> Value {
        self.fetch(&format!("queues/%2F/{queue}/replicas")).await
    }

    /// Waits until all replicas of `/` have agreed on a checkpoint that covers what this node has applied by now.
    async fn all_agree(&self, queue: &str) {
        let own = |report: &Value, key: &str| {
            let rows = report["replicas"].as_array().unwrap();
            rows.iter().find(|row| row["node"] == self.name).unwrap()[key].as_u64()
        };
        let applied = own(&self.replicas_of(queue).await, "last_applied");
        self.channel().await.1.count(queue).await.unwrap();
        eventually("the replicas to agree", async || {
            let report = self.replicas_of(queue).await;
            (report["agreement"] == "agreed" && own(&report, "snapshot_index") > applied).then_some(())
        })
        .await;
    }
}

/// A message's id is its place in the log.
fn remove_ids(queue: &mut Value) {
    let messages = queue.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    messages.for_each(|message| _ = message.as_object_mut().unwrap().remove("id"));
}

async fn wait_for_mirrors(node: &Node) {
    eventually("the links", async || {
        (column(&node.fetch("links").await, "state") == json!(vec!["running"; 4])).then_some(())
    })
    .await;
    for host in content::HOSTS.map(content::escaped) {
        let path = format!("queues/{host}/copy");
        eventually("the mirror", async || (node.fetch(&path).await["messages"] == 2).then_some(())).await;
    }
}

/// Asks the last of the nodes, which in a cluster was the furthest behind.
async fn assert_opens_whole(nodes: &mut [Node], then: &Value) {
    let then = &mut then.clone();
    // A day after the recording, a mirror makes its copy afresh.
    content::HOSTS.map(content::escaped).iter().for_each(|host| remove_ids(&mut then[host]["copy"]));
    nodes.iter_mut().for_each(content_of_2::add_listeners);
    // The second start is from a checkpoint of the present version.
    for _ in 0..2 {
        nodes.iter_mut().for_each(Node::restart);
        for node in &*nodes {
            node.ready().await;
        }
        let asked = nodes.last().unwrap();
        wait_for_mirrors(asked).await;
        assert_still_shows(&shown(asked).await, then, "");
        asked.all_agree("plain").await;
    }
    assert_works_as_it_did(nodes.last().unwrap()).await;
    if then.get(SINCE_2).is_some() {
        content_of_2::assert_works_as_it_did(nodes.last().unwrap()).await;
    }
    for log in nodes.iter().map(Node::log) {
        assert!(!log.contains("ERROR"), "{log}");
    }
}

#[tokio::test]
async fn a_lone_nodes_directory_of_version_1_opens_whole() {
    for recording in ["1/lone-stopped.tar.gz", "1/lone-killed.tar.gz"] {
        let mut nodes = [Node::new("solo")];
        let then = unpack(recording, &nodes);
        assert_opens_whole(&mut nodes, &then).await;
        assert_eq!(nodes[0].log().matches("now has format version 2").count(), 1);
    }
}

#[tokio::test]
async fn the_directories_of_version_2_open_whole() {
    for ending in ["stopped", "killed"] {
        for (kind, mut nodes) in [("lone", vec![Node::new("solo")]), ("members", Node::members().into())] {
            let then = unpack(&format!("2/{kind}-{ending}.tar.gz"), &nodes);
            assert!(then[SINCE_2].is_object());
            assert_opens_whole(&mut nodes, &then).await;
        }
    }
}

#[tokio::test]
async fn three_members_of_version_1_with_different_checkpoints_open_whole_and_agree() {
    for recording in ["1/members-stopped.tar.gz", "1/members-killed.tar.gz"] {
        let mut nodes = Node::members();
        let then = unpack(recording, &nodes);
        assert_opens_whole(&mut nodes, &then).await;
    }
}

#[tokio::test]
async fn a_member_that_lost_its_disk_in_the_upgrade_is_sent_what_version_1_stored() {
    let mut nodes = Node::members();
    let then = unpack("1/members-killed.tar.gz", &nodes[..2]);
    assert_opens_whole(&mut nodes, &then).await;
    assert!(nodes[2].log().contains("installing the snapshot"));
}

#[tokio::test]
async fn a_damaged_directory_of_version_1_is_left_as_it_is_and_can_be_repaired() {
    let mut nodes = [Node::new("solo")];
    let then = unpack("1/lone-killed.tar.gz", &nodes);
    let [node] = &mut nodes;
    fs::write(node.data_dir().join("group-2/manifest"), "damaged").unwrap();
    let before = contents(node);
    assert!(complaint(&mut node.command()).contains("lockstep repair"));
    assert!(contents(node) == before);

    let copy = node.data_dir().with_extension("repaired");
    printed(node.cli(&["repair", "--data-dir"]).arg(node.data_dir()).arg("--into").arg(&copy));
    fs::remove_dir_all(node.data_dir()).and_then(|()| fs::rename(copy, node.data_dir())).unwrap();
    node.start();
    assert_still_shows(&shown(node.ready().await).await["definitions"], &then["definitions"], "");
    assert_eq!(node.take_all("long").await, numbered(0..content::LONG_QUEUE_LEN));
}

#[tokio::test]
async fn a_backup_of_each_version_is_restored_whole() {
    for version in [1, 2] {
        assert_is_restored_whole(&format!("{version}/backup.tar.gz")).await;
    }
}

async fn assert_is_restored_whole(recording: &str) {
    let (recorded, node) = ([Node::new("solo")], ready_node().await);
    let mut then = unpack(recording, &recorded);
    printed(node.cli(&["restore"]).arg(recorded[0].data_dir().join("backup")));
    printed(&mut node.cli(&["links", "resume", "--all"]));
    for host in content::HOSTS.map(content::escaped) {
        then[&host].as_object_mut().unwrap().values_mut().for_each(remove_ids);
    }
    // A session's record comes back only with its client, and tracing is not in a backup.
    if let Some(Value::Object(later)) = then.get_mut(SINCE_2) {
        later.retain(|key, _| key != "sessions" && key != "traced");
    }
    assert_still_shows(&shown(&node).await, &then, "");
    assert_eq!(node.take_all("long").await, numbered(0..content::LONG_QUEUE_LEN));
    assert_eq!(node.channel_of("ann").await.1.drain("held").await, ["held"]);
}
