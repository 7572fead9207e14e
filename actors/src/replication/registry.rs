//! Acting on what the registry says: founding the cluster, starting and removing its groups, and remembering which cluster this is.

use super::{Batch, Child, Order};
use crate::auth::{GUEST, salted_sha256, slow_hash};
use crate::context::Context;
use crate::runtime::Address;
use lockstep_protocol::GroupId;
use lockstep_protocol::log::RegistryCommand;
use lockstep_protocol::machine::Registry;
use lockstep_storage::{DataDir, Error, Identity};
use std::collections::BTreeSet;
use std::sync::{Arc, atomic::Ordering};
use std::time::Duration;
use tokio::time::timeout;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What every node proposes to a registry that is empty.
pub(super) fn founding(context: &Context) -> Batch {
    let (user, password) = match &context.settings.administrator {
        Some((user, password)) => (user.as_str(), slow_hash(context.platform.random(), &password.0)),
        // There is nothing to hide, and so no reason to start more slowly.
        None => (GUEST, salted_sha256(context.platform.random(), GUEST.as_bytes())),
    };
    Batch::of(RegistryCommand::Found { cluster: context.platform.uuid(), user: user.into(), password })
}

pub(super) async fn follow(context: Arc<Context>, supervisor: Address<Order>) {
    // The groups that are known to exist need not wait for the registry's election.
    let mut identity = context.on_disk(DataDir::identity).await;
    let start = |group| supervisor.send(Order::Start(Child::Group(group)));
    identity.groups.iter().copied().for_each(start);
    let mut is_swept = false;
    let mut known: Option<Arc<Registry>> = None;
    loop {
        let is_news = |registry: &Arc<Registry>| known.as_ref().is_none_or(|known| !Arc::ptr_eq(known, registry));
        let news = context.directory.wait(|directory| directory.registry.clone().filter(is_news));
        if let Ok(registry) = timeout(RETRY_INTERVAL, news).await {
            registry.groups().for_each(start);
            let before = known.iter().flat_map(|known| known.groups());
            deleted(&registry, before).into_iter().for_each(|group| supervisor.send(Order::Stop(group)));
            (known, is_swept) = (Some(registry), false);
        }
        let Some(registry) = &known else { continue };
        if !is_swept {
            let swept = remove_deleted(&context, registry, &supervisor).await;
            is_swept = swept.inspect_err(|error| tracing::warn!("{error}")).is_ok();
        }
        let cluster = registry.cluster;
        if identity.cluster != cluster && update(&context, move |identity| identity.cluster = cluster).await {
            identity.cluster = cluster;
        }
        let mut groups = registry.groups().chain([GroupId::REGISTRY]);
        if context.history_lost.load(Ordering::SeqCst)
            && groups.all(|group| context.replica(group).is_some_and(|replica| replica.is_serving()))
            && update(&context, |identity| identity.history_lost = false).await
        {
            context.history_lost.store(false, Ordering::SeqCst);
        }
    }
}

fn deleted(registry: &Registry, groups: impl Iterator<Item = GroupId>) -> Vec<GroupId> {
    let live: BTreeSet<_> = registry.groups().chain([GroupId::REGISTRY]).collect();
    groups.filter(|group| *group <= registry.last_group() && !live.contains(group)).collect()
}

async fn remove_deleted(context: &Arc<Context>, registry: &Registry, supervisor: &Address<Order>) -> Result<(), Error> {
    for group in deleted(registry, context.on_disk(DataDir::groups).await?.into_iter()) {
        supervisor.send(Order::Stop(group));
        context.on_disk(move |data_dir| data_dir.remove_group(group)).await?;
    }
    Ok(())
}

async fn update(context: &Arc<Context>, change: impl FnOnce(&mut Identity) + Send + 'static) -> bool {
    let result = context.on_disk(|data_dir| data_dir.update_identity(change)).await;
    result.inspect_err(|error| tracing::warn!("{error}")).is_ok()
}
