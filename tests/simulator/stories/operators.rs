//! What operators do, under faults.

use super::{plain, reject};
use crate::client::{Event, declare};
use crate::world::{GROUP, World};
use lockstep_protocol::Epoch;
use lockstep_protocol::log::{AppliesTo, Definition, Grant, MetadataCommand, Policy, PolicyKind};
use lockstep_protocol::wire::amqp091::Method;

#[test]
fn a_deleted_virtual_host_leaves_no_file_wherever_a_node_was_or_died() {
    for steps_before_the_cut in 0..12 {
        let mut world = World::new(3, 40 + steps_before_the_cut);
        let [asked, away, struck] = world.roles();
        let has_files = |world: &World, host: usize| {
            world.hosts[host].drive.lock().files().iter().any(|it| it.starts_with("/data/group-2"))
        };
        world.add_virtual_host(asked, "shop");
        world.run_until("the new group", |world| (0..3).all(|host| has_files(world, host)));
        world.hosts[away].kill();
        world.register(asked, &[MetadataCommand::VirtualHost { name: "shop".into(), settings: None }]);
        world.run_for(3 * steps_before_the_cut);
        world.hosts[struck].cut_power();
        world.heal();
        world.run_until("its files to go", |world| (0..3).all(|host| !has_files(world, host)));
        world.fill(away, "q", plain(), ["the others still serve"]);
    }
}

#[test]
fn a_right_that_is_revoked_during_a_partition_ends_with_the_healing() {
    let mut world = World::new(3, 52);
    let [asked, cut_off] = world.roles();
    world.fill(asked, "q", plain(), ["kept"]);
    let mut client = world.client(cut_off);
    world.ask(&mut client, crate::client::consume("q", false));
    world.delivery(&mut client);
    world.isolate(cut_off);
    let grant = Some(Grant { read: "".into(), ..Grant::everything() });
    let revoke = [MetadataCommand::Grant { user: "guest".into(), virtual_host: "/".into(), grant }];
    world.operate(asked, |operator| async move { operator.register(&revoke).await });
    world.heal();
    let closing =
        world.find("the channel to close", |_| client.poll().filter(|event| !matches!(event, Event::Delivery(_))));
    assert!(matches!(closing, Event::Method(Method::ChannelClose { code: 403, .. })), "{closing:?}");
    world.wait_for_ready(asked, "q", 1);
}

#[test]
fn an_export_outlives_the_purge_of_its_messages_and_an_import_outlives_its_leader() {
    let mut world = World::new(3, 53);
    let [leader, follower] = world.roles();
    let bodies = crate::client::numbered(0..200);
    world.fill(follower, "q", plain(), &bodies);
    let mut client = world.client(follower);
    let [returned, _held] = [(); 2].map(|()| world.get(&mut client, "q"));
    client.send(reject(returned.tag, true));
    world.ask(&mut client, declare("q", true, plain()));

    let export = world.operate(follower, |operator| async move { operator.export(GROUP).await.unwrap() });
    world
        .ask(&mut client, Method::QueueDelete { queue: "q".into(), if_unused: false, if_empty: false, no_wait: false });
    drop(client);
    world.outrun_followers(follower);
    let mut batches = Vec::new();
    let keep = |records, _| {
        batches.push(records);
        Ok(())
    };
    export.read(keep).unwrap();

    world.fill(follower, "q", plain(), [""; 0]);
    world.hosts[leader].kill();
    world.operate(follower, |operator| async move {
        let mut import = operator.import(GROUP, Epoch(Default::default())).await.unwrap();
        for batch in batches {
            import.put(batch).await.unwrap();
        }
        import.finish().await.unwrap();
    });
    world.heal();
    world.assert_replicas_identical();
    let restored = world.take_all(leader, "q");
    assert_eq!(Vec::from_iter(restored.iter().map(|it| it.text())), bodies);
    assert_eq!(restored.iter().filter(|it| it.redelivered).count(), 2);
}

#[test]
fn a_backup_that_the_disk_has_failed_can_be_tried_again() {
    let mut world = World::new(1, 12);
    for _ in 0..20 {
        world.fill(0, "q", plain(), ["x".repeat(5000)]);
    }
    world.hosts[0].kill();
    world.heal();
    world.run_until_serving();
    let mut back_up = |error_odds| {
        let export = world.operate(0, |operator| async move { operator.export(GROUP).await.unwrap() });
        world.hosts[0].drive.lock().error_odds = error_odds;
        let result = export.read(|_, _| Ok(()));
        world.heal();
        result
    };
    assert!((0..10).filter(|_| back_up(Some(10)).is_err()).count() > 0);
    assert_eq!(back_up(None), Ok(()));
}

#[test]
fn a_definition_that_is_forwarded_twice_does_not_undo_a_later_one() {
    let mut world = World::with_spares(4, 0, 13, &[]);
    let holders = world.settle_on(&[0, 1, 2, 3]);
    let (asked, placements) = ((0..4).find(|host| !holders.contains(host)).unwrap(), world.placements(0).unwrap());
    let target = (0..4).find(|host| world.id_of(&placements, *host) == Some(placements.groups[&GROUP].leader)).unwrap();
    world.fill(target, "q", plain(), [""; 0]);
    world.step_millis = 1..=2;
    let process = world.hosts[asked].process.as_ref().unwrap();
    let operator = process.node.operator();
    let changes = process.runtime.spawn(async move {
        let definition = plain().with_integer("max-length", 0);
        let policy = Policy { pattern: "q".into(), applies_to: AppliesTo::Queues, priority: 0, definition };
        for policy in [Some(policy), None] {
            operator.define(GROUP, &[Definition::Policy { kind: PolicyKind::User, name: "p".into(), policy }]).await;
        }
    });
    world.network().blocked.extend(holders.iter().map(|holder| (target, *holder)));
    world.run_for(100);
    world.isolate(target);
    (0..4).for_each(|host| world.network().reset((target, host)));
    world.step_millis = 10..=20;
    world.run_for(4000);
    world.heal();
    world.run_until("the changes", |_| changes.is_finished());
    world.fill(target, "q", plain(), ["kept"]);
    assert_eq!(world.drain(target, "q"), ["kept"]);
}
