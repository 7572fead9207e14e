//! Which of a queue's messages each consumer with a selector wants.
//!
//! A message is judged once for each such consumer: as it arrives, or by a scan if it was there first. The machine never
//! sees a stored body, so the consumer's node does the scan. A consumer takes its matches out of the middle of the
//! queue, so while there are any, every ready message is given its place and kept by it.

use super::{ConsumerKey, Item};
use crate::checkpoint::{ReadyRecord, SelectionRecord, chunks};
use crate::machine::collections::{SharedMap, SharedSet};
use crate::message::MessageRef;
use crate::selector::{Condition, Fields};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A priority level and a place in it, in the order of delivery.
pub type Position = (Reverse<u8>, u64);

#[derive(Clone, Debug, Default)]
pub struct Selections {
    all: BTreeMap<ConsumerKey, Selection>,
    /// How many of them wait for a scan.
    scans: usize,
    /// The ready messages that have taken their places during a scan, which may not have seen that.
    placed_in_scan: SharedMap<MessageRef, Position>,
}

#[derive(Clone, Debug)]
struct Selection {
    condition: Arc<Condition>,
    /// The matching messages, ready or not.
    matches: SharedSet<MessageRef>,
    /// Where those are that are ready and have their places.
    ready: SharedSet<Position>,
    /// The scan that has yet to end. Until then nothing is delivered, since an older message may match.
    scan: Option<u64>,
}

fn position(item: &Item) -> Position {
    (Reverse(item.level), item.place)
}

impl Selections {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn has(&self, key: ConsumerKey) -> bool {
        self.all.contains_key(&key)
    }

    pub fn scan_of(&self, key: ConsumerKey) -> Option<u64> {
        self.all.get(&key)?.scan
    }

    /// Whether all have been asked to scan by this entry, so that their scans will find what it brings.
    pub fn all_scan_after(&self, index: u64) -> bool {
        self.scans == self.all.len() && self.all.values().all(|selection| selection.scan == Some(index))
    }

    pub fn have_matches(&self) -> bool {
        self.all.values().any(|selection| !selection.matches.is_empty())
    }

    /// The position of the consumer's next message.
    pub fn next_for(&self, key: ConsumerKey) -> Option<Position> {
        self.all.get(&key)?.next()
    }

    pub fn with_next(&self) -> impl Iterator<Item = ConsumerKey> {
        self.all.iter().filter(|(_, selection)| selection.next().is_some()).map(|(key, _)| *key)
    }

    pub fn add(&mut self, key: ConsumerKey, condition: Arc<Condition>, scan: Option<u64>) {
        let (matches, ready) = Default::default();
        self.scans += usize::from(scan.is_some());
        self.all.insert(key, Selection { condition, matches, ready, scan });
    }

    pub fn remove(&mut self, key: ConsumerKey) {
        self.end_scan(key);
        self.all.remove(&key);
    }

    /// Forgets all matches, and returns the consumers, each of which now waits for this scan.
    pub fn start_over(&mut self, scan: u64) -> impl Iterator<Item = ConsumerKey> {
        for selection in self.all.values_mut() {
            (selection.matches, selection.ready, selection.scan) = (Default::default(), Default::default(), Some(scan));
        }
        (self.scans, self.placed_in_scan) = (self.all.len(), Default::default());
        self.all.keys().copied()
    }

    /// Notes a match that a scan has found. `seen` is where the scan saw it, if it is still there.
    pub fn add_match(&mut self, key: ConsumerKey, message: MessageRef, seen: Option<Position>) {
        if let Some(selection) = self.all.get_mut(&key) {
            selection.matches.add(message);
            selection.ready.extend(self.placed_in_scan.get(&message).copied().or(seen));
        }
    }

    pub fn end_scan(&mut self, key: ConsumerKey) {
        self.scans -= usize::from(self.all.get_mut(&key).and_then(|selection| selection.scan.take()).is_some());
        if self.scans == 0 {
            self.placed_in_scan = SharedMap::default();
        }
    }

    /// Judges a message that has arrived. Returns false if `work` passed `work_max` before all had judged it.
    pub fn judge(&mut self, message: MessageRef, fields: &Fields, work: &mut u64, work_max: u64) -> bool {
        self.all.values_mut().all(|selection| {
            if selection.condition.matches(fields, work) {
                selection.matches.add(message);
            }
            *work <= work_max
        })
    }

    /// Notes that a message is ready in its place.
    pub fn note_placed(&mut self, item: &Item) {
        if self.scans > 0 {
            self.placed_in_scan.insert(item.message, position(item));
        }
        for selection in self.all.values_mut().filter(|selection| selection.matches.contains_key(&item.message)) {
            selection.ready.add(position(item));
        }
    }

    /// Notes that a message is no longer ready.
    pub fn note_taken(&mut self, item: &Item) {
        self.placed_in_scan.remove(&item.message);
        for selection in self.all.values_mut().filter(|selection| !selection.ready.is_empty()) {
            selection.ready.remove(&position(item));
        }
    }

    /// Notes that a message has left the queue for good.
    pub fn note_removal(&mut self, message: MessageRef) {
        for selection in self.all.values_mut().filter(|selection| !selection.matches.is_empty()) {
            selection.matches.remove(&message);
        }
    }

    /// Every position that is noted, for the audit.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        self.all.values().flat_map(|selection| selection.ready.keys()).chain(self.placed_in_scan.values()).copied()
    }

    pub fn save(&self, out: &mut dyn FnMut(ReadyRecord)) {
        let Self { all, placed_in_scan, scans: _ } = self;
        for (&consumer, Selection { condition, matches, ready, scan }) in all {
            let mut out = |record| out(ReadyRecord::Selection { consumer, record });
            out(SelectionRecord::Open { selector: condition.source.clone(), scan: *scan });
            chunks(matches.keys().copied()).map(SelectionRecord::Matches).for_each(&mut out);
            chunks(ready.keys().map(|(Reverse(level), place)| (*level, *place)))
                .map(SelectionRecord::Ready)
                .for_each(out);
        }
        let placed = placed_in_scan.iter().map(|(message, (Reverse(level), place))| (*message, *level, *place));
        chunks(placed).map(ReadyRecord::PlacedInScan).for_each(out);
    }

    /// Returns `None` if the record does not fit those before it.
    pub fn restore(&mut self, key: ConsumerKey, record: SelectionRecord) -> Option<()> {
        match record {
            SelectionRecord::Open { selector, scan } if !self.has(key) => {
                self.add(key, Condition::parse(&selector).ok()?.into(), scan)
            }
            SelectionRecord::Open { .. } => return None,
            SelectionRecord::Matches(messages) => self.all.get_mut(&key)?.matches.extend(messages),
            SelectionRecord::Ready(positions) => self
                .all
                .get_mut(&key)?
                .ready
                .extend(positions.into_iter().map(|(level, place)| (Reverse(level), place))),
        }
        Some(())
    }

    pub fn restore_placed(&mut self, messages: Vec<(MessageRef, u8, u64)>) {
        for (message, level, place) in messages {
            self.placed_in_scan.insert(message, (Reverse(level), place));
        }
    }
}

impl Selection {
    fn next(&self) -> Option<Position> {
        self.ready.keys().next().copied().filter(|_| self.scan.is_none())
    }
}
