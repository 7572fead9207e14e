//! A reader's place in its stream, and what it has made ready for its client from there.

use super::presentation::with_offset;
use super::scanner::{Judge, WORK_PER_TURN};
use bytes::Bytes;
use lockstep_protocol::Name;
use lockstep_protocol::log::{Chunk, Item};
use lockstep_protocol::reading::Filter;
use lockstep_protocol::wire::stream::{ChunkDraft, for_each_message, stored_of};
use std::collections::VecDeque;

/// About how much is made ready at a time, which is also the size of a chunk of the stream protocol.
pub(super) const PAGE_BYTES: usize = 256 << 10;

/// How many messages are made ready for a client with less credit, since finding a place in a chunk means a scan.
const MESSAGES_MIN: usize = 64;

#[derive(Default)]
pub(super) struct StreamCursor {
    pub stream: Name,
    pub filter: Option<Filter>,
    pub judge: Option<Judge>,
    /// The time by which the selector judges.
    wall_millis: u64,
    pub is_chunked: bool,
    /// Nothing before this offset is read, and nothing that is older than this time.
    pub offset: u64,
    pub time: u64,
    /// Stored messages or chunks of the stream protocol, each with the offset that follows it.
    pub ready: VecDeque<(u64, Bytes)>,
    ready_bytes: usize,
}

impl StreamCursor {
    pub fn take(&mut self, count: usize) -> Vec<(u64, Bytes)> {
        let taken = Vec::from_iter(self.ready.drain(..count.min(self.ready.len())));
        self.ready_bytes -= taken.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        taken
    }

    pub fn begin_turn(&mut self, wall_millis: u64) {
        self.wall_millis = wall_millis;
        self.judge.iter_mut().for_each(|judge| judge.work = 0);
    }

    /// A turn is long, since finding the place in the chunk again means a scan.
    fn has_used_its_turn(&self) -> bool {
        self.judge.as_ref().is_some_and(|judge| judge.work >= 8 * WORK_PER_TURN)
    }

    pub fn is_full(&self, wanted: usize) -> bool {
        self.ready_bytes >= PAGE_BYTES
            || self.has_used_its_turn()
            || self.ready.len() >= if self.is_chunked { wanted } else { wanted.max(MESSAGES_MIN) }
    }

    /// Makes what is wanted of a chunk ready. Returns false if it stopped before the chunk's end.
    pub fn read(&mut self, chunk: &Chunk, records: &[u8], wanted: usize) -> bool {
        let mut draft = None::<ChunkDraft>;
        for item in chunk.items(records) {
            if item.end() > self.offset
                && item.time >= self.time
                && self.filter.as_ref().is_none_or(|it| it.takes(item.content))
            {
                if let Some(draft) = draft.take_if(|draft| !draft.takes(&item) || draft.bytes() >= PAGE_BYTES) {
                    self.push(draft.end(), draft.finish().into());
                }
                if draft.is_none() && self.is_full(wanted) {
                    return false;
                } else if self.is_chunked {
                    // Only the first may well be as large as the records. A filter or a rewrite makes small ones.
                    let capacity = if self.ready.is_empty() && self.filter.is_none() {
                        records.len().min(2 * PAGE_BYTES)
                    } else {
                        0
                    };
                    draft.get_or_insert_with(|| ChunkDraft::beginning_with(&item, capacity)).push(item.content);
                } else {
                    for_each_message(item, |message| self.push_message(message));
                    if self.has_used_its_turn() {
                        return false;
                    }
                }
            }
            self.offset = self.offset.max(item.end());
        }
        if let Some(draft) = draft {
            self.push(draft.end(), draft.finish().into());
        }
        self.offset = self.offset.max(chunk.end);
        true
    }

    fn push_message(&mut self, Item { offset, content, .. }: Item) {
        if offset >= self.offset && !self.has_used_its_turn() {
            let stored = stored_of(content, &self.stream);
            if self.judge.as_mut().is_none_or(|judge| judge.takes(&stored, self.wall_millis)) {
                self.push(offset + 1, with_offset(&stored, offset));
            }
            self.offset = offset + 1;
        }
    }

    fn push(&mut self, next: u64, bytes: Bytes) {
        self.ready_bytes += bytes.len();
        self.ready.push_back((next, bytes));
    }
}
