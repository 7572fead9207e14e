//! The share of a node's work that one virtual host cannot spread over cores, and the rate at which that would limit it.

use crate::node::{Node, cpu_seconds};
use crate::{Result, perf};

const PARTS: [&str; 3] =
    [r#"busy_seconds_total{part="applier"}"#, r#"busy_seconds_total{part="raft"}"#, "sync_seconds_sum"];

pub async fn run() -> Result {
    println!("| Size | CPU, µs | Applier, µs | Raft, µs | Writer with its syncs, µs | Ceiling, messages a second |");
    for (size, window) in [(16, 1000), (1024, 1000), (65536, 100)] {
        let [node] = Node::cluster().await?;
        let flags = format!("--json --quorum-queue -s {size} -c {window} -q {window} --time 8");
        let count = perf::totals(perf::start(&node.uri(), &flags)?)?["sent"].as_f64().ok_or("nothing was sent")?;
        let [applier, raft, writer] = PARTS.map(|part| node.metric(part).map(|seconds| seconds * 1e6 / count));
        let ([applier, raft, writer], all) = ([applier?, raft?, writer?], cpu_seconds(node.pid()?)? * 1e6 / count);
        let ceiling = 1e6 / applier.max(raft).max(writer);
        println!("| {size} B | {all:.2} | {applier:.2} | {raft:.2} | {writer:.2} | {ceiling:.0} |");
    }
    Ok(())
}
