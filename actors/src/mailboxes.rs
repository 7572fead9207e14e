//! What passes between a channel, its client and its replica. No frames do, so a client need not be a socket.

use crate::runtime::{Guard, Permit};
use bytes::Bytes;
use lockstep_protocol::amqp091::{Method, MethodId};
use lockstep_protocol::log::{Outcome, Span};
use lockstep_protocol::machine::Effect;
use lockstep_protocol::peer::{ChannelReport, ConnectionReport};
use lockstep_protocol::{Fault, Name};
use lockstep_storage::Bodies;
use std::collections::BTreeMap;
use tokio::sync::{mpsc, oneshot};

pub(crate) enum ToChannel {
    /// With what they take of the client's budget for requests, and of the one that publishers share.
    Inputs(Vec<Input>, [Permit; 2]),
    Effects(Vec<Effect>),
    /// Empty if the load came to nothing.
    Loaded(Loaded),
    /// A stored message that may be a direct reply for this channel.
    Reply(Bytes),
    /// The direct replies that the gate has taken out of the channel's transaction of this number.
    HoldReplies(u64, Vec<Bytes>),
    /// It is worth trying to write again.
    Resume,
    Close,
    Dismissed,
    /// Its user's rights have changed.
    Review,
    Describe(tokio::sync::oneshot::Sender<ChannelReport>),
}

/// The messages of each span that was read, or `None` for one that has been collected.
pub(crate) type Loaded = BTreeMap<Span, Option<Bodies>>;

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
    /// Its user's rights, or its replica's majority, may have changed. This and the next go only to connections that are listed.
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
