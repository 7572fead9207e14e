//! Plugins: the application's own code, in actors under the plugin supervisor.
//!
//! A plugin that fails, panics or blocks in a hook is restarted by itself, and the broker's other actors go on.

mod aside;
mod context;
mod hooks;
mod host;
mod supervisor;
mod topology;

pub use crate::shared::hooks::{
    Access, Binding, Event, EventKind, ExchangeBinding, ExchangeInfo, Login, Objection, Parameter, Permission, Publish,
    Report, Resource, Route, Unanswered,
};
pub use context::{Context, Lease};
pub use hooks::{Hook, Hooks, Plugin};
pub(crate) use supervisor::PluginSupervisor;
pub use topology::Governed;

use crate::shared::hooks::{Extensions, HookQueues, PluginSlot, Plugins};
use lockstep_protocol::machine::BUILT_IN_EXCHANGE_TYPES;
use ractor::ActorCell;
use std::sync::Arc;

/// A plugin with its configuration, ready to be installed on a node.
#[derive(Clone)]
pub struct Registered {
    name: &'static str,
    install: Arc<Install>,
}

type Install = dyn Fn(&mut HookQueues) -> (Arc<PluginSlot>, Spawn) + Send + Sync;

/// Starts a plugin's actor on one running node.
pub(crate) type Spawn = Box<dyn Fn(&ActorCell, Arc<crate::shared::context::Context>) -> ActorCell + Send + Sync>;

impl Registered {
    pub fn new<P: Plugin>(config: P::Config) -> Self {
        let install = move |queues: &mut HookQueues| {
            let slot = Arc::new(PluginSlot::new(P::NAME));
            let mut hooks = Hooks::<P> { slot, queues: std::mem::take(queues), handlers: Vec::new() };
            P::hooks(&mut hooks, &config);
            let (slot, handlers, config) = (hooks.slot, Arc::<[_]>::from(hooks.handlers), config.clone());
            *queues = hooks.queues;
            let spawn = {
                let slot = slot.clone();
                move |parent: &_, node| host::start::<P>(parent, node, slot.clone(), handlers.clone(), config.clone())
            };
            (slot, Box::new(spawn) as Spawn)
        };
        Self { name: P::NAME, install: Arc::new(install) }
    }

    /// Returns the plugins' hooks, and a function that starts each plugin.
    pub(crate) fn install_all(registered: &[Self]) -> (Plugins, Arc<[Spawn]>) {
        let mut hooks = HookQueues::default();
        let (slots, spawns): (_, Vec<_>) = registered.iter().map(|plugin| (plugin.install)(&mut hooks)).unzip();
        (Plugins::new(hooks, slots), spawns.into())
    }

    /// Returns what the plugins add to definitions, without starting them.
    pub fn extensions(registered: &[Self]) -> Extensions {
        Extensions::of(&Self::install_all(registered).0.hooks)
    }

    /// Says what is wrong with a list of plugins.
    pub fn check_all(registered: &[Self]) -> std::result::Result<(), String> {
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
        let (Plugins { hooks: HookQueues { exchange_types: kinds, components, .. }, slots, .. }, _) =
            Self::install_all(registered);
        for (place, component) in components.iter().enumerate() {
            if components[..place].iter().any(|earlier| earlier.name == component.name) {
                return Err(format!("two plugins have the parameters '{}'", component.name));
            }
        }
        if let Some(odd) = slots.iter().find(|it| !(1..=3_600_000).contains(&it.timeout().as_millis())) {
            return Err(format!("the timeout of the plugin '{}' has to be from 1 ms to an hour", odd.name));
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
}

/// Shows only the name, since a configuration may hold secrets.
impl std::fmt::Debug for Registered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

/// What a plugin's code returns. An error ends the plugin, as a panic does, and it is then started again.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
