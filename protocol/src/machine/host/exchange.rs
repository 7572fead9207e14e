//! One exchange, and which of its bindings a message matches.

use super::arguments::{Shape, invalid};
use super::hashing::Buckets;
use super::headers::{HeadersMode, headers_match};
use super::target::{Bound, Target};
use super::topic::Topics;
use crate::amqp091::Table;
use crate::checkpoint::HostRecord;
use crate::log::{ExchangeDefinition, Message};
use crate::{Code, Fault, Name};
use std::collections::{BTreeMap, BTreeSet};

pub const BUILT_IN_EXCHANGE_TYPES: [&str; 7] =
    ["direct", "fanout", "topic", "headers", "x-consistent-hash", DELAYING, "x-federation-upstream"];

const DELAYING: &str = "x-delayed-message";
pub(super) const DELAYED_TYPE: &str = "x-delayed-type";

#[derive(Clone, Debug)]
enum Kind {
    Direct,
    Fanout,
    Topic(Topics),
    Headers,
    ConsistentHash(Buckets),
    /// The queues are chosen before the message enters the log.
    Plugin,
}

#[derive(Clone, Debug)]
pub(super) struct Exchange {
    pub definition: ExchangeDefinition,
    /// Takes what no binding does.
    pub alternate: Option<Name>,
    /// The bindings of other exchanges to this one.
    pub inbound: BTreeSet<Bound>,
    kind: Kind,
    /// For each key, the targets bound with it and the bindings' arguments.
    bindings: BTreeMap<Name, BTreeSet<(Target, Table)>>,
}

impl Exchange {
    pub fn new(what: &str, definition: ExchangeDefinition, has_plugin: bool) -> Result<Self, Fault> {
        let mut kind = &*definition.kind;
        if kind == DELAYING.as_bytes() {
            let named =
                definition.arguments.get(DELAYED_TYPE).ok_or_else(|| invalid(what, DELAYED_TYPE, "it is missing"))?;
            let shape = Shape::OneOf(&["direct", "fanout", "topic", "headers", "x-consistent-hash"]);
            shape.check(named).map_err(|cause| invalid(what, DELAYED_TYPE, cause))?;
            kind = named.as_bytes();
        }
        let kind = match kind {
            b"direct" => Kind::Direct,
            // RabbitMQ's federation declares the second, and counts the hops again at its own end.
            b"fanout" | b"x-federation-upstream" => Kind::Fanout,
            b"topic" => Kind::Topic(Topics::default()),
            b"headers" => Kind::Headers,
            b"x-consistent-hash" => Kind::ConsistentHash(Buckets::new(what, &definition.arguments)?),
            _ if has_plugin => Kind::Plugin,
            _ => return Err(Code::PreconditionFailed.because(format!("unknown exchange type '{}'", definition.kind))),
        };
        Ok(Self::of_kind(definition, kind))
    }

    /// An exchange of a plugin's type stays one, even if a later release has a type of that name built in.
    pub fn restored(definition: ExchangeDefinition, is_plugin_type: bool) -> Option<Self> {
        if is_plugin_type {
            Some(Self::of_kind(definition, Kind::Plugin))
        } else {
            Self::new("", definition, false).ok()
        }
    }

    fn of_kind(definition: ExchangeDefinition, kind: Kind) -> Self {
        Self { definition, alternate: None, inbound: BTreeSet::new(), kind, bindings: BTreeMap::new() }
    }

    pub fn save_bindings(&self, name: &Name, out: &mut dyn FnMut(HostRecord)) {
        for (key, target, arguments) in self.bindings() {
            let (key, target, arguments) = (key.clone(), target.clone().into(), arguments.clone());
            out(HostRecord::Binding { source: name.clone(), key, target, arguments });
        }
        let Kind::ConsistentHash(buckets) = &self.kind else { return };
        for (target, weight) in buckets.targets.iter().cloned() {
            out(HostRecord::HashTarget { exchange: name.clone(), target: target.into(), weight });
        }
    }

    /// `None` for an exchange of another type.
    pub fn restore_hash_target(&mut self, target: Target, weight: u32) -> Option<()> {
        let Kind::ConsistentHash(buckets) = &mut self.kind else { return None };
        buckets.targets.push((target, weight));
        Some(())
    }

    pub fn is_plugin_type(&self) -> bool {
        matches!(self.kind, Kind::Plugin)
    }

    pub fn delays(&self) -> bool {
        *self.definition.kind == *DELAYING.as_bytes()
    }

    pub fn is_unused(&self) -> bool {
        self.bindings.is_empty()
    }

    pub fn bindings(&self) -> impl Iterator<Item = (&Name, &Target, &Table)> {
        self.bindings.iter().flat_map(|(key, bound)| bound.iter().map(move |(target, table)| (key, target, table)))
    }

    pub fn bind(&mut self, key: Name, target: Target, arguments: Table) -> Result<(), Fault> {
        match &mut self.kind {
            Kind::Headers => _ = HeadersMode::of(arguments.view())?,
            Kind::ConsistentHash(buckets) => buckets.add(&target, &key)?,
            Kind::Direct | Kind::Fanout | Kind::Topic(_) | Kind::Plugin => {}
        }
        self.insert_binding(key, target, arguments);
        Ok(())
    }

    /// Adds a binding that has been checked, and whose share of a consistent hash is seen to.
    pub fn insert_binding(&mut self, key: Name, target: Target, arguments: Table) {
        if let Kind::Topic(topics) = &mut self.kind {
            topics.insert(&key);
        }
        self.bindings.entry(key).or_default().insert((target, arguments));
    }

    /// Whether there was such a binding.
    pub fn unbind(&mut self, key: &Name, target: &Target, arguments: Table) -> bool {
        let Some(bound) = self.bindings.get_mut(key) else { return false };
        let existed = bound.remove(&(target.clone(), arguments));
        if bound.is_empty() {
            self.bindings.remove(key);
            if let Kind::Topic(topics) = &mut self.kind {
                topics.remove(key);
            }
        }
        if let Kind::ConsistentHash(buckets) = &mut self.kind
            && self.bindings.values().flatten().all(|(other, _)| other != target)
        {
            buckets.remove(target);
        }
        existed
    }

    /// Whether two messages with one routing key may go different ways.
    pub fn reads_properties(&self) -> bool {
        matches!(self.kind, Kind::Headers)
            || matches!(&self.kind, Kind::ConsistentHash(buckets) if buckets.reads_properties())
    }

    /// Reports each matching target, perhaps more than once.
    pub fn route<'a, 'k>(
        &'a self,
        message: &Message,
        keys: impl Iterator<Item = &'k [u8]>,
        found: impl FnMut(&'a Target),
    ) {
        let bound_with = |key: &[u8]| self.bindings.get(key).into_iter().flatten().map(|(target, _)| target);
        match &self.kind {
            Kind::Direct => keys.flat_map(bound_with).for_each(found),
            Kind::Fanout => self.bindings().map(|(_, target, _)| target).for_each(found),
            Kind::Topic(topics) => {
                let patterns: BTreeSet<_> = keys.flat_map(|key| topics.matches(key)).collect();
                patterns.into_iter().flat_map(|pattern| bound_with(pattern)).for_each(found);
            }
            Kind::Headers => {
                let headers = message.parsed_properties().headers();
                let matching = self.bindings().filter(|(.., wanted)| headers_match(wanted.view(), headers));
                matching.map(|(_, target, _)| target).for_each(found);
            }
            Kind::ConsistentHash(buckets) => buckets.pick(message).into_iter().for_each(found),
            Kind::Plugin => {}
        }
    }
}
