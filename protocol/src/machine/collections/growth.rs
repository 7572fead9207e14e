//! How chunks grow. A message enters all the queues of a fan-out in one step, so they must not all allocate or copy then.

use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A chunk of this length is cheap enough to copy in every queue at once.
pub const SHORT_CHUNK_LEN: usize = 32;

/// How long a list's last chunk may become. One that a checkpoint shares would have to be copied first.
#[inline]
pub fn last_chunk_len_max<T>(chunk: &Arc<T>, if_unshared: usize) -> usize {
    if Arc::strong_count(chunk) > 1 { SHORT_CHUNK_LEN } else { if_unshared }
}

/// For how many more items a full chunk makes room: one to three times `len / divisor`. Its address chooses, since the queues
/// of a fan-out are alike in all else. That decides a capacity alone, which no result of the machine depends on.
pub fn room_for<T>(chunk: &T, len: usize, divisor: usize) -> usize {
    let share = xxh3_64_with_seed(&std::ptr::from_ref(chunk).addr().to_le_bytes(), len as u64) as u8;
    (len / divisor).max(2) * (128 + usize::from(share)) / 128
}
