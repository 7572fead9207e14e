//! Messages that wait in an `x-delayed-message` exchange. When one is due it is parked, to be routed as a dead letter is.

use super::roster::{Listed, Roster};
use super::{VirtualHost, sidings::take_first};
use crate::log::{Death, MessageRef, Reason, Serial};
use crate::machine::Step;
use crate::{LogTime, Name};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
struct Waiting(LogTime, MessageRef);

/// By exchange. None is empty.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Postponed(BTreeMap<Name, Roster<Waiting>>);

impl Listed for Waiting {
    type Key = (LogTime, Serial);

    fn key(&self) -> Self::Key {
        (self.0, self.1.into())
    }
}

impl Postponed {
    pub fn add(&mut self, exchange: &[u8], due: LogTime, message: MessageRef) {
        match self.0.get_mut(exchange) {
            Some(waiting) => _ = waiting.insert(Waiting(due, message)),
            None => _ = self.0.insert(exchange.into(), Roster::from_iter([Waiting(due, message)])),
        }
    }

    pub fn forget(&mut self, exchange: &Name) {
        self.0.remove(exchange);
    }

    pub fn len(&self) -> u64 {
        self.0.values().map(Roster::len).sum()
    }

    pub fn next_due(&self) -> Option<LogTime> {
        self.0.values().filter_map(Roster::first).map(|Waiting(due, _)| *due).min()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, LogTime, MessageRef)> + Send {
        self.0
            .iter()
            .flat_map(|(name, waiting)| waiting.iter().map(move |Waiting(due, message)| (name, *due, *message)))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Name, MessageRef) -> bool) {
        self.0.retain(|name, waiting| {
            waiting.extract(|Waiting(_, message)| !keep(name, *message));
            waiting.len() > 0
        });
    }

    pub fn hollow(&mut self) {
        self.0.values_mut().for_each(Roster::hollow);
    }
}

impl VirtualHost {
    /// How many messages wait in the exchange.
    pub fn delayed_in(&self, exchange: &[u8]) -> u64 {
        self.postponed.0.get(exchange).map_or(0, Roster::len)
    }

    pub(super) fn park_the_due(&mut self, step: &mut Step) {
        self.postponed.0.retain(|exchange, waiting| {
            while step.has_work()
                && let Some(Waiting(_, message)) = take_first(waiting, |Waiting(due, _)| *due <= step.now)
            {
                let death = Death {
                    queue: Name::default(),
                    reason: Reason::Due,
                    exchange: exchange.clone(),
                    routing_key: None,
                };
                self.dead_letters.park(death, message);
                step.spend();
            }
            waiting.len() > 0
        });
    }
}
