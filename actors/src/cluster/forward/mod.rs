//! Forwards requests for a virtual host of which this node has no replica, to a node that has one.
//!
//! A forwarded request has a socket of its own, and ends when the peer connections to its target are lost.

mod channel;

pub(crate) use crate::cluster::peers::PeerSocket;
pub(crate) use channel::{ChannelRef, Opened, serve_channel};

use crate::cluster::peers;
use crate::shared::context::{Context, Directory};
use crate::shared::replica::{Batch, Replica};
use lockstep_protocol::archive::{Decode, Encode};
use lockstep_protocol::machine::{Machine, Metadata, Placement, Subject, Summary, VirtualHost};
use lockstep_protocol::peer::{ForwardedRequest, Operation, seal, unseal};
use lockstep_protocol::{GroupId, NodeId};
use std::collections::BTreeSet;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{sleep, timeout};

/// How long a target waits for its replica to have a leader, before the forwarding node tries another.
pub(crate) const TARGET_WAIT: Duration = Duration::from_millis(700);
const RETRY_DELAY: Duration = Duration::from_millis(50);

pub(crate) enum ForwardTarget {
    Here(Arc<Replica>),
    There(Box<PeerSocket>),
}

/// Waits for this node's replica to serve or, if the Raft group is placed elsewhere, for a node to take the request.
pub(crate) async fn target(context: &Arc<Context>, group: GroupId, operation: impl Fn() -> Operation) -> ForwardTarget {
    target_where(context, group, Replica::is_serving, operation).await
}

pub(crate) async fn target_where(
    context: &Arc<Context>,
    group: GroupId,
    is_fit: fn(&Replica) -> bool,
    operation: impl Fn() -> Operation,
) -> ForwardTarget {
    let find = |directory: &Directory| match directory.replicas.get(&group).filter(|replica| is_fit(replica)) {
        Some(replica) => Some(Ok(replica.clone())),
        None => {
            let placement = directory.metadata.as_ref()?.placements.groups.get(&group)?;
            (group != GroupId::METADATA && !placement.is_home(context.id)).then(|| Err(Box::new(placement.clone())))
        }
    };
    loop {
        let placement = match context.directory.wait(find).await {
            Ok(replica) => return ForwardTarget::Here(replica),
            Err(placement) => placement,
        };
        for peer in hosts(context, &placement) {
            let request = ForwardedRequest::Group { group, operation: operation() };
            if let Ok(Ok(Some(peer_socket))) =
                timeout(2 * TARGET_WAIT, Box::pin(connect_to(context, peer, request))).await
            {
                return ForwardTarget::There(peer_socket.into());
            }
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Returns the reachable nodes that hold the Raft group, the best first.
pub(crate) fn hosts(context: &Context, placement: &Placement) -> Vec<NodeId> {
    let mut hosts = Vec::from_iter(placement.holders.iter().copied().filter(|node| context.peers.reaches(*node)));
    hosts.sort_by_cached_key(|&id| (context.peers.is_drained(id), !placement.is_home(id), id != placement.leader));
    hosts
}

async fn connect_to(context: &Arc<Context>, peer: NodeId, forwarded: ForwardedRequest) -> Result<Option<PeerSocket>> {
    let mut peer_socket = peers::call(context, peer).await?;
    peer_socket.send(&forwarded).await?;
    if !peer_socket.answer::<bool>(context).await? {
        return Ok(None);
    }
    // The target waits for this, so that a try that has been given up cannot take effect beside the next one.
    peer_socket.send(&()).await.map(|()| Some(peer_socket))
}

impl PeerSocket {
    pub fn send<T: Encode>(&mut self, value: &T) -> impl Future<Output = Result<()>> + use<'_, T> {
        send(&mut self.socket.writer, self.version, value)
    }

    pub async fn topology_summary(&mut self, context: &Context) -> Option<Machine> {
        let bytes = self.answer::<Vec<u8>>(context).await.ok()?;
        context.platform.blocking(move || Machine::read(&bytes[..]).ok()).await
    }

    pub async fn answer<T: Decode>(&mut self, context: &Context) -> Result<T> {
        unless_lost(context, self.peer, receive(&mut self.socket.reader)).await
    }
}

/// Runs `work` until it ends or the peer connections are lost. A forwarded request has no pings of its own.
pub(crate) async fn unless_lost<T>(
    context: &Context,
    peer: NodeId,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        result = work => result,
        () = context.peers.lost(peer) => Err(ErrorKind::TimedOut.into()),
    }
}

/// Sends a value. Fails if it is of a kind that the peer, which speaks `version`, does not know.
fn send<'a, W: AsyncWrite + Unpin, T: Encode>(
    writer: &'a mut W,
    version: u32,
    value: &T,
) -> impl Future<Output = Result<()>> + use<'a, W, T> {
    let sealed = (value.version() <= version).then(|| seal(value));
    async move {
        writer.write_all(&sealed.ok_or_else(|| Error::other("the other node has yet to be upgraded"))?).await?;
        writer.flush().await
    }
}

/// Reads a value, and takes memory for it only as its bytes arrive.
async fn receive<T: Decode>(reader: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    let length = reader.read_u32().await?;
    let mut bytes = Vec::with_capacity(length.min(1 << 20) as usize);
    reader.take(length.into()).read_to_end(&mut bytes).await?;
    unseal(&bytes).map_err(|error| Error::new(ErrorKind::InvalidData, error))
}

/// Proposes an idempotent batch, and resolves once it has been applied: on this node, if it has a replica.
///
/// It returns the nodes that were lost with a try, and may yet propose that.
pub(crate) async fn commit(context: &Arc<Context>, group: GroupId, batch: impl Fn() -> Batch) -> BTreeSet<NodeId> {
    let mut in_doubt = BTreeSet::new();
    loop {
        let operation = || {
            let Batch { parts, version, .. } = batch();
            Operation::Commit { records: parts.concat(), version }
        };
        let is_done = match target(context, group, operation).await {
            ForwardTarget::Here(replica) => replica.commit(batch()).await,
            ForwardTarget::There(mut peer_socket) => {
                let is_answered = peer_socket.answer::<()>(context).await.is_ok();
                in_doubt.extend((!is_answered).then_some(peer_socket.peer));
                is_answered
            }
        };
        if is_done {
            return in_doubt;
        }
    }
}

/// Resolves once nothing that `peer` has been asked to propose can still be applied, since it proposes in order.
pub(crate) async fn flush(context: &Arc<Context>, group: GroupId, peer: NodeId) {
    let is_held = |it: &Metadata| it.placements.groups.get(&group).is_some_and(|it| it.holders.contains(&peer));
    while context.read_metadata(is_held) == Some(true) {
        let operation = Operation::Commit { records: Vec::new(), version: Batch::default().version };
        let connect = Box::pin(connect_to(context, peer, ForwardedRequest::Group { group, operation }));
        if let Ok(Ok(Some(mut peer_socket))) = timeout(2 * TARGET_WAIT, connect).await
            && peer_socket.answer::<()>(context).await.is_ok()
        {
            return;
        }
        sleep(TARGET_WAIT).await;
    }
}

/// Returns the virtual host, or without a replica here a topology summary of the subject. `None` if the replica stops.
pub(crate) async fn look_at(context: &Arc<Context>, group: GroupId, subject: Subject) -> Option<VirtualHost> {
    let operation =
        || Operation::TopologySummary { index: context.relayed_clients.furthest(group), subject: subject.clone() };
    match target(context, group, operation).await {
        ForwardTarget::Here(replica) => replica.inspect_committed(|machine| machine.host().cloned()).await?,
        ForwardTarget::There(mut socket) => socket.topology_summary(context).await?.host_mut().map(std::mem::take),
    }
}

pub(crate) async fn summarise(context: &Context, replica: &Replica, with_queues: bool) -> Option<(u64, Summary)> {
    let state = replica.inspect(Machine::clone).await?;
    context.platform.blocking(move || Some((state.position().index, state.host()?.summary(with_queues)))).await
}
