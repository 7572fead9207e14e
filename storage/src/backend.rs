//! How redb reaches a [`File`].

use crate::File;
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Passes everything through until it is abandoned. Then writes fail, which spares a doomed file its closing commit.
#[derive(Debug)]
pub struct Direct {
    pub file: Arc<dyn File>,
    pub abandoned: Arc<AtomicBool>,
}

impl Direct {
    fn writable(&self) -> io::Result<&dyn File> {
        if self.abandoned.load(Ordering::Acquire) { Err(io::Error::other("abandoned")) } else { Ok(&*self.file) }
    }
}

impl StorageBackend for Direct {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.file.read(offset, out)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.writable()?.resize(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.writable()?.sync()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.writable()?.write(offset, data)?)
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
