//! Giving exchanges and queues their new settings after a change of policy, over as many entries as that takes.

use super::Topology;
use super::policies::Policies;
use crate::log::{Policy, PolicyKind, QueueDefinition};
use crate::machine::Step;
use crate::machine::queue::{Queue, Queues, Settings};
use crate::{Fault, LogTime, Name, QueueId};
use std::sync::Arc;

/// A change that goes through the exchanges and then the queues, in order. Those not yet reached use `before`.
#[derive(Clone, Debug)]
pub(super) struct PolicyChange {
    pub changed: (PolicyKind, Name),
    pub before: Policies,
    /// Absent once all exchanges have been reached.
    pub next_exchange: Option<Name>,
    pub next_queue: QueueId,
}

impl PolicyChange {
    /// Whether the name matches the policy as it was or as it is. If not, nothing changes for it.
    fn concerns(&self, after: &Policies, name: &[u8], step: &mut Step) -> bool {
        let patterns = [&self.before, after].into_iter().filter_map(|it| Some(&it.get(&self.changed)?.pattern));
        let concerns = patterns.inspect(|it| _ = step.goes_on_after(it.cost())).any(|pattern| pattern.matches(name));
        step.goes_on_after(if concerns { after.cost() } else { 1 });
        concerns
    }
}

impl Topology {
    /// The settings of a queue that is being added.
    pub fn settings_for(&self, id: QueueId, name: &Name, definition: &QueueDefinition) -> Settings {
        let unreached = self.policy_change.as_ref().filter(|change| id >= change.next_queue);
        unreached.map_or(&self.policies, |change| &change.before).settings(name, definition)
    }

    /// The work of finding a queue's settings.
    pub fn cost_of_settings(&self) -> u64 {
        self.policies.cost()
    }

    pub fn format_version(&self) -> u32 {
        self.policies.version
    }

    pub fn is_changing_policy(&self) -> bool {
        self.policy_change.is_some()
    }

    pub(super) fn policies_for_exchange(&self, name: &Name) -> &Policies {
        let is_ahead = |change: &&PolicyChange| change.next_exchange.as_ref().is_some_and(|next| name >= next);
        self.policy_change.as_ref().filter(is_ahead).map_or(&self.policies, |it| &it.before)
    }

    pub fn set_policy(
        &mut self,
        queues: &mut Queues,
        changed: (PolicyKind, Name),
        policy: Option<Policy>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        policy.iter().try_for_each(|policy| policy.check(changed.0))?;
        // A change scans every queue, and definitions are imported again at each start.
        if self.policies.get(&changed) == policy.as_ref() {
            return Ok(());
        }
        step.ask_for_all_work();
        self.resume_policy_change(queues, step);
        self.version += 1;
        let before = self.policies.clone();
        self.policies.set(changed.clone(), policy);
        let (next_exchange, next_queue) = (Some(Name::default()), QueueId(0));
        self.policy_change = Some(PolicyChange { changed, before, next_exchange, next_queue });
        self.resume_policy_change(queues, step);
        Ok(())
    }

    /// Continues a change of policy, for as long as the step's work lasts.
    pub fn resume_policy_change(&mut self, queues: &mut Queues, step: &mut Step) {
        let Some(mut change) = self.policy_change.take() else { return };
        while step.goes_on_after(0) {
            if let Some(first) = change.next_exchange.take() {
                let mut names = self.exchanges.iter_from(|name| *name < first).map(|(name, _)| name.clone());
                let (name, next) = (names.next(), names.next());
                drop(names);
                change.next_exchange = next;
                if let Some(name) = name.filter(|name| change.concerns(&self.policies, name, step)) {
                    self.renew_exchange(&name);
                }
                continue;
            }
            let first = change.next_queue;
            let Some((id, queue)) = queues.iter_from(first).next() else { return };
            change.next_queue = QueueId(id.0 + 1);
            if change.concerns(&self.policies, queue.name(), step) {
                self.renew_queue(queues, id, step.now);
            }
        }
        self.policy_change = Some(change);
    }

    /// Sets every queue's settings to those of this version, as reading a checkpoint does.
    pub fn set_version(&mut self, queues: &mut Queues, version: u32, now: LogTime) {
        self.policies.version = version;
        if self.policy_change.take().is_some() {
            Vec::from_iter(self.exchanges.keys().cloned()).iter().for_each(|name| self.renew_exchange(name));
        }
        for id in Vec::from_iter(queues.iter().map(|(id, _)| id)) {
            self.renew_queue(queues, id, now);
        }
    }

    fn renew_exchange(&mut self, name: &Name) {
        let Some(exchange) = self.exchanges.get_mut(name) else { return };
        let alternate = self.policies.alternate_exchange(name, &exchange.definition.arguments);
        if exchange.alternate != alternate {
            Arc::make_mut(exchange).alternate = alternate;
        }
    }

    fn renew_queue(&self, queues: &mut Queues, id: QueueId, now: LogTime) {
        let renewed =
            |it: &Queue| Some(self.policies.settings(it.name(), it.definition())).filter(|new| new != it.settings());
        if let Some(settings) = queues.get(id).and_then(renewed)
            && let Some(queue) = queues.change(id)
        {
            queue.set_settings(settings, now);
        }
    }
}
