//! TLS between peers that have no certificates.
//!
//! The acceptor shows a key that it made at its start, and any key is taken. What authenticates both ends is the
//! handshake that follows: it proves the cluster's secret over [`Socket::binding`], which a relay between them cannot
//! match.

use super::{End, Socket};
use ring::{rand::SystemRandom, signature::Ed25519KeyPair};
use std::io;
use std::sync::Arc;
use tokio::io::BufReader;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::ring::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256};
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, PeerIncompatible, ServerConfig, SignatureScheme, sign::CertifiedKey,
    version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

/// The size of the read buffer. rustls would otherwise make a system call for each 4 KiB.
const READ_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(super) struct Encryption(TlsConnector, TlsAcceptor);

#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl Encryption {
    pub fn new() -> Result<Self, Error> {
        let cipher_suites = vec![TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256];
        #[allow(deprecated)]
        let provider = Arc::new(CryptoProvider { cipher_suites, ..crypto::ring::default_provider() });
        let key = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).map_err(|_| Error::FailedToGetRandomBytes)?;
        let key = provider.key_provider.load_private_key(PrivatePkcs8KeyDer::from(key.as_ref().to_vec()).into())?;
        let public = Vec::from_iter(key.public_key().map(|public| CertificateDer::from(public.to_vec())));
        let resolver = AlwaysResolvesServerRawPublicKeys::new(CertifiedKey::new(public, key).into());
        let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13])?;
        let mut server = server.with_no_client_auth().with_cert_resolver(Arc::new(resolver));
        server.send_tls13_tickets = 0;
        let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));
        let client = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13])?;
        let client = client.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
        Ok(Self(Arc::new(client).into(), Arc::new(server).into()))
    }

    pub async fn begin(self, end: End, Socket { reader, writer, remote, local, .. }: Socket) -> io::Result<Socket> {
        let plain = tokio::io::join(BufReader::with_capacity(READ_BYTES, reader), writer);
        let stream: TlsStream<_> = match end {
            End::Dialler => self.0.connect(remote.ip().into(), plain).await?.into(),
            End::Acceptor => self.1.accept(plain).await?.into(),
        };
        Socket::over_tls(stream, remote, local, None)
    }
}

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
