//! Blocking requests to the HTTP API of Lockstep or RabbitMQ. A URL may hold a password, so no error quotes one.

use super::http::{HttpConnection, read_body};
use super::{Error, TlsOptions, connector};
use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::{Method, Request, Response, Uri, header};
use lockstep_protocol::Name;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use std::{borrow::Cow, cell::RefCell, path::PathBuf, time::Duration};
use tokio::{net::TcpStream, runtime::Runtime, task::JoinHandle, time::timeout};
use tokio_rustls::TlsConnector;

/// Names the virtual hosts that a list leaves out, because they are not serving.
pub(crate) const LEFT_OUT_HEADER: &str = "lockstep-unavailable-vhosts";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The wait for an answer, which is longer than the server takes to give up on anything but an import.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);

/// The flags and variables that describe a broker, for errors to name.
pub(crate) struct Flags {
    pub url: &'static str,
    pub url_variable: &'static str,
    pub password_variable: &'static str,
    pub ca: &'static str,
}

impl Flags {
    pub fn password_in_environment(&self) -> Option<String> {
        std::env::var(self.password_variable).ok()
    }
}

pub(crate) struct ApiClient {
    pub runtime: Runtime,
    pub handling: Handling,
    server: Server,
}

/// How answers are taken, which differs between a command and a node.
#[derive(Clone, Copy)]
pub(crate) struct Handling {
    /// Takes what is worth knowing of an answer that is no error.
    pub warn: fn(String),
    pub bytes_max: usize,
}

enum Server {
    Remote(Box<Remote>),
    /// The node that this runs in.
    Local(Box<Serve>),
}

type Serve = dyn Fn(Request<Body>) -> JoinHandle<Response<Body>>;

pub(crate) struct Remote {
    /// The user and the password.
    pub login: [Vec<u8>; 2],
    flags: &'static Flags,
    address: String,
    prefix: String,
    tls: Option<TlsConnector>,
    connection: RefCell<Option<HttpConnection>>,
}

impl Remote {
    /// The password is for a URL that has none.
    pub fn new(flags: &'static Flags, url: &str, password: Option<String>, ca: Option<PathBuf>) -> Result<Self, Error> {
        let form = "has the form http[s]://USER:PASSWORD@HOST:PORT, with any / ? # or @ in its parts percent-encoded";
        let (form, variable) = (&*format!("{} {form}", flags.url), flags.password_variable);
        let url: Uri = url.trim().parse().map_err(|_| form)?;
        let (is_secure, usual_port) = match url.scheme_str() {
            None | Some("http") => (false, 15672),
            Some("https") => (true, 15671),
            Some(_) => return Err(form.into()),
        };
        let authority = url.authority().filter(|_| !url.path().contains('@') && url.query().is_none()).ok_or(form)?;
        let (login, host) = authority.as_str().rsplit_once('@').unwrap_or(("guest", authority.as_str()));
        let port = if host == authority.host() { usual_port } else { authority.port_u16().ok_or(form)? };
        let (user, password) = match (login.split_once(':'), password.filter(|it| !it.is_empty())) {
            (Some((user, password)), _) => (user, percent_decode_str(password).collect()),
            (None, Some(password)) => (login, password.into_bytes()),
            (None, None) if login == "guest" => (login, login.into()),
            (None, None) => {
                return Err(format!("give the user's password in the URL or in {variable}").into());
            }
        };
        Ok(Self {
            login: [percent_decode_str(user).collect(), password],
            flags,
            address: format!("{}:{port}", authority.host()),
            prefix: url.path().trim_end_matches('/').trim_end_matches("/api").into(),
            tls: is_secure.then(|| connector(&TlsOptions { authority: ca, ..TlsOptions::default() })).transpose()?,
            connection: RefCell::default(),
        })
    }

    pub fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or("", |(host, _)| host)
    }

    pub fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, Error> {
        *request.uri_mut() = format!("{}{}", self.prefix, request.uri()).parse()?;
        let authorization = format!("Basic {}", BASE64_STANDARD.encode(self.login.join(&b':')));
        request.headers_mut().insert(header::HOST, self.address.parse()?);
        request.headers_mut().insert(header::AUTHORIZATION, authorization.parse()?);
        let mut kept = self.connection.take();
        if let Some(connection) = &mut kept
            && !connection.is_ready().await
        {
            kept = None;
        }
        let mut connection = match kept {
            Some(connection) => connection,
            None => {
                let connected = timeout(CONNECT_TIMEOUT, self.connect()).await;
                connected.unwrap_or_else(|_| Err("it does not answer".into())).map_err(|error| self.explain(error))?
            }
        };
        let unanswered = |error| format!("no HTTP answer from {}: {error}; check the scheme and port", self.address);
        let response = connection.send(request).await.map_err(unanswered)?;
        self.connection.replace(Some(connection));
        Ok(response)
    }

    fn explain(&self, error: Error) -> String {
        let Flags { url, ca, .. } = self.flags;
        let advice = match error.to_string() {
            it if it.contains("UnknownIssuer") => format!("give its authority with {ca}"),
            it if it.contains("peer certificate") => format!("check its certificate against the host in {url}"),
            it if it.contains("corrupt message") => "it does not speak TLS, so try http://".into(),
            _ => format!("start a node there, or give {url}"),
        };
        format!("cannot connect to {}: {error}; {advice}", self.address)
    }

    async fn connect(&self) -> Result<HttpConnection, Error> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(HttpConnection::open(socket).await?) };
        Ok(HttpConnection::open(tls.connect(crate::tls::server_name(&self.address)?, socket).await?).await?)
    }
}

impl ApiClient {
    pub fn remote(remote: Remote, handling: Handling) -> Result<Self, Error> {
        Self::new(Server::Remote(remote.into()), handling)
    }

    /// `serve` has to add the login.
    pub fn local(serve: Box<Serve>, handling: Handling) -> Result<Self, Error> {
        Self::new(Server::Local(serve), handling)
    }

    fn new(server: Server, handling: Handling) -> Result<Self, Error> {
        Ok(Self { runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?, handling, server })
    }

    fn address(&self) -> &str {
        if let Server::Remote(remote) = &self.server { &remote.address } else { "this node" }
    }

    /// Drops the kept connection, since nothing notices between requests that the server has closed it.
    pub fn hang_up(&self) {
        if let Server::Remote(remote) = &self.server {
            remote.connection.take();
        }
    }

    pub fn get(&self, path: &[&str]) -> Result<Value, Error> {
        self.call(Method::GET, path, "", Value::Null)
    }

    pub fn put(&self, path: &[&str], body: Value) -> Result<(), Error> {
        self.call(Method::PUT, path, "", body).map(drop)
    }

    pub fn post(&self, path: &[&str], body: Value) -> Result<Value, Error> {
        self.call(Method::POST, path, "", body)
    }

    /// Posts a file, with no limit on how long the answer takes.
    pub fn upload(&self, path: &[&str], query: &str, body: Body) -> Result<Value, Error> {
        self.runtime.block_on(async { self.read_json(self.send(Method::POST, path, query, body).await?).await })
    }

    /// Posts a request whose answer is lines of JSON, and passes them to `take` until that returns false.
    pub fn follow(
        &self,
        path: &[&str],
        body: &Value,
        mut take: impl FnMut(Value) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let broken = || format!("{} has stopped answering", self.address());
        self.runtime.block_on(async {
            let sent = timeout(ANSWER_TIMEOUT, self.send(Method::POST, path, "", body.to_string().into())).await;
            let (mut answer, mut line) = (sent.map_err(|_| broken())??, Vec::new());
            while let Ok(Some(Ok(frame))) = timeout(ANSWER_TIMEOUT, answer.frame()).await {
                for piece in frame.into_data().unwrap_or_default().split_inclusive(|byte| *byte == b'\n') {
                    line.extend_from_slice(piece);
                    if piece.ends_with(b"\n") && !take(serde_json::from_slice(&std::mem::take(&mut line))?)? {
                        self.hang_up();
                        return Ok(());
                    }
                }
            }
            Err(broken().into())
        })
    }

    pub fn delete(&self, path: &[&str]) -> Result<(), Error> {
        self.call(Method::DELETE, path, "", Value::Null).map(drop)
    }

    pub fn call(&self, method: Method, path: &[&str], query: &str, body: Value) -> Result<Value, Error> {
        let body = if body.is_null() { Body::empty() } else { body.to_string().into() };
        let answer = async {
            timeout(ANSWER_TIMEOUT, async { self.read_json(self.send(method, path, query, body).await?).await }).await
        };
        self.runtime.block_on(answer).map_err(|_| format!("{} does not answer", self.address()))?
    }

    /// Sends a request, and returns the body of a successful response.
    pub async fn send(&self, method: Method, path: &[&str], query: &str, body: Body) -> Result<Body, Error> {
        if path.contains(&"") {
            return Err("a name cannot be empty".into());
        }
        let path: Vec<_> = path.iter().map(|part| encoded(part)).collect();
        let request = Request::builder().method(method).uri(format!("/api/{}?{query}", path.join("/")));
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body)?;
        let (head, body) = match &self.server {
            Server::Remote(remote) => remote.send(request).await?.into_parts(),
            Server::Local(serve) => serve(request).await?.into_parts(),
        };
        if let Some(names) = head.headers.get(LEFT_OUT_HEADER) {
            let names = Name::from(&*Cow::from(percent_decode(names.as_bytes())));
            (self.handling.warn)(format!("these vhosts are not serving, and are left out: {names}"));
        }
        if head.status.is_success() {
            return Ok(body);
        }
        let refusal = self.read_json(body).await.unwrap_or_default();
        let reason = refusal["detail"].as_str().or(refusal["reason"].as_str());
        let reason = Name::from(reason.map_or(format!("{} says {}", self.address(), head.status), String::from));
        match &self.server {
            Server::Remote(remote) if head.headers.contains_key(header::WWW_AUTHENTICATE) => {
                let Flags { url, url_variable, .. } = remote.flags;
                Err(format!("{reason}; check the user and password in {url} or {url_variable}").into())
            }
            _ => Err(reason.to_string().into()),
        }
    }

    /// Parses a response's body. An empty body is null.
    async fn read_json(&self, body: Body) -> Result<Value, Error> {
        let bytes = read_body(body, self.handling.bytes_max).await?;
        if bytes.is_empty() {
            return Ok(Value::Null);
        }
        Ok(serde_json::from_slice(&bytes).map_err(|_| "the answer is not JSON; is the URL a broker's HTTP address?")?)
    }
}

pub(crate) fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string().replace("%2D", "-")
}

pub(crate) fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
