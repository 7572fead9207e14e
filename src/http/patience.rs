//! How long a request waits for the cluster.

use super::Reply;
use super::problem::Problem;
use std::time::Duration;
use tokio::time::timeout;

/// How long a request waits for a node that has just started.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// Long enough for an election, and for a new virtual host to open.
const WRITE_TIMEOUT: Duration = Duration::from_secs(8);

pub(super) async fn served<T>(request: impl Future<Output = T>) -> Reply<T> {
    timeout(READ_TIMEOUT, request).await.map_err(|_| not_serving())
}

pub(super) async fn committed<T>(request: impl Future<Output = T>) -> Reply<T> {
    let reason = "this node cannot reach a majority of the replicas; any change may still be made once it does";
    timeout(WRITE_TIMEOUT, request).await.map_err(|_| Problem::unavailable(reason))
}

pub(super) fn not_serving() -> Problem {
    Problem::unavailable("this node is catching up, or cannot reach a majority of its cluster")
}
