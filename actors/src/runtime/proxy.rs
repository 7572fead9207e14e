//! The PROXY protocol, versions 1 and 2, by which a load balancer says whose connection it passes on.
//!
//! Only a named proxy is believed, and it has to send a header, so that none of its clients can send one for it.

use super::Socket;
use ipnet::IpNet;
use ppp::{v1, v2};
use std::io::{Error, ErrorKind, Result};
use std::net::SocketAddr;
use tokio::io::AsyncReadExt;

const LINE_BYTES_MAX: usize = 107;
/// The limit on the addresses and extensions of version 2. A client certificate among them still fits.
const PAYLOAD_BYTES_MAX: usize = 16 << 10;

impl Socket {
    /// Reads the header if the socket comes from one of the proxies, and takes the addresses that it gives.
    pub async fn read_proxy_header(&mut self, proxies: &[IpNet]) -> Result<()> {
        let proxy = self.remote.ip().to_canonical();
        if !proxies.iter().any(|network| network.contains(&proxy)) {
            return Ok(());
        }

        if let Some((mut remote, local)) = self.read_addresses().await? {
            // A client on the proxy's machine is not on this one, and so must not pass for a local one.
            if remote.ip().to_canonical().is_loopback() && !proxy.is_loopback() {
                remote.set_ip(proxy);
            }
            (self.remote, self.local) = (remote, local);
        } else if proxy.is_loopback() {
            // The client may be anywhere, and so must not pass for a local one.
            self.remote.set_ip(std::net::Ipv4Addr::UNSPECIFIED.into());
        }
        Ok(())
    }

    /// Reads no byte beyond the header, since what follows belongs to the client.
    async fn read_addresses(&mut self) -> Result<Option<(SocketAddr, SocketAddr)>> {
        let invalid = |cause: &str| Error::new(ErrorKind::InvalidData, format!("its PROXY header {cause}"));
        let mut header = vec![0; 5];
        self.reader.read_exact(&mut header).await?;
        if header == b"PROXY" {
            while !header.ends_with(b"\r\n") && header.len() < LINE_BYTES_MAX {
                header.push(self.reader.read_u8().await?);
            }
            let header =
                v1::Header::try_from(&header[..]).map_err(|error| invalid(&format!("is malformed: {error}")))?;
            return Ok(match header.addresses {
                v1::Addresses::Tcp4(it) => Some((
                    (it.source_address, it.source_port).into(),
                    (it.destination_address, it.destination_port).into(),
                )),
                v1::Addresses::Tcp6(it) => Some((
                    (it.source_address, it.source_port).into(),
                    (it.destination_address, it.destination_port).into(),
                )),
                v1::Addresses::Unknown => None,
            });
        } else if !v2::PROTOCOL_PREFIX.starts_with(&header) {
            return Err(invalid("is missing, and its address is that of a proxy"));
        }
        header.resize(16, 0);
        self.reader.read_exact(&mut header[5..]).await?;
        match usize::from(u16::from_be_bytes([header[14], header[15]])) {
            length @ ..=PAYLOAD_BYTES_MAX => header.resize(16 + length, 0),
            _ => return Err(invalid(&format!("is larger than the limit of {PAYLOAD_BYTES_MAX} bytes"))),
        }
        self.reader.read_exact(&mut header[16..]).await?;
        let header = v2::Header::try_from(&header[..]).map_err(|error| invalid(&format!("is malformed: {error}")))?;
        Ok(match header.addresses {
            _ if header.command == v2::Command::Local => None,
            v2::Addresses::IPv4(it) => {
                Some(((it.source_address, it.source_port).into(), (it.destination_address, it.destination_port).into()))
            }
            v2::Addresses::IPv6(it) => {
                Some(((it.source_address, it.source_port).into(), (it.destination_address, it.destination_port).into()))
            }
            v2::Addresses::Unix(_) | v2::Addresses::Unspecified => None,
        })
    }
}
