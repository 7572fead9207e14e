//! One redb file of entries.
//!
//! Its one table maps (index, piece) to bytes, and an entry is one or more [blocks](crate::block) of pieces. Each commit
//! ends with the log's [`Tail`]. A segment is written by one process and never again.

use crate::backend::{Growing, Overlay, ReadOnly, Rewriting, Writable};
use crate::block::{Assembly, Block, PIECES_PER_BLOCK, crc};
use crate::error::At;
use crate::manifest::file_number;
use crate::{Bodies, Disk, Error, File, Result, Tail, block};
use lockstep_protocol::archive::{Decode, Encode};
use lockstep_protocol::log::Entry;
use lockstep_protocol::message::Span;
use parking_lot::{RwLock, RwLockWriteGuard};
use redb::{AccessGuard, Database, Durability, ReadOnlyDatabase, ReadOnlyTable, Table, TableDefinition};
use redb::{ReadableDatabase, ReadableTable};
use std::iter::{Peekable, repeat};
use std::ops::{Range, RangeInclusive};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

type Key = (u64, u32);
type Row<'a> = std::result::Result<(AccessGuard<'a, Key>, AccessGuard<'a, &'static [u8]>), redb::StorageError>;
const ENTRIES: TableDefinition<Key, &[u8]> = TableDefinition::new("entries");
pub const TAIL_PIECE: u32 = u32::MAX;

/// Readers keep their own cache of whole entries, so redb's only has to hold the branches.
const CACHE_BYTES: usize = 1 << 20;

/// Half of this cache holds the pages that have yet to be written.
const WRITE_CACHE_BYTES: usize = 4 << 20;

/// A transaction's pages have to fit in the cache, or redb writes them early, reads them back and writes them again.
const TRANSACTION_BYTES: usize = WRITE_CACHE_BYTES / 4;

/// redb rounds a page up to a power of two, so pieces just under one waste the least.
pub const PIECE_BYTES: RangeInclusive<usize> = 4 << 10..=256 << 10;
const PAGE_OVERHEAD: usize = 64;

enum Handle {
    Closed,
    Writable(Database),
    Sealed(ReadOnlyDatabase),
    /// A segment that its writer never closed, recovered in memory.
    Recovered(Database),
}

pub struct Segment {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    number: u64,
    /// Whether to verify all of redb's checksums on opening.
    verifies: bool,
    handle: RwLock<Handle>,
    /// The file, if this process created the segment.
    file: Option<Arc<Growing>>,
}

impl Segment {
    pub fn existing(disk: Arc<dyn Disk>, path: PathBuf, verifies: bool) -> Self {
        let number =
            path.file_name().and_then(|name| file_number(name.to_str()?)).expect("a segment is named by its number");
        Self { disk, path, number, verifies, handle: RwLock::new(Handle::Closed), file: None }
    }

    /// Creates a segment, writing over whatever the file holds.
    pub fn create(disk: Arc<dyn Disk>, path: PathBuf, file: Arc<dyn File>) -> Result<Self> {
        let (file, mut segment) = (Growing::new(file).at(&path)?, Self::existing(disk, path, false));
        segment.file = Some(file.clone());
        let create = || Ok(segment.builder().set_cache_size(WRITE_CACHE_BYTES).create_with_backend(Writable(file))?);
        *segment.handle.write() = Handle::Writable(segment.guarded(create)?);
        Ok(segment)
    }

    /// Frees the space that the file has beyond the segment's own pages.
    pub fn trim(&self) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |file| file.trim().at(&self.path))
    }

    /// Whether the file is mostly left over from a larger segment.
    pub fn is_oversized(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.is_oversized())
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes the entries and the tail, and syncs.
    pub fn commit(&self, entries: &[Entry], tail: Option<&Tail>) -> Result<()> {
        let Handle::Writable(database) = &*self.handle.read() else { return Err(Error::Closed) };
        let split = |entry| repeat(entry).zip(block::split(self.number, entry, self.is_thin()));
        let mut blocks = entries.iter().flat_map(split).peekable();
        self.guarded(|| {
            loop {
                let (mut transaction, mut bytes) = (database.begin_write()?, 0);
                let mut table = transaction.open_table(ENTRIES)?;
                let fits = |bytes, block: &Block| bytes == 0 || bytes + block.data.len() <= TRANSACTION_BYTES;
                while let Some((entry, block)) = blocks.next_if(|(_, block)| fits(bytes, block)) {
                    bytes += block.data.len();
                    insert(&mut table, entry.index, &block)?;
                }
                let is_last = blocks.peek().is_none();
                if let Some(tail) = tail.filter(|_| is_last) {
                    let encoded = tail.encode();
                    let crc = crc(self.number, tail.last_index, &[&encoded]);
                    table.insert((tail.last_index, TAIL_PIECE), &[&encoded[..], &crc].concat()[..])?;
                }
                drop(table);
                if is_last {
                    return Ok(transaction.commit()?);
                }
                // The last transaction's sync covers this one, and a crash before that loses them all together.
                transaction.set_durability(Durability::None)?;
                transaction.commit()?;
            }
        })
    }

    /// Returns the entries that are here, in order, stopping once they reach `bytes_max`.
    pub fn entries(&self, indexes: RangeInclusive<u64>, bytes_max: usize) -> Result<Vec<Entry>> {
        self.read(|table| {
            let mut rows = table.range((*indexes.start(), 0)..(*indexes.end(), TAIL_PIECE))?.peekable();
            let (mut entries, mut bytes) = (Vec::new(), 0);
            while bytes < bytes_max
                && let Some(assembly) = self.assemble(&mut rows)?
            {
                let entry = assembly.into_entry().map_err(corrupted)?;
                bytes += entry.weight();
                entries.push(entry);
            }
            Ok(entries)
        })
    }

    /// Returns the messages in these blocks of an entry, or in all of it if it is one block. `None` if it is not here.
    pub fn bodies(&self, Span { index, first_block, last_block }: Span) -> Result<Option<Bodies>> {
        // A thin entry keeps each message whole, in the block in which it began.
        let last_block = if self.is_thin() { first_block } else { last_block };
        let pieces = first_block * PIECES_PER_BLOCK..(last_block + 1) * PIECES_PER_BLOCK;
        self.read(|table| {
            let read = |pieces: Range<u32>| {
                self.assemble(&mut table.range((index, pieces.start)..(index, pieces.end))?.peekable())
            };
            let assembly = match read(pieces)? {
                Some(part) if part.covers(first_block..=last_block) => Some(part),
                _ => read(0..TAIL_PIECE)?.map(Assembly::whole).transpose().map_err(corrupted)?,
            };
            Ok(assembly.map(|assembly| assembly.into_bodies(self.is_thin())))
        })
    }

    /// Returns the indexes of the first and last rows.
    pub fn extent(&self) -> Result<RangeInclusive<u64>> {
        self.read(|table| {
            let (first, last) = table.first()?.zip(table.last()?).ok_or_else(|| corrupted("it is empty"))?;
            Ok(first.0.value().0..=last.0.value().0)
        })
    }

    /// Whether the writer died without closing the segment. Valid only after a read.
    pub fn is_recovered(&self) -> bool {
        matches!(*self.handle.read(), Handle::Recovered(_))
    }

    pub fn is_thin(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension == "bodies")
    }

    /// Takes the blocks of the next entry off the rows.
    fn assemble<'a>(&self, rows: &mut Peekable<impl Iterator<Item = Row<'a>>>) -> RedbResult<Option<Assembly>> {
        let key_of = |row: &Row| row.as_ref().ok().map(|(key, _)| key.value());
        while rows.next_if(|row| key_of(row).is_some_and(|(_, piece)| piece == TAIL_PIECE)).is_some() {}
        let Some(first) = rows.next().transpose()? else { return Ok(None) };
        let (index, mut pieces) = (first.0.value().0, vec![first]);
        // An error is taken too, so that it is not mistaken for the end of the entry.
        let continues = |row: &Row| key_of(row).is_none_or(|key| key < (index, TAIL_PIECE) && key.0 == index);
        while let Some(row) = rows.next_if(continues) {
            pieces.push(row?);
        }
        let pieces = Vec::from_iter(pieces.iter().map(|(key, value)| (key.value().1, value.value())));
        Assembly::of(self.number, index, &pieces).map(Some).map_err(corrupted)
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
            Handle::Writable(database) => self.guarded(|| Ok(database.close()?)),
            other => self.release(other),
        }
        .and(self.trim())
    }

    /// Makes sure that all that can be read of the segment is on the disk.
    ///
    /// After a failed sync Linux keeps the pages and marks them clean, so that only writing them again gets them there.
    pub fn write_again(&self) -> Result<()> {
        assert!(self.verifies, "it is verifying that reads every page");
        let file = self.disk.open(&self.path).expected_at(&self.path)?;
        self.release(self.open(Arc::new(Rewriting(file.clone())))?)?;
        file.sync().at(&self.path)
    }

    /// Closes the segment as a crash would.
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
        let result = self.guarded(|| {
            let transaction = match &*handle {
                Handle::Writable(database) | Handle::Recovered(database) => database.begin_read()?,
                Handle::Sealed(database) => database.begin_read()?,
                Handle::Closed => return Err(redb::Error::DatabaseClosed),
            };
            read(&transaction.open_table(ENTRIES)?)
        });
        // After one I/O error redb refuses every read, until the file is opened again.
        if matches!(result, Err(Error::Io { .. })) && !matches!(*handle, Handle::Writable(_)) {
            drop(handle);
            self.release(std::mem::replace(&mut *self.handle.write(), Handle::Closed))?;
        }
        result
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

    fn release(&self, handle: Handle) -> Result<()> {
        self.guarded(|| {
            drop(handle);
            Ok(())
        })
    }

    fn builder(&self) -> redb::Builder {
        let mut builder = redb::Builder::new();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(self.verifies);
        builder
    }

    /// Runs redb and reports its errors and panics as damage where they can be, since redb trusts what it reads.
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

fn insert(table: &mut Table<Key, &[u8]>, index: u64, block: &Block) -> RedbResult<()> {
    let (mut rest, mut piece) = (block.data, block.number * PIECES_PER_BLOCK);
    while rest.len() + PAGE_OVERHEAD >= *PIECE_BYTES.start() {
        let page = (1 << (rest.len() + PAGE_OVERHEAD).ilog2()).min(*PIECE_BYTES.end());
        let (front, back) = rest.split_at(page - PAGE_OVERHEAD);
        table.insert((index, piece), front)?;
        (rest, piece) = (back, piece + 1);
    }
    Ok(table.insert((index, piece), &[rest, &block.trailer].concat()[..]).map(drop)?)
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
