//! Nodes that join, leave and come back.

use super::plain;
use crate::client::{Event, numbered};
use crate::world::{DATA_DIR, GROUP, NODE_TIMEOUT_MILLIS, World, log};
use lockstep_protocol::GroupId;
use lockstep_protocol::log::PlacementCommand::{AddReplica, Remove, RemoveReplica};
use lockstep_protocol::log::{HostSettings, MetadataCommand};
use lockstep_protocol::wire::amqp091::Method;

/// A lone founder with ten messages, which the others have joined.
fn grown(nodes: usize, seed: u64) -> World {
    let mut world = World::with_spares(1, nodes - 1, seed, &[]);
    world.fill(0, "q", plain(), numbered(0..10));
    world.heal();
    world.settle_on(&Vec::from_iter(0..nodes));
    world
}

#[test]
fn a_removal_without_a_majority_waits_and_loses_nothing() {
    for seed in 0..4 {
        let mut world = World::new(5, seed);
        let [leader, second, third, fourth, last] = world.roles();
        world.fill(leader, "q", plain(), numbered(0..10));
        // The one that is cut off lacks half of what was confirmed.
        let (apart, left) = if seed % 2 == 0 { (last, leader) } else { (leader, last) };
        world.isolate(apart);
        world.fill(second, "q", plain(), numbered(10..20));
        for host in [second, third, fourth] {
            world.hosts[host].cut_power();
        }
        for asked in [apart, left] {
            world.ask_for(asked, third, Remove);
        }
        world.run_for(10 * NODE_TIMEOUT_MILLIS);
        for host in [apart, left] {
            assert_eq!(world.status(host).unwrap().configuration.voters.len(), 5);
            assert_eq!(world.placements(host).unwrap().members.all.len(), 5);
        }

        world.heal();
        assert_eq!(world.settle_on(&[leader, second, fourth, last]).len(), 4);
        world.run_until("the removed node to stop", |world| world.hosts[third].is_outside);
        assert_eq!(world.drain(apart, "q"), numbered(0..20));
    }
}

#[test]
fn a_voter_is_not_taken_away_while_the_rest_would_have_no_majority() {
    let mut world = grown(3, 1);
    world.hosts[2].kill();
    world.ask_for(0, 1, Remove);
    world.run_for(10 * NODE_TIMEOUT_MILLIS);
    world.fill(0, "q", plain(), numbered(10..20));
    world.heal();
    assert_eq!(world.settle_on(&[0, 2]), [0, 2]);
    assert_eq!(world.drain(2, "q"), numbered(0..20));
}

#[test]
fn any_node_is_taken_back_with_an_empty_disk_and_the_first_founds_no_second_cluster() {
    let mut world = grown(3, 2);
    for host in 0..3 {
        let old = world.id_of(&world.placements(host).unwrap(), host);
        world.hosts[host].kill();
        world.hosts[host].drive.lock().delete(DATA_DIR.as_ref());
        world.heal();
        assert_eq!(world.settle_on(&[0, 1, 2]), [0, 1, 2]);
        assert_ne!(world.id_of(&world.placements(host).unwrap(), host), old);
    }
    assert_eq!(world.drain(0, "q"), numbered(0..10));
}

#[test]
fn a_virtual_host_that_was_lost_with_a_founders_disk_does_not_keep_it_from_serving_a_new_one() {
    let mut world = World::new(3, 9);
    let add = |world: &mut World, name: &str| {
        let settings = Some(HostSettings { replicas: Some(1), ..HostSettings::default() });
        let command = [MetadataCommand::VirtualHost { name: name.into(), settings }];
        world.operate(1, |operator| async move { operator.register(&command).await });
    };
    add(&mut world, "lost");
    world.run_until("its replica", |world| world.inspect_group(0, GroupId(2), |_| ()).is_some());
    world.hosts[0].kill();
    world.hosts[0].drive.lock().delete(DATA_DIR.as_ref());
    world.heal();
    world.run_until_serving();
    for name in ["second", "third", "fourth"] {
        add(&mut world, name);
    }
    world.run_until("the new one", |world| world.inspect_group(0, GroupId(5), |_| ()).is_some());
    assert!(world.inspect_group(0, GroupId(2), |_| ()).is_none());
}

#[test]
fn an_old_copy_from_when_a_replica_was_the_only_one_follows_the_later_replicas() {
    let mut world = World::new(3, 10);
    world.fill(0, "q", plain(), ["before"]);
    let only = world.keep_replicas(1)[0];
    world.run_for(1000);
    let copy = world.hosts[only].drive.lock().image();
    world.keep_replicas(3);
    world.fill(only, "q", plain(), ["after"]);
    world.run_for(2500);
    world.hosts[only].kill();
    world.hosts[only].drive.lock().restore(copy);
    world.heal();
    assert_eq!(world.drain(only, "q"), ["before", "after"]);
    world.assert_replicas_identical();
}

#[test]
fn an_old_copy_of_a_lone_replica_does_not_serve_beside_a_peer_that_cannot_tell_it_for_one() {
    let mut world = World::new(3, 10);
    let only = world.keep_replicas(1)[0];
    let [second, absent] = [1, 2].map(|step| (only + step) % 3);
    world.fill(only, "q", plain(), ["before"]);
    world.hosts[absent].kill();
    world.run_for(3000);
    let copy = world.hosts[only].drive.lock().image();
    world.ask_for(only, second, |node| AddReplica { group: GROUP, node });
    world.run_until("the move", |world| world.placements(only).is_some_and(|it| it.groups[&GROUP].settled.len() == 2));
    world.hosts[only].kill();
    world.hosts[only].drive.lock().restore(copy);
    world.network().blocked.extend([(only, second), (second, only)]);
    world.set_drained(second, true);
    world.hosts[absent].start().unwrap();
    world.run_until("the absent node to lead", |world| {
        let status = world.hosts[absent].node().and_then(|node| node.status(GroupId::METADATA));
        status.is_some_and(|it| it.leader.as_ref() == Some(&world.hosts[absent].settings.name))
    });
    world.hosts[only].start().unwrap();
    world.run_for(5000);
    assert_eq!(log::count("to be an old copy"), 0);
    assert!(world.status(only).is_some_and(|it| it.has_lost_log && !it.is_serving));
}

#[test]
fn a_node_that_dials_while_it_is_removed_has_no_member_taken_for_an_old_copy() {
    for steps_before_the_stall in 0..20 {
        let mut world = World::new(3, 11);
        world.fill(0, "q", plain(), ["kept"]);
        world.run_for(2500);
        world.step_millis = 2..=2;
        world.network().reset((1, 2));
        world.run_for(2 * steps_before_the_stall);
        // One look at the disk in the handshake lasts until after the removal.
        world.hosts[1].conditions().disk_millis = 1500..=1500;
        world.step();
        world.heal();
        world.step_millis = 5..=10;
        world.ask_for(0, 2, Remove);
        world.run_for(3500);
        assert_eq!(log::count("to be an old copy"), 0);
    }
}

#[test]
fn five_nodes_lose_one_for_good_and_return_to_three_replicas_unasked() {
    let mut world = grown(5, 5);
    let holders = world.settle_on(&[0, 1, 2, 3, 4]);
    let [dead, second, third] = holders[..] else { panic!("{holders:?}") };
    let id = world.id_of(&world.placements(second).unwrap(), dead).unwrap();
    world.hosts[dead].kill();
    world.run_until("its replacement", |world| {
        let placement = world.placements(third).map(|placements| placements.groups[&GROUP].clone());
        placement.is_some_and(|it| !it.is_moving && it.settled.len() == 3 && !it.settled.contains(&id))
    });
    world.hosts[second].cut_power();
    world.fill(third, "q", plain(), numbered(10..20));
    world.heal();
    assert!(!world.settle_on(&[0, 1, 2, 3, 4]).contains(&dead));
    assert_eq!(world.drain(third, "q"), numbered(0..20));
}

#[test]
fn a_move_to_a_node_that_dies_is_undone() {
    let mut world = grown(4, 3);
    let holders = world.settle_on(&[0, 1, 2, 3]);
    let spare = (0..4).find(|host| !holders.contains(host)).unwrap();
    world.hosts[spare].kill();
    world.ask_for(holders[0], holders[1], Remove);
    let moves = |world: &World| world.placements(holders[0]).map(|placements| placements.groups[&GROUP].clone());
    world.run_until("the move", |world| moves(world).is_some_and(|it| it.is_moving && it.wanted.len() == 3));
    world.run_until("its end", |world| moves(world).is_some_and(|it| !it.is_moving));
    world.fill(holders[0], "q", plain(), numbered(10..20));

    world.hosts[spare].start().unwrap();
    assert_eq!(world.settle_on(&[holders[0], holders[2], spare]).len(), 3);
    assert_eq!(world.drain(spare, "q"), numbered(0..20));
}

#[test]
fn a_node_that_gets_a_replica_back_helps_no_stale_voter_to_lead() {
    let mut world = grown(5, 4);
    let holders = world.settle_on(&[0, 1, 2, 3, 4]);
    let ([stale, returner, third], spares) =
        (holders[..].try_into().unwrap(), (0..5).filter(|it| !holders.contains(it)));
    let spares = Vec::from_iter(spares);
    let votes = |world: &World, host| {
        world
            .status(third)
            .unwrap()
            .configuration
            .voters
            .contains(&world.id_of(&world.placements(third).unwrap(), host).unwrap())
    };
    world.isolate(stale);
    for spare in spares.iter().copied() {
        world.ask_for(third, spare, |node| AddReplica { group: GROUP, node });
        world.run_until("a new voter", |world| votes(world, spare));
    }
    world.ask_for(third, returner, |node| RemoveReplica { group: GROUP, node });
    world.run_until("its replica to go", |world| world.status(returner).is_none());
    world.fill(third, "q", plain(), numbered(10..20));

    // It now has an empty replica, and hears only from a node to which it still is one of three voters.
    world.ask_for(returner, returner, |node| AddReplica { group: GROUP, node });
    world.run_until("its new replica", |world| world.status(returner).is_some());
    world.isolate(returner);
    world.network().blocked.retain(|link| ![(stale, returner), (returner, stale)].contains(link));
    let committed = world.status(stale).unwrap().committed;
    world.run_for(10_000);
    assert_eq!(world.status(stale).unwrap().committed, committed);
    world.heal();
    assert_eq!(world.drain(stale, "q"), numbered(0..20));
}

#[test]
fn a_leader_that_is_stopped_hands_over_well_within_an_election_timeout() {
    let mut world = World::new(3, 5);
    world.step_millis = 1..=1;
    let [leader, other] = world.roles();
    world.fill(other, "q", plain(), [""; 0]);
    world.run_for(300);
    let (mut client, mut longest) = (world.confirming_client(other), 0);
    world.hosts[leader].terminate();
    for tag in 1..=100 {
        let began = world.now;
        client.publish("", "q", tag.to_string());
        world.hear_confirm(&mut client, tag);
        longest = longest.max(world.now - began);
    }
    assert!(world.hosts[leader].process.is_none() && longest < 100, "a confirm took {longest} virtual ms");
}

#[test]
fn a_drained_node_leads_nothing_and_takes_no_clients_until_it_resumes() {
    let mut world = World::new(3, 6);
    let [drained, other] = world.roles();
    let mut client = world.client(drained);
    world.run_for(300);
    world.set_drained(drained, true);
    assert!(matches!(world.hear(&mut client), Event::Method(Method::ConnectionClose { code: 320, .. })));
    assert_ne!(world.leader(), Some(drained));
    let mut refused = crate::client::Client::dial(&world, drained).unwrap();
    assert!(matches!(world.hear(&mut refused), Event::Method(Method::ConnectionClose { code: 320, .. })));
    world.fill(other, "q", plain(), numbered(0..10));
    world.set_drained(drained, false);
    assert_eq!(world.drain(drained, "q"), numbered(0..10));
}

#[test]
fn a_sole_voter_never_leads_a_term_again_in_which_a_learner_has_followed_it() {
    let mut world = World::with_spares(1, 1, 11, &[]);
    world.fill(0, "q", plain(), ["before"]);
    world.heal();
    let term_led = |world: &mut World, host| world.status(host).filter(|it| it.leader.is_some()).map(|it| it.term);
    let first = world.find("the learner to follow", |world| term_led(world, 1));
    world.hosts[0].kill();
    world.hosts[0].conditions().disk_millis = 300..=300;
    world.hosts[0].start().unwrap();
    let followed = world.find("its next term", |world| term_led(world, 1).filter(|term| *term > first));
    assert_eq!(world.status(0).unwrap().configuration.voters.len(), 1);
    world.hosts[0].cut_power();
    world.hosts[0].start().unwrap();
    assert!(world.find("a third term", |world| term_led(world, 0)) > followed);
    world.heal();
    assert_eq!(world.drain(1, "q"), ["before"]);
}
