//! Delays, deduplication, groups, retries and redrives under random faults, in a queue that has every other feature too.
//!
//! A publisher sends again all that it has not heard of. Workers pass messages on in transactions, or reject them. An
//! operator moves the dead ones. Each message has to end in exactly one place.

use super::{Feature, TIMED_STEP_MAX};
use crate::client::{Client, Event, consume, declare, declare_exchange, prefetch};
use crate::world::{GROUP, World};
use lockstep_actors::Authenticated;
use lockstep_protocol::machine::MessageState;
use lockstep_protocol::message::{Message, Properties, Property, Table};
use lockstep_protocol::peer::Selection;
use lockstep_protocol::wire::amqp091::Method;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

const RETRY_MIN: u64 = 60;
const RETRY_MAX: u64 = 150;

/// The nodes' clocks move one after the other, so one may be a step ahead of the world's.
const STEP_MAX: u64 = TIMED_STEP_MAX;

struct Planned {
    group: Option<u64>,
    delay: u64,
    exchange: &'static str,
    properties: Vec<u8>,
    first_sent: u64,
    /// Confirmed, or else refused.
    outcome: Option<bool>,
}

#[derive(Default)]
struct Worker {
    client: Option<Client>,
    /// Each one's tag, number and count of deliveries before.
    held: Vec<(u64, usize, u64)>,
    /// While a commit is under way, the delivery that it rejects, with the time.
    committing: Option<Option<(usize, u64, u64)>>,
}

#[derive(Default)]
struct Run {
    /// The queue refuses what it has no room for, and does not drop its head.
    refuses: bool,
    is_ending: bool,
    workers: Vec<Worker>,
    plans: Vec<Planned>,
    publisher: Option<Client>,
    /// The messages that the publisher's connection has sent and not heard of, with their tags.
    unconfirmed: VecDeque<(u64, usize)>,
    last_tag: u64,
    /// By message and count of deliveries before.
    delivered: BTreeMap<(usize, u64), u64>,
    rejected: BTreeMap<(usize, u64), u64>,
}

fn is_over(event: &Event) -> bool {
    matches!(
        event,
        Event::Hangup | Event::Method(Method::ConnectionClose { .. } | Method::ChannelClose { code: 406, .. })
    )
}

impl Run {
    fn plan(&mut self, world: &mut World) {
        let (random, number) = (&mut world.random, self.plans.len().to_string());
        let group = random.bool().then(|| random.u64(..4));
        let delay = if group.is_none() && random.bool() { random.u64(1..800) } else { 0 };
        let headers = match group {
            Some(group) if random.bool() => Table::default().with_integer("x-group-id", group as i64),
            Some(group) => Table::default().with_string("x-group-id", group.to_string()),
            None => Table::default().with_integer("x-delay", delay as i64),
        };
        let priority = [random.u8(..3)];
        let properties = Properties::default()
            .with(Property::Headers, Some(headers.view().as_bytes()))
            .with(Property::MessageId, Some(number.as_bytes()))
            .with(Property::Priority, Some(&priority))
            .with(Property::Expiration, (random.u8(..8) == 0).then_some(b"150"));
        let exchange = if !self.refuses && random.bool() { "later" } else { "" };
        self.plans.push(Planned {
            group,
            delay,
            exchange,
            properties: properties.to_bytes(),
            first_sent: world.now,
            outcome: None,
        });
    }

    fn publish(&mut self, world: &mut World) {
        if self.publisher.is_none() {
            let host = world.random.usize(..world.hosts.len());
            (self.publisher, self.last_tag) = (Client::dial(world, host), 0);
            self.publisher.iter_mut().for_each(|client| client.send(Method::ConfirmSelect { no_wait: true }));
            self.unconfirmed.clear();
        }
        if !self.is_ending && self.publisher.is_some() && self.unconfirmed.len() < 8 && world.random.u8(..3) == 0 {
            self.plan(world);
        }
        let Some(client) = &mut self.publisher else { return };
        let next = self.unconfirmed.back().map_or(0, |(_, last)| last + 1);
        for (number, plan) in self.plans.iter().enumerate().skip(next).filter(|(_, plan)| plan.outcome.is_none()) {
            client.publish_with(
                plan.exchange,
                "work",
                &Properties::parse(&plan.properties).unwrap(),
                number.to_string().as_bytes(),
            );
            self.last_tag += 1;
            self.unconfirmed.push_back((self.last_tag, number));
        }
        // A client may also lose patience, with its publishes still on their way.
        let mut hangs_up = !self.is_ending && world.random.u8(..) < 2;
        while let Some(event) = client.poll().filter(|_| !hangs_up) {
            hangs_up = is_over(&event);
            if let Event::Method(method @ (Method::BasicAck { tag, .. } | Method::BasicNack { tag, .. })) = event {
                while let Some((_, number)) = self.unconfirmed.pop_front_if(|(sent, _)| *sent <= tag) {
                    self.plans[number].outcome = Some(matches!(method, Method::BasicAck { .. }));
                }
            }
        }
        self.publisher.take_if(|_| hangs_up);
    }

    fn work(&mut self, world: &mut World, worker: &mut Worker) {
        if worker.client.is_none() {
            let host = world.random.usize(..world.hosts.len());
            *worker = Worker { client: Client::dial(world, host), ..Worker::default() };
            for method in [Method::TxSelect, prefetch(4), consume("work", false)] {
                worker.client.iter_mut().for_each(|client| client.send(method.clone()));
            }
        }
        let Some(client) = &mut worker.client else { return };
        while let Some(event) = client.poll() {
            match event {
                _ if is_over(&event) => return worker.client = None,
                Event::Delivery(delivery) => {
                    let (number, count) =
                        (delivery.text().parse::<usize>().unwrap(), delivery.header("x-delivery-count"));
                    let (plan, count) =
                        (&self.plans[number], count.map_or(0, |count| count.as_integer().unwrap() as u64));
                    assert!(world.now + STEP_MAX >= plan.first_sent + plan.delay, "message {number} came early");
                    self.delivered.insert((number, count), world.now);
                    worker.held.push((delivery.tag, number, count));
                }
                Event::Method(Method::TxCommitOk) => {
                    self.rejected
                        .extend(worker.committing.take().unwrap().map(|(number, count, when)| ((number, count), when)));
                }
                _ => {}
            }
        }
        // In any order, so that only the broker keeps a group's.
        if worker.committing.is_none() && !worker.held.is_empty() && (self.is_ending || world.random.bool()) {
            let (tag, number, count) = worker.held.swap_remove(world.random.usize(..worker.held.len()));
            let is_rejected = world.random.u8(..4) == 0;
            if is_rejected {
                client.send(Method::BasicReject { tag, requeue: true });
            } else {
                client.publish("", "done", number.to_string());
                client.ack(tag);
            }
            client.send(Method::TxCommit);
            worker.committing = Some(is_rejected.then_some((number, count, world.now)));
        }
    }

    fn check(&self, [done, dead, buried]: [Vec<usize>; 3], has_detour: bool) {
        let all = [&done[..], &dead, &buried].concat();
        let distinct = BTreeSet::from_iter(all.iter().copied());
        assert_eq!(distinct.len(), all.len(), "a message has ended twice");
        for (number, _) in self.plans.iter().enumerate().filter(|(_, plan)| plan.outcome == Some(true)) {
            assert!(distinct.contains(&number), "message {number} is lost");
        }
        // One that was refused, unheard, comes behind later ones when it is sent again.
        for group in (0..4).filter(|_| !self.refuses && !has_detour) {
            assert!(
                done.iter().filter(|number| self.plans[**number].group == Some(group)).is_sorted(),
                "group {group}"
            );
        }
        for (&(number, count), rejected) in &self.rejected {
            // The count has the broker's own returns too, which lengthen no wait.
            let wait = RETRY_MAX.min(RETRY_MIN * self.rejected.range((number, 0)..=(number, count)).count() as u64);
            let again = self.delivered.get(&(number, count + 1));
            assert!(
                again.is_none_or(|again| again + STEP_MAX >= rejected + wait),
                "message {number} was retried early"
            );
        }
    }
}

/// Tries once to move the first few dead letters, and hears nothing of the outcome.
fn bury(world: &mut World) {
    let host = world.random.usize(..world.hosts.len());
    let Some(process) = &world.hosts[host].process else { return };
    let operator = process.node.operator();
    process.runtime.spawn(async move {
        let page = Selection::Page { states: vec![MessageState::Ready], offset: 0, count: 3 };
        let shown = operator.browse(GROUP, "spent".into(), page).await.ok()?;
        let moved = Vec::from_iter(shown.iter().map(|it| ("buried".into(), Message::parse(&it.stored).unwrap())));
        let authenticated = Authenticated {
            user: "operator".into(),
            remote: ([127, 0, 0, 1], 1).into(),
            authority: Default::default(),
        };
        let mut channel = operator.channel(&authenticated, "/".into(), GROUP).await.ok()?;
        channel.withdraw("spent".into(), shown.iter().map(|it| it.facts.message.into()).collect(), &moved).await.ok()
    });
}

fn declare_all(world: &mut World, refuses: bool) {
    let arguments = Table::default()
        .with_integer("x-deduplication-window", 3_600_000)
        .with_string("x-delayed-retry-min", RETRY_MIN.to_string())
        .with_integer("x-delayed-retry-max", RETRY_MAX as i64)
        .with_integer("x-delivery-limit", 3)
        .with_integer("x-max-priority", 2)
        .with_integer("x-max-length", 25)
        .with_string("x-overflow", if refuses { "reject-publish" } else { "drop-head" })
        .with_string("x-dead-letter-exchange", "")
        .with_string("x-dead-letter-routing-key", "spent");
    let mut client = world.client(0);
    let (queue, exchange, routing_key) = ("work".into(), "later".into(), "work".into());
    let methods = [
        declare("work", false, arguments),
        declare_exchange("later", "x-delayed-message", Table::default().with_string("x-delayed-type", "direct")),
        Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: Table::default() },
    ];
    for method in
        methods.into_iter().chain(["done", "spent", "buried"].map(|name| declare(name, false, Table::default())))
    {
        world.ask(&mut client, method);
    }
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    let refuses = world.random.bool();
    declare_all(world, refuses);
    Box::new(Run { refuses, workers: <[Worker; 2]>::default().into(), ..Run::default() })
}

impl Feature for Run {
    fn step(&mut self, world: &mut World) {
        self.publish(world);
        let mut workers = std::mem::take(&mut self.workers);
        workers.iter_mut().for_each(|worker| self.work(world, worker));
        self.workers = workers;
        if !self.is_ending && world.random.u8(..) < 4 {
            bury(world);
        }
    }

    fn judge(mut self: Box<Self>, world: &mut World) {
        (self.is_ending, world.step_millis) = (true, 1..=STEP_MAX);
        // Past the longest delay, and the time in which a proposal that a fault held up is sent again.
        let mut busy_at = world.now;
        world.run_until("every message to come to its end", |world| {
            self.step(world);
            // A node that is catching up keeps a worker's login waiting, and one with many deferred records its commit.
            if !(0..world.hosts.len()).all(|host| world.status(host).is_some_and(|it| it.is_serving))
                || self.plans.iter().any(|plan| plan.outcome.is_none())
                || self.workers.iter().any(|worker| worker.committing.is_some())
                || self.delivered.values().any(|when| *when == world.now)
            {
                (busy_at, world.step_millis) = (world.now, 1..=STEP_MAX);
            } else if world.now > busy_at + 1000 {
                world.step_millis = STEP_MAX..=STEP_MAX;
            }
            world.now > busy_at + 5000
        });
        world.run_until_serving();
        let whole = world.whole_host();
        let work = world.find("the queue", |world| world.queue(whole, "work"));
        assert_eq!((work.messages(), work.groups), (0, 0));
        let ends = ["done", "spent", "buried"]
            .map(|queue| world.drain(whole, queue).iter().map(|it| it.parse().unwrap()).collect());
        self.check(ends, world.has_detour);
        world.delete_queues(whole, &["work", "done", "spent", "buried"]);
    }
}
