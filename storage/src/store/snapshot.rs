//! A checkpoint with its messages, on its way from one replica to another.

use super::Store;
use crate::error::At;
use crate::manifest::{Manifest, Part};
use crate::{Checkpoint, Result, Tail};
use bytes::Bytes;
use lockstep_protocol::{log::MessageRef, peer::CheckpointInfo};

/// The files received so far. They take effect when the group is reopened with them, and are otherwise swept up.
#[derive(Clone, Debug)]
pub struct Snapshot {
    checkpoint: Checkpoint,
    parts: Vec<Part>,
    /// Leaders of earlier terms may lack the checkpoint, so they must not be followed once it is installed.
    term: u64,
}

impl Store {
    /// Up to `len` bytes of the base checkpoint's file, if that is still the one at `index`.
    pub fn read_checkpoint(&self, index: u64, offset: u64, len: u64) -> Result<Option<Bytes>> {
        self.operate(|| {
            let Some(base) = self.base().filter(|base| base.info.position.index == index) else { return Ok(None) };
            let read = || {
                // The receiver could tell that it is damaged, but only this replica can mend it.
                if offset == 0 {
                    base.load(&*self.disk, &self.directory)?;
                }
                let path = self.directory.join(base.name());
                let mut piece = vec![0; base.info.len.saturating_sub(offset).min(len) as usize];
                self.disk.open(&path).and_then(|file| file.read(offset, &mut piece)).expected_at(&path)?;
                Ok(Some(piece.into()))
            };
            // It may have been collected under the read.
            read().or_else(|error| if self.base() == Some(base) { Err(error) } else { Ok(None) })
        })
    }

    pub fn begin_snapshot(&self, info: CheckpointInfo, term: u64) -> Result<Snapshot> {
        self.operate(|| {
            let checkpoint = Checkpoint { file: self.new_file(), info };
            let path = self.directory.join(checkpoint.name());
            self.disk.create(&path).at(&path)?;
            Ok(Snapshot { checkpoint, parts: Vec::new(), term: term.max(info.position.term) })
        })
    }

    pub fn receive_checkpoint(&self, snapshot: &Snapshot, offset: u64, piece: &[u8]) -> Result<()> {
        let path = self.directory.join(snapshot.checkpoint.name());
        self.operate(|| self.disk.open(&path).and_then(|file| file.write(offset, piece).and(file.sync())).at(&path))
    }

    /// Verifies the received checkpoint, and gives the messages that it needs, in order.
    pub fn needed_messages(&self, snapshot: &Snapshot) -> Result<Vec<MessageRef>> {
        let machine = self.operate(|| snapshot.checkpoint.load(&*self.disk, &self.directory))?;
        let mut references: Vec<_> = machine.live_messages().collect();
        references.sort_unstable();
        references.dedup();
        Ok(references)
    }

    /// Gives up the files that were set aside as damaged, if a snapshot of this size would not fit well beside them.
    pub fn make_room(&self, bytes: u64) -> Result<()> {
        self.operate(|| {
            if self.manifest().set_aside.is_empty()
                || self.disk.space(&self.directory).at(&self.directory)?.free > 2 * bytes
            {
                return Ok(());
            }
            tracing::warn!(
                "removing the damaged files in {}, to make room for their replacement",
                self.directory.display()
            );
            self.edit(|manifest| manifest.set_aside.clear())
        })
    }

    /// Stores the next of the needed messages. Those of one entry must come in one call.
    pub fn receive_messages(&self, snapshot: &mut Snapshot, messages: &[(MessageRef, Bytes)]) -> Result<()> {
        if !messages.is_empty() {
            snapshot.parts.push(self.operate(|| self.write_thin(messages))?);
        }
        Ok(())
    }

    pub fn discard_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        self.operate(|| {
            self.remove(snapshot.parts.iter().map(Part::name).chain([snapshot.checkpoint.name()]));
            Ok(())
        })
    }
}

impl Snapshot {
    pub(crate) fn of(checkpoint: Checkpoint, parts: Vec<Part>) -> Self {
        Self { checkpoint, parts, term: checkpoint.info.position.term }
    }

    /// Replaces the history up to the snapshot. The log after it is kept if it continues from there.
    pub(super) fn install(self, manifest: &mut Manifest, tail: &mut Tail) {
        let position = self.checkpoint.info.position;
        if position.index < manifest.base_index() {
            return;
        }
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
