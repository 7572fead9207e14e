//! Nodes of different format versions, and the migration from version 1.

use super::plain;
use crate::client::{declare, numbered};
use crate::world::{DATA_DIR, GROUP, World};
use lockstep_protocol::GroupId;
use lockstep_protocol::log::Definition;
use lockstep_protocol::wire::amqp091::Method;
use lockstep_storage::{Disk, Error};
use std::path::{Path, PathBuf};

fn versions(world: &World, group: GroupId) -> [Option<u32>; 3] {
    [0, 1, 2].map(|host| world.inspect_group(host, group, |machine| machine.version()))
}

fn restart_with(world: &mut World, host: usize, version: u32) -> Result<(), Error> {
    world.hosts[host].kill();
    world.hosts[host].settings.machine_version = version;
    world.hosts[host].start()
}

fn volume(world: &mut World, host: usize) -> u32 {
    let mut client = world.client(host);
    let Method::QueueDeclareOk { messages, .. } = world.ask(&mut client, declare("volume-of:q", true, plain())) else {
        panic!("it is answered like a passive declaration")
    };
    messages
}

#[test]
fn the_last_upgrade_switches_the_next_version_on_and_an_old_node_then_touches_nothing() {
    let mut world = World::with_spares(3, 1, 7, &[]);
    world.fill(0, "q", plain(), numbered(0..10));
    for host in 0..3 {
        world.run_for(3000);
        assert_eq!([GroupId::METADATA, GROUP].map(|group| versions(&world, group)), [[Some(2); 3]; 2]);
        restart_with(&mut world, host, 3).unwrap();
    }
    world.run_until("the new version", |world| {
        [GroupId::METADATA, GROUP].map(|group| versions(world, group)) == [[Some(3); 3]; 2]
    });
    world.fill(0, "q", plain(), numbered(10..20));
    assert_eq!(volume(&mut world, 1), 20, "only what came after the switch counts");

    world.hosts[3].start().unwrap();
    while world.hosts[3].failure().is_none() {
        world.step();
    }
    assert!(world.hosts[3].failure().unwrap().to_string().contains("needs Lockstep 0.3.0-test or later"));
    world.hosts[3].kill();
    world.hosts[0].kill();
    let files = contents(&world, 0);
    assert!(matches!(restart_with(&mut world, 0, 2), Err(Error::TooOld(needed)) if needed.number == 3));
    assert!(contents(&world, 0) == files && world.placements(1).unwrap().members.all.len() == 3);
    assert_eq!(world.drain(1, "q"), numbered(0..20));
}

#[test]
fn a_command_of_the_next_version_is_held_back_until_the_switch() {
    let mut world = World::new(3, 11);
    world.fill(0, "q", plain(), numbered(0..10));
    (0..2).for_each(|host| restart_with(&mut world, host, 3).unwrap());
    world.run_until_serving();
    let process = world.hosts[0].process.as_ref().unwrap();
    let operator = process.node.operator();
    let reset =
        process.runtime.spawn(async move { operator.define(GROUP, &[Definition::ResetVolume("q".into())]).await });
    world.fill(0, "q", plain(), numbered(10..20));
    world.wait_for_checkpoint();
    world.assert_replicas_identical();
    assert!(!reset.is_finished());

    restart_with(&mut world, 2, 3).unwrap();
    world.run_until("the command", |_| reset.is_finished());
    assert_eq!(versions(&world, GROUP)[0], Some(3));
}

fn contents(world: &World, host: usize) -> Vec<(PathBuf, Vec<u8>)> {
    let (disk, files) = (world.hosts[host].mount(), world.hosts[host].drive.lock().files());
    files.into_iter().map(|path| (path.clone(), disk.open(&path).unwrap().read_all().unwrap())).collect()
}

/// A lone node that is stopped, with the directory that a killed Lockstep 0.1.0 left in `recorded`.
fn node_of_version_1(recorded: &Path, seed: u64) -> World {
    let mut world = World::new(1, seed);
    let host = &mut world.hosts[0];
    host.kill();
    host.settings.name = "solo".into();
    host.drive.lock().delete(DATA_DIR.as_ref());
    let disk = host.mount();
    for directory in ["", "group-0", "group-1", "group-2"] {
        let target = Path::new(DATA_DIR).join(directory);
        disk.create_directory(&target).unwrap();
        for file in recorded.join(directory).read_dir().unwrap().flatten().filter(|it| it.path().is_file()) {
            disk.create(&target.join(file.file_name()))
                .unwrap()
                .write(0, &std::fs::read(file.path()).unwrap())
                .unwrap();
        }
    }
    host.drive.lock().write_back();
    world
}

#[test]
fn a_migration_that_is_cut_off_anywhere_leaves_the_old_files_or_is_done_and_the_next_start_has_everything() {
    let unpacked = tempfile::tempdir().unwrap();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/1/lone-killed.tar.gz");
    let mut tar = std::process::Command::new("tar");
    assert!(tar.arg("-xzf").arg(archive).arg("-C").arg(unpacked.path()).status().unwrap().success());

    let mut outcomes = Vec::new();
    for (fuse, cuts_power) in (0..40).flat_map(|fuse| [(fuse, false), (fuse, true)]) {
        let mut world = node_of_version_1(&unpacked.path().join("solo"), fuse.into());
        let before = contents(&world, 0);
        world.hosts[0].fuse_cuts_power = cuts_power;
        world.hosts[0].drive.lock().fuse = Some(fuse);
        let _ = world.hosts[0].start();
        world.run_for(100);
        if cuts_power {
            world.hosts[0].cut_power()
        } else {
            world.hosts[0].kill()
        }
        world.hosts[0].drive.lock().fuse = None;

        let mut after = contents(&world, 0);
        after.retain(|(path, _)| !path.ends_with("identity.new"));
        let is_marked = after.iter().any(|(path, bytes)| path.ends_with("identity") && bytes[8..12] == [0, 0, 0, 2]);
        assert!(is_marked || after == before, "at step {fuse}");
        outcomes.push(is_marked);

        world.heal();
        world.run_until_serving();
        let count = |world: &World, group| world.inspect_group(0, group, |it| it.live_messages().count());
        world.run_until("both virtual hosts", |world| count(world, GroupId(2)).is_some_and(|count| count > 10));
        assert_eq!(world.queue(0, "long").unwrap().ready, 2500, "at step {fuse}");
        let mut client = world.client(0);
        assert_eq!(world.get(&mut client, "long").text(), "0");
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}
