//! What slow password hashes cost clients that connect, and the traffic beside them.

use crate::node::Node;
use crate::{Result, perf};
use std::time::Instant;

const CLIENTS: u32 = 5000;
const USERS: u32 = 50;

pub async fn run() -> Result {
    let [node] = Node::cluster().await?;
    for user in 0..=USERS {
        node.send("PUT", &format!("users/u{user}"), r#"{"password":"sesame"}"#)?;
        node.send("PUT", &format!("permissions/%2F/u{user}"), r#"{"configure":".*","write":".*","read":".*"}"#)?;
    }
    let uri_of = |user| node.uri().replace("amqp://", &format!("amqp://u{user}:sesame@"));
    for (who, uris) in [
        ("guest, with a fast hash", node.uri()),
        ("one user", uri_of(0)),
        ("50 users", Vec::from_iter((1..=USERS).map(uri_of)).join(",")),
    ] {
        let (traffic, start) =
            (perf::start(&node.uri(), "--json -u probe -s 1024 -c 1000 -q 1000 -r 1000")?, Instant::now());
        let consumers = perf::start(&uris, &format!("--json -u idle -x 0 -y {CLIENTS}"))?;
        node.queue_when("idle", |queue| queue["consumers"] == CLIENTS).await?;
        let time = start.elapsed();
        traffic.signal("TERM")?;
        // The signal may come between a publish and its confirm.
        let totals: serde_json::Value = serde_json::from_str(&traffic.output()?)?;
        let p99 = &totals["delivery_ms"]["p99"];
        println!("{CLIENTS} clients in turn, as {who}: {time:.2?}; p99 beside them {p99} ms");
        drop(consumers);
        node.queue_when("idle", |queue| queue["consumers"] == 0).await?;
    }
    Ok(())
}
