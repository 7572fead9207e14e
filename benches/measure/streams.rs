//! Streams: their rates, what a long one costs, and what a replay does to a queue.

use crate::growth::SETTLING;
use crate::neighbours::beside;
use crate::node::{MIB, Node};
use crate::{Result, perf};
use std::io::Write;
use std::time::{Duration, Instant};

const LONG: u64 = 100_000_000;

fn stream_uri(address: &str) -> String {
    format!("rabbitmq-stream://{address}")
}

/// Measures the broker that the variables name, or else one node and three.
pub async fn rates() -> Result {
    if let (Ok(amqp), Ok(ports)) = (std::env::var("AMQP_URL"), std::env::var("STREAM_PORTS")) {
        return rates_of(&amqp, &stream_uri(&format!("127.0.0.1:{}", ports.split(',').next().unwrap_or_default())))
            .await;
    }
    println!("the disk: {:.0} MB/s", disk_rate()? / 1e6);
    let [node] = Node::cluster().await?;
    rates_of(&node.uri(), &stream_uri(&node.stream)).await?;
    drop(node);
    let nodes = Node::cluster::<3>().await?;
    rates_of(&nodes[0].uri(), &stream_uri(&nodes[0].stream)).await
}

async fn rates_of(amqp: &str, stream: &str) -> Result {
    let (_connection, channel) = crate::node::channel(amqp).await?;
    for (protocol, uri, size, window) in
        [("stream", stream, 100, 10_000), ("stream", stream, 1024, 10_000), ("0-9-1", amqp, 100, 1000)]
    {
        let common = format!("--json --stream-queue -u measured -s {size}");
        let written = perf::totals(perf::start(uri, &format!("{common} -y 0 -c {window} -z 5"))?)?;
        let count = written["sent"].as_u64().unwrap_or(0);
        let read =
            perf::totals(perf::start(uri, &format!("{common} -x 0 --stream-consumer-offset first -D {count}"))?)?;
        let [publishing, replay] = [written, read].map(|it| count as f64 / it["seconds"].as_f64().unwrap_or(f64::NAN));
        let megabytes = publishing * f64::from(size) / 1e6;
        println!("{protocol}, {size} B: publishing {publishing:.0}/s ({megabytes:.0} MB/s), replay {replay:.0}/s");
        channel.queue_delete("measured".into(), Default::default()).await?;
    }
    Ok(())
}

/// Bytes a second into a new file, with a sync after each 8 MiB.
fn disk_rate() -> Result<f64> {
    let (mut file, block) =
        (tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR"))?, Vec::from_iter((0..8 << 20).map(|_| fastrand::u8(..))));
    let (start, mut bytes) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_secs(5) {
        file.write_all(&block).and_then(|()| file.sync_data())?;
        bytes += block.len();
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64())
}

pub async fn length() -> Result {
    let [mut node] = Node::cluster().await?;
    let began = std::time::SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let rate = perf::rate(&stream_uri(&node.stream), &format!("-u long -y 0 -s 100 -C {LONG}"))?;
    let peak = node.peak_bytes()? / MIB;
    tokio::time::sleep(SETTLING).await;
    let (resident, disk) = (node.resident_bytes()? / MIB, node.disk_bytes() / MIB);
    println!(
        "{LONG} messages at {rate:.0}/s: {disk:.0} MiB of disk, {resident:.0} MiB of memory, {peak:.0} MiB at the peak"
    );

    node.kill();
    let start = Instant::now();
    node.start()?;
    node.queue_when("long", |stream| stream["messages"] == LONG).await?;
    println!("restart {:.2?}, then {:.0} MiB", start.elapsed(), node.resident_bytes()? / MIB);

    let seconds = (LONG as f64 / rate) as u64;
    let places: [(&str, &dyn Fn() -> String); 2] = [
        ("offset", &|| fastrand::u64(..LONG).to_string()),
        ("time", &|| format!("@{}", began + fastrand::u64(..seconds))),
    ];
    for (kind, place) in places {
        let seek = |_| -> Result<Duration> {
            let start = Instant::now();
            let found = node.http("GET", &format!("queues/%2F/long/messages?count=1&from={}", place()))?;
            found[0]["offset"].as_u64().map(|_| start.elapsed()).ok_or("a seek found nothing".into())
        };
        let mut times = (0..200).map(seek).collect::<Result<Vec<_>>>()?;
        times.sort();
        println!("a seek by {kind} through the API: median {:.1?}, p99 {:.1?}", times[100], times[198]);
    }
    Ok(())
}

pub async fn neighbour() -> Result {
    let nodes = Node::cluster::<3>().await?;
    let (uri, count) = (stream_uri(&nodes[0].stream), LONG / 5);
    perf::rate(&uri, &format!("-u long -y 0 -s 100 -C {count}"))?;
    tokio::time::sleep(SETTLING).await;
    for (protocol, uri) in [("the stream protocol", uri), ("0-9-1", nodes[0].uri())] {
        let flags = format!("-u long -p -x 0 --stream-consumer-offset first -D {count} -z 10");
        beside(&nodes[0], &format!("a replay over {protocol}"), async || perf::rate(&uri, &flags).map(drop)).await?;
    }
    Ok(())
}
