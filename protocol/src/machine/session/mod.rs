//! The sessions of a virtual host: what each channel consumes from, holds and leases.
//!
//! A delivery is held under the epoch of its channel-queue pair, and a settlement under any other epoch is dropped.

mod channel;
mod consume;
mod settle;

use super::collections::{Shared, SharedSet};
use super::dead_letters::DeadLetters;
use super::queue::{Held, Holdings, Item, Queue, Queues, first_miscount, no_queue};
use super::step::Step;
use super::{Answer, Effect, Notice};
use crate::checkpoint::HostRecord;
use crate::ids::FeedId;
use crate::log::Outcome;
use crate::{ChannelKey, Fault, Name, NodeId, QueueId};
pub use channel::FeedEnd;
use channel::{Channel, Pair};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The work for each queue that a closing channel has an epoch with.
const PAIR_COST: u64 = 8;

#[derive(Clone, Debug, Default)]
pub struct Sessions {
    /// Only channels that consume, get or have failed are here.
    channels: Shared<ChannelKey, Channel>,
    reply_addresses: SharedSet<Name>,
    /// A channel holds a lease until it closes or its node is lost. Its later requests are ignored, which fences it.
    leases: BTreeSet<Name>,
    last_fencing_token: u64,
    stale_settlements: u64,
    /// The channels that may have room again under their shared limits. It is empty between entries.
    with_room: Vec<ChannelKey>,
}

impl Sessions {
    #[inline]
    pub fn has_failed(&self, key: ChannelKey) -> bool {
        self.channels.get(key).is_some_and(|channel| channel.failed)
    }

    pub fn mark_failed(&mut self, key: ChannelKey) {
        self.channels.get_or_default(key).failed = true;
    }

    /// Whether the channel has anything that cannot be given back to it after its node's absence.
    pub fn is_fenced(&self, key: ChannelKey) -> bool {
        self.channels.get(key).is_some_and(Channel::is_fenced)
    }

    pub fn is_live(&self, key: ChannelKey) -> bool {
        self.channels.get(key).is_some_and(|channel| !channel.failed)
    }

    #[inline]
    pub fn feed_end(&self, key: ChannelKey) -> Option<&FeedEnd> {
        self.channels.get(key)?.feed_end.as_ref()
    }

    #[inline]
    pub fn written_feed(&self, key: ChannelKey) -> Option<FeedId> {
        if let FeedEnd::Writes(feed_id) = self.feed_end(key)? { Some(*feed_id) } else { None }
    }

    pub fn set_feed_end(&mut self, key: ChannelKey, end: FeedEnd) {
        self.channels.get_or_default(key).feed_end = Some(end);
    }

    pub fn take_feed_end(&mut self, key: ChannelKey) -> Option<FeedEnd> {
        self.channels.get_mut(key)?.feed_end.take()
    }

    pub fn mqtt_client(&self, key: ChannelKey) -> Option<&Name> {
        self.channels.get(key)?.mqtt_client.as_ref()
    }

    pub fn set_mqtt_client(&mut self, key: ChannelKey, client: Name) {
        self.channels.get_or_default(key).mqtt_client = Some(client);
    }

    pub fn claim(&mut self, key: ChannelKey, name: Name) -> Answer {
        Answer::Lease(self.leases.insert(name.clone()).then(|| {
            self.channels.get_or_default(key).leases.push(name);
            self.last_fencing_token += 1;
            self.last_fencing_token
        }))
    }

    /// Adds an address, or with `None` forgets all. In version 1 a channel had only one.
    pub fn set_reply_address(&mut self, key: ChannelKey, address: Option<Name>, version: u32) {
        let own = &mut self.channels.get_or_default(key).reply_addresses;
        if address.is_none() || version < 2 {
            std::mem::take(own).keys().for_each(|old| _ = self.reply_addresses.remove(old));
        }
        own.extend(address.clone());
        self.reply_addresses.extend(address);
    }

    pub fn forget_reply_address(&mut self, key: ChannelKey, address: &Name) {
        if self.channels.get_mut(key).is_some_and(|channel| channel.reply_addresses.remove(address).is_some()) {
            self.reply_addresses.remove(address);
        }
    }

    /// Declaring an address is how a server asks whether the client is still waiting for its reply.
    pub fn check_reply_address(&self, name: Name) -> Result<Answer, Fault> {
        match &*name == crate::message::REPLY_QUEUE || self.reply_addresses.contains_key(&name) {
            true => Ok(Answer::Queue { name, messages: 0, consumers: 1 }),
            false => Err(no_queue(&name)),
        }
    }

    pub fn channels_of(&self, node: NodeId) -> Vec<ChannelKey> {
        self.of_node(node).map(|(key, _)| key).collect()
    }

    /// Whether the node's channels hold anything.
    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.of_node(node).any(|(_, it)| !it.pairs.is_empty() || !it.reply_addresses.is_empty() || it.is_fenced())
    }

    fn of_node(&self, node: NodeId) -> impl Iterator<Item = (ChannelKey, &Channel)> {
        let onward = self.channels.0.iter_from(move |key| key.node < node);
        onward.take_while(move |(key, _)| key.node == node).map(|(key, channel)| (*key, &**channel))
    }

    /// Forgets a channel that has no consumers left. That retires its epochs, and settles what it held with `outcome`.
    pub fn remove(
        &mut self,
        key: ChannelKey,
        outcome: Option<Outcome>,
        (queues, dead_letters): (&mut Queues, &mut DeadLetters),
        step: &mut Step,
    ) {
        let Some(channel) = self.channels.0.remove(&key) else { return };
        channel.reply_addresses.keys().for_each(|address| _ = self.reply_addresses.remove(address));
        for name in &channel.leases {
            self.leases.remove(name);
            step.effects.announce(Notice::LeaseFreed);
        }
        let mut pairs = Arc::unwrap_or_clone(channel).pairs;
        while let Some((_, Pair { queue: id, held, .. })) = pairs.pop_first() {
            step.cost += PAIR_COST;
            let Some(queue) = queues.change(id) else { continue };
            queue.forget_channel(key);
            queue.settle(held, outcome, dead_letters, step);
        }
    }

    /// Cancels the consumers of a queue that has been deleted.
    pub fn forget_queue(&mut self, id: QueueId, queue: &Queue, step: &mut Step) {
        for (key, consumer) in queue.consumers() {
            self.channels.get_or_default(key).forget(consumer);
            step.send(key, Effect::Cancelled(consumer));
        }
        queue.channels().iter().for_each(|key| self.channels.get_or_default(*key).unpair(id));
    }

    /// Every delivery that a channel holds, with its queue.
    pub fn all_held(&self) -> impl Iterator<Item = (QueueId, &Item)> {
        let pairs = self.channels.0.values().flat_map(|channel| channel.pairs.values());
        pairs.flat_map(|pair| pair.held.values().map(|held| (pair.queue, &held.item)))
    }

    /// What these channels hold of one queue.
    pub fn held_of(&self, id: QueueId, channels: BTreeSet<ChannelKey>) -> impl Iterator<Item = (ChannelKey, &Held)> {
        channels.into_iter().flat_map(move |key| {
            let pairs = self.channels.get(key).into_iter().flat_map(|channel| channel.pairs.values());
            pairs.filter(move |pair| pair.queue == id).flat_map(|pair| pair.held.values()).map(move |held| (key, held))
        })
    }

    pub fn held_by(&self, key: ChannelKey) -> impl Iterator<Item = &Held> {
        self.channels.get(key).into_iter().flat_map(|channel| channel.pairs.values()).flat_map(|it| it.held.values())
    }

    /// Checks each channel's count, and returns what the channels hold of each queue.
    pub fn audit(&self) -> Result<BTreeMap<QueueId, Holdings>, String> {
        let mut holdings = BTreeMap::<QueueId, Holdings>::new();
        for (&key, channel) in self.channels.0.iter() {
            let mut prefetched = 0;
            for pair in channel.pairs.values() {
                let of_queue = holdings.entry(pair.queue).or_default();
                for held in pair.held.values() {
                    prefetched += u64::from(held.is_prefetched());
                    of_queue.all += 1;
                    of_queue.grouped += u64::from(held.item.group.is_some());
                    if let Some(id) = held.consumer {
                        *of_queue.by_consumer.entry((key, id)).or_default() += 1;
                    }
                }
            }
            let check = ("prefetched messages", channel.prefetched, prefetched);
            first_miscount([check], || format!("channel {}", key.id))?;
        }
        Ok(holdings)
    }

    /// The last fencing token that was given out, and the number of stale settlements.
    pub fn totals(&self) -> (u64, u64) {
        (self.last_fencing_token, self.stale_settlements)
    }

    /// Saves the sessions, and returns the channels that the next entry has to look at, for the `Pending` record.
    pub fn save(&self, out: &mut dyn FnMut(HostRecord)) -> Vec<ChannelKey> {
        let Self { channels, reply_addresses, with_room, leases: _, last_fencing_token: _, stale_settlements: _ } =
            self;
        for (&key, channel) in channels.0.iter() {
            channel.save(&mut |record| out(HostRecord::OfChannel { key, record }));
        }
        reply_addresses.keys().for_each(|address| out(HostRecord::ReplyAddress(address.clone())));
        with_room.clone()
    }

    /// Returns `None` if the record does not fit those before it, or is none of the sessions'.
    pub fn restore(&mut self, record: HostRecord) -> Option<()> {
        match record {
            HostRecord::Totals { last_lease, stale_settlements, .. } => {
                (self.last_fencing_token, self.stale_settlements) = (last_lease, stale_settlements);
            }
            HostRecord::OfChannel { key, record } => self.channels.get_or_default(key).restore(record)?,
            HostRecord::ReplyAddress(address) => _ = self.reply_addresses.add(address),
            HostRecord::Pending { channels, .. } => self.with_room = channels,
            _ => return None,
        }
        Some(())
    }

    /// Builds the indexes that no record holds.
    pub fn finish_restoring(&mut self, queues: &Queues) {
        for (id, (key, consumer)) in queues.iter().flat_map(|(id, queue)| queue.consumers().map(move |it| (id, it))) {
            if let Some(it) = self.channels.get_mut(key) {
                it.consumers.insert(consumer, id);
            }
        }
        self.leases.extend(self.channels.0.values().flat_map(|channel| channel.leases.iter().cloned()));
    }
}
