//! The memory alarm.

use crate::client::Shorthand;
use crate::eventually;
use crate::process::{GUEST, Node};
use serde_json::Value;

async fn alarm_check_gives(node: &Node, status: u16) {
    eventually(&format!("{status} from the check for alarms"), async || {
        node.http_get("/api/health/checks/alarms", GUEST).await.filter(|it| it.0 == status)
    })
    .await;
}

#[tokio::test]
async fn the_memory_alarm_ends_when_what_raised_it_is_gone() {
    let node = Node::alone_with(&["--memory-limit=128MiB"]);
    let connection = node.ready().await.connect().await;
    let channel = connection.create_channel().await.unwrap();
    channel.declare("q").await;
    channel.tx_select().await.unwrap();
    let hoarder = tokio::spawn(async move {
        let body = [0; 8 << 10];
        let publish = || channel.basic_publish("".into(), "q".into(), Default::default(), &body, Default::default());
        while publish().await.is_ok() {}
    });
    alarm_check_gives(&node, 503).await;
    node.logs("low on memory").await;

    node.call("DELETE", "connections/username/guest", Value::Null).await;
    hoarder.abort();
    alarm_check_gives(&node, 200).await;
    let (_connection, channel) = node.channel().await;
    channel.fill("q", ["after"]).await;
    assert_eq!(channel.drain("q").await, ["after"]);
}
