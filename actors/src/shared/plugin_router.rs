//! Finds the queues of messages whose routes may pass an exchange of a plugin's type, before they enter the log.

use super::hooks::{ExchangeInfo, Plugins, Principal, Publish, Route};
use super::replica::Replica;
use bytes::Bytes;
use lockstep_protocol::log::Destination;
use lockstep_protocol::machine::{Machine, VirtualHost};
use lockstep_protocol::{Name, NodeId};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// What is known of the exchanges, as of one version of the topology.
#[derive(Default)]
pub(crate) struct PluginRouter {
    version: Option<u64>,
    leading_to_plugins: BTreeSet<Name>,
    /// The exchanges that have been looked up, with `None` for one of a built-in type.
    known: BTreeMap<Name, Option<Arc<ExchangeInfo>>>,
}

/// Why a message has no route.
#[derive(Clone)]
pub(crate) enum Unrouted {
    /// This node has no plugin for an exchange on the way.
    NoPlugin,
    Unanswered(String),
    Refused(String),
}

/// One message on its way through the exchanges.
struct Walk {
    stored: Bytes,
    pending: Vec<Name>,
    passed: BTreeSet<Name>,
    queues: Result<BTreeSet<Name>, Unrouted>,
}

impl PluginRouter {
    pub fn concerns(&self, exchange: &[u8]) -> bool {
        self.leading_to_plugins.contains(exchange)
    }

    /// Whether the exchange is known to exist, and to need no plugin.
    pub fn is_plain(&self, exchange: &[u8]) -> bool {
        self.known.contains_key(exchange) && !self.concerns(exchange)
    }

    /// Catches up with this node's machine, and looks these exchanges up.
    pub async fn look_up(&mut self, replica: &Replica, names: impl IntoIterator<Item = Name>) {
        let wanted = Vec::from_iter(names.into_iter().map(|name| (self.known.contains_key(&name), name)));
        let known_version = self.version;
        let read = move |machine: &Machine| {
            let (host, topology) = machine.host().map(|host| (host, host.topology()))?;
            // A change of policy sets alternate exchanges over several entries, all in one version.
            let version = Some(topology.version()).filter(|_| !topology.is_changing_policy());
            let is_current = version.is_some() && version == known_version;
            let missing = wanted
                .into_iter()
                .filter(|(is_known, name)| !(is_current && *is_known) && topology.exchange_definition(name).is_some());
            let found = Vec::from_iter(missing.map(|(_, name)| (host.plugin_exchange(&name), name)));
            Some(((!is_current).then(|| (version, topology.leading_to_plugins())), found))
        };
        // If the replica has ended, nothing that is submitted will be applied.
        let Some((change, found)) = replica.inspect(read).await.flatten() else { return };
        if let Some((version, leading_to_plugins)) = change {
            *self = Self { version, leading_to_plugins, known: BTreeMap::new() };
        }
        for (exchange, name) in found {
            self.known.insert(name.clone(), exchange.map(|exchange| ExchangeInfo::new(&name, exchange).into()));
        }
    }

    /// Returns each stored message's queues. As in the machine, each exchange is passed once.
    pub async fn route(
        &mut self,
        (plugins, replica, principal): (&Plugins, &Replica, &Arc<Principal>),
        (node, mut seed): (NodeId, u64),
        messages: Vec<Bytes>,
    ) -> Vec<Result<Vec<Name>, Unrouted>> {
        let (mut walks, mut state) = (Vec::from_iter(messages.into_iter().map(Walk::new)), None::<VirtualHost>);
        loop {
            let next =
                Vec::from_iter(walks.iter_mut().enumerate().filter_map(|(place, it)| Some((place, it.pending.pop()?))));
            if next.is_empty() {
                return walks.into_iter().map(|walk| walk.queues.map(Vec::from_iter)).collect();
            } else if next.iter().any(|(_, name)| !self.known.contains_key(name)) {
                self.look_up(replica, BTreeSet::from_iter(next.iter().map(|(_, name)| name.clone()))).await;
            }
            let mut by_kind = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
            for (place, name) in next {
                let walk = &mut walks[place];
                if let Some(Some(exchange)) = self.known.get(&name) {
                    let route = Route::new(Publish::new(principal.clone(), walk.stored.clone()), exchange.clone());
                    by_kind.entry(exchange.kind.clone()).or_default().extend([(place, route)]);
                    continue;
                } else if state.is_none() {
                    state = replica.host().await;
                }
                seed = seed.wrapping_add(1);
                let message = super::content::parse(&walk.stored);
                let hops = Vec::from_iter(state.iter().flat_map(|state| state.hops(&name, &message, (node, seed))));
                hops.into_iter().for_each(|hop| walk.go_to(hop.destination));
            }
            for (kind, (places, routes)) in by_kind {
                let Some(hook_queue) = plugins.exchange_type(kind.as_bytes()) else {
                    places.into_iter().for_each(|place| walks[place].end(Unrouted::NoPlugin));
                    continue;
                };
                for (place, answer) in places.into_iter().zip(hook_queue.call_all(routes).await) {
                    if state.is_none() && answer.as_ref().is_ok_and(Route::needs_checking) {
                        state = replica.host().await;
                    }
                    let choice = |route: Route| {
                        route.into_destinations(hook_queue.plugin(), state.as_ref()).map_err(Unrouted::Refused)
                    };
                    match answer.map_err(|error| Unrouted::Unanswered(error.to_string())).and_then(choice) {
                        Ok(destinations) => destinations.into_iter().for_each(|it| walks[place].go_to(it)),
                        Err(unrouted) => walks[place].end(unrouted),
                    }
                }
            }
        }
    }
}

impl Walk {
    fn new(stored: Bytes) -> Self {
        let first = Name::from(super::content::parse(&stored).exchange);
        Self { stored, pending: vec![first.clone()], passed: [first].into(), queues: Ok(BTreeSet::new()) }
    }

    fn go_to(&mut self, destination: Destination) {
        match destination {
            Destination::Queue(name) => self.queues.iter_mut().for_each(|queues| _ = queues.insert(name.clone())),
            Destination::Exchange(name) => self.pending.extend(self.passed.insert(name.clone()).then_some(name)),
        }
    }

    fn end(&mut self, unrouted: Unrouted) {
        (self.pending, self.queues) = (Vec::new(), Err(unrouted));
    }
}
