//! What is fetched from the issuer of tokens: its endpoints, its keys, and the tokens of the web page.

use super::keys::{self, Key};
use crate::auth::remote::{Error, Remote, is_loopback, parse_url};
use hyper::Uri;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
/// An unknown key has the set fetched again, but no more often than this, since anybody can name one.
const REFETCH_INTERVAL: Duration = Duration::from_secs(2);
/// A key that the issuer has withdrawn is believed for this long.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// While the issuer is down, the keys that it last gave stay good for this long.
const STALE_MAX: Duration = Duration::from_secs(3600);

pub(super) struct Issuer {
    remote: Remote,
    discovery: Option<Uri>,
    key_set: Option<Uri>,
    known: parking_lot::Mutex<Option<Arc<Known>>>,
    /// When the last fetch ended, and why if it failed. The lock keeps it to one fetch at a time.
    last_fetch: Mutex<Option<(Instant, Result<(), String>)>>,
}

pub(super) struct Known {
    fetched: Instant,
    /// The issuer's OpenID configuration, or null if only a key set is named.
    pub endpoints: Value,
    pub keys: Vec<Key>,
}

/// Whoever could change an answer on its way could make tokens, so only loopback does without TLS.
pub(super) fn secure_url(key: &str, text: &str) -> Result<Uri, String> {
    let url = parse_url(key, text, ["https", "http"])?;
    if url.scheme_str() == Some("https") || is_loopback(&url) {
        Ok(url)
    } else {
        Err(format!("'{key}' has to use https"))
    }
}

impl Issuer {
    pub fn new(remote: Remote, issuer: Option<&str>, key_set: Option<&str>) -> Result<Self, String> {
        let discovery = issuer
            .map(|it| secure_url("issuer", &format!("{}/.well-known/openid-configuration", it.trim_end_matches('/'))));
        let (discovery, key_set) = (discovery.transpose()?, key_set.map(|it| secure_url("jwks_uri", it)).transpose()?);
        Ok(Self { remote, discovery, key_set, known: None.into(), last_fetch: None.into() })
    }

    /// Returns what is known, after fetching it again if it is old or not enough.
    pub async fn known(&self, is_enough: impl Fn(&Known) -> bool) -> Result<Arc<Known>, String> {
        let known_for = |age| self.known.lock().clone().filter(|it| it.fetched.elapsed() < age && is_enough(it));
        if let Some(known) = known_for(REFRESH_INTERVAL) {
            return Ok(known);
        }
        // Nobody waits for a fetch that is under way while the old keys will do.
        let mut last_fetch = match (self.last_fetch.try_lock(), known_for(STALE_MAX)) {
            (Ok(last_fetch), _) => last_fetch,
            (Err(_), Some(known)) => return Ok(known),
            (Err(_), None) => self.last_fetch.lock().await,
        };
        if last_fetch.as_ref().is_none_or(|(ended, _)| ended.elapsed() >= REFETCH_INTERVAL) {
            let fetched = timeout(ANSWER_TIMEOUT, self.fetch()).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
            let result = fetched.map(|known| *self.known.lock() = Some(known.into()));
            *last_fetch = Some((Instant::now(), result.map_err(|error| error.to_string())));
        }
        match (&*last_fetch, self.known.lock().clone()) {
            (Some((_, Ok(()))), Some(known)) => Ok(known),
            (failed, known) => known
                .filter(|it| it.fetched.elapsed() < STALE_MAX && is_enough(it))
                .ok_or_else(|| failed.clone().and_then(|(_, result)| result.err()).unwrap_or_default()),
        }
    }

    async fn fetch(&self) -> Result<Known, Error> {
        let endpoints = match &self.discovery {
            Some(url) => self.get(url).await?,
            None => Value::Null,
        };
        let key_set = self.key_set.clone().map_or_else(|| endpoint(&endpoints, "jwks_uri"), Ok)?;
        Ok(Known { keys: keys::of_set(&self.get(&key_set).await?)?, fetched: Instant::now(), endpoints })
    }

    async fn get(&self, url: &Uri) -> Result<Value, Error> {
        match self.remote.request(url, &[], false).await? {
            (status, body) if status.is_success() => {
                Ok(serde_json::from_slice(&body).map_err(|_| format!("{url} is not JSON"))?)
            }
            (status, _) => Err(format!("{url} answers with status {status}").into()),
        }
    }

    /// Posts a form to the token endpoint, and returns the answer, which may be a refusal.
    pub async fn ask_for_token(&self, form: &[(&str, &str)]) -> Result<Value, Error> {
        let url = endpoint(&self.known(|_| true).await?.endpoints, "token_endpoint")?;
        let (_, body) = timeout(ANSWER_TIMEOUT, self.remote.request(&url, form, true)).await??;
        Ok(serde_json::from_slice(&body).map_err(|_| format!("{url} does not answer in JSON"))?)
    }
}

pub(super) fn endpoint(endpoints: &Value, name: &str) -> Result<Uri, String> {
    secure_url(name, endpoints[name].as_str().ok_or_else(|| format!("the issuer names no '{name}'"))?)
}
