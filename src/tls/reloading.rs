//! Handshakes, with whatever the files held when they were last looked at.

use super::Tls;
use super::configs::{Configs, Texts, server_name};
use lockstep_actors::{BoxFuture, Socket, Visitors};
use lockstep_protocol::peer::TlsFacts;
use parking_lot::Mutex;
use std::io::Result;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use x509_cert::Certificate;
use x509_cert::der::Decode;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Reloading {
    tls: Tls,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    configs: Arc<Configs>,
    /// Good or bad, so that a complaint is made once.
    last_read: std::result::Result<Texts, String>,
    last_look: Instant,
}

impl Reloading {
    /// `own_address` is where its peers know the node, if it has any.
    pub fn load(tls: Tls, own_address: Option<&str>) -> std::result::Result<Self, String> {
        let texts = tls.read()?;
        let configs = tls.configs(&texts)?;
        own_address.filter(|_| tls.encrypts_peers).map_or(Ok(()), |address| configs.check_for_peers(address))?;
        let loaded = Loaded { configs: configs.into(), last_read: Ok(texts), last_look: Instant::now() };
        Ok(Self { tls, loaded: loaded.into() })
    }

    /// A certificate and its key are not replaced in one step, so what does not fit is only passed over.
    fn configs(&self) -> Arc<Configs> {
        let loaded = &mut *self.loaded.lock();
        if loaded.last_look.elapsed() >= LOOK_INTERVAL {
            let read = self.tls.read();
            if read != loaded.last_read {
                match read.as_ref().map_err(String::clone).and_then(|texts| self.tls.configs(texts)) {
                    Ok(configs) => {
                        tracing::info!("the TLS certificates have been reloaded");
                        loaded.configs = configs.into();
                    }
                    Err(cause) => tracing::warn!("keeping the TLS certificates as they were: {cause}"),
                }
            }
            (loaded.last_read, loaded.last_look) = (read, Instant::now());
        }
        loaded.configs.clone()
    }

    fn wrap(&self, stream: TlsStream<impl AsyncRead + AsyncWrite + Send + Unpin + 'static>, ends: Ends) -> Socket {
        let session = stream.get_ref().1;
        let certificate = session.peer_certificates().and_then(|chain| Certificate::from_der(chain.first()?).ok());
        let subject = certificate.as_ref().map(|certificate| certificate.tbs_certificate().subject());
        let user = subject.and_then(|subject| match self.tls.names_users_by_subject {
            true => Some(subject.to_string()),
            false => subject.common_name().ok()?.map(String::from),
        });
        let facts = TlsFacts {
            protocol: session
                .protocol_version()
                .and_then(|it| it.as_str())
                .unwrap_or_default()
                .to_lowercase()
                .replace('_', "."),
            cipher: session.negotiated_cipher_suite().and_then(|it| it.suite().as_str()).unwrap_or_default().into(),
            subject: subject.map(ToString::to_string),
            user: user.filter(|user| (1..=255).contains(&user.len())),
        };
        let (reader, writer) = tokio::io::split(stream);
        Socket { reader: Box::new(reader), writer: Box::new(writer), remote: ends.0, local: ends.1, tls: Some(facts) }
    }
}

/// The remote one and the local one.
type Ends = (std::net::SocketAddr, std::net::SocketAddr);

impl lockstep_actors::Tls for Reloading {
    fn accept(
        &self,
        visitors: Visitors,
        Socket { reader, writer, remote, local, .. }: Socket,
    ) -> BoxFuture<'_, Result<Socket>> {
        let configs = self.configs();
        let config = match visitors {
            Visitors::Clients => &configs.for_clients,
            Visitors::Http => &configs.for_http,
            Visitors::Peers => &configs.for_peers,
        };
        let accept = TlsAcceptor::from(config.clone()).accept(tokio::io::join(reader, writer));
        Box::pin(async move { Ok(self.wrap(accept.await?.into(), (remote, local))) })
    }

    fn expiry(&self) -> Option<SystemTime> {
        let own = Certificate::from_der(&self.configs().chain[0]).ok()?;
        Some(SystemTime::UNIX_EPOCH + own.tbs_certificate().validity().not_after.to_unix_duration())
    }

    fn connect<'a>(
        &'a self,
        address: &'a str,
        Socket { reader, writer, remote, local, .. }: Socket,
    ) -> BoxFuture<'a, Result<Socket>> {
        Box::pin(async move {
            let connector = TlsConnector::from(self.configs().to_peers.clone());
            let stream = connector.connect(server_name(address)?, tokio::io::join(reader, writer)).await?;
            Ok(self.wrap(stream.into(), (remote, local)))
        })
    }
}

impl std::fmt::Debug for Reloading {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.tls.fmt(f)
    }
}
