//! Links under random faults. Their ends are in two virtual hosts, and their connections cross the network.
//!
//! All that is published goes to `reference` too, which shows what the links should have made of it.

use super::Feature;
use crate::client::{Client, Delivery, Event, close, consume, declare, declare_exchange, prefetch};
use crate::world::{GROUP, SECOND_GROUP, Shape, World, log};
use lockstep::plugin::Links;
use lockstep_actors::plugin::Registered;
use lockstep_protocol::GroupId;
use lockstep_protocol::log::{AppliesTo, Definition, MetadataCommand, ParameterKey, Policy, PolicyKind, Setting};
use lockstep_protocol::machine::QueueInfo;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;
use serde_json::{Value, json};

pub(super) const FAR: &str = "far";
const FANOUT: &str = "spread";

pub(super) fn plugin() -> Registered {
    Registered::new::<Links>(())
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    world.add_virtual_host(0, FAR);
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
    world.federate(paced(json!({ "uri": everywhere }), "prefetch-count"));
    world.run_until("the links to run", |world| {
        world.inspect(0, |machine| machine.host().unwrap().summary(false).totals.consumers) == Some(2)
    });

    // A link that takes one message at a time would be left minutes behind.
    Box::new(Traffic { client: None, sent: 0, odds: if pace.0 == 1 { 20 } else { 5 } })
}

fn judge(world: &mut World) {
    // What the publisher left behind may be on its way to a new leader.
    world.step_millis = 10..=40;
    world.run_for(5000);
    world.step_millis = 5..=20;
    let whole = world.whole_host();
    // With a low allowance, the requests that a client left behind take their time.
    world
        .run_until("the clients to be gone", |world| world.queue(whole, "watched").is_some_and(|it| it.consumers == 0));
    world.catch_up_everywhere();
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
    let deletion = [MetadataCommand::VirtualHost { name: FAR.into(), settings: None }];
    world.operate(whole, |operator| async move { operator.register(&deletion).await });
    let channels = |world: &World| world.queue(whole, "in").map(|queue| queue.consumers);
    world.run_until("the links to end", |world| channels(world) == Some(0));
    let names = world.find("the queues", |world| {
        world.inspect(whole, |it| Vec::from_iter(it.host().unwrap().queue_names().map(|name| name.to_text())))
    });
    let is_own = |name: &&str| ["reference", "in", "out", "watched"].contains(name) || name.starts_with("federation: ");
    world.delete_queues(whole, &Vec::from_iter(names.iter().map(String::as_str).filter(is_own)));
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
        Method::FeedAttach { queue, feed, window: 1, takes, flowing, priority: 0, quota: -1, revision: 0 },
    );
    assert!(matches!(world.hear(&mut link), Event::Method(Method::FeedEvents { .. })));
    world.hosts[1].kill();
    world.run_for(20_000);
    assert_eq!(world.queue(0, "q").map(|queue| (queue.ready, queue.unacked, queue.consumers)), Some((1, 1, 0)));
    assert_eq!(world.drain(0, "q"), ["taken", "left"]);
}

#[test]
fn a_late_command_from_a_federation_links_earlier_connection_removes_no_binding() {
    for steps_before_the_cut in 0..30 {
        let mut world = with_links(3, 3);
        world.bind_to_fanout("/", &[]);
        world.bind_to_fanout(FAR, &[]);
        world.step_millis = 2..=2;
        world.federate(json!({ "uri": ["amqp://2:5672/%2F", "amqp://0:5672/%2F"] }));
        world.run_until("the link's queue", |world| {
            world.inspect(0, |machine| machine.host().unwrap().queue_names().count()) > Some(0)
        });
        // What the node has proposed is then still on its way at the cut, and is proposed again after it.
        world.network().delays.insert((2, 0), 10);
        world.run_for(8 * steps_before_the_cut);
        world.isolate(2);
        (0..2).for_each(|host| world.network().reset((host, 2)));
        world.run_until("the link to run", |_| log::count("is running, from amqp://0") > 0);
        world.bind_to_fanout(FAR, &["federated"]);
        world.heal();
        world.client(2);
        world.flush(2);
        world.publish_safely(0, "after");
        world.run_until("the message", |world| {
            world.queue_in(0, SECOND_GROUP, "federated").is_some_and(|it| it.ready == 1)
        });
    }
}

fn with_links(nodes: usize, seed: u64) -> World {
    let mut world = World::of(&Shape { plugins: vec![plugin()], ..Shape::of(nodes) }, seed);
    world.add_virtual_host(0, FAR);
    world
}

/// A publisher, and a consumer that takes some of `watched` out of order.
struct Traffic {
    client: Option<Client>,
    sent: usize,
    /// It publishes in one step of this many.
    odds: u8,
}

impl Feature for Traffic {
    fn judge(self: Box<Self>, world: &mut World) {
        drop(self);
        judge(world);
    }

    fn step(&mut self, world: &mut World) {
        let Some(client) = &mut self.client else {
            let host = world.random.usize(..world.hosts.len());
            self.client = Client::dial(world, host);
            return self
                .client
                .iter_mut()
                .for_each(|it| [prefetch(20), consume("watched", false)].into_iter().for_each(|ask| it.send(ask)));
        };
        for _ in 0..world.random.usize(1..4) * usize::from(world.random.u8(..self.odds) == 0) {
            self.sent += 1;
            client.publish(FANOUT, "", format!("{}{}", self.sent, " ".repeat(world.random.usize(..300))));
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
        self.ask(&mut client, declare_exchange(FANOUT, "fanout", Table::default()));
        for queue in queues {
            self.ask(&mut client, declare(queue, false, Table::default()));
            let (queue, exchange, (routing_key, arguments)) = ((*queue).into(), FANOUT.into(), Default::default());
            self.ask(&mut client, Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments });
        }
    }

    fn federate(&mut self, upstream: Value) {
        self.set_parameter("federation-upstream", "up", Some(upstream));
        let definition = Table::default().with_string("federation-upstream", "up");
        let policy =
            Some(Policy { pattern: "^spread$".into(), applies_to: AppliesTo::Exchanges, priority: 0, definition });
        let policy = Definition::Policy { kind: PolicyKind::User, name: "federated".into(), policy };
        self.operate(0, |operator| async move { operator.define(SECOND_GROUP, &[policy]).await });
    }

    fn set_parameter(&mut self, component: &str, name: &str, value: Option<Value>) {
        self.set_parameter_on(0, component, name, value);
    }

    fn set_parameter_on(&mut self, host: usize, component: &str, name: &str, value: Option<Value>) {
        let key = ParameterKey::OfHost { virtual_host: FAR.into(), component: component.into(), name: name.into() };
        let setting = value.map(|value| Setting { json: value.to_string(), author: Some("guest".into()) });
        self.operate(host, |operator| async move {
            operator.register(&[MetadataCommand::Parameter { key, setting }]).await
        });
    }

    fn publish_safely(&mut self, host: usize, body: &str) {
        let mut client = self.client(host);
        client.publish(FANOUT, "", body);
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
