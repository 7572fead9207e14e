//! Configuring and starting a broker.

use crate::Broker;
use crate::listen::{AMQP, PEERS, STREAM, STREAM_TLS, is_secure, listen};
use crate::plugin::Plugin;
use crate::start_error::StartError;
use lockstep_actors::plugin::Registered;
use lockstep_actors::{ClientPort, Cluster, Listeners, Member, Node, OsPlatform, PortProtocol, Secret, Settings};
use lockstep_storage::{Disk, MemoryDisk, OsDisk};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// Says how a [`Broker`] is to run. By default it runs alone and in memory, and listens nowhere.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) settings: Settings,
    pub(crate) plugins: Vec<Registered>,
    is_on_disk: bool,
    /// The address of each protocol for clients.
    pub(crate) addresses: BTreeMap<&'static str, String>,
    peer_addr: Option<String>,
    /// What clients of the stream protocol are told: the host, the port, and the port for TLS.
    pub(crate) stream_advertised: (Option<String>, Option<u16>, Option<u16>),
    #[cfg(feature = "tls")]
    tls: Option<crate::Tls>,
}

impl Builder {
    /// Keeps the data in this directory, which is created if it is missing. It is the same as `lockstep serve`'s.
    pub fn data_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        (self.settings.data_dir, self.is_on_disk) = (directory.into(), true);
        self
    }

    /// Names the node. The default is `lockstep`.
    pub fn node(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// Listens for AMQP clients at `HOST:PORT`. With port 0, [`Broker::amqp_addr`] says which was picked.
    pub fn amqp_addr(mut self, address: impl Into<String>) -> Self {
        self.addresses.insert(AMQP, address.into());
        self
    }

    /// Gives the node a certificate.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: crate::Tls) -> Self {
        self.tls = Some(tls);
        self
    }

    /// Listens for AMQP clients over [`tls`](Self::tls) at `HOST:PORT`. [`Broker::amqps_addr`] says where that is.
    #[cfg(feature = "tls")]
    pub fn amqps_addr(mut self, address: impl Into<String>) -> Self {
        self.addresses.insert(crate::listen::AMQPS, address.into());
        self
    }

    /// Listens for clients of the stream protocol at `HOST:PORT`. [`Broker::stream_addr`] says where that is.
    pub fn stream_addr(mut self, address: impl Into<String>) -> Self {
        self.addresses.insert(STREAM, address.into());
        self
    }

    /// Listens for clients of the stream protocol over [`tls`](Self::tls) at `HOST:PORT`.
    #[cfg(feature = "tls")]
    pub fn stream_tls_addr(mut self, address: impl Into<String>) -> Self {
        self.addresses.insert(STREAM_TLS, address.into());
        self
    }

    /// Sets the first user of a new broker or cluster, in place of `guest`. One that has run before is not changed.
    pub fn administrator(mut self, user: impl Into<String>, password: impl AsRef<[u8]>) -> Self {
        self.settings.administrator = Some((user.into(), Secret::exact(password.as_ref())));
        self
    }

    /// Makes the node one of those that begin a cluster, given each one's name and `HOST:PORT`, its own included.
    ///
    /// The others may be embedded too, or run by `lockstep serve`. A member needs a [`data_dir`](Self::data_dir).
    pub fn cluster<N: Into<String>, A: Into<String>>(
        mut self,
        members: impl IntoIterator<Item = (N, A)>,
        secret: impl AsRef<[u8]>,
    ) -> Self {
        let members = members.into_iter().map(|(name, address)| Member { name: name.into(), address: address.into() });
        self.settings.cluster = Some(Cluster { founders: members.collect(), ..Cluster::new(secret.as_ref()) });
        self
    }

    /// Makes the node a member of a running cluster, through any of the members at these `HOST:PORT`s.
    ///
    /// The others reach it at `address`. With no contacts it begins a cluster of one, which others can join. The same
    /// call is right at every later start. A member needs a [`data_dir`](Self::data_dir).
    pub fn join<A: Into<String>>(
        mut self,
        address: impl Into<String>,
        contacts: impl IntoIterator<Item = A>,
        secret: impl AsRef<[u8]>,
    ) -> Self {
        let (address, contacts) = (Some(address.into()), contacts.into_iter().map(Into::into).collect());
        self.settings.cluster = Some(Cluster { address, contacts, ..Cluster::new(secret.as_ref()) });
        self
    }

    /// Listens for the other members here, and not at the address that they know this node by.
    pub fn peer_addr(mut self, address: impl Into<String>) -> Self {
        self.peer_addr = Some(address.into());
        self
    }

    /// Sets the largest body, up to 128 MiB. The default is 16 MiB.
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        self.settings.message_bytes_max = bytes;
        self
    }

    /// Sets how long a member may be silent before its clients' messages go to others. The default is 7 s.
    pub fn node_timeout(mut self, timeout: Duration) -> Self {
        self.settings.node_timeout = timeout;
        self
    }

    /// Sets how long a member may be down before its replicas are rebuilt on spare nodes. The default is 10 minutes.
    pub fn replace_after(mut self, limit: Option<Duration>) -> Self {
        self.settings.replace_after = limit;
        self
    }

    /// Blocks publishers while less disk is free. The default is 256 MiB, or an eighth of a smaller disk.
    pub fn disk_free_limit(mut self, bytes: u64) -> Self {
        self.settings.disk_free_min = Some(bytes);
        self
    }

    /// Blocks publishers while the whole process has more memory in use. The default is 60% of what there is.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.settings.memory_max = Some(bytes);
        self
    }

    /// Adds a plugin. Where several have the same kind of hook, they are asked in the order in which they were added.
    pub fn plugin<P: Plugin>(mut self, config: P::Config) -> Self {
        self.plugins.push(Registered::new::<P>(config));
        self
    }

    /// Starts the broker on the current tokio runtime, which needs its I/O and time drivers.
    ///
    /// A lone broker is serving when this returns, and its plugins have had their first try at starting. A member
    /// returns at once, so that members can start in any order, and [`Broker::channel`] waits for a majority.
    pub async fn start(self) -> Result<Broker, StartError> {
        let is_alone = self.settings.cluster.is_none();
        let broker = self.bind().await?.launch().await.map_err(|error| StartError::DataDir(Arc::new(error)))?;
        if is_alone {
            if let Err(error) = broker.node().first_service().await {
                broker.shutdown().await;
                return Err(StartError::DataDir(error));
            }
            broker.node().plugins_tried().await;
        }
        Ok(broker)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        self.settings.check().and_then(|()| Registered::check_all(&self.plugins))
    }

    /// Reads the certificates, and checks all that can be checked without touching a port or the data.
    pub(crate) fn checked(mut self) -> Result<Self, StartError> {
        #[cfg(feature = "tls")]
        if let Some(tls) = self.tls.take() {
            self.settings.encrypts_peers = tls.encrypts_peers;
            let tls = crate::tls::Reloading::load(tls, self.settings.own_address()).map_err(StartError::Settings)?;
            self.settings.tls = Some(Arc::new(tls));
        }
        self.settings.listeners.clear();
        self.check().map_err(StartError::Settings)?;
        let mistake = if self.settings.cluster.is_some() && !self.is_on_disk {
            "a member of a cluster needs a data_dir, to remember its votes"
        } else if self.addresses.keys().any(|protocol| is_secure(protocol)) && self.settings.tls.is_none() {
            "listening over TLS needs a certificate and its key"
        } else {
            return Ok(self);
        };
        Err(StartError::Settings(mistake.into()))
    }

    pub(crate) async fn bind(self) -> Result<Bound, StartError> {
        let Self {
            mut settings,
            plugins,
            is_on_disk,
            addresses,
            peer_addr,
            stream_advertised: (host, port, tls_port),
            ..
        } = self.checked()?;
        let peer_addr = settings.own_address().map(|own| peer_addr.unwrap_or(own.into()));
        let mut listeners = Listeners { clients: Vec::new(), peers: None };
        for (name, address) in addresses {
            let protocol = match name {
                STREAM => PortProtocol::Stream { host: host.clone(), port },
                STREAM_TLS => PortProtocol::Stream { host: host.clone(), port: tls_port },
                #[cfg(feature = "mqtt")]
                _ if name.contains(crate::listen::MQTT) => {
                    PortProtocol::Mqtt { is_websocket: name.starts_with("http") }
                }
                #[cfg(feature = "stomp")]
                _ if name.contains(crate::listen::STOMP) => {
                    PortProtocol::Stomp { is_websocket: name.starts_with("http") }
                }
                #[cfg(feature = "web-amqp")]
                _ if name.ends_with("/web-amqp") => PortProtocol::WebAmqp,
                _ => PortProtocol::Amqp,
            };
            let acceptor = Arc::new(listen(name, address, &mut settings).await?);
            listeners.clients.push(ClientPort { acceptor, protocol, is_secure: is_secure(name) });
        }
        if let Some(address) = peer_addr {
            listeners.peers = Some(Arc::new(listen(PEERS, address, &mut settings).await?));
        }
        let disk: Arc<dyn Disk> = if is_on_disk { Arc::new(OsDisk) } else { Arc::new(MemoryDisk::default()) };
        Ok(Bound { settings, plugins, disk, listeners, is_on_disk })
    }
}

/// A broker that has its ports, and has not yet touched its data.
pub(crate) struct Bound {
    pub settings: Settings,
    pub plugins: Vec<Registered>,
    pub listeners: Listeners,
    disk: Arc<dyn Disk>,
    is_on_disk: bool,
}

impl Bound {
    /// Starts the broker, without waiting for it to serve.
    pub async fn launch(self) -> Result<Broker, lockstep_storage::Error> {
        let (platform, addresses) = (Arc::new(OsPlatform::default()), self.settings.listeners.clone());
        let node = Node::start(self.settings, &self.plugins, platform.clone(), self.disk, self.listeners).await?;
        Ok(Broker::new(node, platform, addresses, self.is_on_disk))
    }
}

impl Broker {
    /// Returns a builder with the default settings.
    pub fn builder() -> Builder {
        Builder {
            settings: Settings::new("lockstep", "/"),
            plugins: Vec::new(),
            is_on_disk: false,
            addresses: BTreeMap::new(),
            peer_addr: None,
            stream_advertised: Default::default(),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    /// An empty broker in memory, on a free port of the loopback interface: one for each test of any AMQP application.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), lockstep::StartError> {
    /// let broker = lockstep::Broker::throwaway().await?;
    /// assert!(broker.amqp_url().unwrap().starts_with("amqp://guest:guest@127.0.0.1:"));
    /// # Ok(())
    /// # }
    /// ```
    pub async fn throwaway() -> Result<Self, StartError> {
        Self::builder().amqp_addr("127.0.0.1:0").start().await
    }
}
