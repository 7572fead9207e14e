//! HTTP/1 over a connection that has been made.

use super::{Error, Stream};
use axum::body::Body;
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;

/// It closes when it is dropped, even in the middle of an answer.
pub(crate) struct HttpConnection {
    sender: SendRequest<Body>,
    _driver: JoinSet<hyper::Result<()>>,
}

impl HttpConnection {
    pub async fn open(stream: impl Stream + 'static) -> hyper::Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        Ok(Self { sender, _driver: JoinSet::from_iter([connection]) })
    }

    /// Waits until it can take a request. Returns false if it has closed.
    pub async fn is_ready(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    pub async fn send(&mut self, request: Request<Body>) -> hyper::Result<Response<Body>> {
        Ok(self.sender.send_request(request).await?.map(Body::new))
    }
}

pub(crate) async fn read_body(body: Body, bytes_max: usize) -> Result<Bytes, Error> {
    match Limited::new(body, bytes_max).collect().await {
        Err(error) if error.is::<LengthLimitError>() => {
            Err(format!("the answer is larger than the limit of {bytes_max} bytes").into())
        }
        collected => Ok(collected?.to_bytes()),
    }
}
