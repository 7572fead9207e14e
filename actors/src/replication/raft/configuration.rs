//! The Raft configuration. It counts as soon as it is in the log, so a restart finds it without the machine.
//!
//! raft-rs would have it count when it is applied, so raft-rs is only told the result, and never sees a change as one.

use super::{Driver, Log};
use crate::replication::MOVED;
use crate::shared::replica::ToGroup;
use bytes::Bytes;
use lockstep_protocol::log::{Configuration, GroupCommand, configuration_in};
use lockstep_protocol::machine::Placement;
use lockstep_protocol::{GroupId, NodeId};
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2};

/// The configuration that raft-rs has been told of.
pub(super) struct InForce {
    pub index: u64,
    pub configuration: Configuration,
    pub since_tick: u64,
    has_dismissed_clients: bool,
}

impl InForce {
    pub fn of(log: &Log) -> Self {
        let (index, configuration) = log.latest_configuration().clone();
        Self { index, configuration, since_tick: 0, has_dismissed_clients: false }
    }
}

impl Driver {
    pub(super) fn is_alone(&self) -> bool {
        self.in_force.configuration.is_only(self.context.id)
    }

    pub(super) fn is_voter(&self) -> bool {
        self.in_force.configuration.voters.contains(&self.context.id)
    }

    pub(super) fn peers(&self) -> Vec<NodeId> {
        self.in_force.configuration.all().filter(|node| *node != self.context.id).collect()
    }

    pub(super) fn is_configuration_committed(&self) -> bool {
        self.in_force.index <= self.node.raft.raft_log.committed
    }

    /// Whether this replica's demotion is uncommitted. If only its log has that entry, nobody else can be elected.
    pub(super) fn is_demoted_in_doubt(&self) -> bool {
        let before = self.node.store().tail().configurations.iter().nth_back(1);
        !self.is_voter()
            && !self.is_configuration_committed()
            && self.in_force.configuration.includes(self.context.id)
            && before.is_some_and(|(_, configuration)| configuration.voters.contains(&self.context.id))
    }

    /// Whether these entries could bring another configuration, or replace the entry of the present one.
    pub(super) fn may_be_reconfigured(&self, proposals: &[Bytes]) -> bool {
        !self.is_configuration_committed() || proposals.iter().any(|proposal| configuration_in(proposal).is_some())
    }

    /// Has the first leader propose the founders ahead of all else, so that every machine knows them.
    pub(super) fn record_founders(&mut self) {
        if self.in_force.index == 0 {
            self.propose_housekeeping(GroupCommand::Reconfigure(self.in_force.configuration.clone().into()));
        }
    }

    pub(super) fn follow_configuration(&mut self) {
        let (index, configuration) = self.node.store().latest_configuration();
        if (*index, configuration) == (self.in_force.index, &self.in_force.configuration) {
            return;
        }
        let (index, configuration) = (*index, configuration.clone());
        let known = Vec::from_iter(self.node.raft.prs().iter().map(|(id, _)| NodeId(*id)));
        let gone = known.into_iter().filter(|node| !configuration.includes(*node));
        let changes = (configuration.voters.iter().map(|node| (ConfChangeType::AddNode, *node)))
            .chain(configuration.learners.iter().map(|node| (ConfChangeType::AddLearnerNode, *node)))
            .chain(gone.map(|node| (ConfChangeType::RemoveNode, node)));
        // If the only configuration is lost, raft-rs keeps it, since it takes no empty set. The replica does not stand.
        for (change_type, node) in changes.filter(|_| !configuration.voters.is_empty()) {
            let change = ConfChangeSingle { change_type, node_id: node.0, ..ConfChangeSingle::default() };
            let change = ConfChangeV2 { changes: vec![change].into(), ..ConfChangeV2::default() };
            self.node.raft.apply_conf_change(&change).expect("one change at a time, with the voters first");
        }
        let own = &self.context.id;
        if configuration.voters.contains(own) && self.in_force.configuration.learners.contains(own) {
            tracing::info!("this node has caught up with group {}, and votes in it", self.replica.group);
        }
        self.replica.status.lock().configuration = configuration.clone();
        (self.in_force.index, self.in_force.configuration, self.in_force.since_tick) =
            (index, configuration, self.ticks);
    }

    /// Reads the Raft group's placement in this node's cluster metadata, unless the log shows that to be out of date.
    pub(super) fn placement<T>(&self, read: impl FnOnce(&Placement) -> T) -> Option<T> {
        self.context.read_metadata(|metadata| {
            let placement = metadata.placements.groups.get(&self.replica.group);
            placement.filter(|it| it.revision >= self.in_force.configuration.revision).map(read)
        })?
    }

    /// Closes the connections of a replica on its way out, while their last acks can still be committed.
    pub(super) fn follow_placement(&mut self) {
        let is_staying = self.is_voter() || self.replica.group == GroupId::METADATA;
        let is_wanted = if is_staying { Some(true) } else { self.placement(|it| it.wanted.contains(&self.context.id)) };
        match (is_wanted, self.in_force.has_dismissed_clients) {
            (Some(false), false) => {
                self.in_force.has_dismissed_clients = true;
                self.replica.dismiss_clients(MOVED);
            }
            (Some(true), true) => {
                self.replica.owner.send(ToGroup::Spent(self.replica.incarnation, "its move was undone"))
            }
            _ => {}
        }
    }
}
