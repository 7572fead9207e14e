//! Passing a client's bytes to and from the node that has its virtual host.

use super::socket::Duplex;
use crate::cluster::forward::{PeerSocket, unless_lost};
use crate::shared::context::{Context, Relayed};
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const BUFFER_BYTES: usize = 32 << 10;

pub(super) async fn run(context: Arc<Context>, socket: Duplex, peer_socket: PeerSocket, name: String) {
    let (PeerSocket { peer, socket: mut host, .. }, Duplex { input: early, reader: client, writer: mut to_client, .. }) =
        (peer_socket, socket);
    let _relayed = Relayed::new(&context, peer, Some(name));

    let up = async {
        // If the host has hung up, what it said last has yet to reach the client.
        if pass_on(early.as_slice().chain(client), &mut host.writer).await.is_err() {
            tokio::time::sleep(super::CLOSE_TIMEOUT).await;
        }
    };
    let both_ways = async {
        tokio::select! {
            biased;
            result = pass_on(&mut host.reader, &mut to_client) => result,
            () = up => Ok(()),
        }
    };
    let _ = unless_lost(&context, peer, both_ways).await;
}

/// tokio's `copy_buf` would leave bytes in a TLS session's buffer, and its `copy` takes only 8 KiB at a time.
async fn pass_on(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    Ok(())
}
