//! What follows from a change to a queue, or from the passing of time: deliveries first, and then what has to go.

use super::{VirtualHost, channel::LinkEnd};
use crate::machine::{Effect, Step};
use crate::{ChannelKey, LogTime, QueueId};

/// Of waking a queue. Those for which there is no work keep their deadlines, and so their turn for the next tick.
const WAKING_WORK: u32 = 8;
const WOKEN_IN_VERSION_1: usize = 2000;

impl VirtualHost {
    /// When an entry is next needed, even if no client makes one.
    pub fn next_deadline(&self) -> Option<LogTime> {
        let of_queues = self.deadlines.first().map(|((time, _), ())| *time);
        [of_queues, self.postponed.next_due(), self.renewal.as_ref().map(|_| LogTime(0))].into_iter().flatten().min()
    }

    /// Stirs the queues whose time has come.
    pub(in crate::machine) fn wake(&mut self, step: &mut Step) {
        let woken_max = (step.work_left() / WAKING_WORK) as usize;
        self.go_on_renewing(step);
        self.park_the_due(step);
        let woken_max = if step.is_bounded { self.stirred.len() + woken_max } else { WOKEN_IN_VERSION_1 };
        while self.deadlines.first().is_some_and(|((time, _), ())| *time <= step.now)
            && self.stirred.len() < woken_max
            && let Some(((_, id), ())) = self.deadlines.pop_first()
        {
            if let Some(queue) = self.queues.get_mut(id) {
                queue.deadline = None;
                queue.stir(id, &mut self.stirred);
            }
        }
    }

    /// Delivers what can be delivered and drops what has to go, as far as the step's work and deliveries last.
    pub(in crate::machine) fn dispatch(&mut self, step: &mut Step) {
        let mut is_first_turn = true;
        while !self.ungated.is_empty() || !self.stirred.is_empty() {
            for channel in std::mem::take(&mut self.ungated) {
                self.share_room(channel, step);
            }
            for id in std::mem::take(&mut self.stirred) {
                if is_first_turn {
                    step.begin_turn();
                }
                self.tend(id, step);
            }
            is_first_turn = false;
        }
    }

    /// Gives the room under a channel's shared limit to its consumers in turn, so that no queue starves another.
    fn share_room(&mut self, key: ChannelKey, step: &mut Step) {
        while let Some(channel) = self.channels.get_mut(key).filter(|channel| channel.shared_room() > 0)
            && let Some(consumer) = channel.gated.pop_front()
        {
            if let Some(&id) = channel.consumers.get(&consumer)
                && let Some(queue) = self.queues.get_mut(id)
            {
                queue.consumers.update((key, consumer), |consumer| consumer.is_gated = false);
                queue.stir(id, &mut self.stirred);
                self.deliver(id, step);
            }
        }
    }

    pub(super) fn tend(&mut self, id: QueueId, step: &mut Step) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        queue.is_stirred = false;
        queue.go_on_settling(&mut self.dead_letters, step);
        queue.note_draining(step.now);
        if queue.unused_until() <= step.now {
            self.remove_queue(id, step);
            return;
        }
        queue.tend_sidings(step);
        if !queue.feeds.0.is_empty() {
            queue.end_abandoned_feeds(queue.consumers.len() > 0, step.now, &mut self.dead_letters);
        }
        if queue.settings.consumer_timeout.is_some() && queue.next_timeout <= step.now {
            self.time_out(id, step);
        }
        self.deliver(id, step);
        let Some(queue) = self.queues.get_mut(id) else { return };
        queue.note_draining(step.now);
        queue.shed(&mut self.dead_letters, step);
        queue.retry_undelivered(step.now, &mut self.dead_letters);
        if queue.admit_overdue(step) {
            queue.stir(id, &mut self.stirred);
        }
        queue.fates.announce(&queue.name, step);
        queue.feeds.report(id, step);
        let deadline = queue.next_deadline(step.now);
        if deadline != queue.deadline {
            if let Some(time) = std::mem::replace(&mut queue.deadline, deadline) {
                self.deadlines.remove(&(time, id));
            }
            self.deadlines.extend(deadline.map(|time| (time, id)));
        }
    }

    fn deliver(&mut self, id: QueueId, step: &mut Step) {
        let Some(queue) = self.queues.get_mut(id).filter(|queue| queue.consumers.is_waiting() && !queue.is_settling())
        else {
            return;
        };
        let (mut consumers, source, now) = (std::mem::take(&mut queue.consumers), queue.source(id), step.now);
        let mut is_dry = queue.ready.len() == 0;
        while !is_dry && consumers.is_waiting() && step.deliveries_left > 0 {
            let before = queue.counters.delivered;
            consumers.take_turn(|(key, consumer_id), consumer, is_alone| {
                let channel = self.channels.get_or_default(key);
                let (no_ack, turn) = (consumer.no_ack, if is_alone { step.deliveries_left } else { 1 });
                if let Some(LinkEnd::Reads(_, name)) = channel.link_end.as_ref().filter(|_| !queue.feeds.0.is_empty())
                    && let Some(feed) = queue.feeds.0.get(name)
                    && feed.reader.is_some_and(|reader| (reader.channel, reader.consumer) == (key, Some(consumer_id)))
                {
                    let sent = feed.last_number();
                    is_dry = queue.fill_feed(name, consumer, turn, &mut self.dead_letters, step);
                    return queue.feeds.0.get(name).into_iter().for_each(|feed| feed.send_after(sent, id, step));
                }
                let room = if no_ack { usize::MAX } else { channel.shared_room() };
                if room == 0 {
                    consumer.is_gated = true;
                    return channel.gated.push_back(consumer_id);
                }
                let items = std::iter::from_fn(|| {
                    let item = consumer.has_room().then(|| queue.pop(&mut self.dead_letters, step))?;
                    is_dry = item.is_none() || queue.ready.len() == 0;
                    item.inspect(|item| consumer.take(item.message.cost()))
                });
                match channel.check_out(source, (Some(consumer_id), no_ack), now, items.take(turn.min(room))) {
                    Some(checkout) if checkout.messages.is_empty() => {}
                    Some(checkout) => {
                        queue.note_checkout(checkout.messages.len() as u64, now);
                        step.send(key, Effect::Delivered(consumer_id, checkout));
                    }
                    None => consumer.is_gated = true,
                }
            });
            step.delivered(queue.counters.delivered - before);
        }
        queue.consumers = consumers;
    }
}
