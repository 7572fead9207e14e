//! The connection actor: one AMQP 0-9-1 socket, and the frames of its channels.

mod assembly;
mod frames;
mod handshake;
mod methods;
mod output;
mod oversight;

use super::admission::{Admitted, Ends, Outcome, Seated};
use super::socket::{Incoming, Outgoing};
use super::{CLOSE_TIMEOUT, HANG_UP_TIMEOUT, relay, socket};
use crate::channel::{Client, Login};
use crate::context::Context;
use crate::mailboxes::ToClient;
use crate::replica::NO_MAJORITY;
use lockstep_protocol::amqp091::{HEARTBEAT_FRAME, Method, MethodId};
use lockstep_protocol::peer::ConnectionFacts;
use lockstep_protocol::{Code, Fault};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout, timeout_at};

/// Without heartbeats, the pulse only gives idle buffers back.
const PULSE_WITHOUT_HEARTBEATS: Duration = Duration::from_secs(30);

/// A pulse is half a heartbeat, and a client may miss two heartbeats.
const SILENT_PULSES_MAX: u32 = 4;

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
    /// The client is blocked for either of these: the alarm that its last publish met, or a replica without a majority.
    alarm: Option<&'static str>,
    is_cut_off: bool,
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

pub(super) async fn serve(context: Arc<Context>, mut incoming: Incoming, mut outgoing: Outgoing, mut ends: Ends) {
    let handshake =
        timeout_at(ends.deadline, Box::pin(handshake::perform(&context, &mut incoming, &mut outgoing, &mut ends)));
    match handshake.await.unwrap_or(Err(End::SocketLost)) {
        Ok(Outcome::Here(admitted)) => attend(context, incoming, outgoing, admitted).await,
        Ok(Outcome::Relayed(wire, name)) => Box::pin(relay::run(context, incoming, outgoing, wire, name)).await,
        Err(end) => part(end, Some(ends.remote), &mut incoming, &mut outgoing).await,
    }
}

pub(super) async fn attend(context: Arc<Context>, mut incoming: Incoming, mut outgoing: Outgoing, admitted: Admitted) {
    let (remote, frame_max) = (admitted.facts.remote, Some(admitted.facts.frame_max));
    let describe = |login, properties: &_| handshake::describe(Login { frame_max, ..login }, properties);
    let Seated { client, inbox, facts, listing, presence } = match admitted.seat(context, describe) {
        Ok(seated) => seated,
        Err(fault) => return part(handshake::refusal_to_open(fault), Some(remote), &mut incoming, &mut outgoing).await,
    };
    outgoing.put(0, &Method::ConnectionOpenOk);
    let (channels, touched) = Default::default();
    let (is_held_up, alarm, is_cut_off, silent_pulses, was_leaderless) = Default::default();
    let mut connection = Connection {
        inbox,
        client,
        incoming,
        outgoing,
        facts,
        channels,
        touched,
        is_held_up,
        alarm,
        is_cut_off,
        silent_pulses,
        was_leaderless,
    };
    let Err(end) = connection.run().await;
    drop(listing);
    connection.dispatch();
    let Connection { mut inbox, client, channels, mut incoming, mut outgoing, .. } = connection;
    match &end {
        End::Fault(Fault { code: Code::ConnectionForced | Code::InternalError, .. }, _) => client.dismiss(),
        End::SocketLost => client.wait_for_news_of_relay().await,
        _ => {}
    }
    if !matches!(end, End::ClosedByClient) {
        inbox.close();
    }
    drop(channels);
    let replica = client.replica.clone();
    // A node that is stopping waits for this, and so for the client to have been told why.
    let lingering = Some(client).filter(|_| !replica.is_serving());
    let end = match end {
        End::ClosedByClient => tokio::select! {
            biased;
            reason = replica.dismissed() => Code::ConnectionForced.because(reason).into(),
            end = wait_for_channels(&mut inbox) => end,
            () = incoming.skip_to_end() => End::SocketLost,
        },
        end => end,
    };
    drop((presence, replica, inbox));
    part(end, lingering.is_none().then_some(remote), &mut incoming, &mut outgoing).await;
}

/// A fault is logged if the client is named.
async fn part(end: End, remote: Option<SocketAddr>, incoming: &mut Incoming, outgoing: &mut Outgoing) {
    if let (End::Fault(fault, _), Some(remote)) = (&end, remote) {
        tracing::warn!("closing the connection from {remote}: {fault}");
    }
    let is_clients_wish = matches!(end, End::ClosedByClient);
    if matches!(timeout(CLOSE_TIMEOUT, take_leave(end, incoming, outgoing)).await, Ok(Ok(()))) && is_clients_wish {
        let _ = timeout(HANG_UP_TIMEOUT, incoming.skip_to_end()).await;
    }
}

/// `connection.close-ok` promises that all that came before it has been applied.
async fn wait_for_channels(inbox: &mut UnboundedReceiver<ToClient>) -> End {
    while let Some(message) = inbox.recv().await {
        if let ToClient::Ended { channel, ending: crate::mailboxes::Ending::Lost } = message {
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
                () = wait_to_read(&client, self.is_held_up, self.alarm.is_some()), if !may_read => self.take_frames()?,
            }
        }
    }

    fn heartbeat(&self) -> Option<Duration> {
        (self.facts.heartbeat_seconds > 0).then(|| Duration::from_secs(self.facts.heartbeat_seconds.into()))
    }

    fn on_pulse(&mut self, is_reading: bool) -> Result<(), End> {
        let is_leaderless = self.client.login.is_link && self.client.replica.status().leader.is_none();
        if std::mem::replace(&mut self.was_leaderless, is_leaderless) && is_leaderless {
            return Err(Code::ConnectionForced.because(NO_MAJORITY).into());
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

async fn wait_to_read(client: &Client, is_held_up: bool, has_met_alarm: bool) {
    match (is_held_up, has_met_alarm) {
        (true, true) => client.context.alarms.cleared().await,
        (true, false) => tokio::select! {
            biased;
            () = client.context.alarms.raised() => {}
            () = client.replica.publish_budget.wait_for_room() => {}
        },
        (false, _) => client.requests.wait_for_room().await,
    }
}
