//! One exchange, and which of its bindings a message matches.

use super::Steps;
use super::hashing::Buckets;
use super::headers::{HeaderIndex, HeadersMode};
use super::selective::Selective;
use super::topic::Topics;
use crate::checkpoint::{HostRecord, Target};
use crate::log::{ExchangeDefinition, Selector};
use crate::machine::arguments;
use crate::machine::arguments::{Shape, invalid};
use crate::machine::collections::SharedSet;
use crate::message::{Message, Table};
use crate::selector::{Condition, Fields, SELECTOR_ARGUMENT};
use crate::{Cause, Fault, Name};
use std::cell::OnceCell;
use std::collections::BTreeSet;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub(super) const HISTORY_LENGTH: &str = "x-recent-history-length";
/// A binding replays the whole history in one step.
const HISTORY_LENGTH_MAX: i64 = 10_000;

pub const BUILT_IN_EXCHANGE_TYPES: [&str; 7] =
    ["direct", "fanout", "topic", "headers", "x-consistent-hash", DELAYING, "x-federation-upstream"];

/// The types that came with version 2. A plugin may have had one of these names, and so goes before them.
pub const LATER_EXCHANGE_TYPES: [&str; 4] = ["x-random", "x-local-random", "x-modulus-hash", "x-recent-history"];

const DELAYING: &str = "x-delayed-message";
pub(super) const DELAYED_TYPE: &str = "x-delayed-type";

#[derive(Clone, Debug)]
enum Kind {
    Direct,
    Fanout,
    Topic(Topics),
    Headers(HeaderIndex),
    ConsistentHash(Buckets),
    Random,
    /// Chooses among the queues that are consumed from on the publisher's node, if there are any.
    LocalRandom,
    ModulusHash,
    RecentHistory,
    /// The queues are chosen before the message enters the log.
    Plugin,
}

#[derive(Clone, Debug)]
pub(super) struct Exchange {
    pub definition: ExchangeDefinition,
    /// The alternate exchange, which takes the messages that match no binding.
    pub alternate: Option<Name>,
    kind: Kind,
    /// The key, target and arguments of each binding that has no selector.
    bindings: SharedSet<(Name, Target, Table)>,
    selective: Selective,
}

/// A message that is being routed.
pub(super) struct Routed<'a> {
    pub message: &'a Message<'a>,
    /// What selectors read of it, once one has. This is `None` in version 1, which had no selectors.
    pub fields: Option<OnceCell<Fields<'a>>>,
}

fn condition_in(arguments: &Table) -> Result<Option<Condition>, Fault> {
    Selector::in_argument(arguments.view(), SELECTOR_ARGUMENT)?.as_ref().map(Condition::parse).transpose()
}

impl Exchange {
    pub fn new(what: &str, definition: ExchangeDefinition, has_plugin: bool, version: u32) -> Result<Self, Fault> {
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
            b"headers" => Kind::Headers(HeaderIndex::default()),
            b"x-consistent-hash" => Kind::ConsistentHash(Buckets::new(what, &definition.arguments)?),
            _ if has_plugin => Kind::Plugin,
            b"x-random" if version >= 2 => Kind::Random,
            b"x-local-random" if version >= 2 => Kind::LocalRandom,
            b"x-modulus-hash" if version >= 2 => Kind::ModulusHash,
            b"x-recent-history" if version >= 2 => {
                arguments::check(
                    what,
                    &definition.arguments,
                    &[(HISTORY_LENGTH, Shape::Integer(1, HISTORY_LENGTH_MAX))],
                )?;
                Kind::RecentHistory
            }
            _ => return Err(Cause::PreconditionFailed.because(format!("unknown exchange type '{}'", definition.kind))),
        };
        Ok(Self::of_kind(definition, kind))
    }

    /// An exchange of a plugin's type stays one, even if a later release has a type of that name built in.
    pub fn restored(definition: ExchangeDefinition, is_plugin_type: bool) -> Option<Self> {
        match is_plugin_type {
            true => Some(Self::of_kind(definition, Kind::Plugin)),
            false => Self::new("", definition, false, u32::MAX).ok(),
        }
    }

    fn of_kind(definition: ExchangeDefinition, kind: Kind) -> Self {
        Self { definition, alternate: None, kind, bindings: SharedSet::default(), selective: Selective::default() }
    }

    pub fn save_bindings(&self, name: &Name, out: &mut dyn FnMut(HostRecord)) {
        for (key, target, arguments) in self.bindings() {
            let (key, target, arguments) = (key.clone(), target.clone(), arguments.clone());
            out(HostRecord::Binding { source: name.clone(), key, target, arguments });
        }
        let Kind::ConsistentHash(buckets) = &self.kind else { return };
        for (target, weight) in buckets.weights() {
            out(HostRecord::HashTarget { exchange: name.clone(), target: target.clone(), weight });
        }
    }

    /// Returns `None` for an exchange of another type.
    pub fn restore_hash_target(&mut self, target: Target, weight: u32) -> Option<()> {
        let Kind::ConsistentHash(buckets) = &mut self.kind else { return None };
        buckets.push(target, weight);
        Some(())
    }

    pub fn is_plugin_type(&self) -> bool {
        matches!(self.kind, Kind::Plugin)
    }

    pub fn keeps_history(&self) -> bool {
        matches!(self.kind, Kind::RecentHistory)
    }

    pub fn delays(&self) -> bool {
        *self.definition.kind == *DELAYING.as_bytes()
    }

    pub fn is_unused(&self) -> bool {
        self.bindings.is_empty() && self.selective.is_empty()
    }

    pub fn bindings(&self) -> impl Iterator<Item = (&Name, &Target, &Table)> {
        self.bindings.keys().chain(self.selective.bindings()).map(|(key, target, arguments)| (key, target, arguments))
    }

    /// The key under which a binding with a selector is looked up, if the exchange's type has selectors.
    fn selective_key(&self, key: &Name) -> Option<Name> {
        match self.kind {
            Kind::Direct | Kind::Topic(_) => Some(key.clone()),
            Kind::Fanout => Some(Name::default()),
            _ => None,
        }
    }

    pub fn check_selector(&self, arguments: &Table) -> Result<(), Fault> {
        if self.is_plugin_type() || condition_in(arguments)?.is_none() || self.selective_key(&Name::default()).is_some()
        {
            return Ok(());
        }
        Err(Cause::PreconditionFailed.because("only a binding of a direct, fanout or topic exchange has a selector"))
    }

    fn bound_with<'a, 'k>(&'a self, key: &'k [u8]) -> impl Iterator<Item = &'a Target> + use<'a, 'k> {
        let onward = self.bindings.iter_from(move |(other, ..)| **other < *key);
        onward.take_while(move |((other, ..), ())| **other == *key).map(|((_, target, _), ())| target)
    }

    pub fn bind(&mut self, key: Name, target: Target, arguments: Table) -> Result<(), Fault> {
        match &mut self.kind {
            Kind::Headers(_) => _ = HeadersMode::of(arguments.view())?,
            Kind::ConsistentHash(buckets) => buckets.add(&target, &key)?,
            Kind::LocalRandom if !key.is_empty() => {
                return Err(Cause::PreconditionFailed.because("a binding of an x-local-random exchange takes no key"));
            }
            Kind::Direct | Kind::Fanout | Kind::Topic(_) | Kind::Plugin => {}
            Kind::Random | Kind::LocalRandom | Kind::ModulusHash | Kind::RecentHistory => {}
        }
        self.insert_binding(key, target, arguments);
        Ok(())
    }

    /// Adds a binding that has been checked. The caller gives it its share of a consistent hash.
    pub fn insert_binding(&mut self, key: Name, target: Target, arguments: Table) {
        let binding = (key, target, arguments);
        if self.bindings.contains_key(&binding) {
            return;
        }
        let (key, target, arguments) = &binding;
        match &mut self.kind {
            Kind::Topic(topics) => topics.insert(key),
            Kind::Headers(index) => index.insert(target, arguments.view()),
            Kind::ConsistentHash(buckets) => _ = buckets.binding_counts.count_in(target.clone()),
            Kind::Direct | Kind::Fanout | Kind::Plugin => {}
            Kind::Random | Kind::LocalRandom | Kind::ModulusHash | Kind::RecentHistory => {}
        }
        match self.selective_key(key).and_then(|key| Some((key, condition_in(arguments).ok()??))) {
            Some((key, condition)) => self.selective.insert(&key, binding, condition),
            None => _ = self.bindings.add(binding),
        }
    }

    /// Returns whether there was such a binding.
    pub fn unbind(&mut self, key: &Name, target: &Target, arguments: Table) -> bool {
        let binding = (key.clone(), target.clone(), arguments);
        let is_selective = self.selective_key(key).is_some_and(|key| self.selective.remove(&key, &binding));
        if !is_selective && self.bindings.remove(&binding).is_none() {
            return false;
        }
        let is_key_in_use = self.bound_with(key).next().is_some() || self.selective.has_key(key);
        match &mut self.kind {
            Kind::Topic(topics) if !is_key_in_use => topics.remove(key),
            Kind::Headers(index) => index.remove(target, binding.2.view()),
            Kind::ConsistentHash(buckets) => buckets.forget_binding(target),
            Kind::Direct | Kind::Fanout | Kind::Topic(_) | Kind::Plugin => {}
            Kind::Random | Kind::LocalRandom | Kind::ModulusHash | Kind::RecentHistory => {}
        }
        true
    }

    /// Whether two messages with one routing key may go different ways.
    pub fn reads_properties(&self) -> bool {
        matches!(self.kind, Kind::Headers(_) | Kind::Random | Kind::LocalRandom)
            || matches!(&self.kind, Kind::ConsistentHash(it) if it.reads_properties())
    }

    /// Reports each matching target, perhaps more than once.
    pub fn route<'a, 'k>(
        &'a self,
        routed @ Routed { message, .. }: &Routed,
        keys: impl Iterator<Item = &'k [u8]>,
        (seed, is_local): (u64, impl Fn(&Target) -> bool),
        steps: &mut Steps,
        mut found: impl FnMut(&'a Target),
    ) {
        let mut follow = |key: &[u8], steps: &mut Steps| {
            steps.look_up(1);
            self.bound_with(key).for_each(|target| found(steps.follow(target)));
            self.follow_selective(key, routed, steps, &mut found);
        };
        match &self.kind {
            Kind::Direct => keys.for_each(|key| follow(key, steps)),
            Kind::Topic(topics) => {
                let patterns: BTreeSet<_> = keys.flat_map(|key| topics.matches(key, steps)).collect();
                for pattern in patterns {
                    follow(pattern, steps);
                }
            }
            Kind::Random | Kind::LocalRandom | Kind::ModulusHash => {
                let hash = match self.kind {
                    Kind::ModulusHash => xxh3_64(message.routing_key),
                    _ => xxh3_64_with_seed(message.exchange, seed),
                };
                let all = || self.bindings().map(|(_, target, _)| target);
                let local = || all().filter(|target| is_local(target));
                let chosen = match if let Kind::LocalRandom = self.kind { local().count() } else { 0 } {
                    0 => hash.checked_rem(self.bindings.len() as u64).and_then(|place| all().nth(place as usize)),
                    count => local().nth((hash % count as u64) as usize),
                };
                steps.look_up(self.bindings.len() / if let Kind::LocalRandom = self.kind { 1 } else { 64 });
                chosen.into_iter().for_each(found);
            }
            Kind::Fanout | Kind::RecentHistory => {
                self.bindings.keys().for_each(|(_, target, _)| found(steps.follow(target)));
                self.follow_selective(b"", routed, steps, &mut found);
            }
            Kind::Headers(index) => index.matches(message.parsed_properties().headers(), steps, found),
            Kind::ConsistentHash(buckets) => {
                steps.look_up(4 + message.properties.len() / 128);
                buckets.pick(message).into_iter().for_each(found);
            }
            Kind::Plugin => {}
        }
    }

    #[inline]
    fn follow_selective<'a>(
        &'a self,
        key: &[u8],
        routed: &Routed,
        steps: &mut Steps,
        found: &mut impl FnMut(&'a Target),
    ) {
        if self.selective.has_key(key) {
            let fields = routed.fields.as_ref().map(|it| it.get_or_init(|| Fields::of(routed.message, 0)));
            steps.taken += fields.map_or(0, Fields::work) / 4;
            self.selective.matches(key, fields, steps, found);
        }
    }

    /// The extra work of removing a binding: a consistent hash moves all its later buckets.
    pub fn cost_of_unbinding(&self) -> u64 {
        if let Kind::ConsistentHash(buckets) = &self.kind { buckets.targets.len() / 8 } else { 0 }
    }
}
