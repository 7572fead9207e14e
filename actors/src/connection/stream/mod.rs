//! The adapter for RabbitMQ's stream protocol. All of a connection's publishers and subscriptions share one channel.
//!
//! Any node serves any stream, so the metadata names the node that is asked as every stream's leader.

mod handshake;
mod publishers;
mod questions;
mod subscriptions;
mod super_streams;

use super::adapter::{Adapter, Call, End, Heartbeats, Io, Wait};
use crate::channel::{Gatherer, Login};
use crate::runtime::Guard;
use lockstep_protocol::channel::{Event, Label};
use lockstep_protocol::peer::{ConnectionFacts, ConnectionReport};
use lockstep_protocol::wire::stream::{
    Code, Command, Frame, HEARTBEAT_FRAME, RESPONSE, Writer, key, put_frame, put_response,
};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::VecDeque;
use std::time::Duration;

const CHANNEL: u16 = 1;

/// The frame size that the broker proposes, as RabbitMQ does. It takes frames with a message of any allowed size.
const FRAME_BYTES: u32 = 1 << 20;

const PERIOD_WITHOUT_HEARTBEATS: Duration = Duration::from_secs(30);

/// The commands that a client may send. One client reads this list by position, and needs the publish second.
const COMMANDS: [u16; 19] = {
    use key::*;
    [
        DECLARE_PUBLISHER,
        PUBLISH,
        QUERY_SEQUENCE,
        DELETE_PUBLISHER,
        SUBSCRIBE,
        CREDIT,
        STORE_OFFSET,
        QUERY_OFFSET,
        UNSUBSCRIBE,
        CREATE,
        DELETE,
        METADATA,
        CLOSE,
        HEARTBEAT,
        ROUTE,
        PARTITIONS,
        STREAM_STATS,
        CREATE_SUPER_STREAM,
        DELETE_SUPER_STREAM,
    ]
};

/// The key and the correlation id of a request, which its response repeats.
type Asker = (u16, u32);

pub(super) struct StreamProtocol {
    io: Io,
    requests: Gatherer,
    questions: VecDeque<questions::Question>,
    publishers: publishers::Publishers,
    subscriptions: subscriptions::Subscriptions,
    is_blocked: bool,
    /// The correlation id of the login that is being renewed.
    renewal: u32,
}

impl Adapter for StreamProtocol {
    type Error = Fault;
    type Handshake = handshake::Negotiation;

    const RIGHTS_LOST: Cause = Cause::AccessRefused;

    fn complete(login: Login, _: &ConnectionFacts) -> Login {
        Login { outlives_errors: true, ..login }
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

    fn silence(facts: &ConnectionFacts) -> End<Fault> {
        tracing::warn!("closing the connection from {}: it has missed two heartbeats", facts.client());
        End::Lost
    }

    fn new(mut io: Io) -> Self {
        io.calls.push((CHANNEL, Call::Open));
        let (requests, questions, publishers, subscriptions, is_blocked, renewal) = Default::default();
        let mut adapter = Self { io, requests, questions, publishers, subscriptions, is_blocked, renewal };
        adapter.ask_unanswered(lockstep_protocol::channel::Request::SelectConfirms);
        adapter
    }

    fn io(&mut self) -> &mut Io {
        &mut self.io
    }

    fn take_input(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Fault>> {
        let (bytes_max, mut may_publish) = (self.io.broker.message_bytes_max() + FRAME_BYTES as usize, false);
        while let Some(frame) = Frame::parse(input, bytes_max)?.filter(|_| self.io.new_secret.is_none()) {
            if frame.key == key::PUBLISH && !may_publish {
                if let wait @ Some(_) = self.io.wait_to_publish(input.len(), &mut self.is_blocked) {
                    return Ok(wait);
                }
                may_publish = true;
            }
            *input = &input[frame.wire_len()..];
            let (id, command) = Command::parse(frame)?;
            self.take_command((frame.key, id), command)?;
            if self.should_rest() {
                return Ok(Some(Wait::Event));
            }
        }
        Ok(None)
    }

    fn take_event(&mut self, _: u16, event: Event, guard: Option<Guard>) -> Result<(), End<Fault>> {
        match event {
            Event::Confirmed { count, is_taken } => self.confirm(count, is_taken),
            Event::PublishDeclined(fault) => self.note_refusal(fault),
            Event::Reply(reply) => self.take_answer(Ok(reply)),
            Event::Declined(fault) => self.take_answer(Err(fault)),
            Event::Chunks { consumer, chunks } => self.deliver(&consumer, chunks),
            Event::Turn { consumer, is_active } => self.update_consumer(consumer, is_active),
            Event::Cancelled { consumer, .. } => self.lose_stream(&consumer),
            _ => unreachable!("nothing that leads to another event is asked for"),
        }
        self.io.output.guards.extend(guard);
        Ok(())
    }

    fn end_channel(&mut self, _: u16, fault: Option<(Fault, Label)>) -> Result<(), End<Fault>> {
        Err(fault.map_or_else(|| Cause::InternalError.because("the channel has ended"), |(fault, _)| fault).into())
    }

    fn review(&mut self) {
        self.is_blocked &= self.io.broker.alarm().is_some();
    }

    fn accept_secret(&mut self) {
        self.respond((key::SASL_AUTHENTICATE, self.renewal), Code::Ok, |_| {});
    }

    fn flush(&mut self) -> Result<(), End<Fault>> {
        self.pass_on_credit();
        self.io.calls.extend(self.requests.take().map(|requests| (CHANNEL, Call::Send(requests))));
        Ok(self.check_updates()?)
    }

    fn describe(&self, report: &mut ConnectionReport, _: bool) {
        report.is_blocked = self.is_blocked;
        report.publishers = self.publishers.describe();
    }

    fn put_close(error: Option<&Fault>, _: &ConnectionFacts, out: &mut Vec<u8>) {
        // The answer to a client's close has been written with its correlation id.
        // Clients connect again only after a hang-up, so a close is for their own mistakes, as in RabbitMQ.
        if let Some(fault) = error.filter(|it| !matches!(it.cause, Cause::ConnectionForced | Cause::InternalError)) {
            put_frame(out, key::CLOSE, |fields| {
                _ = fields.u32(1).u16(Code::from(fault.cause) as u16).string(&fault.text)
            });
        }
    }

    fn skip_to_close(input: &mut &[u8], _: &mut Vec<u8>) -> bool {
        while let Ok(Some(frame)) = Frame::parse(input, FRAME_BYTES as usize).inspect_err(|_| *input = &[]) {
            *input = &input[frame.wire_len()..];
            if frame.key & !RESPONSE == key::CLOSE {
                return true;
            }
        }
        false
    }
}

impl StreamProtocol {
    fn take_command(&mut self, asker: Asker, command: Command) -> Result<(), End<Fault>> {
        let taken = match command {
            Command::Publish { publisher, payloads } => return Ok(self.publish(publisher, payloads)?),
            Command::Heartbeat => Ok(()),
            Command::Close => {
                // The driver writes this once all that came before it has been applied.
                self.respond(asker, Code::Ok, |_| {});
                return Err(End::ClosedByClient);
            }
            Command::SaslAuthenticate { response, .. } => {
                let password = response.splitn(3, |byte| *byte == 0).nth(2).unwrap_or_default();
                (self.renewal, self.io.new_secret) = (asker.1, Some(password.into()));
                Ok(())
            }
            Command::CommandVersions => {
                let newest_version = |command| 1 + u16::from(command == key::PUBLISH);
                self.respond(asker, Code::Ok, |fields| {
                    fields.array(COMMANDS, |it, command| it.u16(command).u16(1).u16(newest_version(command)));
                });
                Ok(())
            }
            Command::DeclarePublisher { publisher, name, stream } => {
                self.declare_publisher(asker, publisher, name, stream)
            }
            Command::DeletePublisher(publisher) => self.delete_publisher(asker, publisher),
            Command::Subscribe { subscription, stream, start, credit, properties } => {
                self.subscribe(asker, subscription, (stream, start), credit, &properties)
            }
            Command::Unsubscribe(subscription) => self.unsubscribe(asker, subscription),
            Command::Credit { subscription, credit } => {
                self.add_credit(subscription, credit);
                Ok(())
            }
            Command::ConsumerUpdated(start) => {
                self.take_update(asker.1, start);
                Ok(())
            }
            Command::CreateSuperStream { name, partitions, keys, arguments } => {
                self.create_super_stream(asker, name, &partitions, &keys, &arguments)
            }
            Command::PeerProperties(_)
            | Command::SaslHandshake
            | Command::Tune { .. }
            | Command::Open(_)
            | Command::Closed => {
                return Err(Cause::CommandInvalid
                    .because(format!("command {:#06x} has no place here", asker.0))
                    .into());
            }
            question => self.take_question(asker, question),
        };
        taken.unwrap_or_else(|code| self.refuse(asker, code));
        Ok(())
    }

    fn put(&mut self, key: u16, fill: impl FnOnce(&mut Writer)) {
        self.io.output.put_unbudgeted(|out| put_frame(out, key, fill));
    }

    fn respond(&mut self, asker: Asker, code: Code, fill: impl FnOnce(&mut Writer)) {
        self.io.output.put_unbudgeted(|out| put_response(out, asker, code, fill));
    }

    /// Answers with an error, and with whatever empty fields the response has to have.
    fn refuse(&mut self, asker: Asker, code: Code) {
        match asker.0 {
            key::STORE_OFFSET => tracing::warn!("an offset of {} was not stored: {code:?}", self.io.facts.client()),
            key::QUERY_OFFSET | key::QUERY_SEQUENCE => self.respond(asker, code, |fields| _ = fields.u64(0)),
            key::STREAM_STATS | key::PARTITIONS | key::ROUTE => self.respond(asker, code, |fields| _ = fields.u32(0)),
            _ => self.respond(asker, code, |_| {}),
        }
    }

    /// Returns the code for a fault. No response has room for its text, so the log gets that.
    fn code_of(&self, fault: &Fault) -> Code {
        if fault.cause != Cause::NotFound {
            tracing::info!("refusing a request of {}: {fault}", self.io.facts.client());
        }
        fault.cause.into()
    }
}

/// Returns a name that a client has given, unless it is too long to be one.
fn name_of(bytes: &[u8]) -> Result<Name, Code> {
    if bytes.len() <= u8::MAX.into() { Ok(bytes.into()) } else { Err(Code::PreconditionFailed) }
}
