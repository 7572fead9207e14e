//! What a channel holds, and every way in which it lets go of all of it.

use super::{Owner, VirtualHost, queue::Queue, ready::Item, settings::Return};
use crate::machine::{Answer, Checkout, Delivery, Effect, Notice, Step};
use crate::{
    ChannelId, Code, ConnectionId, ConsumerId, Epoch, Fault, LogTime, Name, NodeId, QueueId, ledger::Ledger,
    log::MessageRef,
};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque, btree_map::Entry};
use std::sync::Arc;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub(super) struct ChannelKey {
    pub node: NodeId,
    pub id: ChannelId,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Channel {
    pub failed: bool,
    /// The live epochs. One whose queue was deleted stays until it has been settled.
    pub pairs: BTreeMap<Epoch, Pair>,
    pub epochs: BTreeMap<QueueId, Epoch>,
    pub consumers: BTreeMap<ConsumerId, QueueId>,
    /// Zero is no limit.
    pub shared_prefetch: u16,
    /// How many of the deliveries that it holds count toward that limit.
    pub prefetched: u64,
    /// The consumers that wait for room under it, in turn.
    pub gated: VecDeque<ConsumerId>,
    reply_address: Option<Name>,
    pub leases: Vec<Name>,
    pub link_end: Option<LinkEnd>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(super) enum LinkEnd {
    /// A queue's feed of this name.
    Reads(QueueId, Name),
    Writes(Epoch),
    Copies(QueueId),
}

/// A channel-queue pair.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(super) struct Pair {
    pub queue: QueueId,
    pub held: Ledger<Held>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(super) struct Held {
    pub item: Item,
    /// Absent for a get.
    pub consumer: Option<ConsumerId>,
    pub no_ack: bool,
    pub since: LogTime,
}

#[derive(Clone, Copy)]
pub(super) struct Source {
    pub queue: QueueId,
    pub shows_count: bool,
    pub doubted_through: u64,
}

impl Held {
    pub fn is_prefetched(&self) -> bool {
        self.consumer.is_some() && !self.no_ack
    }
}

impl Channel {
    pub fn written_stream(&self) -> Option<Epoch> {
        if let Some(LinkEnd::Writes(stream)) = self.link_end { Some(stream) } else { None }
    }

    /// What it holds cannot be given back to it after its node's absence.
    fn is_fenced(&self) -> bool {
        !self.leases.is_empty() || self.link_end.is_some()
    }

    pub fn shared_room(&self) -> usize {
        match self.shared_prefetch {
            0 => usize::MAX,
            limit => u64::from(limit).saturating_sub(self.prefetched) as usize,
        }
    }

    /// Gives the consumer's queue.
    pub fn forget(&mut self, consumer: ConsumerId) -> Option<QueueId> {
        self.gated.retain(|gated| *gated != consumer);
        self.consumers.remove(&consumer)
    }

    /// Gives the pair an epoch, unless it has one.
    pub fn pair(&mut self, queue: QueueId, fresh: Epoch) {
        if let Entry::Vacant(vacancy) = self.epochs.entry(queue) {
            vacancy.insert(fresh);
            self.pairs.entry(fresh).or_insert(Pair { queue, held: Ledger::default() });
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
        Source { queue, shows_count, doubted_through }: Source,
        (consumer, no_ack): (Option<ConsumerId>, bool),
        since: LogTime,
        items: impl Iterator<Item = Item>,
    ) -> Option<Checkout> {
        let epoch = *self.epochs.get(&queue)?;
        let held = &mut self.pairs.get_mut(&epoch)?.held;
        let first_number = held.last_number() + 1;
        let messages = items.map(|item| {
            let new = Held { item, consumer, no_ack, since };
            self.prefetched += u64::from(new.is_prefetched());
            held.push(new);
            Delivery { message: item.message, returns: item.returns, is_released: item.is_released }
        });
        Some(Checkout { queue, epoch, shows_count, doubted_through, first_number, messages: messages.collect() })
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.pairs.values().flat_map(|pair| pair.held.iter().map(|(_, held)| held.item.message))
    }
}

impl VirtualHost {
    pub(super) fn close_channel(&mut self, key: ChannelKey, step: &mut Step) {
        self.release(key, step);
        step.send(key, Effect::Closed);
    }

    pub(super) fn fail_channel(&mut self, key: ChannelKey, fault: Fault, publishing: bool, step: &mut Step) {
        self.release(key, step);
        self.channels.get_or_default(key).failed = true;
        step.send(key, Effect::Failed { fault, publishing });
    }

    pub(super) fn set_reply_address(&mut self, key: ChannelKey, address: Option<Name>) {
        if let Some(old) = std::mem::replace(&mut self.channels.get_or_default(key).reply_address, address.clone()) {
            self.reply_addresses.remove(&old);
        }
        self.reply_addresses.extend(address);
    }

    /// Declaring an address is how a server asks whether the client is still waiting for its reply.
    pub(super) fn check_reply_address(&self, name: Name) -> Result<Answer, Fault> {
        match &*name == crate::amqp091::REPLY_QUEUE || self.reply_addresses.contains(&name) {
            true => Ok(Answer::Queue { name, messages: 0, consumers: 1 }),
            false => Err(Code::NotFound.because(format!("no queue '{name}'"))),
        }
    }

    /// Whether giving the node up for lost would free anything.
    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.channels
            .0
            .range(ChannelKey::all_of(node))
            .any(|(_, channel)| !channel.pairs.is_empty() || channel.reply_address.is_some() || channel.is_fenced())
            || !self.exclusive_queues_of(node).is_empty()
    }

    /// Takes back all that a silent node holds. Its channels may yet return, and learn of this from the log.
    pub(in crate::machine) fn retire_node(&mut self, node: NodeId, step: &mut Step) {
        for key in self.channels_of(node) {
            if self.channels.get(key).is_some_and(Channel::is_fenced) {
                let fault =
                    Code::ResourceLocked.because("its lease or its link was taken back while this node was cut off");
                self.fail_channel(key, fault, false, step);
            } else if self.channels.get(key).is_some_and(|channel| !channel.failed) {
                let consumers = self.release(key, step);
                step.send(key, Effect::Retired(consumers));
            }
        }
        for (owner, id) in self.exclusive_queues_of(node) {
            if let Some(queue) = self.remove_queue(id, step) {
                let notice = Notice::ExclusiveQueueLost { connection: owner.connection, queue: queue.name.clone() };
                step.effects.notify(node, notice);
            }
        }
    }

    /// Takes back all that a node's last incarnation held.
    pub(in crate::machine) fn forget_node(&mut self, node: NodeId, alone: bool, step: &mut Step) {
        if alone {
            self.doubt_lost_deliveries(step.index);
        }
        self.retire_node(node, step);
        self.channels.0.retain(|key, _| key.node != node);
        if alone {
            let transient = self.queues.0.iter().filter(|(_, queue)| !queue.definition.durable).map(|(id, _)| *id);
            for id in transient.collect::<Vec<_>>() {
                self.remove_queue(id, step);
            }
            let transient = self.exchanges.iter().filter(|(_, exchange)| !exchange.definition.durable);
            self.remove_exchanges(transient.map(|(name, _)| name.clone()).collect());
        }
    }

    /// A group of one delivers ahead of its syncs, but only under an epoch that is on disk. A clean stop leaves none.
    fn doubt_lost_deliveries(&mut self, index: u64) {
        let is_exposed = |queue: &&mut Arc<Queue>| !queue.channels.is_empty() && !queue.settings.shows_delivery_count;
        self.queues.0.values_mut().filter(is_exposed).for_each(|queue| Arc::make_mut(queue).doubted_through = index);
    }

    /// Retires the channel's epochs and returns their messages to their original places. Gives the consumers it had.
    fn release(&mut self, key: ChannelKey, step: &mut Step) -> Vec<ConsumerId> {
        self.leave_link(key, step.now);
        let consumers =
            self.channels.get(key).map_or(Vec::new(), |channel| channel.consumers.keys().copied().collect());
        for consumer in &consumers {
            self.cancel(key, *consumer, step);
        }
        let Some(channel) = self.channels.0.remove(&key) else { return consumers };
        channel.reply_address.iter().for_each(|address| _ = self.reply_addresses.remove(address));
        self.leases.give_up(&channel.leases, step);
        for Pair { queue: id, held } in Arc::unwrap_or_clone(channel).pairs.into_values() {
            let Some(queue) = self.queues.get_mut(id) else { continue };
            queue.channels.remove(&key);
            for held in held.into_values() {
                queue.unacked -= 1;
                queue.requeue(held.item, Some((Return::Failed, step.now)), &mut self.dead_letters);
            }
            queue.stir(id, &mut self.stirred);
        }
        consumers
    }

    fn channels_of(&self, node: NodeId) -> Vec<ChannelKey> {
        self.channels.0.range(ChannelKey::all_of(node)).map(|(key, _)| *key).collect()
    }

    fn exclusive_queues_of(&self, node: NodeId) -> Vec<(Owner, QueueId)> {
        let owner = |connection| Owner { node, connection: ConnectionId(connection) };
        self.exclusive_queues_between(owner(0), owner(u64::MAX))
    }
}
