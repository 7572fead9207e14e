//! Finding the consumers that have held a message for longer than their queue's consumer timeout.

use super::Sessions;
use crate::command::Settlement;
use crate::log::Outcome;
use crate::{ChannelKey, ConsumerId, LogTime, QueueId};
use std::collections::BTreeSet;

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
    pub fn find_late(&self, key: ChannelKey, id: QueueId, timeout: u64, now: LogTime) -> Option<Late> {
        let channel = self.channels.get(key)?;
        let epoch = *channel.epochs.get(&id)?;
        let pair = channel.pairs.get(&epoch)?;
        let held = || {
            pair.held
                .iter()
                .filter(|(_, held)| !held.no_ack)
                .map(|(number, held)| (*number, held, held.since.plus(timeout)))
        };
        if let Some((.., due)) = held().next().filter(|(.., due)| *due > now) {
            return Some(Late { next: Some(due), ..Late::default() });
        }
        let consumers: BTreeSet<_> =
            held().take_while(|(.., due)| *due <= now).filter_map(|(_, held, _)| held.consumer).collect();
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
