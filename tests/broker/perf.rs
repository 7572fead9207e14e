//! `lockstep perf`.

use crate::client::Shorthand;
use crate::process::{Node, lockstep};
use crate::start_up::complaint;
use serde_json::Value;
use std::process::Stdio;

fn perf(node: &Node, flags: &str) -> String {
    let uri = format!("amqp://gu%65st:guest@{}/%2f", node.amqp);
    let output = lockstep().args(["perf", "--uri", &uri]).args(flags.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn its_counts_are_what_the_broker_saw() {
    let node = Node::alone();
    let (_connection, channel) = node.channel().await;
    let totals = |flags| serde_json::from_str::<Value>(&perf(&node, flags)).unwrap();

    let both = totals("-x 2 -y 3 -u both -s 200000 -c 5 -q 2 -C 20 --quorum-queue --json");
    assert!(["sent", "confirmed", "received"].iter().all(|count| both[count] == 40), "{both}");
    assert!(both["delivery_ms"]["p50"].as_f64() > Some(0.0) && both["confirm_ms"]["p99.9"].as_f64() > Some(0.0));
    assert_eq!(channel.count("both").await.unwrap(), 0);

    assert_eq!(totals("-y 0 -u kept -C 500 --json")["sent"], 500);
    assert_eq!(channel.count("kept").await.unwrap(), 500);
    let drained = totals("-x 0 -u kept -p -D 500 --json");
    assert!(drained["received"] == 500 && drained["delivery_ms"].is_null(), "{drained}");

    let lines = perf(&node, "--rate 20 -C 30");
    assert!(lines.lines().count() >= 2 && lines.lines().last().unwrap().starts_with("in all: sent"), "{lines}");
}

#[tokio::test]
async fn it_gives_its_totals_when_the_broker_dies() {
    let mut node = Node::alone();
    node.logs("serving clients").await;
    let mut command = lockstep();
    command.args(["perf", "--uri", &format!("amqp://{}", node.amqp), "-y0", "-u", "q", "-r", "50", "--json"]);
    let running = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    node.queue_when("q", |queue| queue["messages"].as_u64() > Some(2)).await;
    node.kill();
    let output = running.wait_with_output().unwrap();
    assert!(!output.status.success());
    assert!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["sent"].as_u64() > Some(2));
}

#[tokio::test]
async fn a_wrong_uri_is_refused_without_its_password() {
    let node = Node::alone();
    node.logs("serving clients").await;
    for (uri, expected) in [
        (format!("amqp://guest:hunter2@{}", node.amqp), "403 ACCESS_REFUSED"),
        (format!("amqps://guest:hunter2@{}", node.amqp), "TLS failed"),
        (format!("amqp://guest:12/hunter2@{}", node.amqp), "percent-encoded"),
    ] {
        let text = complaint(lockstep().args(["perf", "--uri", &uri]));
        assert!(text.contains(expected) && !text.contains("hunter2"), "{text}");
    }
}
