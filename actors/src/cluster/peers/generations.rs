//! Keeps this node's [generations](lockstep_storage::Generations) up to date, and detects an old copy of its data.

use crate::shared::context::{self, Context, Directory};
use lockstep_protocol::{GroupId, NodeId};
use lockstep_storage::{DataDir, Error};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use tokio::time::timeout;

/// A restored copy of the directory is noticed if it is older than this, or was taken while the node was stopped.
const INTERVAL: Duration = Duration::from_secs(1);

/// Raises and saves the generations. An idle cluster has nothing to forget, and so writes nothing.
pub(crate) async fn keep_generations(context: Arc<Context>) {
    let (mut saved_at, mut saved_heard) = (None, BTreeMap::new());
    loop {
        let (reached, heard) = (context.peers.states.read(context::reached), context.peers.heard());
        let now = Some((context.meters.syncs.count(), reached.clone()));
        let is_due = !reached.is_empty() && now != saved_at;
        if is_due || heard != saved_heard {
            let (members, told, latest) = (context.members(), reached.clone(), heard.clone());
            let save = move |data_dir: &DataDir| {
                // After a restart, the members that were saved are admitted again.
                let lists = [&data_dir.identity().members, &*members];
                data_dir.update_generations(|generations| {
                    generations.retain(|peer| lists.iter().any(|members| members.all.contains_key(&peer)));
                    generations.heard.extend(latest);
                    told.into_iter().filter(|_| is_due).for_each(|peer| generations.raise(peer));
                })
            };
            // An error here is not reported: the logs will meet the same one, and report it.
            if let Ok(saved) = context.on_disk(save).await {
                reached.iter().for_each(|peer| context.peers.state(*peer).told.store(saved.told(*peer), SeqCst));
                context.peers.announce(&context);
                (saved_at, saved_heard) = (now, heard);
            }
        }
        let changed = context.peers.states.wait(|states| (context::reached(states) != reached).then_some(()));
        let _ = timeout(INTERVAL, changed).await;
    }
}

/// Treats the node as one that has lost its disk, if `peer` has heard a generation that this directory never told it.
pub(super) async fn compare(context: &Arc<Context>, peer: NodeId, heard: u64) -> Result<(), Error> {
    let _turn = context.peers.comparing.lock().await;
    let told = context.on_disk(DataDir::generations).await.told(peer);
    // A peer may have been removed since it was admitted, and what it was told is then forgotten.
    if heard <= told || !context.members().all.contains_key(&peer) {
        return Ok(());
    }
    let mut shared = context.replicas();
    if shared.iter().any(|it| it.group == GroupId::METADATA && it.status().configuration.is_only(context.id)) {
        let objection = "is a copy from before this node had peers; start it with --join and an empty one";
        let unfit = || Error::Unfit { path: context.settings.data_dir.clone(), objection: objection.into() };
        context.fail(unfit());
        return Err(unfit());
    }
    // Replicas that have yet to serve take the loss into account without a restart.
    shared.retain(|replica| replica.is_serving() && !replica.status().configuration.is_only(context.id));
    shared.iter().for_each(|replica| replica.restart("this node has been set back to an earlier state"));
    if !context.history_lost.swap(true, SeqCst) {
        let name = context.name_of(peer);
        tracing::warn!(
            "node {name} knows this data directory to be an old copy; this node will not vote until it has caught up"
        );
    }
    let are_gone = |directory: &Directory| {
        (!directory.replicas.values().any(|running| shared.iter().any(|old| Arc::ptr_eq(old, running)))).then_some(())
    };
    context.directory.wait(are_gone).await;
    let remember = move |data_dir: &DataDir| {
        data_dir.update_identity(|identity| identity.history_lost = true)?;
        data_dir.update_generations(|generations| generations.leap_past(heard)).map(drop)
    };
    context.on_disk(remember).await
}
