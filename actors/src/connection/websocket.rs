//! WebSocket as a transport: its handshake, and its messages as the bytes that an adapter reads and writes.

use crate::Socket;
use bytes::{Buf, Bytes, BytesMut};
use futures_core::Stream;
use futures_sink::Sink;
use lockstep_protocol::Name;
use lockstep_protocol::peer::ConnectionFacts;
use std::io::{Error, Result};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Join, ReadBuf, Take};
use tokio_tungstenite::tungstenite::handshake::server::{ErrorResponse, Request, Response};
use tokio_tungstenite::tungstenite::http::header::{HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL};
use tokio_tungstenite::tungstenite::http::{HeaderValue, StatusCode, Uri};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message, Utf8Bytes};
use tokio_tungstenite::{WebSocketStream, accept_hdr_async_with_config};

const PATH: &str = "/ws";

/// How much is read before the broker has answered a login, since the library holds a message until it is whole.
const LOGIN_BYTES_MAX: u64 = 256 << 10;

/// What a message may have beyond the limit on a body.
const OVERHEAD_BYTES_MAX: usize = 1 << 20;

const UNSENT_PONGS_MAX: u32 = 1000;

/// How a protocol travels over WebSocket.
pub(super) struct Subprotocol {
    /// Its names, the preferred one first.
    pub names: &'static [&'static str],
    /// Whether a message is sent as text where it can be.
    pub prefers_text: bool,
    /// The length of the first message in these bytes, once it is whole.
    pub message_len: fn(&[u8]) -> Option<usize>,
    /// Whether the broker sends this message only once it has judged a login.
    pub follows_login: fn(&[u8]) -> bool,
}

type Transport = Join<Take<Box<dyn AsyncRead + Send + Unpin>>, Box<dyn AsyncWrite + Send + Unpin>>;

struct WebSocket {
    stream: WebSocketStream<Transport>,
    subprotocol: &'static Subprotocol,
    unread: Bytes,
    unsent: BytesMut,
    unsent_pongs: u32,
}

/// Whether a page of this origin may connect: it is from the host that it has reached, or the operator has named it.
fn is_welcome(origin: &str, host: Option<&str>, allowed: &[String]) -> bool {
    let name_in = |text: &str| Some(text.parse::<Uri>().ok()?.host()?.to_ascii_lowercase());
    allowed.iter().any(|it| it == "*" || it.trim_end_matches('/').eq_ignore_ascii_case(origin))
        || origin.contains("://") && name_in(origin).is_some_and(|name| Some(name) == host.and_then(name_in))
}

/// Whether the origin is this very port, which serves no page. Some clients that are no browsers send that.
fn is_own(origin: &str, local: SocketAddr) -> bool {
    let authority = origin.split_once("://").map_or("", |(_, authority)| authority);
    authority.parse() == Ok(local) || local.ip().is_loopback() && authority == format!("localhost:{}", local.port())
}

/// Answers the request to upgrade, and notes the origin if a web page has sent it.
pub(super) async fn upgrade(
    socket: Socket,
    mut facts: Box<ConnectionFacts>,
    subprotocol: &'static Subprotocol,
    settings: &crate::Settings,
) -> Option<(Socket, Box<ConnectionFacts>)> {
    facts.is_websocket = true;
    let check = |request: &Request, mut response: Response| {
        let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        facts.origin = header(ORIGIN).filter(|origin| !is_own(origin, facts.local)).map(Name::from);
        let (status, cause) = match header(ORIGIN) {
            _ if request.uri().path() != PATH => (StatusCode::NOT_FOUND, format!("the WebSocket is at {PATH}")),
            Some(origin) if !is_welcome(origin, header(HOST), &settings.web_origins) => {
                (StatusCode::FORBIDDEN, format!("the origin '{}' is not allowed; see --web-origin", Name::from(origin)))
            }
            _ => {
                let offers = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|it| it.to_str().ok());
                let offers = Vec::from_iter(offers.flat_map(|list| list.split(',')).map(str::trim));
                if let Some(name) = subprotocol.names.iter().find(|name| offers.contains(name)) {
                    response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
                }
                return Ok(response);
            }
        };
        tracing::warn!("closing the connection from {}: {cause}", facts.client());
        let mut response = ErrorResponse::new(Some(cause));
        *response.status_mut() = status;
        Err(response)
    };
    let bytes_max = Some(settings.message_bytes_max + OVERHEAD_BYTES_MAX);
    let config =
        WebSocketConfig::default().read_buffer_size(4 << 10).max_message_size(bytes_max).max_frame_size(bytes_max);
    let transport = tokio::io::join(socket.reader.take(LOGIN_BYTES_MAX), socket.writer);
    let stream = accept_hdr_async_with_config(transport, check, Some(config)).await.ok()?;
    let (reader, writer) = tokio::io::split(WebSocket {
        stream,
        subprotocol,
        unread: Bytes::new(),
        unsent: BytesMut::new(),
        unsent_pongs: 0,
    });
    Some((Socket { reader: Box::new(reader), writer: Box::new(writer), ..socket }, facts))
}

impl WebSocket {
    /// Hands each whole message to the library.
    fn poll_send(&mut self, context: &mut Context) -> Poll<tungstenite::Result<()>> {
        while let Some(len) = (self.subprotocol.message_len)(&self.unsent) {
            ready!(Pin::new(&mut self.stream).poll_ready(context))?;
            let bytes = self.unsent.split_to(len).freeze();
            if (self.subprotocol.follows_login)(&bytes) {
                self.stream.get_mut().reader_mut().set_limit(u64::MAX);
            }
            let text = self.subprotocol.prefers_text.then(|| Utf8Bytes::try_from(bytes.clone()).ok()).flatten();
            Pin::new(&mut self.stream).start_send(text.map_or(Message::Binary(bytes), Message::Text))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for WebSocket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<Result<()>> {
        while self.unread.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_next(context)).transpose().map_err(Error::other)? {
                None | Some(Message::Close(_)) => return Poll::Ready(Ok(())),
                Some(message @ (Message::Text(_) | Message::Binary(_))) => self.unread = message.into_data(),
                Some(_) => {
                    // The library keeps its answer to every ping, however little the client reads.
                    let is_flushed = Pin::new(&mut self.stream).poll_flush(context).is_ready();
                    self.unsent_pongs = if is_flushed { 0 } else { self.unsent_pongs + 1 };
                    if self.unsent_pongs > UNSENT_PONGS_MAX {
                        return Poll::Ready(Err(Error::other("it pings, and does not read")));
                    }
                }
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..count]);
        self.unread.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WebSocket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        ready!(self.poll_send(context)).map_err(Error::other)?;
        self.unsent.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        ready!(self.poll_send(context)).map_err(Error::other)?;
        Pin::new(&mut self.stream).poll_flush(context).map_err(Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_close(context).map_err(Error::other)
    }
}

/// Sends the closing message if the socket takes it at once. A browser reports an error without it.
impl Drop for WebSocket {
    fn drop(&mut self) {
        let _ = Pin::new(self).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }
}
