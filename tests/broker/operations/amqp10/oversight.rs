//! Permissions, alarms, and what operators see.

use super::super::{printed, ready_cluster};
use super::{Wire, node_with_queue};
use crate::client::Shorthand;
use crate::peer::{Peer, message};
use crate::process::Node;
use lockstep_protocol::wire::amqp10::Descriptor;
use serde_json::{Value, json};

#[tokio::test]
async fn links_need_their_permissions_and_lose_them_at_once() {
    let node = node_with_queue(json!({})).await;
    node.add_user("ann", "").await;
    Wire::dial(&node, Peer::new("ann:ann", 0, 1)).await.fails_with("connection amqp:not-allowed").await;
    node.grant("ann", [""; 3]).await;
    let mut wire = Wire::open_as(&node, "ann:ann").await;
    wire.peer.sender(0, "q");
    wire.peer.receiver(1, "q");
    wire.peer.attach(2, Descriptor::Source, |it| _ = it.string("q").null().null().null().null().null().symbol("copy"));
    wire.peer.attach(3, Descriptor::Source, |it| _ = it.null().null().null().null().bool(true));
    for _ in 0..4 {
        wire.fails_with("link amqp:unauthorized-access").await;
    }
    node.grant("ann", [".*"; 3]).await;
    wire.peer.receiver(5, "q");
    wire.sender(4, "q").await;
    node.grant("ann", ["", "", ".*"]).await;
    wire.peer.send(4, None, &message("m"));
    wire.fails_with("delivery amqp:unauthorized-access").await;
    node.grant("ann", [""; 3]).await;
    wire.fails_with("connection amqp:unauthorized-access").await;
    node.holds("q", 0).await;
}

#[tokio::test]
async fn an_alarm_takes_the_credit_of_senders_and_lets_receivers_drain() {
    let mut node = node_with_queue(json!({})).await;
    node.channel().await.1.fill("q", ["m"]).await;
    node.flags = vec!["--disk-free-limit=1000TB".into()];
    node.restart();
    crate::eventually("the alarm", async || {
        node.http_get("/api/health/checks/alarms", crate::process::GUEST).await.filter(|it| it.0 == 503)
    })
    .await;
    let mut wire = Wire::open(node.ready().await).await;
    wire.peer.sender(0, "q");
    assert_eq!(wire.credit_for(0).await, 0);
    wire.peer.receiver(1, "q");
    wire.peer.flow(Some((1, 0, 1, false)));
    let received = wire.message().await;
    wire.peer.settle(received.id, Descriptor::Accepted, None);
    wire.peer.detach(1);
    wire.news().await;
    node.holds("q", 0).await;
}

#[tokio::test]
async fn a_relayed_connection_and_its_links_show_on_every_node_and_can_be_closed() {
    let nodes: [Node; 3] = ready_cluster().await;
    printed(&mut nodes[0].cli(&["vhosts", "add", "/", "--replicas", "1"]));
    nodes[0].call("PUT", "queues/%2F/q", json!({ "durable": true })).await;
    let holder =
        nodes[0].queue_when("q", |it| it["members"].as_array().is_some_and(|all| all.len() == 1)).await["members"][0]
            .take();
    let mut wire = Wire::open(nodes.iter().find(|node| holder != node.name).unwrap()).await;
    wire.peer.receiver(1, "q");
    wire.sender(0, "q").await;
    wire.peer.flow(Some((1, 0, 7, false)));
    assert_eq!(wire.credit_for(1).await, 7);

    let listed = nodes[2].fetch("connections").await[0].take();
    assert_eq!([&listed["protocol"], &listed["container_id"]], ["AMQP 1-0", "peer"]);
    let name = listed["name"].as_str().unwrap();
    let path = format!("connections/{}", name.replace(' ', "%20").replace('>', "%3E"));
    let link =
        json!({ "handle": 1, "link_name": "link 1", "source_address": "/queues/q", "delivery_count": 0, "credit": 7 });
    assert_eq!(nodes[1].fetch(&format!("{path}/sessions")).await[0]["outgoing_links"], json!([link]));
    assert!(printed(&mut nodes[0].cli(&["connections"])).contains("AMQP 1-0"));
    let links = printed(&mut nodes[0].cli(&["connections", "links", name]));
    assert!(["sender", "receiver", "/queues/q"].iter().all(|word| links.contains(word)), "{links}");
    nodes[0].call("DELETE", &path, Value::Null).await;
    wire.fails_with("connection amqp:connection:forced").await;
}
