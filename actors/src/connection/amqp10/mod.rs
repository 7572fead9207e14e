//! The adapter for AMQP 1.0: sessions and links, over one of the broker's channels.
//!
//! With one channel, a transaction can span sessions, and all answers come in the order of their requests. A link or
//! session that is closing keeps its number until the channel has answered all before that, so an answer never finds
//! another in its place.

mod addresses;
mod attach;
mod deliveries;
mod events;
mod frames;
mod handshake;
mod inbound;
mod management;
mod nodes;
mod outbound;
mod requests;
mod responses;
mod session;
mod settlement;
mod subscriptions;
mod transactions;
mod transfers;

use super::adapter::{Adapter, Call, End, Heartbeats, Io, Wait};
use crate::auth::Rights;
use crate::channel::Login;
use crate::consumer::Format;
use crate::runtime::{Budget, Guard};
use lockstep_protocol::archive::Malformed;
use lockstep_protocol::channel::{Event, Label, Request};
use lockstep_protocol::peer::{ConnectionFacts, ConnectionReport, Protocol};
use lockstep_protocol::wire::amqp10::{Condition, Descriptor, EMPTY_FRAME, Failure, Verdict, Writer, put_frame};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

/// How long a client may be silent. It is asked to send something twice as often.
const SILENCE_MAX: Duration = Duration::from_secs(60);
const PERIOD_MAX: Duration = Duration::from_secs(10);
/// How much may wait for sessions' windows before all of the connection's deliveries are held back.
const BACKLOG_BYTES_MAX: usize = 256 << 20;
/// How many answers to `drain` and `echo` may wait for sessions' windows.
const WAITING_FLOWS_MAX: usize = 100_000;
/// The number of the one channel.
const CHANNEL: u16 = 0;

#[cfg(feature = "web-amqp")]
pub(super) const OVER_WEBSOCKET: super::websocket::Subprotocol = super::websocket::Subprotocol {
    names: &["amqp"],
    prefers_text: false,
    message_len: |bytes| {
        let start = bytes.first_chunk()?;
        Some(if start == b"AMQP" { 8 } else { u32::from_be_bytes(*start) as usize }).filter(|len| *len <= bytes.len())
    },
    follows_login: |message| message == lockstep_protocol::wire::amqp10::PROTOCOL_HEADER,
};

pub(super) struct Amqp10 {
    sessions: BTreeMap<u16, session::Session>,
    shared: Shared,
    /// What may still be read of messages that were on their way when publishers were blocked.
    grace_bytes: usize,
    /// The client has sent its `close`, whose answer follows the answers to all that came before it.
    is_closing: bool,
}

/// The state that a connection's sessions share.
struct Shared {
    io: Io,
    /// The user's rights, unless they allow any publish.
    publishing_rights: Option<Arc<Rights>>,
    requests: requests::Requests,
    transactions: transactions::Transactions,
    /// The queues that the anonymous relay has declared for JMS's senders, each with its topic.
    declared: BTreeSet<(Name, Option<Name>)>,
    /// The links whose credit waits for [`Adapter::wake`].
    with_early_credit: Vec<LinkId>,
    backlogs: Budget,
    waiting_flows: Budget,
    /// An alarm is on, so only coordinators and the management node give credit.
    is_blocked: bool,
    /// Why a frame could not be sent. No later frame is, and the connection ends.
    oversized: Option<Failure>,
}

/// A session's channel, and a link's handle.
type LinkId = (u16, u32);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Stage {
    Opening,
    Open,
    /// The broker's last frame waits for the channel to have answered all before it.
    Closing,
    /// The broker's last frame has been sent, and the client has yet to answer.
    Closed,
}

/// What a flow says of a link.
#[derive(Default)]
struct LinkState {
    handle: u32,
    count: u32,
    credit: u32,
    is_drained: bool,
    /// Whether the link is its queue's single active consumer, if that is news.
    is_active: Option<bool>,
}

impl From<Failure> for End<Failure> {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Malformed> for End<Failure> {
    fn from(error: Malformed) -> Self {
        Self::Failed(error.into())
    }
}

impl Adapter for Amqp10 {
    type Error = Failure;
    type Handshake = handshake::Negotiation;

    const RIGHTS_LOST: Cause = Cause::AccessRefused;

    fn complete(login: Login, _: &ConnectionFacts) -> Login {
        Login {
            outlives_errors: true,
            format: Format { counts_every_redelivery: true, shows_turns: true, ..login.format },
            ..login
        }
    }

    fn heartbeats(facts: &ConnectionFacts) -> Heartbeats {
        let idle_max = match facts.protocol {
            Protocol::Amqp10 { idle_millis: millis @ 1.., .. } => Some(Duration::from_millis(millis.into())),
            _ => None,
        };
        // A heartbeat is left out after a write, so two periods have to fit.
        let period = idle_max.map_or(PERIOD_MAX, |idle_max| PERIOD_MAX.min(idle_max / 3));
        // The first silent period may be almost over when it begins.
        let silence_max = Some(SILENCE_MAX + period - Duration::from_millis(1));
        Heartbeats { frame: EMPTY_FRAME, period, is_expected_by_client: idle_max.is_some(), silence_max }
    }

    fn silence(_: &ConnectionFacts) -> End<Failure> {
        let cause = format!("the client has been silent for {} s, twice the idle-time-out", SILENCE_MAX.as_secs());
        Condition::RESOURCE_LIMIT_EXCEEDED.because(cause).into()
    }

    fn new(mut io: Io) -> Self {
        io.calls.push((CHANNEL, Call::Open));
        let (publishing_rights, requests, transactions, declared, with_early_credit, is_blocked, oversized) =
            Default::default();
        let backlogs = Budget::new(BACKLOG_BYTES_MAX);
        let mut shared = Shared {
            io,
            publishing_rights,
            requests,
            transactions,
            declared,
            with_early_credit,
            backlogs,
            waiting_flows: Budget::new(WAITING_FLOWS_MAX),
            is_blocked,
            oversized,
        };
        shared.requests.ask(Request::SelectConfirms, requests::Awaited::Nothing);
        Self { sessions: BTreeMap::new(), shared, grace_bytes: 0, is_closing: false }
    }

    fn io(&mut self) -> &mut Io {
        &mut self.shared.io
    }

    fn take_input(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Failure>> {
        self.take_frames(input)
    }

    fn take_event(&mut self, _: u16, event: Event, guard: Option<Guard>) -> Result<(), End<Failure>> {
        self.put_event(event, guard);
        if self.is_closing && self.shared.requests.awaited.is_empty() { Err(End::ClosedByClient) } else { Ok(()) }
    }

    fn end_channel(&mut self, _: u16, fault: Option<(Fault, Label)>) -> Result<(), End<Failure>> {
        Err(fault.map_or(End::Lost, |(fault, _)| fault.into()))
    }

    /// Renews the rights for publishes, which are checked as they come. The channel checks the consumers' rights.
    fn review(&mut self) {
        self.shared.publishing_rights = self.shared.io.broker.publishing_rights();
        self.set_blocked(self.shared.io.broker.alarm().is_some());
    }

    fn wake(&mut self) {
        for (channel, handle) in std::mem::take(&mut self.shared.with_early_credit) {
            let Some(session) = self.sessions.get_mut(&channel) else { continue };
            session.outbound(handle).into_iter().for_each(|link| link.has_early_credit = false);
            session.dirty.insert(handle);
            session.catch_up(&mut self.shared);
        }
    }

    fn flush(&mut self) -> Result<(), End<Failure>> {
        self.shared.io.calls.extend(self.shared.requests.take().map(|requests| (CHANNEL, Call::Send(requests))));
        self.shared.oversized.clone().map_or(Ok(()), |oversized| Err(oversized.into()))
    }

    fn describe(&self, report: &mut ConnectionReport, with_channels: bool) {
        let sessions = || self.sessions.values().filter(|session| session.stage == Stage::Open);
        report.is_blocked = self.shared.is_blocked || !self.shared.io.broker.has_majority();
        report.channel_count = sessions().count() as u64;
        report.sessions = sessions().filter(|_| with_channels).map(session::describe_session).collect();
    }

    fn put_close(failure: Option<&Failure>, _: &ConnectionFacts, out: &mut Vec<u8>) {
        put_frame(out, 0, Descriptor::Close, |fields| _ = fields.maybe(failure, Writer::failure));
    }
}

fn container_id(facts: &ConnectionFacts) -> &[u8] {
    if let Protocol::Amqp10 { container_id, .. } = &facts.protocol { container_id } else { &[] }
}

impl Shared {
    fn container_id(&self) -> &[u8] {
        container_id(&self.io.facts)
    }

    fn put(&mut self, channel: u16, descriptor: Descriptor, fill: impl FnOnce(&mut Writer)) {
        let (start, limit) = (self.io.output.bytes.len(), self.io.facts.frame_max as usize);
        self.io.output.put_unbudgeted(|out| put_frame(out, channel, descriptor, fill));
        let bytes = self.io.output.bytes.len() - start;
        if bytes > limit {
            let cause = format!("an answer needs a frame of {bytes} bytes, and the client's max-frame-size is {limit}");
            self.oversized.get_or_insert(Condition::FRAME_SIZE_TOO_SMALL.because(cause));
        }
        if self.oversized.is_some() {
            self.io.output.bytes.truncate(start);
        }
    }

    /// Settles a run of deliveries, which the broker either received or sent.
    fn put_disposition(&mut self, channel: u16, is_receiver: bool, [first, last]: [u32; 2], verdict: Option<Verdict>) {
        self.put(channel, Descriptor::Disposition, |fields| {
            fields.bool(is_receiver).uint(first).uint(last).bool(true).maybe(verdict, Writer::verdict);
        });
    }
}

/// Parses a transaction's id. A malformed one becomes zero, which no transaction has.
fn transaction_id(id: &[u8]) -> u64 {
    id.try_into().map_or(0, u64::from_be_bytes)
}
