//! What the broker asks of plugins and tells them.
//!
//! The broker calls a hook through a [`HookQueue`], which outlives the plugin's restarts. So a call that finds the
//! plugin down waits, and is refused if it waits too long. It is never let through.

mod access;
mod events;
mod hook_queue;
mod login;
mod parameter;
mod publish;
mod reports;
mod route;

pub use access::{Access, Permission, Resource};
pub(crate) use access::{Need, Principal};
pub(crate) use events::Feed;
pub use events::{Event, EventKind};
pub use hook_queue::Unanswered;
pub(crate) use hook_queue::{BATCH_MAX, HookQueue, Item, PluginSlot, THREADS_MAX, ToHost};
pub use login::Login;
pub(crate) use parameter::Component;
pub use parameter::{Objection, Parameter};
pub use publish::Publish;
pub use reports::Report;
pub use route::{Binding, ExchangeBinding, ExchangeInfo, Route};

use crate::runtime::Watched;
use lockstep_protocol::GroupId;
use lockstep_protocol::log::{ParameterKey, Setting};
use lockstep_protocol::machine::{BUILT_IN_EXCHANGE_TYPES, LATER_EXCHANGE_TYPES, Metadata};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Every plugin's hooks, in the order in which the plugins were added.
#[derive(Default)]
pub(crate) struct HookQueues {
    pub authenticators: Vec<Arc<HookQueue<Login>>>,
    pub authorizers: Vec<Arc<HookQueue<Access>>>,
    pub interceptors: Vec<Arc<HookQueue<Publish>>>,
    pub exchange_types: Vec<(String, Arc<HookQueue<Route>>)>,
    pub components: Vec<Component>,
    pub followers: Vec<Arc<Feed>>,
    /// The prefixes of the policy keys that plugins read.
    pub policy_prefixes: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Plugins {
    pub hooks: HookQueues,
    pub slots: Vec<Arc<PluginSlot>>,
    /// The names of the plugins that can refuse a client, and so have to be on every member.
    pub required: BTreeSet<String>,
    served: parking_lot::Mutex<BTreeSet<GroupId>>,
    /// Counts the leases that have been given up, so that a node that waits for one knows when to try again.
    pub freed_leases: Watched<u64>,
    pub reports: reports::Reports,
}

impl Plugins {
    pub fn new(hooks: HookQueues, slots: Vec<Arc<PluginSlot>>) -> Self {
        let required = (hooks.authenticators.iter().map(|hook_queue| hook_queue.plugin()))
            .chain(hooks.authorizers.iter().map(|hook_queue| hook_queue.plugin()))
            .chain(hooks.interceptors.iter().map(|hook_queue| hook_queue.plugin()));
        Self { required: required.map(String::from).collect(), hooks, slots, ..Self::default() }
    }

    pub fn exchange_type(&self, kind: &[u8]) -> Option<&Arc<HookQueue<Route>>> {
        self.hooks.exchange_types.iter().find(|(name, _)| name.as_bytes() == kind).map(|(_, hook_queue)| hook_queue)
    }

    /// Sends an event to the plugins. `describe` is called only if some plugin follows events.
    pub fn announce(&self, group: Option<GroupId>, describe: impl FnOnce() -> EventKind) {
        if !self.hooks.followers.is_empty() {
            let kind = describe();
            self.hooks.followers.iter().for_each(|feed| feed.push(group, kind.clone()));
        }
    }

    /// Notes that a replica serves. If it has restarted, the plugins are told that they may have missed events.
    pub fn on_service(&self, group: GroupId) {
        if !self.served.lock().insert(group) {
            self.announce(Some(group), || EventKind::Missed { count: None });
        }
    }

    /// Each plugin that is down or has reported trouble, with the cause.
    pub fn troubles(&self) -> Vec<(String, String)> {
        self.slots
            .iter()
            .filter_map(|slot| Some((slot.name.into(), slot.state.read(|it| it.trouble.clone())?)))
            .collect()
    }

    /// Calls the stop hook of each plugin that is running, and waits for at most `limit`.
    pub async fn stop(&self, limit: std::time::Duration) {
        let ask = |slot: &Arc<PluginSlot>| {
            let (guard, stopped) = tokio::sync::oneshot::channel();
            slot.state.read(|state| state.address.as_ref().map(|address| address.send(ToHost::Stop(guard))));
            tokio::time::timeout(limit, stopped)
        };
        for stopped in Vec::from_iter(self.slots.iter().map(ask)) {
            let _ = stopped.await;
        }
    }

    /// Refuses all that waits for a plugin, now and later.
    pub fn close(&self) {
        self.slots.iter().for_each(|slot| slot.state.update(|state| state.is_closed = true));
    }

    /// Wakes the plugins, since events wait for the cluster metadata that names their virtual hosts.
    pub fn on_metadata(&self) {
        self.slots.iter().for_each(|slot| slot.wake());
    }

    /// Resolves once each plugin has started, has failed to, or has taken as long as a hook may.
    pub async fn first_starts(&self) {
        for slot in &self.slots {
            let tried = slot.state.wait(|state| state.has_tried.then_some(()));
            let _ = tokio::time::timeout(slot.timeout(), tried).await;
        }
    }
}

/// What a node's plugins add to what can be defined.
#[derive(Clone)]
pub struct Extensions {
    /// The exchange types, including the built-in ones.
    pub exchange_types: Vec<String>,
    /// The exchange types that plugins route.
    pub plugin_types: Vec<String>,
    /// The prefixes of the policy keys that plugins read.
    pub policy_prefixes: Vec<String>,
    components: Vec<Component>,
}

impl Extensions {
    pub(crate) fn of(hooks: &HookQueues) -> Self {
        let added =
            hooks.exchange_types.iter().map(|(kind, _)| &**kind).filter(|kind| !LATER_EXCHANGE_TYPES.contains(kind));
        let exchange_types =
            BUILT_IN_EXCHANGE_TYPES.into_iter().chain(LATER_EXCHANGE_TYPES).chain(added).map(String::from).collect();
        let plugin_types = hooks.exchange_types.iter().map(|(kind, _)| kind.clone()).collect();
        Self {
            exchange_types,
            plugin_types,
            policy_prefixes: hooks.policy_prefixes.clone(),
            components: hooks.components.clone(),
        }
    }

    /// Has a plugin check a runtime parameter. Returns `None` if no plugin acts on such a parameter.
    pub fn check_parameter(
        &self,
        metadata: &Metadata,
        key: &ParameterKey,
        setting: &Setting,
    ) -> Option<Result<(), Objection>> {
        let parameter = Parameter::of(metadata, key, setting, 0)?;
        let component = self.components.iter().find(|it| it.name == parameter.component)?;
        Some((component.check)(&parameter))
    }
}
