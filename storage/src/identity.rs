//! Which node a data directory belongs to, and whether a node may start on it.

use crate::{Disk, Result, small_file};
use lockstep_protocol::log::Members;
use lockstep_protocol::{BASE_VERSION, GroupId, NodeId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use uuid::Uuid;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub node: String,
    pub id: NodeId,
    pub directory: Uuid,
    pub cluster: Option<Uuid>,
    /// The sorted names of the members that the node was first started with. Empty for a node that joined.
    pub founders: Vec<String>,
    /// The latest membership that the node has heard of. Empty while it is asking to join.
    pub members: Members,
    pub has_had_peers: bool,
    /// The directory that each peer had when it was first met. A peer with another has lost its data.
    pub peer_directories: BTreeMap<NodeId, Uuid>,
    /// The Raft groups that have had files here, so that a missing one is noticed.
    pub groups: BTreeSet<GroupId>,
    /// The Raft groups of which no other node has a replica.
    pub unshared: BTreeSet<GroupId>,
    /// The entries that an operator has said are not to be applied.
    pub set_aside: BTreeSet<(GroupId, u64)>,
    /// This node once had another directory, and cannot know what it promised then.
    pub history_lost: bool,
    /// The Raft groups whose log was lost and in which the node has yet to catch up, once it knows which they are.
    pub forgotten: BTreeSet<GroupId>,
}

impl Identity {
    fn is_applicant(&self) -> bool {
        self.members.all.is_empty()
    }

    fn is_removed(&self) -> bool {
        !self.is_applicant() && !self.members.all.contains_key(&self.id)
    }

    /// Writes the file with the cluster's version in its header, which keeps older releases out of the directory.
    pub(crate) fn save(&self, disk: &dyn Disk, path: &Path) -> Result<()> {
        small_file::replace_with_version(disk, path, self, self.members.machine_version.max(BASE_VERSION))
    }

    pub(crate) fn has_peers(&self) -> bool {
        self.members.all.len() != 1
    }

    /// Returns why this directory does not fit the flags that `fresh` was made from, and what to do about it.
    pub(crate) fn objection_to(&self, fresh: &Self) -> Option<String> {
        let names = Vec::from_iter(self.members.labelled().into_iter().map(|(name, _)| name)).join(", ");
        let is_known = |name: &String| self.founders.contains(name) || self.members.named(name).is_some();
        let takes_no_peers = fresh.members.all.get(&fresh.id).is_some_and(|own| own.profile.address.is_empty());
        let is_unfounded = self.cluster.is_none() && self.groups.len() <= 1 && self.founders.len() != 1;
        let objection = if self.node != fresh.node {
            format!("belongs to node '{0}'; start it with --node {0}, or choose another --data-dir", self.node)
        } else if self.is_removed() {
            "belongs to a node that was removed from its cluster; to join again, start with an empty one".into()
        } else if is_unfounded && self.founders != fresh.founders {
            let aim = if names.is_empty() { "--join".into() } else { format!("a cluster of [{names}]") };
            format!("was made for {aim}; it never joined that cluster, so delete it if the flags are right now")
        } else if fresh.is_applicant() && !self.has_had_peers && self.founders.len() == 1 {
            "holds a cluster of its own, and a node joins with an empty one; choose another --data-dir".into()
        } else if !fresh.founders.iter().all(is_known) {
            format!("belongs to a cluster of [{names}]; give it the --peers it had, and start new nodes with --join")
        } else if takes_no_peers && self.has_peers() {
            format!("belongs to a cluster of [{names}]; give it the --peers or the --peer-addr that it had")
        } else {
            return None;
        };
        Some(objection)
    }
}
