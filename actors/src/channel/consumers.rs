//! A channel's consumers, from `basic.consume` until their last delivery has been written.

use super::requests::Request;
use super::{Channel, Reply, State};
use crate::consumer::ConsumerHandle;
use lockstep_protocol::amqp091::Method;
use lockstep_protocol::log::{ChannelCommand, Subscription};
use lockstep_protocol::{Code, ConsumerId, Fault, Name, QueueId};
use ractor::ActorId;
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Consumers {
    pub by_id: BTreeMap<ConsumerId, Consumer>,
    /// Only those that have not been cancelled.
    by_tag: BTreeMap<Name, ConsumerId>,
    /// For the consumers that are yet to come.
    prefetch: u16,
}

pub(super) struct Consumer {
    pub subscription: Subscription,
    /// Known once the machine has answered.
    pub queue: Option<QueueId>,
    pub actor: ConsumerHandle,
}

impl Consumers {
    fn active(&self, id: ConsumerId) -> Option<&Consumer> {
        self.by_id.get(&id).filter(|consumer| self.by_tag.get(&consumer.subscription.tag) == Some(&id))
    }

    /// Frees the consumer's tag and gives it, unless the client has cancelled the consumer itself.
    pub fn deactivate(&mut self, id: ConsumerId) -> Option<Name> {
        let tag = self.active(id)?.subscription.tag.clone();
        self.by_tag.remove_entry(&tag).map(|(tag, _)| tag)
    }
}

impl Channel {
    pub(super) fn qos(&mut self, size: u32, count: u16, global: bool) -> Result<Request, Fault> {
        if size != 0 {
            return Err(Code::NotImplemented.because(format!("prefetch_size!=0 ({size})")));
        }
        if global {
            return Err(Code::NotImplemented.because("global=true"));
        }
        self.consumers.prefetch = count;
        Ok(Request::Local(Method::BasicQosOk))
    }

    pub(super) fn consume(&mut self, queue: Name, tag: Name, no_ack: bool) -> Result<Request, Fault> {
        let tag = if tag.is_empty() { self.generate_name("amq.ctag-") } else { tag };
        if self.consumers.by_tag.contains_key(&tag) {
            return Err(Code::NotAllowed.because(format!("attempt to reuse consumer tag '{tag}'")));
        }
        let id = ConsumerId(self.client.replica.new_id());
        let subscription = Subscription { consumer: id, tag: tag.clone(), no_ack, prefetch: self.consumers.prefetch };
        let actor = ConsumerHandle::start(&self.client.replica, &self.myself, self.id, id);
        self.consumers.by_tag.insert(tag, id);
        self.consumers.by_id.insert(id, Consumer { subscription: subscription.clone(), queue: None, actor });
        self.is_known_to_machine = true;
        let command = ChannelCommand::Consume { queue, epoch: self.mint_epoch(), subscription: Box::new(subscription) };
        Ok(Request::Command(command, Reply::Consuming(id)))
    }

    pub(super) fn cancel(&mut self, consumer_tag: Name) -> Request {
        match self.consumers.by_tag.remove(&consumer_tag) {
            Some(id) => Request::Command(ChannelCommand::Cancel(id), Reply::Cancelled(id)),
            None => Request::Local(Method::BasicCancelOk { consumer_tag }),
        }
    }

    /// Subscribes again, under a new epoch, a consumer that was removed while this node was cut off.
    pub(super) fn restore(&mut self, id: ConsumerId) {
        if let Some(Consumer { subscription, queue: Some(queue), .. }) = self.consumers.active(id)
            && self.state == State::Open
        {
            let (queue, epoch, subscription) = (*queue, self.mint_epoch(), Box::new(subscription.clone()));
            self.submission.command(ChannelCommand::Restore { queue, epoch, subscription });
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
