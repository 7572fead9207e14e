//! Legal requests that cost far more than their bytes, each at a usual size and at ten times it, beside a light queue.

use crate::neighbours::beside;
use crate::node::{MIB, Node};
use crate::peer::{Heard, Peer};
use crate::raw::Raw;
use crate::{Result, eventually};
use lockstep_protocol::Name;
use lockstep_protocol::message::{Properties, Property, Table};
use lockstep_protocol::wire::amqp10::Descriptor;
use lockstep_protocol::wire::amqp091::Method;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

/// `prepare` is not measured. Both are given the size.
async fn at_two_sizes(
    (usual, what): (usize, &str),
    prepare: impl AsyncFn(&mut Raw, usize) -> Result,
    work: impl AsyncFn(&Node, Raw, usize) -> Result,
) -> Result {
    for size in [usual, 10 * usual] {
        let nodes = Node::cluster::<3>().await?;
        let ([node, ..], mut raw) = (&nodes, Raw::open(&nodes[0].amqp)?);
        raw.declare("q", false, Table::default())?;
        prepare(&mut raw, size).await?;
        raw.count("q")?;
        beside(node, &format!("{size} {what}"), async || work(node, raw, size).await).await?;
        println!("  a node's memory peaked at {:.0} MiB", node.peak_bytes()? / MIB);
    }
    Ok(())
}

fn bound_queues(raw: &mut Raw, count: usize, exchange: &str, key: &str) -> Result {
    bound_queues_with(raw, count, (exchange, key), &Table::default())
}

fn bound_queues_with(raw: &mut Raw, count: usize, (exchange, key): (&str, &str), arguments: &Table) -> Result {
    (0..count).map(|number| format!("q{number}")).try_for_each(|queue| {
        raw.declare(&queue, false, arguments.clone())?;
        raw.bind(&queue, exchange, key, Table::default())
    })
}

fn fill(raw: &mut Raw, exchange: &str, count: usize) -> Result {
    (0..count).try_for_each(|_| raw.publish(exchange, "q", &Properties::default()))
}

fn expect(found: usize, expected: usize) -> Result {
    if found == expected { Ok(()) } else { Err(format!("there are {found} messages, and should be {expected}").into()) }
}

pub async fn fan_out() -> Result {
    let prepare = async |raw: &mut Raw, queues| bound_queues(raw, queues, "amq.fanout", "");
    at_two_sizes((1000, "queues that each get a burst of 4,000 messages"), prepare, async |_, mut raw, _| {
        fill(&mut raw, "amq.fanout", 4000)?;
        expect(raw.count("q0")?, 4000)
    })
    .await
}

/// Fan-outs into queues that keep a message elsewhere than among their ready ones, or keep more of it.
pub async fn special_fan_outs() -> Result {
    const COUNT: usize = 1500;
    let (none, an_hour) = (Table::default, 3_600_000);
    for (what, arguments, ready) in [
        ("queues that delay", none().with_integer("x-default-delay", an_hour), 0),
        ("queues that group", none().with_string("x-group-header", "shop"), COUNT),
        ("queues that deduplicate", none().with_integer("x-deduplication-window", an_hour), COUNT),
        ("streams that store", none().with_string("x-queue-type", "stream"), COUNT),
    ] {
        let prepare = async |raw: &mut Raw, queues| bound_queues_with(raw, queues, ("amq.fanout", ""), &arguments);
        at_two_sizes((1000, &format!("{what} a burst of 1,500 messages")), prepare, async |_, mut raw, _| {
            for number in 0..COUNT {
                let (id, headers) = (number.to_string(), none().with_integer("shop", number as i64 % 10));
                let properties = Properties::default().with(Property::MessageId, Some(id.as_bytes()));
                raw.publish("amq.fanout", "", &properties.with(Property::Headers, Some(headers.view().as_bytes())))?;
            }
            expect(raw.count("q0")?, ready)
        })
        .await?;
    }
    Ok(())
}

pub async fn headers() -> Result {
    let headers = |number: usize| Table::default().with_string("kind", "order").with_integer("shop", number as i64);
    let prepare =
        async |raw: &mut Raw, count| (0..count).try_for_each(|it| raw.bind("q", "amq.headers", "", headers(it)));
    at_two_sizes((2000, "header bindings, and a burst of 50,000 messages"), prepare, async |_, mut raw, count| {
        for headers in (0..50_000).map(|number| headers(number % count)) {
            raw.publish(
                "amq.headers",
                "",
                &Properties::default().with(Property::Headers, Some(headers.view().as_bytes())),
            )?;
        }
        expect(raw.count("q")?, 50_000)
    })
    .await
}

pub async fn consistent_hash() -> Result {
    let prepare = async |raw: &mut Raw, queues| {
        let (exchange, kind, arguments) = ("hash".into(), "x-consistent-hash".into(), Table::default());
        let ([passive, auto_delete, internal], [durable, no_wait]) = ([false; 3], [true; 2]);
        raw.send(Method::ExchangeDeclare {
            exchange,
            kind,
            passive,
            durable,
            auto_delete,
            internal,
            no_wait,
            arguments,
        })?;
        bound_queues(raw, queues, "hash", "100")
    };
    at_two_sizes((2000, "queues on a consistent hash, and 200,000 messages"), prepare, async |_, mut raw, _| {
        (0..200_000).try_for_each(|number| raw.publish("hash", &number.to_string(), &Properties::default()))?;
        raw.count("q").map(drop)
    })
    .await
}

pub async fn policies() -> Result {
    let prepare = async |raw: &mut Raw, queues| bound_queues(raw, queues, "amq.direct", "");
    at_two_sizes((5000, "queues, and 20 new policies for all of them"), prepare, async |node, _, _| {
        (0..20).try_for_each(|number| {
            let policy =
                serde_json::json!({ "pattern": "^q", "priority": number, "definition": { "max-length": 9 + number } });
            node.send("PUT", &format!("policies/%2F/p{number}"), &policy.to_string()).map(drop)
        })
    })
    .await
}

pub async fn lists() -> Result {
    let prepare = async |raw: &mut Raw, queues| bound_queues(raw, queues, "amq.direct", "");
    at_two_sizes((5000, "queues that are listed, exported and scraped"), prepare, async |node, _, _| {
        ["/api/queues", "/api/bindings", "/api/definitions", "/api/overview", "/metrics"]
            .into_iter()
            .try_for_each(|path| node.download(path))
    })
    .await
}

pub async fn expiry() -> Result {
    const DUE: Duration = Duration::from_secs(12);
    for (what, is_dead_lettered) in [("messages that expire at once", false), ("that are dead-lettered at once", true)]
    {
        let prepare = async |raw: &mut Raw, count| {
            let outlet = Table::default()
                .with_string("x-dead-letter-exchange", "")
                .with_string("x-dead-letter-routing-key", "q");
            raw.declare("brief", false, if is_dead_lettered { outlet } else { Table::default() })?;
            // Each thousand is given the time that is left, so that all end within a few milliseconds.
            let began = Instant::now();
            for _ in 0..count / 1000 {
                let left = DUE.checked_sub(began.elapsed()).ok_or("publishing took too long")?.as_millis().to_string();
                let properties = Properties::default().with(Property::Expiration, Some(left.as_bytes()));
                (0..1000).try_for_each(|_| raw.publish("", "brief", &properties))?;
                raw.count("brief")?;
            }
            // The probe begins a second before the work.
            tokio::time::sleep_until((began + DUE - Duration::from_secs(1)).into()).await;
            Ok(())
        };
        at_two_sizes((100_000, what), prepare, async |_, mut raw, count| {
            tokio::time::sleep(Duration::from_millis(50)).await;
            raw.send(Method::BasicGet { queue: "brief".into(), no_ack: true })?;
            let moved = if is_dead_lettered { count } else { 0 };
            eventually("the expiries", async || {
                (raw.count("brief").ok()? == 0 && raw.count("q").ok()? >= moved - moved.min(1)).then_some(())
            })
            .await
        })
        .await?;
    }
    Ok(())
}

fn consume(queue: &str) -> Method {
    let ([no_local, no_ack, exclusive, no_wait], (consumer_tag, arguments)) = ([false; 4], Default::default());
    Method::BasicConsume { queue: queue.into(), consumer_tag, no_local, no_ack, exclusive, no_wait, arguments }
}

pub async fn requeue() -> Result {
    let prepare = async |raw: &mut Raw, count| {
        fill(raw, "", count)?;
        raw.send(consume("q"))?;
        raw.until(|method| matches!(method, Method::BasicDeliver { tag, .. } if *tag == count as u64)).map(drop)
    };
    at_two_sizes((100_000, "unacked messages that a close returns"), prepare, async |node, raw, count| {
        raw.close()?;
        expect(Raw::open(&node.amqp)?.count("q")?, count)
    })
    .await
}

pub async fn browser() -> Result {
    let prepare = async |raw: &mut Raw, count| fill(raw, "", count);
    at_two_sizes((300_000, "messages that a 1.0 link browses"), prepare, async |node, _, mut left| {
        let (mut socket, mut peer) = (std::net::TcpStream::connect(&node.amqp)?, Peer::new("guest:guest", 0, 100_000));
        peer.attach(0, Descriptor::Source, |it| _ = it.string("q").null().null().null().null().null().symbol("copy"));
        peer.flow(Some((0, 0, left as u32, false)));
        let mut buffer = vec![0; 16 << 10];
        while left > 0 {
            socket.write_all(&std::mem::take(&mut peer.unsent))?;
            let count = Some(socket.read(&mut buffer)?).filter(|count| *count > 0).ok_or("the broker hung up")?;
            peer.arrived.extend_from_slice(&buffer[..count]);
            left -= std::iter::from_fn(|| peer.next()).filter(|heard| matches!(heard, Heard::Message(_))).count();
            peer.flow(None);
        }
        Ok(())
    })
    .await
}

pub async fn churn() -> Result {
    let nothing = async |_: &mut Raw, _| Ok(());
    at_two_sizes((2000, "connections with an exclusive queue each, 16 at a time"), nothing, async |node, _, count| {
        let forwarded = || {
            let mut raw = Raw::open(&node.amqp)?;
            raw.declare("", true, Table::default()).and_then(|()| raw.close())
        };
        std::thread::scope(|scope| {
            let relayed_clients = || (0..count / 16).try_for_each(|_| forwarded()).map_err(|error| error.to_string());
            Ok([(); 16]
                .map(|()| scope.spawn(relayed_clients))
                .into_iter()
                .try_for_each(|it| it.join().expect("it ends"))?)
        })
    })
    .await?;
    at_two_sizes((20_000, "channels with a consumer each, 1,000 at a time"), nothing, async |_, mut raw, count| {
        let close = Method::ChannelClose { code: 200, text: Name::default(), class: 0, method: 0 };
        (0..count / 1000).try_for_each(|_| {
            for channel in 2..1002 {
                [Method::ChannelOpen, consume("q"), close.clone()]
                    .into_iter()
                    .try_for_each(|it| raw.send_on(channel, it))?;
            }
            (0..1000).try_for_each(|_| raw.until(|method| *method == Method::ChannelCloseOk).map(drop))
        })
    })
    .await?;
    at_two_sizes((10_000, "exclusive queues that go with their connection"), nothing, async |_, mut raw, count| {
        (0..count).try_for_each(|_| raw.declare("", true, Table::default()))?;
        raw.close()
    })
    .await
}
