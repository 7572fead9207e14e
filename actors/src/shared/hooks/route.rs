//! A message at a plugin's exchange.

use super::hook_queue::Item;
use super::publish::Publish;
use crate::shared::content::{Value, fields_of};
use lockstep_protocol::Name;
use lockstep_protocol::machine::PluginExchange;
use std::sync::Arc;

/// A message whose queues are to be chosen. The reading methods of its [`Publish`] can be called on it too.
///
/// If none is chosen, it goes to the exchange's alternate, or is unroutable.
#[derive(Debug)]
pub struct Route {
    pub(crate) publish: Publish,
    exchange: Arc<ExchangeInfo>,
    pub(crate) queues: Vec<Name>,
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
        Self { publish, exchange, queues: Vec::new() }
    }

    /// The exchange, with its bindings. It is shared, so it can be held while queues are chosen.
    pub fn exchange_info(&self) -> Arc<ExchangeInfo> {
        self.exchange.clone()
    }

    /// Sends the message to this queue too, which need not be bound. A queue that does not exist is ignored.
    pub fn send_to(&mut self, queue: &str) {
        // No queue has a longer name, and one that was cut short might be another's.
        self.queues.extend((queue.len() <= u8::MAX.into()).then(|| queue.into()));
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
    pub(crate) fn new(name: &Name, PluginExchange { definition, bindings }: PluginExchange) -> Self {
        let bindings = bindings.into_iter().map(|(queue, key, arguments)| Binding {
            queue: queue.to_text(),
            key: key.to_text(),
            arguments: fields_of(arguments.view()),
        });
        Self {
            name: name.to_text(),
            kind: definition.kind.to_text(),
            arguments: fields_of(definition.arguments.view()),
            bindings: bindings.collect(),
        }
    }
}
