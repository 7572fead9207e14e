//! The topology of a virtual host: its exchanges, bindings and policies, and routing by them.
//!
//! Routing only names queues and never changes one, so that the two could be put on different logs.

mod bindings;
mod delayed;
mod exchange;
mod exchanges;
mod hashing;
mod headers;
mod history;
mod paths;
mod policies;
mod policy_change;
mod route;
mod selective;
mod topic;

pub use exchange::{BUILT_IN_EXCHANGE_TYPES, LATER_EXCHANGE_TYPES};
pub use route::{Route, no_route};

use super::collections::{SharedMap, SharedSet};
use super::queue::Owner;
use super::step::Step;
use super::{Change, Notice};
use crate::Name;
use crate::checkpoint::{Detail, HostRecord, Target};
use crate::limits::ROUTING_STEPS_MAX;
use crate::machine::queue::Queues;
use crate::message::Table;
use exchange::Exchange;
use policy_change::PolicyChange;
use std::sync::Arc;

/// A search in an index takes about as long as following this many bindings.
const STEPS_PER_LOOKUP: u64 = 8;
/// The work of each change to the topology.
const CHANGE_COST: u64 = 64;

/// The work of removing a binding together with its queue or its exchange.
pub const UNBINDING_COST: u64 = 16;

/// A binding as its target knows it: the source, the key and the arguments.
type Bound = (Name, Name, Table);

#[derive(Clone, Debug, Default)]
pub struct Topology {
    exchanges: SharedMap<Name, Arc<Exchange>>,
    /// Every binding again, by its target.
    inbound: SharedSet<(Target, Bound)>,
    delayed: delayed::Delayed,
    histories: history::Histories,
    policies: policies::Policies,
    policy_change: Option<PolicyChange>,
    /// Counts the changes to queues, exchanges, bindings and policies.
    version: u64,
    /// The changes to announce at the end of the entry, each with the connection that asked for it.
    changes: Vec<(Change, Option<Owner>)>,
    /// The connection whose command is being applied.
    pub(super) asker: Option<Owner>,
    /// The work of the changes since the last `take_cost`.
    cost: u64,
}

/// The work of routing one message, which ends at a limit.
#[derive(Default)]
struct Steps {
    taken: u64,
    is_limited: bool,
}

impl Steps {
    pub fn look_up(&mut self, count: usize) {
        self.taken += count as u64 * STEPS_PER_LOOKUP;
    }

    pub fn follow<T>(&mut self, target: T) -> T {
        self.taken += 1;
        target
    }

    pub fn are_spent(&self) -> bool {
        self.is_limited && self.taken > ROUTING_STEPS_MAX
    }
}

impl Topology {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn note(&mut self, change: Change) {
        (self.version, self.cost) = (self.version + 1, self.cost + CHANGE_COST);
        self.changes.push((change, self.asker));
    }

    pub(super) fn take_cost(&mut self) -> u64 {
        std::mem::take(&mut self.cost)
    }

    pub(super) fn announce_changes(&mut self, step: &mut Step) {
        for (change, asker) in self.changes.drain(..) {
            step.effects.announce(Notice::Topology(change, asker.map(|it| (it.node, it.connection))));
        }
    }

    /// Saves what has to come before the queues.
    pub fn save_exchanges(&self, out: &mut dyn FnMut(HostRecord)) {
        // The version is among the totals, the bindings come later, and the rest is an index or lasts for one entry.
        let Self {
            exchanges,
            policies,
            policy_change,
            delayed: _,
            histories: _,
            asker: _,
            version: _,
            inbound: _,
            changes: _,
            cost: _,
        } = self;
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
        if detail != Detail::TopologySummary {
            self.histories.save(out);
        }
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
                for (due, message) in messages {
                    self.delayed.add(&exchange, due, message);
                }
            }
            HostRecord::History { exchange, messages } => {
                self.histories.all.entry(exchange).or_default().append(messages.into_iter());
            }
            HostRecord::ReplayedThrough(id) => self.histories.replayed_through = id,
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
