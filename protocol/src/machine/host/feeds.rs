//! A channel as one end of a feed: its reader at the source, or its writer at the destination.
//!
//! An event that the destination cannot take fails the channel, so that no later event overtakes it.

use super::{Caller, VirtualHost};
use crate::command::{Attachment, CopyDefinition};
use crate::ids::FeedId;
use crate::log::{FeedCommand, Publish, Serial, Subscription, Taking};
use crate::machine::queue::{Offer, Queue};
use crate::machine::session::FeedEnd;
use crate::machine::step::Step;
use crate::machine::topology::{Route, no_route};
use crate::machine::{Answer, Effect};
use crate::{Cause, ChannelKey, Fault, LogTime, Name, QueueId};

impl VirtualHost {
    pub(super) fn apply_feed(&mut self, caller: Caller, command: FeedCommand, step: &mut Step) -> Result<(), Fault> {
        let key = caller.channel;
        let answer = match command {
            FeedCommand::Acknowledge(last) => self.with_feed(key, |it, name| it.acknowledge(name, last)).and(None),
            FeedCommand::Flow(is_flowing) => self.with_feed(key, |it, name| it.set_flow(name, is_flowing)).and(None),
            FeedCommand::WatchIds => self.with_feed(key, Queue::watch_ids).and(None),
            FeedCommand::Count => {
                Some(Answer::Unacknowledged(self.with_feed(key, |it, name| it.count_unacknowledged(name)).unwrap_or(0)))
            }
            FeedCommand::Release => Some(self.release_feed(key)),
            FeedCommand::Remove(serials) => {
                self.take_copy_event(key, None, &serials, step);
                None
            }
            FeedCommand::Remember(ids) => {
                let copy = self.copy_written_by(key).and_then(|id| self.queues.change(id));
                if let Some(queue) = copy {
                    queue.remember_all(&ids, step.now);
                }
                self.take_copy_event(key, None, &[], step);
                None
            }
            _ if self.sessions.feed_end(key).is_some() => {
                return Err(Cause::PreconditionFailed.because("the channel is the end of a link already"));
            }
            FeedCommand::Attach(attachment) => return self.attach(caller, attachment, step),
            FeedCommand::Resume { feed_id, acknowledged } => {
                self.displace(self.incoming_feeds.writer_of(feed_id), step);
                self.sessions.set_feed_end(key, FeedEnd::Writes(feed_id));
                Some(Answer::Resumed(Some(self.incoming_feeds.resume(key, feed_id, acknowledged, step))))
            }
            FeedCommand::ResumeCopy { feed_id, acknowledged, copy } => {
                Some(Answer::Resumed(self.resume_copy(caller, (feed_id, acknowledged), copy, step)?))
            }
        };
        if let Some(answer) = answer {
            step.send(key, Effect::Answered(answer));
        }
        Ok(())
    }

    /// Fails the channel that a new one replaces. That fences it off: whatever else it has asked for is ignored.
    fn displace(&mut self, old: Option<ChannelKey>, step: &mut Step) {
        self.lock_out(old, "another instance of the link has taken over", step);
    }

    pub(super) fn lock_out(&mut self, channels: impl IntoIterator<Item = ChannelKey>, why: &str, step: &mut Step) {
        for key in channels {
            self.fail_channel(key, Cause::ResourceLocked.because(why), false, step);
        }
    }

    pub(super) fn leave_feed(&mut self, key: ChannelKey, now: LogTime) {
        match self.sessions.take_feed_end(key) {
            Some(FeedEnd::Reads(id, name)) => self.queues.change(id).into_iter().for_each(|it| it.detach(&name, now)),
            Some(FeedEnd::Writes(feed_id)) => self.incoming_feeds.forget_writer(feed_id),
            Some(FeedEnd::Copies(id)) => self.queues.get_mut(id).into_iter().for_each(Queue::forget_copy_writer),
            None => {}
        }
    }

    /// Calls `change` with the queue and the name of the feed that the channel reads, if it reads one.
    fn with_feed<T>(&mut self, key: ChannelKey, change: impl FnOnce(&mut Queue, &Name) -> T) -> Option<T> {
        let Some(FeedEnd::Reads(id, name)) = self.sessions.feed_end(key) else { return None };
        Some(change(self.queues.change(*id)?, name))
    }

    fn attach(&mut self, caller: Caller, mut attachment: Attachment, step: &mut Step) -> Result<(), Fault> {
        attachment.window = attachment.window.max(1);
        let Attachment { ref queue, feed: ref name, feed_id, window: prefetch, taking } = attachment;
        let (id, key) = (self.queues.consumable(caller.owner, queue)?, caller.channel);
        self.displace(self.queues.get(id).and_then(|queue| Some(queue.reader_of(name)?.0)), step);
        // A feed whose consumer is refused below still has to expire.
        if let Some(queue) = if step.version < 2 { self.queues.get_mut(id) } else { self.queues.change(id) }
            && !queue.has_feed(name, taking.is_none())?
        {
            let in_channels = self.sessions.held_of(id, queue.channels().clone()).map(|(_, held)| held.item);
            queue.begin_feed(&attachment, in_channels, &mut self.dead_letters, step);
        }
        if let Some(Taking { consumer, priority, .. }) = taking {
            let (tag, [no_ack, exclusive]) = (name.clone(), [false; 2]);
            let subscription = Subscription { consumer, tag, no_ack, prefetch, exclusive, priority, allowance: None };
            self.sessions.consume(&mut self.queues, (key, id, feed_id), (&subscription, None), step)?;
        }
        let queue = self.queues.change(id).ok_or_else(|| Cause::NotFound.because("the queue has been deleted"))?;
        queue.attach(id, key, &attachment, step);
        self.sessions.set_feed_end(key, FeedEnd::Reads(id, attachment.feed));
        Ok(())
    }

    fn release_feed(&mut self, key: ChannelKey) -> Answer {
        let Some(FeedEnd::Reads(id, name)) = self.sessions.feed_end(key).cloned() else { return Answer::Done };
        self.sessions.take_feed_end(key);
        let consumer = self.queues.change(id).and_then(|queue| queue.release_feed(&name, &mut self.dead_letters));
        if let Some(consumer) = consumer {
            self.sessions.forget_consumer((key, consumer));
        }
        Answer::Done
    }

    /// Publishes a feed's event. All of its queues take the message or none does, since it will be offered again.
    pub(super) fn publish_event<'a>(
        &mut self,
        caller: Caller,
        publish: &Publish<'a>,
        route: &mut Route<'a>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        self.topology.route_publish(&self.queues, publish, route)?;
        if route.queues.is_empty() && publish.mandatory {
            return Err(Cause::NotFound.because(no_route(&publish.message)));
        }
        self.retained.check_room(&publish.message, step)?;
        // The message has had its delay at the source.
        let offer = Offer::new(publish, step).undelayed(step.now);
        if let Some(full) = route.queues.iter().find(|id| self.refuses(&offer, **id, step)) {
            let name = self.queues.get(*full).map(|queue| queue.name().clone()).unwrap_or_default();
            return Err(Cause::PreconditionFailed.because(format!("queue '{name}' is full")));
        }
        route.queues.iter().for_each(|id| self.queues.enqueue(*id, &offer, step));
        self.retained.offer(&offer, step);
        self.topology.add_to_histories(route, &offer.content, offer.arrival.message);
        self.unroutable += u64::from(route.queues.is_empty());
        self.confirm(caller, step);
        Ok(())
    }

    /// Confirms a publish, and counts it as an event if the channel writes a feed.
    pub(super) fn confirm(&mut self, caller: Caller, step: &mut Step) {
        if let Some(feed_id) = caller.feed_id {
            self.incoming_feeds.count_event(feed_id);
        }
        step.send(caller.channel, Effect::Confirmed(1));
    }

    /// Returns how many events the copy has taken, unless it lacks some that its source has dropped as acknowledged.
    fn resume_copy(
        &mut self,
        caller: Caller,
        (feed_id, acknowledged): (FeedId, u64),
        copy: CopyDefinition,
        step: &mut Step,
    ) -> Result<Option<u64>, Fault> {
        let id = self.queues.accessible(caller.owner, &copy.queue)?;
        self.queues.refuse_stream(id)?;
        let taken = self.queues.get(id).map(|queue| queue.check_copy(feed_id, &copy)).transpose()?;
        if taken < Some(acknowledged) {
            return Ok(None);
        }
        self.displace(self.queues.get(id).and_then(Queue::copy_writer), step);
        if let Some(earlier) = self.incoming_feeds.copies().get(&copy.owner).copied().filter(|earlier| *earlier != id) {
            self.promote(earlier, step);
        }
        self.incoming_feeds.set_copy(&copy.owner, Some(id));
        if let Some(it) = self.queues.change(id) {
            it.resume_copy(caller.channel, feed_id, copy.clone(), step);
        }
        self.sessions.set_feed_end(caller.channel, FeedEnd::Copies(id));
        Ok(taken)
    }

    fn copy_written_by(&self, key: ChannelKey) -> Option<QueueId> {
        if let Some(FeedEnd::Copies(id)) = self.sessions.feed_end(key) { Some(*id) } else { None }
    }

    pub(super) fn take_copy_event(
        &mut self,
        key: ChannelKey,
        added: Option<(Serial, &Offer)>,
        removed: &[Serial],
        step: &mut Step,
    ) {
        let copy = self.copy_written_by(key).and_then(|id| self.queues.get_mut(id));
        if copy.is_some_and(|queue| queue.take_copy_event(added, removed, step.now)) {
            step.send(key, Effect::Confirmed(1));
        }
    }

    pub(super) fn promote(&mut self, id: QueueId, step: &mut Step) {
        let Some(queue) = self.queues.get(id) else { return };
        let (Some(owner), writer) = (queue.copy_owner(), queue.copy_writer()) else { return };
        self.incoming_feeds.set_copy(owner, None);
        if let Some(queue) = self.queues.change(id) {
            queue.promote(step);
        }
        self.lock_out(writer, "the copy has been promoted", step);
    }
}
