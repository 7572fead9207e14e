//! Requests that cost so much that the machine defers them.

use super::plain;
use crate::client::{Client, close, declare, numbered};
use crate::world::{MEMORY, Shape, World};
use lockstep_protocol::log::{Account, MetadataCommand};
use lockstep_protocol::message::EVENT_EXCHANGE;
use lockstep_protocol::wire::amqp091::Method;

const BURST: usize = 600;

/// A client of the follower has begun a burst into 40 queues.
fn begin_burst(seed: u64, before: impl FnOnce(&mut World, &mut Client)) -> (World, Client, [usize; 2]) {
    let mut world = World::of(&Shape { allowance: 400, ..Shape::of(3) }, seed);
    let roles @ [_, follower] = world.roles();
    let mut client = world.client(follower);
    for queue in (0..40).map(|number| format!("q{number}")) {
        client.send(declare(&queue, false, plain()));
        let (queue, exchange, routing_key) = (queue.into(), "amq.fanout".into(), "".into());
        client.send(Method::QueueBind { queue, exchange, routing_key, no_wait: true, arguments: plain() });
    }
    (0..40).for_each(|_| _ = world.hear(&mut client));
    before(&mut world, &mut client);
    numbered(0..BURST).iter().for_each(|body| client.publish("amq.fanout", "", body));
    world.run_until("the burst to begin", |world| {
        client.flush();
        arrived(world, follower) > 0
    });
    (world, client, roles)
}

fn arrived(world: &World, host: usize) -> usize {
    world.queue(host, "q39").map_or(0, |queue| queue.ready as usize)
}

#[test]
fn a_burst_into_many_queues_lets_others_by_and_keeps_its_order_across_a_failover() {
    for seed in 0..3 {
        let (mut world, mut client, [leader, follower]) = begin_burst(seed, |_, _| {});
        world.fill(follower, "light", plain(), ["ahead"]);
        assert!(arrived(&world, follower) < BURST / 2);
        world.hosts[leader].kill();
        world.ask(&mut client, close());
        assert_eq!(
            [world.drain(follower, "q0"), world.drain(follower, "q39")],
            [numbered(0..BURST), numbered(0..BURST)]
        );
    }
}

/// The search's judge once took the end of a client's channels for the end of its publishes, and drained too early.
#[test]
fn the_burst_of_a_client_that_has_hung_up_outlasts_its_channel_and_arrives_whole() {
    let (mut world, mut client, [_, follower]) = begin_burst(4, |_, _| {});
    world.run_until("the burst to be sent", |_| {
        client.flush();
        client.has_sent_all()
    });
    drop(client);
    world.run_until("its channel to end", |world| !world.hosts[follower].node().unwrap().has_channels());
    world.fill(follower, "light", plain(), ["ahead"]);
    assert!(arrived(&world, follower) < BURST);
    world.flush(follower);
    assert_eq!(arrived(&world, follower), BURST);
    assert_eq!(world.drain(follower, "q0"), numbered(0..BURST));
}

#[test]
fn the_memory_alarm_stops_a_burst_that_has_been_read_and_it_goes_on_afterwards() {
    let (mut world, mut client, [leader, follower]) = begin_burst(1, |world, _| {
        world.hosts.iter().for_each(|host| host.conditions().memory_used = MEMORY / 5 * 3);
        world.run_for(1100);
    });
    world.hosts[leader].conditions().memory_used = MEMORY;
    world.run_for(10_000);
    assert!(arrived(&world, follower) < BURST / 2);
    world.heal();
    world.ask(&mut client, close());
    assert_eq!(world.drain(follower, "q39"), numbered(0..BURST));
}

#[test]
fn a_client_that_is_lost_during_the_alarm_gives_back_what_it_held_and_its_ack_does_not_pass_its_publishes() {
    for says_goodbye in [false, true] {
        let (mut world, mut client, [leader, follower]) = begin_burst(2, |world, client| {
            world.fill(0, "work", plain(), ["held"]);
            world.get(client, "work");
            world.hosts.iter().for_each(|host| host.conditions().memory_used = MEMORY / 5 * 3);
            world.run_for(1100);
        });
        client.ack(1);
        says_goodbye.then(|| client.send(close()));
        world.hosts[leader].conditions().memory_used = MEMORY;
        client.flush();
        world.run_for(1000);
        drop(client);
        world.wait_for_ready(follower, "work", 1);
        let found = world.drain(follower, "q0");
        assert!(found.len() < BURST && found == numbered(0..found.len()));
    }
}

#[test]
fn dead_letters_that_fan_out_go_on_during_the_memory_alarm() {
    let outlet = plain().with_string("x-dead-letter-exchange", "amq.fanout").with_integer("x-message-ttl", 20_000);
    let (mut world, _client, [leader, follower]) =
        begin_burst(3, |world, _| world.fill(0, "brief", outlet, numbered(0..200)));
    world.wait_for_ready(follower, "q39", BURST as u64);
    world.hosts[leader].conditions().memory_used = MEMORY;
    world.wait_for_ready(follower, "q39", BURST as u64 + 200);
}

#[test]
fn a_node_that_is_told_to_stop_first_applies_the_burst_that_it_has_read() {
    for seed in 0..3 {
        let (mut world, _client, [leader, follower]) = begin_burst(seed, |_, _| {});
        world.run_until("most of the burst", |world| arrived(world, follower) > BURST - 30);
        assert!(arrived(&world, follower) < BURST);
        world.hosts[follower].terminate();
        world.run_until("the node to stop", |world| world.hosts[follower].process.is_none());
        assert_eq!(world.drain(leader, "q39"), numbered(0..BURST));
    }
}

/// In seed 70128, such a mix of events was logged many times over, and the followers kept falling behind.
#[test]
fn the_log_grows_in_proportion_to_a_burst_that_is_costly_only_here_and_there() {
    let entries_for = |rounds: usize| {
        let (mut world, mut client, [_, follower]) = begin_burst(5, |_, _| {});
        world.wait_for_ready(follower, "q39", BURST as u64);
        let before = world.status(follower).unwrap().applied;
        let padding = " ".repeat(world.hosts[0].settings.segment_bytes as usize / 1024);
        for _ in 0..rounds {
            (0..30).for_each(|_| client.publish("", "nowhere", &padding));
            (0..10).for_each(|_| client.publish("amq.fanout", "", ""));
        }
        world.ask(&mut client, close());
        assert_eq!(arrived(&world, follower), BURST + 10 * rounds);
        world.status(follower).unwrap().applied - before
    };
    let (few, many) = (entries_for(4), entries_for(40));
    assert!(many < 15 * few, "4 rounds took {few} entries, and 40 took {many}");
}

/// In seed 80094, the judge took such a wait for the end of the work.
#[test]
fn a_publisher_waits_while_its_node_has_too_many_deferred_events_and_none_of_them_is_lost() {
    const EVENTS: usize = 2000;
    let shape = Shape { allowance: 10, ..Shape::of(1) };
    let mut world =
        (0..).map(|seed| World::of(&shape, seed)).find(|it| it.hosts[0].settings.segment_bytes == 128 << 10).unwrap();
    let mut client = world.client(0);
    for queue in (0..40).map(|number| format!("q{number}")) {
        world.ask(&mut client, declare(&queue, false, plain()));
        let (queue, exchange, routing_key) = (queue.into(), EVENT_EXCHANGE.into(), "user.created".into());
        world.ask(&mut client, Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: plain() });
    }
    let mut publisher = world.confirming_client(0);
    world.operate(0, |operator| async move {
        let user = |name: String| MetadataCommand::User { name: name.into(), account: Some(Account::default()) };
        operator.register_as(&"guest".into(), &Vec::from_iter(numbered(0..EVENTS).into_iter().map(user))).await
    });
    world.run_until("the first events", |world| arrived(world, 0) > 10);
    publisher.publish("", "nowhere", "");
    world.hear_confirm(&mut publisher, 1);
    assert!((100..EVENTS).contains(&arrived(&world, 0)), "it waited for {}", arrived(&world, 0));
    world.wait_for_ready(0, "q39", EVENTS as u64);
}
