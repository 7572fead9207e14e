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
        /// As it was given.
        address: String,
        /// What the system said.
        source: std::io::Error,
    },
    /// The data directory is in use, another node's or cluster's, of a newer format, damaged, or cannot be read or written.
    #[error("{0}")]
    DataDir(Arc<dyn std::error::Error + Send + Sync>),
}
