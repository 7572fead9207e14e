//! The adapter for AMQP 0-9-1. Each of the client's channels is one of the broker's.
//!
//! A channel's replies come in the order of its requests, so each is matched with the oldest awaited method.

mod assembly;
mod events;
mod frames;
mod handshake;
mod requests;

use super::FRAME_BYTES_MAX;
use super::adapter::{Adapter, End, Heartbeats, Io, Wait};
use crate::channel::Login;
use crate::consumer::Format;
use crate::runtime::Guard;
use crate::shared::replica::NO_MAJORITY;
use lockstep_protocol::channel::{Event, Label};
use lockstep_protocol::peer::{ConnectionFacts, ConnectionReport};
use lockstep_protocol::wire::amqp091::{
    FEEDS_CAPABILITY, Frame, FrameKind, HEARTBEAT_FRAME, Method, MethodId, ORIGINALS_CAPABILITY, content_header_bytes,
    put_method, reply_of, reply_text,
};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// The period without heartbeats, when it only serves to free idle buffers.
const PERIOD_WITHOUT_HEARTBEATS: Duration = Duration::from_secs(30);

pub(super) struct Amqp091 {
    io: Io,
    channels: BTreeMap<u16, Channel>,
    /// The channels that may have gathered requests.
    touched: Vec<u16>,
    /// The client is blocked for either of these: the alarm that its last publish met, or a replica without a majority.
    alarm: Option<&'static str>,
    is_cut_off: bool,
    hears_blocks: bool,
    /// The client passes messages of AMQP 1.0 on whole.
    takes_originals: bool,
    /// The client expects `basic.qos` to change the consumers that are running, and not only later ones.
    resizes_consumers: bool,
}

#[derive(Default)]
struct Channel {
    stage: Stage,
    assembly: assembly::Assembly,
    /// The method that answers each request that awaits its reply, unless the client wants none.
    awaited: VecDeque<Option<Method>>,
    last_confirmed: u64,
    /// The queue that an empty name stands for.
    last_queue: Option<Name>,
    resizes_consumers: bool,
}

#[derive(Default)]
enum Stage {
    /// The guard counts the channel against its limits.
    Open(#[expect(dead_code, reason = "it is only held")] Guard),
    /// The client has closed the channel, whose actor is still at work.
    Closing,
    /// The broker has closed the channel, and the client has yet to answer.
    #[default]
    Failed,
}

/// A fault that closes the connection, with the method that caused it.
#[derive(Debug, thiserror::Error)]
#[error("{}", reply_text(.0))]
pub(super) struct Exception(Fault, MethodId);

impl From<Fault> for Exception {
    fn from(fault: Fault) -> Self {
        Self(fault, MethodId::default())
    }
}

impl Adapter for Amqp091 {
    type Error = Exception;
    type Handshake = handshake::Negotiation;

    const RIGHTS_LOST: Cause = Cause::ConnectionForced;

    fn complete(login: Login, facts: &ConnectionFacts) -> Login {
        let format =
            Format { frame_max: Some(facts.frame_max), frame_overhead: content_header_bytes(&[]), ..login.format };
        let [hears_cancels, is_broker] =
            ["consumer_cancel_notify", FEEDS_CAPABILITY].map(|it| has_capability(facts, it));
        Login { hears_cancels, is_broker, format, ..login }
    }

    fn heartbeats(facts: &ConnectionFacts) -> Heartbeats {
        let interval = Some(Duration::from_secs(facts.heartbeat_seconds.into())).filter(|it| !it.is_zero());
        Heartbeats {
            frame: HEARTBEAT_FRAME,
            period: interval.map_or(PERIOD_WITHOUT_HEARTBEATS, |interval| interval / 2),
            is_expected_by_client: interval.is_some(),
            silence_max: interval.map(|interval| 2 * interval),
        }
    }

    fn silence(facts: &ConnectionFacts) -> End<Exception> {
        tracing::warn!("closing the connection from {}: it has missed two heartbeats", facts.client());
        End::Lost
    }

    fn new(io: Io) -> Self {
        // kombu, which runs on py-amqp, expects the specification's meaning from any broker not called RabbitMQ.
        let product = io.facts.client_properties.get("product").and_then(|value| value.as_string());
        let (hears_blocks, resizes_consumers) =
            (has_capability(&io.facts, "connection.blocked"), product == Some(b"py-amqp"));
        let (channels, touched, alarm, is_cut_off) = Default::default();
        let takes_originals = has_capability(&io.facts, ORIGINALS_CAPABILITY);
        Self { io, channels, touched, alarm, is_cut_off, hears_blocks, takes_originals, resizes_consumers }
    }

    fn io(&mut self) -> &mut Io {
        &mut self.io
    }

    fn take_input(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Exception>> {
        self.take_frames(input)
    }

    fn take_event(&mut self, channel: u16, event: Event, guard: Option<Guard>) -> Result<(), End<Exception>> {
        self.put_event(channel, event);
        self.io.output.guards.extend(guard);
        Ok(())
    }

    fn end_channel(&mut self, channel: u16, fault: Option<(Fault, Label)>) -> Result<(), End<Exception>> {
        self.put_end(channel, fault).map_err(End::Failed)
    }

    fn review(&mut self) {
        self.note_blocks(self.alarm, !self.io.broker.has_majority());
    }

    fn accept_secret(&mut self) {
        self.put(0, &Method::ConnectionUpdateSecretOk);
    }

    fn flush(&mut self) -> Result<(), End<Exception>> {
        self.dispatch();
        Ok(())
    }

    fn describe(&self, report: &mut ConnectionReport, _: bool) {
        report.is_blocked = self.why_blocked().is_some();
        report.channel_count = self.channels.values().filter(|it| matches!(it.stage, Stage::Open(_))).count() as u64;
    }

    fn put_close(error: Option<&Exception>, _: &ConnectionFacts, out: &mut Vec<u8>) {
        let close = error.map_or(Method::ConnectionCloseOk, |Exception(fault, MethodId(class, method))| {
            let (code, text) = reply_of(fault);
            Method::ConnectionClose { code, text, class: *class, method: *method }
        });
        put_method(out, 0, &close);
    }

    fn skip_to_close(input: &mut &[u8], out: &mut Vec<u8>) -> bool {
        while let Ok(Some(frame)) = Frame::parse(input, FRAME_BYTES_MAX as usize).inspect_err(|_| *input = &[]) {
            *input = &input[frame.wire_len()..];
            match ((frame.kind, frame.channel) == (FrameKind::Method, 0)).then(|| Method::parse(frame.payload)) {
                Some(Ok(Method::ConnectionClose { .. })) => put_method(out, 0, &Method::ConnectionCloseOk),
                Some(Ok(Method::ConnectionCloseOk)) => {}
                _ => continue,
            }
            return true;
        }
        false
    }
}

impl Amqp091 {
    /// Writes a method that the connection sends by itself, and not for an event.
    fn put(&mut self, channel: u16, method: &Method) {
        self.io.output.put_unbudgeted(|out| put_method(out, channel, method));
    }

    /// Records the reasons for blocking the client, and tells it if it has become blocked or unblocked.
    fn note_blocks(&mut self, alarm: Option<&'static str>, is_cut_off: bool) {
        let was_blocked = self.why_blocked().is_some();
        (self.alarm, self.is_cut_off) = (alarm, is_cut_off);
        if self.why_blocked().is_some() != was_blocked && self.hears_blocks {
            let blocked = self.why_blocked().map(|reason| Method::ConnectionBlocked { reason: reason.into() });
            self.put(0, &blocked.unwrap_or(Method::ConnectionUnblocked));
        }
    }

    fn why_blocked(&self) -> Option<&'static str> {
        self.is_cut_off.then_some(NO_MAJORITY).or(self.alarm)
    }
}

fn has_capability(facts: &ConnectionFacts, name: &str) -> bool {
    let capabilities = facts.client_properties.get("capabilities").and_then(|value| value.as_table());
    capabilities.and_then(|all| all.get(name)?.as_bool()) == Some(true)
}
