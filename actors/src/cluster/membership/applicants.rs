//! Decides whether a node that asks to join may do so.

use crate::shared::context::Context;
use lockstep_protocol::NodeId;
use lockstep_protocol::limits::MEMBERS_MAX;
use lockstep_protocol::log::{MetadataCommand, PlacementCommand, Profile};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const ADMISSION_TIMEOUT: Duration = Duration::from_secs(2);
const NO_MAJORITY: &str =
    "it cannot reach a majority of its cluster; if those have lost their data, see `lockstep recover --help`";

/// Returns why an empty node that asks may not found a cluster, beyond what the hello says of the members.
pub(crate) fn answer_inquiry(context: &Context) -> Option<String> {
    if !context.peers.missed_by().is_empty() {
        return Some("which a standing cluster is calling for".into());
    }
    context.settings.is_first_contact().then(|| "which is first in its own --join too; give all the same list".into())
}

/// Makes the applicant a member, or says why not.
pub(crate) async fn consider_applicant(context: &Arc<Context>, node: NodeId, profile: Profile) -> Result<(), String> {
    let (members, name) = (context.members(), profile.name.clone());
    if members.all.contains_key(&node) || profile.machine_version < members.machine_version {
        // The answering hello shows the applicant that it is a member, or too old to be one.
        return Ok(());
    }
    if members.all.is_empty() {
        return Err("it is waiting to join too".into());
    }
    let replaces = members.named(&name);
    if replaces.is_some_and(|old| old == context.id || context.peers.reaches(old)) {
        return Err(format!("a member named '{name}' is running; choose another --node"));
    }
    let is_there = |(id, _): &(&NodeId, _)| **id == context.id || context.peers.reaches(**id);
    if let Some((id, _)) = members.all.iter().filter(is_there).find(|(_, it)| it.profile.address == profile.address) {
        let (other, address) = (members.label(*id), &profile.address);
        return Err(format!("node '{other}' is at {address} already; give this one its own address"));
    }
    let metadata = timeout(ADMISSION_TIMEOUT, context.metadata()).await.map_err(|_| NO_MAJORITY)?;
    let needs_old = |voters: &BTreeSet<_>| replaces.is_some_and(|old| voters.contains(&old)) && voters.len() <= 2;
    if let Some((group, _)) = metadata.placements.groups.iter().find(|(_, it)| needs_old(&it.settled)) {
        let whose = metadata.name_of(*group).map_or("the cluster".into(), |name| format!("vhost '{name}'"));
        return Err(format!(
            "{whose} has no majority without the old '{name}'; start that with its own directory, or see `lockstep recover`"
        ));
    }
    let admit = async {
        let command = PlacementCommand::Admit { node, profile, replaces };
        context.register(&[MetadataCommand::Placements(command)]).await;
        context.metadata().await
    };
    let metadata = timeout(ADMISSION_TIMEOUT, admit).await.map_err(|_| NO_MAJORITY)?;
    let members = &metadata.placements.members;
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
    super::adopt(context, metadata.cluster, members.clone()).await.map_err(|error| error.to_string())
}
