//! Lockstep is a replicated message broker that RabbitMQ's clients can use unchanged.
//!
//! The `lockstep` binary runs a node; see the README.

#[doc(hidden)]
pub mod cli;
mod http;
