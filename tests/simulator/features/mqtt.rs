//! MQTT under random faults. A publisher and a subscriber resume their sessions at any node, and others come and go.
//!
//! Each message at QoS 2 has to arrive once and in order, each will once, and the last message has to be retained.

use super::Feature;
use crate::client::{read_some, write_some};
use crate::world::{Shape, World};
use lockstep_actors::Socket;
use lockstep_protocol::archive::Cursor;
use lockstep_protocol::wire::mqtt::{Frame, Reason, kind, put_ack, put_packet};
use std::collections::{BTreeMap, BTreeSet};

const QOS_2: u8 = 2 << 1;
const RETAIN: u8 = 1;

/// A connection of MQTT 3.1.1.
struct Connection {
    socket: Socket,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    is_open: bool,
}

enum Packet {
    Connack { is_present: bool },
    Publish { first: u8, id: u16, topic: String, number: u64 },
    Ack { kind: u8, id: u16 },
    Hangup,
}

impl Connection {
    /// One with a will has a clean session.
    fn dial(world: &mut World, client: &str, will: Option<u64>) -> Option<Self> {
        let host = world.random.usize(..world.hosts.len());
        Self::dial_at(world, host, client, will)
    }

    fn dial_at(world: &World, host: usize, client: &str, will: Option<u64>) -> Option<Self> {
        let mut unsent = Vec::new();
        put_packet(&mut unsent, kind::CONNECT, &[], |fields| {
            fields.bytes(b"MQTT").u8(4).u8(if will.is_some() { 0x16 } else { 0 }).u16(0).bytes(client.as_bytes());
            if let Some(number) = will {
                fields.bytes(b"run/will").bytes(number.to_string().as_bytes());
            }
        });
        Some(Self { socket: world.connect_mqtt(host)?, unsent, unread: Vec::new(), is_open: false })
    }

    fn ack(&mut self, kind: u8, id: u16) {
        put_ack(&mut self.unsent, 4, kind, id, Reason::SUCCESS);
    }

    fn publish(&mut self, id: u16, body: &str) {
        let first = kind::PUBLISH | QOS_2 | RETAIN;
        put_packet(&mut self.unsent, first, body.as_bytes(), |fields| _ = fields.bytes(b"run/count").u16(id));
    }

    fn subscribe(&mut self, filter: &[u8]) {
        put_packet(&mut self.unsent, kind::SUBSCRIBE, &[], |fields| _ = fields.u16(1).bytes(filter).u8(2));
    }

    fn poll(&mut self) -> Option<Packet> {
        write_some(&mut self.socket, &mut self.unsent);
        while Frame::parse(&self.unread, 1000).unwrap().is_none() {
            if read_some(&mut self.socket, &mut self.unread)? == 0 {
                return Some(Packet::Hangup);
            }
        }
        let frame = Frame::parse(&self.unread, 1000).unwrap()?;
        let (first, mut fields) = (frame.first, Cursor(frame.fields));
        let packet = match (first, frame.fields) {
            (kind::CONNACK, [flags, 0]) => Packet::Connack { is_present: *flags == 1 },
            (kind::CONNACK, _) => Packet::Hangup,
            _ if frame.is_publish() => {
                assert_eq!(first & 6, QOS_2);
                let length = fields.u16().unwrap().into();
                let topic = String::from_utf8_lossy(fields.take(length).unwrap()).into();
                let id = fields.u16().unwrap();
                Packet::Publish { first, id, topic, number: str::from_utf8(fields.0).unwrap().parse().unwrap() }
            }
            (kind, _) => Packet::Ack { kind, id: fields.u16().unwrap() },
        };
        self.is_open |= matches!(packet, Packet::Connack { .. });
        self.unread.drain(..frame.wire_len);
        Some(packet)
    }

    fn hear(&mut self, world: &mut World) -> Packet {
        world.find("a packet", |_| self.poll())
    }
}

#[derive(Default)]
struct Run {
    is_ending: bool,
    publisher: Option<Connection>,
    sent: u64,
    /// The publisher's unfinished messages, each with whether it has had its PUBREC.
    unfinished: BTreeMap<u64, bool>,
    subscriber: Option<Connection>,
    /// The packet ids that the subscriber holds until they are released.
    held: BTreeSet<u16>,
    received: u64,
    /// The client with a will, whose number is the last one given out.
    visitor: Option<Connection>,
    visitors: u64,
    wills_stored: BTreeSet<u64>,
    wills_seen: BTreeSet<u64>,
}

/// The publisher uses few ids, so that a wrongly remembered one costs a message.
fn id_of(number: u64) -> u16 {
    1 + (number % 8) as u16
}

impl Run {
    /// A client leaves at random, which also gets it away from a node that has stopped answering.
    fn leaves(&self, world: &mut World) -> bool {
        !self.is_ending && world.random.u8(..) < 4
    }

    fn publish(&mut self, world: &mut World) {
        if self.publisher.is_none() || self.leaves(world) {
            self.publisher = Connection::dial(world, "publisher", None);
        }
        let Some(connection) = &mut self.publisher else { return };
        while let Some(packet) = connection.poll() {
            let own = |id| self.unfinished.keys().copied().find(|number| id_of(*number) == id).expect("it was sent");
            match packet {
                Packet::Connack { is_present } => {
                    assert!(is_present, "the publisher's session is gone");
                    for (&number, &is_received) in &self.unfinished {
                        match is_received {
                            true => connection.ack(kind::PUBREL, id_of(number)),
                            false => connection.publish(id_of(number), &number.to_string()),
                        }
                    }
                }
                Packet::Ack { kind: kind::PUBREC, id } => {
                    self.unfinished.insert(own(id), true);
                    connection.ack(kind::PUBREL, id);
                }
                Packet::Ack { id, .. } => _ = self.unfinished.remove(&own(id)),
                _ => return self.publisher = None,
            }
        }
        let has_id = self.unfinished.keys().all(|number| id_of(*number) != id_of(self.sent));
        if connection.is_open && has_id && !self.is_ending && world.random.u8(..3) == 0 {
            connection.publish(id_of(self.sent), &self.sent.to_string());
            self.unfinished.insert(self.sent, false);
            self.sent += 1;
        }
    }

    fn receive(&mut self, world: &mut World) {
        if self.subscriber.is_none() || self.leaves(world) {
            self.subscriber = Connection::dial(world, "subscriber", None);
        }
        let Some(connection) = &mut self.subscriber else { return };
        while let Some(packet) = connection.poll() {
            match packet {
                Packet::Connack { is_present } => assert!(is_present, "the subscriber's session is gone"),
                Packet::Publish { first, id, topic, number } => {
                    assert_eq!(first & RETAIN, 0, "a live message is marked as retained");
                    connection.ack(kind::PUBREC, id);
                    if !self.held.insert(id) {
                        continue;
                    } else if topic == "run/will" {
                        assert!(self.wills_seen.insert(number), "will {number} has come twice");
                    } else {
                        assert_eq!(number, self.received, "a message at QoS 2 is lost, doubled or out of turn");
                        self.received += 1;
                    }
                }
                Packet::Ack { id, .. } => {
                    self.held.remove(&id);
                    connection.ack(kind::PUBCOMP, id);
                }
                Packet::Hangup => return self.subscriber = None,
            }
        }
    }

    /// The visitors share two client ids, so a will is also sent by a takeover.
    fn visit(&mut self, world: &mut World) {
        if self.visitor.is_none() || world.random.u8(..) < 8 {
            self.visitors += 1;
            self.visitor = Connection::dial(world, &format!("visitor-{}", self.visitors % 2), Some(self.visitors));
        }
        match self.visitor.as_mut().and_then(Connection::poll) {
            Some(Packet::Connack { .. }) => _ = self.wills_stored.insert(self.visitors),
            Some(_) => self.visitor = None,
            None => {}
        }
    }
}

/// Connects until a node answers.
fn open(world: &mut World, client: &str) -> Connection {
    loop {
        world.step();
        if let Some(mut connection) = Connection::dial(world, client, None)
            && let Packet::Connack { .. } = connection.hear(world)
        {
            return connection;
        }
    }
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    let (publisher, mut subscriber) = (open(world, "publisher"), open(world, "subscriber"));
    subscriber.subscribe(b"run/#");
    assert!(matches!(subscriber.hear(world), Packet::Ack { kind: kind::SUBACK, .. }));
    Box::new(Run { publisher: Some(publisher), subscriber: Some(subscriber), ..Run::default() })
}

impl Feature for Run {
    fn step(&mut self, world: &mut World) {
        self.publish(world);
        self.receive(world);
        self.visit(world);
    }

    fn judge(mut self: Box<Self>, world: &mut World) {
        (self.is_ending, self.visitor) = (true, None);
        let (host, mut turns) = (world.whole_host(), (0..20).cycle());
        let counts = |machine: &lockstep_protocol::machine::Machine| {
            machine.host().map(|host| (host.mqtt_sessions().count(), host.dead_letters().len()))
        };
        world.run_until("every message and every will, and the visitors' sessions to end", |world| {
            self.publish(world);
            self.receive(world);
            self.unfinished.is_empty()
                && self.received == self.sent
                && self.wills_seen.is_superset(&self.wills_stored)
                && turns.next() == Some(0)
                && world.inspect(host, counts) == Some(Some((2, 0)))
        });
        (self.publisher, self.subscriber) = (None, None);
        let mut latecomer = open(world, "latecomer");
        if let Some(last) = self.sent.checked_sub(1) {
            latecomer.subscribe(b"+/count");
            let retained = world.find("the retained message", |_| match latecomer.poll()? {
                Packet::Publish { first, number, .. } => Some((first & RETAIN, number)),
                _ => None,
            });
            assert_eq!(retained, (RETAIN, last));
        }
        let queues = ["publisher", "subscriber", "latecomer"].map(|client| format!("mqtt-subscription-{client}qos1"));
        world.delete_queues(host, &queues.each_ref().map(String::as_str));
        let mut cleaner = open(world, "publisher");
        cleaner.publish(1, "");
        assert!(matches!(cleaner.hear(world), Packet::Ack { kind: kind::PUBREC, .. }));
    }
}

#[test]
fn a_relayed_connect_takes_effect_once_however_often_its_node_has_to_ask() {
    let mut world = World::of(&Shape { has_mqtt: true, ..Shape::of(3) }, 1);
    let holder = world.keep_replicas(1)[0];
    let relay = (holder + 1) % 3;
    let mut subscriber = open(&mut world, "subscriber");
    subscriber.subscribe(b"run/will");
    subscriber.hear(&mut world);
    for steps_before_the_cut in 0..12 {
        let mut visitor = Connection::dial_at(&world, relay, "visitor", Some(steps_before_the_cut)).unwrap();
        visitor.poll();
        (0..steps_before_the_cut).for_each(|_| world.step());
        world.network().blocked.insert((holder, relay));
        world.run_for(1600);
        world.heal();
        assert!(matches!(visitor.hear(&mut world), Packet::Connack { .. }));
        drop(visitor);
        let will = subscriber.hear(&mut world);
        assert!(matches!(will, Packet::Publish { number, .. } if number == steps_before_the_cut));
        world.run_for(1000);
        assert!(subscriber.poll().is_none(), "the will has come twice");
    }
}
