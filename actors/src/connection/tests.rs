//! Drives the adapters with bytes and events alone: there is no socket, runtime or node.

use super::adapter::{Adapter, Broker, Call, End, Handshake, Identity, Io, Need, Output, Wait};
use super::amqp10::Amqp10;
use super::amqp091::Amqp091;
use crate::auth::Rights;
use crate::channel::Unfinished;
use crate::runtime::Guard;
use lockstep_protocol::channel::{Event, Label, Reply, Request};
use lockstep_protocol::log::Outcome;
use lockstep_protocol::message::Properties;
use lockstep_protocol::peer::ConnectionFacts;
use lockstep_protocol::wire::amqp10::{self, Descriptor, put_frame};
use lockstep_protocol::wire::amqp091::{self, Method, put_content, put_method};
use lockstep_protocol::{Cause, Fault, Name};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
struct FakeBroker {
    unfinished: Unfinished,
    has_alarm: AtomicBool,
}

impl Broker for FakeBroker {
    fn validate(&self, _: &Properties, _: u64) -> Result<(), Fault> {
        Ok(())
    }

    fn message_bytes_max(&self) -> usize {
        1 << 20
    }

    fn publishing_rights(&self) -> Option<Arc<Rights>> {
        None
    }

    fn unfinished(&self) -> &Unfinished {
        &self.unfinished
    }

    fn count_channel(&self) -> Result<Guard, Fault> {
        Ok(Box::new(()))
    }

    fn charge_output(&self, _: usize) -> Guard {
        Box::new(())
    }

    fn has_room_to_publish(&self, _: usize) -> bool {
        true
    }

    fn alarm(&self) -> Option<&'static str> {
        self.has_alarm.load(Relaxed).then_some("low on disk")
    }

    fn has_majority(&self) -> bool {
        true
    }

    fn nodes(&self) -> amqp10::management::Nodes {
        Default::default()
    }

    fn wall_millis(&self) -> u64 {
        0
    }

    fn generate_name(&self, prefix: &str) -> Name {
        format!("{prefix}1").into()
    }
}

fn facts() -> ConnectionFacts {
    let address = ([127, 0, 0, 1], 1).into();
    ConnectionFacts { channel_max: 10, frame_max: 4096, ..ConnectionFacts::of(address, address, None) }
}

fn open<A: Adapter>(broker: Arc<FakeBroker>) -> A {
    A::new(Io {
        broker,
        facts: facts().into(),
        output: Output::default(),
        calls: Vec::new(),
        new_secret: None,
        wakes_after: None,
    })
}

/// Feeds the adapter the bytes in pieces of this size, and returns the requests that it has made since the last call.
fn feed<A: Adapter>(adapter: &mut A, bytes: &[u8], piece_bytes: usize) -> Vec<(Request, Label)> {
    let mut input = Vec::new();
    for piece in bytes.chunks(piece_bytes) {
        input.extend_from_slice(piece);
        let mut rest = &input[..];
        assert!(matches!(adapter.take_input(&mut rest), Ok(None)) && adapter.flush().is_ok());
        input = rest.into();
    }
    let sent = adapter.io().calls.drain(..).filter_map(|(_, it)| if let Call::Send(it) = it { Some(it) } else { None });
    sent.flat_map(|requests| requests.list).collect()
}

fn frames(methods: impl IntoIterator<Item = Method>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for method in methods {
        put_method(&mut bytes, 1, &method);
    }
    bytes
}

fn publish(body: &[u8]) -> Vec<u8> {
    let (exchange, routing_key) = ("".into(), "q".into());
    let mut bytes = frames([Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false }]);
    put_content(&mut bytes, 1, &[0, 0], body, 4096);
    bytes
}

#[test]
fn a_publish_is_the_same_request_wherever_its_frames_are_cut() {
    let bytes = [frames([Method::ChannelOpen]), publish(&[7; 5000])].concat();
    let whole = feed(&mut open::<Amqp091>(Arc::default()), &bytes, bytes.len());
    assert!(matches!(&whole[..], [(Request::Publish { records, .. }, _)] if records.ends_with(&[7; 5000])));
    for piece_bytes in [1, 7, 4099] {
        assert_eq!(feed(&mut open::<Amqp091>(Arc::default()), &bytes, piece_bytes), whole);
    }
}

#[test]
fn acks_in_order_are_one_request_and_an_empty_name_is_the_last_declared_queue() {
    let mut adapter = open::<Amqp091>(Arc::default());
    let ([passive, durable, exclusive, auto_delete], (queue, arguments)) = ([false; 4], Default::default());
    let declare = Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait: true, arguments };
    let purge = Method::QueuePurge { queue: "".into(), no_wait: false };
    let acks = (1..=3).map(|tag| Method::BasicAck { tag, multiple: false });
    let requests = feed(&mut adapter, &frames([Method::ChannelOpen, declare, purge].into_iter().chain(acks)), 4096);
    let [_, (purge, _), (acks, _)] = &requests[..] else { panic!("{requests:?}") };
    assert_eq!(*purge, Request::Purge("amq.gen-1".into()));
    assert_eq!(*acks, Request::Settle { first: 1, count: 3, outcome: Outcome::Ack });

    for reply in [Reply::Queue { name: "amq.gen-1".into(), messages: 0, consumers: 0 }, Reply::Removed(5)] {
        adapter.take_event(1, Event::Reply(reply), None).unwrap();
    }
    assert_eq!(adapter.io().output.bytes, frames([Method::ChannelOpenOk, Method::QueuePurgeOk { messages: 5 }]));
}

#[test]
fn a_fault_closes_the_channel_or_the_connection_and_names_the_method() {
    let mut adapter = open::<Amqp091>(Arc::default());
    let (_, label) = feed(&mut adapter, &frames([Method::ChannelOpen, Method::TxCommit]), 4096).remove(0);
    adapter.end_channel(1, Some((Cause::PreconditionFailed.because("no"), label))).unwrap();
    let close = Method::ChannelClose { code: 406, text: "PRECONDITION_FAILED - no".into(), class: 90, method: 20 };
    assert_eq!(adapter.io().output.bytes, frames([Method::ChannelOpenOk, close]));
    let end = adapter.end_channel(1, Some((Cause::NotImplemented.because("never"), label)));
    assert!(matches!(end, Err(End::Failed(error)) if error.to_string() == "NOT_IMPLEMENTED - never"));
}

#[test]
fn an_alarm_stops_the_input_at_the_first_publish() {
    let broker = Arc::new(FakeBroker { has_alarm: true.into(), ..FakeBroker::default() });
    let (mut adapter, bytes) =
        (open::<Amqp091>(broker.clone()), [frames([Method::ChannelOpen]), publish(b"")].concat());
    let mut input = &bytes[..];
    assert_eq!((adapter.take_input(&mut input).unwrap(), input), (Some(Wait::Event), &publish(b"")[..]));
    broker.has_alarm.store(false, Relaxed);
    assert_eq!(feed(&mut adapter, input, 4096).len(), 1);
}

#[test]
fn a_handshake_of_0_9_1_that_skips_a_step_is_refused() {
    let (mut facts, mut out, mut bytes) = (facts(), Vec::new(), Vec::new());
    let identity = Identity { node: String::new(), properties: Default::default(), is_renamed: false };
    let mut handshake = <Amqp091 as Adapter>::Handshake::begin(&identity, &facts, &mut out);
    let open = Method::ConnectionOpen { virtual_host: "/".into(), capabilities: "".into(), insist: false };
    bytes.extend_from_slice(amqp091::HEARTBEAT_FRAME);
    assert_eq!(handshake.advance(&mut &bytes[..], &mut facts, &mut out).unwrap(), Need::Input);
    put_method(&mut bytes, 0, &open);
    let end = handshake.advance(&mut &bytes[..], &mut facts, &mut out);
    assert!(matches!(end, Err(End::Failed(error)) if error.to_string().contains("expected 'connection.start-ok'")));
}

#[test]
fn a_handshake_of_1_0_does_not_pass_a_refused_login() {
    let (mut facts, mut out, mut bytes) = (facts(), Vec::new(), Vec::new());
    let identity = Identity { node: String::new(), properties: Default::default(), is_renamed: false };
    let mut handshake = <Amqp10 as Adapter>::Handshake::begin(&identity, &facts, &mut out);
    put_frame(&mut bytes, 0, Descriptor::SaslInit, |fields| _ = fields.symbol("PLAIN").binary(b"\0a\0b"));
    bytes.extend_from_slice(amqp10::PROTOCOL_HEADER);
    let mut input = &bytes[..];
    assert_eq!(handshake.advance(&mut input, &mut facts, &mut out).unwrap(), Need::Login(b"\0a\0b".into()));
    assert_eq!(input, amqp10::PROTOCOL_HEADER);
    assert!(matches!(handshake.take_login(Err(Cause::AccessRefused.because("no")), &facts, &mut out), Err(End::Lost)));
}

#[test]
fn a_close_of_1_0_is_answered_only_behind_a_barrier() {
    let (mut adapter, mut bytes) = (open::<Amqp10>(Arc::default()), Vec::new());
    put_frame(&mut bytes, 0, Descriptor::Close, |_| {});
    let requests = Vec::from_iter(feed(&mut adapter, &bytes, 1).into_iter().map(|(request, _)| request));
    assert_eq!(requests, [Request::SelectConfirms, Request::Barrier]);
    assert!(adapter.take_event(0, Event::Reply(Reply::Done), None).is_ok());
    assert!(matches!(adapter.take_event(0, Event::Reply(Reply::Done), None), Err(End::ClosedByClient)));
}
