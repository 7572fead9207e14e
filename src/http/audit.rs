//! The log's lines on who has logged in to the API, and who has changed or copied what, from where.

use axum::http::{Method, StatusCode};
use lockstep_actors::Authenticated;
use lockstep_protocol::Name;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// Every request carries a login, so one is logged only if its user has not been seen from that address for this long.
const SESSION: Duration = Duration::from_secs(600);
const SESSIONS_MAX: usize = 10_000;

#[derive(Default)]
pub(super) struct Audit(Mutex<BTreeMap<(Name, IpAddr), Instant>>);

impl Audit {
    pub fn note_login(&self, Authenticated { user, remote, .. }: &Authenticated) {
        let mut sessions = self.0.lock();
        if sessions.len() >= SESSIONS_MAX {
            sessions.clear();
        }
        if sessions.insert((user.clone(), remote.ip()), Instant::now()).is_none_or(|seen| seen.elapsed() > SESSION) {
            tracing::info!("{remote} (user '{user}') has logged in to the API");
        }
    }
}

/// Logs a request if it changes anything but one message, or takes a copy that holds secrets. The body is never logged.
pub(super) fn note_request(
    Authenticated { user, remote, .. }: &Authenticated,
    method: &Method,
    path: &str,
    status: StatusCode,
) {
    let is_logged = match Vec::from_iter(path.split('/'))[..] {
        [_, _, "backup" | "definitions", ..] => true,
        [_, _, "exchanges", _, _, "publish" | "trace"] | [_, _, "queues", _, _, "get" | "settle"] => false,
        [_, _, "policies" | "operator-policies", _, _, "matches"] => false,
        _ => !method.is_safe(),
    };
    if is_logged {
        tracing::info!("{remote} (user '{user}') has asked for {method} {path}: {status}");
    }
}
