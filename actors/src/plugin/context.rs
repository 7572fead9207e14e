//! A plugin's handle to the broker: its channels, services, leases and runtime parameters.

use super::Result;
use crate::handles::{Channel, Delivery, Opener, Subscribe, Subscription};
use crate::runtime::{RESTART_DELAY, kill_tree, spawn_task};
use crate::shared::content::Error;
use crate::shared::context::Directory;
use crate::shared::hooks::{Parameter, PluginSlot, Report};
use lockstep_protocol::Name;
use lockstep_protocol::log::{MetadataCommand, ParameterKey};
use lockstep_protocol::peer::Authority;
use ractor::{ActorCell, ActorRef};
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite};

/// A plugin's handle to the broker. All that is started through it ends when the plugin stops or is restarted.
#[derive(Clone)]
pub struct Context {
    pub(super) name: &'static str,
    pub(super) slot: Arc<PluginSlot>,
    pub(super) opener: Opener,
}

/// The right to be the one instance of a service in the cluster.
#[derive(Debug)]
pub struct Lease {
    epoch: u64,
    channel: Channel,
}

impl Context {
    /// The name of this node.
    pub fn node(&self) -> &str {
        &self.opener.context.settings.name
    }

    /// The cluster's id, which never changes.
    pub async fn cluster_id(&self) -> String {
        self.opener.context.metadata().await;
        self.opener.context.cluster_id().unwrap_or_default()
    }

    /// Returns the same handle for another virtual host. The handle that a plugin is started with is for `/`.
    #[must_use]
    pub fn in_virtual_host(&self, name: &str) -> Self {
        Self { opener: self.opener.in_virtual_host(name), ..self.clone() }
    }

    /// Connects to `HOST:PORT` over TCP.
    pub async fn connect(&self, address: &str) -> std::io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
        let socket = self.opener.context.platform.connect(address).await?;
        Ok(tokio::io::join(socket.reader, socket.writer))
    }

    /// Opens an AMQP connection to this node within the process. It acts as `user`, whatever login is sent on it.
    ///
    /// It has that user's rights and limits, and hooks see it like any client. With no user, it needs no permissions.
    pub fn connect_as(&self, user: Option<&str>) -> impl AsyncRead + AsyncWrite + Send + Unpin + use<> {
        let authority = if user.is_some() { Authority::Internal } else { Authority::Plugins };
        let user = user.map(Name::from_text).unwrap_or_default();
        crate::connection::open_within(self.actor(), self.opener.context.clone(), authority, user)
    }

    /// The plugin's actor. If an actor that is linked to it fails, the plugin is restarted.
    pub fn actor(&self) -> &ActorCell {
        &self.opener.root
    }

    /// Opens a channel to the virtual host, once that serves. Messages published on it are not intercepted.
    pub async fn channel(&self) -> std::result::Result<Channel, Error> {
        self.opener.channel().await
    }

    /// Sends a queue's messages to an actor, as `Broker::subscribe` does.
    pub async fn subscribe<M: ractor::Message>(
        &self,
        subscribe: impl Into<Subscribe>,
        actor: ActorRef<M>,
        wrap: impl Fn(Delivery) -> M + Send + Sync + 'static,
    ) -> std::result::Result<Subscription, Error> {
        self.opener.subscribe(subscribe.into(), actor, wrap).await
    }

    /// Runs a service on this node. If it fails or panics, the plugin is restarted. Like any task, it must not block.
    pub fn spawn(&self, service: impl Future<Output = Result> + Send + 'static) {
        let context = self.clone();
        spawn_task(self.actor(), async move {
            let result = service.await;
            let is_stopping = context.opener.context.directory.read(|directory| directory.is_stopping);
            if let (Err(error), false) = (result, is_stopping) {
                fail(&context.slot, context.actor(), error);
            }
        });
    }

    /// Runs a service on just one of the nodes that ask for it by this name, and moves it when that node is lost.
    ///
    /// A clone of `service` is called each time that this node gets the lease, and its future is dropped when the node
    /// learns that it has lost the lease. A service that returns `Ok` keeps the lease, so that it is not run again
    /// until a failover.
    pub fn spawn_singleton<F: Future<Output = Result> + Send>(
        &self,
        name: &str,
        service: impl FnOnce(Lease) -> F + Clone + Send + 'static,
    ) {
        let (context, name) = (self.clone(), name.to_owned());
        self.spawn(async move {
            loop {
                let lease = context.lease(&name).await?;
                let (name, channel) = (Name::from(format!("{}/{name}", context.name)), lease.channel.clone());
                tracing::info!("the service '{name}' runs on this node, in epoch {}", lease.epoch);
                let result = tokio::select! {
                    biased;
                    () = channel.ended() => Ok(()),
                    result = service.clone()(lease) => result,
                };
                // An error after the lease has gone is no fault of the service's.
                result.or_else(|error| if channel.is_closed() { Ok(()) } else { Err(error) })?;
                channel.ended().await;
                tracing::info!("the service '{name}' has left this node");
                tokio::time::sleep(RESTART_DELAY).await;
            }
        });
    }

    /// Waits until this node holds the lease of this name in the virtual host. Dropping the lease gives it up.
    ///
    /// Only a node that has a replica of the virtual host can hold it.
    pub async fn lease(&self, name: &str) -> std::result::Result<Lease, Error> {
        let name = Name::from(format!("{}/{name}", self.name));
        loop {
            let channel = self.opener.local_channel().await?;
            if let Ok(epoch) = self.wait_for_lease(&channel, &name).await {
                return Ok(Lease { epoch, channel });
            }
            tokio::time::sleep(RESTART_DELAY).await;
        }
    }

    /// Adds to what `GET /api/plugin-reports/{plugin}` gathers. `describe` returns JSON, and must not block.
    pub fn report(&self, describe: impl Fn() -> String + Send + Sync + 'static) -> Report {
        self.opener.context.plugins.reports.add(self.name, Arc::new(describe))
    }

    /// Says what is wrong with the plugin on this node, or with `None` that all is well. The findings show it.
    pub fn set_trouble(&self, trouble: Option<&str>) {
        self.slot.state.update(|state| state.trouble = trouble.map(printable));
    }

    async fn wait_for_lease(&self, channel: &Channel, name: &Name) -> std::result::Result<u64, Error> {
        let freed_leases = &self.opener.context.plugins.freed_leases;
        loop {
            let seen = freed_leases.read(|count| *count);
            if let Some(epoch) = channel.claim(name.clone()).await? {
                return Ok(epoch);
            }
            tokio::select! {
                biased;
                () = channel.ended() => {}
                () = freed_leases.wait(|count| (*count != seen).then_some(())) => {}
            }
        }
    }

    /// Returns the parameters of the plugin's [components](super::Hooks::parameters) in all virtual hosts, once they
    /// differ from `known`.
    pub async fn parameters(&self, known: &[Parameter]) -> Vec<Parameter> {
        let (node, mut seen) = (&self.opener.context, None);
        let is_own = |parameter: &Parameter| {
            node.plugins.hooks.components.iter().any(|it| it.plugin == self.name && it.name == parameter.component)
        };
        loop {
            let is_new = |metadata: &_| seen.as_ref().is_none_or(|seen| !Arc::ptr_eq(seen, metadata));
            let metadata = node.directory.wait(|directory: &Directory| directory.metadata.clone().filter(is_new)).await;
            let all = metadata.parameters.iter();
            let all = all.filter_map(|(key, (setting, revision))| Parameter::of(&metadata, key, setting, *revision));
            let found: Vec<_> = all.filter(is_own).collect();
            if found != known {
                return found;
            }
            seen = Some(metadata);
        }
    }

    /// Deletes the parameter from the cluster, unless it has been changed since it was read.
    pub async fn delete_parameter(&self, Parameter { virtual_host, component, name, revision, .. }: &Parameter) {
        let [virtual_host, component, name] = [virtual_host, component, name].map(|text| Name::from_text(text));
        let (node, key) = (&self.opener.context, ParameterKey::OfHost { virtual_host, component, name });
        node.register(&[MetadataCommand::Withdraw { key, revision: *revision }]).await;
    }
}

impl Lease {
    /// A fencing token, higher than any earlier holder's. With it, other systems can refuse a stale holder.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Resolves when this node learns that it no longer holds the lease.
    pub async fn lost(&self) {
        self.channel.ended().await;
    }

    /// The channel that holds the lease. Once the lease has moved, nothing that was asked of this channel takes effect.
    ///
    /// Closing the channel gives the lease up.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").field("plugin", &self.name).finish_non_exhaustive()
    }
}

/// Ends a plugin with all that it has started. The plugin supervisor starts it again.
pub(super) fn fail(slot: &PluginSlot, actor: &ActorCell, cause: impl ToString) {
    let cause = printable(&cause.to_string());
    tracing::error!("the plugin '{}' failed: {cause}", slot.name);
    slot.state.update(|state| state.trouble = Some(format!("it has failed, and is being restarted: {cause}")));
    kill_tree(actor);
}

/// A plugin may say any amount, and quote what a client sent.
fn printable(text: &str) -> String {
    Name::from(&text[..text.floor_char_boundary(1024)]).to_string()
}
