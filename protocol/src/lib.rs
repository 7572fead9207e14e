//! Everything in Lockstep that is pure: the codecs, the log's format and the replicated state machine.

pub mod amqp091;
pub mod amqp10;
pub mod archive;
mod fault;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod ids;
pub mod ledger;
pub mod limits;
pub mod log;
pub mod machine;
mod name;
pub mod peer;
#[cfg(test)]
mod recorded;

pub use fault::{Code, Fault};
pub use ids::*;
pub use name::Name;
