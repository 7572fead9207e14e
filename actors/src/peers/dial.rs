//! The sending end of a lane.

use super::{Lane, LaneKind, PING_INTERVAL, Queue, SILENCE_MAX, handshake, silence};
use crate::Socket;
use crate::context::Context;
use crate::replication::PeerEvent;
use lockstep_protocol::{NodeId, peer::Head};
use std::io::{ErrorKind, Result};
use std::{convert::Infallible, sync::Arc, time::Duration};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::time::{Instant, timeout, timeout_at};

const RETRY_MIN: Duration = Duration::from_millis(25);
const RETRY_MAX: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Frames are queued only while this lives.
struct Connected<'a>(&'a Lane);

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        *self.0.queue.lock() = None;
    }
}

pub(crate) async fn keep_lane(context: Arc<Context>, peer: NodeId, kind: LaneKind) {
    let (lane, name) = (&context.peers.lanes[&(peer, kind)], context.name_of(peer));
    let (mut retry, mut last_complaint) = (RETRY_MIN, String::new());
    loop {
        let error = match dial(&context, peer).await {
            Ok(Socket { mut reader, writer, .. }) => {
                if kind == LaneKind::Control {
                    tracing::info!("connected to node {name}");
                }
                (retry, last_complaint) = (RETRY_MIN, String::new());
                *lane.queue.lock() = Some(Queue::default());
                let connected = Connected(lane);
                context.replicas().iter().for_each(|replica| replica.on_peer(peer, PeerEvent::Connected));
                let Err(error) = tokio::select! {
                    biased;
                    result = hear_pongs(&mut reader) => result,
                    result = send_frames(&context, lane, writer) => result,
                };
                drop(connected);
                error
            }
            Err(error) => error,
        };
        let complaint = if error.kind() == ErrorKind::UnexpectedEof { "it hung up".into() } else { error.to_string() };
        if kind == LaneKind::Control && complaint != last_complaint {
            tracing::warn!("no link to node {name}: {complaint}");
            last_complaint = complaint;
        }
        let _ = timeout(retry, lane.beckoned.notified()).await;
        retry = RETRY_MAX.min(retry * 2);
    }
}

async fn dial(context: &Arc<Context>, peer: NodeId) -> Result<Socket> {
    let mut members = context.settings.cluster.iter().flat_map(|cluster| &cluster.members);
    let member = members.find(|member| member.name == context.name_of(peer)).expect("a peer is a member");
    let socket = timeout(CONNECT_TIMEOUT, context.platform.connect(&member.address)).await.map_err(|_| silence())??;
    timeout(HANDSHAKE_TIMEOUT, handshake::as_dialler(context, socket, peer, &member.address))
        .await
        .map_err(|_| silence())?
}

async fn hear_pongs(reader: &mut (impl AsyncRead + Unpin)) -> Result<Infallible> {
    loop {
        timeout(SILENCE_MAX, reader.read_u8()).await.map_err(|_| silence())??;
    }
}

async fn send_frames(context: &Context, lane: &Lane, writer: impl AsyncWrite + Unpin) -> Result<Infallible> {
    let (mut writer, mut prefix) = (BufWriter::with_capacity(32 << 10, writer), Vec::new());
    let mut next_ping = Instant::now();
    loop {
        if Instant::now() >= next_ping {
            lane.push(Head::Ping(context.alarms.of(context.id)).into());
            next_ping = Instant::now() + PING_INTERVAL;
        }
        let Some(frame) = lane.pop() else {
            writer.flush().await?;
            let _ = timeout_at(next_ping, lane.filled.notified()).await;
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
