//! The errors that requests are answered with, and the timeouts for waiting on the cluster.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use lockstep_protocol::{Cause, Fault};
use serde_json::json;

use crate::input::Invalid;
use std::time::Duration;
use tokio::time::timeout;

pub(super) type Reply<T = Response> = Result<T, Problem>;

#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct Problem {
    pub status: StatusCode,
    /// RabbitMQ's name for the error, which its tools match on.
    error: &'static str,
    reason: String,
}

impl Problem {
    pub fn new(status: StatusCode, error: &'static str, reason: impl Into<String>) -> Self {
        Self { status, error, reason: reason.into() }
    }

    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", reason)
    }

    /// Uses status 401 even for a user who has logged in, as RabbitMQ does.
    pub fn denied(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "not_authorised", reason)
    }

    pub fn missing(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "Object Not Found", reason)
    }

    pub fn unavailable(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "Service Unavailable", reason)
    }

    pub fn at(self, place: &str) -> Self {
        Self { reason: format!("{place}: {}", self.reason), ..self }
    }
}

impl From<Invalid> for Problem {
    fn from(Invalid(reason): Invalid) -> Self {
        Self::invalid(reason)
    }
}

impl From<Fault> for Problem {
    fn from(Fault { cause, text }: Fault) -> Self {
        match cause {
            Cause::AccessRefused => Self::denied(text),
            Cause::NotFound => Self::missing(text),
            Cause::ConnectionForced | Cause::ResourceError => Self::unavailable(text),
            _ => Self::invalid(text),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = match self.status {
            // RabbitMQ's clients compare this reason.
            StatusCode::NOT_FOUND => json!({ "error": self.error, "reason": "Not Found", "detail": self.reason }),
            _ => json!({ "error": self.error, "reason": self.reason }),
        };
        (self.status, Json(body)).into_response()
    }
}

/// How long a request waits for a node that has just started.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a change waits, which is enough for an election and for a new virtual host to open.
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
