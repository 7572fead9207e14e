//! Acks, rejects and requeues.

use super::{VirtualHost, settings::Return};
use crate::ChannelKey;
use crate::LogTime;
use crate::log::{Outcome, Reason, Settlement};
use crate::machine::{Notice, Step};

impl VirtualHost {
    /// Settles what the channel holds under this epoch. Whatever else is named is dropped and counted.
    pub(super) fn settle(&mut self, key: ChannelKey, settlement: &Settlement, step: &mut Step) {
        let stale = settlement.numbers().count() as u64 - self.settle_held(key, settlement, step.now);
        if stale > 0 {
            self.count_stale(key, stale, step);
        }
    }

    fn settle_held(&mut self, key: ChannelKey, settlement: &Settlement, now: LogTime) -> u64 {
        let Some(channel) = self.channels.get_mut(key) else { return 0 };
        let Some(pair) = channel.pairs.get_mut(&settlement.epoch) else { return 0 };
        let id = pair.queue;
        if !channel.gated.is_empty() {
            self.ungated.push(key);
        }
        let settled = settlement.numbers().filter_map(|number| pair.held.remove(number));
        let mut settled = settled.inspect(|held| channel.prefetched -= u64::from(held.is_prefetched())).peekable();
        let Some(queue) = self.queues.get_mut(id) else {
            let count = settled.count() as u64;
            if pair.held.is_empty() {
                channel.pairs.remove(&settlement.epoch);
            }
            return count;
        };
        let (mut count, mut run) = (0, 0);
        while let Some(held) = settled.next() {
            (count, run) = (count + 1, run + 1);
            match settlement.outcome {
                Outcome::Ack => {
                    queue.counters.acked += 1;
                    queue.let_go(&held.item);
                }
                Outcome::Requeue => queue.requeue(held.item, Some((Return::Given, now)), &mut self.dead_letters),
                Outcome::Fail => queue.requeue(held.item, Some((Return::Failed, now)), &mut self.dead_letters),
                Outcome::Release => queue.release(held.item, now),
                Outcome::Discard => queue.discard(&held.item, Reason::Rejected, &mut self.dead_letters),
            }
            // A consumer is looked up once for each run of its deliveries.
            if settled.peek().is_none_or(|next| next.consumer != held.consumer) {
                let run = std::mem::take(&mut run);
                if let Some(consumer) = held.consumer {
                    queue.consumers.update((key, consumer), |consumer| consumer.settle(run));
                }
            }
        }
        queue.unacked -= count;
        queue.stir(id, &mut self.stirred);
        count
    }

    /// How many of the named deliveries the channel does not hold.
    pub(super) fn stale_in(&self, key: ChannelKey, settlement: &Settlement) -> u64 {
        let pair = self.channels.get(key).and_then(|channel| channel.pairs.get(&settlement.epoch));
        settlement.numbers().filter(|number| pair.is_none_or(|pair| pair.held.get(*number).is_none())).count() as u64
    }

    pub(super) fn count_stale(&mut self, key: ChannelKey, count: u64, step: &mut Step) {
        self.stale_settlements += count;
        step.effects.notify(key.node, Notice::StaleSettlement { count });
    }
}
