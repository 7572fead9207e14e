//! A broker that runs inside the application.

use crate::listen::{AMQP, AMQPS, STREAM, STREAM_TLS};
use crate::{Channel, Delivery, Error, Subscribe, Subscription};
use lockstep_actors::handles::Opener;
use lockstep_actors::{Node, OsPlatform};
use ractor::ActorRef;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// A running broker. Clones share it, and a process may run any number.
///
/// Dropping the last clone stops it as a crash would, which loses nothing that was confirmed.
/// [`shutdown`](Self::shutdown) also waits for the last acks, and for the directory to be released.
#[derive(Clone)]
pub struct Broker(Arc<Running>, Opener);

struct Running {
    node: Node,
    platform: Arc<OsPlatform>,
    addresses: Vec<(String, SocketAddr)>,
    is_on_disk: bool,
    stopped: tokio::sync::OnceCell<()>,
}

impl Broker {
    pub(crate) fn new(
        node: Node,
        platform: Arc<OsPlatform>,
        addresses: Vec<(String, SocketAddr)>,
        is_on_disk: bool,
    ) -> Self {
        let opener = node.opener();
        Self(Arc::new(Running { node, platform, addresses, is_on_disk, stopped: Default::default() }), opener)
    }

    pub(crate) fn node(&self) -> &Node {
        &self.0.node
    }

    /// Where it listens for AMQP clients, if it does.
    pub fn amqp_addr(&self) -> Option<SocketAddr> {
        self.address_of(AMQP)
    }

    /// Where it listens for AMQP clients over TLS, if it does.
    pub fn amqps_addr(&self) -> Option<SocketAddr> {
        self.address_of(AMQPS)
    }

    /// Where it listens for clients of the stream protocol, if it does.
    pub fn stream_addr(&self) -> Option<SocketAddr> {
        self.address_of(STREAM)
    }

    /// Where it listens for clients of the stream protocol over TLS, if it does.
    pub fn stream_tls_addr(&self) -> Option<SocketAddr> {
        self.address_of(STREAM_TLS)
    }

    pub(crate) fn address_of(&self, protocol: &str) -> Option<SocketAddr> {
        self.0.addresses.iter().find(|(name, _)| name == protocol).map(|(_, address)| *address)
    }

    /// The URL with which a client on this machine connects as `guest`, if it listens.
    pub fn amqp_url(&self) -> Option<String> {
        let mut address = self.amqp_addr()?;
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(std::net::Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(std::net::Ipv6Addr::LOCALHOST.into()),
        }
        Some(format!("amqp://guest:guest@{address}/%2f"))
    }

    /// Returns the same broker, with its channels and subscriptions in another virtual host than `/`.
    #[must_use]
    pub fn in_virtual_host(&self, name: &str) -> Self {
        Self(self.0.clone(), self.1.in_virtual_host(name))
    }

    /// Adds a virtual host unless it exists, and returns the broker [in it](Self::in_virtual_host).
    ///
    /// The users who are administrators get all permissions in a new one.
    pub async fn add_virtual_host(&self, name: &str) -> Result<Self, Error> {
        let added = self.in_virtual_host(name);
        added.1.add_virtual_host().await.map(|()| added)
    }

    /// Skips up to ten years for TTLs, delays, retries and timeouts, and resolves once what fell due has been done.
    ///
    /// It is for tests, so a broker with a data directory refuses it.
    pub async fn advance_clock(&self, time: Duration) -> Result<(), Error> {
        match self.0.is_on_disk || time > Duration::from_hours(24 * 3653) {
            true => Err(Error::Invalid("only a broker in memory can skip time, and at most ten years at once".into())),
            false => self.1.advance_clock(time).await,
        }
    }

    /// Opens a channel to the virtual host. On a member that has just started, this waits for a majority.
    pub async fn channel(&self) -> Result<Channel, Error> {
        self.1.channel().await
    }

    /// Sends a queue's messages to an actor, each made into one of its own messages by `wrap`.
    ///
    /// The prefetch bounds its mailbox. When the actor dies, all that it has not settled goes back to the queue.
    pub async fn subscribe<M: ractor::Message>(
        &self,
        subscribe: impl Into<Subscribe>,
        actor: ActorRef<M>,
        wrap: impl Fn(Delivery) -> M + Send + Sync + 'static,
    ) -> Result<Subscription, Error> {
        self.1.subscribe(subscribe.into(), actor, wrap).await
    }

    /// Closes its channels and connections, stops its tasks and threads, and releases its directory and ports.
    pub async fn shutdown(&self) {
        let stop = async || {
            self.node().shutdown().await;
            self.0.platform.join_threads().await;
        };
        self.0.stopped.get_or_init(stop).await;
    }
}

impl std::fmt::Debug for Broker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Broker").field("amqp_addr", &self.amqp_addr()).finish_non_exhaustive()
    }
}
