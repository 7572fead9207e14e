//! Clients' connections: the listener, one driver, and an adapter for each protocol.
//!
//! The port chooses the adapter, and on AMQP's the protocol header does. A new protocol needs a codec, an
//! [`adapter::Adapter`], and a line here.

mod adapter;
mod admission;
mod amqp091;
mod amqp10;
mod coalescing;
mod driver;
#[cfg(feature = "mqtt")]
mod mqtt;
mod opening;
mod socket;
#[cfg(feature = "stomp")]
mod stomp;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "websocket")]
mod websocket;

use crate::cluster::forward::PeerSocket;
use crate::runtime::{spawn_listener, spawn_task};
use crate::shared::context::Context;
use crate::shared::replica::Replica;
use crate::{Acceptor, Authenticated, PortKind, Socket, Tls};
use admission::{Admitted, Standing};
use amqp10::Amqp10;
use amqp091::Amqp091;
use lockstep_protocol::Name;
use lockstep_protocol::peer::{Authority, ConnectionFacts, Protocol};
use lockstep_protocol::wire::amqp10::SASL_HEADER;
use lockstep_protocol::wire::amqp091::PROTOCOL_HEADER;
use opening::{Opening, Serving};
use ractor::ActorCell;
use socket::Duplex;
use std::io::{Error, ErrorKind};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::DuplexStream;
use tokio::time::{Instant, timeout, timeout_at};

const FRAME_BYTES_MAX: u32 = 128 << 10;
const CHANNELS_MAX: u16 = 2047;

/// The largest frame before a login, when anybody can have this much held for them.
const HANDSHAKE_FRAME_BYTES_MAX: u32 = 32 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a client has to take the broker's close, and to answer it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a client whose own close has been answered has to hang up. Some report an error if the broker does first.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(3);
const PIPE_BYTES: usize = 256 << 10;

/// A port for clients.
#[derive(Clone)]
pub struct ClientPort {
    pub acceptor: Arc<dyn Acceptor>,
    pub protocol: PortProtocol,
    /// Whether it takes TLS, which the settings then have to have.
    pub is_secure: bool,
}

#[derive(Clone, Debug)]
pub enum PortProtocol {
    Amqp,
    /// AMQP 1.0 over WebSocket.
    #[cfg(feature = "web-amqp")]
    WebAmqp,
    /// Clients are told to connect to this host and port, or else to those that they have reached.
    Stream {
        host: Option<String>,
        port: Option<u16>,
    },
    #[cfg(feature = "mqtt")]
    Mqtt {
        is_websocket: bool,
    },
    #[cfg(feature = "stomp")]
    Stomp {
        is_websocket: bool,
    },
}

pub(crate) fn listen(parent: &ActorCell, context: Arc<Context>, port: ClientPort) -> ActorCell {
    let ClientPort { acceptor, protocol, is_secure } = port;
    let tls = is_secure.then(|| context.settings.tls.clone().expect("a secure port comes with TLS"));
    let (handshakes, crowded) = (context.client_table.handshakes.clone(), context.clone());
    let serve_socket = move |socket, evictable| {
        let (context, tls, protocol) = (context.clone(), tls.clone(), protocol.clone());
        serve(async move {
            let socket = secure(&context, tls, socket).await?;
            open(context, protocol, socket, Standing::Pending(evictable)).await
        })
    };
    spawn_listener(parent, acceptor, handshakes, move || crowded.client_table.is_crowded(), serve_socket)
}

/// Opens a connection that stays in this process, and needs no login.
pub(crate) fn open_within(parent: &ActorCell, context: Arc<Context>, authority: Authority, user: Name) -> DuplexStream {
    let (near, far) = tokio::io::duplex(PIPE_BYTES);
    let (reader, writer) = tokio::io::split(far);
    // No packet can come from such an address, and it gives the connection a name of its own.
    let [a, b, c, d, e] = context.platform.random();
    let (remote, local) = (([0, a, b, c], u16::from_be_bytes([d, e])).into(), ([0; 4], 0).into());
    let authenticated = Authenticated { authority, user, remote };
    let socket = Socket::plain(reader, writer, remote, local);
    spawn_task(parent, serve(open(context, PortProtocol::Amqp, socket, Standing::Within(authenticated))));
    near
}

/// Reads what comes before the protocol: a proxy's header, and the handshake of TLS.
async fn secure(context: &Context, tls: Option<Arc<dyn Tls>>, mut socket: Socket) -> Option<Socket> {
    let mut remote = socket.remote;
    let steps = async {
        socket.read_proxy_header(&context.settings.proxies).await?;
        remote = socket.remote;
        let Some(tls) = tls else { return Ok(socket) };
        let failed = |error: Error| Error::new(error.kind(), format!("TLS failed: {error}"));
        tls.accept(PortKind::Clients, socket).await.map_err(failed)
    };
    let secured = timeout(HANDSHAKE_TIMEOUT, steps).await.ok()?;
    // A load balancer's check only connects and hangs up.
    if let Some(error) = secured.as_ref().err().filter(|error| error.kind() == ErrorKind::InvalidData) {
        tracing::warn!("closing the connection from {remote}: {error}");
    }
    secured.ok()
}

/// Runs a handshake and then what it leads to. Each is boxed, so that an open connection keeps nothing of its handshake.
fn serve(opening: impl Future<Output = Option<Serving>>) -> impl Future<Output = ()> {
    let opening = Box::pin(opening);
    async move {
        if let Some(serving) = opening.await {
            serving.await;
        }
    }
}

async fn open(context: Arc<Context>, protocol: PortProtocol, socket: Socket, standing: Standing) -> Option<Serving> {
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    let facts = ConnectionFacts::of(socket.remote, socket.local, socket.tls.clone()).into();
    let (socket, facts) = timeout_at(deadline, Box::pin(upgrade(&context, &protocol, socket, facts))).await.ok()??;
    let mut opening = Opening { context, socket: Duplex::new(socket.reader, socket.writer), facts, standing, deadline };
    match protocol {
        PortProtocol::Amqp => open_amqp(opening).await,
        #[cfg(feature = "web-amqp")]
        PortProtocol::WebAmqp => open_amqp(opening).await,
        PortProtocol::Stream { host, port } => {
            let local = opening.facts.local;
            let (host, port) = (host.unwrap_or(local.ip().to_canonical().to_string()), port.unwrap_or(local.port()));
            opening.facts.protocol = Protocol::Stream { open_id: None, host, port };
            opening.open::<stream::StreamProtocol>().await
        }
        #[cfg(feature = "mqtt")]
        PortProtocol::Mqtt { .. } => {
            opening.facts.protocol = Protocol::Mqtt(Box::default());
            opening.open::<mqtt::Mqtt>().await
        }
        #[cfg(feature = "stomp")]
        PortProtocol::Stomp { .. } => {
            let session = opening.context.platform.generate_name("session-");
            opening.facts.protocol = Protocol::Stomp { minor: 0, session, heart_beat_millis: [0; 2] };
            opening.open::<stomp::Stomp>().await
        }
    }
}

/// Answers the handshake of WebSocket, if the port has that.
#[cfg_attr(not(feature = "websocket"), expect(unused_variables))]
async fn upgrade(
    context: &Context,
    protocol: &PortProtocol,
    socket: Socket,
    facts: Box<ConnectionFacts>,
) -> Option<(Socket, Box<ConnectionFacts>)> {
    match protocol {
        #[cfg(feature = "mqtt")]
        PortProtocol::Mqtt { is_websocket: true } => {
            websocket::upgrade(socket, facts, &mqtt::OVER_WEBSOCKET, &context.settings).await
        }
        #[cfg(feature = "stomp")]
        PortProtocol::Stomp { is_websocket: true } => {
            websocket::upgrade(socket, facts, &stomp::OVER_WEBSOCKET, &context.settings).await
        }
        #[cfg(feature = "web-amqp")]
        PortProtocol::WebAmqp => websocket::upgrade(socket, facts, &amqp10::OVER_WEBSOCKET, &context.settings).await,
        _ => Some((socket, facts)),
    }
}

async fn open_amqp(mut opening: Opening) -> Option<Serving> {
    let header = loop {
        if let Some(header) = opening.socket.take(take_header) {
            break header;
        }
        timeout_at(opening.deadline, opening.socket.read_some()).await.ok()?.ok()?;
    };
    match &header {
        _ if opening.facts.is_websocket && header != *SASL_HEADER => opening.offer(SASL_HEADER).await,
        // Old clients of 0-9 send the second header, and work with 0-9-1.
        PROTOCOL_HEADER | b"AMQP\x01\x01\x00\x09" => opening.open::<Amqp091>().await,
        SASL_HEADER => {
            opening.facts.protocol = Protocol::Amqp10 { container_id: Name::default(), idle_millis: 0 };
            opening.open::<Amqp10>().await
        }
        [b'A', b'M', b'Q', b'P', _, 1, 0, 0] => opening.offer(SASL_HEADER).await,
        _ => opening.offer(PROTOCOL_HEADER).await,
    }
}

fn take_header(input: &mut &[u8]) -> Option<[u8; 8]> {
    input.split_off(..8)?.try_into().ok()
}

/// Serves a client that has logged in at another node.
pub(crate) async fn serve_relayed(
    context: Arc<Context>,
    PeerSocket { peer, socket, .. }: PeerSocket,
    replica: Arc<Replica>,
    facts: ConnectionFacts,
    authority: Authority,
) {
    let (socket, descriptor) = (Duplex::new(socket.reader, socket.writer), context.client_table.take_descriptors(1));
    let refusal = descriptor.as_ref().err().cloned();
    let admitted = Admitted { replica, facts: facts.into(), authority, relay: Some(peer), refusal };
    match admitted.facts.protocol {
        Protocol::Stream { .. } => Box::pin(driver::serve::<stream::StreamProtocol>(context, socket, admitted)).await,
        #[cfg(feature = "mqtt")]
        Protocol::Mqtt(_) => Box::pin(driver::serve::<mqtt::Mqtt>(context, socket, admitted)).await,
        #[cfg(feature = "stomp")]
        Protocol::Stomp { .. } => Box::pin(driver::serve::<stomp::Stomp>(context, socket, admitted)).await,
        #[cfg(not(feature = "mqtt"))]
        Protocol::Mqtt(_) => tracing::warn!("a client of MQTT was relayed here, and this build lacks the feature mqtt"),
        #[cfg(not(feature = "stomp"))]
        Protocol::Stomp { .. } => {
            tracing::warn!("a client of STOMP was relayed here, and this build lacks the feature stomp")
        }
        Protocol::Amqp091 => Box::pin(driver::serve::<Amqp091>(context, socket, admitted)).await,
        Protocol::Amqp10 { .. } => Box::pin(driver::serve::<Amqp10>(context, socket, admitted)).await,
    }
}
