//! The peer port, and serving a visit with this node's replica.

use crate::channel::Login;
use crate::cluster::forward::{HOST_PATIENCE, Wire, summarise, unless_lost};
use crate::connection;
use crate::operator::{browse, serve_export, serve_import};
use crate::runtime::{Acceptor, Lobby, Socket, Ticket, spawn_listener};
use crate::shared::context::{Context, Directory};
use crate::shared::replica::{Batch, Replica};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::peer::{Business, Visit};
use ractor::ActorCell;
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use tokio::time::timeout;

const STRANGERS_MAX: usize = 128;

pub(crate) fn listen(parent: &ActorCell, context: Arc<Context>, acceptor: Arc<dyn Acceptor>) -> ActorCell {
    let lobby = Lobby::default();
    let serve = move |socket, ticket| serve_peer(context.clone(), socket, ticket);
    spawn_listener(parent, acceptor, lobby.clone(), move || lobby.count() >= STRANGERS_MAX, serve)
}

/// Takes a connection to the peer port, which is a lane or a visit.
async fn serve_peer(context: Arc<Context>, socket: Socket, ticket: Ticket) {
    let Some(wire @ Wire { peer, .. }) = crate::cluster::peers::receive(context.clone(), socket, ticket).await else {
        return;
    };
    if let Err(error) = Box::pin(unless_lost(&context, peer, attend(&context, wire))).await {
        tracing::debug!("a visit from node {} ended: {error}", context.name_of(peer));
    }
}

async fn attend(context: &Arc<Context>, mut wire: Wire) -> Result<()> {
    let Visit::Group { group, business } = wire.answer(context).await?;
    let is_fit = if matches!(business, Business::Outline { .. } | Business::Summary { .. }) {
        Replica::is_serving
    } else {
        Replica::is_led
    };
    let needs_plugins = matches!(business, Business::Connection { .. } | Business::Channel { .. });
    // The visitor's rights are read from this node's registry.
    let find = |directory: &Directory| {
        directory
            .registry
            .as_ref()
            .filter(|registry| !needs_plugins || context.missing_plugin_in(registry).is_none())?;
        directory.replicas.get(&group).filter(|replica| is_fit(replica)).cloned()
    };
    let replica = timeout(HOST_PATIENCE, context.directory.wait(find)).await;
    wire.send(&replica.is_ok()).await?;
    let replica = replica?;
    match business {
        Business::Connection { facts, is_listed } => {
            Box::pin(connection::serve_relayed(context.clone(), wire, replica, *facts, is_listed)).await;
            Ok(())
        }
        Business::Channel { user, virtual_host, is_listed, role } => {
            let login = Login { user, is_listed, relay: Some(wire.peer), ..Login::of_handle(virtual_host, role) };
            crate::cluster::forward::serve_channel(context.clone(), wire, replica, login).await
        }
        Business::Summary { index, with_queues } => {
            let _ = timeout(HOST_PATIENCE, replica.reach(index)).await;
            wire.send(&summarise(context, &replica, with_queues).await.ok_or(ErrorKind::Interrupted)?).await
        }
        Business::Outline { index, subject } => {
            let _ = timeout(HOST_PATIENCE, replica.reach(index)).await;
            let state = replica.inspect(Machine::clone).await.ok_or(ErrorKind::Interrupted)?;
            wire.send(&context.platform.blocking(move || state.outline(&subject)).await).await
        }
        Business::Commit { records, version } => {
            match replica.commit(Batch { version, ..Batch::of_records(records) }).await {
                true => wire.send(&()).await,
                false => Err(ErrorKind::Interrupted.into()),
            }
        }
        Business::Browse { queue, selection } => wire.send(&browse(context, replica, queue, selection).await).await,
        Business::Export => serve_export(replica, wire).await,
        Business::Import => serve_import(context, replica, wire).await,
    }
}
