//! What the management API does with a node. Only an [`ApiChannel`] checks the caller's permissions.
//!
//! Whatever needs a majority waits for one, so callers set a time limit.

mod browse;
mod channel;
mod contents;
mod criteria;
mod events;
mod import;
mod search;

pub(crate) use browse::browse;
pub use browse::{BROWSED_BYTES_MAX, death_of};
pub use channel::ApiChannel;
pub use contents::Export;
pub(crate) use contents::serve_export;
pub(crate) use import::serve_import;
pub use import::{Import, check_exported};
pub use search::Searching;
pub(crate) use search::{SEARCHES_MAX, serve_search};

use crate::auth::{self, Authenticated, Proof};
use crate::cluster::forward::{self, ForwardTarget};
use crate::cluster::orphans::promote_orphans;
use crate::cluster::peers::survey;
use crate::shared::context::Context;
use crate::shared::credentials::Refusal;
use crate::shared::hooks::Extensions;
use crate::shared::replica::{Batch, NO_MAJORITY};
use crate::{Meters, Settings};
use lockstep_protocol::archive::Decode;
use lockstep_protocol::log::{Definition, HostCommand, Members, MetadataCommand, PasswordHash, Standing};
use lockstep_protocol::machine::{Metadata, Placement, Routed, Subject, Summary, VirtualHost};
use lockstep_protocol::peer::{ConnectionReport, NodeReport, Operation, Question, Status};
use lockstep_protocol::{GroupId, Name, NodeId};
use ractor::ActorCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// How long a member that is connected and does not answer holds up a request.
const PEER_TIMEOUT: Duration = Duration::from_millis(500);

/// The timeout for answers that need a reply from each of thousands of connections.
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);

/// Keeps an entry well inside its limit, and its applying short.
const COMMANDS_PER_BATCH: usize = 1000;

#[derive(Clone)]
pub struct Operator(pub(crate) Arc<Context>, pub(crate) ActorCell);

/// What each member has said, in the order of their names. `None` for one that did not answer.
pub type Answers<T> = Vec<(String, Option<T>)>;

impl Operator {
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub fn actor_count(&self) -> usize {
        crate::family(&self.1).len()
    }

    /// The latest list of members that this node has heard of.
    pub fn members(&self) -> Arc<Members> {
        self.0.members()
    }

    /// The members to which this node has no connection.
    pub fn unreachable(&self) -> Vec<String> {
        let peers = self.0.peer_ids().into_iter();
        peers.filter(|peer| !self.0.peers.reaches(*peer)).map(|peer| self.name_of(peer)).collect()
    }

    pub fn id(&self) -> NodeId {
        self.0.id
    }

    pub fn name_of(&self, node: NodeId) -> String {
        self.0.name_of(node)
    }

    pub fn cluster_name(&self) -> String {
        self.0.cluster_name()
    }

    pub fn meters(&self) -> &Meters {
        &self.0.meters
    }

    pub fn extensions(&self) -> Extensions {
        Extensions::of(&self.0.plugins.hooks)
    }

    /// This node's copy of the cluster metadata, once it has caught up since the start.
    pub async fn metadata(&self) -> Arc<Metadata> {
        self.0.metadata().await
    }

    pub fn status(&self, group: GroupId) -> Option<Status> {
        self.0.replica(group).map(|replica| replica.status())
    }

    /// Whether the Raft group can be read without a wait: it serves here, or is placed on a node that is within reach.
    pub fn is_serving(&self, group: GroupId) -> bool {
        let is_elsewhere = |metadata: &Metadata| {
            let placement = metadata.placements.groups.get(&group).filter(|it| !it.is_home(self.0.id));
            group != GroupId::METADATA && placement.is_some_and(|it| !forward::hosts(&self.0, it).is_empty())
        };
        let is_here = self.0.replica(group).is_some_and(|replica| replica.is_serving());
        is_here || self.0.read_metadata(is_elsewhere) == Some(true)
    }

    pub fn is_ready(&self) -> bool {
        self.unreadiness().is_none()
    }

    /// Why clients are better off elsewhere. Each Raft group placed here needs a leader, and so a majority.
    pub fn unreadiness(&self) -> Option<String> {
        let Some(metadata) = self.0.directory.read(|directory| directory.metadata.clone()) else {
            return Some("this node is starting or catching up, or cannot reach a majority of its cluster".into());
        };
        if let reason @ Some(_) = self.0.missing_plugin_in(&metadata) {
            return reason;
        }
        let is_unready = |(group, placement): &(&GroupId, &Placement)| {
            let is_needed = **group == GroupId::METADATA || placement.is_home(self.0.id);
            is_needed && !self.0.replica(**group).is_some_and(|replica| replica.is_led())
        };
        let standing = metadata.placements.members.all.get(&self.0.id).map(|own| own.standing);
        match metadata.placements.groups.iter().find(is_unready).map(|(group, _)| (*group, metadata.name_of(*group))) {
            _ if self.0.is_drained() => Some("this node is drained".into()),
            Some((group, Some(name))) => Some(match self.0.why_stopped(group) {
                Some(reason) => format!("vhost '{name}': {reason}"),
                None => format!("vhost '{name}' is catching up here, or has no majority"),
            }),
            Some((_, None)) => Some(NO_MAJORITY.into()),
            None if standing == Some(Standing::Joining) => Some("this node is joining".into()),
            None => self
                .awaited_vote(&metadata)
                .map(|name| format!("this node is joining, and has yet to vote in vhost '{name}'")),
        }
    }

    /// A virtual host that is short of voters until this new node has caught up, so that no other node may stop yet.
    fn awaited_vote<'a>(&self, metadata: &'a Metadata) -> Option<&'a Name> {
        let (own, placements) = (self.0.id, &metadata.placements);
        let is_awaited = |(group, it): &(&GroupId, &Placement)| {
            let is_coming = it.wanted.contains(&own) && !it.settled.contains(&own);
            is_coming && placements.newcomers.contains(&own) && !self.0.is_only_a_share(metadata, **group)
        };
        placements.groups.iter().filter(is_awaited).find_map(|(group, _)| metadata.name_of(*group))
    }

    /// Begins or ends a member's drain. Returns whether the member has done so.
    pub async fn drain(&self, member: NodeId, is_drained: bool) -> bool {
        let answers = survey::<()>(&self.0, Question::Drain(is_drained), |it| it == member, LISTING_TIMEOUT).await;
        answers.iter().any(|(_, answer)| answer.is_some())
    }

    pub async fn authenticate(&self, user: Name, password: &[u8], from: SocketAddr) -> Result<Authenticated, Refusal> {
        auth::authenticate(&self.0, &*self.metadata().await, user, Proof::Password(password), from).await
    }

    /// Checks that the user may use the virtual host at all.
    pub async fn admit(&self, authenticated: &Authenticated, virtual_host: &Name) -> Result<(), Refusal> {
        auth::admit(&self.0, authenticated, virtual_host).await
    }

    /// Opens an AMQP connection to this node within the process, with the rights of one who has logged in.
    pub fn connect_as(&self, Authenticated { authority, user, .. }: &Authenticated) -> tokio::io::DuplexStream {
        crate::connection::open_within(&self.1, self.0.clone(), authority.clone(), user.clone())
    }

    pub async fn hash_password(&self, password: Vec<u8>) -> PasswordHash {
        self.0.passwords.hash(&*self.0.platform, password).await
    }

    /// Changes the cluster metadata. Resolves once this node and every other that can be reached act on the changes.
    pub async fn register(&self, commands: &[MetadataCommand]) {
        // The cluster has to be founded first.
        self.metadata().await;
        for commands in commands.chunks(COMMANDS_PER_BATCH) {
            self.0.register(commands).await;
        }
        if commands.iter().any(|command| matches!(command, MetadataCommand::Parameter { setting: None, .. })) {
            promote_orphans(&self.0).await;
        }
        let index = self.status(GroupId::METADATA).map_or(0, |status| status.applied);
        self.ask::<()>(Question::Reach(index)).await;
    }

    /// Resolves once this node has applied the definitions. Those that the virtual host refuses are left out.
    pub async fn define(&self, group: GroupId, definitions: &[Definition]) {
        for definitions in definitions.chunks(COMMANDS_PER_BATCH) {
            let commands = || definitions.iter().map(|definition| HostCommand::Define(definition.clone().into()));
            let batch = || Batch::of_all(commands().chain([HostCommand::AwaitPolicies]));
            // A try that came late would undo whatever is defined next.
            for peer in forward::commit(&self.0, group, batch).await {
                forward::flush(&self.0, group, peer).await;
            }
        }
    }

    /// Resolves once something new has been committed.
    pub async fn barrier(&self, group: GroupId) {
        forward::commit(&self.0, group, Batch::default).await;
    }

    /// Returns a clone of a virtual host. Without a replica here it has only the subject, and no messages.
    pub async fn look_at(&self, group: GroupId, subject: Subject) -> Option<VirtualHost> {
        forward::look_at(&self.0, group, subject).await
    }

    /// Returns a virtual host's summary, with the log index at which it was made.
    pub async fn summary(&self, group: GroupId, with_queues: bool) -> Option<(u64, Summary)> {
        let operation = || Operation::Summary { index: self.0.relayed_clients.furthest(group), with_queues };
        match forward::target(&self.0, group, operation).await {
            ForwardTarget::Here(replica) => forward::summarise(&self.0, &replica, with_queues).await,
            ForwardTarget::There(mut peer_socket) => peer_socket.answer(&self.0).await.ok(),
        }
    }

    /// Asks every member how it is, and catches up with what they have applied.
    ///
    /// So whatever is read afterwards shows all that any of them had told a client, at no cost to the logs.
    pub async fn nodes(&self) -> Answers<NodeReport> {
        let reports = self.ask::<NodeReport>(Question::Node).await;
        let mut furthest = BTreeMap::new();
        for (group, status) in reports.iter().flat_map(|(_, report)| report).flat_map(|report| &report.replicas) {
            let index = furthest.entry(*group).or_default();
            *index = status.applied.max(*index);
        }
        *self.0.relayed_clients.furthest.lock() = furthest.clone();
        let catch_up = async {
            for (group, index) in furthest {
                if let Some(replica) = self.0.replica(group).filter(|replica| replica.is_serving()) {
                    replica.reach(index).await;
                }
            }
        };
        let _ = timeout(PEER_TIMEOUT, catch_up).await;
        reports
    }

    /// Lists the connections of the members that answered in `nodes`.
    pub async fn connections(
        &self,
        nodes: &Answers<NodeReport>,
        with_channels: bool,
    ) -> Answers<Vec<ConnectionReport>> {
        let is_there =
            |member: NodeId| nodes.iter().any(|(name, report)| *name == self.name_of(member) && report.is_some());
        survey(&self.0, Question::Connections { with_channels }, is_there, LISTING_TIMEOUT).await
    }

    /// Returns what each member's clients have published to each exchange.
    pub async fn routed(&self) -> Answers<Vec<(GroupId, Name, Routed)>> {
        self.ask(Question::Exchanges).await
    }

    pub async fn reports(&self, plugin: &str) -> Answers<Vec<String>> {
        self.ask(Question::Reports(plugin.into())).await
    }

    pub async fn close_connections(&self, connections: Vec<String>, reason: String) {
        self.ask::<()>(Question::Close { connections, reason }).await;
    }

    async fn ask<T: Decode>(&self, question: Question) -> Answers<T> {
        survey(&self.0, question, |_| true, PEER_TIMEOUT).await
    }
}
