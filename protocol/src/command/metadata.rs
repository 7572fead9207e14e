//! The commands of the metadata group: users, their rights, virtual hosts and parameters.

use super::{Members, Pattern, PlacementCommand, QueueDefinition};
use crate::kinds::kinds;
use crate::{GroupId, Name, NodeId};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeSet;
use uuid::Uuid;

kinds! {
    /// Each command sets something, or with `None` removes it, so it is idempotent.
    /// A command about a user or a virtual host that does not exist does nothing.
    #[derive(Clone, Debug, PartialEq)]
    pub enum MetadataCommand {
        /// Gives a new cluster its id, the virtual host `/` and an administrator. Only the first one counts.
        Found { cluster: Uuid, user: Name, password: PasswordHash, founders: Members } = 1,
        /// Adds no virtual host if the cluster has as many as it may. An existing one keeps its limits.
        VirtualHost { name: Name, settings: Option<HostSettings> } = 2,
        /// An existing user keeps its grants and limits.
        User { name: Name, account: Option<Account> } = 3,
        Grant { user: Name, virtual_host: Name, grant: Option<Grant> } = 4,
        TopicGrant { user: Name, virtual_host: Name, exchange: Name, grant: Option<TopicGrant> } = 5,
        Limit { limit: Limit, value: Option<u64> } = 6,
        Parameter { key: ParameterKey, setting: Option<Setting> } = 7,
        ClusterName(Option<String>) = 8,
        /// Removes a parameter, unless it has been set anew.
        Withdraw { key: ParameterKey, revision: u64 } = 9,
        Placements(PlacementCommand) = 10,
        /// A pause may come just before the parameter is set, so that nothing acts on the parameter in between.
        Pause { key: ParameterKey, is_paused: bool } = 11,
        /// The plugins that a member runs, of those whose hooks can refuse a client.
        Plugins { node: NodeId, names: BTreeSet<String> } = 12,
        WaivePlugin { name: String, is_waived: bool } = 13,
        /// Switches a virtual host's firehose on or off.
        Trace { virtual_host: Name, is_on: bool } = 14,
        /// Gives a virtual host a new Raft group, which this node founds alone with what it has of the old one.
        Recover { group: GroupId, node: NodeId } = 15,
        /// Has every replica of a virtual host pass over an entry that it cannot apply.
        SetAside { group: GroupId, index: u64 } = 16,
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct HostSettings {
    pub description: String,
    pub tags: Vec<String>,
    /// Whether a durable queue that is declared without a type is a `quorum` one.
    pub defaults_to_quorum: bool,
    pub is_protected_from_deletion: bool,
    /// A new number of replicas. It goes to the placement, and is not kept here.
    pub replicas: Option<u8>,
}

impl HostSettings {
    /// Sets a queue's type to the default, if it has none and RabbitMQ could make it a quorum queue.
    pub fn complete(&self, mut queue: QueueDefinition) -> QueueDefinition {
        let could_be_quorum = queue.durable && !queue.exclusive && !queue.auto_delete;
        if self.defaults_to_quorum && could_be_quorum && queue.arguments.get("x-queue-type").is_none() {
            queue.arguments = queue.arguments.with_string("x-queue-type", "quorum");
        }
        queue
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Account {
    /// Absent for a user who logs in only by certificate or through a plugin.
    pub password: Option<PasswordHash>,
    pub tags: Vec<String>,
}

#[derive(Archive, Serialize, Deserialize, Clone, PartialEq)]
pub struct PasswordHash {
    pub algorithm: HashAlgorithm,
    pub bytes: Vec<u8>,
}

/// The first three are RabbitMQ's: four bytes of salt, and then the hash of the salt followed by the password.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum HashAlgorithm {
    Sha256,
    Sha512,
    Md5,
    /// A PHC string.
    Argon2,
}

impl std::fmt::Debug for PasswordHash {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(hidden)")
    }
}

/// The names of the queues and exchanges that a user may use in a virtual host. An empty pattern allows none.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Grant {
    pub configure: Pattern,
    pub write: Pattern,
    pub read: Pattern,
}

/// Patterns for the routing keys that a user may use with one exchange. `{username}` and `{vhost}` are filled in.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct TopicGrant {
    pub write: String,
    pub read: String,
    /// The write and read patterns, filled in.
    pub keys: [Pattern; 2],
}

/// Something of which a user or a virtual host may have only so many.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub struct Limit {
    pub holder: Holder,
    pub counted: Counted,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub enum Holder {
    User(Name),
    VirtualHost(Name),
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub enum Counted {
    Connections,
    Channels,
    /// Only for a virtual host, since a queue has no owner.
    Queues,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub enum ParameterKey {
    Global(Name),
    OfHost { virtual_host: Name, component: Name, name: Name },
}

/// A runtime parameter's value.
#[derive(Archive, Serialize, Deserialize, Clone, PartialEq)]
pub struct Setting {
    pub json: String,
    /// The user whose rights apply to whatever acts on the parameter. Absent if the node was started with it.
    pub author: Option<Name>,
}

/// A setting may hold a password.
impl std::fmt::Debug for Setting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(hidden)")
    }
}
