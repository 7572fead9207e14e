//! The receiving end of a peer connection.

use super::{PeerSocket, SILENCE_MAX, handshake, questions, silence};
use crate::shared::context::{Context, PING_INTERVAL, Peer};
use crate::shared::replica::PeerEvent;
use crate::{Evictable, Socket};
use bytes::BufMut;
use lockstep_protocol::NodeId;
use lockstep_protocol::archive::Encode;
use lockstep_protocol::peer::{Alarms, FRAME_BYTES_MAX, Frame, Head, Purpose};
use std::convert::Infallible;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// A leader sends a heartbeat every 100 ms. Its followers look for another after this long without any frame of its node.
const LEADER_SILENCE_MAX: Duration = Duration::from_millis(240);

/// Clears what a peer has reported when its connection ends, in whatever way.
struct Hangup<'a>(&'a Context, NodeId);

impl Drop for Hangup<'_> {
    fn drop(&mut self) {
        // An absent node's disk is no reason to block anybody. If it is there, its next ping says so again.
        crate::shared::context::alarms::note(self.0, self.1, Alarms::default());
        self.0.client_table.hear(self.1, Vec::new());
    }
}

/// Serves an accepted peer connection. The socket of a forwarded request is returned instead, after the handshake.
pub(crate) async fn receive(context: Arc<Context>, socket: Socket, evictable: Evictable) -> Option<PeerSocket> {
    let remote = socket.remote;
    let handshake = Box::pin(handshake::as_acceptor(&context, socket, evictable));
    let PeerSocket { peer, version, mut socket } = match timeout(2 * SILENCE_MAX, handshake).await {
        Ok(Ok((Purpose::PeerConnection, peer_socket))) => peer_socket,
        Ok(Ok((Purpose::ForwardedRequest, peer_socket))) => return Some(peer_socket),
        Ok(Err(error)) if error.kind() == ErrorKind::PermissionDenied => {
            let refusal = format!("refused a peer at {}: {error}", remote.ip());
            let mut refusals = context.peers.refusals.lock();
            if !refusals.contains(&refusal) {
                tracing::warn!("{refusal}");
                refusals.push_front(refusal);
                refusals.truncate(lockstep_protocol::limits::MEMBERS_MAX);
            }
            return None;
        }
        _ => return None,
    };
    context.peers.state(peer).connections.iter().for_each(|connection| connection.has_dialled_in.notify_one());
    let _hangup = Hangup(&context, peer);
    let Err(error) = tokio::select! {
        biased;
        // A removed peer is hung up on. It then dials again, and so learns that it has been removed.
        () = context.members.wait(|members| (!members.all.contains_key(&peer)).then_some(())) => return None,
        result = send_pongs(&mut socket.writer) => result,
        result = read_frames(&context, peer, version, &mut socket.reader) => result,
    };
    match error.kind() {
        ErrorKind::TimedOut => {}
        ErrorKind::InvalidData => tracing::warn!("dropped a connection from node {}: {error}", context.name_of(peer)),
        _ => context.replicas().iter().for_each(|replica| replica.on_peer(peer, PeerEvent::Reset)),
    }
    None
}

async fn send_pongs(writer: &mut (impl AsyncWrite + Unpin)) -> Result<Infallible> {
    loop {
        writer.write_u8(0).await?;
        writer.flush().await?;
        sleep(PING_INTERVAL).await;
    }
}

/// Waits for a frame to begin, and tells the replicas if the peer is silent on both of its connections.
async fn wait_for_frame(
    context: &Context,
    (peer, state): (NodeId, &Peer),
    reader: &mut (impl AsyncBufRead + Unpin),
) -> Result<()> {
    let (began, mut is_reported) = (Instant::now(), false);
    loop {
        let last_heard = state.last_frame.lock().unwrap_or(began);
        let deadline =
            if is_reported { began + SILENCE_MAX } else { (began + SILENCE_MAX).min(last_heard + LEADER_SILENCE_MAX) };
        if let Ok(filled) = timeout_at(deadline, reader.fill_buf()).await {
            *state.last_frame.lock() = Some(Instant::now());
            return filled.map(drop);
        } else if began.elapsed() >= SILENCE_MAX {
            return Err(silence());
        } else if deadline.elapsed() > LEADER_SILENCE_MAX / 4 {
            // This node itself has been held up, so the peer's frames may be waiting.
            *state.last_frame.lock() = Some(Instant::now());
        } else if state.last_frame.lock().take_if(|last| *last == last_heard).is_some() {
            context.replicas().iter().for_each(|replica| replica.on_peer(peer, PeerEvent::Silent));
        }
        is_reported = state.last_frame.lock().is_none();
    }
}

async fn read_frames(
    context: &Arc<Context>,
    peer: NodeId,
    version: u32,
    reader: impl AsyncRead + Unpin,
) -> Result<Infallible> {
    let (mut reader, state) = (BufReader::with_capacity(16 << 10, reader), context.peers.state(peer));
    loop {
        if reader.buffer().is_empty() {
            wait_for_frame(context, (peer, &state), &mut reader).await?;
        }
        let length = timeout(SILENCE_MAX, reader.read_u32()).await.map_err(|_| silence())?? as usize;
        if length > FRAME_BYTES_MAX {
            return Err(Error::new(ErrorKind::InvalidData, format!("it sent a frame of {length} bytes")));
        }
        let mut bytes = Vec::with_capacity(length).limit(length);
        while bytes.has_remaining_mut() {
            if timeout(SILENCE_MAX, reader.read_buf(&mut bytes)).await.map_err(|_| silence())?? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        let frame =
            Frame::parse(&bytes.into_inner().into()).map_err(|error| Error::new(ErrorKind::InvalidData, error))?;
        if frame.head.version() > version {
            return Err(Error::new(ErrorKind::InvalidData, format!("it sent a frame that version {version} lacks")));
        }
        match frame.head {
            #[cfg(feature = "next-version")]
            Head::Greeting => {}
            Head::Ping { alarms, is_drained, generation } => {
                state.heard.fetch_max(generation, Ordering::SeqCst);
                state.is_drained.store(is_drained, Ordering::Relaxed);
                crate::shared::context::alarms::hear(context, peer, alarms);
            }
            Head::Usage(usage) => context.client_table.hear(peer, usage),
            Head::Ask { id, question } => questions::on_question(context.clone(), peer, id, question),
            Head::Told { id } => questions::on_answer(context, id, frame.blobs),
            Head::Raft { group, .. }
            | Head::Propose { group, .. }
            | Head::Received { group, .. }
            | Head::Reply { group, .. } => {
                if let Some(replica) = context.replica(group) {
                    replica.on_frame(peer, frame);
                }
            }
        }
    }
}
