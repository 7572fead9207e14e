//! How soon a throwaway broker is ready, and the rate of confirmed and acked 16-byte messages on disk, through handles and
//! over loopback.

use crate::{Result, perf};
use lockstep::{Broker, Subscribe};
use std::collections::VecDeque;
use std::time::Instant;

const MESSAGES: usize = 10_000_000;

/// Both the unconfirmed publishes and the prefetch.
const WINDOWS: [u16; 2] = [1000, 10_000];

pub async fn run() -> Result {
    let mut starts = Vec::new();
    for _ in 0..100 {
        let start = Instant::now();
        let broker = Broker::throwaway().await?;
        starts.push(start.elapsed());
        broker.shutdown().await;
    }
    starts.sort();
    println!("throwaway broker: median {:.1?}, slowest {:.1?}", starts[50], starts[99]);

    for (window, is_embedded) in WINDOWS.into_iter().flat_map(|window| [(window, true), (window, false)]) {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let broker = Broker::builder().data_dir(directory.path()).amqp_addr("127.0.0.1:0").start().await?;
        let (way, rate) = if is_embedded {
            ("handles", through_handles(&broker, window).await?)
        } else {
            let flags = format!("-u bench -s 16 -c {window} -q {window} -C {MESSAGES}");
            ("loopback", perf::rate(&broker.amqp_url().ok_or("it is not listening")?, &flags)?)
        };
        println!("window {window:>6}, {way:<8} {rate:>9.0} msg/s");
        broker.shutdown().await;
    }
    Ok(())
}

async fn through_handles(broker: &Broker, window: u16) -> Result<f64> {
    let (publisher, worker) = (broker.channel().await?, broker.channel().await?);
    publisher.declare_queue("bench").await?;
    let mut consumer = worker.consume(Subscribe::to("bench").with_prefetch(window)).await?;

    let start = Instant::now();
    let publishing = tokio::spawn(async move {
        let mut confirms = VecDeque::new();
        for _ in 0..MESSAGES {
            confirms.push_back(publisher.publish("", "bench", "sixteen bytes...").await?);
            if confirms.len() == usize::from(window) {
                confirms.pop_front().expect("it is full").await?;
            }
        }
        confirms.pop_back().expect("it is not empty").await
    });
    let consuming = tokio::spawn(async move {
        for _ in 0..MESSAGES {
            consumer.next().await.expect("nothing deletes the queue")?.ack();
        }
        worker.stats("bench").await
    });
    publishing.await??;
    let left = consuming.await??;
    assert_eq!(left.ready + left.unacked, 0);
    Ok(MESSAGES as f64 / start.elapsed().as_secs_f64())
}
