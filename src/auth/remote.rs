//! Connections and HTTP requests to the servers of back ends. TLS is always verified.

pub(super) use crate::client::Error;
use crate::client::http::{HttpConnection, read_body};
use crate::client::{Stream, TlsOptions, connector};
use axum::body::Body;
use bytes::Bytes;
use hyper::{Request, StatusCode, Uri, header};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub(super) const ANSWER_BYTES_MAX: usize = 1 << 20;

pub(super) struct Remote(TlsConnector);

/// Parses a URL that has a host and one of the schemes. `key` names it in an error.
pub(super) fn parse_url(key: &str, text: &str, schemes: [&str; 2]) -> Result<Uri, String> {
    let is_fit = |url: &Uri| {
        url.scheme_str().is_some_and(|it| schemes.contains(&it))
            && url.authority().is_some_and(|it| !it.as_str().contains('@'))
    };
    let wrong =
        || format!("'{key}' has to be a URL that begins with {}:// or {}://, and has no login", schemes[0], schemes[1]);
    text.trim().parse().ok().filter(is_fit).ok_or_else(wrong)
}

pub(super) fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The URL's `HOST:PORT`, with the usual port of its scheme if it has none.
pub(super) fn address_of(url: &Uri) -> String {
    let usual = match url.scheme_str() {
        Some("ldap") => 389,
        Some("ldaps") => 636,
        Some("https") => 443,
        _ => 80,
    };
    format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(usual))
}

impl Remote {
    /// Trusts the authorities in the file, or else the system's.
    pub fn new(authority: Option<PathBuf>, directory: &Path) -> Result<Self, String> {
        connector(&TlsOptions { authority: authority.map(|path| directory.join(path)), ..TlsOptions::default() })
            .map(Self)
    }

    pub async fn connect(&self, url: &Uri) -> Result<Box<dyn Stream>, Error> {
        let socket = TcpStream::connect(address_of(url)).await?;
        socket.set_nodelay(true)?;
        match url.scheme_str() {
            Some("https" | "ldaps") => self.secure(url, Box::new(socket)).await,
            _ => Ok(Box::new(socket)),
        }
    }

    pub async fn secure(&self, url: &Uri, stream: Box<dyn Stream>) -> Result<Box<dyn Stream>, Error> {
        Ok(Box::new(self.0.connect(crate::tls::server_name(&address_of(url))?, stream).await?))
    }

    /// Sends the form in the body of a POST, or in the query of a GET. Redirects are not followed.
    pub async fn request(&self, url: &Uri, form: &[(&str, &str)], is_post: bool) -> Result<(StatusCode, Bytes), Error> {
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let query = url.query().into_iter().chain(Some(&*form).filter(|form| !is_post && !form.is_empty()));
        let target = format!("{}?{}", url.path(), Vec::from_iter(query).join("&"));
        let request = if is_post {
            Request::post(target.trim_end_matches('?'))
        } else {
            Request::get(target.trim_end_matches('?'))
        };
        let request = request.header(header::HOST, url.authority().map_or("", |it| it.as_str()));
        let request = match is_post {
            true => request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded").body(Body::from(form))?,
            false => request.body(Body::empty())?,
        };
        let exchange = async {
            let mut connection = HttpConnection::open(self.connect(url).await?).await?;
            let (head, body) = connection.send(request).await?.into_parts();
            Ok::<_, Error>((head.status, read_body(body, ANSWER_BYTES_MAX).await?))
        };
        exchange.await.map_err(|error| format!("{}{}: {error}", address_of(url), url.path()).into())
    }
}
