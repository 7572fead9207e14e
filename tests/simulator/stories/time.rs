//! What happens when its time comes, and policies.

use super::{plain, reject};
use crate::client::{Event, consume, declare, numbered};
use crate::world::World;
use lockstep_protocol::log::{AppliesTo, Policy, PolicyKind};
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;

fn to_dead() -> Table {
    plain().with_string("x-dead-letter-exchange", "").with_string("x-dead-letter-routing-key", "dead")
}

fn full_size_node() -> World {
    let mut world = World::new(1, 3);
    world.hosts[0].settings.segment_bytes = lockstep_storage::SEGMENT_BYTES_DEFAULT;
    world.hosts[0].kill();
    world.heal();
    world
}

fn policy(pattern: &str, priority: i64, definition: Table) -> Option<Policy> {
    Some(Policy { pattern: pattern.into(), applies_to: AppliesTo::All, priority, definition })
}

#[test]
fn a_ttl_runs_on_through_a_failover_and_through_downtime() {
    for kills_all in [false, true] {
        let mut world = World::new(3, 1);
        let [leader, other] = world.roles();
        world.fill(other, "dead", plain(), [""; 0]);
        world.fill(other, "q", to_dead().with_integer("x-message-ttl", 10_000), ["message"]);
        let start = world.now;
        world.hosts.iter_mut().filter(|host| kills_all || host.number == leader).for_each(|host| host.cut_power());
        world.run_for(6000);
        world.heal();
        world.wait_for_ready(other, "dead", 1);
        assert!((9_800..10_300).contains(&(world.now - start)), "it expired after {} ms", world.now - start);
    }
}

#[test]
fn a_ttl_beyond_32_bits_does_not_wrap_around() {
    let mut world = World::new(1, 2);
    let ttl = (1 << 32) + 1000;
    world.fill(0, "q", plain().with_integer("x-message-ttl", ttl), ["message"]);
    for (downtime, left) in [(ttl - 60_000, 1), (ttl, 0)] {
        world.hosts[0].kill();
        world.hosts[0].conditions().wall_error = downtime;
        world.heal();
        world.run_for(2000);
        assert_eq!(world.queue(0, "q").unwrap().ready, left);
    }
}

#[test]
fn a_mass_expiry_goes_on_over_several_entries_and_delivers_none_of_the_expired() {
    let mut world = full_size_node();
    world.fill(0, "q", plain().with_integer("x-message-ttl", 3_600_000), std::iter::repeat_n("", 65_000));
    world.hosts[0].kill();
    world.hosts[0].conditions().wall_error = 3_600_000;
    world.heal();
    world.step_millis = 1..=1;
    let partly = world.find("the expiry to begin", |world| world.queue(0, "q").filter(|queue| queue.ready < 65_000));
    assert!(partly.ready > 0);
    world.fill(0, "q", plain().with_integer("x-message-ttl", 3_600_000), ["fresh"]);
    assert_eq!(world.drain(0, "q"), ["fresh"]);
}

#[test]
fn a_publish_that_races_a_queues_expiry_is_confirmed_and_reaches_the_other_queues() {
    let mut world = World::new(3, 4);
    world.step_millis = 1..=1;
    let mut client = world.confirming_client(1);
    let mut outlived = 0;
    for (round, delay) in (170..215).enumerate() {
        for (queue, arguments) in [("stays", plain()), ("expires", plain().with_integer("x-expires", 200))] {
            world.ask(&mut client, declare(queue, false, arguments));
            let (queue, exchange, routing_key) = (queue.into(), "amq.fanout".into(), "".into());
            client.send(Method::QueueBind { queue, exchange, routing_key, no_wait: true, arguments: plain() });
        }
        client.flush();
        world.run_for(delay);
        client.publish("amq.fanout", "", round.to_string());
        world.hear_confirm(&mut client, round as u64 + 1);
        outlived += usize::from(world.queue(1, "expires").is_some());
        world.run_until("the expiry", |world| world.queue(1, "expires").is_none());
    }
    assert!((1..45).contains(&outlived), "the publishes did not straddle the expiry");
    assert_eq!(world.drain(0, "stays"), numbered(0..45));
}

#[test]
fn a_single_active_consumer_queue_goes_on_delivering_after_all_its_consumers_have_timed_out() {
    let mut world = World::new(3, 5);
    let arguments = plain().with_bool("x-single-active-consumer", true).with_integer("x-consumer-timeout", 500);
    world.fill(0, "q", arguments, ["job"]);
    let mut clients = [0, 1].map(|host| world.client(host));
    clients.iter_mut().for_each(|client| _ = world.ask(client, consume("q", false)));
    for client in &mut clients {
        let held = world.delivery(client);
        assert!(matches!(world.hear(client), Event::Method(Method::BasicCancel { .. })));
        client.ack(held.tag);
    }
    world.ask(&mut clients[0], consume("q", false));
    assert_eq!(world.delivery(&mut clients[0]).text(), "job");
}

#[test]
fn an_at_least_once_dead_letter_waits_for_its_exchange_and_for_room() {
    let mut world = World::new(3, 6);
    let arguments = to_dead().with_string("x-dead-letter-strategy", "at-least-once").with_integer("x-message-ttl", 0);
    world.fill(0, "q", arguments.with_string("x-overflow", "reject-publish"), numbered(0..50));
    world.run_for(3000);
    world.hosts.iter_mut().for_each(|host| host.cut_power());
    world.heal();
    world.fill(
        0,
        "dead",
        plain().with_integer("x-max-length", 20).with_string("x-overflow", "reject-publish"),
        [""; 0],
    );
    let mut moved = Vec::new();
    while moved.len() < 50 {
        world.run_until("more letters", |world| world.queue(0, "dead").is_some_and(|queue| queue.ready > 0));
        moved.extend(world.drain(0, "dead"));
    }
    moved.sort_by_key(|text| text.parse::<u8>().unwrap());
    assert_eq!(moved, numbered(0..50));
}

#[test]
fn only_the_highest_policy_applies_to_a_live_queue_and_an_operators_lowers_it() {
    let mut world = World::new(3, 7);
    let length = |max| plain().with_integer("max-length", max);
    world.fill(0, "jobs", plain().with_integer("x-max-length", 8), numbered(0..10));
    world.fill(0, "amq-like", plain(), numbered(0..10));
    world.set_policy(0, PolicyKind::User, "loose", policy("^(?!amq)", 2, length(9))).unwrap();
    world.set_policy(1, PolicyKind::User, "tight", policy("^jobs$", 1, length(5))).unwrap();
    assert_eq!(world.queue(1, "jobs").unwrap().ready, 8);
    world.set_policy(2, PolicyKind::User, "loose", None).unwrap();
    assert_eq!(world.queue(2, "jobs").unwrap().ready, 5);
    world.set_policy(2, PolicyKind::Operator, "cap", policy("^(?!amq)", 0, length(3))).unwrap();

    world.wait_for_checkpoint();
    world.hosts.iter_mut().for_each(|host| host.cut_power());
    world.heal();
    world.fill(0, "declared-later", plain(), numbered(0..10));
    assert_eq!([world.drain(1, "jobs"), world.drain(1, "declared-later")], [numbered(7..10), numbered(7..10)]);
    assert_eq!(world.drain(1, "amq-like"), numbered(0..10));
}

#[test]
fn a_policy_gives_a_queue_dead_letters_and_an_exchange_an_alternate() {
    let mut world = World::new(1, 8);
    world.fill(0, "q", plain(), ["rejected"]);
    world.fill(0, "spare", plain(), [""; 0]);
    let definition =
        plain().with_string("dead-letter-exchange", "amq.direct").with_string("alternate-exchange", "amq.fanout");
    world.set_policy(0, PolicyKind::User, "both", policy("^q$|direct", 0, definition)).unwrap();
    let mut client = world.client(0);
    let (queue, exchange, routing_key) = ("spare".into(), "amq.fanout".into(), "".into());
    world.ask(&mut client, Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: plain() });
    let tag = world.get(&mut client, "q").tag;
    client.send(reject(tag, false));
    client.flush();
    world.wait_for_ready(0, "spare", 1);
}

#[test]
fn a_policy_that_is_wrong_is_refused_with_its_cause() {
    let mut world = World::new(1, 9);
    for (kind, policy, cause) in [
        (PolicyKind::User, policy("(", 0, plain()), "its pattern"),
        (PolicyKind::User, policy("", 0, plain().with_integer("message-ttl", -1)), "message-ttl"),
        (PolicyKind::User, policy("", 0, plain().with_integer("max-priority", 5)), "max-priority"),
        (
            PolicyKind::Operator,
            policy("", 0, plain().with_string("dead-letter-exchange", "x")),
            "an operator policy cannot",
        ),
    ] {
        assert!(world.set_policy(0, kind, "wrong", policy).unwrap_err().text.contains(cause));
    }
}

#[test]
fn a_shared_prefetch_holds_again_after_its_node_was_cut_off() {
    let mut world = World::new(3, 10);
    let [other, cut_off] = world.roles();
    world.fill(other, "q", plain(), numbered(0..10));
    let mut client = world.client(cut_off);
    world.ask(&mut client, Method::BasicQos { prefetch_size: 0, prefetch_count: 2, global: true });
    world.ask(&mut client, consume("q", false));
    world.isolate(cut_off);
    world.wait_for_ready(other, "q", 10);
    world.heal();
    (0..4).for_each(|_| _ = world.delivery(&mut client));
    assert!(matches!(world.ask(&mut client, declare("q", true, plain())), Method::QueueDeclareOk { messages: 8, .. }));
}

#[test]
fn more_queues_than_one_entry_can_process_all_expire_their_messages() {
    let mut world = full_size_node();
    let mut client = world.client(0);
    for queue in numbered(0..22_000) {
        let ([passive, durable, exclusive, auto_delete], arguments) =
            ([false; 4], plain().with_integer("x-message-ttl", 500));
        let (queue, exchange, routing_key) = (lockstep_protocol::Name::from(queue), "amq.fanout".into(), "".into());
        client.send(Method::QueueDeclare {
            queue: queue.clone(),
            passive,
            durable,
            exclusive,
            auto_delete,
            no_wait: true,
            arguments,
        });
        client.send(Method::QueueBind { queue, exchange, routing_key, no_wait: true, arguments: plain() });
    }
    client.publish("amq.fanout", "", "everywhere");
    world.ask(&mut client, crate::client::close());
    let live = |world: &World| world.inspect(0, |machine| machine.live_messages().count());
    assert_eq!(live(&world), Some(22_000));
    world.run_for(2000);
    assert_eq!(live(&world), Some(0));
}

#[test]
fn a_quorum_queue_does_not_expire_while_one_of_its_messages_is_held() {
    let mut world = World::new(3, 11);
    world.fill(0, "q", plain().with_string("x-queue-type", "quorum").with_integer("x-expires", 1000), ["held"]);
    let mut client = world.client(1);
    let tag = world.get(&mut client, "q").tag;
    world.run_for(5000);
    client.send(reject(tag, true));
    client.flush();
    world.run_for(500);
    assert_eq!(world.queue(0, "q").unwrap().ready, 1);
    world.run_until("the expiry", |world| world.queue(0, "q").is_none());
}
