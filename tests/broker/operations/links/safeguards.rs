//! What is refused when a link is set, whose rights it has, and what is kept secret.

use super::super::{ADMIN, basic, printed, ready_node};
use super::two_nodes;
use crate::client::Shorthand;
use serde_json::{Value, json};

#[tokio::test]
async fn a_bad_uri_or_key_is_refused_with_its_cause_and_without_its_password() {
    let node = ready_node().await;
    let shovel = |key: &str, value: Value| {
        let mut shovel = json!({ "src-uri": "amqp://", "src-queue": "a", "dest-uri": "amqp://", "dest-queue": "b" });
        shovel[key] = value;
        ("shovel", shovel)
    };
    for ((component, value), cause) in [
        (shovel("src-uri", json!("http://u:hunter2@host")), "'src-uri': a URI has to begin with amqp://"),
        (shovel("src-uri", json!("amqp://u:hunter2@host:99999")), "a URI has the form"),
        (shovel("src-uri", json!("amqp://u:hunter2/x@host")), "percent-encoded"),
        (shovel("src-uri", json!("amqp://u:1?hunter2@host")), "its options are"),
        (shovel("dest-uri", json!(["amqp://", 7])), "'dest-uri' has to be a URI, or a list"),
        (shovel("dest-uri", json!([])), "'dest-uri' has to be"),
        (shovel("dest-uri", Value::Null), "'dest-uri' is missing"),
        (shovel("dest-uri", json!("amqp:///nowhere")), "vhost 'nowhere'"),
        (shovel("dest-uri", json!("amqps://u:hunter2@host?verify=verify_none")), "always verified"),
        (shovel("src-uri", json!("amqp://?hostname=vhost:other")), "leave 'hostname' out"),
        (shovel("src-queu", json!("a")), "did you mean 'src-queue'?"),
        (shovel("dest-queue", json!("a")), "into the same queue"),
        (shovel("src-exchange", json!("x")), "either 'src-queue' or 'src-exchange'"),
        (shovel("dest-exchange", json!("x")), "not both"),
        (shovel("src-queue", json!("q".repeat(256))), "up to 255 bytes"),
        (shovel("src-prefetch-count", json!(-1)), "'src-prefetch-count' has to be a whole number"),
        (shovel("src-delete-after", json!("soon")), "never, queue-length or a number"),
        (shovel("ack-mode", json!("sometimes")), "one of on-confirm"),
        (shovel("src-protocol", json!("amqp10")), "give 'src-address'"),
        (shovel("src-consumer-args", json!({ "x-selector": "a =" })), "at position 4"),
        (("shovel", json!("amqp://u:hunter2@host")), "a JSON object"),
        (("mirror", json!({ "src-uri": "amqp://u:hunter2@host" })), "'src-queue' is missing"),
        (("federation-upstream", json!({ "uri": "amqp://host", "max-hops": 0 })), "'max-hops'"),
        (("federation-upstream-set", json!([{ "exchange": "x" }])), "needs an 'upstream'"),
    ] {
        let (status, answer) =
            node.call_as(ADMIN, "PUT", &format!("parameters/{component}/%2F/l"), json!({ "value": value })).await;
        let reason = answer["reason"].as_str().unwrap_or_default();
        assert!(status == 400 && reason.contains(cause) && !reason.contains("hunter2"), "{value}: {status} {answer}");
        let file = json!({ "parameters": [{ "component": component, "vhost": "/", "name": "l", "value": value }] });
        let (status, answer) = node.call_as(ADMIN, "POST", "definitions", file).await;
        let is_kept = ["always verified", "vhost 'nowhere'"].contains(&cause);
        assert_eq!(status == 400, !is_kept, "{value}: {answer}");
    }
}

#[tokio::test]
async fn a_link_can_do_no_more_than_its_author_also_after_an_export() {
    let [node, other] = two_nodes().await;
    let (_connection, channel) = node.channel().await;
    for queue in ["secret", "ann.in"] {
        channel.declare(queue).await;
        channel.fill(queue, ["one"]).await;
    }
    node.call("PUT", "vhosts/closed", Value::Null).await;
    node.add_user("ann", "policymaker").await;
    node.grant("ann", ["^ann", "^ann|amq.default", "^ann"]).await;
    let set = async |component: &str, uri: &str, queue: &str| {
        let mut value = json!({ "src-uri": uri, "src-queue": queue, "dest-queue": "ann.out", "reconnect-delay": 1 });
        value.as_object_mut().unwrap().extend((component == "shovel").then(|| ("dest-uri".into(), "amqp://".into())));
        node.call_as("ann:ann", "PUT", &format!("parameters/{component}/%2F/{component}"), json!({ "value": value }))
            .await
            .0
    };
    let fails_with = async |node: &crate::process::Node, name: &str, cause: &str| {
        node.link_when(name, |it| it["state"] == "failed" && it["last_error"].as_str().unwrap().contains(cause)).await;
    };
    assert_eq!(set("shovel", "amqp:///closed", "q").await, 401);
    assert_eq!(set("shovel", "amqps://localhost?certfile=/etc/node.pem", "q").await, 400);
    set("shovel", &node.uri(), "secret").await;
    fails_with(&node, "shovel", "may be guest").await;
    for component in ["shovel", "mirror"] {
        set(component, "amqp://", "secret").await;
        fails_with(&node, component, "read access to queue 'secret'").await;
    }
    other.call("POST", "definitions", node.fetch("definitions").await).await;
    fails_with(&other, "shovel", "refused for user 'ann'").await;

    node.call("DELETE", "parameters/mirror/%2F/mirror", Value::Null).await;
    set("shovel", "amqp://", "ann.in").await;
    node.holds("ann.out", 1).await;
    node.grant("ann", ["^ann", "^ann|amq.default", ""]).await;
    fails_with(&node, "shovel", "read access to queue 'ann.in'").await;
    node.call("DELETE", "users/ann", Value::Null).await;
    fails_with(&node, "shovel", "user 'ann' is deleted").await;
    assert_eq!(channel.count("secret").await.unwrap(), 1);
}

#[tokio::test]
async fn a_password_is_in_no_log_status_or_header() {
    let [from, to] = two_nodes().await;
    from.call("PUT", "users/link", json!({ "password": "hunter2" })).await;
    from.grant("link", [".*"; 3]).await;
    to.add_user("bob", "policymaker").await;
    to.grant("bob", [""; 3]).await;
    for (name, password) in [("good", "hunter2"), ("bad", "hunter2x")] {
        let uri = format!("amqp://link:{password}@{}", from.amqp);
        let value = json!({ "src-uri": uri, "src-queue": "q", "dest-uri": "amqp://", "dest-queue": "q", "add-forward-headers": true });
        to.set_link("shovel", name, value).await;
    }
    to.link_when("bad", |link| link["last_error"].as_str().is_some_and(|it| it.contains("403"))).await;
    to.running("good").await;
    from.channel().await.1.fill("q", ["one"]).await;
    to.holds("q", 1).await;
    let mut seen = vec![to.log(), from.log(), printed(&mut to.cli(&["links"]))];
    seen.push(
        to.call("POST", "queues/%2F/q/get", json!({ "count": 1, "ackmode": "ack_requeue_true" })).await.to_string(),
    );
    for (login, path) in
        [(ADMIN, "/api/links"), (ADMIN, "/api/shovels"), (ADMIN, "/metrics"), ("bob:bob", "/api/parameters")]
    {
        seen.push(to.request("GET", path, &basic(login), b"").await.unwrap().1);
        assert!(seen.last().unwrap().contains("good"), "{path}");
    }
    assert!(seen.iter().all(|text| !text.contains("hunter2")), "{seen:?}");
}

#[tokio::test]
async fn a_link_that_a_node_was_started_with_may_keep_a_user_id() {
    let (mut node, file) = (crate::process::Node::new("solo"), tempfile::NamedTempFile::new().unwrap());
    let value = json!({ "src-uri": "amqp://", "src-queue": "a", "dest-uri": "amqp://", "dest-queue": "b", "trust-user-id": true });
    let definitions = json!({ "parameters": [{ "component": "shovel", "vhost": "/", "name": "s", "value": value }] });
    std::fs::write(&file, definitions.to_string()).unwrap();
    node.flags = vec![format!("--definitions={}", file.path().display())];
    node.start();
    node.running("s").await;
    let (_connection, channel) = node.channel().await;
    channel.send_with("", "a", "one", lapin::BasicProperties::default().with_user_id("guest".into())).await;
    node.holds("b", 1).await;
    assert_eq!(*channel.get("b").await.unwrap().properties.user_id(), Some("guest".into()));
}

#[tokio::test]
async fn a_set_cannot_point_another_users_upstream_elsewhere() {
    let node = ready_node().await;
    node.add_user("ann", "policymaker").await;
    node.grant("ann", [".*"; 3]).await;
    node.channel().await.1.declare("q").await;
    for name in ["pinned", "plain"] {
        node.set_link("federation-upstream", name, json!({ "uri": "amqp://", "queue": "public" })).await;
    }
    let set = json!({ "value": [{ "upstream": "pinned", "queue": "payroll" }, { "upstream": "plain" }] });
    let policy = json!({ "pattern": "^q$", "definition": { "federation-upstream-set": "s" } });
    for (path, body) in [("parameters/federation-upstream-set/%2F/s", set), ("policies/%2F/p", policy)] {
        assert_eq!(node.call_as("ann:ann", "PUT", path, body).await.0, 201);
    }
    node.running("plain").await;
    let links = node.fetch("links?columns=name,state,src_queue").await;
    let running = json!({ "name": "plain", "state": "running", "src_queue": "public" });
    assert_eq!(links, json!([running, { "name": "pinned", "state": "unused" }]));
}
