//! What a snapshot takes in time, in bytes sent and in room.

use super::plain;
use crate::client::numbered;
use crate::world::{World, log};
use std::path::PathBuf;

const COUNT: usize = 160;

/// Ten segments of messages, in a cluster whose segments are of 128 KiB.
fn cluster() -> (World, [usize; 2]) {
    let mut world =
        (0..).map(|seed| World::new(3, seed)).find(|it| it.hosts[0].settings.segment_bytes == 128 << 10).unwrap();
    let roles = world.roles();
    (world, roles)
}

fn fill(world: &mut World, host: usize, queue: &str) {
    world.fill(host, queue, plain(), numbered(0..COUNT).iter().map(|number| format!("{number:<8000}")));
}

/// The share of the last snapshot's messages that were there already, in percent.
fn reused() -> u64 {
    let line = log::lines().into_iter().rfind(|line| line.contains("of the snapshot of group 1 is here")).unwrap();
    line.split('%').next().unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

fn wait_for_install(world: &mut World) {
    world.run_until("the snapshot", |_| log::count("installing the snapshot of group 1") > 0);
}

#[test]
fn a_snapshot_takes_far_fewer_round_trips_than_it_has_pieces() {
    let (mut world, [leader, behind]) = cluster();
    world.hosts[behind].kill();
    fill(&mut world, leader, "q");
    world.outrun_followers(leader);
    world.heal();
    world.network().delays.insert((behind, leader), 100);
    world.run_until("the transfer", |_| log::count("fetching a snapshot of group 1") > 0);
    let began = world.now;
    wait_for_install(&mut world);
    assert!(world.now - began < 100 * COUNT as u64 / 4, "it took {} ms", world.now - began);
    assert_eq!(world.drain(behind, "q"), numbered(0..COUNT));
}

#[test]
fn a_snapshot_goes_on_after_a_power_cut_from_where_it_was() {
    let (mut world, [leader, behind]) = cluster();
    world.hosts[behind].kill();
    fill(&mut world, leader, "q");
    world.outrun_followers(leader);
    world.heal();
    let is_half_done = |(done, all): (u64, u64)| done > all / 2;
    world.run_until("half of it", |world| world.status(behind).and_then(|it| it.fetched).is_some_and(is_half_done));
    world.hosts[behind].cut_power();
    world.heal();
    wait_for_install(&mut world);
    assert!((40..60).contains(&reused()));
    assert_eq!(world.drain(behind, "q"), numbered(0..COUNT));
}

#[test]
fn a_replica_that_is_behind_or_damaged_needs_no_room_for_the_messages_that_it_has_whole() {
    for is_damaged in [false, true] {
        let (mut world, [leader, short]) = cluster();
        fill(&mut world, leader, "q");
        world.wait_for_checkpoint();
        world.hosts[short].kill();
        world.outrun_followers(leader);
        let mut drive = world.hosts[short].drive.lock();
        let victim = drive.files().into_iter().find(|it| it.ends_with("group-1/manifest"));
        if let Some(path) = victim.filter(|_| is_damaged) {
            drive.delete(&path);
        }
        drive.free_pages = Some(drive.used_bytes() / 4096 / 2);
        drop(drive);
        world.hosts[short].start().unwrap();
        wait_for_install(&mut world);
        assert!(reused() > 80 && log::count("to make room") == 0);
        assert_eq!(world.drain(short, "q"), numbered(0..COUNT));
    }
}

#[test]
fn a_replica_gives_up_an_outdated_log_that_leaves_no_room_for_the_snapshot() {
    let (mut world, [leader, short]) = cluster();
    fill(&mut world, leader, "old");
    world.wait_for_checkpoint();
    world.hosts[short].kill();
    world.drain(leader, "old");
    fill(&mut world, leader, "new");
    world.outrun_followers(leader);
    let mut drive = world.hosts[short].drive.lock();
    drive.free_pages = Some(drive.used_bytes() / 4096 / 2);
    drop(drive);
    world.hosts[short].start().unwrap();
    // It still knows how far its log went, so its vote elects the other follower.
    world.run_until("it to give up its log", |_| log::count("does not fit beside its outdated log") > 0);
    world.hosts[leader].kill();
    assert_eq!(world.drain(short, "new"), numbered(0..COUNT));
    assert_eq!(log::count("does not fit beside its outdated log"), 1);
}

#[test]
fn a_snapshot_that_the_leader_cannot_read_comes_from_another_replica() {
    let (mut world, [leader, behind]) = cluster();
    world.hosts[behind].kill();
    fill(&mut world, leader, "q");
    world.outrun_followers(leader);
    let mut drive = world.hosts[leader].drive.lock();
    let is_segment =
        |path: &PathBuf| path.extension().is_some_and(|it| it == "log") && path.parent().unwrap().ends_with("group-1");
    for path in drive.files().into_iter().filter(is_segment).take(6) {
        drive.spoil_page(&path);
    }
    drop(drive);
    world.hosts[behind].start().unwrap();
    world.run_until_serving();
    assert!(log::count("a bad sector") > 0);
    assert_eq!(world.drain(behind, "q"), numbered(0..COUNT));
}

#[test]
fn a_dead_nodes_replica_is_rebuilt_only_once_the_spare_node_has_room_for_it() {
    let mut world = World::with_spares(3, 1, 1, &[]);
    world.heal();
    let holders = world.settle_on(&[0, 1, 2, 3]);
    let spare = (0..4).find(|host| !holders.contains(host)).unwrap();
    fill(&mut world, holders[0], "q");
    world.hosts[spare].drive.lock().free_pages = Some(COUNT as u64);
    world.hosts[holders[2]].kill();
    world.run_until("the refusal", |_| log::count("lack the disk space") > 0);
    world.fill(holders[0], "other", plain(), ["confirmed"]);
    assert!(world.status(spare).is_none());
    world.hosts[spare].drive.lock().free_pages = None;
    world.run_until("the new replica", |world| world.status(spare).is_some_and(|it| it.is_serving));
}
