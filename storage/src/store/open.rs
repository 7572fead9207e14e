//! Recovery: finding what the files hold, and what to do when that is less than they held before.

use super::append::Writer;
use super::read::whole_entries;
use super::{OUTDATED, SUSPECT, Snapshot, Store, save};
use crate::error::At;
use crate::journal::{self, JOURNAL, Journal};
use crate::manifest::{MANIFEST, Manifest, OPEN_ENDED, Part, file_number};
use crate::mark::{MARK, Mark, MarkFile};
use crate::segment::Segment;
use crate::{Disk, Error, Result, Tail, small_file};
use lockstep_protocol::log::{Configuration, Entry};
use lockstep_protocol::{GroupId, Position, machine::Machine};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

/// How many segments' worth of the newest data is verified at each start. The rest is verified as it is read.
const VERIFIED_SEGMENTS: u64 = 2;

const READ_BYTES: usize = 4 << 20;

pub(crate) struct Opening {
    pub disk: Arc<dyn Disk>,
    pub directory: PathBuf,
    pub group: GroupId,
    pub segment_bytes: u64,
    /// Whether what is lost can be fetched again.
    pub has_peers: bool,
    /// Whether the group is known to have had files.
    pub existed: bool,
    pub history_lost: bool,
    /// The Raft configuration for a new store. Without it the store may have had files once, and waits to be caught up.
    pub founders: Option<Configuration>,
    /// The tail that this process last synced. After a failed sync the file can show more, which is not on the disk.
    pub synced: Option<Tail>,
    pub snapshot: Option<Snapshot>,
}

pub struct Recovered {
    pub tail: Tail,
    pub log_start: Position,
    /// The state at the base checkpoint.
    pub machine: Machine,
    /// The entries after `tail.commit`.
    pub uncommitted: Vec<Entry>,
    /// The entries that only the journal has, if it has any append that no segment has.
    journaled: Option<Vec<Entry>>,
}

impl Store {
    pub(crate) fn open(mut opening: Opening) -> Result<(Self, Recovered)> {
        let (disk, directory) = (opening.disk.clone(), opening.directory.clone());
        disk.create_directory(&directory).at(&directory)?;
        let names = disk.list(&directory).at(&directory)?;
        let is_new = !opening.existed && names.iter().all(|name| name.ends_with(".new"));
        let mark = match small_file::read::<Mark>(&*disk, &directory.join(MARK)) {
            Ok(mark) => Some(mark),
            // The log holds all that the mark does.
            Err(error @ Error::Damaged { .. }) => {
                if !is_new {
                    tracing::warn!("{error}; writing a new one");
                }
                None
            }
            Err(error) => return Err(error),
        };
        if is_new {
            let tail = match opening.founders.take() {
                Some(founders) => Tail { configurations: vec![(0, founders)], ..Tail::default() },
                None => Tail { floor: Position::UNKNOWN, ..Tail::default() },
            };
            save(&*disk, &directory, &Manifest { tail, ..Manifest::default() })?;
        }
        let (manifest, mut recovered) = match opening.recover(&names, mark) {
            Err(error @ Error::Damaged { .. }) if opening.has_peers => {
                tracing::error!("{error}; setting this replica's files aside and fetching its state from the peers");
                opening.start_afresh(&names, mark, None)?
            }
            Ok((_, Recovered { tail, .. })) if opening.has_peers && names.iter().any(|name| name == OUTDATED) => {
                opening.start_afresh(&names, mark, Some(tail.last().max(tail.floor)))?
            }
            result => result?,
        };
        // Nobody can overrule a group of one, or catch it up.
        if opening.history_lost && (opening.has_peers || recovered.tail.last_index == 0) {
            recovered.tail.floor = Position::UNKNOWN;
        }

        if names.iter().any(|name| name == OUTDATED) {
            // The removal is synced, since the marker must not come back once the store has caught up.
            disk.remove(&directory.join(OUTDATED)).and_then(|()| disk.sync_directory(&directory)).at(&directory)?;
        }
        let open_bytes = match manifest.open_part().map(|part| directory.join(part.name())) {
            Some(path) => disk.open(&path).and_then(|file| file.size()).at(&path)?,
            None => 0,
        };
        let mark = MarkFile::open(&*disk, &directory, mark, (&recovered.tail).into())?;
        let journaled = recovered.journaled.take();
        let journal = Journal::open(&*disk, &directory, opening.segment_bytes, journaled.is_some())?;
        let writer = Writer { tail: recovered.tail.clone(), mark, journal, segment: None, bytes: open_bytes };
        let kept: BTreeSet<_> = manifest.names().collect();
        let last_file = names.iter().chain(&kept).filter_map(|name| file_number(name)).max().unwrap_or(0);
        let store = Self {
            disk,
            directory,
            segment_bytes: opening.segment_bytes,
            is_open: true.into(),
            is_closing: false.into(),
            writer: writer.into(),
            journaled: journaled.unwrap_or_default().into(),
            editing: ().into(),
            manifest: Arc::new(manifest).into(),
            segments: Default::default(),
            last_file: last_file.into(),
            unremoved: Default::default(),
            spares: Default::default(),
        };
        let is_garbage = |name: &String| name == SUSPECT || file_number(name).is_some() && !kept.contains(name);
        store.remove(names.into_iter().filter(is_garbage));
        Ok((store, recovered))
    }
}

impl Opening {
    /// Reads the base checkpoint, and passes each entry after it to `look`. No file changes.
    pub fn for_each_unapplied(mut self, mut look: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
        let names = self.disk.list(&self.directory).expected_at(&self.directory)?;
        let mark = small_file::read::<Mark>(&*self.disk, &self.directory.join(MARK)).ok();
        let (manifest, Recovered { tail, journaled, .. }) = self.recover(&names, mark)?;
        let journaled = journaled.unwrap_or_default();
        let in_segments = tail.last_index - journaled.len() as u64;
        for part in manifest.parts.iter().filter(|part| !part.thin) {
            let (mut next, last) = (part.first.max(manifest.base_index() + 1), part.last.min(in_segments));
            let segment = self.segment(part);
            while next <= last {
                let entries = whole_entries(&segment, next..=last, READ_BYTES)?;
                entries.iter().try_for_each(&mut look)?;
                next += entries.len() as u64;
            }
        }
        journaled.iter().filter(|entry| entry.index > manifest.base_index()).try_for_each(look)
    }

    fn recover(&mut self, names: &[String], mark: Option<Mark>) -> Result<(Manifest, Recovered)> {
        let mut manifest: Manifest = small_file::read(&*self.disk, &self.directory.join(MANIFEST))?;
        // The last process may have died between a change and its sync, and what is seen here will be built upon.
        self.disk.sync_directory(&self.directory).at(&self.directory)?;
        let open = manifest.open_part().map(|part| (part.file, self.segment(&part)));
        let mut tail = match &open {
            Some((_, segment)) => {
                self.disk.open(segment.path()).and_then(|file| file.sync()).expected_at(segment.path())?;
                segment.tail()?
            }
            None => manifest.tail.clone(),
        };
        let last_synced = self.synced.as_ref().map_or(u64::MAX, |synced| synced.sequence);
        if let (Some(synced), Some(part)) = (self.synced.take(), manifest.open_part())
            && synced.sequence < tail.sequence
            // A segment that was begun by the failed append may have replaced entries, even after its first.
            && synced.last_index >= part.first
            && tail.term_at(synced.last_index) == Some(synced.last().term)
        {
            tail = synced;
        }
        // The mark follows each commit that was synced, so a commit that it lacks may be one whose sync failed.
        if let Some((_, segment)) = open.as_ref().filter(|_| mark.is_none_or(|mark| mark.sequence < tail.sequence)) {
            segment.write_again()?;
        }
        let (journal, mut journaled) = (self.directory.join(JOURNAL), None);
        let recover =
            |(file, _): &(u64, _)| journal::recover(&*self.disk, &journal, (*file, tail.sequence), last_synced);
        let (pending, is_journal_torn) = open.as_ref().map(recover).transpose()?.unwrap_or_default();
        if let Some(pending) = pending {
            if mark.is_none_or(|mark| mark.sequence < pending.tail.sequence) {
                pending.write_again(&*self.disk, &journal)?;
            }
            (journaled, tail) = (Some(pending.entries), pending.tail);
        }
        if let Some(mark) = mark.filter(|mark| mark.sequence > tail.sequence) {
            let path = open.as_ref().map_or(self.directory.join(MANIFEST), |(_, segment)| segment.path().into());
            let path = if is_journal_torn { journal } else { path };
            let error =
                Error::damaged(&path, format!("it has lost its latest commits, up to entry {}", mark.reached.index));
            if !self.has_peers || tail.last_index < manifest.base_index() {
                return Err(error);
            }
            tracing::error!("{error}; fetching them from the peers");
            tail = Tail { sequence: mark.sequence, term: mark.term, vote: mark.vote, floor: mark.reached, ..tail };
        }
        if tail.last_index < manifest.base_index() {
            return Err(Error::damaged(&self.directory.join(MANIFEST), "the log ends before its checkpoint"));
        }
        if let Some(snapshot) = self.snapshot.take() {
            snapshot.install(&mut manifest, &mut tail);
            save(&*self.disk, &self.directory, &manifest)?;
        }
        // A snapshot may have replaced some of them.
        let first_open = manifest.open_part().map_or(u64::MAX, |part| part.first);
        journaled.iter_mut().for_each(|entries| entries.retain(|entry| entry.index >= first_open));
        let in_segments = tail.last_index - journaled.as_ref().map_or(0, Vec::len) as u64;
        tail.commit = tail.commit.max(manifest.base_index()).min(tail.last_index);

        let machine = match manifest.base {
            Some(base) => base.load(&*self.disk, &self.directory)?,
            None => Machine::new(self.group),
        };
        if !machine.configuration().voters.is_empty() {
            tail.configure_at(machine.position().index, machine.configuration());
        }
        let is_suspect = names.iter().any(|name| name == SUSPECT);
        let mut budget = if is_suspect { u64::MAX } else { VERIFIED_SEGMENTS * self.segment_bytes };
        let mut uncommitted = Vec::from_iter(journaled.iter().flatten().filter(|it| it.index > tail.commit).cloned());
        for part in manifest.parts.iter().rev() {
            let closed = self.segment(part);
            let segment = open.as_ref().filter(|(file, _)| *file == part.file).map_or(&closed, |(_, open)| open);
            if !names.contains(&part.name()) {
                return Err(Error::damaged(segment.path(), "it is missing"));
            }
            if budget > 0 {
                verify(part, segment)?;
                budget = budget.saturating_sub(part.bytes);
            }
            let wanted = part.first.max(tail.commit + 1)..=part.last.min(in_segments);
            if !wanted.is_empty() {
                uncommitted.splice(..0, whole_entries(segment, wanted, usize::MAX)?);
            }
        }
        if uncommitted.len() as u64 != tail.last_index - tail.commit {
            return Err(Error::damaged(&self.directory, "entries are missing from the log"));
        }
        let log_start = manifest.log_start;
        Ok((manifest, Recovered { tail, log_start, machine, uncommitted, journaled }))
    }

    /// Begins an empty store that keeps the term and vote if the mark has them. No file is removed.
    ///
    /// `end` is where the log that is given up ended, if that could be read.
    fn start_afresh(
        &self,
        names: &[String],
        mark: Option<Mark>,
        end: Option<Position>,
    ) -> Result<(Manifest, Recovered)> {
        let tail = match mark {
            Some(Mark { sequence, term, vote, reached }) => {
                // Only the mark's term and vote are synced, so the log may have reached any entry of that term.
                let floor = reached.max(end.unwrap_or(Position { term, index: u64::MAX }));
                Tail { sequence, term, vote, floor, ..Tail::default() }
            }
            None => Tail { floor: Position::UNKNOWN, ..Tail::default() },
        };
        let mut set_aside = Vec::from_iter(names.iter().filter(|name| file_number(name).is_some()).cloned());
        if names.iter().any(|name| name == JOURNAL) {
            let number = names.iter().filter_map(|name| file_number(name)).max().unwrap_or(0) + 1;
            let (old, new) = (self.directory.join(JOURNAL), format!("{number:010}.journal"));
            self.disk.rename(&old, &self.directory.join(&new)).at(&old)?;
            set_aside.push(new);
        }
        let manifest = Manifest { tail: tail.clone(), set_aside, ..Manifest::default() };
        save(&*self.disk, &self.directory, &manifest)?;
        let machine = Machine::new(self.group);
        Ok((
            manifest,
            Recovered { tail, log_start: Position::default(), machine, uncommitted: Vec::new(), journaled: None },
        ))
    }

    fn segment(&self, part: &Part) -> Segment {
        Segment::existing(self.disk.clone(), self.directory.join(part.name()), true)
    }
}

/// Checks that redb has not dropped a damaged last commit. Opening the segment verifies the other checksums.
fn verify(part: &Part, segment: &Segment) -> Result<()> {
    match part {
        Part { last: OPEN_ENDED, .. } => Ok(()),
        Part { thin: true, .. } if segment.entries(part.first..=part.last, 1)?.is_empty() => {
            Err(Error::damaged(segment.path(), "it is empty"))
        }
        Part { thin: true, .. } => Ok(()),
        Part { last, .. } => whole_entries(segment, *last..=*last, 1).map(drop),
    }
}
