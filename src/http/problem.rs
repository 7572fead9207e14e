//! The errors that requests are answered with, and the timeouts for waiting on the cluster.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use lockstep_protocol::{Cause, Fault};
use serde_json::json;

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
        (self.status, Json(json!({ "error": self.error, "reason": self.reason }))).into_response()
    }
}
