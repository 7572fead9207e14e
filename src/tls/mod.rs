//! TLS for clients, HTTP and peers. A reload that fails must leave the earlier certificates in use.

mod configs;
mod reloading;

#[cfg(feature = "cli")]
pub(crate) use configs::{certificates, private_key, provider, read_pem, server_name};
pub(crate) use reloading::Reloading;

use std::path::PathBuf;

/// A node's certificate, and how it checks those of others. The files are PEM, and are read again when they change.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    authority: Option<PathBuf>,
    requires_client_certificates: bool,
    names_users_by_subject: bool,
    pub(crate) encrypts_peers: bool,
}

impl Tls {
    /// Uses a certificate chain, with the node's own certificate first, and a key that is not encrypted.
    pub fn new(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        let [requires_client_certificates, names_users_by_subject, encrypts_peers] = [false; 3];
        let (certificate, key) = (certificate.into(), key.into());
        Self { certificate, key, authority: None, requires_client_certificates, names_users_by_subject, encrypts_peers }
    }

    /// Trusts the clients' and peers' certificates that these authorities have signed.
    ///
    /// A client that has one may log in with `EXTERNAL`, as the user in its common name.
    pub fn authority(self, certificates: impl Into<PathBuf>) -> Self {
        Self { authority: Some(certificates.into()), ..self }
    }

    /// Refuses AMQP clients that have no certificate.
    pub fn require_client_certificates(self) -> Self {
        Self { requires_client_certificates: true, ..self }
    }

    /// Takes a certificate's whole subject for the user's name, such as `CN=ann,O=Shop`, as RabbitMQ does by default.
    pub fn name_users_by_subject(self) -> Self {
        Self { names_users_by_subject: true, ..self }
    }

    /// Has the members check each other's certificates, as well as the cluster's secret.
    ///
    /// Every member has to do so, each with a certificate that names the host in its address.
    pub fn encrypt_peers(self) -> Self {
        Self { encrypts_peers: true, ..self }
    }
}
