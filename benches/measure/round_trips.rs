//! Patterns in which a client waits for each step. On three nodes, the two clients use different ones.

use crate::Result;
use crate::brokers::Broker;
use crate::node::channel;
use futures_lite::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Consumer, PublisherConfirm};
use std::time::Instant;

const STEPS: u32 = 500;
const TRANSIENT: u8 = 1;
const PERSISTENT: u8 = 2;

pub async fn run() -> Result {
    for nodes in [1, 3] {
        for broker in Broker::all() {
            println!("{broker:?}, {nodes} nodes");
            let cluster = broker.start(nodes).await?;
            measure(&cluster.uris[0], &cluster.uris[1 % nodes]).await?;
        }
    }
    Ok(())
}

async fn measure(first: &str, second: &str) -> Result {
    for kind in ["classic", "quorum"] {
        let ((connection, client), (_other, server)) = (channel(first).await?, channel(second).await?);
        let (jobs, replies) = (&*format!("round-trips-{kind}"), &*format!("round-trips-{kind}-replies"));
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
        for queue in [jobs, replies] {
            client.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments.clone()).await?;
        }

        let confirming = connection.create_channel().await?;
        confirming.confirm_select(Default::default()).await?;
        let confirm =
            millis_each(2 * STEPS, async || Ok(send(&confirming, jobs, PERSISTENT).await?.await.map(drop)?)).await?;

        let get = millis_each(STEPS, async || {
            let got = server.basic_get(jobs.into(), Default::default()).await?.ok_or("the queue is empty")?;
            Ok(got.ack(Default::default()).await.map(drop)?)
        })
        .await?;

        server.basic_qos(1, Default::default()).await?;
        let mut consumer = consume(&server, jobs, false).await?;
        let prefetch_1 = millis_each(STEPS, async || {
            Ok(consumer.next().await.ok_or("it was cancelled")??.ack(Default::default()).await.map(drop)?)
        })
        .await?;
        server.basic_cancel(consumer.tag(), Default::default()).await?;

        let (mut requests, mut answers) = (consume(&server, jobs, true).await?, consume(&client, replies, true).await?);
        let request = millis_each(STEPS, async || {
            send(&client, jobs, TRANSIENT).await?;
            requests.next().await.ok_or("it was cancelled")??;
            send(&server, replies, TRANSIENT).await?;
            Ok(answers.next().await.ok_or("it was cancelled")?.map(drop)?)
        })
        .await?;

        print!("{kind:<8} confirm {confirm:.2} ms, get and ack {get:.2} ms, ");
        println!("prefetch 1 {prefetch_1:.2} ms, transient request and reply {request:.2} ms");
        for queue in [jobs, replies] {
            client.queue_delete(queue.into(), Default::default()).await?;
        }
    }
    Ok(())
}

async fn millis_each(steps: u32, mut step: impl AsyncFnMut() -> Result) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..steps {
        step().await?;
    }
    Ok(start.elapsed().as_secs_f64() * 1000.0 / f64::from(steps))
}

async fn send(channel: &Channel, queue: &str, mode: u8) -> Result<PublisherConfirm> {
    let properties = BasicProperties::default().with_delivery_mode(mode);
    Ok(channel.basic_publish("".into(), queue.into(), Default::default(), &[b'.'; 1024], properties).await?)
}

async fn consume(channel: &Channel, queue: &str, no_ack: bool) -> Result<Consumer> {
    let options = BasicConsumeOptions { no_ack, ..Default::default() };
    Ok(channel.basic_consume(queue.into(), "".into(), options, Default::default()).await?)
}
