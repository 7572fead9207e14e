//! How long a leader's failure holds a client up, and whether load alone ever causes an election.

use crate::node::Node;
use crate::{Result, eventually, median, perf};
use std::time::{Duration, Instant};

const FAULTS: usize = 9;

/// A client of a follower confirms one message at a time. The gap is its longest wait.
pub async fn gaps() -> Result {
    let mut nodes = Node::cluster::<3>().await?;
    perf::rate(&nodes[0].uri(), "-u probe -y 0 -c 1 -C 1 --quorum-queue")?;
    for signal in ["KILL", "STOP"] {
        let mut gaps = Vec::new();
        for _ in 0..FAULTS {
            let queue = nodes[0].queue_when("probe", |queue| queue["leader"].is_string()).await?;
            nodes.sort_by_key(|node| queue["leader"] != node.name);
            let [leader, other, _] = &mut nodes;
            let ((_connection, channel), mut gap) = (other.channel().await?, Duration::ZERO);
            channel.confirm_select(Default::default()).await?;
            for number in 0..400 {
                (number == 200).then(|| leader.signal(signal)).transpose()?;
                let (began, (options, properties)) = (Instant::now(), Default::default());
                channel.basic_publish("".into(), "probe".into(), options, b"", properties).await?.await?;
                gap = gap.max(began.elapsed());
            }
            gaps.push(gap.as_secs_f64() * 1000.0);
            leader.kill();
            leader.start()?;
            eventually("readiness", async || leader.http("GET", "health/checks/is-in-service").ok()).await?;
        }
        let longest = gaps.iter().copied().fold(0.0, f64::max);
        println!("SIG{signal}: the median gap is {:.0} ms, and the longest {longest:.0} ms", median(gaps));
    }
    Ok(())
}

pub async fn needless_elections() -> Result {
    let nodes = Node::cluster::<3>().await?;
    let elections = || nodes.iter().map(|node| node.metric("elections_total")).sum::<Result<f64>>();
    let (uris, before) = (nodes.each_ref().map(Node::uri).join(","), elections()?);
    let rate = perf::rate(&uris, "--quorum-queue -x 3 -y 3 -s 1024 -c 1000 -q 1000 --time 600")?;
    println!("{} elections in ten minutes at {rate:.0} messages a second", elections()? - before);
    Ok(())
}
