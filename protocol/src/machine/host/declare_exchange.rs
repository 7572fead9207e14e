//! Declaring, deleting and binding exchanges.

use super::declare_queue::{check_same, refuse_reserved};
use super::{Caller, VirtualHost, exchange::Exchange};
use crate::log::{Binding, ExchangeDefinition};
use crate::{Code, Fault, Name, QueueId, amqp091::Table, machine::Answer};
use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) fn standard_exchanges() -> BTreeMap<Name, Arc<Exchange>> {
    let kinds =
        [("direct", "direct"), ("fanout", "fanout"), ("topic", "topic"), ("headers", "headers"), ("match", "headers")];
    let standard = |(suffix, kind): (&str, &str)| {
        let definition = ExchangeDefinition {
            kind: kind.into(),
            durable: true,
            auto_delete: false,
            internal: false,
            arguments: Table::default(),
        };
        Some((format!("amq.{suffix}").into(), Arc::new(Exchange::new(definition).ok()?)))
    };
    kinds.into_iter().filter_map(standard).collect()
}

fn refuse_default(name: &[u8]) -> Result<(), Fault> {
    if name.is_empty() {
        return Err(Code::AccessRefused.because("operation not permitted on the default exchange"));
    }
    Ok(())
}

impl VirtualHost {
    pub(super) fn exchange(&self, name: &[u8]) -> Result<&Exchange, Fault> {
        let missing = || Code::NotFound.because(format!("no exchange '{}'", Name::from(name)));
        self.exchanges.get(name).map(Arc::as_ref).ok_or_else(missing)
    }

    pub(super) fn declare_exchange(&mut self, name: Name, definition: ExchangeDefinition) -> Result<Answer, Fault> {
        let exchange = Exchange::new(definition)?;
        refuse_default(&name)?;
        if let Some(existing) = self.exchanges.get(&name) {
            let (new, old, what) = (&exchange.definition, &existing.definition, format!("exchange '{name}'"));
            check_same(&what, "type", &new.kind, &old.kind)?;
            check_same(&what, "durable", new.durable, old.durable)?;
            check_same(&what, "auto_delete", new.auto_delete, old.auto_delete)?;
            check_same(&what, "internal", new.internal, old.internal)?;
        } else {
            refuse_reserved("exchange", &name)?;
            self.exchanges.insert(name, Arc::new(exchange));
        }
        Ok(Answer::Done)
    }

    pub(super) fn check_exchange(&self, name: &Name) -> Result<Answer, Fault> {
        refuse_default(name)?;
        self.exchange(name).map(|_| Answer::Done)
    }

    pub(super) fn delete_exchange(&mut self, name: &Name, if_unused: bool) -> Result<Answer, Fault> {
        refuse_default(name)?;
        refuse_reserved("exchange", name)?;
        if if_unused && self.exchanges.get(name).is_some_and(|exchange| !exchange.is_unused()) {
            return Err(Code::PreconditionFailed.because(format!("exchange '{name}' in use")));
        }
        for (key, id, arguments) in self.exchanges.remove(name).iter().flat_map(|exchange| exchange.bindings()) {
            if let Some(queue) = self.queues.get_mut(id) {
                Arc::make_mut(&mut queue.bindings).remove(&(name.clone(), key.clone(), arguments.clone()));
            }
        }
        Ok(Answer::Done)
    }

    pub(super) fn bind(&mut self, caller: Caller, binding: Binding) -> Result<Answer, Fault> {
        let Binding { source, queue, key, arguments } = binding;
        refuse_default(&source)?;
        self.exchange(&source)?;
        let (id, arguments) = (self.accessible_queue(caller, &queue)?, arguments.sorted());
        if let (Some(exchange), Some(queue)) = (self.exchanges.get_mut(&source), self.queues.get_mut(id)) {
            Arc::make_mut(exchange).bind(key.clone(), id, arguments.clone())?;
            Arc::make_mut(&mut queue.bindings).insert((source, key, arguments));
        }
        Ok(Answer::Done)
    }

    pub(super) fn unbind(&mut self, caller: Caller, binding: Binding) -> Result<Answer, Fault> {
        refuse_default(&binding.source)?;
        if self.queue_ids.contains_key(&binding.queue) {
            let id = self.accessible_queue(caller, &binding.queue)?;
            let bound = (binding.source, binding.key, binding.arguments.sorted());
            if let Some(queue) = self.queues.get_mut(id) {
                Arc::make_mut(&mut queue.bindings).remove(&bound);
            }
            self.remove_binding(id, bound);
        }
        Ok(Answer::Done)
    }

    pub(super) fn remove_binding(&mut self, queue: QueueId, (source, key, arguments): (Name, Name, Table)) {
        let Some(exchange) = self.exchanges.get_mut(&source).map(Arc::make_mut) else { return };
        if exchange.unbind(&key, queue, arguments) && exchange.definition.auto_delete && exchange.is_unused() {
            self.exchanges.remove(&source);
        }
    }
}
