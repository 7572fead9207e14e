//! Applies entries ahead of their syncs, so that a classic queue delivers without waiting for a disk.
//!
//! An entry is applied once a majority has received it. It is then lost only if one of those crashes before its sync,
//! and votes before it has caught up. Three things make that safe:
//!
//! - A replica that has applied a lost entry restarts from its disk.
//! - What its clients did with such an entry's deliveries, such as acks, goes to no later leader.
//! - A leader that was elected in that way has the machine mark as redelivered whatever may have gone out.

use super::Driver;
use crate::runtime::Budget;
use crate::shared::context::Context;
use crate::shared::replica::ToApplier;
use lockstep_protocol::log::{Entry, GroupCommand};
use lockstep_protocol::peer::Head;
use lockstep_protocol::{GroupId, NodeId, Position};
use raft::eraftpb::{Message, MessageType};
use std::collections::BTreeMap;

/// How far the machine may be ahead of the disk. It is far less than the cache holds, so those bodies stay there.
const AHEAD_BYTES_MAX: usize = 1 << 20;

/// Replicas report what they have received only for this long after a classic queue's delivery.
const WANTED_TICKS: u64 = 6000;

/// With no more voters than this, a follower and its leader are a majority.
const VOTERS_OF_A_PAIR: usize = 3;

pub(super) struct Ahead {
    /// How far each replica has received the log, and a majority has. They count only in their terms.
    received: BTreeMap<NodeId, Position>,
    by_majority: Position,
    /// When this replica last received something.
    receipt_tick: u64,
    wanted_until_tick: u64,
    /// The last term in which a replica that had restarted, and had yet to catch up, voted for this one.
    pub doubtful_term: u64,
    /// The machine has applied an entry that has been lost.
    pub is_wrong: bool,
    /// The entries in the applier's mailbox. A slow applier reads them once they are committed instead.
    unapplied: Budget,
}

impl Ahead {
    pub fn new(context: &Context) -> Self {
        Self {
            received: BTreeMap::new(),
            by_majority: Position::default(),
            receipt_tick: 0,
            wanted_until_tick: 0,
            doubtful_term: 0,
            is_wrong: false,
            unapplied: Budget::new(context.settings.scaled(AHEAD_BYTES_MAX)),
        }
    }
}

fn receipt_in(answer: &Message) -> Option<Position> {
    let is_receipt = answer.msg_type == MessageType::MsgAppendResponse && !answer.reject;
    is_receipt.then_some(Position { term: answer.term, index: answer.index })
}

impl Driver {
    pub(super) fn note_classic_delivery(&mut self) {
        self.ahead.wanted_until_tick = self.ticks + WANTED_TICKS;
    }

    /// Whether deliveries may precede their syncs now.
    pub(super) fn runs_ahead(&self) -> bool {
        let is_wanted = self.is_alone() || self.ticks < self.ahead.wanted_until_tick;
        is_wanted && self.proposer.is_registered && self.replica.group != GroupId::METADATA
    }

    /// Takes note of the answer to an append, which itself has to wait for the sync.
    pub(super) fn note_receipt(&mut self, answer: &Message) {
        if let Some(position) = receipt_in(answer)
            && self.ahead.received.get(&self.context.id) < Some(&position)
        {
            self.ahead.received.insert(self.context.id, position);
            self.ahead.receipt_tick = self.ticks;
            if self.runs_ahead() && !self.writes.is_idle() {
                self.context.peers.send(NodeId(answer.to), Head::Received { group: self.replica.group, position });
            }
        }
    }

    /// Drops the answer to an empty append if it repeats one of this tick. That is a quarter of a lone entry's frames.
    pub(super) fn drop_repeated_answer(&mut self) {
        let last = self.ahead.received.get(&self.context.id).filter(|_| self.ahead.receipt_tick == self.ticks);
        self.node.raft.msgs.pop_if(|answer| last.is_some() && receipt_in(answer).as_ref() == last);
    }

    /// Takes a follower's report of itself, or the leader's report of a majority.
    pub(super) fn on_received(&mut self, peer: NodeId, position: Position) {
        let known = match self.leader() == Some(peer) && position.term == self.node.raft.term {
            true => &mut self.ahead.by_majority,
            false => self.ahead.received.entry(peer).or_default(),
        };
        *known = position.max(*known);
    }

    /// The last entry that this replica and a majority have received from the present leader.
    fn received_by_majority(&mut self) -> Option<u64> {
        let (term, own, leader) = (self.node.raft.term, self.context.id, self.leader()?);
        let index_of = |position: Option<&Position>| position.filter(|it| it.term == term).map_or(0, |it| it.index);
        let voters = &self.in_force.configuration.voters;
        let is_pair = voters.len() <= VOTERS_OF_A_PAIR && voters.contains(&leader);
        let index = if leader == own {
            let of = |voter: &NodeId| match *voter == own {
                true => self.last().index,
                false => index_of(self.ahead.received.get(voter)).max(self.matched(*voter)),
            };
            let mut indexes = Vec::from_iter(voters.iter().map(of));
            indexes.sort_unstable();
            *indexes.get(voters.len().checked_sub(1)? / 2)?
        } else {
            let told = if is_pair && self.is_voter() { u64::MAX } else { index_of(Some(&self.ahead.by_majority)) };
            told.min(index_of(self.ahead.received.get(&own)))
        };
        // As with a commit, only an entry of the present term is safe by its count.
        if !self.node.raft.raft_log.match_term(index, term) || !self.is_configuration_committed() {
            return None;
        }
        let position = Position { term, index };
        if leader == own && !is_pair && std::mem::replace(&mut self.ahead.by_majority, position) < position {
            for peer in self.peers() {
                self.context.peers.send(peer, Head::Received { group: self.replica.group, position });
            }
        }
        Some(index)
    }

    pub(super) fn run_ahead(&mut self) {
        if self.runs_ahead()
            && self.node.store().has_pending()
            && self.writes.unsynced_bytes() <= self.context.settings.scaled(AHEAD_BYTES_MAX)
            && let Some(index) = self.received_by_majority()
            && self.ahead.unapplied.has_room()
        {
            let entries = self.node.mut_store().release_ahead(index);
            if !entries.is_empty() {
                let permit = self.ahead.unapplied.take(entries.iter().map(Entry::weight).sum());
                self.replica.actors().applier.send(ToApplier::Appended(entries, permit));
            }
        }
    }

    /// Whether the machine has applied entries of an earlier leader that the present one may lack.
    pub(super) fn is_ahead_of_leader(&self) -> bool {
        self.node.store().ahead().is_some_and(|last| last.term < self.node.raft.term)
    }

    /// Has a new leader say, ahead of all else, if entries that were applied ahead may be missing from its log.
    pub(super) fn doubt_deliveries(&mut self) {
        let (log, last) = (&self.node.raft.raft_log, self.last().index);
        // The last leader may have died between its first entry and its doubt. Of three voters, no two can miss that.
        let follows_short_term = self.in_force.configuration.voters.len() > VOTERS_OF_A_PAIR
            && last > 2
            && log.term(last - 1).ok() != log.term(last - 2).ok();
        let is_doubtful = self.ahead.doubtful_term == self.node.raft.term || !self.proposer.is_registered;
        let may_have_run_ahead = self.replica.group != GroupId::METADATA && !self.is_alone() && last > 1;
        if may_have_run_ahead && (is_doubtful || follows_short_term) {
            self.propose_housekeeping(GroupCommand::DoubtDeliveries);
        }
    }
}
