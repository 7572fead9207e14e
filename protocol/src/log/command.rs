//! Everything but a publish that can change a machine. New variants go at the end: the order is the format.

use super::{LinkCommand, Policy, PolicyKind, RegistryCommand, Seats, Serial};
use crate::amqp091::Table;
use crate::{ChannelId, ConnectionId, ConsumerId, Digest, Epoch, Fault, Incarnation, Name, NodeId, QueueId};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum Command {
    Group(GroupCommand),
    Registry(Box<RegistryCommand>),
    Host(HostCommand),
    Channel(ChannelCommand),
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

wrap!(Group(GroupCommand), Registry(RegistryCommand), Host(HostCommand), Channel(ChannelCommand));

/// The upkeep of any group. These are proposed unnumbered.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum GroupCommand {
    /// Begins the proposer's incarnation. Naming its predecessor keeps a late copy from unseating its successor.
    Register {
        replaces: Option<Incarnation>,
        /// The group has no other member, so this is a restart of the whole broker.
        alone: bool,
    },
    /// The leader has not heard from this incarnation for too long.
    NodeLost { node: NodeId, incarnation: Incarnation },
    /// Every replica saves its state at this index.
    Checkpoint,
    /// The digest that the proposer found at a checkpoint.
    Report { checkpoint: u64, digest: Digest },
    /// No digest has a majority, so the proposer's is the right one.
    Adopt { checkpoint: u64, digest: Digest },
    /// Only brings the time, for a deadline that has fallen due.
    Tick,
    /// They differ from the last ones by at most one voter.
    Seat(Box<Seats>),
    /// Switches on a later version of the machine.
    Upgrade(u32),
}

/// What a node asks of a virtual host outside any channel's order.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum HostCommand {
    /// A consumer's socket has taken this many bytes.
    Credit { channel: ChannelId, consumer: ConsumerId, bytes: u32 },
    /// Deletes the connection's exclusive queues.
    CloseConnection(ConnectionId),
    /// One that a channel would be refused is ignored.
    Define(Box<Definition>),
    /// Makes this copy an ordinary queue.
    Promote(QueueId),
}

/// What an operator declares. It does no harm twice.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum Definition {
    /// `None` deletes it.
    Policy {
        kind: PolicyKind,
        name: Name,
        policy: Option<Policy>,
    },
    Exchange {
        name: Name,
        definition: ExchangeDefinition,
        has_plugin: bool,
    },
    Queue {
        name: Name,
        definition: QueueDefinition,
    },
    Binding(Binding),
}

/// What a channel asks. Those before `Settle` get exactly one answer, or fail the channel.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub enum ChannelCommand {
    DeclareExchange {
        name: Name,
        definition: ExchangeDefinition,
        /// The channel's node has a plugin for its type.
        has_plugin: bool,
    },
    CheckExchange(Name),
    DeleteExchange {
        name: Name,
        if_unused: bool,
    },
    DeclareQueue {
        name: Name,
        definition: QueueDefinition,
        /// The channel made the name up, so it may begin with `amq.`.
        generated: bool,
        /// The virtual host's limit, which the registry holds.
        queues_max: Option<u64>,
    },
    CheckQueue(Name),
    DeleteQueue {
        name: Name,
        if_unused: bool,
        if_empty: bool,
    },
    Purge(Name),
    Bind(Box<Binding>),
    Unbind(Box<Binding>),
    /// `epoch`, here and below, is fresh. It is used if the pair has no live epoch.
    Consume {
        queue: Name,
        epoch: Epoch,
        subscription: Box<Subscription>,
    },
    Cancel(ConsumerId),
    Get {
        queue: Name,
        epoch: Epoch,
        no_ack: bool,
    },
    /// Does nothing but get an answer, which shows that all before it has been applied.
    Barrier,
    /// Asks for the lease of this name, which the channel then holds until it is closed or its node is lost.
    Claim(Name),
    Settle(Settlement),
    /// Brings back a consumer whose epoch was retired while its channel lived on.
    Restore {
        queue: QueueId,
        epoch: Epoch,
        subscription: Box<Subscription>,
    },
    Prefetch(Prefetch),
    /// Says where direct replies reach the channel, so that others can ask whether it is still there.
    ReplyAddress(Option<Name>),
    /// Stands in the order of confirms for a direct reply, which is not in the log.
    Confirm,
    Close,
    /// Stands in the order of confirms for a publish that a plugin refused.
    Nack,
    /// Stands for a publish, a transaction or a question that a plugin refused, and fails as that would have.
    Refuse {
        fault: Fault,
        publishing: bool,
    },
    Link(Box<LinkCommand>),
    /// It begins a transaction, whose other records put the messages elsewhere.
    Withdraw(Box<Withdrawal>),
    /// Sets how far a consumer that has an [`Allowance`] may go.
    Allow {
        consumer: ConsumerId,
        through: u64,
    },
    /// Uses up its allowance, by deliveries as far as there are any. It gets an answer.
    Drain(ConsumerId),
}

/// Takes messages out of a queue: all of them, or none if one is not waiting there.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Withdrawal {
    pub queue: Name,
    pub messages: Vec<Serial>,
    /// The queues that they go to, for the sake of the rights that this takes.
    pub destinations: Vec<Name>,
}

/// Zero is no limit.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Prefetch {
    /// For all the channel's consumers together.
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

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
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
    /// Zero is no limit.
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
    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.runs.iter().flat_map(|&(first, count)| first..first.saturating_add(count.into()))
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
