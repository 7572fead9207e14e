//! Three nodes, and `kill -9`.

use crate::client::{Shorthand, body, next, numbered};
use crate::process::{GUEST, Node, leader_of};
use crate::raw::{Raw, assert_closes_connection};
use crate::soon;
use lockstep_protocol::message::Table;

#[tokio::test]
async fn a_client_of_a_survivor_sees_only_a_pause_whichever_leader_is_killed() {
    let mut nodes = Node::cluster();
    nodes[0].channel().await.1.declare("q").await;
    for _ in 0..3 {
        let leader = leader_of(&nodes, 0, "q").await;
        let (_first, publisher) = nodes[(leader + 1) % 3].channel().await;
        let (_second, worker) = nodes[(leader + 2) % 3].channel().await;
        let mut consumer = worker.subscribe("q").await;
        let mut confirms = Vec::new();
        for (position, number) in numbered(0..400).iter().enumerate() {
            confirms.push(publisher.send("", "q", number).await);
            if position == 200 {
                nodes[leader].kill();
            }
        }
        for (confirm, expected) in confirms.into_iter().zip(numbered(0..400)) {
            assert!(soon(confirm).await.unwrap().is_ack());
            let delivery = next(&mut consumer).await;
            assert_eq!((body(&delivery), delivery.redelivered), (expected, false));
            delivery.ack(Default::default()).await.unwrap();
        }
        worker.close(200, "".into()).await.unwrap();
        nodes[leader].start();
        assert_eq!(nodes[leader].channel().await.1.count("q").await.unwrap(), 0);
    }
}

#[tokio::test]
async fn a_lost_nodes_messages_go_back_to_their_places() {
    let mut nodes = Node::members();
    for node in &mut nodes {
        node.flags = vec!["--node-timeout=1".into()];
        node.start();
    }
    let (_first, holder) = nodes[0].channel().await;
    holder.declare("q").await;
    holder.fill("q", numbered(0..5)).await;
    holder.get("q").await.unwrap();
    holder.get("q").await.unwrap();
    let (_second, survivor) = nodes[1].channel().await;
    nodes[0].kill();
    nodes[1].queue_when("q", |queue| queue["messages_ready"] == 5).await;
    assert_eq!(survivor.drain("q").await, numbered(0..5));
}

#[tokio::test]
async fn after_all_are_killed_any_two_serve_and_one_does_not() {
    let mut nodes = Node::cluster();
    let (_connection, channel) = nodes[0].channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..50)).await;
    nodes.iter_mut().for_each(Node::kill);

    nodes[2].start();
    let answer = Raw::connect(&nodes[2]).await.log_in("PLAIN", b"\0guest\0guest", Table::default()).await;
    assert_closes_connection(&answer, 320, "majority");
    nodes[1].start();
    assert_eq!(nodes[2].channel().await.1.drain("q").await, numbered(0..50));

    nodes[1].kill();
    nodes[2].queue_when("q", |queue| queue["leader"].is_null()).await;
    assert_closes_connection(&Raw::connect(&nodes[2]).await.enter(Table::default(), 0).await, 320, "majority");
}

#[tokio::test]
async fn a_node_that_lost_its_disk_gets_a_snapshot_with_the_bodies() {
    let mut nodes = Node::cluster();
    let (_connection, channel) = nodes[0].channel().await;
    channel.declare("kept").await;
    channel.declare("bulk").await;
    channel.fill("kept", numbered(0..20)).await;
    channel.fill("bulk", (0..16).map(|_| " ".repeat(1 << 20))).await;
    channel.queue_purge("bulk".into(), Default::default()).await.unwrap();
    nodes[2].connect().await;
    for node in &nodes {
        crate::eventually("the log to be collected", async || (node.disk_bytes() < 8 << 20).then_some(())).await;
    }
    nodes[2].kill();
    std::fs::remove_dir_all(nodes[2].data_dir()).unwrap();
    nodes[2].start();
    let (_connection, channel) = nodes[2].channel().await;
    assert!(nodes[2].log().contains("installing the snapshot"));
    nodes[0].kill();
    assert_eq!(channel.drain("kept").await, numbered(0..20));
}

#[tokio::test]
async fn a_node_with_another_secret_or_another_clusters_data_is_refused() {
    let (mut nodes, mut others) = (Node::members(), Node::cluster());
    let secret = std::mem::replace(&mut nodes[2].secret, "guessed".into());
    nodes.iter_mut().for_each(Node::start);
    nodes[0].logs("it has another cluster secret").await;
    assert!(!nodes[2].log().contains("connected to") && !nodes[2].log().contains("guessed"));
    nodes[2].secret = secret;
    nodes[2].restart();

    for node in [&mut nodes[0], &mut others[2]] {
        node.channel().await.1.declare("q").await;
        node.signal("TERM");
        node.exit().await;
    }
    nodes[0].start();
    nodes[2].kill();
    others[2].peers = nodes[2].peers.clone();
    others[2].start();
    nodes[0].logs("has the data of another cluster").await;
}

#[tokio::test]
async fn an_added_virtual_host_keeps_its_own_queues_through_the_loss_of_each_node() {
    let mut nodes = Node::cluster();
    let (_root, in_root) = nodes[0].channel().await;
    in_root.declare("q").await;
    let too_long = "n".repeat(256);
    for (name, status) in [("shop", 201), ("shop", 204), (&too_long, 400)] {
        assert_eq!(nodes[0].http("PUT", &format!("/api/vhosts/{name}"), GUEST).await.unwrap().0, status);
    }
    for lost in 0..3 {
        nodes[lost].kill();
        let connection = nodes[(lost + 1) % 3].connect_to("shop").await;
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        assert_eq!(channel.declare("q").await, lost as u32);
        channel.fill("q", ["one more"]).await;
        nodes[lost].start();
    }
    assert_eq!(nodes[2].channel().await.1.count("q").await.unwrap(), 0);
}
