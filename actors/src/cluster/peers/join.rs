//! How a node with an empty directory becomes a member.

use super::founding;
use crate::shared::context::Context;
use lockstep_storage::DataDir;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::sleep;

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Resolves once this node is a member, which all but a new one are at once.
pub(crate) async fn become_member(context: &Arc<Context>) {
    if context.settings.cluster.is_none() {
        return;
    }
    let identity = context.on_disk(DataDir::identity).await;
    let would_found_alone = identity.groups.is_empty() && identity.founders.len() == 1;
    // The first node of a cluster has nobody to join, but it must not found a second one after losing its disk.
    if would_found_alone && founding::is_missed(context).await {
        tracing::warn!("a cluster is looking for a member of this name, so this node joins it instead of founding one");
        let forget = |data_dir: &DataDir| data_dir.update_identity(|it| (it.founders, it.members) = Default::default());
        while let Err(error) = context.on_disk(forget).await {
            tracing::warn!("{error}");
            sleep(RETRY_DELAY).await;
        }
        context.members.update(|members| *members = Arc::default());
    }
    // Its list may lack members that joined later, and those call for it.
    if context.members().all.is_empty() && context.settings.is_first_contact() && !would_found_alone {
        founding::is_missed(context).await;
    }
    let (mut complaints, mut last_unsure) = (BTreeMap::new(), Vec::new());
    while context.members().all.is_empty() {
        if context.settings.is_first_contact() && context.peers.missed_by().is_empty() && !would_found_alone {
            let unsure = founding::unsure_contacts(context).await;
            if unsure.is_empty() && context.settings.contacts().next().is_some() {
                match founding::found_alone(context).await {
                    Ok(()) => return,
                    Err(error) => tracing::warn!("{error}"),
                }
            } else if unsure != last_unsure {
                founding::say_awaited(&unsure);
                last_unsure = unsure;
            }
        }
        for contact in context.settings.contacts().cloned().chain(context.peers.missed_by()) {
            match super::dial::apply(context, &contact).await.map_err(|error| error.to_string()) {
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
