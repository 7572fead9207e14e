//! Checking policies, and finding the ones that apply to a queue or an exchange.

use super::Topology;
use crate::checkpoint::HostRecord;
use crate::log::{AppliesTo, Policy, PolicyKind, QueueDefinition};
use crate::machine::arguments;
use crate::machine::arguments::Shape;
use crate::machine::collections::SharedMap;
use crate::machine::queue::{COMPARED, Settings, UNCOMPARED};
use crate::message::Table;
use crate::{Cause, Fault, Name};
use std::cmp::Reverse;
use std::sync::Arc;

/// The keys that only a declaration can set, since a queue with messages or consumers cannot change them.
const FIXED: [&[u8]; 2] = [b"max-priority", b"single-active-consumer"];

const OF_POLICIES_ONLY: [(&str, Shape); 4] = [
    ("alternate-exchange", Shape::Name),
    ("federation-upstream", Shape::Name),
    ("federation-upstream-set", Shape::Name),
    ("federation-upstream-pattern", Shape::Name),
];

const ONLY_CHECKED: [&[u8]; 7] = [
    b"queue-type",
    b"queue-mode",
    b"queue-version",
    b"queue-leader-locator",
    b"quorum-initial-group-size",
    b"max-in-memory-length",
    b"max-in-memory-bytes",
];

/// The policy keys of RabbitMQ and its bundled plugins that mean nothing here.
const OF_RABBITMQ_ONLY: [&str; 14] = [
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-sync-batch-size",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
    "queue-master-locator",
    "initial-cluster-size",
    "target-group-size",
    "stream-filter-size-bytes",
    "stream-max-segment-size-bytes",
    "consumer-disconnected-timeout",
    "shards-per-node",
    "routing-key",
];
/// The keys that only streams act on. Version 1 took any value for them.
const OF_STREAMS: [(&str, Shape); 3] =
    [("max-age", Shape::Age), ("compaction-key", Shape::Name), ("tombstone-max-age", Shape::Age)];

/// As in RabbitMQ, a policy with any of these keys passes over streams, so that a queue's limit drops nothing from one.
const NOT_OF_STREAMS: &str = "expires message-ttl dead-letter-exchange dead-letter-routing-key dead-letter-strategy \
    max-length max-in-memory-length max-in-memory-bytes overflow queue-mode delivery-limit target-group-size ha-mode \
    ha-params ha-sync-mode ha-promote-on-shutdown ha-promote-on-failure queue-master-locator";

/// The keys that are only arguments, here and in RabbitMQ.
const NOT_OF_POLICIES: [&str; 4] =
    ["queue-type", "quorum-initial-group-size", "max-priority", "single-active-consumer"];

#[derive(Clone, Debug, Default)]
pub(super) struct Policies {
    all: SharedMap<(PolicyKind, Name), Arc<Policy>>,
    /// The work of matching a name against all policies.
    matching_cost: u64,
    /// The machine's format version, on which the meaning of a key or an argument depends.
    pub version: u32,
}

impl Policy {
    /// The keys that a new policy may have, beside plugins'. The machine takes any, since stored policies have others.
    pub fn known_keys() -> impl Iterator<Item = &'static str> {
        own_keys()
            .map(|(key, _)| key)
            .filter(|key| !NOT_OF_POLICIES.contains(key))
            .chain(OF_RABBITMQ_ONLY)
            .chain(OF_STREAMS.map(|(key, _)| key))
    }

    /// The policy's keys that are only stored, since nothing here acts on them.
    pub fn idle_keys(&self) -> impl Iterator<Item = &[u8]> {
        let keys = self.definition.view().iter().map(|(key, _)| key);
        let keys = keys.filter(|key| OF_STREAMS.iter().all(|(own, _)| own.as_bytes() != *key));
        keys.filter(|key| ONLY_CHECKED.contains(key) || matches!(shape_of(key), None | Some(Shape::OfStreams)))
    }

    /// The key for which the policy applies to no stream, if it has one.
    pub fn key_unfit_for_streams(&self) -> Option<&'static str> {
        NOT_OF_STREAMS.split(' ').find(|key| self.definition.get(key).is_some())
    }

    /// Whether the policy is for queues of this type.
    pub fn is_for(&self, queue: &QueueDefinition) -> bool {
        targets_of(queue).contains(&self.applies_to)
    }

    /// Checks a new policy. The machine takes a stream's key with any value, and ignores one that it cannot read.
    pub fn check_new(&self, kind: PolicyKind) -> Result<(), Fault> {
        self.check(kind).and(arguments::check("the policy", &self.definition, &OF_STREAMS))
    }

    pub fn check(&self, kind: PolicyKind) -> Result<(), Fault> {
        let invalid = |cause: String| Cause::PreconditionFailed.because(format!("invalid policy: {cause}"));
        self.pattern.check().map_err(|cause| invalid(format!("its pattern: {cause}")))?;
        for (key, value) in self.definition.view().iter() {
            let Some(shape) = shape_of(key) else { continue };
            let checked = match shape {
                Shape::OfStreams => Ok(()),
                _ if FIXED.contains(&key) => Err("only a queue's arguments can set it".into()),
                Shape::Name if kind == PolicyKind::Operator => Err("an operator policy cannot set it".into()),
                shape => shape.check(value),
            };
            checked.map_err(|cause| invalid(format!("key '{}': {cause}", Name::from(key))))?;
        }
        Ok(())
    }
}

fn targets_of(queue: &QueueDefinition) -> [AppliesTo; 3] {
    let own_kind = match queue.kind() {
        b"quorum" => AppliesTo::QuorumQueues,
        b"stream" => AppliesTo::Streams,
        _ => AppliesTo::ClassicQueues,
    };
    [AppliesTo::All, AppliesTo::Queues, own_kind]
}

fn own_keys() -> impl Iterator<Item = (&'static str, Shape)> {
    let all = COMPARED.iter().chain(UNCOMPARED).chain(&OF_POLICIES_ONLY);
    all.map(|(name, shape)| (name.trim_start_matches("x-"), *shape))
}

fn shape_of(key: &[u8]) -> Option<Shape> {
    own_keys().find(|(name, _)| name.as_bytes() == key).map(|(_, shape)| shape)
}

type Named<'a> = (&'a Name, &'a Policy);

impl Policies {
    pub fn save(&self, out: &mut dyn FnMut(HostRecord)) {
        for ((kind, name), policy) in self.all.iter() {
            out(HostRecord::Policy { kind: *kind, name: name.clone(), policy: Policy::clone(policy) });
        }
    }

    pub fn get(&self, key: &(PolicyKind, Name)) -> Option<&Policy> {
        self.all.get(key).map(Arc::as_ref)
    }

    /// Sets a policy, or with `None` deletes it.
    pub fn set(&mut self, key: (PolicyKind, Name), policy: Option<Policy>) {
        self.matching_cost -= self.all.remove(&key).map_or(0, |old| old.pattern.cost());
        if let Some(policy) = policy {
            self.matching_cost += policy.pattern.cost();
            self.all.insert(key, policy.into());
        }
    }

    /// The work of finding one queue's or exchange's settings.
    pub fn cost(&self) -> u64 {
        32 + self.matching_cost
    }
    pub fn settings(&self, name: &[u8], definition: &QueueDefinition) -> Settings {
        let policies = self.of_queue(name, definition).map(|it| it.map(|(_, policy)| &policy.definition));
        Settings::of(definition, policies, self.version)
    }

    pub fn alternate_exchange(&self, name: &[u8], arguments: &Table) -> Option<Name> {
        let tables = [Some(arguments), self.of_exchange(name).map(|(_, policy)| &policy.definition)];
        let alternate = tables.into_iter().find_map(|table| table?.get("alternate-exchange")?.as_string());
        alternate.filter(|name| !name.is_empty()).map(Name::from)
    }

    fn of_queue(&self, name: &[u8], definition: &QueueDefinition) -> [Option<Named<'_>>; 2] {
        let targets = targets_of(definition);
        [PolicyKind::Operator, PolicyKind::User].map(|kind| self.best(kind, &targets, name))
    }

    fn of_exchange(&self, name: &[u8]) -> Option<Named<'_>> {
        self.best(PolicyKind::User, &[AppliesTo::All, AppliesTo::Exchanges], name)
    }

    fn of_kind(&self, kind: PolicyKind) -> impl Iterator<Item = Named<'_>> {
        self.all.iter().filter(move |((found, _), _)| *found == kind).map(|((_, name), policy)| (name, &**policy))
    }

    /// The matching policy with the highest priority, and of equals the first by name.
    fn best(&self, kind: PolicyKind, targets: &[AppliesTo], name: &[u8]) -> Option<Named<'_>> {
        let matching =
            self.of_kind(kind).filter(|(_, it)| targets.contains(&it.applies_to) && it.pattern.matches(name));
        let is_for_stream = targets.contains(&AppliesTo::Streams);
        matching
            .filter(|(_, policy)| !is_for_stream || policy.key_unfit_for_streams().is_none())
            .min_by_key(|(_, policy)| Reverse(policy.priority))
    }
}

impl Topology {
    pub fn policies(&self, kind: PolicyKind) -> impl Iterator<Item = Named<'_>> {
        self.policies.of_kind(kind)
    }

    /// The operator policy and the user policy that apply to a queue.
    pub fn policies_of_queue(&self, name: &[u8], definition: &QueueDefinition) -> [Option<Named<'_>>; 2] {
        self.policies.of_queue(name, definition)
    }

    pub fn policy_of_exchange(&self, name: &[u8]) -> Option<Named<'_>> {
        self.policies.of_exchange(name)
    }
}
