//! What a node's actors share. It outlives every restart among them.

pub(crate) mod alarms;
mod client_table;
mod connections;
mod events;
mod relays;

use super::credentials::{Passwords, Throttle};
use super::meters::Meters;
use super::replica::{Batch, Replica};
use super::settings::Settings;
use crate::runtime::{Platform, Watched};
use alarms::ClusterAlarms;
pub(crate) use client_table::{ClientTable, Listed, Listing, Place, report_usage};
pub(crate) use connections::{ConnectionKind, PING_INTERVAL, Peer, PeerConnection, Peers, Queue, ping, reached};
pub(crate) use events::ACTING_USER;
use lockstep_protocol::log::{Limit, Members, MetadataCommand};
use lockstep_protocol::machine::{Metadata, Placement};
use lockstep_protocol::{GroupId, Name, NodeId};
use lockstep_storage::{DataDir, Error};
use relays::RelayedClients;
pub(crate) use relays::{CLOSE_GRACE, Relayed, dismiss_relayed};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::sync::Semaphore;

pub(crate) struct Context {
    pub settings: Settings,
    pub platform: Arc<dyn Platform>,
    pub data_dir: DataDir,
    /// Turns at opening a Raft group, and at checkpoints. Many at once would leave no thread for the logs' syncs.
    pub opening: Semaphore,
    pub housekeeping: Semaphore,
    pub searches: Semaphore,
    pub id: NodeId,
    /// The latest list of members that this node has heard of, which may be ahead of its cluster metadata.
    pub members: Watched<Arc<Members>>,
    /// The node takes no clients, and hands leadership on.
    pub is_drained: AtomicBool,
    pub relayed_clients: RelayedClients,
    pub peers: Peers,
    /// For each open handle, by its session's address, a function that sends on the requests that it has gathered.
    pub sessions: parking_lot::Mutex<BTreeMap<usize, Box<dyn Fn() + Send>>>,
    pub alarms: ClusterAlarms,
    pub client_table: ClientTable,
    pub passwords: Passwords,
    pub throttle: Throttle,
    pub meters: Meters,
    pub events: events::Events,
    pub started: tokio::time::Instant,
    pub plugins: crate::shared::hooks::Plugins,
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
    /// This node's copy of the cluster metadata, from the time when it has first caught up.
    pub metadata: Option<Arc<Metadata>>,
    pub replicas: BTreeMap<GroupId, Arc<Replica>>,
    /// The replicas that have met something which this release cannot read, each with what to tell its clients.
    pub stopped: BTreeMap<GroupId, String>,
    /// The entry at which a replica has failed twice in a row. It may have got past that since.
    pub failing_entries: BTreeMap<GroupId, u64>,
    /// The Raft groups that have been stopped here for a recovery, and whose files are kept until it is complete.
    pub superseded: Vec<GroupId>,
    pub is_stopping: bool,
}

impl Context {
    pub fn members(&self) -> Arc<Members> {
        self.members.read(Arc::clone)
    }

    pub fn peer_ids(&self) -> Vec<NodeId> {
        self.members.read(|members| members.all.keys().copied().filter(|id| *id != self.id).collect())
    }

    pub fn name_of(&self, node: NodeId) -> String {
        self.members.read(|members| members.label(node))
    }

    /// The name of a Raft group's virtual host, which is empty if it has none or this node does not know it.
    pub fn virtual_host_of(&self, group: GroupId) -> Name {
        self.read_metadata(|metadata| metadata.name_of(group).cloned()).flatten().unwrap_or_default()
    }

    /// Ends a line of the log that is about a Raft group with the name of its virtual host, if it is one's.
    pub fn host_note(&self, group: GroupId) -> String {
        let note = |metadata: &Metadata| metadata.name_of(group).map(|name| format!(" (vhost '{name}')"));
        self.read_metadata(note).flatten().unwrap_or_default()
    }

    pub fn is_alone(&self) -> bool {
        self.members.read(|members| members.all.len() == 1)
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained.load(Ordering::Relaxed)
    }

    /// Stops the node, for a reason that only its operator can mend. The first reason stands.
    pub fn fail(&self, error: Error) {
        self.failure.update(|failure| _ = failure.get_or_insert(Arc::new(error)));
    }

    pub fn replica(&self, group: GroupId) -> Option<Arc<Replica>> {
        self.directory.read(|directory| directory.replicas.get(&group).cloned())
    }

    pub fn why_stopped(&self, group: GroupId) -> Option<String> {
        self.directory.read(|directory| directory.stopped.get(&group).cloned())
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.directory.read(|directory| directory.replicas.values().cloned().collect())
    }

    pub async fn metadata(&self) -> Arc<Metadata> {
        self.directory.wait(|directory| directory.metadata.clone()).await
    }

    /// Reads the cluster metadata without waiting for it.
    pub fn read_metadata<T>(&self, read: impl FnOnce(&Metadata) -> T) -> Option<T> {
        self.directory.read(|directory| directory.metadata.clone()).map(|metadata| read(&metadata))
    }

    /// The cluster's id, which is absent until this node has first caught up.
    pub fn cluster_id(&self) -> Option<String> {
        self.read_metadata(|metadata| metadata.cluster)?.map(|id| id.to_string())
    }

    pub fn cluster_name(&self) -> String {
        let name = |metadata: &Metadata| metadata.cluster_name.clone().unwrap_or_else(|| metadata.first_name.clone());
        self.read_metadata(name).unwrap_or_else(|| format!("lockstep@{}", self.settings.name))
    }

    /// Why this node serves no clients, if it lacks a plugin that its cluster requires.
    pub fn missing_plugin(&self) -> Option<String> {
        self.read_metadata(|metadata| self.missing_plugin_in(metadata))?
    }

    pub fn missing_plugin_in(&self, metadata: &Metadata) -> Option<String> {
        let name = metadata.plugins.missing(self.id, &self.plugins.required)?;
        Some(format!("this node lacks the plugin '{name}', which its cluster requires"))
    }

    /// Whether this node's replica is only a newcomer's share, so that all of the group's other replicas are in place.
    pub fn is_only_a_share(&self, Metadata { placements, .. }: &Metadata, group: GroupId) -> bool {
        let is_covered = |it: &Placement| {
            it.settled.len() >= it.wanted.len()
                && it.settled.iter().all(|node| *node != self.id && placements.is_available(*node))
        };
        placements.newcomers.contains(&self.id) && placements.groups.get(&group).is_some_and(is_covered)
    }

    pub fn limit(&self, limit: &Limit) -> Option<u64> {
        self.read_metadata(|metadata| metadata.limits.get(limit).copied())?
    }

    /// Proposes idempotent commands, and resolves once this node has applied them. With none, it only catches up.
    pub async fn register(&self, commands: &[MetadataCommand]) {
        while !self.serving_replica(GroupId::METADATA).await.commit(Batch::of_all(commands.iter().cloned())).await {}
    }

    /// Finds a virtual host's Raft group. It may just have been added, so only the log can say that there is none.
    pub async fn group_of(self: &Arc<Self>, virtual_host: &[u8]) -> Option<GroupId> {
        let look_up = async || self.metadata().await.group_of(virtual_host);
        if look_up().await.is_none() {
            self.register(&[]).await;
        }
        look_up().await
    }

    /// Waits for a replica of the Raft group that takes clients.
    pub async fn serving_replica(&self, group: GroupId) -> Arc<Replica> {
        let serving = |directory: &Directory| directory.replicas.get(&group).filter(|it| it.is_serving()).cloned();
        self.directory.wait(serving).await
    }

    pub async fn on_disk<T: Send + 'static>(self: &Arc<Self>, job: impl FnOnce(&DataDir) -> T + Send + 'static) -> T {
        let context = self.clone();
        self.platform.blocking(move || job(&context.data_dir)).await
    }
}
