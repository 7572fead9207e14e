//! What a cluster delivers once a majority has received an entry, and what happens if that entry is then lost.

use super::plain;
use crate::client::{Client, Delivery, Event, consume, prefetch};
use crate::world::World;
use lockstep_protocol::wire::amqp091::Method;

const SYNC_MILLIS: u64 = 800;

impl World {
    /// A consumer that holds the first message of the classic queue `q`. Every disk is slow from then on.
    fn consumer_on_slow_disks(&mut self, host: usize, bodies: &[&str]) -> (Client, Delivery) {
        self.fill(host, "q", plain(), bodies);
        let mut consumer = self.client(host);
        self.ask(&mut consumer, prefetch(1));
        self.ask(&mut consumer, consume("q", false));
        let first = self.delivery(&mut consumer);
        self.wait_for_checkpoint();
        self.run_for(300);
        self.hosts.iter().for_each(|host| host.conditions().disk_millis = SYNC_MILLIS..=SYNC_MILLIS);
        (consumer, first)
    }

    fn early_delivery(&mut self, consumer: &mut Client) -> Delivery {
        let (began, delivery) = (self.now, self.delivery(consumer));
        assert!(self.now - began < SYNC_MILLIS / 2 && !delivery.redelivered);
        delivery
    }

    fn left_in_queue(&mut self, host: usize) -> Vec<(String, bool)> {
        self.take_all(host, "q").iter().map(|it| (it.text(), it.redelivered)).collect()
    }
}

#[test]
fn any_node_delivers_from_a_classic_queue_before_the_sync_and_confirms_after_it() {
    for (nodes, place) in [(3, 0), (3, 1), (5, 0), (5, 1)] {
        let mut world = World::new(nodes, 1);
        let roles: [_; 3] = world.roles();
        let mut publisher = world.confirming_client(roles[2]);
        let (mut consumer, first) = world.consumer_on_slow_disks(roles[place], &["first"]);
        let began = world.now;
        consumer.ack(first.tag);
        publisher.publish("", "q", "second");
        publisher.flush();
        assert_eq!(world.early_delivery(&mut consumer).text(), "second");
        world.hear_confirm(&mut publisher, 1);
        assert!(world.now - began >= SYNC_MILLIS);
    }
}

#[test]
fn a_leaders_death_alone_marks_nothing_as_redelivered() {
    let mut world = World::new(3, 2);
    let [leader, follower] = world.roles();
    let (mut consumer, first) = world.consumer_on_slow_disks(follower, &["first", "second", "third"]);
    consumer.ack(first.tag);
    let second = world.early_delivery(&mut consumer);
    world.hosts[leader].cut_power();
    world.hosts.iter().for_each(|host| host.conditions().disk_millis = 0..=2);
    consumer.ack(second.tag);
    // The syncs that are under way hold the election up, so the consumer may hear that it is blocked.
    let third = world.find("a delivery", |_| match consumer.poll()? {
        Event::Delivery(delivery) => Some(delivery),
        _ => None,
    });
    assert_eq!((third.text(), third.redelivered), ("third".into(), false));
}

#[test]
fn a_node_that_delivered_ahead_of_a_lost_entry_starts_again_and_its_acks_settle_nothing() {
    let mut world = World::new(3, 3);
    let [leader, follower, other] = world.roles();
    let (mut consumer, first) = world.consumer_on_slow_disks(follower, &["first", "second", "third"]);
    world.isolate(other);
    consumer.ack(first.tag);
    let second = world.early_delivery(&mut consumer);
    world.hosts[leader].cut_power();
    consumer.ack(second.tag);
    consumer.flush();
    world.network().reset((leader, other));
    world.heal();
    world.isolate(follower);
    world.fill(other, "elsewhere", plain(), ["under a new leader"]);
    world.heal();
    assert!(matches!(world.hear(&mut consumer), Event::Method(Method::ConnectionClose { code: 320, .. })));
    world.run_until("the first to come back", |world| world.queue(other, "q").is_some_and(|it| it.ready == 3));
    assert_eq!(world.left_in_queue(other), ["first", "second", "third"].map(|body| (body.into(), true)));
}

#[test]
fn a_publish_that_was_delivered_and_lost_and_proposed_again_is_marked() {
    let mut world = World::new(3, 4);
    let [leader, follower, other] = world.roles();
    let mut publisher = world.confirming_client(other);
    let (mut consumer, first) = world.consumer_on_slow_disks(follower, &["first"]);
    world.network().blocked.insert((leader, other));
    consumer.ack(first.tag);
    publisher.publish("", "q", "second");
    publisher.flush();
    assert_eq!(world.early_delivery(&mut consumer).text(), "second");
    [leader, follower].into_iter().for_each(|host| world.hosts[host].cut_power());
    world.network().reset((leader, other));
    world.heal();
    world.run_until("both to be ready", |world| world.queue(other, "q").is_some_and(|it| it.ready == 2));
    assert_eq!(world.left_in_queue(other), ["first", "second"].map(|body| (body.into(), true)));
}
