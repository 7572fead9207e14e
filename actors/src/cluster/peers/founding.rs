//! How a node with an empty directory becomes a member: by joining a cluster, or by founding one.
//!
//! It founds one only once every peer that it was told of holds nothing. Empty directories may belong to a cluster
//! whose other members are down, and would otherwise found a second one.

use super::dial::{dial, inquire};
use crate::shared::context::Context;
use lockstep_protocol::log::{Members, Profile};
use lockstep_protocol::peer::Purpose;
use lockstep_storage::{DataDir, Error};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// Long enough for a member that misses a node of this name to give up one try at dialling it, and make the next.
const CALLERS_TIME: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How long to wait for founders before logging it. Those that are started together meet sooner.
const QUIET_TIME: Duration = Duration::from_secs(1);

/// Resolves once a founder has met all the other founders, or a member of an existing cluster.
pub(crate) async fn await_founders(context: &Arc<Context>) {
    let identity = context.on_disk(DataDir::identity).await;
    if !identity.groups.is_empty() || identity.founders.len() <= 1 {
        return;
    }
    let is_further = |contact: &&String| context.settings.founders().iter().all(|it| it.address != **contact);
    let mut contacts = Vec::from_iter(context.settings.contacts().filter(is_further).cloned());
    let (began, mut last_awaited) = (Instant::now(), Vec::new());
    loop {
        for contact in std::mem::take(&mut contacts) {
            if !inquire(context, &contact).await.is_ok_and(|hello| hello.members.revision == 0) {
                contacts.push(contact);
            }
        }
        let met = context.peers.met.read(BTreeMap::clone);
        let unmet = context.peer_ids().into_iter().filter(|peer| !met.contains_key(peer));
        let awaited = Vec::from_iter(unmet.map(|peer| context.name_of(peer)).chain(contacts.clone()));
        if awaited.is_empty() || met.values().any(|has_cluster| *has_cluster) {
            return;
        }
        if awaited != last_awaited && began.elapsed() > QUIET_TIME {
            say_awaited(&awaited);
            last_awaited = awaited;
        }
        let _ = timeout(RETRY_DELAY, context.peers.met.wait(|now| (*now != met).then_some(()))).await;
    }
}

/// Waits to see whether an existing cluster dials for a member of this node's name.
async fn is_missed(context: &Context) -> bool {
    loop {
        if timeout(CALLERS_TIME, context.peers.missed_by.wait(|addresses| addresses.first().map(drop))).await.is_ok() {
            return true;
        }
        // A caller of another release cannot say what it wants, and may be this node's cluster.
        if !context.peers.has_unreadable_caller.swap(false, std::sync::atomic::Ordering::Relaxed) {
            return false;
        }
    }
}

/// Returns the contacts that have not said that they wait to join. Only the node that is first in the list asks.
async fn unsure_contacts(context: &Arc<Context>) -> Vec<String> {
    let mut unsure = Vec::new();
    for contact in context.settings.contacts() {
        match inquire(context, contact).await {
            Ok(hello) if hello.members.all.is_empty() => {
                unsure.extend(hello.refusal.map(|why| format!("{contact} ({why})")))
            }
            _ => unsure.push(contact.clone()),
        }
    }
    unsure
}

/// Makes an applicant the only founder of a cluster.
async fn found_alone(context: &Arc<Context>) -> Result<(), Error> {
    let (name, address) = (context.settings.name.clone(), context.settings.own_address().unwrap_or_default().into());
    let members = Members::founders([(context.id, Profile { name: name.clone(), address, ..Profile::default() })]);
    let founders = members.clone();
    // Its contacts count as peers, so that its flags still fit if it restarts before they have joined.
    let found = move |data_dir: &DataDir| {
        data_dir.update_identity(|it| (it.founders, it.members, it.has_had_peers) = (vec![name], founders, true))
    };
    context.on_disk(found).await?;
    context.members.update(|known| *known = members.into());
    Ok(())
}

fn say_awaited(awaited: &[String]) {
    tracing::warn!(
        "this node is empty, and founds a cluster only if all its peers are; waiting to hear that from {}",
        awaited.join(", ")
    );
}

/// Resolves once this node is a member, which is at once unless it is new.
pub(crate) async fn become_member(context: &Arc<Context>) {
    if context.settings.cluster.is_none() {
        return;
    }
    let identity = context.on_disk(DataDir::identity).await;
    let would_found_alone = identity.groups.is_empty() && identity.founders.len() == 1;
    // The first node of a cluster has nobody to join, but it must not found a second one after losing its disk.
    if would_found_alone && is_missed(context).await {
        tracing::warn!("a cluster is looking for a member of this name, so this node joins it instead of founding one");
        let forget = |data_dir: &DataDir| data_dir.update_identity(|it| (it.founders, it.members) = Default::default());
        while let Err(error) = context.on_disk(forget).await {
            tracing::warn!("{error}");
            sleep(RETRY_DELAY).await;
        }
        context.members.update(|members| *members = Arc::default());
    }
    // This node's contacts may lack members that joined later, so it waits for those to dial it.
    if context.members().all.is_empty() && context.settings.is_first_contact() && !would_found_alone {
        is_missed(context).await;
    }
    let (mut logged_causes, mut last_unsure) = (BTreeMap::new(), Vec::new());
    while context.members().all.is_empty() {
        if context.settings.is_first_contact() && context.peers.missed_by().is_empty() && !would_found_alone {
            let unsure = unsure_contacts(context).await;
            if unsure.is_empty() && context.settings.contacts().next().is_some() {
                match found_alone(context).await {
                    Ok(()) => return,
                    Err(error) => tracing::warn!("{error}"),
                }
            } else if unsure != last_unsure {
                say_awaited(&unsure);
                last_unsure = unsure;
            }
        }
        for contact in context.settings.contacts().cloned().chain(context.peers.missed_by()) {
            match dial(context, &contact, Purpose::Join, None).await.map(drop).map_err(|error| error.to_string()) {
                Ok(()) => {
                    let address = context.settings.own_address().unwrap_or_default();
                    tracing::info!("admitted through {contact}; it catches up once the members reach it at {address}");
                    return;
                }
                Err(cause) if logged_causes.get(&contact) == Some(&cause) => {}
                Err(cause) => {
                    tracing::warn!("cannot join through {contact} yet: {cause}");
                    logged_causes.insert(contact, cause);
                }
            }
        }
        sleep(RETRY_DELAY).await;
    }
}
