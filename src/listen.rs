//! Binding a port.

use std::io::{ErrorKind, Result};
use std::net::SocketAddr;
use tokio::net::{TcpListener, TcpSocket};

/// Room for thousands of clients that reconnect at once. The kernel may lower it.
const BACKLOG: u32 = 4096;

pub(crate) async fn listen(address: &str) -> Result<TcpListener> {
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

fn bind(address: SocketAddr) -> Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
