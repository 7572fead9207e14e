//! Ordered collections whose clones share memory, so a machine is cheap to copy for a checkpoint or a reader.
//!
//! Where their chunks begin depends on their history, so nothing that the machine does may depend on that.

mod chunks;
mod growth;
mod shared_map;
mod sorted_set;
mod timetable;

pub use chunks::Chunks;
pub use growth::{last_chunk_len_max, room_for};
pub use shared_map::{Shared, SharedMap, SharedSet};
pub use sorted_set::{Keyed, SortedSet};
pub use timetable::{Timed, Timetable, merge};
