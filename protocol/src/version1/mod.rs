//! The reader of what Lockstep 0.1.0 stored: its type definitions, and their conversion. It has no behaviour.
//!
//! Version 1 archived whole enums and the machine's own structs, so the types here must keep their fields and variants
//! in this order. Those that are imported from elsewhere have not changed since.

mod commands;
mod host;
mod queue;

pub(crate) use commands::read_command;

use crate::archive::Decode;
use crate::checkpoint::{MetadataRecord, Placement, Record};
use crate::command::{Account, Configuration, Grant, HostSettings, Limit, Members, ParameterKey, Setting, TopicGrant};
use crate::{GroupId, Incarnation, LogTime, Name, NodeId, Position, Unreadable};
use host::VirtualHost;
use rkyv::{Archive, Deserialize};
use std::collections::BTreeMap;
use std::sync::Arc;
use uuid::Uuid;

/// A checkpoint of version 1.
#[derive(Archive, Deserialize)]
struct Machine {
    version: u32,
    position: Position,
    time: LogTime,
    configuration: Configuration,
    proposers: BTreeMap<NodeId, Proposer>,
    state: State,
}

#[derive(Archive, Deserialize)]
struct Proposer {
    incarnation: Incarnation,
    applied: u64,
}

#[derive(Archive, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a box would change the format")]
enum State {
    Metadata(Metadata),
    Host(Box<VirtualHost>),
}

#[derive(Archive, Deserialize)]
struct Metadata {
    cluster: Option<Uuid>,
    cluster_name: Option<String>,
    first_name: String,
    users: BTreeMap<Name, Arc<User>>,
    virtual_hosts: BTreeMap<Name, HostEntry>,
    limits: BTreeMap<Limit, u64>,
    parameters: BTreeMap<ParameterKey, (Setting, u64)>,
    placements: Placements,
    last_revision: u64,
    last_group: GroupId,
}

#[derive(Archive, Deserialize)]
struct User {
    account: Account,
    grants: BTreeMap<Name, Grant>,
    topic_grants: BTreeMap<(Name, Name), Arc<TopicGrant>>,
}

#[derive(Archive, Deserialize)]
struct HostEntry {
    group: GroupId,
    settings: HostSettings,
}

#[derive(Archive, Deserialize)]
struct Placements {
    members: Members,
    placements: BTreeMap<GroupId, Placement>,
}

/// Gives `out` records that restore the same state. They need not be those that the state would then be saved as.
pub(crate) fn read_checkpoint(bytes: Vec<u8>, mut out: impl FnMut(Record)) -> Result<(), Unreadable> {
    let Machine { version, position, time, configuration, proposers, state } = Machine::decode(&bytes)?;
    drop(bytes);
    out(Record::Group { is_metadata: matches!(state, State::Metadata(_)), version, position, time, configuration });
    for (node, Proposer { incarnation, applied }) in proposers {
        out(Record::Proposer { node, incarnation, applied, allowance: u32::MAX, deferred: [].into() });
    }
    match state {
        State::Metadata(metadata) => metadata.convert(&mut |record| out(Record::Metadata(record))),
        State::Host(host) => host.convert(&mut |record| out(Record::Host(record))),
    }
    Ok(())
}

impl Metadata {
    fn convert(self, out: &mut dyn FnMut(MetadataRecord)) {
        let Self { cluster: id, cluster_name: name, first_name, last_revision, last_group, .. } = self;
        out(MetadataRecord::Cluster { id, name, first_name, last_revision, last_group });
        out(MetadataRecord::Members(self.placements.members));
        for (group, placement) in self.placements.placements {
            out(MetadataRecord::Placement { group, placement });
        }
        for (name, HostEntry { group, settings }) in self.virtual_hosts {
            out(MetadataRecord::VirtualHost { name, group, settings });
        }
        for (name, user) in self.users {
            out(MetadataRecord::User { name: name.clone(), account: user.account.clone() });
            for (virtual_host, grant) in user.grants.clone() {
                out(MetadataRecord::Grant { user: name.clone(), virtual_host, grant });
            }
            for ((virtual_host, exchange), grant) in user.topic_grants.clone() {
                let grant = Arc::unwrap_or_clone(grant);
                out(MetadataRecord::TopicGrant { user: name.clone(), virtual_host, exchange, grant });
            }
        }
        for (limit, value) in self.limits {
            out(MetadataRecord::Limit { limit, value });
        }
        for (key, (setting, revision)) in self.parameters {
            out(MetadataRecord::Parameter { key, setting, revision });
        }
    }
}
