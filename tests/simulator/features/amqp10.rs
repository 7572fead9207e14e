//! AMQP 1.0 under random faults. A sender repeats what it has not heard of. Workers give and drain credit at random, and
//! pass messages on in transactions, or give them back. Each message has to be passed on once, and none may exceed the credit.

use super::{Feature, TIMED_STEP_MAX};
use crate::client::{declare, numbered, read_some, write_some};
use crate::peer::{Heard, Peer, Received, message};
use crate::world::World;
use lockstep_actors::Socket;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp10::Descriptor;
use std::collections::{BTreeMap, BTreeSet};

const SENDER: u32 = 0;
const RECEIVER: u32 = 1;
const COORDINATOR: u32 = 2;

pub(super) struct Line {
    socket: Socket,
    pub peer: Peer,
    /// The broker has given the sender credit.
    is_ready: bool,
    pub is_over: bool,
}

impl Line {
    pub fn dial(world: &mut World, address: &str) -> Option<Self> {
        let (host, window) = (world.random.usize(..world.hosts.len()), world.random.u32(1..20));
        let mut peer = Peer::new("guest:guest", 0, window);
        peer.attach(COORDINATOR, Descriptor::Coordinator, |_| {});
        peer.attach(SENDER, Descriptor::Target, |fields| _ = fields.string(address));
        Some(Self { socket: world.connect(host)?, peer, is_ready: false, is_over: false })
    }

    pub fn poll(&mut self) -> Option<Heard> {
        write_some(&mut self.socket, &mut self.peer.unsent);
        while !self.is_over {
            match self.peer.next() {
                Some(Heard::LoginRefused | Heard::Closed(_)) => self.is_over = true,
                Some(Heard::Ended(error)) => panic!("the session ended: {error}"),
                Some(Heard::Flow { handle: SENDER, credit, .. }) => self.is_ready = credit > 0,
                Some(heard) => return Some(heard),
                None => self.is_over = read_some(&mut self.socket, &mut self.peer.arrived)? == 0,
            }
        }
        None
    }
}

#[derive(Default)]
pub(super) struct Sender {
    line: Option<Line>,
    pub planned: usize,
    pub unaccepted: BTreeSet<usize>,
    /// By delivery id.
    on_their_way: BTreeMap<u32, usize>,
}

impl Sender {
    pub fn step(&mut self, world: &mut World, inbox: &str, is_ending: bool) {
        if self.line.as_ref().is_none_or(|line| line.is_over) {
            (self.line, self.on_their_way) = (Line::dial(world, inbox), BTreeMap::new());
        }
        if !is_ending && self.unaccepted.len() < 8 && world.random.u8(..3) == 0 {
            self.unaccepted.insert(self.planned);
            self.planned += 1;
        }
        let Some(line) = &mut self.line else { return };
        while let Some(heard) = line.poll() {
            if let Heard::Settled(ids, outcome, _) = heard {
                let is_refused = world.has_detour && outcome == Some(Descriptor::Rejected);
                assert!(is_refused || outcome == Some(Descriptor::Accepted), "a message was settled as {outcome:?}");
                for id in ids {
                    let (first, number) = self.on_their_way.pop_first().unwrap();
                    assert_eq!(id, first, "outcomes come in order");
                    if !is_refused {
                        self.unaccepted.remove(&number);
                    }
                }
            }
        }
        let next = self.on_their_way.last_key_value().map_or(0, |(_, last)| last + 1);
        for &number in self.unaccepted.range(next..).filter(|_| line.is_ready) {
            // Some take several frames.
            let text = format!("{number:<0$}", if number % 5 == 0 { 9000 } else { 0 });
            self.on_their_way.insert(line.peer.send(SENDER, None, &message(&text)), number);
        }
    }
}

#[derive(Default)]
pub(super) struct Worker {
    line: Option<Line>,
    receiver: Receiver,
    held: Vec<Received>,
    is_transacting: bool,
}

#[derive(Default)]
struct Receiver {
    is_attached: bool,
    is_detaching: bool,
    is_draining: bool,
    count: u32,
    limit: u32,
}

/// Where a worker takes messages from and sends them to, and the digits in which their numbers end.
pub(super) struct Route {
    pub from: &'static str,
    pub to: &'static str,
    pub digits: &'static str,
}

/// The selector for the numbers that end in one of these digits. With none it is blank, and takes all.
pub(super) fn ending_in(digits: &str) -> String {
    Vec::from_iter(digits.chars().map(|digit| format!("JMSMessageID LIKE '%{digit}'"))).join(" OR ")
}

pub(super) fn ends_in(text: &str, digits: &str) -> bool {
    digits.is_empty() || text.ends_with(|digit| digits.contains(digit))
}

impl Worker {
    pub fn step(&mut self, world: &mut World, route: &Route, is_ending: bool) {
        if self.line.as_ref().is_none_or(|line| line.is_over) {
            *self = Self { line: Line::dial(world, route.to), ..Self::default() };
        }
        let Self { line: Some(line), receiver, held, is_transacting } = self else { return };
        while let Some(heard) = line.poll() {
            match heard {
                Heard::Message(received) => {
                    receiver.count += 1;
                    assert!(receiver.count <= receiver.limit, "a message came beyond the credit");
                    assert!(ends_in(&received.text(), route.digits), "a message came that does not match");
                    held.extend((!receiver.is_detaching).then_some(received));
                }
                Heard::Flow { handle: RECEIVER, count, credit, is_drained: true } => {
                    assert_eq!((count, credit, receiver.is_draining), (receiver.limit, 0, true));
                    (receiver.count, receiver.is_draining) = (count, false);
                }
                Heard::Flow { handle: RECEIVER, count, .. } => assert_eq!(count, receiver.count),
                Heard::Detached(RECEIVER, _) => {
                    (!receiver.is_detaching).then(|| line.peer.detach(RECEIVER));
                    (*receiver, *held) = Default::default();
                }
                Heard::Settled(_, Some(Descriptor::Declared), id) => {
                    // An alarm may have taken the credit away, and then they wait for a later transaction.
                    for received in held.extract_if(.., |_| line.is_ready) {
                        line.peer.send(SENDER, Some(&id), &message(&received.text()));
                        line.peer.settle(received.id, Descriptor::Accepted, Some(&id));
                    }
                    line.peer.discharge(COORDINATOR, &id, !is_ending && world.random.u8(..4) == 0);
                }
                Heard::Settled(_, Some(Descriptor::Accepted | Descriptor::Rejected), _) => *is_transacting = false,
                _ => {}
            }
        }
        if !line.is_ready || receiver.is_detaching {
            return;
        }
        if !std::mem::replace(&mut receiver.is_attached, true) {
            line.peer.select(RECEIVER, route.from, &ending_in(route.digits), 0);
        }
        match world.random.u8(..if is_ending { 60 } else { 64 }) {
            0..20 if !held.is_empty() && !std::mem::replace(is_transacting, true) => _ = line.peer.declare(COORDINATOR),
            20..30 if !receiver.is_draining && held.len() < 8 => {
                receiver.limit = receiver.limit.max(receiver.count + world.random.u32(1..6));
                receiver.is_draining = world.random.u8(..3) == 0;
                line.peer.flow(Some((RECEIVER, receiver.count, receiver.limit - receiver.count, receiver.is_draining)));
            }
            30..40 => line.peer.flow(None),
            60 => held.pop().into_iter().for_each(|it| line.peer.annotate(it.id, "x-opt-seen")),
            61..63 => held.pop().into_iter().for_each(|it| line.peer.settle(it.id, Descriptor::Released, None)),
            63 => {
                line.peer.detach(RECEIVER);
                (receiver.is_detaching, *held) = (true, Vec::new());
            }
            _ => {}
        }
    }
}

const ROUTE: Route = Route { from: "/queues/inbox", to: "/queues/outbox", digits: "" };

#[derive(Default)]
struct Clients {
    sender: Sender,
    workers: [Worker; 2],
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    let mut client = world.client(0);
    world.ask(&mut client, declare("inbox", false, Table::default().with_integer("x-deduplication-window", 3_600_000)));
    world.ask(&mut client, declare("outbox", false, Table::default()));
    Box::new(Clients::default())
}

impl Feature for Clients {
    fn step(&mut self, world: &mut World) {
        self.sender.step(world, ROUTE.from, false);
        self.workers.iter_mut().for_each(|worker| worker.step(world, &ROUTE, false));
    }

    fn judge(self: Box<Self>, world: &mut World) {
        let (Self { mut sender, mut workers }, whole) = (*self, world.whole_host());
        world.step_millis = 1..=TIMED_STEP_MAX;
        world.run_until("every message to be passed on", |world| {
            sender.step(world, ROUTE.from, true);
            workers.iter_mut().for_each(|worker| worker.step(world, &ROUTE, true));
            sender.unaccepted.is_empty()
                && world.queue(whole, "outbox").is_some_and(|done| done.messages() >= sender.planned as u64)
        });
        drop(workers);
        world.run_until_serving();
        let mut done = world.drain(whole, "outbox");
        done.sort_by_key(|text| text.parse::<usize>().unwrap());
        assert_eq!((done, world.drain(whole, "inbox")), (numbered(0..sender.planned), Vec::new()));
        world.delete_queues(whole, &["inbox", "outbox"]);
    }
}

#[test]
fn a_silent_client_is_closed_after_a_minute_and_its_message_returned() {
    let mut world = World::new(1, 1);
    world.fill(0, "inbox", Table::default(), ["held"]);
    let (mut line, start) = (Line::dial(&mut world, ROUTE.from).unwrap(), world.now);
    line.peer.receiver(RECEIVER, "inbox");
    line.peer.flow(Some((RECEIVER, 0, 1, false)));
    world.find("the message", |_| line.poll().filter(|heard| matches!(heard, Heard::Message(_))));
    world.step_millis = 100..=100;
    world.run_until("the close", |_| line.poll().is_none() && line.is_over);
    assert!((60_000..75_000).contains(&(world.now - start)));
    assert_eq!(world.drain(0, "inbox"), ["held"]);
}

#[test]
fn credit_that_came_with_the_attach_is_used_a_little_after_the_answer() {
    let mut world = World::new(1, 1);
    world.fill(0, "q", Table::default(), ["waiting"]);
    world.step_millis = 1..=1;
    let mut line = Line::dial(&mut world, "/queues/q").unwrap();
    line.peer.receiver(RECEIVER, "q");
    // Unlike the peer's usual flow, this one asks for no echo.
    line.peer.put(Descriptor::Flow, |it| _ = it.uint(0).uint(10).uint(0).uint(10).uint(RECEIVER).uint(0).uint(1));
    world.run_until("the answer", |_| std::iter::from_fn(|| line.poll()).any(|it| it == Heard::Attached(RECEIVER)));
    let answered = world.now;
    world.run_until("the message", |_| matches!(line.poll(), Some(Heard::Message(_))));
    assert!((5..20).contains(&(world.now - answered)), "after {} ms", world.now - answered);
}
