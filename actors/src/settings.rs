//! What a node is told when it starts.

use lockstep_protocol::limits::MESSAGE_BYTES_DEFAULT;
use lockstep_storage::SEGMENT_BYTES_DEFAULT;
use std::{fmt, path::PathBuf, time::Duration};

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    pub data_dir: PathBuf,
    /// Absent for a node that runs alone.
    pub cluster: Option<Cluster>,
    pub message_bytes_max: usize,
    /// Further clients are hung up on, so that the store always has file descriptors.
    pub connections_max: usize,
    /// How long a node may be silent before what its clients hold goes to others.
    pub node_timeout: Duration,
    /// Publishers are blocked with less disk free. By default an eighth of the disk, up to 256 MiB.
    pub disk_free_min: Option<u64>,
    /// Publishers are blocked with more memory in use. By default 60% of what there is.
    pub memory_max: Option<u64>,
    /// Also sets the scale of caches, batches and the distance between checkpoints.
    pub segment_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Cluster {
    /// This node among them.
    pub members: Vec<Member>,
    pub secret: Secret,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub address: String,
}

#[derive(Clone)]
pub struct Secret(pub Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl Settings {
    pub const NODE_TIMEOUT_DEFAULT: Duration = Duration::from_secs(7);

    pub fn new(name: impl Into<String>, data_dir: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            data_dir: data_dir.into(),
            cluster: None,
            message_bytes_max: MESSAGE_BYTES_DEFAULT,
            connections_max: usize::MAX,
            node_timeout: Self::NODE_TIMEOUT_DEFAULT,
            disk_free_min: None,
            memory_max: None,
            segment_bytes: SEGMENT_BYTES_DEFAULT,
        }
    }

    /// Scales a size that was chosen for segments of the default size.
    pub(crate) fn scaled(&self, bytes: usize) -> usize {
        (bytes as u64 * self.segment_bytes / SEGMENT_BYTES_DEFAULT).max(1) as usize
    }
}
