//! Declaring, purging and deleting queues.

use super::{Caller, Owner, VirtualHost, queue::Queue, settings::Settings, wire_count};
use crate::amqp091::{Table, Value};
use crate::machine::{Answer, Effect, Step};
use crate::{Code, Fault, Name, QueueId, log::QueueDefinition};
use std::fmt::Display;
use std::sync::Arc;

pub(super) fn check_same<T: PartialEq + Display>(what: &str, field: &str, new: T, old: T) -> Result<(), Fault> {
    if new == old {
        return Ok(());
    }
    Err(Code::PreconditionFailed
        .because(format!("inequivalent arg '{field}' for {what}: received '{new}' but current is '{old}'")))
}

pub(super) fn check_same_argument(what: &str, name: &str, new: &Table, old: &Table) -> Result<(), Fault> {
    match (new.get(name), old.get(name)) {
        (None, None) => Ok(()),
        (Some(new), Some(old)) if new.equivalent(old) => Ok(()),
        (new, old) => {
            let [new, old] = [new, old].map(|value| value.as_ref().map_or("none".into(), Value::to_string));
            Err(Code::PreconditionFailed
                .because(format!("inequivalent arg '{name}' for {what}: received {new} but current is {old}")))
        }
    }
}

pub(super) fn refuse_reserved(kind: &str, name: &Name) -> Result<(), Fault> {
    if name.starts_with(b"amq.") {
        return Err(Code::AccessRefused.because(format!("{kind} name '{name}' contains reserved prefix 'amq.*'")));
    }
    Ok(())
}

impl VirtualHost {
    /// The queue of this name, unless it is exclusive to another connection.
    pub(super) fn accessible_queue(&self, caller: Caller, name: &Name) -> Result<QueueId, Fault> {
        let id = *self.queue_ids.get(name).ok_or_else(|| Code::NotFound.because(format!("no queue '{name}'")))?;
        match self.queues.get(id).and_then(|queue| queue.owner) {
            Some(owner) if owner != caller.owner => Err(locked(name)),
            _ => Ok(id),
        }
    }

    pub(super) fn declare_queue(
        &mut self,
        caller: Caller,
        name: Name,
        definition: QueueDefinition,
        generated: bool,
    ) -> Result<Answer, Fault> {
        if !generated {
            refuse_reserved("queue", &name)?;
        }
        definition.check_arguments(&name)?;
        if let Some(existing) = self.queue_ids.get(&name).and_then(|id| self.queues.get(*id)) {
            let (new, old, what) = (&definition, &existing.definition, format!("queue '{name}'"));
            if existing.owner != new.exclusive.then_some(caller.owner) {
                return Err(locked(&name));
            }
            check_same(&what, "durable", new.durable, old.durable)?;
            check_same(&what, "auto_delete", new.auto_delete, old.auto_delete)?;
            check_same(&what, "x-queue-type", Name::from(new.kind()), Name::from(old.kind()))?;
            for argument in QueueDefinition::compared_arguments() {
                check_same_argument(&what, argument, &new.arguments, &old.arguments)?;
            }
            return Ok(existing.summary());
        }
        let owner = definition.exclusive.then_some(caller.owner);
        self.add_queue(name.clone(), definition, owner);
        Ok(Answer::Queue { name, messages: 0, consumers: 0 })
    }

    pub(super) fn add_queue(&mut self, name: Name, definition: QueueDefinition, owner: Option<Owner>) -> QueueId {
        self.last_queue.0 += 1;
        let (id, settings) = (self.last_queue, Settings::of(&definition));
        self.exclusive_queues.extend(owner.map(|owner| (owner, id)));
        Arc::make_mut(&mut self.queue_ids).insert(name.clone(), id);
        *self.queues.get_or_default(id) = Queue { name, definition, settings, owner, ..Queue::default() };
        id
    }

    pub(super) fn check_queue(&self, caller: Caller, name: &Name) -> Result<Answer, Fault> {
        let id = self.accessible_queue(caller, name)?;
        Ok(self.queues.get(id).map_or(Answer::Done, Queue::summary))
    }

    pub(super) fn purge(&mut self, caller: Caller, name: &Name) -> Result<Answer, Fault> {
        let id = self.accessible_queue(caller, name)?;
        Ok(Answer::Removed(self.queues.get_mut(id).map_or(0, |queue| wire_count(queue.ready.clear()))))
    }

    pub(super) fn delete_queue(
        &mut self,
        caller: Caller,
        name: &Name,
        if_unused: bool,
        if_empty: bool,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        if !self.queue_ids.contains_key(name) {
            return Ok(Answer::Removed(0));
        }
        let id = self.accessible_queue(caller, name)?;
        if if_unused && self.queues.get(id).is_some_and(|queue| queue.consumers.len() > 0) {
            return Err(Code::PreconditionFailed.because(format!("queue '{name}' in use")));
        }
        if if_empty && self.queues.get(id).is_some_and(|queue| queue.ready.len() > 0) {
            return Err(Code::PreconditionFailed.because(format!("queue '{name}' not empty")));
        }
        Ok(Answer::Removed(self.remove_queue(id, step).map_or(0, |queue| wire_count(queue.ready.len()))))
    }

    pub(super) fn remove_queue(&mut self, id: QueueId, step: &mut Step) -> Option<Arc<Queue>> {
        let queue = self.queues.0.remove(&id)?;
        Arc::make_mut(&mut self.queue_ids).remove(&queue.name);
        if let Some(owner) = queue.owner {
            self.exclusive_queues.remove(&(owner, id));
        }
        for binding in queue.bindings.iter() {
            self.remove_binding(id, binding.clone());
        }
        for (key, consumer) in queue.consumers.keys() {
            self.channels.get_or_default(key).consumers.remove(&consumer);
            step.send(key, Effect::Cancelled(consumer));
        }
        for key in &queue.channels {
            self.channels.get_or_default(*key).unlink(id);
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
