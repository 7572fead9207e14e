//! Who is in a cluster, and who holds each of its Raft groups.

use crate::kinds::kinds;
use crate::{GroupId, NodeId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use uuid::Uuid;

/// The nodes that have one Raft group's log. A configuration counts as soon as it is in the log, committed or not.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Configuration {
    pub voters: BTreeSet<NodeId>,
    pub learners: BTreeSet<NodeId>,
    /// The revision of the placement being moved to, so that a leader with an older one changes nothing.
    pub revision: u64,
}

/// The cluster's members. Nodes exchange this list when they connect, and the higher revision stands.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Members {
    /// Zero until the cluster has been founded.
    pub revision: u64,
    /// The highest machine version that all members have had at one time.
    pub machine_version: u32,
    pub all: BTreeMap<NodeId, Member>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub profile: Profile,
    pub standing: Standing,
    /// Whether the member has been silent for so long that no move waits for it.
    pub is_absent: bool,
}

/// What a node says of itself.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Profile {
    pub name: String,
    /// Empty for a node that takes no peers.
    pub address: String,
    /// Absent for a founder that has yet to say.
    pub directory: Option<Uuid>,
    pub machine_version: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Full,
    /// The member has yet to vote in the metadata group, and is given no virtual host until then.
    Joining,
    Leaving,
}

kinds! {
    /// A change to what the cluster should be, which the leaders then bring about. Each is idempotent.
    #[derive(Clone, Debug, PartialEq)]
    pub enum PlacementCommand {
        /// `replaces` is the member of this name, which leaves. Naming it keeps a late copy from removing another.
        Admit { node: NodeId, profile: Profile, replaces: Option<NodeId> } = 1,
        Describe { node: NodeId, profile: Profile } = 2,
        Absence { node: NodeId, is_absent: bool } = 3,
        Remove(NodeId) = 4,
        AddReplica { group: GroupId, node: NodeId } = 5,
        RemoveReplica { group: GroupId, node: NodeId } = 6,
        Rebalance = 7,
        /// The group's Raft configuration has reached this revision of its placement.
        Settled { group: GroupId, revision: u64 } = 8,
        /// The member has been down for long, so its replicas go to spare nodes. It stays a member.
        Replace(NodeId) = 9,
        /// Gives a newcomer one replica of its share.
        Move { group: GroupId, from: NodeId, to: NodeId } = 10,
        /// The newcomer has its share.
        Filled(NodeId) = 11,
    }
}

impl Configuration {
    pub fn of(voters: impl IntoIterator<Item = NodeId>) -> Self {
        Self { voters: voters.into_iter().collect(), ..Self::default() }
    }

    pub fn all(&self) -> impl Iterator<Item = NodeId> {
        self.voters.iter().chain(&self.learners).copied()
    }

    pub fn includes(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.learners.contains(&node)
    }

    pub fn majority(&self) -> usize {
        self.voters.len() / 2 + 1
    }

    pub fn is_only(&self, node: NodeId) -> bool {
        self.all().eq([node])
    }
}

impl Members {
    pub fn founders(profiles: impl IntoIterator<Item = (NodeId, Profile)>) -> Self {
        let all = profiles.into_iter().map(|(node, profile)| (node, Member { profile, ..Member::default() }));
        Self { all: all.collect(), ..Self::default() }
    }

    /// The member with this name. If a node has come back with an empty disk, this is the new one.
    pub fn named(&self, name: &str) -> Option<NodeId> {
        let namesakes = self.all.iter().filter(|(_, member)| member.profile.name == name);
        namesakes.min_by_key(|(_, member)| member.standing == Standing::Leaving).map(|(node, _)| *node)
    }

    /// A name for the node that no other member has.
    pub fn label(&self, node: NodeId) -> String {
        match self.all.get(&node).map(|member| &member.profile.name) {
            Some(name) if self.named(name) == Some(node) => name.clone(),
            Some(name) => format!("{name}~{:04x}", node.0 as u16),
            None => format!("~{:04x}", node.0 as u16),
        }
    }

    /// The members in the order of their labels.
    pub fn labelled(&self) -> Vec<(String, NodeId)> {
        let mut labelled: Vec<_> = self.all.keys().map(|node| (self.label(*node), *node)).collect();
        labelled.sort();
        labelled
    }
}
