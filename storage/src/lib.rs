//! A node's data directory: for each Raft group, a log in rolling redb segments behind a journal, and checkpoints
//! of its machine.
//!
//! What an append has synced must survive a crash, or else be reported as damage. Every call may block on the disk.

mod backend;
mod block;
mod bodies;
mod checkpoint;
mod data_dir;
mod disk;
mod error;
mod generations;
mod identity;
mod journal;
mod manifest;
mod mark;
mod memory;
mod migration;
mod pace;
mod repair;
mod reserve;
mod segment;
mod small_file;
mod store;
mod tail;

pub use bodies::Bodies;
pub use checkpoint::Checkpoint;
pub use data_dir::DataDir;
pub use disk::{Disk, File, OsDisk, Space};
pub use error::{Error, Result};
pub use generations::Generations;
pub use identity::Identity;
pub use memory::MemoryDisk;
pub use repair::{RepairMode, Salvaged, repair, set_aside};
pub use store::{Append, Candidate, Collected, Recovered, Snapshot, Store};
pub use tail::Tail;

/// A segment is sealed at this size, unless a checkpoint sealed it earlier.
pub const SEGMENT_BYTES_DEFAULT: u64 = 64 << 20;
