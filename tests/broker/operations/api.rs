//! What the HTTP API shows.

use super::{ADMIN, basic, column, ready_cluster, ready_node};
use crate::client::{Shorthand, next};
use crate::eventually;
use crate::process::{Node, files_under, free_address};
use crate::raw::{Raw, assert_closes_connection};
use serde_json::{Value, json};

#[tokio::test]
async fn any_node_answers_for_the_cluster_with_counts_that_are_current() {
    let [used, asked, _third] = ready_cluster().await;
    let (_connection, channel) = used.channel().await;
    channel.declare("q").await;
    for count in 1..=20 {
        channel.fill("q", ["m"]).await;
        assert_eq!(asked.fetch("queues/%2F/q").await["messages_ready"], count);
    }
    channel.basic_qos(3, Default::default()).await.unwrap();
    let mut consumer = channel.subscribe("q").await;
    next(&mut consumer).await.ack(Default::default()).await.unwrap();
    channel.count("q").await.unwrap();

    let queue = asked.fetch("queues/%2F/q").await;
    assert_eq!(["publish", "deliver", "ack"].map(|key| &queue["message_stats"][key]), [20, 4, 1]);
    assert_eq!(queue["consumer_details"][0]["channel_details"]["node"], "n1");
    assert_eq!(
        asked.fetch("channels?columns=node,prefetch_count,confirm").await,
        json!([{ "node": "n1", "prefetch_count": 3, "confirm": true }])
    );
    let totals = json!({ "connections": 1, "channels": 1, "consumers": 1, "queues": 1, "exchanges": 8 });
    assert_eq!(asked.fetch("overview").await["object_totals"], totals);
    eventually("a rate", async || {
        channel.fill("q", ["m"]).await;
        asked.fetch("queues").await[0]["message_stats"]["publish_details"]["rate"].as_f64().filter(|rate| *rate > 0.0)
    })
    .await;

    let mut raw = Raw::open(&used).await;
    asked.request("DELETE", "/api/connections/username/guest", &(basic(ADMIN) + "X-Reason: tidying up\r\n"), b"").await;
    assert_closes_connection(&raw.method().await, 320, "tidying up");
}

#[tokio::test]
async fn without_a_majority_a_node_is_live_and_shows_why_it_is_not_ready() {
    let [survivor, mut second, mut third] = ready_cluster().await;
    second.kill();
    eventually("the verdict", async || {
        (survivor.fetch("replicas").await[1]["replicas"][1]["role"] == "unreachable").then_some(())
    })
    .await;
    assert_eq!(survivor.call_as(ADMIN, "GET", "health/checks/node-is-quorum-critical", Value::Null).await.0, 503);
    third.kill();
    eventually("the probe to fail", async || {
        survivor.request("GET", "/health/ready", "", b"").await.filter(|it| it.0 == 503)
    })
    .await;
    assert_eq!(survivor.request("GET", "/health/live", "", b"").await.unwrap().0, 200);
    assert_eq!(column(&survivor.fetch("nodes").await, "running"), json!([true, false, false]));
    let metrics = survivor.request("GET", "/metrics", &basic(ADMIN), b"").await.unwrap().1;
    assert!(
        metrics.contains("lockstep_ready 0\n") && metrics.contains("lockstep_node_up{node=\"n2\"} 0\n"),
        "{metrics}"
    );
    assert_eq!(survivor.call_as(ADMIN, "GET", "backup", Value::Null).await.0, 503);
    second.start();
    survivor.ready().await;
}

#[tokio::test]
async fn lists_are_filtered_sorted_paged_and_cut_to_columns() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    for (queue, depth) in [("Jobs.a", 2), ("jobs.b", 10), ("jobs.c", 1), ("jobsx", 0)] {
        channel.declare(queue).await;
        channel.fill(queue, vec!["m"; depth]).await;
    }
    let page = node.fetch("queues/%2F/?page=1&page_size=2&name=JOBS.&sort=messages&sort_reverse=true&columns=name,message_stats.publish").await;
    let items = json!([{ "name": "jobs.b", "message_stats": { "publish": 10 } }, { "name": "Jobs.a", "message_stats": { "publish": 2 } }]);
    let counts = json!({ "total_count": 4, "filtered_count": 3, "item_count": 2, "page": 1, "page_size": 2, "page_count": 2, "items": items, "unavailable_vhosts": [] });
    assert_eq!(page, counts);
    assert_eq!(column(&node.fetch("queues?name=%5Bcx%5D$&use_regex=true").await, "name"), json!(["jobs.c", "jobsx"]));
    for query in ["page=3&page_size=2", "page=0", "page=1&page_size=501", "name=(&use_regex=true"] {
        assert_eq!(node.call_as(ADMIN, "GET", &format!("queues?{query}"), Value::Null).await.0, 400, "{query}");
    }
}

#[tokio::test]
async fn a_bad_request_is_told_its_cause_and_changes_nothing() {
    let node = ready_node().await;
    let (before, deep) =
        (node.fetch("definitions").await, format!(r#"{{"arguments":{{"k":{}{}}}}}"#, "[".repeat(110), "]".repeat(110)));
    for (path, body, status, cause) in [
        ("queues/%2F/q", "{", 400, "not JSON"),
        ("queues/%2F/q", "[]", 400, "a JSON object"),
        ("queues/%2F/q", r#"{"durable":3}"#, 400, "'durable' has to be true or false"),
        ("queues/%2F/q", r#"{"arguments":{"x-max-length":"a"}}"#, 400, "x-max-length"),
        ("queues/%2F/q", &deep, 400, "nested"),
        ("queues/%2F/q", &" ".repeat(1 + (1 << 20)), 413, "limit"),
        (&format!("queues/%2F/{}", "q".repeat(256)), "", 400, "255 bytes"),
        ("queues/nowhere/q", "", 404, "no vhost 'nowhere'"),
        ("users/ann", r#"{"password_hash":"c2hvcnQ="}"#, 400, "5 bytes"),
        (
            "permissions/%2F/guest",
            r#"{"configure":"(","write":"","read":""}"#,
            400,
            "'configure' is not a usable pattern",
        ),
        ("policies/%2F/p", r#"{"pattern":""}"#, 400, "'definition' is missing"),
        ("user-limits/guest/max-queues", r#"{"value":1}"#, 400, "no limit"),
        ("vhosts/v", r#"{"default_queue_type":"stream"}"#, 400, "classic or quorum"),
    ] {
        let answer = node.request("PUT", &format!("/api/{path}"), &basic(ADMIN), body.as_bytes()).await.unwrap();
        assert!(answer.0 == status && answer.1.contains(cause), "{path}: {answer:?}");
    }
    assert_eq!(node.fetch("definitions").await, before);
}

#[tokio::test]
async fn a_message_keeps_its_properties_and_bytes_through_the_api() {
    let node = ready_node().await;
    node.call("PUT", "queues/%2F/q", Value::Null).await;
    let properties = json!({ "priority": 200, "timestamp": 1_700_000_000, "type": "t", "headers": { "a": [1, 2.5, null, { "b": true }] } });
    let message =
        json!({ "routing_key": "q", "properties": properties, "payload": "/wA=", "payload_encoding": "base64" });
    node.call("POST", "exchanges/%2F/amq.default/publish", message).await;
    for (mode, was_seen) in [("reject_requeue_true", false), ("ack_requeue_false", true)] {
        let got =
            node.call("POST", "queues/%2F/q/get", json!({ "count": 5, "ackmode": mode, "encoding": "auto" })).await;
        assert_eq!(
            ["properties", "payload", "redelivered"].map(|key| column(&got, key)),
            [json!([properties]), json!(["/wA="]), json!([was_seen])]
        );
    }
    assert_eq!(node.fetch("queues/%2F/q").await["messages"], 0);
}

#[tokio::test]
async fn a_deleted_virtual_host_drops_its_clients_and_its_files_and_comes_back_empty() {
    let nodes = ready_cluster().await;
    nodes[0].call("PUT", "vhosts/v", json!({ "protected_from_deletion": true })).await;
    nodes[1].call("PUT", "queues/v/q", Value::Null).await;
    let mut raw = Raw::connect(&nodes[2]).await;
    raw.enter_as(b"\0guest\0guest", "v").await;
    assert_eq!(nodes[0].call_as(ADMIN, "DELETE", "vhosts/v", Value::Null).await.0, 412);
    for path in ["vhosts/v/deletion/protection", "vhosts/v"] {
        nodes[0].call("DELETE", path, Value::Null).await;
    }
    assert_closes_connection(&raw.method().await, 320, "");
    let is_gone = |node: &Node| files_under(&node.data_dir().join("group-2")).is_empty();
    eventually("its files to go", async || nodes.iter().all(is_gone).then_some(())).await;
    nodes[2].call("PUT", "vhosts/v", Value::Null).await;
    assert_eq!(nodes[2].fetch("queues/v").await, json!([]));
}

#[tokio::test]
async fn metrics_keep_names_as_text_and_their_own_port_serves_nothing_else() {
    let address = free_address();
    let mut node = Node::alone_with(&["--metrics-addr", &address]);
    node.ready().await.call("PUT", "queues/%2F/a%22%7D%5C", Value::Null).await;
    let (_connection, channel) = node.channel().await;
    channel.fill("a\"}\\", ["m", "m"]).await;
    node.http = address;
    let metrics = node.request("GET", "/metrics", "", b"").await.unwrap().1;
    for line in [
        r#"lockstep_queue_messages_ready{vhost="/",queue="a\"}\\"} 2"#,
        r#"lockstep_replica_lag_entries{vhost="",node="solo"} "#,
        r#"lockstep_stale_acks_dropped_total{vhost="/"} 0"#,
        r#"lockstep_alarm{node="solo",resource="disk"} 0"#,
        "lockstep_elections_total 2",
        "lockstep_digest_mismatches_total 0",
    ] {
        assert!(metrics.lines().any(|found| found.starts_with(line)), "{line} is not in {metrics}");
    }
    assert!(["sync", "commit"].iter().all(|kind| metrics.contains(&format!("{kind}_seconds_count"))
        && !metrics.contains(&format!("{kind}_seconds_count 0"))));
    assert_eq!(node.call_as(ADMIN, "GET", "overview", Value::Null).await.0, 404);
}
