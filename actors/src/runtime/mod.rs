//! What all actors are made of: the layer over ractor, budgets, listeners and the platform.
//!
//! Actors reach the operating system only through [`Platform`], so that the simulator can replace it.

mod actor;
mod budget;
mod cgroup;
mod encryption;
mod handshakes;
mod listener;
mod os;
mod platform;
mod proxy;
mod siblings;
mod threads;
mod watched;

pub(crate) use actor::{Address, Behaviour, Exit, OwnedTask, spawn, spawn_task};
pub use actor::{family, kill_tree};
pub(crate) use budget::{Budget, Permit};
pub use handshakes::{Evictable, Eviction, PendingHandshakes, PendingSocket};
pub(crate) use listener::spawn_listener;
pub use os::OsPlatform;
pub use platform::{Acceptor, BoxFuture, End, Platform, PortKind, Socket, Tls};
pub(crate) use siblings::{RESTART_DELAY, Siblings, ToRoot};
pub(crate) use watched::Watched;

/// A value that travels with a batch, and does its work by being dropped when the batch is done with.
pub(crate) type Guard = Box<dyn Send>;
