//! The log as raft-rs sees it. It never reads the disk: what is not in memory is asked for, and offered later.

use super::wire::{entry_to_raft, members, offer};
use crate::shared::replica::{Replica, run_of};
use lockstep_protocol::Position;
use lockstep_protocol::log::{Configuration, Entry};
use lockstep_storage::Tail;
use raft::eraftpb::{ConfState, HardState};
use raft::{Error, GetEntriesContext, RaftState, StorageError, eraftpb};
use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

pub(in crate::replication) struct Log {
    replica: Arc<Replica>,
    /// The tail as it was recovered. Only its terms, configurations and last index are kept up to date.
    tail: Tail,
    start: Position,
    /// The entries that have not been handed to the machine. raft-rs may read these where it cannot wait.
    pending: VecDeque<Entry>,
    /// The last pending entry that the machine has been given ahead of its sync.
    ahead: u64,
    /// Old entries, while they are being sent.
    pub(super) read: VecDeque<Entry>,
    /// Where reads should begin, and where reads under way begin.
    wanted: RefCell<BTreeSet<u64>>,
    pub(super) reading: BTreeSet<u64>,
}

impl Log {
    pub fn new(replica: Arc<Replica>, tail: Tail, start: Position, uncommitted: Vec<Entry>) -> Self {
        let (read, wanted, reading) = Default::default();
        Self { replica, tail, start, pending: uncommitted.into(), ahead: 0, read, wanted, reading }
    }

    pub(super) fn tail(&self) -> &Tail {
        &self.tail
    }

    /// The latest configuration, with its index. It is empty until a replica that is no founder has been sent one.
    pub(super) fn latest_configuration(&self) -> &(u64, Configuration) {
        static NONE: (u64, Configuration) =
            (0, Configuration { voters: BTreeSet::new(), learners: BTreeSet::new(), revision: 0 });
        self.tail.configurations.last().unwrap_or(&NONE)
    }

    pub(super) fn extend(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        self.pending.truncate(self.pending.partition_point(|entry| entry.index < first.index));
        self.pending.extend(entries.iter().cloned());
        self.tail.extend(entries);
    }

    /// Moves entries to the cache, where the machine finds them.
    pub(super) fn release_through(&mut self, index: u64) {
        let count = self.pending.partition_point(|entry| entry.index <= index);
        self.replica.cache.extend(self.pending.drain(..count).filter(|entry| entry.index > self.ahead));
    }

    /// Releases unsynced entries, up to the first housekeeping entry, which has to be synced before it is acted on.
    pub(super) fn release_ahead(&mut self, last: u64) -> Vec<Entry> {
        let next = self.pending.range(self.pending.partition_point(|entry| entry.index <= self.ahead)..);
        let entries: Vec<_> = next.take_while(|entry| entry.index <= last && entry.is_numbered()).cloned().collect();
        if let Some(last) = entries.last() {
            self.ahead = last.index;
            self.replica.cache.extend(entries.iter().cloned());
        }
        entries
    }

    pub(super) fn has_pending(&self) -> bool {
        self.pending.back().is_some_and(|entry| entry.index > self.ahead)
    }

    /// The last entry that the machine has, if that has yet to be released. The disk may then lack the cache's bodies.
    pub(super) fn ahead(&self) -> Option<Position> {
        let position = self.ahead.checked_sub(self.pending.front()?.index)?;
        self.pending.get(position as usize).map(Entry::position)
    }

    pub(super) fn start_after(&mut self, start: Position) {
        self.start = start;
        self.tail.trim(start.index);
    }

    /// The indexes from which a read should now begin.
    pub(super) fn take_wanted(&mut self) -> Vec<u64> {
        let wanted = std::mem::take(self.wanted.get_mut());
        wanted.into_iter().filter(|first| self.reading.insert(*first)).collect()
    }
}

impl raft::Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        let Tail { term, vote, commit, .. } = self.tail;
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, members(&self.latest_configuration().1)))
    }

    fn entries(
        &self,
        first: u64,
        end: u64,
        bytes_max: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<eraftpb::Entry>> {
        let bytes_max = bytes_max.into().map_or(usize::MAX, |bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let from = |entries| run_of(entries, first, end - 1, bytes_max).map(entry_to_raft).collect();
        let mut found: Vec<_> = from(&self.pending);
        if found.is_empty() {
            found = self.replica.cache.entries(first, end - 1, bytes_max).iter().map(entry_to_raft).collect();
        }
        if found.is_empty() {
            found = from(&self.read);
        }
        if found.is_empty() {
            assert!(context.can_async(), "entry {first} is needed at once, and is not in memory");
            self.wanted.borrow_mut().insert(first);
            return Err(Error::Store(StorageError::LogTemporarilyUnavailable));
        }
        Ok(found)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index == self.start.index {
            return Ok(self.start.term);
        }
        let missing = if index < self.start.index { StorageError::Compacted } else { StorageError::Unavailable };
        self.tail.term_at(index).ok_or(Error::Store(missing))
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.start.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.tail.last_index)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<eraftpb::Snapshot> {
        match self.start.index {
            0 => Err(Error::Store(StorageError::SnapshotTemporarilyUnavailable)),
            _ => Ok(offer(self.start, ConfState::default())),
        }
    }
}
