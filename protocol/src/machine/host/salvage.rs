//! Rebuilding a state from a log with holes, for `lockstep repair`. A replica only ever adopts an orphan.
//!
//! After a hole, a delivery's number may stand for another message than it did. So from there on nothing is settled:
//! messages may come back that had been acked, but none goes missing that had not.

use super::{Caller, VirtualHost};
use crate::log::{ChannelCommand, Command, Destination, HostCommand, QueueDefinition, Record, Records};
use crate::machine::Step;
use crate::machine::queue::{Arrival, Offer};
use crate::machine::topology::Route;
use crate::message::MessageRef;
use crate::{LogTime, Name};
use std::collections::BTreeMap;

/// The queue for messages whose own queues are no longer known.
pub const SALVAGE_QUEUE: &str = "lockstep.salvaged";

impl VirtualHost {
    pub(in crate::machine) fn salvage(&mut self, mut records: Records, caller: &mut Option<Caller>, step: &mut Step) {
        use ChannelCommand::*;
        step.wall_clock_lead = self.wall_clock_lead;
        while let Some((Ok(record), bytes)) = records.next_with_bytes() {
            let place = step.place_of(&records, bytes);
            match (record, *caller) {
                (Record::Sender(sender), _) => *caller = Some(Caller::new(step.node, sender)),
                (Record::Transaction(records), _) if super::mqtt::will_in(records.clone(), step.index).is_some() => {}
                (Record::Transaction(records), _) => self.salvage(records, caller, step),
                (Record::Publish(publish), _) => {
                    let (mut route, offer) = (Route::new(step), Offer::new(&publish, step));
                    let _ = self.topology.route_publish(&self.queues, &publish, &mut route);
                    route.queues.iter().for_each(|id| self.queues.enqueue(*id, &offer, step));
                    self.retained.offer(&offer, step);
                    // The hole may have held a binding.
                    if route.queues.is_empty() || !publish.message.exchange.is_empty() {
                        self.adopt_orphan(offer.arrival.message);
                    }
                }
                (Record::Append(append), _) => self.salvage_append(place, &append, step),
                // The chunks that any other rewrite replaces are still there, or were in the hole.
                (Record::Rewrite(rewrite), _) if rewrite.head.replaces.is_none() => self.rewrite(place, &rewrite, step),
                (Record::Enqueue(enqueue), _) => self.place(&enqueue, step),
                (Record::Restore(batch), _) => self.salvage(batch.records, &mut None, step),
                // The letter's original may have been in the hole.
                (Record::DeadLetter(dead), _) => self.adopt_orphan(dead.letter.reference(step.index)),
                (Record::Command(Command::Host(command)), _)
                    if matches!(command, HostCommand::CloseConnection(_) | HostCommand::Define(_)) =>
                {
                    self.apply_host_command(command, step);
                }
                // A subscription is never replaced, since consumers that were in the hole may have prevented that.
                (Record::Command(Command::Channel(DeclareSubscription { binding, definition, .. })), Some(caller)) => {
                    if let Destination::Queue(name) = &binding.destination {
                        let _ = self.declare_queue(caller.owner, name.clone(), definition, false, step);
                        let _ = self.bind(caller.owner, *binding, step);
                    }
                }
                (Record::Command(Command::Channel(command)), Some(caller))
                    if matches!(command, DeclareExchange { .. } | DeclareQueue { .. } | Bind(_) | Unbind(_)) =>
                {
                    let _ = self.apply_channel_command(caller, command, step);
                }
                _ => {}
            }
        }
    }

    pub(in crate::machine) fn adopt_orphan(&mut self, message: MessageRef) {
        let id = self.queues.id_of(SALVAGE_QUEUE.as_bytes()).unwrap_or_else(|| {
            let definition = QueueDefinition { durable: true, ..Default::default() };
            self.add_queue(SALVAGE_QUEUE.into(), definition, None, LogTime::NEVER)
        });
        let arrival = Arrival::plain(message, message.len);
        if let Some(queue) = self.queues.change(id) {
            queue.push(&arrival, LogTime::NEVER);
        }
    }

    /// Ends all feeds and returns their messages, since they may have holes too. No channel may be left.
    pub(in crate::machine) fn end_feeds(&mut self, step: &mut Step) {
        for id in Vec::from_iter(self.copies().map(|(_, id)| id)) {
            self.promote(id, step);
        }
        for queue in self.queues.iter_mut() {
            queue.resume_settling(&mut self.dead_letters, step);
            queue.end_all_feeds(&mut self.dead_letters);
        }
    }

    /// Drops the waiting messages that `is_lost` picks, and counts them by queue.
    pub fn drop_lost(&mut self, is_lost: impl Fn(MessageRef) -> bool) -> BTreeMap<Name, u64> {
        let mut counts = BTreeMap::new();
        let mut keep = |queue: &Name, message| {
            let is_lost = is_lost(message);
            if is_lost {
                *counts.entry(queue.clone()).or_default() += 1;
            }
            !is_lost
        };
        for queue in self.queues.iter_mut() {
            let name = queue.name().clone();
            queue.retain(|message| keep(&name, message));
        }
        self.topology.retain_delayed(&mut keep);
        self.topology.retain_histories(|message| !is_lost(message));
        self.dead_letters.retain(|death, message| keep(&death.queue, message));
        for queue in self.queues.iter_mut() {
            if let Some(lost @ 1..) = queue.stream_mut().map(|stream| stream.drop_lost(&is_lost)) {
                counts.insert(queue.name().clone(), lost);
            }
        }
        self.mqtt_sessions.drop_lost_wills(&is_lost);
        if let lost @ 1.. = self.retained.drop_lost(&is_lost) {
            counts.insert(crate::topic::TOPIC_EXCHANGE.into(), lost);
        }
        counts
    }
}
