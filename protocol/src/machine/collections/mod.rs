//! Ordered collections whose clones share their memory, so that copying a machine for a checkpoint or a reader is cheap.
//!
//! Where their chunks begin depends on their history, so nothing that the machine does may depend on that.

mod chunks;
mod shared_map;
mod sorted_set;
mod timetable;

pub use chunks::Chunks;
pub use shared_map::{Shared, SharedMap, SharedSet};
pub use sorted_set::{Keyed, SortedSet};
pub use timetable::{Timed, Timetable, merge};
