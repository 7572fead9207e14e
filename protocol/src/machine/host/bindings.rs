//! Bindings, which both their ends know of, and the auto-delete exchanges that go with their last one.

use super::declare_exchange::refuse_default;
use super::shared_map::SharedSet;
use super::target::{Bound, Target};
use super::{Caller, VirtualHost};
use crate::log::{Binding, Destination};
use crate::machine::{Answer, Change};
use crate::{Code, Fault, Name};
use std::sync::Arc;

impl VirtualHost {
    pub(super) fn bind(&mut self, caller: Caller, binding: Binding) -> Result<Answer, Fault> {
        let Binding { source, destination, key, arguments } = binding.clone();
        refuse_default(&source)?;
        self.exchange(&source)?;
        let (target, arguments) = (self.target(caller, destination)?, arguments.sorted());
        if let Target::Exchange(other) = &target {
            [&source, other]
                .into_iter()
                .try_for_each(|name| self.refuse_plugin_exchange(Some(name), "bound to an exchange"))?;
        }
        if let Some(exchange) = self.exchanges.get_mut(&source) {
            Arc::make_mut(exchange).bind(key.clone(), target.clone(), arguments.clone())?;
        }
        if self.inbound(&target).is_some_and(|inbound| inbound.add((source, key, arguments))) {
            self.note(Change::Bound(binding));
        }
        Ok(Answer::Done)
    }

    pub(super) fn unbind(&mut self, caller: Caller, binding: Binding) -> Result<Answer, Fault> {
        refuse_default(&binding.source)?;
        let target = match self.target(caller, binding.destination.clone()) {
            Err(fault) if fault.code == Code::NotFound => return Ok(Answer::Done),
            target => target?,
        };
        let bound = (binding.source.clone(), binding.key.clone(), binding.arguments.sorted());
        if self.inbound(&target).is_some_and(|inbound| inbound.remove(&bound).is_some()) {
            self.note(Change::Unbound(binding));
            let unused = self.unbind_sources(&target, [bound]);
            self.remove_exchanges(unused);
        }
        Ok(Answer::Done)
    }

    /// Removes the bindings at their sources. Gives those of them that should now delete themselves.
    pub(super) fn unbind_sources(&mut self, target: &Target, bindings: impl IntoIterator<Item = Bound>) -> Vec<Name> {
        let unused = bindings.into_iter().filter_map(|(source, key, arguments)| {
            let exchange = Arc::make_mut(self.exchanges.get_mut(&source)?);
            self.unbinding_cost += exchange.cost_of_unbinding();
            (exchange.unbind(&key, target, arguments) && exchange.definition.auto_delete && exchange.is_unused())
                .then_some(source)
        });
        unused.collect()
    }

    pub(super) fn remove_exchanges(&mut self, mut names: Vec<Name>) {
        while let Some(name) = names.pop() {
            let Some(exchange) = self.exchanges.remove(&name) else { continue };
            self.postponed.forget(&name);
            self.note(Change::ExchangeDeleted(name.clone()));
            for (key, target, arguments) in exchange.bindings() {
                if let Some(inbound) = self.inbound(target) {
                    inbound.remove(&(name.clone(), key.clone(), arguments.clone()));
                }
            }
            names.extend(self.unbind_sources(&Target::Exchange(name), exchange.inbound.keys().cloned()));
        }
    }

    fn target(&self, caller: Caller, destination: Destination) -> Result<Target, Fault> {
        match destination {
            Destination::Queue(name) => self.accessible_queue(caller, &name).map(Target::Queue),
            Destination::Exchange(name) => self.check_exchange(&name).map(|_| Target::Exchange(name)),
        }
    }

    pub(super) fn inbound(&mut self, target: &Target) -> Option<&mut SharedSet<Bound>> {
        match target {
            Target::Queue(id) => Some(&mut self.queues.get_mut(*id)?.bindings),
            Target::Exchange(name) => Some(&mut Arc::make_mut(self.exchanges.get_mut(name)?).inbound),
        }
    }
}
