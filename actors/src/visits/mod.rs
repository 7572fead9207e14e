//! Working with a virtual host of which this node has no replica, through a node that has one.

mod host;
mod line;

pub(crate) use host::host;
pub(crate) use line::{Line, Opened};

use crate::context::{Context, Directory};
use crate::replication::Replica;
use crate::runtime::Watched;
use crate::{Socket, peers};
use lockstep_protocol::archive::{Decode, Encode};
use lockstep_protocol::machine::Placement;
use lockstep_protocol::peer::{Business, Head, Question, Visit, seal, unseal};
use lockstep_protocol::{GroupId, NodeId};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::{sync::Arc, time::Duration};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{sleep, timeout};

/// How long a host waits for its replica to have a leader, before the visitor tries another.
const HOST_PATIENCE: Duration = Duration::from_millis(700);
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// For a connection that was dismissed to pass the reason on.
const FAREWELL_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Visits {
    /// This node's clients that are passed on: by number, their host and the name of those that are connections.
    relayed: Watched<BTreeMap<u64, (NodeId, Option<String>)>>,
    /// How far some member has been seen to have applied each group.
    furthest: Mutex<BTreeMap<GroupId, u64>>,
}

/// A client counts as passed on while this lives.
pub(crate) struct Relayed(Arc<Context>, u64);

pub(crate) enum Venue {
    Here(Arc<Replica>),
    There(Wire),
}

/// The connection of a visit, from either end.
pub(crate) struct Wire {
    pub peer: NodeId,
    pub socket: Socket,
}

impl Visits {
    pub fn relayed_count(&self) -> u64 {
        self.relayed.read(|relayed| relayed.len() as u64)
    }

    pub async fn ended(&self) {
        self.relayed.wait(|relayed| relayed.is_empty().then_some(())).await;
    }

    pub fn furthest(&self, group: GroupId) -> u64 {
        self.furthest.lock().get(&group).copied().unwrap_or(0)
    }

    pub fn note_furthest(&self, furthest: BTreeMap<GroupId, u64>) {
        *self.furthest.lock() = furthest;
    }
}

impl Relayed {
    pub fn new(context: &Arc<Context>, host: NodeId, connection: Option<String>) -> Self {
        context.visits.relayed.update(|relayed| {
            let number = relayed.last_key_value().map_or(0, |(last, _)| last + 1);
            relayed.insert(number, (host, connection));
            Self(context.clone(), number)
        })
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        self.0.visits.relayed.update(|relayed| relayed.remove(&self.1));
    }
}

/// Only their hosts know where a frame ends, so it is they who close them.
pub(crate) async fn dismiss_relayed(context: &Context, reason: &str) {
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    for (host, name) in context.visits.relayed.read(Clone::clone).into_values() {
        by_host.entry(host).or_default().extend(name);
    }
    for (host, connections) in by_host {
        context.peers.send(host, Head::Ask { id: 0, question: Question::Close { connections, reason: reason.into() } });
    }
    let are_gone =
        |relayed: &BTreeMap<_, (_, Option<_>)>| relayed.values().all(|(_, name)| name.is_none()).then_some(());
    let _ = timeout(FAREWELL_TIME, context.visits.relayed.wait(are_gone)).await;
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
            let visit = Box::pin(knock(context, peer, Visit { group, business: business() }));
            if let Ok(Ok(Some(wire))) = timeout(2 * HOST_PATIENCE, visit).await {
                return Venue::There(wire);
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
    let mut wire = Wire { peer, socket: peers::call(context, peer).await? };
    wire.send(&visit).await?;
    Ok(wire.answer::<bool>(context).await?.then_some(wire))
}

impl Wire {
    pub fn send<T: Encode>(&mut self, value: &T) -> impl Future<Output = Result<()>> + use<'_, T> {
        send(&mut self.socket.writer, seal(value))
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

async fn send(writer: &mut (impl AsyncWrite + Unpin), sealed: Vec<u8>) -> Result<()> {
    writer.write_all(&sealed).await?;
    writer.flush().await
}

/// It takes memory only as the bytes arrive.
async fn receive<T: Decode>(reader: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    let length = reader.read_u32().await?;
    let mut bytes = Vec::with_capacity(length.min(1 << 20) as usize);
    reader.take(length.into()).read_to_end(&mut bytes).await?;
    unseal(&bytes).map_err(|error| Error::new(ErrorKind::InvalidData, error))
}
