//! Hands over leadership and clients before maintenance or a stop. A drain lasts until it is ended, or a restart.

use crate::shared::context::{Context, Directory};
use crate::shared::mailboxes::ToClient;
use crate::shared::replica::ToRaft;
use lockstep_protocol::Cause;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::timeout;

/// Long enough for a second try, after a successor that did not stand for election.
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) async fn set_drained(context: &Arc<Context>, is_drained: bool) {
    if !is_drained {
        if context.is_drained.swap(false, Ordering::Relaxed) {
            tracing::info!("taking clients again");
        }
        return context.peers.announce(context);
    }
    tracing::info!("draining: handing over leadership and closing connections");
    transfer_leadership(context).await;
    let reason = "this node is being drained for maintenance; connect to another";
    for listed in context.client_table.connections() {
        let _ = listed.inbox.send(ToClient::Close(Cause::ConnectionForced.because(reason)));
    }
    crate::shared::context::dismiss_relayed(context, reason).await;
}

/// Resolves once other nodes lead all the Raft groups that they can, or have had the time to.
pub(crate) async fn transfer_leadership(context: &Context) {
    context.is_drained.store(true, Ordering::Relaxed);
    context.peers.announce(context);
    let mut led = context.replicas();
    led.retain(|replica| {
        let is_successor = |node| node != context.id && context.peers.reaches(node) && !context.peers.is_drained(node);
        replica.leads() && replica.status().configuration.voters.into_iter().any(is_successor)
    });
    led.iter().for_each(|replica| replica.actors().raft.send(ToRaft::HandOver));
    // This node's vote may be needed until the successor has won.
    let has_successors = |_: &Directory| led.iter().all(|it| !it.leads() && it.status().leader.is_some()).then_some(());
    let _ = timeout(HANDOVER_TIMEOUT, context.directory.wait(has_successors)).await;
}
