//! What the broker asks of plugins and tells them.
//!
//! It calls a hook through a [`Port`], which outlives the plugin's restarts. So a call that finds the plugin down
//! waits, and is refused if it waits too long. It is never let through.

mod access;
mod events;
mod extensions;
mod login;
mod parameter;
mod port;
mod publish;
mod reports;
mod route;

pub use access::{Access, Permission, Resource};
pub(crate) use access::{Need, Principal};
pub(crate) use events::Feed;
pub use events::{Event, EventKind};
pub use extensions::Extensions;
pub use login::Login;
pub(crate) use parameter::Component;
pub use parameter::{Objection, Parameter};
pub use port::Unanswered;
pub(crate) use port::{BATCH_MAX, Desk, Item, Port, THREADS_MAX, ToHost};
pub use publish::Publish;
pub use reports::Report;
pub use route::{Binding, ExchangeInfo, Route};

use crate::runtime::Watched;
use lockstep_protocol::GroupId;
use std::collections::BTreeSet;
use std::sync::Arc;

/// Every plugin's hooks, in the order in which the plugins were added.
#[derive(Default)]
pub(crate) struct Ports {
    pub authenticators: Vec<Arc<Port<Login>>>,
    pub authorizers: Vec<Arc<Port<Access>>>,
    pub interceptors: Vec<Arc<Port<Publish>>>,
    pub exchange_types: Vec<(String, Arc<Port<Route>>)>,
    pub components: Vec<Component>,
    pub followers: Vec<Arc<Feed>>,
    /// How the keys that plugins read in policies begin.
    pub policy_prefixes: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Plugins {
    pub ports: Ports,
    pub desks: Vec<Arc<Desk>>,
    /// The names of those that can refuse a client, and so have to be on every member.
    pub gating: BTreeSet<String>,
    served: parking_lot::Mutex<BTreeSet<GroupId>>,
    /// Counts the leases that have been given up, so that a standby knows when to try again.
    pub vacancies: Watched<u64>,
    pub reports: reports::Reports,
}

impl Plugins {
    pub fn new(ports: Ports, desks: Vec<Arc<Desk>>) -> Self {
        let gating = (ports.authenticators.iter().map(|port| port.plugin()))
            .chain(ports.authorizers.iter().map(|port| port.plugin()))
            .chain(ports.interceptors.iter().map(|port| port.plugin()));
        Self { gating: gating.map(String::from).collect(), ports, desks, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.desks.is_empty()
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
        self.desks.iter().for_each(|desk| desk.state.update(|state| state.is_closed = true));
    }

    /// Events wait for the registry, which names their virtual hosts.
    pub fn on_registry(&self) {
        self.desks.iter().for_each(|desk| desk.wake());
    }

    /// Resolves once each plugin has started, has failed to, or has been at it for as long as a hook may take.
    pub async fn first_starts(&self) {
        for desk in &self.desks {
            let tried = desk.state.wait(|state| state.has_tried.then_some(()));
            let _ = tokio::time::timeout(desk.timeout(), tried).await;
        }
    }
}
