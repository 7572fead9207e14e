//! What a channel holds.

use crate::checkpoint::{ChannelRecord, chunks};
use crate::ids::FeedId;
use crate::machine::collections::{SharedMap, SharedSet};
use crate::machine::queue::{Deliveries, Held, Item};
use crate::machine::{Checkout, Delivery};
use crate::{ConsumerId, Epoch, LogTime, Name, QueueId};
use std::collections::VecDeque;

#[derive(Clone, Debug, Default)]
pub(super) struct Channel {
    pub failed: bool,
    /// The live epochs. One whose queue was deleted stays until it has been settled.
    pub pairs: SharedMap<Epoch, Pair>,
    pub epochs: SharedMap<QueueId, Epoch>,
    pub consumers: SharedMap<ConsumerId, QueueId>,
    /// The limit on the unacked deliveries of all consumers together. Zero is no limit.
    pub shared_prefetch: u16,
    /// How many of the held deliveries count towards that limit.
    pub prefetched: u64,
    /// The consumers that wait for room under that limit, in turn.
    pub awaiting_room: VecDeque<ConsumerId>,
    pub reply_addresses: SharedSet<Name>,
    pub leases: Vec<Name>,
    pub feed_end: Option<FeedEnd>,
    /// The client id of the channel's MQTT session.
    pub mqtt_client: Option<Name>,
    /// The stream and the reader group of each reader that is in one.
    pub grouped_readers: SharedMap<ConsumerId, (QueueId, Name)>,
}

#[derive(Clone, Debug)]
pub enum FeedEnd {
    /// The channel reads the queue's feed of this name.
    Reads(QueueId, Name),
    Writes(FeedId),
    Copies(QueueId),
}

/// A channel-queue pair.
#[derive(Clone, Debug)]
pub(super) struct Pair {
    pub queue: QueueId,
    /// Numbers count from 1, and none is used again.
    pub last_number: u64,
    pub held: Deliveries,
}

impl Channel {
    /// Whether the channel has a lease, a feed, a session or a place in a reader group, none of which it can be given back.
    pub fn is_fenced(&self) -> bool {
        !self.leases.is_empty()
            || self.feed_end.is_some()
            || self.mqtt_client.is_some()
            || !self.grouped_readers.is_empty()
    }

    pub fn shared_room(&self) -> usize {
        match self.shared_prefetch {
            0 => usize::MAX,
            limit => u64::from(limit).saturating_sub(self.prefetched) as usize,
        }
    }

    /// Returns the consumer's queue.
    pub fn forget(&mut self, consumer: ConsumerId) -> Option<QueueId> {
        self.awaiting_room.retain(|other| *other != consumer);
        self.consumers.remove(&consumer)
    }

    /// Assigns the pair an epoch, unless it has one.
    pub fn pair(&mut self, queue: QueueId, fresh: Epoch) {
        if !self.epochs.contains_key(&queue) {
            self.epochs.insert(queue, fresh);
            self.pairs.get_or_insert_with(fresh, || Pair { queue, last_number: 0, held: Deliveries::default() });
        }
    }

    /// Forgets a deleted queue, but for the deliveries that are still to be settled.
    pub fn unpair(&mut self, queue: QueueId) {
        if let Some(epoch) = self.epochs.remove(&queue)
            && self.pairs.get(&epoch).is_some_and(|pair| pair.held.is_empty())
        {
            self.pairs.remove(&epoch);
        }
    }

    pub fn check_out(
        &mut self,
        mut checkout: Checkout,
        (consumer, no_ack): (Option<ConsumerId>, bool),
        since: LogTime,
        items: impl Iterator<Item = Item>,
    ) -> Option<Checkout> {
        checkout.epoch = *self.epochs.get(&checkout.queue)?;
        let Pair { held, last_number, .. } = self.pairs.get_mut(&checkout.epoch)?;
        checkout.first_number = *last_number + 1;
        held.append(items.map(|item| {
            let new = Held { item, consumer, no_ack, since };
            self.prefetched += u64::from(new.is_prefetched());
            let Item { message, returns, is_released, place, level, .. } = item;
            checkout.messages.push(Delivery { message, returns, is_released, place, level });
            *last_number += 1;
            (*last_number, new)
        }));
        Some(checkout)
    }
    pub fn save(&self, out: &mut dyn FnMut(ChannelRecord)) {
        // The channel's consumers are saved with their queues.
        let &Self {
            failed,
            ref pairs,
            ref epochs,
            shared_prefetch,
            prefetched,
            ref awaiting_room,
            ref reply_addresses,
            ref leases,
            ref feed_end,
            ref grouped_readers,
            ref mqtt_client,
            consumers: _,
        } = self;
        let awaiting_room = awaiting_room.iter().copied().collect();
        out(ChannelRecord::Open { failed, shared_prefetch, prefetched, awaiting_room });
        epochs.iter().for_each(|(&queue, &epoch)| out(ChannelRecord::Epoch { queue, epoch }));
        for (&epoch, &Pair { queue, last_number, ref held }) in pairs.iter() {
            out(ChannelRecord::Pair { epoch, queue, last_number });
            let deliveries = held.iter().map(|(number, held)| (*number, held.clone().into()));
            chunks(deliveries).for_each(|deliveries| out(ChannelRecord::Held { epoch, deliveries }));
        }
        reply_addresses.keys().for_each(|address| out(ChannelRecord::ReplyAddress(address.clone())));
        leases.iter().for_each(|name| out(ChannelRecord::Lease(name.clone())));
        for (&consumer, (stream, name)) in grouped_readers.iter() {
            out(ChannelRecord::InReaderGroup { consumer, stream: *stream, name: name.clone() });
        }
        if let Some(client) = mqtt_client {
            out(ChannelRecord::MqttClient(client.clone()));
        }
        match feed_end.clone() {
            Some(FeedEnd::Reads(queue, feed)) => out(ChannelRecord::ReadsFeed { queue, feed }),
            Some(FeedEnd::Writes(feed_id)) => out(ChannelRecord::WritesFeed(feed_id)),
            Some(FeedEnd::Copies(queue)) => out(ChannelRecord::WritesCopy(queue)),
            None => {}
        }
    }

    /// Returns `None` if the record does not fit those before it.
    pub fn restore(&mut self, record: ChannelRecord) -> Option<()> {
        match record {
            ChannelRecord::Open { failed, shared_prefetch, prefetched, awaiting_room } => {
                (self.failed, self.shared_prefetch) = (failed, shared_prefetch);
                (self.prefetched, self.awaiting_room) = (prefetched, awaiting_room.into());
            }
            ChannelRecord::Epoch { queue, epoch } => _ = self.epochs.insert(queue, epoch),
            ChannelRecord::Pair { epoch, queue, last_number } => {
                self.pairs.insert(epoch, Pair { queue, last_number, held: Deliveries::default() });
            }
            ChannelRecord::Held { epoch, deliveries } => {
                let Pair { held, last_number, .. } = self.pairs.get_mut(&epoch)?;
                for (number, delivery) in deliveries {
                    (held.last_key() < Some(&number) && number <= *last_number)
                        .then(|| held.insert(number, delivery.into()))?;
                }
            }
            ChannelRecord::ReplyAddress(address) => _ = self.reply_addresses.add(address),
            ChannelRecord::InReaderGroup { consumer, stream, name } => {
                _ = self.grouped_readers.insert(consumer, (stream, name))
            }
            ChannelRecord::MqttClient(client) => self.mqtt_client = Some(client),
            ChannelRecord::Lease(name) => self.leases.push(name),
            ChannelRecord::ReadsFeed { queue, feed } => self.feed_end = Some(FeedEnd::Reads(queue, feed)),
            ChannelRecord::WritesFeed(feed_id) => self.feed_end = Some(FeedEnd::Writes(feed_id)),
            ChannelRecord::WritesCopy(queue) => self.feed_end = Some(FeedEnd::Copies(queue)),
        }
        Some(())
    }
}
