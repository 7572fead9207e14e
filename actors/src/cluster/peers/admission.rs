//! Checks that a node that knows the secret belongs to this cluster, and learns what it can from that node's hello.

use crate::cluster::membership;
use crate::shared::context::Context;
use lockstep_protocol::log::Members;
use lockstep_protocol::peer::Hello;
use lockstep_storage::{DataDir, Identity};
use std::io::{Error, ErrorKind, Result};
use std::sync::{Arc, atomic::Ordering};

pub(super) fn refusal(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::PermissionDenied, cause.into())
}

pub(super) async fn admit(context: &Arc<Context>, hello: Hello) -> Result<()> {
    let (identity, name) = (context.on_disk(DataDir::identity).await, &hello.profile.name);
    if hello.cluster.zip(identity.cluster).is_some_and(|(theirs, ours)| theirs != ours) {
        return Err(refusal(format!("node {name:?} has the data of another cluster")));
    }
    learn_members(context, &identity, &hello).await?;
    let members = context.members();
    if members.revision > 0 && !members.all.contains_key(&context.id) {
        return Err(Error::other(lockstep_storage::Error::Removed));
    }
    if members.revision == 0 && members.labelled() != hello.members.labelled() {
        let names = Vec::from_iter(hello.members.labelled().into_iter().map(|(name, _)| name));
        return Err(refusal(format!("node {name:?} has other members: {names:?}; check --peers")));
    }
    if hello.from == context.id || members.all.get(&hello.from).is_none_or(|member| member.profile.name != *name) {
        let cause = format!("node {name:?} is no member: it was removed, or needs --join in place of --peers");
        return Err(refusal(cause));
    }
    if hello.to != Some(context.id) {
        // The peer is looking for a member that once had this address, which is not worth logging.
        return Err(ErrorKind::NotFound.into());
    }
    *context.peers.state(hello.from).address.lock() = Some(hello.profile.address.clone());
    let (peer, generation, has_cluster) = (hello.from, hello.your_generation, hello.members.revision > 0);
    compare_directories(context, &identity, hello).await?;
    super::generations::compare(context, peer, generation).await.map_err(Error::other)?;
    context.peers.met.update(|met| met.insert(peer, has_cluster));
    Ok(())
}

async fn learn_members(context: &Arc<Context>, identity: &Identity, hello: &Hello) -> Result<()> {
    let (members @ Members { all, .. }, own) = (&hello.members, &context.settings.name);
    if members.revision <= context.members().revision {
        return Ok(());
    }
    let is_listed = all.get(&context.id).is_some_and(|member| member.profile.name == *own);
    membership::check_version(context, hello.version.clone()).map_err(Error::other)?;
    if is_listed || identity.cluster.is_some() {
        let adopted = membership::adopt(context, hello.cluster, members.clone()).await;
        return if context.members().revision < members.revision { adopted.map_err(Error::other) } else { Ok(()) };
    }
    if members.named(own).is_some() {
        let others = all.values().filter(|member| member.profile.name != *own);
        context.peers.missed_by.update(|known| *known = others.map(|member| member.profile.address.clone()).collect());
    }
    match identity.founders.len() {
        0 | 1 => Err(ErrorKind::NotFound.into()),
        _ => Err(refusal(format!(
            "the cluster of node {:?} began with other members; start this node with --join and an empty directory",
            hello.profile.name
        ))),
    }
}

async fn compare_directories(context: &Arc<Context>, identity: &Identity, hello: Hello) -> Result<()> {
    let lost = hello.your_directory.filter(|known| *known != identity.directory);
    if lost.is_some() && !context.history_lost.swap(true, Ordering::SeqCst) {
        tracing::warn!(
            "this node has lost its data directory or its identity file; it will not vote until it has caught up"
        );
    }
    // Only founders' directories are noted: the others' are in the cluster metadata, and get a new number when emptied.
    let is_founder = identity.founders.contains(&hello.profile.name);
    let remember = move |data_dir: &DataDir| {
        data_dir.update_identity(|identity| {
            if let Some(directory) = hello.profile.directory.filter(|_| is_founder) {
                identity.peer_directories.entry(hello.from).or_insert(directory);
            }
            if let Some(known) = lost {
                (identity.directory, identity.history_lost) = (known, true);
            }
        })
    };
    context.on_disk(remember).await.map_err(Error::other)
}
