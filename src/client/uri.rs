//! AMQP URIs, as RabbitMQ reads them. A URI holds a password, so errors never quote it and `Display` omits the login.
//!
//! The `url` crate cannot split them: it refuses `amqp://:5672`, drops a virtual host called `..`, and stops at a `#`.

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use std::{fmt, path::PathBuf, time::Duration};

const FORM: &str =
    "a URI has the form amqp[s]://USER:PASSWORD@HOST:PORT/VHOST, with any / ? or @ in its parts percent-encoded";

const OPTIONS: &str = "heartbeat, connection_timeout, auth_mechanism, hostname, sasl, cacertfile, certfile, keyfile, server_name_indication, verify";

const ESCAPED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The options that are accepted and ignored, since they tune nothing worth tuning here.
const IDLE_OPTIONS: [&str; 6] =
    ["channel_max", "frame_max", "fail_if_no_peer_cert", "depth", "versions", "customize_hostname_check"];

#[derive(Clone, PartialEq)]
pub(crate) struct Uri {
    /// `HOST:PORT`, or `None` if the URI has no host.
    pub address: Option<String>,
    /// The user and the password.
    pub login: Option<(Vec<u8>, Vec<u8>)>,
    pub virtual_host: Option<Vec<u8>>,
    pub tls: Option<TlsOptions>,
    pub heartbeat: Option<u16>,
    pub connection_timeout: Duration,
    pub logs_in_by_certificate: bool,
    /// The `hostname` of AMQP 1.0's `open`.
    pub hostname: Option<String>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsOptions {
    pub authority: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub server_name: Option<String>,
    pub asks_not_to_verify: bool,
}

impl Uri {
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_with_port(text, None)
    }

    /// `default_port` takes the place of the scheme's own.
    pub fn parse_with_port(text: &str, default_port: Option<&str>) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(FORM)?;
        let (mut tls, usual_port) = match &*scheme.to_ascii_lowercase() {
            "amqp" => (None, "5672"),
            "amqps" => (Some(TlsOptions::default()), "5671"),
            _ => return Err("a URI has to begin with amqp:// or amqps://".into()),
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, place) =
            authority.rsplit_once('@').map_or((None, authority), |(login, place)| (Some(login), place));
        let (host, port) = place
            .rsplit_once(':')
            .filter(|_| !place.ends_with(']'))
            .unwrap_or((place, default_port.unwrap_or(usual_port)));
        let is_plain = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:[]".contains(&byte));
        let decode = |text| Vec::from_iter(percent_decode_str(text));
        let is_whole = is_plain && host.len() <= 255 && !path.contains(['@', '/']) && decode(path).len() <= 255;
        let port: u16 = port.parse().ok().filter(|port| *port > 0 && is_whole).ok_or(FORM)?;
        let (mut heartbeat, mut timeout_millis, mut logs_in_by_certificate) = (None, 10_000, false);
        let mut hostname = None;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (option, value) = pair.split_once('=').unwrap_or((pair, ""));
            let (value, mut ignored) =
                (percent_decode_str(value).decode_utf8_lossy().into_owned(), TlsOptions::default());
            let (tls, wrong) =
                (tls.as_mut().unwrap_or(&mut ignored), || format!("the URI's {option} has a wrong value"));
            match option {
                "heartbeat" => heartbeat = Some(value.parse().map_err(|_| wrong())?),
                "connection_timeout" => timeout_millis = value.parse::<u32>().map_err(|_| wrong())?.max(1),
                "hostname" => hostname = Some(value),
                "auth_mechanism" | "sasl" => logs_in_by_certificate |= value.eq_ignore_ascii_case("external"),
                "cacertfile" => tls.authority = Some(value.into()),
                "certfile" => tls.certificate = Some(value.into()),
                "keyfile" => tls.key = Some(value.into()),
                "server_name_indication" => tls.server_name = Some(value).filter(|name| name != "disable"),
                "verify" => tls.asks_not_to_verify = value == "verify_none",
                _ if IDLE_OPTIONS.contains(&option) => {}
                _ => return Err(format!("{FORM}; its options are {OPTIONS}")),
            }
        }
        Ok(Self {
            address: (!place.is_empty())
                .then(|| format!("{}:{port}", if host.is_empty() { "localhost" } else { host })),
            login: login.map(|it| it.split_once(':').unwrap_or((it, ""))).map(|(user, it)| (decode(user), decode(it))),
            virtual_host: (!path.is_empty()).then(|| decode(path)),
            connection_timeout: Duration::from_millis(timeout_millis.into()),
            tls,
            heartbeat,
            logs_in_by_certificate,
            hostname,
        })
    }

    /// Returns the URI `text` with this virtual host, in place of any that it has.
    pub fn text_with_virtual_host(text: &str, name: &[u8]) -> String {
        let (start, query) = text.trim().split_at(text.trim().find('?').unwrap_or(text.trim().len()));
        let up_to_path = Vec::from_iter(start.split('/').take(3)).join("/");
        format!("{up_to_path}/{}{query}", percent_encode(name, ESCAPED))
    }

    /// Returns the URI of this cluster.
    pub fn here() -> Self {
        Self::parse("amqp://").expect("it is well formed")
    }

    /// The SASL mechanism, and its response.
    pub(super) fn credentials(&self) -> (&'static str, Vec<u8>) {
        match &self.login {
            _ if self.logs_in_by_certificate => ("EXTERNAL", Vec::new()),
            Some((user, password)) => ("PLAIN", [&[][..], user, password].join(&0)),
            None => ("PLAIN", b"\0guest\0guest".into()),
        }
    }

    pub fn user(&self) -> &[u8] {
        self.login.as_ref().map_or(b"guest", |(user, _)| user)
    }
}

impl fmt::Display for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "amqp{}://{}", if self.tls.is_some() { "s" } else { "" }, self.address.as_deref().unwrap_or(""))?;

        self.virtual_host.iter().try_for_each(|name| write!(f, "/{}", percent_encode(name, ESCAPED)))
    }
}
