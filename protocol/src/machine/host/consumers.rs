//! A queue's consumers, and whose turn it is.

use super::channel::ChannelKey;
use crate::{ConsumerId, limits::CONSUMER_CREDIT_BYTES, log::Subscription};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeMap;

pub(super) type ConsumerKey = (ChannelKey, ConsumerId);

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(super) struct Consumer {
    /// Zero is no limit.
    prefetch: u16,
    unacked: u64,
    /// In bytes. One message may overdraw it, so that none is too large to deliver.
    credit: i64,
    /// Its key in the line, while it has room.
    ticket: Option<u64>,
}

impl Consumer {
    pub fn has_room(&self) -> bool {
        self.credit > 0 && (self.prefetch == 0 || self.unacked < self.prefetch.into())
    }

    pub fn take(&mut self, cost: u32) {
        self.unacked += 1;
        self.credit -= i64::from(cost);
    }

    pub fn settle(&mut self, count: u64) {
        self.unacked = self.unacked.saturating_sub(count);
    }

    /// The cap keeps credit that was on its way to a retired consumer from adding to its successor's.
    pub fn renew(&mut self, bytes: u32) {
        self.credit = (self.credit + i64::from(bytes)).min(CONSUMER_CREDIT_BYTES.into());
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Consumers {
    all: BTreeMap<ConsumerKey, Consumer>,
    /// Those with room, so that a delivery costs the same however many have none.
    line: BTreeMap<u64, ConsumerKey>,
    last_ticket: u64,
}

impl Consumers {
    pub fn len(&self) -> u64 {
        self.all.len() as u64
    }

    pub fn keys(&self) -> impl Iterator<Item = ConsumerKey> {
        self.all.keys().copied()
    }

    pub fn add(&mut self, channel: ChannelKey, subscription: &Subscription) {
        let key = (channel, subscription.consumer);
        let prefetch = if subscription.no_ack { 0 } else { subscription.prefetch };
        self.all.insert(key, Consumer { prefetch, unacked: 0, credit: CONSUMER_CREDIT_BYTES.into(), ticket: None });
        self.update(key, |_| ());
    }

    pub fn remove(&mut self, key: ConsumerKey) {
        if let Some(ticket) = self.all.remove(&key).and_then(|consumer| consumer.ticket) {
            self.line.remove(&ticket);
        }
    }

    /// Changes a consumer, and puts it at the back of the line if that gave it room.
    pub fn update(&mut self, key: ConsumerKey, change: impl FnOnce(&mut Consumer)) {
        let Some(consumer) = self.all.get_mut(&key) else { return };
        change(consumer);
        if consumer.ticket.is_none() && consumer.has_room() {
            self.last_ticket += 1;
            consumer.ticket = Some(self.last_ticket);
            self.line.insert(self.last_ticket, key);
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.line.is_empty()
    }

    /// Serves the first in line. `serve` is told whether it is the only one, and so may take all it has room for.
    pub fn take_turn(&mut self, serve: impl FnOnce(ConsumerKey, &mut Consumer, bool)) {
        let Some((_, key)) = self.line.pop_first() else { return };
        let alone = self.line.is_empty();
        self.update(key, |consumer| {
            consumer.ticket = None;
            serve(key, consumer, alone);
        });
    }
}
