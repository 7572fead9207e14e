//! The topology as the records of a checkpoint, and back, and the parts of it that a summary takes.

use super::Topology;
use super::exchange::Exchange;
use super::policy_change::PolicyChange;
use crate::Name;
use crate::checkpoint::{Detail, HostRecord, Target};
use crate::machine::queue::Queues;
use crate::message::Table;
use std::sync::Arc;

impl Topology {
    /// Saves what has to come before the queues.
    pub fn save_exchanges(&self, out: &mut dyn FnMut(HostRecord)) {
        // The version is among the totals, the bindings come later, and the rest is an index or lasts only for an entry.
        let Self { exchanges, policies, policy_change, delayed: _, version: _, inbound: _, changes: _, cost: _ } = self;
        policies.save(out);
        if let Some(PolicyChange { changed, before, next_exchange, next_queue }) = policy_change.clone() {
            let (before, (kind, name)) = (before.get(&changed).cloned(), changed);
            out(HostRecord::PolicyChange { kind, name, before, next_exchange, next_queue });
        }
        for (name, exchange) in exchanges.iter() {
            let (definition, is_plugin_type) = (exchange.definition.clone(), exchange.is_plugin_type());
            out(HostRecord::Exchange { name: name.clone(), definition, is_plugin_type });
        }
    }

    pub fn save_bindings(&self, detail: Detail, out: &mut dyn FnMut(HostRecord)) {
        self.exchanges.iter().for_each(|(name, exchange)| exchange.save_bindings(name, out));
        self.delayed.save(detail, out);
    }

    /// Returns `None` if the record refers to something that is not there, or is none of the topology's.
    pub fn restore(&mut self, queues: &Queues, record: HostRecord) -> Option<()> {
        match record {
            HostRecord::Totals { topology_version, .. } => self.version = topology_version,
            HostRecord::Policy { kind, name, policy } => self.policies.set((kind, name), Some(policy)),
            HostRecord::PolicyChange { kind, name, before, next_exchange, next_queue } => {
                let (changed, mut policies) = ((kind, name), self.policies.clone());
                policies.set(changed.clone(), before);
                self.policy_change = Some(PolicyChange { changed, before: policies, next_exchange, next_queue });
            }
            HostRecord::Exchange { name, definition, is_plugin_type } => {
                let mut exchange = Exchange::restored(definition, is_plugin_type)?;
                exchange.alternate =
                    self.policies_for_exchange(&name).alternate_exchange(&name, &exchange.definition.arguments);
                self.exchanges.insert(name, Arc::new(exchange));
            }
            HostRecord::Binding { source, key, target, arguments } => {
                match &target {
                    Target::Queue(id) => queues.get(*id).map(drop)?,
                    Target::Exchange(name) => self.exchanges.get(name).map(drop)?,
                }
                self.inbound.add((target.clone(), (source.clone(), key.clone(), arguments.clone())));
                self.share_binding(&source, key, target, arguments)?;
            }
            HostRecord::HashTarget { exchange, target, weight } => {
                Arc::make_mut(self.exchanges.get_mut(&exchange)?).restore_hash_target(target, weight)?;
            }
            HostRecord::Delayed { exchange, messages } => {
                messages.into_iter().for_each(|(due, message)| self.delayed.add(&exchange, due, message));
            }
            HostRecord::DelayedCount { exchange, count } => self.delayed.restore_count(exchange, count),
            _ => return None,
        }
        Some(())
    }

    pub fn with_only_policies(&self) -> Self {
        Self { policies: self.policies.clone(), ..Self::default() }
    }

    /// Takes an exchange of another topology, without its bindings.
    pub fn share_exchange(&mut self, from: &Self, name: &Name) -> Option<Target> {
        if !self.exchanges.contains_key(name) {
            let exchange = Exchange::restored(from.exchange_definition(name)?.clone(), from.is_plugin_type(name))?;
            self.exchanges.insert(name.clone(), Arc::new(exchange));
            if let count @ 1.. = from.delayed_in(name) {
                self.delayed.restore_count(name.clone(), count);
            }
        }
        Some(Target::Exchange(name.clone()))
    }

    pub fn share_binding(&mut self, source: &Name, key: Name, target: Target, arguments: Table) -> Option<()> {
        self.exchanges.get_mut(source).map(|exchange| Arc::make_mut(exchange).insert_binding(key, target, arguments))
    }
}
