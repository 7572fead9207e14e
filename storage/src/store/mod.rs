//! One Raft group's files. Appending, reading and collecting may each run on a thread of their own.
//!
//! A file must be durable before the manifest names it, and must stay until the manifest no longer does.

mod adopt;
mod append;
mod collect;
mod open;
mod read;
mod snapshot;
mod spares;
#[cfg(test)]
mod tests;

pub use adopt::Candidate;
pub use append::Append;
pub use collect::Collected;
pub(crate) use open::Opening;
pub use open::Recovered;
pub use snapshot::Snapshot;

use crate::error::At;
use crate::manifest::{MANIFEST, Manifest, Part, file_number};
use crate::pace::Pace;
use crate::segment::Segment;
use crate::{Checkpoint, Disk, Error, Result, Tail, small_file};
use append::Writer;
use lockstep_protocol::log::Entry;
use lockstep_protocol::machine::Machine;
use parking_lot::{Mutex, RwLock};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// The marker file that a read leaves when it finds damage, so that the next opening verifies everything.
const SUSPECT: &str = "suspect";

/// The marker file left when a snapshot does not fit beside the log, so that the next opening sets the log aside.
const OUTDATED: &str = "outdated";

pub struct Store {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    segment_bytes: u64,
    /// Every operation holds this for reading, so closing waits for them.
    is_open: RwLock<bool>,
    is_closing: AtomicBool,
    writer: Mutex<Writer>,
    /// The last entries of the log, which only the journal has on the disk.
    journaled: RwLock<Vec<Entry>>,
    /// Held while the manifest is being replaced.
    editing: Mutex<()>,
    manifest: RwLock<Arc<Manifest>>,
    segments: Mutex<Segments>,
    last_file: AtomicU64,
    unremoved: Mutex<Vec<String>>,
    spares: Mutex<Vec<String>>,
}

#[derive(Default)]
struct Segments {
    /// The segments that this store has written and not yet closed.
    writable: BTreeMap<u64, Arc<Segment>>,
    /// The segments that are open for reading, the least recently used first.
    readable: VecDeque<(u64, Arc<Segment>)>,
}

impl Store {
    /// Returns the checkpoint that recovery starts from, and that peers can fetch.
    pub fn base(&self) -> Option<Checkpoint> {
        self.manifest().base
    }

    /// Returns the bytes of the sealed segments, and of the checkpoint.
    pub fn size(&self) -> (u64, u64) {
        let manifest = self.manifest();
        (manifest.parts.iter().map(|part| part.bytes).sum(), manifest.base.map_or(0, |base| base.info.len))
    }

    /// Writes a checkpoint, which takes effect only when it is passed to [`Self::collect`].
    pub fn write_checkpoint(&self, machine: &Machine) -> Result<Checkpoint> {
        self.operate(|| {
            let file = self.new_file();
            Checkpoint::write(&*self.disk, &self.directory, file, machine, self.pace())
                .inspect_err(|_| self.remove([Checkpoint::name_of(file)]))
        })
    }

    pub fn discard_checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        self.operate(|| {
            self.remove_gently(vec![checkpoint.name()]);
            Ok(())
        })
    }

    /// Closes the store, and returns the end of the log as it was last synced.
    pub(crate) fn close(&self) -> Tail {
        self.is_closing.store(true, Ordering::Relaxed);
        *self.is_open.write() = false;
        let segments = std::mem::take(&mut *self.segments.lock());
        segments.writable.values().for_each(|segment| segment.abandon());
        self.writer.lock().tail.clone()
    }

    fn operate<T>(&self, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_open = self.is_open.read();
        let result = if *is_open { operation() } else { Err(Error::Closed) };
        if let Err(Error::Damaged { .. }) = result {
            // If this fails, the damage is found again by the read that needs those bytes.
            let _ = self.disk.create(&self.directory.join(SUSPECT));
        }
        result
    }

    pub(crate) fn pace(&self) -> Pace<'_> {
        Pace::new(self.segment_bytes, &self.is_closing)
    }

    fn manifest(&self) -> Arc<Manifest> {
        self.manifest.read().clone()
    }

    fn new_file(&self) -> u64 {
        self.last_file.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Changes the manifest durably, and then removes the files that it no longer names.
    fn edit(&self, change: impl FnOnce(&mut Manifest)) -> Result<()> {
        self.replace_manifest(change).map(|dead| self.remove(dead))
    }

    /// Changes the manifest durably, and returns the files that are left to be removed.
    fn replace_manifest(&self, change: impl FnOnce(&mut Manifest)) -> Result<Vec<String>> {
        let editing = self.editing.lock();
        let old = self.manifest();
        let mut new = Manifest::clone(&old);
        change(&mut new);
        save(&*self.disk, &self.directory, &new)?;
        let kept: BTreeSet<_> = new.names().collect();
        *self.manifest.write() = Arc::new(new);
        drop(editing);

        old.parts.iter().filter(|part| !kept.contains(&part.name())).for_each(|part| self.retire(part));
        Ok(old.names().filter(|name| !kept.contains(name)).collect())
    }

    /// Removes files, and retries earlier failures. A file that stays is removed at the next opening.
    fn remove(&self, names: impl IntoIterator<Item = String>) {
        let earlier = std::mem::take(&mut *self.unremoved.lock()).into_iter().map(|name| (name, false));
        for (name, is_new) in earlier.chain(names.into_iter().map(|name| (name, true))) {
            let path = self.directory.join(&name);
            match self.disk.remove(&path) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                    if is_new {
                        tracing::warn!("cannot remove {} yet: {error}", path.display());
                    }
                    // Any other name may be in use again by the next try.
                    self.unremoved.lock().extend(file_number(&name).map(|_| name));
                }
                _ => {}
            }
        }
    }

    /// Removes files in paced steps, for background work that can take its time.
    fn remove_gently(&self, names: Vec<String>) {
        // Whatever makes the shrinking fail will also stop the removal, or else does not matter.
        names.iter().for_each(|name| _ = self.shrink(&self.directory.join(name)));
        self.remove(names);
    }

    fn shrink(&self, path: &Path) -> std::io::Result<()> {
        let (file, mut pace) = (self.disk.open(path)?, self.pace());
        // Freeing blocks is about four times as fast as writing them, on a disk that is sent discards.
        let step = 4 * pace.step_bytes;
        for steps in (1..file.size()? / step).rev() {
            if pace.is_urgent() {
                break;
            }
            file.resize(steps * step).and_then(|()| file.sync())?;
            pace.rest();
        }
        Ok(())
    }

    fn create_segment(&self, part: &Part) -> Result<Segment> {
        let path = self.directory.join(part.name());
        let file = if part.thin { self.disk.create(&path).at(&path)? } else { self.reuse_or_create(&path)? };
        Segment::create(self.disk.clone(), path, file)
    }
}

fn save(disk: &dyn Disk, directory: &Path, manifest: &Manifest) -> Result<()> {
    // The names of new files must be durable before a manifest that needs them can be.
    disk.sync_directory(directory).at(directory)?;
    small_file::replace(disk, &directory.join(MANIFEST), manifest)
}
