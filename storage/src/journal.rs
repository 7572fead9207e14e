//! The journal, in which a small append takes one write and one sync, where a commit of redb takes seven scattered pages.
//!
//! It holds the appends since the open segment's last commit. The next commit takes them along, and the journal then
//! begins again at its start. Its blocks are written over, so a sync needs nothing of the file system's own journal.

use crate::error::At;
use crate::{Disk, Error, File, Result, Tail};
use lockstep_protocol::LogTime;
use lockstep_protocol::archive::{Cursor, Decode, Encode, put_long, put_long_with};
use lockstep_protocol::log::Entry;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub const JOURNAL: &str = "entries.journal";

/// A record takes whole blocks, so that no write can tear an earlier record.
const BLOCK: usize = 4 << 10;

/// A block's first byte. Without it, a message's body could pass for a record.
const BEGINS: u8 = 1;
const CONTINUES: u8 = 2;

const BYTES_MIN: usize = 4 * BLOCK;

pub struct Journal {
    path: PathBuf,
    /// Absent if it could not be opened. Then every append is a commit.
    file: Option<Arc<dyn File>>,
    bytes_max: usize,
    /// How much of the file has been written, and where the next record goes.
    size: usize,
    end: usize,
}

/// What the journal has beyond its segment.
pub struct Pending {
    pub entries: Vec<Entry>,
    pub tail: Tail,
    blocks: Vec<u8>,
}

struct Record {
    segment: u64,
    tail: Tail,
    entries: Vec<Entry>,
    blocks: usize,
}

impl Journal {
    /// Opens the file. Unless it `has_pending` records it is made anew, and its name lasts once the directory is synced.
    pub fn open(disk: &dyn Disk, directory: &Path, segment_bytes: u64, has_pending: bool) -> Result<Self> {
        let path = directory.join(JOURNAL);
        let file = match has_pending {
            true => Some(disk.open(&path).at(&path)?),
            false => match disk.remove(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => None,
                _ => disk.create(&path).ok(),
            },
        };
        let bytes_max = (segment_bytes as usize / 256).max(BYTES_MIN).next_multiple_of(BLOCK);
        Ok(Self { path, file, bytes_max, size: 0, end: 0 })
    }

    /// Writes an append and syncs it. Returns false if it is large, does not fit or cannot be written.
    pub fn append(&mut self, segment: u64, entries: &[Entry], tail: &Tail) -> Result<bool> {
        let is_small = entries.iter().map(Entry::weight).sum::<usize>() <= BLOCK.max(self.bytes_max / 8);
        let Some(file) = self.file.clone().filter(|_| is_small) else { return Ok(false) };
        let blocks = encode(segment, entries, tail);
        let end = self.end + blocks.len();
        // A full disk is left to the segment, which may draw on the reserve.
        if end > self.bytes_max || self.grow(&*file, end).and_then(|()| file.write(self.end as u64, &blocks)).is_err() {
            return Ok(false);
        }
        file.sync().at(&self.path)?;
        self.end = end;
        Ok(true)
    }

    /// Writes a block at a time, since the kernel would keep a larger write in one page, and count all of it as changed.
    fn grow(&mut self, file: &dyn File, needed: usize) -> std::io::Result<()> {
        let size = if needed > self.size { (2 * needed).clamp(BYTES_MIN, self.bytes_max) } else { 0 };
        while self.size < size {
            file.write(self.size as u64, &[0; BLOCK])?;
            self.size += BLOCK;
        }
        Ok(())
    }

    /// Notes that a segment has synced all that the journal holds.
    pub fn begin_again(&mut self) {
        self.end = 0;
    }
}

fn encode(segment: u64, entries: &[Entry], tail: &Tail) -> Vec<u8> {
    let mut record = Vec::with_capacity(BLOCK);
    put_long_with(&mut record, |out| {
        out.extend(segment.to_be_bytes());
        put_long_with(out, |out| tail.encode_into(out));
        for entry in entries {
            out.extend([entry.index, entry.term, entry.time.0].map(u64::to_be_bytes).as_flattened());
            put_long(out, &entry.data);
        }
    });
    record.extend(crc32fast::hash(&record).to_be_bytes());
    let mut blocks = vec![0; record.len().div_ceil(BLOCK - 1) * BLOCK];
    for (block, part) in blocks.chunks_mut(BLOCK).zip(record.chunks(BLOCK - 1)) {
        block[0] = CONTINUES;
        block[1..=part.len()].copy_from_slice(part);
    }
    blocks[0] = BEGINS;
    blocks
}

/// Returns the record that begins here, if it is whole.
fn decode(bytes: &[u8]) -> Option<Record> {
    let blocks = 1 + bytes.chunks(BLOCK).skip(1).take_while(|block| block[0] == CONTINUES).count();
    let joined = Vec::from_iter(bytes.chunks(BLOCK).take(blocks).map(|block| &block[1..])).concat();
    let mut input = Cursor(&joined);
    let (content, crc) = (input.long().ok()?, input.u32().ok()?);
    let len = joined.len() - input.0.len();
    let mut input = Some(Cursor(content)).filter(|_| crc == crc32fast::hash(&joined[..len - size_of_val(&crc)]))?;
    let (segment, tail, mut entries) = (input.u64().ok()?, Tail::decode(input.long().ok()?).ok()?, Vec::new());
    while !input.0.is_empty() {
        let (index, term, time) = (input.u64().ok()?, input.u64().ok()?, LogTime(input.u64().ok()?));
        entries.push(Entry { index, term, time, data: input.long().ok()?.to_vec().into() });
    }
    Some(Record { segment, tail, entries, blocks: len.div_ceil(BLOCK - 1) })
}

/// Every record, by where it begins. One that is damaged or torn is `None`.
fn records(bytes: &[u8]) -> BTreeMap<usize, Option<Record>> {
    let starts = (0..bytes.len()).step_by(BLOCK).filter(|start| bytes[*start] == BEGINS);
    starts.map(|start| (start, decode(&bytes[start..]))).collect()
}

/// Returns the appends to this segment that redb may not have synced, and whether a torn or damaged one follows.
///
/// `sequence` is that of the segment's last commit, unless that failed. Appends after `last_synced` are left out.
pub fn recover(
    disk: &dyn Disk,
    path: &Path,
    (segment, sequence): (u64, u64),
    last_synced: u64,
) -> Result<(Option<Pending>, bool)> {
    let mut blocks = match disk.open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        opened => opened.and_then(|file| file.read_all()).expected_at(path)?,
    };
    let (mut all, mut end, mut entries, mut last) = (records(&blocks), 0, Vec::new(), None::<Tail>);
    let counts = |it: &Record| it.segment == segment && (sequence..=last_synced).contains(&it.tail.sequence);
    let is_next = |it: &Record, last: &Option<Tail>| match last {
        Some(last) => it.tail.sequence == last.sequence + 1,
        None => it.tail.sequence <= sequence + 1,
    };
    while let Some(record) = all.get_mut(&end).and_then(|record| {
        record.take_if(|it| it.segment == segment && it.tail.sequence <= last_synced && is_next(it, &last))
    }) {
        entries.extend(record.entries);
        (end, last) = (end + record.blocks * BLOCK, Some(record.tail));
    }
    if let Some(later) = all.values().flatten().find(|record| counts(record)) {
        return Err(Error::damaged(path, format!("it has lost an append before entry {}", later.tail.last_index)));
    }
    blocks.truncate(end);
    let pending = last.filter(|tail| tail.sequence >= sequence).map(|tail| Pending { entries, tail, blocks });
    Ok((pending, matches!(all.get(&end), Some(None))))
}

impl Pending {
    /// Makes sure that it is on the disk, as [`Segment::write_again`](crate::segment::Segment::write_again) does.
    pub fn write_again(&self, disk: &dyn Disk, path: &Path) -> Result<()> {
        disk.open(path).and_then(|file| file.write(0, &self.blocks).and_then(|()| file.sync())).at(path)
    }
}

/// Returns the newest segment that any record names, and all of its entries that can still be read.
pub fn carve(bytes: &[u8]) -> Option<(u64, BTreeMap<u64, Entry>)> {
    let all = Vec::from_iter(records(bytes).into_values().flatten());
    let segment = all.iter().map(|record| record.segment).max()?;
    let entries = all.into_iter().filter(|record| record.segment == segment).flat_map(|record| record.entries);
    Some((segment, entries.map(|entry| (entry.index, entry)).collect()))
}
