//! A replica's streams as its actors share them: the news that one has changed, and reading its chunks from disk.

use super::Replica;
use crate::runtime::Watched;
use lockstep_protocol::log::{Chunk, Item};
use lockstep_protocol::{ConsumerId, QueueId};
use lockstep_storage::{Bodies, Result};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub(crate) struct Streams {
    /// The signals of the streams that have had a reader on this node.
    signals: Mutex<BTreeMap<QueueId, Arc<Signal>>>,
    /// Each reader's stream and offset.
    pub readers: Mutex<BTreeMap<ConsumerId, (QueueId, Arc<AtomicU64>)>>,
    /// Whether the virtual host has had a stream since this incarnation began.
    pub are_used: Watched<bool>,
}

#[derive(Default)]
pub(crate) struct Signal {
    pub changes: Watched<u64>,
    pub is_deleted: Watched<bool>,
}

impl Streams {
    pub fn signal(&self, id: QueueId) -> Arc<Signal> {
        self.signals.lock().entry(id).or_default().clone()
    }

    /// Each stream that has readers, with their number and the lowest of their offsets.
    pub fn count_readers(&self) -> BTreeMap<QueueId, (u64, u64)> {
        let mut counts = BTreeMap::new();
        for (stream, offset) in self.readers.lock().values() {
            let (count, lowest) = counts.entry(*stream).or_insert((0, u64::MAX));
            (*count, *lowest) = (*count + 1, offset.load(Ordering::Relaxed).min(*lowest));
        }
        counts
    }

    pub fn notify(&self, id: QueueId, is_deleted: bool) {
        if !self.are_used.read(|are_used| *are_used) {
            self.are_used.update(|are_used| *are_used = true);
        }
        let mut signals = self.signals.lock();
        if is_deleted && let Some(signal) = signals.remove(&id) {
            signal.is_deleted.update(|it| *it = true);
        } else if let Some(signal) = signals.get(&id) {
            signal.changes.update(|count| *count += 1);
        }
    }
}

/// Takes chunks until they come to `bytes` when unpacked.
pub(crate) fn piece_of<'a>(chunks: impl Iterator<Item = &'a Chunk>, bytes: usize) -> Vec<Chunk> {
    let mut sum = 0;
    let has_room = |chunk: &&Chunk| {
        let has_room = sum < bytes;
        sum += chunk.records.cost() as usize + chunk.growth as usize;
        has_room
    };
    chunks.take_while(has_room).copied().collect()
}

impl Replica {
    /// Calls `take` with each item of these applied chunks. Returns false if one has been collected. It may block.
    pub fn read_chunks(&self, chunks: &[Chunk], mut take: impl FnMut(Item)) -> Result<bool> {
        let mut bodies = None::<Bodies>;
        for chunk in chunks {
            let span = chunk.records.span();
            if bodies.as_ref().is_none_or(|bodies| !bodies.covers(span)) {
                bodies = self.peek_bodies(span)?;
            }
            let Some(records) = bodies.as_ref().and_then(|bodies| bodies.get(chunk.records)) else { return Ok(false) };
            chunk.items(&records).for_each(&mut take);
        }
        Ok(true)
    }
}
