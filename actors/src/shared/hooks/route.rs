//! A message at a plugin's exchange.

use super::hook_queue::Item;
use super::publish::Publish;
use crate::shared::content::{Value, fields_of};
use lockstep_protocol::Name;
use lockstep_protocol::log::Destination;
use lockstep_protocol::machine::{PluginExchange, VirtualHost};
use std::sync::Arc;

/// A message whose queues are to be chosen. The reading methods of its [`Publish`] can be called on it too.
///
/// If none is chosen, it goes to the exchange's alternate, or is unroutable.
#[derive(Debug)]
pub struct Route {
    pub(crate) publish: Publish,
    exchange: Arc<ExchangeInfo>,
    destinations: Vec<Destination>,
}

/// An exchange of a plugin's type, with every binding that had been confirmed when the message was published.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExchangeInfo {
    /// The exchange's name.
    pub name: String,
    /// The exchange's type.
    pub kind: String,
    /// The arguments with which it was declared.
    pub arguments: Vec<(String, Value)>,
    /// The bindings, in the order of their keys and then of their queues' declarations.
    pub bindings: Vec<Binding>,
    /// The bindings that lead to other exchanges.
    pub exchange_bindings: Vec<ExchangeBinding>,
    alternate: Option<Name>,
}

/// Another exchange's binding to an exchange of a plugin's type.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExchangeBinding {
    /// The name of the exchange that it leads to.
    pub exchange: String,
    /// The key with which it was bound.
    pub key: String,
    /// The arguments with which it was bound.
    pub arguments: Vec<(String, Value)>,
}

/// A queue's binding to an exchange. What its key and arguments mean is up to the plugin.
#[derive(Debug)]
#[non_exhaustive]
pub struct Binding {
    /// The queue's name.
    pub queue: String,
    /// The key with which it was bound.
    pub key: String,
    /// The arguments with which it was bound.
    pub arguments: Vec<(String, Value)>,
}

impl Route {
    pub(crate) fn new(publish: Publish, exchange: Arc<ExchangeInfo>) -> Self {
        Self { publish, exchange, destinations: Vec::new() }
    }

    /// Whether the alternate exchange would take the message if the chosen queues turned out not to exist.
    pub(crate) fn needs_checking(&self) -> bool {
        self.exchange.alternate.is_some() && self.destinations.iter().any(|it| matches!(it, Destination::Queue(_)))
    }

    pub(crate) fn into_destinations(
        mut self,
        plugin: &str,
        state: Option<&VirtualHost>,
    ) -> Result<Vec<Destination>, String> {
        self.destinations
            .retain(|it| !matches!(it, Destination::Queue(name) if state.is_some_and(|it| !it.has_queue(name))));
        if self.destinations.is_empty() {
            self.destinations.extend(self.exchange.alternate.clone().map(Destination::Exchange));
        }
        self.publish.verdict(plugin).map(|()| self.destinations)
    }

    /// The exchange, with its bindings. It is shared, so it can be held while queues are chosen.
    pub fn exchange_info(&self) -> Arc<ExchangeInfo> {
        self.exchange.clone()
    }

    /// Sends the message to this queue too, which need not be bound. A queue that does not exist is ignored.
    pub fn send_to(&mut self, queue: &str) {
        // No queue has a longer name, and one that was cut short might be another's.
        self.destinations.extend((queue.len() <= u8::MAX.into()).then(|| Destination::Queue(queue.into())));
    }

    /// Passes the message on to the exchange that one of [`ExchangeInfo::exchange_bindings`] leads to.
    pub fn follow(&mut self, binding: &ExchangeBinding) {
        self.destinations.push(Destination::Exchange(Name::from_text(&binding.exchange)));
    }

    /// Refuses the publish, as [`Publish::refuse`] does.
    pub fn refuse(&mut self, reason: impl Into<String>) {
        self.publish.refuse(reason);
    }
}

impl std::ops::Deref for Route {
    type Target = Publish;

    fn deref(&self) -> &Publish {
        &self.publish
    }
}

impl Item for Route {
    fn place(&mut self) -> &mut usize {
        self.publish.place()
    }
}

impl ExchangeInfo {
    pub(crate) fn new(name: &Name, PluginExchange { definition, bindings: all, alternate }: PluginExchange) -> Self {
        let (mut bindings, mut exchange_bindings) = (Vec::new(), Vec::new());
        for binding in all {
            let (key, arguments) = (binding.key.to_text(), fields_of(binding.arguments.view()));
            match binding.destination {
                Destination::Queue(name) => bindings.push(Binding { queue: name.to_text(), key, arguments }),
                Destination::Exchange(name) => {
                    exchange_bindings.push(ExchangeBinding { exchange: name.to_text(), key, arguments })
                }
            }
        }
        Self {
            name: name.to_text(),
            kind: definition.kind.to_text(),
            arguments: fields_of(definition.arguments.view()),
            bindings,
            exchange_bindings,
            alternate,
        }
    }
}
