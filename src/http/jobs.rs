//! Long work that a node does for an administrator, one job at a time. The answer is lines of JSON.
//!
//! Once its caller has hung up, a job's updates fail, and it stops.

use super::{Api, Problem, Reply};
use crate::client::Error;
use crate::progress::Update;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde_json::{Value, json};
use std::convert::Infallible;
use std::io::ErrorKind;
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::sync::{OwnedMutexGuard, mpsc};

const BUSY: &str = "this node is running a migration or a load test; wait for its end, or use another node";

pub(super) struct Job {
    /// The server drops a caller who has stopped reading, which bounds what waits here.
    lines: mpsc::UnboundedSender<Value>,
    turn: OwnedMutexGuard<()>,
}

impl Job {
    /// Returns the job and the answer that its updates go into.
    pub fn begin(api: &Api) -> Reply<(Self, impl Future<Output = Reply> + use<>)> {
        let busy = |_| Problem::new(StatusCode::CONFLICT, "conflict", BUSY);
        let turn = api.job.clone().try_lock_owned().map_err(busy)?;
        let (lines, mut updates) = mpsc::unbounded_channel::<Value>();
        let answer = async move {
            let first = updates.recv().await.ok_or_else(|| Problem::unavailable("the job has failed"))?;
            // What is wrong from the start gets a status of its own.
            if let Some(cause) = first["error"].as_str() {
                return Err(Problem::invalid(cause));
            }
            let body = Body::from_stream(Lines { first: Some(first), updates });
            Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
        };
        Ok((Self { lines, turn }, answer))
    }

    pub fn tell(&self, update: Update) -> std::io::Result<()> {
        self.lines.send(json!(update)).map_err(|_| ErrorKind::BrokenPipe.into())
    }

    /// The last line tells an answer that is whole from one that has broken off.
    pub fn end(self, result: Result<(), Error>) {
        drop(self.turn);
        let line = result.map_or_else(|cause| json!({ "error": cause.to_string() }), |()| json!({ "done": true }));
        let _ = self.lines.send(line);
    }
}

/// The body owns the receiver, so that a caller's hanging up closes the job's channel at once.
struct Lines {
    first: Option<Value>,
    updates: mpsc::UnboundedReceiver<Value>,
}

impl futures_core::Stream for Lines {
    type Item = Result<String, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let next = self.first.take().map_or_else(|| self.updates.poll_recv(context), |first| Some(first).into());
        next.map(|line| Some(Ok(format!("{}\n", line?))))
    }
}
