//! A virtual host as an operator, a plugin or the replica's own actors see it. Nothing here changes it.

use super::VirtualHost;
use crate::checkpoint::Target;
use crate::kinds::kinds;
use crate::log::{Binding, Destination};
use crate::machine::dead_letters::DeadLetters;
use crate::machine::queue::{Counters, Queue, first_miscount};
use crate::machine::topology::Topology;
use crate::machine::{Browsed, Holding, MessageState, QueueInfo, Totals};
use crate::message::MessageRef;
use crate::{ChannelKey, Epoch, LogTime, Name, QueueId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeMap;

/// The sums of a virtual host.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Summary {
    pub totals: Totals,
    /// The number of messages, including those that wait in delaying exchanges.
    pub messages: u64,
    /// Dead letters, and messages that have fallen due in an exchange, which the leader has yet to pass on.
    pub parked: u64,
    pub queues: u64,
    pub exchanges: u64,
    pub unroutable: u64,
    pub stale_settlements: u64,
    pub counters: Counters,
    pub mqtt_sessions: u64,
    /// The retained messages, and the size of their bodies.
    pub retained: u64,
    pub retained_bytes: u64,
    /// The queues' counts if they were asked for, in order and without the queues that have had no message.
    pub of_queues: Vec<(QueueId, Counters, Totals)>,
}

impl VirtualHost {
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn dead_letters(&self) -> &DeadLetters {
        &self.dead_letters
    }

    /// The names of the queues, in order.
    pub fn queue_names(&self) -> impl Iterator<Item = &Name> {
        self.queues.names()
    }

    pub fn has_queue(&self, name: &[u8]) -> bool {
        self.queues.id_of(name).is_some()
    }

    pub fn queue_info(&self, name: &[u8]) -> Option<QueueInfo> {
        let id = self.queues.id_of(name)?;
        Some(self.queues.get(id)?.info(id))
    }

    /// Whether the queue is empty while a consumer has room, not counting those with a priority below zero.
    pub fn is_starved(&self, queue: &[u8]) -> bool {
        self.queues.named(queue).is_some_and(Queue::is_starved)
    }

    pub fn browse(&self, name: &[u8], state: MessageState) -> Option<Box<dyn Iterator<Item = Browsed> + '_>> {
        let (id, queue) = self.queues.id_of(name).zip(self.queues.named(name))?;
        let listed = queue.browse(state, self.sessions.held_of(id, queue.channels().clone()));
        if state != MessageState::Undelivered {
            return Some(listed);
        }
        // A letter that is being tried again has its reason where it is parked.
        let parked = self.dead_letters.iter().filter(|(death, _)| *death.queue == *name);
        let reasons = BTreeMap::from_iter(parked.map(|(death, message)| (message, death.reason)));
        Some(Box::new(listed.map(move |it| Browsed { reason: it.reason.or(reasons.get(&it.message).copied()), ..it })))
    }

    /// A consumer's queue, and all that its scan has to judge: each message, with its priority level and its place.
    pub fn to_scan(
        &self,
        key: (ChannelKey, crate::ConsumerId),
    ) -> Option<(QueueId, impl Iterator<Item = (MessageRef, u8, u64)> + Send)> {
        let id = self.sessions.queue_of(key)?;
        let queue = self.queues.get(id)?;
        let entries = queue.entries_to_scan(key)?;
        let held = self.sessions.held_of(id, queue.channels().clone());
        let held = held.map(|(_, held)| (held.item.message, held.item.level, held.item.place));
        Some((id, queue.to_scan().chain(held).filter(move |(message, ..)| entries.contains(&message.index))))
    }

    /// A time of the log's clock, in milliseconds since 1970.
    pub fn wall_millis(&self, time: LogTime) -> u64 {
        time.0.saturating_add_signed(self.wall_clock_lead)
    }

    /// Roughly when the entry was applied, in milliseconds since 1970.
    pub fn time_of_entry(&self, index: u64) -> Option<u64> {
        self.entry_times.of(index).map(|time| self.wall_millis(time))
    }

    /// One holding for each of the channel's unacked messages.
    pub fn holdings(&self, channel: ChannelKey) -> impl Iterator<Item = Holding> {
        self.sessions.held_by(channel).map(move |held| Holding { channel, consumer: held.consumer, since: held.since })
    }

    pub fn figures_of(&self, id: QueueId) -> Option<(crate::machine::Totals, crate::machine::Counters)> {
        self.queues.get(id).map(|queue| (queue.totals(), queue.counters()))
    }

    /// The queue and the message of a delivery that the channel holds.
    pub fn held(&self, key: ChannelKey, epoch: Epoch, number: u64) -> Option<(QueueId, MessageRef)> {
        self.sessions.held(key, epoch, number)
    }

    /// Adds up the virtual host's counts, which scans every queue.
    pub fn summary(&self, with_queues: bool) -> Summary {
        let each = self.queues.iter().take_while(|_| with_queues).map(|(id, it)| (id, it.counters(), it.totals()));
        let totals = self.queues.iter().fold(Totals::default(), |sum, (_, queue)| sum + queue.totals());
        Summary {
            totals,
            messages: totals.messages() + self.topology.delayed().len(),
            parked: self.dead_letters.len(),
            queues: self.queues.len() as u64,
            exchanges: self.topology.exchanges().count() as u64,
            unroutable: self.unroutable,
            mqtt_sessions: self.mqtt_sessions.count() as u64,
            retained: self.retained.count() as u64,
            retained_bytes: self.retained.bytes(),
            stale_settlements: self.sessions.totals().1,
            counters: self.queues.iter().fold(self.queues.history().1, |sum, (_, queue)| sum + queue.counters()),
            of_queues: each.filter(|(_, counters, it)| *counters != Counters::default() || it.messages() > 0).collect(),
        }
    }

    /// The queues that are copies, each with the component and the name of the parameter that it belongs to.
    pub fn copies(&self) -> impl Iterator<Item = (&(Name, Name), QueueId)> {
        self.incoming_feeds.copies().iter().map(|(owner, id)| (owner, *id))
    }

    pub fn bindings_from(&self, source: &Name) -> impl Iterator<Item = Binding> {
        self.topology.bindings_from(source).filter_map(|(key, target, arguments)| {
            let destination = self.destination_of(target)?;
            Some(Binding { source: source.clone(), destination, key: key.clone(), arguments: arguments.clone() })
        })
    }

    pub fn bindings_to(&self, destination: &Destination) -> impl Iterator<Item = Binding> {
        let target = match destination {
            Destination::Queue(name) => self.queues.id_of(name).map(Target::Queue),
            Destination::Exchange(name) => Some(Target::Exchange(name.clone())),
        };
        let inbound = target.into_iter().flat_map(|target| self.topology.bindings_to(&target)).cloned();
        inbound.map(|(source, key, arguments)| Binding { source, destination: destination.clone(), key, arguments })
    }

    /// Names the first wrong counter. It scans every message, since replicas that miscount alike have equal digests.
    pub fn audit(&self) -> Result<(), String> {
        let mut holdings = self.sessions.audit()?;
        for (id, queue) in self.queues.iter() {
            let checks = queue.checks(&holdings.remove(&id).unwrap_or_default());
            first_miscount(checks, || format!("queue '{}'", queue.name()))?;
        }
        let checks = self.queues.audit_indexes().into_iter().chain([self.topology.audit_indexes()]);
        first_miscount(checks.map(|(what, counted, found)| (what, counted as u64, found as u64)), || "it".into())
    }

    /// The part of the state that the subject covers. It is fit only to be saved as a topology summary.
    pub(in crate::machine) fn narrowed_to(&self, subject: &Subject) -> Self {
        let (topology, entry_times) = (self.topology.with_only_policies(), self.entry_times.clone());
        let mut part = Self { topology, entry_times, wall_clock_lead: self.wall_clock_lead, ..Self::default() };
        match subject {
            Subject::Everything => {
                return Self { mqtt_sessions: part.mqtt_sessions, retained: part.retained, ..self.clone() };
            }
            Subject::MqttSessions => {
                (part.mqtt_sessions, part.queues) = (self.mqtt_sessions.clone(), self.queues.clone())
            }
            Subject::Retained => part.retained = self.retained.clone(),
            Subject::Policies => {}
            Subject::Queues => part.queues = self.queues.clone(),
            Subject::TheseQueues(names) => names.iter().for_each(|name| _ = part.queues.share(&self.queues, name)),
            Subject::Exchanges => {
                self.topology.exchanges().for_each(|(name, _)| _ = part.topology.share_exchange(&self.topology, name))
            }
            Subject::Exchange(name) => _ = part.topology.share_exchange(&self.topology, name),
            Subject::BindingsFrom(name) => self.bindings_from(name).for_each(|it| _ = part.copy_binding(self, it)),
            Subject::BindingsTo(destination) => {
                part.copy_destination(self, destination);
                self.bindings_to(destination).for_each(|binding| _ = part.copy_binding(self, binding));
            }
        }
        part
    }

    fn copy_destination(&mut self, from: &Self, destination: &Destination) -> Option<Target> {
        match destination {
            Destination::Queue(name) => self.queues.share(&from.queues, name).map(Target::Queue),
            Destination::Exchange(name) => self.topology.share_exchange(&from.topology, name),
        }
    }

    fn copy_binding(&mut self, from: &Self, Binding { source, destination, key, arguments }: Binding) -> Option<()> {
        let target =
            self.topology.share_exchange(&from.topology, &source).and(self.copy_destination(from, &destination))?;
        self.topology.share_binding(&source, key, target, arguments)
    }
}

kinds! {
    /// Every subject includes the policies.
    #[derive(Clone, Debug)]
    pub enum Subject {
        /// All of the topology, which MQTT's sessions and retained messages are not part of.
        Everything = 1,
        Policies = 2,
        Queues = 3,
        TheseQueues(Vec<Name>) = 4,
        Exchanges = 5,
        Exchange(Name) = 6,
        /// The two subjects for bindings include what is at both ends of the bindings.
        BindingsFrom(Name) = 7,
        BindingsTo(Destination) = 8,
        /// This includes the queues.
        MqttSessions = 9,
        Retained = 10,
    }
}
