//! Proving the cluster's secret without sending it, and checking that two nodes belong together.
//!
//! Each side sends the versions that it speaks and a nonce. Then the dialler, and after it the acceptor, sends a hello with an HMAC over its role, both
//! openings and that hello. Only TLS, if the nodes use it, protects the frames after it.

use super::Wire;
use super::admission::{admit, refusal};
use crate::context::Context;
use crate::{Socket, Ticket, Visitors, membership};
use hmac::{Hmac, KeyInit, Mac};
use lockstep_protocol::archive::{Decode, Encode, put_long};
use lockstep_protocol::peer::{HELLO_BYTES_MAX, Hello, PEER_PREAMBLE, Purpose, Versions};
use lockstep_protocol::{NodeId, Version};
use lockstep_storage::DataDir;
use sha2::Sha256;
use std::io::{Error, ErrorKind, Result};
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const DIALLER: u8 = 1;
const ACCEPTOR: u8 = 2;

/// The dialler's and the acceptor's: two bytes of versions, and a nonce.
type Openings = [[u8; 34]; 2];

/// What a hello says beside its sender's identity.
struct Greeting {
    role: u8,
    purpose: Purpose,
    to: Option<NodeId>,
    refusal: Option<String>,
}

pub(super) async fn as_dialler(
    context: &Arc<Context>,
    mut opened: Socket,
    address: &str,
    purpose: Purpose,
    to: Option<NodeId>,
) -> Result<Wire> {
    if let Some(tls) = context.settings.peer_tls() {
        opened = tls.connect(address, opened).await.map_err(tls_refusal)?;
    }
    let socket = &mut opened;
    let (openings, version) = trade_openings(context, socket).await?;
    send_hello(context, socket, openings, Greeting { role: DIALLER, purpose, to, refusal: None }).await?;
    let hello = read_hello(context, socket, ACCEPTOR, openings).await.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => refusal("it hung up on our proof; check that LOCKSTEP_CLUSTER_SECRET is the same"),
        _ => error,
    })?;
    if let Some(cause) = hello.refusal {
        return Err(refusal(cause));
    }
    if to.is_some_and(|peer| peer != hello.from) {
        return Err(refusal(format!("another node, {:?}, answers at that address", hello.profile.name)));
    }
    let peer = hello.from;
    admit(context, hello).await.map(|()| Wire { peer, version, socket: opened })
}

pub(super) async fn as_acceptor(context: &Arc<Context>, mut opened: Socket, ticket: Ticket) -> Result<(Purpose, Wire)> {
    if let Some(tls) = context.settings.peer_tls() {
        opened = tls.accept(Visitors::Peers, opened).await.map_err(tls_refusal)?;
    }
    let socket = &mut opened;
    let ([own, other], version) = trade_openings(context, socket).await?;
    let hello = read_hello(context, socket, DIALLER, [other, own]).await?;
    drop(ticket);
    let (peer, purpose) = (hello.from, hello.purpose);
    let refusal = match purpose {
        Purpose::Join => membership::consider_applicant(context, peer, hello.profile.clone()).await.err(),
        Purpose::Lane | Purpose::Visit => None,
    };
    // Answered even if it is to be refused, so that both sides can say why.
    send_hello(context, socket, [other, own], Greeting { role: ACCEPTOR, purpose, to: Some(peer), refusal }).await?;
    if purpose != Purpose::Join {
        admit(context, hello).await?;
    }
    Ok((purpose, Wire { peer, version, socket: opened }))
}

fn tls_refusal(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidData => {
            refusal(format!("TLS failed: {error}; every member needs --peer-tls, and a certificate for its address"))
        }
        _ => error,
    }
}

/// Gives the latest version that both speak, too.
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

fn proof(context: &Context, role: u8, openings: Openings, hello: &[u8]) -> Hmac<Sha256> {
    let secret = &context.settings.cluster.as_ref().expect("only the members of a cluster have peers").secret;
    let mac = Hmac::<Sha256>::new_from_slice(&secret.0).expect("HMAC takes a key of any length");
    mac.chain_update([role]).chain_update(openings.as_flattened()).chain_update(hello)
}

async fn send_hello(context: &Arc<Context>, socket: &mut Socket, openings: Openings, greeting: Greeting) -> Result<()> {
    let (Greeting { role, purpose, to, refusal }, members) = (greeting, context.members());
    let identity = context.on_disk(DataDir::identity).await;
    let known = |peer| identity.peer_directories.get(&peer).copied().or(members.all.get(&peer)?.profile.directory);
    let hello = Hello {
        from: context.id,
        profile: membership::profile(&context.settings, &identity),
        your_directory: to.and_then(known),
        // An identity that could not be saved is behind.
        cluster: identity.cluster.or(context.registered(|registry| registry.cluster).flatten()),
        members: (*members).clone(),
        version: Version::of(members.machine_version),
        purpose,
        to,
        refusal,
    };
    let (hello, mut out) = (hello.encode(), Vec::new());
    put_long(&mut out, &hello);
    out.extend(proof(context, role, openings, &hello).finalize().into_bytes());
    socket.writer.write_all(&out).await?;
    socket.writer.flush().await
}

async fn read_hello(context: &Context, socket: &mut Socket, role: u8, openings: Openings) -> Result<Hello> {
    let length = socket.reader.read_u32().await? as usize;
    if length > HELLO_BYTES_MAX {
        return Err(refusal("its hello is too long"));
    }
    let mut bytes = vec![0; length + 32];
    socket.reader.read_exact(&mut bytes).await?;
    let (hello, tag) = bytes.split_at(length);
    proof(context, role, openings, hello).verify_slice(tag).map_err(|_| refusal("it has another cluster secret"))?;
    Hello::decode(hello).map_err(|error| refusal(error.to_string()))
}
