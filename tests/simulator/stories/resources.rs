//! Disks that are full, slow, hung or failing, and memory that runs short.

use super::plain;
use crate::client::{Event, consume, numbered, prefetch};
use crate::world::{MEMORY, World};
use lockstep_protocol::wire::amqp091::Method;

#[test]
fn an_alarm_on_any_node_blocks_publishers_while_consumers_drain() {
    for reason in ["low on disk", "low on memory"] {
        let mut world = World::new(3, 1);
        world.fill(0, "q", plain(), numbered(0..20));
        let mut publisher = world.confirming_client(0);
        match reason {
            "low on disk" => world.hosts[1].drive.lock().free_pages = Some(60),
            _ => world.hosts[1].conditions().memory_used = MEMORY,
        }
        world.run_for(1500);
        publisher.publish("", "q", "waited");
        assert_eq!(world.hear(&mut publisher), Event::Method(Method::ConnectionBlocked { reason: reason.into() }));
        assert_eq!(world.drain(1, "q"), numbered(0..20));
        assert_eq!(publisher.poll(), None);

        world.heal();
        assert_eq!(world.hear(&mut publisher), Event::Method(Method::ConnectionUnblocked));
        world.hear_confirm(&mut publisher, 1);
    }
}

#[test]
fn a_failed_write_is_never_confirmed_and_freeing_space_is_enough_to_go_on() {
    for (nodes, is_full) in [(1, true), (1, false), (3, true), (3, false)] {
        let mut world = World::new(nodes, 2);
        world.fill(0, "q", plain(), ["before"]);
        let mut publisher = world.confirming_client(0);
        for host in &world.hosts {
            let mut drive = host.drive.lock();
            if is_full { drive.free_pages = Some(0) } else { drive.error_odds = Some(1) }
        }
        // More than the reserve has.
        publisher.publish("", "q", " ".repeat(600_000));
        assert!(matches!(world.hear(&mut publisher), Event::Method(Method::ConnectionClose { code: 320, .. })));
        world.run_for(20_000);
        world.heal();
        world.fill(0, "q", plain(), ["after"]);
        assert_eq!(world.drain(0, "q"), ["before", "after"]);
    }
}

#[test]
fn a_confirm_survives_a_power_cut_at_that_very_moment() {
    for (nodes, seed) in [1, 3].into_iter().flat_map(|nodes| (0..4).map(move |seed| (nodes, seed))) {
        let mut world = World::new(nodes, seed);
        world.fill(0, "q", plain(), [""; 0]);
        let mut publisher = world.confirming_client(0);
        world.hosts.iter().skip(1).for_each(|host| host.conditions().disk_millis = 50..=100);
        publisher.publish("", "q", "safe");
        world.hear_confirm(&mut publisher, 1);
        world.hosts.iter_mut().for_each(|host| host.cut_power());
        // In a cluster, the node that confirmed it does not come back.
        let survivor = nodes - 1;
        (usize::from(nodes > 1)..nodes).for_each(|host| world.hosts[host].start().unwrap());
        assert_eq!(world.drain(survivor, "q"), ["safe"]);
    }
}

#[test]
fn a_leader_whose_disk_hangs_hands_over_and_gives_up_what_it_holds() {
    let mut world = World::new(3, 3);
    let [hung, other] = world.roles();
    world.fill(other, "q", plain(), ["held"]);
    let mut holder = world.client(hung);
    world.get(&mut holder, "q");
    world.hosts[hung].conditions().disk_millis = 1_000_000..=1_000_000;
    world.fill(other, "q", plain(), ["later"]);
    world.wait_for_ready(other, "q", 2);
    assert_ne!(world.leader(), Some(hung));
}

#[test]
fn a_follower_whose_sync_hangs_does_not_pile_up_an_answer_for_each_heartbeat() {
    let mut world = World::new(3, 3);
    let [leader, hung] = world.roles();
    world.hosts[hung].conditions().disk_millis = 20_000..=20_000;
    world.fill(leader, "q", plain(), ["unsynced"]);
    world.run_for(30_000);
    let (written, mut burst) = (world.status(hung).unwrap().last_written, 0);
    world.run_until("the sync", |world| {
        burst = burst.max(world.network().bytes_on((hung, leader)));
        world.status(hung).unwrap().last_written > written
    });
    assert!(burst < 4000, "{burst} bytes at once");
}

#[test]
fn a_leader_is_elected_on_disks_that_are_slower_than_the_election_timeout() {
    let mut world = World::new(3, 4);
    let [leader, other] = world.roles();
    for host in &mut world.hosts {
        // One sync outlasts the time after which clients are told that there is no leader.
        host.conditions().disk_millis = 1500..=1600;
    }
    let mut publisher = world.confirming_client(other);
    world.hosts[leader].kill();
    publisher.publish("", "anywhere", "");
    assert!(matches!(world.hear(&mut publisher), Event::Method(Method::ConnectionBlocked { .. })));
    assert_eq!(world.hear(&mut publisher), Event::Method(Method::ConnectionUnblocked));
    world.hear_confirm(&mut publisher, 1);
}

#[test]
fn one_wrong_clock_neither_hurries_nor_stops_the_logs_time() {
    const YEAR: i64 = 365 * 86_400_000;
    for (wrong, error) in (0..3).flat_map(|host| [(host, YEAR), (host, -YEAR)]) {
        let mut world = World::new(3, 5);
        let time = |world: &mut World| {
            world.fill(0, "q", plain(), [""; 0]);
            world.inspect(0, |machine| machine.time().0).unwrap()
        };
        let (before, start) = (time(&mut world), world.now);
        world.hosts.iter_mut().for_each(|host| host.kill());
        world.hosts[wrong].conditions().wall_error = error;
        world.heal();
        world.run_for(5000);
        let passed = time(&mut world) - before;
        assert!(passed.abs_diff(world.now - start) < 1000, "{passed} ms passed in the log");
    }
}

#[test]
fn a_checkpoint_that_could_not_be_written_is_written_later_without_further_traffic() {
    let mut world = World::new(3, 6);
    let [leader, unlucky] = world.roles();
    world.fill(leader, "q", plain(), ["message"]);
    let applied = world.status(leader).unwrap().applied;
    let has_agreed =
        |world: &World, host| world.status(host).unwrap().agreed.is_some_and(|it| it.position.index > applied);
    world.hosts[unlucky].drive.lock().failing_suffix = Some("checkpoint");
    world.run_until("the others' checkpoint", |world| has_agreed(world, leader));
    world.run_for(2000);
    assert!(!has_agreed(&world, unlucky));
    world.hosts[unlucky].drive.lock().failing_suffix = None;
    world.run_until("its own", |world| has_agreed(world, unlucky));
}

#[test]
fn files_that_could_not_be_removed_go_later_without_a_restart() {
    let mut world = World::new(1, 1);
    world.hosts[0].drive.lock().fails_removals = true;
    world.outrun_followers(0);
    let held = world.hosts[0].drive.lock().files().len();
    world.hosts[0].drive.lock().fails_removals = false;
    world.run_until("the files to go", |world| world.hosts[0].drive.lock().files().len() < held / 2);
}

#[test]
fn a_power_cut_at_any_step_of_reusing_a_file_loses_nothing_and_brings_nothing_back() {
    for fuse in 0..20 {
        let mut world = World::new(1, fuse.into());
        let padding = " ".repeat(world.hosts[0].settings.segment_bytes as usize / 8);
        let has_spare = |world: &World| {
            world.hosts[0].drive.lock().files().iter().any(|file| file.extension().is_some_and(|it| it == "spare"))
        };
        world.run_until("a spare file", |world| {
            world.fill(0, "q", plain(), [format!("old{padding}")]);
            world.drain(0, "q");
            has_spare(world)
        });
        let (mut publisher, mut confirmed) = (world.confirming_client(0), 0);
        world.hosts[0].fuse_cuts_power = true;
        world.hosts[0].drive.lock().fuse = Some(fuse);
        for _ in 0..20 {
            publisher.publish("", "q", format!("{confirmed}{padding}"));
            match world.find("an outcome", |world| {
                publisher.poll().or(world.hosts[0].node().is_none().then_some(Event::Hangup))
            }) {
                Event::Method(Method::BasicAck { .. }) => confirmed += 1,
                _ => break,
            }
        }
        world.run_until("the power cut", |world| world.hosts[0].node().is_none());
        world.heal();
        let found = world.drain(0, "q");
        assert!(found == numbered(0..confirmed) || found == numbered(0..confirmed + 1), "fuse {fuse}: {found:?}");
    }
}

#[test]
fn an_ack_shares_the_next_entry_unless_its_consumer_is_waiting_for_it() {
    for (limit, entries) in [(100, 1), (1, 2)] {
        let mut world = World::new(1, 1);
        world.fill(0, "q", plain(), ["first"]);
        let (mut consumer, mut publisher) = (world.client(0), world.confirming_client(0));
        world.ask(&mut consumer, prefetch(limit));
        world.ask(&mut consumer, consume("q", false));
        let (tag, before) = (world.delivery(&mut consumer).tag, world.status(0).unwrap().applied);
        world.step_millis = 1..=1;
        consumer.ack(tag);
        consumer.flush();
        world.run_for(3);
        publisher.publish("", "q", "second");
        world.hear_confirm(&mut publisher, 1);
        assert_eq!(world.status(0).unwrap().applied - before, entries);

        let tag = world.delivery(&mut consumer).tag;
        consumer.ack(tag);
        consumer.flush();
        world.run_until("an ack without company", |world| world.queue(0, "q").unwrap().unacked == 0);
    }
}

#[test]
fn an_election_in_an_idle_group_is_followed_by_a_checkpoint() {
    let mut world = World::new(3, 22);
    world.wait_for_checkpoint();
    world.run_for(8000);
    let [deposed, other] = world.roles();
    let term = world.status(deposed).unwrap().term;
    world.isolate(deposed);
    world.run_until("a new term", |world| world.status(other).is_some_and(|status| status.term > term));
    world.heal();
    world.step_millis = 20..=40;
    world.run_until("a checkpoint in it", |world| {
        (0..3).all(|host| world.status(host).and_then(|it| it.agreed).is_some_and(|it| it.position.term > term))
    });
}

#[test]
fn a_disk_that_something_else_keeps_full_is_drained_after_a_restart() {
    for (nodes, seed) in [1, 3].into_iter().flat_map(|nodes| (0..3).map(move |seed| (nodes, seed))) {
        let mut world = World::new(nodes, seed);
        let padding = " ".repeat(world.hosts[0].settings.segment_bytes as usize / 16);
        world.fill(0, "q", plain(), numbered(0..100).iter().map(|number| format!("{number}{padding}")));
        world.wait_for_checkpoint();
        world.run_for(1100);
        let before = world.hosts[0].drive.lock().used_bytes();
        for host in &mut world.hosts {
            host.kill();
            host.drive.lock().free_pages = Some(0);
            host.start().unwrap();
        }
        let (mut consumer, mut count) = (world.client(0), 0);
        world.ask(&mut consumer, prefetch(1));
        world.ask(&mut consumer, consume("q", false));
        world.run_until("the last message", |world| {
            world.hosts.iter().for_each(|host| host.drive.lock().free_pages = Some(0));
            while let Some(event) = consumer.poll() {
                let Event::Delivery(delivery) = event else { panic!("{event:?}") };
                assert_eq!(delivery.text(), count.to_string());
                consumer.ack(delivery.tag);
                count += 1;
            }
            count == 100
        });
        world.run_until("the space to come back", |world| world.hosts[0].drive.lock().used_bytes() < before / 2);
    }
}

#[test]
fn a_file_that_could_not_be_trimmed_is_trimmed_later_without_a_restart() {
    let mut world =
        (0..).map(|seed| World::new(1, seed)).find(|it| it.hosts[0].settings.segment_bytes == 128 << 10).unwrap();
    let padding = " ".repeat(32 << 10);
    world.run_until("a spare file", |world| {
        // Only a segment that is sparse at its checkpoint leaves a spare, so little may be live at a time.
        world.fill(0, "q", plain(), [&padding[..8 << 10]]);
        world.drain(0, "q");
        world.hosts[0]
            .drive
            .lock()
            .files()
            .iter()
            .filter(|file| file.extension().is_some_and(|it| it == "spare"))
            .count()
            > 0
    });
    // The next segment takes that file over, with all that it held.
    world.hosts[0].drive.lock().fails_trims = true;
    world.fill(0, "q", plain(), [&padding; 2]);
    world.drain(0, "q");
    world.run_for(20_000);
    let held = world.hosts[0].drive.lock().used_bytes();
    world.hosts[0].drive.lock().fails_trims = false;
    world.run_until("the space to come back", |world| world.hosts[0].drive.lock().used_bytes() < held - (32 << 10));
}
