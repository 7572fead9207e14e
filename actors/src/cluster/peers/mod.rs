//! Connections between nodes.
//!
//! A node dials each peer twice and sends only on those connections: one for votes, heartbeats and answers, and one for
//! all that is bulky, so that a heartbeat never waits behind a message. A frame that cannot be sent is dropped.

mod admission;
mod dial;
mod founding;
mod generations;
mod handshake;
mod questions;
mod receive;
mod reports;

pub(crate) use dial::{call, keep_connected};
pub(crate) use founding::{await_founders, become_member};
pub(crate) use generations::keep_generations;
pub(crate) use questions::{ask, survey};
pub(crate) use receive::receive;

use crate::Socket;
use lockstep_protocol::NodeId;
use std::time::Duration;

/// A connection to a peer that has proved who it is, from either end.
pub(crate) struct PeerSocket {
    pub peer: NodeId,
    /// The latest format version that both ends speak. Nothing of a later one is sent.
    pub version: u32,
    pub socket: Socket,
}

/// A connection that is silent for this long is given up. TCP's own retries would notice a healed partition much later.
const SILENCE_MAX: Duration = Duration::from_secs(3);

fn silence() -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::TimedOut, "it has gone silent")
}
