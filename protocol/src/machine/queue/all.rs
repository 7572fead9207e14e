//! All of a virtual host's queues, with their indexes: by name, by owner, by deadline, and by having changed.

use super::consumers::Consumers;
use super::{Counters, Offer, Queue, Settings};
use crate::log::QueueDefinition;
use crate::machine::Notice;
use crate::machine::arguments::{check_same, check_same_arguments};
use crate::machine::collections::{Shared, SharedMap, SharedSet};
use crate::machine::dead_letters::DeadLetters;
use crate::machine::step::Step;
use crate::{Cause, ConnectionId, Fault, LogTime, Name, NodeId, QueueId};
use std::sync::Arc;

/// The work of waking a queue. A queue for which no work is left keeps its deadline, and so its turn.
const WAKING_WORK: u32 = 8;
const WOKEN_IN_VERSION_1: usize = 2000;

#[derive(Clone, Debug, Default)]
pub struct Queues {
    all: Shared<QueueId, Queue>,
    ids: SharedMap<Name, QueueId>,
    last_id: QueueId,
    exclusive: SharedSet<(Owner, QueueId)>,
    streams: SharedSet<QueueId>,
    deadlines: SharedSet<(LogTime, QueueId)>,
    /// The queues that have yet to be processed. Between entries, only a repair leaves any.
    changed: Vec<QueueId>,
    /// The summed counters of the deleted queues.
    of_deleted: Counters,
}

/// The connection to which an exclusive queue belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub node: NodeId,
    pub connection: ConnectionId,
}

impl Owner {
    /// No node has this id, so the operator owns no exclusive queue.
    pub const OPERATOR: Self = Self { node: NodeId(0), connection: ConnectionId::OPERATOR };
}

impl Queues {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    #[inline]
    pub fn id_of(&self, name: &[u8]) -> Option<QueueId> {
        self.ids.get(name).copied()
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.ids.keys()
    }

    #[inline]
    pub fn get(&self, id: QueueId) -> Option<&Queue> {
        self.all.get(id)
    }

    pub fn named(&self, name: &[u8]) -> Option<&Queue> {
        self.get(self.id_of(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (QueueId, &Queue)> {
        self.iter_from(QueueId(0))
    }

    pub fn iter_from(&self, first: QueueId) -> impl Iterator<Item = (QueueId, &Queue)> {
        self.all.0.iter_from(move |id| *id < first).map(|(id, queue)| (*id, &**queue))
    }

    pub fn streams(&self) -> impl Iterator<Item = QueueId> {
        self.streams.keys().copied()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.all.iter_mut().map(|(_, queue)| queue)
    }

    /// Returns the queue, for a change that needs no processing afterwards.
    #[inline]
    pub fn get_mut(&mut self, id: QueueId) -> Option<&mut Queue> {
        self.all.get_mut(id)
    }

    /// Returns the queue, and has it processed before the entry ends.
    #[inline]
    pub fn change(&mut self, id: QueueId) -> Option<&mut Queue> {
        let queue = self.all.get_mut(id)?;
        self.changed.extend((!std::mem::replace(&mut queue.is_dirty, true)).then_some(id));
        Some(queue)
    }

    pub fn changed(&self) -> &[QueueId] {
        &self.changed
    }

    pub fn take_changed(&mut self) -> Vec<QueueId> {
        std::mem::take(&mut self.changed)
    }

    /// Adds the message to the queue if `is_fit` accepts the queue, and returns whether it does.
    #[inline]
    pub fn enqueue_if(&mut self, id: QueueId, offer: &Offer, step: &mut Step, is_fit: fn(&Queue) -> bool) -> bool {
        let Some(queue) = self.all.get_mut(id).filter(|queue| is_fit(queue)) else { return false };
        if queue.enqueue(offer, step) && !std::mem::replace(&mut queue.is_dirty, true) {
            self.changed.push(id);
        }
        true
    }

    pub fn enqueue(&mut self, id: QueueId, offer: &Offer, step: &mut Step) {
        self.enqueue_if(id, offer, step, |_| true);
    }

    /// The queue of this name, unless it is exclusive to another connection.
    pub fn accessible(&self, asker: Owner, name: &Name) -> Result<QueueId, Fault> {
        let id = self.id_of(name).ok_or_else(|| no_queue(name))?;
        match self.get(id).and_then(Queue::owner) {
            Some(owner) if owner != asker => Err(locked(name)),
            _ => Ok(id),
        }
    }

    pub fn refuse_stream(&self, id: QueueId) -> Result<(), Fault> {
        let Some(Queue { name, stream: Some(_), .. }) = self.get(id) else { return Ok(()) };
        Err(Cause::PreconditionFailed.because(format!("queue '{name}' is a stream, from which nothing can be taken")))
    }

    /// Like [`Self::accessible`], but also refuses a stream and a mirror's copy.
    pub fn consumable(&self, asker: Owner, name: &Name) -> Result<QueueId, Fault> {
        let id = self.accessible(asker, name)?;
        self.refuse_stream(id)?;
        let Some((component, owner)) = self.get(id).and_then(Queue::copy_owner) else { return Ok(id) };
        let cause = format!("queue '{name}' is the copy that {component} '{owner}' keeps; promote it first");
        Err(Cause::ResourceLocked.because(cause))
    }

    /// Returns whether the queue exists. Fails if the existing queue differs from the declaration.
    pub fn check_declaration(
        &self,
        asker: Owner,
        name: &Name,
        new: &QueueDefinition,
        version: u32,
    ) -> Result<bool, Fault> {
        let what = format!("queue '{name}'");
        if version >= 2 && new.is_stream() { new.check_stream(&what) } else { new.check_arguments(&what, version) }?;
        let Some(Queue { definition: old, owner, .. }) = self.named(name) else { return Ok(false) };
        if *owner != new.exclusive.then_some(asker) {
            return Err(locked(name));
        }
        // An exclusive queue never outlasts its connection, whatever it says.
        check_same(&what, "durable", new.durable && !new.exclusive, old.durable && !old.exclusive)?;
        check_same(&what, "auto_delete", new.auto_delete, old.auto_delete)?;
        check_same(&what, "x-queue-type", Name::from(new.kind()), Name::from(old.kind()))?;
        check_same_arguments(&what, &new.arguments, &old.arguments, &old.compared()).and(Ok(true))
    }

    /// Adds the queue that `make` returns for the next id, and has it processed before the entry ends.
    pub fn add(&mut self, make: impl FnOnce(QueueId) -> Queue) -> QueueId {
        self.last_id.0 += 1;
        self.insert(self.last_id, make(self.last_id));
        self.change(self.last_id);
        self.last_id
    }

    pub fn insert(&mut self, id: QueueId, queue: Queue) {
        self.exclusive.extend(queue.owner.map(|owner| (owner, id)));
        self.streams.extend(queue.stream().map(|_| id));
        self.ids.insert(queue.name.clone(), id);
        self.all.0.insert(id, Arc::new(queue));
    }

    pub fn remove(&mut self, id: QueueId) -> Option<Arc<Queue>> {
        let queue = self.all.0.remove(&id)?;
        self.ids.remove(&queue.name);
        self.streams.remove(&id);
        self.of_deleted = self.of_deleted + queue.counters;
        queue.owner.iter().for_each(|owner| _ = self.exclusive.remove(&(*owner, id)));
        queue.deadline.iter().for_each(|time| _ = self.deadlines.remove(&(*time, id)));
        Some(queue)
    }

    /// Shares a queue of another state, for a summary of the topology.
    pub fn share(&mut self, from: &Self, name: &Name) -> Option<QueueId> {
        let id = from.id_of(name)?;
        self.all.0.insert(id, from.all.0.get(&id)?.clone());
        Some(id)
    }

    pub fn exclusive_between(&self, first: Owner, last: Owner) -> impl Iterator<Item = (Owner, QueueId)> {
        let onward = self.exclusive.iter_from(move |(owner, _)| *owner < first).map(|(queue, ())| *queue);
        onward.take_while(move |(owner, _)| *owner <= last)
    }

    pub fn next_deadline(&self) -> Option<LogTime> {
        self.deadlines.first().map(|((time, _), ())| *time)
    }

    /// Marks the queues whose time has come as changed, as far as `work` goes.
    pub fn wake(&mut self, work: u32, step: &Step) {
        let bounded_max = self.changed.len() + (work / WAKING_WORK) as usize;
        let woken_max = if step.is_bounded { bounded_max } else { WOKEN_IN_VERSION_1 };
        while self.next_deadline().is_some_and(|time| time <= step.now)
            && self.changed.len() < woken_max
            && let Some(((_, id), ())) = self.deadlines.pop_first()
        {
            if let Some(queue) = self.change(id) {
                queue.deadline = None;
            }
        }
    }

    /// Ends the processing of a queue: drops expired and excess messages, and sets its next deadline.
    pub fn finish_processing(&mut self, id: QueueId, dead_letters: &mut DeadLetters, step: &mut Step) {
        let Some(queue) = self.all.get_mut(id) else { return };
        queue.note_draining(step.now);
        queue.drop_excess(dead_letters, step);
        if let (Some(stream), Some(retention)) = (&mut queue.stream, &queue.settings.retention) {
            stream.expire(retention, step);
            step.effects.notices.push(Notice::Stream { id, is_deleted: false });
        }
        queue.retry_undelivered(step.now, dead_letters);
        if queue.admit_overdue(step) && !std::mem::replace(&mut queue.is_dirty, true) {
            self.changed.push(id);
        }
        for fate in queue.fates.unannounced.drain(..) {
            step.effects.announce(Notice::FirstFate { queue: queue.name.clone(), fate });
        }
        queue.announce_turns(step);
        queue.offer_matches(step);
        queue.feeds.report(id, step);
        let deadline = queue.next_deadline(step.now);
        if deadline != queue.deadline {
            queue.deadline.iter().for_each(|time| _ = self.deadlines.remove(&(*time, id)));
            queue.deadline = deadline;
            self.deadlines.extend(deadline.map(|time| (time, id)));
        }
    }

    /// The last queue id that was given out, and the summed counters of the deleted queues.
    pub fn history(&self) -> (QueueId, Counters) {
        (self.last_id, self.of_deleted)
    }

    pub fn restore_history(&mut self, last_id: QueueId, of_deleted: Counters) {
        (self.last_id, self.of_deleted) = (last_id, of_deleted);
    }

    pub fn restore_changed(&mut self, changed: Vec<QueueId>) {
        changed.iter().for_each(|id| _ = self.change(*id));
        self.changed = changed;
    }

    /// Builds the indexes that no record holds.
    pub fn finish_restoring(&mut self) {
        for (id, queue) in self.all.iter_mut() {
            if let Some(held_back) = &mut queue.held_back {
                held_back.groups.finish_restoring();
                held_back.ids.finish_restoring();
            }
            self.deadlines.extend(queue.deadline.map(|time| (time, id)));
        }
    }

    pub fn audit_indexes(&self) -> [(&'static str, usize, usize); 3] {
        let count = |has: fn(&Queue) -> bool| self.iter().filter(|(_, queue)| has(queue)).count();
        [
            ("queue names", self.ids.len(), count(|_| true)),
            ("exclusive queues", self.exclusive.len(), count(|it| it.owner.is_some())),
            ("deadlines", self.deadlines.len(), count(|it| it.deadline.is_some())),
        ]
    }
}

impl Queue {
    pub fn new(name: Name, queue: QueueDefinition, owner: Option<Owner>, settings: Settings, now: LogTime) -> Self {
        let is_single = queue.arguments.get("x-single-active-consumer").and_then(|it| it.as_bool()) == Some(true);
        let consumers = Consumers::new(is_single, queue.is_quorum());
        let stream = queue.is_stream().then(Box::default);
        Self { name, definition: queue, stream, settings, owner, consumers, last_used: now, ..Self::default() }
    }
}

pub fn no_queue(name: &[u8]) -> Fault {
    Cause::NotFound.because(format!("no queue '{}'", Name::from(name)))
}

fn locked(name: &Name) -> Fault {
    Cause::ResourceLocked.because(format!(
        "cannot obtain exclusive access to locked queue '{name}'. It was declared on another connection, \
         or with another value of 'exclusive'"
    ))
}
