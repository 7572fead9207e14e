//! Reading entries and messages back.

use super::Store;
use crate::manifest::Part;
use crate::segment::Segment;
use crate::{Bodies, Error, Result};
use bytes::Bytes;
use lockstep_protocol::log::{Entry, MessageRef};
use std::ops::RangeInclusive;
use std::sync::Arc;

const READABLE_SEGMENTS_MAX: usize = 16;

impl Store {
    /// Synced entries from the start of `indexes`: at least one, and about `bytes_max`. None if they are collected.
    pub fn entries(&self, indexes: RangeInclusive<u64>, bytes_max: usize) -> Result<Vec<Entry>> {
        let first = *indexes.start();
        let read = |part: &Part, segment: &Segment| match part.thin {
            true => Ok(Vec::new()),
            false => whole_entries(segment, first..=part.last.min(*indexes.end()), bytes_max),
        };
        self.operate(|| Ok(self.in_part_with(first, read)?.unwrap_or_default()))
    }

    /// The messages of a synced entry, unless all of them have been collected.
    pub fn bodies(&self, index: u64) -> Result<Option<Bodies>> {
        self.operate(|| self.read_bodies(index))
    }

    /// Each of the messages, or `None` if one has been collected. Sorted references read each entry once.
    pub fn messages(&self, references: &[MessageRef]) -> Result<Option<Vec<Bytes>>> {
        self.operate(|| self.read_messages(references))
    }

    pub(super) fn read_messages(&self, references: &[MessageRef]) -> Result<Option<Vec<Bytes>>> {
        let mut messages = Vec::with_capacity(references.len());
        for neighbours in references.chunk_by(|left, right| left.index == right.index) {
            let Some(bodies) = self.read_bodies(neighbours[0].index)? else { return Ok(None) };
            for reference in neighbours {
                let Some(message) = bodies.get(*reference) else { return Ok(None) };
                // A copy, so that a small message does not keep a large entry in memory.
                messages.push(Bytes::copy_from_slice(&message));
            }
        }
        Ok(Some(messages))
    }

    fn read_bodies(&self, index: u64) -> Result<Option<Bodies>> {
        let read = |part: &Part, segment: &Segment| match part.thin {
            true => Ok(segment.entries(index..=index, 1)?.pop().map(|entry| Bodies::from_thin(&entry.data))),
            false => Ok(whole_entries(segment, index..=index, 1)?.pop().map(|entry| Bodies::Whole(entry.data))),
        };
        Ok(self.in_part_with(index, read)?.flatten())
    }

    fn in_part_with<T>(&self, index: u64, read: impl Fn(&Part, &Segment) -> Result<T>) -> Result<Option<T>> {
        loop {
            let Some(part) = self.manifest().part_with(index) else { return Ok(None) };
            match read(&part, &self.segment(&part)) {
                // It was collected under the read.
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
    let mut expected = indexes.enumerate();
    let missing = expected.find(|(position, index)| match entries.get(*position) {
        Some(entry) => entry.index != *index,
        None => true,
    });
    match missing {
        Some((position, index)) if position < entries.len() || entries.is_empty() => {
            Err(Error::damaged(segment.path(), format!("entry {index} is missing")))
        }
        _ => Ok(entries),
    }
}
