//! Acts on the cluster metadata: founds the cluster, starts and removes Raft groups, and saves the list of members.

use super::{Child, Order};
use crate::auth::GUEST;
use crate::cluster::membership;
use crate::runtime::Address;
use crate::shared::context::Context;
use crate::shared::credentials::{salted_sha256, slow_hash};
use crate::shared::replica::Batch;
use lockstep_protocol::log::{Configuration, Members, MetadataCommand, Standing};
use lockstep_protocol::machine::{Metadata, Placement};
use lockstep_protocol::{GroupId, NodeId};
use lockstep_storage::{DataDir, Error, Identity, Tail};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::{Instant, timeout};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A copy that fails may have filled the disk, which the other virtual hosts need.
const COPY_RETRY_INTERVAL: Duration = Duration::from_secs(30);

const RECOVERED: &str = "its virtual host has been recovered from one replica; connect again";

/// What every node proposes while the cluster metadata is empty.
pub(super) fn founding(context: &Context) -> Batch {
    let (user, password) = match &context.settings.administrator {
        Some((user, password)) => (user.as_str(), slow_hash(context.platform.random(), &password.0)),
        // The default password is no secret, so a slow hash would only delay the start.
        None => (GUEST, salted_sha256(context.platform.random(), GUEST.as_bytes())),
    };
    let (cluster, founders) = (context.platform.uuid(), Members::clone(&context.members()));
    Batch::of(MetadataCommand::Found { cluster, user: user.into(), password, founders })
}

/// The first voters of a Raft group, if this node is one of them and has promised nothing in it yet.
pub(super) fn founders(context: &Context, identity: &Identity, group: GroupId) -> Option<Configuration> {
    match (group, identity.founders.len() as u64) {
        (GroupId::METADATA, 0) => None,
        (GroupId::METADATA, 1) => Some(Configuration::of([context.id])),
        (GroupId::METADATA, count) => Some(Configuration::of((1..=count).map(NodeId))),
        _ => context
            .read_metadata(|it| it.placements.groups.get(&group)?.founders_for(context.id).cloned())?
            .map(Configuration::of),
    }
}

/// Whether the group has had other voters since this log of a lone one, which is then an old copy that no peer has noticed.
pub(super) fn has_outgrown(context: &Context, group: GroupId, tail: &Tail) -> bool {
    let Some((_, own)) = tail.configurations.last().filter(|(_, it)| it.is_only(context.id)) else { return false };
    let is_later = |it: &Placement| !it.is_moving && it.revision > own.revision && it.settled != own.voters;
    context.read_metadata(|it| it.placements.groups.get(&group).is_some_and(is_later)) == Some(true)
}

pub(super) async fn follow(context: Arc<Context>, supervisor: Address<Order>) {
    // The Raft groups that are known to exist need not wait for the metadata group's election.
    // A group of one does wait: its directory may be an old copy, and it would commit entries that its peers lack.
    let Identity { groups, unshared, forgotten, .. } = context.on_disk(DataDir::identity).await;
    let (mut running, mut has_forgotten) = (&groups - &unshared, !forgotten.is_empty());
    running.remove(&GroupId::METADATA);
    running.iter().for_each(|group| supervisor.send(Order::Start(Child::Group(*group))));
    let (mut is_done, mut next_copy) = (false, Instant::now());
    let mut known: Option<Arc<Metadata>> = None;
    loop {
        let is_new = |metadata: &Arc<Metadata>| known.as_ref().is_none_or(|known| !Arc::ptr_eq(known, metadata));
        let changed = context.directory.wait(|directory| directory.metadata.clone().filter(is_new));
        if let Ok(metadata) = timeout(RETRY_INTERVAL, changed).await {
            (known, is_done) = (Some(metadata), false);
        }
        let Some(metadata) = &known else { continue };
        if !is_done {
            let done = carry_out(&context, metadata, &mut running, &supervisor, &mut next_copy).await;
            is_done = done.inspect_err(|error| tracing::warn!("{error}")).unwrap_or(false);
        }
        if let Err(error) = note_recovery(&context, metadata, &mut has_forgotten).await {
            tracing::warn!("{error}");
        }
    }
}

/// Once the metadata has caught up after a lost directory, narrows the loss to the Raft groups that are still behind.
async fn note_recovery(context: &Arc<Context>, metadata: &Metadata, has_forgotten: &mut bool) -> Result<(), Error> {
    let is_serving = |group| context.replica(group).is_some_and(|replica| replica.is_serving());
    let is_lost = context.history_lost.load(Ordering::SeqCst);
    if !is_lost && !*has_forgotten || !is_serving(GroupId::METADATA) {
        return Ok(());
    }
    let held = metadata.placements.groups.iter().filter(|(_, placement)| placement.holders.contains(&context.id));
    let behind = BTreeSet::from_iter(held.map(|(group, _)| *group).filter(|group| !is_serving(*group)));
    let narrow = move |data_dir: &DataDir| {
        data_dir.update_identity(|identity| match std::mem::take(&mut identity.history_lost) {
            true => identity.forgotten = behind,
            false => identity.forgotten.retain(|group| behind.contains(group)),
        })?;
        Ok::<_, Error>(!data_dir.identity().forgotten.is_empty())
    };
    *has_forgotten = context.on_disk(narrow).await?;
    context.history_lost.fetch_and(!is_lost, Ordering::SeqCst);
    Ok(())
}

/// Starts and removes replicas as the metadata says. Returns whether that is all done.
async fn carry_out(
    context: &Arc<Context>,
    metadata: &Metadata,
    running: &mut BTreeSet<GroupId>,
    supervisor: &Address<Order>,
    next_copy: &mut Instant,
) -> Result<bool, Error> {
    let placements = &metadata.placements.groups;
    let held = || placements.iter().filter(|(_, placement)| placement.holders.contains(&context.id));
    note_set_aside(context, metadata).await?;
    stop_superseded(context, metadata, running, supervisor).await;
    let Identity { history_lost, forgotten, .. } = context.on_disk(DataDir::identity).await;
    // This node may have shared the group in the time that it has forgotten, so its own state cannot be the last word.
    let may_be_behind = |group| (history_lost || forgotten.contains(&group)) && placements[&group].holders.len() > 1;
    let is_shared = metadata.placements.members.all.len() > 1;
    let alone = held().filter(|(_, it)| is_shared && it.settled.iter().eq([&context.id])).map(|(group, _)| *group);
    let unshared = alone.filter(|group| !may_be_behind(*group)).collect();
    let noted = context.on_disk(|data_dir| data_dir.update_identity(|identity| identity.unshared = unshared)).await;
    let mut is_complete = true;
    for (&group, placement) in held().filter(|(group, _)| **group != GroupId::METADATA) {
        if running.contains(&group) || may_be_behind(group) && noted.is_err() {
            continue;
        }
        if let Some(earlier) = metadata.predecessors.get(&group)
            && placement.founders_for(context.id).is_some()
            && !may_be_behind(group)
            && !recover(context, earlier.clone(), group, next_copy).await
        {
            is_complete = false;
            continue;
        }
        running.insert(group);
        context.on_disk(move |data_dir| data_dir.expect_group(group)).await;
        supervisor.send(Order::Start(Child::Group(group)));
    }
    let why_gone = |group: GroupId| match placements.get(&group) {
        _ if group == GroupId::METADATA || group > metadata.last_group() => None,
        None if metadata.predecessors.values().flatten().any(|old| *old == group) => None,
        None => Some("its virtual host is deleted"),
        // The replica's own log may already show that it is wanted again.
        Some(it) if context.replica(group).is_some_and(|own| own.status().configuration.revision > it.revision) => None,
        Some(it) => (!it.holders.contains(&context.id)).then_some(super::MOVED),
    };
    let gone = Vec::from_iter(running.iter().filter_map(|group| Some((*group, why_gone(*group)?))));
    for (group, reason) in gone {
        context.replica(group).iter().for_each(|replica| replica.dismiss_clients(reason));
        supervisor.send(Order::Stop(Child::Group(group)));
        running.remove(&group);
    }
    let is_leaving =
        metadata.placements.members.all.get(&context.id).is_some_and(|own| own.standing == Standing::Leaving);
    if is_leaving && running.is_empty() && !context.is_drained() {
        // Drain while the peer connections last, since relayed clients are told why through them.
        membership::set_drained(context, true).await;
    }
    let adopted = membership::adopt(context, metadata.cluster, metadata.placements.members.clone()).await;
    for group in context.on_disk(DataDir::groups).await? {
        if !running.contains(&group) && why_gone(group).is_some() {
            supervisor.send(Order::Stop(Child::Group(group)));
            if placements.contains_key(&group) && !is_still_unwanted(context, group).await {
                return Ok(false);
            }
            context.on_disk(move |data_dir| data_dir.remove_group(group)).await?;
        }
    }
    adopted.and(noted).map(|()| is_complete)
}

/// Saves the entries that are newly set aside, and restarts their replicas, which read that list as they open.
async fn note_set_aside(context: &Arc<Context>, metadata: &Metadata) -> Result<(), Error> {
    if metadata.set_aside.is_empty() {
        return Ok(());
    }
    let new = &metadata.set_aside - &context.on_disk(DataDir::identity).await.set_aside;
    let groups = BTreeSet::from_iter(new.iter().map(|(group, _)| *group));
    context.on_disk(|data_dir| data_dir.update_identity(|identity| identity.set_aside.extend(new))).await?;
    groups.into_iter().filter_map(|group| context.replica(group)).for_each(|it| it.restart("an entry is set aside"));
    Ok(())
}

/// Stops the replicas of the virtual hosts that are being recovered. Their files stay, in case that recovery fails.
async fn stop_superseded(
    context: &Arc<Context>,
    metadata: &Metadata,
    running: &mut BTreeSet<GroupId>,
    supervisor: &Address<Order>,
) {
    let mut superseded = Vec::from_iter(metadata.predecessors.values().flatten().copied());
    for old in &superseded {
        running.remove(old);
        context.replica(*old).iter().for_each(|replica| replica.dismiss_clients(RECOVERED));
        supervisor.send(Order::Stop(Child::Group(*old)));
    }
    if !superseded.is_empty() || context.directory.read(|directory| !directory.superseded.is_empty()) {
        let kept = context.on_disk(move |data_dir| superseded.extract_if(.., |old| data_dir.has_log(*old)).collect());
        let kept = kept.await;
        context.directory.update(|directory| directory.superseded = kept);
    }
}

/// Founds `group` from this node's replica of an earlier one, and returns whether that is done.
async fn recover(context: &Arc<Context>, earlier: Vec<GroupId>, group: GroupId, next_copy: &mut Instant) -> bool {
    if Instant::now() < *next_copy {
        return false;
    }
    let result = context.on_disk(move |data_dir| data_dir.recover_group(&earlier, group)).await;
    if let Err(error) = &result {
        tracing::error!("cannot recover group {group} yet: {error}{}", context.host_note(group));
        *next_copy = Instant::now() + COPY_RETRY_INTERVAL;
    }
    result.is_ok()
}

/// Checks with fresh metadata, since the replica may be a voter again by now. Once it is stopped, it cannot become one.
async fn is_still_unwanted(context: &Arc<Context>, group: GroupId) -> bool {
    let is_held =
        |metadata: &Metadata| metadata.placements.groups.get(&group).is_some_and(|it| it.holders.contains(&context.id));
    timeout(RETRY_INTERVAL, context.register(&[])).await.is_ok() && context.read_metadata(is_held) == Some(false)
}
