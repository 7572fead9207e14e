//! Short forms of what the tests ask of lapin.

use crate::soon;
use futures_lite::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Consumer, ErrorKind, PublisherConfirm};

pub fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in fields {
        table.insert(name.into(), value);
    }
    table
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

pub fn numbered(numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

pub fn body(delivery: &Delivery) -> String {
    String::from_utf8_lossy(&delivery.data).trim_end().into()
}

/// The reply code and text with which the broker refused something.
pub fn refusal<T>(result: lapin::Result<T>) -> (u16, String) {
    match result.err().expect("the broker refuses").kind() {
        ErrorKind::ProtocolError(error) => (error.get_id(), error.get_message().to_string()),
        other => panic!("not an AMQP error: {other:?}"),
    }
}

pub async fn next(consumer: &mut Consumer) -> Delivery {
    soon(consumer.next()).await.expect("the consumer is not cancelled").unwrap()
}

pub trait Shorthand {
    async fn declare(&self, queue: &str) -> u32;
    async fn declare_with(&self, queue: &str, arguments: FieldTable) -> lapin::Result<u32>;
    async fn count(&self, queue: &str) -> lapin::Result<u32>;
    async fn bind(&self, queue: &str, exchange: &str, key: &str);
    async fn send(&self, exchange: &str, key: &str, body: &str) -> PublisherConfirm;
    async fn send_with(&self, exchange: &str, key: &str, body: &str, properties: BasicProperties) -> PublisherConfirm;
    /// Publishes all of them, and then waits for their confirms.
    async fn fill(&self, queue: &str, bodies: impl IntoIterator<Item = impl AsRef<str>>);
    async fn subscribe(&self, queue: &str) -> Consumer;
    async fn get(&self, queue: &str) -> Option<Delivery>;
    async fn drain(&self, queue: &str) -> Vec<String>;
}

impl Shorthand for Channel {
    async fn declare(&self, queue: &str) -> u32 {
        self.declare_with(queue, table([("x-queue-type", text("quorum"))])).await.unwrap()
    }

    async fn declare_with(&self, queue: &str, arguments: FieldTable) -> lapin::Result<u32> {
        Ok(soon(self.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments)).await?.message_count())
    }

    async fn count(&self, queue: &str) -> lapin::Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(soon(self.queue_declare(queue.into(), passive, table([]))).await?.message_count())
    }

    async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        self.queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), table([])).await.unwrap();
    }

    async fn send(&self, exchange: &str, key: &str, body: &str) -> PublisherConfirm {
        self.send_with(exchange, key, body, BasicProperties::default()).await
    }

    async fn send_with(&self, exchange: &str, key: &str, body: &str, properties: BasicProperties) -> PublisherConfirm {
        soon(self.basic_publish(exchange.into(), key.into(), Default::default(), body.as_bytes(), properties))
            .await
            .unwrap()
    }

    async fn fill(&self, queue: &str, bodies: impl IntoIterator<Item = impl AsRef<str>>) {
        let mut confirms = Vec::new();
        for body in bodies {
            confirms.push(self.send("", queue, body.as_ref()).await);
        }
        for confirm in confirms {
            assert_eq!(soon(confirm).await.unwrap(), Confirmation::Ack(None));
        }
    }

    async fn subscribe(&self, queue: &str) -> Consumer {
        soon(self.basic_consume(queue.into(), "".into(), Default::default(), table([]))).await.unwrap()
    }

    async fn get(&self, queue: &str) -> Option<Delivery> {
        soon(self.basic_get(queue.into(), BasicGetOptions::default())).await.unwrap().map(|got| got.delivery)
    }

    async fn drain(&self, queue: &str) -> Vec<String> {
        let mut bodies = Vec::new();
        while let Some(got) = soon(self.basic_get(queue.into(), BasicGetOptions { no_ack: true })).await.unwrap() {
            bodies.push(body(&got));
        }
        bodies
    }
}
