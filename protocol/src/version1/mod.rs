//! The reader of what Lockstep 0.1.0 stored: its type definitions, and their conversion. It has no behaviour.
//!
//! Version 1 archived whole enums and the machine's own structs, so the types here must keep their fields and variants
//! in this order. Those that are imported from elsewhere have not changed since.

mod commands;
mod host;
mod machine;
mod queue;

pub(crate) use commands::read_command;
pub(crate) use machine::read_checkpoint;
