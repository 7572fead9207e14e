//! The OAuth 2 back end: the password is a signed JSON web token, whose scopes are the user's tags and permissions.

mod issuer;
mod keys;
mod scopes;

use super::remote::Remote;
use super::{read_secret, unavailable};
use issuer::Issuer;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use keys::Key;
use lockstep_actors::{AuthBackend, BoxFuture, Refusal};
use lockstep_protocol::peer::External;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const TOKEN_BYTES_MAX: usize = 30 << 10;
/// How far the issuer's clock may be ahead, for a token that is not yet valid. An expiry gets no such allowance.
const CLOCK_SKEW_SECONDS: u64 = 60;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    resource_server_id: String,
    issuer: Option<String>,
    jwks_uri: Option<String>,
    ca: Option<PathBuf>,
    signing_keys: BTreeMap<String, PathBuf>,
    default_key: Option<String>,
    algorithms: Vec<Algorithm>,
    verify_aud: Option<bool>,
    verify_iss: Option<bool>,
    scope_prefix: Option<String>,
    additional_scopes_key: Vec<String>,
    scope_aliases: BTreeMap<String, String>,
    preferred_username_claims: Vec<String>,
    client_id: Option<String>,
    client_secret_file: Option<PathBuf>,
    login_scopes: Option<String>,
}

pub(crate) struct OAuth2 {
    config: Config,
    issuer: Option<Issuer>,
    own_keys: Vec<Key>,
    client_secret: Option<String>,
}

impl OAuth2 {
    pub(super) fn new(config: Config, directory: &Path) -> Result<Self, String> {
        let has_issuer = config.issuer.is_some() || config.jwks_uri.is_some();
        if config.resource_server_id.is_empty() {
            return Err("'resource_server_id' is missing".into());
        } else if !has_issuer && config.signing_keys.is_empty() {
            return Err("it needs 'issuer', 'jwks_uri' or 'signing_keys'".into());
        } else if config.client_id.is_some() && config.issuer.is_none() {
            return Err("'client_id' needs 'issuer'".into());
        }
        let issuer = || {
            Issuer::new(
                Remote::new(config.ca.clone(), directory)?,
                config.issuer.as_deref(),
                config.jwks_uri.as_deref(),
            )
        };
        let own_keys = config.signing_keys.iter().map(|(id, path)| keys::of_file(id, &directory.join(path)));
        Ok(Self {
            issuer: has_issuer.then(issuer).transpose()?,
            own_keys: own_keys.collect::<Result<_, _>>()?,
            client_secret: config
                .client_secret_file
                .as_ref()
                .map(|path| read_secret(&directory.join(path)))
                .transpose()?,
            config,
        })
    }

    /// Where the web page sends its user to log in, and with what. `None` if it has no client of the issuer to act as.
    pub async fn login_settings(&self) -> Result<Option<Value>, Refusal> {
        let Some((client_id, issuer)) = self.config.client_id.as_ref().zip(self.issuer.as_ref()) else {
            return Ok(None);
        };
        let url = issuer.known(|_| true).await.and_then(|it| issuer::endpoint(&it.endpoints, "authorization_endpoint"));
        let url = url.map_err(|cause| unavailable(self.name(), cause))?.to_string();
        let (scope, resource) =
            (self.config.login_scopes.as_deref().unwrap_or("openid profile"), &self.config.resource_server_id);
        Ok(Some(json!({ "authorization_endpoint": url, "client_id": client_id, "scope": scope, "audience": resource })))
    }

    /// Passes the page's request for a token on to the issuer, so that the page needs no secret and no other origin.
    pub async fn ask_for_token(&self, grant: &[(&str, &str)]) -> Result<Value, Refusal> {
        let client = self.config.client_id.as_deref().zip(self.issuer.as_ref());
        let (client_id, issuer) = client.ok_or_else(|| Refusal::Denied("the page has no 'client_id'".into()))?;
        let mut form = [grant, &[("client_id", client_id)]].concat();
        form.extend(self.client_secret.as_deref().map(|secret| ("client_secret", secret)));
        issuer.ask_for_token(&form).await.map_err(|error| unavailable(self.name(), error))
    }

    async fn find_key(&self, id: Option<&str>) -> Result<Key, Refusal> {
        let id = id.or(self.config.default_key.as_deref());
        let among = |keys: &[Key]| match (id, keys) {
            (None, [only]) => Some(only.clone()),
            _ => keys.iter().find(|key| id.is_some() && key.id.as_deref() == id).cloned(),
        };
        let key = match (among(&self.own_keys), &self.issuer) {
            (None, Some(issuer)) => {
                let known = issuer.known(|known| among(&known.keys).is_some()).await;
                among(&known.map_err(|cause| unavailable(self.name(), cause))?.keys)
            }
            (key, _) => key,
        };
        key.ok_or_else(|| refused("its key is not known"))
    }

    /// Returns the claims of a token that is signed, meant for this broker, and valid now.
    async fn verify(&self, token: &[u8]) -> Result<Value, Refusal> {
        if token.len() > TOKEN_BYTES_MAX {
            return Err(refused(format!("it is larger than the limit of {TOKEN_BYTES_MAX} bytes")));
        }
        let token = std::str::from_utf8(token).map_err(|_| refused("it is malformed"))?.trim_end();
        let header = jsonwebtoken::decode_header(token)
            .map_err(|_| refused("its header is malformed, or names no known algorithm"))?;
        let (key, config) = (self.find_key(header.kid.as_deref()).await?, &self.config);
        if !key.algorithms.contains(&header.alg)
            || !config.algorithms.is_empty() && !config.algorithms.contains(&header.alg)
        {
            return Err(refused(format!("the algorithm {:?} is not allowed for its key", header.alg)));
        }
        let mut validation = Validation::new(header.alg);
        (validation.validate_nbf, validation.leeway) = (true, CLOCK_SKEW_SECONDS);
        validation.validate_aud = config.verify_aud != Some(false);
        if validation.validate_aud {
            validation.set_audience(&[&config.resource_server_id]);
            validation.required_spec_claims.insert("aud".into());
        }
        // One key set may sign for many tenants, which only this claim tells apart.
        if let Some(issuer) = config.issuer.as_ref().filter(|_| config.verify_iss != Some(false)) {
            validation
                .set_issuer(&[issuer.trim_end_matches('/').to_owned(), format!("{}/", issuer.trim_end_matches('/'))]);
            validation.required_spec_claims.insert("iss".into());
        }
        let decoded = jsonwebtoken::decode(token, &key.decoding, &validation).map_err(|error| match error.kind() {
            ErrorKind::InvalidSignature => refused("its signature is wrong"),
            ErrorKind::ExpiredSignature => refused(EXPIRED),
            ErrorKind::ImmatureSignature => refused("it is not valid yet"),
            ErrorKind::InvalidAudience => refused(format!("its audience is not '{}'", config.resource_server_id)),
            ErrorKind::InvalidIssuer => refused("it is from another issuer"),
            ErrorKind::MissingRequiredClaim(name) => refused(format!("it has no valid claim '{name}'")),
            _ => refused("it is malformed"),
        });
        Ok(decoded?.claims)
    }
}

const EXPIRED: &str = "it has expired";

fn refused(reason: impl std::fmt::Display) -> Refusal {
    Refusal::BadToken(format!("the token is refused: {reason}"))
}

impl AuthBackend for OAuth2 {
    fn name(&self) -> &'static str {
        "oauth2"
    }

    fn is_own_token(&self, password: &[u8]) -> bool {
        // This is the Base64 of the `{"` with which a token's header begins.
        password.starts_with(b"eyJ") && password.contains(&b'.')
    }

    fn authenticate<'a>(&'a self, _: &'a str, token: &'a [u8]) -> BoxFuture<'a, Result<(String, External), Refusal>> {
        Box::pin(async move {
            let claims = self.is_own_token(token).then(|| self.verify(token)).ok_or(Refusal::WrongCredentials)?.await?;
            let is_ahead = |expiry: &u64| *expiry > jsonwebtoken::get_current_timestamp();
            let expiry = claims["exp"].as_f64().map(|it| it as u64).filter(is_ahead).ok_or_else(|| refused(EXPIRED))?;
            let mut names =
                self.config.preferred_username_claims.iter().map(String::as_str).chain(["sub", "client_id"]);
            let user = names.find_map(|name| claims[name].as_str()).ok_or_else(|| refused("it names no user"))?;
            let (tags, scopes) = scopes::of(&claims, &self.config).map_err(refused)?;
            let (backend, expires) = (self.name().into(), Some(expiry.saturating_mul(1000)));
            Ok((user.into(), External { backend, tags, scopes: Some(scopes), expires }))
        })
    }
}
