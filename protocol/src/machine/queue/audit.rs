//! Checks a queue's counters against the collections that they count.

use super::feed::Feed;
use super::held_back::HeldBack;
use super::{Item, Queue};
use crate::{ChannelKey, ConsumerId, LogTime};
use std::collections::BTreeMap;

/// What the channels hold of a queue.
#[derive(Default)]
pub struct Holdings {
    pub all: u64,
    pub grouped: u64,
    pub by_consumer: BTreeMap<(ChannelKey, ConsumerId), u64>,
}

/// What is counted, the counter, and what it should be.
type Check = (&'static str, u64, u64);

pub fn first_miscount(checks: impl IntoIterator<Item = Check>, owner: impl Fn() -> String) -> Result<(), String> {
    let wrong = checks.into_iter().find(|(_, counted, found)| counted != found);
    wrong.map_or(Ok(()), |(what, counted, found)| Err(format!("{} counts {counted} {what}, and has {found}", owner())))
}

fn count<T>(items: impl Iterator<Item = T>) -> u64 {
    items.count() as u64
}

fn sum(lengths: impl Iterator<Item = u32>) -> u64 {
    lengths.map(u64::from).sum()
}

impl Queue {
    pub fn checks(&self, holdings: &Holdings) -> Vec<Check> {
        let (ready, bytes) =
            self.ready.iter().fold((0, 0), |(all, bytes), it| (all + 1, bytes + u64::from(it.body_len)));

        let mut checks = vec![
            ("ready messages", self.ready.len(), ready),
            ("ready bytes", self.ready.bytes(), bytes),
            ("unacked messages", self.unacked, holdings.all + count(self.out_of_channels())),
            ("bytes of dead letters", self.undelivered.bytes, sum(self.undelivered.messages().map(|it| it.len))),
        ];
        // Most arrivals are not followed by a look at the queue, which is right only if they leave nothing due sooner.
        let needed = self.next_deadline(self.deadline.unwrap_or_default());
        let [set, needed] = [self.deadline, needed].map(|it| it.unwrap_or(LogTime::NEVER));
        checks.push(("ms as its deadline", set.0, set.min(needed).0));
        let of_feed = |key| {
            let reads = |feed: &&Feed| feed.reader.is_some_and(|it| (it.channel, it.consumer) == key);
            count(self.feeds.0.values().filter(reads).flat_map(Feed::taken))
        };
        // The channel may hold more, from an earlier consumer of this id. With fewer, room would never come back.
        checks.extend(self.consumers.unacked().map(|(key @ (channel, id), unacked)| {
            let held = holdings.by_consumer.get(&key).copied().unwrap_or(0) + of_feed((channel, Some(id)));
            ("messages that a consumer holds", unacked, unacked.min(held))
        }));
        checks.extend(self.feeds.0.values().map(|feed| {
            ("bytes in a feed's window", feed.outbox_cost, sum(feed.outbox.iter().map(|entry| entry.cost())))
        }));
        if let Some(selections) = &self.ready.selections {
            let found = selections.positions().filter_map(|position| self.ready.at(position));
            let selective = self.consumers.keys().filter(|key| selections.has(*key));
            checks.push(("places of matches", count(selections.positions()), count(found)));
            checks.push(("selectors", selections.consumers() as u64, count(selective)));
        }
        checks.extend(self.stream().into_iter().flat_map(|stream| stream.checks()));
        if let Some(copy) = &self.mirror_copy {
            checks.push(("copied bytes", copy.bytes, sum(copy.messages.iter().map(|copied| copied.1.body_len))));
        }
        if let Some(held_back @ HeldBack { groups, ids, .. }) = self.held_back.as_deref() {
            let (delayed, overdue) = (|| held_back.delayed.unordered(), || held_back.overdue.messages.unordered());
            let retrying = || held_back.retrying.unordered().map(|it| it.item);
            let is_grouped = |item: &Item| item.group.is_some();
            let in_play =
                count(self.ready.grouped()) + count(retrying().chain(self.out_of_channels()).filter(is_grouped));
            let waiting_bytes = sum(delayed().map(|it| it.body_len).chain(retrying().map(|it| it.body_len)));
            checks.extend([
                ("delayed messages", self.delayed(), count(delayed().chain(overdue())) + count(retrying())),
                ("delayed bytes", held_back.delayed_bytes, waiting_bytes),
                ("overdue bytes", held_back.overdue.bytes, sum(overdue().map(|it| it.body_len))),
                ("ordered groups", groups.count(), in_play + holdings.grouped),
                ("messages behind their groups", groups.len(), count(groups.iter())),
                ("bytes behind their groups", groups.bytes(), sum(groups.unordered().map(|it| it.body_len))),
                ("ids", ids.len(), ids.by_id.len()),
            ]);
        }
        checks
    }
}
