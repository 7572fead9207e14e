//! Listens on the peer port, and serves forwarded requests with this node's replicas.

use crate::channel::Login;
use crate::cluster::forward::{PeerSocket, TARGET_WAIT, summarise, unless_lost};
use crate::connection;
use crate::operator::{browse, serve_export, serve_import, serve_search};
use crate::runtime::{Acceptor, Evictable, PendingHandshakes, Socket, spawn_listener};
use crate::shared::context::{Context, Directory};
use crate::shared::replica::{Batch, Replica};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::peer::{ForwardedRequest, Operation};
use ractor::ActorCell;
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use tokio::time::timeout;

const PENDING_HANDSHAKES_MAX: usize = 128;

pub(crate) fn listen(parent: &ActorCell, context: Arc<Context>, acceptor: Arc<dyn Acceptor>) -> ActorCell {
    let handshakes = PendingHandshakes::default();
    let serve = move |socket, evictable| serve_peer(context.clone(), socket, evictable);
    spawn_listener(parent, acceptor, handshakes.clone(), move || handshakes.count() >= PENDING_HANDSHAKES_MAX, serve)
}

/// Serves a socket on the peer port, which is a peer connection or a forwarded request.
async fn serve_peer(context: Arc<Context>, socket: Socket, evictable: Evictable) {
    let received = crate::cluster::peers::receive(context.clone(), socket, evictable).await;
    let Some(peer_socket @ PeerSocket { peer, .. }) = received else { return };
    if let Err(error) = Box::pin(unless_lost(&context, peer, serve_request(&context, peer_socket))).await {
        tracing::debug!("a forwarded request from node {} ended: {error}", context.name_of(peer));
    }
}

async fn serve_request(context: &Arc<Context>, mut peer_socket: PeerSocket) -> Result<()> {
    let ForwardedRequest::Group { group, operation } = peer_socket.answer(context).await?;
    let only_reads = matches!(operation, Operation::TopologySummary { .. } | Operation::Summary { .. });
    let is_fit = if only_reads { Replica::is_serving } else { Replica::is_led };
    let needs_plugins = matches!(operation, Operation::Connection { .. } | Operation::Channel { .. });
    // The client's rights are read from this node's cluster metadata, so that has to be there too.
    let find = |directory: &Directory| {
        directory.metadata.as_ref().filter(|it| !needs_plugins || context.missing_plugin_in(it).is_none())?;
        directory.replicas.get(&group).filter(|replica| is_fit(replica)).cloned()
    };
    let replica = timeout(TARGET_WAIT, context.directory.wait(find)).await;
    peer_socket.send(&replica.is_ok()).await?;
    let replica = replica?;
    peer_socket.answer::<()>(context).await?;
    match operation {
        Operation::Connection { facts, authority } => {
            Box::pin(connection::serve_relayed(context.clone(), peer_socket, replica, *facts, authority)).await;
            Ok(())
        }
        Operation::Channel { user, virtual_host, authority, role } => {
            let login =
                Login { user, authority, relay: Some(peer_socket.peer), ..Login::of_handle(virtual_host, role) };
            crate::cluster::forward::serve_channel(context.clone(), peer_socket, replica, login).await
        }
        Operation::Summary { index, with_queues } => {
            let _ = timeout(TARGET_WAIT, replica.reach(index)).await;
            peer_socket.send(&summarise(context, &replica, with_queues).await.ok_or(ErrorKind::Interrupted)?).await
        }
        Operation::TopologySummary { index, subject } => {
            let _ = timeout(TARGET_WAIT, replica.reach(index)).await;
            let state = replica.inspect_committed(Machine::clone).await.ok_or(ErrorKind::Interrupted)?;
            peer_socket.send(&context.platform.blocking(move || state.topology_summary(&subject)).await).await
        }
        Operation::Commit { records, version } => {
            match replica.commit(Batch { version, ..Batch::of_records(records) }).await {
                true => peer_socket.send(&()).await,
                false => Err(ErrorKind::Interrupted.into()),
            }
        }
        Operation::Browse { queue, selection } => {
            peer_socket.send(&browse(context, replica, queue, selection).await).await
        }
        Operation::Export => serve_export(replica, peer_socket).await,
        Operation::Import(restore) => serve_import(context, replica, restore, peer_socket).await,
        Operation::Search(search) => serve_search(context, replica, *search, peer_socket).await,
    }
}
