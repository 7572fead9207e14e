//! What things cost at a usual number and at ten times it, and whether a steady load stays steady.

use crate::node::{MIB, Node, channel};
use crate::{Result, eventually, perf};
use lapin::options::QueueDeclareOptions;
use std::time::{Duration, Instant};
use tokio::time::sleep;

/// Long enough for the caches to be dropped.
pub const SETTLING: Duration = Duration::from_secs(22);

pub async fn messages() -> Result {
    for count in [1_000_000, 10_000_000] {
        let [mut node] = Node::cluster().await?;
        let empty = node.resident_bytes()?;
        let rate = perf::rate(&node.uri(), &format!("-u backlog -y 0 -s 16 -c 10000 -C {count}"))?;
        sleep(SETTLING).await;
        let each = (node.resident_bytes()? - empty) / f64::from(count);
        node.kill();
        let start = Instant::now();
        node.start()?;
        let (_connection, channel) = node.channel().await?;
        let first = channel.basic_get("backlog".into(), Default::default()).await?.ok_or("the queue is empty")?;
        let (restart, each_after) = (start.elapsed(), (node.resident_bytes()? - empty) / f64::from(count));
        assert_eq!(first.message_count + 1, count);
        println!("{count:>8}: {rate:.0}/s in, {each:.1} B each; restart {restart:.2?}, then {each_after:.1} B each");
    }
    Ok(())
}

pub async fn queues() -> Result {
    for count in [5000, 50_000] {
        let [mut node] = Node::cluster().await?;
        let ((_connection, channel), empty, start) = (node.channel().await?, node.resident_bytes()?, Instant::now());
        for number in 1..=count {
            let options = QueueDeclareOptions { nowait: number < count, ..QueueDeclareOptions::durable() };
            channel.queue_declare(format!("queue-{number}").into(), options, Default::default()).await?;
        }
        let rate = f64::from(count) / start.elapsed().as_secs_f64();
        sleep(SETTLING).await;
        let (each, idle) = ((node.resident_bytes()? - empty) / f64::from(count), node.cpu_percent().await?);
        let traffic = perf::rate(&node.uri(), "-s 16 -c 1000 -q 1000 -z 5")?;
        node.kill();
        let start = Instant::now();
        node.start()?;
        node.queue_when(&format!("queue-{count}"), |_| true).await?;
        print!("{count:>8}: {rate:.0} declares/s, {each:.0} B each, idle {idle:.1}% of a core, ");
        println!("{traffic:.0} msg/s through one; restart {:.2?}", start.elapsed());
    }
    Ok(())
}

pub async fn virtual_hosts() -> Result {
    for count in [30, 300] {
        let mut nodes = Node::cluster::<3>().await?;
        let (empty, start) = (nodes[0].resident_bytes()?, Instant::now());
        let use_each = async |node: &Node| -> Result {
            for number in 0..count {
                let (_connection, channel) = channel(&format!("{}/host-{number}", node.uri())).await?;
                channel.queue_declare("q".into(), QueueDeclareOptions::durable(), Default::default()).await?;
            }
            Ok(())
        };
        (0..count).try_for_each(|number| nodes[0].http("PUT", &format!("vhosts/host-{number}")).map(drop))?;
        let adding = start.elapsed() / count;
        use_each(&nodes[0]).await?;
        let leaders = (0..count).map(|number| nodes[0].http("GET", &format!("queues/host-{number}/q")));
        let leaders = leaders.collect::<Result<Vec<_>>>()?;
        let led_by = |node: &Node| leaders.iter().filter(|queue| queue["leader"] == node.name).count();
        nodes.sort_by_key(led_by);
        let [_, second, busiest] = &mut nodes;
        sleep(SETTLING).await;
        let (each, idle) = ((second.resident_bytes()? - empty) / f64::from(count), second.cpu_percent().await?);
        let (disk, start) = (second.disk_bytes() / f64::from(count), Instant::now());
        busiest.kill();
        use_each(second).await?;
        print!(
            "{count:>8}: {adding:.1?} to add one; {:.2} MiB of memory and {:.2} of disk each, ",
            each / MIB,
            disk / MIB
        );
        println!(
            "idle {idle:.1}% of a core; all used again {:.2?} after the leader of {} was killed",
            start.elapsed(),
            led_by(busiest)
        );
    }
    Ok(())
}

pub async fn connections() -> Result {
    for count in [1000, 10_000] {
        let [node] = Node::cluster().await?;
        let (empty, start) = (node.resident_bytes()?, Instant::now());
        let _consumers = perf::start(&node.uri(), &format!("--json -u idle -x 0 -y {count}"))?;
        node.queue_when("idle", |queue| queue["consumers"] == count).await?;
        let (rate, idle) = (f64::from(count) / start.elapsed().as_secs_f64(), node.cpu_percent().await?);
        let each = (node.resident_bytes()? - empty) / f64::from(count) / 1024.0;
        let traffic = perf::rate(&node.uri(), "-s 16 -c 1000 -q 1000 -z 5")?;
        print!("{count:>8}, with a consumer each: {rate:.0}/s in turn, {each:.1} KiB each, ");
        println!("idle {idle:.1}% of a core, {traffic:.0} msg/s beside them");
    }
    Ok(())
}

pub async fn steady_load() -> Result {
    let nodes = Node::cluster::<3>().await?;
    let uris = nodes.each_ref().map(Node::uri).join(",");
    for minute in 1..=10 {
        let mut load = perf::start(&uris, "--json -u steady -s 1024 -c 1000 -q 1000 -r 20000 -z 60")?;
        let (mut memory, mut disk) = (0.0, 0.0);
        let has_ended = async || {
            memory = f64::max(memory, nodes.iter().flat_map(Node::resident_bytes).sum());
            disk = f64::max(disk, nodes.iter().map(Node::disk_bytes).sum());
            sleep(Duration::from_millis(250)).await;
            load.0.try_wait().ok()?
        };
        eventually("the minute to end", has_ended).await?;
        let p99 = &perf::totals(load)?["delivery_ms"]["p99"];
        println!(
            "minute {minute:>2}: p99 {p99} ms; at most {:.0} MiB of memory, {:.0} of disk",
            memory / MIB,
            disk / MIB
        );
    }
    Ok(())
}
