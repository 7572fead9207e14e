//! The authentication back ends: OAuth 2, LDAP and an HTTP service.
//!
//! A back end that cannot be reached, or whose answer cannot be read, lets nobody in. No error or log line holds a
//! password or a token.

mod cache;
mod http;
mod ldap;
mod oauth2;
mod remote;

pub(crate) use oauth2::OAuth2;

use cache::Cached;
use lockstep_actors::{AuthBackend, AuthSource, Refusal};
use serde::Deserialize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub(crate) const SECRET_FILE_BYTES_MAX: usize = 64 << 10;

/// The sections of the configuration file that set back ends up.
#[derive(Default, Deserialize)]
pub(crate) struct Sections {
    oauth2: Option<oauth2::Config>,
    ldap: Option<ldap::Config>,
    auth_http: Option<http::Config>,
}

#[derive(Default)]
pub(crate) struct Backends {
    pub sources: Vec<AuthSource>,
    /// The issuer at which the web page logs its users in.
    pub oauth2: Option<Arc<OAuth2>>,
}

impl Sections {
    pub const NAMES: [&str; 3] = ["oauth2", "ldap", "auth_http"];

    /// Makes the chain that `order` names, by default the internal users and then each back end that has a section.
    /// Relative paths start from `directory`.
    pub fn backends(self, order: &[String], cache_ttl: Duration, directory: &Path) -> Result<Backends, String> {
        fn within<T>(section: &str, made: Option<Result<T, String>>) -> Result<Option<T>, String> {
            made.transpose().map_err(|cause| format!("[{section}]: {cause}"))
        }
        let oauth2 = within("oauth2", self.oauth2.map(|config| OAuth2::new(config, directory)))?.map(Arc::new);
        let ldap = within("ldap", self.ldap.map(|config| ldap::Ldap::new(config, directory)))?;
        let http = within("auth_http", self.auth_http.map(|config| http::Service::new(config, directory)))?;
        let all: [Option<Arc<dyn AuthBackend>>; 3] = [
            oauth2.clone().map(|it| it as _),
            ldap.map(|it| Arc::new(Cached::new(it, cache_ttl)) as _),
            http.map(|it| Arc::new(Cached::new(it, cache_ttl)) as _),
        ];
        let all = Vec::from_iter(all.into_iter().flatten());
        let find = |name: &str| {
            let section = if name == "http" { "auth_http" } else { name };
            let missing = || format!("the back end '{name}' needs the section [{section}] in the configuration file");
            all.iter().find(|it| it.name() == name).cloned().ok_or_else(missing)
        };
        let source = |name: &String| match name.strip_suffix("+internal") {
            None if name == "internal" => Ok(AuthSource::Internal),
            None => find(name).map(AuthSource::Backend),
            Some(name) => find(name).map(AuthSource::BackendForInternal),
        };
        let sources = match order {
            [] => [AuthSource::Internal].into_iter().chain(all.iter().cloned().map(AuthSource::Backend)).collect(),
            _ => order.iter().map(source).collect::<Result<_, _>>()?,
        };
        Ok(Backends { sources, oauth2: oauth2.filter(|_| order.is_empty() || order.iter().any(|it| it == "oauth2")) })
    }
}

/// Logs why a back end has failed. The client, who has yet to show who it is, learns only that it has.
fn unavailable(backend: &str, cause: impl ToString) -> Refusal {
    tracing::warn!("the {backend} back end has failed: {}", lockstep_protocol::Name::from(cause.to_string()));
    Refusal::Unavailable(format!("the {backend} back end is unavailable"))
}

fn read_secret(path: &Path) -> Result<String, String> {
    match crate::text::read(path, SECRET_FILE_BYTES_MAX)?.trim_end() {
        "" => Err(format!("{} is empty", path.display())),
        secret => Ok(secret.into()),
    }
}
