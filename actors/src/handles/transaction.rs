//! Transactions on a handle.

use super::channel::Awaited;
use super::{Channel, Delivery};
use crate::channel::Staged;
use crate::shared::content::{Error, Message};
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::Outcome;
use lockstep_protocol::message::is_reply_address;

/// Publishes and settlements that take effect together, across queues, or not at all.
///
/// If it is dropped, or its commit is refused, nothing is published and its deliveries go back to their queues.
#[derive(Debug)]
#[must_use = "nothing happens until it is committed"]
pub struct Transaction {
    channel: Channel,
    staged: Staged<(Delivery, Outcome)>,
}

impl Transaction {
    /// Adds a publish. A transaction holds up to 160 MiB.
    pub fn publish(&mut self, exchange: &str, key: &str, message: impl Into<Message>) -> Result<(), Error> {
        if exchange.is_empty() && is_reply_address(key.as_bytes()) {
            return Err(Error::Invalid("a direct reply is not stored, so it cannot be in a transaction".into()));
        }
        let (message, session) = (message.into(), self.channel.session());
        session.state().check_open()?;
        let record = message.record(session.context.settings.message_bytes_max, exchange, key, false)?;
        let write = |out: &mut Vec<u8>| {
            record(out);
            Ok(())
        };
        self.staged.publish(None, write).map_err(Error::of)
    }

    /// Adds the ack of a delivery, which has to be from the same channel.
    pub fn ack(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.settle(delivery, Outcome::Ack)
    }

    /// Adds the [rejection](Delivery::reject) of a delivery, which has to be from the same channel.
    pub fn reject(&mut self, delivery: Delivery) -> Result<(), Error> {
        self.settle(delivery, Outcome::Discard)
    }

    /// Commits the transaction, and resolves once all of it is synced to disk on a majority of the nodes.
    pub async fn commit(mut self) -> Result<(), Error> {
        if !self.staged.records.is_empty() {
            self.channel.wait_to_publish().await?;
        }
        let settled =
            self.staged.settled.iter_mut().filter_map(|(delivery, outcome)| Some((delivery.tag.take()?, *outcome)));
        let commit =
            Request::Transaction { records: std::mem::take(&mut self.staged.records), settled: settled.collect() };
        let answer = self.channel.session().state().ask(commit)?;
        Awaited(&self.channel, answer).take().await.map(drop)
    }

    fn settle(&mut self, delivery: Delivery, outcome: Outcome) -> Result<(), Error> {
        if !std::ptr::eq(delivery.channel.session(), self.channel.session()) {
            return Err(Error::Invalid("the delivery is from another channel than the transaction".into()));
        }
        self.staged.settled.push((delivery, outcome));
        Ok(())
    }
}

impl Channel {
    /// Begins a transaction: publishes and acks that take effect together. A channel may have any number open.
    pub fn transaction(&self) -> Transaction {
        Transaction { channel: self.clone(), staged: Staged::default() }
    }
}
