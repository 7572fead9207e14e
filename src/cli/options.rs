//! The flags of `lockstep serve`, and the settings that they come to.

use super::Complaint;
use crate::{Broker, Builder};
use lockstep_actors::{Cluster, Member, Secret, Settings};
use std::{path::PathBuf, time::Duration};

/// Not a flag, since a command line is visible to every user of the machine.
const SECRET_VARIABLE: &str = "LOCKSTEP_CLUSTER_SECRET";

const SECRET_BYTES_ADVISED: usize = 16;

#[derive(clap::Args)]
#[command(after_help = "A cluster also needs the same LOCKSTEP_CLUSTER_SECRET in the environment of every node.")]
pub(super) struct ServeOptions {
    /// A TOML file, with a section [plugins.NAME] for each plugin that has settings
    #[arg(long, env = "LOCKSTEP_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// This node's name
    #[arg(long, env = "LOCKSTEP_NODE", value_name = "NAME", default_value = "lockstep", value_parser = node_name)]
    node: String,
    /// Where the node keeps its data
    #[arg(long, env = "LOCKSTEP_DATA_DIR", value_name = "DIR", default_value = "lockstep-data")]
    data_dir: PathBuf,
    /// Where AMQP clients connect
    #[arg(long, env = "LOCKSTEP_AMQP_ADDR", value_name = "HOST:PORT", default_value = "127.0.0.1:5672", value_parser = address)]
    pub amqp_addr: String,
    /// Where the HTTP API listens
    #[arg(long, env = "LOCKSTEP_HTTP_ADDR", value_name = "HOST:PORT", default_value = "127.0.0.1:15672", value_parser = address)]
    pub http_addr: String,
    /// Where the other members connect [default: this node's address in --peers]
    #[arg(long, env = "LOCKSTEP_PEER_ADDR", value_name = "HOST:PORT", value_parser = address, requires = "peers")]
    peer_addr: Option<String>,
    /// Every member of the cluster, this node included
    #[arg(long, env = "LOCKSTEP_PEERS", value_name = "NAME=HOST:PORT,...", value_delimiter = ',', value_parser = member)]
    peers: Vec<Member>,
    /// The largest message body, up to 128MiB
    #[arg(long, env = "LOCKSTEP_MAX_MESSAGE_SIZE", value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    max_message_size: u64,
    /// How long a node may be cut off before its clients' unacked messages go to others
    #[arg(long, env = "LOCKSTEP_NODE_TIMEOUT", value_name = "SECONDS", default_value = "7")]
    #[arg(value_parser = seconds)]
    node_timeout: Duration,
    /// Block publishers with less disk free [default: 256MiB, or an eighth of a smaller disk]
    #[arg(long, env = "LOCKSTEP_DISK_FREE_LIMIT", value_name = "SIZE", value_parser = size)]
    disk_free_limit: Option<u64>,
    /// Block publishers with more memory in use [default: 60% of the machine's or container's]
    #[arg(long, env = "LOCKSTEP_MEMORY_LIMIT", value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
    /// The least severe lines to log: error, warn, info or debug
    #[arg(long, env = "LOCKSTEP_LOG", value_name = "LEVEL", default_value = "info")]
    pub log: tracing::Level,
}

impl ServeOptions {
    pub fn builder(&self) -> Result<Builder, Complaint> {
        let mut builder = Broker::builder().data_dir(&self.data_dir).amqp_addr(&self.amqp_addr);
        builder.settings = Settings {
            cluster: if self.peers.is_empty() { None } else { Some(self.cluster()?) },
            message_bytes_max: self.max_message_size.try_into()?,
            node_timeout: self.node_timeout,
            disk_free_min: self.disk_free_limit,
            memory_max: self.memory_limit,
            ..Settings::new(&self.node, &self.data_dir)
        };
        builder.settings.check()?;
        Ok(self.peer_addr.iter().fold(builder, Builder::peer_addr))
    }

    fn cluster(&self) -> Result<Cluster, Complaint> {
        let variable = std::env::var_os(SECRET_VARIABLE).unwrap_or_default();
        match variable.as_encoded_bytes().trim_ascii().len() {
            0 => {
                return Err(format!(
                    "a cluster needs a secret; set {SECRET_VARIABLE} to the same random text on every node"
                )
                .into());
            }
            1..SECRET_BYTES_ADVISED => {
                tracing::warn!(
                    "{SECRET_VARIABLE} is short enough to guess; use {SECRET_BYTES_ADVISED} random characters or more"
                );
            }
            _ => {}
        }
        Ok(Cluster { members: self.peers.clone(), secret: Secret::new(variable.as_encoded_bytes()) })
    }
}

pub(super) fn node_name(text: &str) -> Result<String, String> {
    Settings::check_name(text).map(|()| text.into())
}

fn address(text: &str) -> Result<String, String> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:5672".into()),
    }
}

fn member(text: &str) -> Result<Member, String> {
    let (name, location) = text.split_once('=').ok_or("expected NAME=HOST:PORT, such as n1=10.0.0.1:7672")?;
    Ok(Member { name: node_name(name.trim())?, address: address(location.trim())? })
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    seconds.map(Duration::from_secs).ok_or_else(|| "expected a whole number of seconds".into())
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text).map_err(|_| "expected a number of bytes, or a size such as 512MiB or 2GB".into())
}
