//! Building rustls's configurations from PEM files.

use super::Tls;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::{ops::RangeInclusive, time::SystemTime};
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::{CertificateError, ClientConfig, Error, RootCertStore, ServerConfig, crypto};
use x509_cert::{Certificate, der::Decode};

const FILE_BYTES_MAX: usize = 4 << 20;

/// The contents of the certificate, key and authority files.
#[derive(PartialEq)]
pub(super) struct Texts(String, String, Option<String>);

pub(super) struct Configs {
    pub for_clients: Arc<ServerConfig>,
    pub for_http: Arc<ServerConfig>,
    pub for_peers: Arc<ServerConfig>,
    pub to_peers: Arc<ClientConfig>,
    /// The certificate chain, with the node's own certificate first.
    pub chain: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
}

impl Tls {
    pub(super) fn read(&self) -> Result<Texts, String> {
        let (certificate, key) = (read_pem(&self.certificate)?, read_pem(&self.key)?);
        Ok(Texts(certificate, key, self.authority.as_deref().map(read_pem).transpose()?))
    }

    pub(super) fn configs(&self, Texts(chain, key, authorities): &Texts) -> Result<Configs, String> {
        if self.authority.is_none() && (self.requires_client_certificates || self.encrypts_peers) {
            return Err("checking the certificates of clients or peers needs an authority (--tls-ca)".into());
        }
        let chain = certificates(&self.certificate, chain)?;
        let key = private_key(&self.key, key)?;
        let mut roots = RootCertStore::empty();
        for (path, text) in self.authority.iter().zip(authorities) {
            let added = certificates(path, text)?.into_iter().try_for_each(|root| roots.add(root));
            added.map_err(|error| format!("{}: {error}", path.display()))?;
        }
        let (roots, provider) = (Arc::new(roots), provider());
        let misfit = |error| match error {
            Error::InvalidCertificate(cause) => {
                format!("{} is not a well-formed X.509 version 3 certificate: {cause}", self.certificate.display())
            }
            error => format!("{} does not go with {}: {error}", self.key.display(), self.certificate.display()),
        };
        let verifier = |is_required: bool| {
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
            let verifier = if is_required { verifier } else { verifier.allow_unauthenticated() };
            // Building fails only when there is no authority.
            verifier.build().unwrap_or_else(|_| WebPkiClientVerifier::no_client_auth())
        };
        let server = |verifier: Arc<dyn ClientCertVerifier>| {
            let config = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
            config.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key.clone_key()).map(Arc::new)
        };
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(misfit)?;
        let to_peers =
            client.with_root_certificates(roots.clone()).with_client_auth_cert(chain.clone(), key.clone_key());
        Ok(Configs {
            for_clients: server(verifier(self.requires_client_certificates)).map_err(misfit)?,
            for_http: server(WebPkiClientVerifier::no_client_auth()).map_err(misfit)?,
            for_peers: server(verifier(true)).map_err(misfit)?,
            to_peers: to_peers.map_err(misfit)?.into(),
            chain,
            roots,
        })
    }
}

impl Configs {
    /// Returns the period in which the node's own certificate is valid.
    pub fn validity(&self) -> Option<RangeInclusive<SystemTime>> {
        let own = Certificate::from_der(&self.chain[0]).ok()?;
        let validity = own.tbs_certificate().validity();
        let [from, until] =
            [validity.not_before, validity.not_after].map(|it| SystemTime::UNIX_EPOCH + it.to_unix_duration());
        Some(from..=until)
    }

    pub fn check_validity(&self) -> Result<(), String> {
        match (self.validity(), SystemTime::now()) {
            (Some(validity), now) if now < *validity.start() => Err("the certificate is not valid yet".into()),
            (Some(validity), now) if now > *validity.end() => Err("the certificate has expired".into()),
            _ => Ok(()),
        }
    }

    /// Checks the node's certificate as its peers will, except for its authority and dates, which only they can judge.
    pub fn check_for_peers(&self, own_address: &str) -> Result<(), String> {
        let (own, rest, now) = (&self.chain[0], &self.chain[1..], UnixTime::now());
        let name = server_name(own_address).map_err(|error| error.to_string())?;
        let (roots, provider) = (self.roots.clone(), provider());
        let as_server = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone()).build();
        let as_client = WebPkiClientVerifier::builder_with_provider(roots, provider).build();
        let verdicts = [
            as_server.ok().and_then(|verifier| verifier.verify_server_cert(own, rest, &name, &[], now).err()),
            as_client.ok().and_then(|verifier| verifier.verify_client_cert(own, rest, now).err()),
        ];
        use CertificateError::*;
        let misfit = verdicts.into_iter().flatten().find_map(|error| match error {
            Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
                Some(format!("it does not name the host in {own_address}"))
            }
            Error::InvalidCertificate(InvalidPurpose | InvalidPurposeContext { .. }) => {
                Some("its extended key usage has to allow both serverAuth and clientAuth".into())
            }
            _ => None,
        });
        misfit.map_or(Ok(()), |cause| Err(format!("the other members would refuse this node's certificate: {cause}")))
    }
}

pub(crate) fn read_pem(path: &Path) -> Result<String, String> {
    crate::text::read(path, FILE_BYTES_MAX)
}

pub(crate) fn certificates(path: &Path, text: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| format!("{} holds no certificate in PEM, or a damaged one", path.display()))
}

pub(crate) fn private_key(path: &Path, text: &str) -> Result<PrivateKeyDer<'static>, String> {
    let no_key = |_| format!("{} holds no private key in PEM, or an encrypted one", path.display());
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(no_key)
}

/// Returns ring's provider. Only aws-lc has post-quantum key exchange, but every user would have to build its C code.
#[allow(deprecated)]
pub(crate) fn provider() -> Arc<crypto::CryptoProvider> {
    crypto::ring::default_provider().into()
}

/// Returns the host of `HOST:PORT` as a TLS server name.
pub(crate) fn server_name(address: &str) -> std::io::Result<ServerName<'static>> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    host.to_owned().try_into().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
