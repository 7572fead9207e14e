//! Replicas that differ, made so by forging what one of them is sent.

use super::plain;
use crate::client::{Event, numbered};
use crate::world::{World, log};
use lockstep_protocol::wire::amqp091::Method;

const NAMES: [&str; 3] = ["queue-true", "queue-odd1", "queue-odd2"];

/// Declares a queue under the first name, which each follower hears as the name at its place in `heard`.
fn diverge(seed: u64, heard: [usize; 2]) -> (World, [usize; 3]) {
    let mut world = World::new(3, seed);
    let roles @ [leader, _, _] = world.roles();
    world.fill(leader, "kept", plain(), numbered(0..20));
    world.expects_divergence = true;
    for (follower, name) in roles[1..].iter().zip(heard) {
        world.network().forgeries.insert((leader, *follower), (NAMES[0].as_bytes(), NAMES[name].as_bytes()));
    }
    world.fill(leader, NAMES[0], plain(), ["message"]);
    for (follower, name) in roles[1..].iter().zip(heard) {
        world.wait_for_ready(*follower, NAMES[name], 1);
    }
    world.network().forgeries.clear();
    (world, roles)
}

fn assert_repaired(world: &mut World, name: &str) {
    world.run_until("the repair", |world| (0..3).all(|host| world.queue(host, name).is_some()));
    world.wait_for_checkpoint();
    world.assert_replicas_identical();
    assert!((0..3).all(|host| !world.status(host).unwrap().is_diverged));
    for host in 0..3 {
        let mut client = world.client(host);
        assert_eq!(world.get(&mut client, "kept").text(), "0");
        world.ask(&mut client, crate::client::close());
    }
    assert_eq!(world.drain(0, name), ["message"]);
}

#[test]
fn an_odd_follower_raises_the_alarm_and_is_repaired_while_the_others_serve() {
    let (mut world, [leader, odd, _]) = diverge(1, [1, 0]);
    let (mut misled, mut bystander) = (world.client(odd), world.confirming_client(leader));
    assert!(matches!(world.hear(&mut misled), Event::Method(Method::ConnectionClose { code: 320, .. })));
    bystander.publish("", "kept", "20");
    world.hear_confirm(&mut bystander, 1);
    assert_repaired(&mut world, NAMES[0]);
    assert_eq!(world.status(leader).unwrap().mismatches, 1);
    assert!(log::count(&format!("node n{odd} has diverged")) >= 2);
}

#[test]
fn an_odd_leader_yields_and_takes_the_majoritys_state() {
    let (mut world, [leader, ..]) = diverge(2, [1, 1]);
    assert_repaired(&mut world, NAMES[1]);
    assert_ne!(world.leader(), Some(leader));
}

#[test]
fn when_all_three_differ_the_leaders_state_is_adopted() {
    let (mut world, _) = diverge(3, [1, 2]);
    assert_repaired(&mut world, NAMES[0]);
    assert!(log::count("no majority") > 0);
}

#[test]
fn an_odd_replica_that_restarts_before_its_repair_is_still_repaired() {
    let (mut world, [_, odd, _]) = diverge(4, [1, 0]);
    world.run_until("the alarm", |world| world.status(odd).is_some_and(|status| status.is_diverged));
    world.hosts[odd].cut_power();
    world.heal();
    assert_repaired(&mut world, NAMES[0]);
}

#[test]
fn a_majority_serves_again_though_the_only_replica_with_the_agreed_state_is_gone() {
    let (mut world, [leader, first, second]) = diverge(5, [1, 2]);
    world.run_until("the adoption", |_| log::count("no majority") == 3);
    world.hosts[leader].kill();
    world.run_for(1000);
    let names = |world: &World, host| NAMES.map(|name| world.queue(host, name).is_some());
    world.run_until("the two to agree", |world| {
        names(world, first) == names(world, second) && names(world, first).contains(&true)
    });
    assert_eq!(world.drain(first, "kept"), numbered(0..20));
    world.heal();
    world.run_until("the third to agree", |world| names(world, leader) == names(world, first));
    world.assert_replicas_identical();
}
