//! The messages that a channel is sent, and those that it and the node send to a client.

use crate::runtime::{Guard, Permit};
use bytes::Bytes;
use lockstep_protocol::channel::{Event, Label, Request};
use lockstep_protocol::machine::Effect;
use lockstep_protocol::peer::{ChannelReport, ConnectionReport};
use lockstep_protocol::{ConsumerId, Fault};
use tokio::sync::{mpsc, oneshot};

pub(crate) enum ToChannel {
    /// The permits are of the client's budget for requests, and of the budget that publishers share.
    Requests(Vec<(Request, Label)>, [Permit; 2]),
    Effects(Vec<Effect>),
    /// What the browser with this id has found, and a guard to drop once the client has taken it.
    Browsed(ConsumerId, Event, Option<Guard>),
    /// What a reader's actor has found, and a guard to drop once the client has taken it.
    Read {
        consumer: ConsumerId,
        run: u64,
        found: Found,
        guard: Option<Guard>,
    },
    /// The client is to ask again for a drain that the machine has declined.
    DrainAgain(ConsumerId),
    /// A stored message that may be a direct reply for this channel.
    Reply(Bytes),
    /// The direct replies that the hook runner has taken out of the channel's transaction of this number.
    HoldReplies(u64, Vec<Bytes>),
    /// The client has room again, or a consumer has prepared something, so the outbox may move.
    Resume,
    /// The channel's publishes outrun the consumers of their queue.
    Pause,
    Close,
    Dismissed,
    /// The user's rights have changed.
    Review,
    Describe(oneshot::Sender<ChannelReport>),
}

pub(crate) enum Found {
    /// Stored messages or chunks of the stream protocol, each with the offset that follows it.
    Items(Vec<(u64, Bytes)>),
    /// The allowance is used up to here.
    Drained(u64),
    Deleted,
}

pub(crate) type Inbox = mpsc::UnboundedSender<ToClient>;

pub(crate) enum ToClient {
    /// The permit and each event's guard are to be dropped once the client has taken them. A guard renews credit.
    Events {
        channel: u16,
        events: Vec<(Event, Option<Guard>)>,
        permit: Permit,
    },
    /// The last message from a channel.
    Ended {
        channel: u16,
        ending: Ending,
    },
    Close(Fault),
    /// The user's rights or the replica's majority may have changed. Only listed connections get this and the next two.
    Review,
    /// A resource alarm has been raised or cleared.
    Alarm,
    Describe {
        with_channels: bool,
        asker: oneshot::Sender<Description>,
    },
}

/// A connection's report, and the reports of its channels, which are still to come.
pub(crate) type Description = (ConnectionReport, Vec<oneshot::Receiver<ChannelReport>>);

pub(crate) enum Ending {
    /// All that the client asked of the channel has been applied.
    Closed,
    /// The label is that of the request at fault, or the default if none was.
    Failed(Fault, Label),
    /// The channel crashed or was ended by the broker, so what became of its last requests is not known.
    Lost,
}
