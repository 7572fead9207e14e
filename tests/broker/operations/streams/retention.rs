//! What a stream drops: by size, by age, and by key.

use super::super::{ready_cluster, ready_node};
use super::{append_with_header, declare_stream, read_from, replay, take};
use crate::client::{Shorthand, text};
use crate::eventually;
use lapin::types::AMQPValue::LongInt;
use serde_json::json;

#[tokio::test]
async fn a_limit_on_bytes_frees_the_disk_while_a_reader_stalls() {
    let node = ready_node().await;
    let (connection, channel) = node.channel().await;
    declare_stream(&channel, "s", [("x-max-length-bytes", LongInt(1 << 20))]).await;
    let stalled = connection.create_channel().await.unwrap();
    stalled.basic_qos(1, Default::default()).await.unwrap();
    let _reader = read_from(&stalled, "s", text("first")).await;
    let padding = " ".repeat(100_000);
    channel.fill("s", (0..1500).map(|number| format!("{number}{padding}"))).await;

    let first = node.fetch("queues/%2F/s").await["first_offset"].as_i64().unwrap();
    assert!((1480..=1490).contains(&first), "{first}");
    assert_eq!(take(&mut read_from(&channel, "s", LongInt(3)).await, 1).await, [(first, first.to_string())]);
    eventually("free space", async || (node.disk_bytes() < 100 << 20).then_some(())).await;
}

#[tokio::test]
async fn a_policys_age_empties_an_idle_stream_whose_offsets_then_go_on() {
    let mut node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    channel.fill("s", ["a", "b"]).await;
    let policy = json!({ "pattern": "", "apply-to": "streams", "definition": { "max-age": "1s" } });
    node.call("PUT", "policies/%2F/brief", policy).await;
    node.queue_when("s", |stream| stream["messages"] == 0 && stream["first_offset"].is_null()).await;
    node.call("DELETE", "policies/%2F/brief", json!(null)).await;

    node.restart();
    let (_connection, channel) = node.channel().await;
    channel.fill("s", ["c"]).await;
    assert_eq!(replay(&channel, "s").await, [(2, "c".into())]);
}

#[tokio::test]
async fn compaction_leaves_each_keys_last_message_at_its_offset_on_every_node() {
    let mut nodes = ready_cluster().await;
    let (_connection, channel) = nodes[0].channel().await;
    declare_stream(&channel, "s", [("x-compaction-key", text("id")), ("x-tombstone-max-age", text("1s"))]).await;
    for (key, body) in [("a", "old"), ("b", "gone"), ("a", "new"), ("c", "only"), ("b", "")] {
        append_with_header(&channel, "s", ("id", key), body).await;
    }
    channel.fill("s", ["no key"]).await;
    nodes[0].queue_when("s", |stream| stream["messages"] == 3).await;

    nodes[0].restart();
    for node in &nodes {
        let (_connection, channel) = node.channel().await;
        assert_eq!(replay(&channel, "s").await, [(2, "new".into()), (3, "only".into()), (5, "no key".into())]);
        assert_eq!(take(&mut read_from(&channel, "s", LongInt(4)).await, 1).await, [(5, "no key".into())]);
    }
}

#[tokio::test]
async fn an_age_drops_old_messages_although_compaction_keeps_rewriting_the_stream() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", [("x-compaction-key", text("id")), ("x-max-age", text("9s"))]).await;
    append_with_header(&channel, "s", ("id", "once"), "old").await;
    eventually("the first message's expiry", async || {
        append_with_header(&channel, "s", ("id", "often"), "new").await;
        (node.fetch("queues/%2F/s").await["first_offset"] != 0).then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_last_message_is_the_last_one_that_compaction_has_left() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", [("x-compaction-key", text("id")), ("x-tombstone-max-age", text("1s"))]).await;
    append_with_header(&channel, "s", ("id", "a"), "kept").await;
    append_with_header(&channel, "s", ("id", "b"), "").await;
    node.call("PUT", "queues/%2F/s/offsets/reader", json!({ "offset": 0 })).await;
    node.queue_when("s", |stream| stream["last_offset"] == 0 && stream["stored_offsets"][0]["offset_lag"] == 0).await;
    assert_eq!(take(&mut read_from(&channel, "s", text("last")).await, 1).await, [(0, "kept".into())]);
}
