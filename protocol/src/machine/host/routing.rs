//! Routing one exchange at a time outside the log: to explain a route, or to have a plugin choose a part of it.

use super::VirtualHost;
use crate::checkpoint::Target;
use crate::command::ExchangeDefinition;
use crate::log::{Binding, Destination};
use crate::message::Message;
use crate::{Name, NodeId};

#[derive(Debug)]
pub struct PluginExchange {
    pub definition: ExchangeDefinition,
    pub bindings: Vec<Binding>,
    pub alternate: Option<Name>,
}

/// Where an exchange sends a message.
#[derive(Debug, PartialEq)]
pub struct Hop {
    pub destination: Destination,
    /// The message has matched no binding.
    pub is_alternate: bool,
}

impl VirtualHost {
    pub fn plugin_exchange(&self, name: &Name) -> Option<PluginExchange> {
        let definition =
            self.topology.exchange_definition(name).filter(|_| self.topology.is_plugin_type(name))?.clone();
        let alternate = self.topology.alternate_of(name).cloned();
        Some(PluginExchange { definition, bindings: self.bindings_from(name).collect(), alternate })
    }

    /// Where an exchange of a built-in type sends a message of a client of `node`. The seed decides what is random.
    pub fn hops(&self, exchange: &Name, message: &Message, (node, seed): (NodeId, u64)) -> Vec<Hop> {
        let targets = self.topology.targets_of(&self.queues, exchange, message, (node, seed));
        let alternate = self.topology.alternate_of(exchange).filter(|_| targets.is_empty());
        let alternate =
            alternate.map(|name| Hop { destination: Destination::Exchange(name.clone()), is_alternate: true });
        let bound = targets.iter().filter_map(|target| self.destination_of(target));
        bound.map(|destination| Hop { destination, is_alternate: false }).chain(alternate).collect()
    }

    /// Each queue that has a dead-letter exchange, with that exchange and the key that its letters get.
    pub fn dead_letter_routes(&self) -> impl Iterator<Item = (&Name, &Name, Option<&Name>)> {
        self.queues.iter().filter_map(|(_, queue)| {
            let settings = queue.settings();
            Some((queue.name(), settings.dead_letter_exchange.as_ref()?, settings.dead_letter_routing_key.as_ref()))
        })
    }

    pub(super) fn destination_of(&self, target: &Target) -> Option<Destination> {
        Some(match target {
            Target::Queue(id) => Destination::Queue(self.queues.get(*id)?.name().clone()),
            Target::Exchange(name) => Destination::Exchange(name.clone()),
        })
    }
}
