//! The peer handshake, which proves the cluster's secret without sending it, and checks that two nodes belong together.
//!
//! Each side sends the versions that it speaks and a nonce, and all after that is encrypted. Then the dialler, and
//! after it the acceptor, sends a hello with an HMAC over its end, the TLS session's binding, both openings and that
//! hello.

use super::PeerSocket;
use super::admission::{admit, refusal};
use crate::cluster::membership;
use crate::shared::context::Context;
use crate::{End, Evictable, PortKind, Socket};
use hmac::{Hmac, KeyInit, Mac};
use lockstep_protocol::archive::{Decode, Encode, put_long};
use lockstep_protocol::peer::{HELLO_BYTES_MAX, Hello, PEER_PREAMBLE, Purpose, Versions};
use lockstep_protocol::{NodeId, Version};
use sha2::Sha256;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The dialler's opening and the acceptor's. Each is two bytes of versions, and a nonce.
type Openings = [[u8; 34]; 2];

/// What a hello says beside its sender's identity.
struct Greeting {
    end: End,
    purpose: Purpose,
    to: Option<NodeId>,
    refusal: Option<String>,
}

pub(super) async fn as_dialler(
    context: &Arc<Context>,
    socket: Socket,
    address: &str,
    purpose: Purpose,
    to: Option<NodeId>,
) -> Result<PeerSocket> {
    let (hello, peer_socket) = greet(context, socket, address, purpose, to).await?;
    if let Some(cause) = hello.refusal {
        return Err(refusal(cause));
    }
    if to.is_some_and(|peer| peer != hello.from) {
        return Err(refusal(format!("another node, {:?}, answers at that address", hello.profile.name)));
    }
    admit(context, hello).await.map(|()| peer_socket)
}

/// Trades hellos with a node that knows the secret, whether or not it belongs with this one.
pub(super) async fn greet(
    context: &Arc<Context>,
    mut socket: Socket,
    address: &str,
    purpose: Purpose,
    to: Option<NodeId>,
) -> Result<(Hello, PeerSocket)> {
    if let Some(tls) = context.settings.peer_tls() {
        socket = tls.connect(address, socket).await.map_err(tls_refusal)?;
    }
    let (openings, version) = trade_openings(context, &mut socket).await?;
    let mut socket = encrypted(context, End::Dialler, socket).await?;
    send_hello(context, &mut socket, openings, Greeting { end: End::Dialler, purpose, to, refusal: None }).await?;
    let hello = read_hello(context, &mut socket, End::Acceptor, openings).await;
    let hello = hello.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => refusal("it hung up on our proof; check that LOCKSTEP_CLUSTER_SECRET is the same"),
        _ => error,
    })?;
    let peer = hello.from;
    Ok((hello, PeerSocket { peer, version, socket }))
}

pub(super) async fn as_acceptor(
    context: &Arc<Context>,
    mut socket: Socket,
    evictable: Evictable,
) -> Result<(Purpose, PeerSocket)> {
    if let Some(tls) = context.settings.peer_tls() {
        socket = tls.accept(PortKind::Peers, socket).await.map_err(tls_refusal)?;
    }
    let ([own, other], version) = trade_openings(context, &mut socket).await?;
    let mut socket = encrypted(context, End::Acceptor, socket).await?;
    let hello = read_hello(context, &mut socket, End::Dialler, [other, own]).await?;
    drop(evictable);
    let (peer, purpose) = (hello.from, hello.purpose);
    let refusal = match purpose {
        Purpose::Join => membership::consider_applicant(context, peer, hello.profile.clone()).await.err(),
        Purpose::Inquiry => membership::answer_inquiry(context),
        Purpose::PeerConnection | Purpose::ForwardedRequest => None,
    };
    // Even a peer that is to be refused gets a hello, so that both sides can say why.
    send_hello(context, &mut socket, [other, own], Greeting { end: End::Acceptor, purpose, to: Some(peer), refusal })
        .await?;
    if matches!(purpose, Purpose::PeerConnection | Purpose::ForwardedRequest) {
        admit(context, hello).await?;
    }
    Ok((purpose, PeerSocket { peer, version, socket }))
}

async fn encrypted(context: &Context, end: End, socket: Socket) -> Result<Socket> {
    if socket.binding.is_some() { Ok(socket) } else { context.platform.encrypt(end, socket).await }
}

fn tls_refusal(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidData => {
            refusal(format!("TLS failed: {error}; every member needs --peer-tls, and a certificate for its address"))
        }
        _ => error,
    }
}

/// Trades openings. Returns them, and the latest version that both ends speak.
async fn trade_openings(context: &Context, socket: &mut Socket) -> Result<(Openings, u32)> {
    let ours = Versions::through(context.settings.machine_version);
    let (mut own, mut other, mut preamble) = (context.platform.random(), [0; 34], [0; 8]);
    own[..2].copy_from_slice(&[ours.oldest, ours.latest]);
    socket.writer.write_all(&[&PEER_PREAMBLE[..], &own].concat()).await?;
    socket.writer.flush().await?;
    socket.reader.read_exact(&mut preamble).await?;
    if preamble != *PEER_PREAMBLE {
        return Err(refusal("that is no member's --peer-addr, or only one of us has --peer-tls"));
    }
    socket.reader.read_exact(&mut other).await?;
    let theirs = Versions { oldest: other[0], latest: other[1] };
    context.peers.has_unreadable_caller.fetch_or(ours.shared_with(theirs).is_none(), Ordering::Relaxed);
    let version = ours.shared_with(theirs).ok_or_else(|| match theirs.latest {
        1 => refusal(format!(
            "it runs Lockstep 0.1.0, which cannot be in a cluster with {}; stop every node, and start each with the new \
             release, on the directory that it has",
            env!("CARGO_PKG_VERSION")
        )),
        _ => refusal(format!(
            "it speaks versions {} to {} of the peer protocol, and this node {} to {}; upgrade {}",
            theirs.oldest,
            theirs.latest,
            ours.oldest,
            ours.latest,
            if ours.latest < theirs.oldest { "this node" } else { "it" }
        )),
    })?;
    Ok(([own, other], version))
}

fn proof(context: &Context, socket: &Socket, end: End, openings: Openings, hello: &[u8]) -> Hmac<Sha256> {
    let secret = &context.settings.cluster.as_ref().expect("only the members of a cluster have peers").secret;
    let mac = Hmac::<Sha256>::new_from_slice(&secret.0).expect("HMAC takes a key of any length");
    let binding = socket.binding.expect("a hello goes over TLS");
    mac.chain_update([end as u8]).chain_update(binding).chain_update(openings.as_flattened()).chain_update(hello)
}

async fn send_hello(context: &Arc<Context>, socket: &mut Socket, openings: Openings, greeting: Greeting) -> Result<()> {
    let (Greeting { end, purpose, to, refusal }, members) = (greeting, context.members());
    let (identity, generations) = context.on_disk(|data_dir| (data_dir.identity(), data_dir.generations())).await;
    // The cluster's record comes first, since this node may have been empty too when it first met the peer.
    let recorded = |peer| members.all.get(&peer)?.profile.directory;
    let known = |peer| recorded(peer).or(identity.peer_directories.get(&peer).copied());
    let heard = |peer| context.peers.heard().get(&peer).max(generations.heard.get(&peer)).copied();
    let hello = Hello {
        from: context.id,
        profile: membership::profile(&context.settings, &identity),
        your_directory: to.and_then(known),
        your_generation: to.and_then(heard).unwrap_or(0),
        // The identity lacks the cluster's id if it could not be saved.
        cluster: identity.cluster.or(context.read_metadata(|metadata| metadata.cluster).flatten()),
        members: (*members).clone(),
        version: Version::of(members.machine_version),
        purpose,
        to,
        refusal,
    };
    let (hello, mut out) = (hello.encode(), Vec::new());
    put_long(&mut out, &hello);
    out.extend(proof(context, socket, end, openings, &hello).finalize().into_bytes());
    socket.writer.write_all(&out).await?;
    socket.writer.flush().await
}

async fn read_hello(context: &Context, socket: &mut Socket, end: End, openings: Openings) -> Result<Hello> {
    let length = socket.reader.read_u32().await? as usize;
    if length > HELLO_BYTES_MAX {
        return Err(refusal("its hello is too long"));
    }
    let mut bytes = vec![0; length + 32];
    socket.reader.read_exact(&mut bytes).await?;
    let (hello, tag) = bytes.split_at(length);
    let expected = proof(context, socket, end, openings, hello);
    expected.verify_slice(tag).map_err(|_| refusal("it has another cluster secret"))?;
    Hello::decode(hello).map_err(|error| refusal(error.to_string()))
}
