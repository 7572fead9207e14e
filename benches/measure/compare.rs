//! Measures a new Lockstep node and a running RabbitMQ in turns, and draws `docs/speed.svg`.
//!
//! It needs `RABBITMQ_URI`.

use crate::{Result, node::Node, perf};
use std::fmt::Write;

const RUNS: usize = 3;
const COMMON_FLAGS: &str = "--quorum-queue --time 5";
const WORKLOADS: [(&str, &str); 4] = [
    ("16 B", "-s 16 -c 1000 -q 1000"),
    ("1 KiB", "-s 1024 -c 1000 -q 1000"),
    ("64 KiB", "-s 65536 -c 100 -q 100"),
    ("1 KiB, singly", "-s 1024 -c 1 -q 1000"),
];

pub async fn run() -> Result {
    let Ok(rabbitmq) = std::env::var("RABBITMQ_URI") else {
        println!("skipped: set RABBITMQ_URI to a RabbitMQ on this machine, whose data is on the same disk");
        return Ok(());
    };
    let [node] = Node::cluster().await?;
    let uris = [node.uri(), rabbitmq];

    let mut rows = Vec::new();
    for (name, flags) in WORKLOADS {
        let mut rates = [Vec::new(), Vec::new()];
        for broker in (0..2).cycle().take(2 * RUNS) {
            rates[broker].push(perf::rate(&uris[broker], &format!("{COMMON_FLAGS} {flags}"))?);
        }
        let [ours, theirs] = rates.map(|mut rates| *rates.select_nth_unstable_by(RUNS / 2, f64::total_cmp).1);
        println!("{name:<14} Lockstep {ours:>8.0} msg/s, RabbitMQ {theirs:>8.0} msg/s: {:.1}x", ours / theirs);
        rows.push((name, ours, theirs));
    }
    Ok(std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/speed.svg"), chart(&rows)?)?)
}

/// Each row has its own scale, since the rates differ a thousandfold. The colours show on light and dark pages.
fn chart(rows: &[(&str, f64, f64)]) -> Result<String> {
    let (height, mut svg) = (36 + 56 * rows.len(), String::new());
    writeln!(svg, r##"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" fill="#7d8590""##)?;
    writeln!(svg, r#"     font-family="sans-serif" font-size="13">"#)?;
    writeln!(svg, r#"<text y="16">Messages a second through one node, each confirmed and acked</text>"#)?;
    for (row, (name, ours, theirs)) in rows.iter().enumerate() {
        let top = 36 + 56 * row;
        writeln!(svg, r#"<text y="{}" font-weight="bold">{name}</text>"#, top + 25)?;
        let gain = format!(" ({:.1}×)", ours / theirs);
        for (y, broker, rate, colour, gain) in
            [(top, "Lockstep", ours, "#2f81f7", &*gain), (top + 22, "RabbitMQ", theirs, "#7d8590", "")]
        {
            let width = 420.0 * rate / ours.max(*theirs);
            writeln!(svg, r#"<rect x="110" y="{y}" width="{width:.0}" height="18" fill="{colour}"/>"#)?;
            writeln!(svg, r#"<text x="{:.0}" y="{}">{broker} {rate:.0}{gain}</text>"#, width + 118.0, y + 14)?;
        }
    }
    Ok(svg + "</svg>\n")
}
