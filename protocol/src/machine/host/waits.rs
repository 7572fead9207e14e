//! Records that have to wait for work that takes several entries. They are [deferred](super::admission), so that a
//! client never sees that work half done.

use super::publish::TransactionLoad;
use super::{Caller, VirtualHost};
use crate::QueueId;
use crate::log::{ChannelCommand, Command, Definition, FeedCommand, HostCommand, Record};
use crate::machine::Step;
use crate::machine::queue::Owner;
use crate::machine::topology::Route;

/// The work of deleting a queue, not counting its bindings.
const REMOVAL_WORK: u64 = 32;

impl VirtualHost {
    /// Returns whether the record has to be deferred. This may do some of the work that it waits for.
    pub(super) fn must_wait<'a>(
        &mut self,
        record: &Record<'a>,
        caller: Option<Caller>,
        route: &mut Route<'a>,
        step: &mut Step,
    ) -> bool {
        match record {
            Record::Publish(publish) => {
                self.dead_letters.is_crowded()
                    && self.topology.route_from_client(&self.queues, publish, route).is_ok()
                    && route.queues.iter().filter_map(|id| self.queues.get(*id)).any(|queue| queue.would_park())
            }
            Record::Transaction(records) => {
                let looked_at = match records.clone().next() {
                    _ if self.dead_letters.is_crowded() => usize::MAX,
                    // A withdrawal comes first.
                    Some(Ok(Record::Command(_))) => 1,
                    _ => 0,
                };
                let members = records.clone().take(looked_at).flatten();
                let may_wait = |it: &Record| matches!(it, Record::Publish(_) | Record::Command(Command::Channel(_)));
                let mut load = TransactionLoad::default();
                for member in members.filter(may_wait) {
                    if self.must_wait(&member, caller, route, step) {
                        return true;
                    } else if load.add(route, step).is_err() {
                        // The transaction is going to be refused.
                        break;
                    }
                }
                false
            }
            Record::Command(Command::Channel(command)) => {
                route.forget();
                self.command_must_wait(command, caller, step)
            }
            Record::Command(Command::Host(HostCommand::Define(definition))) => {
                self.topology.is_changing_policy() && matches!(**definition, Definition::Policy { .. })
            }
            Record::Command(Command::Host(HostCommand::AwaitPolicies)) => self.topology.is_changing_policy(),
            Record::Command(Command::Host(HostCommand::CloseConnection(connection))) => {
                route.forget();
                !self.remove_exclusive_queues(Owner { node: step.node, connection: *connection }, step)
            }
            _ => false,
        }
    }

    fn command_must_wait(&mut self, command: &ChannelCommand, caller: Option<Caller>, step: &mut Step) -> bool {
        use ChannelCommand::*;
        let id = match command {
            Get { queue: name, .. } | Purge(name) | CheckQueue(name) => self.queues.id_of(name),
            DeclareQueue { name, .. } | DeleteQueue { name, .. } => self.queues.id_of(name),
            Withdraw(withdrawal) => self.queues.id_of(&withdrawal.queue),
            Feed(feed) if let FeedCommand::Attach(attachment) = &**feed => self.queues.id_of(&attachment.queue),
            Drain(consumer) => caller.and_then(|caller| self.sessions.queue_of((caller.channel, *consumer))),
            _ => None,
        };
        let Some(id) = id else { return false };
        let now = step.now;
        let is_behind = |host: &Self, id: QueueId| {
            host.queues.get(id).is_some_and(|queue| match command {
                _ if queue.is_settling() => true,
                Get { .. } => queue.has_expiries_due(now),
                Drain(_) => queue.has_deliveries_due(),
                _ => false,
            })
        };
        is_behind(self, id) && {
            step.ask_for_all_work();
            self.queues.change(id);
            self.dispatch(step);
            is_behind(self, id)
        }
    }

    /// Removes as many of the owner's queues as there is work for, and at least one. Returns whether none is left.
    pub(super) fn remove_exclusive_queues(&mut self, owner: Owner, step: &mut Step) -> bool {
        let next = |host: &Self| host.queues.exclusive_between(owner, owner).next().map(|(_, id)| id);
        while let Some(id) = next(self) {
            step.ask_for_work(REMOVAL_WORK);
            self.remove_queue(id, step);
            if !step.goes_on_after(REMOVAL_WORK) {
                break;
            }
        }
        next(self).is_none()
    }
}
