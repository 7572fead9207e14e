//! Exchanges of a plugin's type. The machine keeps their bindings, and is told the queues of each message.

use super::VirtualHost;
use super::target::Target;
use crate::amqp091::Table;
use crate::log::ExchangeDefinition;
use crate::{Code, Fault, Name};

/// What chooses an exchange's queues.
#[derive(Debug)]
pub enum Router {
    Machine,
    Plugin(PluginExchange),
}

#[derive(Debug)]
pub struct PluginExchange {
    pub definition: ExchangeDefinition,
    /// The queue, the key and the arguments.
    pub bindings: Vec<(Name, Name, Table)>,
}

impl VirtualHost {
    pub fn router(&self, exchange: &[u8]) -> Option<Router> {
        let exchange = self.exchanges.get(exchange)?;
        if !exchange.is_plugin_type() {
            return Some(Router::Machine);
        }
        let bindings = exchange.bindings().filter_map(|(key, target, arguments)| match target {
            Target::Queue(id) => Some((self.queues.get(*id)?.name.clone(), key.clone(), arguments.clone())),
            Target::Exchange(_) => None,
        });
        Some(Router::Plugin(PluginExchange { definition: exchange.definition.clone(), bindings: bindings.collect() }))
    }

    /// No plugin can be asked about a message that is already in the machine.
    pub(super) fn refuse_plugin_exchange(&self, name: Option<&[u8]>, role: &str) -> Result<(), Fault> {
        match name.filter(|name| self.exchanges.get(*name).is_some_and(|exchange| exchange.is_plugin_type())) {
            Some(name) => Err(Code::PreconditionFailed
                .because(format!("exchange '{}' is of a plugin's type, so it cannot be {role}", Name::from(name)))),
            None => Ok(()),
        }
    }
}
