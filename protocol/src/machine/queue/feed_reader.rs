//! What the reader of a [feed](super::feed) asks of its queue.

use super::consumers::Consumer;
use super::feed::{Entry, Feed, Watch};
use super::{Item, Queue};
use crate::checkpoint::Reader;
use crate::log::{Attachment, Quota, Taking};
use crate::machine::dead_letters::DeadLetters;
use crate::machine::{Answer, Effect, Step};
use crate::{Cause, ChannelKey, ConsumerId, Fault, LogTime, Name, QueueId};

const FEEDS_MAX: usize = 1024;

/// The limit is lower for watching feeds, since each may come to hold a reference to every message.
const WATCHING_FEEDS_MAX: usize = 16;

/// How long a feed without a reader keeps its messages from others, unless the queue has a consumer timeout.
const HOLD_MILLIS: u64 = 30 * 60_000;

impl Queue {
    /// `is_wanted` says whether anybody else would take the messages.
    pub fn feed_expiries(&self, is_wanted: bool) -> impl Iterator<Item = (&Name, LogTime)> {
        let hold_millis = is_wanted.then(|| self.settings.consumer_timeout.unwrap_or(HOLD_MILLIS));
        self.feeds.0.iter().map(move |(name, feed)| (name, feed.expiry(hold_millis)))
    }

    pub fn end_abandoned_feeds(&mut self, is_wanted: bool, now: LogTime, dead_letters: &mut DeadLetters) {
        let due = self.feed_expiries(is_wanted).filter(|(_, expiry)| *expiry <= now).map(|(name, _)| name.clone());
        due.collect::<Vec<_>>().iter().for_each(|name| self.end_feed(name, dead_letters));
    }

    /// Moves up to `count` messages into the feed. Returns whether the queue then has none left to deliver.
    pub fn fill_feed(
        &mut self,
        (id, name): (QueueId, &Name),
        consumer: &mut Consumer,
        count: usize,
        dead_letters: &mut DeadLetters,
        step: &mut Step,
    ) -> bool {
        let (sent, mut is_empty) = (self.feeds.0.get(name).map_or(0, Feed::last_number), false);
        for _ in 0..count {
            let Some(item) = consumer.has_room().then(|| self.pop(dead_letters, step)) else { break };
            is_empty = item.is_none();
            let Some(item) = item else { break };
            if let Some(feed) = self.feeds.0.get_mut(name) {
                feed.take(item, consumer);
            }
            (self.unacked, self.counters.delivered) = (self.unacked + 1, self.counters.delivered + 1);
        }
        if let Some(feed) = self.feeds.0.get(name) {
            feed.send_after(sent, id, step);
        }
        is_empty || !self.has_ready()
    }

    /// Ends a feed that has no reader, and puts its messages back.
    pub fn end_feed(&mut self, name: &Name, dead_letters: &mut DeadLetters) {
        for item in self.feeds.0.remove(name).iter().flat_map(Feed::taken) {
            self.unacked -= 1;
            if self.settings.version < 2 { self.requeue(item, None, dead_letters) } else { self.take_back(item) }
        }
    }

    pub fn reader_of(&self, name: &Name) -> Option<(ChannelKey, Option<ConsumerId>)> {
        self.feeds.0.get(name)?.reader.map(|reader| (reader.channel, reader.consumer))
    }

    /// The channels that read the queue's feeds, and the one that writes the queue if it is a copy.
    pub fn feed_channels(&self) -> impl Iterator<Item = ChannelKey> {
        self.feeds.0.values().filter_map(|feed| Some(feed.reader?.channel)).chain(self.copy_writer())
    }

    /// Returns whether the queue has a feed of this name and kind. If not, fails unless there is room for one.
    pub fn has_feed(&self, name: &Name, watches: bool) -> Result<bool, Fault> {
        let is_of_kind = |feed: &&Feed| feed.watch.is_some() == watches;
        let (limit, what) = if watches { (WATCHING_FEEDS_MAX, "mirrors") } else { (FEEDS_MAX, "links") };
        let has_feed = self.feeds.0.get(name).filter(is_of_kind).is_some();
        match has_feed || self.feeds.0.values().filter(is_of_kind).count() < limit {
            true => Ok(has_feed),
            false => Err(Cause::PreconditionFailed.because(format!("the queue is at its limit of {limit} {what}"))),
        }
    }

    /// `in_channels` are the messages that the queue's channels hold, which a watching feed has to send too.
    pub fn begin_feed(
        &mut self,
        Attachment { feed: name, feed_id, taking, .. }: &Attachment,
        in_channels: impl Iterator<Item = Item>,
        dead_letters: &mut DeadLetters,
        step: &mut Step,
    ) {
        let watch = taking.is_none().then(|| {
            let held = in_channels.chain(self.out_of_channels()).map(|item| item.message);
            let mut messages = Vec::from_iter(held.chain(self.unheld()));
            // Most messages are in order already, which the stable sort makes use of.
            messages.sort();
            Watch { unsent: messages.into_iter().collect(), ..Watch::default() }
        });
        step.cost += watch.as_ref().map_or(0, |watch| watch.unsent.len());
        self.end_feed(name, dead_letters);
        self.feeds.0.insert(name.clone(), Feed { feed_id: *feed_id, watch, absent_since: step.now, ..Feed::default() });
    }

    /// Makes the channel the feed's reader, answers it, and sends it the events that are unacknowledged.
    pub fn attach(&mut self, id: QueueId, key: ChannelKey, attachment: &Attachment, step: &mut Step) {
        let &Attachment { window, taking, .. } = attachment;
        let length = self.length() + if step.version < 2 { 0 } else { self.delayed() };
        let Some(feed) = self.feeds.0.get_mut(&attachment.feed) else { return };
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
            self.consumers.update((key, consumer), |consumer| {
                feed.outbox.iter().for_each(|entry| consumer.take(entry.cost()));
                consumer.awaits_room = !feed.may_take();
            });
        }
        let (feed_id, acknowledged, last) = (feed.feed_id, feed.acknowledged, feed.quota.map(|(last, _)| last));
        let arguments = self.definition.arguments.clone();
        step.send(key, Effect::Answered(Answer::Attached { feed_id, acknowledged, last, arguments }));
        feed.send_after(acknowledged, id, step);
    }

    pub fn detach(&mut self, name: &Name, now: LogTime) {
        if let Some(feed) = self.feeds.0.get_mut(name) {
            (feed.reader, feed.absent_since) = (None, now);
        }
    }

    pub fn acknowledge(&mut self, name: &Name, through: u64) {
        let (mut count, mut cost, mut has_any) = (0, 0u32, false);
        while let Some(feed) = self.feeds.0.get_mut(name).filter(|feed| feed.acknowledged < through)
            && let Some(entry) = feed.acknowledge_next()
        {
            has_any = true;
            if let Entry::Taken(item) = entry {
                (count, cost) = (count + 1, cost.saturating_add(item.message.cost()));
                self.note_removal(&item);
            }
        }
        (self.unacked, self.counters.acked) = (self.unacked - count, self.counters.acked + count);
        if let Some((key, Some(consumer))) = self.reader_of(name).filter(|_| has_any) {
            self.consumers.update((key, consumer), |consumer| {
                consumer.settle(count);
                consumer.renew(cost);
            });
        }
    }

    pub fn set_flow(&mut self, name: &Name, is_flowing: bool) {
        if let Some(feed) = self.feeds.0.get_mut(name)
            && let Some(reader @ Reader { channel, consumer: Some(consumer), .. }) = feed.reader
        {
            feed.reader = Some(Reader { is_flowing, ..reader });
            self.consumers.update((channel, consumer), |consumer| consumer.awaits_room = !feed.may_take());
        }
    }

    pub fn watch_ids(&mut self, name: &Name) {
        if let Some(watch) = self.feeds.0.get_mut(name).and_then(|feed| feed.watch.as_mut()) {
            let all = || self.held_back.as_ref().map(|held_back| held_back.ids.by_age.clone()).unwrap_or_default();
            watch.unsent_ids.get_or_insert_with(all);
        }
    }

    pub fn count_unacknowledged(&self, name: &Name) -> u64 {
        self.feeds.0.get(name).map_or(0, |feed| feed.outbox.len() as u64 + feed.unsent().unwrap_or(self.length()))
    }

    /// Ends the feed. This is no cancel, which would delete an auto-delete queue with the returned messages.
    pub fn release_feed(&mut self, name: &Name, dead_letters: &mut DeadLetters) -> Option<ConsumerId> {
        let reader = self.reader_of(name);
        self.end_feed(name, dead_letters);
        reader.and_then(|(key, consumer)| consumer.inspect(|consumer| self.consumers.remove((key, *consumer))))
    }

    /// Ends every feed, for a repair.
    pub fn end_all_feeds(&mut self, dead_letters: &mut DeadLetters) {
        Vec::from_iter(self.feeds.0.keys().cloned()).iter().for_each(|name| self.end_feed(name, dead_letters));
    }

    /// Returns the feeds' readers, which begin afresh. That costs less than naming every message that a purge removes.
    pub fn end_watching_feeds(&mut self) -> Vec<ChannelKey> {
        let ended = self.feeds.0.extract_if(.., |_, feed| feed.watch.is_some());
        ended.filter_map(|(_, feed)| Some(feed.reader?.channel)).collect()
    }
}
