//! A running node, seen from outside.

use crate::cluster::membership;
use crate::handles::Opener;
use crate::operator::Operator;
use crate::plugin::Registered;
use crate::root::{Listeners, Root};
use crate::runtime::Watched;
use crate::shared::context::{ClientTable, Context, Directory, Peers};
use crate::shared::credentials::Passwords;
use crate::shared::replica::Order;
use crate::{Platform, Settings, kill_tree};
use lockstep_protocol::GroupId;
use lockstep_protocol::machine::Machine;
use lockstep_protocol::peer::Status;
use lockstep_storage::{DataDir, Disk, Error, Identity};
use ractor::ActorCell;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// How long a stopping node waits for its clients to disconnect, and for their last acks to be committed.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

const GROUPS_IN_HOUSEKEEPING_MAX: usize = 8;

pub struct Node {
    context: Arc<Context>,
    root: ActorCell,
}

impl Node {
    /// Opens the data directory and starts the actors.
    pub async fn start(
        settings: Settings,
        plugins: &[Registered],
        platform: Arc<dyn Platform>,
        disk: Arc<dyn Disk>,
        listeners: Listeners,
    ) -> Result<Self, Error> {
        let fresh = membership::fresh_identity(&settings, &*platform);
        let (path, segment_bytes) = (settings.data_dir.clone(), settings.segment_bytes);
        let data_dir = platform.blocking(move || DataDir::open(disk, &path, fresh, segment_bytes)).await?;
        let Identity { id, members, history_lost, .. } = data_dir.identity();
        let (plugins, plugin_spawns) = Registered::install_all(plugins);
        let context = Arc::new(Context {
            history_lost: history_lost.into(),
            members: Watched::new(Arc::new(members)),
            is_drained: false.into(),
            relayed_clients: Default::default(),
            peers: Peers::default(),
            opening: Semaphore::new(1),
            housekeeping: Semaphore::new(GROUPS_IN_HOUSEKEEPING_MAX),
            searches: Semaphore::new(crate::operator::SEARCHES_MAX),
            alarms: Default::default(),
            client_table: ClientTable::new(settings.connections_max),
            passwords: Passwords::new(&*platform),
            throttle: Default::default(),
            meters: Default::default(),
            events: Default::default(),
            started: tokio::time::Instant::now(),
            plugins,
            directory: Default::default(),
            failure: Default::default(),
            last_error: Default::default(),
            sessions: Default::default(),
            settings,
            platform,
            data_dir,
            id,
        });
        Ok(Self { root: Root::start(context.clone(), listeners, plugin_spawns), context })
    }

    /// Resolves once every virtual host placed here takes clients or is stopped for good. That needs majorities.
    pub async fn serving(&self) {
        let all_serve = |directory: &Directory| {
            let serves = |group| {
                directory.replicas.get(&group).is_some_and(|it| it.is_serving())
                    || directory.stopped.contains_key(&group)
            };
            let mut placements = directory.metadata.as_ref()?.placements.groups.iter();
            placements.all(|(group, placement)| !placement.is_home(self.context.id) || serves(*group)).then_some(())
        };
        self.context.directory.wait(all_serve).await;
    }

    /// Resolves if the node meets something that only its operator can mend.
    pub async fn failed(&self) -> Arc<Error> {
        self.context.failure.wait(Option::clone).await
    }

    /// Like [`Self::serving`], unless the node fails first or cannot open a Raft group.
    pub async fn first_service(&self) -> Result<(), Arc<Error>> {
        tokio::select! {
            biased;
            error = self.failed() => Err(error),
            error = self.context.last_error.wait(Option::clone) => Err(error),
            () = self.serving() => Ok(()),
        }
    }

    /// Resolves once each plugin has started, has failed to, or has taken as long as its hooks may.
    pub async fn plugins_tried(&self) {
        self.context.plugins.first_starts().await;
    }

    pub fn opener(&self) -> Opener {
        let (context, root) = (self.context.clone(), self.root.clone());
        Opener { context, root, is_plugin: false, virtual_host: crate::handles::VIRTUAL_HOST.into() }
    }

    /// Transfers leadership, closes the clients' connections, stops every actor and releases the data directory.
    pub async fn shutdown(&self) {
        membership::transfer_leadership(&self.context).await;
        // A handle sends its last requests on when its task next runs, and by then its channel would have ended.
        self.context.sessions.lock().values().for_each(|flush| flush());
        self.context.directory.update(|directory| directory.is_stopping = true);
        let replicas = self.context.replicas();
        let reason = "broker forced connection closure with reason 'shutdown'";
        replicas.iter().for_each(|replica| replica.dismiss_clients(reason));
        crate::shared::context::dismiss_relayed(&self.context, reason).await;
        let clients_gone = async || {
            for replica in &replicas {
                replica.clients_gone().await;
            }
            self.context.relayed_clients.relayed.wait(|relayed| relayed.is_empty().then_some(())).await;
        };
        if timeout(SHUTDOWN_GRACE / 2, clients_gone()).await.is_err() {
            // Acks may be waiting behind a publish that some plugin has yet to see.
            self.context.plugins.close();
            let _ = timeout(SHUTDOWN_GRACE / 2, clients_gone()).await;
        }
        self.context.plugins.stop(SHUTDOWN_GRACE).await;
        let actors = crate::family(&self.root);
        kill_tree(&self.root);
        for actor in actors {
            let _ = actor.wait(None).await;
        }
        self.context.on_disk(DataDir::close).await;
        // The actors' timers end in the turn after them.
        tokio::task::yield_now().await;
    }

    pub fn operator(&self) -> Operator {
        Operator(self.context.clone(), self.root.clone())
    }

    /// The status of a Raft group's replica, or `None` while that is being restarted.
    pub fn status(&self, group: GroupId) -> Option<Status> {
        self.context.replica(group).map(|replica| replica.status())
    }

    /// Reads this node's copy of a Raft group's state, once it has first caught up. It may be behind the leader's.
    pub async fn inspect<T: Send + 'static>(
        &self,
        group: GroupId,
        read: impl FnOnce(&Machine) -> T + Send + 'static,
    ) -> Option<T> {
        self.context.serving_replica(group).await.inspect(read).await
    }

    /// Whether any channel is open, or has yet to pass on what its client left behind.
    pub fn has_channels(&self) -> bool {
        self.context.replicas().iter().any(|replica| !replica.supervisors.channel.get_children().is_empty())
    }

    /// Resolves once all that this node has submitted is applied, deferred records included.
    pub async fn flush(&self) {
        for replica in self.context.replicas() {
            replica.caught_up(Order::BehindAll).await;
        }
    }

    /// The root of the supervision tree.
    pub fn root(&self) -> &ActorCell {
        &self.root
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.context.directory.update(|directory| directory.is_stopping = true);
        kill_tree(&self.root);
    }
}
