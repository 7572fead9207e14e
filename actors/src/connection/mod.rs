//! The connection actor: one AMQP 0-9-1 socket, and the frames of its channels.

mod assembly;
mod frames;
mod handshake;
mod output;
mod oversight;
mod relay;
mod socket;

use crate::channel::{Client, ToClient};
use crate::context::Context;
use crate::plugins::Presence;
use crate::replication::Replica;
use crate::runtime::{spawn_listener, spawn_task};
use crate::{Acceptor, Socket, Tls, Visitor};
use handshake::Outcome;
use lockstep_protocol::amqp091::{HEARTBEAT_FRAME, Method, MethodId};
use lockstep_protocol::peer::ConnectionFacts;
use lockstep_protocol::{Code, Fault, Name};
use ractor::ActorCell;
use socket::{Incoming, Outgoing};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::io::DuplexStream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

/// How long a client has to take the broker's `connection.close`, and to answer it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Without heartbeats, the pulse only gives idle buffers back.
const PULSE_WITHOUT_HEARTBEATS: Duration = Duration::from_secs(30);

/// A pulse is half a heartbeat, and a client may miss two heartbeats.
const SILENT_PULSES_MAX: u32 = 4;

const PIPE_BYTES: usize = 256 << 10;

struct Connection {
    /// First, so that it is dropped first and the channels see that nobody is listening.
    inbox: UnboundedReceiver<ToClient>,
    client: Arc<Client>,
    incoming: Incoming,
    outgoing: Outgoing,
    facts: Box<ConnectionFacts>,
    channels: BTreeMap<u16, frames::Slot>,
    /// The channels that have inputs to be sent.
    touched: Vec<u16>,
    /// The next frame is a publish, which has to wait.
    is_held_up: bool,
    is_told_blocked: bool,
    silent_pulses: u32,
    was_leaderless: bool,
}

/// Why a connection is over.
enum End {
    SocketLost,
    ClosedByClient,
    Fault(Fault, MethodId),
}

impl From<Fault> for End {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault, MethodId::default())
    }
}

impl From<std::io::Error> for End {
    fn from(_: std::io::Error) -> Self {
        Self::SocketLost
    }
}

pub(crate) fn listen(
    parent: &ActorCell,
    context: Arc<Context>,
    acceptor: Arc<dyn Acceptor>,
    tls: Option<Arc<dyn Tls>>,
) -> ActorCell {
    let is_full = AtomicBool::new(false);
    spawn_listener(parent, acceptor, move |socket| {
        let (context, tls, sockets) = (context.clone(), tls.clone(), &context.census.sockets);
        let place = sockets.has_room().then(|| sockets.take(1));
        if !is_full.swap(place.is_none(), Ordering::Relaxed) && place.is_none() {
            tracing::warn!(
                "refusing connections beyond {}; raise the limit on open files",
                context.settings.connections_max
            );
        }
        async move {
            if let Some(_place) = place
                && let Some(socket) = Box::pin(handshake::secure(tls, socket)).await
            {
                serve(context, socket, None).await;
            }
        }
    })
}

/// A connection that stays in this process. With no user, only plugins restrict it.
pub(crate) fn open_within(parent: &ActorCell, context: Arc<Context>, user: Option<Name>) -> DuplexStream {
    let (near, far) = tokio::io::duplex(PIPE_BYTES);
    let (reader, writer) = tokio::io::split(far);
    // No packet can come from such an address, and it gives the connection a name of its own.
    let [a, b, c, d, e] = context.platform.random();
    let (remote, local) = (([0, a, b, c], u16::from_be_bytes([d, e])).into(), ([0; 4], 0).into());
    let visitor = Visitor { is_listed: user.is_some(), user: user.unwrap_or_default(), remote };
    let socket = Socket { reader: Box::new(reader), writer: Box::new(writer), remote, local, tls: None };
    spawn_task(parent, serve(context, socket, Some(visitor)));
    near
}

async fn serve(context: Arc<Context>, Socket { reader, writer, remote, local, tls }: Socket, known: Option<Visitor>) {
    let (mut incoming, mut outgoing) = (Incoming::new(reader), Outgoing::new(writer));
    let ends = handshake::Ends { remote, local, tls, known };
    let opened = match Box::pin(handshake::perform(&context, &mut incoming, &mut outgoing, ends)).await {
        Ok(Outcome::Relayed(wire, name)) => return Box::pin(relay::run(context, incoming, outgoing, wire, name)).await,
        Ok(Outcome::Opened(opened)) => Ok(opened),
        Err(end) => Err(end),
    };
    attend(context, incoming, outgoing, remote, opened).await;
}

/// For a client that has logged in at another node.
pub(crate) async fn serve_relayed(
    context: Arc<Context>,
    socket: Socket,
    replica: Arc<Replica>,
    facts: ConnectionFacts,
    is_listed: bool,
) {
    let (mut outgoing, remote) = (Outgoing::new(socket.writer), facts.remote);
    let opened = handshake::open(&context, &mut outgoing, replica, facts, is_listed);
    attend(context, Incoming::new(socket.reader), outgoing, remote, opened).await;
}

async fn attend(
    context: Arc<Context>,
    mut incoming: Incoming,
    mut outgoing: Outgoing,
    remote: std::net::SocketAddr,
    opened: Result<handshake::Opened, End>,
) {
    let mut lingering = None;
    let end = match opened {
        Err(end) => end,
        Ok(handshake::Opened { replica, login, facts, place }) => {
            let _presence = Presence::begin(context.clone(), replica.group, login.user.clone(), remote);
            let (client, inbox) = Client::attach(context, replica.clone(), login);
            let listing = client.list_as(facts.name());
            let (channels, touched) = Default::default();
            let (is_held_up, is_told_blocked, silent_pulses, was_leaderless) = Default::default();
            let mut connection = Connection {
                inbox,
                client,
                incoming,
                outgoing,
                facts,
                channels,
                touched,
                is_held_up,
                is_told_blocked,
                silent_pulses,
                was_leaderless,
            };
            let Err(end) = connection.run().await;
            drop((listing, place));
            connection.dispatch();
            let Connection { mut inbox, client, channels, .. } = connection;
            (incoming, outgoing) = (connection.incoming, connection.outgoing);
            if !matches!(end, End::ClosedByClient) {
                inbox.close();
            }
            drop(channels);
            // A node that is stopping waits for this, and so for the client to have been told why.
            lingering = Some(client).filter(|_| !replica.is_serving());
            match end {
                End::ClosedByClient => tokio::select! {
                    biased;
                    reason = replica.dismissed() => Code::ConnectionForced.because(reason).into(),
                    end = wait_for_channels(&mut inbox) => end,
                    () = incoming.skip_to_end() => End::SocketLost,
                },
                end => end,
            }
        }
    };
    if let (End::Fault(fault, _), None) = (&end, &lingering) {
        tracing::warn!("closing the connection from {remote}: {fault}");
    }
    let _ = timeout(CLOSE_TIMEOUT, take_leave(end, &mut incoming, &mut outgoing)).await;
    drop(lingering);
}

/// `connection.close-ok` promises that all that came before it has been applied.
async fn wait_for_channels(inbox: &mut UnboundedReceiver<ToClient>) -> End {
    while let Some(message) = inbox.recv().await {
        if let ToClient::Ended { channel, ending: crate::channel::Ending::Lost } = message {
            return output::channel_lost(channel).into();
        }
    }
    End::ClosedByClient
}

async fn take_leave(end: End, incoming: &mut Incoming, outgoing: &mut Outgoing) -> Result<(), End> {
    match end {
        End::SocketLost => Ok(()),
        End::ClosedByClient => Ok(outgoing.send(&Method::ConnectionCloseOk).await?),
        End::Fault(fault, MethodId(class, method)) => {
            let close =
                Method::ConnectionClose { code: fault.code.number(), text: output::reply_text(&fault), class, method };
            outgoing.send(&close).await?;
            // Closing a socket with unread input resets it, and the client might never learn why.
            match incoming.skip_to_close().await? {
                Method::ConnectionCloseOk => Ok(()),
                _ => Ok(outgoing.send(&Method::ConnectionCloseOk).await?),
            }
        }
    }
}

impl Connection {
    async fn run(&mut self) -> Result<std::convert::Infallible, End> {
        let client = self.client.clone();
        let mut dismissed = pin!(client.replica.dismissed());
        let period = self.heartbeat().map_or(PULSE_WITHOUT_HEARTBEATS, |heartbeat| heartbeat / 2);
        let mut pulse = interval_at(Instant::now() + period, period);
        pulse.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Only now that it is listed, so that no change is missed.
        self.review()?;
        self.take_frames()?;
        loop {
            let may_read = !self.is_held_up && client.requests.has_room();
            tokio::select! {
                biased;
                reason = &mut dismissed => return Err(Code::ConnectionForced.because(reason).into()),
                _ = pulse.tick() => self.on_pulse(may_read && !self.outgoing.is_clogged())?,
                Some(message) = self.inbox.recv() => {
                    self.take_message(message)?;
                    while let Ok(message) = self.inbox.try_recv() {
                        self.take_message(message)?;
                    }
                }
                progress = socket::transfer(&mut self.incoming, may_read && !self.outgoing.is_clogged(), &mut self.outgoing) => {
                    if progress?.has_read {
                        self.silent_pulses = 0;
                        self.take_frames()?;
                    }
                }
                () = wait_to_read(&client, self.is_held_up, self.is_told_blocked), if !may_read => self.take_frames()?,
            }
        }
    }

    fn heartbeat(&self) -> Option<Duration> {
        (self.facts.heartbeat_seconds > 0).then(|| Duration::from_secs(self.facts.heartbeat_seconds.into()))
    }

    fn on_pulse(&mut self, is_reading: bool) -> Result<(), End> {
        let is_leaderless = self.client.login.is_link && self.client.replica.status().leader.is_none();
        if std::mem::replace(&mut self.was_leaderless, is_leaderless) && is_leaderless {
            return Err(Code::ConnectionForced.because("this node cannot reach a majority of its cluster").into());
        }
        let has_written = self.outgoing.take_activity();
        if self.silent_pulses > 0 {
            self.incoming.shrink();
        }
        // A client that is not being read cannot be blamed for silence, but it can for taking nothing.
        let is_taking = has_written || self.outgoing.is_empty();
        self.silent_pulses = if is_reading || !is_taking { self.silent_pulses.saturating_add(1) } else { 0 };
        match self.heartbeat() {
            Some(_) if self.silent_pulses > SILENT_PULSES_MAX => {
                tracing::warn!("closing the connection from {}: it has missed two heartbeats", self.facts.remote);
                return Err(End::SocketLost);
            }
            None if is_reading => return Ok(()),
            // Only a write can show that a client that is not being read has gone.
            _ => {}
        }
        if !has_written && self.outgoing.is_empty() {
            self.outgoing.buffer.extend_from_slice(HEARTBEAT_FRAME);
        }
        Ok(())
    }
}

async fn wait_to_read(client: &Client, is_held_up: bool, is_told_blocked: bool) {
    match (is_held_up, is_told_blocked) {
        (true, true) => client.context.alarms.cleared().await,
        (true, false) => tokio::select! {
            biased;
            () = client.context.alarms.raised() => {}
            () = client.replica.publish_budget.wait_for_room() => {}
        },
        (false, _) => client.requests.wait_for_room().await,
    }
}
