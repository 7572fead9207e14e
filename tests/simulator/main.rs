//! Lockstep's own actors, Raft driver and storage, on a virtual clock, network and disk. A seed replays a run exactly.
//!
//! `SIM_LOG=1` prints what the nodes log and the faults that strike them. `docs/guarantees.md` has the commands.

mod client;
mod faults;
mod features;
#[allow(dead_code, reason = "each test binary uses a part of it")]
#[path = "../common/peer.rs"]
mod peer;

mod search;
mod stories;

mod workload;
mod world;

/// A third of a search's time goes to the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
