//! One redb file of entries.
//!
//! Its one table maps (index, piece) to bytes. An entry is its data, then its term, time and a CRC, since redb verifies
//! nothing when it reads. Each commit ends with the log's [`Tail`]. A segment is written by one process and never again.

use crate::backend::{Growing, Overlay, ReadOnly, Rewriting, Writable};
use crate::error::At;
use crate::manifest::file_number;
use crate::{Disk, Error, File, Result, Tail};
use lockstep_protocol::archive::{Cursor, Decode, Encode};
use lockstep_protocol::{LogTime, log::Entry};
use parking_lot::{RwLock, RwLockWriteGuard};
use redb::{Database, ReadOnlyDatabase, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

type Key = (u64, u32);
const ENTRIES: TableDefinition<Key, &[u8]> = TableDefinition::new("entries");
pub const TAIL_PIECE: u32 = u32::MAX;

/// Readers keep their own cache of whole entries, so redb's only has to hold the branches.
const CACHE_BYTES: usize = 1 << 20;

/// Half of it holds the pages of a commit. Those that do not fit are written early, and read back for their checksums.
const WRITE_CACHE_BYTES: usize = 4 << 20;

/// redb rounds a page up to a power of two, so pieces just under one waste the least.
pub const PIECE_BYTES: RangeInclusive<usize> = 4 << 10..=256 << 10;
const PAGE_OVERHEAD: usize = 64;

const TRAILER_LEN: usize = 20;

enum Handle {
    Closed,
    Writable(Database),
    Sealed(ReadOnlyDatabase),
    /// Never closed by its writer, and recovered in memory.
    Recovered(Database),
}

pub struct Segment {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    number: u64,
    /// Whether to verify all of redb's checksums on opening.
    verifies: bool,
    handle: RwLock<Handle>,
    /// Present if this process created it.
    file: Option<Arc<Growing>>,
}

impl Segment {
    pub fn existing(disk: Arc<dyn Disk>, path: PathBuf, verifies: bool) -> Self {
        let number =
            path.file_name().and_then(|name| file_number(name.to_str()?)).expect("a segment is named by its number");
        Self { disk, path, number, verifies, handle: RwLock::new(Handle::Closed), file: None }
    }

    /// Whatever the file holds is written over.
    pub fn create(disk: Arc<dyn Disk>, path: PathBuf, file: Arc<dyn File>) -> Result<Self> {
        let (file, mut segment) = (Growing::new(file).at(&path)?, Self::existing(disk, path, false));
        segment.file = Some(file.clone());
        let create = || Ok(segment.builder().set_cache_size(WRITE_CACHE_BYTES).create_with_backend(Writable(file))?);
        *segment.handle.write() = Handle::Writable(segment.guarded(create)?);
        Ok(segment)
    }

    /// Gives back the space that its file has beyond its own pages.
    pub fn trim(&self) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.trim().at(&self.path))
    }

    /// Whether its file is mostly what a larger segment left.
    pub fn is_oversized(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.is_oversized())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes and syncs.
    pub fn commit(&self, entries: &[Entry], tail: Option<&Tail>) -> Result<()> {
        let Handle::Writable(database) = &*self.handle.read() else { return Err(Error::Closed) };
        self.guarded(|| {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(ENTRIES)?;
            for entry in entries {
                let (mut rest, mut piece) = (&entry.data[..], 0);
                while rest.len() + PAGE_OVERHEAD >= *PIECE_BYTES.start() {
                    let page = (1 << (rest.len() + PAGE_OVERHEAD).ilog2()).min(*PIECE_BYTES.end());
                    let (front, back) = rest.split_at(page - PAGE_OVERHEAD);
                    table.insert((entry.index, piece), front)?;
                    (rest, piece) = (back, piece + 1);
                }
                let stamp = [entry.term.to_be_bytes(), entry.time.0.to_be_bytes()].concat();
                let crc = crc(self.number, entry.index, &[&entry.data, &stamp]);
                table.insert((entry.index, piece), &[rest, &stamp, &crc].concat()[..])?;
            }
            if let Some(tail) = tail {
                let encoded = tail.encode();
                let crc = crc(self.number, tail.last_index, &[&encoded]);
                table.insert((tail.last_index, TAIL_PIECE), &[&encoded[..], &crc].concat()[..])?;
            }
            drop(table);
            Ok(transaction.commit()?)
        })
    }

    /// The entries that are here, in order, stopping once they reach `bytes_max`.
    pub fn entries(&self, indexes: RangeInclusive<u64>, bytes_max: usize) -> Result<Vec<Entry>> {
        self.read(|table| {
            let rows = table.range((*indexes.start(), 0)..(*indexes.end(), TAIL_PIECE))?;
            let (mut entries, mut pieces, mut bytes) = (Vec::new(), Vec::new(), 0);
            let mut rows = rows.peekable();
            while bytes < bytes_max
                && let Some(row) = rows.next()
            {
                let (key, value) = row?;
                let (index, piece) = key.value();
                if piece == TAIL_PIECE {
                    continue;
                }
                pieces.push(value);
                if !matches!(rows.peek(), Some(Ok((next, _))) if next.value() == (index, piece + 1)) {
                    if let Some(Err(_)) = rows.peek() {
                        rows.next().transpose()?;
                    }
                    let entry = assemble(
                        self.number,
                        index,
                        pieces.iter().map(|piece| piece.value()).collect::<Vec<_>>().concat(),
                    )?;
                    pieces.clear();
                    bytes += entry.weight();
                    entries.push(entry);
                }
            }
            Ok(entries)
        })
    }

    pub fn tail(&self) -> Result<Tail> {
        self.read(|table| {
            let (key, value) = table.last()?.ok_or_else(|| corrupted("it is empty"))?;
            match value.value().split_last_chunk() {
                Some((encoded, found)) if *found == crc(self.number, key.value().0, &[encoded]) => {
                    Tail::decode(encoded).map_err(corrupted)
                }
                _ => Err(corrupted("its last record has the wrong CRC")),
            }
        })
    }

    /// Frees the memory of an open segment. A writable one gets its closing commit, and is quick to open from then on.
    pub fn close(&self) -> Result<()> {
        match std::mem::replace(&mut *self.handle.write(), Handle::Closed) {
            Handle::Writable(database) => self.guarded(|| Ok(database.close()?)).and(self.trim()),
            other => self.guarded(|| {
                drop(other);
                Ok(())
            }),
        }
    }

    /// Makes sure that what can be read of it is on the disk.
    ///
    /// After a failed sync Linux keeps the pages and marks them clean, so that only writing them again gets them there.
    pub fn write_again(&self) -> Result<()> {
        assert!(self.verifies, "it is verifying that reads every page");
        let file = self.disk.open(&self.path).expected_at(&self.path)?;
        let handle = self.open(Arc::new(Rewriting(file.clone())))?;
        self.guarded(|| {
            drop(handle);
            Ok(())
        })?;
        file.sync().at(&self.path)
    }

    /// Closes it as a crash would.
    pub fn abandon(&self) {
        self.file.iter().for_each(|file| file.abandon());
        let _ = self.close();
    }

    fn read<T>(&self, read: impl FnOnce(&ReadOnlyTable<Key, &[u8]>) -> RedbResult<T>) -> Result<T> {
        let mut handle = self.handle.read();
        if matches!(*handle, Handle::Closed) {
            drop(handle);
            let mut exclusive = self.handle.write();
            if matches!(*exclusive, Handle::Closed) {
                *exclusive = self.open(self.disk.open(&self.path).expected_at(&self.path)?)?;
            }
            handle = RwLockWriteGuard::downgrade(exclusive);
        }
        self.guarded(|| {
            let transaction = match &*handle {
                Handle::Writable(database) | Handle::Recovered(database) => database.begin_read()?,
                Handle::Sealed(database) => database.begin_read()?,
                Handle::Closed => return Err(redb::Error::DatabaseClosed),
            };
            read(&transaction.open_table(ENTRIES)?)
        })
    }

    fn open(&self, file: Arc<dyn File>) -> Result<Handle> {
        self.guarded(|| match self.builder().open_read_only_with_backend(ReadOnly(file.clone())) {
            Ok(database) => Ok(Handle::Sealed(database)),
            Err(
                redb::DatabaseError::RepairAborted | redb::DatabaseError::Storage(redb::StorageError::Corrupted(_)),
            ) => Ok(Handle::Recovered(self.builder().create_with_backend(Overlay::new(file)?)?)),
            Err(error) => Err(error.into()),
        })
    }

    fn builder(&self) -> redb::Builder {
        let mut builder = redb::Builder::new();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(self.verifies);
        builder
    }

    /// redb trusts what it reads, so damage can surface as any error, or as a panic.
    fn guarded<T>(&self, work: impl FnOnce() -> RedbResult<T>) -> Result<T> {
        match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(redb::Error::Io(error))) => Err(error).expected_at(&self.path),
            Ok(Err(error @ (redb::Error::PreviousIo | redb::Error::DatabaseClosed | redb::Error::Backend(_)))) => {
                Err(std::io::Error::other(error.to_string())).at(&self.path)
            }
            Ok(Err(redb::Error::Corrupted(cause))) => Err(Error::damaged(&self.path, cause)),
            Ok(Err(error)) => Err(Error::damaged(&self.path, error)),
            Err(_) => Err(Error::damaged(&self.path, "redb cannot read it")),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.abandon();
    }
}

type RedbResult<T> = std::result::Result<T, redb::Error>;

fn corrupted(cause: impl ToString) -> redb::Error {
    redb::Error::Corrupted(cause.to_string())
}

/// Covers the index, so that a damaged key is noticed, and the number, so that nothing passes from a reused file's past.
fn crc(segment: u64, index: u64, parts: &[&[u8]]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    [segment, index].iter().for_each(|number| hasher.update(&number.to_be_bytes()));
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_be_bytes()
}

pub fn assemble(segment: u64, index: u64, mut stored: Vec<u8>) -> RedbResult<Entry> {
    let wrong_crc = || corrupted(format!("entry {index} has the wrong CRC"));
    let data_len = stored.len().checked_sub(TRAILER_LEN).ok_or_else(wrong_crc)?;
    let mut trailer = Cursor(&stored[data_len..]);
    let (term, time) = (trailer.u64().map_err(corrupted)?, LogTime(trailer.u64().map_err(corrupted)?));
    if trailer.0 != crc(segment, index, &[&stored[..stored.len() - 4]]) {
        return Err(wrong_crc());
    }
    stored.truncate(data_len);
    Ok(Entry { index, term, time, data: stored.into() })
}
