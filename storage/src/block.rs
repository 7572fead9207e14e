//! How an entry is stored in the rows of a segment.
//!
//! A block is some of the entry's data, and then its term, its time and a CRC, since redb verifies nothing when it
//! reads. An entry over [`BLOCK_BYTES`] has several, so that a message can be read without the rest. Version 1 stored
//! every entry as one.

use crate::Bodies;
use crate::bodies::thin_block_ends;
use lockstep_protocol::LogTime;
use lockstep_protocol::log::Entry;
use lockstep_protocol::message::{BLOCK_BYTES, Span};
use std::ops::RangeInclusive;

/// A piece's number is its block's number times this, plus its position within the block.
pub const PIECES_PER_BLOCK: u32 = 1 << 16;
const STAMP_LEN: usize = 16;
const TRAILER_LEN: usize = STAMP_LEN + 4;

pub struct Block<'a> {
    pub number: u32,
    pub data: &'a [u8],
    pub trailer: [u8; TRAILER_LEN],
}

/// A block's place in its entry, which its CRC covers unless it is the only block.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Only,
    Inner,
    Last,
}

/// Consecutive blocks of one entry, whose CRCs have been verified.
pub struct Assembly {
    entry: Entry,
    blocks: RangeInclusive<u32>,
    has_end: bool,
}

pub fn split(segment: u64, entry: &Entry, is_thin: bool) -> impl Iterator<Item = Block<'_>> {
    let (len, step) = (entry.data.len(), BLOCK_BYTES as usize);
    let inner_ends = match len > step {
        true if is_thin => thin_block_ends(&entry.data),
        true => (step..len).step_by(step).collect(),
        false => Vec::new(),
    };
    let (last, mut start) = (inner_ends.len() as u32, 0);
    (0..).zip(inner_ends.into_iter().chain([len])).map(move |(number, end)| {
        let (data, mut trailer) = (&entry.data[std::mem::replace(&mut start, end)..end], [0; TRAILER_LEN]);
        trailer[..STAMP_LEN].copy_from_slice([entry.term, entry.time.0].map(u64::to_be_bytes).as_flattened());
        let place = match last {
            0 => Place::Only,
            _ if number == last => Place::Last,
            _ => Place::Inner,
        };
        let crc = place.crc(hasher(segment, entry.index, &[data, &trailer[..STAMP_LEN]]), number);
        trailer[STAMP_LEN..].copy_from_slice(&crc);
        Block { number, data, trailer }
    })
}

impl Place {
    fn crc(self, mut content: crc32fast::Hasher, block: u32) -> [u8; 4] {
        if self != Self::Only {
            content.update(&(2 * block + u32::from(self == Self::Last)).to_be_bytes());
        }
        content.finalize().to_be_bytes()
    }
}

impl Assembly {
    /// Verifies and joins one or more pieces, which come in order with their numbers.
    pub fn of(segment: u64, index: u64, pieces: &[(u32, &[u8])]) -> Result<Self, String> {
        let wrong_crc = || format!("entry {index} has the wrong CRC");
        let first = pieces.first().ok_or_else(wrong_crc)?.0 / PIECES_PER_BLOCK;
        let mut data = Vec::with_capacity(pieces.iter().map(|(_, bytes)| bytes.len()).sum());
        let (mut stamp, mut last, mut has_end) = ([0; STAMP_LEN], first, false);
        let blocks = pieces.chunk_by(|left, right| left.0 / PIECES_PER_BLOCK == right.0 / PIECES_PER_BLOCK);
        for (number, pieces) in (first..).zip(blocks) {
            let start = data.len();
            pieces.iter().for_each(|(_, bytes)| data.extend_from_slice(bytes));
            let (content, found) = data[start..].split_last_chunk::<4>().ok_or_else(wrong_crc)?;
            stamp = *content.last_chunk().ok_or_else(wrong_crc)?;
            let content = hasher(segment, index, &[content]);
            let mut places = [Place::Only, Place::Inner, Place::Last].into_iter().skip(usize::from(number > 0));
            let place = places.find(|place| !has_end && place.crc(content.clone(), number) == *found);
            (last, has_end) = (number, place.ok_or_else(wrong_crc)? != Place::Inner);
            data.truncate(data.len() - TRAILER_LEN);
        }
        let stamp = u128::from_be_bytes(stamp);
        let entry = Entry { index, term: (stamp >> 64) as u64, time: LogTime(stamp as u64), data: data.into() };
        Ok(Self { entry, blocks: first..=last, has_end })
    }

    pub fn covers(&self, blocks: RangeInclusive<u32>) -> bool {
        self.blocks.start() <= blocks.start() && (self.has_end || self.blocks.end() >= blocks.end())
    }

    /// Fails unless the assembly has the whole entry.
    pub fn whole(self) -> Result<Self, String> {
        if self.covers(0..=u32::MAX) { Ok(self) } else { Err(format!("entry {} is incomplete", self.entry.index)) }
    }

    pub fn into_entry(self) -> Result<Entry, String> {
        self.whole().map(|whole| whole.entry)
    }

    pub fn into_bodies(self, is_thin: bool) -> Bodies {
        let last_block = if self.has_end { u32::MAX } else { *self.blocks.end() };
        let span = Span { index: self.entry.index, first_block: *self.blocks.start(), last_block };
        Bodies::new(span, self.entry.data, is_thin)
    }
}

/// Hashes the index too, to notice a damaged key, and the segment's number, to reject a reused file's old pages.
fn hasher(segment: u64, index: u64, parts: &[&[u8]]) -> crc32fast::Hasher {
    let mut hasher = crc32fast::Hasher::new();
    [segment, index].iter().for_each(|number| hasher.update(&number.to_be_bytes()));
    parts.iter().for_each(|part| hasher.update(part));
    hasher
}

pub fn crc(segment: u64, index: u64, parts: &[&[u8]]) -> [u8; 4] {
    hasher(segment, index, parts).finalize().to_be_bytes()
}
