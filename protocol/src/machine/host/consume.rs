//! What a channel asks in order to be given messages.

use super::{Caller, VirtualHost, consumers::Consumer, wire_count};
use crate::log::{Prefetch, Subscription};
use crate::machine::{Answer, Step};
use crate::{ChannelKey, Code, ConsumerId, Epoch, Fault, Name, QueueId};

impl VirtualHost {
    pub(super) fn consume(
        &mut self,
        key: ChannelKey,
        id: QueueId,
        epoch: Epoch,
        subscription: &Subscription,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        let queue = self.queues.get_mut(id).ok_or_else(|| Code::NotFound.because("the queue has been deleted"))?;
        if !queue.consumers.admits(subscription) || queue.standby.is_some() {
            return Err(Code::AccessRefused.because(format!("queue '{}' in exclusive use", queue.name)));
        }
        let channel = self.channels.get_or_default(key);
        if channel.consumers.contains_key(&subscription.consumer) {
            return Err(Code::NotAllowed.because("the consumer exists already"));
        }
        channel.pair(id, epoch);
        channel.consumers.insert(subscription.consumer, id);
        queue.channels.insert(key);
        queue.consumers.add(key, subscription);
        step.cost += queue.consumers.cost_of_change();
        queue.stir(id, &mut self.stirred);
        Ok(Answer::Consuming(id))
    }

    /// What the consumer holds stays with its channel.
    pub(super) fn cancel(&mut self, key: ChannelKey, consumer: ConsumerId, step: &mut Step) -> Answer {
        if let Some(id) = self.channels.get_mut(key).and_then(|channel| channel.forget(consumer))
            && let Some(queue) = self.queues.get_mut(id)
        {
            queue.consumers.remove((key, consumer));
            step.cost += queue.consumers.cost_of_change();
            queue.last_used = step.now;
            queue.stir(id, &mut self.stirred);
            if queue.definition.auto_delete && queue.consumers.len() == 0 {
                self.remove_queue(id, step);
            }
        }
        Answer::Done
    }

    pub(super) fn get(
        &mut self,
        caller: Caller,
        name: &Name,
        epoch: Epoch,
        no_ack: bool,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        let id = self.consumable_queue(caller, name)?;
        let Some(queue) = self.queues.get_mut(id) else { return Ok(Answer::Empty) };
        queue.last_used = step.now;
        queue.stir(id, &mut self.stirred);
        queue.end_abandoned_feeds(true, step.now, &mut self.dead_letters);
        // It must not say that the queue is empty while there is more to expire. From version 2 on it has waited for most of that.
        let item = loop {
            match queue.pop(&mut self.dead_letters, step) {
                Some(item) => break item,
                None if queue.ready.len() == 0 => return Ok(Answer::Empty),
                None => {}
            }
        };
        step.effects.needs_sync |= queue.channels.insert(caller.channel);
        queue.note_checkout(1, step.now);
        let channel = self.channels.get_or_default(caller.channel);
        channel.pair(id, epoch);
        let remaining = wire_count(queue.length());
        let checkout = channel.check_out(queue.source(id), (None, no_ack), step.now, std::iter::once(item));
        Ok(checkout.map_or(Answer::Empty, |checkout| Answer::Got { checkout, remaining }))
    }

    pub(super) fn set_prefetch(&mut self, key: ChannelKey, prefetch: Prefetch) {
        let channel = self.channels.get_or_default(key);
        channel.shared_prefetch = prefetch.shared;
        self.ungated.push(key);
        let Some(count) = prefetch.each else { return };
        for (&consumer, &id) in channel.consumers.iter() {
            if let Some(queue) = self.queues.get_mut(id) {
                queue.consumers.update((key, consumer), |consumer| consumer.prefetch = count);
                queue.stir(id, &mut self.stirred);
            }
        }
    }

    /// It is declined while the consumer's socket is behind, since the queue may well have more for it.
    pub(super) fn drain(&mut self, key: ChannelKey, consumer: ConsumerId) -> Result<Answer, Fault> {
        let mut is_done = true;
        self.change_consumer(key, consumer, |it| is_done = it.drain());
        if is_done {
            Ok(Answer::Done)
        } else {
            Err(Code::ResourceError.because("the consumer has yet to take what it was sent"))
        }
    }

    pub(super) fn change_consumer(
        &mut self,
        key: ChannelKey,
        consumer: ConsumerId,
        change: impl FnOnce(&mut Consumer),
    ) {
        if let Some(&id) = self.channels.get(key).and_then(|channel| channel.consumers.get(&consumer))
            && let Some(queue) = self.queues.get_mut(id)
        {
            queue.consumers.update((key, consumer), change);
            queue.stir(id, &mut self.stirred);
        }
    }
}
