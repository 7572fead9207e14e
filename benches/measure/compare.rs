//! Measures Lockstep and RabbitMQ in turns, prints the tables of `docs/performance.md`, and draws `docs/speed.svg`.

use crate::brokers::{Broker, Cluster};
use crate::node::{MIB, channel, cpu_seconds, peak_bytes, resident_bytes};
use crate::{Result, disk, median, perf};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use std::fmt::Write;
use std::time::{Duration, Instant};

const RUNS: usize = 5;

/// Each workload's name, the numbers of nodes, and the flags for `lockstep perf`. The first four are drawn.
const WORKLOADS: [(&str, &[usize], &str); 7] = [
    ("16 B", &[1, 3], "--quorum-queue -s 16 -c 1000 -q 1000"),
    ("1 KiB", &[1, 3], "--quorum-queue -s 1024 -c 1000 -q 1000"),
    ("64 KiB", &[1, 3], "--quorum-queue -s 65536 -c 100 -q 100"),
    ("1 KiB, singly", &[1, 3], "--quorum-queue -s 1024 -c 1 -q 1000"),
    ("1 KiB, 5,000 a second", &[3], "--quorum-queue -s 1024 -c 1000 -q 1000 -r 5000"),
    ("1 KiB, classic queue", &[1], "-f persistent -s 1024 -c 1000 -q 1000"),
    ("16 B, transient, no acks", &[1], "-s 16 -c 20000 -a"),
];

pub async fn rates() -> Result {
    disk::describe()?;
    println!("| Workload | Nodes | Broker | Messages a second | Median, ms | p99, ms | CPU, µs | Bytes written |");
    let mut drawn = Vec::new();
    for nodes in [1, 3] {
        let mut clusters = Vec::new();
        for broker in Broker::all() {
            clusters.push((broker, broker.start(nodes).await?));
        }
        for (name, _, flags) in WORKLOADS.iter().filter(|(_, counts, _)| counts.contains(&nodes)) {
            let mut runs = vec![Vec::new(); clusters.len()];
            // The first run warms up.
            for (turn, (_, cluster)) in clusters.iter().enumerate().cycle().take(clusters.len() * (RUNS + 1)) {
                runs[turn].push(measure(cluster, flags)?);
            }
            let medians = Vec::from_iter(
                runs.iter().map(|runs| [0, 1, 2, 3, 4].map(|at| median(runs[1..].iter().map(|run| run[at])))),
            );
            for ((broker, _), [rate, p50, p99, cpu, written]) in clusters.iter().zip(&medians) {
                println!(
                    "| {name} | {nodes} | {broker:?} | {rate:.0} | {p50:.2} | {p99:.2} | {cpu:.1} | {written:.0} |"
                );
            }
            if let ([[ours, ..], [theirs, ..]], 1, ..4) = (&medians[..], nodes, drawn.len()) {
                drawn.push((*name, *ours, *theirs));
            }
        }
    }
    if !drawn.is_empty() {
        std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/speed.svg"), chart(&drawn)?)?;
    }
    Ok(())
}

/// The rate, two percentiles of the time from publish to delivery, and each message's CPU time and written bytes.
fn measure(cluster: &Cluster, flags: &str) -> Result<[f64; 5]> {
    let (cpu, written) = (cluster.total(cpu_seconds)?, disk::written_bytes()?);
    let totals = perf::totals(perf::start(&cluster.uris.join(","), &format!("--json --time 3 {flags}"))?)?;
    let figure = |path| totals.pointer(path).and_then(|it| it.as_f64()).ok_or(format!("there is no {path}"));
    let (count, cpu, written) = (figure("/sent")?, cluster.total(cpu_seconds)? - cpu, disk::written_bytes()? - written);
    Ok([
        count / figure("/seconds")?,
        figure("/delivery_ms/p50")?,
        figure("/delivery_ms/p99")?,
        cpu * 1e6 / count,
        written / count,
    ])
}

pub async fn resources() -> Result {
    const CONNECTIONS: u32 = 2000;
    const QUEUES: u32 = 1000;
    let mut quorum = FieldTable::default();
    quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    for broker in Broker::all() {
        let began = Instant::now();
        let node = broker.start(1).await?;
        let empty = node.total(resident_bytes)?;
        println!("{broker:?}: one node starts in {:.2?}, with {:.0} MiB", began.elapsed(), empty / MIB);
        let mut open = vec![channel(&node.uris[0]).await?];
        open[0].1.queue_declare("idle".into(), QueueDeclareOptions::durable(), Default::default()).await?;
        let mut consumers = Vec::new();
        for _ in 0..CONNECTIONS {
            let (connection, channel) = channel(&node.uris[0]).await?;
            consumers
                .push(channel.basic_consume("idle".into(), "".into(), Default::default(), Default::default()).await?);
            open.push((connection, channel));
        }
        tokio::time::sleep(Duration::from_secs(10)).await;
        let each = (node.total(resident_bytes)? - empty) / f64::from(CONNECTIONS) / 1024.0;
        println!("{broker:?}: an idle connection with a consumer takes {each:.1} KiB");
        drop((consumers, open, node));

        let node = broker.start(1).await?;
        perf::rate(&node.uris[0], "--quorum-queue -u backlog -y 0 -s 1024 -c 1000 -C 1000000")?;
        println!(
            "{broker:?}: a backlog of a million messages of 1 KiB peaks at {:.0} MiB",
            node.total(peak_bytes)? / MIB
        );
        drop(node);

        let began = Instant::now();
        let cluster = broker.start(3).await?;
        println!("{broker:?}: three nodes start in {:.2?}", began.elapsed());
        let ((_connection, channel), began) = (channel(&cluster.uris[0]).await?, Instant::now());
        for number in 0..QUEUES {
            channel.queue_declare(format!("q{number}").into(), QueueDeclareOptions::durable(), quorum.clone()).await?;
        }
        let rate = f64::from(QUEUES) / began.elapsed().as_secs_f64();
        tokio::time::sleep(Duration::from_secs(5)).await;
        let before = cluster.total(cpu_seconds)?;
        tokio::time::sleep(Duration::from_secs(10)).await;
        let idle = (cluster.total(cpu_seconds)? - before) * 10.0;
        println!("{broker:?}: they declare {rate:.0} queues a second, and then take {idle:.1}% of a core");
    }
    Ok(())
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
