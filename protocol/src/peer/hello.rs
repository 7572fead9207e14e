//! How two nodes introduce themselves.

use rkyv::{Archive, Deserialize, Serialize};
use uuid::Uuid;

/// Opens every peer connection. The last byte is the protocol's version.
pub const PEER_PREAMBLE: &[u8; 8] = b"LOCKSTP\x01";

/// Read before the other side is trusted, so it is kept small.
pub const HELLO_BYTES_MAX: usize = 16 << 10;

/// Sent by each side with its proof that it knows the secret.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Hello {
    pub from: String,
    pub to: String,
    pub members: Vec<String>,
    /// Absent until the sender has learnt it.
    pub cluster: Option<Uuid>,
    /// The id of the sender's data directory.
    pub directory: Uuid,
    /// The directory that the sender has known the receiver to have.
    pub your_directory: Option<Uuid>,
}
