//! Importing and exporting definitions.

use super::{ADMIN, basic, column, printed, ready_cluster, ready_node, variants};
use crate::client::{Shorthand, table};
use crate::process::Node;
use crate::start_up::complaint;
use lapin::types::AMQPValue;
use serde_json::{Value, json};

/// One set-up, as two versions of RabbitMQ exported it. Its users' passwords are their names.
const EXPORTS: [&str; 2] = [include_str!("exported-3.13.json"), include_str!("exported-4.2.json")];

async fn assert_imported(node: &Node) {
    let connection =
        lapin::Connection::connect(&format!("amqp://ann:ann@{}/shop", node.amqp), Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    channel.send("events", "order.new", "m").await.await.unwrap();
    assert_eq!(channel.drain("orders").await, ["m"]);
    let queue = node.fetch("queues/shop/orders").await;
    assert_eq!(queue["type"], "quorum");
    assert_eq!(node.fetch("queues/shop/history").await["type"], "stream");
    assert_eq!(queue["effective_policy_definition"], json!({ "max-length": 50, "message-ttl": 600_000 }));
    assert_eq!(node.fetch("vhost-limits").await, json!([{ "vhost": "shop", "value": { "max-queues": 9 } }]));
    assert_eq!(node.fetch("users/ann").await["limits"], json!({ "max-channels": 5 }));
    assert_eq!(node.fetch("vhosts/shop").await["default_queue_type"], "quorum");
    assert_eq!(column(&node.fetch("topic-permissions").await, "write"), json!(["^order"]));
}

#[tokio::test]
async fn rabbitmqs_exports_import_whole() {
    for export in EXPORTS {
        let (nodes, file) = (ready_cluster().await, tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, export).unwrap();
        let report = printed(nodes[0].cli(&["definitions", "import"]).arg(file.path()));
        assert_eq!(report.lines().count(), 1, "{report}");
        assert_imported(&nodes[1]).await;
    }
}

/// Its definitions, but for the user as whom its shovel acts. One that a node is started with has none.
async fn imported_by_guest(node: &Node) -> Value {
    let mut definitions = node.fetch("definitions").await;
    assert_eq!(definitions["parameters"][0].as_object_mut().unwrap().remove("user"), Some(json!("guest")));
    definitions
}

#[tokio::test]
async fn a_file_gives_the_same_result_however_it_was_saved_or_sent() {
    let mut results = Vec::new();
    for bytes in variants(EXPORTS[1]) {
        let (mut node, file) = (Node::new("solo"), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, &bytes).unwrap();
        node.flags = vec!["--definitions".into(), file.path().to_str().unwrap().into()];
        node.start();
        // A client that comes at once finds it all in place.
        assert_eq!(node.connect_to("shop").await.create_channel().await.unwrap().count("orders").await.unwrap(), 0);
        results.push(node.fetch("definitions").await);

        let head =
            b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"d\"\r\nContent-Type: text/plain\r\n\r\n";
        let (node, form) = (ready_node().await, [head, &bytes[..], b"\r\n--b--\r\n"].concat());
        node.request(
            "POST",
            "/api/definitions",
            &(basic(ADMIN) + "Content-Type: multipart/form-data; boundary=b\r\n"),
            &form,
        )
        .await;
        results.push(imported_by_guest(&node).await);
    }
    let node = ready_node().await;
    node.call("POST", "definitions", results[0].clone()).await;
    assert_imported(&node).await;
    results.push(imported_by_guest(&node).await);
    results.iter().for_each(|result| assert_eq!(*result, results[0]));
}

#[tokio::test]
async fn an_invalid_file_changes_nothing() {
    let mut node = ready_node().await;
    let before = node.fetch("definitions").await;
    let binding = json!({ "vhost": "shop", "source": "amq.headers", "destination": "orders", "destination_type": "queue", "arguments": { "x-match": 1 } });
    for (section, item, cause) in [
        ("bindings", binding, "x-match"),
        ("queues", json!({ "vhost": "shop", "name": "q", "arguments": { "x-message-ttl": -1 } }), "x-message-ttl"),
        ("queues", json!({ "vhost": "elsewhere", "name": "q" }), "no vhost 'elsewhere'"),
        ("exchanges", json!({ "vhost": "shop", "name": "x", "type": "topik" }), "unknown exchange type"),
        ("policies", json!({ "vhost": "shop", "name": "p", "pattern": "(", "definition": {} }), "its pattern"),
        ("permissions", json!({ "vhost": "shop", "user": "nobody" }), "no user 'nobody'"),
        ("users", json!({ "name": "bob", "password_hash": "!" }), "not base64"),
    ] {
        let mut file: Value = serde_json::from_str(EXPORTS[1]).unwrap();
        let place = format!("{section}[{}]", file[section].as_array().unwrap().len());
        file[section].as_array_mut().unwrap().push(item);
        let (status, answer) = node.call_as(ADMIN, "POST", "definitions", file).await;
        let reason = answer["reason"].as_str().unwrap();
        assert!(status == 400 && reason.starts_with(&place) && reason.contains(cause), "{reason}");
    }
    assert_eq!(node.fetch("definitions").await, before);

    node.kill();
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, cause) in [
        ("{\n\u{a0}\"queues\": []}", "line 2 column 1; the line has an unusual space"),
        ("{}", "not a definitions file"),
    ] {
        std::fs::write(&file, text).unwrap();
        assert!(complaint(node.command().args(["--log=error", "--definitions"]).arg(file.path())).contains(cause));
    }
}

#[tokio::test]
async fn one_virtual_host_is_copied_into_another_and_what_exists_there_stays() {
    let node = ready_node().await;
    node.call("POST", "definitions", serde_json::from_str(EXPORTS[1]).unwrap()).await;
    node.call("PUT", "queues/%2F/orders", json!({ "durable": true })).await;
    let report = node.call("POST", "definitions/%2F", node.fetch("definitions/shop").await).await.to_string();
    assert!(report.contains("queue 'orders' in vhost '/': it exists, and stays as it is"), "{report}");
    assert_eq!(column(&node.fetch("queues/%2F/orders/bindings").await, "source"), json!(["", "events"]));
    assert_eq!(node.fetch("queues/%2F/orders").await["type"], "classic");
}

#[tokio::test]
async fn the_forms_of_rabbitmqctl_and_of_hand_written_files_are_understood() {
    let node = ready_node().await;
    let policy = json!({ "pattern": "", "definition": [["max-length", 5]], "apply-to": "queues" });
    let file = json!({
        "vhosts": [{ "name": "/", "limits": [["max-queues", 7]] }],
        "parameters": [{ "vhost": "/", "component": "operator_policy", "name": "cap", "value": policy }],
        "queues": [{ "vhost": "/", "name": "q" }],
        "bindings": [{ "vhost": "/", "source": "amq.topic", "destination": "amq.gen-a", "destination_type": "queue" }],
    });
    assert!(node.call("POST", "definitions", file).await.to_string().contains("there is no 'amq.gen-a'"));
    let queue = node.fetch("queues/%2F/q?columns=durable,effective_policy_definition,policy").await;
    assert_eq!(queue, json!({ "durable": true, "effective_policy_definition": { "max-length": 5 } }));
    assert_eq!(node.fetch("vhost-limits").await[0]["value"], json!({ "max-queues": 7 }));
    let whole = serde_json::from_str(EXPORTS[1]).unwrap();
    assert_eq!(node.call_as(ADMIN, "POST", "definitions/%2F", whole).await.0, 400);
}

#[tokio::test]
async fn a_dry_run_lists_the_changes_and_pruning_spares_whatever_holds_messages() {
    let (node, file) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let (_connection, channel) = node.channel().await;
    node.run(&["exchanges", "declare", "feed", "--type", "fanout"]).await;
    node.run(&["exchanges", "declare", "unused"]).await;
    node.run(&["policies", "set", "cap", "^wanted$", r#"{"max-length": 5}"#]).await;
    node.add_user("ann", "").await;
    for queue in ["wanted", "empty", "full"] {
        channel.declare_with(queue, Default::default()).await.unwrap();
    }
    channel.bind("full", "feed", "").await;
    channel.fill("full", ["precious"]).await;
    let wanted = json!({
        "queues": [{ "vhost": "/", "name": "wanted", "durable": true }, { "vhost": "/", "name": "new", "durable": true }],
        "policies": [{ "vhost": "/", "name": "cap", "pattern": "^wanted$", "definition": { "max-length": 9 } }],
        "exchanges": [], "bindings": [],
    });
    std::fs::write(&file, wanted.to_string()).unwrap();
    let import = async |flags: &[&str]| {
        let arguments = [&["definitions", "import", file.path().to_str().unwrap()], flags].concat();
        let line = |it: &Value| format!("{} {}", it["action"].as_str().unwrap(), it["name"].as_str().unwrap());
        let mut lines =
            Vec::from_iter(node.run_for_json(&arguments).await["changes"].as_array().unwrap().iter().map(line));
        lines.sort();
        lines.join(", ")
    };
    let (before, kept) = (node.fetch("definitions").await, "keep feed, keep feed to full by '', keep full");
    let all = format!("add new, change cap, delete empty, delete unused, {kept}");
    assert_eq!(import(&["--dry-run"]).await, "add new, change cap");
    assert_eq!(import(&["--dry-run", "--prune"]).await, all);
    assert_eq!(node.fetch("definitions").await, before);
    assert_eq!(import(&["--prune"]).await, all);
    assert_eq!(import(&["--prune"]).await, kept);
    assert_eq!(column(&node.fetch("queues?sort=name").await, "name"), json!(["full", "new", "wanted"]));
    assert_eq!(column(&node.fetch("users").await, "name"), json!(["ann", "guest"]));
    assert_eq!(channel.drain("full").await, ["precious"]);
}

#[tokio::test]
async fn pruning_spares_the_way_of_delayed_messages_and_of_a_kept_queues_dead_letters() {
    let node = ready_node().await;
    for line in [
        "exchanges declare later --type x-delayed-message --arg x-delayed-type=fanout",
        "queues declare due",
        "queues declare dead",
        "queues declare full --arg x-dead-letter-exchange=amq.fanout",
        "exchanges bind later due key",
        "exchanges bind amq.fanout dead key",
        "publish full precious",
    ] {
        node.run(&Vec::from_iter(line.split(' '))).await;
    }
    let delayed = json!({ "routing_key": "", "payload": "", "properties": { "headers": { "x-delay": 600_000 } } });
    node.call("POST", "exchanges/%2F/later/publish", delayed).await;
    let nothing = json!({ "queues": [], "exchanges": [], "bindings": [] });
    let answer = node.call("POST", "definitions?prune=true", nothing).await;
    assert_eq!(column(&answer["changes"], "action"), json!(vec!["keep"; 6]));
}

#[tokio::test]
async fn pruning_spares_a_kept_queues_policies_a_stream_that_is_read_and_a_protected_virtual_host() {
    let node = ready_node().await;
    let policy = json!({ "pattern": "^full$", "definition": { "max-length": 5 } });
    for path in ["policies/%2F/p", "operator-policies/%2F/o", "vhosts/safe", "queues/%2F/full", "queues/safe/q"] {
        node.call("PUT", path, policy.clone()).await;
    }
    node.call("POST", "vhosts/safe/deletion/protection", Value::Null).await;
    node.run(&["publish", "full", "precious"]).await;
    let (_connection, channel) = node.channel().await;
    super::streams::declare_stream(&channel, "stream", []).await;
    channel.basic_qos(1, Default::default()).await.unwrap();
    let _reader = channel.subscribe("stream").await;
    node.queue_when("stream", |stream| stream["consumers"] == 1).await;
    let nothing = json!({ "vhosts": [{ "name": "/" }], "queues": [], "policies": [], "parameters": [] });
    let answer = node.call("POST", "definitions?prune=true", nothing).await;
    assert_eq!(column(&answer["changes"], "action"), json!(vec!["keep"; 6]), "{answer}");
}

#[tokio::test]
async fn pruning_spares_the_policy_of_an_empty_queue_that_has_a_consumer() {
    let node = ready_node().await;
    node.call("PUT", "policies/%2F/p", json!({ "pattern": "^q$", "definition": { "max-length": 5 } })).await;
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    let _consumer = channel.subscribe("q").await;
    let answer = node.call("POST", "definitions?prune=true", json!({ "queues": [], "policies": [] })).await;
    assert_eq!(column(&answer["changes"], "action"), json!(["keep", "keep"]), "{answer}");
}

#[tokio::test]
async fn pruning_says_that_ones_own_permissions_go_with_their_virtual_host() {
    let node = ready_node().await;
    node.run(&["vhosts", "add", "surplus"]).await;
    let file = json!({ "vhosts": [{ "name": "/" }], "permissions": [] });
    let changes = &node.call("POST", "definitions?prune=true", file).await["changes"];
    assert_eq!(column(changes, "vhost"), json!(["/", "surplus", null]));
    assert_eq!(column(changes, "action"), json!(["keep", "delete", "delete"]));
    assert_eq!(column(&node.fetch("permissions").await, "vhost"), json!(["/"]));
}

#[tokio::test]
async fn a_binding_with_a_number_of_any_width_is_imported_once_and_is_pruned() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    let arguments = table([("version", AMQPValue::ShortInt(2))]);
    channel.queue_bind("q".into(), "amq.headers".into(), "".into(), Default::default(), arguments).await.unwrap();
    for (path, file, count) in
        [("definitions", node.fetch("definitions").await, 1), ("definitions?prune=true", json!({ "bindings": [] }), 0)]
    {
        node.call("POST", path, file).await;
        assert_eq!(node.fetch("exchanges/%2F/amq.headers/bindings/source").await.as_array().unwrap().len(), count);
    }
}

#[tokio::test]
async fn nothing_that_may_be_meant_as_a_dry_run_imports() {
    let node = ready_node().await;
    for (query, status) in
        [("dry_run=1", 200), ("dry_run=True", 200), ("dry_run", 400), ("dry-run=true", 400), ("dry_run=yes", 400)]
    {
        let file = json!({ "queues": [{ "vhost": "/", "name": "q" }] });
        assert_eq!(node.call_as(ADMIN, "POST", &format!("definitions?{query}"), file).await.0, status, "{query}");
    }
    assert_eq!(node.fetch("queues").await, json!([]));
}

#[tokio::test]
async fn an_imported_exchange_of_each_built_in_type_routes() {
    let node = ready_node().await;
    let (_connection, channel) = node.channel().await;
    channel.declare("q").await;
    for kind in ["x-consistent-hash", "x-modulus-hash", "x-random", "x-recent-history"] {
        node.call("POST", "definitions/%2F", json!({ "exchanges": [{ "name": kind, "type": kind }] })).await;
        channel.bind("q", kind, "1").await;
        channel.send(kind, "key", kind).await.await.unwrap();
        assert_eq!(channel.drain("q").await, [kind]);
    }
}
