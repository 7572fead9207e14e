//! Which of a queue's messages each selector of its consumers matches.
//!
//! A message is judged once for each selector: as it arrives, or by a scan if it was there first. The machine never sees
//! a stored body, so a consumer's node does the scan. A consumer takes its matches out of the middle of the queue, so
//! while there are any, every ready message is given its place and kept by it.

use super::{ConsumerKey, Item};
use crate::checkpoint::{ReadyRecord, SelectionRecord, chunks};
use crate::command::Selector;
use crate::machine::collections::{SharedMap, SharedSet};
use crate::message::MessageRef;
use crate::selector::{Condition, Fields};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

/// A priority level and a place in it, in the order of delivery.
pub type Position = (Reverse<u8>, u64);

#[derive(Clone, Debug, Default)]
pub struct Selections {
    all: BTreeMap<Arc<Selector>, Selection>,
    selectors: BTreeMap<ConsumerKey, Arc<Selector>>,
    /// How many selections wait for a scan.
    scans: usize,
    /// The ready messages that have taken their places during a scan, which may not have seen that.
    placed_in_scan: SharedMap<MessageRef, Position>,
}

#[derive(Clone, Debug)]
struct Selection {
    condition: Arc<Condition>,
    /// Those with this selector. There is at least one.
    consumers: BTreeSet<ConsumerKey>,
    /// The matching messages, ready or not.
    matches: SharedSet<MessageRef>,
    /// Where those are that are ready and have their places.
    ready: SharedSet<Position>,
    /// The scan that has yet to end. Until then nothing is delivered, since an older message may match.
    scan: Option<Scan>,
}

#[derive(Clone, Debug)]
struct Scan {
    /// The entries whose messages it judges. The last is the scan's number.
    entries: RangeInclusive<u64>,
    /// The consumer that has been asked to do it.
    by: Option<ConsumerKey>,
    /// Those of its messages that have left the queue, which it may not have seen.
    removed: SharedSet<MessageRef>,
}

impl Scan {
    fn of(entries: RangeInclusive<u64>) -> Self {
        Self { entries, by: None, removed: SharedSet::default() }
    }
}

fn position(item: &Item) -> Position {
    (Reverse(item.level), item.place)
}

impl Selections {
    /// The number of different selectors.
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn consumers(&self) -> usize {
        self.selectors.len()
    }

    pub fn has(&self, key: ConsumerKey) -> bool {
        self.selectors.contains_key(&key)
    }

    fn of(&self, key: ConsumerKey) -> Option<&Selection> {
        self.all.get(self.selectors.get(&key)?)
    }

    fn of_mut(&mut self, key: ConsumerKey) -> Option<&mut Selection> {
        self.all.get_mut(self.selectors.get(&key)?)
    }

    /// The entries whose messages the scan for this consumer's selector has to judge.
    pub fn scan_of(&self, key: ConsumerKey) -> Option<RangeInclusive<u64>> {
        Some(self.of(key)?.scan.as_ref()?.entries.clone())
    }

    /// Whether all wait for scans that end with this entry, and so will find what it brings.
    pub fn all_scan_after(&self, index: u64) -> bool {
        self.scans == self.all.len() && self.all.values().flat_map(|it| &it.scan).all(|it| *it.entries.end() == index)
    }

    pub fn have_matches(&self) -> bool {
        self.all.values().any(|selection| !selection.matches.is_empty())
    }

    /// The position of the consumer's next message.
    pub fn next_for(&self, key: ConsumerKey) -> Option<Position> {
        self.of(key)?.next()
    }

    pub fn with_next(&self) -> impl Iterator<Item = ConsumerKey> {
        self.all.values().filter(|selection| selection.next().is_some()).flat_map(|it| &it.consumers).copied()
    }

    /// Adds a consumer. The scan is needed only if no other has its selector.
    pub fn add(&mut self, key: ConsumerKey, condition: Condition, scan: Option<RangeInclusive<u64>>) {
        let known = self.all.get_key_value(&condition.source).map(|(selector, _)| selector.clone());
        let selector = known.unwrap_or_else(|| condition.source.clone().into());
        self.selectors.insert(key, selector.clone());
        let selection = self.all.entry(selector).or_insert_with(|| {
            let (consumers, matches, ready) = Default::default();
            self.scans += usize::from(scan.is_some());
            Selection { condition: condition.into(), consumers, matches, ready, scan: scan.map(Scan::of) }
        });
        selection.consumers.insert(key);
    }

    pub fn remove(&mut self, key: ConsumerKey) -> Option<()> {
        let selection = self.of_mut(key)?;
        selection.consumers.remove(&key);
        selection.scan.iter_mut().for_each(|scan| _ = scan.by.take_if(|by| *by == key));
        if selection.consumers.is_empty() {
            self.end_scan(key);
            self.all.remove(self.selectors.get(&key)?);
        }
        self.selectors.remove(&key).map(drop)
    }

    pub fn forget_matches(&mut self) {
        self.all.values_mut().for_each(|it| (it.matches, it.ready) = Default::default());
        self.placed_in_scan = SharedMap::default();
    }

    /// Has each selection wait for a scan of these entries, and of those that it waited for already.
    pub fn scan(&mut self, entries: RangeInclusive<u64>) {
        for selection in self.all.values_mut() {
            let first = selection.scan.as_ref().map_or(u64::MAX, |scan| *scan.entries.start());
            selection.scan = Some(Scan::of(first.min(*entries.start())..=*entries.end()));
        }
        self.scans = self.all.len();
    }

    /// Chooses a consumer for each scan that has none, and returns it with the scan's number.
    pub fn assign_scans(&mut self) -> impl Iterator<Item = (ConsumerKey, u64)> {
        self.all.values_mut().filter_map(|selection| {
            let scan = selection.scan.as_mut().filter(|scan| scan.by.is_none())?;
            Some((*scan.by.insert(*selection.consumers.first()?), *scan.entries.end()))
        })
    }

    /// Notes a match that a scan has found. `seen` is where the scan saw it, if it is still there.
    pub fn add_match(&mut self, key: ConsumerKey, message: MessageRef, seen: Option<Position>) {
        let position = self.placed_in_scan.get(&message).copied().or(seen);
        if let Some(selection) = self.of_mut(key)
            && selection.scan.as_ref().is_some_and(|scan| !scan.removed.contains_key(&message))
        {
            selection.matches.add(message);
            selection.ready.extend(position);
        }
    }

    pub fn end_scan(&mut self, key: ConsumerKey) {
        self.scans -= usize::from(self.of_mut(key).and_then(|selection| selection.scan.take()).is_some());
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
        for Selection { matches, scan, .. } in self.all.values_mut() {
            (!matches.is_empty()).then(|| matches.remove(&message));
            if let Some(scan) = scan.as_mut().filter(|scan| scan.entries.contains(&message.index)) {
                scan.removed.add(message);
            }
        }
    }

    /// Every position that is noted, for the audit.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        self.all.values().flat_map(|selection| selection.ready.keys()).chain(self.placed_in_scan.values()).copied()
    }

    pub fn save(&self, out: &mut dyn FnMut(ReadyRecord)) {
        let Self { all, placed_in_scan, selectors: _, scans: _ } = self;
        for Selection { condition, consumers, matches, ready, scan } in all.values() {
            let Some(&consumer) = consumers.first() else { continue };
            let mut out = |record| out(ReadyRecord::Selection { consumer, record });
            out(SelectionRecord::Open {
                selector: condition.source.clone(),
                others: consumers.iter().skip(1).copied().collect(),
            });
            if let Some(Scan { entries, by, removed }) = scan {
                out(SelectionRecord::Scan { entries: entries.clone().into_inner(), by: *by });
                chunks(removed.keys().copied()).map(SelectionRecord::RemovedInScan).for_each(&mut out);
            }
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
            SelectionRecord::Open { selector, others } => {
                for key in [key].into_iter().chain(others) {
                    self.add(key, Condition::parse(&selector).ok().filter(|_| !self.has(key))?, None);
                }
            }
            SelectionRecord::Scan { entries: (first, last), by } => {
                let earlier = self.of_mut(key)?.scan.replace(Scan { by, ..Scan::of(first..=last) });
                self.scans += usize::from(earlier.is_none());
            }
            SelectionRecord::RemovedInScan(messages) => self.of_mut(key)?.scan.as_mut()?.removed.extend(messages),
            SelectionRecord::Matches(messages) => self.of_mut(key)?.matches.extend(messages),
            SelectionRecord::Ready(positions) => {
                self.of_mut(key)?.ready.extend(positions.into_iter().map(|(level, place)| (Reverse(level), place)))
            }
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
