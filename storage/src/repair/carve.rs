//! Finds entries in a segment that redb may refuse to open, by looking at every page for a leaf.
//!
//! This relies on redb's documented leaf layout: a type byte, padding, a count, the end of each value, the keys, and the
//! values. Pages that were freed may still be found, so a piece can have several candidates. The entry's CRC picks.

use crate::block::{Assembly, PIECES_PER_BLOCK};
use crate::segment::{PIECE_BYTES, TAIL_PIECE};
use lockstep_protocol::log::Entry;
use std::collections::BTreeMap;

const LEAF: u8 = 1;
const LEAF_HEADER_LEN: usize = 4;
const KEY_LEN: usize = 12;

/// How many ways of putting an entry together are tried.
const ATTEMPTS_MAX: usize = 16;

type Pieces<'a> = BTreeMap<u32, Vec<&'a [u8]>>;

pub(super) fn carve(segment: u64, file: &[u8]) -> BTreeMap<u64, Entry> {
    let mut found: BTreeMap<u64, Pieces> = BTreeMap::new();
    for start in (0..file.len()).step_by(*PIECE_BYTES.start()) {
        for (index, piece, value) in leaf(&file[start..]).filter(|(_, piece, _)| *piece != TAIL_PIECE) {
            let candidates = found.entry(index).or_default().entry(piece).or_default();
            if !candidates.contains(&value) {
                candidates.push(value);
            }
        }
    }
    found.into_iter().filter_map(|(index, pieces)| Some((index, put_together(segment, index, &pieces)?))).collect()
}

/// Returns the rows of the leaf that begins here, leaving out those whose bounds make no sense.
fn leaf(page: &[u8]) -> impl Iterator<Item = (u64, u32, &[u8])> {
    let count = match page {
        [LEAF, _, low, high, ..] => usize::from(u16::from_le_bytes([*low, *high])),
        _ => 0,
    };
    let keys = LEAF_HEADER_LEN + 4 * count;
    let values = keys + KEY_LEN * count;
    let word = move |at: usize| Some(u32::from_le_bytes(*page.get(at..)?.first_chunk()?));
    let end_of = move |row: usize| word(LEAF_HEADER_LEN + 4 * row).map(|end| end as usize);
    (0..count).filter_map(move |row| {
        let (start, end) = (if row == 0 { values } else { end_of(row - 1)? }, end_of(row)?);
        let key = keys + KEY_LEN * row;
        let value = page.get(start..end).filter(|_| start >= values && end <= 2 * *PIECE_BYTES.end())?;
        Some((u64::from_le_bytes(*page.get(key..)?.first_chunk()?), word(key + 8)?, value))
    })
}

fn put_together(segment: u64, index: u64, pieces: &Pieces) -> Option<Entry> {
    let ways = pieces.values().fold(1usize, |ways, candidates| ways.saturating_mul(candidates.len()));
    (0..ways.min(ATTEMPTS_MAX)).find_map(|mut way| {
        let (mut chosen, mut next) = (Vec::new(), 0);
        for (&piece, candidates) in pieces {
            if piece == next || piece % PIECES_PER_BLOCK == 0 {
                chosen.push((piece, candidates[way % candidates.len()]));
                (way, next) = (way / candidates.len(), piece + 1);
            }
        }
        Assembly::of(segment, index, &chosen).and_then(Assembly::into_entry).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Disk, MemoryDisk, segment::Segment};
    use std::sync::Arc;

    #[test]
    fn what_a_reused_file_held_before_is_not_found() {
        let disk = Arc::new(MemoryDisk::default());
        let file = disk.create("/file".as_ref()).unwrap();
        let entry = |index| Entry { index, term: 1, time: Default::default(), data: vec![index as u8; 3000].into() };
        for (name, indexes) in [("1.log", 1..50), ("2.log", 50..52)] {
            let segment = Segment::create(disk.clone(), name.into(), file.clone()).unwrap();
            segment.commit(&Vec::from_iter(indexes.map(entry)), None).unwrap();
        }
        let bytes = file.read_all().unwrap();
        assert!(carve(1, &bytes).len() > 30, "the old pages are still there");
        assert_eq!(Vec::from_iter(carve(2, &bytes).into_values()), [entry(50), entry(51)]);
    }
}
