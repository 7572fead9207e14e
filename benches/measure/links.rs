//! A link beside a direct publisher, and beside RabbitMQ's shovel if `RABBITMQ_URI` and `RABBITMQ_HTTP` say where that is.
//!
//! Each moves a backlog of 1 KiB messages from one node to another. RabbitMQ's shovel stays within its one node.

use crate::node::{Node, request};
use crate::{Result, eventually, perf};
use lapin::options::QueueDeclareOptions;
use serde_json::{Value, json};
use std::time::Instant;

const COUNT: u32 = 500_000;
const RABBITMQ_COUNT: u32 = 100_000;
const RUNS: usize = 3;

pub async fn run() -> Result {
    let ([from], [to]) = (Node::cluster().await?, Node::cluster().await?);
    let rabbitmq = std::env::var("RABBITMQ_URI").ok().zip(std::env::var("RABBITMQ_HTTP").ok());
    let shovel =
        |source: &str| json!({ "src-uri": source, "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out" });
    let mirror = json!({ "src-uri": from.uri(), "src-queue": "in", "dest-queue": "out" });
    let mut rates: [Vec<f64>; 4] = Default::default();
    for _ in 0..RUNS {
        rates[0].push(fill(&from.uri(), COUNT)?);
        rates[1].push(carry(&to.uri(), &to.http, "mirror", &mirror, COUNT).await?);
        rates[2].push(carry(&to.uri(), &to.http, "shovel", &shovel(&from.uri()), COUNT).await?);
        if let Some((uri, http)) = &rabbitmq {
            fill(uri, RABBITMQ_COUNT)?;
            rates[3].push(carry(uri, http, "shovel", &shovel("amqp://"), RABBITMQ_COUNT).await?);
        }
    }
    for (name, mut rates) in ["a direct publisher", "a mirror", "a shovel", "RabbitMQ's shovel"].into_iter().zip(rates)
    {
        rates.sort_by(f64::total_cmp);
        rates.get(RUNS / 2).into_iter().for_each(|median| println!("{name:<20} {median:>8.0} msg/s, of {rates:.0?}"));
    }
    Ok(())
}

fn fill(uri: &str, count: u32) -> Result<f64> {
    perf::rate(uri, &format!("-u in -y 0 -s 1024 -c 1000 --quorum-queue -C {count}"))
}

/// From setting the link until its destination has all.
async fn carry(uri: &str, http: &str, component: &str, value: &Value, count: u32) -> Result<f64> {
    perf::rate(uri, "-u out -y 0 -c 1 --quorum-queue -C 0")?;
    let ((_connection, channel), path) =
        (crate::node::channel(uri).await?, format!("parameters/{component}/%2F/bench"));
    let (start, passive) = (Instant::now(), QueueDeclareOptions { passive: true, ..Default::default() });
    request(http, "PUT", &path, &json!({ "value": value }).to_string())?;
    let has_all = async || {
        channel
            .queue_declare("out".into(), passive, Default::default())
            .await
            .ok()
            .filter(|it| it.message_count() >= count)
    };
    eventually("the link to catch up", has_all).await?;
    let rate = f64::from(count) / start.elapsed().as_secs_f64();
    request(http, "DELETE", &path, "")?;
    channel.queue_delete("out".into(), Default::default()).await?;
    Ok(rate)
}
