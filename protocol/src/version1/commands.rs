//! The commands of version 1.

use crate::archive::Decode;
use crate::command::{
    Account, Attachment, Binding, Configuration, CopyDefinition, ExchangeDefinition, Grant, HostSettings, Limit,
    Members, ParameterKey, PasswordHash, Policy, PolicyKind, Prefetch, Profile, QueueDefinition, Serial, Setting,
    Settlement, Subscription, TopicGrant, Withdrawal,
};
use crate::ids::FeedId;
use crate::{
    ChannelId, ConnectionId, ConsumerId, Digest, Epoch, Fault, GroupId, Incarnation, Name, NodeId, QueueId, Unreadable,
    command,
};
use rkyv::{Archive, Deserialize, Serialize};
use uuid::Uuid;

pub(crate) fn read_command(bytes: &[u8]) -> Result<command::Command, Unreadable> {
    Command::decode(bytes).map(Into::into)
}

#[derive(Archive, Serialize, Deserialize)]
enum GroupCommand {
    Register { replaces: Option<Incarnation>, alone: bool },
    NodeLost { node: NodeId, incarnation: Incarnation },
    Checkpoint,
    Report { checkpoint: u64, digest: Digest },
    Adopt { checkpoint: u64, digest: Digest },
    Tick,
    Reconfigure(Box<Configuration>),
    Upgrade(u32),
}

impl From<GroupCommand> for command::GroupCommand {
    fn from(command: GroupCommand) -> Self {
        use GroupCommand::*;
        match command {
            Register { replaces, alone } => Self::Register { replaces, alone, allowance: u32::MAX },
            NodeLost { node, incarnation } => Self::NodeLost { node, incarnation },
            Reconfigure(configuration) => Self::Reconfigure(configuration),
            // The digests of version 1 were of the machine's layout in memory, so none can be compared any more.
            // No release proposed an upgrade in version 1. Like any entry, these still bring the time.
            Checkpoint | Report { .. } | Adopt { .. } | Upgrade(_) | Tick => Self::Tick,
        }
    }
}

/// Defines enums of version 1, each with its conversion to the present enum that has the same variants and fields.
macro_rules! converted {
    ($(enum $name:ident {$(
        $variant:ident $(($inner:ty))? $({ $($field:ident: $type:ty),* })?,
    )*})*) => {$(
        #[derive(Archive, Serialize, Deserialize)]
        enum $name {$(
            $variant $(($inner))? $({ $($field: $type),* })?,
        )*}

        impl From<$name> for command::$name {
            fn from(command: $name) -> Self {
                match command {$(
                    $name::$variant $((crate::kinds::kinds!(@name inner $inner)))? $({ $($field),* })? => {
                        Self::$variant $((<$inner>::into(inner)))? $({ $($field),* })?
                    }
                )*}
            }
        }

        impl From<Box<$name>> for Box<command::$name> {
            fn from(command: Box<$name>) -> Self {
                Box::new((*command).into())
            }
        }
    )*};
}

converted! {
    enum Command {
        Group(GroupCommand),
        Metadata(Box<MetadataCommand>),
        Host(HostCommand),
        Channel(ChannelCommand),
    }

    enum HostCommand {
        Credit { channel: ChannelId, consumer: ConsumerId, bytes: u32 },
        CloseConnection(ConnectionId),
        Define(Box<Definition>),
        Promote(QueueId),
    }

    enum Definition {
        Policy { kind: PolicyKind, name: Name, policy: Option<Policy> },
        Exchange { name: Name, definition: ExchangeDefinition, has_plugin: bool },
        Queue { name: Name, definition: QueueDefinition },
        Binding(Binding),
    }

    enum ChannelCommand {
        DeclareExchange { name: Name, definition: ExchangeDefinition, has_plugin: bool },
        CheckExchange(Name),
        DeleteExchange { name: Name, if_unused: bool },
        DeclareQueue { name: Name, definition: QueueDefinition, generated: bool, queues_max: Option<u64> },
        CheckQueue(Name),
        DeleteQueue { name: Name, if_unused: bool, if_empty: bool },
        Purge(Name),
        Bind(Box<Binding>),
        Unbind(Box<Binding>),
        Consume { queue: Name, epoch: Epoch, subscription: Box<Subscription> },
        Cancel(ConsumerId),
        Get { queue: Name, epoch: Epoch, no_ack: bool },
        Barrier,
        Claim(Name),
        Settle(Settlement),
        Restore { queue: QueueId, epoch: Epoch, subscription: Box<Subscription> },
        Prefetch(Prefetch),
        ReplyAddress(Option<Name>),
        Confirm,
        Close,
        Nack,
        Refuse { fault: Fault, publishing: bool },
        Feed(Box<FeedCommand>),
        Withdraw(Box<Withdrawal>),
        Allow { consumer: ConsumerId, through: u64 },
        Drain(ConsumerId),
    }

    enum FeedCommand {
        Attach(Attachment),
        Acknowledge(u64),
        Flow(bool),
        Count,
        Release,
        Resume { feed_id: FeedId, acknowledged: u64 },
        ResumeCopy { feed_id: FeedId, acknowledged: u64, copy: CopyDefinition },
        Remove(Vec<Serial>),
    }

    enum MetadataCommand {
        Found { cluster: Uuid, user: Name, password: PasswordHash, founders: Members },
        VirtualHost { name: Name, settings: Option<HostSettings> },
        User { name: Name, account: Option<Account> },
        Grant { user: Name, virtual_host: Name, grant: Option<Grant> },
        TopicGrant { user: Name, virtual_host: Name, exchange: Name, grant: Option<TopicGrant> },
        Limit { limit: Limit, value: Option<u64> },
        Parameter { key: ParameterKey, setting: Option<Setting> },
        ClusterName(Option<String>),
        Withdraw { key: ParameterKey, revision: u64 },
        Placements(PlacementCommand),
    }

    enum PlacementCommand {
        Admit { node: NodeId, profile: Profile, replaces: Option<NodeId> },
        Describe { node: NodeId, profile: Profile },
        Absence { node: NodeId, is_absent: bool },
        Remove(NodeId),
        AddReplica { group: GroupId, node: NodeId },
        RemoveReplica { group: GroupId, node: NodeId },
        Rebalance,
        Settled { group: GroupId, revision: u64 },
    }
}
