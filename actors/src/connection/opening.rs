//! Drives any protocol's handshake: logs the client in, finds the node that serves it, and relays it there if need be.

use super::adapter::{Adapter, End, Handshake, Need, Output};
use super::admission::{Outcome, Standing, admit, identity, log_in};
use super::socket::Duplex;
use super::{CLOSE_TIMEOUT, driver};
use crate::cluster::forward::{PeerSocket, unless_lost};
use crate::runtime::BoxFuture;
use crate::shared::context::{Context, Relayed};
use lockstep_protocol::peer::ConnectionFacts;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

/// All that a connection does after its handshake.
pub(super) type Serving = BoxFuture<'static, ()>;

/// A connection whose protocol header has been read.
pub(super) struct Opening {
    pub context: Arc<Context>,
    pub socket: Duplex,
    pub facts: Box<ConnectionFacts>,
    pub standing: Standing,
    pub deadline: Instant,
}

impl Opening {
    /// Tells a client which protocol header it should have sent.
    pub async fn offer(mut self, header: &[u8]) -> Option<Serving> {
        let mut output = Output { bytes: header.into(), ..Output::default() };
        let _ = timeout(CLOSE_TIMEOUT, self.socket.write_all(&mut output)).await;
        None
    }

    pub async fn open<A: Adapter + 'static>(mut self) -> Option<Serving> {
        let mut output = Output::default();
        let outcome = timeout_at(self.deadline, Box::pin(self.shake_hands::<A>(&mut output))).await;
        let Self { context, mut socket, facts, standing, .. } = self;
        let serving: Serving = match outcome.unwrap_or(Err(End::Lost)) {
            Ok(Outcome::Here(admitted)) => Box::pin(driver::serve::<A>(context, socket, admitted)),
            Ok(Outcome::Relayed(peer_socket)) => Box::pin(relay(context, socket, peer_socket, facts.name())),
            Err(End::Lost) => {
                // The handshake may have written its own refusal.
                let _ = timeout(CLOSE_TIMEOUT, socket.write_all(&mut output)).await;
                return None;
            }
            Err(end) => {
                A::Handshake::put_open(&identity(&context), &facts, false, &mut output.bytes);
                Box::pin(driver::close::<A>(end, &facts, true, socket, output)).await;
                return None;
            }
        };
        Some(Box::pin(async move {
            let _standing = standing;
            serving.await;
        }))
    }

    async fn shake_hands<A: Adapter>(&mut self, output: &mut Output) -> Result<Outcome, End<A::Error>> {
        let Self { context, socket, facts, standing, .. } = self;
        let (mut handshake, mut authenticated) =
            (A::Handshake::begin(&identity(context), facts, &mut output.bytes), None);
        loop {
            let need = socket.take(|input| handshake.advance(input, facts, &mut output.bytes))?;
            socket.write_all(output).await?;
            match need {
                Need::Input => socket.read_some().await?,
                Need::Login(response) => {
                    let verdict = log_in(context, standing, facts, &response).await;
                    handshake.take_login(verdict.map(|found| authenticated = Some(found)), facts, &mut output.bytes)?;
                }
                Need::Open => {
                    let authenticated = authenticated.expect("a handshake ends if its login fails");
                    (facts.user, facts.opened_wall_millis) =
                        (authenticated.user.clone(), context.platform.wall_millis());
                    let outcome = admit(context, standing, &authenticated, facts).await;
                    return outcome.map_err(|fault| End::Failed(A::Handshake::refusal_to_open(fault)));
                }
            }
        }
    }
}

const RELAY_BUFFER_BYTES: usize = 32 << 10;

/// Passes a client's bytes to and from the node that serves its virtual host.
async fn relay(context: Arc<Context>, socket: Duplex, peer_socket: PeerSocket, name: String) {
    let PeerSocket { peer, socket: mut host, .. } = peer_socket;
    let Duplex { input: early, reader: client, writer: mut to_client, .. } = { socket };
    let _relayed = Relayed::new(&context, peer, Some(name));

    let up = async {
        // If the serving node has hung up, what it said last has yet to reach the client.
        if pass_on(early.as_slice().chain(client), &mut host.writer).await.is_err() {
            tokio::time::sleep(CLOSE_TIMEOUT).await;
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

/// Copies bytes. tokio's `copy_buf` would leave some in a TLS session's buffer, and its `copy` takes 8 KiB at a time.
async fn pass_on(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(RELAY_BUFFER_BYTES);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        to.flush().await?;
        buffer.clear();
    }
    Ok(())
}
