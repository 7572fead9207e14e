//! A commit is all or nothing, also when the client has yet to hear of a failure.

use super::{Wire, node_with_queue};
use crate::client::Shorthand;
use crate::peer::{Heard, message};
use lockstep_protocol::wire::amqp10::Descriptor;
use serde_json::json;

const COORDINATOR: u32 = 3;

impl Wire {
    async fn begin_transaction(&mut self) -> Vec<u8> {
        self.peer.attach(COORDINATOR, Descriptor::Coordinator, |_| {});
        self.credit_for(COORDINATOR).await;
        self.peer.declare(COORDINATOR);
        self.outcome().await.1
    }

    /// Sends a result and accepts a delivery in the transaction, and expects its commit to be rejected.
    async fn fails_to_commit(&mut self, delivery: u32, id: &[u8], sender: u32, cause: &str) {
        self.peer.send(sender, Some(id), &message("result"));
        self.outcome().await;
        self.peer.settle(delivery, Descriptor::Accepted, Some(id));
        self.peer.discharge(COORDINATOR, id, false);
        let failure = self.failure().await;
        assert!(failure.contains("amqp:transaction:rollback") && failure.contains(cause), "{failure}");
    }
}

#[tokio::test]
async fn a_delivery_that_timed_out_is_neither_committed_nor_said_to_be_accepted() {
    let node = node_with_queue(json!({ "x-consumer-timeout": 100 })).await;
    node.channel().await.1.fill("q", ["input"]).await;
    let mut wire = Wire::open(&node).await;
    wire.sender(0, "q").await;
    let id = wire.begin_transaction().await;
    wire.peer.receiver(1, "q");
    wire.peer.flow(Some((1, 0, 1, false)));
    let held = wire.message().await;
    wire.fails_with("link amqp:resource-deleted").await;
    wire.peer.send(0, Some(&id), &message("result"));
    wire.outcome().await;
    wire.peer.settle(held.id, Descriptor::Accepted, Some(&id));
    wire.peer.discharge(COORDINATOR, &id, false);
    wire.fails_with("delivery amqp:transaction:rollback").await;
    wire.peer.put(Descriptor::Disposition, |fields| {
        fields.bool(true).uint(held.id).null().bool(false).describe(Descriptor::Accepted).list(|_| {});
    });
    assert_eq!(wire.outcome().await.0, Descriptor::Released);
    assert_eq!(node.take_all("q").await, ["input"]);
}

#[tokio::test]
async fn a_transaction_with_half_a_message_is_rolled_back() {
    let node = node_with_queue(json!({})).await;
    let mut wire = Wire::open(&node).await;
    wire.sender(0, "q").await;
    let id = wire.begin_transaction().await;
    wire.peer.send(0, Some(&id), &message(&format!("{:50000}", "whole")));
    wire.outcome().await;
    wire.peer.transfer(0, Some(&id), &message("half"), [true, false]);
    wire.peer.detach(0);
    assert_eq!(wire.news().await, Heard::Detached(0, String::new()));
    wire.peer.discharge(COORDINATOR, &id, false);
    wire.fails_with("delivery amqp:transaction:rollback").await;
    assert!(node.take_all("q").await.is_empty());
}

#[tokio::test]
async fn a_transaction_that_one_queue_refuses_changes_none() {
    let node = node_with_queue(json!({ "x-max-length": 0, "x-overflow": "reject-publish" })).await;
    node.call("PUT", "queues/%2F/other", json!({ "durable": true })).await;
    node.channel().await.1.fill("other", ["before"]).await;
    let mut wire = Wire::open(&node).await;
    wire.peer.attach(3, Descriptor::Coordinator, |_| {});
    wire.sender(0, "q").await;
    wire.sender(1, "other").await;
    wire.peer.receiver(2, "other");
    wire.peer.flow(Some((2, 0, 1, false)));
    let held = wire.message().await;
    wire.peer.declare(3);
    let (_, id) = wire.outcome().await;
    wire.peer.settle(held.id, Descriptor::Accepted, Some(&id));
    for handle in [1, 0] {
        wire.peer.send(handle, Some(&id), &message("within"));
        assert_eq!(wire.outcome().await.0, Descriptor::TransactionalState);
    }
    wire.peer.discharge(3, &id, false);
    wire.fails_with("delivery amqp:transaction:rollback").await;
    wire.peer.send(0, None, &message("alone"));
    wire.fails_with("delivery amqp:resource-limit-exceeded").await;

    // The delivery has gone back to its queue, so a second try must not publish its result.
    wire.peer.declare(3);
    let (_, id) = wire.outcome().await;
    wire.fails_to_commit(held.id, &id, 1, "has gone back").await;
    node.holds("other", 1).await;
    assert_eq!(node.take_all("other").await, ["before"]);
}

#[tokio::test]
async fn a_transaction_is_rolled_back_if_its_delivery_is_in_another_or_has_gone_back_with_that() {
    let node = node_with_queue(json!({})).await;
    node.channel().await.1.fill("q", ["input"]).await;
    let mut wire = Wire::open(&node).await;
    wire.sender(0, "q").await;
    let first = wire.begin_transaction().await;
    wire.peer.receiver(1, "q");
    wire.peer.flow(Some((1, 0, 1, false)));
    let held = wire.message().await;
    wire.peer.settle(held.id, Descriptor::Accepted, Some(&first));
    for cause in ["part of another", "has gone back"] {
        wire.peer.declare(COORDINATOR);
        let (_, id) = wire.outcome().await;
        wire.fails_to_commit(held.id, &id, 0, cause).await;
        wire.peer.discharge(COORDINATOR, &first, true);
        wire.outcome().await;
    }
    assert_eq!(node.take_all("q").await, ["input"]);
}

#[tokio::test]
async fn a_transaction_with_a_message_that_reaches_no_queue_is_rolled_back() {
    let node = node_with_queue(json!({})).await;
    let mut wire = Wire::open(&node).await;
    wire.sender(0, "q").await;
    wire.peer.attach(1, Descriptor::Target, |fields| _ = fields.string("/exchanges/amq.direct/unbound"));
    wire.credit_for(1).await;
    let id = wire.begin_transaction().await;
    for handle in [0, 1] {
        wire.peer.send(handle, Some(&id), &message("within"));
        wire.outcome().await;
    }
    wire.peer.discharge(COORDINATOR, &id, false);
    let failure = wire.failure().await;
    assert!(failure.contains("amqp:transaction:rollback") && failure.contains("'unbound' to no queue"), "{failure}");
    assert!(node.take_all("q").await.is_empty());
}

#[tokio::test]
async fn two_commits_in_one_write_that_together_exceed_a_peer_frame_are_both_replicated() {
    let nodes = super::super::ready_cluster().await;
    nodes[0].call("PUT", "queues/%2F/q", json!({ "durable": true })).await;
    let mut wire = Wire::open(&nodes[0]).await;
    wire.sender(0, "q").await;
    let first = wire.begin_transaction().await;
    wire.peer.declare(COORDINATOR);
    let (ids, body) = ([first, wire.outcome().await.1], message(&" ".repeat(11 << 20)));
    for id in ids.iter().flat_map(|id| [id; 10]) {
        wire.peer.send(0, Some(id), &body);
        wire.outcome().await;
    }
    ids.iter().for_each(|id| _ = wire.peer.discharge(COORDINATOR, id, false));
    for _ in &ids {
        assert_eq!(wire.outcome().await.0, Descriptor::Accepted);
    }
    for node in &nodes {
        node.holds("q", 20).await;
    }
}

#[tokio::test]
async fn what_is_acquired_in_a_transaction_goes_back_if_that_is_rolled_back() {
    let node = node_with_queue(json!({})).await;
    node.channel().await.1.fill("q", ["input"]).await;
    let mut wire = Wire::open(&node).await;
    let id = wire.begin_transaction().await;
    wire.peer.receiver(1, "q");
    wire.peer.put(Descriptor::Flow, |fields| {
        fields.uint(0).uint(100).uint(1).uint(100).uint(1).uint(0).uint(1).null().null().null();
        fields.map(|properties| _ = properties.symbol("txn-id").binary(&id));
    });
    assert_eq!(wire.message().await.text(), "input");
    wire.peer.discharge(COORDINATOR, &id, true);
    assert_eq!([wire.outcome().await.0, wire.outcome().await.0], [Descriptor::Released, Descriptor::Accepted]);
    assert_eq!(node.take_all("q").await, ["input"]);
}
