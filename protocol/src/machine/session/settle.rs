//! Acks, rejects and requeues, and finding the deliveries that have passed their consumer timeout.

use super::Sessions;
use crate::command::Settlement;
use crate::log::{Amendment, Outcome};
use crate::machine::dead_letters::DeadLetters;
use crate::machine::queue::{Offer, Queues};
use crate::machine::{Notice, Step};
use crate::message::MessageRef;
use crate::{ChannelKey, ConsumerId, Epoch, LogTime, QueueId};
use std::collections::BTreeSet;
use std::ops::Range;

/// So many deliveries are taken from their channel for one unit of work.
const SETTLED_PER_WORK: u64 = 4;

/// What has timed out of one channel's deliveries from one queue.
#[derive(Default)]
pub struct Late {
    pub consumers: BTreeSet<ConsumerId>,
    /// A settlement that returns all that those consumers hold, and any get that is late.
    pub settlement: Option<Settlement>,
    /// When the next of the other deliveries times out.
    pub next: Option<LogTime>,
}

impl Sessions {
    /// Settles what the channel holds under this epoch. Returns the numbers that it did not hold, if the epoch is live.
    pub fn settle(
        &mut self,
        (queues, dead_letters): (&mut Queues, &mut DeadLetters),
        key: ChannelKey,
        settlement: &Settlement,
        step: &mut Step,
    ) -> Option<Vec<Range<u64>>> {
        let channel = self.channels.get_mut(key)?;
        let pair = channel.pairs.get_mut(&settlement.epoch)?;
        if !channel.awaiting_room.is_empty() {
            self.with_room.push(key);
        }
        let (id, mut stale) = (pair.queue, Vec::new());
        let mut queue = queues.change(id);
        // A consumer is looked up once for each run of its deliveries.
        let mut by_consumer = Vec::<(_, u64)>::new();
        for numbers in settlement.ranges() {
            let run = pair.held.take_range(numbers.clone());
            step.cost += 2 + run.len() as u64 / SETTLED_PER_WORK;
            if (run.len() as u64) < numbers.end - numbers.start {
                stale.extend(gaps(numbers, run.keys().copied()));
            }
            for held in run.values() {
                channel.prefetched -= u64::from(held.is_prefetched());
                match by_consumer.last_mut() {
                    Some((consumer, count)) if *consumer == held.consumer => *count += 1,
                    _ => by_consumer.push((held.consumer, 1)),
                }
            }
            if let Some(queue) = &mut queue {
                queue.settle(run, Some(settlement.outcome), dead_letters, step);
            }
        }
        if let Some(queue) = queue {
            for (consumer, count) in by_consumer.into_iter().filter_map(|(consumer, count)| Some((consumer?, count))) {
                queue.update_consumer((key, consumer), |consumer| consumer.settle(count));
            }
        } else if pair.held.is_empty() {
            channel.pairs.remove(&settlement.epoch);
        }
        Some(stale)
    }

    /// The queue and the message of a delivery that the channel holds.
    pub fn held(&self, key: ChannelKey, epoch: Epoch, number: u64) -> Option<(QueueId, MessageRef)> {
        let pair = self.channels.get(key)?.pairs.get(&epoch)?;
        Some((pair.queue, pair.held.get(&number)?.item.message))
    }

    /// Replaces the message of a delivery, unless the channel no longer holds that.
    pub fn amend(&mut self, queues: &mut Queues, key: ChannelKey, amendment: &Amendment, step: &mut Step) {
        if let Some(pair) = self.channels.get_mut(key).and_then(|channel| channel.pairs.get_mut(&amendment.epoch))
            && let Some((held, queue)) = pair.held.get_mut(&amendment.number).zip(queues.change(pair.queue))
        {
            queue.amend(&mut held.item, &Offer::new(&amendment.publish, step), step);
        }
    }

    /// The numbers in the settlement that the channel does not hold.
    pub fn stale_in(&self, key: ChannelKey, settlement: &Settlement) -> Vec<Range<u64>> {
        let pair = self.channels.get(key).and_then(|channel| channel.pairs.get(&settlement.epoch));
        let stale = settlement.ranges().flat_map(|Range { start, end }| {
            let held = pair.into_iter().flat_map(move |pair| pair.held.iter_from(move |number| *number < start));
            gaps(start..end, held.map(|(number, _)| *number).take_while(move |number| *number < end))
        });
        stale.collect()
    }

    /// Counts and reports stale settlements, and returns whether there were any.
    pub fn count_stale(&mut self, key: ChannelKey, epoch: Epoch, numbers: Vec<Range<u64>>, step: &mut Step) -> bool {
        let count: u64 = numbers.iter().map(|run| run.end - run.start).sum();
        if count > 0 {
            self.stale_settlements += count;
            step.effects.notify(key.node, Notice::StaleSettlement { count, epoch, numbers });
        }
        count > 0
    }

    pub fn find_late(&self, key: ChannelKey, id: QueueId, timeout: u64, now: LogTime) -> Option<Late> {
        let channel = self.channels.get(key)?;
        let epoch = *channel.epochs.get(&id)?;
        let pair = channel.pairs.get(&epoch)?;
        let unacked = || pair.held.iter().filter(|(_, held)| !held.no_ack);
        let held = || unacked().map(|(number, held)| (*number, held, held.since.plus(timeout)));
        if let Some((.., due)) = held().next().filter(|(.., due)| *due > now) {
            return Some(Late { next: Some(due), ..Late::default() });
        }
        let late = held().take_while(|(.., due)| *due <= now);
        let consumers = BTreeSet::from_iter(late.filter_map(|(_, held, _)| held.consumer));
        let (mut runs, mut next) = (Vec::new(), None);
        for (number, held, due) in held() {
            match due <= now || held.consumer.is_some_and(|consumer| consumers.contains(&consumer)) {
                true => Settlement::add_to(&mut runs, number),
                false => next = next.or(Some(due)),
            }
        }
        let settlement = (!runs.is_empty()).then_some(Settlement { epoch, outcome: Outcome::Fail, runs });
        Some(Late { consumers, settlement, next })
    }
}

/// The parts of a range that lie between these of its numbers.
fn gaps(range: Range<u64>, numbers: impl Iterator<Item = u64>) -> impl Iterator<Item = Range<u64>> {
    let mut next = range.start;
    let all = numbers.chain([range.end]).map(move |end| std::mem::replace(&mut next, end.saturating_add(1))..end);
    all.filter(|gap| !gap.is_empty())
}
