//! A checkpoint with its messages, on its way from one replica to another.

use super::{OUTDATED, Store};
use crate::error::At;
use crate::manifest::{Manifest, Part};
use crate::pace::Pace;
use crate::{Checkpoint, Result, Tail};
use bytes::Bytes;
use lockstep_protocol::message::MessageRef;
use lockstep_protocol::peer::CheckpointInfo;
use std::collections::BTreeSet;

/// The files received or [adopted](super::adopt) so far. They take effect when the group is reopened with them.
#[derive(Clone, Debug)]
pub struct Snapshot {
    checkpoint: Checkpoint,
    pub(super) parts: Vec<Part>,
    /// The least term after installing. Leaders of earlier terms may lack the checkpoint, so they must not be followed.
    term: u64,
    /// Whether it came from a peer, so that its parts are in the manifest or set aside. A repair's parts are not.
    is_fetched: bool,
}

impl Store {
    /// Returns up to `len` bytes of the base checkpoint's file, if that is still the one at `index`.
    pub fn read_checkpoint(&self, index: u64, offset: u64, len: u64) -> Result<Option<Bytes>> {
        self.operate(|| {
            let Some(base) = self.base().filter(|base| base.info.position.index == index) else { return Ok(None) };
            let read = || {
                // The receiver could tell that the checkpoint is damaged, but only this replica can mend it.
                if offset == 0 {
                    base.load(&*self.disk, &self.directory)?;
                }
                let path = self.directory.join(base.name());
                let mut piece = vec![0; base.info.len.saturating_sub(offset).min(len) as usize];
                self.disk.open(&path).and_then(|file| file.read(offset, &mut piece)).expected_at(&path)?;
                Ok(Some(piece.into()))
            };
            // The checkpoint may have been collected during the read.
            read().or_else(|error| if self.base() == Some(base) { Err(error) } else { Ok(None) })
        })
    }

    pub fn begin_snapshot(&self, info: CheckpointInfo, term: u64) -> Result<Snapshot> {
        self.operate(|| {
            let checkpoint = Checkpoint { file: self.new_file(), info };
            let path = self.directory.join(checkpoint.name());
            self.disk.create(&path).at(&path)?;
            Ok(Snapshot { checkpoint, parts: Vec::new(), term: term.max(info.position.term), is_fetched: true })
        })
    }

    pub fn receive_checkpoint(&self, snapshot: &Snapshot, offset: u64, piece: &[u8]) -> Result<()> {
        let path = self.directory.join(snapshot.checkpoint.name());
        self.operate(|| self.disk.open(&path).and_then(|file| file.write(offset, piece).and(file.sync())).at(&path))
    }

    /// Verifies the received checkpoint, and returns the messages that it needs, in order.
    pub fn needed_messages(&self, snapshot: &Snapshot) -> Result<Vec<MessageRef>> {
        let machine = self.operate(|| snapshot.checkpoint.load(&*self.disk, &self.directory))?;
        Ok(crate::bodies::sorted(machine.live_messages()))
    }

    /// Removes the set-aside files that the snapshot does not use, if `bytes` more would not fit well beside them.
    ///
    /// Returns false only if the bytes still do not fit, and giving up the log would make room for them.
    pub fn make_room(&self, snapshot: &Snapshot, bytes: u64) -> Result<bool> {
        self.operate(|| {
            let free = || self.disk.space(&self.directory).map(|space| space.free).at(&self.directory);
            let adopted = BTreeSet::from_iter(snapshot.parts.iter().map(Part::name));
            if self.manifest().set_aside.iter().any(|name| !adopted.contains(name)) && free()? <= 2 * bytes {
                let directory = self.directory.display();
                tracing::warn!(
                    "removing the files that were set aside in {directory}, to make room for their replacement"
                );
                self.edit(|manifest| manifest.set_aside.retain(|name| adopted.contains(name)))?;
            }
            let manifest = self.manifest();
            let outdated = manifest.parts.iter().filter(|part| !adopted.contains(&part.name())).map(|part| part.bytes);
            let shortfall = (bytes + bytes / 8).saturating_sub(free()?);
            Ok(shortfall == 0 || outdated.sum::<u64>() < shortfall)
        })
    }

    /// Has the next opening set the log aside like a damaged one. Only for a log that a majority has left behind.
    pub fn give_up_log(&self) -> Result<()> {
        let path = self.directory.join(OUTDATED);
        self.operate(|| self.disk.create(&path).map(drop).at(&path))
    }

    /// Stores one or more of the needed messages, which have to be all that lie in their range of entries.
    pub fn receive_messages(&self, snapshot: &mut Snapshot, messages: &[(MessageRef, Bytes)]) -> Result<()> {
        self.operate(|| {
            let part = self.write_thin(messages, Pace::urgent(self.segment_bytes))?;
            snapshot.parts.push(part);
            // Naming the part in the manifest makes it outlast a restart, so that the next try can adopt it.
            self.edit(|manifest| manifest.set_aside.push(part.name()))
        })
    }

    /// Removes the snapshot's checkpoint. Its messages stay for the next try, until the replica has caught up.
    pub fn discard_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        self.operate(|| {
            self.remove([snapshot.checkpoint.name()]);
            Ok(())
        })
    }
}

impl Snapshot {
    pub(crate) fn of(checkpoint: Checkpoint, parts: Vec<Part>) -> Self {
        Self { checkpoint, parts, term: checkpoint.info.position.term, is_fetched: false }
    }

    /// Replaces the history up to the snapshot. The log after it is kept if it continues from there.
    pub(super) fn install(mut self, manifest: &mut Manifest, tail: &mut Tail) {
        let (position, names) = (self.checkpoint.info.position, BTreeSet::from_iter(manifest.names()));
        // A collection that was under way may have dropped an adopted part.
        let is_whole = !self.is_fetched || self.parts.iter().all(|part| names.contains(&part.name()));
        if position.index < manifest.base_index() || !is_whole {
            return;
        }
        let adopted = BTreeSet::from_iter(self.parts.iter().map(Part::name));
        manifest.set_aside.retain(|name| !adopted.contains(name));
        self.parts.sort_by_key(|part| part.first);
        if tail.term_at(position.index) == Some(position.term) {
            manifest.parts.retain(|part| part.last > position.index);
            if let Some(straddling) = manifest.parts.first_mut() {
                straddling.first = position.index + 1;
            }
        } else {
            manifest.parts.clear();
            (tail.last_index, tail.terms) = (position.index, vec![position]);
        }
        if tail.term < self.term {
            (tail.term, tail.vote) = (self.term, 0);
        }
        manifest.parts.splice(..0, self.parts);
        (manifest.base, manifest.log_start, manifest.tail) = (Some(self.checkpoint), position, tail.clone());
    }
}
