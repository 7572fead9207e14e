//! The file system, behind traits so that a simulated one can take its place.

use std::any::Any;
use std::fmt::Debug;
use std::fs::{self, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;
use std::sync::Arc;

pub trait Disk: Debug + Send + Sync {
    /// Opens a file that exists, for reading and writing.
    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    /// Creates a file, or empties it. The name lasts once its directory is synced.
    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Returns the names in a directory, sorted.
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    /// Creates a directory and its parents, durably.
    fn create_directory(&self, directory: &Path) -> io::Result<()>;
    /// Removes a directory with all that is in it.
    fn remove_directory(&self, directory: &Path) -> io::Result<()>;
    fn sync_directory(&self, directory: &Path) -> io::Result<()>;
    fn space(&self, directory: &Path) -> io::Result<Space>;
    /// Locks a file until the result is dropped. `None` if somebody else holds it.
    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Any + Send + Sync>>>;
}

/// The size of a file system, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}

pub trait File: Debug + Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Fills all of `out`.
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()>;
    fn resize(&self, size: u64) -> io::Result<()>;
    /// Grows the file to this size, and unlike `resize` takes the space for it at once.
    fn allocate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;

    fn read_all(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size()? as usize];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }
}

#[derive(Debug)]
pub struct OsDisk;

impl Disk for OsDisk {
    fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(OpenOptions::new().read(true).write(true).open(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(OpenOptions::new().read(true).write(true).create(true).truncate(true).open(path)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let names = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        let directory = std::path::absolute(directory)?;
        if directory.exists() && !directory.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let missing = directory.ancestors().take_while(|path| !path.is_dir()).count();
        // Messages and password hashes are nobody else's business.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        directory.ancestors().skip(1).take(missing).try_for_each(|parent| self.sync_directory(parent))
    }

    fn remove_directory(&self, directory: &Path) -> io::Result<()> {
        fs::remove_dir_all(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        fs::File::open(directory)?.sync_all()
    }

    fn space(&self, directory: &Path) -> io::Result<Space> {
        let stats = rustix::fs::statvfs(directory)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stats.f_frsize);
        Ok(Space { free: bytes(stats.f_bavail), total: bytes(stats.f_blocks) })
    }

    fn lock(&self, path: &Path) -> io::Result<Option<Box<dyn Any + Send + Sync>>> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Box::new(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        // A sector that stays unreadable counts as damage, since trying again will not cure it.
        let is_io = |error: &io::Error| error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error());
        match read_at_speed(self, offset, out).or_else(|_| self.read_exact_at(out, offset)) {
            Err(error) if is_io(&error) => Err(io::Error::new(io::ErrorKind::InvalidData, error)),
            result => result,
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.write_all_at(data, offset)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, size)?)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// Reads around a slow path: on AMD's Zen the kernel copies five times slower to an address 1 to 31 bytes further into
/// its page than the source. redb's buffers start 16 bytes in, so they are filled further along and moved back.
fn read_at_speed(file: &fs::File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    const PAGE: u64 = 4 << 10;
    const SHIFT: usize = 64;
    const WORTH_A_SECOND_READ: usize = 16 << 10;

    let lead = (out.as_ptr().addr() as u64).wrapping_sub(offset) % PAGE;
    if out.len() < WORTH_A_SECOND_READ || !(1..32).contains(&lead) {
        return file.read_exact_at(out, offset);
    }
    let front_len = out.len() - SHIFT;
    file.read_exact_at(&mut out[SHIFT..], offset)?;
    out.copy_within(SHIFT.., 0);
    file.read_exact_at(&mut out[front_len..], offset + front_len as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_gives_the_same_wherever_its_buffer_lies() {
        const LEN: usize = 20_000;
        let stored: Vec<u8> = (0..LEN + 100).map(|at| (at % 251) as u8).collect();
        let file = tempfile::tempfile().unwrap();
        File::write(&file, 0, &stored).unwrap();
        let mut room = vec![0; 4096 + LEN];
        for start in 0..4096 {
            let out = &mut room[start..][..LEN];
            out.fill(0);
            File::read(&file, 100, out).unwrap();
            assert!(out == &stored[100..], "at {start}");
            assert_eq!(File::read(&file, 101, out).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        }
    }
}
