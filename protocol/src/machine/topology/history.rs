//! The messages that `x-recent-history` exchanges keep, and give to each queue that is bound later.
//!
//! A replay goes the way of a dead letter, so that the queue gets a copy of its own in the log. Publishes to such
//! exchanges wait until it is done, which keeps the history ahead of them.

use super::exchange::HISTORY_LENGTH;
use super::{Route, Topology};
use crate::Name;
use crate::checkpoint::{HostRecord, chunks};
use crate::machine::Step;
use crate::machine::collections::Chunks;
use crate::machine::dead_letters::DeadLetters;
use crate::message::{Message, MessageRef, Reason, Value};
use std::collections::BTreeMap;

const LENGTH_DEFAULT: u64 = 20;
const NO_STORE_HEADER: &str = "x-recent-history-no-store";

#[derive(Clone, Debug, Default)]
pub(super) struct Histories {
    /// Each exchange's messages, the oldest first.
    pub all: BTreeMap<Name, Chunks<MessageRef, 256>>,
    /// The id of the last dead letter that was a replay.
    pub replayed_through: u64,
}

impl Histories {
    pub fn save(&self, out: &mut dyn FnMut(HostRecord)) {
        for (exchange, messages) in &self.all {
            chunks(messages.iter().copied())
                .for_each(|messages| out(HostRecord::History { exchange: exchange.clone(), messages }));
        }
        if self.replayed_through > 0 {
            out(HostRecord::ReplayedThrough(self.replayed_through));
        }
    }
}

impl Topology {
    /// Adds a message to the history of each such exchange on its route.
    #[inline]
    pub fn add_to_histories(&mut self, route: &Route, content: &Message, message: MessageRef) {
        for name in &route.histories {
            if content.parsed_properties().headers().get(NO_STORE_HEADER).and_then(Value::as_bool) == Some(true) {
                return;
            }
            let length = self.exchange_definition(name).and_then(|it| it.arguments.get(HISTORY_LENGTH)?.as_integer());
            let history = self.histories.all.entry(name.clone()).or_default();
            history.push(message);
            if history.len() > length.map_or(LENGTH_DEFAULT, |length| length as u64) {
                history.pop_first();
            }
        }
    }

    pub fn replay(&mut self, exchange: &Name, queue: &Name, dead_letters: &mut DeadLetters, step: &mut Step) {
        let Some(history) = self.histories.all.get(exchange) else { return };
        history.iter().for_each(|message| dead_letters.park((queue, Reason::Due, exchange, None), *message));
        step.cost += history.len();
        self.histories.replayed_through = dead_letters.last_parked().unwrap_or(0);
    }

    #[inline]
    pub fn is_replaying(&self, dead_letters: &DeadLetters) -> bool {
        self.histories.replayed_through > dead_letters.last_moved() && dead_letters.len() > 0
    }

    pub fn has_history(&self, exchange: &Name) -> bool {
        self.histories.all.contains_key(exchange)
    }

    pub fn messages_in_histories(&self) -> impl Iterator<Item = MessageRef> {
        self.histories.all.values().flat_map(|history| history.iter().copied())
    }

    /// Drops the messages that `keep` refuses, for a repair.
    pub fn retain_histories(&mut self, keep: impl Fn(MessageRef) -> bool) {
        self.histories.all.values_mut().for_each(|history| history.retain(|message| keep(*message)));
        self.histories.all.retain(|_, history| !history.is_empty());
    }
}
