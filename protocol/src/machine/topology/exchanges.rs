//! Declaring and deleting exchanges.

use super::exchange::{DELAYED_TYPE, Exchange};
use super::{Topology, UNBINDING_COST};
use crate::checkpoint::Target;
use crate::log::ExchangeDefinition;
use crate::machine::arguments::{Shape, check_same, refuse_reserved};
use crate::machine::{Answer, Change, Step, arguments};
use crate::message::{EVENT_EXCHANGE, TRACE_EXCHANGE, Table};
use crate::{Cause, Fault, Name};
use std::sync::Arc;

const ARGUMENTS: &[(&str, Shape)] = &[("alternate-exchange", Shape::Name), (DELAYED_TYPE, Shape::Name)];

/// The name and type of each exchange that a new virtual host has, and whether it is internal.
const STANDARD: [(&str, &str, bool); 7] = [
    ("amq.direct", "direct", false),
    ("amq.fanout", "fanout", false),
    ("amq.topic", "topic", false),
    ("amq.headers", "headers", false),
    ("amq.match", "headers", false),
    ("amq.rabbitmq.log", "topic", true),
    (TRACE_EXCHANGE, "topic", true),
];

pub(super) fn refuse_default(name: &[u8]) -> Result<(), Fault> {
    if name.is_empty() {
        return Err(Cause::AccessRefused.because("operation not permitted on the default exchange"));
    }
    Ok(())
}

impl Topology {
    pub fn standard() -> Self {
        let mut topology = Self::default();
        for standard in STANDARD {
            topology.add_standard(standard);
        }
        topology
    }

    fn add_standard(&mut self, (name, kind, internal): (&str, &str, bool)) {
        let (kind, arguments) = (kind.into(), Table::default());
        let definition = ExchangeDefinition { kind, durable: true, auto_delete: false, internal, arguments };
        if let Some(exchange) = Exchange::restored(definition, false) {
            self.exchanges.insert(name.into(), Arc::new(exchange));
        }
    }

    /// Adds the event exchange when it is first asked for, so that a virtual host that never uses it does not list it.
    pub fn provide(&mut self, name: &[u8], step: &Step) {
        if name == EVENT_EXCHANGE.as_bytes() && step.version >= 2 && !self.exchanges.contains_key(name) {
            self.add_standard((EVENT_EXCHANGE, "topic", true));
            self.version += 1;
        }
    }

    pub fn has_bindings(&self, exchange: &str) -> bool {
        self.exchanges.get(exchange.as_bytes()).is_some_and(|exchange| !exchange.is_unused())
    }

    /// The exchanges in order, without the default exchange.
    pub fn exchanges(&self) -> impl Iterator<Item = (&Name, &ExchangeDefinition)> {
        self.exchanges.iter().map(|(name, exchange)| (name, &exchange.definition))
    }

    pub fn exchange_definition(&self, name: &[u8]) -> Option<&ExchangeDefinition> {
        self.exchanges.get(name).map(|exchange| &exchange.definition)
    }

    pub fn is_plugin_type(&self, name: &[u8]) -> bool {
        self.exchanges.get(name).is_some_and(|exchange| exchange.is_plugin_type())
    }

    /// In version 1 a plugin was asked only about the exchange that a client had named.
    pub fn refuse_plugin_exchange(&self, name: Option<&[u8]>, role: &str) -> Result<(), Fault> {
        let Some(name) = name.filter(|name| self.format_version() < 2 && self.is_plugin_type(name)).map(Name::from)
        else {
            return Ok(());
        };
        Err(Cause::PreconditionFailed
            .because(format!("exchange '{name}' is of a plugin's type, so it cannot be {role}")))
    }

    pub(super) fn exchange(&self, name: &[u8]) -> Result<&Exchange, Fault> {
        let missing = || Cause::NotFound.because(format!("no exchange '{}'", Name::from(name)));
        self.exchanges.get(name).map(Arc::as_ref).ok_or_else(missing)
    }

    pub fn declare_exchange(
        &mut self,
        name: Name,
        definition: ExchangeDefinition,
        has_plugin: bool,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        let what = format!("exchange '{name}'");
        self.provide(&name, step);
        let mut exchange = Exchange::new(&what, definition, has_plugin, step.version)?;
        refuse_default(&name)?;
        let new = &exchange.definition;
        if let Some(old) = self.exchanges.get(&name).map(|existing| &existing.definition) {
            check_same(&what, "type", &new.kind, &old.kind)?;
            check_same(&what, "durable", new.durable, old.durable)?;
            check_same(&what, "auto_delete", new.auto_delete, old.auto_delete)?;
            check_same(&what, "internal", new.internal, old.internal)?;
            arguments::check_same_arguments(&what, &new.arguments, &old.arguments, ARGUMENTS)?;
        } else {
            refuse_reserved("exchange", &name)?;
            arguments::check(&what, &new.arguments, ARGUMENTS)?;
            let alternate = new.arguments.get("alternate-exchange").and_then(|name| name.as_string());
            self.refuse_plugin_exchange(alternate, "an alternate exchange")?;
            self.note(Change::ExchangeDeclared { name: name.clone(), kind: new.kind.clone() });
            exchange.alternate = self.policies_for_exchange(&name).alternate_exchange(&name, &new.arguments);
            step.cost += self.policies.cost();
            self.exchanges.insert(name, Arc::new(exchange));
        }
        Ok(Answer::Done)
    }

    pub fn check_exchange(&self, name: &Name) -> Result<Answer, Fault> {
        refuse_default(name)?;
        self.exchange(name).map(|_| Answer::Done)
    }

    pub fn delete_exchange(&mut self, name: Name, if_unused: bool, step: &mut Step) -> Result<Answer, Fault> {
        refuse_default(&name)?;
        refuse_reserved("exchange", &name)?;
        if if_unused && self.exchanges.get(&name).is_some_and(|exchange| !exchange.is_unused()) {
            return Err(Cause::PreconditionFailed.because(format!("exchange '{name}' in use")));
        }
        let count = self.bindings_from(&name).count() + self.bindings_to(&Target::Exchange(name.clone())).count();
        step.cost += count as u64 * UNBINDING_COST;
        self.remove_exchanges(vec![name]);
        Ok(Answer::Done)
    }
}
