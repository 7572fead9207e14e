//! A channel as the reader of a [feed](super::feed).

use super::channel::LinkEnd;
use super::dead_letters::DeadLetters;
use super::feed::{Entry, Feed, Reader, Watch};
use super::{Caller, VirtualHost, consumers::Consumer, queue::Queue};
use crate::log::{Attachment, MessageRef, Quota, Subscription, Taking};
use crate::machine::{Answer, Effect, Step};
use crate::{ChannelKey, Code, Fault, LogTime, Name, QueueId};

const FEEDS_MAX: usize = 1024;

/// Each may come to hold a reference to every message.
const WATCHING_FEEDS_MAX: usize = 16;

/// For how long an absent link keeps its messages from other consumers, unless the queue has a consumer timeout.
const PATIENCE_MILLIS: u64 = 30 * 60_000;

impl Queue {
    /// `is_wanted` says whether anybody else would take the messages.
    pub fn feed_expiries(&self, is_wanted: bool) -> impl Iterator<Item = (&Name, LogTime)> {
        let patience = is_wanted.then(|| self.settings.consumer_timeout.unwrap_or(PATIENCE_MILLIS));
        self.feeds.0.iter().map(move |(name, feed)| (name, feed.expiry(patience)))
    }

    pub fn end_abandoned_feeds(&mut self, is_wanted: bool, now: LogTime, dead_letters: &mut DeadLetters) {
        let due = self.feed_expiries(is_wanted).filter(|(_, expiry)| *expiry <= now).map(|(name, _)| name.clone());
        due.collect::<Vec<_>>().iter().for_each(|name| self.end_feed(name, dead_letters));
    }

    /// Gives the feed up to `count` messages. Whether there is then none left that can be had.
    pub fn fill_feed(
        &mut self,
        name: &Name,
        consumer: &mut Consumer,
        count: usize,
        dead_letters: &mut DeadLetters,
        step: &mut Step,
    ) -> bool {
        for _ in 0..count {
            if !consumer.has_room() {
                break;
            }
            let Some(item) = self.pop(dead_letters, step) else { return true };
            self.feeds.0.get_mut(name).into_iter().for_each(|feed| feed.take(item, consumer));
            (self.unacked, self.counters.delivered) = (self.unacked + 1, self.counters.delivered + 1);
        }
        self.ready.len() == 0
    }

    /// It must have no reader.
    pub fn end_feed(&mut self, name: &Name, dead_letters: &mut DeadLetters) {
        for item in self.feeds.0.remove(name).iter().flat_map(Feed::taken) {
            self.unacked -= 1;
            if self.settings.version < 2 { self.requeue(item, None, dead_letters) } else { self.take_back(item) }
        }
    }
}

impl VirtualHost {
    pub(super) fn attach(&mut self, caller: Caller, attachment: Attachment, step: &mut Step) -> Result<(), Fault> {
        let Attachment { queue, feed: name, stream, window, taking } = attachment;
        let (id, key) = (self.consumable_queue(caller, &queue)?, caller.channel);
        if let Some(reader) = self.feed(id, &name).and_then(|feed| feed.reader) {
            self.displace(reader.channel, step);
        }
        if self.feed(id, &name).is_none_or(|feed| feed.watch.is_some() == taking.is_some()) {
            self.check_room_for_feed(id, taking.is_none())?;
            let watch = taking.is_none().then(|| self.begin_watch(id));
            step.cost += watch.as_ref().map_or(0, |watch| watch.unsent.len());
            if let Some(queue) = self.queues.get_mut(id) {
                queue.end_feed(&name, &mut self.dead_letters);
                let feed = queue.feeds.0.entry(name.clone()).or_default();
                (feed.stream, feed.watch, feed.absent_since) = (stream, watch, step.now);
            }
        }
        let window = window.max(1);
        if let Some(Taking { consumer, priority, .. }) = taking {
            let (tag, no_ack, exclusive) = (name.clone(), false, false);
            self.consume(
                key,
                id,
                stream,
                &Subscription { consumer, tag, no_ack, prefetch: window, exclusive, priority, allowance: None },
                step,
            )?;
        }
        let queue = self.queues.get_mut(id).ok_or_else(|| Code::NotFound.because("the queue has been deleted"))?;
        queue.stir(id, &mut self.stirred);
        let length = queue.length() + if step.version < 2 { 0 } else { queue.delayed() };
        let Some(feed) = queue.feeds.0.get_mut(&name) else { return Ok(()) };
        let (consumer, is_flowing) = (taking.map(|it| it.consumer), taking.is_some_and(|it| it.is_flowing));
        feed.reader = Some(Reader { channel: key, consumer, window, is_flowing });
        if let Some(Taking { consumer, quota, revision, .. }) = taking {
            let last = match quota {
                Quota::Unlimited => None,
                Quota::QueueLength => Some(feed.last_number() + length),
                Quota::Count(count) => Some(feed.acknowledged.saturating_add(count)),
            };
            feed.quota =
                last.map(|last| feed.quota.filter(|(_, known)| *known == revision).unwrap_or((last, revision)));
            queue.consumers.update((key, consumer), |consumer| {
                feed.outbox.iter().for_each(|entry| consumer.take(entry.cost()));
                consumer.is_gated = !feed.may_take();
            });
        }
        self.channels.get_or_default(key).link_end = Some(LinkEnd::Reads(id, name));
        let (stream, acknowledged, last) = (feed.stream, feed.acknowledged, feed.quota.map(|(last, _)| last));
        let arguments = queue.definition.arguments.clone();
        step.send(key, Effect::Answered(Answer::Attached { stream, acknowledged, last, arguments }));
        feed.send_after(acknowledged, id, step);
        Ok(())
    }

    pub(super) fn acknowledge(&mut self, key: ChannelKey, through: u64) {
        let Some((queue, name)) = self.read_by(key) else { return };
        let mut consumer = None;
        let (mut count, mut cost) = (0, 0u32);
        while let Some(feed) = queue.feeds.0.get_mut(&name).filter(|feed| feed.acknowledged < through)
            && let Some(entry) = feed.acknowledge_next()
        {
            consumer = feed.reader.and_then(|reader| reader.consumer);
            if let Entry::Taken(item) = entry {
                (count, cost) = (count + 1, cost.saturating_add(item.message.cost()));
                queue.let_go(&item);
            }
        }
        (queue.unacked, queue.counters.acked) = (queue.unacked - count, queue.counters.acked + count);
        if let Some(consumer) = consumer {
            queue.consumers.update((key, consumer), |consumer| {
                consumer.settle(count);
                consumer.renew(cost);
            });
        }
    }

    pub(super) fn set_flow(&mut self, key: ChannelKey, is_flowing: bool) {
        if let Some((queue, name)) = self.read_by(key)
            && let Some(feed) = queue.feeds.0.get_mut(&name)
            && let Some(Reader { consumer: Some(consumer), is_flowing: flag, .. }) = &mut feed.reader
        {
            *flag = is_flowing;
            let consumer = *consumer;
            queue.consumers.update((key, consumer), |consumer| consumer.is_gated = !feed.may_take());
        }
    }

    pub(super) fn watch_ids(&mut self, key: ChannelKey) {
        if let Some((queue, name)) = self.read_by(key)
            && let Some(watch) = queue.feeds.0.get_mut(&name).and_then(|feed| feed.watch.as_mut())
        {
            let all = || queue.sidings.as_ref().map(|sidings| sidings.ids.by_age.clone()).unwrap_or_default();
            watch.unsent_ids.get_or_insert_with(all);
        }
    }

    pub(super) fn count_unacknowledged(&mut self, key: ChannelKey) -> Answer {
        let count = self.read_by(key).and_then(|(queue, name)| {
            let feed = queue.feeds.0.get(&name)?;
            Some(feed.outbox.len() as u64 + feed.unsent().unwrap_or(queue.length()))
        });
        Answer::Unacknowledged(count.unwrap_or(0))
    }

    pub(super) fn release_feed(&mut self, key: ChannelKey, step: &mut Step) -> Answer {
        let Some(LinkEnd::Reads(id, name)) = self.channels.get(key).and_then(|it| it.link_end.clone()) else {
            return Answer::Done;
        };
        let consumer = self.feed(id, &name).and_then(|feed| feed.reader?.consumer);
        self.leave_link(key, step.now);
        if let Some(queue) = self.queues.get_mut(id) {
            queue.end_feed(&name, &mut self.dead_letters);
            // Not a cancel, at which an auto-delete queue would go with all that has just been returned to it.
            consumer.into_iter().for_each(|consumer| queue.consumers.remove((key, consumer)));
        }
        consumer.into_iter().for_each(|consumer| _ = self.channels.get_or_default(key).forget(consumer));
        Answer::Done
    }

    /// Their readers begin afresh, which costs less than naming every message that a purge has removed.
    pub(super) fn end_watching_feeds(&mut self, id: QueueId, step: &mut Step) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        let ended = queue.feeds.0.extract_if(.., |_, feed| feed.watch.is_some());
        for reader in Vec::from_iter(ended.filter_map(|(_, feed)| feed.reader)) {
            self.fail_channel(reader.channel, Code::ResourceLocked.because("the queue has been purged"), false, step);
        }
    }

    /// Gives the queue, which is stirred, and the feed's name.
    fn read_by(&mut self, key: ChannelKey) -> Option<(&mut Queue, Name)> {
        let Some(LinkEnd::Reads(id, name)) = &self.channels.get(key)?.link_end else { return None };
        let queue = self.queues.get_mut(*id)?;
        queue.stir(*id, &mut self.stirred);
        Some((queue, name.clone()))
    }

    fn feed(&self, id: QueueId, name: &Name) -> Option<&Feed> {
        self.queues.get(id)?.feeds.0.get(name)
    }

    fn check_room_for_feed(&self, id: QueueId, watches: bool) -> Result<(), Fault> {
        let feeds = self.queues.get(id).into_iter().flat_map(|queue| queue.feeds.0.values());
        let (limit, what) = if watches { (WATCHING_FEEDS_MAX, "mirrors") } else { (FEEDS_MAX, "links") };
        match feeds.filter(|feed| feed.watch.is_some() == watches).count() < limit {
            true => Ok(()),
            false => Err(Code::PreconditionFailed.because(format!("the queue is at its limit of {limit} {what}"))),
        }
    }

    fn begin_watch(&self, id: QueueId) -> Watch {
        let mut messages: Vec<MessageRef> = Vec::new();
        if let Some(queue) = self.queues.get(id) {
            messages.extend(self.held_of(id, queue).map(|item| item.message).chain(queue.unheld()));
        }
        // Most are in order already, which this sort makes use of.
        messages.sort();
        let mut watch = Watch::default();
        watch.unsent = messages.into_iter().collect();
        watch
    }
}
