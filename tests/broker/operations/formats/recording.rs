//! Has a released binary write the archives of its version. `tests/formats/record.sh` runs this.

use super::content::{self, HOSTS, LONG_QUEUE_LEN, send_over_1_0};
use super::{content_of_2, shown};
use crate::client::{Shorthand, numbered};
use crate::eventually;
use crate::operations::{column, printed};
use crate::process::{Node, files_under};
use serde_json::Value;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

fn path_in(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

fn is_version_2() -> bool {
    path_in("RECORDING").ends_with("2")
}

/// Returns the connection that holds a message.
async fn populate(node: &Node, host: &str) -> lapin::Connection {
    let holder = content::populate(node, host).await;
    if is_version_2() {
        content_of_2::populate(node, host).await;
    }
    holder
}

#[tokio::test]
#[ignore = "it needs the binary of the release that it records"]
async fn record_a_release() {
    for (ending, signal) in [("stopped", "TERM"), ("killed", "KILL")] {
        record(&mut [Node::new("solo")], signal, &format!("lone-{ending}")).await;
        record(&mut Node::members(), signal, &format!("members-{ending}")).await;
    }
}

async fn record(nodes: &mut [Node], signal: &str, name: &str) {
    for node in &mut *nodes {
        node.program = path_in("RELEASED_BIN");
        if is_version_2() {
            content_of_2::add_listeners(node);
        }
        node.start();
    }
    let _holder = populate(nodes[0].ready().await, HOSTS[0]).await;
    send_over_1_0(&nodes[0]).await;
    let (_connection, channel) = nodes[0].channel().await;
    channel.declare("long").await;
    channel.fill("long", numbered(0..1500)).await;
    channel.fill("unrouted", vec!["x".repeat(1 << 20); 70]).await;
    for node in &*nodes {
        let is_thinned = |file: &PathBuf| file.extension().is_some_and(|it| it == "bodies");
        eventually("thinning", async || files_under(&node.data_dir()).into_iter().find(is_thinned)).await;
        // Version 2 also has a reserve and journals.
        let bytes_max = if is_version_2() { 16 << 20 } else { 1 << 20 };
        eventually("collection", async || (node.disk_bytes() < bytes_max).then_some(())).await;
    }

    // The third member stays behind, with an earlier checkpoint than the others.
    let (staying, leaving) = nodes.split_at_mut(nodes.len().min(2));
    let checkpoint =
        async |node: &Node| column(&node.replicas_of("long").await["replicas"], "snapshot_index")[0].as_u64();
    stop(leaving, signal).await;
    let earlier = checkpoint(&staying[0]).await;
    channel.fill("long", numbered(1500..2000)).await;
    eventually("a later checkpoint", async || (checkpoint(&staying[0]).await > earlier).then_some(())).await;

    let _holder = populate(&staying[0], HOSTS[1]).await;
    let shown = shown(&staying[0]).await;
    channel.fill("long", numbered(2000..LONG_QUEUE_LEN)).await;
    if name == "lone-stopped" {
        let directory = TempDir::new().unwrap();
        printed(staying[0].cli(&["backup"]).arg(directory.path().join("backup")));
        pack("backup", [("solo", directory.path().into())], &shown);
    }
    stop(staying, signal).await;
    pack(name, nodes.iter().map(|node| (&*node.name, node.data_dir())), &shown);
}

async fn stop(nodes: &mut [Node], signal: &str) {
    nodes.iter().for_each(|node| node.signal(signal));
    for node in nodes {
        node.exit().await;
    }
}

fn pack<'a>(name: &str, directories: impl IntoIterator<Item = (&'a str, PathBuf)>, shown: &Value) {
    let gathered = TempDir::new().unwrap();
    for (node, directory) in directories {
        fs::rename(directory, gathered.path().join(node)).unwrap();
    }
    fs::write(gathered.path().join("shown.json"), format!("{shown:#}\n")).unwrap();
    let archive = path_in("RECORDING").join(format!("{name}.tar.gz"));
    printed(Command::new("tar").arg("-czf").arg(archive).arg("-C").arg(gathered.path()).arg("."));
}
