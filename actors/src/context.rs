//! What a node's actors share. It outlives every restart among them.

use crate::alarms::AlarmBoard;
use crate::auth::{Passwords, Throttle};
use crate::census::Census;
use crate::meters::Meters;
use crate::peers::Peers;
use crate::replication::{Batch, Replica};
use crate::runtime::Watched;
use crate::{Platform, Settings};
use lockstep_protocol::{GroupId, NodeId, log::Limit, machine::Registry};
use lockstep_storage::{DataDir, Error};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use tokio::sync::Semaphore;

pub(crate) struct Context {
    pub settings: Settings,
    pub platform: Arc<dyn Platform>,
    pub data_dir: DataDir,
    /// Turns at opening a group, and at its checkpoints. Many groups at once would leave no thread for the logs' syncs.
    pub opening: Semaphore,
    pub upkeep: Semaphore,
    pub id: NodeId,
    /// Sorted. A member's id is its place here, counted from 1.
    pub members: Vec<String>,
    pub peers: Peers,
    pub sessions: crate::handles::Sessions,
    pub alarms: AlarmBoard,
    pub census: Census,
    pub passwords: Passwords,
    pub throttle: Throttle,
    pub meters: Meters,
    pub started: tokio::time::Instant,
    pub plugins: crate::plugins::Plugins,
    pub directory: Watched<Directory>,
    /// The identity's flag of the same name, where it can be read without waiting for the disk.
    pub history_lost: AtomicBool,
    /// Why the node cannot go on.
    pub failure: Watched<Option<Arc<Error>>>,
    /// What last made a replica restart.
    pub last_error: Watched<Option<Arc<Error>>>,
}

#[derive(Default)]
pub(crate) struct Directory {
    /// This node's copy, from the time when it has first caught up.
    pub registry: Option<Arc<Registry>>,
    pub replicas: BTreeMap<GroupId, Arc<Replica>>,
    pub is_stopping: bool,
}

impl Context {
    pub fn member_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        (1..=self.members.len() as u64).map(NodeId)
    }

    pub fn peer_ids(&self) -> impl Iterator<Item = NodeId> + use<> {
        let own = self.id;
        self.member_ids().filter(move |id| *id != own)
    }

    pub fn name_of(&self, node: NodeId) -> &str {
        self.members.get((node.0 as usize).wrapping_sub(1)).map_or("?", String::as_str)
    }

    pub fn id_of(&self, name: &str) -> Option<NodeId> {
        self.member_ids().find(|id| self.name_of(*id) == name)
    }

    pub fn majority(&self) -> usize {
        self.members.len() / 2 + 1
    }

    pub fn is_alone(&self) -> bool {
        self.members.len() == 1
    }

    pub fn replica(&self, group: GroupId) -> Option<Arc<Replica>> {
        self.directory.read(|directory| directory.replicas.get(&group).cloned())
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.directory.read(|directory| directory.replicas.values().cloned().collect())
    }

    pub async fn registry(&self) -> Arc<Registry> {
        self.directory.wait(|directory| directory.registry.clone()).await
    }

    /// Reads the registry without waiting for it.
    pub fn registered<T>(&self, read: impl FnOnce(&Registry) -> T) -> Option<T> {
        self.directory.read(|directory| directory.registry.clone()).map(|registry| read(&registry))
    }

    /// Absent until this node has first caught up.
    pub fn cluster_id(&self) -> Option<String> {
        self.registered(|registry| registry.cluster)?.map(|id| id.to_string())
    }

    pub fn cluster_name(&self) -> String {
        let set = self.registered(|registry| registry.cluster_name.clone()).flatten();
        set.unwrap_or_else(|| format!("lockstep@{}", self.members[0]))
    }

    pub fn limit(&self, limit: &Limit) -> Option<u64> {
        self.registered(|registry| registry.limits.get(limit).copied())?
    }

    /// Proposes something that does no harm twice, and resolves once this node has applied it.
    pub async fn commit(&self, group: GroupId, batch: impl Fn() -> Batch) {
        loop {
            let replica = self.serving_replica(group).await;
            replica.submit(batch());
            replica.caught_up().await;
            if replica.is_serving() {
                return;
            }
        }
    }

    /// A virtual host may just have been added through another node, so only the log can say that there is none.
    pub async fn group_of(&self, virtual_host: &[u8]) -> Option<GroupId> {
        let look_up = async || self.registry().await.group_of(virtual_host);
        if look_up().await.is_none() {
            self.commit(GroupId::REGISTRY, Batch::default).await;
        }
        look_up().await
    }

    /// Waits for a replica of the group that takes clients.
    pub async fn serving_replica(&self, group: GroupId) -> Arc<Replica> {
        let serving = |directory: &Directory| directory.replicas.get(&group).filter(|it| it.is_serving()).cloned();
        self.directory.wait(serving).await
    }

    /// Like [`Self::serving_replica`], but it has a leader too. A new client is better off elsewhere than waiting here.
    pub async fn led_replica(&self, group: GroupId) -> Arc<Replica> {
        let is_led = |replica: &&Arc<Replica>| replica.is_serving() && replica.status().leader.is_some();
        self.directory.wait(|directory| directory.replicas.get(&group).filter(is_led).cloned()).await
    }

    pub async fn on_disk<T: Send + 'static>(self: &Arc<Self>, job: impl FnOnce(&DataDir) -> T + Send + 'static) -> T {
        let context = self.clone();
        self.platform.blocking(move || job(&context.data_dir)).await
    }
}
