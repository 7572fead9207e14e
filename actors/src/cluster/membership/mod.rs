//! This node's membership of its cluster: joining, keeping its profile up to date, and draining.
//!
//! The list of members that a node knows is only ever replaced by one of a later revision.

mod applicants;
mod drain;

pub(crate) use applicants::{answer_inquiry, consider_applicant};
pub(crate) use drain::{set_drained, transfer_leadership};

use crate::shared::context::Context;
use crate::{Platform, Settings};
use lockstep_protocol::log::{Members, Profile};
use lockstep_protocol::{NodeId, Version};
use lockstep_storage::{DataDir, Error, Identity};
use std::sync::Arc;
use uuid::Uuid;

/// The identity for an empty directory. Founders number themselves by their names, and any other node draws its number.
pub(crate) fn fresh_identity(settings: &Settings, platform: &dyn Platform) -> Identity {
    let drawn = || NodeId(u64::from_be_bytes(platform.random()) >> 12 | 1 << 52);
    let mut founders = Vec::from_iter(settings.founders().iter().map(|member| (&*member.name, &*member.address)));
    founders.sort();
    let own = (&*settings.name, settings.own_address().unwrap_or_default());
    let (id, founders) = match founders.iter().position(|founder| *founder == own) {
        Some(place) => (NodeId(place as u64 + 1), Vec::from_iter((1..).map(NodeId).zip(founders))),
        None if settings.contacts().next().is_some() => (drawn(), Vec::new()),
        None => {
            let id = if settings.cluster.is_some() { drawn() } else { NodeId(1) };
            (id, vec![(id, own)])
        }
    };
    let profile =
        |(name, address): (&str, &str)| Profile { name: name.into(), address: address.into(), ..Profile::default() };
    let members = Members::founders(founders.iter().map(|(id, founder)| (*id, profile(*founder))));
    Identity {
        id,
        node: settings.name.clone(),
        directory: platform.uuid(),
        founders: founders.iter().map(|(_, (name, _))| name.to_string()).collect(),
        members: Members { machine_version: settings.machine_version, ..members },
        ..Identity::default()
    }
}

pub(crate) fn profile(settings: &Settings, identity: &Identity) -> Profile {
    Profile {
        name: settings.name.clone(),
        address: settings.own_address().unwrap_or_default().into(),
        directory: Some(identity.directory),
        machine_version: settings.machine_version,
    }
}

/// Stops the node if its cluster has switched on a version that it lacks.
pub(crate) fn check_version(context: &Context, needed: Version) -> Result<(), Error> {
    if needed.number <= context.settings.machine_version {
        return Ok(());
    }
    context.fail(Error::TooOld(needed.clone()));
    Err(Error::TooOld(needed))
}

/// Adopts a list of the members, unless a later one is known. The node stops if it is not on the list, or is too old.
pub(crate) async fn adopt(context: &Arc<Context>, cluster: Option<Uuid>, members: Members) -> Result<(), Error> {
    check_version(context, Version::of(members.machine_version))?;
    let members = Arc::new(members);
    let latest = members.clone();
    let save = move |data_dir: &DataDir| {
        data_dir.update_identity(|identity| {
            if latest.revision > identity.members.revision {
                identity.has_had_peers |= latest.all.len() > 1;
                (identity.cluster, identity.members) = (cluster, Members::clone(&latest));
            }
        })
    };
    let saved = context.on_disk(save).await;
    // A full disk must not cut a member off. An applicant may act only once it will remember that it was admitted.
    if saved.is_ok() || !context.members().all.is_empty() {
        let is_removed = !members.all.contains_key(&context.id);
        let adopted = context.members.update(|known| (members.revision > known.revision).then(|| *known = members));
        if adopted.is_some() && is_removed {
            context.fail(Error::Removed);
        }
    }
    saved
}
