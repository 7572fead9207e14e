//! Records this node's profile and plugins in the cluster metadata and, as its leader, which members are silent
//! and which are to be replaced.

use super::membership;
use super::space::Space;
use crate::shared::context::Context;
use crate::shared::replica::Batch;
use lockstep_protocol::GroupId;
use lockstep_protocol::log::{MetadataCommand, PlacementCommand};
use lockstep_storage::DataDir;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const INTERVAL: Duration = Duration::from_secs(1);

/// After this many node timeouts, the moves that wait for a member are undone.
const ABSENCE_TIMEOUTS: u32 = 4;

pub(crate) async fn report_membership(context: Arc<Context>) {
    let (mut silent_since, mut lacks_room) = (BTreeMap::new(), BTreeSet::new());
    loop {
        let metadata = context.metadata().await;
        let (members, mut commands) = (&metadata.placements.members.all, Vec::new());
        let profile = membership::profile(&context.settings, &context.on_disk(DataDir::identity).await);
        if members.get(&context.id).is_some_and(|own| own.profile != profile) {
            commands.push(PlacementCommand::Describe { node: context.id, profile });
        }
        let replica = context.serving_replica(GroupId::METADATA).await;
        let is_silent = |node| replica.leads() && node != context.id && !context.peers.reaches(node);
        silent_since.retain(|node, _| members.contains_key(node) && is_silent(*node));
        lacks_room.retain(|node| silent_since.contains_key(node));
        for (&node, member) in members.iter().filter(|_| replica.leads()) {
            let silence = is_silent(node).then(|| silent_since.entry(node).or_insert_with(Instant::now).elapsed());
            let limit = ABSENCE_TIMEOUTS * context.settings.node_timeout;
            let is_absent = silence.is_some_and(|silence| member.is_absent || silence > limit);
            if is_absent != member.is_absent {
                commands.push(PlacementCommand::Absence { node, is_absent });
            }
            let is_overdue =
                silence.zip(context.settings.replace_after).is_some_and(|(silence, limit)| silence > limit);
            // The room is worked out from the metadata, which has to show one replacement before the next.
            let is_first = !commands.iter().any(|it| matches!(it, PlacementCommand::Replace(_)));
            if is_overdue
                && is_first
                && metadata.placements.replaceable(node).next().is_some()
                && let Some(space) = Space::survey(&context).await
            {
                let name = &member.profile.name;
                if space.fits_replacement(&metadata.placements, node) {
                    tracing::warn!("node {name} stays down; rebuilding its replicas on other nodes");
                    commands.push(PlacementCommand::Replace(node));
                } else if lacks_room.insert(node) {
                    tracing::warn!("node {name} stays down, and the other nodes lack the disk space for its replicas");
                }
            }
        }
        let mut commands = Vec::from_iter(commands.into_iter().map(MetadataCommand::Placements));
        let names = context.plugins.required.clone();
        let reported = metadata.plugins.by_node.get(&context.id).cloned().unwrap_or_default();
        if members.contains_key(&context.id) && reported != names {
            commands.push(MetadataCommand::Plugins { node: context.id, names });
        }
        if !commands.is_empty() {
            replica.commit(Batch::of_all(commands)).await;
        } else if context.settings.cluster.is_none() {
            return std::future::pending().await;
        }
        sleep(INTERVAL).await;
    }
}
