//! The backends through which redb reads and writes a [`File`].

use crate::File;
use parking_lot::{Mutex, MutexGuard};
use redb::{BackendError, StorageBackend};
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The file of a segment that is being written. It may be longer than redb knows, and hold an earlier segment's pages.
///
/// redb reads zeros wherever it has not written, as its contract asks. After a crash it reaches a page only through a
/// checksum, and takes the length from the file.
#[derive(Debug)]
pub struct Growing {
    file: Arc<dyn File>,
    /// Once this is set writes fail, which spares a file that is being discarded its closing commit.
    abandoned: AtomicBool,
    state: Mutex<Extent>,
    /// The ranges that redb has written. They have their own lock, since a read must not wait for a sync.
    written: Mutex<Ranges>,
}

/// Ranges of bytes, as their ends by their starts. No range touches another.
#[derive(Debug, Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    fn insert(&mut self, mut start: u64, mut end: u64) {
        while let Some((&from, &to)) = self.0.range(..=end).next_back().filter(|(_, to)| **to >= start) {
            self.0.remove(&from);
            (start, end) = (start.min(from), end.max(to));
        }
        self.0.insert(start, end);
    }

    fn truncate(&mut self, len: u64) {
        self.0.split_off(&len);
        if let Some(end) = self.0.values_mut().next_back() {
            *end = len.min(*end);
        }
    }

    /// Zeroes the parts of `bytes`, which were read at `offset`, that lie outside the ranges.
    fn blank_gaps(&self, offset: u64, bytes: &mut [u8]) {
        let mut unchecked = bytes.len();
        for (start, end) in self.0.range(..offset + bytes.len() as u64).rev().take_while(|(_, end)| **end > offset) {
            bytes[unchecked.min((end - offset) as usize)..unchecked].fill(0);
            unchecked = start.saturating_sub(offset) as usize;
        }
        bytes[..unchecked].fill(0);
    }
}

#[derive(Debug)]
struct Extent {
    len: u64,
    file_len: u64,
    /// The file may be longer than `file_len`.
    has_failed_to_trim: bool,
    has_unsynced: bool,
}

impl Growing {
    pub fn new(file: Arc<dyn File>) -> io::Result<Arc<Self>> {
        let state = Extent { len: 0, file_len: file.size()?, has_failed_to_trim: false, has_unsynced: true }.into();
        Ok(Arc::new(Self { file, abandoned: false.into(), state, written: Mutex::default() }))
    }

    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Release);
    }

    pub fn is_oversized(&self) -> bool {
        let extent = self.state.lock();
        extent.file_len > 4 * extent.len
    }

    /// Frees the space beyond the segment's own pages.
    pub fn trim(&self) -> io::Result<()> {
        let mut extent = self.change()?;
        if extent.file_len > extent.len || extent.has_failed_to_trim {
            // Whether or not the resize works, only the new length is relied on.
            (extent.file_len, extent.has_failed_to_trim) = (extent.len, true);
            self.file.resize(extent.len)?;
            extent.has_failed_to_trim = false;
        }
        Ok(())
    }

    fn extent(&self) -> io::Result<MutexGuard<'_, Extent>> {
        if self.abandoned.load(Ordering::Acquire) { Err(io::Error::other("abandoned")) } else { Ok(self.state.lock()) }
    }

    fn change(&self) -> io::Result<MutexGuard<'_, Extent>> {
        let mut extent = self.extent()?;
        extent.has_unsynced = true;
        Ok(extent)
    }
}

#[derive(Debug)]
pub struct Writable(pub Arc<Growing>);

impl StorageBackend for Writable {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.state.lock().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.file.read(offset, out)?;
        self.0.written.lock().blank_gaps(offset, out);
        Ok(())
    }

    /// Never shrinks the file, since redb would shrink one that it has just doubled and pay a sync to grow it again.
    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut extent = self.0.extent()?;
        if len > extent.file_len {
            extent.has_unsynced = true;
            self.0.file.resize(len)?;
            extent.file_len = len;
        }
        extent.len = len;
        self.0.written.lock().truncate(len);
        Ok(())
    }

    /// Syncs only after a change, since redb also asks after each growth, which may have changed nothing.
    fn sync_data(&self) -> Result<(), BackendError> {
        let mut extent = self.0.extent()?;
        if extent.has_unsynced {
            self.0.file.sync()?;
            extent.has_unsynced = false;
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let _extent = self.0.change()?;
        self.0.written.lock().insert(offset, offset + data.len() as u64);
        Ok(self.0.file.write(offset, data)?)
    }
}

#[derive(Debug)]
pub struct ReadOnly(pub Arc<dyn File>);

impl StorageBackend for ReadOnly {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read(offset, out)?)
    }

    fn set_len(&self, _: u64) -> Result<(), BackendError> {
        self.sync_data()
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Err(io::Error::other("a sealed segment is only read").into())
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), BackendError> {
        self.sync_data()
    }
}

/// A file that writes back whatever is read from it.
#[derive(Debug)]
pub struct Rewriting(pub Arc<dyn File>);

impl File for Rewriting {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, out).and_then(|()| self.0.write(offset, out))
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.0.write(offset, data)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.resize(size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        self.0.allocate(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
}

/// Keeps writes in memory, so that redb can recover a file that was never closed without changing it.
#[derive(Debug)]
pub struct Overlay {
    file: Arc<dyn File>,
    changes: Mutex<Changes>,
}

#[derive(Debug)]
struct Changes {
    len: u64,
    /// How much of the file has not been cut off.
    visible: u64,
    writes: Vec<(u64, Vec<u8>)>,
}

impl Overlay {
    pub fn new(file: Arc<dyn File>) -> io::Result<Self> {
        let len = file.size()?;
        Ok(Self { file, changes: Mutex::new(Changes { len, visible: len, writes: Vec::new() }) })
    }
}

impl StorageBackend for Overlay {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.lock().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let changes = self.changes.lock();
        let end = offset.saturating_add(out.len() as u64);
        if end > changes.len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let (stored, beyond) = out.split_at_mut(end.min(changes.visible).saturating_sub(offset) as usize);
        if !stored.is_empty() {
            self.file.read(offset, stored)?;
        }
        beyond.fill(0);
        for (start, data) in &changes.writes {
            let (from, to) = (offset.max(*start), end.min(start + data.len() as u64));
            if from < to {
                out[(from - offset) as usize..(to - offset) as usize]
                    .copy_from_slice(&data[(from - start) as usize..(to - start) as usize]);
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut changes = self.changes.lock();
        (changes.len, changes.visible) = (len, changes.visible.min(len));
        changes.writes.iter_mut().for_each(|(start, data)| data.truncate(len.saturating_sub(*start) as usize));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.changes.lock().writes.push((offset, data.to_vec()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Disk, MemoryDisk};

    #[test]
    fn a_reused_file_shows_redb_nothing_of_its_past() {
        let file = MemoryDisk::default().create("spare".as_ref()).unwrap();
        file.write(0, &[9; 12]).unwrap();
        let backend = Writable(Growing::new(file).unwrap());
        backend.set_len(12).unwrap();
        for (offset, data) in [(2, &[1, 1][..]), (7, &[2, 2, 2, 2]), (3, &[3, 3])] {
            backend.write(offset, data).unwrap();
        }
        backend.set_len(9).and_then(|()| backend.set_len(12)).unwrap();
        let expected = [0, 0, 1, 3, 3, 0, 0, 2, 2, 0, 0, 0];
        for (start, end) in (0..12).flat_map(|start| (start..=12).map(move |end| (start, end))) {
            let mut read = vec![7; end - start];
            backend.read(start as u64, &mut read).unwrap();
            assert_eq!(read, expected[start..end]);
        }
    }
}
