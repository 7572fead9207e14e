use super::super::{ADMIN, basic};
use super::{Bystander, capped_node};
use crate::eventually;
use crate::process::Node;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

const TEN_YEARS: usize = 315_360_000_000;

/// A request, its largest size, a word of the refusal, and its body for a size.
type Case = (&'static str, usize, &'static str, fn(usize) -> Value);

fn text(bytes: usize) -> String {
    "x".repeat(bytes)
}

/// As AMQP encodes it, it has this size.
fn table(bytes: usize) -> Value {
    json!({ "k": text(bytes - 7) })
}

fn shovel(key: &str, value: Value) -> Value {
    let mut shovel = json!({ "src-uri": "amqp://", "src-queue": "a", "dest-uri": "amqp://", "dest-queue": "b" });
    shovel[key] = value;
    json!({ "value": shovel })
}

fn argon2(kib: usize, passes: usize) -> Value {
    let hash = format!("$argon2id$v=19$m={kib},t={passes},p=1$c2FsdHNhbHQ${}", "A".repeat(43));
    json!({ "password_hash": BASE64_STANDARD.encode(hash), "hashing_algorithm": "lockstep_password_hashing_argon2" })
}

#[tokio::test]
async fn each_field_is_taken_at_its_limit_and_refused_just_and_far_above() {
    let node = capped_node().await;
    let bystander = Bystander::at(&node).await;
    node.call("PUT", "exchanges/%2F/hash", json!({ "type": "x-consistent-hash" })).await;
    node.call("PUT", "queues/%2F/q", Value::Null).await;
    let cases: [Case; _] = [
        ("PUT users/a", 4096, "4096", |size| json!({ "password": text(size) })),
        ("PUT users/a", 32, "32", |size| json!({ "tags": vec!["t"; size] })),
        ("PUT users/a", 255, "255", |size| json!({ "tags": [text(size)] })),
        ("PUT users/a", 256 << 10, "262144", |size| argon2(size, 1)),
        ("PUT users/a", 16, "16 passes", |size| argon2(1024, size)),
        ("PUT permissions/%2F/a", 4096, "4096", |size| json!({ "configure": text(size), "write": "", "read": "" })),
        ("PUT policies/%2F/p", 4096, "4096", |size| json!({ "pattern": text(size), "definition": { "expires": 1 } })),
        ("PUT vhosts/v", 4096, "4096", |size| json!({ "description": text(size) })),
        ("PUT vhosts/v", 15, "15", |size| json!({ "replicas": size })),
        ("PUT global-parameters/g", 127 << 10, "130048", |size| json!({ "value": text(size - 2) })),
        ("PUT queues/%2F/wide", 127 << 10, "130048", |size| json!({ "arguments": table(size) })),
        ("PUT queues/%2F/ttl", TEN_YEARS, "x-message-ttl", |size| json!({ "arguments": { "x-message-ttl": size } })),
        ("PUT queues/%2F/ranks", 255, "x-max-priority", |size| json!({ "arguments": { "x-max-priority": size } })),
        (
            "PUT queues/%2F/ids",
            100_000_000,
            "max-ids",
            |size| json!({ "arguments": { "x-deduplication-max-ids": size } }),
        ),
        ("POST bindings/%2F/e/hash/q/q", 1_000_000, "1000000", |size| json!({ "routing_key": size.to_string() })),
        ("POST bindings/%2F/e/amq.direct/q/q", 255, "255", |size| json!({ "routing_key": text(size) })),
        ("PUT parameters/shovel/%2F/s", 32, "32", |size| shovel("src-uri", json!(vec!["amqp://"; size]))),
        ("PUT parameters/shovel/%2F/s", 16 << 10, "16384", |size| shovel("src-queue-args", table(size))),
        ("PUT parameters/shovel/%2F/s", 65_535, "65535", |size| shovel("src-prefetch-count", json!(size))),
        (
            "PUT parameters/federation-upstream/%2F/u",
            100,
            "100",
            |size| json!({ "value": { "uri": "amqp://", "max-hops": size } }),
        ),
        (
            "PUT parameters/federation-upstream-set/%2F/s",
            256,
            "256",
            |size| json!({ "value": vec![json!({ "upstream": "u" }); size] }),
        ),
    ];
    for (request, limit, word, body) in cases {
        let (method, path) = request.split_once(' ').unwrap();
        node.call(method, path, body(limit)).await;
        for size in [limit + 1, limit * 7] {
            let (status, answer) = node.call_as(ADMIN, method, path, body(size)).await;
            assert!(status == 400 && answer["reason"].as_str().unwrap().contains(word), "{request}, {size}: {answer}");
        }
    }
    bystander.is_unharmed().await;
}

#[tokio::test]
async fn a_request_is_bounded_in_its_head_and_body() {
    let node = capped_node().await;
    let (bystander, login) = (Bystander::at(&node).await, basic(ADMIN));
    for (bytes, expected) in [(63 << 10, 200), (64 << 10, 431), (1 << 20, 431)] {
        let answer = node.request("GET", "/api/whoami", &format!("{login}X-Padding: {}\r\n", text(bytes)), b"").await;
        assert_eq!(answer.unwrap().0, expected);
    }
    let message = r#"{"routing_key":"","properties":{},"payload":"","payload_encoding":"string"}"#;
    for (method, path, limit, json) in [
        ("PUT", "/api/queues/%2F/q", 1 << 20, "{}"),
        ("POST", "/api/exchanges/%2F/amq.direct/publish", 33 << 20, message),
        ("POST", "/api/definitions", 128 << 20, r#"{"queues":[]}"#),
    ] {
        let padded = |bytes: usize| json.to_owned() + &" ".repeat(bytes - json.len());
        let taken = node.request(method, path, &login, padded(limit).as_bytes()).await.unwrap();
        assert!(taken.0 < 300, "{path}: {taken:?}");
        let refused = node.request(method, path, &login, padded(2 * limit).as_bytes()).await.unwrap();
        assert!(refused.0 == 413 && refused.1.contains(&limit.to_string()), "{path}: {refused:?}");
    }
    bystander.is_unharmed().await;
}

#[tokio::test]
async fn one_request_reads_or_changes_a_thousand_messages() {
    use crate::client::{Shorthand, numbered};
    let node = capped_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    channel.fill("q", numbered(0..2100)).await;
    let ids = super::super::column(&node.fetch("queues/%2F/q/messages?count=1000").await, "id");
    for (method, path, body) in [
        ("GET", "queues/%2F/q/messages?count=1000000", Value::Null),
        ("POST", "queues/%2F/q/messages/delete", json!({ "ids": vec![&ids[0]; 50_000] })),
    ] {
        let (status, answer) = node.call_as(ADMIN, method, path, body).await;
        assert!(status == 400 && answer["reason"].as_str().unwrap().contains("1000"), "{answer}");
    }
    node.call("POST", "queues/%2F/q/messages/delete", json!({ "ids": ids })).await;
    let get = json!({ "count": 1_000_000, "ackmode": "ack_requeue_false", "encoding": "auto" });
    assert_eq!(node.call("POST", "queues/%2F/q/get", get).await.as_array().unwrap().len(), 1000);
    node.holds("q", 100).await;
}

#[tokio::test]
async fn a_queue_has_sixteen_mirrors() {
    let node = capped_node().await;
    node.call("PUT", "queues/%2F/q", json!({ "durable": true })).await;
    for number in 0..40 {
        let value = json!({ "src-uri": "amqp://", "src-queue": "q", "dest-queue": format!("copy{number}") });
        node.call("PUT", &format!("parameters/mirror/%2F/m{number}"), json!({ "value": value })).await;
    }
    eventually("each to run or be refused", async || {
        let links = node.fetch("links").await;
        let count = |is: fn(&Value) -> bool| links.as_array().unwrap().iter().filter(|link| is(link)).count();
        let is_refused = |link: &Value| link["last_error"].to_string().contains("limit of 16 mirrors");
        ((count(|link| link["state"] == "running"), count(is_refused)) == (16, 24)).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "it opens a thousand groups"]
async fn a_cluster_has_a_thousand_virtual_hosts() {
    let mut node = Node::new("solo");
    node.caps = &["-d 2097152", "-n 16384"];
    node.start();
    let bystander = Bystander::at(node.ready().await).await;
    let file = |count| json!({ "vhosts": Vec::from_iter((0..count).map(|it| json!({ "name": format!("v{it}") }))) });
    let (status, answer) = node.call_as(ADMIN, "POST", "definitions", file(100_000)).await;
    assert!(status == 400 && answer.to_string().contains("1000 virtual hosts"), "{answer}");
    node.call("POST", "definitions", file(999)).await;
    node.ready().await.call("PUT", "queues/v998/q", Value::Null).await;
    assert_eq!(node.call_as(ADMIN, "PUT", "vhosts/another", Value::Null).await.0, 400);
    bystander.is_unharmed().await;
}
