//! Dials a peer, and runs the sending end of a peer connection.

use super::{PeerSocket, SILENCE_MAX, handshake, silence};
use crate::Socket;
use crate::shared::context::{ConnectionKind, Context, PING_INTERVAL, Peer, PeerConnection, Queue, ping};
use crate::shared::replica::PeerEvent;
use lockstep_protocol::NodeId;
use lockstep_protocol::peer::{Hello, Purpose};
use std::convert::Infallible;
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::time::{Instant, timeout, timeout_at};

const RETRY_MIN: Duration = Duration::from_millis(25);
const RETRY_MAX: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Frames are queued for the peer connection only while this lives.
struct Connected<'a>(&'a Context, &'a PeerConnection);

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.0.peers.states.update(|_| *self.1.queue.lock() = None);
    }
}

pub(crate) async fn keep_connected(context: Arc<Context>, peer: NodeId, kind: ConnectionKind) {
    let state = context.peers.state(peer);
    let connection = &state.connections[kind as usize];
    let (mut retry, mut last_error, mut failures) = (RETRY_MIN, String::new(), 0);
    loop {
        let (addresses, name) = (addresses(&context, peer), context.name_of(peer));
        let (address, is_best) = (&addresses[failures % addresses.len()], failures % addresses.len() == 0);
        let error = match dial(&context, address, Purpose::PeerConnection, Some(peer)).await {
            Ok(PeerSocket { version, socket: Socket { mut reader, writer, .. }, .. }) => {
                if kind == ConnectionKind::Control {
                    tracing::info!("connected to node {name}");
                }
                (retry, last_error) = (RETRY_MIN, String::new());
                context.peers.states.update(|_| *connection.queue.lock() = Some(Queue::of_version(version)));
                (*state.dialled.lock(), failures) = (address.clone(), 0);
                let connected = Connected(&context, connection);
                context.replicas().iter().for_each(|replica| replica.on_peer(peer, PeerEvent::Connected));
                let Err(error) = tokio::select! {
                    biased;
                    result = hear_pongs(&mut reader) => result,
                    result = send_frames(&context, &state, connection, writer) => result,
                };
                drop(connected);
                error
            }
            Err(error) => {
                failures += 1;
                error
            }
        };
        let cause = if error.kind() == ErrorKind::UnexpectedEof { "it hung up".into() } else { error.to_string() };
        if kind == ConnectionKind::Control && is_best && cause != last_error {
            tracing::warn!("no connection to node {name}: {cause}");
            last_error = cause;
        }
        let _ = timeout(retry, connection.has_dialled_in.notified()).await;
        retry = RETRY_MAX.min(retry * 2);
    }
}

/// Returns the addresses at which the peer may be, the likeliest first. There is at least one.
fn addresses(context: &Context, peer: NodeId) -> Vec<String> {
    let profile = context.members().all.get(&peer).map(|member| member.profile.clone()).unwrap_or_default();
    let heard = context.peers.state(peer).address.lock().clone();
    let configured = context.settings.address_of(&profile.name).map(String::from);
    // If all members have moved at once, only the flags can say where to.
    let is_isolated = !context.peer_ids().into_iter().any(|peer| context.peers.reaches(peer));
    let contacts = context.settings.contacts().filter(|_| is_isolated).cloned();
    let mut addresses = Vec::new();
    for address in configured.into_iter().chain(heard).chain([profile.address]).chain(contacts) {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

/// Opens a socket for a forwarded request, to a peer that is within reach.
pub(crate) async fn call(context: &Arc<Context>, peer: NodeId) -> Result<PeerSocket> {
    let address = context.peers.state(peer).dialled.lock().clone();
    dial(context, &address, Purpose::ForwardedRequest, Some(peer)).await
}

/// Asks the node at this address what it holds.
pub(super) async fn inquire(context: &Arc<Context>, address: &str) -> Result<Hello> {
    let greeting = handshake::greet(context, connect(context, address).await?, address, Purpose::Inquiry, None);
    timeout(HANDSHAKE_TIMEOUT, Box::pin(greeting)).await.map_err(|_| silence())?.map(|(hello, _)| hello)
}

pub(super) async fn dial(
    context: &Arc<Context>,
    address: &str,
    purpose: Purpose,
    to: Option<NodeId>,
) -> Result<PeerSocket> {
    let handshake = handshake::as_dialler(context, connect(context, address).await?, address, purpose, to);
    timeout(HANDSHAKE_TIMEOUT, Box::pin(handshake)).await.map_err(|_| silence())?
}

async fn connect(context: &Context, address: &str) -> Result<Socket> {
    if address.is_empty() {
        return Err(std::io::Error::other("it is no longer a member"));
    }
    timeout(CONNECT_TIMEOUT, context.platform.connect(address)).await.map_err(|_| silence())?
}

async fn hear_pongs(reader: &mut (impl AsyncRead + Unpin)) -> Result<Infallible> {
    loop {
        timeout(SILENCE_MAX, reader.read_u8()).await.map_err(|_| silence())??;
    }
}

async fn send_frames(
    context: &Context,
    state: &Peer,
    connection: &PeerConnection,
    writer: impl AsyncWrite + Unpin,
) -> Result<Infallible> {
    let (mut writer, mut prefix) = (BufWriter::with_capacity(32 << 10, writer), Vec::new());
    let mut next_ping = Instant::now();
    loop {
        if Instant::now() >= next_ping {
            connection.push(ping(context, state).into());
            #[cfg(feature = "next-version")]
            connection.push(lockstep_protocol::peer::Head::Greeting.into());
            next_ping = Instant::now() + PING_INTERVAL;
        }
        let Some(frame) = connection.pop() else {
            writer.flush().await?;
            let _ = timeout_at(next_ping, connection.filled.notified()).await;
            continue;
        };
        prefix.clear();
        frame.write_prefix(&mut prefix);
        writer.write_all(&prefix).await?;
        for blob in &frame.blobs {
            writer.write_all(blob).await?;
        }
    }
}
