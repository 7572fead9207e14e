//! The connection driver, which runs any protocol's adapter on an open connection.
//!
//! It owns the socket, the heartbeats and the channels' handles. It reads only while the client's requests have room,
//! and it answers a client's close only once all that came before it has been applied.

use super::adapter::{Adapter, Call, End, Handshake, Heartbeats, Io, Output, Wait};
use super::admission::{Admitted, LocalClient, identity, shortened};
use super::coalescing::{Coalescing, READ_PAUSE};
use super::socket::Duplex;
use super::{CLOSE_TIMEOUT, HANG_UP_TIMEOUT};
use crate::auth;
use crate::auth::Proof;
use crate::channel::{ChannelHandle, Client, RELAY_LOSS_WAIT};
use crate::shared::context::{ACTING_USER, Context};
use crate::shared::mailboxes::{Description, Ending, ToClient};
use crate::shared::replica::{Majority, NO_MAJORITY};
use lockstep_protocol::peer::{ConnectionFacts, ConnectionReport};
use lockstep_protocol::{Cause, Fault};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, MissedTickBehavior, Sleep, interval_at, sleep, timeout};

/// The limit on the connection's own unwritten frames. Only a client that never reads comes to it.
const UNBUDGETED_BYTES_MAX: usize = 1 << 20;

struct Driver<A> {
    /// The inbox is dropped first, so that the channels see that nobody is listening.
    inbox: UnboundedReceiver<ToClient>,
    channels: BTreeMap<u16, ChannelHandle>,
    adapter: A,
    client: Arc<Client>,
    socket: Duplex,
    wait: Option<Wait>,
    silent_periods: u32,
    was_leaderless: bool,
}

/// Serves a client that has been admitted, from the answer to its open until its socket is closed.
pub(super) async fn serve<A: Adapter>(context: Arc<Context>, mut socket: Duplex, admitted: Admitted) {
    let mut output = Output::default();
    let local = admitted.admit_here(&context, A::complete);
    A::Handshake::put_open(&identity(&context), &admitted.facts, local.is_ok(), &mut output.bytes);
    let LocalClient { client, inbox, listing, presence } = match local {
        Ok(local) => local,
        Err(fault) => {
            let end = End::Failed(A::Handshake::refusal_to_open(fault));
            return close::<A>(end, &admitted.facts, true, socket, output).await;
        }
    };
    let mut adapter = A::new(Io {
        broker: client.clone(),
        facts: { admitted }.facts,
        output,
        calls: Vec::new(),
        new_secret: None,
        wakes_after: None,
    });
    let facts = &mut adapter.io().facts;
    facts.client_properties = shortened(&facts.client_properties);
    tracing::info!("{} has logged in", facts.client());
    publish_event(&context, "connection.created", facts);
    let (channels, wait, silent_periods, was_leaderless) = Default::default();
    let mut driver = Driver { inbox, channels, adapter, client, socket, wait, silent_periods, was_leaderless };
    let Err(mut end) = driver.run().await;
    drop(listing);
    let _ = driver.flush();
    let facts = driver.adapter.io().facts.clone();
    publish_event(&context, "connection.closed", &facts);
    if matches!(end, End::Lost) {
        tracing::warn!("{} has gone without closing its connection", facts.client());
    }
    if matches!(end, End::Lost) && driver.client.login.relay.is_some() {
        tokio::time::sleep(RELAY_LOSS_WAIT).await;
    }
    let Driver { mut inbox, channels, mut adapter, client, .. } = driver;
    (socket, output) = (driver.socket, std::mem::take(&mut adapter.io().output));
    if !matches!(end, End::ClosedByClient) {
        inbox.close();
    }
    drop((channels, adapter));
    let replica = client.replica.clone();
    // A stopping node waits for the client to be dropped, and so for it to have been told why.
    let lingering = Some(client).filter(|_| !replica.is_serving());
    if let End::ClosedByClient = end {
        end = tokio::select! {
            biased;
            reason = replica.dismissed() => Cause::ConnectionForced.because(reason).into(),
            lost = wait_for_channels(&mut inbox) => lost.map_or(End::ClosedByClient, End::from),
            () = socket.skip_to_end() => End::Lost,
        };
    }
    drop((presence, replica, inbox));
    close::<A>(end, &facts, lingering.is_none(), socket, output).await;
}

fn publish_event(context: &Context, key: &str, facts: &ConnectionFacts) {
    context.publish_connection_event(key, facts, |headers| {
        let headers = headers.with_string("name", facts.name()).with_string("type", "network");
        let headers = headers.with_string("user", &*facts.user).with_string(ACTING_USER, &*facts.user);
        let numbers = [
            ("channel_max", facts.channel_max.into()),
            ("frame_max", facts.frame_max.into()),
            ("timeout", facts.heartbeat_seconds.into()),
            ("connected_at", facts.opened_wall_millis as i64),
        ];
        let headers = numbers.into_iter().fold(headers, |all, (name, number)| all.with_integer(name, number));
        headers.with("client_properties", facts.client_properties.as_value())
    });
}

/// Writes the protocol's close, and waits for the client to finish.
pub(super) async fn close<A: Adapter>(
    end: End<A::Error>,
    facts: &ConnectionFacts,
    logs_error: bool,
    mut socket: Duplex,
    mut output: Output,
) {
    let error = match end {
        End::Lost => return,
        End::ClosedByClient => None,
        End::Failed(error) => Some(error),
    };
    if let Some(error) = error.as_ref().filter(|_| logs_error) {
        tracing::warn!("closing the connection from {}: {error}", facts.client());
    }
    let before = output.bytes.len();
    A::put_close(error.as_ref(), facts, &mut output.bytes);
    let (is_closed_by_client, has_close) = (error.is_none(), output.bytes.len() > before);
    let closing = async {
        socket.write_all(&mut output).await?;
        // Closing a socket with unread input resets it, and the client might never learn why.
        if is_closed_by_client {
            socket.skip_to_end().await;
            return Ok(());
        }
        while has_close && !socket.take(|input| A::skip_to_close(input, &mut output.bytes)) {
            socket.read_some().await?;
        }
        socket.write_all(&mut output).await
    };
    let _ = timeout(if is_closed_by_client { HANG_UP_TIMEOUT } else { CLOSE_TIMEOUT }, closing).await;
}

/// Resolves once every channel has ended, or with the fault of one whose last requests may not have been applied.
async fn wait_for_channels(inbox: &mut UnboundedReceiver<ToClient>) -> Option<Fault> {
    loop {
        if let ToClient::Ended { channel, ending: Ending::Lost } = inbox.recv().await? {
            return Some(channel_lost(channel));
        }
    }
}

fn channel_lost(channel: u16) -> Fault {
    Cause::InternalError.because(format!("channel {channel} crashed; its messages have been returned"))
}

impl<A: Adapter> Driver<A> {
    async fn run(&mut self) -> Result<Infallible, End<A::Error>> {
        let (client, heartbeats) = (self.client.clone(), A::heartbeats(&self.adapter.io().facts));
        let mut dismissed = pin!(client.replica.dismissed());
        let mut periods = interval_at(Instant::now() + heartbeats.period, heartbeats.period);
        periods.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The connection is listed by now, so no later change is missed.
        self.review()?;
        self.take_input()?;
        let (mut expiry, mut coalescing, mut pause) = (self.expiry(), Coalescing::default(), None::<Pin<Box<Sleep>>>);
        let mut wake = None::<Pin<Box<Sleep>>>;
        loop {
            self.flush()?;
            if let Some(time) = self.adapter.io().wakes_after.take() {
                wake.get_or_insert_with(|| Box::pin(sleep(time)));
            }
            if let Some(secret) = self.adapter.io().new_secret.take() {
                Box::pin(self.renew_login(secret)).await?;
                expiry = self.expiry();
                continue;
            }
            let (output, has_room) = (&mut self.adapter.io().output, self.wait.is_none() && client.requests.has_room());
            let may_read = has_room && output.unbudgeted <= UNBUDGETED_BYTES_MAX;
            let is_paused = pause.is_some();
            tokio::select! {
                biased;
                reason = &mut dismissed => return Err(self.give_up(Cause::ConnectionForced.because(reason))),
                () = async { expiry.as_mut().expect("it is there").await }, if expiry.is_some() => {
                    return Err(self.give_up(A::RIGHTS_LOST.because("the token has expired")));
                }
                _ = periods.tick() => self.beat(&heartbeats, may_read)?,
                () = async { pause.as_mut().expect("it is there").await }, if is_paused => pause = None,
                () = async { wake.as_mut().expect("it is there").await }, if wake.is_some() => {
                    wake = None;
                    self.adapter.wake();
                }
                Some(message) = self.inbox.recv() => {
                    coalescing.note_answer();
                    self.take_message(message)?;
                    while let Ok(message) = self.inbox.try_recv() {
                        self.take_message(message)?;
                    }
                    if self.wait.is_some() {
                        self.take_input()?;
                    }
                }
                has_read = self.socket.transfer(may_read && !is_paused, output) => {
                    if has_read? {
                        let pauses = coalescing.note_read(Instant::now(), self.socket.bytes_received);
                        pause = (pauses && !self.socket.has_filled_input()).then(|| Box::pin(sleep(READ_PAUSE)));
                        self.silent_periods = 0;
                        self.take_input()?;
                    }
                }
                () = wait_to_read(&client, self.wait), if !has_room => self.take_input()?,
            }
        }
    }

    /// A timer for the end of the client's token, if it has logged in with one.
    fn expiry(&self) -> Option<Pin<Box<Sleep>>> {
        let expires = self.client.authority.lock().external()?.expires?;
        Some(Box::pin(sleep(Duration::from_millis(expires.saturating_sub(self.client.context.platform.wall_millis())))))
    }

    /// Takes the rights of a new token. As in RabbitMQ, the new secret of any other login is ignored.
    async fn renew_login(&mut self, secret: Vec<u8>) -> Result<(), End<A::Error>> {
        if self.expiry().is_some() {
            let (client, remote) = (self.client.clone(), self.adapter.io().facts.remote);
            let (metadata, user) = (client.context.metadata().await, &client.login.user);
            let refused = |reason: String| Cause::NotAllowed.because(format!("the new secret was refused: {reason}"));
            let renewed =
                auth::authenticate(&client.context, &metadata, user.clone(), Proof::Password(&secret), remote).await;
            let renewed = renewed.map_err(|refusal| refused(refusal.to_string()))?;
            if renewed.user != *user || renewed.authority.external().is_none_or(|it| it.expires.is_none()) {
                return Err(refused("it is not a token of the same user".into()).into());
            }
            *client.authority.lock() = renewed.authority;
            self.review()?;
        }
        self.adapter.accept_secret();
        self.take_input()
    }

    fn take_input(&mut self) -> Result<(), End<A::Error>> {
        self.wait = self.socket.take(|input| self.adapter.take_input(input))?;
        Ok(())
    }

    fn flush(&mut self) -> Result<(), End<A::Error>> {
        let result = self.adapter.flush();
        for (number, call) in self.adapter.io().calls.drain(..) {
            match call {
                Call::Open => drop(self.channels.insert(number, self.client.open_channel(number))),
                Call::Send(requests) => drop(self.channels.get(&number).map(|it| it.send(&self.client, requests))),
                Call::Close => drop(self.channels.remove(&number)),
            }
        }
        result
    }

    fn take_message(&mut self, message: ToClient) -> Result<(), End<A::Error>> {
        match message {
            ToClient::Events { channel, events, permit } => {
                events.into_iter().try_for_each(|(event, guard)| self.adapter.take_event(channel, event, guard))?;
                self.adapter.io().output.guards.push(Box::new(permit));
            }
            ToClient::Ended { channel, ending } => match (self.channels.remove(&channel), ending).1 {
                Ending::Closed => self.adapter.end_channel(channel, None)?,
                Ending::Failed(fault, label) => {
                    (fault.cause == Cause::InternalError).then(|| self.client.dismiss());
                    self.adapter.end_channel(channel, Some((fault, label)))?
                }
                Ending::Lost if self.client.replica.is_serving() => return Err(self.give_up(channel_lost(channel))),
                // The connection is about to hear why the replica has ended it.
                Ending::Lost => {}
            },
            ToClient::Close(fault) => return Err(self.give_up(fault)),
            ToClient::Review => self.review()?,
            ToClient::Alarm => self.adapter.review(),
            ToClient::Describe { with_channels, asker } => drop(asker.send(self.describe(with_channels))),
        }
        Ok(())
    }

    fn review(&mut self) -> Result<(), End<A::Error>> {
        if *self.client.replica.majority.lock() == Majority::Lost {
            return Err(self.give_up(Cause::ConnectionForced.because(NO_MAJORITY)));
        }
        self.client.renew_rights().map_err(|cause| self.give_up(A::RIGHTS_LOST.because(cause)))?;
        self.flush()?;
        self.channels.values().for_each(ChannelHandle::review);
        self.adapter.review();
        Ok(())
    }

    /// Ends the connection. If that is the broker's doing, it counts against none of the client's messages.
    fn give_up(&self, fault: Fault) -> End<A::Error> {
        if matches!(fault.cause, Cause::ConnectionForced | Cause::InternalError) {
            self.client.dismiss();
        }
        fault.into()
    }

    fn describe(&mut self, with_channels: bool) -> Description {
        let facts = *self.adapter.io().facts.clone();
        let Duplex { bytes_received, bytes_sent, .. } = self.socket;
        let (is_blocked, channel_count, channels, sessions, publishers) = Default::default();
        let mut report = ConnectionReport {
            facts,
            is_blocked,
            bytes_received,
            bytes_sent,
            channel_count,
            channels,
            sessions,
            publishers,
        };
        self.adapter.describe(&mut report, with_channels);
        (report, self.channels.values().filter(|_| with_channels).map(ChannelHandle::describe).collect())
    }

    /// Runs one heartbeat period. Silence is counted in periods, so a node that was paused does not blame its clients.
    fn beat(&mut self, heartbeats: &Heartbeats, is_reading: bool) -> Result<(), End<A::Error>> {
        let is_leaderless = self.client.login.is_broker && self.client.replica.status().leader.is_none();
        if std::mem::replace(&mut self.was_leaderless, is_leaderless) && is_leaderless {
            return Err(self.give_up(Cause::ConnectionForced.because(NO_MAJORITY)));
        }
        let Io { output, facts, .. } = self.adapter.io();
        let (has_written, is_idle) = (self.socket.take_activity(output), self.socket.has_written_all(output));
        if self.silent_periods > 0 {
            self.socket.shrink_input();
        }
        // A client that is not being read cannot be blamed for silence, but it can for taking nothing.
        let is_silent = is_reading || !(has_written || is_idle);
        self.silent_periods = if is_silent { self.silent_periods.saturating_add(1) } else { 0 };
        if heartbeats.silence_max.is_some_and(|limit| heartbeats.period * self.silent_periods > limit) {
            return Err(A::silence(facts));
        }
        // Only a write can show that a client that is not being read has gone.
        if !has_written && is_idle && (heartbeats.is_expected_by_client || !is_reading) {
            self.socket.put_heartbeat(heartbeats.frame);
        }
        Ok(())
    }
}

async fn wait_to_read(client: &Client, wait: Option<Wait>) {
    match wait {
        None => client.requests.wait_for_room().await,
        Some(Wait::RoomToPublish) => client.replica.publish_budget.wait_for_room().await,
        Some(Wait::Event) => std::future::pending().await,
    }
}
