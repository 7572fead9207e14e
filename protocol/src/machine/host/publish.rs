//! Putting a message into queues, and doing so for a whole transaction at once.

use super::settings::Overflow;
use super::{Caller, VirtualHost, route::Route};
use crate::amqp091::{Property, parse_expiration};
use crate::log::{ChannelCommand, Command, MessageRef, Publish, Reason, Record, Records};
use crate::machine::{Answer, Effect, Step};
use crate::{Code, Fault, LogTime, QueueId};
use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeMap;

/// What a queue needs to know of a new message.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub message: MessageRef,
    pub body_len: u32,
    pub priority: u8,
    pub ttl: Option<u64>,
}

impl Arrival {
    pub fn of(publish: &Publish, index: u64) -> Self {
        let (message, mut priority, mut ttl) = (&publish.message, 0, None);
        if message.has_any([Property::Priority, Property::Expiration]) {
            let properties = message.parsed_properties();
            priority = properties.get(Property::Priority).and_then(<[u8]>::first).copied().unwrap_or(0);
            ttl = properties.get(Property::Expiration).and_then(parse_expiration);
        }
        Self { message: publish.reference(index), body_len: message.body.len() as u32, priority, ttl }
    }
}

impl VirtualHost {
    pub(super) fn publish<'a>(
        &mut self,
        caller: Caller,
        publish: &Publish<'a>,
        route: &mut Route<'a>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        self.route_from_client(publish, route)?;
        let is_taken = self.offer(&Arrival::of(publish, step.index), &route.queues, step);
        self.return_if_unroutable(caller, publish, route, step);
        if caller.confirms {
            step.send(caller.channel, if is_taken { Effect::Confirmed(1) } else { Effect::Refused(1) });
        }
        Ok(())
    }

    fn return_if_unroutable(&mut self, caller: Caller, publish: &Publish, route: &Route, step: &mut Step) {
        self.unroutable += u64::from(route.queues.is_empty());
        if route.queues.is_empty() && publish.mandatory && step.effects.concerns(caller.channel.node) {
            step.send(caller.channel, Effect::Returned(Bytes::copy_from_slice(publish.stored)));
        }
    }

    /// Gives the message to those of the queues that have room. Whether all of them had.
    pub(super) fn offer(&mut self, arrival: &Arrival, queues: &[QueueId], step: &mut Step) -> bool {
        let mut is_taken = true;
        for &id in queues {
            if !self.is_full(id, 1, arrival.body_len.into(), step) {
                self.enqueue(arrival, id, step.now);
            } else if let Some(queue) = self.queues.get(id) {
                is_taken = false;
                if queue.settings.overflow == Overflow::RefuseAndDeadLetter {
                    queue.bury(arrival.message, Reason::MaxLength, &mut self.dead_letters);
                }
            }
        }
        is_taken
    }

    pub(super) fn is_full(&mut self, id: QueueId, count: u64, bytes: u64, step: &mut Step) -> bool {
        let refuses = |host: &Self| host.queues.get(id).is_some_and(|queue| queue.would_refuse(count, bytes));
        // Deliveries that are only waiting for the end of the entry must not make it look full.
        refuses(self) && {
            self.tend(id, step);
            refuses(self)
        }
    }

    pub(super) fn enqueue(&mut self, arrival: &Arrival, id: QueueId, now: LogTime) {
        if let Some(queue) = self.queues.get_mut(id) {
            queue.push(arrival, now);
            queue.stir(id, &mut self.stirred);
        }
    }

    pub(super) fn commit(&mut self, caller: Caller, records: Records, step: &mut Step) -> Result<(), Fault> {
        self.dispatch(step);
        self.check_transaction(caller, records.clone(), step)?;
        let mut route = Route::default();
        for record in records.flatten() {
            match record {
                Record::Publish(publish) => {
                    self.route_from_client(&publish, &mut route)?;
                    let arrival = Arrival::of(&publish, step.index);
                    route.queues.iter().for_each(|id| self.enqueue(&arrival, *id, step.now));
                    self.return_if_unroutable(caller, &publish, &route, step);
                }
                Record::Command(Command::Channel(ChannelCommand::Settle(settlement))) => {
                    self.settle(caller.channel, &settlement, step);
                }
                _ => {}
            }
        }
        step.send(caller.channel, Effect::Answered(Answer::Done));
        Ok(())
    }

    /// Finds every reason to refuse before anything is changed.
    fn check_transaction(&mut self, caller: Caller, records: Records, step: &mut Step) -> Result<(), Fault> {
        let (mut route, mut stale, mut demands) = (Route::default(), 0, BTreeMap::<_, (u64, u64)>::new());
        for record in records {
            match record? {
                Record::Publish(publish) => {
                    self.route_from_client(&publish, &mut route)?;
                    for id in &route.queues {
                        let (count, bytes) = demands.entry(*id).or_default();
                        (*count, *bytes) = (*count + 1, *bytes + publish.message.body.len() as u64);
                    }
                }
                Record::Command(Command::Channel(ChannelCommand::Settle(settlement))) => {
                    stale += self.stale_in(caller.channel, &settlement);
                }
                _ => return Err(Code::InternalError.because("a transaction holds only publishes and settlements")),
            }
        }
        let refuse = |cause: &str| Err(Code::PreconditionFailed.because(format!("{cause}; none of it was applied")));
        if stale > 0 {
            self.count_stale(caller.channel, stale, step);
            return refuse("the transaction settles deliveries that were taken back after a timeout");
        }
        let full = demands
            .iter()
            .find_map(|(id, (count, bytes))| self.queues.get(*id).filter(|it| it.would_refuse(*count, *bytes)));
        full.map_or(Ok(()), |queue| refuse(&format!("queue '{}' has no room for the transaction", queue.name)))
    }
}
