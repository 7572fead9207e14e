//! Taking messages back from a consumer that has held one for too long.

use super::{VirtualHost, queue::Queue};
use crate::log::{Outcome, Settlement};
use crate::machine::{Effect, Step};
use crate::{ChannelKey, LogTime, QueueId};
use std::collections::BTreeSet;

impl Queue {
    pub fn note_checkout(&mut self, count: u64, now: LogTime) {
        self.unacked += count;
        self.counters.delivered += count;
        if let Some(timeout) = self.settings.consumer_timeout {
            self.next_timeout = self.next_timeout.min(now.plus(timeout));
        }
    }
}

impl VirtualHost {
    pub(super) fn time_out(&mut self, id: QueueId, step: &mut Step) {
        let Some((queue, timeout)) = self.queues.get(id).and_then(|it| Some((it, it.settings.consumer_timeout?)))
        else {
            return;
        };
        let channels: Vec<_> = queue.channels.iter().copied().collect();
        let next = channels.into_iter().filter_map(|key| self.time_out_channel(key, id, timeout, step)).min();
        if let Some(queue) = self.queues.get_mut(id) {
            // Looking costs a visit to every channel, so it is not done at every millisecond at which something falls due.
            queue.next_timeout = next.map_or(LogTime::NEVER, |next| next.max(step.now.plus(1000.min(timeout / 10))));
        }
    }

    /// Ends the consumers that are late, and returns all that they hold, and any late get. Gives the next time to look.
    fn time_out_channel(&mut self, key: ChannelKey, id: QueueId, timeout: u64, step: &mut Step) -> Option<LogTime> {
        let channel = self.channels.get(key)?;
        let epoch = *channel.epochs.get(&id)?;
        let pair = channel.pairs.get(&epoch)?;
        let held = || {
            pair.held
                .iter()
                .filter(|(_, held)| !held.no_ack)
                .map(|(number, held)| (*number, held, held.since.plus(timeout)))
        };
        if let Some((.., due)) = held().next().filter(|(.., due)| *due > step.now) {
            return Some(due);
        }
        let late: BTreeSet<_> =
            held().take_while(|(.., due)| *due <= step.now).filter_map(|(_, held, _)| held.consumer).collect();
        let (mut runs, mut next) = (Vec::new(), None);
        for (number, held, due) in held() {
            match due <= step.now || held.consumer.is_some_and(|consumer| late.contains(&consumer)) {
                true => Settlement::add_to(&mut runs, number),
                false => next = next.or(Some(due)),
            }
        }
        if !runs.is_empty() {
            self.settle(key, &Settlement { epoch, outcome: Outcome::Fail, runs }, step);
        }
        for consumer in late {
            step.send(key, Effect::TimedOut(consumer, timeout));
            self.cancel(key, consumer, step);
        }
        next
    }
}
