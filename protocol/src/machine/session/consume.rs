//! Consumers and gets, and checking messages out to their channels.

use super::{FeedEnd, Sessions};
use crate::log::{Prefetch, Selector, Subscription};
use crate::machine::dead_letters::DeadLetters;
use crate::machine::queue::{Consumer, ConsumerKey, Item, Queue, Queues};
use crate::machine::step::{Step, wire_count};
use crate::machine::{Answer, Effect};
use crate::selector::Condition;
use crate::{Cause, ChannelKey, ConsumerId, Epoch, Fault, LogTime, Name, QueueId};

impl Sessions {
    pub fn consume(
        &mut self,
        queues: &mut Queues,
        (key, id, epoch): (ChannelKey, QueueId, Epoch),
        (subscription, selector): (&Subscription, Option<&Selector>),
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        let queue = queues.get(id).ok_or_else(|| Cause::NotFound.because("the queue has been deleted"))?;
        queues.refuse_stream(id).and(queue.check_admits(subscription))?;
        let condition = selector.map(|it| queue.check_room_for_selector().and(Condition::parse(it))).transpose()?;
        let channel = self.channels.get_or_default(key);
        if channel.consumers.contains_key(&subscription.consumer) {
            return Err(Cause::NotAllowed.because("the consumer exists already"));
        }
        channel.pair(id, epoch);
        channel.consumers.insert(subscription.consumer, id);
        if let Some(queue) = queues.change(id) {
            queue.add_consumer(key, subscription, step);
            condition.into_iter().for_each(|it| queue.select((key, subscription.consumer), it, step));
        }
        Ok(Answer::Consuming(id))
    }

    pub fn consumers_of(&self, key: ChannelKey) -> Vec<ConsumerId> {
        self.channels.get(key).map_or(Vec::new(), |channel| channel.consumers.keys().copied().collect())
    }

    pub fn join_reader_group(&mut self, (key, consumer): ConsumerKey, stream: QueueId, name: Name) {
        self.channels.get_or_default(key).grouped_readers.insert(consumer, (stream, name));
    }

    pub fn reader_group(&self, (key, consumer): ConsumerKey) -> Option<&(QueueId, Name)> {
        self.channels.get(key)?.grouped_readers.get(&consumer)
    }

    pub fn leave_reader_group(&mut self, (key, consumer): ConsumerKey) -> Option<(QueueId, Name)> {
        self.channels.get_mut(key)?.grouped_readers.remove(&consumer)
    }

    pub fn grouped_readers_of(&self, key: ChannelKey) -> Vec<ConsumerId> {
        self.channels.get(key).map_or(Vec::new(), |channel| channel.grouped_readers.keys().copied().collect())
    }

    pub fn queue_of(&self, (key, consumer): ConsumerKey) -> Option<QueueId> {
        self.channels.get(key)?.consumers.get(&consumer).copied()
    }

    /// Returns the consumer's queue. What the consumer holds stays with its channel.
    pub fn forget_consumer(&mut self, (key, consumer): ConsumerKey) -> Option<QueueId> {
        self.channels.get_mut(key)?.forget(consumer)
    }

    pub fn change_consumer(&self, queues: &mut Queues, key: ConsumerKey, change: impl FnOnce(&mut Consumer)) {
        if let Some(queue) = self.queue_of(key).and_then(|id| queues.change(id)) {
            queue.update_consumer(key, change);
        }
    }

    /// Uses up a consumer's allowance. Fails while its socket or its scan is behind, since the queue may have more for it.
    pub fn drain(&self, queues: &mut Queues, key: ConsumerKey) -> Result<Answer, Fault> {
        let mut is_done = self.queue_of(key).and_then(|id| queues.get(id)?.entries_to_scan(key)).is_none();
        if is_done {
            self.change_consumer(queues, key, |consumer| is_done = consumer.drain());
        }
        let is_behind = || Cause::ResourceError.because("the consumer has yet to take what it was sent");
        is_done.then_some(Answer::Done).ok_or_else(is_behind)
    }

    pub fn set_prefetch(&mut self, queues: &mut Queues, key: ChannelKey, Prefetch { shared, each }: Prefetch) {
        self.channels.get_or_default(key).shared_prefetch = shared;
        self.with_room.push(key);
        let Some(count) = each else { return };
        for consumer in self.consumers_of(key) {
            self.change_consumer(queues, (key, consumer), |consumer| consumer.prefetch = count);
        }
    }

    pub fn get(
        &mut self,
        (queues, dead_letters): (&mut Queues, &mut DeadLetters),
        (key, id, epoch): (ChannelKey, QueueId, Epoch),
        no_ack: bool,
        step: &mut Step,
    ) -> Option<Answer> {
        let queue = queues.change(id)?;
        let (item, channel) = (queue.get(key, dead_letters, step)?, self.channels.get_or_default(key));
        channel.pair(id, epoch);
        let checkout = channel.check_out(queue.new_checkout(id), (None, no_ack), step.now, std::iter::once(item))?;
        Some(Answer::Got { checkout, remaining: wire_count(queue.length()) })
    }

    pub fn has_room_to_share(&self) -> bool {
        !self.with_room.is_empty()
    }

    /// Shares the room under each channel's limit among its consumers in turn, so that no queue starves another.
    pub fn share_room(&mut self, queues: &mut Queues, dead_letters: &mut DeadLetters, step: &mut Step) {
        for key in std::mem::take(&mut self.with_room) {
            while let Some(channel) = self.channels.get_mut(key).filter(|channel| channel.shared_room() > 0)
                && let Some(consumer) = channel.awaiting_room.pop_front()
            {
                let Some(&id) = channel.consumers.get(&consumer) else { continue };
                let Some(queue) = queues.change(id) else { continue };
                queue.update_consumer((key, consumer), |consumer| consumer.awaits_room = false);
                self.deliver(id, queue, dead_letters, step);
            }
        }
    }

    /// Checks the queue's ready messages out to its consumers, as far as they and the step have room.
    pub fn deliver(&mut self, id: QueueId, queue: &mut Queue, dead_letters: &mut DeadLetters, step: &mut Step) {
        queue.take_turns(step, |queue, (key, consumer_id), consumer, turn, step| {
            let channel = self.channels.get_or_default(key);
            if let Some(FeedEnd::Reads(_, name)) = &channel.feed_end
                && queue.reader_of(name) == Some((key, Some(consumer_id)))
            {
                return queue.fill_feed((id, name), consumer, turn, dead_letters, step);
            }
            let (no_ack, checkout, now, mut is_empty) = (consumer.no_ack, queue.new_checkout(id), step.now, false);
            let room = if no_ack { usize::MAX } else { channel.shared_room() };
            if room == 0 {
                consumer.awaits_room = true;
                channel.awaiting_room.push_back(consumer_id);
                return false;
            }
            let is_mqtt = channel.mqtt_client.is_some();
            let selective = Some((key, consumer_id)).filter(|key| queue.is_selective(*key));
            let items = std::iter::from_fn(|| {
                let item = consumer.has_room().then(|| queue.pop_for(selective, dead_letters, step))?;
                consumer.awaits_match = selective.is_some_and(|key| !queue.has_match_for(key));
                is_empty = item.is_none() && !consumer.awaits_match || !queue.has_ready();
                let item = item.inspect(|item| consumer.take(item.message.cost()))?;
                // MQTT has to finish a delivery that has begun, or the client would keep its packet id.
                Some(if is_mqtt { Item { expires: LogTime::NEVER, ..item } } else { item })
            });
            match channel.check_out(checkout, (Some(consumer_id), no_ack), now, items.take(turn.min(room))) {
                Some(checkout) if checkout.messages.is_empty() => {}
                Some(checkout) => {
                    // A packet id follows from the message's place, which a crash must not give to another message.
                    step.effects.needs_sync |= is_mqtt;
                    step.effects.has_classic_deliveries |= !is_mqtt && !checkout.shows_count;
                    queue.note_checkout(checkout.messages.len() as u64, now);
                    step.send(key, Effect::Delivered(consumer_id, checkout));
                }
                None => consumer.awaits_room = true,
            }
            is_empty
        });
    }
}
