//! Declaring, purging and deleting queues.

use super::UNBINDING_COST;
use super::arguments::{check_same, check_same_arguments, refuse_reserved};
use super::consumers::Consumers;
use super::queue::Queue;
use super::target::Target;
use super::{Caller, Owner, VirtualHost, wire_count};
use crate::log::QueueDefinition;
use crate::machine::{Answer, Change, Effect, Step};
use crate::{Code, Fault, LogTime, Name, QueueId};
use std::sync::Arc;

/// Of checking a queue's arguments.
const DECLARING_COST: u64 = 32;

impl VirtualHost {
    /// The queue of this name, unless it is exclusive to another connection.
    pub(super) fn accessible_queue(&self, caller: Caller, name: &Name) -> Result<QueueId, Fault> {
        let id = *self.queue_ids.get(name).ok_or_else(|| Code::NotFound.because(format!("no queue '{name}'")))?;
        match self.queues.get(id).and_then(|queue| queue.owner) {
            Some(owner) if owner != caller.owner => Err(locked(name)),
            _ => Ok(id),
        }
    }

    pub(super) fn consumable_queue(&self, caller: Caller, name: &Name) -> Result<QueueId, Fault> {
        let id = self.accessible_queue(caller, name)?;
        match self.queues.get(id).and_then(|queue| queue.standby.as_ref()) {
            Some(standby) => Err(Code::ResourceLocked.because(format!(
                "queue '{name}' is the copy that {} '{}' keeps; promote it first",
                standby.owner.0, standby.owner.1
            ))),
            None => Ok(id),
        }
    }

    pub(super) fn check_room_for_queue(&self, name: &Name, queues_max: Option<u64>) -> Result<(), Fault> {
        match queues_max.filter(|max| self.queue_ids.len() as u64 >= *max && !self.queue_ids.contains_key(name)) {
            Some(max) => Err(Code::PreconditionFailed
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
        let now = step.now;
        step.cost += DECLARING_COST;
        if !generated {
            refuse_reserved("queue", &name)?;
        }
        let what = format!("queue '{name}'");
        definition.check_arguments(&what)?;
        if let Some(existing) = self.queue_ids.get(&name).and_then(|id| self.queues.get(*id)) {
            let (new, old) = (&definition, &existing.definition);
            if existing.owner != new.exclusive.then_some(caller.owner) {
                return Err(locked(&name));
            }
            // An exclusive queue never outlasts its connection, whatever it says.
            check_same(&what, "durable", new.durable && !new.exclusive, old.durable && !old.exclusive)?;
            check_same(&what, "auto_delete", new.auto_delete, old.auto_delete)?;
            check_same(&what, "x-queue-type", Name::from(new.kind()), Name::from(old.kind()))?;
            check_same_arguments(&what, &new.arguments, &old.arguments, &old.compared())?;
            return self.check_queue(caller, &name, now);
        }
        let outlet = definition.arguments.get("x-dead-letter-exchange").and_then(|name| name.as_string());
        self.refuse_plugin_exchange(outlet, "a dead-letter exchange")?;
        let owner = definition.exclusive.then_some(caller.owner);
        self.note(Change::QueueDeclared(name.clone()));
        self.add_queue(name.clone(), definition, owner, now);
        step.cost += self.policies.cost();
        Ok(Answer::Queue { name, messages: 0, consumers: 0 })
    }

    pub(super) fn add_queue(
        &mut self,
        name: Name,
        definition: QueueDefinition,
        owner: Option<Owner>,
        now: LogTime,
    ) -> QueueId {
        self.last_queue.0 += 1;
        let id = self.last_queue;
        self.insert_queue(id, name, definition, owner, now);
        self.queues.get_or_default(id).stir(id, &mut self.stirred);
        id
    }

    pub(super) fn insert_queue(
        &mut self,
        id: QueueId,
        name: Name,
        definition: QueueDefinition,
        owner: Option<Owner>,
        last_used: LogTime,
    ) {
        let settings = self.policies_for_queue(id).settings(&name, &definition);
        let is_single = definition.arguments.get("x-single-active-consumer").and_then(|it| it.as_bool()) == Some(true);
        self.exclusive_queues.extend(owner.map(|owner| (owner, id)));
        self.queue_ids.insert(name.clone(), id);
        let consumers = Consumers::new(is_single, definition.is_quorum());
        let queue = Queue { name, definition, settings, owner, consumers, last_used, ..Queue::default() };
        self.queues.0.insert(id, Arc::new(queue));
    }

    pub(super) fn check_queue(&mut self, caller: Caller, name: &Name, now: LogTime) -> Result<Answer, Fault> {
        let id = self.accessible_queue(caller, name)?;
        let Some(queue) = self.queues.get_mut(id) else { return Ok(Answer::Done) };
        queue.last_used = now;
        queue.stir(id, &mut self.stirred);
        Ok(queue.summary())
    }

    pub(super) fn purge(&mut self, caller: Caller, name: &Name, step: &mut Step) -> Result<Answer, Fault> {
        let id = self.consumable_queue(caller, name)?;
        if self.queues.get(id).is_some_and(|queue| queue.length() + queue.delayed() > 0) {
            self.end_watching_feeds(id, step);
        }
        let Some(queue) = self.queues.get_mut(id) else { return Ok(Answer::Removed(0)) };
        queue.stir(id, &mut self.stirred);
        step.cost += queue.sidings.as_ref().map_or(0, |sidings| 4 * sidings.groups.count()) + queue.length() / 64;
        Ok(Answer::Removed(wire_count(queue.clear() + std::mem::take(&mut queue.undelivered).len())))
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
        let id = self.queue_ids.contains_key(name).then(|| self.accessible_queue(caller, name)).transpose()?;
        let queue = id.and_then(|id| self.queues.get(id));
        let messages = queue.map_or(0, |queue| queue.waiting() + queue.delayed() + queue.undelivered.len());
        if if_unused && queue.is_some_and(|queue| queue.consumers.len() > 0) {
            return Err(Code::PreconditionFailed.because(format!("queue '{name}' in use")));
        }
        if if_empty && messages > 0 {
            return Err(Code::PreconditionFailed.because(format!("queue '{name}' not empty")));
        }
        step.send(caller.channel, Effect::Answered(Answer::Removed(wire_count(messages))));
        id.into_iter().for_each(|id| _ = self.remove_queue(id, step));
        Ok(())
    }

    pub(super) fn remove_queue(&mut self, id: QueueId, step: &mut Step) -> Option<Arc<Queue>> {
        let queue = self.queues.0.remove(&id)?;
        queue.park_settling(&mut self.dead_letters);
        self.queue_ids.remove(&queue.name);
        self.deleted_counters = self.deleted_counters + queue.counters;
        self.note(Change::QueueDeleted(queue.name.clone()));
        if let Some(owner) = queue.owner {
            self.exclusive_queues.remove(&(owner, id));
        }
        queue.deadline.iter().for_each(|time| _ = self.deadlines.remove(&(*time, id)));
        step.cost += (queue.bindings.len() + queue.channels.len()) as u64 * UNBINDING_COST + queue.length() / 64;
        let unused = self.unbind_sources(&Target::Queue(id), queue.bindings.keys().cloned());
        self.remove_exchanges(unused);
        for (key, consumer) in queue.consumers.keys() {
            self.channels.get_or_default(key).forget(consumer);
            step.send(key, Effect::Cancelled(consumer));
        }
        for key in &queue.channels {
            self.channels.get_or_default(*key).unpair(id);
        }
        queue.standby.iter().for_each(|standby| _ = self.copies.remove(&standby.owner));
        let readers = queue.feeds.0.values().filter_map(|feed| Some(feed.reader?.channel));
        for key in readers.chain(queue.standby.as_ref().and_then(|standby| standby.progress.writer)) {
            self.fail_channel(
                key,
                Code::NotFound.because(format!("queue '{}' has been deleted", queue.name)),
                false,
                step,
            );
        }
        Some(queue)
    }
}

fn locked(name: &Name) -> Fault {
    Code::ResourceLocked.because(format!(
        "cannot obtain exclusive access to locked queue '{name}'. It was declared on another connection, \
         or with another value of 'exclusive'"
    ))
}
