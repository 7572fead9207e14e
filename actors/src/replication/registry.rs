//! Acting on what the registry says: founding the cluster, starting its groups and remembering which cluster this is.

use super::{Batch, Child};
use crate::context::Context;
use crate::runtime::Address;
use lockstep_protocol::GroupId;
use lockstep_protocol::log::{Account, RegistryCommand};
use lockstep_protocol::machine::Registry;
use lockstep_storage::{DataDir, Identity};
use std::sync::{Arc, atomic::Ordering};
use std::time::Duration;
use tokio::time::timeout;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What every node proposes to a registry that is empty.
pub(super) fn founding(context: &Context) -> Batch {
    let password = crate::auth::hash_password(&*context.platform, b"guest");
    Batch::of(RegistryCommand::Found {
        cluster: context.platform.uuid(),
        user: "guest".into(),
        account: Account { password, loopback_only: true },
        virtual_host: "/".into(),
    })
}

pub(super) async fn follow(context: Arc<Context>, supervisor: Address<Child>) {
    // The groups that are known to exist need not wait for the registry's election.
    let mut identity = context.on_disk(DataDir::identity).await;
    identity.groups.iter().for_each(|group| supervisor.send(Child::Group(*group)));
    let mut known: Option<Arc<Registry>> = None;
    loop {
        let is_news = |registry: &Arc<Registry>| known.as_ref().is_none_or(|known| !Arc::ptr_eq(known, registry));
        let news = context.directory.wait(|directory| directory.registry.clone().filter(is_news));
        if let Ok(registry) = timeout(RETRY_INTERVAL, news).await {
            registry.virtual_hosts.values().for_each(|group| supervisor.send(Child::Group(*group)));
            known = Some(registry);
        }
        let Some(registry) = &known else { continue };
        let cluster = registry.cluster;
        if identity.cluster != cluster && update(&context, move |identity| identity.cluster = cluster).await {
            identity.cluster = cluster;
        }
        let mut groups = registry.virtual_hosts.values().chain([&GroupId::REGISTRY]);
        if context.history_lost.load(Ordering::SeqCst)
            && groups.all(|group| context.replica(*group).is_some_and(|replica| replica.is_serving()))
            && update(&context, |identity| identity.history_lost = false).await
        {
            context.history_lost.store(false, Ordering::SeqCst);
        }
    }
}

async fn update(context: &Arc<Context>, change: impl FnOnce(&mut Identity) + Send + 'static) -> bool {
    let result = context.on_disk(|data_dir| data_dir.update_identity(change)).await;
    result.inspect_err(|error| tracing::warn!("{error}")).is_ok()
}
