//! Reading entries and messages back.

use super::Store;
use crate::manifest::Part;
use crate::segment::Segment;
use crate::{Bodies, Error, Result};
use bytes::Bytes;
use lockstep_protocol::Digest;
use lockstep_protocol::log::Entry;
use lockstep_protocol::message::{MessageRef, Span};
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::sync::Arc;
use xxhash_rust::xxh3::Xxh3;

const READABLE_SEGMENTS_MAX: usize = 16;

impl Store {
    /// Returns synced entries from the start of `indexes`: at least one and about `bytes_max`, or none if collected.
    pub fn entries(&self, indexes: RangeInclusive<u64>, bytes_max: usize) -> Result<Vec<Entry>> {
        let first = *indexes.start();
        let read = |part: &Part, segment: &Segment| match part.thin {
            true => Ok(Vec::new()),
            false => whole_entries(segment, first..=part.last.min(*indexes.end()), bytes_max),
        };
        self.operate(|| match self.read_journaled(indexes.clone(), bytes_max) {
            Some(entries) => Ok(entries),
            None => Ok(self.in_part_with(first, read)?.unwrap_or_default()),
        })
    }

    /// Returns `None` unless the first of the entries is in the journal. One leaves it only once a segment has it.
    fn read_journaled(&self, indexes: RangeInclusive<u64>, bytes_max: usize) -> Option<Vec<Entry>> {
        let (journaled, mut bytes) = (self.journaled.read(), 0);
        let start = journaled.binary_search_by_key(indexes.start(), |entry| entry.index).ok()?;
        let fits = |entry: &&Entry| {
            let has_room = bytes < bytes_max;
            bytes += entry.weight();
            has_room && indexes.contains(&entry.index)
        };
        Some(journaled[start..].iter().take_while(fits).cloned().collect())
    }

    /// Returns the messages in these blocks of a synced entry, and perhaps more, unless all have been collected.
    pub fn bodies(&self, span: Span) -> Result<Option<Bodies>> {
        self.operate(|| self.read_bodies(span))
    }

    /// Returns the messages, or `None` if one has been collected. Sorted references read each entry once.
    pub fn messages(&self, references: &[MessageRef]) -> Result<Option<Vec<Bytes>>> {
        self.operate(|| self.read_messages(references))
    }

    pub(super) fn read_messages(&self, references: &[MessageRef]) -> Result<Option<Vec<Bytes>>> {
        // Each is copied, so that a small message does not keep a large entry in memory.
        let mut messages = Vec::with_capacity(references.len());
        let keep = |message: Bytes| messages.push(Bytes::copy_from_slice(&message));
        Ok(for_each_message(references, |span| self.read_bodies(span), keep)?.then_some(messages))
    }

    /// Returns the error for a needed message that cannot be read. The next opening verifies everything.
    pub fn report_lost(&self, MessageRef { index, offset, .. }: MessageRef) -> Error {
        let lost = Error::damaged(&self.directory, format!("the message at byte {offset} of entry {index} is missing"));
        self.operate(|| Err::<Infallible, _>(lost)).unwrap_err()
    }

    /// Whether a read has found damage, or has failed in a segment that is being written, which redb then refuses to use.
    pub fn needs_reopening_after(&self, error: &Error) -> bool {
        match error {
            Error::Io { path, .. } => self.segments.lock().writable.values().any(|segment| segment.path() == path),
            _ => matches!(error, Error::Damaged { .. }),
        }
    }

    /// Returns the digest of the messages, or `None` if one has been collected.
    pub fn digest(&self, references: &[MessageRef]) -> Result<Option<Digest>> {
        self.operate(|| digest_of(references, |span| self.read_bodies(span)))
    }

    fn read_bodies(&self, span: Span) -> Result<Option<Bodies>> {
        if let Some(entries) = self.read_journaled(span.index..=span.index, 1) {
            return Ok(entries.first().map(Bodies::of_entry));
        }
        let read = |part: &Part, segment: &Segment| match segment.bodies(span)? {
            None if !part.thin => Err(missing(segment, span.index)),
            bodies => Ok(bodies),
        };
        Ok(self.in_part_with(span.index, read)?.flatten())
    }

    fn in_part_with<T>(&self, index: u64, read: impl Fn(&Part, &Segment) -> Result<T>) -> Result<Option<T>> {
        loop {
            let Some(part) = self.manifest().part_with(index) else { return Ok(None) };
            match read(&part, &self.segment(&part)) {
                // The part was collected during the read.
                Err(_) if self.manifest().part_with(index).is_none_or(|now| now.file != part.file) => {}
                result => return result.map(Some),
            }
        }
    }

    fn segment(&self, part: &Part) -> Arc<Segment> {
        let mut segments = self.segments.lock();
        if let Some(segment) = segments.writable.get(&part.file) {
            return segment.clone();
        }
        let known = segments.readable.iter().position(|(file, _)| *file == part.file);
        // In a thin part a missing entry is normal, so only redb's checksums can show that one was lost.
        let open =
            || (part.file, Arc::new(Segment::existing(self.disk.clone(), self.directory.join(part.name()), part.thin)));
        let (file, segment) = known.and_then(|position| segments.readable.remove(position)).unwrap_or_else(open);
        segments.readable.push_back((file, segment.clone()));
        if segments.readable.len() > READABLE_SEGMENTS_MAX {
            segments.readable.pop_front();
        }
        segment
    }
}

pub(super) fn whole_entries(segment: &Segment, indexes: RangeInclusive<u64>, bytes_max: usize) -> Result<Vec<Entry>> {
    let entries = segment.entries(indexes.clone(), bytes_max)?;
    let is_gap = |(position, index): &(usize, u64)| entries.get(*position).is_none_or(|entry| entry.index != *index);
    match indexes.enumerate().find(is_gap) {
        Some((position, index)) if position < entries.len() || entries.is_empty() => Err(missing(segment, index)),
        _ => Ok(entries),
    }
}

fn missing(segment: &Segment, index: u64) -> Error {
    Error::damaged(segment.path(), format!("entry {index} is missing"))
}

/// Passes each message to `take`, and returns whether all of them were there.
fn for_each_message(
    references: &[MessageRef],
    read: impl Fn(Span) -> Result<Option<Bodies>>,
    mut take: impl FnMut(Bytes),
) -> Result<bool> {
    let mut bodies: Option<Bodies> = None;
    for reference in references {
        if bodies.as_ref().is_none_or(|bodies| !bodies.covers(reference.span())) {
            bodies = read(reference.span())?;
        }
        let Some(message) = bodies.as_ref().and_then(|bodies| bodies.get(*reference)) else { return Ok(false) };
        take(message);
    }
    Ok(true)
}

pub(super) fn digest_of(
    references: &[MessageRef],
    read: impl Fn(Span) -> Result<Option<Bodies>>,
) -> Result<Option<Digest>> {
    let mut hasher = Xxh3::new();
    let are_there = for_each_message(references, read, |message| hasher.update(&message))?;
    Ok(are_there.then(|| Digest(hasher.digest128())))
}
