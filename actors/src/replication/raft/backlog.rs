//! The records of connections that the machine has deferred, because they would have made an entry take too long.
//!
//! They are proposed again in pieces of about the size that the machine last took, with one such proposal on its way at
//! a time. So other clients' entries go between them, and wait for no more than one.

use super::pending::Pending;
use crate::runtime::{Budget, Permit};
use crate::shared::replica::{Batch, Order};
use lockstep_protocol::ConnectionId;
use lockstep_protocol::log::{ChannelCommand, Command, HostCommand, Record, RecordKind, Records};
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// The first piece is this share of an entry.
const FIRST_PIECE_SHARE: usize = 16;
/// A deferred byte counts as this many against its client's requests, since it takes that much longer to apply.
const CHARGE_PER_BYTE: usize = 8;
/// When the backlogs come to this many entries, the rest counts against the budget that all publishers share.
const UNCHARGED_ENTRIES: usize = 512;
const RETRIED_ENTRIES_PER_TICK: usize = 2;
const PAUSE_TICKS_MAX: usize = 50;

pub(super) struct Backlogs {
    all: BTreeMap<ConnectionId, Backlog>,
    entry_bytes: usize,
    /// The number of the proposal of pieces that is on its way.
    proposed: Option<u64>,
    bytes: usize,
    excess: Permit,
}

#[derive(Default)]
struct Backlog {
    /// What has come back of the proposals that are being waited for. It goes ahead of `held`.
    returned: Vec<Pending>,
    held: VecDeque<Pending>,
    bytes: usize,
    /// The last proposal that may have records of the connection, until it has been applied.
    awaited: Option<u64>,
    /// The proposal of its last piece, and that piece's size while it is on its way.
    last_turn: u64,
    sent_bytes: Option<usize>,
    piece_bytes: usize,
    /// How many of the bytes that were waiting at the last deferral have yet to be applied.
    older_bytes: usize,
    /// The ticks until its next piece may go.
    pause_ticks: usize,
    /// The charge to the client's budget, if the records are a client's.
    charge: Option<Permit>,
    /// The client was gone at the last check.
    is_abandoned: bool,
}

impl Backlogs {
    pub fn new(entry_bytes: usize, publishes: &Budget) -> Self {
        Self { all: BTreeMap::new(), entry_bytes, proposed: None, bytes: 0, excess: publishes.take(0) }
    }

    /// Takes deferred records, and returns whether their backlog is new. `last_number` is the latest proposal's.
    pub fn take_back(&mut self, connection: ConnectionId, records: Vec<u8>, last_number: u64) -> bool {
        let (is_new, piece_bytes) = (!self.all.contains_key(&connection), self.entry_bytes / FIRST_PIECE_SHARE);
        let fresh = || Backlog { awaited: Some(last_number), piece_bytes, ..Backlog::default() };
        let bytes = records.len();
        self.all.entry(connection).or_insert_with(fresh).returned.push(Batch::of_records(records).into());
        self.count(connection, bytes, 0);
        is_new
    }

    /// Returns the batch, unless it has to wait in a backlog.
    pub fn hold(&mut self, mut pending: Pending) -> Option<Pending> {
        let Some((connection, backlog)) = self.backlog_for(&mut pending) else { return Some(pending) };
        let bytes = pending.bytes();
        backlog.held.push_back(pending);
        self.count(connection, bytes, 0);
        None
    }

    /// Drops the guards of a batch whose proposal has been applied, unless they may be those of deferred records.
    pub fn release(&mut self, mut batch: Pending) {
        if matches!(batch.order, Order::BehindAll) {
            let guards = Arc::new(Mutex::new(batch.guards));
            let share = || Batch::default().guarded(guards.clone()).into();
            self.all.values_mut().for_each(|backlog| backlog.held.push_back(share()));
        } else if let Some((connection, backlog)) = self.backlog_for(&mut batch) {
            if let Some(last) = backlog.returned.last_mut() {
                last.guards.append(&mut batch.guards);
            }
            self.count(connection, 0, 0);
        }
    }

    /// Ends the backlogs that the machine is keeping up with, and returns what they still held.
    pub fn see_applied(&mut self, number: u64) -> Vec<Pending> {
        self.proposed.take_if(|proposed| *proposed <= number);
        let ended = self.all.extract_if(.., |_, backlog| {
            backlog.awaited.take_if(|awaited| *awaited <= number).is_some()
                && backlog.ends_after_round(self.entry_bytes)
        });
        let mut freed = Vec::new();
        for (connection, backlog) in ended {
            let (order, Backlog { held, bytes, charge, .. }) = (backlog.order(connection), backlog);
            self.bytes -= bytes;
            freed.extend(held.into_iter().map(|pending| pending.in_order(order.clone())));
            // The client stays charged until the last of it has been applied.
            freed.last_mut().into_iter().zip(charge).for_each(|(last, charge)| last.guards.push(Box::new(charge)));
        }
        self.charge_excess();
        freed
    }

    /// The batches of the proposal with this number, if one is due. Those that have waited longest come first.
    pub fn next_pieces(&mut self, number: u64, is_low_on_memory: impl FnOnce() -> bool) -> Option<Vec<Pending>> {
        if self.all.is_empty() || self.proposed.is_some() {
            return None;
        }
        // Fan-out multiplies what a publish takes, so the alarm has to stop even those that have been read.
        let may_go = is_low_on_memory().then_some((|kind| kind != RecordKind::Messages) as fn(RecordKind) -> bool);
        let ready = self.all.iter().filter(|(_, backlog)| backlog.awaited.is_none() && backlog.pause_ticks == 0);
        let mut turns = Vec::from_iter(ready.map(|(connection, backlog)| (backlog.last_turn, *connection)));
        turns.sort_unstable();
        let (mut pieces, mut bytes) = (Vec::<Pending>::new(), 0);
        for (_, connection) in turns {
            let Some(backlog) = self.all.get_mut(&connection).filter(|_| bytes < self.entry_bytes) else { break };
            let (before, order) = (backlog.bytes, backlog.order(connection));
            // Dead letters go on, since queues that are being drained wait for them.
            let piece = backlog.take_piece(may_go.filter(|_| connection != ConnectionId::DEAD_LETTERS));
            if piece.is_empty() && !backlog.held.is_empty() {
                continue;
            }
            let (sent, left) = (piece.iter().map(Pending::bytes).sum(), backlog.held.iter().map(Pending::bytes).sum());
            (backlog.awaited, backlog.last_turn, backlog.sent_bytes) = (Some(number), number, Some(sent));
            bytes += sent;
            pieces.push(Batch::of(HostCommand::Resume(connection)).in_order(Order::Free).into());
            pieces.extend(piece.into_iter().map(|pending| pending.in_order(order.clone())));
            self.count(connection, left, before);
        }
        self.proposed = (!pieces.is_empty()).then_some(number);
        self.proposed.map(|_| pieces)
    }

    pub fn tick(&mut self) {
        self.all.values_mut().for_each(|backlog| backlog.pause_ticks = backlog.pause_ticks.saturating_sub(1));
    }

    /// Drops what lost clients have left waiting, during a memory alarm. It is as if their requests had not been read,
    /// and the messages that they hold go back to other consumers.
    pub fn drop_abandoned(&mut self, is_gone: impl Fn(ConnectionId) -> bool) {
        let mut shrunk = Vec::new();
        for (&connection, backlog) in self.all.iter_mut().filter(|(_, it)| it.charge.is_some() && it.awaited.is_none())
        {
            // By the second check, the client's last batches have come through the mailbox.
            if std::mem::replace(&mut backlog.is_abandoned, is_gone(connection)) {
                backlog.held.iter_mut().for_each(|pending| pending.retain(ends_something));
                shrunk.push((connection, backlog.held.iter().map(Pending::bytes).sum(), backlog.bytes));
            }
        }
        for (connection, after, before) in shrunk {
            self.count(connection, after, before);
        }
    }

    /// Finds the batch's backlog, if it has one. From then on the batch counts against its client alone.
    fn backlog_for(&mut self, pending: &mut Pending) -> Option<(ConnectionId, &mut Backlog)> {
        let connection = pending.order.connection()?;
        let backlog = self.all.get_mut(&connection)?;
        if let Order::Client(_, requests) = &pending.order {
            backlog.charge.get_or_insert_with(|| requests.take(0));
        }
        pending.permits.clear();
        Some((connection, backlog))
    }

    fn count(&mut self, connection: ConnectionId, added: usize, removed: usize) {
        let Some(backlog) = self.all.get_mut(&connection) else { return };
        (backlog.bytes, self.bytes) = (backlog.bytes + added - removed, self.bytes + added - removed);
        backlog.charge.iter_mut().for_each(|charge| charge.resize(CHARGE_PER_BYTE * backlog.bytes));
        self.charge_excess();
    }

    fn charge_excess(&mut self) {
        self.excess.resize(self.bytes.saturating_sub(UNCHARGED_ENTRIES * self.entry_bytes));
    }
}

impl Backlog {
    fn order(&self, connection: ConnectionId) -> Order {
        match (&self.charge, connection) {
            (Some(charge), _) => Order::Client(connection, charge.budget()),
            (None, ConnectionId::DEAD_LETTERS) => Order::DeadLetters,
            (None, _) => Order::Operator,
        }
    }

    /// Sizes the next piece once the last has been applied or has come back. Returns whether the backlog can end.
    fn ends_after_round(&mut self, entry_bytes: usize) -> bool {
        let (returned, sent) = (std::mem::take(&mut self.returned), self.sent_bytes.take());
        if returned.is_empty() {
            self.piece_bytes = (2 * self.piece_bytes).clamp(1, entry_bytes);
            self.older_bytes = self.older_bytes.saturating_sub(sent.unwrap_or(0));
            // Records that went at full speed once more could be deferred, and so logged, any number of times.
            return self.held.is_empty() || self.older_bytes == 0 && sent >= Some(entry_bytes / 4 * 3);
        }
        self.older_bytes = self.bytes;
        if let Some(sent) = sent {
            let applied = sent.saturating_sub(returned.iter().map(Pending::bytes).sum());
            self.piece_bytes = (applied + applied / 4).min(entry_bytes);
            // Each try of a large record that has to wait is written to every replica's log.
            self.pause_ticks = ((sent - applied) / (RETRIED_ENTRIES_PER_TICK * entry_bytes)).min(PAUSE_TICKS_MAX);
        }
        returned.into_iter().rev().for_each(|pending| self.held.push_front(pending));
        false
    }

    fn take_piece(&mut self, may_go: Option<fn(RecordKind) -> bool>) -> Vec<Pending> {
        let (mut piece, mut bytes) = (Vec::new(), 0);
        while (bytes == 0 || bytes < self.piece_bytes)
            && let Some(mut next) = self.held.pop_front()
        {
            let rest = next.split_off(self.piece_bytes.saturating_sub(bytes), may_go);
            bytes += next.bytes();
            piece.extend((rest.is_none() || next.bytes() > 0).then_some(next));
            if let Some(rest) = rest {
                self.held.push_front(rest);
                break;
            }
        }
        piece
    }
}

fn ends_something(record: &[u8]) -> bool {
    matches!(
        Records::new(record).next(),
        Some(Ok(Record::Sender(_)
            | Record::Command(
                Command::Channel(ChannelCommand::Close | ChannelCommand::Dismiss)
                    | Command::Host(HostCommand::CloseConnection(_))
            )))
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use lockstep_protocol::log::put_transaction;

    #[test]
    fn a_large_record_that_keeps_coming_back_is_not_proposed_at_every_tick() {
        let (mut backlogs, mut record) = (Backlogs::new(1000, &Budget::new(1)), Vec::new());
        put_transaction(&mut record, &[0; 20_000]);
        backlogs.take_back(ConnectionId(1), record.clone(), 1);
        backlogs.see_applied(1);
        assert!(backlogs.next_pieces(2, || false).is_some());
        backlogs.take_back(ConnectionId(1), record, 2);
        backlogs.see_applied(2);
        let is_proposed = |_: &usize| {
            backlogs.tick();
            backlogs.next_pieces(3, || false).is_some()
        };
        assert_eq!((1..100).find(is_proposed), Some(10));
    }
}
