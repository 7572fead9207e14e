//! Makes a recording of random logs.

use super::effects::hash_with_notices;
use crate::GroupId;
use crate::archive::put_long;
use crate::fuzzing::Script;

pub const ENTRIES_PER_CHECKPOINT: u64 = 40;

/// Every seventh seed gives a metadata group.
pub fn script_bytes(seed: u64) -> (GroupId, Vec<u8>) {
    let (mut random, group) = (fastrand::Rng::with_seed(seed), u64::from(!seed.is_multiple_of(7)));
    (GroupId(group), Vec::from_iter((0..if group == 0 { 1500 } else { 6000 }).map(|_| random.u8(..))))
}

/// Each entry is its group, index, time, the hash of its effects, its data, and the checkpoint after it or nothing.
/// An entry with the index 1 begins another log.
pub fn logs(seeds: &[u64]) -> Vec<u8> {
    let mut out = Vec::new();
    for &seed in seeds {
        let (group, bytes) = script_bytes(seed);
        let mut script = Script::new(group, &bytes);
        while let Some((entry, effects)) = script.next() {
            let hash = hash_with_notices(&effects);
            out.extend([group.0, entry.index, entry.time.0, hash].map(u64::to_be_bytes).as_flattened());
            put_long(&mut out, &entry.data);
            let is_due = entry.index.is_multiple_of(ENTRIES_PER_CHECKPOINT);
            put_long(&mut out, &if is_due { script.machine.to_bytes() } else { Vec::new() });
        }
    }
    out
}
