//! Nodes and actors that go away and come back.

use super::plain;
use crate::client::{Event, close, consume, declare, numbered};
use crate::workload::{EVERY_ROLE, Workload};
use crate::world::{DATA_DIR, NODE_TIMEOUT_MILLIS, World, log};
use lockstep_actors::kill_tree;
use lockstep_protocol::GroupId;
use lockstep_protocol::log::MetadataCommand;
use lockstep_protocol::wire::amqp091::Method;

#[test]
fn acks_sent_just_before_a_close_all_count() {
    let mut world = World::new(3, 1);
    let [leader, follower] = world.roles();
    world.fill(leader, "q", plain(), numbered(0..500));
    let mut client = world.client(follower);
    world.ask(&mut client, consume("q", false));
    let tags: Vec<_> = (0..500).map(|_| world.delivery(&mut client).tag).collect();
    tags[..499].iter().for_each(|tag| client.ack(*tag));
    world.hosts[leader].kill();
    world.ask(&mut client, close());
    assert_eq!(world.drain(follower, "q"), ["499"]);
}

#[test]
fn a_consumer_on_a_cut_off_node_loses_its_messages_in_time_and_goes_on_after_the_healing() {
    let mut world = World::new(3, 2);
    let [cut_off, other] = world.roles();
    world.fill(other, "q", plain(), ["held"]);
    let mut consumer = world.client(cut_off);
    world.ask(&mut consumer, consume("q", false));
    world.delivery(&mut consumer);
    world.wait_for_ready(other, "q", 0);

    world.isolate(cut_off);
    let start = world.now;
    world.wait_for_ready(other, "q", 1);
    assert!((NODE_TIMEOUT_MILLIS..NODE_TIMEOUT_MILLIS + 2000).contains(&(world.now - start)));
    assert_eq!(world.drain(other, "q"), ["held"]);
    world.fill(other, "q", plain(), ["later"]);
    assert!(matches!(world.hear(&mut consumer), Event::Method(Method::ConnectionBlocked { .. })));
    world.heal();
    assert_eq!(world.hear(&mut consumer), Event::Method(Method::ConnectionUnblocked));
    assert_eq!(world.delivery(&mut consumer).text(), "later");
}

#[test]
fn a_queue_deleted_and_redeclared_while_a_node_is_away_does_not_bring_old_messages_back() {
    for (is_cut_off, needs_snapshot) in [(true, false), (false, false), (false, true)] {
        let mut world = World::new(3, 3);
        let [leader, away] = world.roles();
        world.fill(away, "q", plain(), ["old", "older"]);
        let mut holder = world.client(away);
        world.ask(&mut holder, consume("q", false));
        let held = [world.delivery(&mut holder), world.delivery(&mut holder)];
        if is_cut_off {
            world.isolate(away)
        } else {
            world.hosts[away].kill()
        }
        world.wait_for_ready(leader, "q", 2);

        let mut client = world.client(leader);
        world.ask(
            &mut client,
            Method::QueueDelete { queue: "q".into(), if_unused: false, if_empty: false, no_wait: false },
        );
        world.fill(leader, "q", plain(), ["new"]);
        if needs_snapshot {
            world.outrun_followers(leader);
        }
        world.heal();
        if is_cut_off {
            assert!(matches!(world.hear(&mut holder), Event::Method(Method::BasicCancel { .. })));
            holder.ack(held[0].tag);
            holder.send(super::reject(held[1].tag, true));
            world.ask(&mut holder, close());
        }
        assert_eq!(world.drain(away, "q"), ["new"]);
        assert_eq!(log::count("installing the snapshot of group 1"), usize::from(needs_snapshot));
    }
}

#[test]
fn either_end_may_restart_during_a_snapshot_transfer() {
    for (victim, millis) in [0, 1].into_iter().flat_map(|victim| [0, 25, 60, 100].map(|millis| (victim, millis))) {
        let mut world = World::new(3, 4);
        let ends @ [leader, behind] = world.roles();
        world.hosts[behind].kill();
        let padding = " ".repeat(world.hosts[0].settings.segment_bytes as usize / 16);
        world.fill(leader, "q", plain(), numbered(0..40).iter().map(|number| format!("{number}{padding}")));
        world.outrun_followers(leader);
        world.heal();
        world.run_until("the transfer", |_| log::count("fetching a snapshot of group 1") > 0);
        world.run_for(millis);
        assert_eq!(log::count("installing the snapshot of group 1"), 0);
        world.hosts[ends[victim]].cut_power();
        world.heal();
        assert_eq!(world.drain(behind, "q"), numbered(0..40));
        world.assert_replicas_identical();
    }
}

#[test]
fn nodes_that_all_lost_power_serve_as_soon_as_any_majority_is_back() {
    for order in [[0, 1, 2], [1, 2, 0], [2, 0, 1]] {
        let mut world = World::new(3, 5);
        world.fill(0, "q", plain(), numbered(0..30));
        world.hosts.iter_mut().for_each(|host| host.cut_power());
        world.hosts[order[0]].start().unwrap();
        world.run_for(5000);
        assert!(!world.status(order[0]).unwrap().is_serving);
        world.hosts[order[1]].start().unwrap();
        assert_eq!(world.drain(order[0], "q"), numbered(0..30));
        world.heal();
        world.assert_replicas_identical();
    }
}

/// The message is on two disks. One loses it and the other is away, so the two that are left must not elect a leader.
#[test]
fn a_node_that_lost_data_does_not_vote_a_confirmed_message_away() {
    for lost in ["", "group-1", "group-1/manifest"] {
        let mut world = World::new(3, 6);
        let [leader, damaged, behind] = world.roles();
        world.fill(leader, "q", plain(), [""; 0]);
        world.run_for(1000);
        world.isolate(behind);
        world.fill(leader, "q", plain(), ["confirmed"]);
        world.hosts[leader].kill();
        world.hosts[damaged].cut_power();
        world.hosts[damaged].drive.lock().delete(&std::path::Path::new(DATA_DIR).join(lost));
        world.network().blocked.clear();
        world.hosts[damaged].start().unwrap();
        world.run_for(10_000);
        assert_eq!(world.leader(), None, "with '{lost}' lost");
        world.heal();
        assert_eq!(world.drain(damaged, "q"), ["confirmed"]);
    }
}

/// As above, but nothing is missing from the directory, so only its peers can tell.
#[test]
fn an_old_copy_of_a_directory_does_not_vote_a_confirmed_message_away() {
    let mut world = World::new(3, 6);
    let [leader, restored, behind] = world.roles();
    world.fill(leader, "q", plain(), [""; 0]);
    world.run_for(1000);
    let copy = world.hosts[restored].drive.lock().image();
    world.fill(leader, "other", plain(), [""]);
    world.run_for(2500);
    world.isolate(behind);
    world.fill(leader, "q", plain(), ["confirmed"]);
    world.hosts[leader].kill();
    world.hosts[restored].kill();
    world.hosts[restored].drive.lock().restore(copy);
    world.network().blocked.clear();
    world.hosts[restored].start().unwrap();
    world.run_for(10_000);
    assert_eq!((world.leader(), log::count("to be an old copy")), (None, 1));
    world.heal();
    assert_eq!(world.drain(restored, "q"), ["confirmed"]);
    world.assert_replicas_identical();
}

#[test]
fn a_cut_off_nodes_clients_are_blocked_at_once_and_closed_after_thirty_seconds() {
    let mut world = World::new(3, 2);
    let [cut_off] = world.roles();
    let mut client = world.client(cut_off);
    for heals in [true, false] {
        world.isolate(cut_off);
        let began = world.now;
        assert!(
            matches!(world.hear(&mut client), Event::Method(Method::ConnectionBlocked { reason }) if reason.to_text().contains("majority"))
        );
        assert!(world.now - began < 3000);
        if heals {
            world.heal();
            assert_eq!(world.hear(&mut client), Event::Method(Method::ConnectionUnblocked));
        } else {
            assert!(matches!(world.hear(&mut client), Event::Method(Method::ConnectionClose { code: 320, .. })));
            assert!((30_000..33_000).contains(&(world.now - began)));
        }
    }
}

#[test]
fn each_kind_of_actor_is_killed_under_load() {
    let mut world = World::new(3, 8);
    let mut workload = Workload::begin(&mut world, EVERY_ROLE);
    let larger_than_the_cache = vec![" ".repeat(world.hosts[0].settings.segment_bytes as usize / 4); 4];
    world.fill(0, "cold", plain(), larger_than_the_cache);
    world.outrun_followers(0);
    for place in 0.. {
        // This node then has a connection, a channel, a consumer and a queue actor, whatever the workload does.
        world.run_until_serving();
        let mut client = world.client(0);
        world.ask(&mut client, consume("cold", false));
        (0..4).for_each(|_| _ = world.delivery(&mut client));
        workload.run_for(&mut world, 100);
        let actors = world.actors(0);
        let supervisors = actors
            .iter()
            .filter(|actor| actor.try_get_supervisor().is_some_and(|it| it.try_get_supervisor().is_none()));
        assert_eq!(supervisors.filter(|actor| !actor.get_children().is_empty()).count(), 5);
        let Some(victim) = actors.get(place) else { break };
        kill_tree(victim);
        workload.run_for(&mut world, 200);
        client.send(declare("cold", true, plain()));
        world.hear(&mut client);
    }
    world.wait_for_ready(1, "cold", 4);
    assert_eq!(world.drain(1, "cold").len(), 4);
    workload.finish(&mut world);
}

#[test]
fn a_dead_letter_moves_once_whenever_its_leader_dies() {
    let mut world = World::new(3, 9);
    let arguments = plain().with_string("x-dead-letter-exchange", "").with_string("x-dead-letter-routing-key", "dead");
    world.fill(0, "dead", plain(), [""; 0]);
    for millis in (0..150).step_by(6) {
        let [leader, follower] = world.roles();
        world.fill(follower, "q", arguments.clone(), numbered(0..30));
        let mut client = world.client(follower);
        world.ask(&mut client, consume("q", false));
        (0..30).for_each(|_| _ = world.delivery(&mut client));
        client.send(Method::BasicNack { tag: 30, multiple: true, requeue: false });
        client.flush();
        world.run_for(millis);
        // A leader that is only paused answers the same ids again when it wakes.
        if millis % 12 == 0 {
            world.hosts[leader].kill()
        } else {
            world.hosts[leader].set_paused(true)
        }
        world.ask(&mut client, close());
        world.wait_for_ready(follower, "dead", 30);
        world.heal();
        world.fill(leader, "dead", plain(), ["30"]);
        assert_eq!(world.drain(follower, "dead"), numbered(0..31));
    }
}

/// It restarts with the new leader's first entry but not the news of its commit, and nothing more is ever appended.
#[test]
fn a_wiped_node_that_restarts_before_it_has_registered_joins_an_idle_cluster() {
    for millis in (0..300).step_by(30) {
        let mut world = World::new(3, 10);
        let [leader, wiped, other] = world.roles();
        world.run_for(8000);
        world.hosts[wiped].kill();
        world.hosts[wiped].drive.lock().delete(DATA_DIR.as_ref());
        world.isolate(leader);
        world.run_for(2000);
        world.heal();
        // So the wiped node has the entry before it is committed.
        for host in [leader, other] {
            world.hosts[host].conditions().disk_millis = 100..=100;
        }
        world.step_millis = 1..=1;
        world.run_until("a new leader", |world| world.status(wiped).is_some_and(|it| it.leader.is_some()));
        world.run_for(millis);
        world.hosts[wiped].kill();
        world.step_millis = 10..=20;
        world.run_for(2000);
        world.heal();
        world.client(wiped);
    }
}

#[test]
fn a_virtual_host_is_added_while_a_node_is_away_and_outlives_a_power_cut() {
    for is_wiped in [false, true] {
        let mut world = World::new(3, 21);
        let [asked, away] = world.roles();
        world.hosts[away].kill();
        world.add_virtual_host(asked, "shop");
        let has_caught_up = |world: &World, host: usize| {
            let status = world.hosts[host].node().and_then(|node| node.status(GroupId(2)));
            status.is_some_and(|status| status.leader.is_some() && status.applied > 1)
        };
        world.run_until("the new group", |world| has_caught_up(world, asked));
        world.hosts.iter_mut().for_each(|host| host.cut_power());
        if is_wiped {
            world.hosts[away].drive.lock().delete(DATA_DIR.as_ref());
        }
        world.heal();
        world.run_until("every replica of it", |world| (0..3).all(|host| has_caught_up(world, host)));
    }
}

#[test]
fn no_actors_death_passes_for_the_commit_of_a_change() {
    for place in 0.. {
        let mut world = World::new(3, 8);
        world.run_until_serving();
        world.isolate(0);
        let process = world.hosts[0].process.as_ref().unwrap();
        let (operator, command) = (
            process.node.operator(),
            MetadataCommand::VirtualHost { name: "new".into(), settings: Some(Default::default()) },
        );
        let change = process.runtime.spawn(async move { operator.register(&[command]).await });
        world.run_for(10);
        let Some(victim) = world.actors(0).into_iter().nth(place) else { break };
        kill_tree(&victim);
        world.run_for(100);
        assert!(!change.is_finished(), "after the death of actor {place}");
    }
}
