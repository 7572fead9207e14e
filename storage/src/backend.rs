//! How redb reaches a [`File`].

use crate::File;
use parking_lot::{Mutex, MutexGuard};
use redb::{BackendError, StorageBackend};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The file of a segment that is being written. It may be longer than redb knows, and hold an earlier segment's pages.
///
/// That is safe because redb reaches a page only through a checksum, and after a crash takes the length from the file.
#[derive(Debug)]
pub struct Growing {
    file: Arc<dyn File>,
    /// Then writes fail, which spares a doomed file its closing commit.
    abandoned: AtomicBool,
    state: Mutex<Extent>,
}

#[derive(Debug)]
struct Extent {
    len: u64,
    file_len: u64,
    has_unsynced: bool,
}

impl Growing {
    pub fn new(file: Arc<dyn File>) -> io::Result<Arc<Self>> {
        let state = Extent { len: 0, file_len: file.size()?, has_unsynced: true }.into();
        Ok(Arc::new(Self { file, abandoned: false.into(), state }))
    }

    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Release);
    }

    pub fn is_oversized(&self) -> bool {
        let extent = self.state.lock();
        extent.file_len > 4 * extent.len
    }

    /// Gives back what lies beyond the segment's own pages.
    pub fn trim(&self) -> io::Result<()> {
        let mut extent = self.change()?;
        if extent.file_len > extent.len {
            // Whether or not this works, no more than that is counted on.
            extent.file_len = extent.len;
            self.file.resize(extent.len)?;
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
        Ok(self.0.file.read(offset, out)?)
    }

    /// redb would shrink a file that it has just doubled, and pay a sync to grow it again.
    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut extent = self.0.extent()?;
        if len > extent.file_len {
            extent.has_unsynced = true;
            self.0.file.resize(len)?;
            extent.file_len = len;
        }
        extent.len = len;
        Ok(())
    }

    /// redb also asks for one after each growth, which may have changed nothing.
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
