//! How two nodes introduce themselves.

use crate::log::{Members, Profile};
use crate::{BASE_VERSION, NodeId, Version};
use rkyv::{Archive, Deserialize, Serialize};
use uuid::Uuid;

/// Opens every peer connection. The sender's [`Versions`] follow.
pub const PEER_PREAMBLE: &[u8; 8] = b"LOCKSTEP";

/// A hello is read before the other side is trusted, so it is kept small.
pub const HELLO_BYTES_MAX: usize = 32 << 10;

/// The format versions that a node speaks. Two nodes send each other only what the latest that they share has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    pub oldest: u8,
    pub latest: u8,
}

impl Versions {
    /// The versions of a node whose latest is this one.
    pub fn through(latest: u32) -> Self {
        Self { oldest: BASE_VERSION as u8, latest: latest as u8 }
    }

    /// The latest version that both nodes speak.
    pub fn shared_with(self, other: Self) -> Option<u32> {
        Some(self.latest.min(other.latest)).filter(|version| *version >= self.oldest.max(other.oldest)).map(u32::from)
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Frames follow.
    PeerConnection,
    /// A [`ForwardedRequest`](super::ForwardedRequest) follows.
    ForwardedRequest,
    /// The dialler asks to be a member. Nothing follows.
    Join,
    /// The dialler is empty, and asks what the acceptor holds. Nothing follows.
    Inquiry,
}

/// Sent by each side with its proof that it knows the secret.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Hello {
    pub purpose: Purpose,
    pub from: NodeId,
    pub profile: Profile,
    /// The receiver, which is absent when the sender asks to join.
    pub to: Option<NodeId>,
    /// The members, as far as the sender knows them.
    pub members: Members,
    /// The version that those members have switched on, so that a receiver that is too old can name the release.
    pub version: Version,
    /// The cluster's id, once the sender has learnt it.
    pub cluster: Option<Uuid>,
    /// The directory that the sender has known the receiver to have.
    pub your_directory: Option<Uuid>,
    /// The latest generation that the sender has heard from the receiver.
    pub your_generation: u64,
    /// Why the receiver may not join, or found a cluster.
    pub refusal: Option<String>,
}
