//! The flags of `lockstep serve`, and the settings that they come to.

use super::Complaint;
use lockstep_actors::{Cluster, Member, Secret, Settings};
use lockstep_protocol::limits::MESSAGE_BYTES_MAX;
use std::{path::PathBuf, time::Duration};

/// Not a flag, since a command line is visible to every user of the machine.
const SECRET_VARIABLE: &str = "LOCKSTEP_CLUSTER_SECRET";

const SECRET_BYTES_ADVISED: usize = 16;
const NODE_NAME_BYTES_MAX: usize = 128;
const MEMBERS_MAX: usize = 15;

#[derive(clap::Args)]
#[command(after_help = "A cluster also needs the same LOCKSTEP_CLUSTER_SECRET in the environment of every node.")]
pub(super) struct ServeOptions {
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
    #[arg(long, env = "LOCKSTEP_MAX_MESSAGE_SIZE", value_name = "SIZE", default_value = "16MiB", value_parser = message_size)]
    max_message_size: usize,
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
    pub fn settings(&self) -> Result<Settings, Complaint> {
        Ok(Settings {
            cluster: if self.peers.is_empty() { None } else { Some(self.cluster()?) },
            message_bytes_max: self.max_message_size,
            node_timeout: self.node_timeout,
            disk_free_min: self.disk_free_limit,
            memory_max: self.memory_limit,
            ..Settings::new(&self.node, &self.data_dir)
        })
    }

    /// Absent for a node that runs alone.
    pub fn peer_addr(&self) -> Option<&str> {
        self.peer_addr.as_deref().or(self.own_entry().map(|member| &*member.address))
    }

    fn own_entry(&self) -> Option<&Member> {
        self.peers.iter().find(|member| member.name == self.node)
    }

    fn cluster(&self) -> Result<Cluster, Complaint> {
        if self.own_entry().is_none() {
            return Err(format!("--peers does not list this node, '{}'; add it, or set --node", self.node).into());
        }
        if self.peers.len() > MEMBERS_MAX {
            return Err(format!("--peers lists more than {MEMBERS_MAX} members; 3 or 5 is usual").into());
        }
        for (position, member) in self.peers.iter().enumerate() {
            if let Some(twin) =
                self.peers[..position].iter().find(|it| it.name == member.name || it.address == member.address)
            {
                let repeated = if twin.name == member.name { &member.name } else { &member.address };
                return Err(format!("--peers lists {repeated} twice; give each member its own name and address").into());
            }
        }
        // A secret that was read from a file often ends in a newline, and only on some of the nodes.
        let secret = std::env::var_os(SECRET_VARIABLE).unwrap_or_default().as_encoded_bytes().trim_ascii().to_vec();
        if secret.is_empty() {
            return Err(format!(
                "a cluster needs a secret; set {SECRET_VARIABLE} to the same random text on every node"
            )
            .into());
        }
        if secret.len() < SECRET_BYTES_ADVISED {
            tracing::warn!(
                "{SECRET_VARIABLE} is short enough to guess; use {SECRET_BYTES_ADVISED} random characters or more"
            );
        }
        Ok(Cluster { members: self.peers.clone(), secret: Secret(secret) })
    }
}

pub(super) fn node_name(text: &str) -> Result<String, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte));
    match is_plain && (1..=NODE_NAME_BYTES_MAX).contains(&text.len()) {
        true => Ok(text.into()),
        false => Err(format!("a node's name is 1 to {NODE_NAME_BYTES_MAX} letters, digits, or any of - _ . @")),
    }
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
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok().filter(|seconds| (1..=86_400).contains(seconds));
    seconds.map(Duration::from_secs).ok_or_else(|| "expected a whole number of seconds, from 1 to 86400".into())
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text).map_err(|_| "expected a number of bytes, or a size such as 512MiB or 2GB".into())
}

fn message_size(text: &str) -> Result<usize, String> {
    let bytes = usize::try_from(size(text)?).ok().filter(|bytes| (1..=MESSAGE_BYTES_MAX).contains(bytes));
    bytes.ok_or_else(|| format!("it has to be from 1 to {MESSAGE_BYTES_MAX} bytes"))
}
