//! Selectors and subscriptions under random faults. Workers whose selectors overlap move a queue's messages to a topic in
//! transactions. Each durable subscription has to get all that it selects once, and no subscriber anything else.

use super::amqp10::{Line, Route, Sender, Worker, ending_in, ends_in};
use super::{Feature, TIMED_STEP_MAX};
use crate::client::{declare, numbered};
use crate::peer::Heard;
use crate::world::World;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp10::Descriptor;

const QUEUE: &str = "/queues/selected";
const TOPIC: &str = "topic://selected.done";

const ROUTES: [Route; 3] = [
    Route { from: QUEUE, to: TOPIC, digits: "0123" },
    Route { from: QUEUE, to: TOPIC, digits: "34567" },
    Route { from: QUEUE, to: TOPIC, digits: "7890" },
];

/// Each subscription's handle, which also names it, its digits, and its durability.
const SUBSCRIPTIONS: [(u32, &str, u32); 3] = [(5, "", 2), (6, "02468", 2), (7, "159", 0)];

fn queue_of(handle: u32) -> String {
    format!("jms-durable-peer|link {handle}")
}

#[derive(Default)]
struct Clients {
    sender: Sender,
    workers: [Worker; 3],
    /// It comes and goes, and leaves what it gets unsettled or gives it back.
    subscriber: Option<Line>,
}

fn subscribe(world: &mut World) -> Option<Line> {
    let mut line = Line::dial(world, TOPIC)?;
    for (handle, digits, durability) in SUBSCRIPTIONS {
        line.peer.select(handle, TOPIC, &ending_in(digits), durability);
        line.peer.flow(Some((handle, 0, 3, false)));
    }
    Some(line)
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    let (mut client, mut subscriber) = (world.client(0), None::<Line>);
    world.ask(
        &mut client,
        declare("selected", false, Table::default().with_integer("x-deduplication-window", 3_600_000)),
    );
    world.run_until("the subscriptions", |world| {
        subscriber = subscriber.take().filter(|line| !line.is_over).or_else(|| subscribe(world));
        subscriber.as_mut().and_then(Line::poll) == Some(Heard::Attached(7))
    });
    Box::new(Clients { subscriber, ..Clients::default() })
}

impl Clients {
    fn work(&mut self, world: &mut World, is_ending: bool) {
        self.sender.step(world, QUEUE, is_ending);
        self.workers.iter_mut().zip(&ROUTES).for_each(|(worker, route)| worker.step(world, route, is_ending));
    }
}

impl Feature for Clients {
    fn step(&mut self, world: &mut World) {
        self.work(world, false);
        if self.subscriber.as_ref().is_none_or(|line| line.is_over) || world.random.u8(..100) == 0 {
            self.subscriber = subscribe(world);
        }
        let Some(line) = &mut self.subscriber else { return };
        while let Some(heard) = line.poll() {
            if let Heard::Message(received) = heard {
                let (_, digits, _) = SUBSCRIPTIONS.iter().find(|(handle, ..)| *handle == received.handle).unwrap();
                assert!(ends_in(&received.text(), digits), "a subscription got what it does not select");
                world.random.bool().then(|| line.peer.settle(received.id, Descriptor::Released, None));
            }
        }
    }

    fn judge(mut self: Box<Self>, world: &mut World) {
        let whole = world.whole_host();
        (world.step_millis, self.subscriber) = (1..=TIMED_STEP_MAX, None);
        world.run_until("every message to reach the topic", |world| {
            self.work(world, true);
            let is_whole = |all: lockstep_protocol::machine::QueueInfo| all.messages() >= self.sender.planned as u64;
            self.sender.unaccepted.is_empty() && world.queue(whole, &queue_of(5)).is_some_and(is_whole)
        });
        let planned = self.sender.planned;
        drop(self);
        world.run_until_serving();
        for (handle, digits, _) in &SUBSCRIPTIONS[..2] {
            let queue = queue_of(*handle);
            world.run_until("the subscriber to go", |world| {
                world.queue(whole, &queue).is_some_and(|it| it.consumers == 0)
            });
            let mut got = world.drain(whole, &queue);
            got.sort_by_key(|text| text.parse::<usize>().unwrap());
            assert_eq!(got, Vec::from_iter(numbered(0..planned).into_iter().filter(|text| ends_in(text, digits))));
            world.delete_queues(whole, &[&queue]);
        }
        assert_eq!(world.drain(whole, "selected"), [""; 0]);
        world.delete_queues(whole, &["selected"]);
    }
}
