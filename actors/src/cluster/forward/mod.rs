//! Working with a virtual host of which this node has no replica, through a node that has one.

mod channel;

pub(crate) use crate::cluster::peers::Wire;
pub(crate) use channel::{ChannelRef, Opened, serve_channel};

use crate::cluster::peers;
use crate::shared::context::{Context, Directory};
use crate::shared::replica::Batch;
use crate::shared::replica::Replica;
use lockstep_protocol::archive::{Decode, Encode};
use lockstep_protocol::machine::{Machine, Placement, Subject, Summary, VirtualHost};
use lockstep_protocol::peer::{Business, Visit, seal, unseal};
use lockstep_protocol::{GroupId, NodeId};
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{sleep, timeout};

/// How long a host waits for its replica to have a leader, before the visitor tries another.
pub(crate) const HOST_PATIENCE: Duration = Duration::from_millis(700);
const RETRY_DELAY: Duration = Duration::from_millis(50);

pub(crate) enum Venue {
    Here(Arc<Replica>),
    There(Box<Wire>),
}

/// Waits until this node's replica serves. If the group is not at home here, another node that takes the visit will do.
pub(crate) async fn venue(context: &Arc<Context>, group: GroupId, business: impl Fn() -> Business) -> Venue {
    venue_where(context, group, Replica::is_serving, business).await
}

pub(crate) async fn venue_where(
    context: &Arc<Context>,
    group: GroupId,
    is_fit: fn(&Replica) -> bool,
    business: impl Fn() -> Business,
) -> Venue {
    let find = |directory: &Directory| match directory.replicas.get(&group).filter(|replica| is_fit(replica)) {
        Some(replica) => Some(Ok(replica.clone())),
        None => {
            let placement = directory.registry.as_ref()?.layout.placements.get(&group)?;
            (group != GroupId::REGISTRY && !placement.is_home(context.id)).then(|| Err(Box::new(placement.clone())))
        }
    };
    loop {
        let placement = match context.directory.wait(find).await {
            Ok(replica) => return Venue::Here(replica),
            Err(placement) => placement,
        };
        for peer in hosts(context, &placement) {
            let visit = Box::pin(knock(context, peer, Visit::Group { group, business: business() }));
            if let Ok(Ok(Some(wire))) = timeout(2 * HOST_PATIENCE, visit).await {
                return Venue::There(wire.into());
            }
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Those within reach, the best first.
pub(crate) fn hosts(context: &Context, placement: &Placement) -> Vec<NodeId> {
    let mut hosts = Vec::from_iter(placement.holders.iter().copied().filter(|node| context.peers.reaches(*node)));
    hosts.sort_by_cached_key(|node| {
        (context.peers.is_drained(*node), !placement.is_home(*node), *node != placement.leader)
    });
    hosts
}

async fn knock(context: &Arc<Context>, peer: NodeId, visit: Visit) -> Result<Option<Wire>> {
    let mut wire = peers::call(context, peer).await?;
    wire.send(&visit).await?;
    Ok(wire.answer::<bool>(context).await?.then_some(wire))
}

impl Wire {
    pub fn send<T: Encode>(&mut self, value: &T) -> impl Future<Output = Result<()>> + use<'_, T> {
        send(&mut self.socket.writer, self.version, value)
    }

    pub async fn outline(&mut self, context: &Context) -> Option<Machine> {
        let bytes = self.answer::<Vec<u8>>(context).await.ok()?;
        context.platform.blocking(move || Machine::read(&bytes[..]).ok()).await
    }

    pub async fn answer<T: Decode>(&mut self, context: &Context) -> Result<T> {
        unless_lost(context, self.peer, receive(&mut self.socket.reader)).await
    }
}

/// A visit has no pings of its own. It ends when the lanes to the peer do.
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

/// Fails for a value of a kind that the peer, which speaks `version`, does not know.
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

/// It takes memory only as the bytes arrive.
async fn receive<T: Decode>(reader: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    let length = reader.read_u32().await?;
    let mut bytes = Vec::with_capacity(length.min(1 << 20) as usize);
    reader.take(length.into()).read_to_end(&mut bytes).await?;
    unseal(&bytes).map_err(|error| Error::new(ErrorKind::InvalidData, error))
}

/// Proposes something that does no harm twice, and resolves once it has been applied: here, if there is a replica.
pub(crate) async fn commit(context: &Arc<Context>, group: GroupId, batch: impl Fn() -> Batch) {
    loop {
        let business = || {
            let Batch { parts, version, .. } = batch();
            Business::Commit { records: parts.concat(), version }
        };
        let is_done = match venue(context, group, business).await {
            Venue::Here(replica) => replica.commit(batch()).await,
            Venue::There(mut wire) => wire.answer::<()>(context).await.is_ok(),
        };
        if is_done {
            return;
        }
    }
}

/// Without a replica here it gives an outline of the subject. `None` if the replica stops meanwhile.
pub(crate) async fn look_at(context: &Arc<Context>, group: GroupId, subject: Subject) -> Option<VirtualHost> {
    let business = || Business::Outline { index: context.visits.furthest(group), subject: subject.clone() };
    match venue(context, group, business).await {
        Venue::Here(replica) => replica.inspect(|machine| machine.host().cloned()).await?,
        Venue::There(mut wire) => wire.outline(context).await?.host_mut().map(std::mem::take),
    }
}

pub(crate) async fn summary(context: &Arc<Context>, group: GroupId, with_queues: bool) -> Option<(u64, Summary)> {
    match venue(context, group, || Business::Summary { index: context.visits.furthest(group), with_queues }).await {
        Venue::Here(replica) => summarise(context, &replica, with_queues).await,
        Venue::There(mut wire) => wire.answer(context).await.ok(),
    }
}

pub(crate) async fn summarise(context: &Context, replica: &Replica, with_queues: bool) -> Option<(u64, Summary)> {
    let state = replica.inspect(Machine::clone).await?;
    context.platform.blocking(move || Some((state.position().index, state.host()?.summary(with_queues)))).await
}
