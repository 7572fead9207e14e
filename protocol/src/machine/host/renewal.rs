//! Giving exchanges and queues their new settings after a change of policy, over as many entries as that takes.

use super::VirtualHost;
use super::policies::Policies;
use crate::checkpoint::HostRecord;
use crate::log::{Policy, PolicyKind};
use crate::machine::Step;
use crate::{Fault, LogTime, Name, QueueId};
use std::sync::Arc;

/// The exchanges come first, and each kind in order. Those that it has not reached go by the policies of before.
#[derive(Clone, Debug)]
pub(super) struct Renewal {
    changed: (PolicyKind, Name),
    before: Policies,
    /// Absent once all have been reached.
    next_exchange: Option<Name>,
    next_queue: QueueId,
}

impl Renewal {
    pub fn save(&self) -> HostRecord {
        let (Self { next_exchange, next_queue, .. }, (kind, name)) = (self.clone(), self.changed.clone());
        let before = self.before.get(&self.changed).cloned();
        HostRecord::PolicyChange { kind, name, before, next_exchange, next_queue }
    }

    /// `policies` are those after the change.
    pub fn restored(
        policies: &Policies,
        (changed, policy): ((PolicyKind, Name), Option<Policy>),
        next_exchange: Option<Name>,
        next_queue: QueueId,
    ) -> Self {
        let mut before = policies.clone();
        before.set(changed.clone(), policy);
        Self { changed, before, next_exchange, next_queue }
    }

    /// Whether the name matches the policy as it was or as it is. If not, nothing changes for it.
    fn concerns(&self, after: &Policies, name: &[u8], step: &mut Step) -> bool {
        let patterns = [&self.before, after].into_iter().filter_map(|it| Some(&it.get(&self.changed)?.pattern));
        let concerns = patterns.inspect(|it| _ = step.goes_on_after(it.cost())).any(|pattern| pattern.matches(name));
        step.goes_on_after(if concerns { after.cost() } else { 1 });
        concerns
    }
}

impl VirtualHost {
    pub(super) fn policies_for_queue(&self, id: QueueId) -> &Policies {
        self.renewal.as_ref().filter(|it| id >= it.next_queue).map_or(&self.policies, |it| &it.before)
    }

    pub(super) fn policies_for_exchange(&self, name: &Name) -> &Policies {
        let is_ahead = |renewal: &&Renewal| renewal.next_exchange.as_ref().is_some_and(|next| name >= next);
        self.renewal.as_ref().filter(is_ahead).map_or(&self.policies, |it| &it.before)
    }

    pub(super) fn set_policy(
        &mut self,
        changed: (PolicyKind, Name),
        policy: Option<Policy>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        policy.iter().try_for_each(|policy| policy.check(changed.0))?;
        // What follows looks at every queue, and definitions are imported again at each start.
        if self.policies.get(&changed) == policy.as_ref() {
            return Ok(());
        }
        step.ask_for_all_work();
        self.go_on_renewing(step);
        self.topology_version += 1;
        let before = self.policies.clone();
        self.policies.set(changed.clone(), policy);
        self.renewal = Some(Renewal { changed, before, next_exchange: Some(Name::default()), next_queue: QueueId(0) });
        self.go_on_renewing(step);
        Ok(())
    }

    /// For as long as the step's work lasts.
    pub(super) fn go_on_renewing(&mut self, step: &mut Step) {
        let Some(mut renewal) = self.renewal.take() else { return };
        while step.goes_on_after(0) {
            if let Some(first) = renewal.next_exchange.take() {
                let mut names = self.exchanges.iter_from(|name| *name < first).map(|(name, _)| name.clone());
                let (name, next) = (names.next(), names.next());
                drop(names);
                renewal.next_exchange = next;
                if let Some(name) = name.filter(|name| renewal.concerns(&self.policies, name, step)) {
                    self.renew_exchange(&name);
                }
                continue;
            }
            let first = renewal.next_queue;
            let Some((&id, queue)) = self.queues.0.iter_from(|id| *id < first).next() else { return };
            renewal.next_queue = QueueId(id.0 + 1);
            if renewal.concerns(&self.policies, &queue.name, step) {
                self.renew_queue(id, step.now);
            }
        }
        self.renewal = Some(renewal);
    }

    /// Gives every queue the settings that it would have in this version, as it does when a checkpoint is read.
    pub(in crate::machine) fn set_version(&mut self, version: u32, now: LogTime) {
        self.policies.version = version;
        if self.renewal.take().is_some() {
            Vec::from_iter(self.exchanges.keys().cloned()).iter().for_each(|name| self.renew_exchange(name));
        }
        Vec::from_iter(self.queues.0.keys().copied()).into_iter().for_each(|id| self.renew_queue(id, now));
    }

    fn renew_exchange(&mut self, name: &Name) {
        let Some(exchange) = self.exchanges.get_mut(name) else { return };
        let alternate = self.policies.alternate_exchange(name, &exchange.definition.arguments);
        if exchange.alternate != alternate {
            Arc::make_mut(exchange).alternate = alternate;
        }
    }

    fn renew_queue(&mut self, id: QueueId, now: LogTime) {
        let changed = self.queues.get(id).and_then(|queue| {
            Some(self.policies.settings(&queue.name, &queue.definition)).filter(|settings| *settings != queue.settings)
        });
        if let Some(settings) = changed
            && let Some(queue) = self.queues.get_mut(id)
        {
            // A new policy must not delete a queue for having been unused before it.
            (queue.settings, queue.last_used, queue.next_timeout) = (settings, now, now);
            queue.stir(id, &mut self.stirred);
        }
    }
}
