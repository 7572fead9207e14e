//! Reading a request's body, within limits on its size and on how slowly it may come.

use super::stalls::STALL_TIMEOUT;
use super::{Api, Problem, Reply};
use crate::input::Object;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The largest body, not counting a message that it publishes.
const BODY_BYTES_MAX: usize = 1 << 20;

const BYTES_PER_SECOND_MIN: usize = 16 << 10;

impl FromRequest<Arc<Api>> for Object {
    type Rejection = Problem;

    async fn from_request(request: Request, api: &Arc<Api>) -> Reply<Self> {
        // A message grows in base64, or when some of its characters are escaped.
        let message_bytes = 2 * api.operator.settings().message_bytes_max;
        let limit = BODY_BYTES_MAX + if request.uri().path().ends_with("/publish") { message_bytes } else { 0 };
        let bytes = read_body(request.into_body(), limit).await?;
        Ok(if bytes.is_empty() { Self::default() } else { Self::parse(&bytes)? })
    }
}

pub(super) async fn read_body(mut body: Body, bytes_max: usize) -> Reply<Vec<u8>> {
    // A buffer that grows as the body comes would take several times its size.
    let announced = usize::try_from(body.size_hint().lower()).ok().filter(|bytes| *bytes <= bytes_max);
    let (mut bytes, mut count, began) = (Vec::with_capacity(announced.unwrap_or(0)), 0, Instant::now());
    while let Some(piece) = next_piece(&mut body).await? {
        if began.elapsed() > STALL_TIMEOUT + Duration::from_secs((count / BYTES_PER_SECOND_MIN) as u64) {
            return Err(Problem::invalid("the body comes too slowly"));
        }
        count += piece.len();
        if count > bytes_max {
            let reason = format!("the body is larger than the limit of {bytes_max} bytes");
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "bad_request", reason));
        }
        // A body that will be refused is read and dropped, since many clients hear no answer while they write.
        if announced.is_some() {
            bytes.extend_from_slice(&piece);
        }
    }
    Ok(bytes)
}

pub(super) async fn next_piece(body: &mut Body) -> Reply<Option<Bytes>> {
    match tokio::time::timeout(STALL_TIMEOUT, body.frame()).await {
        Ok(None) => Ok(None),
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        _ => Err(Problem::invalid("the body stopped short")),
    }
}
