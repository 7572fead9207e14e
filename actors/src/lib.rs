//! A node's actors.
//!
//! They reach the world only through a [`Platform`] and a disk, tell time only by tokio's clock, and never depend on hash
//! order or on an unbiased `select!`. That is what lets the simulator replay them from a seed.

mod auth;
mod channel;
mod connection;
mod consumer;
mod content;
mod context;
mod credentials;
pub mod handles;
mod hosting;
mod mailboxes;
mod membership;
mod meters;
mod node;
pub mod operator;
mod orphans;
mod peers;
pub mod plugins;
mod ports;
mod queue;
mod replica;
mod replication;
mod runtime;
mod settings;
mod siblings;
mod supervision;
mod visits;

pub use auth::{GUEST, Visitor};
pub use channel::is_channel;
pub use credentials::{Refusal, check_hash, is_hash_of};
pub use lockstep_protocol::peer::Status;
pub use meters::{Histogram, Meters};
pub use node::Node;
pub use ports::Extensions;
pub use runtime::{
    Acceptor, BoxFuture, End, Lobby, OsPlatform, Pass, Platform, Socket, Stay, Ticket, Tls, Visitors, family, kill_tree,
};
#[cfg(feature = "next-version")]
pub use settings::RUNS_NEXT_VERSION;
pub use settings::{Cluster, Member, Secret, Settings};
pub use supervision::Listeners;

/// The target of the trace events that say what became of single settlements and refused publishes.
#[doc(hidden)]
pub const OUTCOMES: &str = "lockstep::outcomes";
