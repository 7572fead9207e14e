//! Why a broker did not start.

use std::sync::Arc;

/// Why a broker did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The settings are out of range, or do not fit together.
    #[error("{0}")]
    Settings(String),
    /// An address could not be listened on.
    #[error("cannot listen on {address}: {source}")]
    #[non_exhaustive]
    Listen {
        /// The address as it was given.
        address: String,
        /// The operating system's error.
        source: std::io::Error,
    },
    /// The data directory is in use, damaged, inaccessible, of a newer format, or another node's or cluster's.
    #[error("{0}")]
    DataDir(Arc<dyn std::error::Error + Send + Sync>),
}
