//! Checking counters against the collections that they count. Replicas that miscount alike still have equal digests.

use super::{VirtualHost, feed::Feed, lane::Item, queue::Queue};
use crate::{ChannelKey, ConsumerId, QueueId};
use std::collections::BTreeMap;

/// What the channels hold of a queue.
#[derive(Default)]
struct Holdings {
    all: u64,
    grouped: u64,
    by_consumer: BTreeMap<(ChannelKey, ConsumerId), u64>,
}

/// What is counted, the counter, and what it should be.
type Check = (&'static str, u64, u64);

fn first_miscount(checks: impl IntoIterator<Item = Check>, owner: impl Fn() -> String) -> Result<(), String> {
    match checks.into_iter().find(|(_, counted, found)| counted != found) {
        Some((what, counted, found)) => Err(format!("{} counts {counted} {what}, and has {found}", owner())),
        None => Ok(()),
    }
}

fn count<T>(items: impl Iterator<Item = T>) -> u64 {
    items.count() as u64
}

fn sum(lengths: impl Iterator<Item = u32>) -> u64 {
    lengths.map(u64::from).sum()
}

impl VirtualHost {
    /// Names the first counter that is wrong. It looks at every message.
    pub fn audit(&self) -> Result<(), String> {
        let mut holdings = BTreeMap::<QueueId, Holdings>::new();
        for (&key, channel) in self.channels.0.iter() {
            let mut prefetched = 0;
            for pair in channel.pairs.values() {
                let of_queue = holdings.entry(pair.queue).or_default();
                for held in pair.held.values() {
                    prefetched += u64::from(held.is_prefetched());
                    of_queue.all += 1;
                    of_queue.grouped += u64::from(held.item.group.is_some());
                    held.consumer.into_iter().for_each(|id| *of_queue.by_consumer.entry((key, id)).or_default() += 1);
                }
            }
            first_miscount([("prefetched messages", channel.prefetched, prefetched)], || {
                format!("channel {}", key.id)
            })?;
        }
        for (id, queue) in self.queues.0.iter() {
            first_miscount(queue.checks(&holdings.remove(id).unwrap_or_default()), || {
                format!("queue '{}'", queue.name)
            })?;
        }
        let queues = || self.queues.0.values();
        let inbound = queues().map(|it| it.bindings.len()).chain(self.exchanges.values().map(|it| it.inbound.len()));
        let checks = [
            ("queue names", self.queue_ids.len(), queues().count()),
            ("exclusive queues", self.exclusive_queues.len(), queues().filter(|it| it.owner.is_some()).count()),
            ("deadlines", self.deadlines.len(), queues().filter(|it| it.deadline.is_some()).count()),
            ("bindings", inbound.sum(), self.exchanges.values().map(|it| it.bindings().count()).sum()),
        ];
        first_miscount(checks.map(|(what, counted, found)| (what, counted as u64, found as u64)), || "it".into())
    }
}

impl Queue {
    fn checks(&self, holdings: &Holdings) -> Vec<Check> {
        let (ready, bytes) =
            self.ready.iter().fold((0, 0), |(all, bytes), it| (all + 1, bytes + u64::from(it.body_len)));
        let unchannelled = || self.feeds.taken().chain(self.settling.items().map(|(_, item)| item));
        let mut checks = vec![
            ("ready messages", self.ready.len(), ready),
            ("ready bytes", self.ready.bytes(), bytes),
            ("unacked messages", self.unacked, holdings.all + count(unchannelled())),
            ("bytes of dead letters", self.undelivered.bytes, sum(self.undelivered.messages().map(|it| it.len))),
        ];
        let of_feed = |key| {
            let reads = |feed: &&Feed| feed.reader.is_some_and(|it| (it.channel, it.consumer) == key);
            count(self.feeds.0.values().filter(reads).flat_map(Feed::taken))
        };
        // It may hold more, from an earlier consumer of its id. With fewer, it would never get its room back.
        checks.extend(self.consumers.unacked().map(|(key @ (channel, id), unacked)| {
            let held = holdings.by_consumer.get(&key).copied().unwrap_or(0) + of_feed((channel, Some(id)));
            ("messages that a consumer holds", unacked, unacked.min(held))
        }));
        checks.extend(self.feeds.0.values().map(|feed| {
            ("bytes in a link's window", feed.outbox_cost, sum(feed.outbox.iter().map(|entry| entry.cost())))
        }));
        checks.extend(self.standby.iter().map(|standby| {
            ("copied bytes", standby.bytes, sum(standby.messages.iter().map(|copied| copied.1.body_len)))
        }));
        if let Some(sidings) = &self.sidings {
            let (delayed, overdue) = (|| sidings.delayed.unordered(), || sidings.overdue.messages.unordered());
            let retrying = || sidings.retrying.unordered().map(|it| it.item);
            let is_grouped = |item: &Item| item.group.is_some();
            let in_play = count(self.ready.grouped()) + count(retrying().chain(unchannelled()).filter(is_grouped));
            let waiting_bytes = sum(delayed().map(|it| it.body_len).chain(retrying().map(|it| it.body_len)));
            checks.extend([
                ("delayed messages", self.delayed(), count(delayed().chain(overdue())) + count(retrying())),
                ("delayed bytes", sidings.delayed_bytes, waiting_bytes),
                ("overdue bytes", sidings.overdue.bytes, sum(overdue().map(|it| it.body_len))),
                ("ordered groups", sidings.groups.count(), in_play + holdings.grouped),
                ("messages behind their groups", sidings.groups.len(), count(sidings.groups.iter())),
                (
                    "bytes behind their groups",
                    sidings.groups.bytes(),
                    sum(sidings.groups.unordered().map(|it| it.body_len)),
                ),
                ("ids", sidings.ids.len(), sidings.ids.by_id_len()),
            ]);
        }
        checks
    }
}
