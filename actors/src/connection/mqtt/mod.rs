//! The adapter for MQTT. A connection has one channel, which holds its session in the machine.

mod deliveries;
mod handshake;
mod publishes;
mod session;
mod subscriptions;

use super::adapter::{Adapter, Call, End, Heartbeats, Io, Wait};
use super::websocket::Subprotocol;
use crate::channel::{Gatherer, Login};
use crate::consumer::Format;
use crate::runtime::Guard;
use lockstep_protocol::channel::{Event, Label, Reply, Request};
use lockstep_protocol::log::{MqttCommand, SubscriptionOptions};
use lockstep_protocol::peer::{ConnectionFacts, ConnectionReport, MqttConnect, Protocol};
use lockstep_protocol::wire::mqtt::{Failure, Frame, Packet, Reason, kind, put_ack, put_failure, put_results};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::VecDeque;
use std::time::Duration;

const CHANNEL: u16 = 1;

/// What a packet may have beyond the limit on a body.
const OVERHEAD_BYTES_MAX: usize = 128 << 10;

/// The Receive Maximum and the Topic Alias Maximum that the broker announces. It assigns no more aliases either.
const RECEIVE_MAX: u16 = 4096;
const ALIASES_MAX: u16 = 64;

const PERIOD_WITHOUT_KEEP_ALIVE: Duration = Duration::from_secs(30);

pub(super) const OVER_WEBSOCKET: Subprotocol = Subprotocol {
    names: &["mqtt", "mqttv3.1"],
    prefers_text: false,
    message_len: |bytes| Some(bytes.len()).filter(|len| *len > 0),
    follows_login: |_| true,
};

pub(super) struct Mqtt {
    io: Io,
    connect: MqttConnect,
    requests: Gatherer,
    /// What is to be done with each confirm and reply that is still to come, in order.
    awaited: VecDeque<Awaited>,
    publishes: publishes::Publishes,
    subscriptions: subscriptions::Subscriptions,
    deliveries: deliveries::Deliveries,
    is_blocked: bool,
    has_logged_refusal: bool,
}

enum Awaited {
    /// The connection ends if the request is declined.
    Success,
    Session {
        may_replace: bool,
    },
    /// The will has been stored, and the CONNACK says whether the session was present.
    Will(bool),
    Publish {
        qos: u8,
        id: u16,
    },
    /// This is written once the request has succeeded.
    Ack {
        kind: u8,
        id: u16,
        reason: Reason,
    },
    Subscribe(Box<(Name, SubscriptionOptions)>),
    Unsubscribe(Name),
    /// A filter's result that needs no command.
    Result(Reason),
    /// All the filters of a packet have their results.
    Results {
        kind: u8,
        id: u16,
    },
    /// A packet's results, which wait for the last of the retained messages to be queued.
    AfterReplays {
        id: u16,
        results: Vec<Reason>,
    },
    Replay(Name),
    Consume(Name),
}

type Done = Result<(), Failure>;

impl Adapter for Mqtt {
    type Error = Failure;
    type Handshake = handshake::Connecting;

    const RIGHTS_LOST: Cause = Cause::AccessRefused;

    fn complete(login: Login, facts: &ConnectionFacts) -> Login {
        let client_id = facts.mqtt().map(|connect| connect.client.clone());
        Login { outlives_errors: true, format: Format { shows_places: true, ..login.format }, client_id, ..login }
    }

    fn heartbeats(facts: &ConnectionFacts) -> Heartbeats {
        let interval = Some(Duration::from_secs(facts.heartbeat_seconds.into())).filter(|it| !it.is_zero());
        Heartbeats {
            frame: b"",
            period: interval.map_or(PERIOD_WITHOUT_KEEP_ALIVE, |interval| interval / 4),
            is_expected_by_client: false,

            silence_max: interval.map(|interval| interval * 3 / 2),
        }
    }

    fn silence(_: &ConnectionFacts) -> End<Failure> {
        End::Failed(Reason::KEEP_ALIVE_TIMEOUT.because("it has been silent for one and a half times its keep-alive"))
    }

    fn new(mut io: Io) -> Self {
        io.calls.push((CHANNEL, Call::Open));
        let Protocol::Mqtt(stated) = &mut io.facts.protocol else { unreachable!("the port says the protocol") };
        let mut connect = MqttConnect { will: stated.will.take(), ..(**stated).clone() };
        if connect.client.is_empty() {
            connect.client = io.broker.generate_name("lockstep-");
        }
        let (requests, awaited, publishes, subscriptions, deliveries, is_blocked) = Default::default();
        Self {
            io,
            connect,
            requests,
            awaited,
            publishes,
            subscriptions,
            deliveries,
            is_blocked,
            has_logged_refusal: false,
        }
    }

    fn io(&mut self) -> &mut Io {
        &mut self.io
    }

    fn take_input(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Failure>> {
        if !self.connect.is_acknowledged {
            if self.awaited.is_empty() {
                self.connect()?;
            }
            return Ok(Some(Wait::Event));
        }
        let (bytes_max, mut may_publish) = (self.packet_bytes_max(), false);
        let rights = self.io.broker.publishing_rights();
        while let Some(frame) = Frame::parse(input, bytes_max).map_err(End::Failed)? {
            if frame.is_publish() && !may_publish {
                if let wait @ Some(_) = self.io.wait_to_publish(input.len(), &mut self.is_blocked) {
                    return Ok(wait);
                }
                may_publish = true;
            }
            *input = &input[frame.wire_len..];
            let done = match Packet::parse(frame, self.connect.version).map_err(End::Failed)? {
                Packet::Publish(publish) => self.publish(publish, rights.as_deref()),
                Packet::Ack { kind: kind::PUBREL, id, .. } => self.release(id),
                Packet::Ack { kind, id, reason } => self.take_ack(kind, id, reason),
                Packet::Subscribe { id, filters } => self.subscribe(id, filters),
                Packet::Unsubscribe { id, filters } => self.unsubscribe(id, filters),
                Packet::Ping => {
                    self.io.output.put_unbudgeted(|out| out.extend([kind::PINGRESP, 0]));
                    Ok(())
                }
                Packet::Disconnect { reason, expiry } => return Err(self.disconnect(reason, expiry)),
            };
            done.map_err(End::Failed)?;
        }
        self.send_waiting();
        Ok(None)
    }

    fn take_event(&mut self, _: u16, event: Event, guard: Option<Guard>) -> Result<(), End<Failure>> {
        match event {
            Event::Confirmed { count, is_taken } => {
                let refusal = (!is_taken).then(|| self.publishes.take_refusal());
                (0..count).try_for_each(|_| self.conclude(refusal.clone().map_or(Ok(Reply::Done), Err)))
            }
            Event::PublishDeclined(fault) => {
                self.publishes.refusal = Some(fault);
                Ok(())
            }
            Event::Reply(reply) => self.conclude(Ok(reply)),
            Event::Declined(fault) => self.conclude(Err(fault)),
            Event::Placed(places) => {
                self.deliveries.places = places;
                Ok(())
            }
            Event::Delivered { consumer, first_tag, messages } => {
                self.deliver(consumer, first_tag, messages, guard);
                Ok(())
            }
            Event::Cancelled { consumer, .. } => self.lose_consumer(&consumer, "its queue has been deleted".into()),
            _ => unreachable!("nothing that leads to another event is asked for"),
        }
        .map_err(End::Failed)
    }

    fn end_channel(&mut self, _: u16, fault: Option<(Fault, Label)>) -> Result<(), End<Failure>> {
        Err(End::Failed(match fault {
            Some((Fault { cause: Cause::ResourceLocked, text }, _)) => Reason::TAKEN_OVER.because(text),
            Some((fault, _)) => fault.into(),
            None => Reason::UNSPECIFIED.because("the channel has ended"),
        }))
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
        if let Some((failure, connect)) = error.zip(facts.mqtt()) {
            put_failure(out, connect.version, connect.is_acknowledged, client_bytes_max(facts), failure);
        }
    }
}

/// The largest packet that the client takes.
fn client_bytes_max(facts: &ConnectionFacts) -> usize {
    if facts.frame_max == 0 { usize::MAX } else { facts.frame_max as usize }
}

impl Mqtt {
    fn packet_bytes_max(&self) -> usize {
        self.io.broker.message_bytes_max() + OVERHEAD_BYTES_MAX
    }

    fn ask(&mut self, request: Request, awaited: Awaited) {
        self.requests.push(request);
        self.awaited.push_back(awaited);
    }

    fn ask_session(&mut self, command: MqttCommand, awaited: Awaited) {
        self.ask(Request::Mqtt(command.into()), awaited);
    }

    /// Has something done in its turn, after all that has been asked before it.
    fn in_turn(&mut self, awaited: Awaited) {
        self.ask(Request::Flush, awaited);
    }

    /// Returns the reason code. No ack has room for the text, so the log gets that of the connection's first refusal.
    fn note_refusal(&mut self, failure: Failure) -> Reason {
        if !std::mem::replace(&mut self.has_logged_refusal, true) {
            tracing::warn!("refusing a request of {}: {failure}", self.io.facts.client());
        }
        failure.reason
    }

    fn put_ack(&mut self, kind: u8, id: u16, reason: Reason) {
        self.io.output.put_unbudgeted(|out| put_ack(out, self.connect.version, kind, id, reason));
    }

    fn conclude(&mut self, outcome: Result<Reply, Fault>) -> Done {
        match self.awaited.pop_front().expect("a channel answers only what it was asked") {
            Awaited::Success => drop(outcome?),
            Awaited::Session { may_replace } => self.open_session(may_replace, outcome)?,
            Awaited::Will(is_present) => outcome.map(|_| self.acknowledge(is_present))?,
            Awaited::Publish { qos, id } => self.end_publish(qos, id, outcome.err().map(Failure::from))?,
            Awaited::Ack { kind, id, reason } => outcome.map(|_| self.put_ack(kind, id, reason))?,
            Awaited::Subscribe(subscription) => self.end_subscribe(*subscription, outcome),
            Awaited::Unsubscribe(filter) => self.end_unsubscribe(filter, outcome),
            Awaited::Result(reason) => self.subscriptions.results.push(reason),
            Awaited::Results { kind, id } => {
                let results = std::mem::take(&mut self.subscriptions.results);
                match kind {
                    kind::SUBACK => self.acknowledge_subscribe(id, results),
                    _ => put_results(&mut self.io.output.bytes, self.connect.version, kind, id, &results),
                }
            }
            Awaited::AfterReplays { id, results } => self.acknowledge_subscribe(id, results),
            Awaited::Replay(filter) => self.end_replay_step(filter, outcome?),
            Awaited::Consume(consumer) => {
                outcome.map(drop).or_else(|fault| self.lose_consumer(&consumer, fault.text))?
            }
        }
        Ok(())
    }
}
