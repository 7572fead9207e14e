//! A node's actors.
//!
//! They reach the world only through a [`Platform`] and a disk, tell time only by tokio's clock, and never depend on hash
//! order or on an unbiased `select!`. That is what lets the simulator replay them from a seed.

mod alarms;
mod auth;
mod census;
mod channel;
mod connection;
mod consumer;
mod context;
pub mod handles;
mod membership;
mod meters;
mod node;
pub mod operator;
mod peers;
pub mod plugins;
mod queue;
mod replication;
mod runtime;
mod settings;
mod supervision;
mod visits;

pub use auth::{GUEST, Refusal, Visitor, check_hash};
pub use lockstep_protocol::peer::Status;
pub use meters::{Histogram, Meters};
pub use node::{Listeners, Node};
pub use runtime::{Acceptor, BoxFuture, OsPlatform, Platform, Socket, Tls, Visitors, family, kill_tree};
pub use settings::{Cluster, Member, Secret, Settings};
