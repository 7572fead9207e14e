//! Which of an entry's records are applied, and which are deferred.
//!
//! Each record is charged what it has cost. Once a connection's records have used up the entry's allowance, the rest of
//! them go back to their proposer, and so does all else of that connection until it says `Resume`. So no entry
//! takes long, whatever it asks for and whatever the topology has become, and a connection's records keep their order.
//!
//! A record is also deferred while it waits for work that takes several entries, so no client sees that half done.

use super::publish::TransactionLoad;
use super::{Caller, VirtualHost};
use crate::log::{ChannelCommand, Command, Definition, FeedCommand, HostCommand, Record};
use crate::machine::queue::{Owner, Queues};
use crate::machine::topology::Route;
use crate::machine::{Notice, Step};
use crate::{ConnectionId, QueueId};
use std::collections::BTreeSet;

/// The work of deleting a queue, not counting its bindings.
const REMOVAL_WORK: u64 = 32;
/// A record is allowed one unit of work for so many of its bytes, since the size of an entry is bounded anyway.
const BYTES_PER_WORK: u64 = 8;
/// A connection that has used less than this share of the allowance goes on, up to this many times the allowance.
const LIGHT_SHARE: u64 = 64;
const OVERDRAFT: u64 = 4;
/// Each consumer that a fan-out wakes adds this share of the allowance. Waking one takes several times that work anyway,
/// so the messages that follow are best delivered in the same turn.
const WOKEN_SHARE: u64 = 256;

pub(in crate::machine) struct Admission<'a> {
    allowance: u64,
    /// The most consumers that one record has woken.
    woken: u64,
    deferred: &'a mut BTreeSet<ConnectionId>,
    /// The total size of the records that have been applied.
    bytes: u64,
    run: Option<Run>,
    /// The last `Sender` record, until it has gone back ahead of a deferred record.
    sender: &'a [u8],
}

/// Consecutive records of one connection.
#[derive(Clone, Copy)]
struct Run {
    connection: ConnectionId,
    is_deferred: bool,
    cost_before: u64,
    bytes_before: u64,
}

/// The connection whose order the record has to keep. `sender` is the connection of the last `Sender` record.
pub(super) fn connection_of(record: &Record, sender: Option<ConnectionId>) -> Option<ConnectionId> {
    match record {
        Record::Sender(_) => None,
        Record::Command(Command::Host(
            HostCommand::Credit { .. } | HostCommand::Resume(_) | HostCommand::Matches(_) | HostCommand::Resent(_),
        )) => None,
        Record::Command(Command::Host(HostCommand::CloseConnection(connection))) => Some(*connection),
        Record::Command(Command::Host(_))
        | Record::Enqueue(_)
        | Record::Own(_)
        | Record::Rewrite(_)
        | Record::Restore(_) => Some(ConnectionId::OPERATOR),
        Record::DeadLetter(_) => Some(ConnectionId::DEAD_LETTERS),
        _ => sender,
    }
}

impl<'a> Admission<'a> {
    pub fn new(allowance: u32, deferred: &'a mut BTreeSet<ConnectionId>) -> Self {
        Self { allowance: allowance.into(), woken: 0, deferred, bytes: 0, run: None, sender: &[] }
    }

    pub(super) fn note_sender(&mut self, record: &'a [u8]) {
        self.sender = record;
    }

    pub(super) fn resume(&mut self, connection: ConnectionId) {
        self.deferred.remove(&connection);
        self.run = None;
    }

    /// Whether there is room for the connection's next record.
    #[inline]
    pub(super) fn admits(&mut self, connection: ConnectionId, step: &Step) -> bool {
        let run = self.run.filter(|run| run.connection == connection).unwrap_or_else(|| {
            let is_deferred = self.deferred.contains(&connection);
            *self.run.insert(Run { connection, is_deferred, cost_before: step.cost, bytes_before: self.bytes })
        });
        let excess = |cost: u64, bytes: u64| (step.cost - cost).saturating_sub((self.bytes - bytes) / BYTES_PER_WORK);
        let is_light = || excess(run.cost_before, run.bytes_before) <= self.allowance / LIGHT_SHARE;
        let all = excess(0, 0).saturating_sub(self.woken * self.allowance / WOKEN_SHARE);
        !run.is_deferred
            && (all <= self.allowance || all <= OVERDRAFT * self.allowance && is_light() || !step.is_bounded)
    }

    #[inline]
    pub(super) fn count_applied(&mut self, record: &[u8]) {
        self.bytes += record.len() as u64;
    }

    /// Notes the queues that a publish has been the first to change in this entry.
    #[inline]
    pub(super) fn count_woken(&mut self, queues: &Queues, changed: &[QueueId]) {
        if changed.len() as u64 > self.woken.max(1) {
            let is_woken = |id: &&QueueId| queues.get(**id).is_some_and(|queue| queue.has_deliveries_due());
            self.woken = self.woken.max(changed.iter().filter(is_woken).count() as u64);
        }
    }

    /// Sends a record back to its proposer, behind the last `Sender` record if it `needs_sender`.
    pub(super) fn defer(&mut self, connection: ConnectionId, record: &[u8], needs_sender: bool, step: &mut Step) {
        self.deferred.insert(connection);
        self.run.iter_mut().for_each(|run| run.is_deferred = true);
        if !step.effects.concerns(step.node) {
            return;
        }
        let sender = if needs_sender { std::mem::take(&mut self.sender) } else { &[] };
        match step.effects.notices.last_mut() {
            Some(Notice::Deferred { connection: same, records }) if *same == connection => {
                records.extend_from_slice(sender);
                records.extend_from_slice(record);
            }
            _ => step.effects.notices.push(Notice::Deferred { connection, records: [sender, record].concat() }),
        }
    }
}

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
                let (is_crowded, is_replaying) =
                    (self.dead_letters.is_crowded(), self.topology.is_replaying(&self.dead_letters));
                let would_park = |id: &QueueId| self.queues.get(*id).is_some_and(|queue| queue.would_park());
                (is_crowded || is_replaying)
                    && self.topology.route_publish(&self.queues, publish, route).is_ok()
                    && (is_crowded && route.queues.iter().any(would_park)
                        || is_replaying && !route.histories.is_empty())
            }
            Record::Transaction(records) => {
                let looked_at = match records.clone().next() {
                    _ if self.dead_letters.is_crowded() || self.topology.is_replaying(&self.dead_letters) => usize::MAX,
                    // A withdrawal comes first.
                    Some(Ok(Record::Command(_))) => 1,
                    _ => 0,
                };
                let members = records.clone().take(looked_at).flatten();
                let is_of_channel =
                    |it: &Record| matches!(it, Record::Publish(_) | Record::Command(Command::Channel(_)));
                let mut load = TransactionLoad::default();
                for member in members.filter(is_of_channel) {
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
            Record::Command(Command::Host(HostCommand::Define(definition))) => match &**definition {
                Definition::Policy { .. } => self.topology.is_changing_policy(),
                Definition::Binding(binding) => {
                    self.dead_letters.is_crowded() && self.topology.has_history(&binding.source)
                }
                _ => false,
            },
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
            Bind(binding) => return self.dead_letters.is_crowded() && self.topology.has_history(&binding.source),
            DescribeQueue(name) => self.queues.id_of(name),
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
                Drain(_) => queue.has_deliveries_due() || queue.has_placing_due(),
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
