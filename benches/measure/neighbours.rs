//! What heavy work on one queue does to the latency of another, on three nodes.

use crate::node::Node;
use crate::{Result, eventually, perf};
use serde_json::{Value, json};
use std::path::PathBuf;
use std::time::{Duration, Instant};

pub async fn of_a_backlog() -> Result {
    let nodes = Node::cluster::<3>().await?;
    let [node, ..] = &nodes;
    beside(node, "nothing", async || pause(5).await).await?;
    perf::rate(&node.uri(), "-u backlog -y 0 -s 16 -c 10000 -C 10000000")?;

    let is_checkpoint = |file: &PathBuf| file.extension().is_some_and(|it| it == "checkpoint");
    let checkpoints = || node.files().into_iter().filter(is_checkpoint).collect::<Vec<_>>();
    beside(node, "a checkpoint of 10M messages", async || {
        let old = checkpoints();
        eventually("a checkpoint", async || checkpoints().iter().all(|file| !old.contains(file)).then_some(())).await
    })
    .await?;

    beside(node, "a consumer that takes all it can, and stalls", async || {
        let consumer = perf::start(&node.uri(), "--json -u backlog -x 0")?;
        node.queue_when("backlog", |queue| queue["consumers"] == 1).await?;
        consumer.signal("STOP")?;
        pause(5).await
    })
    .await?;

    let ((_connection, channel), full) = (node.channel().await?, node.disk_bytes());
    beside(node, "a purge of 10M messages, until the disk is free", async || {
        channel.queue_purge("backlog".into(), Default::default()).await?;
        eventually("free space", async || nodes.iter().all(|node| node.disk_bytes() < full / 4.0).then_some(())).await
    })
    .await
}

pub async fn of_a_catch_up() -> Result {
    let mut nodes = Node::cluster::<3>().await?;
    perf::rate(&nodes[0].uri(), "-u backlog -y 0 -c 1 -C 1")?;
    let queue = nodes[0].queue_when("backlog", |queue| queue["leader"].is_string()).await?;
    nodes.sort_by_key(|node| queue["leader"] != node.name);
    let [leader, _, follower] = &mut nodes;
    follower.kill();
    perf::rate(&leader.uri(), "-u backlog -y 0 -s 1024 -c 1000 -C 1000000")?;
    beside(leader, "a follower that catches up with 1 GiB", async || {
        follower.start()?;
        follower.queue_when("backlog", |queue| queue["messages"] == 1_000_001).await.map(drop)
    })
    .await
}

pub async fn of_a_search() -> Result {
    let nodes = Node::cluster::<3>().await?;
    perf::rate(&nodes[0].uri(), "-u backlog -y 0 -s 200 -c 10000 -C 2000000")?;
    pause(5).await?;
    beside(&nodes[0], "a search for text in 2M messages", async || {
        nodes[0].send("POST", "queues/%2F/backlog/messages/search", r#"{"text": "absent"}"#).map(drop)
    })
    .await
}

pub async fn of_a_newcomer() -> Result {
    let nodes = Node::cluster::<3>().await?;
    let [node, ..] = &nodes;
    // The probe's own virtual host gains a replica, and so is not moved.
    node.send("PUT", "vhosts/%2F", r#"{"replicas": 4}"#)?;
    for host in ["a", "b"] {
        node.send("PUT", &format!("vhosts/{host}"), "{}")?;
        perf::rate(&format!("{}/{host}", node.uri()), "-u backlog -y 0 -s 1024 -c 1000 -C 500000")?;
    }
    pause(5).await?;
    let mut newcomer = None;
    beside(node, "a new node that gets its share, of 500 MiB", async || {
        newcomer = Some(node.admit("n3")?);
        let has_its_share = |cluster: &Value| cluster["nodes"][3]["replicas"] == 2 && cluster["moves"] == json!([]);
        eventually("its share", async || node.http("GET", "cluster").ok().filter(has_its_share)).await.map(drop)
    })
    .await
}

/// Sends 1,000 messages a second through another queue, from a second before the work until a second after it.
pub async fn beside(node: &Node, what: &str, work: impl AsyncFnOnce() -> Result) -> Result {
    let probe = perf::start(&node.uri(), "-u probe -s 1024 -c 1000 -q 1000 -r 1000")?;
    pause(1).await?;
    let began = Instant::now();
    work().await?;
    let time = began.elapsed();
    pause(1).await?;
    probe.signal("TERM")?;
    let p99 = |line: &str| line.split("delivery").nth(1)?.split(' ').nth(2)?.split('/').nth(2)?.parse().ok();
    let mut seconds: Vec<f64> = probe.output()?.lines().map(|line| p99(line).unwrap_or(f64::INFINITY)).collect();
    let (whole, worst) = (seconds.pop().ok_or("it said nothing")?, seconds.iter().copied().fold(0.0, f64::max));
    println!(
        "beside {what}, which took {time:.2?}: p99 {whole} ms over {} s, and {worst} ms in the worst second",
        seconds.len()
    );
    Ok(())
}

async fn pause(seconds: u64) -> Result {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    Ok(())
}
