//! A node's settings, and the checks that they pass before it starts.

use super::auth_backend::AuthSource;
use crate::Tls;
use lockstep_protocol::limits::{MEMBERS_MAX, MESSAGE_BYTES_DEFAULT, MESSAGE_BYTES_MAX};
use lockstep_storage::SEGMENT_BYTES_DEFAULT;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// The release of RabbitMQ that Lockstep is compatible with. Clients and tools choose their features by it.
pub const RABBITMQ_VERSION: &str = "4.2.5";

const NAME_BYTES_MAX: usize = 128;
const ADDRESS_BYTES_MAX: usize = 260;

/// Only an entry that cannot be cut any smaller takes longer than this, such as one message for thousands of queues.
const LONG_ENTRY_TIME: Duration = Duration::from_millis(2);

/// Has this process's nodes run the made-up next version.
#[cfg(feature = "next-version")]
pub static RUNS_NEXT_VERSION: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

fn latest_version() -> u32 {
    #[cfg(feature = "next-version")]
    if RUNS_NEXT_VERSION.load(std::sync::atomic::Ordering::Relaxed) {
        return lockstep_protocol::READABLE_VERSION;
    }
    lockstep_protocol::VERSION
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    pub data_dir: PathBuf,
    /// How the node finds its peers. It is absent for a node that takes none.
    pub cluster: Option<Cluster>,
    pub message_bytes_max: usize,
    /// The limit on connections. It keeps file descriptors free for the store.
    pub connections_max: usize,
    /// How long a node may be silent before what its clients hold goes to others.
    pub node_timeout: Duration,
    /// How long a node may be silent before its replicas are rebuilt on spare nodes. `None` is for ever.
    pub replace_after: Option<Duration>,
    /// Publishers are blocked when less disk is free. The default is an eighth of the disk, up to 256 MiB.
    pub disk_free_min: Option<u64>,
    /// Publishers are blocked when more memory is in use. The default is 60% of what there is.
    pub memory_max: Option<u64>,
    /// The size of a log segment. It also sets the scale of caches, batches and the distance between checkpoints.
    pub segment_bytes: u64,
    pub tls: Option<Arc<dyn Tls>>,
    pub encrypts_peers: bool,
    /// What a login is tried against, in order.
    pub auth_sources: Vec<AuthSource>,
    /// The addresses whose connections begin with a header of the PROXY protocol.
    pub proxies: Vec<ipnet::IpNet>,
    /// The `product` that clients are told in the handshake, in place of each protocol's default.
    pub product_name: Option<String>,
    /// The first user of a new cluster and its password, in place of `guest`.
    pub administrator: Option<(String, Secret)>,
    /// Each protocol with the address on which it listens, for the management API to show.
    pub listeners: Vec<(String, SocketAddr)>,
    /// The origins whose web pages may open a WebSocket, beside those of the host that they reach. `*` is any.
    pub web_origins: Vec<String>,
    /// The latest format version that the node can run. Only a test of upgrades changes it.
    pub machine_version: u32,
    /// The work that each of the node's entries may take before records are deferred. Only the simulator lowers it.
    pub allowance: u32,
    /// Entries of deferred records that take this long are applied on another thread. Only the simulator lowers it.
    pub long_entry_time: Duration,
}

#[derive(Clone, Debug)]
pub struct Cluster {
    /// The nodes that begin the cluster together. With none, this node joins a cluster or begins one alone.
    pub founders: Vec<Member>,
    /// Where the others reach this node, unless it is among the founders.
    pub address: Option<String>,
    /// The members that this node asks to let it join.
    pub contacts: Vec<String>,
    pub secret: Secret,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub address: String,
}

#[derive(Clone)]
pub struct Secret(pub(crate) Vec<u8>);

impl Cluster {
    pub fn new(secret: &[u8]) -> Self {
        Self { founders: Vec::new(), address: None, contacts: Vec::new(), secret: Secret::new(secret) }
    }
}

impl Secret {
    /// Trims the secret, since one that was read from a file often ends in a newline on only some of the nodes.
    pub fn new(bytes: &[u8]) -> Self {
        Self::exact(bytes.trim_ascii())
    }

    pub fn exact(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl Settings {
    pub const NODE_TIMEOUT_DEFAULT: Duration = Duration::from_secs(7);

    pub fn new(name: impl Into<String>, data_dir: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            data_dir: data_dir.into(),
            cluster: None,
            message_bytes_max: MESSAGE_BYTES_DEFAULT,
            connections_max: usize::MAX,
            node_timeout: Self::NODE_TIMEOUT_DEFAULT,
            replace_after: Some(Duration::from_secs(600)),
            disk_free_min: None,
            memory_max: None,
            segment_bytes: SEGMENT_BYTES_DEFAULT,
            tls: None,
            encrypts_peers: false,
            auth_sources: vec![AuthSource::Internal],
            proxies: Vec::new(),
            product_name: None,
            administrator: None,
            listeners: Vec::new(),
            web_origins: Vec::new(),
            machine_version: latest_version(),
            allowance: lockstep_protocol::limits::ALLOWANCE_DEFAULT,
            long_entry_time: LONG_ENTRY_TIME,
        }
    }

    /// Where the other members reach this node.
    pub fn own_address(&self) -> Option<&str> {
        self.address_of(&self.name).or(self.cluster.as_ref()?.address.as_deref())
    }

    pub(crate) fn founders(&self) -> &[Member] {
        self.cluster.as_ref().map_or(&[], |cluster| &cluster.founders)
    }

    pub(crate) fn address_of(&self, founder: &str) -> Option<&str> {
        self.founders().iter().find(|member| member.name == founder).map(|member| &*member.address)
    }

    /// The contacts other than this node itself, so that every node can be given the same list.
    pub(crate) fn contacts(&self) -> impl Iterator<Item = &String> {
        self.cluster.iter().flat_map(|it| &it.contacts).filter(|contact| Some(&***contact) != self.own_address())
    }

    /// Whether this node is first among its contacts, and so founds the cluster if all the others are empty too.
    pub(crate) fn is_first_contact(&self) -> bool {
        let first = self.cluster.as_ref().and_then(|cluster| cluster.contacts.first());
        self.founders().is_empty() && first.is_some_and(|first| Some(&**first) == self.own_address())
    }

    pub(crate) fn peer_tls(&self) -> Option<&dyn Tls> {
        self.tls.as_deref().filter(|_| self.encrypts_peers)
    }

    pub fn check_name(name: &str) -> Result<(), String> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte));
        match is_plain && (1..=NAME_BYTES_MAX).contains(&name.len()) {
            true => Ok(()),
            false => Err(format!("a node's name is 1 to {NAME_BYTES_MAX} letters, digits, or any of - _ . @")),
        }
    }

    /// Checks the settings. An error says what is wrong, and what to do about it.
    pub fn check(&self) -> Result<(), String> {
        Self::check_name(&self.name)?;
        if !(1..=MESSAGE_BYTES_MAX).contains(&self.message_bytes_max) {
            return Err(format!("the maximum message size has to be from 1 to {MESSAGE_BYTES_MAX} bytes"));
        }
        if self.product_name.as_ref().is_some_and(|name| !(1..=40).contains(&name.len())) {
            return Err("the product name has to have 1 to 40 bytes".into());
        }
        if !(1..=86_400).contains(&self.node_timeout.as_secs()) {
            return Err("the node timeout has to be from 1 to 86400 seconds".into());
        }
        let is_unusable =
            |(name, password): &(String, Secret)| !(1..=255).contains(&name.len()) || password.0.is_empty();
        if self.administrator.as_ref().is_some_and(is_unusable) {
            return Err("the first administrator needs a name of 1 to 255 bytes, and a password".into());
        }
        let Some(Cluster { founders: members, contacts, secret, .. }) = &self.cluster else { return Ok(()) };
        if !members.is_empty() && contacts.is_empty() && self.address_of(&self.name).is_none() {
            let name = &self.name;
            return Err(format!("the list of peers does not list this node, '{name}'; add it, or rename the node"));
        }
        let is_dialable = |address: &str| {
            address.len() <= ADDRESS_BYTES_MAX
                && !address.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_unspecified())
        };
        match self.own_address() {
            None => return Err("a node that joins needs an address for its peers; give it --peer-addr".into()),
            Some(address) if !is_dialable(address) => {
                return Err(format!("its peers cannot reach this node at {address}; give it --advertised-addr"));
            }
            Some(_) => {}
        }
        if members.len() > MEMBERS_MAX {
            return Err(format!("the list of peers has more than {MEMBERS_MAX} members; 3 or 5 is usual"));
        }
        for (position, member) in members.iter().enumerate() {
            Self::check_name(&member.name)?;
            let is_twin = |it: &&Member| it.name == member.name || it.address == member.address;
            if let Some(twin) = members[..position].iter().find(is_twin) {
                let repeated = if twin.name == member.name { &member.name } else { &member.address };
                return Err(format!(
                    "the list of peers has {repeated:?} twice; give each member its own name and address"
                ));
            }
        }
        if secret.0.is_empty() { Err("a cluster needs a secret".into()) } else { Ok(()) }
    }

    /// Scales a size that was chosen for segments of the default size.
    pub(crate) fn scaled(&self, bytes: usize) -> usize {
        (bytes as u64 * self.segment_bytes / SEGMENT_BYTES_DEFAULT).max(1) as usize
    }
}
