//! Clients that stall, never read, or come in their thousands.

use super::super::amqp10::Wire;
use super::super::{ADMIN, basic};
use super::{Bystander, CAPS, capped_node};
use crate::client::Shorthand;
use crate::peer::Peer;
use crate::process::Node;
use crate::raw::{Raw, assert_closes_connection};
use crate::{eventually, soon};
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::{Method, PROTOCOL_HEADER, put_method};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

/// More than a node has descriptors.
const CROWD: usize = 1100;

async fn stall(address: &str, opening: &[u8]) -> Vec<TcpStream> {
    rlimit::increase_nofile_limit(16_384).unwrap();
    let mut sockets = Vec::new();
    for _ in 0..CROWD {
        let mut socket = TcpStream::connect(address).await.unwrap();
        socket.write_all(opening).await.unwrap();
        sockets.push(socket);
    }
    sockets
}

async fn capped_cluster() -> [Node; 3] {
    let mut nodes = Node::members();
    for node in &mut nodes {
        node.caps = CAPS;
        node.start();
    }
    for node in &nodes {
        node.ready().await;
    }
    nodes
}

/// Gives those that were let in before the first refusal.
async fn fill(node: &Node, virtual_host: &str) -> Vec<Raw> {
    rlimit::increase_nofile_limit(16_384).unwrap();
    let mut admitted = Vec::new();
    loop {
        let mut raw = Raw::connect(node).await;
        match raw.enter_as(b"\0guest\0guest", virtual_host).await {
            Method::ConnectionOpenOk => admitted.push(raw),
            refusal => {
                assert_closes_connection(&refusal, 530, "connection limit (512)");
                return admitted;
            }
        }
    }
}

#[tokio::test]
async fn sockets_that_stall_on_every_port_keep_out_neither_a_client_nor_a_probe_nor_a_peer() {
    let [node, mut second, mut third] = capped_cluster().await;
    let bystander = Bystander::at(&node).await;
    let peer_address = node.peers.as_ref().unwrap().split([',', '=']).nth(1).unwrap();
    let crowds = async {
        tokio::join!(stall(&node.amqp, PROTOCOL_HEADER), stall(&node.http, b"GET / HT"), stall(peer_address, b"LOCK"))
    };
    let _stalled = soon(crowds).await;
    node.log_in(ADMIN).await.unwrap();
    assert_eq!(soon(node.request("GET", "/health/live", "", b"")).await.unwrap().0, 200);
    second.restart();
    third.kill();
    bystander.is_unharmed().await;
    assert!(!node.log().contains("Too many open files"));
}

#[tokio::test]
async fn a_client_past_the_limit_on_connections_is_told_so_and_the_store_still_has_descriptors() {
    let node = capped_node().await;
    let bystander = Bystander::at(&node).await;
    let mut admitted = fill(&node, "/").await;
    assert_eq!(admitted.len(), 511);
    Wire::dial(&node, Peer::new(ADMIN, 0, 1)).await.fails_with("connection amqp:not-allowed").await;
    let _stalled = soon(stall(&node.amqp, b"")).await;
    node.call("PUT", "vhosts/new", Value::Null).await;
    node.call("PUT", "queues/new/q", Value::Null).await;
    bystander.is_unharmed().await;
    admitted.pop();
    eventually("a place", async || node.log_in(ADMIN).await.ok()).await;
    assert!(!node.log().contains("Too many open files"));
}

#[tokio::test]
async fn a_relayed_client_counts_for_each_descriptor_that_it_takes() {
    let nodes = capped_cluster().await;
    nodes[0].call("PUT", "vhosts/v", json!({ "replicas": 1 })).await;
    nodes[0].call("PUT", "queues/v/q", Value::Null).await;
    let leader = nodes[0].fetch("queues/v/q").await["leader"].clone();
    let (host, relays): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| leader == node.name);
    let first = fill(relays[0], "v").await;
    let at_home = fill(host[0], "v").await;
    assert_eq!([first.len(), at_home.len(), fill(relays[1], "v").await.len()], [256, 256, 0]);
}

/// Writes the same request until the broker takes no more.
async fn flood(write: &mut impl AsyncFnMut(&[u8]), request: &[u8]) {
    let (chunk, mut mebibytes) = (request.repeat((1 << 20) / request.len()), 0);
    while tokio::time::timeout(Duration::from_secs(1), write(&chunk)).await.is_ok() {
        mebibytes += 1;
        assert!(mebibytes < 128, "the broker reads on");
    }
}

#[tokio::test]
async fn a_client_that_asks_and_never_reads_is_no_longer_read() {
    let node = capped_node().await;
    let (bystander, (_connection, channel)) = (Bystander::at(&node).await, node.channel().await);
    let queue = "q".repeat(255);
    channel.declare(&queue).await;

    let (mut raw, mut declare) = (Raw::open(&node).await, Vec::new());
    let ([durable, exclusive, auto_delete, no_wait], passive, arguments) = ([false; 4], true, Table::default());
    let queue = queue.as_str().into();
    put_method(
        &mut declare,
        1,
        &Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments },
    );
    let mut wire = Wire::open(&node).await;
    wire.peer.put(lockstep_protocol::wire::amqp10::Descriptor::Flow, |fields| {
        fields.uint(0).uint(1).uint(0).uint(1).null().null().null().null().null().bool(true);
    });
    let mut http = TcpStream::connect(&node.http).await.unwrap();
    let get = format!("GET /api/overview HTTP/1.1\r\nHost: localhost\r\n{}\r\n", basic(ADMIN));
    let (mut to_091, mut to_10, mut to_http) = (
        async |bytes: &[u8]| raw.write(bytes).await,
        async |bytes: &[u8]| wire.socket.write_all(bytes).await.unwrap(),
        async |bytes: &[u8]| http.write_all(bytes).await.unwrap(),
    );
    tokio::join!(
        flood(&mut to_091, &declare),
        flood(&mut to_10, &wire.peer.unsent),
        flood(&mut to_http, get.as_bytes())
    );
    bystander.is_unharmed().await;
}

#[tokio::test]
async fn uploads_that_stall_after_logging_in_do_not_fill_the_http_port() {
    let node = capped_node().await;
    let head =
        format!("PUT /api/queues/%2F/q HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n{}\r\n{{", basic(ADMIN));
    let _stalled = soon(stall(&node.http, head.as_bytes())).await;
    assert_eq!(soon(node.request("GET", "/health/live", "", b"")).await.unwrap().0, 200);
}
