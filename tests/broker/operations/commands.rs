//! The commands that work on a running cluster.

use super::{column, printed, ready_cluster, ready_node};
use crate::eventually;
use crate::process::{free_address, lockstep};
use crate::start_up::complaint;
use serde_json::{Value, json};

#[tokio::test]
async fn an_operator_sets_up_a_shop_and_passes_messages_through_it() {
    let (node, password) = (ready_node().await, tempfile::NamedTempFile::new().unwrap());
    let run = |line: &str| printed(node.cli(&Vec::from_iter(line.split(' '))).env("LOCKSTEP_VHOST", "shop"));
    std::fs::write(&password, "p@ss/word\n").unwrap();
    printed(node.cli(&["users", "add", "ann", "--tags", "management"]).stdin(password.reopen().unwrap()));
    for line in [
        "vhosts add shop",
        "users grant ann --configure ^$ --write .* --read .*",
        "queues declare orders --arg x-max-length=2",
        "exchanges declare events --type topic",
        "exchanges bind events orders order.*",
        "policies set ttl ^orders$ {\"message-ttl\":600000} --apply-to queues",
        "publish order.new dropped --exchange events",
        "publish orders first --header n=1 --property message-id=007",
        "publish orders second",
    ] {
        run(line);
    }
    // What is left out neither widens a right nor takes one away.
    for (line, lacking) in [("users grant ann --read ^a", "--write"), ("users tags ann", "<TAGS>")] {
        let output = node.cli(&Vec::from_iter(line.split(' '))).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(lacking), "{output:?}");
    }
    let listed = run("queues");
    assert_eq!(
        Vec::from_iter(listed.lines().nth(1).unwrap().split_whitespace())[..5],
        ["shop", "orders", "classic", "2", "0"]
    );
    let peeked: Value = serde_json::from_str(&run("--json consume orders --requeue -n 1")).unwrap();
    assert_eq!(peeked["properties"], json!({ "delivery_mode": 2, "message_id": "007", "headers": { "n": 1 } }));

    let url = format!("http://ann:p%40ss%2Fword@{}", node.http);
    let as_ann =
        |line: &str| node.cli(&Vec::from_iter(["--url", &url, "--vhost=shop"].into_iter().chain(line.split(' '))));
    assert_eq!(printed(&mut as_ann("consume orders")), "first\nsecond\n");
    assert!(complaint(&mut as_ann("queues delete orders")).contains("configure access to queue 'orders'"));
    assert!(complaint(&mut as_ann("users")).contains("needs the tag 'administrator'"));

    run("exchanges unbind events orders order.*");
    assert!(complaint(&mut as_ann("publish order.new m --exchange events")).contains("no queue took"));
    run("publish orders m");
    run("purge orders");
    assert_eq!(column(&serde_json::from_str(&run("queues list ord --json")).unwrap(), "messages"), json!([0]));
    assert!(run("policies set old . {\"ha-mode\":\"all\"}").contains("no effect: ha-mode"));
    assert!(run("status").contains("Alarms: none"));
}

#[tokio::test]
async fn a_name_cannot_command_the_terminal_and_a_password_is_never_repeated() {
    let node = ready_node().await;
    node.call("PUT", "queues/%2F/%1B%5B2J", Value::Null).await;
    assert!(printed(&mut node.cli(&["queues"])).contains(r"\u{1b}[2J"));
    for (url, cause) in [
        (format!("http://guest:31337@{}", node.http), "the user name or password is wrong"),
        (format!("http://guest:31337@{}", free_address()), "cannot connect"),
        (format!("http://guest:31337/x@{}", node.http), "percent-encoded"),
    ] {
        let text = complaint(lockstep().env("LOCKSTEP_URL", &url).arg("status"));
        assert!(text.contains(cause) && !text.contains("31337"), "{text}");
        assert!(!printed(lockstep().env("LOCKSTEP_URL", &url).args(["status", "--help"])).contains("31337"));
    }
    assert!(printed(lockstep().args(["completions", "bash"])).contains("quorum-status"));
}

#[tokio::test]
async fn quorum_status_shows_each_replica_and_says_whether_they_agree() {
    let [asked, _second, mut third] = ready_cluster().await;
    asked.call("PUT", "queues/%2F/q", Value::Null).await;
    let says = async |words: &str| printed(&mut asked.cli(&["quorum-status", "q"])).contains(words).then_some(());
    eventually("agreement", async || says("All replicas agree").await).await;
    let rows: Value = serde_json::from_str(&printed(&mut asked.cli(&["quorum-status", "q", "--json"]))).unwrap();
    let keys = "commit_index digest last_applied last_index last_term last_written machine_version membership node role snapshot_index term";
    assert!(rows[0].as_object().unwrap().keys().eq(keys.split(' ')));
    assert_eq!(column(&rows, "node"), json!(["n1", "n2", "n3"]));
    assert!(
        rows.as_array().unwrap().iter().all(|row| row["digest"].is_string() && row["last_applied"].as_u64() > Some(1))
    );
    third.kill();
    eventually("the absence", async || says("Not answering: n3").await).await;
    assert!(complaint(&mut asked.cli(&["quorum-status", "other"])).contains("no queue 'other'"));
}

#[tokio::test]
async fn consume_removes_only_what_it_has_written_out() {
    let node = ready_node().await;
    node.call("PUT", "queues/%2F/q", json!({ "arguments": { "x-delivery-limit": 0 } })).await;
    printed(&mut node.cli(&["publish", "q", "precious"]));
    let output = node.cli(&["consume", "q"]).stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
    assert!(!output.status.success());
    assert_eq!(printed(&mut node.cli(&["consume", "q"])), "precious\n");
    node.holds("q", 0).await;
}

#[tokio::test]
async fn a_policy_with_a_key_that_nobody_has_is_refused_with_the_nearest() {
    let node = ready_node().await;
    for key in ["dead-letter-exchnage", "x-dead-letter-exchange"] {
        let policy = json!({ "vhost": "/", "name": "p", "pattern": "", "definition": { key: "dead" } });
        for (method, path, body) in
            [("PUT", "policies/%2F/p", policy.clone()), ("POST", "definitions", json!({ "policies": [policy] }))]
        {
            let (status, answer) = node.call_as(super::ADMIN, method, path, body).await;
            assert!(status == 400 && answer.to_string().contains("did you mean 'dead-letter-exchange'?"), "{answer}");
        }
    }
    assert_eq!(node.fetch("policies").await, json!([]));
}

#[tokio::test]
async fn a_hangup_does_not_stop_a_node() {
    let node = ready_node().await;
    node.signal("HUP");
    node.logs("SIGHUP").await;
    node.connect().await;
}

#[tokio::test]
async fn a_plain_listener_is_turned_off() {
    let mut node = crate::process::Node::new("solo");
    node.amqp = "off".into();
    node.start();
    node.ready().await.run(&["queues", "declare", "q"]).await;
    assert_eq!(column(&node.fetch("overview").await["listeners"], "protocol"), json!(["http"]));
}
