//! Declaring, purging and deleting queues, and applying an operator's definitions.

use super::{Caller, VirtualHost};
use crate::command::Withdrawal;
use crate::log::{Definition, QueueDefinition};
use crate::machine::arguments::refuse_reserved;
use crate::machine::queue::{Owner, Queue};
use crate::machine::step::{Step, wire_count};
use crate::machine::topology::UNBINDING_COST;
use crate::machine::{Answer, Change, Effect, Effects};
use crate::topic::client_of;
use crate::{Cause, Fault, Incarnation, LogTime, Name, NodeId, QueueId};
use std::sync::Arc;

/// The work of checking a queue's arguments.
const DECLARING_COST: u64 = 32;

impl VirtualHost {
    pub(super) fn check_room_for_queue(&self, name: &Name, queues_max: Option<u64>) -> Result<(), Fault> {
        let is_reached = |max: &u64| self.queues.len() as u64 >= *max && self.queues.id_of(name).is_none();
        let Some(max) = queues_max.filter(is_reached) else { return Ok(()) };
        let cause = format!("cannot declare queue '{name}': queue limit in vhost ({max}) is reached");
        Err(Cause::PreconditionFailed.because(cause))
    }

    pub(super) fn declare_queue(
        &mut self,
        asker: Owner,
        name: Name,
        definition: QueueDefinition,
        generated: bool,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        step.cost += DECLARING_COST;
        if !generated {
            refuse_reserved("queue", &name)?;
        }
        if self.queues.check_declaration(asker, &name, &definition, step.version)? {
            return self.check_queue(asker, &name, step.now);
        }
        let outlet = definition.arguments.get("x-dead-letter-exchange").and_then(|name| name.as_string());
        self.topology.refuse_plugin_exchange(outlet, "a dead-letter exchange")?;
        let owner = definition.exclusive.then_some(asker);
        self.topology.note(Change::QueueDeclared(name.clone()));
        self.add_queue(name.clone(), definition, owner, step.now);
        step.cost += self.topology.cost_of_settings();
        Ok(Answer::Queue { name, messages: 0, consumers: 0 })
    }

    pub(super) fn add_queue(
        &mut self,
        name: Name,
        definition: QueueDefinition,
        owner: Option<Owner>,
        now: LogTime,
    ) -> QueueId {
        self.queues.add(|id| {
            let settings = self.topology.settings_for(id, &name, &definition);
            Queue::new(name, definition, owner, settings, now)
        })
    }

    pub(super) fn check_queue(&mut self, asker: Owner, name: &Name, now: LogTime) -> Result<Answer, Fault> {
        let id = self.queues.accessible(asker, name)?;
        Ok(self.queues.change(id).map_or(Answer::Done, |queue| queue.redeclare(now)))
    }

    pub(super) fn purge(&mut self, caller: Caller, name: &Name, step: &mut Step) -> Result<Answer, Fault> {
        let id = self.queues.consumable(caller.owner, name)?;
        let queue = self.queues.get_mut(id).filter(|queue| queue.length() + queue.delayed() > 0);
        let readers = queue.map(Queue::end_watching_feeds).unwrap_or_default();
        self.lock_out(readers, "the queue has been purged", step);
        self.incoming_feeds.note_emptied(name, step);
        Ok(Answer::Removed(wire_count(self.queues.change(id).map_or(0, |queue| queue.purge(step)))))
    }

    /// Answers before it cancels, as RabbitMQ does: py-amqp raises a cancel that comes while it waits for the answer.
    pub(super) fn delete_queue(
        &mut self,
        caller: Caller,
        name: &Name,
        if_unused: bool,
        if_empty: bool,
        step: &mut Step,
    ) -> Result<(), Fault> {
        let id = self.queues.id_of(name).map(|_| self.queues.accessible(caller.owner, name)).transpose()?;
        let messages = self.queues.named(name).map_or(Ok(0), |it| it.check_deletion(if_unused, if_empty, step))?;
        self.incoming_feeds.note_emptied(name, step);
        step.send(caller.channel, Effect::Answered(Answer::Removed(wire_count(messages))));
        if let Some(id) = id {
            self.remove_queue(id, step);
        } else if let Some(client) = client_of(name) {
            // A session that has never subscribed has no queue yet.
            self.end_mqtt_session(&client.into(), step);
        }
        Ok(())
    }

    pub(super) fn remove_queue(&mut self, id: QueueId, step: &mut Step) -> Option<Arc<Queue>> {
        let queue = self.queues.remove(id)?;
        queue.park_settling(&mut self.dead_letters);
        self.topology.note(Change::QueueDeleted(queue.name().clone()));
        step.cost += queue.channels().len() as u64 * UNBINDING_COST + queue.length() / 64;
        self.topology.unbind_queue(id, step);
        self.sessions.forget_queue(id, &queue, step);
        if let Some(stream) = queue.stream() {
            self.end_readers(id, stream, step);
        }
        if let Some(owner) = queue.copy_owner() {
            self.incoming_feeds.set_copy(owner, None);
        }
        if let Some(client) = client_of(queue.name()) {
            self.end_mqtt_session(&client.into(), step);
        }
        for key in queue.feed_channels() {
            let fault = Cause::NotFound.because(format!("queue '{}' has been deleted", queue.name()));
            self.fail_channel(key, fault, false, step);
        }
        Some(queue)
    }

    pub(super) fn check_withdrawal(&self, asker: Owner, withdrawal: &Withdrawal, step: &mut Step) -> Result<(), Fault> {
        let Withdrawal { queue: name, messages, .. } = withdrawal;
        if messages.is_empty() {
            return self.queues.accessible(asker, name).map(drop);
        }
        let id = self.queues.consumable(asker, name)?;
        self.queues.get(id).map_or(Ok(()), |queue| queue.check_withdrawal(messages, step))
    }

    pub(super) fn withdraw(&mut self, Withdrawal { queue, messages, .. }: &Withdrawal, step: &Step) {
        let queue = self.queues.id_of(queue).filter(|_| !messages.is_empty()).and_then(|id| self.queues.change(id));
        if let Some(queue) = queue {
            queue.withdraw_chosen(messages, step);
        }
    }

    /// Applies a definition outside the log. Calling this on a clone shows whether the definition would be accepted.
    pub fn define(&mut self, definition: Definition, now: LogTime) -> Result<(), Fault> {
        let effects = &mut Effects::new(NodeId(0), Incarnation(0));
        self.apply_definition(definition, &mut Step::unbounded(self.topology.format_version(), 0, now, effects))
    }

    pub(super) fn apply_definition(&mut self, definition: Definition, step: &mut Step) -> Result<(), Fault> {
        match definition {
            Definition::Policy { kind, name, policy } => {
                self.topology.set_policy(&mut self.queues, (kind, name), policy, step)
            }
            Definition::Exchange { name, definition, has_plugin } => {
                self.topology.declare_exchange(name, definition, has_plugin, step).map(drop)
            }
            Definition::Queue { name, definition } => {
                // A queue with a generated name can be exported like any other.
                let generated = name.starts_with(b"amq.gen-");
                self.declare_queue(Owner::OPERATOR, name, definition, generated, step).map(drop)
            }
            Definition::Binding(binding) => self.bind(Owner::OPERATOR, binding, step).map(drop),
            #[cfg(feature = "next-version")]
            Definition::ResetVolume(name) => {
                let id = self.queues.accessible(Owner::OPERATOR, &name)?;
                if let Some(queue) = self.queues.get_mut(id) {
                    queue.volume = 0;
                }
                Ok(())
            }
        }
    }
}
