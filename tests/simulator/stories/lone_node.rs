//! What a lone node does ahead of its syncs, and what it does not.

use super::plain;
use crate::client::{Client, Event, consume, declare, prefetch};
use crate::world::{World, log};
use lockstep_protocol::message::{Properties, Property, Table};
use lockstep_protocol::wire::amqp091::Method;

const SYNC_MILLIS: u64 = 800;

impl World {
    fn slow_down_disk(&mut self) {
        self.wait_for_checkpoint();
        self.run_for(100);
        self.hosts[0].conditions().disk_millis = SYNC_MILLIS..=SYNC_MILLIS;
    }

    /// What the clients hear before any write has reached the disk.
    fn heard_before_sync<const N: usize>(&mut self, mut clients: [&mut Client; N]) -> [Vec<Event>; N] {
        clients.iter_mut().for_each(|client| client.flush());
        self.run_for(SYNC_MILLIS / 2);
        clients.map(|client| std::iter::from_fn(|| client.poll()).collect())
    }

    fn subscriber(&mut self, queue: &str, arguments: Table) -> Client {
        let mut client = self.client(0);
        self.ask(&mut client, declare(queue, false, arguments));
        self.ask(&mut client, prefetch(1));
        self.ask(&mut client, consume(queue, false));
        client
    }
}

#[test]
fn a_classic_queue_delivers_before_the_sync_while_confirms_and_counted_deliveries_wait() {
    let mut world = World::new(1, 1);
    let mut classic = world.subscriber("classic", plain());
    let mut quorum = world.subscriber("quorum", plain().with_string("x-queue-type", "quorum"));
    let mut publisher = world.confirming_client(0);
    world.slow_down_disk();
    publisher.publish("", "classic", "early");
    publisher.publish("", "quorum", "late");
    let [confirms, early, late] = world.heard_before_sync([&mut publisher, &mut classic, &mut quorum]);
    assert!(matches!(&early[..], [Event::Delivery(delivery)] if delivery.text() == "early"));
    assert_eq!((confirms, late), (vec![], vec![]));
    assert_eq!(world.delivery(&mut quorum).text(), "late");
    assert!(matches!(world.hear(&mut publisher), Event::Method(Method::BasicAck { .. })));
}

#[test]
fn a_transaction_and_a_declaration_are_not_seen_before_their_sync() {
    let mut world = World::new(1, 2);
    let (mut consumer, mut sender, mut declarer) = (world.subscriber("q", plain()), world.client(0), world.client(0));
    world.ask(&mut sender, Method::TxSelect);
    world.slow_down_disk();
    sender.publish("", "q", "committed");
    sender.send(Method::TxCommit);
    declarer.send(declare("new", false, plain()));
    assert_eq!(world.heard_before_sync([&mut consumer, &mut sender, &mut declarer]), [vec![], vec![], vec![]]);
    assert_eq!(world.delivery(&mut consumer).text(), "committed");
}

#[test]
fn a_delivery_that_a_power_cut_wiped_from_the_log_comes_again_as_a_redelivery() {
    let mut world = World::new(1, 3);
    world.fill(0, "q", plain(), ["first", "second"]);
    world.fill(0, "unused", plain(), ["fresh"]);
    let mut consumer = world.subscriber("q", plain());
    let first = world.delivery(&mut consumer);
    world.slow_down_disk();
    consumer.ack(first.tag);
    let [heard] = world.heard_before_sync([&mut consumer]);
    assert!(matches!(&heard[..], [Event::Delivery(it)] if it.text() == "second" && !it.redelivered));

    world.hosts[0].cut_power();
    world.heal();
    world.fill(0, "q", plain(), ["third"]);
    let mut take = |queue| Vec::from_iter(world.take_all(0, queue).iter().map(|it| (it.text(), it.redelivered)));
    assert_eq!(take("q"), [("first".into(), true), ("second".into(), true), ("third".into(), false)]);
    assert_eq!(take("unused"), [("fresh".into(), false)]);
}

#[test]
fn the_next_of_a_group_waits_for_the_sync_of_the_ack_before_it() {
    let mut world = World::new(1, 4);
    let (mut consumer, headers) = (world.subscriber("q", plain()), plain().with_string("x-group-id", "a"));
    let grouped = Properties::default().with(Property::Headers, Some(headers.view().as_bytes()));
    ["first", "second"].iter().for_each(|body| consumer.publish_with("", "q", &grouped, body.as_bytes()));
    let first = world.delivery(&mut consumer);
    world.slow_down_disk();
    consumer.ack(first.tag);
    assert_eq!(world.heard_before_sync([&mut consumer]), [vec![]]);
    assert_eq!(world.delivery(&mut consumer).text(), "second");
}

#[test]
fn what_a_failed_sync_left_only_in_the_kernel_is_on_disk_before_anything_builds_on_it() {
    for seed in 0..8 {
        let mut world = World::new(1, seed);
        world.fill(0, "q", plain().with_string("x-queue-type", "quorum"), ["before"]);
        let mut publisher = world.confirming_client(0);
        let (file, unconfirmed) =
            [("journal", "small".into()), ("log", "large".repeat(1000))][seed as usize % 2].clone();
        world.hosts[0].drive.lock().failing_sync = Some(file);
        publisher.publish("", "q", &unconfirmed);
        assert!(matches!(world.hear(&mut publisher), Event::Method(Method::ConnectionClose { .. })));
        world.hosts[0].kill();
        world.heal();
        let mut publisher = world.confirming_client(0);
        publisher.publish("", "q", "after");
        world.hear_confirm(&mut publisher, 1);
        world.hosts[0].cut_power();
        world.heal();
        assert_eq!(world.drain(0, "q"), ["before", &unconfirmed, "after"]);
    }
}

#[test]
fn a_client_that_has_closed_is_the_first_to_hang_up_within_a_time_limit() {
    let mut world = World::new(1, 5);
    let mut client = world.client(0);
    client.close_connection();
    assert_eq!(world.hear(&mut client), Event::Method(Method::ConnectionCloseOk));
    let began = world.now;
    assert_eq!(world.hear(&mut client), Event::Hangup);
    assert!((2900..3500).contains(&(world.now - began)));
}

#[test]
fn a_panic_in_a_blocking_job_restarts_the_replica_and_is_logged_with_its_cause() {
    let mut world = World::new(1, 14);
    let mut client = world.client(0);
    for number in 0..200 {
        world.ask(&mut client, declare(&number.to_string(), false, plain().with_string("x-queue-type", "stream")));
    }
    // The survey of the streams reads the clock once for each, which no actor does so often in one step.
    world.run_until("the panic", |world| {
        world.hosts[0].conditions().panic_fuse = Some(100);
        log::count("restarting the replica of group 1 in 50ms: an injected panic") > 0
    });
    world.heal();
    world.fill(0, "q", plain(), ["after"]);
}
