//! Entries that are set aside, and virtual hosts that are recovered from one replica.

use super::plain;
use crate::client::{declare, numbered};
use crate::world::{DATA_DIR, GROUP, SECOND_GROUP, World, log};
use lockstep_protocol::log::MetadataCommand;
use lockstep_protocol::{GroupId, READABLE_VERSION};

fn failing_entry(world: &mut World, host: usize) -> Option<u64> {
    let name = world.hosts[host].settings.name.clone();
    let nodes = world.operate(host, |operator| async move { operator.nodes().await });
    let (_, report) = nodes.into_iter().find(|(node, _)| *node == name)?;
    report?.failing_entries.first().map(|(_, index)| *index)
}

fn recover(world: &mut World, asked: usize, group: GroupId, survivor: usize) {
    let node = world.id_of(&world.placements(asked).unwrap(), survivor).unwrap();
    world
        .operate(asked, |operator| async move { operator.register(&[MetadataCommand::Recover { group, node }]).await });
}

/// Sets an entry aside and cuts a node off. Returns that node, unless its disk said that the entry was committed.
fn short_of_an_entry_set_aside(seed: u64) -> Option<(World, usize)> {
    let mut world = World::new(3, seed);
    for host in &mut world.hosts {
        host.kill();
        host.settings.machine_version = READABLE_VERSION;
    }
    world.heal();
    world.run_until("the switch", |world| world.inspect(0, |machine| machine.version()) == Some(READABLE_VERSION));
    let mut client = world.client(0);
    client.send(declare("fails-to-apply", true, plain()));
    client.poll();
    let (host, index) = world.find("a failure", |world| (0..3).find_map(|it| Some((it, failing_entry(world, it)?))));
    world.operate(host, move |operator| async move {
        operator.register(&[MetadataCommand::SetAside { group: GROUP, index }]).await
    });
    world.isolate(host);
    world.run_for(10_000);
    (world.status(host).unwrap().applied < index).then_some((world, host))
}

#[test]
fn an_entry_that_is_set_aside_is_no_longer_reported_by_a_replica_that_has_yet_to_reach_it() {
    let (mut world, host) = (0..20).find_map(short_of_an_entry_set_aside).unwrap();
    assert_eq!(failing_entry(&mut world, host), None);
    world.heal();
    world.fill(host, "q", plain(), ["after"]);
    assert_eq!(world.drain(host, "q"), ["after"]);
}

#[test]
fn an_entry_that_is_set_aside_on_every_replica_is_passed_over_alike() {
    let mut world = World::new(3, 8);
    world.fill(0, "q", plain(), ["before"]);
    world.wait_for_checkpoint();
    let mut client = world.confirming_client(0);
    client.publish("", "q", "poison");
    world.hear_confirm(&mut client, 1);
    let index = world.status(0).unwrap().applied;
    world.fill(1, "q", plain(), ["after"]);
    world.run_for(300);
    for host in &mut world.hosts {
        host.kill();
        let set_aside = |index| lockstep_storage::set_aside(&host.mount(), DATA_DIR.as_ref(), GROUP, index);
        assert!(set_aside(2).unwrap_err().to_string().contains("has been applied"));
        assert!(set_aside(index + 100).unwrap_err().to_string().contains("no such entry"));
        assert!(set_aside(index).unwrap().data.ends_with(b"poison"));
    }
    world.heal();
    assert_eq!(world.drain(2, "q"), ["before", "after"]);
    world.wait_for_checkpoint();
    world.assert_replicas_identical();
}

#[test]
fn a_recovery_loses_nothing_whenever_its_nodes_lose_power_and_then_leaves_no_old_files() {
    for steps_before_the_cut in 0..10 {
        let mut world = World::new(3, 60 + steps_before_the_cut);
        let [asked, survivor, away] = world.roles();
        world.hosts[away].kill();
        world.fill(survivor, "q", plain(), numbered(0..20));
        recover(&mut world, asked, GROUP, survivor);
        world.run_for(steps_before_the_cut * steps_before_the_cut * 5);
        world.hosts.iter_mut().for_each(|host| host.cut_power());
        world.heal();
        let has_old_files = |world: &World, host: usize| {
            world.hosts[host].drive.lock().files().iter().any(|it| it.starts_with("/data/group-1"))
        };
        world.run_until("the old replicas to go", |world| !(0..3).any(|host| has_old_files(world, host)));
        world.hosts[survivor].kill();
        assert_eq!(world.drain(away, "q"), numbered(0..20));
    }
}

#[test]
fn a_virtual_host_that_is_recovered_from_a_replica_with_a_lost_log_serves() {
    let mut world = World::new(3, 70);
    let [asked, emptied] = world.roles();
    world.fill(asked, "q", plain(), numbered(0..200));
    world.hosts[emptied].kill();
    world.hosts[emptied].drive.lock().delete(DATA_DIR.as_ref());
    world.heal();
    let status = world.find("its replica to open", |world| world.status(emptied));
    assert!(!status.is_serving);
    world.isolate(emptied);
    recover(&mut world, asked, GROUP, emptied);
    world.run_until("the old group to stop", |world| world.status(asked).is_none());
    world.heal();
    world.fill(emptied, "new", plain(), ["after"]);
    assert_eq!(world.drain(asked, "new"), ["after"]);
}

#[test]
fn a_successors_log_ranks_above_the_longer_one_of_a_leader_that_was_cut_off() {
    let mut world = World::new(3, 72);
    let [cut_off, other] = world.roles();
    world.fill(other, "q", plain(), ["before"]);
    let mut publishers = [(); 40].map(|()| world.confirming_client(cut_off));
    world.isolate(cut_off);
    for publisher in &mut publishers {
        publisher.publish("", "q", "never confirmed");
        publisher.flush();
        world.step();
    }
    world.run_until("a successor", |world| world.leader().is_some_and(|leader| leader != cut_off));
    let [old, new] = [cut_off, world.leader().unwrap()].map(|host| world.status(host).unwrap());
    assert!(old.last_index > new.last_index, "{} and {}", old.last_index, new.last_index);
    assert!(old.log_end() < new.log_end());
}

#[test]
fn a_virtual_host_is_recovered_from_the_files_that_a_damaged_replica_has_set_aside() {
    let mut world = World::new(3, 70);
    let [asked, damaged] = world.roles();
    world.fill(asked, "q", plain(), numbered(0..200));
    world.wait_for_checkpoint();
    world.hosts[damaged].kill();
    world.hosts[damaged].drive.lock().delete(&std::path::Path::new(DATA_DIR).join("group-1/manifest"));
    world.isolate(damaged);
    world.hosts[damaged].start().unwrap();
    world.run_for(1000);
    recover(&mut world, asked, GROUP, damaged);
    world.run_until("the old group to stop", |world| world.status(asked).is_none());
    world.heal();
    assert_eq!(world.drain(damaged, "q"), numbered(0..200));
}

#[test]
fn a_node_that_is_set_back_to_before_a_recovery_does_not_found_the_new_group_again() {
    let mut world = World::new(3, 71);
    let [asked, survivor, away] = world.roles();
    let status = |world: &World, host: usize| world.hosts[host].node()?.status(SECOND_GROUP);
    world.fill(survivor, "q", plain(), ["before"]);
    let copy = world.hosts[survivor].drive.lock().image();
    world.fill(survivor, "other", plain(), [""]);
    world.run_for(2500);
    world.hosts[away].kill();
    recover(&mut world, asked, GROUP, survivor);
    world
        .run_until("a second voter", |world| status(world, asked).is_some_and(|it| it.configuration.voters.len() == 2));
    world.fill(asked, "q", plain(), ["after"]);
    world.hosts[survivor].kill();
    world.hosts[survivor].drive.lock().restore(copy);
    world.heal();
    world.run_for(10_000);
    assert_eq!(log::count("recovered group"), 1);
    assert!(status(&world, survivor).unwrap().has_lost_log);
    recover(&mut world, asked, SECOND_GROUP, asked);
    assert_eq!(world.drain(survivor, "q"), ["before", "after"]);
}
