//! Requests to the HTTP API. A URL may hold a password, so no error quotes one.

use super::output::{self, Column, View};
use super::{CliError, Done, Target};
use crate::client::{TlsOptions, connector};
use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Method, Request, Uri, body::Incoming, header};
use hyper_util::rt::TokioIo;
use lockstep_protocol::Name;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use std::io::Write;
use std::{borrow::Cow, cell::RefCell, time::Duration};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::{net::TcpStream, runtime::Runtime, time::timeout};
use tokio_rustls::TlsConnector;

const FLAGS: Flags =
    Flags { url: "--url", url_variable: "LOCKSTEP_URL", password_variable: "LOCKSTEP_PASSWORD", ca: "--ca" };
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The wait for an answer, which is longer than the server takes to give up on anything but an import.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);

/// The flags and variables that describe a broker, for errors to name.
pub(super) struct Flags {
    pub url: &'static str,
    pub url_variable: &'static str,
    pub password_variable: &'static str,
    pub ca: &'static str,
}

pub(super) struct Client {
    pub runtime: Runtime,
    pub wants_json: bool,
    pub vhost: Option<String>,
    pub view: View,
    /// The user and the password.
    pub login: [Vec<u8>; 2],
    flags: &'static Flags,
    address: String,
    prefix: String,
    tls: Option<TlsConnector>,
    connection: RefCell<Option<SendRequest<Body>>>,
}

impl Client {
    pub fn new(target: Target) -> Result<Self, CliError> {
        Self::named_by(&FLAGS, target)
    }

    pub fn named_by(flags: &'static Flags, Target { url, ca, vhost, json }: Target) -> Result<Self, CliError> {
        let form = "has the form http[s]://USER:PASSWORD@HOST:PORT, with any / ? # or @ in its parts percent-encoded";
        let (form, variable) = (&*format!("{} {form}", flags.url), flags.password_variable);
        let url: Uri = url.as_deref().unwrap_or("127.0.0.1").trim().parse().map_err(|_| form)?;
        let (is_secure, usual_port) = match url.scheme_str() {
            None | Some("http") => (false, 15672),
            Some("https") => (true, 15671),
            Some(_) => return Err(form.into()),
        };
        let authority = url.authority().filter(|_| !url.path().contains('@') && url.query().is_none()).ok_or(form)?;
        let (login, host) = authority.as_str().rsplit_once('@').unwrap_or(("guest", authority.as_str()));
        let port = if host == authority.host() { usual_port } else { authority.port_u16().ok_or(form)? };
        let (user, password) = match (login.split_once(':'), std::env::var(variable).ok().filter(|it| !it.is_empty())) {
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
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            wants_json: json,
            vhost,
            view: View::default(),
            address: format!("{}:{port}", authority.host()),
            prefix: url.path().trim_end_matches('/').trim_end_matches("/api").into(),
            tls: is_secure.then(|| connector(&TlsOptions { authority: ca, ..TlsOptions::default() })).transpose()?,
            connection: RefCell::default(),
        })
    }

    pub fn list(&self, path: &[&str], columns: &[Column]) -> Done {
        self.show(&self.get(path)?, columns)
    }

    pub fn show(&self, rows: &Value, columns: &[Column]) -> Done {
        let rows = &self.view.arrange(rows, columns)?;
        if self.wants_json { output::json(rows) } else { output::table(rows, columns) }
    }

    /// Prints what was done, unless the output is JSON.
    pub fn report(&self, sentence: impl Into<Name>) -> Done {
        if self.wants_json { Ok(()) } else { Ok(writeln!(std::io::stdout(), "{}", sentence.into())?) }
    }

    pub fn with_view(self, view: View) -> Self {
        Self { view, ..self }
    }

    pub fn host(&self) -> &str {
        self.address.rsplit_once(':').map_or("", |(host, _)| host)
    }

    pub fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    /// Drops the kept connection, since nothing notices between requests that the server has closed it.
    pub fn hang_up(&self) {
        self.connection.take();
    }

    /// Returns the virtual host for a command that acts on one.
    pub fn home(&self) -> &str {
        self.vhost.as_deref().unwrap_or("/")
    }

    /// Returns the path of a list, which covers all virtual hosts unless one was named.
    pub fn everywhere<'a>(&'a self, kind: &'a str) -> Vec<&'a str> {
        [kind].into_iter().chain(self.vhost.as_deref()).collect()
    }

    pub fn get(&self, path: &[&str]) -> Result<Value, CliError> {
        self.call(Method::GET, path, "", Value::Null)
    }

    pub fn put(&self, path: &[&str], body: Value) -> Done {
        self.call(Method::PUT, path, "", body).map(drop)
    }

    pub fn post(&self, path: &[&str], body: Value) -> Result<Value, CliError> {
        self.call(Method::POST, path, "", body)
    }

    /// Posts a file, with no limit on how long the answer takes.
    pub fn upload(&self, path: &[&str], query: &str, body: Body) -> Result<Value, CliError> {
        self.runtime.block_on(async { read_json(self.send(Method::POST, path, query, body).await?).await })
    }

    /// Posts a request whose answer is lines of JSON, and passes them to `take` until that returns false.
    pub fn follow(&self, path: &[&str], body: &Value, mut take: impl FnMut(Value) -> Result<bool, CliError>) -> Done {
        let broken = || format!("{} has stopped answering", self.address);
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

    pub fn delete(&self, path: &[&str]) -> Done {
        self.call(Method::DELETE, path, "", Value::Null).map(drop)
    }

    pub fn call(&self, method: Method, path: &[&str], query: &str, body: Value) -> Result<Value, CliError> {
        let body = if body.is_null() { Body::empty() } else { body.to_string().into() };
        let answer = async {
            timeout(ANSWER_TIMEOUT, async { read_json(self.send(method, path, query, body).await?).await }).await
        };
        self.runtime.block_on(answer).map_err(|_| format!("{} does not answer", self.address))?
    }

    /// Sends a request, and returns the body of a successful response.
    pub async fn send(&self, method: Method, path: &[&str], query: &str, body: Body) -> Result<Incoming, CliError> {
        if path.contains(&"") {
            return Err("a name cannot be empty".into());
        }
        let path: Vec<_> = path.iter().map(|part| encoded(part)).collect();
        let request = Request::builder().method(method).uri(format!("{}/api/{}?{query}", self.prefix, path.join("/")));
        let authorization = format!("Basic {}", BASE64_STANDARD.encode(self.login.join(&b':')));
        let request = request.header(header::HOST, &self.address).header(header::AUTHORIZATION, authorization);
        let mut kept = self.connection.take();
        if let Some(connection) = &mut kept
            && connection.ready().await.is_err()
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
        let response =
            connection.send_request(request.header(header::CONTENT_TYPE, "application/json").body(body)?).await;
        let (head, body) = response
            .map_err(|error| format!("no HTTP answer from {}: {error}; check the scheme and port", self.address))?
            .into_parts();
        self.connection.replace(Some(connection));
        if let Some(names) = head.headers.get(crate::http::LEFT_OUT_HEADER) {
            let names = Name::from(&*Cow::from(percent_decode(names.as_bytes())));
            eprintln!("warning: these vhosts are not serving, and are left out: {names}");
        }
        if head.status.is_success() {
            return Ok(body);
        }
        let refusal = read_json(body).await.unwrap_or_default();
        let reason = refusal["detail"]
            .as_str()
            .or(refusal["reason"].as_str())
            .map_or(format!("{} says {}", self.address, head.status), String::from);
        let wants_login = head.headers.contains_key(header::WWW_AUTHENTICATE);
        let advice = format!("; check the user and password in {} or {}", self.flags.url, self.flags.url_variable);
        let advice = if wants_login { &advice } else { "" };
        Err(format!("{}{advice}", Name::from(reason)).into())
    }

    fn explain(&self, error: CliError) -> String {
        let Flags { url, ca, .. } = self.flags;
        let advice = match error.to_string() {
            it if it.contains("UnknownIssuer") => format!("give its authority with {ca}"),
            it if it.contains("peer certificate") => format!("check its certificate against the host in {url}"),
            it if it.contains("corrupt message") => "it does not speak TLS, so try http://".into(),
            _ => format!("start a node there, or give {url}"),
        };
        format!("cannot connect to {}: {error}; {advice}", self.address)
    }

    async fn connect(&self) -> Result<SendRequest<Body>, CliError> {
        let socket = TcpStream::connect(&self.address).await?;
        socket.set_nodelay(true)?;
        match &self.tls {
            Some(tls) => speak(tls.connect(crate::tls::server_name(&self.address)?, socket).await?).await,
            None => speak(socket).await,
        }
    }
}

pub(super) fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string().replace("%2D", "-")
}

/// Parses a response's body. An empty body is null.
async fn read_json(body: Incoming) -> Result<Value, CliError> {
    let bytes = body.collect().await?.to_bytes();
    if bytes.is_empty() {
        return Ok(Value::Null);
    }
    Ok(serde_json::from_slice(&bytes).map_err(|_| "the answer is not JSON; is the URL a broker's HTTP address?")?)
}

async fn speak(socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<SendRequest<Body>, CliError> {
    let (sender, connection) = handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
