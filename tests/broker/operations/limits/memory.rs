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

/// It runs in a process of its own, since the alarm goes by all that its process has.
#[tokio::test]
async fn an_embedded_broker_comes_out_of_the_alarm_with_the_systems_allocator() {
    const CHILD: &str = "LOCKSTEP_TEST_CHILD";
    if std::env::var_os(CHILD).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.args(["comes_out_of_the_alarm", "--nocapture"]).env(CHILD, "").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
    }
    let broker = lockstep::Broker::builder().memory_limit(150 << 20).start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.declare_queue("q").await.unwrap();
    // Small blocks, of which a few stay, so that the heap cannot just shrink from its end.
    let mut hoard = Vec::from_iter((0..50_000).map(|_| vec![1u8; 4096]));
    let is_blocked = async || futures_lite::future::poll_once(channel.publish("", "q", "")).await.is_none();
    eventually("the alarm", async || is_blocked().await.then_some(())).await;
    let _kept = Vec::from_iter(hoard.drain(..).step_by(1000));
    crate::soon(channel.publish("", "q", "after")).await.unwrap().await.unwrap();
}
