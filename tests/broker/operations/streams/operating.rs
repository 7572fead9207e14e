//! Streams in the API, the metrics, the commands and backups.

use super::super::{ADMIN, basic, column, printed, ready_cluster, ready_node};
use super::{declare_stream, own_offsets, replay, subscribe, take};
use crate::client::{Shorthand, next, numbered, table, text};
use crate::start_up::complaint;
use serde_json::{Value, json};

#[tokio::test]
async fn every_node_shows_a_streams_offsets_and_its_readers_lags() {
    let nodes = ready_cluster().await;
    let (_connection, channel) = nodes[0].channel().await;
    declare_stream(&channel, "s", []).await;
    channel.fill("s", numbered(0..10)).await;
    printed(&mut nodes[1].cli(&["streams", "set-offset", "s", "a \"name\"", "3"]));
    channel.basic_qos(1, Default::default()).await.unwrap();
    let mut reader = subscribe(&channel, "s", table([("x-stream-reader-name", text("a \"name\""))])).await.unwrap();
    assert_eq!(take(&mut reader, 1).await, own_offsets(4..5));
    let _held = next(&mut reader).await;

    let stream = nodes[2].queue_when("s", |it| it["stored_offsets"][0]["offset"] == 4 && it["offset_lag"] == 4).await;
    let figures = ["type", "messages", "first_offset", "last_offset", "consumers"].map(|key| stream[key].clone());
    assert_eq!(json!(figures), json!(["stream", 10, 0, 9, 1]));
    assert_eq!(stream["stored_offsets"], json!([{ "name": "a \"name\"", "offset": 4, "offset_lag": 5 }]));
    assert_eq!(nodes[2].fetch("overview").await["object_totals"]["consumers"], 1);
    let (_, metrics) = nodes[2].request("GET", "/metrics", &basic(ADMIN), b"").await.unwrap();
    for line in [
        r#"lockstep_stream_next_offset{vhost="/",queue="s"} 10"#,
        r#"lockstep_stream_reader_lag{vhost="/",queue="s"} 4"#,
        r#"lockstep_stream_stored_offset_lag{vhost="/",queue="s",reader="a \"name\""} 5"#,
    ] {
        assert!(metrics.lines().any(|it| it == line), "{line}");
    }
    let shown = printed(&mut nodes[1].cli(&["streams", "show", "s"]));
    assert!(shown.contains("NEXT OFFSET") && shown.contains("STORED FOR"), "{shown}");
    printed(&mut nodes[1].cli(&["streams", "delete-offset", "s", "a \"name\""]));
    assert_eq!(nodes[1].fetch("queues/%2F/s").await["stored_offsets"], json!([]));
}

#[tokio::test]
async fn a_stream_is_browsed_by_offset_and_by_time() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    declare_stream(&channel, "s", []).await;
    channel.declare("q").await;
    channel.fill("s", numbered(0..1200)).await;
    for (from, expected) in
        [("7", json!([7, 8])), ("1h", json!([0, 1])), ("@1", json!([0, 1])), ("@99999999999", json!([]))]
    {
        assert_eq!(
            column(&node.fetch(&format!("queues/%2F/s/messages?from={from}&count=2")).await, "offset"),
            expected
        );
    }
    let listed = printed(&mut node.cli(&["browse", "s", "--from", "100", "-n", "2000", "--json"]));
    assert_eq!(column(&serde_json::from_str::<Value>(&listed).unwrap(), "payload"), json!(numbered(100..1200)));
    assert!(complaint(&mut node.cli(&["browse", "s", "--from", "soon"])).contains("expected first"));
    assert!(complaint(&mut node.cli(&["browse", "q", "--from", "first"])).contains("not a stream"));
}

#[tokio::test]
async fn a_backup_keeps_offsets_times_and_stored_offsets() {
    let (source, directory) = (ready_node().await, tempfile::tempdir().unwrap());
    let (_connection, channel) = source.channel().await;
    declare_stream(&channel, "s", [("x-max-length-bytes", lapin::types::AMQPValue::LongInt(500))]).await;
    for body in numbered(0..50) {
        channel.fill("s", [body]).await;
    }
    source.call("PUT", "queues/%2F/s/offsets/billing", json!({ "offset": 47 })).await;
    let (messages, file) = (source.fetch("queues/%2F/s/messages").await, directory.path().join("backup"));
    let first = messages[0]["offset"].as_i64().filter(|first| *first > 0).unwrap();
    printed(source.cli(&["backup"]).arg(&file));

    let nodes = ready_cluster().await;
    printed(nodes[0].cli(&["restore"]).arg(&file));
    assert!(complaint(nodes[1].cli(&["restore"]).arg(&file)).contains("has had messages"));
    assert_eq!(nodes[1].fetch("queues/%2F/s/messages").await, messages);
    assert_eq!(nodes[1].fetch("queues/%2F/s").await["stored_offsets"][0]["offset"], 47);
    let (_connection, channel) = nodes[2].channel().await;
    assert_eq!(replay(&channel, "s").await, own_offsets(first..50));
}
