//! Plugins: the application's own code, in actors under the plugin supervisor.
//!
//! The broker calls a hook through a [`Port`], which outlives the plugin's restarts. So a call that finds the plugin down
//! waits, and is refused if it waits too long. It is never let through.

mod access;
mod aside;
mod context;
mod events;
mod hooks;
mod host;
mod login;
mod parameters;
mod port;
mod publish;
mod reports;
mod route;
mod supervisor;
mod topology;

pub use access::{Access, Permission, Resource};
pub use context::{Context, Lease};
pub use events::{Event, EventKind};
pub use hooks::{Hook, Hooks, Plugin, Result};
pub use login::Login;
pub use parameters::{Objection, Parameter};
pub use publish::Publish;
pub use reports::Report;
pub use route::{Binding, ExchangeInfo, Route};
pub use topology::Governed;

pub(crate) use access::Need;
pub(crate) use events::Presence;
pub use port::Unanswered;
pub(crate) use port::{BATCH_MAX, Port};
pub(crate) use supervisor::PluginSupervisor;

use crate::runtime::Watched;
use lockstep_protocol::{GroupId, machine::BUILT_IN_EXCHANGE_TYPES};
use port::Desk;
use ractor::ActorCell;
use std::sync::Arc;

/// A plugin with its configuration, as a node's settings list it.
#[derive(Clone)]
pub struct Registered {
    name: &'static str,
    install: Arc<Install>,
}

type Install = dyn Fn(&mut Ports) -> Installed + Send + Sync;

/// A plugin on one running node.
struct Installed {
    desk: Arc<Desk>,
    spawn: Box<Spawn>,
}

type Spawn = dyn Fn(&ActorCell, Arc<crate::context::Context>) -> ActorCell + Send + Sync;

/// Every plugin's hooks, in the order in which the plugins were added.
#[derive(Default)]
pub(crate) struct Ports {
    pub authenticators: Vec<Arc<Port<Login>>>,
    pub authorizers: Vec<Arc<Port<Access>>>,
    pub interceptors: Vec<Arc<Port<Publish>>>,
    pub exchange_types: Vec<(String, Arc<Port<Route>>)>,
    pub components: Vec<parameters::Component>,
    followers: Vec<Arc<events::Feed>>,
}

#[derive(Default)]
pub(crate) struct Plugins {
    pub ports: Ports,
    installed: Vec<Installed>,
    served: parking_lot::Mutex<std::collections::BTreeSet<GroupId>>,
    /// Counts the leases that have been given up, so that a standby knows when to try again.
    pub vacancies: Watched<u64>,
    pub reports: reports::Reports,
}

impl Registered {
    pub fn new<P: Plugin>(config: P::Config) -> Self {
        let install = move |ports: &mut Ports| {
            let mut hooks = Hooks::<P>::new(std::mem::take(ports));
            P::hooks(&mut hooks, &config);
            let (desk, handlers, config) = (hooks.desk, Arc::<[_]>::from(hooks.handlers), config.clone());
            *ports = hooks.ports;
            let spawn = {
                let desk = desk.clone();
                move |parent: &_, node| host::start::<P>(parent, node, desk.clone(), handlers.clone(), config.clone())
            };
            Installed { desk, spawn: Box::new(spawn) }
        };
        Self { name: P::NAME, install: Arc::new(install) }
    }
}

/// A configuration may hold secrets.
impl std::fmt::Debug for Registered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

impl Plugins {
    pub fn install(registered: &[Registered]) -> Self {
        let mut ports = Ports::default();
        let installed = registered.iter().map(|plugin| (plugin.install)(&mut ports)).collect();
        Self { ports, installed, ..Self::default() }
    }

    /// Says what is wrong with a list of plugins.
    pub fn check(registered: &[Registered]) -> std::result::Result<(), String> {
        let is_plain = |name: &str| {
            (1..=64).contains(&name.len()) && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        for (place, Registered { name, .. }) in registered.iter().enumerate() {
            if !is_plain(name) {
                return Err(format!("the plugin's name {name:?} is not 1 to 64 letters, digits, - or _"));
            }
            if registered[..place].iter().any(|earlier| earlier.name == *name) {
                return Err(format!("the plugin '{name}' was added twice"));
            }
        }
        let Self { ports: Ports { exchange_types: kinds, components, .. }, installed, .. } = Self::install(registered);
        for (place, component) in components.iter().enumerate() {
            if components[..place].iter().any(|earlier| earlier.name == component.name) {
                return Err(format!("two plugins have the parameters '{}'", component.name));
            }
        }
        if let Some(odd) = installed.iter().find(|it| !(1..=3_600_000).contains(&it.desk.timeout().as_millis())) {
            return Err(format!("the timeout of the plugin '{}' has to be from 1 ms to an hour", odd.desk.name));
        }
        for (place, (kind, _)) in kinds.iter().enumerate() {
            if !is_plain(kind) || !kind.starts_with("x-") {
                return Err(format!("the exchange type {kind:?} is not x- and then up to 62 letters, digits, - or _"));
            }
            if BUILT_IN_EXCHANGE_TYPES.contains(&&**kind) || kinds[..place].iter().any(|(earlier, _)| earlier == kind) {
                return Err(format!("there is already an exchange type '{kind}'"));
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.installed.is_empty()
    }

    pub fn exchange_type(&self, kind: &[u8]) -> Option<&Arc<Port<Route>>> {
        self.ports.exchange_types.iter().find(|(name, _)| name.as_bytes() == kind).map(|(_, port)| port)
    }

    /// `describe` is called only if some plugin follows events.
    pub fn announce(&self, group: Option<GroupId>, describe: impl FnOnce() -> EventKind) {
        if !self.ports.followers.is_empty() {
            let kind = describe();
            self.ports.followers.iter().for_each(|feed| feed.push(group, kind.clone()));
        }
    }

    /// Changes are not announced between one incarnation of a replica and the next.
    pub fn on_service(&self, group: GroupId) {
        if !self.served.lock().insert(group) {
            self.announce(Some(group), || EventKind::Missed { count: None });
        }
    }

    /// Refuses all that waits for a plugin, now and later.
    pub fn close(&self) {
        self.installed.iter().for_each(|plugin| plugin.desk.state.update(|state| state.is_closed = true));
    }

    /// Events wait for the registry, which names their virtual hosts.
    pub fn on_registry(&self) {
        self.installed.iter().for_each(|plugin| plugin.desk.wake());
    }

    /// Resolves once each plugin has started, has failed to, or has been at it for as long as a hook may take.
    pub async fn first_starts(&self) {
        for Installed { desk, .. } in &self.installed {
            let tried = desk.state.wait(|state| state.has_tried.then_some(()));
            let _ = tokio::time::timeout(desk.timeout(), tried).await;
        }
    }
}
