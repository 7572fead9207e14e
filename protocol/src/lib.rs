//! Everything in Lockstep that is pure: the codecs, the log's format and the replicated state machine.

pub mod archive;
pub mod channel;
pub mod checkpoint;
mod command;
mod fault;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod ids;
mod kinds;
pub mod ledger;
pub mod limits;
pub mod log;
pub mod machine;
pub mod message;
mod name;
pub mod peer;
pub mod reading;
#[cfg(test)]
mod recorded;
pub mod selector;
mod sequence;
pub mod topic;
mod version;
mod version1;
pub mod wire;

pub use fault::{Cause, Fault};
pub use ids::*;
pub use kinds::List;
pub use name::Name;
pub use sequence::Sequence;
pub use version::{BASE_VERSION, READABLE_VERSION, Unreadable, VERSION, Version};
