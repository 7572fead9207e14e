//! TLS handshakes that use the certificates as they were last loaded.

use super::Tls;
use super::configs::{Configs, Texts, server_name};
use lockstep_actors::{BoxFuture, PortKind, Socket};
use lockstep_protocol::peer::TlsFacts;
use parking_lot::Mutex;
use std::io::Result;
use std::sync::Arc;
use std::time::SystemTime;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use x509_cert::{Certificate, der::Decode};

pub(crate) struct Reloading {
    tls: Tls,
    /// The address by which the peers know this node, if they check its certificate.
    own_address: Option<String>,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    configs: Arc<Configs>,
    texts: Texts,
    /// Why the files' current contents were refused.
    refusal: Option<String>,
}

impl Reloading {
    /// Loads the files. `own_address` is the address by which the peers know this node, if it has any.
    pub fn load(tls: Tls, own_address: Option<&str>) -> std::result::Result<Self, String> {
        let (texts, own_address) = (tls.read()?, own_address.filter(|_| tls.encrypts_peers).map(String::from));
        let configs = checked(&tls, &texts, own_address.as_deref())?.into();
        Ok(Self { tls, own_address, loaded: Loaded { configs, texts, refusal: None }.into() })
    }

    fn configs(&self) -> Arc<Configs> {
        self.loaded.lock().configs.clone()
    }

    fn take_changes(&self) -> std::result::Result<(), String> {
        let texts = self.tls.read()?;
        if texts != self.loaded.lock().texts {
            let configs = checked(&self.tls, &texts, self.own_address.as_deref())?;
            configs.check_validity()?;
            *self.loaded.lock() = Loaded { configs: configs.into(), texts, refusal: None };
            tracing::info!("the TLS certificates have been reloaded");
        }
        Ok(())
    }

    fn wrap<S: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
        &self,
        tls: TlsStream<S>,
        ends: Ends,
    ) -> Result<Socket> {
        let session = tls.get_ref().1;
        let certificate = session.peer_certificates().and_then(|chain| Certificate::from_der(chain.first()?).ok());
        let subject = certificate.as_ref().map(|certificate| certificate.tbs_certificate().subject());
        let user = subject.and_then(|subject| match self.tls.names_users_by_subject {
            true => Some(subject.to_string()),
            false => subject.common_name().ok()?.map(String::from),
        });
        let version = session.protocol_version().and_then(|it| it.as_str()).unwrap_or_default();
        let facts = TlsFacts {
            protocol: version.to_lowercase().replace('_', "."),
            cipher: session.negotiated_cipher_suite().and_then(|it| it.suite().as_str()).unwrap_or_default().into(),
            subject: subject.map(ToString::to_string),
            user: user.filter(|user| (1..=255).contains(&user.len())),
        };
        Socket::over_tls(tls, ends.0, ends.1, Some(facts))
    }
}

/// Builds the configurations, with the checks that a start and a reload share.
fn checked(tls: &Tls, texts: &Texts, own_address: Option<&str>) -> std::result::Result<Configs, String> {
    let configs = tls.configs(texts)?;
    own_address.map_or(Ok(()), |address| configs.check_for_peers(address)).map(|()| configs)
}

/// The remote and the local address.
type Ends = (std::net::SocketAddr, std::net::SocketAddr);

impl lockstep_actors::Tls for Reloading {
    fn accept(&self, port_kind: PortKind, socket: Socket) -> BoxFuture<'_, Result<Socket>> {
        let (Socket { reader, writer, remote, local, .. }, configs) = (socket, self.configs());
        let config = match port_kind {
            PortKind::Clients => &configs.for_clients,
            PortKind::Http => &configs.for_http,
            PortKind::Peers => &configs.for_peers,
        };
        let accept = TlsAcceptor::from(config.clone()).accept(tokio::io::join(reader, writer));
        Box::pin(async move { self.wrap(accept.await?.into(), (remote, local)) })
    }

    fn expiry(&self) -> Option<SystemTime> {
        self.configs().validity().map(|validity| *validity.end())
    }

    fn reload(&self) {
        let refusal =
            self.take_changes().err().map(|cause| format!("keeping the TLS certificates as they were: {cause}"));
        if std::mem::replace(&mut self.loaded.lock().refusal, refusal.clone()) != refusal {
            refusal.iter().for_each(|refusal| tracing::warn!("{refusal}"));
        }
    }

    fn alarm(&self) -> Option<String> {
        let refusal = self.loaded.lock().refusal.clone();
        refusal.or_else(|| self.configs().check_validity().err())
    }

    fn connect<'a>(&'a self, address: &'a str, socket: Socket) -> BoxFuture<'a, Result<Socket>> {
        let Socket { reader, writer, remote, local, .. } = socket;
        Box::pin(async move {
            let connector = TlsConnector::from(self.configs().to_peers.clone());
            let stream = connector.connect(server_name(address)?, tokio::io::join(reader, writer)).await?;
            self.wrap(stream.into(), (remote, local))
        })
    }
}

impl std::fmt::Debug for Reloading {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.tls.fmt(f)
    }
}
