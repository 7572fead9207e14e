//! Every way in which a channel lets go of all that it holds.

use super::channel::{Channel, Pair};
use super::{Owner, VirtualHost};
use crate::fault::Fault;
use crate::log::Outcome;
use crate::machine::Step;
use crate::machine::effects::{Answer, Effect, Notice};
use crate::name::Name;
use crate::{ChannelKey, Code, ConnectionId, ConsumerId, NodeId, QueueId};
use std::sync::Arc;

/// Of a queue that a closing channel has had an epoch with.
const PAIR_COST: u64 = 8;

/// Whose doing it is that a channel lets go. Only a client's counts against the messages that it held.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Client,
    Broker,
}

impl VirtualHost {
    pub(super) fn close_channel(&mut self, key: ChannelKey, cause: Cause, step: &mut Step) {
        self.release(key, cause, step);
        step.send(key, Effect::Closed);
    }

    pub(super) fn fail_channel(&mut self, key: ChannelKey, fault: Fault, publishing: bool, step: &mut Step) {
        self.release(key, Cause::Client, step);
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
        match &*name == crate::amqp091::REPLY_QUEUE || self.reply_addresses.contains_key(&name) {
            true => Ok(Answer::Queue { name, messages: 0, consumers: 1 }),
            false => Err(Code::NotFound.because(format!("no queue '{name}'"))),
        }
    }

    /// Whether giving the node up for lost would free anything.
    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.channels_of(node)
            .any(|(_, channel)| !channel.pairs.is_empty() || channel.reply_address.is_some() || channel.is_fenced())
            || self.exclusive_queues_of(node).next().is_some()
    }

    /// Takes back all that a silent node holds. Its channels may yet return, and learn of this from the log.
    pub(in crate::machine) fn retire_node(&mut self, node: NodeId, step: &mut Step) {
        for key in Vec::from_iter(self.channels_of(node).map(|(key, _)| key)) {
            if self.channels.get(key).is_some_and(Channel::is_fenced) {
                let fault =
                    Code::ResourceLocked.because("its lease or its link was taken back while this node was cut off");
                self.release(key, Cause::Broker, step);
                self.fail_channel(key, fault, false, step);
            } else if self.channels.get(key).is_some_and(|channel| !channel.failed) {
                let consumers = self.release(key, Cause::Broker, step);
                step.send(key, Effect::Retired(consumers));
            }
        }
        for (owner, id) in Vec::from_iter(self.exclusive_queues_of(node)) {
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
        Vec::from_iter(self.channels_of(node).map(|(key, _)| key))
            .iter()
            .for_each(|key| _ = self.channels.0.remove(key));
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
        let exposed =
            self.queues.iter_mut().filter(|(_, it)| !it.channels.is_empty() && !it.settings.shows_delivery_count);
        exposed.for_each(|(_, queue)| queue.doubted_through = index);
    }

    /// Retires the channel's epochs and returns their messages to their original places. Gives the consumers it had.
    fn release(&mut self, key: ChannelKey, cause: Cause, step: &mut Step) -> Vec<ConsumerId> {
        self.leave_link(key, step.now);
        let consumers =
            self.channels.get(key).map_or(Vec::new(), |channel| channel.consumers.keys().copied().collect());
        for consumer in &consumers {
            self.cancel(key, *consumer, step);
        }
        let Some(channel) = self.channels.0.remove(&key) else { return consumers };
        channel.reply_address.iter().for_each(|address| _ = self.reply_addresses.remove(address));
        self.leases.give_up(&channel.leases, step);
        let outcome = (cause == Cause::Client || step.version < 2).then_some(Outcome::Fail);
        let mut pairs = Arc::unwrap_or_clone(channel).pairs;
        while let Some((_, Pair { queue: id, held, .. })) = pairs.pop_first() {
            step.cost += PAIR_COST;
            let Some(queue) = self.queues.get_mut(id) else { continue };
            queue.channels.remove(&key);
            queue.settle(held, outcome, &mut self.dead_letters, step);
            queue.stir(id, &mut self.stirred);
        }
        consumers
    }

    fn channels_of(&self, node: NodeId) -> impl Iterator<Item = (ChannelKey, &Channel)> {
        let onward = self.channels.0.iter_from(move |key| key.node < node);
        onward.take_while(move |(key, _)| key.node == node).map(|(key, channel)| (*key, &**channel))
    }

    fn exclusive_queues_of(&self, node: NodeId) -> impl Iterator<Item = (Owner, QueueId)> {
        let owner = |connection| Owner { node, connection: ConnectionId(connection) };
        self.exclusive_queues_between(owner(0), owner(u64::MAX))
    }
}
