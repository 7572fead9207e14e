//! Reusing the files of dead segments. Writing over blocks that exist needs no journal commit from the file system.

use super::Store;
use crate::error::At;
use crate::{File, Result, manifest::Part};
use std::path::Path;
use std::sync::Arc;

/// Under steady load one segment dies for each that is begun.
const SPARES_MAX: usize = 2;

impl Store {
    /// Closes a segment that the manifest no longer names. Its file is a spare if this store wrote and collected it.
    pub(super) fn retire(&self, part: &Part) {
        let spare = format!("{:010}.spare", part.file);
        // The rename comes first, so that no reader opens the file after it has been found to have no readers.
        let is_renamed = part.last <= self.manifest().base_index()
            && self.segments.lock().writable.contains_key(&part.file)
            && self.spares.lock().len() < SPARES_MAX
            && self.disk.rename(&self.directory.join(part.name()), &self.directory.join(&spare)).is_ok();
        let mut segments = self.segments.lock();
        segments.readable.retain(|(file, _)| *file != part.file);
        let written = segments.writable.remove(&part.file);
        drop(segments);
        match (is_renamed, written.and_then(Arc::into_inner).map(drop)) {
            (true, Some(())) => self.spares.lock().push(spare),
            (true, None) => self.remove([spare]),
            (false, _) => {}
        }
    }

    /// Returns a file for a new segment of the log.
    pub(super) fn reuse_or_create(&self, path: &Path) -> Result<Arc<dyn File>> {
        let Some(spare) = self.spares.lock().pop() else { return self.disk.create(path).at(path) };
        self.disk.rename(&self.directory.join(spare), path).and_then(|()| self.disk.open(path)).at(path)
    }

    /// Frees all the space that was kept for the sake of speed.
    pub fn release_spare_space(&self) -> Result<()> {
        self.operate(|| {
            let spares = std::mem::take(&mut *self.spares.lock());
            self.remove_gently(spares);
            let written: Vec<_> = self.segments.lock().writable.values().cloned().collect();
            written.iter().try_for_each(|segment| segment.trim())?;
            let stuck = self.unremoved.lock().first().map(|name| self.directory.join(name));
            stuck.map_or(Ok(()), |path| Err(std::io::Error::other("it could not be removed")).at(&path))
        })
    }
}
