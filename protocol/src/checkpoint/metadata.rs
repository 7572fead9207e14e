//! The records of the cluster metadata.

use crate::command::{Account, Grant, HostSettings, Limit, Members, ParameterKey, Setting, TopicGrant};
use crate::kinds::kinds;
use crate::{GroupId, Name, NodeId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeSet;
use uuid::Uuid;

kinds! {
    #[derive(Clone, Debug)]
    pub enum MetadataRecord {
        Cluster {
            id: Option<Uuid>,
            name: Option<String>,
            first_name: String,
            last_revision: u64,
            last_group: GroupId,
        } = 1,
        Members(Members) = 2,
        Placement { group: GroupId, placement: Placement } = 3,
        VirtualHost { name: Name, group: GroupId, settings: HostSettings } = 4,
        /// A user's record comes before its grants.
        User { name: Name, account: Account } = 5,
        Grant { user: Name, virtual_host: Name, grant: Grant } = 6,
        TopicGrant { user: Name, virtual_host: Name, exchange: Name, grant: TopicGrant } = 7,
        Limit { limit: Limit, value: u64 } = 8,
        Parameter { key: ParameterKey, setting: Setting, revision: u64 } = 9,
        Paused(ParameterKey) = 10,
        /// The parameters up to this revision were set in version 1.
        LastRevisionOfVersion1(u64) = 11,
        Plugins { node: NodeId, names: BTreeSet<String> } = 12,
        RequiredPlugins { required: BTreeSet<String>, waived: BTreeSet<String> } = 13,
        /// A virtual host whose firehose is on.
        Traced(Name) = 14,
        /// A member that has yet to get its share of the replicas.
        Newcomer(NodeId) = 15,
        /// The Raft groups that a virtual host had before this one, until its recovery is complete.
        Predecessors { group: GroupId, earlier: Vec<GroupId> } = 16,
        SetAside { group: GroupId, index: u64 } = 17,
    }
}

/// Which nodes hold a Raft group.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Placement {
    pub count: u8,
    pub wanted: BTreeSet<NodeId>,
    pub revision: u64,
    pub settled: BTreeSet<NodeId>,
    pub holders: BTreeSet<NodeId>,
    pub is_moving: bool,
    pub leader: NodeId,
    pub founders: BTreeSet<NodeId>,
    pub departed: BTreeSet<NodeId>,
}
