//! Which permissions each request needs. They are the same as in RabbitMQ.

use super::hook_queue::Item;
use lockstep_protocol::Name;
use lockstep_protocol::log::{ChannelCommand, Destination, FeedCommand, MqttCommand, StreamCommand, StreamUse};
use lockstep_protocol::message::{Message, Table};
use lockstep_protocol::topic::{TOPIC_EXCHANGE, key_of, pattern_of, queue_of, session_queue};
use std::net::SocketAddr;
use std::sync::Arc;

/// Something that a user is about to do. It is allowed unless a plugin denies it.
#[derive(Debug)]
pub struct Access {
    principal: Arc<Principal>,
    need: Need,
    denial: Option<String>,
    place: usize,
}

/// What an [`Access`] uses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Resource {
    /// The virtual host itself, which a connection needs to [`Read`](Permission::Read).
    VirtualHost,
    /// A queue, by name.
    Queue(String),
    /// An exchange, by name. The default one is `""`.
    Exchange(String),
}

/// What an [`Access`] does with its resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Permission {
    /// Declares or deletes the resource.
    Configure,
    /// Publishes to the resource, or makes it the destination of a binding or of dead letters.
    Write,
    /// Consumes, gets or purges from the resource, or makes it the source of a binding or of dead letters.
    Read,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Need {
    pub permission: Permission,
    pub resource: Resource,
    pub routing_key: Option<String>,
}

impl Access {
    pub(crate) fn new(principal: Arc<Principal>, need: Need) -> Self {
        Self { principal, need, denial: None, place: 0 }
    }

    /// The name under which the client logged in.
    pub fn user(&self) -> &str {
        &self.principal.user
    }

    /// Where the client connected from, as in its [`Login`](super::Login). It tells one user's connections apart.
    pub fn remote(&self) -> Option<std::net::SocketAddr> {
        self.principal.remote
    }

    /// The virtual host of the resource.
    pub fn virtual_host(&self) -> &str {
        &self.principal.virtual_host
    }

    /// What the user is about to use.
    pub fn resource(&self) -> &Resource {
        &self.need.resource
    }

    /// How the user is about to use it.
    pub fn permission(&self) -> Permission {
        self.need.permission
    }

    /// The key of a publish or a binding. Each key in a `CC` or `BCC` header is an access of its own.
    ///
    /// A write to an exchange that has no key here may use any key: it is for dead letters, an alternate exchange, or a
    /// binding from another exchange.
    pub fn routing_key(&self) -> Option<&str> {
        self.need.routing_key.as_deref()
    }

    /// Closes the client's channel with 403, or its connection with 530 if the resource is the virtual host.
    pub fn deny(&mut self, reason: impl Into<String>) {
        self.denial = Some(reason.into());
    }

    /// What the client is told, if the access was denied.
    pub(crate) fn denial(&self) -> Option<String> {
        let (reason, Principal { user, virtual_host, .. }) = (self.denial.as_ref()?, &*self.principal);
        Some(format!("{}: {}", self.need.refusal(user, virtual_host), Name::from(reason.as_str())))
    }
}

impl Item for Access {
    fn place(&mut self) -> &mut usize {
        &mut self.place
    }
}

impl Need {
    pub const VIRTUAL_HOST: Self =
        Self { permission: Permission::Read, resource: Resource::VirtualHost, routing_key: None };

    pub fn refusal(&self, user: &str, virtual_host: &str) -> String {
        let permission = format!("{:?}", self.permission).to_lowercase();
        let what = match &self.resource {
            Resource::VirtualHost => "access to".into(),
            Resource::Queue(name) => format!("{permission} access to queue '{name}' in"),
            Resource::Exchange(name) => format!("{permission} access to exchange '{name}' in"),
        };
        let key = self.routing_key.as_ref().map_or(String::new(), |key| format!(" with key '{key}'"));
        Name::from(format!("{what} vhost '{virtual_host}'{key} refused for user '{user}'")).to_string()
    }

    pub fn to_consume(queue: &[u8]) -> Self {
        Self { permission: Permission::Read, resource: Resource::Queue(text(queue)), routing_key: None }
    }

    /// The stream protocol writes to a stream through no exchange.
    pub fn to_append(stream: &[u8]) -> Self {
        Self { permission: Permission::Write, ..Self::to_consume(stream) }
    }

    pub fn of_publish<'a>(message: &Message<'a>) -> impl Iterator<Item = Self> + use<'a> {
        let (exchange, keys) = (message.exchange, message.copy_keys("CC").chain(message.copy_keys("BCC")));
        std::iter::once(message.routing_key).chain(keys).map(move |key| Self::to_publish(exchange, key))
    }

    pub fn to_publish(exchange: &[u8], key: &[u8]) -> Self {
        let (resource, routing_key) = (Resource::Exchange(text(exchange)), Some(text(key)));
        Self { permission: Permission::Write, resource, routing_key }
    }

    pub fn of_command(command: &ChannelCommand) -> Vec<Self> {
        use {ChannelCommand::*, Permission::*};
        let need = |permission, resource| Self { permission, resource, routing_key: None };
        let (queue, exchange) =
            (|name: &[u8]| Resource::Queue(text(name)), |name: &[u8]| Resource::Exchange(text(name)));
        // A dead-letter or alternate exchange passes messages on, and so needs the rights that a binding does.
        let declare = |own: Resource, arguments: &Table, outlet, key: Option<&str>| {
            let outlet = arguments.get(outlet).and_then(|name| name.as_string());
            let routing_key = key.and_then(|key| arguments.get(key)?.as_string()).map(text);
            let write = |name| Self { routing_key: routing_key.clone(), ..need(Write, exchange(name)) };
            let onward = outlet.into_iter().flat_map(|name| [need(Read, own.clone()), write(name)]);
            std::iter::once(need(Configure, own.clone())).chain(onward).collect()
        };
        let bind = |source: &Name, destination: &Destination, key: &Name| {
            let keyed = |need| Self { routing_key: Some(text(key)), ..need };
            let destination = match destination {
                Destination::Queue(name) => keyed(need(Write, queue(name))),
                // The source exchange need not route by the key.
                Destination::Exchange(name) => need(Write, exchange(name)),
            };
            vec![destination, keyed(need(Read, exchange(source)))]
        };
        match command {
            DeclareExchange { name, definition, .. } => {
                declare(exchange(name), &definition.arguments, "alternate-exchange", None)
            }
            DeclareQueue { name, definition, .. } => {
                declare(queue(name), &definition.arguments, "x-dead-letter-exchange", Some("x-dead-letter-routing-key"))
            }
            DeleteExchange { name, .. } => vec![need(Configure, exchange(name))],
            DeleteQueue { name, .. } => vec![need(Configure, queue(name))],
            #[cfg(feature = "next-version")]
            CheckVolume(_) => Vec::new(),
            Purge(name)
            | Consume { queue: name, .. }
            | ConsumeSelected { queue: name, .. }
            | Get { queue: name, .. } => vec![Self::to_consume(name)],
            Bind(binding) | Unbind(binding) => bind(&binding.source, &binding.destination, &binding.key),
            ListBindings { source, destination, key: Some(key) } => bind(source, destination, key),
            ListBindings { destination: Destination::Queue(name), .. } => vec![Self::to_consume(name)],
            ListBindings { destination: Destination::Exchange(name), .. } => vec![need(Read, exchange(name))],
            DeclareSubscription { binding, .. } => {
                let (Destination::Queue(name) | Destination::Exchange(name)) = &binding.destination;
                let own = [Configure, Read].map(|it| need(it, queue(name)));
                own.into_iter().chain(bind(&binding.source, &binding.destination, &binding.key)).collect()
            }
            // To move a message into a queue takes what publishing it there would.
            Withdraw(it) => {
                let write = |name: &Name| Self { routing_key: Some(text(name)), ..need(Write, exchange(b"")) };
                [Self::to_consume(&it.queue)].into_iter().chain(it.destinations.iter().map(write)).collect()
            }
            Stream(command) => match &**command {
                StreamCommand::Inspect { stream, purpose: StreamUse::Write, .. } => vec![Self::to_append(stream)],
                StreamCommand::Inspect { stream, purpose: StreamUse::Read | StreamUse::Resume, .. }
                | StreamCommand::Join { stream, .. }
                | StreamCommand::Store { stream, .. } => vec![Self::to_consume(stream)],
                _ => Vec::new(),
            },
            Mqtt(command) if let MqttCommand::Connect { client, may_replace: true, .. } = &**command => {
                vec![need(Configure, queue(&session_queue(client)))]
            }
            // A subscription declares a queue, binds it and consumes from it.
            Mqtt(command) if let MqttCommand::Subscribe { client, filter, .. } = &**command => {
                let (own, routing_key) = (queue_of(client, filter), Some(text(&key_of(pattern_of(filter)))));
                let source = Self { routing_key, ..need(Read, exchange(TOPIC_EXCHANGE.as_bytes())) };
                [Configure, Write, Read].map(|it| need(it, queue(&own))).into_iter().chain([source]).collect()
            }
            Feed(command) => match &**command {
                FeedCommand::Attach(attachment) => vec![Self::to_consume(&attachment.queue)],
                FeedCommand::ResumeCopy { copy, .. } => {
                    [Configure, Write].map(|it| need(it, queue(&copy.queue))).into()
                }
                _ => Vec::new(),
            },
            CheckExchange(_)
            | CheckQueue(_)
            | Cancel(_)
            | Allow { .. }
            | Drain(_)
            | Barrier
            | Settle(_)
            | Restore { .. }
            | RestoreSelected { .. }
            | DescribeQueue(_)
            | ForgetReplyAddress(_)
            | Prefetch(_)
            | ReplyAddress(_)
            | Confirm
            | Close
            | Dismiss
            | Claim(_)
            | Mqtt(_)
            | Nack
            | Refuse { .. } => Vec::new(),
        }
    }
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into()
}

/// A user in a virtual host, as plugins are shown them.
#[derive(Debug)]
pub(crate) struct Principal {
    pub user: String,
    pub virtual_host: String,
    /// The client's address, which a handle does not have.
    pub remote: Option<SocketAddr>,
}

impl Principal {
    pub fn new(user: &Name, virtual_host: &Name, remote: Option<SocketAddr>) -> Arc<Self> {
        Arc::new(Self { user: user.to_text(), virtual_host: virtual_host.to_text(), remote })
    }
}
