//! HTTP connections, and their limits.

use axum::http::{HeaderValue, Request, header};
use axum::{Router, extract::State, middleware::map_response_with_state, response::Response};
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use lockstep_actors::{Acceptor, Lobby, Socket, Ticket, Tls, Visitors};
use parking_lot::Mutex;
use std::io::{ErrorKind, Result};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{net::SocketAddr, sync::Arc, time::Duration};
use tokio::io::AsyncWrite;
use tokio::time::{Sleep, sleep, timeout};
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};

/// For each port. They fit within the descriptors that AMQP clients cannot take.
const CONNECTIONS_MAX: usize = 128;

/// For the TLS handshake and for a request's headers, and so also how long an idle connection is kept.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a client may send none of a body, or take none of a response.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(60);

const HEAD_BYTES_MAX: usize = 64 << 10;

pub(crate) struct Port {
    pub listener: TcpListener,
    pub tls: Option<Arc<dyn Tls>>,
    /// It serves only the metrics and the probes, to anybody.
    pub is_for_metrics: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Remote(pub SocketAddr);

pub(super) async fn accept(port: Port, router: Router) {
    let (mut connections, places) = (JoinSet::new(), Arc::new(Semaphore::new(CONNECTIONS_MAX)));
    let (router, lobby) = (router.layer(map_response_with_state(places.clone(), close_if_crowded)), Lobby::default());
    loop {
        let Ok(socket) = Acceptor::accept(&port.listener).await else {
            // Without descriptors, every try fails at once.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        // Further clients wait in the kernel's backlog.
        lobby.make_room(|| places.available_permits() == 0).await;
        let place = places.clone().acquire_owned().await;
        let (router, tls) = (router.clone(), port.tls.clone());
        while connections.try_join_next().is_some() {}
        let (ticket, stay) = lobby.enter();
        connections.spawn(stay.with(async move {
            let (remote, _place) = (socket.remote, place);
            if let Err(error) = serve(socket, ticket, tls, router).await {
                tracing::debug!("an HTTP connection from {remote} ended: {error}");
            }
        }));
    }
}

/// While the port is crowded no connection is kept alive, so that everybody gets a turn.
async fn close_if_crowded(State(places): State<Arc<Semaphore>>, mut response: Response) -> Response {
    if places.available_permits() < CONNECTIONS_MAX / 4 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn serve(mut socket: Socket, ticket: Ticket, tls: Option<Arc<dyn Tls>>, router: Router) -> Result<()> {
    if let Some(tls) = tls {
        socket = timeout(HEAD_TIMEOUT, tls.accept(Visitors::Http, socket)).await??;
    }
    let io = TokioIo::new(tokio::io::join(socket.reader, Impatient { writer: socket.writer, stall: None }));
    let (router, ticket) = (TowerToHyperService::new(router), Mutex::new(Some(ticket)));
    let service = service_fn(|mut request: Request<Incoming>| {
        ticket.lock().take();
        request.extensions_mut().insert(Remote(socket.remote));
        router.call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(HEAD_BYTES_MAX);
    http.serve_connection(io, service).await.map_err(std::io::Error::other)
}

/// Gives up on a client that takes nothing.
struct Impatient {
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    stall: Option<Pin<Box<Sleep>>>,
}

impl Impatient {
    fn watch<T>(&mut self, context: &mut Context, polled: Poll<Result<T>>) -> Poll<Result<T>> {
        if polled.is_ready() {
            self.stall = None;
            return polled;
        }
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT))).as_mut().poll(context));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }
}

impl AsyncWrite for Impatient {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        let polled = Pin::new(&mut self.writer).poll_write(context, bytes);
        self.watch(context, polled)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        let polled = Pin::new(&mut self.writer).poll_flush(context);
        // hyper flushes between writes that make no progress.
        if polled.is_ready() { polled } else { self.watch(context, polled) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        let polled = Pin::new(&mut self.writer).poll_shutdown(context);
        self.watch(context, polled)
    }
}
