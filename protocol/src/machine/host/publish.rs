//! Putting messages into queues: a publish, a whole transaction, or a dead letter that the leader has rewritten.

use super::{Caller, VirtualHost};
use crate::command::StreamCommand;
use crate::limits::{PARKED_REFUSALS_MAX, ROUTING_STEPS_MAX, TRANSACTION_COPIES_MAX};
use crate::log::ChannelCommand::{Mqtt, Settle, Withdraw};
use crate::log::{ChannelCommand, Command, DeadLetter, Enqueue, Publish, Record, Records};
use crate::machine::queue::{Offer, Queue, no_queue};
use crate::machine::step::Step;
use crate::machine::topology::{Route, no_route};
use crate::machine::{Answer, Effect};
use crate::message::{Fate, Reason};
use crate::{Cause, Fault, QueueId};
use bytes::Bytes;
use std::collections::BTreeMap;

/// The routing steps that each message of a transaction has to itself. Further ones share one message's limit.
const OWN_STEPS: u64 = 256;
/// The work of each further queue that a message enters.
const COPY_COST: u64 = 2;

/// The copies and routing steps that a transaction has used so far.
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

/// How long a message that has fallen due waits in its exchange again, if a plugin has not answered for it.
const UNASKED_RETRY_MILLIS: u64 = 1000;

impl VirtualHost {
    pub(super) fn publish<'a>(
        &mut self,
        caller: Caller,
        publish: &Publish<'a>,
        route: &mut Route<'a>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        self.topology.route_publish(&self.queues, publish, route)?;
        self.retained.check_room(&publish.message, step)?;
        let (offer, mut is_taken) = (Offer::new(publish, step), true);
        self.retained.offer(&offer, step);
        if !self.postpone(&offer, route, step) {
            is_taken = self.offer(&offer, &route.queues, step);
            self.topology.add_to_histories(route, &offer.content, offer.arrival.message);
            self.return_if_unroutable(caller, publish, route, step);
        }
        if caller.confirms {
            step.send(caller.channel, if is_taken { Effect::Confirmed(1) } else { Effect::Refused(1) });
        }
        Ok(())
    }

    /// Routes a message of the broker's own, which may go to an internal exchange and gets no confirm.
    pub(super) fn publish_own(&mut self, publish: &Publish, step: &mut Step) {
        let (mut route, offer) = (Route::new(step), Offer::new(publish, step));
        self.topology.route(&self.queues, publish, &mut route);
        step.cost += route.take_cost();
        self.offer(&offer, &route.queues, step);
        self.topology.add_to_histories(&route, &offer.content, offer.arrival.message);
    }

    /// Returns whether the message's exchange delays it.
    #[inline]
    fn postpone(&mut self, offer: &Offer, route: &Route, step: &Step) -> bool {
        route.keeps(offer, step.now)
            && self.topology.delay(offer.content.exchange, offer.arrival.due, offer.arrival.message)
    }

    fn return_if_unroutable(&mut self, caller: Caller, publish: &Publish, route: &Route, step: &mut Step) {
        self.unroutable += u64::from(route.queues.is_empty());
        #[cfg(feature = "next-version")]
        if step.version >= 3 {
            self.unroutable += u64::from(route.queues.is_empty());
        }
        if !step.effects.concerns(caller.channel.node) {
            return;
        }
        step.effects.count_routing(publish.message.exchange, route.queues.len());
        route.queues.first().into_iter().for_each(|queue| step.effects.count_burst(caller.channel.id, *queue));
        step.effects.dropped += u64::from(route.queues.is_empty() && !publish.mandatory);
        if route.queues.is_empty() && publish.mandatory {
            step.send(caller.channel, Effect::Returned(Bytes::copy_from_slice(publish.stored)));
        }
    }

    /// Puts the message into those of the queues that have room. Returns whether all of them had.
    pub(super) fn offer(&mut self, offer: &Offer, queues: &[QueueId], step: &mut Step) -> bool {
        let mut is_taken = true;
        step.cost += queues.len().saturating_sub(1) as u64 * COPY_COST;
        for &id in queues {
            if self.queues.enqueue_if(id, offer, step, |queue| !queue.may_refuse()) {
                continue;
            } else if !self.refuses(offer, id, step) {
                self.queues.enqueue(id, offer, step);
            } else if let Some(queue) = if step.version < 2 { self.queues.get_mut(id) } else { self.queues.change(id) }
            {
                is_taken = false;
                step.cost += 4;
                let is_flooded = step.version >= 2 && self.dead_letters.len() >= PARKED_REFUSALS_MAX;
                match queue.dead_letters_refusals() {
                    true if is_flooded => queue.count(Fate::Dropped(Reason::MaxLength)),
                    true => queue.dead_letter(offer.arrival.message, Reason::MaxLength, &mut self.dead_letters),
                    false => queue.count(Fate::Refused),
                }
            }
        }
        is_taken
    }

    /// Returns whether the queue has no room for the message. A duplicate needs none.
    pub(super) fn refuses(&mut self, offer: &Offer, id: QueueId, step: &mut Step) -> bool {
        let (bytes, now) = (offer.arrival.body_len.into(), step.now);
        let refuses =
            |host: &Self| host.queues.get(id).is_some_and(|it| it.would_refuse(1, bytes) && !it.has_seen(offer, now));
        // Deliveries that are only waiting for the end of the entry must not make the queue look full.
        refuses(self) && {
            self.process(id, step);
            refuses(self)
        }
    }

    /// The queues into which an operator moves a message.
    fn destinations(&self, enqueue: &Enqueue) -> Result<Vec<QueueId>, Fault> {
        enqueue.placements.map(|it| self.queues.id_of(it.queue).ok_or_else(|| no_queue(it.queue))).collect()
    }

    pub(super) fn commit(&mut self, caller: Caller, records: Records, step: &mut Step) -> Result<(), Fault> {
        if let Some(will) = super::mqtt::will_in(records.clone(), step.index) {
            self.change_mqtt_session(caller.channel, |session| session.will = Some(will));
            step.send(caller.channel, Effect::Answered(Answer::Done));
            return Ok(());
        }
        self.dispatch(step);
        self.check_transaction(caller, records.clone(), step)?;
        let mut route = Route::new(step);
        for record in records.flatten() {
            match record {
                Record::Publish(publish) => {
                    self.topology.route_publish(&self.queues, &publish, &mut route)?;
                    step.cost += route.take_cost();
                    let offer = Offer::new(&publish, step);
                    self.retained.offer(&offer, step);
                    if !self.postpone(&offer, &route, step) {
                        route.queues.iter().for_each(|id| self.queues.enqueue(*id, &offer, step));
                        self.topology.add_to_histories(&route, &offer.content, offer.arrival.message);
                        self.return_if_unroutable(caller, &publish, &route, step);
                    }
                }
                Record::Enqueue(enqueue) => {
                    let offer = Offer::new(&enqueue.publish, step).again(step.now);
                    for id in self.destinations(&enqueue)? {
                        self.queues.enqueue(id, &offer, step);
                    }
                }
                Record::Command(Command::Channel(Mqtt(command))) => self.note_in_mqtt_session(caller.channel, &command),
                Record::Command(Command::Channel(Withdraw(withdrawal))) => self.withdraw(&withdrawal, step),
                Record::Command(Command::Channel(Settle(settlement))) => self.settle(caller.channel, &settlement, step),
                Record::Command(Command::Channel(ChannelCommand::Stream(ref command)))
                    if let StreamCommand::Advance(advance) = &**command =>
                {
                    self.advance(advance.clone())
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
        let refuse = |cause: &str| Err(Cause::PreconditionFailed.because(format!("{cause}; none of it was applied")));
        let mut demand = |id, publish: &Publish| {
            let (count, bytes) = demands.entry(id).or_default();
            (*count, *bytes) = (*count + 1, *bytes + publish.message.body.len() as u64);
        };
        for record in records {
            match record? {
                Record::Publish(publish) => {
                    self.topology.route_publish(&self.queues, &publish, &mut route)?;
                    let offer = Offer::new(&publish, step);
                    self.retained.check_room(&publish.message, step)?;
                    load.add(&mut route, step).or_else(|cause| refuse(&cause))?;
                    // A message that waits in its exchange is routed when it is due.
                    let is_routed_later = step.version >= 2 && route.keeps(&offer, step.now);
                    // Only a transaction of 0-9-1, whose channel has no confirms, is committed with a returned message.
                    let is_whole_or_refused = caller.outlives_errors || step.version >= 2 && caller.confirms;
                    if publish.mandatory && is_whole_or_refused && route.queues.is_empty() && !is_routed_later {
                        let cause = no_route(&publish.message);
                        return Err(Cause::NotFound.because(format!("{cause}; none of the transaction was applied")));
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
                Record::Command(Command::Channel(Withdraw(withdrawal))) => {
                    self.check_withdrawal(caller.owner, &withdrawal, step)?;
                }
                Record::Command(Command::Channel(Settle(settlement))) => {
                    stale.push((settlement.epoch, self.sessions.stale_in(caller.channel, &settlement)));
                }
                Record::Command(Command::Channel(ChannelCommand::Stream(ref command)))
                    if let StreamCommand::Advance(advance) = &**command =>
                {
                    self.check_advance(advance).or_else(|cause| refuse(&cause))?;
                }
                Record::Command(Command::Channel(Mqtt(_))) => {}
                _ => return Err(Cause::InternalError.because("a transaction holds only publishes and settlements")),
            }
        }
        let mut is_stale = false;
        for (epoch, numbers) in stale {
            is_stale |= self.sessions.count_stale(caller.channel, epoch, numbers, step);
        }
        if is_stale {
            return refuse("the transaction settles deliveries that were taken back after a timeout");
        }
        let if_full = |(id, (count, bytes))| self.queues.get(id).filter(|queue| queue.would_refuse(count, bytes));
        let full = demands.into_iter().find_map(if_full);
        full.map_or(Ok(()), |queue| refuse(&format!("queue '{}' has no room for the transaction", queue.name())))
    }

    pub(super) fn move_dead_letter(&mut self, DeadLetter { letter_id, letter }: &DeadLetter, step: &mut Step) {
        let Some((death, original)) = self.dead_letters.take(*letter_id) else { return };
        let (origin, reason) = (&death.queue, death.reason);
        let (mut route, offer) = (Route::new(step), Offer::new(letter, step).undelayed(step.now));
        // What is due for one queue is the replay of an exchange's history.
        if reason == Reason::Due && !origin.is_empty() {
            return self.queues.id_of(origin).into_iter().for_each(|id| _ = self.offer(&offer, &[id], step));
        }
        if reason == Reason::Due {
            self.retained.offer(&offer, step);
        }
        self.topology.route(&self.queues, letter, &mut route);
        // Each queue is looked for in the letter's history.
        step.cost += route.take_cost() + (1 + route.queues.len() as u64) * offer.reading_cost();
        let is_routed = !route.queues.is_empty();
        route.queues.retain(|id| self.queues.get(*id).is_some_and(|queue| !letter.message.would_cycle(queue.name())));
        // In version 1, a letter that was dropped to end a cycle counted as taken.
        let is_routed = if step.version < 2 { is_routed } else { !route.queues.is_empty() };

        let origin = self.queues.id_of(origin);
        // A letter that a plugin has not answered for has been offered to nobody, so it must not be dropped.
        let is_unasked = route.unasked.is_some();
        if is_unasked && origin.is_none() {
            let retry = step.now.plus(UNASKED_RETRY_MILLIS);
            if reason != Reason::Due || !self.topology.delay(letter.message.exchange, retry, original) {
                self.adopt_orphan(offer.arrival.message);
            }
            return;
        }
        let follows =
            |id: &QueueId| is_unasked || self.queues.get(*id).is_some_and(|it| it.follows_letter(reason, step));
        if let Some(id) = origin.filter(follows) {
            // The letter waits until all its targets have room, since a retry would give it to some of them twice.
            let is_taken = is_routed && !is_unasked && !route.queues.iter().any(|id| self.refuses(&offer, *id, step));
            let (letter, now) = ((original, reason), step.now);
            if self
                .queues
                .change(id)
                .is_some_and(|it| it.keep_if_untaken(letter, (is_taken, is_unasked), &mut self.dead_letters, now))
            {
                return;
            }
        }

        self.topology.add_to_histories(&route, &offer.content, offer.arrival.message);
        let mut is_taken = is_routed;
        for &id in &route.queues {
            is_taken &= match reason {
                _ if step.version < 2 => self.offer(&offer, &[id], step),
                Reason::Due => self.offer_due(&offer, id, step),
                _ if route.behind_delays.contains(&id) => self.offer(&offer.delayed_again(step), &[id], step),
                _ => self.offer(&offer, &[id], step),
            };
        }
        self.unroutable += u64::from(reason == Reason::Due && !is_taken);
        if let Some(id) = origin.filter(|_| !is_taken && step.version >= 2)
            && let Some(queue) = self.queues.change(id)
        {
            queue.count(Fate::NotTaken);
        }
    }

    /// Offers a queue a message that has waited in its exchange. Returns whether the queue took it, now or for later.
    fn offer_due(&mut self, offer: &Offer, id: QueueId, step: &mut Step) -> bool {
        let may_wait = |queue: &Queue| queue.copy_owner().is_none() && !queue.dead_letters_refusals();
        if self.refuses(offer, id, step)
            && self.queues.get(id).is_some_and(may_wait)
            && let Some(queue) = self.queues.change(id)
        {
            queue.keep_overdue(offer, step);
            return true;
        }
        self.offer(offer, &[id], step)
    }
}
