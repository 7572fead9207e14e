//! How the writing is shared among nodes, and what a rolling restart costs the clients of the others.

use crate::node::{MIB, Node};
use crate::{Result, eventually, perf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const VIRTUAL_HOSTS: usize = 12;
const MESSAGES_EACH: usize = 50_000;
const ROUNDS: usize = 5;

pub async fn scale_out() -> Result {
    share::<3>().await?;
    share::<6>().await
}

/// Each virtual host's clients use one node, whether or not that has a replica of it.
async fn share<const N: usize>() -> Result {
    let nodes = Node::cluster::<N>().await?;
    nodes[0].http("DELETE", "vhosts/%2F")?;
    for number in 0..VIRTUAL_HOSTS {
        nodes[0].send("PUT", &format!("vhosts/v{number}"), "{}")?;
    }
    let (before, began) = (nodes.iter().map(Node::written_bytes).collect::<Result<Vec<_>>>()?, Instant::now());
    let flags = format!("--json -u q -s 1024 -c 1000 -q 1000 --quorum-queue -C {MESSAGES_EACH}");
    let load = |number: usize| perf::start(&format!("{}/v{number}", nodes[number % N].uri()), &flags);
    for load in (0..VIRTUAL_HOSTS).map(load).collect::<Result<Vec<_>>>()? {
        perf::totals(load)?;
    }
    let (count, cluster) = ((VIRTUAL_HOSTS * MESSAGES_EACH) as f64, nodes[0].http("GET", "cluster")?);
    println!("{N} nodes: {:.0} MiB of bodies, {:.0} msg/s", count / 1024.0, count / began.elapsed().as_secs_f64());
    for (place, (node, before)) in nodes.iter().zip(before).enumerate() {
        let (written, listed) = ((node.written_bytes()? - before) / MIB, &cluster["nodes"][place]);
        println!(
            "  {}: {written:.0} MiB written, {} replicas, leads {}",
            node.name, listed["replicas"], listed["leads"]
        );
    }
    Ok(())
}

/// A client of a follower confirms one message at a time, beside 5,000 a second, while the leader is restarted.
pub async fn rolling_restart() -> Result {
    let (mut nodes, mut longest) = (Node::cluster::<3>().await?, Vec::new());
    perf::rate(&nodes[0].uri(), "-u probe -y 0 -c 1 -C 1 --quorum-queue")?;
    for _ in 0..ROUNDS * nodes.len() {
        let queue = nodes[0].queue_when("probe", |queue| queue["leader"].is_string()).await?;
        nodes.sort_by_key(|node| queue["leader"] != node.name);
        let [leader, other, _] = &mut nodes;
        let _load = perf::start(&other.uri(), "--json -u load -s 1024 -c 1000 -q 1000 -r 5000 --quorum-queue")?;
        let ((_connection, channel), is_over) = (other.channel().await?, std::sync::Arc::new(AtomicBool::new(false)));
        channel.confirm_select(Default::default()).await?;
        let ends = is_over.clone();
        let probe = tokio::spawn(async move {
            let mut longest = Duration::ZERO;
            while !ends.load(Ordering::Relaxed) {
                let (began, (options, properties)) = (Instant::now(), Default::default());
                channel.basic_publish("".into(), "probe".into(), options, b"", properties).await?.await?;
                longest = longest.max(began.elapsed());
            }
            lapin::Result::Ok(longest)
        });
        tokio::time::sleep(Duration::from_secs(1)).await;
        leader.stop().and_then(|()| leader.start())?;
        eventually("readiness", async || leader.http("GET", "health/checks/is-in-service").ok()).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        is_over.store(true, Ordering::Relaxed);
        longest.push(probe.await??);
    }
    longest.sort();
    let (median, worst) = (longest[longest.len() / 2], longest[longest.len() - 1]);
    println!("the longest confirm in each of {} restarts: median {median:.1?}, worst {worst:.1?}", longest.len());
    Ok(())
}
