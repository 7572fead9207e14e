//! Which policies apply to what.

use super::settings::{COMPARED, Settings, UNCOMPARED};
use super::{VirtualHost, arguments::Shape};
use crate::amqp091::Table;
use crate::log::{AppliesTo, Policy, PolicyKind, QueueDefinition};
use crate::{Code, Fault, LogTime, Name};
use rkyv::{Archive, Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

/// What only the declaration can choose, since a queue cannot change it while it holds messages or has consumers.
const FIXED: [&[u8]; 2] = [b"max-priority", b"single-active-consumer"];

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Policies(BTreeMap<(PolicyKind, Name), Policy>);

impl Policy {
    /// A key that is not known here is only remembered.
    pub fn check(&self, kind: PolicyKind) -> Result<(), Fault> {
        let invalid = |cause: String| Code::PreconditionFailed.because(format!("invalid policy: {cause}"));
        self.pattern.check().map_err(|cause| invalid(format!("its pattern: {cause}")))?;
        for (key, value) in self.definition.view().iter() {
            let mut known = COMPARED.iter().chain(UNCOMPARED).chain(&[("alternate-exchange", Shape::Name)]);
            let Some((_, shape)) = known.find(|(name, _)| name.trim_start_matches("x-").as_bytes() == key) else {
                continue;
            };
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

impl Policies {
    pub fn settings(&self, name: &[u8], definition: &QueueDefinition) -> Settings {
        let own_kind = if definition.is_quorum() { AppliesTo::QuorumQueues } else { AppliesTo::ClassicQueues };
        let targets = [AppliesTo::All, AppliesTo::Queues, own_kind];
        Settings::of(definition, [PolicyKind::Operator, PolicyKind::User].map(|kind| self.best(kind, &targets, name)))
    }

    pub fn alternate_exchange(&self, name: &[u8], arguments: &Table) -> Option<Name> {
        let policy = self.best(PolicyKind::User, &[AppliesTo::All, AppliesTo::Exchanges], name);
        [Some(arguments), policy]
            .into_iter()
            .find_map(|table| table?.get("alternate-exchange")?.as_string())
            .filter(|name| !name.is_empty())
            .map(Name::from)
    }

    /// Of equals, the first by name.
    fn best(&self, kind: PolicyKind, targets: &[AppliesTo], name: &[u8]) -> Option<&Table> {
        let of_kind = self.0.iter().filter(|((found, _), _)| *found == kind).map(|(_, policy)| policy);
        let matching = of_kind.filter(|policy| targets.contains(&policy.applies_to) && policy.pattern.matches(name));
        matching.min_by_key(|policy| Reverse(policy.priority)).map(|policy| &policy.definition)
    }
}

impl VirtualHost {
    pub(super) fn set_policy(&mut self, kind: PolicyKind, name: Name, policy: Option<Policy>, now: LogTime) {
        let policies = &mut Arc::make_mut(&mut self.policies).0;
        match policy {
            Some(policy) if policy.check(kind).is_err() => return,
            Some(policy) => policies.insert((kind, name), policy),
            None => policies.remove(&(kind, name)),
        };
        for (name, exchange) in &mut self.exchanges {
            let alternate = self.policies.alternate_exchange(name, &exchange.definition.arguments);
            if exchange.alternate != alternate {
                Arc::make_mut(exchange).alternate = alternate;
            }
        }
        for (id, queue) in &mut self.queues.0 {
            let settings = self.policies.settings(&queue.name, &queue.definition);
            if queue.settings != settings {
                let queue = Arc::make_mut(queue);
                // A new policy must not delete a queue for having been unused before it.
                (queue.settings, queue.last_used, queue.next_timeout) = (settings, now, now);
                queue.stir(*id, &mut self.stirred);
            }
        }
    }
}
