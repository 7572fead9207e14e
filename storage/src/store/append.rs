//! Adding to the log.

use super::Store;
use crate::journal::Journal;
use crate::manifest::{OPEN_ENDED, Part};
use crate::mark::MarkFile;
use crate::segment::Segment;
use crate::{Result, Tail};
use lockstep_protocol::{LogTime, Position, archive::Encode, log::Entry};
use std::sync::Arc;

/// What one sync makes durable. The fields beside the entries are those of [`Tail`].
#[derive(Clone, Debug, Default)]
pub struct Append {
    /// The new entries, which replace any at their indexes and after.
    pub entries: Vec<Entry>,
    pub term: u64,
    pub vote: u64,
    pub commit: u64,
    pub floor: Position,
    pub time: LogTime,
    pub wall_millis: u64,
}

impl Append {
    /// Merges a later append into this one, so that both share a sync.
    pub fn absorb(&mut self, mut later: Self) {
        if let Some(first) = later.entries.first() {
            self.entries.truncate(self.entries.partition_point(|entry| entry.index < first.index));
        }
        self.entries.append(&mut later.entries);
        *self = Self { entries: std::mem::take(&mut self.entries), ..later };
    }
}

pub(super) struct Writer {
    pub tail: Tail,
    pub mark: MarkFile,
    pub journal: Journal,
    /// The segment being written. `None` until the first append, since an earlier process's is never written again.
    pub segment: Option<Arc<Segment>>,
    /// The size of the open-ended part, without what is only in the journal.
    pub bytes: u64,
}

impl Store {
    /// Appends, and returns once everything is synced. After an error, the store has to be reopened.
    pub fn append(&self, append: &Append) -> Result<()> {
        self.operate(|| {
            let mut writer = self.writer.lock();
            let Append { entries, term, vote, commit, floor, time, wall_millis } = append.clone();
            let sequence = writer.tail.sequence + 1;
            let mut tail = Tail { sequence, term, vote, commit, floor, time, wall_millis, ..writer.tail.clone() };
            tail.extend(&entries);
            tail.trim(self.manifest().log_start.index);

            let first = entries.first().map_or(tail.last_index + 1, |entry| entry.index);
            // Ending a segment at a checkpoint lets that checkpoint free it.
            let has_checkpoint = entries.iter().any(Entry::is_checkpoint);
            let is_done =
                writer.bytes >= self.segment_bytes || writer.bytes >= self.segment_bytes / 32 && has_checkpoint;
            let goes_on = first > writer.tail.last_index && !is_done;
            let segment = writer.segment.take();
            // A checkpoint follows all activity, so an idle log keeps next to nothing in the journal and in memory.
            let open = segment.as_ref().filter(|_| goes_on && !has_checkpoint);
            if open.map_or(Ok(false), |open| writer.journal.append(open.number(), &entries, &tail))? {
                self.journaled.write().extend(entries);
                writer.segment = segment;
            } else {
                let earlier = Vec::from_iter(self.journaled.read().iter().take_while(|it| it.index < first).cloned());
                let (first, entries) = (earlier.first().map_or(first, |it| it.index), [earlier, entries].concat());
                writer.segment = Some(match segment {
                    Some(segment) if goes_on => segment.commit(&entries, Some(&tail)).map(|()| segment)?,
                    sealed => {
                        // Trim now, since a restart would forget the spare space. Collecting tries again if this fails.
                        let _ = sealed.filter(|segment| segment.is_oversized()).map(|segment| segment.trim());
                        self.roll(first, &entries, &tail, writer.bytes).inspect(|_| writer.bytes = 0)?
                    }
                });
                *self.journaled.write() = Vec::new();
                writer.journal.begin_again();
                // Each commit leaves its tail behind, which outweighs the entries of a quiet log.
                writer.bytes += (entries.iter().map(Entry::weight).sum::<usize>() + tail.encode().len()) as u64;
            }
            let mark = (&tail).into();
            writer.tail = tail;
            writer.mark.write(mark)
        })
    }

    /// Continues the log at `first` in a new segment. This is also how a conflicting suffix is dropped.
    fn roll(&self, first: u64, entries: &[Entry], tail: &Tail, sealed_bytes: u64) -> Result<Arc<Segment>> {
        let part = Part { file: self.new_file(), first, last: OPEN_ENDED, thin: false, bytes: 0 };
        let segment = Arc::new(self.create_segment(&part)?);
        segment.commit(entries, Some(tail))?;
        self.segments.lock().writable.insert(part.file, segment.clone());
        self.edit(|manifest| {
            manifest.parts.retain(|part| part.first < first);
            if let Some(previous) = manifest.parts.last_mut() {
                if previous.last == OPEN_ENDED {
                    previous.bytes = sealed_bytes;
                }
                previous.last = previous.last.min(first - 1);
            }
            manifest.parts.push(part);
        })?;
        Ok(segment)
    }
}
