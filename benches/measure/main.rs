//! The measurements of `docs/performance.md`, for Linux. `cargo bench -- NAME…` runs those whose names begin so.

mod brokers;
mod cluster;
mod compare;
mod cpu;
mod disk;
mod embedded;
mod failover;
mod growth;
mod heavy;
mod jetstream;
mod links;
mod logins;
mod mqtt;
mod neighbours;
mod node;
#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../../tests/common/peer.rs"]
mod peer;
mod perf;
mod raw;
mod round_trips;
mod scheduling;
mod selectors;
mod serial;
mod snapshot;
mod streams;
mod upgrade;

use std::pin::Pin;
use std::time::{Duration, Instant};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Measurement<'a> = Pin<Box<dyn Future<Output = Result> + 'a>>;

#[tokio::main]
async fn main() -> Result {
    let all: [(&str, Measurement); _] = [
        ("cpu-protocols", Box::pin(cpu::protocols())),
        ("cpu-scripts", Box::pin(cpu::scripted_clients())),
        ("compare-rates", Box::pin(compare::rates())),
        ("compare-resources", Box::pin(compare::resources())),
        ("compare-jetstream", Box::pin(jetstream::run())),
        ("failover-gaps", Box::pin(failover::gaps())),
        ("failover-needless", Box::pin(failover::needless_elections())),
        ("serial", Box::pin(serial::run())),
        ("embedded", Box::pin(embedded::run())),
        ("round-trips", Box::pin(round_trips::run())),
        ("growth-messages", Box::pin(growth::messages())),
        ("growth-queues", Box::pin(growth::queues())),
        ("growth-virtual-hosts", Box::pin(growth::virtual_hosts())),
        ("growth-connections", Box::pin(growth::connections())),
        ("neighbours-backlog", Box::pin(neighbours::of_a_backlog())),
        ("neighbours-catch-up", Box::pin(neighbours::of_a_catch_up())),
        ("neighbours-search", Box::pin(neighbours::of_a_search())),
        ("neighbours-newcomer", Box::pin(neighbours::of_a_newcomer())),
        ("neighbours-fan-out", Box::pin(heavy::fan_out())),
        ("neighbours-special-fan-outs", Box::pin(heavy::special_fan_outs())),
        ("neighbours-headers", Box::pin(heavy::headers())),
        ("neighbours-hash", Box::pin(heavy::consistent_hash())),
        ("neighbours-policies", Box::pin(heavy::policies())),
        ("neighbours-lists", Box::pin(heavy::lists())),
        ("neighbours-expiry", Box::pin(heavy::expiry())),
        ("neighbours-requeue", Box::pin(heavy::requeue())),
        ("neighbours-browser", Box::pin(heavy::browser())),
        ("neighbours-churn", Box::pin(heavy::churn())),
        ("snapshot", Box::pin(snapshot::run())),
        ("cluster-scale-out", Box::pin(cluster::scale_out())),
        ("cluster-rolling-restart", Box::pin(cluster::rolling_restart())),
        ("links", Box::pin(links::run())),
        ("logins", Box::pin(logins::run())),
        ("mqtt-rates", Box::pin(mqtt::rates())),
        ("mqtt-connections", Box::pin(mqtt::connections())),
        ("scheduling-lateness", Box::pin(scheduling::lateness())),
        ("scheduling-memory", Box::pin(scheduling::memory())),
        ("scheduling-groups", Box::pin(scheduling::groups())),
        ("selectors-subscriptions", Box::pin(selectors::subscriptions())),
        ("selectors-queue", Box::pin(selectors::long_queue())),
        ("steady", Box::pin(growth::steady_load())),
        ("streams-rates", Box::pin(streams::rates())),
        ("streams-length", Box::pin(streams::length())),
        ("streams-neighbour", Box::pin(streams::neighbour())),
        ("upgrade", Box::pin(upgrade::run())),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    if wanted.is_empty() || wanted.iter().any(|start| !all.iter().any(|(name, _)| name.starts_with(start))) {
        println!("name some of these: {}", all.map(|(name, _)| name).join(", "));
        return Ok(());
    }
    for (name, measurement) in all {
        if wanted.iter().any(|start| name.starts_with(start)) {
            println!("# {name}");
            measurement.await?;
        }
    }
    Ok(())
}

fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// Polls until `find` finds something.
async fn eventually<T>(what: &str, mut find: impl AsyncFnMut() -> Option<T>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(150) {
        match find().await {
            Some(found) => return Ok(found),
            None => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
    Err(format!("gave up waiting for {what}").into())
}
