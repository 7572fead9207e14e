//! Questions about routes that the machine itself never asks.

use super::exchange::{Exchange, Routed};
use super::route::{is_consumed_on, keys_of};
use super::{Steps, Topology};
use crate::checkpoint::Target;
use crate::log::Binding;
use crate::machine::queue::Queues;
use crate::message::Message;
use crate::{Name, NodeId};
use std::collections::{BTreeMap, BTreeSet};

impl Topology {
    pub fn alternate_of(&self, exchange: &[u8]) -> Option<&Name> {
        self.exchanges.get(exchange)?.alternate.as_ref()
    }

    /// The targets of the bindings that the message matches in one exchange.
    pub(in crate::machine) fn targets_of(
        &self,
        queues: &Queues,
        exchange: &Name,
        message: &Message,
        (node, seed): (NodeId, u64),
    ) -> BTreeSet<Target> {
        match self.exchanges.get(exchange) {
            Some(exchange) => matches_in(exchange, message, (seed, |target| is_consumed_on(queues, node, target))),
            None if exchange.is_empty() => {
                keys_of(message).filter_map(|key| queues.id_of(key)).map(Target::Queue).collect()
            }
            None => BTreeSet::new(),
        }
    }

    /// Whether the message would follow this binding if its exchange had no other.
    pub fn would_follow(&self, Binding { source, key, arguments, .. }: &Binding, message: &Message) -> bool {
        let bare = self.exchange_definition(source).and_then(|it| Exchange::restored(it.clone(), false));
        bare.is_some_and(|mut exchange| {
            exchange.bind(key.clone(), Target::Exchange(Name::default()), arguments.clone()).is_ok()
                && !matches_in(&exchange, message, (0, |_| false)).is_empty()
        })
    }

    /// The exchanges of plugins' types, and all those from which a binding or an alternate leads to one.
    pub fn leading_to_plugins(&self) -> BTreeSet<Name> {
        let (mut by_alternate, mut pending) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (name, exchange) in self.exchanges.iter() {
            pending.extend(exchange.is_plugin_type().then_some(name));
            exchange.alternate.iter().for_each(|alternate| by_alternate.entry(alternate).or_default().push(name));
        }
        let mut found = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if found.insert(name.clone()) {
                pending.extend(self.bindings_to(&Target::Exchange(name.clone())).map(|(source, ..)| source));
                pending.extend(by_alternate.remove(name).unwrap_or_default());
            }
        }
        found
    }
}

fn matches_in(exchange: &Exchange, message: &Message, draw: (u64, impl Fn(&Target) -> bool)) -> BTreeSet<Target> {
    let (routed, mut found) = (Routed { message, fields: Some(Default::default()) }, BTreeSet::new());
    let steps = &mut Steps { taken: 0, is_limited: true };
    exchange.route(&routed, keys_of(message), draw, steps, |target| _ = found.insert(target.clone()));
    found
}
