//! A stream: which records of the log hold its messages, at which offsets, and what it remembers of its clients.
//!
//! It has no state for a single message, and no reader's position. Readers go through its chunks on their own nodes.

mod reader_groups;
mod records;
mod retention;

pub use retention::{Retention, STREAM_ARGUMENTS};

use super::collections::{Chunks, SharedMap};
use super::step::Step;
use crate::checkpoint::{ReaderGroup, StreamTotals};
use crate::command::{Advance, Chunk, Compaction, StreamState};
use crate::limits::STREAM_NAMES_MAX;
use crate::log::{Append, Replaced, Rewrite};
use crate::message::{BLOCK_BYTES, MessageRef};
use crate::{Cause, Fault, Name, QueueId};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A chunk is loaded and rewritten whole, so one takes no further record past this size, with its sub-batches unpacked.
const CHUNK_BYTES_MAX: usize = BLOCK_BYTES as usize;

#[derive(Clone, Debug, Default)]
pub struct Stream {
    totals: StreamTotals,
    chunks: Chunks<Chunk, 256>,
    compaction: Compaction,
    offsets: SharedMap<Name, u64>,
    sequences: SharedMap<Name, u64>,
    groups: SharedMap<Name, ReaderGroup>,
}

impl Stream {
    pub fn totals(&self) -> &StreamTotals {
        &self.totals
    }

    pub fn compaction(&self) -> &Compaction {
        &self.compaction
    }

    /// The stream's offsets, with what it has under this name.
    pub fn state(&self, id: QueueId, name: &[u8]) -> StreamState {
        let StreamTotals { first, next, end, last_append, .. } = self.totals;
        let last_append = last_append.min(end.saturating_sub(1));
        let (stored_offset, sequence) = (self.offsets.get(name).copied(), self.sequences.get(name).copied());
        StreamState { id, first, next, last_append, end, stored_offset, sequence }
    }

    pub fn stored_offsets(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.offsets.iter().map(|(name, offset)| (name, *offset))
    }

    pub fn sequences(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.sequences.iter().map(|(name, id)| (name, *id))
    }

    /// The chunks from the first that has this offset or a later one.
    pub fn chunks_from(&self, offset: u64) -> impl Iterator<Item = &Chunk> {
        self.chunks.iter_from(self.chunks.seek(|chunk| chunk.end <= offset))
    }

    /// An offset before which every message is older than this time.
    pub fn offset_before(&self, time: u64) -> u64 {
        self.chunks.before(self.chunks.seek(|chunk| chunk.time < time)).map_or(self.totals.first, |chunk| chunk.first)
    }

    /// Appends the message in one record.
    #[inline]
    pub(super) fn push(&mut self, record: MessageRef, content: [&[u8]; 2], step: &Step) {
        for bytes in content {
            self.hash(bytes);
        }
        self.add(record, 1, (0, 0), step);
    }

    /// Appends the payloads that their producer has not sent before. Returns how many messages those hold.
    pub(super) fn append(&mut self, record: MessageRef, append: &Append, step: &Step) -> Result<u32, Fault> {
        let mut skipped = 0;
        if let Some(last) = append.ids().next_back() {
            let known = self.sequences.get(append.producer).copied();
            skipped = append.ids().take_while(|id| Some(*id) <= known).count();
            set(&mut self.sequences, append.producer, last.max(known.unwrap_or(0)), "named producers")?;
        }
        let duplicates = append.iter().take(skipped).fold(0u32, |sum, (it, _)| sum.saturating_add(it.count()));
        self.totals.duplicates += u64::from(duplicates);
        let messages = append.messages.saturating_sub(duplicates);
        if messages > 0 {
            self.hash(append.payloads);
            self.add(record, messages, (append.growth, skipped as u32), step);
        }
        Ok(messages)
    }

    #[inline]
    fn hash(&mut self, bytes: &[u8]) {
        self.totals.hash = xxh3_64_with_seed(bytes, self.totals.hash);
    }

    #[inline]
    fn add(&mut self, records: MessageRef, messages: u32, (growth, skipped): (u32, u32), step: &Step) {
        let totals = &mut self.totals;
        let (first, time) = (totals.next, totals.last_time.max(step.wall_millis()));
        let end = first.saturating_add(messages.into());
        if std::mem::replace(&mut totals.last_index, step.index) != step.index {
            totals.last_append = first;
        }
        (totals.next, totals.end, totals.last_time) = (end, end, time);
        totals.messages += u64::from(messages);
        totals.bytes += u64::from(records.len);
        let chunk = Chunk { records, first, end, messages, growth, skipped, time, appended: step.now.0 as i64 };
        let goes_on = |last: &Chunk| {
            (last.records.index, last.records.offset + last.records.len) == (records.index, records.offset)
                && (last.end, last.time, skipped) == (first, time, 0)
                && last.unpacked_bytes() + chunk.unpacked_bytes() <= CHUNK_BYTES_MAX
                && last.messages.checked_add(messages).is_some()
        };
        if self.chunks.last().is_some_and(goes_on)
            && let Some(last) = self.chunks.last_mut()
        {
            last.records.len += records.len;
            (last.end, last.messages, last.growth) = (end, last.messages + messages, last.growth + growth);
        } else {
            self.chunks.push(chunk);
        }
    }

    /// Puts rewritten messages in the place of the chunks that they came from, or a backup's at the end.
    pub(super) fn rewrite(&mut self, id: QueueId, record: MessageRef, Rewrite { head, items }: &Rewrite, step: &Step) {
        self.hash(items);
        let chunk = head.chunk(record);
        match &head.replaces {
            Some(old) if (old.stream, old.revision) == (id, self.totals.revision) => self.replace(old, chunk),
            Some(_) => {}
            None => {
                let age = step.wall_millis().saturating_sub(head.last_time);
                self.put_at_end(Chunk { appended: (step.now.0 as i64).saturating_sub_unsigned(age), ..chunk });
                self.totals.last_time = self.totals.last_time.max(head.last_time);
            }
        }
    }

    /// Replaces chunks, unless retention has dropped the first of them.
    fn replace(&mut self, Replaced { offsets: old, next_revision, .. }: &Replaced, chunk: Chunk) {
        let [from, to] = [old.start, old.end].map(|offset| self.chunks.seek(|chunk| chunk.first < offset));
        let (Some(first), Some(&last)) = (self.chunks.at(from), self.chunks.before(to)) else { return };
        let are_still_there = !old.is_empty() && (first.first..last.end) == *old;
        let keeps_to_their_offsets = old.start <= chunk.first && chunk.first < chunk.end && chunk.end <= old.end;
        if !are_still_there || chunk.messages > 0 && !keeps_to_their_offsets {
            return;
        }
        self.totals.revision = *next_revision;
        self.chunks.cut(from, to).iter().for_each(|old| self.count_out(old));
        self.insert(Chunk { appended: last.appended, ..chunk });
    }

    /// Adds a chunk that has its offsets. They move up if the stream has passed them.
    pub(super) fn put_at_end(&mut self, chunk: Chunk) {
        let first = chunk.first.max(self.totals.next);
        let end = first.saturating_add(chunk.end.saturating_sub(chunk.first));
        if first < end {
            (self.totals.next, self.totals.last_append) = (end, first);
            self.insert(Chunk { first, end, ..chunk });
        }
    }

    fn insert(&mut self, chunk: Chunk) {
        if chunk.messages > 0 {
            self.chunks.insert_at(self.chunks.seek(|it| it.first < chunk.first), chunk);
            self.totals.messages += u64::from(chunk.messages);
            self.totals.bytes += u64::from(chunk.records.len);
        }
        self.note_bounds();
    }

    fn count_out(&mut self, chunk: &Chunk) {
        self.totals.messages -= u64::from(chunk.messages);
        self.totals.bytes -= u64::from(chunk.records.len);
    }

    fn note_bounds(&mut self) {
        self.totals.first = self.chunks.first().map_or(self.totals.next, |chunk| chunk.first);
        self.totals.end = self.chunks.last().map_or(self.totals.next, |chunk| chunk.end);
    }

    pub(super) fn end_compaction(&mut self, compaction: Compaction) {
        self.compaction = compaction;
    }

    pub(super) fn store_offset(&mut self, name: &Name, offset: Option<u64>) -> Result<(), Fault> {
        match offset {
            Some(offset) => set(&mut self.offsets, name, offset, "stored offsets"),
            None => {
                self.offsets.remove(name);
                Ok(())
            }
        }
    }

    /// Fails if the acks of a reader of this name could not move its stored offset.
    pub(super) fn check_resumable(&self, name: &Name) -> Result<(), Fault> {
        match self.offsets.get(name) {
            Some(offset) if *offset >= self.totals.next => Err(Cause::PreconditionFailed
                .because(format!("the offset {offset} that is stored under '{name}' is past the stream's end"))),
            _ => check_room(&self.offsets, name, "stored offsets"),
        }
    }

    /// Moves a stored offset on, unless that would pass over messages whose acks were not stored.
    pub(super) fn advance(&mut self, Advance { name, after, offset, .. }: Advance) {
        let stored = self.offsets.get(&name).copied();
        if after <= stored && stored < Some(offset) {
            self.offsets.insert(name, offset);
        }
    }

    pub(super) fn restore_names(&mut self, next: u64, offsets: Vec<(Name, u64)>, sequences: Vec<(Name, u64)>) {
        self.totals.next = self.totals.next.max(next);
        self.note_bounds();
        for (name, offset) in offsets {
            self.offsets.insert(name, offset);
        }
        for (name, id) in sequences {
            self.sequences.insert(name, id);
        }
    }

    /// Drops the chunks that a repair has not found, and returns how many messages they had.
    pub(super) fn drop_lost(&mut self, is_lost: impl Fn(MessageRef) -> bool) -> u64 {
        let (before, all) = (self.totals.messages, self.chunks.clone());
        all.iter().filter(|chunk| is_lost(chunk.records)).for_each(|chunk| self.count_out(chunk));
        self.chunks.retain(|chunk| !is_lost(chunk.records));
        self.note_bounds();
        before - self.totals.messages
    }
}

fn check_room(names: &SharedMap<Name, u64>, name: &[u8], what: &str) -> Result<(), Fault> {
    match names.len() < STREAM_NAMES_MAX || names.contains_key(name) {
        true => Ok(()),
        false => Err(Cause::PreconditionFailed.because(format!("a stream has at most {STREAM_NAMES_MAX} {what}"))),
    }
}

fn set(names: &mut SharedMap<Name, u64>, name: &[u8], number: u64, what: &str) -> Result<(), Fault> {
    check_room(names, name, what).map(|()| _ = names.insert(name.into(), number))
}
