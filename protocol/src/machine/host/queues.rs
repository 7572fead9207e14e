//! Declaring, purging and deleting queues.

use super::{Caller, VirtualHost};
use crate::command::Withdrawal;
use crate::log::QueueDefinition;
use crate::machine::arguments::refuse_reserved;
use crate::machine::queue::{Owner, Queue};
use crate::machine::step::{Step, wire_count};
use crate::machine::topology::UNBINDING_COST;
use crate::machine::{Answer, Change, Effect};
use crate::{Cause, Fault, LogTime, Name, QueueId};
use std::sync::Arc;

/// The work of checking a queue's arguments.
const DECLARING_COST: u64 = 32;

impl VirtualHost {
    pub(super) fn check_room_for_queue(&self, name: &Name, queues_max: Option<u64>) -> Result<(), Fault> {
        match queues_max.filter(|max| self.queues.len() as u64 >= *max && self.queues.id_of(name).is_none()) {
            Some(max) => Err(Cause::PreconditionFailed
                .because(format!("cannot declare queue '{name}': queue limit in vhost ({max}) is reached"))),
            None => Ok(()),
        }
    }

    pub(super) fn declare_queue(
        &mut self,
        caller: Caller,
        name: Name,
        definition: QueueDefinition,
        generated: bool,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        step.cost += DECLARING_COST;
        if !generated {
            refuse_reserved("queue", &name)?;
        }
        if self.queues.check_declaration(caller.owner, &name, &definition)? {
            return self.check_queue(caller, &name, step.now);
        }
        let outlet = definition.arguments.get("x-dead-letter-exchange").and_then(|name| name.as_string());
        self.topology.refuse_plugin_exchange(outlet, "a dead-letter exchange")?;
        let owner = definition.exclusive.then_some(caller.owner);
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
        let id = self.queues.new_id();
        let settings = self.topology.settings_for(id, &name, &definition);
        self.queues.insert(id, Queue::new(name, definition, owner, settings, now));
        self.queues.change(id);
        id
    }

    pub(super) fn check_queue(&mut self, caller: Caller, name: &Name, now: LogTime) -> Result<Answer, Fault> {
        let Some(queue) = self.queues.change(self.queues.accessible(caller.owner, name)?) else {
            return Ok(Answer::Done);
        };
        queue.note_use(now);
        Ok(queue.summary())
    }

    pub(super) fn purge(&mut self, caller: Caller, name: &Name, step: &mut Step) -> Result<Answer, Fault> {
        let id = self.queues.consumable(caller.owner, name)?;
        let queue = self.queues.get_mut(id).filter(|queue| queue.length() + queue.delayed() > 0);
        for reader in queue.map(Queue::end_watching_feeds).unwrap_or_default() {
            self.fail_channel(reader, Cause::ResourceLocked.because("the queue has been purged"), false, step);
        }
        Ok(Answer::Removed(wire_count(self.queues.change(id).map_or(0, |queue| queue.purge(step)))))
    }

    /// Answers before it cancels, as RabbitMQ does. py-amqp raises a cancel that it meets while it waits for the answer.
    pub(super) fn delete_queue(
        &mut self,
        caller: Caller,
        name: &Name,
        if_unused: bool,
        if_empty: bool,
        step: &mut Step,
    ) -> Result<(), Fault> {
        let id = self.queues.id_of(name).map(|_| self.queues.accessible(caller.owner, name)).transpose()?;
        let messages = self.queues.named(name).map_or(Ok(0), |queue| queue.check_deletion(if_unused, if_empty))?;
        step.send(caller.channel, Effect::Answered(Answer::Removed(wire_count(messages))));
        id.into_iter().for_each(|id| _ = self.remove_queue(id, step));
        Ok(())
    }

    pub(super) fn remove_queue(&mut self, id: QueueId, step: &mut Step) -> Option<Arc<Queue>> {
        let queue = self.queues.remove(id)?;
        queue.park_settling(&mut self.dead_letters);
        self.topology.note(Change::QueueDeleted(queue.name().clone()));
        step.cost += queue.channels().len() as u64 * UNBINDING_COST + queue.length() / 64;
        self.topology.unbind_queue(id, step);
        self.sessions.forget_queue(id, &queue, step);
        queue.copy_owner().into_iter().for_each(|owner| self.incoming_feeds.set_copy(owner, None));
        for key in queue.feed_channels() {
            self.fail_channel(
                key,
                Cause::NotFound.because(format!("queue '{}' has been deleted", queue.name())),
                false,
                step,
            );
        }
        Some(queue)
    }

    pub(super) fn check_withdrawal(
        &self,
        caller: Caller,
        withdrawal: &Withdrawal,
        step: &mut Step,
    ) -> Result<(), Fault> {
        let Withdrawal { queue: name, messages, .. } = withdrawal;
        if messages.is_empty() {
            return self.queues.accessible(caller.owner, name).map(drop);
        }
        self.queues
            .get(self.queues.consumable(caller.owner, name)?)
            .map_or(Ok(()), |it| it.check_withdrawal(messages, step))
    }

    pub(super) fn withdraw(&mut self, Withdrawal { queue, messages, .. }: &Withdrawal, step: &Step) {
        let queue = self.queues.id_of(queue).filter(|_| !messages.is_empty()).and_then(|id| self.queues.change(id));
        queue.into_iter().for_each(|queue| queue.withdraw_these(messages, step));
    }
}
