//! HTTP connections, and their limits.

use super::stalls::{Stall, TimeoutWriter, Upload};
use axum::http::{HeaderValue, Request, header};
use axum::{Router, extract::State, middleware::map_response_with_state, response::Response};
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use lockstep_actors::{Acceptor, Evictable, PendingHandshakes, PortKind, Socket, Tls};
use std::io::Result;
use std::{net::SocketAddr, sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};

/// The most connections per port. They fit within the file descriptors that AMQP clients cannot take.
const CONNECTIONS_MAX: usize = 128;

/// The time limit for the TLS handshake and for a request's headers, which also ends an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

const HEAD_BYTES_MAX: usize = 64 << 10;

pub(crate) struct Port {
    pub listener: TcpListener,
    pub tls: Option<Arc<dyn Tls>>,
    /// The port serves only the metrics and the probes, and needs no login.
    pub is_for_metrics: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Remote(pub SocketAddr);

/// The port's routes, for a handler that makes requests of its own.
#[derive(Clone)]
pub(super) struct Loopback(pub TowerToHyperService<Router>);

pub(super) async fn accept(port: Port, router: Router, proxies: Vec<ipnet::IpNet>) {
    let proxies = Arc::<[_]>::from(if port.is_for_metrics { Vec::new() } else { proxies });
    let (mut connections, permits) = (JoinSet::new(), Arc::new(Semaphore::new(CONNECTIONS_MAX)));
    let (router, handshakes) =
        (router.layer(map_response_with_state(permits.clone(), close_if_crowded)), PendingHandshakes::default());
    loop {
        let Ok(socket) = Acceptor::accept(&port.listener).await else {
            // When file descriptors have run out, every try fails at once.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        // Further clients wait in the kernel's backlog.
        let permit = tokio::select! {
        biased;
        permit = permits.clone().acquire_owned() => permit,
        never = handshakes.keep_making_room(|| permits.available_permits() == 0) => match never {},
        };
        let (router, tls, proxies) = (router.clone(), port.tls.clone(), proxies.clone());
        while connections.try_join_next().is_some() {}
        let (evictable, eviction) = handshakes.enter();
        connections.spawn(eviction.with(async move {
            let (remote, _permit) = (socket.remote, permit);
            let mut socket = socket;
            match timeout(HEAD_TIMEOUT, socket.read_proxy_header(&proxies)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                    return tracing::warn!("closing the HTTP connection from {remote}: {error}");
                }
                _ => return,
            }
            if let Err(error) = serve(socket, evictable, tls, router).await {
                tracing::debug!("an HTTP connection from {remote} ended: {error}");
            }
        }));
    }
}

/// Turns off keep-alive while the port is crowded, so that every client gets a turn.
async fn close_if_crowded(State(permits): State<Arc<Semaphore>>, mut response: Response) -> Response {
    if permits.available_permits() < CONNECTIONS_MAX / 4 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn serve(mut socket: Socket, evictable: Evictable, tls: Option<Arc<dyn Tls>>, router: Router) -> Result<()> {
    if let Some(tls) = tls {
        socket = timeout(HEAD_TIMEOUT, tls.accept(PortKind::Http, socket)).await??;
    }
    let (router, stall) = (TowerToHyperService::new(router), Stall::new(evictable));
    let io = TokioIo::new(tokio::io::join(socket.reader, TimeoutWriter::new(socket.writer, stall.clone())));
    let service = service_fn(|mut request: Request<Incoming>| {
        stall.end();
        request.extensions_mut().insert(Remote(socket.remote));
        request.extensions_mut().insert(Loopback(router.clone()));
        router.call(request.map(|body| Upload { body, stall: stall.clone() }))
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(HEAD_BYTES_MAX)
        .max_header_size(HEAD_BYTES_MAX);
    http.serve_connection(io, service).await.map_err(std::io::Error::other)
}
