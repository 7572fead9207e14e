//! Committed entries in memory, so that a consumer that keeps up and a follower that keeps up cost no reads.

use crate::shared::settings::Settings;
use lockstep_protocol::log::Entry;
use lockstep_protocol::message::Span;
use lockstep_storage::Bodies;
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};

const RECENT_BYTES_MAX: usize = 24 << 20;
const LOADED_BYTES_MAX: usize = 12 << 20;

pub(crate) struct Cache {
    recent_bytes_max: usize,
    loaded_bytes_max: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The end of the committed log, without gaps.
    recent: VecDeque<Entry>,
    recent_bytes: usize,
    /// The blocks of older entries that were read for a delivery, and the order in which they were.
    loaded: BTreeMap<Span, Bodies>,
    load_order: VecDeque<Span>,
    loaded_bytes: usize,
    is_in_use: bool,
}

impl Cache {
    pub fn new(settings: &Settings) -> Self {
        Self {
            recent_bytes_max: settings.scaled(RECENT_BYTES_MAX),
            loaded_bytes_max: settings.scaled(LOADED_BYTES_MAX),
            state: Mutex::default(),
        }
    }

    pub fn extend(&self, entries: impl Iterator<Item = Entry>) {
        let state = &mut *self.state.lock();
        state.is_in_use = true;
        for entry in entries {
            state.recent_bytes += entry.weight();
            state.recent.push_back(entry);
        }
        while state.recent_bytes > self.recent_bytes_max && state.recent.len() > 1 {
            state.recent_bytes -= state.recent.pop_front().map_or(0, |entry| entry.weight());
        }
    }

    /// Entries from `first` to at most `last`, until they reach `bytes_max`. There are none if `first` is not here.
    pub fn entries(&self, first: u64, last: u64, bytes_max: usize) -> Vec<Entry> {
        run_of(&self.state.lock().recent, first, last, bytes_max).cloned().collect()
    }

    pub fn bodies(&self, span @ Span { index, .. }: Span) -> Option<Bodies> {
        let mut state = self.state.lock();
        state.is_in_use = true;
        let recent = run_of(&state.recent, index, index, 1).next().map(Bodies::of_entry);
        recent.or_else(|| {
            let earlier = state.loaded.range(..=Span { last_block: u32::MAX, ..span }).rev();
            let of_entry = earlier.take_while(|(loaded, _)| loaded.index == index);
            of_entry.map(|(_, bodies)| bodies).find(|it| it.covers(span)).cloned()
        })
    }

    pub fn keep_loaded(&self, bodies: Bodies) {
        let (state, span) = (&mut *self.state.lock(), bodies.span());
        state.is_in_use = true;
        if state.loaded.contains_key(&span) {
            return;
        }
        let weight = bodies.weight();
        state.loaded_bytes += weight;
        state.loaded.insert(span, bodies);
        state.load_order.push_back(span);
        // An entry that is larger than the cache would otherwise be read again for each of its messages.
        while state.loaded_bytes > self.loaded_bytes_max.max(2 * weight)
            && let Some(oldest) = state.load_order.pop_front()
        {
            state.loaded_bytes -= state.loaded.remove(&oldest).map_or(0, |bodies| bodies.weight());
        }
    }

    /// Frees the memory if nothing has been used since the last call.
    pub fn clear_if_idle(&self) {
        let mut state = self.state.lock();
        if !std::mem::take(&mut state.is_in_use) {
            *state = State::default();
        }
    }
}

/// Returns the entries from `first` to at most `last`, until they reach `bytes_max`. `entries` must have no gaps.
pub(crate) fn run_of(
    entries: &VecDeque<Entry>,
    first: u64,
    last: u64,
    bytes_max: usize,
) -> impl Iterator<Item = &Entry> {
    let skipped = entries.front().and_then(|front| first.checked_sub(front.index));
    let start = skipped.map_or(entries.len(), |skipped| entries.len().min(skipped as usize));
    let mut bytes = 0;
    entries.range(start..).take_while(move |entry| {
        let has_room = bytes < bytes_max;
        bytes += entry.weight();
        has_room && entry.index <= last
    })
}
