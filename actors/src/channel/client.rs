//! The state that a client's channels share, and the client's handle to each channel.

pub(crate) use lockstep_protocol::peer::Role;

use super::{Requests, Unfinished};
use crate::auth::{Authenticated, Rights};
use crate::consumer::Format;
use crate::runtime::{Address, Budget};
use crate::shared::content::{validate_content, validate_message, validate_sender};
use crate::shared::context::{Context, Listed, Listing};
use crate::shared::mailboxes::{Inbox, ToChannel, ToClient};
use crate::shared::replica::{Batch, Order, Replica};
use lockstep_protocol::log::HostCommand;
use lockstep_protocol::message::Properties;
use lockstep_protocol::peer::{Authority, ChannelReport};
use lockstep_protocol::{ConnectionId, Fault, Name, NodeId};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};

/// The limit on unapplied requests and on replies not yet passed on. Past it the client is not read.
const REQUEST_BYTES_MAX: usize = 8 << 20;

/// The limit on output that the client has not yet taken. Past it deliveries wait as references.
const OUTPUT_BYTES_MAX: usize = 1 << 20;

/// How long to wait, after a relayed client's socket is lost, to learn whether its relaying node was lost.
pub(crate) const RELAY_LOSS_WAIT: Duration = Duration::from_millis(200);

/// Who the client is, and what it has said that it understands.
#[derive(Clone, Debug)]
pub(crate) struct Login {
    pub user: Name,
    pub virtual_host: Name,
    pub hears_cancels: bool,
    /// The client is a shovel, a federation link or a mirror. It has other nodes to try, and passes its messages on.
    pub is_broker: bool,
    /// An error only declines a request, and does not close the channel.
    pub outlives_errors: bool,
    pub format: Format,
    pub role: Role,
    /// Where the user's rights came from at the login. A new token replaces this only in the [`Client`].
    pub authority: Authority,
    /// The name of the client's connection, if it has one.
    pub connection: Option<Arc<str>>,
    /// The id of an MQTT client, which its topic permissions may name.
    pub client_id: Option<Name>,
    /// The node that relays the client, if it did not connect to this one.
    pub relay: Option<NodeId>,
}

impl Login {
    pub fn of_handle(virtual_host: Name, role: Role) -> Self {
        let (user, is_broker, format, authority, connection, relay) = Default::default();
        let outlives_errors = !role.is_user();
        Self {
            user,
            virtual_host,
            hears_cancels: true,
            is_broker,
            outlives_errors,
            format,
            role,
            authority,
            connection,
            client_id: None,
            relay,
        }
    }

    pub fn of_authenticated(Authenticated { user, remote, authority }: &Authenticated, virtual_host: Name) -> Self {
        Self { user: user.clone(), authority: authority.clone(), ..Self::of_handle(virtual_host, Role::User(*remote)) }
    }
}

/// A connection, as its channels share it. Its inbox closes when it has been dropped and all that it held is released.
pub(crate) struct Client {
    pub context: Arc<Context>,
    pub replica: Arc<Replica>,
    pub login: Login,
    pub requests: Budget,
    pub(super) id: ConnectionId,
    pub(super) inbox: Inbox,
    pub output: Budget,
    pub unfinished: Unfinished,
    pub authority: Mutex<Authority>,
    rights: Mutex<Option<Arc<Rights>>>,
    pub(super) has_exclusive_queues: AtomicBool,
    is_dismissed: AtomicBool,
}

impl Client {
    pub fn attach(
        context: Arc<Context>,
        replica: Arc<Replica>,
        login: Login,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<ToClient>) {
        let (id, (inbox, receiver)) = (ConnectionId(replica.new_id()), mpsc::unbounded_channel());
        replica.clients.lock().connections.insert(id, inbox.clone());
        replica.clients.lock().users.insert(id, login.user.clone());
        let client = Self {
            requests: Budget::new(REQUEST_BYTES_MAX),
            output: Budget::new(context.settings.scaled(OUTPUT_BYTES_MAX)),
            unfinished: Unfinished::default(),
            authority: login.authority.clone().into(),
            rights: Mutex::default(),
            has_exclusive_queues: false.into(),
            is_dismissed: false.into(),
            context,
            replica,
            login,
            id,
            inbox,
        };
        (Arc::new(client), receiver)
    }

    pub(super) fn order(&self) -> Order {
        Order::Client(self.id, self.requests.clone())
    }

    pub(super) fn submit(&self, batch: Batch) {
        self.replica.submit(batch.in_order(self.order()));
    }

    pub fn list_as(&self, name: String) -> Listing {
        let (user, group, inbox) = (self.login.user.clone(), self.replica.group, self.inbox.clone());
        Listing::new(self.context.clone(), Listed { name, user, group, inbox })
    }

    /// Notes that the broker is ending the connection, for no fault of the client's. Call it before the channels close.
    pub fn dismiss(&self) {
        self.is_dismissed.store(true, Ordering::Relaxed);
    }

    /// Whether a channel's end is the broker's doing, so that it counts against none of the messages that it holds.
    pub(super) fn is_dismissed(&self) -> bool {
        let is_gone = |relay| !self.context.peers.reaches(relay) || self.context.peers.is_drained(relay);
        self.is_dismissed.load(Ordering::Relaxed)
            || !self.replica.is_serving()
            || self.context.is_drained()
            || self.login.relay.is_some_and(is_gone)
    }

    /// Reads the user's rights again, as is needed before the first channel opens. Fails if the user has lost access.
    pub fn renew_rights(&self) -> Result<(), String> {
        self.context.missing_plugin().map_or(Ok(()), Err)?;
        let (Login { user, virtual_host, .. }, authority) = (&self.login, self.authority.lock());
        if *authority != Authority::Plugins {
            let rights = self.context.read_metadata(|metadata| Rights::of(metadata, user, &authority, virtual_host));
            let rights = rights.expect("a user has logged in")?;
            *self.rights.lock() =
                rights.map(|rights| self.login.client_id.iter().fold(rights, Rights::of_client).into());
        }
        Ok(())
    }

    /// Returns the user's rights, or `None` if only plugins restrict the user.
    pub fn rights(&self) -> Option<Arc<Rights>> {
        (!matches!(self.login.authority, Authority::Plugins))
            .then(|| self.rights.lock().clone().expect("they are renewed before a channel opens"))
    }

    /// Names the client in the log.
    pub fn describe(&self) -> String {
        let Login { user, virtual_host, role, .. } = &self.login;
        let from = role.remote().map_or("a handle".into(), |remote| remote.to_string());
        format!("{from} (user '{user}', vhost '{virtual_host}')")
    }

    /// Only a connection from within the node has no user.
    pub(super) fn may_impersonate(&self) -> bool {
        self.rights().map_or(self.login.user.is_empty(), |rights| rights.may_impersonate())
    }

    #[inline]
    pub fn validate(&self, properties: &Properties, body_len: u64) -> Result<(), Fault> {
        // A shovel cannot mend what another broker has let in, and the machine ignores a header that it cannot read.
        let validate = if self.login.is_broker { validate_content } else { validate_message };
        validate(self.context.settings.message_bytes_max, properties, body_len)?;
        validate_sender(properties, &self.login.user, || self.may_impersonate())
    }

    /// Starts a channel actor. `number` is what the client calls the channel.
    pub fn open_channel(self: &Arc<Self>, number: u16) -> ChannelHandle {
        ChannelHandle(super::start(self.clone(), number))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.has_exclusive_queues.load(Ordering::Relaxed) {
            self.submit(Batch::of(HostCommand::CloseConnection(self.id)).guarded(self.inbox.clone()));
        }
        self.replica.detach_connection(self.id);
    }
}

/// A client's handle to a channel. Dropping it closes the channel, after all that has been sent to it.
pub(crate) struct ChannelHandle(Address<ToChannel>);

impl ChannelHandle {
    pub fn send(&self, client: &Client, Requests { list, request_bytes, publish_bytes }: Requests) {
        let permits = [client.requests.take(request_bytes), client.replica.publish_budget.take(publish_bytes)];
        self.0.send(ToChannel::Requests(list, permits));
    }

    /// Has the channel check its user's rights again.
    pub fn review(&self) {
        self.0.send(ToChannel::Review);
    }

    pub fn describe(&self) -> oneshot::Receiver<ChannelReport> {
        let (asker, answer) = oneshot::channel();
        self.0.send(ToChannel::Describe(asker));
        answer
    }
}

impl Drop for ChannelHandle {
    fn drop(&mut self) {
        self.0.send(ToChannel::Close);
    }
}
