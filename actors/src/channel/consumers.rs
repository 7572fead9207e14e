//! A channel's consumers, from `basic.consume` until their last delivery has been written.

use super::outbox::Item;
use super::requests::Request;
use super::{Awaited, Channel, Reply, State};
use crate::consumer::ConsumerHandle;
use lockstep_protocol::amqp091::{Method, MethodId, REPLY_QUEUE, Table};
use lockstep_protocol::log::{Allowance, ChannelCommand, Prefetch, Subscription};
use lockstep_protocol::{Code, ConsumerId, Fault, Name, QueueId, peer::ConsumerReport};
use ractor::ActorId;
use std::collections::{BTreeMap, VecDeque};

#[derive(Default)]
pub(super) struct Consumers {
    pub by_id: BTreeMap<ConsumerId, Consumer>,
    /// Only those that have not been cancelled.
    by_tag: BTreeMap<Name, ConsumerId>,
    /// For the consumers that are yet to come.
    pub prefetch: u16,
    pub shared_prefetch: u16,
    /// The lowest limit that was ever set.
    tightest_prefetch: Option<u16>,
}

pub(super) struct Consumer {
    /// Its allowance counts what has been written, which is what a restored consumer goes on from.
    pub subscription: Subscription,
    /// The ends of the allowances that are being drained.
    drains: VecDeque<u64>,
    /// Known once the machine has answered.
    pub queue: Option<QueueId>,
    pub queue_name: Name,
    pub actor: ConsumerHandle,
}

impl Consumer {
    pub fn end_drain(&mut self, used: Option<u64>) {
        self.drains.pop_front();
        self.subscription
            .allowance
            .iter_mut()
            .for_each(|allowance| allowance.used = allowance.used.max(used.unwrap_or(0)));
    }

    pub fn describe(&self) -> ConsumerReport {
        let Subscription { consumer: id, tag, no_ack, prefetch, exclusive, priority, .. } = self.subscription.clone();
        ConsumerReport { id, tag, queue: self.queue_name.clone(), no_ack, exclusive, prefetch, priority }
    }
}

impl Consumers {
    /// How many acks the machine may be unaware of, with every consumer still under half of its limit.
    pub fn spare_prefetch(&self, unacked: usize) -> usize {
        self.tightest_prefetch.map_or(usize::MAX, |limit| usize::from(limit / 2).saturating_sub(unacked))
    }

    pub fn all_active(&self) -> impl Iterator<Item = &Consumer> {
        self.by_tag.values().filter_map(|id| self.by_id.get(id))
    }

    fn active(&self, id: ConsumerId) -> Option<&Consumer> {
        self.by_id.get(&id).filter(|consumer| self.by_tag.get(&consumer.subscription.tag) == Some(&id))
    }

    /// Frees the consumer's tag and gives it, unless the client has cancelled the consumer itself.
    fn deactivate(&mut self, id: ConsumerId) -> Option<Name> {
        let tag = self.active(id)?.subscription.tag.clone();
        self.by_tag.remove_entry(&tag).map(|(tag, _)| tag)
    }
}

impl Channel {
    pub(super) fn qos(&mut self, size: u32, count: u16, global: bool) -> Result<Request, Fault> {
        if size != 0 {
            return Err(Code::NotImplemented.because(format!("prefetch_size!=0 ({size})")));
        }
        let consumers = &mut self.consumers;
        consumers.tightest_prefetch = consumers.tightest_prefetch.into_iter().chain((count > 0).then_some(count)).min();
        // As in RabbitMQ, a limit for each consumer lifts the shared one.
        let shared = if global { count } else { 0 };
        let each = (!global && self.client.login.resizes_consumers && !consumers.by_id.is_empty()).then_some(count);
        if !global {
            consumers.prefetch = count;
        }
        if let Some(count) = each {
            consumers.by_id.values_mut().for_each(|consumer| consumer.subscription.prefetch = count);
        }
        if std::mem::replace(&mut consumers.shared_prefetch, shared) != shared || each.is_some() {
            self.is_known_to_machine = true;
            self.submission.command(ChannelCommand::Prefetch(Prefetch { shared, each }));
        }
        Ok(Request::Local(Method::BasicQosOk))
    }

    pub(super) fn consume(
        &mut self,
        queue: Name,
        tag: Name,
        no_ack: bool,
        exclusive: bool,
        arguments: &Table,
    ) -> Result<Request, Fault> {
        let tag = if tag.is_empty() { self.generate_name("amq.ctag-") } else { tag };
        if self.consumers.by_tag.contains_key(&tag) || self.reply_consumer.as_ref().is_some_and(|it| it.tag == tag) {
            return Err(Code::NotAllowed.because(format!("attempt to reuse consumer tag '{tag}'")));
        }
        if *queue == *REPLY_QUEUE {
            return self.consume_replies(tag, no_ack);
        }
        let (id, prefetch, priority) =
            (ConsumerId(self.client.replica.new_id()), self.consumers.prefetch, priority(&queue, arguments)?);
        let allowance = self.client.login.has_links.then(Allowance::default);
        let subscription =
            Subscription { consumer: id, tag: tag.clone(), no_ack, prefetch, exclusive, priority, allowance };
        let actor = ConsumerHandle::start(&self.client.replica, &self.myself, self.id, id);
        self.consumers.by_tag.insert(tag, id);
        self.consumers.by_id.insert(
            id,
            Consumer {
                subscription: subscription.clone(),
                drains: VecDeque::new(),
                queue: None,
                queue_name: queue.clone(),
                actor,
            },
        );
        self.is_known_to_machine = true;
        let command = ChannelCommand::Consume { queue, epoch: self.mint_epoch(), subscription: Box::new(subscription) };
        Ok(Request::Command(command, Reply::Consuming(id)))
    }

    pub(super) fn cancel(&mut self, consumer_tag: Name) -> Request {
        self.cancel_replies(&consumer_tag);
        match self.consumers.by_tag.remove(&consumer_tag) {
            Some(id) => Request::Command(ChannelCommand::Cancel(id), Reply::Cancelled(id)),
            None => Request::Local(Method::BasicCancelOk { consumer_tag }),
        }
    }

    pub(super) fn allow(&mut self, tag: &Name, through: u64, drain: bool) {
        let id = self.consumers.by_tag.get(tag).copied().unwrap_or_default();
        if let Some(consumer) = self.consumers.by_id.get_mut(&id) {
            consumer.subscription.allowance.iter_mut().for_each(|allowance| allowance.through = through);
            consumer.drains.extend(drain.then_some(through));
            self.submission.command(ChannelCommand::Allow { consumer: id, through });
        }
        if drain {
            self.submission.question(ChannelCommand::Drain(id));
            self.awaiting.push_back(Awaited::of(Reply::Drained(id, through)));
        }
    }

    /// The broker has ended the consumer.
    pub(super) fn end_consumer(&mut self, id: ConsumerId) {
        let Some(consumer_tag) = self.consumers.deactivate(id) else { return };
        if self.client.login.hears_cancels {
            self.outbox.push(Item::Method(Method::BasicCancel { consumer_tag, no_wait: true }));
        }
        self.outbox.push(Item::Forget(id));
    }

    pub(super) fn time_out(&mut self, id: ConsumerId, millis: u64) {
        self.outbox.take_back_deliveries_to(id);
        let Some(consumer) = self.consumers.active(id).filter(|_| self.state == State::Open) else { return };
        let cause = format!(
            "consumer '{}' held a message for over {millis} ms, its queue's consumer timeout",
            consumer.subscription.tag
        );
        if self.client.login.hears_cancels {
            tracing::warn!("{cause}; it is cancelled");
            self.end_consumer(id);
        } else {
            // It would otherwise wait for ever.
            self.fail(Code::PreconditionFailed.because(cause), MethodId::default());
        }
    }

    /// Tells the machine again, under new epochs, all that it dropped while this node was cut off.
    pub(super) fn restore(&mut self, removed: &[ConsumerId]) {
        if self.state != State::Open {
            return;
        }
        if let shared @ 1.. = self.consumers.shared_prefetch {
            self.submission.command(ChannelCommand::Prefetch(Prefetch { shared, each: None }));
        }
        if let Some(consumer) = &self.reply_consumer {
            self.submission.command(ChannelCommand::ReplyAddress(Some(consumer.address.clone())));
        }
        for id in removed {
            if let Some(Consumer { subscription, queue: Some(queue), drains, .. }) = self.consumers.active(*id) {
                let (queue, epoch, mut subscription) = (*queue, self.mint_epoch(), Box::new(subscription.clone()));
                // A drain that is on its way will find no consumer.
                subscription
                    .allowance
                    .iter_mut()
                    .for_each(|allowance| allowance.used = drains.iter().copied().fold(allowance.used, u64::max));
                self.submission.command(ChannelCommand::Restore { queue, epoch, subscription });
            }
        }
    }

    pub(super) fn replace_consumer_actor(&mut self, dead: ActorId) {
        if let Some((id, consumer)) = self.consumers.by_id.iter_mut().find(|(_, it)| it.actor.actor() == dead)
            && self.client.replica.is_serving()
        {
            consumer.actor = ConsumerHandle::start(&self.client.replica, &self.myself, self.id, *id);
            consumer.actor.renew_in_full();
        }
    }
}

fn priority(queue: &Name, arguments: &Table) -> Result<i64, Fault> {
    let invalid =
        |name, cause| Code::PreconditionFailed.because(format!("invalid arg '{name}' for queue '{queue}': {cause}"));
    if arguments.get("x-stream-offset").is_some() {
        return Err(invalid("x-stream-offset", "it is not a stream".into()));
    }
    let Some(value) = arguments.get("x-priority") else { return Ok(0) };
    value.as_integer().ok_or_else(|| invalid("x-priority", format!("expected an integer, got {value}")))
}
