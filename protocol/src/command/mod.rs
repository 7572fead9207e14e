//! Everything but a publish that can change a machine. Commands are stored in logs, so a released one never changes.

mod feed;
mod membership;
mod metadata;
mod mqtt;
mod policy;
mod selector;
mod stream;

pub use feed::*;
pub use membership::*;
pub use metadata::*;
pub use mqtt::*;
pub use policy::*;
pub use selector::*;
pub use stream::*;

use crate::kinds::kinds;
use crate::message::Table;
use crate::{ChannelId, ConnectionId, ConsumerId, Digest, Epoch, Fault, Incarnation, Name, NodeId, QueueId, Version};
use rkyv::{Archive, Deserialize, Serialize};

kinds! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum Command {
        Group(GroupCommand) = 1,
        Metadata(Box<MetadataCommand>) = 2,
        Host(HostCommand) = 3,
        Channel(ChannelCommand) = 4,
    }
}

macro_rules! wrap {
    ($($variant:ident($type:ty)),*) => {$(
        impl From<$type> for Command {
            fn from(command: $type) -> Self {
                Self::$variant(command.into())
            }
        }
    )*};
}

wrap!(Group(GroupCommand), Metadata(MetadataCommand), Host(HostCommand), Channel(ChannelCommand));

kinds! {
    /// The housekeeping of any Raft group. These commands are proposed unnumbered.
    #[derive(Clone, Debug, PartialEq)]
    pub enum GroupCommand {
        /// Begins the proposer's incarnation. Naming its predecessor keeps a late copy from replacing its successor.
        Register {
            replaces: Option<Incarnation>,
            /// The group has no other member, so this is a restart of the whole broker.
            alone: bool,
            /// The work that each of the proposer's entries may take, beyond what their bytes allow.
            allowance: u32,
        } = 1,
        /// The leader has not heard from this incarnation for too long.
        NodeLost { node: NodeId, incarnation: Incarnation } = 2,
        /// Every replica saves its state at this index.
        Checkpoint = 3,
        /// The digest that the proposer found at a checkpoint.
        Report { checkpoint: u64, digest: Digest } = 4,
        /// No digest has a majority, so the proposer's is the right one.
        Adopt { checkpoint: u64, digest: Digest } = 5,
        /// Only brings the time, for a deadline that has fallen due.
        Tick = 6,
        /// A new Raft configuration, which differs from the last by at most one voter.
        Reconfigure(Box<Configuration>) = 7,
        /// Switches on a later format version, for the entries after this one.
        Upgrade(Version) = 8,
        /// How many milliseconds the leader's wall clock is ahead of the log's. Streams stamp their messages by it.
        WallClock(i64) = 9,
        /// Entries of earlier terms may have been lost after their deliveries had gone out.
        DoubtDeliveries = 10,
    }

    /// What a node asks of a virtual host outside any channel's order.
    #[derive(Clone, Debug, PartialEq)]
    pub enum HostCommand {
        /// A consumer's socket has taken this many bytes.
        Credit { channel: ChannelId, consumer: ConsumerId, bytes: u32 } = 1,
        /// Deletes the connection's exclusive queues.
        CloseConnection(ConnectionId) = 2,
        /// A definition that would fail a channel is ignored.
        Define(Box<Definition>) = 3,
        /// Makes this copy an ordinary queue.
        Promote(QueueId) = 4,
        /// Gives a queue the deduplication ids that a backup has for it.
        Remember { queue: Name, ids: Vec<AgedId> } = 5,
        /// The connection's records that were deferred follow, from the first on.
        Resume(ConnectionId) = 6,
        /// Is deferred until the last change of policy has reached every queue.
        AwaitPolicies = 7,
        Stream(Box<StreamUpkeep>) = 8,
        Matches(Box<Matches>) = 9,
        /// The entry was first proposed in this earlier term.
        Resent(u64) = 10,
    }

    /// What an operator declares. Each definition is idempotent.
    #[derive(Clone, Debug, PartialEq)]
    pub enum Definition {
        /// Sets a policy, or with `None` deletes it.
        Policy { kind: PolicyKind, name: Name, policy: Option<Policy> } = 1,
        Exchange { name: Name, definition: ExchangeDefinition, has_plugin: bool } = 2,
        Queue { name: Name, definition: QueueDefinition } = 3,
        Binding(Binding) = 4,
        /// Sets a queue's volume back to zero.
        #[cfg(feature = "next-version")]
        ResetVolume(Name) = 200 since 3,
    }

    /// What a channel asks. Those before `Settle` get exactly one answer, or fail the channel.
    #[derive(Clone, Debug, PartialEq)]
    pub enum ChannelCommand {
        DeclareExchange {
            name: Name,
            definition: ExchangeDefinition,
            /// Whether the channel's node has a plugin for the exchange's type.
            has_plugin: bool,
        } = 1,
        CheckExchange(Name) = 2,
        DeleteExchange { name: Name, if_unused: bool } = 3,
        DeclareQueue {
            name: Name,
            definition: QueueDefinition,
            /// The channel made the name up, so it may begin with `amq.`.
            generated: bool,
            /// The virtual host's limit on queues, from the cluster metadata.
            queues_max: Option<u64>,
        } = 4,
        CheckQueue(Name) = 5,
        DeleteQueue { name: Name, if_unused: bool, if_empty: bool } = 6,
        Purge(Name) = 7,
        Bind(Box<Binding>) = 8,
        Unbind(Box<Binding>) = 9,
        /// `epoch`, here and below, is fresh. It is used if the pair has no live epoch.
        Consume { queue: Name, epoch: Epoch, subscription: Box<Subscription> } = 10,
        Cancel(ConsumerId) = 11,
        Get { queue: Name, epoch: Epoch, no_ack: bool } = 12,
        /// Does nothing but get an answer, which shows that all before it has been applied.
        Barrier = 13,
        /// Asks for the lease of this name, which the channel then holds until it is closed or its node is lost.
        Claim(Name) = 14,
        Settle(Settlement) = 15,
        /// Brings back a consumer whose epoch was retired while its channel lived on.
        Restore { queue: QueueId, epoch: Epoch, subscription: Box<Subscription> } = 16,
        Prefetch(Prefetch) = 17,
        /// Adds an address at which direct replies reach the channel, so that others can ask for it. `None` forgets all.
        ReplyAddress(Option<Name>) = 18,
        /// Stands in the order of confirms for a direct reply, which is not in the log.
        Confirm = 19,
        Close = 20,
        /// Stands in the order of confirms for a publish that a plugin refused.
        Nack = 21,
        /// Stands for a publish, a transaction or a question that a plugin refused, and fails as that would have.
        Refuse { fault: Fault, publishing: bool } = 22,
        Feed(Box<FeedCommand>) = 23,
        /// Begins a transaction whose other records put the messages elsewhere.
        Withdraw(Box<Withdrawal>) = 24,
        /// Sets how far a consumer that has an [`Allowance`] may go.
        Allow { consumer: ConsumerId, through: u64 } = 25,
        /// Uses up a consumer's allowance, by deliveries as far as there are any. It gets an answer.
        Drain(ConsumerId) = 26,
        /// A `Close` that is the broker's doing, so that the messages which it returns count towards no limit.
        Dismiss = 27,
        Stream(Box<StreamCommand>) = 28,
        Mqtt(Box<MqttCommand>) = 29,
        /// `Consume` and `Restore`, for a consumer that takes only the messages that match.
        ConsumeSelected { queue: Name, epoch: Epoch, subscription: Box<Subscription>, selector: Box<Selector> } = 30,
        RestoreSelected { queue: QueueId, epoch: Epoch, subscription: Box<Subscription>, selector: Box<Selector> } = 31,
        /// Makes sure of the binding and of its queue. An unused queue that the source binds otherwise is replaced.
        /// It gets an answer, as do the next two.
        DeclareSubscription { binding: Box<Binding>, definition: QueueDefinition, queues_max: Option<u64> } = 32,
        DescribeQueue(Name) = 33,
        /// Gets the bindings between the two: those with this key, or all.
        ListBindings { source: Name, destination: Destination, key: Option<Name> } = 34,
        ForgetReplyAddress(Name) = 35,
        /// Is answered like `CheckQueue`, with the queue's volume in place of its length.
        #[cfg(feature = "next-version")]
        CheckVolume(Name) = 200 since 3,
    }
}

/// Takes messages out of a queue: all of them, or none if one is not waiting there.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Withdrawal {
    pub queue: Name,
    pub messages: Vec<Serial>,
    /// The queues that the messages go to, for checking permissions.
    pub destinations: Vec<Name>,
}

/// A channel's limits on unacked deliveries. Zero is no limit.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Prefetch {
    /// The limit for all the channel's consumers together.
    pub shared: u16,
    /// A new limit for each of the consumers that are running.
    pub each: Option<u16>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct ExchangeDefinition {
    pub kind: Name,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: Table,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct QueueDefinition {
    pub durable: bool,
    pub exclusive: bool,
    pub auto_delete: bool,
    pub arguments: Table,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Binding {
    pub source: Name,
    pub destination: Destination,
    pub key: Name,
    pub arguments: Table,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Queue(Name),
    Exchange(Name),
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Subscription {
    pub consumer: ConsumerId,
    pub tag: Name,
    /// The channel settles each delivery itself, once it has passed it on.
    pub no_ack: bool,
    /// The limit on unacked deliveries. Zero is no limit.
    pub prefetch: u16,
    pub exclusive: bool,
    pub priority: i64,
    pub allowance: Option<Allowance>,
}

/// AMQP 1.0's link credit, counted from the consumer's beginning so that no change of it depends on another.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Allowance {
    pub used: u64,
    pub through: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Settlement {
    pub epoch: Epoch,
    pub outcome: Outcome,
    /// Runs of delivery numbers: the first, and how many.
    pub runs: Vec<(u64, u16)>,
}

impl Settlement {
    pub fn ranges(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        self.runs.iter().map(|&(first, count)| first..first.saturating_add(count.into()))
    }

    #[inline]
    pub fn add_to(runs: &mut Vec<(u64, u16)>, number: u64) {
        match runs.last_mut() {
            Some((first, count)) if *first + u64::from(*count) == number && *count < u16::MAX => *count += 1,
            _ => runs.push((number, 1)),
        }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Ack,
    Requeue,
    Discard,
    /// A requeue that says the delivery failed, which only a queue's retries tell from the other.
    Fail,
    /// A requeue that says the message was never tried, and so does not count as a delivery.
    Release,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct QueueDescription {
    pub definition: QueueDefinition,
    pub kind: Name,
    pub messages: u64,
    pub consumers: u64,
}
