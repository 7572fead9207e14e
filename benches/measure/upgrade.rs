//! How long this build takes to serve a large backlog that the release at `RELEASED_BIN` has stored.

use crate::node::Node;
use crate::{Result, perf};
use std::time::Instant;

const MESSAGES: u32 = 10_000_000;

pub async fn run() -> Result {
    let released = std::env::var_os("RELEASED_BIN").ok_or("set RELEASED_BIN to an earlier release's binary")?;
    let [mut node] = Node::cluster_of(released.as_ref()).await?;
    perf::rate(&node.uri(), &format!("-u backlog -y 0 -s 16 -c 10000 -C {MESSAGES}"))?;
    node.kill();
    let disk_before = node.disk_bytes();
    node.binary = perf::lockstep();
    let start = Instant::now();
    node.start()?;
    let (_connection, channel) = node.channel().await?;
    let first = channel.basic_get("backlog".into(), Default::default()).await?.ok_or("the queue is empty")?;
    assert_eq!(first.message_count + 1, MESSAGES);
    println!("first delivery after {:.2?}; disk {:.2} times as much", start.elapsed(), node.disk_bytes() / disk_before);
    Ok(())
}
