//! Who votes in this group. Seats count as soon as they are in the log, so a restart finds them without the machine.
//!
//! raft-rs would have them count when they are applied, so it is only told the result, and never sees a change as one.

use super::{Driver, Log};
use crate::replication::MOVED;
use crate::shared::replica::ToGroup;
use bytes::Bytes;
use lockstep_protocol::log::{GroupCommand, Seats, seats_in};
use lockstep_protocol::machine::Placement;
use lockstep_protocol::{GroupId, NodeId};
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2};

/// The seats that raft-rs has been told of.
pub(super) struct Seating {
    pub index: u64,
    pub seats: Seats,
    pub since_tick: u64,
    has_dismissed_clients: bool,
}

impl Seating {
    pub fn of(log: &Log) -> Self {
        let (index, seats) = log.seating().clone();
        Self { index, seats, since_tick: 0, has_dismissed_clients: false }
    }
}

impl Driver {
    pub(super) fn is_alone(&self) -> bool {
        self.seating.seats.is_only(self.context.id)
    }

    pub(super) fn is_voter(&self) -> bool {
        self.seating.seats.voters.contains(&self.context.id)
    }

    pub(super) fn peers(&self) -> Vec<NodeId> {
        self.seating.seats.all().filter(|node| *node != self.context.id).collect()
    }

    pub(super) fn is_seating_committed(&self) -> bool {
        self.seating.index <= self.node.raft.raft_log.committed
    }

    /// It may have the only log with the entry that took its vote, and then nobody else can be elected.
    pub(super) fn is_demoted_in_doubt(&self) -> bool {
        let before = self.node.store().tail().seatings.iter().nth_back(1);
        !self.is_voter()
            && !self.is_seating_committed()
            && self.seating.seats.includes(self.context.id)
            && before.is_some_and(|(_, seats)| seats.voters.contains(&self.context.id))
    }

    /// Whether these entries could bring other seats, or replace the entry of the present ones.
    pub(super) fn may_be_reseated(&self, proposals: &[Bytes]) -> bool {
        !self.is_seating_committed() || proposals.iter().any(|proposal| seats_in(proposal).is_some())
    }

    /// The first leader writes them down ahead of all else, so that every machine knows them.
    pub(super) fn record_founders(&mut self) {
        if self.seating.index == 0 {
            self.propose_upkeep(GroupCommand::Seat(self.seating.seats.clone().into()));
        }
    }

    pub(super) fn follow_seats(&mut self) {
        let (index, seats) = self.node.store().seating();
        if (*index, seats) == (self.seating.index, &self.seating.seats) {
            return;
        }
        let (index, seats) = (*index, seats.clone());
        let known = Vec::from_iter(self.node.raft.prs().iter().map(|(id, _)| NodeId(*id)));
        let gone = known.into_iter().filter(|node| !seats.includes(*node));
        let changes = (seats.voters.iter().map(|node| (ConfChangeType::AddNode, *node)))
            .chain(seats.learners.iter().map(|node| (ConfChangeType::AddLearnerNode, *node)))
            .chain(gone.map(|node| (ConfChangeType::RemoveNode, node)));
        // A replica that has lost its only seats keeps the old ones in raft-rs, which takes no empty set. It does not stand.
        for (change_type, node) in changes.filter(|_| !seats.voters.is_empty()) {
            let change = ConfChangeSingle { change_type, node_id: node.0, ..ConfChangeSingle::default() };
            let change = ConfChangeV2 { changes: vec![change].into(), ..ConfChangeV2::default() };
            self.node.raft.apply_conf_change(&change).expect("one change at a time, with the voters first");
        }
        if seats.voters.contains(&self.context.id) && self.seating.seats.learners.contains(&self.context.id) {
            tracing::info!("this node has caught up with group {}, and votes in it", self.replica.group);
        }
        self.replica.status.lock().seats = seats.clone();
        (self.seating.index, self.seating.seats, self.seating.since_tick) = (index, seats, self.ticks);
    }

    /// What this node's copy of the registry wants of the group, unless the log shows that to be out of date.
    pub(super) fn placement<T>(&self, read: impl FnOnce(&Placement) -> T) -> Option<T> {
        self.context.registered(|registry| {
            let placement = registry.layout.placements.get(&self.replica.group);
            placement.filter(|it| it.revision >= self.seating.seats.revision).map(read)
        })?
    }

    /// A replica on its way out closes its connections while their last acks can still be committed.
    pub(super) fn heed_placement(&mut self) {
        let is_staying = self.is_voter() || self.replica.group == GroupId::REGISTRY;
        let is_wanted = if is_staying { Some(true) } else { self.placement(|it| it.wanted.contains(&self.context.id)) };
        match (is_wanted, self.seating.has_dismissed_clients) {
            (Some(false), false) => {
                self.seating.has_dismissed_clients = true;
                self.replica.dismiss_clients(MOVED);
            }
            (Some(true), true) => {
                self.replica.owner.send(ToGroup::Spent(self.replica.incarnation, "its move was undone"))
            }
            _ => {}
        }
    }
}
