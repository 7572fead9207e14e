//! Has plugins choose the queues of messages that are published to exchanges of their types.

use super::HookRunner;
use super::items::{Content, Item, Refusal};
use super::screening::refusal_of;
use crate::shared::hooks::{ExchangeInfo, Route};
use lockstep_protocol::Name;
use lockstep_protocol::machine::{Machine, Router};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The hook runner's cache of the machine's exchanges.
#[derive(Default)]
pub(super) struct Exchanges {
    /// The hook runner has submitted a change of topology that this node may not have applied.
    pub is_behind: bool,
    /// The version of the topology for which `known` holds.
    version: u64,
    /// The exchanges by name, with `None` for one that the machine routes by itself.
    known: BTreeMap<Name, Option<Arc<ExchangeInfo>>>,
}

impl HookRunner {
    pub(super) async fn route(&mut self, items: &mut [Item]) {
        let client = self.client.clone();
        let kinds = &client.context.plugins.hooks.exchange_types;
        let named = items.iter().filter_map(Item::message).map(|it| it.exchange).filter(|name| !name.is_empty());
        let names: BTreeSet<&[u8]> = if kinds.is_empty() { BTreeSet::new() } else { named.collect() };
        if names.is_empty() {
            return;
        }
        self.look_up(&names).await;
        // Another node may have confirmed a declaration or a binding that has yet to be applied here.
        let is_ours = |name: &&[u8]| !matches!(self.exchanges.known.get(*name), Some(None));
        if std::mem::take(&mut self.exchanges.is_behind) || !client.context.is_alone() && names.iter().any(is_ours) {
            client.replica.caught_up(client.order()).await;
            self.look_up(&names).await;
        }
        for (kind, hook_queue) in kinds {
            let route = |(place, item): (usize, &Item)| {
                let exchange =
                    self.exchanges.known.get(item.message()?.exchange)?.clone().filter(|it| it.kind == *kind)?;
                Some((place, Route::new(self.publish_of(item)?, exchange)))
            };
            let (places, routes): (Vec<_>, Vec<_>) = items.iter().enumerate().filter_map(route).unzip();
            for (place, answer) in places.into_iter().zip(hook_queue.call_all(routes).await) {
                let chosen = answer.map_err(|error| Refusal::Unanswered(error.to_string())).and_then(|mut route| {
                    route.queues.sort();
                    route.queues.dedup();
                    refusal_of(&route.publish, hook_queue.plugin()).map(|()| route.queues)
                });
                match (chosen, &mut items[place].content) {
                    (Ok(chosen), Content::Publish { queues, .. }) => *queues = Some(chosen),
                    (chosen, _) => chosen.err().into_iter().for_each(|refusal| items[place].refuse(refusal)),
                }
            }
        }
    }

    async fn look_up(&mut self, names: &BTreeSet<&[u8]>) {
        let Exchanges { version, known, .. } = &mut self.exchanges;
        let wanted: Vec<_> = names.iter().map(|name| (Name::from(*name), known.contains_key(*name))).collect();
        let known_version = *version;
        let read = move |machine: &Machine| {
            let host = machine.host()?;
            let is_current = host.topology().version() == known_version;
            let missing = wanted.into_iter().filter(|(_, is_known)| !(is_current && *is_known));
            let found = missing.filter_map(|(name, _)| Some((host.router(&name)?, name)));
            Some((host.topology().version(), found.collect::<Vec<_>>()))
        };
        // If the replica has ended, nothing that is submitted will be applied.
        let Some((current, found)) = self.client.replica.inspect(read).await.flatten() else { return };
        if std::mem::replace(version, current) != current {
            known.clear();
        }
        for (router, name) in found {
            let info = match router {
                Router::Machine => None,
                Router::Plugin(exchange) => Some(Arc::new(ExchangeInfo::new(&name, exchange))),
            };
            known.insert(name, info);
        }
    }
}
