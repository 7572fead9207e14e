//! Putting a message into queues, and doing so for a whole transaction at once.

use super::queue::Queue;
use super::{Caller, VirtualHost, arrival::Offer, route::Route, route::no_route};
use crate::limits::{ROUTING_STEPS_MAX, TRANSACTION_COPIES_MAX};
use crate::log::{ChannelCommand, Command, Enqueue, Fate, Publish, Reason, Record, Records};
use crate::machine::{Answer, Effect, Step};
use crate::{Code, Fault, Name, QueueId};
use bytes::Bytes;
use std::collections::BTreeMap;

/// The steps of routing that each of a transaction's messages has for itself. Further ones share the limit of one message.
const OWN_STEPS: u64 = 256;
/// Of each further queue that a message enters, and of the first arrival at a queue in an entry, which finds it in no cache.
const COPY_COST: u64 = 2;
const FIRST_ARRIVAL_COST: u64 = 12;

/// What routing a transaction has come to so far.
#[derive(Default)]
pub(super) struct TransactionLoad {
    copies: u64,
    steps: u64,
}

impl TransactionLoad {
    /// Counts the message that has just been routed. An error names the limit that has been passed.
    pub fn add(&mut self, route: &mut Route, step: &mut Step) -> Result<(), String> {
        let taken = route.take_steps();
        self.copies += route.queues.len().saturating_sub(1) as u64;
        self.steps += taken.saturating_sub(OWN_STEPS);
        step.cost += route.queues.len() as u64 + taken / 4;
        if step.is_bounded && self.copies > TRANSACTION_COPIES_MAX {
            Err(format!("the transaction fans out to more than the limit of {TRANSACTION_COPIES_MAX} copies"))
        } else if step.is_bounded && self.steps > ROUTING_STEPS_MAX {
            Err(format!("routing the transaction takes more than the limit of {ROUTING_STEPS_MAX} steps"))
        } else {
            Ok(())
        }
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
        let (offer, mut is_taken) = (Offer::new(publish, step), true);
        if !self.postpone(&offer, route, step) {
            is_taken = self.offer(&offer, &route.queues, step);
            self.return_if_unroutable(caller, publish, route, step);
        }
        if caller.confirms {
            step.send(caller.channel, if is_taken { Effect::Confirmed(1) } else { Effect::Refused(1) });
        }
        Ok(())
    }

    /// Whether its exchange keeps it for now.
    #[inline]
    fn postpone(&mut self, offer: &Offer, route: &Route, step: &Step) -> bool {
        let is_kept = route.keeps(offer, step.now);
        if is_kept {
            self.postponed.add(offer.content.exchange, offer.arrival.due, offer.arrival.message);
        }
        is_kept
    }

    fn return_if_unroutable(&mut self, caller: Caller, publish: &Publish, route: &Route, step: &mut Step) {
        self.unroutable += u64::from(route.queues.is_empty());
        #[cfg(feature = "next-version")]
        if step.version >= 3 {
            self.unroutable += u64::from(route.queues.is_empty());
        }
        if route.queues.is_empty() && publish.mandatory && step.effects.concerns(caller.channel.node) {
            step.send(caller.channel, Effect::Returned(Bytes::copy_from_slice(publish.stored)));
        }
    }

    /// Gives the message to those of the queues that have room. Whether all of them had.
    pub(super) fn offer(&mut self, offer: &Offer, queues: &[QueueId], step: &mut Step) -> bool {
        let mut is_taken = true;
        step.cost += queues.len().saturating_sub(1) as u64 * COPY_COST;
        for &id in queues {
            if let Some(queue) = self.queues.get_mut(id).filter(|queue| !queue.may_refuse()) {
                queue.enqueue(offer, id, &mut self.stirred, step);
            } else if !self.refuses(offer, id, step) {
                self.enqueue(offer, id, step);
            } else if let Some(queue) = self.queues.get_mut(id) {
                is_taken = false;
                step.cost += 4;
                match queue.dead_letters_refusals() {
                    true => queue.bury(offer.arrival.message, Reason::MaxLength, &mut self.dead_letters),
                    false => queue.count(Fate::Refused),
                }
                if step.version >= 2 {
                    queue.stir(id, &mut self.stirred);
                }
            }
        }
        is_taken
    }

    /// A duplicate takes no room.
    pub(super) fn refuses(&mut self, offer: &Offer, id: QueueId, step: &mut Step) -> bool {
        let (bytes, now) = (offer.arrival.body_len.into(), step.now);
        let refuses =
            |host: &Self| host.queues.get(id).is_some_and(|it| it.would_refuse(1, bytes) && !it.has_seen(offer, now));
        // Deliveries that are only waiting for the end of the entry must not make it look full.
        refuses(self) && {
            self.tend(id, step);
            refuses(self)
        }
    }

    pub(super) fn enqueue(&mut self, offer: &Offer, id: QueueId, step: &mut Step) {
        if let Some(queue) = self.queues.get_mut(id) {
            queue.enqueue(offer, id, &mut self.stirred, step);
        }
    }

    /// The queues into which an operator moves a message.
    fn destinations(&self, enqueue: &Enqueue) -> Result<Vec<QueueId>, Fault> {
        let missing = |name| Code::NotFound.because(format!("no queue '{}'", Name::from(name)));
        enqueue.placements.map(|it| self.queue_ids.get(it.queue).copied().ok_or_else(|| missing(it.queue))).collect()
    }

    pub(super) fn commit(&mut self, caller: Caller, records: Records, step: &mut Step) -> Result<(), Fault> {
        self.dispatch(step);
        self.check_transaction(caller, records.clone(), step)?;
        let mut route = Route::new(step);
        for record in records.flatten() {
            match record {
                Record::Publish(publish) => {
                    self.route_from_client(&publish, &mut route)?;
                    step.cost += route.take_cost();
                    let offer = Offer::new(&publish, step);
                    if !self.postpone(&offer, &route, step) {
                        route.queues.iter().for_each(|id| self.enqueue(&offer, *id, step));
                        self.return_if_unroutable(caller, &publish, &route, step);
                    }
                }
                Record::Enqueue(enqueue) => {
                    let offer = Offer::new(&enqueue.publish, step).again(step.now);
                    self.destinations(&enqueue)?.into_iter().for_each(|id| self.enqueue(&offer, id, step));
                }
                Record::Command(Command::Channel(ChannelCommand::Withdraw(withdrawal))) => {
                    self.withdraw(&withdrawal, step)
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
        let (mut route, mut stale, mut demands) = (Route::new(step), Vec::new(), BTreeMap::<_, (u64, u64)>::new());
        let mut load = TransactionLoad::default();
        let refuse = |cause: &str| Err(Code::PreconditionFailed.because(format!("{cause}; none of it was applied")));
        let mut demand = |id, publish: &Publish| {
            let (count, bytes) = demands.entry(id).or_default();
            (*count, *bytes) = (*count + 1, *bytes + publish.message.body.len() as u64);
        };
        for record in records {
            match record? {
                Record::Publish(publish) => {
                    self.route_from_client(&publish, &mut route)?;
                    let offer = Offer::new(&publish, step);
                    load.add(&mut route, step).or_else(|cause| refuse(&cause))?;
                    // What waits in its exchange is routed when it is due.
                    let is_routed_later = step.version >= 2 && route.keeps(&offer, step.now);
                    if publish.mandatory && caller.outlives_errors && route.queues.is_empty() && !is_routed_later {
                        let cause = no_route(&publish.message);
                        return Err(Code::NotFound.because(format!("{cause}; none of the transaction was applied")));
                    }
                    let takes_room = |id: &&QueueId| {
                        self.queues.get(**id).is_some_and(|it| it.may_refuse() && !it.has_seen(&offer, step.now))
                    };
                    let queues = route.queues.iter().filter(|_| !route.keeps(&offer, step.now));
                    queues.filter(takes_room).for_each(|id| demand(*id, &publish));
                }
                Record::Enqueue(moved) => {
                    self.destinations(&moved)?.into_iter().for_each(|id| demand(id, &moved.publish))
                }
                Record::Command(Command::Channel(ChannelCommand::Withdraw(withdrawal))) => {
                    self.check_withdrawal(caller, &withdrawal, step)?;
                }
                Record::Command(Command::Channel(ChannelCommand::Settle(settlement))) => {
                    stale.push((settlement.epoch, self.stale_in(caller.channel, &settlement)));
                }
                _ => return Err(Code::InternalError.because("a transaction holds only publishes and settlements")),
            }
        }
        if stale
            .into_iter()
            .fold(false, |any, (epoch, numbers)| self.count_stale(caller.channel, epoch, numbers, step) | any)
        {
            return refuse("the transaction settles deliveries that were taken back after a timeout");
        }
        let full = demands
            .iter()
            .find_map(|(id, (count, bytes))| self.queues.get(*id).filter(|it| it.would_refuse(*count, *bytes)));
        full.map_or(Ok(()), |queue| refuse(&format!("queue '{}' has no room for the transaction", queue.name)))
    }
}

impl Queue {
    #[inline]
    fn enqueue(&mut self, offer: &Offer, id: QueueId, stirred: &mut Vec<QueueId>, step: &mut Step) {
        step.enqueued(1);
        if std::mem::replace(&mut self.last_arrival, step.index) != step.index {
            step.cost += FIRST_ARRIVAL_COST;
        }
        let (settings, arrival) = (&self.settings, &offer.arrival);
        let waits = arrival.due > step.now || settings.default_delay.is_some();
        let is_scheduled =
            waits || arrival.group.is_some() || settings.group_header.is_some() || settings.deduplication.is_some();
        let expires = arrival.ttl != u64::MAX || settings.message_ttl.is_some();
        if is_scheduled {
            step.cost += offer.reading_cost();
        }
        if self.admits_once(offer, step) {
            #[cfg(feature = "next-version")]
            if step.version >= 3 {
                self.volume += u64::from(offer.arrival.body_len);
            }
            self.push(&offer.arrival_under(&self.settings, step.now), step.now);
            // Most of a wide fan-out only lengthens queues, and a second look at each would double its cost.
            let has_readers = self.consumers.is_waiting() || !self.feeds.0.is_empty();
            if is_scheduled
                || expires
                || self.deadline.is_some()
                || has_readers
                || self.is_too_long()
                || !step.is_bounded
            {
                self.stir(id, stirred);
            }
        }
    }
}
