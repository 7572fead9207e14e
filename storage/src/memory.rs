//! Files that last only as long as the process, for a broker that is given no directory.

use crate::{Disk, File, Space};
use parking_lot::{Mutex, RwLock};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Result};
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Debug, Default)]
pub struct MemoryDisk(Mutex<BTreeMap<PathBuf, Arc<dyn File>>>);

#[derive(Default)]
struct MemoryFile(RwLock<Vec<u8>>);

impl std::fmt::Debug for MemoryFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes in memory", self.0.read().len())
    }
}

impl Disk for MemoryDisk {
    fn open(&self, path: &Path) -> Result<Arc<dyn File>> {
        Ok(self.0.lock().get(path).ok_or(ErrorKind::NotFound)?.clone())
    }

    fn create(&self, path: &Path) -> Result<Arc<dyn File>> {
        let file = Arc::new(MemoryFile::default());
        self.0.lock().insert(path.into(), file.clone());
        Ok(file)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let mut files = self.0.lock();
        let file = files.remove(from).ok_or(ErrorKind::NotFound)?;
        files.insert(to.into(), file);
        Ok(())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        Ok(self.0.lock().remove(path).map(drop).ok_or(ErrorKind::NotFound)?)
    }

    fn list(&self, directory: &Path) -> Result<Vec<String>> {
        let files = self.0.lock();
        let names = files.keys().filter_map(|path| path.strip_prefix(directory).ok()?.iter().next()?.to_str());
        Ok(names.collect::<BTreeSet<_>>().into_iter().map(String::from).collect())
    }

    fn create_directory(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn remove_directory(&self, directory: &Path) -> Result<()> {
        self.0.lock().retain(|path, _| !path.starts_with(directory));
        Ok(())
    }

    fn sync_directory(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    /// Reports unlimited space, since the memory alarm is what bounds these files.
    fn space(&self, _: &Path) -> Result<Space> {
        Ok(Space { free: u64::MAX, total: u64::MAX })
    }

    fn lock(&self, _: &Path) -> Result<Option<Box<dyn Any + Send + Sync>>> {
        Ok(Some(Box::new(())))
    }
}

impl File for MemoryFile {
    fn size(&self) -> Result<u64> {
        Ok(self.0.read().len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let bytes = self.0.read();
        out.copy_from_slice(bytes.get(offset as usize..offset as usize + out.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let (mut bytes, end) = (self.0.write(), offset as usize + data.len());
        if bytes.len() < end {
            bytes.resize(end, 0);
        }
        bytes[offset as usize..end].copy_from_slice(data);
        Ok(())
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.0.write().resize(size as usize, 0);
        Ok(())
    }

    fn allocate(&self, size: u64) -> Result<()> {
        self.resize(size)
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }
}
