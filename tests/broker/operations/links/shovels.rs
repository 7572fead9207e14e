//! Shovels.

use super::super::{printed, ready_cluster, ready_node};
use super::{restart_owner, two_nodes, uris};
use crate::client::{Shorthand, numbered, table, text};
use crate::eventually;
use lapin::{BasicProperties, types::AMQPValue};
use serde_json::{Value, json};

fn between(from: impl Into<Value>, to: impl Into<Value>, more: Value) -> Value {
    let mut value = json!({ "src-uri": from.into(), "src-queue": "in", "dest-uri": to.into(), "dest-queue": "out" });
    more.as_object().unwrap().iter().for_each(|(key, more)| value[key] = more.clone());
    value
}

#[tokio::test]
async fn each_message_arrives_once_and_in_order_through_kills_whichever_side_runs_the_shovel() {
    const COUNT: usize = 6000;
    let (mut lone, mut cluster) = (ready_node().await, ready_cluster().await);
    let pace = json!({ "src-prefetch-count": 7, "ack-batch-size": 5 });
    for pulls in [true, false] {
        let ((from, to), there) = (if pulls { (&lone, &cluster[0]) } else { (&cluster[0], &lone) }, lone.uri());
        let (_connection, channel) = from.channel().await;
        channel.declare("in").await;
        channel.fill("in", numbered(0..COUNT)).await;
        to.channel().await.1.declare("out").await;
        let value =
            if pulls { between(there, "amqp://", pace.clone()) } else { between("amqp://", there, pace.clone()) };
        cluster[0].set_link("shovel", "s", value).await;
        for round in 1..=4 {
            let to = if pulls { &cluster[0] } else { &lone };
            to.queue_when("out", |queue| queue["messages"].as_u64() > Some(round * 500)).await;
            if round % 2 == 0 { lone.restart() } else { restart_owner(&mut cluster, "s").await }
        }
        let (from, to) = if pulls { (&lone, &cluster[1]) } else { (&cluster[1], &lone) };
        from.holds("in", 0).await;
        assert_eq!(to.take_all("out").await, numbered(0..COUNT));
        assert_eq!(cluster[2].running("s").await["exactly_once"], true);
        cluster[0].call("DELETE", "shovels/vhost/%2F/s", Value::Null).await;
        from.queue_when("in", |queue| queue["consumers"] == 0).await;
    }
}

#[tokio::test]
async fn it_tries_each_uri_in_turn_and_says_why_it_cannot_connect() {
    let (node, mut cluster) = (ready_node().await, ready_cluster().await);
    node.set_link("shovel", "s", between(uris(&cluster[..1]), "amqp://", json!({}))).await;
    node.running("s").await;
    cluster[0].kill();
    let failed =
        node.link_when("s", |link| link["last_error"].as_str().is_some_and(|it| it.contains("cannot connect"))).await;
    assert_eq!((&failed["state"], &node.fetch("shovels").await[0]["state"]), (&json!("failed"), &json!("terminated")));

    node.set_link("shovel", "s", between(uris(&cluster), "amqp://", json!({}))).await;
    cluster[1].channel().await.1.fill("in", ["through another"]).await;
    node.holds("out", 1).await;
    let listed = printed(&mut node.cli(&["links"]));
    assert!(listed.contains("running") && !listed.contains("guest"), "{listed}");
    node.link_when("s", |link| link["lag"] == 0 && link["forwarded"] == 1).await;
    let metrics = node.request("GET", "/metrics", &super::super::basic("guest:guest"), b"").await.unwrap().1;
    assert!(
        metrics.contains(r#"lockstep_link_up{vhost="/",kind="shovel",name="s",src_queue="in",dest_queue="out"} 1"#)
    );
}

#[tokio::test]
async fn it_deletes_itself_after_a_number_of_messages_or_the_queues_length() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("in").await;
    channel.fill("in", numbered(0..50)).await;
    for (after, moved) in [(json!(20), 0..20), (json!(0), 20..20), (json!("queue-length"), 20..50)] {
        node.set_link("shovel", "s", between("amqp://", "amqp://", json!({ "src-delete-after": after }))).await;
        eventually("its end", async || (node.fetch("parameters/shovel").await == json!([])).then_some(())).await;
        node.holds("in", 50 - moved.end).await;
        assert_eq!(channel.drain("out").await, numbered(moved));
    }
}

#[tokio::test]
async fn a_full_destination_holds_it_back_and_deleting_it_returns_what_it_held() {
    let [from, to] = two_nodes().await;
    let ((_one, source), (_other, destination)) = (from.channel().await, to.channel().await);
    source.declare("in").await;
    source.fill("in", numbered(0..30)).await;
    let capped = table([("x-max-length", AMQPValue::LongInt(10)), ("x-overflow", text("reject-publish"))]);
    destination.declare_with("out", capped).await.unwrap();
    from.set_link("shovel", "s", between("amqp://", to.uri(), json!({ "reconnect-delay": 1 }))).await;
    from.link_when("s", |link| link["last_error"].as_str().is_some_and(|it| it.contains("'out' is full"))).await;
    for expected in numbered(0..5) {
        let got = destination.basic_get("out".into(), lapin::options::BasicGetOptions { no_ack: true }).await.unwrap();
        assert_eq!(crate::client::body(&got.unwrap()), expected);
    }
    to.holds("out", 10).await;
    from.call("DELETE", "parameters/shovel/%2F/s", Value::Null).await;
    from.holds("in", 15).await;
    assert_eq!([destination.drain("out").await, source.drain("in").await].concat(), numbered(5..30));
}

#[tokio::test]
async fn from_an_exchange_it_collects_while_it_is_away_and_leaves_nothing_behind() {
    let [from, mut to] = two_nodes().await;
    let value = json!({
        "src-uri": from.uri(), "src-exchange": "amq.topic", "src-exchange-key": "a.#", "dest-uri": "amqp://",
        "dest-exchange": "amq.direct", "dest-add-forward-headers": true, "dest-publish-properties": { "app_id": "moved" },
    });
    let (_connection, channel) = to.channel().await;
    channel.declare("out").await;
    channel.bind("out", "amq.direct", "a.b").await;
    to.set_link("shovel", "s", value).await;
    to.running("s").await;
    to.kill();
    let (_connection, channel) = from.channel().await;
    let properties = BasicProperties::default().with_message_id("m1".into()).with_user_id("guest".into());
    channel.send("amq.topic", "b.c", "unwanted").await;
    channel.send_with("amq.topic", "a.b", "wanted", properties).await.await.unwrap();
    to.start();
    to.holds("out", 1).await;
    let (_connection, channel) = to.channel().await;
    let got = channel.get("out").await.unwrap();
    let (id, app) = (got.properties.message_id().clone(), got.properties.app_id().clone());
    assert_eq!((&got.data[..], id, app), (&b"wanted"[..], Some("m1".into()), Some("moved".into())));
    assert!(got.properties.headers().as_ref().unwrap().contains_key("x-shovelled"));
    printed(&mut to.cli(&["links", "delete", "shovel", "s"]));
    eventually("its queue to go", async || (from.fetch("queues").await == json!([])).then_some(())).await;
}

#[tokio::test]
async fn a_change_keeps_what_it_has_collected_and_a_missing_queue_loses_nothing() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    let from = |key: &str| json!({ "src-uri": "amqp://", "src-exchange": "amq.direct", "src-exchange-key": key, "dest-uri": "amqp://", "dest-exchange": "", "dest-exchange-key": "out", "reconnect-delay": 1 });
    node.set_link("shovel", "s", from("old")).await;
    node.running("s").await;
    channel.send("amq.direct", "old", "before").await.await.unwrap();
    node.link_when("s", |link| link["last_error"].as_str().is_some_and(|it| it.contains("no queue 'out'"))).await;
    node.set_link("shovel", "s", from("new")).await;
    let keys =
        async || super::super::column(&node.fetch("exchanges/%2F/amq.direct/bindings/source").await, "routing_key");
    eventually("the new binding alone", async || (keys().await == json!(["new"])).then_some(())).await;
    channel.send("amq.direct", "new", "after").await.await.unwrap();
    channel.declare("out").await;
    node.holds("out", 2).await;
    assert_eq!(channel.drain("out").await, ["before", "after"]);
}

#[tokio::test]
async fn a_uri_without_a_virtual_host_leads_where_rabbitmqs_would_unless_the_first_release_wrote_it() {
    let [node, upstream] = two_nodes().await;
    let parameter = |component, vhost, value: Value| json!({ "component": component, "vhost": vhost, "name": vhost, "value": value });
    for (vhost, product) in [("new", "RabbitMQ"), ("old", "Lockstep")] {
        upstream.call("PUT", &format!("vhosts/{vhost}"), Value::Null).await;
        let file = json!({
            "product_name": product, "product_version": "0.1.0", "vhosts": [{ "name": vhost }],
            "parameters": [
                parameter("shovel", vhost, between("amqp://", "amqp://", json!({ "src-queue": format!("shovelled-{vhost}") }))),
                parameter("federation-upstream", vhost, json!({ "uri": upstream.uri() })),
            ],
            "policies": [{ "vhost": vhost, "name": "p", "pattern": "^federated", "definition": { "federation-upstream": vhost } }],
            "queues": [{ "vhost": vhost, "name": format!("federated-{vhost}") }],
        });
        node.call("POST", "definitions", file).await;
    }
    for (broker, path) in [
        (&node, "%2F/shovelled-new"),
        (&node, "old/shovelled-old"),
        (&upstream, "new/federated-new"),
        (&upstream, "%2F/federated-old"),
    ] {
        let look = async || broker.http_get(&format!("/api/queues/{path}"), crate::process::GUEST).await;
        eventually(path, async || look().await.filter(|(status, _)| *status == 200)).await;
    }
}

#[tokio::test]
async fn what_it_brings_enters_an_exchanges_history_and_is_retained_if_it_asks() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    node.call("PUT", "exchanges/%2F/history", json!({ "type": "x-recent-history" })).await;
    node.call("POST", "bindings/%2F/e/amq.topic/e/history", json!({ "routing_key": "#" })).await;
    for queue in ["in", "early", "late"] {
        channel.declare(queue).await;
    }
    node.call("POST", "bindings/%2F/e/history/q/early", json!({})).await;
    let properties = json!({ "headers": { "x-mqtt-retain": true } });
    let message =
        json!({ "routing_key": "in", "properties": properties, "payload": "kept", "payload_encoding": "string" });
    node.call("POST", "exchanges/%2F/amq.default/publish", message).await;
    let shovel =
        json!({ "src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-exchange": "amq.topic" });
    node.set_link("shovel", "s", shovel).await;
    node.holds("early", 1).await;
    node.call("POST", "bindings/%2F/e/history/q/late", json!({})).await;
    node.holds("late", 1).await;
    assert_eq!(node.fetch("mqtt/retained").await[0]["name"], "in");
}
