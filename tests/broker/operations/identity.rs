//! That a cluster stays one, and that only its members can read or join it.

use super::printed;
use crate::client::Shorthand;
use crate::process::{GUEST, Node, example, free_address};
use crate::raw::{Raw, assert_closes_connection};
use lockstep_protocol::message::Table;
use parking_lot::Mutex;
use serde_json::json;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// As the deployment files have them, and with only `--join`.
fn both_ways_to_begin() -> [[Node; 3]; 2] {
    let addresses = [(); 3].map(|()| free_address());
    let joining = [0, 1, 2].map(|number| {
        let mut node = Node::new(&format!("n{}", number + 1));
        (node.peer_addr, node.flags) =
            (Some(addresses[number].clone()), vec![format!("--join={}", addresses.join(","))]);
        node
    });
    [Node::members(), joining]
}

#[tokio::test]
async fn two_emptied_nodes_wait_for_the_third_and_found_nothing() {
    for mut nodes in both_ways_to_begin() {
        nodes.iter_mut().for_each(Node::start);
        for node in &nodes {
            node.ready().await;
        }
        let (_connection, channel) = nodes[2].channel().await;
        channel.declare("q").await;
        channel.fill("q", ["of the first cluster"]).await;
        nodes.iter_mut().for_each(Node::kill);
        for node in &mut nodes[..2] {
            std::fs::remove_dir_all(node.data_dir()).unwrap();
            node.start();
        }
        let awaited = nodes[2].peer_addr.clone().unwrap_or("n3".into());
        let names_it = |line: &str| line.contains("waiting to hear that from") && line.ends_with(&awaited);
        crate::eventually("it to say whom it waits for", async || nodes[0].log().lines().any(names_it).then_some(()))
            .await;
        let answer = Raw::connect(&nodes[0]).await.log_in("PLAIN", b"\0guest\0guest", Table::default()).await;
        assert_closes_connection(&answer, 320, "majority");
    }
}

/// Passes connections on, and keeps all that comes from their callers.
async fn tap(listener: TcpListener, target: String, seen: Arc<Mutex<Vec<u8>>>) {
    while let Ok((caller, _)) = listener.accept().await {
        let (Ok(called), seen) = (TcpStream::connect(&target).await, seen.clone()) else { continue };
        let ((mut from, mut back), (mut answers, mut to)) = (caller.into_split(), called.into_split());
        tokio::spawn(async move { tokio::io::copy(&mut answers, &mut back).await });
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let count @ 1.. = from.read(&mut buffer).await? {
                seen.lock().extend(&buffer[..count]);
                to.write_all(&buffer[..count]).await?;
            }
            std::io::Result::Ok(())
        });
    }
}

#[tokio::test]
async fn what_peers_send_cannot_be_read_on_its_way() {
    let (mut nodes, seen) = (Node::members(), Arc::<Mutex<Vec<u8>>>::default());
    let known = nodes[0].peers.clone().unwrap();
    for (node, entry) in nodes.iter_mut().zip(known.split(',')) {
        let (listener, own) = (TcpListener::bind(entry.split_once('=').unwrap().1).await.unwrap(), free_address());
        tokio::spawn(tap(listener, own.clone(), seen.clone()));
        node.peer_addr = Some(own);
        node.start();
    }
    let (_connection, channel) = nodes[0].channel().await;
    channel.declare("q").await;
    channel.fill("q", ["confidential ".repeat(10_000)]).await;
    let seen = seen.lock();
    assert!(seen.len() > 130_000 && !seen.windows(12).any(|window| window == b"confidential"));
}

#[tokio::test]
async fn a_member_that_lacks_a_required_plugin_serves_nobody_until_that_is_waived() {
    let (mut nodes, config) = (Node::members(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&config, "[plugins.tokens]\nby_user = {}").unwrap();
    for node in &mut nodes[..2] {
        (node.program, node.flags) = (example("custom"), vec![format!("--config={}", config.path().display())]);
    }
    nodes.iter_mut().for_each(Node::start);
    let [first, _, plain] = &nodes;
    first.ready().await;
    crate::eventually("the record", async || {
        (first.fetch("cluster").await["required_plugins"] == json!(["tokens"])).then_some(())
    })
    .await;
    plain.logs("plugin 'tokens'").await;
    let answer = Raw::connect(plain).await.log_in("PLAIN", b"\0guest\0guest", Table::default()).await;
    assert_closes_connection(&answer, 320, "plugin 'tokens'");
    for path in ["/health/ready", "/api/queues"] {
        let (status, answer) = plain.http_get(path, GUEST).await.unwrap();
        assert!(status == 503 && answer["reason"].as_str().unwrap().contains("plugin 'tokens'"), "{answer}");
    }
    printed(&mut first.cli(&["cluster", "waive-plugin", "tokens"]));
    plain.ready().await.connect().await;
}
