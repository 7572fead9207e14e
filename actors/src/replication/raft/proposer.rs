//! Gets this incarnation's batches into the log, once each and in order, whoever leads.

use super::Driver;
use super::backlog::Backlogs;
use super::pending::Pending;
use crate::shared::context::Context;
use crate::shared::meters::Histogram;
use crate::shared::replica::{Applied, Batch, Order, Replica, ToGroup, ToRaft};
use bytes::Bytes;
use lockstep_protocol::limits::{ENTRY_BYTES_MAX, RECORD_BYTES_MAX};
use lockstep_protocol::log::{GroupCommand, HostCommand, Origin, put_command};
use lockstep_protocol::message::BLOCK_BYTES;
use lockstep_protocol::peer::{Frame, Head};
use lockstep_protocol::{ConnectionId, GroupId};
use std::collections::VecDeque;
use std::time::Duration;
use tokio::time::Instant;

/// With this many proposals unapplied, batches wait and share an entry, until they come to `ENTRY_BYTES`.
const UNAPPLIED_SMALL_MAX: usize = 8;
const ENTRY_BYTES: usize = 256 << 10;

/// A larger batch is cut. With its origin, an entry then fits in one block, unless it is one record.
const CUT_BYTES: usize = BLOCK_BYTES as usize - (4 << 10);
const _: () = assert!(CUT_BYTES + RECORD_BYTES_MAX <= ENTRY_BYTES_MAX);
/// A replica that runs ahead answers some requests ahead of the sync, so a step-by-step client needs more proposals.
const UNAPPLIED_TINY_MAX: usize = 64;
const TINY_BYTES: usize = 4 << 10;

/// Without progress for this long, all that is unapplied is sent again. The wait doubles, for large entries' sake.
const STALL_TICKS: u32 = 10;
const STALL_TICKS_MAX: u32 = 40;

/// How long a batch that can wait does so for another, with which to share a sync.
const SHARED_SYNC_WAIT: Duration = Duration::from_millis(10);

const REGISTER_RETRY_TICKS: u64 = 5;

pub(super) struct Proposer {
    /// This incarnation, with the number of the last proposal made.
    origin: Origin,
    entry_bytes: usize,
    cut_bytes: usize,
    backlogs: Backlogs,
    /// A backlog has ended, and its rest may have been queued after a batch that has to be behind all others.
    has_ended_backlog: bool,
    waiting: VecDeque<Pending>,
    waiting_bytes: usize,
    /// Something that is waiting should go now.
    is_urgent: bool,
    is_timer_set: bool,
    unapplied: VecDeque<Proposal>,
    /// How many of the unapplied proposals the present leader has been sent.
    sent: usize,
    stalled_ticks: u32,
    stall_limit: u32,
    pub is_registered: bool,
    next_registration_tick: u64,
}

struct Proposal {
    number: u64,
    data: Bytes,
    made: Instant,
    /// The term in which it was first sent, and whether its data says so.
    first_term: Option<u64>,
    is_marked: bool,
    /// The proposal's batches, without their records.
    batches: Vec<Pending>,
}

impl Proposal {
    /// Returns the data to send. An earlier term's copy may have been delivered and then lost, so the machine is told of it.
    fn for_term(&mut self, term: u64) -> Bytes {
        let first_term = *self.first_term.get_or_insert(term);
        if first_term < term && !std::mem::replace(&mut self.is_marked, true) {
            let (origin, records) = self.data.split_at(Origin::ENCODED_LEN);
            let mut data = origin.to_vec();
            put_command(&mut data, HostCommand::Resent(first_term));
            data.extend_from_slice(records);
            self.data = data.into();
        }
        self.data.clone()
    }
}

impl Proposer {
    pub fn new(context: &Context, replica: &Replica) -> Self {
        Self {
            origin: Origin { node: context.id, incarnation: replica.incarnation, number: 0 },
            cut_bytes: context.settings.scaled(CUT_BYTES),
            backlogs: Backlogs::new(context.settings.scaled(ENTRY_BYTES), &replica.publish_budget),
            entry_bytes: context.settings.scaled(ENTRY_BYTES),
            has_ended_backlog: false,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            is_urgent: false,
            is_timer_set: false,
            unapplied: VecDeque::new(),
            sent: 0,
            stalled_ticks: 0,
            stall_limit: STALL_TICKS,
            is_registered: false,
            next_registration_tick: 0,
        }
    }

    pub fn end_wait(&mut self) {
        (self.is_urgent, self.is_timer_set) = (!self.waiting.is_empty(), false);
    }

    pub fn start_over(&mut self) {
        (self.sent, self.stalled_ticks, self.next_registration_tick) = (0, 0, 0);
    }

    /// Takes back deferred records, which the connection's later batches must not overtake.
    pub fn take_back(&mut self, connection: ConnectionId, records: Vec<u8>) {
        if self.backlogs.take_back(connection, records, self.origin.number) {
            self.waiting_bytes = 0;
            for pending in std::mem::take(&mut self.waiting) {
                self.line_up(pending);
            }
            self.is_urgent &= !self.waiting.is_empty();
        }
    }

    fn line_up(&mut self, pending: Pending) {
        if let Some(pending) = self.backlogs.hold(pending) {
            self.waiting_bytes += pending.bytes();
            self.waiting.push_back(pending);
        }
    }

    pub fn tick(&mut self, context: &Context, replica: &Replica) {
        self.backlogs.tick();
        if context.alarms.is_any_low_on_memory() {
            self.backlogs.drop_abandoned(|connection| !replica.clients.lock().connections.contains_key(&connection));
        }
        self.stalled_ticks = if self.unapplied.is_empty() { 0 } else { self.stalled_ticks + 1 };
        if self.stalled_ticks >= self.stall_limit {
            self.stall_limit = STALL_TICKS_MAX.min(2 * self.stall_limit);
            self.start_over();
        }
    }

    fn has_room_for_small(&self, runs_ahead: bool) -> bool {
        let are_tiny = || self.unapplied.iter().all(|proposal| proposal.data.len() <= TINY_BYTES);
        self.unapplied.len() < UNAPPLIED_SMALL_MAX
            || runs_ahead && self.unapplied.len() < UNAPPLIED_TINY_MAX && are_tiny()
    }

    fn seal(&mut self, runs_ahead: bool, is_low_on_memory: impl FnOnce() -> bool) {
        while self.is_urgent && self.has_room_for_small(runs_ahead) || self.waiting_bytes >= self.entry_bytes {
            let (mut batches, mut bytes) = (Vec::new(), 0);
            while bytes < self.entry_bytes
                && let Some(mut next) =
                    self.waiting.pop_front_if(|next| bytes == 0 || bytes + next.bytes() <= self.cut_bytes)
            {
                self.waiting_bytes -= next.bytes();
                if let Some(rest) = next.split_off(self.cut_bytes, None) {
                    self.waiting_bytes += rest.bytes();
                    self.waiting.push_front(rest);
                }
                bytes += next.bytes();
                batches.push(next);
            }
            self.is_urgent &= !self.waiting.is_empty();
            self.propose(batches);
        }
        if let Some(pieces) = self.backlogs.next_pieces(self.origin.number + 1, is_low_on_memory) {
            self.propose(pieces);
        }
    }

    fn propose(&mut self, mut batches: Vec<Pending>) {
        let bytes = Origin::ENCODED_LEN + batches.iter().map(Pending::bytes).sum::<usize>();
        assert!(bytes <= ENTRY_BYTES_MAX, "whoever makes a record has to refuse one of {bytes} bytes");
        let mut data = Vec::with_capacity(bytes);
        self.origin.number += 1;
        self.origin.write(&mut data);
        batches.iter_mut().for_each(|batch| batch.move_records_to(&mut data));
        let number = self.origin.number;
        self.unapplied.push_back(Proposal {
            number,
            data: data.into(),
            made: Instant::now(),
            first_term: None,
            is_marked: false,
            batches,
        });
    }

    fn release_through(&mut self, number: u64, commits: &Histogram) {
        while let Some(proposal) = self.unapplied.pop_front_if(|proposal| proposal.number <= number) {
            commits.record(proposal.made.elapsed());
            (self.sent, self.stalled_ticks, self.stall_limit) = (self.sent.saturating_sub(1), 0, STALL_TICKS);
            for batch in proposal.batches {
                if matches!(batch.order, Order::BehindAll) && std::mem::take(&mut self.has_ended_backlog) {
                    self.line_up(batch);
                    self.is_urgent = true;
                } else {
                    self.backlogs.release(batch);
                }
            }
        }
        for pending in self.backlogs.see_applied(number) {
            self.line_up(pending);
            (self.is_urgent, self.has_ended_backlog) = (true, true);
        }
    }
}

impl Driver {
    pub(super) fn take_batch(&mut self, batch: Batch) {
        let proposer = &mut self.proposer;
        if batch.can_wait && !std::mem::replace(&mut proposer.is_timer_set, true) {
            self.myself.send_after(SHARED_SYNC_WAIT, ToRaft::WaitOver);
        }
        let (can_wait, before) = (batch.can_wait, proposer.waiting.len());
        proposer.line_up(batch.into());
        proposer.is_urgent |= !can_wait && proposer.waiting.len() > before;
    }

    pub(super) fn send_proposals(&mut self) {
        if !self.proposer.is_registered {
            return self.register();
        } else if self.is_ahead_of_leader() {
            return;
        }
        self.proposer.seal(self.runs_ahead(), || self.context.alarms.is_any_low_on_memory());
        let Some(oldest) = self.proposer.unapplied.front().map(|proposal| proposal.number) else { return };
        let is_marked_if_resent = self.replica.group != GroupId::METADATA;
        while let Some(proposal) = self.proposer.unapplied.get_mut(self.proposer.sent)
            && let data =
                if is_marked_if_resent { proposal.for_term(self.node.raft.term) } else { proposal.data.clone() }
            && self.send_to_leader(data, oldest)
        {
            self.proposer.sent += 1;
        }
    }

    fn send_to_leader(&mut self, proposal: Bytes, oldest: u64) -> bool {
        match self.leader() {
            Some(leader) if leader == self.context.id => {
                self.accept(proposal, oldest);
                true
            }
            Some(leader) => {
                let head = Head::Propose { group: self.replica.group, oldest, term: self.node.raft.term };
                self.context.peers.send(leader, Frame { head, blobs: vec![proposal] })
            }
            None => false,
        }
    }

    /// Proposes an unnumbered command. It may be lost, and whoever needs it tries again.
    pub(super) fn propose_housekeeping(&mut self, command: GroupCommand) {
        let mut data = Vec::new();
        Origin { number: Origin::UNNUMBERED, ..self.proposer.origin }.write(&mut data);
        put_command(&mut data, command);
        self.send_to_leader(data.into(), Origin::UNNUMBERED);
    }

    /// Registers this incarnation once the machine has reached the leader's term, and so knows which one it replaces.
    pub(super) fn register(&mut self) {
        let Some(applied) = self.applied.as_ref().filter(|it| it.position.term == self.node.raft.term) else { return };
        if self.proposer.is_registered || self.ticks < self.proposer.next_registration_tick || self.is_diverged {
            return;
        }
        self.proposer.next_registration_tick = self.ticks + REGISTER_RETRY_TICKS;
        let (alone, allowance) = (self.is_alone(), self.context.settings.allowance);
        self.propose_housekeeping(GroupCommand::Register { replaces: applied.incarnation, alone, allowance });
    }

    pub(super) fn on_applied(&mut self, applied: Applied) {
        self.clock.see_entry(applied.time);
        applied.has_classic_deliveries.then(|| self.note_classic_delivery());
        if applied.incarnation == Some(self.replica.incarnation) {
            self.proposer.release_through(applied.number, &self.context.meters.commits);
            if !std::mem::replace(&mut self.proposer.is_registered, true) {
                self.context.directory.update(|_| self.replica.start_serving());
                if self.replica.group != GroupId::METADATA {
                    self.context.plugins.on_service(self.replica.group);
                }
            }
        } else if self.proposer.is_registered {
            let cause = "it has left the Raft configuration, or another process has registered under this node's name";
            self.replica.owner.send(ToGroup::Spent(self.replica.incarnation, cause));
        }

        self.applied = Some(applied);
        self.consider_checkpoint();
        self.call_dead_letter_worker();
        self.watch_deadline();
    }
}
