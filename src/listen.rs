//! Binding a port.

use crate::start_error::StartError;
use lockstep_actors::Settings;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use tokio::net::{TcpListener, TcpSocket};

/// Room for thousands of clients that reconnect at once. The kernel may lower it.
const BACKLOG: u32 = 4096;

/// The protocols, as RabbitMQ's API names them.
pub(crate) const AMQP: &str = "amqp";
pub(crate) const AMQPS: &str = "amqp/ssl";
pub(crate) const STREAM: &str = "stream";
pub(crate) const STREAM_TLS: &str = "stream/ssl";
#[cfg(feature = "mqtt")]
pub(crate) const MQTT: &str = "mqtt";
#[cfg(all(feature = "mqtt", feature = "tls"))]
pub(crate) const MQTT_TLS: &str = "mqtt/ssl";
#[cfg(feature = "mqtt")]
pub(crate) const WEB_MQTT: &str = "http/web-mqtt";
#[cfg(all(feature = "mqtt", feature = "tls"))]
pub(crate) const WEB_MQTT_TLS: &str = "https/web-mqtt";
#[cfg(feature = "stomp")]
pub(crate) const STOMP: &str = "stomp";
#[cfg(all(feature = "stomp", feature = "tls"))]
pub(crate) const STOMP_TLS: &str = "stomp/ssl";
#[cfg(feature = "stomp")]
pub(crate) const WEB_STOMP: &str = "http/web-stomp";
#[cfg(all(feature = "stomp", feature = "tls"))]
pub(crate) const WEB_STOMP_TLS: &str = "https/web-stomp";
#[cfg(feature = "web-amqp")]
pub(crate) const WEB_AMQP: &str = "http/web-amqp";
#[cfg(all(feature = "web-amqp", feature = "tls"))]
pub(crate) const WEB_AMQP_TLS: &str = "https/web-amqp";
pub(crate) const PEERS: &str = "clustering";

pub(crate) fn is_secure(protocol: &str) -> bool {
    protocol.ends_with("/ssl") || protocol.starts_with("https/")
}

/// Binds an address, and records the bound address in the settings.
pub(crate) async fn listen(
    protocol: &str,
    address: String,
    settings: &mut Settings,
) -> Result<TcpListener, StartError> {
    let bound = bind_any(&address).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (local, listener) = bound.map_err(|source| StartError::Listen { address, source })?;
    settings.listeners.push((protocol.into(), local));
    Ok(listener)
}

async fn bind_any(address: &str) -> io::Result<TcpListener> {
    let mut result = Err(ErrorKind::AddrNotAvailable.into());
    for candidate in tokio::net::lookup_host(address).await? {
        result = bind(candidate);
        // A name's other addresses are tried only if this machine lacks the first, not to slip past another broker.
        if !result.as_ref().is_err_and(|error| error.kind() != ErrorKind::AddrInUse) {
            break;
        }
    }
    result
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
