//! A node's actors.
//!
//! They reach the world only through a [`Platform`] and a disk, tell time only by tokio's clock, and never depend on hash
//! order or on an unbiased `select!`. That is what lets the simulator replay them from a seed.

mod alarms;
mod auth;
mod channel;
mod connection;
mod consumer;
mod context;
pub mod handles;
mod node;
mod peers;
pub mod plugins;
mod queue;
mod replication;
mod runtime;
mod settings;
mod supervision;

pub use auth::Refusal;
pub use node::{Listeners, Node};
pub use replication::Status;
pub use runtime::{Acceptor, BoxFuture, OsPlatform, Platform, Socket, family, kill_tree};
pub use settings::{Cluster, Member, Secret, Settings};
