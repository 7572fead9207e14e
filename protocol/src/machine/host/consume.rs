//! Handing messages out.

use super::{Caller, VirtualHost, channel::ChannelKey, wire_count};
use crate::machine::{Answer, Effect, Step};
use crate::{Code, ConsumerId, Epoch, Fault, Name, QueueId, log::Subscription};

impl VirtualHost {
    pub(super) fn consume(
        &mut self,
        key: ChannelKey,
        id: QueueId,
        epoch: Epoch,
        subscription: &Subscription,
    ) -> Result<Answer, Fault> {
        let queue = self.queues.get_mut(id).ok_or_else(|| Code::NotFound.because("the queue has been deleted"))?;
        let channel = self.channels.get_or_default(key);
        if channel.consumers.contains_key(&subscription.consumer) {
            return Err(Code::NotAllowed.because("the consumer exists already"));
        }
        channel.link(id, epoch);
        channel.consumers.insert(subscription.consumer, id);
        queue.channels.insert(key);
        queue.consumers.add(key, subscription);
        self.stir(id);
        Ok(Answer::Consuming(id))
    }

    /// What the consumer holds stays with its channel.
    pub(super) fn cancel(&mut self, key: ChannelKey, consumer: ConsumerId, step: &mut Step) -> Answer {
        if let Some(id) = self.channels.get_mut(key).and_then(|channel| channel.consumers.remove(&consumer))
            && let Some(queue) = self.queues.get_mut(id)
        {
            queue.consumers.remove((key, consumer));
            if queue.definition.auto_delete && queue.consumers.len() == 0 {
                self.remove_queue(id, step);
            }
        }
        Answer::Done
    }

    pub(super) fn get(&mut self, caller: Caller, name: &Name, epoch: Epoch) -> Result<Answer, Fault> {
        let id = self.accessible_queue(caller, name)?;
        let Some(queue) = self.queues.get_mut(id) else { return Ok(Answer::Empty) };
        let Some(item) = queue.ready.pop() else { return Ok(Answer::Empty) };
        queue.unacked += 1;
        queue.channels.insert(caller.channel);
        let channel = self.channels.get_or_default(caller.channel);
        channel.link(id, epoch);
        let remaining = wire_count(queue.ready.len());
        let checkout = channel.check_out(id, queue.settings.shows_delivery_count, None, std::iter::once(item));
        Ok(checkout.map_or(Answer::Empty, |checkout| Answer::Got { checkout, remaining }))
    }

    pub(super) fn renew_credit(&mut self, key: ChannelKey, consumer: ConsumerId, bytes: u32) {
        if let Some(&id) = self.channels.get(key).and_then(|channel| channel.consumers.get(&consumer))
            && let Some(queue) = self.queues.get_mut(id)
        {
            queue.consumers.update((key, consumer), |consumer| consumer.renew(bytes));
            self.stir(id);
        }
    }

    /// Notes that the queue may have something to deliver.
    pub(super) fn stir(&mut self, id: QueueId) {
        if self.stirred.last() != Some(&id) {
            self.stirred.push(id);
        }
    }

    /// Delivers all that can be delivered. Credit bounds the work.
    pub(in crate::machine) fn dispatch(&mut self, step: &mut Step) {
        let mut stirred = std::mem::take(&mut self.stirred);
        stirred.sort_unstable();
        stirred.dedup();
        for id in stirred {
            self.dispatch_queue(id, step);
        }
    }

    fn dispatch_queue(&mut self, id: QueueId, step: &mut Step) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        let shows_count = queue.settings.shows_delivery_count;
        while queue.ready.len() > 0 && queue.consumers.is_waiting() {
            queue.consumers.take_turn(|(key, consumer_id), consumer, alone| {
                let items = std::iter::from_fn(|| {
                    let item = if consumer.has_room() { queue.ready.pop()? } else { return None };
                    consumer.take(item.message.cost());
                    queue.unacked += 1;
                    Some(item)
                });
                let items = items.take(if alone { usize::MAX } else { 1 });
                if let Some(checkout) =
                    self.channels.get_or_default(key).check_out(id, shows_count, Some(consumer_id), items)
                {
                    step.send(key, Effect::Delivered(consumer_id, checkout));
                }
            });
        }
    }
}
