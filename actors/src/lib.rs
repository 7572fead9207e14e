//! A node's actors.
//!
//! They reach the world only through a [`Platform`] and a disk, tell time only by tokio's clock, and never depend on
//! hash order or on an unbiased `select!`. That is what lets the simulator replay them from a seed.

// The root of the supervision tree, and a folder for each of its children.
mod root;

mod channel;
mod connection;
mod consumer;
pub mod plugin;
mod queue;
mod replication;

// The ways into a node from its own process.
pub mod handles;
mod node;
pub mod operator;

// What the actors use.
mod auth;
mod cluster;
mod runtime;
mod shared;

pub use auth::{Authenticated, GUEST};
pub use channel::is_channel;
pub use connection::{ClientPort, PortProtocol};
pub use lockstep_protocol::peer::Status;
pub use node::Node;
pub use root::Listeners;
pub use runtime::{
    Acceptor, BoxFuture, End, Evictable, Eviction, OsPlatform, PendingHandshakes, PendingSocket, Platform, PortKind,
    Socket, Tls, family, kill_tree,
};
pub use shared::auth_backend::{AuthBackend, AuthSource};
pub use shared::credentials::{Refusal, check_hash, is_hash_of};
pub use shared::hooks::Extensions;
pub use shared::meters::{Histogram, Meters, Sizes};
#[cfg(feature = "next-version")]
pub use shared::settings::RUNS_NEXT_VERSION;
pub use shared::settings::{Cluster, Member, RABBITMQ_VERSION, Secret, Settings};

/// The target of the trace events that say what became of single settlements and refused publishes.
#[doc(hidden)]
pub const OUTCOMES: &str = "lockstep::outcomes";
