//! Bindings, which are found from both their ends, and the auto-delete exchanges that go with their last one.

use super::exchanges::refuse_default;
use super::{Bound, Topology, UNBINDING_COST};
use crate::checkpoint::Target;
use crate::log::{Binding, Destination};
use crate::machine::queue::{Owner, Queues};
use crate::machine::step::Step;
use crate::machine::{Answer, Change};
use crate::message::Table;
use crate::selector::SELECTOR_ARGUMENT;
use crate::{Cause, Fault, Name, QueueId};
use std::sync::Arc;

impl Topology {
    /// Each binding's key, target and arguments.
    pub fn bindings_from(&self, source: &[u8]) -> impl Iterator<Item = (&Name, &Target, &Table)> + use<'_> {
        self.exchanges.get(source).into_iter().flat_map(|exchange| exchange.bindings())
    }

    /// Each binding's source, key and arguments.
    pub fn bindings_to(&self, target: &Target) -> impl Iterator<Item = &Bound> + use<'_> {
        let (first, target) = (target.clone(), target.clone());
        let onward = self.inbound.iter_from(move |(other, _)| *other < first);
        onward.map_while(move |((other, bound), ())| (*other == target).then_some(bound))
    }

    /// Fails if the binding's source is missing, or its selector is wrong.
    pub fn check_binding(&self, Binding { source, arguments, .. }: &Binding) -> Result<(), Fault> {
        self.check_exchange(source)?;
        let exchange = self.exchanges.get(source).filter(|_| self.format_version() >= 2);
        exchange.map_or(Ok(()), |exchange| exchange.check_selector(arguments))
    }

    /// Returns whether the binding is new.
    pub fn bind(&mut self, queues: &Queues, asker: Owner, binding: Binding) -> Result<bool, Fault> {
        let Binding { source, destination, key, arguments } = binding.clone();
        self.cost += arguments.get(SELECTOR_ARGUMENT).map_or(0, |selector| 2 * selector.as_bytes().len() as u64);
        self.check_binding(&binding)?;
        let (target, arguments) = (self.target(queues, asker, destination)?, arguments.sorted());
        if let Target::Exchange(other) = &target {
            self.refuse_plugin_exchange(Some(&source), "bound to an exchange")?;
            self.refuse_plugin_exchange(Some(other), "bound to an exchange")?;
        }
        if let Some(exchange) = self.exchanges.get_mut(&source) {
            Arc::make_mut(exchange).bind(key.clone(), target.clone(), arguments.clone())?;
        }
        Ok(self.inbound.add((target, (source, key, arguments))).then(|| self.note(Change::Bound(binding))).is_some())
    }

    pub fn unbind(&mut self, queues: &Queues, asker: Owner, binding: Binding) -> Result<Answer, Fault> {
        refuse_default(&binding.source)?;
        let target = match self.target(queues, asker, binding.destination.clone()) {
            Err(fault) if fault.cause == Cause::NotFound => return Ok(Answer::Done),
            target => target?,
        };
        let bound = (binding.source.clone(), binding.key.clone(), binding.arguments.sorted());
        if self.inbound.contains_key(&(target.clone(), bound.clone())) {
            self.note(Change::Unbound(binding));
            let unused = self.remove_bindings(&target, vec![bound]);
            self.remove_exchanges(unused);
        }
        Ok(Answer::Done)
    }

    /// Removes the bindings of a queue that has been deleted.
    pub fn unbind_queue(&mut self, id: QueueId, step: &mut Step) {
        let bindings = Vec::from_iter(self.bindings_to(&Target::Queue(id)).cloned());
        step.cost += bindings.len() as u64 * UNBINDING_COST;
        let unused = self.remove_bindings(&Target::Queue(id), bindings);
        self.remove_exchanges(unused);
    }

    /// Returns those of the bindings' sources that should now delete themselves.
    fn remove_bindings(&mut self, target: &Target, bindings: Vec<Bound>) -> Vec<Name> {
        let unused = bindings.into_iter().filter_map(|bound| {
            self.inbound.remove(&(target.clone(), bound.clone()));
            let (source, key, arguments) = bound;
            let exchange = Arc::make_mut(self.exchanges.get_mut(&source)?);
            self.cost += exchange.cost_of_unbinding();
            (exchange.unbind(&key, target, arguments) && exchange.definition.auto_delete && exchange.is_unused())
                .then_some(source)
        });
        unused.collect()
    }

    pub fn remove_exchanges(&mut self, mut names: Vec<Name>) {
        while let Some(name) = names.pop() {
            let Some(exchange) = self.exchanges.remove(&name) else { continue };
            self.delayed.0.remove(&name);
            self.histories.all.remove(&name);
            self.note(Change::ExchangeDeleted(name.clone()));
            for (key, target, arguments) in exchange.bindings() {
                self.inbound.remove(&(target.clone(), (name.clone(), key.clone(), arguments.clone())));
            }
            let target = Target::Exchange(name);
            names.extend(self.remove_bindings(&target, self.bindings_to(&target).cloned().collect()));
        }
    }

    fn target(&self, queues: &Queues, asker: Owner, destination: Destination) -> Result<Target, Fault> {
        match destination {
            Destination::Queue(name) => queues.accessible(asker, &name).map(Target::Queue),
            Destination::Exchange(name) => self.check_exchange(&name).map(|_| Target::Exchange(name)),
        }
    }

    pub fn audit_indexes(&self) -> (&'static str, usize, usize) {
        ("bindings", self.inbound.len(), self.exchanges.values().map(|exchange| exchange.bindings().count()).sum())
    }
}
