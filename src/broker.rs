//! A broker that runs inside the application.

use crate::listen::{AMQP, AMQPS, STREAM, STREAM_TLS};
use crate::{Channel, Delivery, Error, Subscribe, Subscription};
use lockstep_actors::{Node, OsPlatform};
use ractor::ActorRef;
use std::net::SocketAddr;
use std::sync::Arc;

/// A running broker. Clones share it, and a process may run any number.
///
/// Dropping the last clone stops it as a crash would, which loses nothing that was confirmed.
/// [`shutdown`](Self::shutdown) also waits for the last acks, and for the directory to be released.
#[derive(Clone)]
pub struct Broker(Arc<Running>);

struct Running {
    node: Node,
    platform: Arc<OsPlatform>,
    addresses: Vec<(String, SocketAddr)>,
    stopped: tokio::sync::OnceCell<()>,
}

impl Broker {
    pub(crate) fn new(node: Node, platform: Arc<OsPlatform>, addresses: Vec<(String, SocketAddr)>) -> Self {
        Self(Arc::new(Running { node, platform, addresses, stopped: Default::default() }))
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

    /// Opens a channel to the virtual host `/`. On a member that has just started, this waits for a majority.
    pub async fn channel(&self) -> Result<Channel, Error> {
        self.node().opener().channel().await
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
        self.node().opener().subscribe(subscribe.into(), actor, wrap).await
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
