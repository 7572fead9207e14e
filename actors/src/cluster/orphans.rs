//! Promotes each mirror copy whose runtime parameter has been deleted.
//!
//! The parameter is in the metadata group's log and the copy in a virtual host's, so every node watches for them.

use crate::shared::context::{Context, Directory};
use crate::shared::replica::Batch;
use lockstep_protocol::log::{HostCommand, ParameterKey};
use lockstep_protocol::machine::{Machine, Metadata};
use lockstep_protocol::{GroupId, Name, QueueId};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// Each change is followed by two checks, since a node that has yet to hear of a deletion may make the copy after it.
const CHECK_DELAYS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(3)];

/// A virtual host without a majority must not hold up the others.
const PROMOTION_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn watch(context: Arc<Context>) {
    let mut seen = None;
    loop {
        let fingerprint = |directory: &Directory| {
            let serving = directory.replicas.values().filter(|replica| replica.is_serving());
            let parameters = directory.metadata.as_ref()?.parameters.values().map(|(_, revision)| *revision);
            Some(Vec::from_iter(serving.map(|replica| replica.incarnation.0).chain(parameters)))
        };
        let changed = |directory: &Directory| fingerprint(directory).filter(|it| Some(it) != seen.as_ref());
        seen = Some(context.directory.wait(changed).await);
        for delay in CHECK_DELAYS {
            sleep(delay).await;
            if !promote_orphans(&context).await {
                seen = None;
            }
        }
    }
}

/// Promotes the mirror copies that have no parameter. Returns whether all have been promoted.
pub(crate) async fn promote_orphans(context: &Arc<Context>) -> bool {
    let mut is_done = true;
    for replica in context.replicas().into_iter().filter(|replica| replica.is_serving()) {
        let list =
            |machine: &Machine| Some(Vec::from_iter(machine.host()?.copies().map(|(owner, id)| (owner.clone(), id))));
        let copies = replica.inspect_committed(list).await.flatten().unwrap_or_default();
        let orphans = async || orphans(&*context.metadata().await, replica.group, &copies);
        if !copies.is_empty() && !orphans().await.is_empty() {
            let promote = async {
                // Catch up first, since the parameter may only be new.
                context.register(&[]).await;
                let orphans = orphans().await;
                let promotions = || Batch::of_all(orphans.iter().copied().map(HostCommand::Promote));
                crate::cluster::forward::commit(context, replica.group, promotions).await;
            };
            is_done &= timeout(PROMOTION_TIMEOUT, promote).await.is_ok();
        }
    }
    is_done
}

fn orphans(metadata: &Metadata, group: GroupId, copies: &[((Name, Name), QueueId)]) -> Vec<QueueId> {
    let Some(virtual_host) = metadata.name_of(group) else { return Vec::new() };
    let is_owned = |(component, name)| {
        metadata.parameters.contains_key(&ParameterKey::OfHost { virtual_host: virtual_host.clone(), component, name })
    };
    copies.iter().filter(|(owner, _)| !is_owned(owner.clone())).map(|(_, id)| *id).collect()
}
