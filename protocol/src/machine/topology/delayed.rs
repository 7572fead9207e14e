//! Messages that wait in an `x-delayed-message` exchange. A due one is parked, and routed like a dead letter.

use super::Topology;
use crate::checkpoint::{Detail, HostRecord, chunks};
use crate::log::Serial;
use crate::machine::Step;
use crate::machine::collections::{Keyed, Timed, Timetable};
use crate::machine::dead_letters::DeadLetters;
use crate::message::{MessageRef, Reason};
use crate::{LogTime, Name};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug)]
pub(super) struct Waiting(LogTime, MessageRef);

/// The delayed messages by exchange. No timetable is empty.
#[derive(Clone, Debug, Default)]
pub struct Delayed(pub(super) BTreeMap<Name, Timetable<Waiting>>);

impl Keyed for Waiting {
    type Key = (LogTime, Serial);

    fn key(&self) -> Self::Key {
        (self.0, self.1.into())
    }
}

impl Timed for Waiting {
    fn message(&self) -> MessageRef {
        self.1
    }
}

impl Delayed {
    pub fn add(&mut self, exchange: &[u8], due: LogTime, message: MessageRef) {
        self.0.entry(exchange.into()).or_default().insert(Waiting(due, message));
    }

    pub fn len(&self) -> u64 {
        self.0.values().map(Timetable::len).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, LogTime, MessageRef)> + Send {
        self.0.iter().flat_map(|(name, all)| all.unordered().map(move |&Waiting(due, message)| (name, due, message)))
    }

    pub fn save(&self, detail: Detail, out: &mut dyn FnMut(HostRecord)) {
        for (exchange, waiting) in &self.0 {
            if detail == Detail::TopologySummary {
                out(HostRecord::DelayedCount { exchange: exchange.clone(), count: waiting.len() });
            } else {
                let all = chunks(waiting.iter().map(|&Waiting(due, message)| (due, message)));
                all.for_each(|messages| out(HostRecord::Delayed { exchange: exchange.clone(), messages }));
            }
        }
    }

    pub fn restore_count(&mut self, exchange: Name, count: u64) {
        self.0.insert(exchange, Timetable::counted(count));
    }
}

impl Topology {
    /// Returns whether the exchange is there to keep the message.
    pub fn delay(&mut self, exchange: &[u8], due: LogTime, message: MessageRef) -> bool {
        self.exchanges.contains_key(exchange).then(|| self.delayed.add(exchange, due, message)).is_some()
    }

    /// When an entry is next needed, for a delayed message or to go on with a change of policy.
    pub fn next_deadline(&self) -> Option<LogTime> {
        let next_due = || self.delayed.0.values().filter_map(Timetable::first).map(|Waiting(due, _)| *due).min();
        self.is_changing_policy().then_some(LogTime(0)).or_else(next_due)
    }

    pub fn delayed(&self) -> &Delayed {
        &self.delayed
    }

    /// Drops the delayed messages that `keep` refuses, for a repair.
    pub fn retain_delayed(&mut self, mut keep: impl FnMut(&Name, MessageRef) -> bool) {
        self.delayed.0.retain(|name, waiting| {
            waiting.extract(|Waiting(_, message)| !keep(name, *message));
            waiting.len() > 0
        });
    }

    /// How many messages wait in the exchange.
    pub fn delayed_in(&self, exchange: &[u8]) -> u64 {
        self.delayed.0.get(exchange).map_or(0, Timetable::len)
    }

    pub fn park_due(&mut self, dead_letters: &mut DeadLetters, step: &mut Step) {
        let parked_max = dead_letters.len_max(step);
        self.delayed.0.retain(|exchange, waiting| {
            while step.has_work()
                && dead_letters.len() < parked_max
                && let Some(Waiting(_, message)) = waiting.pop_first_if(|Waiting(due, _)| *due <= step.now)
            {
                dead_letters.park((&Name::default(), Reason::Due, exchange, None), message);
                step.spend();
            }
            waiting.len() > 0
        });
    }
}
