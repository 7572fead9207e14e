//! TLS to a server, which is always verified.

use super::uri::TlsOptions;
use super::{Failure, Stream};
use crate::tls::{certificates, private_key, provider, read_pem, server_name};
use std::{path::Path, sync::Arc};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub(crate) const NO_VERIFICATION: &str =
    "certificates are always verified; give the authority as cacertfile in the URI";

/// Builds a connector, blocking to read files. With no authority it trusts the system's.
pub(crate) fn connector(TlsOptions { authority, certificate, key, .. }: &TlsOptions) -> Result<TlsConnector, String> {
    let chain_in = |path: &Path| certificates(path, &read_pem(path)?);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authority {
        Some(path) => chain_in(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let config = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let config = config.map_err(|error| error.to_string())?.with_root_certificates(roots);
    let config = match certificate.as_ref().map(|certificate| (certificate, key.as_ref().unwrap_or(certificate))) {
        Some((certificate, path)) => {
            let key = private_key(path, &read_pem(path)?)?;
            let config = config.with_client_auth_cert(chain_in(certificate)?, key);
            config.map_err(|error| format!("{}: {error}", path.display()))?
        }
        None => config.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

pub(super) async fn secure(
    stream: Box<dyn Stream>,
    address: &str,
    options: TlsOptions,
) -> Result<Box<dyn Stream>, Failure> {
    if options.asks_not_to_verify {
        return Err(NO_VERIFICATION.into());
    }
    let name = server_name(options.server_name.as_deref().unwrap_or(address))?;
    let connector =
        tokio::task::spawn_blocking(move || connector(&options)).await.map_err(|error| error.to_string())??;
    let stream = connector.connect(name, stream).await;
    Ok(Box::new(stream.map_err(|error| format!("TLS failed: {error}; check the port, and the URI's cacertfile"))?))
}
