//! The flags of `lockstep serve`, and the settings that they yield.

use super::CliError;
use crate::auth::SECRET_FILE_BYTES_MAX;
use crate::listen;
use crate::{Broker, Builder, Tls};
use clap::builder::BoolishValueParser;
use lockstep_actors::{Cluster, Member, Settings};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The secrets are variables and not flags, since every user of the machine can see a command line.
const SECRET_VARIABLE: &str = "LOCKSTEP_CLUSTER_SECRET";
const PASSWORD_VARIABLE: &str = "LOCKSTEP_ADMIN_PASSWORD";

/// Stands for the address of a listener that is on by default, to turn it off.
const OFF: &str = "off";

const SECRET_BYTES_ADVISED: usize = 16;

#[derive(clap::Args)]
pub(super) struct ServeOptions {
    /// A TOML file whose keys are these flags. Flags and variables come before it
    #[arg(long, env = "LOCKSTEP_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// This node's name
    #[arg(long, env = "LOCKSTEP_NODE", value_name = "NAME", default_value = "lockstep", value_parser = node_name)]
    node: String,
    /// Where the node keeps its data
    #[arg(long, env = "LOCKSTEP_DATA_DIR", value_name = "DIR", default_value = "lockstep-data")]
    data_dir: PathBuf,
    /// Where AMQP clients connect, or off
    #[arg(long, env = "LOCKSTEP_AMQP_ADDR", value_name = "HOST:PORT", default_value = "127.0.0.1:5672", value_parser = address_or_off)]
    pub amqp_addr: String,
    /// Where clients of the stream protocol connect, usually at port 5552
    #[arg(long, env = "LOCKSTEP_STREAM_ADDR", value_name = "HOST:PORT", value_parser = address)]
    pub stream_addr: Option<String>,
    /// The host that those clients are told to connect to [default: the address that they have reached]
    #[arg(long, env = "LOCKSTEP_STREAM_ADVERTISED_HOST", value_name = "HOST")]
    stream_advertised_host: Option<String>,
    /// The port that they are told [default: the port that they have reached]
    #[arg(long, env = "LOCKSTEP_STREAM_ADVERTISED_PORT", value_name = "PORT")]
    stream_advertised_port: Option<u16>,
    /// Where MQTT clients connect, usually at port 1883
    #[arg(long, env = "LOCKSTEP_MQTT_ADDR", value_name = "HOST:PORT", value_parser = address)]
    mqtt_addr: Option<String>,
    /// Where MQTT clients connect over WebSocket, usually at port 15675
    #[arg(long, env = "LOCKSTEP_WEB_MQTT_ADDR", value_name = "HOST:PORT", value_parser = address)]
    web_mqtt_addr: Option<String>,
    /// Where STOMP clients connect, usually at port 61613
    #[arg(long, env = "LOCKSTEP_STOMP_ADDR", value_name = "HOST:PORT", value_parser = address)]
    stomp_addr: Option<String>,
    /// Where STOMP clients connect over WebSocket, usually at port 15674
    #[arg(long, env = "LOCKSTEP_WEB_STOMP_ADDR", value_name = "HOST:PORT", value_parser = address)]
    web_stomp_addr: Option<String>,
    /// Where AMQP 1.0 clients connect over WebSocket, usually at port 15678
    #[arg(long, env = "LOCKSTEP_WEB_AMQP_ADDR", value_name = "HOST:PORT", value_parser = address)]
    web_amqp_addr: Option<String>,
    /// Origins whose pages may open a WebSocket, such as https://shop.example, or * for any [default: the host that they reach]
    #[arg(long, env = "LOCKSTEP_WEB_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    web_origin: Vec<String>,
    /// Where the HTTP API listens, or off
    #[arg(long, env = "LOCKSTEP_HTTP_ADDR", value_name = "HOST:PORT", default_value = "127.0.0.1:15672", value_parser = address_or_off)]
    pub http_addr: String,
    /// Where the other members connect [default: this node's address in --peers]
    #[arg(long, env = "LOCKSTEP_PEER_ADDR", value_name = "HOST:PORT", value_parser = address)]
    peer_addr: Option<String>,
    /// The address that they dial, if that is not --peer-addr
    #[arg(long, env = "LOCKSTEP_ADVERTISED_ADDR", value_name = "HOST:PORT", value_parser = address)]
    advertised_addr: Option<String>,
    /// The peer addresses of members of a running cluster, which this node then joins
    #[arg(long, env = "LOCKSTEP_JOIN", value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = address)]
    join: Vec<String>,
    /// The nodes that begin a cluster together, this one included
    #[arg(long, env = "LOCKSTEP_PEERS", value_name = "NAME=HOST:PORT,...", value_delimiter = ',', value_parser = member)]
    peers: Vec<Member>,
    /// Holds the secret that all members share [default: the variable LOCKSTEP_CLUSTER_SECRET]
    #[arg(long, env = "LOCKSTEP_CLUSTER_SECRET_FILE", value_name = "FILE")]
    cluster_secret_file: Option<PathBuf>,
    /// Where /metrics and the probes are also served, without a login
    #[arg(long, env = "LOCKSTEP_METRICS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    pub metrics_addr: Option<String>,
    /// The first user of a new cluster, in place of guest
    #[arg(long, env = "LOCKSTEP_ADMIN_USER", value_name = "NAME")]
    admin_user: Option<String>,
    /// Holds that user's password [default: the variable LOCKSTEP_ADMIN_PASSWORD]
    #[arg(long, env = "LOCKSTEP_ADMIN_PASSWORD_FILE", value_name = "FILE")]
    admin_password_file: Option<PathBuf>,
    /// What logins are tried against, in order [default: internal, then each back end that has a section in --config]
    #[arg(long, env = "LOCKSTEP_AUTH_BACKENDS", value_name = "NAME,...", value_delimiter = ',')]
    #[arg(value_parser = ["internal", "oauth2", "ldap", "http", "ldap+internal", "http+internal"])]
    pub auth_backends: Vec<String>,
    /// How long the answers of the ldap and http back ends are remembered
    #[arg(long, env = "LOCKSTEP_AUTH_CACHE_TTL", value_name = "SECONDS", default_value = "15", value_parser = seconds)]
    pub auth_cache_ttl: Duration,
    /// The load balancers whose connections begin with a header of the PROXY protocol
    #[arg(long, env = "LOCKSTEP_PROXY_FROM", value_name = "ADDRESS[/BITS],...", value_delimiter = ',', value_parser = network)]
    proxy_from: Vec<ipnet::IpNet>,
    /// The product that AMQP clients are told of [default: Lockstep, and RabbitMQ in AMQP 1.0]
    #[arg(long, env = "LOCKSTEP_PRODUCT_NAME", value_name = "NAME")]
    product_name: Option<String>,
    /// Definitions to import at each start, before clients are served
    #[arg(long, env = "LOCKSTEP_DEFINITIONS", value_name = "FILE")]
    pub definitions: Option<PathBuf>,
    /// The largest message body, up to 128MiB
    #[arg(long, env = "LOCKSTEP_MAX_MESSAGE_SIZE", value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    max_message_size: u64,
    /// How long a node may be cut off before its clients' unacked messages go to others
    #[arg(long, env = "LOCKSTEP_NODE_TIMEOUT", value_name = "SECONDS", default_value = "7")]
    #[arg(value_parser = seconds)]
    node_timeout: Duration,
    /// How long a node may be down before its replicas are rebuilt on spare nodes; 0 is never
    #[arg(long, env = "LOCKSTEP_REPLACE_AFTER", value_name = "SECONDS", default_value = "600")]
    replace_after: u32,
    /// Block publishers with less disk free [default: 256MiB, or an eighth of a smaller disk]
    #[arg(long, env = "LOCKSTEP_DISK_FREE_LIMIT", value_name = "SIZE", value_parser = size)]
    disk_free_limit: Option<u64>,
    /// Block publishers with more memory in use [default: 60% of the machine's or container's]
    #[arg(long, env = "LOCKSTEP_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// The least severe lines to log: error, warn, info or debug
    #[arg(long, env = "LOCKSTEP_LOG", value_name = "LEVEL", default_value = "info")]
    pub log: tracing::Level,
    /// How each line is written
    #[arg(long, env = "LOCKSTEP_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    #[command(flatten)]
    pub tls: TlsOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "TLS")]
pub(super) struct TlsOptions {
    /// This node's certificate chain, in PEM. It is reloaded when it changes
    #[arg(long, env = "LOCKSTEP_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "LOCKSTEP_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authorities that sign the certificates of clients and peers
    #[arg(long, env = "LOCKSTEP_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Where AMQP clients connect over TLS
    #[arg(long, env = "LOCKSTEP_AMQPS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    pub amqps_addr: Option<String>,
    /// Where clients of the stream protocol connect over TLS, usually at port 5551
    #[arg(long, env = "LOCKSTEP_STREAM_TLS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    pub stream_tls_addr: Option<String>,
    /// The port that those clients are told [default: the port that they have reached]
    #[arg(long, env = "LOCKSTEP_STREAM_TLS_ADVERTISED_PORT", value_name = "PORT")]
    stream_tls_advertised_port: Option<u16>,
    /// Where MQTT clients connect over TLS, usually at port 8883
    #[arg(long, env = "LOCKSTEP_MQTT_TLS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    mqtt_tls_addr: Option<String>,
    /// Where MQTT clients connect over WebSocket and TLS
    #[arg(long, env = "LOCKSTEP_WEB_MQTT_TLS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    web_mqtt_tls_addr: Option<String>,
    /// Where STOMP clients connect over TLS, usually at port 61614
    #[arg(long, env = "LOCKSTEP_STOMP_TLS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    stomp_tls_addr: Option<String>,
    /// Where STOMP clients connect over WebSocket and TLS
    #[arg(long, env = "LOCKSTEP_WEB_STOMP_TLS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    web_stomp_tls_addr: Option<String>,
    /// Where AMQP 1.0 clients connect over WebSocket and TLS, usually at port 15677
    #[arg(long, env = "LOCKSTEP_WEB_AMQP_TLS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    web_amqp_tls_addr: Option<String>,
    /// Where the HTTP API listens over TLS
    #[arg(long, env = "LOCKSTEP_HTTPS_ADDR", value_name = "HOST:PORT", value_parser = address)]
    pub https_addr: Option<String>,
    /// Have the members check each other's certificates, as well as the secret
    #[arg(long, env = "LOCKSTEP_PEER_TLS", value_parser = BoolishValueParser::new())]
    peer_tls: bool,
    /// Refuse messaging clients that come over TLS with no certificate
    #[arg(long, env = "LOCKSTEP_TLS_REQUIRE_CLIENT_CERT", value_parser = BoolishValueParser::new())]
    tls_require_client_cert: bool,
    /// What of a client's certificate names its user
    #[arg(long, env = "LOCKSTEP_TLS_USER_FROM", value_name = "PART", default_value = "common-name")]
    tls_user_from: UserFrom,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum UserFrom {
    CommonName,
    Subject,
}

impl ServeOptions {
    pub fn builder(&self) -> Result<Builder, CliError> {
        let mut builder = Broker::builder().data_dir(&self.data_dir);
        builder = unless_off(&self.amqp_addr).into_iter().fold(builder, Builder::amqp_addr);
        builder.settings = Settings {
            cluster: self.cluster()?,
            message_bytes_max: self.max_message_size.try_into()?,
            node_timeout: self.node_timeout,
            replace_after: (self.replace_after > 0).then(|| Duration::from_secs(self.replace_after.into())),
            disk_free_min: self.disk_free_limit,
            memory_max: self.memory_limit,
            proxies: self.proxy_from.clone(),
            product_name: self.product_name.clone(),
            ..Settings::new(&self.node, &self.data_dir)
        };
        builder = match (&self.admin_user, secret(PASSWORD_VARIABLE, self.admin_password_file.as_deref())?) {
            (None, password) if password.is_empty() => builder,
            (Some(user), password) if !password.is_empty() => builder.administrator(user, password),
            _ => {
                return Err(
                    format!("--admin-user goes together with {PASSWORD_VARIABLE} or --admin-password-file").into()
                );
            }
        };
        builder = self.peer_addr.iter().fold(builder, Builder::peer_addr);
        builder.addresses.extend(self.further_listeners().map(|(_, protocol, address)| (protocol, address.clone())));
        builder.settings.web_origins = self.web_origin.clone();
        builder.stream_advertised =
            (self.stream_advertised_host.clone(), self.stream_advertised_port, self.tls.stream_tls_advertised_port);
        let has_secure_listener = builder.addresses.keys().any(|protocol| listen::is_secure(protocol));
        Ok(self.tls.settings(has_secure_listener)?.into_iter().fold(builder, Builder::tls).checked()?)
    }

    /// The flag, the protocol and the address of each listener for clients that has been asked for beside AMQP's.
    pub fn further_listeners(&self) -> impl Iterator<Item = (&'static str, &'static str, &String)> {
        let all = [
            ("--amqps-addr", listen::AMQPS, &self.tls.amqps_addr),
            ("--stream-addr", listen::STREAM, &self.stream_addr),
            ("--stream-tls-addr", listen::STREAM_TLS, &self.tls.stream_tls_addr),
            ("--mqtt-addr", listen::MQTT, &self.mqtt_addr),
            ("--mqtt-tls-addr", listen::MQTT_TLS, &self.tls.mqtt_tls_addr),
            ("--web-mqtt-addr", listen::WEB_MQTT, &self.web_mqtt_addr),
            ("--web-mqtt-tls-addr", listen::WEB_MQTT_TLS, &self.tls.web_mqtt_tls_addr),
            ("--stomp-addr", listen::STOMP, &self.stomp_addr),
            ("--stomp-tls-addr", listen::STOMP_TLS, &self.tls.stomp_tls_addr),
            ("--web-stomp-addr", listen::WEB_STOMP, &self.web_stomp_addr),
            ("--web-stomp-tls-addr", listen::WEB_STOMP_TLS, &self.tls.web_stomp_tls_addr),
            ("--web-amqp-addr", listen::WEB_AMQP, &self.web_amqp_addr),
            ("--web-amqp-tls-addr", listen::WEB_AMQP_TLS, &self.tls.web_amqp_tls_addr),
        ];
        all.into_iter().filter_map(|(flag, protocol, address)| Some((flag, protocol, address.as_ref()?)))
    }

    fn cluster(&self) -> Result<Option<Cluster>, CliError> {
        let address = self.advertised_addr.clone().or(self.peer_addr.clone());
        if address.is_none() && self.peers.is_empty() && self.join.is_empty() {
            return Ok(None);
        }
        let secret = secret(SECRET_VARIABLE, self.cluster_secret_file.as_deref())?;
        match (secret.trim_ascii().len(), &self.cluster_secret_file) {
            (0, Some(path)) => return Err(format!("a cluster needs a secret, and {} is empty", path.display()).into()),
            (0, None) => {
                let advice = format!("set {SECRET_VARIABLE} to the same random text on every node");
                return Err(format!("a cluster needs a secret; {advice}").into());
            }
            (1..SECRET_BYTES_ADVISED, _) => tracing::warn!(
                "{SECRET_VARIABLE} is short enough to guess; use {SECRET_BYTES_ADVISED} random characters or more"
            ),
            _ => {}
        }
        let (founders, contacts) = (self.peers.clone(), self.join.clone());
        Ok(Some(Cluster { founders, address, contacts, ..Cluster::new(&secret) }))
    }
}

impl TlsOptions {
    fn settings(&self, has_secure_listener: bool) -> Result<Option<Tls>, CliError> {
        let is_used = has_secure_listener || self.https_addr.is_some() || self.peer_tls;
        let is_set_up =
            self.tls_cert.is_some() || self.tls_key.is_some() || self.tls_ca.is_some() || self.tls_require_client_cert;
        let tls = match (&self.tls_cert, &self.tls_key) {
            _ if !is_used && !is_set_up => return Ok(None),
            _ if !is_used => return Err("nothing would use TLS; add --amqps-addr, --https-addr or --peer-tls".into()),
            (Some(certificate), Some(key)) => self.tls_ca.iter().fold(Tls::new(certificate, key), Tls::authority),
            _ => return Err("TLS needs both --tls-cert and --tls-key".into()),
        };
        let choices = [
            (self.peer_tls, Tls::encrypt_peers as fn(Tls) -> Tls),
            (self.tls_require_client_cert, Tls::require_client_certificates),
            (self.tls_user_from == UserFrom::Subject, Tls::name_users_by_subject),
        ];
        Ok(Some(choices.into_iter().fold(tls, |tls, (is_chosen, choose)| if is_chosen { choose(tls) } else { tls })))
    }
}

/// Reads a secret, which is empty if there is none. As with any setting, the variable overrides the file.
fn secret(variable: &str, file: Option<&Path>) -> Result<Vec<u8>, CliError> {
    match (std::env::var_os(variable).filter(|value| !value.is_empty()), file) {
        (None, Some(file)) => Ok(crate::text::read(file, SECRET_FILE_BYTES_MAX)?.trim_end_matches(['\r', '\n']).into()),
        (value, _) => Ok(value.unwrap_or_default().into_encoded_bytes()),
    }
}

fn origin(text: &str) -> Result<String, &'static str> {
    let is_origin =
        text.trim().trim_end_matches('/').split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
    (is_origin || text.trim() == "*")
        .then(|| text.trim().into())
        .ok_or("expected SCHEME://HOST, SCHEME://HOST:PORT or *")
}

pub(super) fn node_name(text: &str) -> Result<String, String> {
    Settings::check_name(text).map(|()| text.into())
}

fn address(text: &str) -> Result<String, String> {
    let text = text.trim();
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:5672".into()),
    }
}

fn address_or_off(text: &str) -> Result<String, String> {
    if text.trim() == OFF { Ok(OFF.into()) } else { address(text).map_err(|cause| format!("{cause}, or {OFF}")) }
}

pub(super) fn unless_off(address: &String) -> Option<&String> {
    (address != OFF).then_some(address)
}

fn network(text: &str) -> Result<ipnet::IpNet, String> {
    let alone = |_| text.trim().parse::<std::net::IpAddr>().map(ipnet::IpNet::from);
    text.trim().parse().or_else(alone).map_err(|_| "expected an IP address or a network, such as 10.0.0.0/24".into())
}

fn member(text: &str) -> Result<Member, String> {
    let (name, location) = text.split_once('=').ok_or("expected NAME=HOST:PORT, such as n1=10.0.0.1:7672")?;
    Ok(Member { name: node_name(name.trim())?, address: address(location)? })
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    seconds.map(Duration::from_secs).ok_or_else(|| "expected a whole number of seconds".into())
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text).map_err(|_| "expected a number of bytes, or a size such as 512MiB or 2GB".into())
}
