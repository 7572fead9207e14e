//! Links under random faults. Their ends are in two virtual hosts, and their connections cross the network.
//!
//! All that is published goes to `reference` too, which shows what the links should have made of it.

use crate::client::{Client, Delivery, Event, close, consume, declare, prefetch};
use crate::faults::Nemesis;
use crate::world::{GROUP, SECOND_GROUP, World, log};
use lockstep::plugin::Links;
use lockstep_actors::plugins::Registered;
use lockstep_protocol::amqp091::{Method, Table};
use lockstep_protocol::log::{AppliesTo, Definition, ParameterKey, Policy, PolicyKind, RegistryCommand, Setting};
use lockstep_protocol::{GroupId, machine::QueueInfo};
use serde_json::{Value, json};

const FAR: &str = "far";

#[test]
fn no_fault_makes_a_link_lose_repeat_or_reorder() {
    crate::search::search("LINK_SEEDS", "0..8", |seed| drop(run(seed)));
}

#[test]
fn a_seed_with_links_replays_exactly() {
    run(101).iter().zip(&run(101)).for_each(|(first, second)| assert_eq!(first, second));
}

fn run(seed: u64) -> Vec<String> {
    let mut world = with_links([3, 1, 3, 3][seed as usize % 4], seed);
    let (everywhere, pace) = (world.uris(), [(1, 1), (7, 5), (100, 5)][world.random.usize(..3)]);
    let paced = |mut value: Value, prefetch_key: &str| {
        (value[prefetch_key], value["ack-batch-size"], value["reconnect-delay"]) =
            (pace.0.into(), pace.1.into(), 1.into());
        value
    };
    world.bind_to_fanout("/", &["reference", "in", "watched"]);
    world.bind_to_fanout(FAR, &["federated"]);
    let pull = json!({ "src-uri": everywhere, "src-queue": "in", "dest-uri": "amqp:///far", "dest-queue": "between" });
    let push = json!({ "src-uri": "amqp:///far", "src-queue": "between", "dest-uri": everywhere, "dest-queue": "out" });
    let mirror = json!({ "src-uri": everywhere, "src-queue": "watched", "dest-queue": "copy" });
    for (component, name, value) in [("shovel", "pull", pull), ("shovel", "push", push), ("mirror", "m", mirror)] {
        world.set_parameter(component, name, Some(paced(value, "src-prefetch-count")));
    }
    world.set_parameter("federation-upstream", "up", Some(paced(json!({ "uri": everywhere }), "prefetch-count")));
    let definition = Table::default().with_string("federation-upstream", "up");
    let policy =
        Some(Policy { pattern: "^amq.fanout$".into(), applies_to: AppliesTo::Exchanges, priority: 0, definition });
    let policy = Definition::Policy { kind: PolicyKind::User, name: "federated".into(), policy };
    world.operate(0, |operator| async move { operator.define(SECOND_GROUP, &[policy]).await });
    world.run_until("the links to run", |world| {
        world.inspect(0, |machine| machine.host().unwrap().totals().consumers) == Some(2)
    });

    let (mut nemesis, mut traffic, end) = (Nemesis::new(&mut world), Traffic::default(), world.now + 8000);
    world.step_millis = 1..=[10, 20, 40][world.random.usize(..3)];
    world.run_until("the faults to end", |world| {
        nemesis.step(world);
        traffic.step(world);
        world.now >= end
    });
    log::note(format_args!("all faults end"));
    drop(traffic);
    world.heal();
    world.run_for(5000);
    let whole = world.hosts.iter().position(|host| !host.is_damaged).unwrap();
    // Once this is through, so is all before it.
    world.publish_safely(whole, "last");
    let count = |world: &World, group, queue| Some(world.queue_in(whole, group, queue)?.messages());
    world.run_until("the links to catch up", |world| {
        let all = count(world, GROUP, "reference");
        let have_all =
            [count(world, GROUP, "out"), count(world, SECOND_GROUP, "federated")].iter().all(|it| *it >= all);
        let is_drained = count(world, GROUP, "in") == Some(0) && count(world, SECOND_GROUP, "between") == Some(0);
        have_all
            && is_drained
            && count(world, SECOND_GROUP, "copy") == count(world, GROUP, "watched")
            && world.mirror_is_idle(whole)
    });
    world.set_parameter_on(whole, "mirror", "m", None);
    let mut take = |virtual_host, queue| {
        let client = world.client_in(whole, virtual_host);
        Vec::from_iter(world.take_all_with(client, queue).iter().map(Delivery::text))
    };
    let reference = take("/", "reference");
    assert_eq!(take("/", "out"), reference, "the shovels");
    assert_eq!(take(FAR, "federated"), reference, "the federated exchange");
    assert_eq!(take(FAR, "copy"), take("/", "watched"), "the mirror");
    log::note(format_args!("the links carried {} messages", reference.len()));
    log::lines()
}

#[test]
fn an_absent_mirror_pins_nothing_at_its_source_and_catches_up_with_what_is_left() {
    let mut world = with_links(1, 1);
    let body = |number: usize| format!("{number}{}", " ".repeat(2000));
    world.fill(0, "q", Table::default(), (0..10).map(body));
    let mirror = |uri: &str| Some(json!({ "src-uri": uri, "src-queue": "q", "dest-queue": "copy" }));
    world.set_parameter("mirror", "m", mirror("amqp://0:5672"));
    world.run_until("the copy", |world| world.queue_in(0, SECOND_GROUP, "copy").is_some_and(|copy| copy.ready == 10));
    world.network().blocked.insert((0, 0));
    world.run_for(20_000);
    let before = world.hosts[0].drive.lock().used_bytes();

    // Clients share the cut network, so these come from within the node.
    let opener = world.hosts[0].node().unwrap().opener();
    world.operate(0, move |_| async move {
        let channel = opener.channel().await.unwrap();
        for number in 10..2000 {
            channel.publish("", "q", body(number)).await.unwrap();
            channel.get("q").await.unwrap().unwrap().ack();
        }
        channel.close().await.unwrap();
    });
    world.run_until("the disk to be given back", |world| {
        world.hosts[0].drive.lock().used_bytes() < before + (200 << 10)
    });
    world.heal();
    let acked = |world: &World| world.queue_in(0, SECOND_GROUP, "copy").map(|copy| (copy.counters.acked, copy.ready));
    world.run_until("the copy to catch up", |world| acked(world) == Some((10, 10)));
    world.set_parameter("mirror", "m", None);
    let client = world.client_in(0, FAR);
    assert_eq!(
        Vec::from_iter(world.take_all_with(client, "copy").iter().map(Delivery::text)),
        crate::client::numbered(1990..2000)
    );
}

#[test]
fn what_an_absent_link_has_taken_waits_for_it_until_another_consumer_has_waited_too_long() {
    let mut world = World::new(3, 2);
    world.fill(0, "q", Table::default().with_integer("x-consumer-timeout", 3000), ["taken", "left"]);
    let mut link = world.client(1);
    let (queue, feed, [takes, flowing]) = ("q".into(), "f".into(), [true; 2]);
    world.ask(
        &mut link,
        Method::LinkAttach { queue, feed, window: 1, takes, flowing, priority: 0, quota: -1, revision: 0 },
    );
    assert!(matches!(world.hear(&mut link), Event::Method(Method::LinkEvents { .. })));
    world.hosts[1].kill();
    world.run_for(20_000);
    assert_eq!(world.queue(0, "q").map(|queue| (queue.ready, queue.unacked, queue.consumers)), Some((1, 1, 0)));
    assert_eq!(world.drain(0, "q"), ["taken", "left"]);
}

fn with_links(nodes: usize, seed: u64) -> World {
    let mut world = World::with_plugins(nodes, seed, &[Registered::new::<Links>(())]);
    world.add_virtual_host(0, FAR);
    world
}

/// A publisher, and a consumer that takes some of `watched` out of order.
#[derive(Default)]
struct Traffic {
    client: Option<Client>,
    sent: usize,
}

impl Traffic {
    fn step(&mut self, world: &mut World) {
        let Some(client) = &mut self.client else {
            let host = world.random.usize(..world.hosts.len());
            self.client = Client::dial(world, host);
            return self
                .client
                .iter_mut()
                .for_each(|it| [prefetch(20), consume("watched", false)].into_iter().for_each(|ask| it.send(ask)));
        };
        for _ in 0..world.random.usize(..3) {
            self.sent += 1;
            client.publish("amq.fanout", "", format!("{}{}", self.sent, " ".repeat(world.random.usize(..300))));
        }
        if world.random.u16(..400) == 0 {
            client.send(Method::QueuePurge { queue: "watched".into(), no_wait: true });
        }
        while let Some(event) = client.poll() {
            match event {
                Event::Delivery(delivery) if world.random.u8(..8) > 0 => client.ack(delivery.tag),
                Event::Hangup | Event::Method(Method::ConnectionClose { .. }) => return self.client = None,
                _ => {}
            }
        }
        self.client.take_if(|_| world.random.u8(..100) == 0);
    }
}

impl World {
    fn uris(&self) -> Value {
        (0..self.hosts.len())
            .map(|host| format!("amqp://{host}:5672/%2F?heartbeat=1&connection_timeout=1000"))
            .collect()
    }

    fn bind_to_fanout(&mut self, virtual_host: &str, queues: &[&str]) {
        let mut client = self.client_in(0, virtual_host);
        for queue in queues {
            self.ask(&mut client, declare(queue, false, Table::default()));
            let (queue, exchange, (routing_key, arguments)) =
                ((*queue).into(), "amq.fanout".into(), Default::default());
            self.ask(&mut client, Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments });
        }
    }

    fn set_parameter(&mut self, component: &str, name: &str, value: Option<Value>) {
        self.set_parameter_on(0, component, name, value);
    }

    fn set_parameter_on(&mut self, host: usize, component: &str, name: &str, value: Option<Value>) {
        let key = ParameterKey::OfHost { virtual_host: FAR.into(), component: component.into(), name: name.into() };
        let setting = value.map(|value| Setting { json: value.to_string(), author: Some("guest".into()) });
        self.operate(host, |operator| async move {
            operator.register(&[RegistryCommand::Parameter { key, setting }]).await
        });
    }

    fn publish_safely(&mut self, host: usize, body: &str) {
        let mut client = self.client(host);
        client.publish("amq.fanout", "", body);
        self.ask(&mut client, close());
    }

    fn queue_in(&self, host: usize, group: GroupId, name: &'static str) -> Option<QueueInfo> {
        self.inspect_group(host, group, |machine| machine.host()?.queue_info(name.as_bytes()))?
    }

    fn mirror_is_idle(&mut self, host: usize) -> bool {
        let reports = self.operate(host, |operator| async move { operator.reports("links").await });
        let reports = reports.into_iter().flat_map(|(_, reports)| reports).flatten();
        let mut reports = reports.map(|json| serde_json::from_str::<Value>(&json).unwrap());
        reports.any(|link| link["kind"] == "mirror" && link["state"] == "running" && link["lag"] == 0)
    }
}
