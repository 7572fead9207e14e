//! Passing a client's bytes to and from the node that has its virtual host.

use super::socket::{Incoming, Outgoing};
use crate::context::{Context, Relayed};
use crate::visits::{Wire, unless_lost};
use std::sync::Arc;
use tokio::io::{AsyncReadExt, BufReader, copy_buf};

const BUFFER_BYTES: usize = 32 << 10;

pub(super) async fn run(context: Arc<Context>, incoming: Incoming, outgoing: Outgoing, wire: Wire, name: String) {
    let (Wire { peer, socket: mut host, .. }, (early, client)) = (wire, incoming.into_parts());
    let (_relayed, mut to_client) = (Relayed::new(&context, peer, Some(name)), outgoing.into_writer());
    let mut from_client = BufReader::with_capacity(BUFFER_BYTES, early.as_slice().chain(client));
    let mut from_host = BufReader::with_capacity(BUFFER_BYTES, host.reader);
    let up = async {
        // If the host has hung up, what it said last has yet to reach the client.
        if copy_buf(&mut from_client, &mut host.writer).await.is_err() {
            tokio::time::sleep(super::CLOSE_TIMEOUT).await;
        }
    };
    let both_ways = async {
        tokio::select! {
            biased;
            result = copy_buf(&mut from_host, &mut to_client) => result.map(drop),
            () = up => Ok(()),
        }
    };
    let _ = unless_lost(&context, peer, both_ways).await;
}
