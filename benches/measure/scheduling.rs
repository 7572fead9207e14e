//! How late a delay ends, what waiting messages and ids take in memory, and what a busy group costs the others.

use crate::Result;
use crate::growth::SETTLING;
use crate::node::Node;
use futures_lite::StreamExt;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel};
use lockstep_protocol::message::{Properties, Property, Table};
use lockstep_protocol::wire::amqp091::{Method, PROTOCOL_HEADER, put_content, put_method};
use std::io::Write;
use std::time::{Duration, Instant};

const DAY: u64 = 86_400_000;

fn table(name: &str, value: i64) -> FieldTable {
    std::collections::BTreeMap::from([(name.into(), AMQPValue::LongLongInt(value))]).into()
}

async fn declare(channel: &Channel, arguments: FieldTable) -> Result {
    Ok(channel.queue_declare("q".into(), QueueDeclareOptions::durable(), arguments).await.map(drop)?)
}

async fn declare_delaying(channel: &Channel) -> Result {
    let arguments =
        std::collections::BTreeMap::from([("x-delayed-type".into(), AMQPValue::LongString("fanout".into()))]);
    let kind = lapin::ExchangeKind::Custom("x-delayed-message".into());
    channel.exchange_declare("later".into(), kind, Default::default(), arguments.into()).await?;
    Ok(channel.queue_bind("q".into(), "later".into(), "".into(), Default::default(), Default::default()).await?)
}

/// Writes frames itself, since a client library would take minutes. Each message has an id, and this header.
async fn flood(node: &Node, count: u64, header: &str, mut value: impl FnMut(u64) -> u64) -> Result {
    let before = node.queue_when("q", |_| true).await?["messages"].as_u64().unwrap_or(0);
    let (mut socket, mut out) = (std::net::TcpStream::connect(&node.amqp)?, PROTOCOL_HEADER.to_vec());
    let (properties, mechanism, response, locale) =
        (Table::default(), "PLAIN".into(), b"\0guest\0guest".into(), "".into());
    put_method(&mut out, 0, &Method::ConnectionStartOk { properties, mechanism, response, locale });
    put_method(&mut out, 0, &Method::ConnectionTuneOk { channel_max: 1, frame_max: 4096, heartbeat: 0 });
    put_method(
        &mut out,
        0,
        &Method::ConnectionOpen { virtual_host: "/".into(), capabilities: "".into(), insist: false },
    );
    put_method(&mut out, 1, &Method::ChannelOpen);
    let publish =
        Method::BasicPublish { exchange: "".into(), routing_key: "q".into(), mandatory: false, immediate: false };
    for number in 0..count {
        let (headers, id) = (Table::default().with_integer(header, value(number) as i64), number.to_string());
        let properties = Properties::default().with(Property::Headers, Some(headers.view().as_bytes()));
        put_method(&mut out, 1, &publish);
        put_content(&mut out, 1, &properties.with(Property::MessageId, Some(id.as_bytes())).to_bytes(), &[0; 16], 4096);
        if out.len() > 1 << 16 || number + 1 == count {
            socket.write_all(&out)?;
            out.clear();
        }
    }
    node.queue_when("q", |queue| queue["messages"] == before + count).await.map(drop)
}

/// From when it is due, counted from before its publish, to its delivery at a client.
pub async fn lateness() -> Result {
    let ([lone], [first, _second, _third]) = (Node::cluster().await?, Node::cluster().await?);
    for (name, node) in [("one node", &lone), ("three nodes", &first)] {
        let (_connection, channel) = node.channel().await?;
        declare(&channel, FieldTable::default()).await?;
        declare_delaying(&channel).await?;
        let options = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut consumer = channel.basic_consume("q".into(), "".into(), options, Default::default()).await?;
        for exchange in ["", "later"] {
            let mut lateness = Vec::new();
            for delay in (10..310).step_by(5) {
                let (properties, began) =
                    (BasicProperties::default().with_headers(table("x-delay", delay)), Instant::now());
                channel.basic_publish(exchange.into(), "q".into(), Default::default(), b"", properties).await?;
                consumer.try_next().await?;
                lateness.push(began.elapsed().checked_sub(Duration::from_millis(delay as u64)).ok_or("it was early")?);
            }
            lateness.sort();
            let (median, worst) = (lateness[lateness.len() / 2], lateness[lateness.len() - 1]);
            println!("{name}, exchange {exchange:?}: late by a median of {median:.1?}, and at worst {worst:.1?}");
        }
    }
    Ok(())
}

pub async fn memory() -> Result {
    let mut random = fastrand::Rng::with_seed(1);
    let cases = [
        ("delayed at random", 10_000_000, "x-delay", FieldTable::default()),
        ("in one group", 1_000_000, "x-group-id", FieldTable::default()),
        ("with their ids", 1_000_000, "plain", table("x-deduplication-window", DAY as i64)),
    ];
    for (name, count, header, arguments) in cases {
        let [node] = Node::cluster().await?;
        declare(&node.channel().await?.1, arguments).await?;
        let (empty, began) = (node.resident_bytes()?, Instant::now());
        flood(&node, count, header, |_| if header == "x-delay" { random.u64(DAY..2 * DAY) } else { 0 }).await?;
        let rate = count as f64 / began.elapsed().as_secs_f64();
        tokio::time::sleep(SETTLING).await;
        println!(
            "{count} messages {name}: {rate:.0}/s in, {:.1} B each",
            (node.resident_bytes()? - empty) / count as f64
        );
    }
    Ok(())
}

pub async fn groups() -> Result {
    const COUNT: u64 = 200_000;
    for waiting in [0, 1_000_000] {
        let [node] = Node::cluster().await?;
        let (_connection, channel) = node.channel().await?;
        declare(&channel, FieldTable::default()).await?;
        flood(&node, waiting + 1, "x-group-id", |_| 0).await?;
        let _busy = channel.basic_get("q".into(), Default::default()).await?;
        flood(&node, COUNT, "x-group-id", |number| 1 + number % 1000).await?;
        let (_consumer, began) = (crate::perf::start(&node.uri(), "--json -u q -x 0 -q 1000")?, Instant::now());
        node.queue_when("q", |queue| queue["messages"] == waiting + 1).await?;
        let rate = COUNT as f64 / began.elapsed().as_secs_f64();
        println!("1,000 groups beside a busy one with {waiting} waiting: {rate:.0} msg/s");
    }
    Ok(())
}
