//! The last retained message of each topic.
//!
//! They are kept in the order of their levels, so a search passes over all that a filter rules out, as it would in a trie.

use crate::checkpoint::{HostRecord, RetainedMessage, chunks};
use crate::limits::RETAINED_MAX;
use crate::machine::Step;
use crate::machine::collections::{SharedMap, SharedSet};
use crate::machine::queue::Offer;
use crate::message::{Message, MessageRef, Property, Value};
use crate::topic::{RETAIN_HEADER, TOPIC_EXCHANGE, is_topic, levels, matches, topic_of};
use crate::{Cause, Fault, LogTime, Name};

/// How many topics one search looks at, and the work of each.
const PAGE_LEN: usize = 1024;
const VISIT_COST: u64 = 8;

#[derive(Clone, Debug, Default)]
pub struct Retained {
    by_path: SharedMap<Name, RetainedMessage>,
    expiries: SharedSet<(LogTime, Name)>,
    bytes: u64,
}

/// Swaps `/` with the zero byte, which no topic has, so that a level sorts before all longer ones. It undoes itself.
fn path_of(topic: &[u8]) -> Name {
    let swap = |byte: &u8| match byte {
        b'/' => 0,
        0 => b'/',
        other => *other,
    };
    Vec::from_iter(topic.iter().map(swap))[..].into()
}

/// The path under which the message asks to be retained.
#[inline]
fn wanted_path(message: &Message, version: u32) -> Option<Name> {
    let asks = message.exchange == TOPIC_EXCHANGE.as_bytes()
        && message.has_any([Property::Headers])
        && message.parsed_properties().headers().get(RETAIN_HEADER).and_then(Value::as_bool) == Some(true);
    (asks && version >= 2).then(|| topic_of(message.routing_key)).filter(|it| is_topic(it)).map(|it| path_of(&it))
}

/// The lowest path after this one that the pattern may match, if there is one.
fn next_candidate(pattern: &[u8], path: &[u8]) -> Option<Vec<u8>> {
    let joined = |end: usize, rest: &[u8]| Some([path.get(..end)?, rest].concat());
    let (mut wanted, mut start) = (levels(pattern), 0usize);
    for level in path.split(|byte| *byte == 0) {
        match wanted.next() {
            Some(b"#") => break,
            Some(wanted) if wanted == b"+" || wanted == level => start += level.len() + 1,
            Some(wanted) if level < wanted => return joined(start, wanted),
            // Nothing more under the level above can match.
            _ => return joined(start.checked_sub(1)?, &[1]),
        }
    }
    Some([path, &[0]].concat())
}

impl Retained {
    pub fn count(&self) -> usize {
        self.by_path.len()
    }

    /// The total size of the bodies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Each topic with its message.
    pub fn iter(&self) -> impl Iterator<Item = (Name, &RetainedMessage)> {
        self.by_path.iter().map(|(path, retained)| (path_of(path), retained))
    }

    pub(in crate::machine) fn messages(&self) -> impl Iterator<Item = &RetainedMessage> {
        self.by_path.values()
    }

    /// Fails if the message would be retained as one too many.
    #[inline]
    pub(in crate::machine) fn check_room(&self, message: &Message, step: &Step) -> Result<(), Fault> {
        let is_full = self.count() >= RETAINED_MAX && !message.body.is_empty();
        match is_full && wanted_path(message, step.version).is_some_and(|path| !self.by_path.contains_key(&path)) {
            true => Err(Cause::PreconditionFailed.because(format!("at most {RETAINED_MAX} topics can be retained"))),
            false => Ok(()),
        }
    }

    /// Retains the message if it asks for that. One with no body only removes its topic's.
    #[inline]
    pub(in crate::machine) fn offer(&mut self, Offer { arrival, content, .. }: &Offer, step: &mut Step) {
        let Some(path) = wanted_path(content, step.version) else { return };
        step.cost += VISIT_COST;
        self.remove(&path);
        if arrival.body_len > 0 && self.count() < RETAINED_MAX {
            let (message, body_len, expires) = (arrival.message, arrival.body_len, step.now.plus(arrival.ttl));
            self.insert(path, RetainedMessage { message, body_len, expires });
        }
    }

    fn insert(&mut self, path: Name, retained: RetainedMessage) {
        self.bytes += u64::from(retained.body_len);
        self.expiries.extend((retained.expires != LogTime::NEVER).then(|| (retained.expires, path.clone())));
        self.by_path.insert(path, retained);
    }

    fn remove(&mut self, path: &Name) {
        if let Some(old) = self.by_path.remove(path) {
            self.bytes -= u64::from(old.body_len);
            self.expiries.remove(&(old.expires, path.clone()));
        }
    }

    /// Returns a page of the messages that match, and where the search goes on unless it has ended.
    pub(in crate::machine) fn search(
        &self,
        pattern: &[u8],
        from: &[u8],
        cost: &mut u64,
    ) -> (Vec<RetainedMessage>, Option<Name>) {
        let (mut found, mut from) = (Vec::new(), from.to_vec());
        for _ in 0..PAGE_LEN {
            *cost += VISIT_COST;
            let Some((path, retained)) = self.by_path.iter_from(|path| **path < *from).next() else {
                return (found, None);
            };
            found.extend(matches(pattern, &path_of(path)).then_some(*retained));
            let Some(next) = next_candidate(pattern, path) else { return (found, None) };
            from = next;
        }
        (found, Some(from[..].into()))
    }

    pub(in crate::machine) fn next_expiry(&self) -> Option<LogTime> {
        self.expiries.keys().next().map(|(time, _)| *time)
    }

    pub(in crate::machine) fn expire(&mut self, step: &mut Step) {
        while self.next_expiry().is_some_and(|time| time <= step.now)
            && step.spend()
            && let Some(((_, path), ())) = self.expiries.pop_first()
        {
            self.remove(&path);
        }
    }

    /// Drops the messages that a repair has not found, and returns their number.
    pub(in crate::machine) fn drop_lost(&mut self, is_lost: impl Fn(MessageRef) -> bool) -> u64 {
        let (before, all) = (self.count(), self.by_path.clone());
        for (path, _) in all.iter().filter(|(_, retained)| is_lost(retained.message)) {
            self.remove(path);
        }
        (before - self.count()) as u64
    }

    pub(in crate::machine) fn save(&self, out: &mut dyn FnMut(HostRecord)) {
        chunks(self.iter().map(|(topic, retained)| (topic, *retained))).map(HostRecord::Retained).for_each(out);
    }

    pub(in crate::machine) fn restore(&mut self, messages: Vec<(Name, RetainedMessage)>) {
        for (topic, retained) in messages {
            self.remove(&path_of(&topic));
            self.insert(path_of(&topic), retained);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topic::is_filter;

    fn holding(topics: impl Iterator<Item = Name>) -> Retained {
        let mut retained = Retained::default();
        let message = |index| MessageRef { index, offset: 0, len: 1 };
        let numbered =
            |(topic, index)| (topic, RetainedMessage { message: message(index), body_len: 1, expires: LogTime::NEVER });
        retained.restore(topics.zip(0..).map(numbered).collect());
        retained
    }

    /// Returns the indexes of all that is found, and what that cost.
    fn search_all(retained: &Retained, pattern: &[u8]) -> (Vec<u64>, u64) {
        let (mut indexes, mut cost, mut from) = (Vec::new(), 0, Some(Name::default()));
        while let Some(start) = from {
            let found;
            (found, from) = retained.search(pattern, &start, &mut cost);
            indexes.extend(found.iter().map(|it| it.message.index));
        }
        (indexes, cost)
    }

    #[test]
    fn a_search_finds_each_topic_that_matches_once() {
        let mut random = fastrand::Rng::with_seed(6);
        let mut draw = |words: &[&str]| {
            Name::from(Vec::from_iter((0..random.usize(1..5)).map(|_| words[random.usize(..words.len())])).join("/"))
        };
        let retained = holding((0..200).map(|_| draw(&["a", "a-", "a\x01", "b", "", "$s"])).filter(|it| is_topic(it)));
        for pattern in (0..500).map(|_| draw(&["a", "a-", "b", "", "$s", "+", "+", "#"])).filter(|it| is_filter(it)) {
            let expected =
                retained.iter().filter(|(topic, _)| matches(&pattern, topic)).map(|(_, it)| it.message.index);
            assert_eq!(search_all(&retained, &pattern).0, Vec::from_iter(expected), "{pattern}");
        }
    }

    #[test]
    fn a_search_passes_over_what_its_literal_levels_rule_out_and_goes_on_in_pages() {
        let retained = holding((0..5000).map(|number| format!("site{}/device{number}/state", number % 2).into()));
        let (found, cost) = search_all(&retained, b"+/device7/+");
        assert!(found == [7] && cost < 10 * VISIT_COST, "{found:?} {cost}");
        assert_eq!(search_all(&retained, b"site0/#").0.len(), 2500);
    }
}
