//! How a node with an empty directory becomes a member.

use crate::context::Context;
use crate::peers;
use crate::replication::Batch;
use lockstep_protocol::limits::MEMBERS_MAX;
use lockstep_protocol::log::{LayoutCommand, Profile, RegistryCommand};
use lockstep_protocol::{GroupId, NodeId};
use lockstep_storage::DataDir;
use std::collections::{BTreeMap, BTreeSet};
use std::{sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};

/// Long enough for a member that misses a node of this name to give up on one try, and make the next.
const CALLERS_TIME: Duration = Duration::from_secs(3);

const ADMISSION_TIMEOUT: Duration = Duration::from_secs(2);
const NO_MAJORITY: &str = "it cannot reach a majority of its cluster";
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Resolves once this node is a member, which all but a new one are at once.
pub(crate) async fn enrol(context: &Arc<Context>) {
    if context.settings.cluster.is_none() {
        return;
    }
    let identity = context.on_disk(DataDir::identity).await;
    let would_found_alone = identity.groups.is_empty() && identity.founders.len() == 1;
    // The first node of a cluster has nobody to join, but it must not found a second one after losing its disk.
    if would_found_alone && timeout(CALLERS_TIME, context.peers.missed_by_some()).await.is_ok() {
        tracing::warn!("a cluster is looking for a member of this name, so this node joins it instead of founding one");
        let forget = |data_dir: &DataDir| data_dir.update_identity(|it| (it.founders, it.members) = Default::default());
        while let Err(error) = context.on_disk(forget).await {
            tracing::warn!("{error}");
            sleep(RETRY_DELAY).await;
        }
        context.members.update(|members| *members = Arc::default());
    }
    let mut complaints = BTreeMap::new();
    while context.members().all.is_empty() {
        for contact in context.settings.contacts().cloned().chain(context.peers.missed_by()) {
            match peers::apply(context, &contact).await.map_err(|error| error.to_string()) {
                Ok(()) => {
                    let address = context.settings.own_address().unwrap_or_default();
                    return tracing::info!(
                        "admitted through {contact}; it catches up once the members reach it at {address}"
                    );
                }
                Err(cause) if complaints.get(&contact) == Some(&cause) => {}
                Err(cause) => {
                    tracing::warn!("cannot join through {contact} yet: {cause}");
                    complaints.insert(contact, cause);
                }
            }
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Makes it a member, or says why not.
pub(crate) async fn consider_applicant(context: &Arc<Context>, node: NodeId, profile: Profile) -> Result<(), String> {
    let (members, name) = (context.members(), profile.name.clone());
    if members.all.contains_key(&node) || profile.machine_version < members.machine_version {
        // The answer shows it that it is a member, or too old to be one.
        return Ok(());
    }
    let replaces = members.named(&name);
    if replaces.is_some_and(|old| old == context.id || context.peers.reaches(old)) {
        return Err(format!("a member named '{name}' is running; choose another --node"));
    }
    let is_there = |(id, _): &(&NodeId, _)| **id == context.id || context.peers.reaches(**id);
    if let Some((id, _)) = members.all.iter().filter(is_there).find(|(_, it)| it.profile.address == profile.address) {
        return Err(format!(
            "node '{}' is at {} already; give this one its own address",
            members.label(*id),
            profile.address
        ));
    }
    let registry = timeout(ADMISSION_TIMEOUT, context.registry()).await.map_err(|_| NO_MAJORITY)?;
    let needs = |old, voters: &BTreeSet<_>| voters.contains(&old) && voters.len() <= 2;
    if let Some((group, _)) =
        registry.layout.placements.iter().find(|(_, it)| replaces.is_some_and(|old| needs(old, &it.settled)))
    {
        let whose = registry.name_of(*group).map_or("the cluster".into(), |name| format!("vhost '{name}'"));
        return Err(format!(
            "{whose} has no majority without the old '{name}'; start that with its own directory, or see `lockstep recover`"
        ));
    }
    let admit = async {
        let command = LayoutCommand::Admit { node, profile, replaces };
        context.commit(GroupId::REGISTRY, || Batch::of(RegistryCommand::Layout(command.clone()))).await;
        context.registry().await
    };
    let registry = timeout(ADMISSION_TIMEOUT, admit).await.map_err(|_| NO_MAJORITY)?;
    let members = &registry.layout.members;
    if !members.all.contains_key(&node) {
        return Err(match members.all.len() {
            MEMBERS_MAX.. => format!("a cluster has at most {MEMBERS_MAX} members"),
            _ => "the members changed meanwhile".into(),
        });
    }
    match replaces {
        Some(_) => tracing::warn!("node {name} has come back with an empty directory, and takes the old one's place"),
        None => tracing::info!("node {name} is joining"),
    }
    super::adopt(context, registry.cluster, members.clone()).await.map_err(|error| error.to_string())
}
