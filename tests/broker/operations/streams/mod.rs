//! Streams. `tests/python/test_streams.py` has those that need a client of the stream protocol or of AMQP 1.0.

mod operating;
mod reading;
mod retention;
pub mod stream_protocol;
mod transactions;

use crate::client::{Shorthand, body, next, table, text};
use crate::soon;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Consumer};

pub(crate) async fn declare_stream<const N: usize>(channel: &Channel, name: &str, arguments: [(&str, AMQPValue); N]) {
    let mut arguments = table(arguments);
    arguments.insert("x-queue-type".into(), text("stream"));
    channel.declare_with(name, arguments).await.unwrap();
}

async fn subscribe(channel: &Channel, stream: &str, arguments: FieldTable) -> lapin::Result<Consumer> {
    soon(channel.basic_consume(stream.into(), "".into(), Default::default(), arguments)).await
}

async fn read_from(channel: &Channel, stream: &str, start: AMQPValue) -> Consumer {
    subscribe(channel, stream, table([("x-stream-offset", start)])).await.unwrap()
}

fn offset_of(delivery: &Delivery) -> i64 {
    delivery.properties.headers().as_ref().unwrap().inner()["x-stream-offset"].as_long_long_int().unwrap()
}

/// Acks the next messages, and returns their offsets and bodies.
async fn take(consumer: &mut Consumer, count: usize) -> Vec<(i64, String)> {
    let mut taken = Vec::new();
    for _ in 0..count {
        let delivery = next(consumer).await;
        taken.push((offset_of(&delivery), body(&delivery)));
        delivery.ack(Default::default()).await.unwrap();
    }
    taken
}

/// All that the stream holds, which must not change meanwhile.
pub(crate) async fn replay(channel: &Channel, stream: &str) -> Vec<(i64, String)> {
    let count = channel.count(stream).await.unwrap() as usize;
    take(&mut read_from(channel, stream, text("first")).await, count).await
}

/// Messages whose bodies are their offsets.
fn own_offsets(offsets: std::ops::Range<i64>) -> Vec<(i64, String)> {
    offsets.map(|offset| (offset, offset.to_string())).collect()
}

async fn append_with_header(channel: &Channel, stream: &str, header: (&str, &str), body: &str) {
    let properties = BasicProperties::default().with_headers(table([(header.0, text(header.1))]));
    assert!(channel.send_with("", stream, body, properties).await.await.unwrap().is_ack());
}
