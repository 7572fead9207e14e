//! The connection actor for AMQP 1.0: sessions and links, over one channel.
//!
//! With one channel, a transaction can span sessions, and all answers come in the order of their requests. A link or
//! session that is closing keeps its number until the channel has answered all before that, so an answer never finds
//! another in its place.

mod attach;
mod browser;
mod deliveries;
mod frames;
mod handshake;
mod inbound;
mod link;
mod outbound;
mod output;
mod oversight;
mod requests;
mod session;
mod settlement;
mod transactions;
mod transfers;

use super::admission::{Admitted, Ends, Outcome, Seated};
use super::socket::{Incoming, Outgoing};
use super::{CLOSE_TIMEOUT, HANG_UP_TIMEOUT, relay, socket};
use crate::auth::Rights;
use crate::channel::{Client, Login};
use crate::context::Context;
use crate::mailboxes::{Ending, ToClient};
use crate::runtime::Budget;
use lockstep_protocol::amqp10::{Condition, Descriptor, EMPTY_FRAME, Failure, Verdict, Writer, put_frame};
use lockstep_protocol::archive::Malformed;
use lockstep_protocol::peer::{ConnectionFacts, Protocol};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout, timeout_at};

/// A client is asked to send something twice as often.
const SILENCE_MAX: Duration = Duration::from_secs(60);

const PULSE_MAX: Duration = Duration::from_secs(10);

/// What may wait for sessions' windows before the whole connection's deliveries do.
const BACKLOG_BYTES_MAX: usize = 256 << 20;

struct Connection {
    /// First, so that it is dropped first and the channel sees that nobody is listening.
    inbox: UnboundedReceiver<ToClient>,
    incoming: Incoming,
    sessions: BTreeMap<u16, session::Session>,
    shared: Shared,
    /// What the next frame waits for.
    hold: Option<Hold>,
    /// What may still be read of messages that were on their way when publishers were blocked.
    grace_bytes: usize,
    last_heard: Instant,
}

/// What every session has a use for.
struct Shared {
    client: Arc<Client>,
    facts: Box<ConnectionFacts>,
    /// Absent if they let the user publish anything.
    publishing_rights: Option<Arc<Rights>>,
    outgoing: Outgoing,
    requests: requests::Requests,
    transactions: transactions::Transactions,
    backlogs: Budget,
    pages: JoinSet<browser::Page>,
    /// Counts those that are being read or written.
    pages_in_memory: Budget,
    /// Only transactions' coordinators are given credit.
    is_blocked: bool,
    /// Why a frame could not be sent. No later one is, and the connection ends.
    misfit: Option<Failure>,
}

#[derive(Clone, Copy, PartialEq)]
enum Hold {
    Room,
    EndOfAlarm,
    /// It would reuse the number of a link or session that is still closing.
    Answer,
}

/// Why a connection is over.
enum End {
    SocketLost,
    ClosedByClient,
    Failed(Failure),
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Malformed> for End {
    fn from(error: Malformed) -> Self {
        Self::Failed(error.into())
    }
}

impl From<std::io::Error> for End {
    fn from(_: std::io::Error) -> Self {
        Self::SocketLost
    }
}

pub(super) async fn serve(context: Arc<Context>, mut incoming: Incoming, mut outgoing: Outgoing, mut ends: Ends) {
    let handshake = timeout_at(ends.deadline, handshake::perform(&context, &mut incoming, &mut outgoing, &mut ends));
    match handshake.await.unwrap_or(Err(End::SocketLost)) {
        Ok(Outcome::Here(admitted)) => attend(context, incoming, outgoing, admitted).await,
        Ok(Outcome::Relayed(wire, name)) => relay::run(context, incoming, outgoing, wire, name).await,
        Err(end) => {
            handshake::put_open(&context, &mut outgoing, 0, false);
            part(end, Some(ends.remote), &mut incoming, &mut outgoing).await;
        }
    }
}

pub(super) async fn attend(context: Arc<Context>, mut incoming: Incoming, mut outgoing: Outgoing, admitted: Admitted) {
    let (remote, frame_max) = (admitted.facts.remote, admitted.facts.frame_max);
    let seated = admitted.seat(context.clone(), |login, _| Login { has_links: true, ..login });
    handshake::put_open(&context, &mut outgoing, frame_max, seated.is_ok());
    let seated = seated.map_err(Failure::from).and_then(|seated| {
        let renewed = seated.client.renew_rights();
        renewed.map(|()| seated).map_err(|cause| Condition::UNAUTHORIZED_ACCESS.because(cause))
    });
    let Seated { client, inbox, facts, listing, presence } = match seated {
        Ok(seated) => seated,
        Err(failure) => return part(failure.into(), Some(remote), &mut incoming, &mut outgoing).await,
    };
    let (requests, (publishing_rights, transactions, pages, is_blocked)) =
        (requests::Requests::open(&client), Default::default());
    let (backlogs, pages_in_memory) = (Budget::new(BACKLOG_BYTES_MAX), Budget::new(browser::PAGES_MAX));
    let shared = Shared {
        client,
        facts,
        publishing_rights,
        outgoing,
        requests,
        transactions,
        backlogs,
        pages,
        pages_in_memory,
        is_blocked,
        misfit: None,
    };
    let (sessions, last_heard) = (BTreeMap::new(), Instant::now());
    let mut connection = Connection { inbox, incoming, sessions, shared, hold: None, grace_bytes: 0, last_heard };
    let Err(mut end) = connection.run().await;
    drop(listing);
    if let End::ClosedByClient = end {
        end = connection.finish().await.err().unwrap_or(End::ClosedByClient);
    }
    connection.dispatch();
    let Connection {
        mut inbox,
        mut incoming,
        sessions,
        shared: Shared { client, mut outgoing, requests, pages, .. },
        ..
    } = connection;
    match &end {
        End::Failed(it) if [Condition::CONNECTION_FORCED, Condition::INTERNAL_ERROR].contains(&it.condition) => {
            client.dismiss()
        }
        End::SocketLost => client.wait_for_news_of_relay().await,
        _ => {}
    }
    if !matches!(end, End::ClosedByClient) {
        inbox.close();
    }
    drop((sessions, requests, pages));
    let replica = client.replica.clone();
    // A node that is stopping waits for this, and so for the client to have been told why.
    let lingering = Some(client).filter(|_| !replica.is_serving());
    if let End::ClosedByClient = end {
        end = tokio::select! {
            biased;
            reason = replica.dismissed() => Condition::CONNECTION_FORCED.because(reason).into(),
            () = async { while inbox.recv().await.is_some() {} } => End::ClosedByClient,
            () = incoming.skip_to_end() => End::SocketLost,
        };
    }
    drop((presence, replica, inbox));
    part(end, lingering.is_none().then_some(remote), &mut incoming, &mut outgoing).await;
}

/// A failure is logged if the client is named.
async fn part(end: End, remote: Option<SocketAddr>, incoming: &mut Incoming, outgoing: &mut Outgoing) {
    let failure = match end {
        End::SocketLost => return,
        End::ClosedByClient => None,
        End::Failed(failure) => Some(failure),
    };
    if let Some((failure, remote)) = failure.as_ref().zip(remote) {
        tracing::warn!("closing the connection from {remote}: {failure}");
    }
    put_frame(&mut outgoing.buffer, 0, Descriptor::Close, |fields| _ = fields.maybe(failure.as_ref(), Writer::failure));
    let farewell = async {
        // Closing a socket with unread input resets it, and the client might never learn why.
        if outgoing.flush().await.is_ok() {
            incoming.skip_to_end().await;
        }
    };
    let _ = timeout(if failure.is_some() { CLOSE_TIMEOUT } else { HANG_UP_TIMEOUT }, farewell).await;
}

impl Connection {
    async fn run(&mut self) -> Result<std::convert::Infallible, End> {
        let client = self.shared.client.clone();
        let (mut dismissed, mut alarm) = (pin!(client.replica.dismissed()), pin!(alarm_changes(&client, false)));
        // A pulse may be left out after a write, so two have to fit.
        let period = self.client_patience().map_or(PULSE_MAX, |patience| PULSE_MAX.min(patience / 3));
        let mut pulse = interval_at(Instant::now() + period, period);
        pulse.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.review()?;
        self.take_frames()?;
        loop {
            self.shared.misfit.clone().map_or(Ok(()), Err)?;
            self.dispatch();
            let has_room = self.hold.is_none() && client.requests.has_room();
            let may_read = has_room && !self.shared.outgoing.is_clogged();
            tokio::select! {
                biased;
                reason = &mut dismissed => return Err(Condition::CONNECTION_FORCED.because(reason).into()),
                _ = pulse.tick() => self.on_pulse(may_read)?,
                is_blocked = &mut alarm => {
                    alarm.set(alarm_changes(&client, is_blocked));
                    self.set_blocked(is_blocked);
                    self.take_frames()?;
                }
                Some(message) = self.inbox.recv() => {
                    self.take_message(message)?;
                    while let Ok(message) = self.inbox.try_recv() {
                        self.take_message(message)?;
                    }
                    if self.hold == Some(Hold::Answer) {
                        self.take_frames()?;
                    }
                }
                Some(page) = self.shared.pages.join_next() => self.take_page(page.map_err(|_| output::crashed())?),
                progress = socket::transfer(&mut self.incoming, may_read, &mut self.shared.outgoing) => {
                    if progress?.has_read {
                        self.last_heard = Instant::now();
                        self.take_frames()?;
                    }
                }
                () = wait_to_read(&client, self.hold), if !has_room => self.take_frames()?,
            }
        }
    }

    /// The answer to a close follows those to all that came before it.
    async fn finish(&mut self) -> Result<(), End> {
        let (client, Self { sessions, shared, .. }) = (self.shared.client.clone(), &mut *self);
        sessions.values_mut().for_each(|session| session.release_links(shared));
        shared.requests.ask_barrier(requests::Awaited::Nothing);
        while self.shared.requests.is_waiting() {
            self.dispatch();
            tokio::select! {
                biased;
                reason = client.replica.dismissed() => return Err(Condition::CONNECTION_FORCED.because(reason).into()),
                Some(message) = self.inbox.recv() => self.take_message(message)?,
                progress = socket::transfer(&mut self.incoming, true, &mut self.shared.outgoing) => {
                    progress?;
                    self.incoming.buffer.clear();
                }
            }
        }
        Ok(())
    }

    fn take_message(&mut self, message: ToClient) -> Result<(), Failure> {
        match message {
            ToClient::Outputs { outputs, permit, .. } => {
                outputs.into_iter().try_for_each(|output| self.take_output(output))?;
                self.shared.outgoing.guards.push(Box::new(permit));
                // Otherwise no write would come to release it.
                if self.shared.outgoing.is_empty() {
                    self.shared.outgoing.guards.clear();
                }
                Ok(())
            }
            ToClient::Ended { ending: Ending::Failed(fault, _), .. } | ToClient::Close(fault) => Err(fault.into()),
            // The connection is about to hear the reason.
            ToClient::Ended { .. } if !self.shared.client.replica.is_serving() => Ok(()),
            ToClient::Ended { .. } => Err(output::crashed()),
            ToClient::Review => self.review(),
            ToClient::Describe { with_channels, asker } => {
                let _ = asker.send(self.describe(with_channels));
                Ok(())
            }
        }
    }

    fn dispatch(&mut self) {
        self.shared.requests.dispatch(&self.shared.client);
    }

    fn client_patience(&self) -> Option<Duration> {
        match self.shared.facts.protocol {
            Protocol::Amqp10 { idle_millis: millis @ 1.., .. } => Some(Duration::from_millis(millis.into())),
            _ => None,
        }
    }

    fn on_pulse(&mut self, is_reading: bool) -> Result<(), End> {
        let (is_expected, outgoing) = (self.client_patience().is_some(), &mut self.shared.outgoing);
        let has_written = outgoing.take_activity();
        // A client that is not being read cannot be blamed for silence, but it can for taking nothing.
        if !is_reading && (has_written || outgoing.is_empty()) {
            self.last_heard = Instant::now();
        }
        let silence = self.last_heard.elapsed();
        if silence > SILENCE_MAX {
            let cause = format!("the client has been silent for {} s, twice the idle-time-out", SILENCE_MAX.as_secs());
            return Err(Condition::RESOURCE_LIMIT_EXCEEDED.because(cause).into());
        }
        if silence > PULSE_MAX {
            self.incoming.shrink();
        }
        // Only a write can show that a client that is not being read has gone.
        if !has_written && outgoing.is_empty() && (is_expected || !is_reading) {
            outgoing.buffer.extend_from_slice(EMPTY_FRAME);
        }
        Ok(())
    }
}

impl Shared {
    fn put(&mut self, channel: u16, descriptor: Descriptor, fill: impl FnOnce(&mut Writer)) {
        let (start, limit) = (self.outgoing.buffer.len(), self.facts.frame_max as usize);
        self.outgoing.put_unbudgeted(|out| put_frame(out, channel, descriptor, fill));
        let bytes = self.outgoing.buffer.len() - start;
        if bytes > limit {
            let cause = format!("an answer needs a frame of {bytes} bytes, and the client's max-frame-size is {limit}");
            self.misfit.get_or_insert(Condition::FRAME_SIZE_TOO_SMALL.because(cause));
        }
        if self.misfit.is_some() {
            self.outgoing.buffer.truncate(start);
        }
    }

    /// Settles a run of deliveries, which the broker either received or sent.
    fn put_disposition(&mut self, channel: u16, is_receiver: bool, [first, last]: [u32; 2], verdict: Option<Verdict>) {
        self.put(channel, Descriptor::Disposition, |fields| {
            fields.bool(is_receiver).uint(first).uint(last).bool(true).maybe(verdict, Writer::verdict);
        });
    }
}

/// Gives whether publishers are now blocked.
async fn alarm_changes(client: &Client, is_blocked: bool) -> bool {
    if is_blocked {
        client.context.alarms.cleared().await
    } else {
        client.context.alarms.raised().await
    }
    !is_blocked
}

async fn wait_to_read(client: &Client, hold: Option<Hold>) {
    match hold {
        None => client.requests.wait_for_room().await,
        Some(Hold::Room) => client.replica.publish_budget.wait_for_room().await,
        Some(Hold::EndOfAlarm | Hold::Answer) => std::future::pending().await,
    }
}
