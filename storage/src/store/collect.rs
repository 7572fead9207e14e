//! Freeing space: dead segments are unlinked, and the live messages of sparse ones are copied forward.

use super::Store;
use crate::bodies::{sorted, thin_entries};
use crate::manifest::{Manifest, Part};
use crate::pace::Pace;
use crate::{Checkpoint, Error, Result};
use lockstep_protocol::Position;
use lockstep_protocol::log::Entry;
use lockstep_protocol::machine::Machine;
use lockstep_protocol::message::MessageRef;
use std::collections::{BTreeMap, BTreeSet};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A part is sparse when less than one in this many bytes is live. That bounds the disk at this multiple of live data.
const SPARSE_RATIO: u64 = 4;

/// Roughly what a message takes in a part beside its own bytes.
const MESSAGE_OVERHEAD: u64 = 16;

/// How many segments' worth of log is kept for a follower, beyond the size of the snapshot that it would need instead.
const SEGMENTS_KEPT_MAX: u64 = 8;

#[derive(Clone, Debug, Default)]
pub struct Collected {
    /// The entry after this is the first that Raft can still read.
    pub log_start: Position,
    /// Collecting again later, even from the same checkpoint, would free more.
    pub unfinished: bool,
    /// The parts that were sparse. Most empty themselves, so one is copied only when it is found sparse twice.
    sparse: BTreeSet<u64>,
    /// The live bytes of each file as of this checkpoint, kept because counting them takes a pass over every message.
    counted: Option<(Checkpoint, BTreeMap<u64, u64>)>,
}

impl Collected {
    fn live_bytes(&self, manifest: &Manifest, base: Checkpoint) -> Option<Vec<u64>> {
        let (_, counted) = self.counted.as_ref().filter(|(checkpoint, _)| *checkpoint == base)?;
        let of_part =
            |part: &Part| counted.get(&part.file).copied().or((part.first > base.info.position.index).then_some(0));
        manifest.parts.iter().map(of_part).collect()
    }
}

impl Store {
    /// Makes `base` the checkpoint to recover from, and drops what `state`, its content, does not need.
    /// Entries after `keep_after` stay whole, for a follower that is catching up.
    pub fn collect(&self, base: Checkpoint, state: &Machine, keep_after: u64, last: &Collected) -> Result<Collected> {
        self.operate(|| {
            let manifest = self.manifest();
            let live = last.live_bytes(&manifest, base).unwrap_or_else(|| count_live_bytes(&manifest, state));
            let counted = Some((base, manifest.parts.iter().map(|part| part.file).zip(live.clone()).collect()));
            let keep_after = keep_after.max(self.oldest_worth_keeping(&manifest, live.iter().sum()));
            let mut collected = Collected { log_start: manifest.log_start, counted, ..Collected::default() };
            let (mut dropped, mut made) = (Vec::new(), Vec::new());
            // A copy that does not fit would be begun again and again, and free nothing.
            let free = self.disk.space(&self.directory).map_or(0, |space| space.free);
            let mut copy_budget = self.segment_bytes.min(self.segment_bytes / 32 + free / 2);
            let mut run: Vec<(Part, u64)> = Vec::new();
            let mut runs = Vec::new();

            for (part, live) in manifest.parts.iter().copied().zip(live) {
                if part.last > base.info.position.index {
                    break;
                }
                let is_sparse = live * SPARSE_RATIO < part.bytes;
                let is_small = part.bytes < self.segment_bytes / 64;
                let is_needed = !part.thin && part.last > keep_after;
                if is_sparse {
                    collected.sparse.insert(part.file);
                }
                if live == 0 && !is_needed {
                    dropped.push(part);
                } else if !is_needed
                    && (is_small || is_sparse && last.sparse.contains(&part.file))
                    && live < copy_budget
                {
                    copy_budget -= live;
                    run.push((part, live));
                } else {
                    collected.unfinished |= is_sparse || live == 0;
                    runs.push(std::mem::take(&mut run));
                }
            }
            runs.push(run);

            // A small part is merged with its neighbours, but not rewritten for its own sake.
            for run in runs {
                if run.len() > 1 || run.iter().any(|(part, _)| last.sparse.contains(&part.file)) {
                    match self.thin_out(state, run[0].0.first, run[run.len() - 1].0.last) {
                        // On a full disk, what can be freed without a copy must still be freed.
                        Err(error @ Error::Io { .. }) => {
                            tracing::warn!("{error}");
                            collected.unfinished = true;
                            continue;
                        }
                        part => made.push(part?),
                    }
                    dropped.extend(run.iter().map(|(part, _)| *part));
                } else {
                    collected.unfinished |= run.iter().any(|(part, _)| collected.sparse.contains(&part.file));
                }
            }

            let tail = self.writer.lock().tail.clone();
            if let Some(index) = dropped.iter().map(|part| part.last).max()
                && index > manifest.log_start.index
            {
                let term = tail.term_at(index).expect("the terms reach back to the start of the log");
                collected.log_start = Position { term, index };
            }
            let is_repaired = tail.last() >= tail.floor;
            if manifest.base != Some(base) || !dropped.is_empty() {
                let dead = self.replace_manifest(|manifest| {
                    manifest.base = Some(base);
                    manifest.log_start = collected.log_start;
                    manifest.parts.retain(|part| !dropped.contains(part));
                    manifest.parts.extend(made);
                    manifest.parts.sort_by_key(|part| part.first);
                    manifest.set_aside.retain(|_| !is_repaired);
                })?;
                self.remove_gently(dead);
            }
            collected.unfinished |= !self.close_sealed(&collected);
            Ok(collected)
        })
    }

    fn oldest_worth_keeping(&self, manifest: &Manifest, live_bytes: u64) -> u64 {
        let mut bytes = 0;
        let is_too_far_back = |part: &&Part| {
            bytes += part.bytes;
            bytes > SEGMENTS_KEPT_MAX * self.segment_bytes + live_bytes
        };
        manifest.parts.iter().rev().find(is_too_far_back).map_or(0, |part| part.last)
    }

    /// Writes the live messages of `first..=last` into a new part.
    fn thin_out(&self, state: &Machine, first: u64, last: u64) -> Result<Part> {
        let references = sorted(state.live_messages().filter(|live| (first..=last).contains(&live.index)));
        let lost = || Error::damaged(&self.directory, format!("a message in entries {first} to {last} is missing"));
        let messages = self.read_messages(&references)?.ok_or_else(lost)?;
        let part = self.write_thin(&references.into_iter().zip(messages).collect::<Vec<_>>(), self.pace())?;
        Ok(Part { first, last, ..part })
    }

    /// Writes messages, sorted by reference and at least one, into a new part that is not yet in the manifest.
    pub(crate) fn write_thin(&self, messages: &[(MessageRef, bytes::Bytes)], mut pace: Pace) -> Result<Part> {
        let entries = thin_entries(messages);
        let bytes = messages.iter().map(|(reference, _)| u64::from(reference.len) + MESSAGE_OVERHEAD).sum();
        let (first, last) = (entries[0].index, entries[entries.len() - 1].index);
        let part = Part { file: self.new_file(), first, last, thin: true, bytes };
        let written = self.create_segment(&part).and_then(|segment| {
            let (mut bytes, step_bytes) = (0, pace.step_bytes);
            let ends_step = |entry: &Entry| {
                bytes = bytes % step_bytes + entry.weight() as u64;
                bytes >= step_bytes
            };
            for step in entries.split_inclusive(ends_step) {
                segment.commit(step, None)?;
                pace.rest();
            }
            segment.close()
        });
        written.map(|()| part).inspect_err(|_| self.remove([part.name()]))
    }

    /// Closes the sealed segments that look set to stay. Returns whether all of them freed their spare space.
    fn close_sealed(&self, collected: &Collected) -> bool {
        let (manifest, mut are_closed) = (self.manifest(), true);
        let stays = |part: &&Part| part.last <= manifest.base_index() && !collected.sparse.contains(&part.file);
        for part in manifest.parts.iter().filter(stays) {
            let Some(segment) = self.segments.lock().writable.get(&part.file).cloned() else { continue };
            match segment.close() {
                Ok(()) => drop(self.segments.lock().writable.remove(&part.file)),
                Err(error) => {
                    tracing::warn!("{error}");
                    are_closed = false;
                }
            }
        }
        are_closed
    }
}

/// Returns the live bytes of each part: zero exactly when none are live, and otherwise an estimate.
fn count_live_bytes(manifest: &Manifest, state: &Machine) -> Vec<u64> {
    let mut live = vec![0; manifest.parts.len()];
    // A message in many queues must count once. A bit for its hash costs far less than sorting them all.
    let mut seen = vec![0u64; state.live_messages().count() / 4 + 128];
    let mut last = None;
    for message in state.live_messages() {
        // Neighbours in an entry get neighbouring bits, which spares the processor's cache.
        let window = (message.index, message.offset >> 12);
        let (_, position, start) = last.filter(|(known, _, _)| *known == window).unwrap_or_else(|| {
            let start = xxh3_64_with_seed(&window.1.to_le_bytes(), window.0) as usize % (64 * seen.len() - 4096);
            (window, manifest.position_of(message.index), start)
        });
        last = Some((window, position, start));
        let Some(position) = position else { continue };
        let place = start + message.offset as usize % 4096;
        let (word, bit) = (place / 64, 1 << (place % 64));
        if seen[word] & bit == 0 || live[position] == 0 {
            live[position] += u64::from(message.len) + MESSAGE_OVERHEAD;
        }
        seen[word] |= bit;
    }
    live
}
