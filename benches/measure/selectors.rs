//! What selectors cost: on the subscriptions of one topic, and on a long queue.

use crate::neighbours::beside;
use crate::node::Node;
use crate::raw::Raw;
use crate::{Result, perf};
use lockstep_protocol::message::{Properties, Property, Table};
use lockstep_protocol::wire::amqp091::Method;
use std::time::Instant;

const SUBSCRIPTIONS: usize = 1000;
const COUNT: usize = 100_000;

fn consume(raw: &mut Raw, queue: &str, arguments: Table) -> Result {
    let (queue, consumer_tag, [no_local, exclusive], [no_ack, no_wait]) =
        (queue.into(), "".into(), [false; 2], [true; 2]);
    raw.send(Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments })
}

fn selecting(text: &str) -> Table {
    Table::default().with_string("x-selector", text)
}

fn publish(raw: &mut Raw, (exchange, key): (&str, &str), shop: usize) -> Result {
    let headers =
        Table::default().with_integer("shop", shop as i64).with_integer("total", 150).with_string("region", "eu");
    raw.publish(exchange, key, &Properties::default().with(Property::Headers, Some(headers.view().as_bytes())))
}

fn receive(raw: &mut Raw, mut count: usize) -> Result {
    raw.until(|method| {
        count -= usize::from(matches!(method, Method::BasicDeliver { .. }));
        count == 0
    })
    .map(drop)
}

/// Each message matches one subscription. Selectors with an equality are looked up, and all others are tried in turn.
pub async fn subscriptions() -> Result {
    let kinds: [fn(usize) -> String; 2] = [
        |shop| format!("shop = {shop} AND total > 100"),
        |shop| format!("shop BETWEEN {shop} AND {shop} AND total > 100"),
    ];
    for selector in kinds {
        let nodes = Node::cluster::<3>().await?;
        let [mut subscriber, mut publisher] = [Raw::open(&nodes[0].amqp)?, Raw::open(&nodes[1].amqp)?];
        for (shop, queue) in (0..SUBSCRIPTIONS).map(|shop| (shop, format!("q{shop}"))) {
            subscriber.declare(&queue, false, Table::default())?;
            subscriber.bind(&queue, "amq.topic", "orders", selecting(&selector(shop)))?;
            consume(&mut subscriber, &queue, Table::default())?;
        }
        subscriber.count("q0")?;
        let began = Instant::now();
        let receiving = std::thread::spawn(move || receive(&mut subscriber, COUNT).is_ok());
        (0..COUNT).try_for_each(|number| publish(&mut publisher, ("amq.topic", "orders"), number % SUBSCRIPTIONS))?;
        publisher.count("q0")?;
        receiving.join().unwrap_or(false).then_some(()).ok_or("the subscriber failed")?;
        let rate = COUNT as f64 / began.elapsed().as_secs_f64();
        println!("{SUBSCRIPTIONS} subscriptions like \"{}\": {rate:.0} messages a second", selector(7));
    }
    Ok(())
}

/// The selector matches only the last of a million messages.
pub async fn long_queue() -> Result {
    let nodes = Node::cluster::<3>().await?;
    let (node, mut raw) = (&nodes[0], Raw::open(&nodes[0].amqp)?);
    raw.declare("q", false, Table::default())?;
    (0..1_000_000).try_for_each(|shop| publish(&mut raw, ("", "q"), shop))?;
    raw.count("q")?;
    beside(node, "a selector's scan of a million messages", async || {
        consume(&mut raw, "q", selecting("shop = 999999"))?;
        receive(&mut raw, 1)
    })
    .await?;
    let rate = || -> Result<f64> {
        let totals = perf::totals(perf::start(&node.uri(), "--json -u q -x 0 -q 1000 -D 400000")?)?;
        Ok(400_000.0 / totals["seconds"].as_f64().ok_or("it gave no time")?)
    };
    println!("another consumer of that queue takes {:.0} messages a second", rate()?);
    raw.close()?;
    println!("without the selector it takes {:.0}", rate()?);
    Ok(())
}
