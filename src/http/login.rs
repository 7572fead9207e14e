//! Authenticating a request, and checking the user's tags.

use super::problem::served;
use super::server::Remote;
use super::{Api, Problem, Reply, audit};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use lockstep_actors::{Authenticated, GUEST, Refusal};
use lockstep_protocol::Name;
use lockstep_protocol::peer::Authority;
use std::net::IpAddr;
use std::sync::Arc;

/// What a route asks of a user's tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rank {
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

#[derive(Clone)]
pub(super) struct Caller {
    pub authenticated: Authenticated,
    pub tags: Vec<String>,
}

impl Caller {
    /// The caller's name if it is an internal user. Only such a user has rights that a link can use in its absence.
    pub fn internal_name(&self) -> Option<&Name> {
        (self.authenticated.authority == Authority::Internal).then_some(&self.authenticated.user)
    }
    pub fn is(&self, rank: Rank) -> bool {
        self.tags.iter().any(|tag| match tag.as_str() {
            "administrator" => true,
            "monitoring" => matches!(rank, Rank::Monitoring | Rank::Management),
            "policymaker" => matches!(rank, Rank::Policymaker | Rank::Management),
            "management" => rank == Rank::Management,
            _ => false,
        })
    }
}

pub(super) async fn require(State((api, rank)): State<(Arc<Api>, Rank)>, mut request: Request, next: Next) -> Response {
    // The page has its own login form, which the browser's dialog would cover.
    let is_from_page = request.headers().contains_key("x-requested-with");
    let Remote(remote) = *request.extensions().get().expect("the server adds it");
    let checked = match refuse_other_sites(&request) {
        Ok(()) => identify(&api, request.headers(), remote).await,
        Err(problem) => Err(problem),
    };
    match checked {
        Ok(caller) if caller.is(rank) => {
            let (who, method, uri) = (caller.authenticated.clone(), request.method().clone(), request.uri().clone());
            request.extensions_mut().insert(caller);
            let response = next.run(request).await;
            audit::note_request(&who, &method, uri.path(), response.status());
            response
        }
        Ok(_) => {
            Problem::denied(format!("this needs the tag '{}'", format!("{rank:?}").to_lowercase())).into_response()
        }
        Err(problem) if problem.status == StatusCode::UNAUTHORIZED && !is_from_page => {
            ([(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Lockstep\""))], problem)
                .into_response()
        }
        Err(problem) => problem.into_response(),
    }
}

async fn identify(api: &Api, headers: &HeaderMap, remote: std::net::SocketAddr) -> Reply<Caller> {
    let (user, password) = credentials(headers).ok_or_else(|| Problem::denied("it needs a user and a password"))?;
    // A site whose name is made to resolve to this machine could otherwise have a browser log in as guest.
    if *user == *GUEST.as_bytes() && !text(headers, "host").is_none_or(is_loopback_name) {
        return Err(Problem::denied("guest can log in only at localhost or a loopback address"));
    }
    // A proxy on this machine makes every client look local.
    let is_proxied = ["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(|it| headers.contains_key(*it));
    if *user == *GUEST.as_bytes() && is_proxied {
        return Err(Problem::denied("guest cannot log in through a proxy"));
    }
    let metadata = served(api.operator.metadata()).await.map_err(|problem| match &api.operator.unreachable()[..] {
        [] => problem,
        names => Problem::unavailable(format!("this node has no majority: it cannot reach {}", names.join(", "))),
    })?;
    let authenticated =
        api.operator.authenticate(user.clone(), &password, remote).await.map_err(|refusal| match refusal {
            Refusal::Throttled => Problem::new(StatusCode::TOO_MANY_REQUESTS, "too_many_requests", refusal.to_string()),
            Refusal::Unavailable(reason) => Problem::unavailable(reason),
            _ => {
                tracing::warn!("refused an HTTP login from {remote} for user '{user}': {refusal}");
                // A plugin's reason goes only to the log.
                let shown = if let Refusal::Denied(_) = refusal { Refusal::WrongCredentials } else { refusal };
                Problem::denied(shown.to_string())
            }
        })?;
    api.audit.note_login(&authenticated);
    Ok(Caller { tags: authenticated.tags(&metadata), authenticated })
}

/// Refuses cross-site changes, since a browser also sends a saved password with a form that another site submits.
fn refuse_other_sites(request: &Request) -> Reply<()> {
    let headers = request.headers();
    let is_own = match (text(headers, "sec-fetch-site"), text(headers, "origin")) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| Some(host) == text(headers, "host")),
        (None, None) => true,
    };
    match is_own || request.method().is_safe() {
        true => Ok(()),
        false => Err(Problem::new(StatusCode::FORBIDDEN, "forbidden", "another site cannot change anything here")),
    }
}

fn is_loopback_name(authority: &str) -> bool {
    let host = authority.rsplit_once(':').filter(|_| !authority.ends_with(']')).map_or(authority, |(host, _)| host);
    // A literal IP address cannot be another site's name.
    host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

/// Returns the user and the password. A bearer token is a password that names its own user.
fn credentials(headers: &HeaderMap) -> Option<(Name, Vec<u8>)> {
    let (scheme, encoded) = text(headers, "authorization")?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some((Name::default(), encoded.trim().into()));
    }
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let colon = decoded.iter().position(|byte| *byte == b':').filter(|length| *length <= 255)?;
    Some((decoded[..colon].into(), decoded[colon + 1..].into()))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
