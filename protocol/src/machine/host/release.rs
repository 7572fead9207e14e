//! Every way in which a channel gives up what it holds.

use super::VirtualHost;
use crate::log::Outcome;
use crate::machine::queue::Owner;
use crate::machine::step::Step;
use crate::machine::{Effect, Notice};
use crate::{Cause, ChannelKey, ConnectionId, ConsumerId, Fault, NodeId, QueueId};

/// Who caused a channel's release. Only a client's release counts against the messages that the channel held.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Release {
    Client,
    Broker,
}

impl VirtualHost {
    pub(super) fn close_channel(&mut self, key: ChannelKey, cause: Release, step: &mut Step) {
        self.release(key, cause, step);
        step.send(key, Effect::Closed);
    }

    pub(super) fn fail_channel(&mut self, key: ChannelKey, fault: Fault, publishing: bool, step: &mut Step) {
        self.release(key, Release::Client, step);
        self.sessions.mark_failed(key);
        step.send(key, Effect::Failed { fault, publishing });
    }

    /// Fails a channel for no fault of its client's.
    pub(super) fn dismiss_channel(&mut self, key: ChannelKey, fault: Fault, step: &mut Step) {
        self.release(key, Release::Broker, step);
        self.fail_channel(key, fault, false, step);
    }

    /// Whether giving the node up for lost would free anything.
    pub fn is_held_by(&self, node: NodeId) -> bool {
        self.sessions.is_held_by(node) || self.exclusive_queues_of(node).next().is_some()
    }

    /// Takes back all that a silent node holds. Its channels may yet return, and learn of this from the log.
    pub(in crate::machine) fn retire_node(&mut self, node: NodeId, step: &mut Step) {
        for key in self.sessions.channels_of(node) {
            if self.sessions.mqtt_client(key).is_some() {
                let fault = Cause::ConnectionForced.because("its session was taken back while this node was cut off");
                self.dismiss_channel(key, fault, step);
            } else if self.sessions.is_fenced(key) {
                let fault =
                    Cause::ResourceLocked.because("its lease or its link was taken back while this node was cut off");
                self.dismiss_channel(key, fault, step);
            } else if self.sessions.is_live(key) {
                let consumers = self.release(key, Release::Broker, step);
                step.send(key, Effect::Retired(consumers));
            }
        }
        for (owner, id) in Vec::from_iter(self.exclusive_queues_of(node)) {
            if let Some(queue) = self.remove_queue(id, step) {
                let notice = Notice::ExclusiveQueueLost { connection: owner.connection, queue: queue.name().clone() };
                step.effects.notify(node, notice);
            }
        }
    }

    /// Marks as redelivered all that may have been delivered ahead of an entry that was lost before this term.
    ///
    /// A replica delivers ahead only under an epoch that is on disk, and a clean stop leaves none.
    pub(in crate::machine) fn doubt_deliveries(&mut self, term: u64, step: &Step) {
        self.doubting_term = term;
        self.queues
            .iter_mut()
            .filter(|queue| !queue.channels().is_empty())
            .for_each(|queue| queue.doubt_lost_deliveries(step.index));
    }

    /// Does the same for a publish whose lost copy may have been delivered, to channels that have gone since.
    pub(super) fn doubt_publish(&mut self, queues: &[crate::QueueId], step: &Step) {
        for &id in queues {
            self.queues.get_mut(id).into_iter().for_each(|queue| queue.doubt_lost_deliveries(step.index));
        }
    }

    /// Takes back all that a node's last incarnation held. `alone` says that the whole broker has restarted.
    pub(in crate::machine) fn forget_node(&mut self, node: NodeId, alone: bool, step: &mut Step) {
        if alone {
            self.doubt_deliveries(self.doubting_term, step);
        }
        self.retire_node(node, step);
        for failed in self.sessions.channels_of(node) {
            self.sessions.remove(failed, None, (&mut self.queues, &mut self.dead_letters), step);
        }
        if alone {
            let transient = self.queues.iter().filter(|(_, queue)| !queue.definition().durable).map(|(id, _)| id);
            for id in Vec::from_iter(transient) {
                self.remove_queue(id, step);
            }
            let transient = self.topology.exchanges().filter(|(_, definition)| !definition.durable);
            self.topology.remove_exchanges(transient.map(|(name, _)| name.clone()).collect());
        }
    }

    /// Retires the channel's epochs and puts their messages back in their places. Returns the consumers that it had.
    fn release(&mut self, key: ChannelKey, cause: Release, step: &mut Step) -> Vec<ConsumerId> {
        self.leave_feed(key, step.now);
        for it in self.sessions.grouped_readers_of(key) {
            self.leave_reader_group((key, it), step);
        }
        let consumers = self.sessions.consumers_of(key);
        consumers.iter().for_each(|consumer| self.cancel(key, *consumer, step));
        let outcome = (cause == Release::Client || step.version < 2).then_some(Outcome::Fail);
        let mqtt_client = self.sessions.mqtt_client(key).cloned();
        self.sessions.remove(key, outcome, (&mut self.queues, &mut self.dead_letters), step);
        if let Some(client) = mqtt_client {
            self.leave_mqtt_session(&client, step);
        }
        consumers
    }

    pub(super) fn cancel(&mut self, key: ChannelKey, consumer: ConsumerId, step: &mut Step) {
        self.leave_reader_group((key, consumer), step);
        if let Some(id) = self.sessions.forget_consumer((key, consumer))
            && self.queues.change(id).is_some_and(|queue| queue.remove_consumer((key, consumer), step))
        {
            self.remove_queue(id, step);
        }
    }

    fn exclusive_queues_of(&self, node: NodeId) -> impl Iterator<Item = (Owner, QueueId)> {
        let owner = |connection| Owner { node, connection: ConnectionId(connection) };
        self.queues.exclusive_between(owner(0), owner(u64::MAX))
    }
}
