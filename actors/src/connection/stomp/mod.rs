//! The adapter for STOMP. A connection has one channel, and as the protocol says, any error ends it.

mod handshake;
mod sends;
mod settlement;
mod subscriptions;

use super::adapter::{Adapter, Call, End, Heartbeats, Io, Wait};
use super::websocket::Subprotocol;
use crate::channel::{Gatherer, Login};
use crate::runtime::Guard;
use lockstep_protocol::channel::{Event, Label, Request};
use lockstep_protocol::peer::{ConnectionFacts, ConnectionReport, Protocol};
use lockstep_protocol::wire::stomp::{Frame, Scanner, Writer, wire_len, written_len};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::VecDeque;
use std::time::Duration;

const CHANNEL: u16 = 1;
const PERIOD_WITHOUT_HEART_BEATS: Duration = Duration::from_secs(30);

/// Each frame or heart-beat is one message, since some clients take no other.
pub(super) const OVER_WEBSOCKET: Subprotocol = Subprotocol {
    names: &["v12.stomp", "v11.stomp", "v10.stomp"],
    prefers_text: true,
    message_len: written_len,
    follows_login: |_| true,
};

pub(super) struct Stomp {
    io: Io,
    minor: u8,
    session: Name,
    scanner: Scanner,
    requests: Gatherer,
    /// What is to be done with each confirm and reply that is still to come, with the receipt that its frame asks for.
    awaited: VecDeque<(Awaited, Option<Name>)>,
    /// The receipt of the frame that is being taken.
    receipt: Option<Name>,
    sends: sends::Sends,
    subscriptions: subscriptions::Subscriptions,
    settlement: settlement::Settlement,
    is_blocked: bool,
    is_disconnecting: bool,
}

enum Awaited {
    /// A step that is not the last of its frame.
    Step,
    Receipt,
    /// The consumer of this number has ended.
    Cancel(u64),
    Disconnect,
}

/// Why the connection is closed, and the receipt of the frame that was the cause.
#[derive(Debug, thiserror::Error)]
#[error("{fault}")]
pub(super) struct Failure {
    fault: Fault,
    receipt: Option<Name>,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, receipt: None }
    }
}

/// The minor version, the session's name, and the two intervals of the heart-beats.
fn terms_of(facts: &ConnectionFacts) -> (u8, &Name, [u32; 2]) {
    let Protocol::Stomp { minor, session, heart_beat_millis } = &facts.protocol else {
        unreachable!("the port says the protocol")
    };
    (*minor, session, *heart_beat_millis)
}

impl Adapter for Stomp {
    type Error = Failure;
    type Handshake = handshake::Connecting;

    const RIGHTS_LOST: Cause = Cause::AccessRefused;

    fn complete(login: Login, _: &ConnectionFacts) -> Login {
        Login { outlives_errors: false, ..login }
    }

    fn heartbeats(facts: &ConnectionFacts) -> Heartbeats {
        let [own, of_client] =
            terms_of(facts).2.map(|millis| (millis > 0).then(|| Duration::from_millis(millis.into())));
        Heartbeats {
            frame: b"\n",
            period: own.into_iter().chain(of_client).min().map_or(PERIOD_WITHOUT_HEART_BEATS, |least| least / 2),
            is_expected_by_client: own.is_some(),
            silence_max: of_client.map(|interval| 2 * interval),
        }
    }

    fn silence(_: &ConnectionFacts) -> End<Failure> {
        Cause::ConnectionForced.because("it has missed two heart-beats").into()
    }

    fn new(mut io: Io) -> Self {
        io.calls.push((CHANNEL, Call::Open));
        let (minor, session, _) = terms_of(&io.facts);
        let (scanner, requests, awaited, receipt, sends, subscriptions, settlement) = Default::default();
        let (session, is_blocked, is_disconnecting) = (session.clone(), false, false);
        let mut adapter = Self {
            io,
            minor,
            session,
            scanner,
            requests,
            awaited,
            receipt,
            sends,
            subscriptions,
            settlement,
            is_blocked,
            is_disconnecting,
        };
        adapter.ask(Request::SelectConfirms, Awaited::Step);
        adapter
    }

    fn io(&mut self) -> &mut Io {
        &mut self.io
    }

    fn take_input(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Failure>> {
        let (bytes_max, mut may_publish) = (self.io.broker.message_bytes_max(), false);
        while !self.is_disconnecting {
            let Some(parts) = self.scanner.find(input, bytes_max)? else { return Ok(None) };
            let frame = Frame::parse(parts, self.minor);
            if frame.as_ref().is_ok_and(|frame| matches!(frame.command, b"SEND" | b"COMMIT")) && !may_publish {
                if let wait @ Some(_) = self.io.wait_to_publish(input.len(), &mut self.is_blocked) {
                    return Ok(wait);
                }
                may_publish = true;
            }
            (*input, self.receipt) = (&input[wire_len(parts)..], None);
            if let Err(fault) = frame.and_then(|frame| self.take_frame(&frame)) {
                // The frames before it get their receipts first.
                self.ask(Request::Refuse(fault), Awaited::Step);
                self.is_disconnecting = true;
            }
        }
        Ok(Some(Wait::Event))
    }

    fn take_event(&mut self, _: u16, event: Event, guard: Option<Guard>) -> Result<(), End<Failure>> {
        match event {
            Event::Confirmed { count, is_taken: true } => (0..count).try_for_each(|_| self.conclude())?,
            Event::Confirmed { is_taken: false, .. } => {
                return Err(
                    self.failure(Cause::PreconditionFailed.because("a full queue or a plugin has refused a message"))
                );
            }
            Event::Returned(stored) => {
                let queue = Name::from(crate::shared::content::parse(&stored).routing_key);
                return Err(self.failure(Cause::NotFound.because(format!("queue '{queue}' has been deleted"))));
            }
            Event::Reply(_) => self.conclude()?,
            Event::Delivered { consumer, first_tag, messages } => self.deliver(&consumer, first_tag, messages),
            Event::Cancelled { consumer, .. } => self.lose_consumer(&consumer)?,
            _ => unreachable!("nothing that leads to another event is asked for"),
        }
        self.io.output.guards.extend(guard);
        Ok(())
    }

    fn end_channel(&mut self, _: u16, fault: Option<(Fault, Label)>) -> Result<(), End<Failure>> {
        Err(self
            .failure(fault.map_or_else(|| Cause::InternalError.because("the channel has ended"), |(fault, _)| fault)))
    }

    fn review(&mut self) {
        self.is_blocked &= self.io.broker.alarm().is_some();
    }

    fn flush(&mut self) -> Result<(), End<Failure>> {
        self.io.calls.extend(self.requests.take().map(|requests| (CHANNEL, Call::Send(requests))));
        Ok(())
    }

    fn describe(&self, report: &mut ConnectionReport, _: bool) {
        report.is_blocked = self.is_blocked;
    }

    fn put_close(error: Option<&Failure>, facts: &ConnectionFacts, out: &mut Vec<u8>) {
        let Some(Failure { fault, receipt }) = error else { return };
        let mut frame = Writer::begin(out, terms_of(facts).0, "ERROR");
        frame.header("message", &fault.text).header("version", "1.0,1.1,1.2").header("content-type", "text/plain");
        if let Some(receipt) = receipt {
            frame.header("receipt-id", &**receipt);
        }
        frame.finish(fault.text.as_bytes());
    }
}

impl Stomp {
    fn take_frame(&mut self, frame: &Frame) -> Result<(), Fault> {
        self.receipt = frame.short("receipt")?.map(Name::from);
        match frame.command {
            // A publish's confirm is its receipt.
            b"SEND" if frame.get("transaction").is_none() => return self.send(frame),
            b"SEND" => self.send(frame)?,
            b"SUBSCRIBE" => self.subscribe(frame)?,
            b"UNSUBSCRIBE" => self.unsubscribe(frame)?,
            b"ACK" | b"NACK" => self.settle(frame)?,
            b"BEGIN" => self.begin(frame)?,
            b"COMMIT" => self.commit(frame)?,
            b"ABORT" => drop(self.settlement.end(frame)?),
            b"DISCONNECT" => {
                self.is_disconnecting = true;
                self.ask(Request::Flush, Awaited::Disconnect);
                return Ok(());
            }
            other => {
                return Err(Cause::CommandInvalid.because(format!("command '{}' has no place here", Name::from(other))));
            }
        }
        if self.receipt.is_some() {
            self.ask(Request::Flush, Awaited::Receipt);
        }
        Ok(())
    }

    fn ask(&mut self, request: Request, awaited: Awaited) {
        self.requests.push(request);
        self.awaited.push_back((awaited, self.receipt.clone()));
    }

    fn conclude(&mut self) -> Result<(), End<Failure>> {
        let (awaited, receipt) = self.awaited.pop_front().expect("a channel answers only what it was asked");
        if let (Awaited::Receipt | Awaited::Disconnect, Some(receipt)) = (&awaited, receipt) {
            let put = |out: &mut Vec<u8>| {
                Writer::begin(out, self.minor, "RECEIPT").header("receipt-id", &*receipt).finish(b"")
            };
            self.io.output.put_unbudgeted(put);
        }
        match awaited {
            Awaited::Cancel(number) => self.subscriptions.forget(number),
            Awaited::Disconnect => return Err(End::ClosedByClient),
            Awaited::Step | Awaited::Receipt => {}
        }
        Ok(())
    }

    /// Blames the first frame that has not been answered, since all before it have succeeded.
    fn failure(&mut self, fault: Fault) -> End<Failure> {
        End::Failed(Failure { fault, receipt: self.awaited.pop_front().and_then(|(_, receipt)| receipt) })
    }
}
