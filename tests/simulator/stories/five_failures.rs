//! The five ways in which replicated brokers have failed.

use super::{plain, reject};
use crate::client::{Event, close, consume, declare, numbered, prefetch};
use crate::workload::{TRANSACTOR, Workload};
use crate::world::{World, log};
use lockstep_protocol::wire::amqp091::Method;

/// The first. Each replica's disk runs late by its own random amounts, so each would finish its writes in its own order.
#[test]
fn syncs_that_finish_in_a_different_order_on_each_replica_complete_in_log_order() {
    for seed in 0..3 {
        let mut world = World::new(3, seed);
        world.fill(0, "q", plain(), [""; 0]);
        let mut clients = [0, 1, 2].map(|host| world.confirming_client(host));
        for (host, client) in clients.iter_mut().enumerate() {
            world.ask(client, consume("q", false));
            world.hosts[host].conditions().disk_millis = 0..=[5, 40, 90][(host + seed as usize) % 3];
        }
        let (mut published, mut confirmed, mut received) = ([0; 3], [0; 3], [const { Vec::new() }; 3]);
        world.run_until("every completion", |world| {
            for (host, client) in clients.iter_mut().enumerate() {
                if published[host] < 60 && world.random.bool() {
                    published[host] += 1;
                    client.publish("", "q", format!("{host} {:02}", published[host]));
                }
                while let Some(event) = client.poll() {
                    match event {
                        Event::Method(Method::BasicAck { tag, multiple }) => {
                            assert!(
                                tag == confirmed[host] + 1 || multiple && tag > confirmed[host],
                                "a confirm out of order"
                            );
                            confirmed[host] = tag;
                        }
                        Event::Delivery(delivery) => {
                            client.ack(delivery.tag);
                            received[host].push(delivery.text());
                        }
                        other => panic!("{other:?}"),
                    }
                }
            }
            confirmed == [60; 3] && received.concat().len() == 180
        });
        for (texts, publisher) in received.iter().flat_map(|texts| ["0", "1", "2"].map(|publisher| (texts, publisher)))
        {
            assert!(texts.iter().filter(|text| text.starts_with(publisher)).is_sorted_by(|a, b| a < b), "{texts:?}");
        }
        clients.iter_mut().for_each(|client| _ = world.ask(client, close()));
        world.wait_for_checkpoint();
        world.assert_replicas_identical();
        assert!(world.drain(0, "q").is_empty());
    }
}

/// The second. The third get is the first of a new epoch, so it has the number that the first get had.
#[test]
fn acks_from_before_a_partition_settle_nothing_after_it() {
    for place in [0, 1] {
        let mut world = World::new(3, 7);
        let [cut_off, other] = [world.roles::<3>()[place], world.roles::<3>()[2]];
        world.fill(other, "q", plain(), ["first", "second", "third"]);
        let mut client = world.client(cut_off);
        let (first, second) = (world.get(&mut client, "q"), world.get(&mut client, "q"));

        world.isolate(cut_off);
        world.wait_for_ready(other, "q", 3);
        world.heal();
        client.send(Method::BasicGet { queue: "q".into(), no_ack: false });
        // The cut may have lasted long enough for the client to be told of it.
        let third = world.find("a delivery", |_| match client.poll()? {
            Event::Delivery(delivery) => Some(delivery),
            Event::Method(Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked) => None,
            other => panic!("expected a delivery, got {other:?}"),
        });
        assert_eq!((third.text(), third.tag, third.redelivered), ("first".into(), 3, true));
        client.ack(second.tag);
        client.ack(first.tag);
        world.ask(&mut client, close());

        assert_eq!(world.drain(other, "q"), ["first", "second", "third"]);
        assert_eq!(world.inspect(other, |machine| machine.host().unwrap().summary(false).stale_settlements), Some(2));
        assert!(log::count("stale acks") > 0);
        world.assert_replicas_identical();
    }
}

/// The third. A takeover runs from the new term to the first commit for a client, and is cut short at each millisecond.
#[test]
fn service_returns_when_each_new_leader_is_killed_at_every_step_of_its_takeover() {
    let mut world = World::new(3, 3);
    let mut workload = Workload::begin(&mut world, &[TRANSACTOR, TRANSACTOR, TRANSACTOR]);
    workload.run_for(&mut world, 300);
    world.step_millis = 1..=1;
    let [mut down] = world.roles();
    let mut term = world.status(down).unwrap().term;
    world.hosts[down].kill();
    for millis in 0..120 {
        let newest = |world: &World| (0..3).filter_map(|host| Some((world.status(host)?.term, host))).max();
        workload.run_until(&mut world, "a new term", |_, world| {
            world.leader().is_some() || newest(world).is_some_and(|(newest, _)| newest > term)
        });
        let (_, candidate) = newest(&world).unwrap();
        workload.run_for(&mut world, millis);
        term = newest(&world).unwrap().0;
        world.hosts[down].start().unwrap();
        down = world.leader().unwrap_or(candidate);
        world.hosts[down].kill();
    }
    let confirmed = workload.history.confirmed();
    workload.run_until(&mut world, "commits with one node down", |workload, _| {
        workload.history.confirmed() > confirmed + 10
    });
    workload.finish(&mut world);
}

/// The fourth. The two consumers are on different nodes, and the gap between what they do is swept.
#[test]
fn a_requeue_that_races_a_delivery_leaves_the_same_head_on_every_replica() {
    let nack = Method::BasicNack { tag: 3, multiple: true, requeue: true };
    let ways = [
        vec![reject(2, true), reject(1, true), reject(3, true)],
        vec![Method::TxSelect, Method::BasicAck { tag: 3, multiple: true }, Method::TxRollback, nack, Method::TxCommit],
        vec![close()],
    ];
    let mut world = World::new(3, 4);
    world.step_millis = 1..=2;
    for (round, (way, gap)) in ways.iter().flat_map(|way| (0..12).map(move |gap| (way, gap))).enumerate() {
        let queue = &format!("q{round}");
        world.fill(0, queue, plain(), numbered(0..8));
        let (mut holder, mut racer) = (world.client(round % 3), world.client((round + 1) % 3));
        (0..3).for_each(|_| _ = world.get(&mut holder, queue));
        world.ask(&mut racer, prefetch(1));
        world.ask(&mut racer, consume(queue, false));
        let delivery = world.delivery(&mut racer);
        racer.ack(delivery.tag);
        way.iter().for_each(|method| holder.send(method.clone()));
        let [early, late] = if gap < 6 { [&mut holder, &mut racer] } else { [&mut racer, &mut holder] };
        early.flush();
        world.run_for(gap % 6 * 2);
        late.flush();

        let raced = world.delivery(&mut racer).text();
        let expected: Vec<_> = numbered(0..8).into_iter().filter(|text| ![&raced, "3"].contains(&&**text)).collect();
        assert!(["0", "4"].contains(&&*raced), "the racer got {raced}");
        (0..3).for_each(|host| world.wait_for_ready(host, queue, 6));
        world.assert_replicas_identical();
        assert_eq!(world.drain((round + 2) % 3, queue), expected);
    }
}

/// The fifth. Thirty-three is where the map that held the checkouts changed its order.
#[test]
fn a_dead_channels_gets_come_back_in_one_order_and_all_replicas_keep_checkpointing() {
    for (gets, is_limited) in [(33, false), (33, true), (1000, false), (1000, true)] {
        let mut world = World::new(3, 5);
        let limit = plain().with_integer("x-delivery-limit", 1).with_string("x-dead-letter-exchange", "");
        let arguments = if is_limited { limit.with_string("x-dead-letter-routing-key", "dead") } else { plain() };
        world.fill(0, "dead", plain(), [""; 0]);
        world.fill(0, "q", arguments, numbered(0..gets + 5));
        let mut doomed = world.client(1);
        (0..gets).for_each(|_| doomed.send(Method::BasicGet { queue: "q".into(), no_ack: false }));
        (0..gets).for_each(|_| _ = world.delivery(&mut doomed));
        drop(doomed);
        world.wait_for_ready(2, "q", gets as u64 + 5);

        let mut client = world.client(2);
        for number in 0..10 {
            let delivery = world.get(&mut client, "q");
            assert_eq!(delivery.text(), number.to_string());
            client.send(if number < 9 {
                Method::BasicAck { tag: delivery.tag, multiple: false }
            } else {
                reject(delivery.tag, true)
            });
        }
        world.ask(&mut client, declare("q", true, plain()));
        world.wait_for_checkpoint();
        world.wait_for_checkpoint();
        world.assert_replicas_identical();

        let [leader, successor] = world.roles();
        world.hosts[leader].kill();
        assert_eq!(world.drain(successor, "q"), numbered(9 + usize::from(is_limited)..gets + 5));
        assert_eq!(world.drain(successor, "dead"), numbered(9..9 + usize::from(is_limited)));
    }
}
