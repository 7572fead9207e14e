//! Proving the cluster's secret without sending it, and checking that two nodes belong together.
//!
//! Each side sends a nonce. Then the dialler, and after it the acceptor, sends a hello with an HMAC over its role, both
//! nonces and that hello. Only TLS, if the nodes use it, protects the frames after it.

use crate::context::Context;
use crate::{Socket, Visitors};
use hmac::{Hmac, KeyInit, Mac};
use lockstep_protocol::NodeId;
use lockstep_protocol::archive::{Decode, Encode, put_long};
use lockstep_protocol::peer::{HELLO_BYTES_MAX, Hello, PEER_PREAMBLE};
use lockstep_storage::DataDir;
use sha2::Sha256;
use std::io::{Error, ErrorKind, Result};
use std::sync::{Arc, atomic::Ordering};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const DIALLER: u8 = 1;
const ACCEPTOR: u8 = 2;

type Nonces = [[u8; 32]; 2];

pub(super) async fn as_dialler(
    context: &Arc<Context>,
    mut opened: Socket,
    peer: NodeId,
    address: &str,
) -> Result<Socket> {
    if let Some(tls) = context.settings.peer_tls() {
        opened = tls.connect(address, opened).await.map_err(tls_refusal)?;
    }
    let socket = &mut opened;
    let nonces = trade_nonces(context, socket).await?;
    send_hello(context, socket, DIALLER, nonces, context.name_of(peer)).await?;
    let hello = read_hello(context, socket, ACCEPTOR, nonces).await.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => refusal("it hung up on our proof; check that LOCKSTEP_CLUSTER_SECRET is the same"),
        _ => error,
    })?;
    if hello.from != context.name_of(peer) {
        return Err(refusal(format!("node {:?} answers at that address; check --peers", hello.from)));
    }
    admit(context, hello).await.map(|_| opened)
}

pub(super) async fn as_acceptor(context: &Arc<Context>, mut opened: Socket) -> Result<(NodeId, Socket)> {
    if let Some(tls) = context.settings.peer_tls() {
        opened = tls.accept(Visitors::Peers, opened).await.map_err(tls_refusal)?;
    }
    let socket = &mut opened;
    let [own, other] = trade_nonces(context, socket).await?;
    let hello = read_hello(context, socket, DIALLER, [other, own]).await?;
    // Answered even if it is to be refused, so that both sides can say why.
    send_hello(context, socket, ACCEPTOR, [other, own], &hello.from).await?;
    Ok((admit(context, hello).await?, opened))
}

fn tls_refusal(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidData => {
            refusal(format!("TLS failed: {error}; every member needs --peer-tls, and a certificate for its address"))
        }
        _ => error,
    }
}

fn refusal(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::PermissionDenied, cause.into())
}

async fn trade_nonces(context: &Context, socket: &mut Socket) -> Result<Nonces> {
    let (own, mut other, mut preamble) = (context.platform.random(), [0; 32], [0; 8]);
    socket.writer.write_all(&[&PEER_PREAMBLE[..], &own].concat()).await?;
    socket.writer.flush().await?;
    socket.reader.read_exact(&mut preamble).await?;
    if preamble != *PEER_PREAMBLE {
        return Err(refusal(
            "it does not speak this version of Lockstep's peer protocol, or only one of us has --peer-tls",
        ));
    }
    socket.reader.read_exact(&mut other).await?;
    Ok([own, other])
}

fn proof(context: &Context, role: u8, nonces: Nonces, hello: &[u8]) -> Hmac<Sha256> {
    let secret = &context.settings.cluster.as_ref().expect("only the members of a cluster have peers").secret;
    let mac = Hmac::<Sha256>::new_from_slice(&secret.0).expect("HMAC takes a key of any length");
    mac.chain_update([role]).chain_update(nonces.as_flattened()).chain_update(hello)
}

async fn send_hello(context: &Arc<Context>, socket: &mut Socket, role: u8, nonces: Nonces, to: &str) -> Result<()> {
    let identity = context.on_disk(DataDir::identity).await;
    let hello = Hello {
        your_directory: identity.peer_directories.get(to).copied(),
        from: identity.node,
        to: to.into(),
        members: identity.members,
        cluster: identity.cluster,
        directory: identity.directory,
    };
    let (hello, mut out) = (hello.encode(), Vec::new());
    put_long(&mut out, &hello);
    out.extend(proof(context, role, nonces, &hello).finalize().into_bytes());
    socket.writer.write_all(&out).await?;
    socket.writer.flush().await
}

async fn read_hello(context: &Context, socket: &mut Socket, role: u8, nonces: Nonces) -> Result<Hello> {
    let length = socket.reader.read_u32().await? as usize;
    if length > HELLO_BYTES_MAX {
        return Err(refusal("its hello is too long"));
    }
    let mut bytes = vec![0; length + 32];
    socket.reader.read_exact(&mut bytes).await?;
    let (hello, tag) = bytes.split_at(length);
    proof(context, role, nonces, hello).verify_slice(tag).map_err(|_| refusal("it has another cluster secret"))?;
    Hello::decode(hello).map_err(|error| refusal(error.to_string()))
}

async fn admit(context: &Arc<Context>, hello: Hello) -> Result<NodeId> {
    let identity = context.on_disk(DataDir::identity).await;
    if hello.members != identity.members {
        return Err(refusal(format!("node {:?} has other members: {:?}; check --peers", hello.from, hello.members)));
    }
    let peer = context.id_of(&hello.from).filter(|peer| *peer != context.id && hello.to == identity.node);
    let peer =
        peer.ok_or_else(|| refusal(format!("node {:?} wants node {:?}; check --peers", hello.from, hello.to)))?;
    if hello.cluster.zip(identity.cluster).is_some_and(|(theirs, ours)| theirs != ours) {
        return Err(refusal(format!("node {:?} has the data of another cluster", hello.from)));
    }
    let lost = hello.your_directory.filter(|known| *known != identity.directory);
    if lost.is_some() && !context.history_lost.swap(true, Ordering::SeqCst) {
        tracing::warn!(
            "this node has lost its data directory or its identity file; it will not vote until it has caught up"
        );
    }
    let remember = move |data_dir: &DataDir| {
        data_dir.update_identity(|identity| {
            identity.peer_directories.entry(hello.from).or_insert(hello.directory);
            if let Some(known) = lost {
                (identity.directory, identity.history_lost) = (known, true);
            }
        })
    };
    context.on_disk(remember).await.map_err(Error::other)?;
    Ok(peer)
}
