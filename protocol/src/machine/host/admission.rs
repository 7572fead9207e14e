//! Which of an entry's records are applied, and which are deferred.
//!
//! Each record is charged what it has cost. Once a connection's records have used up the entry's allowance, the rest of
//! them go back to their proposer, and so does all else of that connection until the proposer says `Resume`. So no entry
//! takes long, whatever it asks for and whatever the topology has become, and a connection's records keep their order.

use crate::ConnectionId;
use crate::log::{Command, HostCommand, Record};
use crate::machine::{Notice, Step};
use std::collections::BTreeSet;

/// A record is allowed one unit of work for so many of its bytes, since the size of an entry is bounded anyway.
const BYTES_PER_WORK: u64 = 8;
/// A connection that has used less than this share of the allowance goes on, up to this many times the allowance.
const LIGHT_SHARE: u64 = 64;
const OVERDRAFT: u64 = 4;

pub(in crate::machine) struct Admission<'a> {
    allowance: u64,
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
        Record::Sender(_) | Record::Command(Command::Host(HostCommand::Credit { .. } | HostCommand::Resume(_))) => None,
        Record::Command(Command::Host(HostCommand::CloseConnection(connection))) => Some(*connection),
        Record::Command(Command::Host(_)) | Record::Enqueue(_) => Some(ConnectionId::OPERATOR),
        Record::DeadLetter(_) => Some(ConnectionId::DEAD_LETTERS),
        _ => sender,
    }
}

impl<'a> Admission<'a> {
    pub fn new(allowance: u32, deferred: &'a mut BTreeSet<ConnectionId>) -> Self {
        Self { allowance: allowance.into(), deferred, bytes: 0, run: None, sender: &[] }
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
        let all = excess(0, 0);
        !run.is_deferred
            && (all <= self.allowance || all <= OVERDRAFT * self.allowance && is_light() || !step.is_bounded)
    }

    #[inline]
    pub(super) fn count_applied(&mut self, record: &[u8]) {
        self.bytes += record.len() as u64;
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
