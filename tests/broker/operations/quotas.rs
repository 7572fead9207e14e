//! Limits on connections, channels and queues.

use super::{ready_cluster, ready_node};
use crate::client::{Shorthand, refusal, table};
use crate::eventually;
use crate::raw::{Raw, assert_closes_connection};
use lockstep_protocol::wire::amqp091::Method;
use serde_json::{Value, json};

#[tokio::test]
async fn connections_and_channels_are_counted_across_the_cluster() {
    let [mut first, second, _third] = ready_cluster().await;
    for holder in ["user-limits/guest", "vhost-limits/%2F"] {
        first.ready().await.call("PUT", &format!("{holder}/max-connections"), json!({ "value": 1 })).await;
        let _only = first.channel().await;
        let answer = async || Raw::connect(&second).await.enter_as(b"\0guest\0guest", "/").await;
        let refused = eventually("the count to arrive", async || {
            Some(answer().await).filter(|it| *it != Method::ConnectionOpenOk)
        });
        assert_closes_connection(&refused.await, 530, "connection limit (1)");

        first.call("DELETE", &format!("{holder}/max-connections"), Value::Null).await;
        first.call("PUT", &format!("{holder}/max-channels"), json!({ "value": 1 })).await;
        let open = async || {
            let mut raw = Raw::connect(&second).await;
            raw.enter_as(b"\0guest\0guest", "/").await;
            raw.ask(1, Method::ChannelOpen).await
        };
        let refused =
            eventually("the count to arrive", async || Some(open().await).filter(|it| *it != Method::ChannelOpenOk));
        assert_closes_connection(&refused.await, 530, "channel limit (1)");

        first.kill();
        eventually("a dead node's to be forgotten", async || (open().await == Method::ChannelOpenOk).then_some(()))
            .await;
        first.start();
        first.ready().await.call("PUT", &format!("{holder}/max-channels"), json!({ "value": -1 })).await;
    }
}

#[tokio::test]
async fn a_virtual_host_has_so_many_queues_and_a_default_type() {
    let node = ready_node().await;
    node.call("PUT", "vhosts/%2F", json!({ "default_queue_type": "quorum" })).await;
    node.call("PUT", "vhost-limits/%2F/max-queues", json!({ "value": 1 })).await;
    let (_connection, channel) = node.channel().await;
    for _ in 0..2 {
        channel.declare_with("only", table([])).await.unwrap();
    }
    let (code, words) = refusal(channel.declare_with("another", table([])).await);
    assert!(code == 406 && words.contains("queue limit"), "{words}");
    assert_eq!(super::column(&node.fetch("queues").await, "type"), json!(["quorum"]));
}
