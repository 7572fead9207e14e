//! Transactions on a handle.

use super::channel::Awaited;
use super::{Channel, Delivery};
use crate::content::{Error, Message};
use crate::mailboxes::Input;
use lockstep_protocol::amqp091::is_reply_address;
use lockstep_protocol::limits::TRANSACTION_BYTES_MAX;
use lockstep_protocol::log::Outcome;

/// Publishes and settlements that take effect together, across queues, or not at all.
///
/// If it is dropped, or its commit is refused, nothing is published and its deliveries go back to their queues.
#[derive(Debug)]
#[must_use = "nothing happens until it is committed"]
pub struct Transaction {
    channel: Channel,
    records: Vec<u8>,
    settled: Vec<(Delivery, Outcome)>,
}

impl Transaction {
    pub(super) fn new(channel: Channel) -> Self {
        Self { channel, records: Vec::new(), settled: Vec::new() }
    }

    /// Adds a publish. A transaction holds up to 160 MiB.
    pub fn publish(&mut self, exchange: &str, key: &str, message: impl Into<Message>) -> Result<(), Error> {
        if exchange.is_empty() && is_reply_address(key.as_bytes()) {
            return Err(Error::Invalid("a direct reply is not stored, so it cannot be in a transaction".into()));
        }
        let (message, before) = (message.into(), self.records.len());
        let session = self.channel.session();
        session.state().check_open()?;
        let record = message.record(&session.context.settings, exchange, key, false)?;
        record(&mut self.records);
        if self.records.len() > TRANSACTION_BYTES_MAX {
            self.records.truncate(before);
            return Err(Error::Invalid(format!(
                "the transaction would exceed the limit of {TRANSACTION_BYTES_MAX} bytes"
            )));
        }
        Ok(())
    }

    /// Adds the ack of a delivery, which has to be from the same channel.
    pub fn ack(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.settle(delivery, Outcome::Ack)
    }

    /// Adds the [rejection](Delivery::reject) of a delivery, which has to be from the same channel.
    pub fn reject(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.settle(delivery, Outcome::Discard)
    }

    /// Resolves once all of it is synced to disk on a majority of the nodes.
    pub async fn commit(mut self) -> Result<(), Error> {
        if !self.records.is_empty() {
            self.channel.wait_to_publish().await?;
        }
        let settled = self.settled.iter_mut().filter_map(|(delivery, outcome)| Some((delivery.tag.take()?, *outcome)));
        let commit = Input::Transaction { records: std::mem::take(&mut self.records), settled: settled.collect() };
        let answer = self.channel.session().state().ask(commit)?;
        Awaited(&self.channel, answer).take().await.map(drop)
    }

    fn settle(&mut self, delivery: Delivery, outcome: Outcome) -> Result<(), Error> {
        if !delivery.channel.is_same(&self.channel) {
            return Err(Error::Invalid("the delivery is from another channel than the transaction".into()));
        }
        self.settled.push((delivery, outcome));
        Ok(())
    }
}

impl Channel {
    /// Begins publishes and acks that take effect together. A channel may have any number of transactions open.
    pub fn transaction(&self) -> Transaction {
        Transaction::new(self.clone())
    }
}
