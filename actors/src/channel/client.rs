//! What passes between channels and the client that they serve. No frames do, so a client need not be a socket.

use super::ToChannel;
use crate::auth::{Rights, Visitor};
use crate::census::{Listed, Listing};
use crate::context::Context;
use crate::replication::{Batch, Replica};
use crate::runtime::{Address, Budget, Guard, Permit};
use bytes::Bytes;
use lockstep_protocol::amqp091::{Method, MethodId};
pub(crate) use lockstep_protocol::peer::Role;
use lockstep_protocol::peer::{ChannelReport, ConnectionReport};
use lockstep_protocol::{Code, ConnectionId, Fault, Name, log::HostCommand, log::Outcome};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::sync::{mpsc, oneshot};

/// Requests that are not yet applied, and replies that are not yet passed on. Past it the client is not read.
const REQUEST_BYTES_MAX: usize = 8 << 20;

/// What has been passed on and not yet taken. Past it deliveries wait as references.
const OUTPUT_BYTES_MAX: usize = 1 << 20;

/// Open transactions and bodies that have not all arrived. Waiting would not free them, so past it a channel fails.
const UNFINISHED_BYTES_MAX: usize = 512 << 20;

pub(crate) type Inbox = mpsc::UnboundedSender<ToClient>;

pub(crate) enum Input {
    /// Publish records, ready for the log.
    Publishes(Vec<u8>),
    /// The same, but some may be direct replies, or ask for one.
    PublishesWithReplies(Vec<u8>),
    Method(Method),
    /// One ack for each of these tags.
    Acks(std::ops::Range<u64>),
    Settle(u64, Outcome),
    /// Sets a consumer's allowance. If it is to be drained, that gets a reply behind the deliveries.
    Allow {
        consumer: Name,
        through: u64,
        drain: bool,
    },
    /// A whole transaction, on a channel that is in no mode for them: its publish records, and its settlements by tag.
    Transaction {
        records: Vec<u8>,
        settled: Vec<(u64, Outcome)>,
    },
    /// Gets a reply once all before it has been applied.
    Barrier,
    /// Asks for the lease of this name.
    Claim(Name),
    /// The client sent something for which the channel must be closed, in its turn.
    Refuse(Fault, MethodId),
}

impl Input {
    /// Adds a method to a batch. Most clients ack each delivery by itself and in order, and such acks make one input.
    #[inline]
    pub fn push_method(inputs: &mut Vec<Self>, method: Method) {
        let tags = match method {
            Method::BasicAck { tag, multiple: false } if tag < u64::MAX => tag..tag + 1,
            method => return inputs.push(Self::Method(method)),
        };
        match inputs.last_mut() {
            Some(Self::Acks(run)) if run.end == tags.start => run.end = tags.end,
            _ => inputs.push(Self::Acks(tags)),
        }
    }
}

pub(crate) enum Output {
    Method(Method),
    /// With a stored message.
    Content(Method, Bytes),
    /// Stored messages, each with whether it is redelivered.
    Deliveries {
        consumer: Name,
        first_tag: u64,
        messages: Vec<(Bytes, bool)>,
        /// To be dropped once the client has taken them.
        credit: Option<Guard>,
    },
    /// Of a link's feed, as they are on the wire.
    Events(Vec<u8>),
    /// The epoch of a lease that was claimed, unless another holds it.
    Lease(Option<u64>),
    /// In place of a reply, or ahead of a nack, for a client that outlives its errors.
    Declined {
        fault: Fault,
        publishing: bool,
    },
}

pub(crate) enum ToClient {
    /// The permit is to be dropped once the client has taken the outputs.
    Outputs {
        channel: u16,
        outputs: Vec<Output>,
        permit: Permit,
    },
    /// A channel's last word.
    Ended {
        channel: u16,
        ending: Ending,
    },
    Close(Fault),
    /// Its user's rights may have changed. This and the next go only to connections that are listed.
    Review,
    Describe {
        with_channels: bool,
        asker: oneshot::Sender<Description>,
    },
}

/// A connection's report, and those of its channels, which are still to come.
pub(crate) type Description = (ConnectionReport, Vec<oneshot::Receiver<ChannelReport>>);

pub(crate) enum Ending {
    /// All that the client asked of the channel has been applied.
    Closed,
    Failed(Fault, MethodId),
    /// The channel crashed or was dismissed, so what became of its last requests is not known.
    Lost,
}

/// Who the client is, and what it has said that it understands.
#[derive(Clone, Debug)]
pub(crate) struct Login {
    pub user: Name,
    pub virtual_host: Name,
    pub hears_cancels: bool,
    pub hears_blocks: bool,
    /// It expects `basic.qos` to change the consumers that are running, and not only later ones.
    pub resizes_consumers: bool,
    /// It has other nodes to try, and so is not kept waiting on one that has no leader.
    pub is_link: bool,
    /// It speaks AMQP 1.0: its errors end only a link, and its consumers have allowances.
    pub has_links: bool,
    pub role: Role,
    /// It is one of the broker's own users, and so has only the rights that it has been granted.
    pub is_listed: bool,
}

impl Login {
    pub fn of_handle(virtual_host: Name, role: Role) -> Self {
        let [hears_cancels, hears_blocks, resizes_consumers] = [true, false, false];
        Self {
            user: Name::default(),
            virtual_host,
            hears_cancels,
            hears_blocks,
            resizes_consumers,
            is_link: false,
            has_links: false,
            role,
            is_listed: false,
        }
    }

    /// An error only declines a request, and does not close the channel.
    pub fn outlives_errors(&self) -> bool {
        self.has_links || !self.role.is_user()
    }

    pub fn of_visitor(Visitor { user, remote, is_listed }: &Visitor, virtual_host: Name) -> Self {
        Self { user: user.clone(), is_listed: *is_listed, ..Self::of_handle(virtual_host, Role::User(*remote)) }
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
    unfinished: Budget,
    rights: Mutex<Option<Arc<Rights>>>,
    pub(super) has_exclusive_queues: AtomicBool,
}

impl Client {
    pub fn attach(
        context: Arc<Context>,
        replica: Arc<Replica>,
        login: Login,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<ToClient>) {
        let (id, (inbox, receiver)) = (ConnectionId(replica.new_id()), mpsc::unbounded_channel());
        replica.attach_connection(id, inbox.clone());
        let (requests, output) =
            (Budget::new(REQUEST_BYTES_MAX), Budget::new(context.settings.scaled(OUTPUT_BYTES_MAX)));
        let (unfinished, has_exclusive_queues) = (Budget::new(UNFINISHED_BYTES_MAX), AtomicBool::new(false));
        (
            Arc::new(Self {
                context,
                replica,
                login,
                requests,
                id,
                inbox,
                output,
                unfinished,
                has_exclusive_queues,
                rights: Mutex::default(),
            }),
            receiver,
        )
    }

    pub fn list_as(&self, name: String) -> Listing {
        Listing::new(self.context.clone(), Listed { name, user: self.login.user.clone(), inbox: self.inbox.clone() })
    }

    /// Has to be called before a user's first channel opens. Fails if the user may no longer be here.
    pub fn renew_rights(&self) -> Result<(), String> {
        let Login { user, virtual_host, is_listed: true, .. } = &self.login else { return Ok(()) };
        let rights = self.context.registered(|registry| Rights::of(registry, user, virtual_host));
        *self.rights.lock() = Some(rights.expect("a user has been found in it")?.into());
        Ok(())
    }

    /// `None` if nothing but plugins restricts it.
    pub fn rights(&self) -> Option<Arc<Rights>> {
        self.login.is_listed.then(|| self.rights.lock().clone().expect("they are renewed before a channel opens"))
    }

    pub fn hold_unfinished(&self, bytes: usize) -> Result<Permit, Fault> {
        if self.unfinished.room() < bytes {
            return Err(Code::PreconditionFailed.because(format!(
                "the connection's open transactions and unfinished messages exceed {UNFINISHED_BYTES_MAX} bytes"
            )));
        }
        Ok(self.unfinished.take(bytes))
    }

    /// `number` is what the client calls the channel.
    pub fn open_channel(self: &Arc<Self>, number: u16) -> ChannelHandle {
        ChannelHandle(super::start(self.clone(), number))
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.has_exclusive_queues.load(Ordering::Relaxed) {
            self.replica.submit(Batch::of(HostCommand::CloseConnection(self.id)).guarded(self.inbox.clone()));
        }
        self.replica.detach_connection(self.id);
    }
}

/// Dropping it closes the channel, behind all that has been sent to it.
pub(crate) struct ChannelHandle(Address<ToChannel>);

impl ChannelHandle {
    pub fn send(&self, inputs: Vec<Input>, permits: [Permit; 2]) {
        self.0.send(ToChannel::Inputs(inputs, permits));
    }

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
