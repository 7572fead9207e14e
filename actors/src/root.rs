//! The root of the supervision tree.
//!
//! The channel, queue, consumer and replication supervisors monitor each other. None is of use without the state of the
//! others, so the loss of one restarts all four. Their successors begin new incarnations, which frees all that was
//! held.

use crate::cluster::events::publish_events;
use crate::connection;
use crate::plugin::{PluginSupervisor, Spawn};
use crate::queue::QueueSupervisor;
use crate::replication::ReplicationSupervisor;
use crate::runtime::{
    Acceptor, Address, Behaviour, Exit, RESTART_DELAY, Siblings, ToRoot, kill_tree, spawn, spawn_task,
};
use crate::shared::context::{Context, alarms};
use crate::shared::replica::Supervisors;
use ractor::{ActorCell, ActorId};
use std::convert::Infallible;
use std::sync::Arc;

/// Supervises actors that are not restarted, since each belongs to a client.
struct TemporarySupervisor {
    kind: &'static str,
    siblings: Siblings,
}

impl Behaviour for TemporarySupervisor {
    type Message = Infallible;

    async fn handle(&mut self, _: Infallible) {}

    fn on_exit(&mut self, exit: Exit) {
        if !self.siblings.report(&exit)
            && let Some(crash) = exit.crash
        {
            tracing::error!("a {} crashed: {crash}", self.kind);
        }
    }
}

pub(crate) struct Root {
    context: Arc<Context>,
    myself: Address<ToRoot>,
    listeners: Listeners,
    plugin_spawns: Arc<[Spawn]>,
    supervisors: Vec<ActorCell>,
    /// The listener of each of the clients' ports.
    ports: Vec<Option<ActorCell>>,
    resource_watch: Option<ActorCell>,
    event_publisher: Option<ActorCell>,
    plugins: Option<ActorCell>,
}

impl Root {
    pub fn start(context: Arc<Context>, listeners: Listeners, plugin_spawns: Arc<[Spawn]>) -> ActorCell {
        let root = spawn(None, |myself| Self {
            context,
            myself,
            ports: vec![None; listeners.clients.len()],
            listeners,
            plugin_spawns,
            supervisors: Vec::new(),

            resource_watch: None,
            event_publisher: None,
            plugins: None,
        });
        root.send(ToRoot::StartMissing);
        ActorCell::clone(&root)
    }

    fn start_supervisors(&mut self) {
        let watched = Arc::<std::sync::OnceLock<_>>::default();
        let siblings = || Siblings { root: self.myself.clone(), watched: watched.clone() };
        let temporary_supervisor = |kind| {
            let siblings = siblings();
            ActorCell::clone(&spawn(Some(&self.myself), move |_| TemporarySupervisor { kind, siblings }))
        };
        let queue = QueueSupervisor::start(&self.myself, siblings(), self.context.platform.clone());
        let clients =
            Supervisors { channel: temporary_supervisor("channel"), consumer: temporary_supervisor("consumer"), queue };
        let (context, acceptor) = (self.context.clone(), self.listeners.peers.clone());
        let replication = ReplicationSupervisor::start(&self.myself, siblings(), context, clients.clone(), acceptor);

        let all = [clients.channel, clients.consumer, ActorCell::clone(&clients.queue), replication];
        let _ = watched.set(all.each_ref().map(ActorCell::get_id));
        for watcher in &all {
            all.iter().filter(|other| *other != watcher).for_each(|other| watcher.monitor(other.clone()));
        }
        self.supervisors = all.into();
    }

    fn on_loss(&mut self, actor: ActorId) {
        if self.supervisors.iter().any(|supervisor| supervisor.get_id() == actor) {
            tracing::error!("a supervisor died; restarting all four");
            self.context.replicas().iter().for_each(|replica| replica.dismiss_clients("the node is restarting"));
            self.supervisors.drain(..).for_each(|supervisor| kill_tree(&supervisor));
        } else if [&mut self.resource_watch, &mut self.event_publisher, &mut self.plugins]
            .into_iter()
            .chain(&mut self.ports)
            .all(|child| child.take_if(|child| child.get_id() == actor).is_none())
        {
            return;
        }
        self.myself.send_after(RESTART_DELAY, ToRoot::StartMissing);
    }
}

impl Behaviour for Root {
    type Message = ToRoot;

    async fn handle(&mut self, message: ToRoot) {
        if let ToRoot::SupervisorLost(actor) = message {
            return self.on_loss(actor);
        }
        if self.supervisors.is_empty() {
            self.start_supervisors();
        }
        let (context, myself) = (&self.context, &self.myself);
        self.resource_watch.get_or_insert_with(|| spawn_task(myself, alarms::watch_resources(context.clone())));
        self.event_publisher.get_or_insert_with(|| spawn_task(myself, publish_events(context.clone())));
        if !context.plugins.slots.is_empty() {
            self.plugins
                .get_or_insert_with(|| PluginSupervisor::start(myself, context.clone(), self.plugin_spawns.clone()));
        }
        for (listener, port) in self.ports.iter_mut().zip(&self.listeners.clients) {
            listener.get_or_insert_with(|| connection::listen(myself, context.clone(), port.clone()));
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        self.on_loss(exit.actor);
    }
}

#[derive(Clone)]
pub struct Listeners {
    pub clients: Vec<connection::ClientPort>,
    pub peers: Option<Arc<dyn Acceptor>>,
}
