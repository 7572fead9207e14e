//! Plugins in a cluster that is failing.

use super::plain;
use crate::client::{Event as Heard, consume, declare_exchange};
use crate::faults::Nemesis;
use crate::world::{MEMORY, World};
use lockstep_actors::plugin::{Context, Event, EventKind, Hooks, Plugin, Publish, Registered, Result, Route};
use lockstep_protocol::wire::amqp091::Method;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Publishes its epoch and its node for as long as it thinks that it holds the lease.
struct Herald;

impl Plugin for Herald {
    const NAME: &str = "herald";
    type Config = ();

    async fn start(context: Context, (): ()) -> Result<Self> {
        let node = context.node().to_owned();
        context.spawn_singleton("only", async move |lease| {
            lease.channel().declare_queue("tenures").await?;
            loop {
                lease.channel().publish("", "tenures", format!("{} {node}", lease.epoch())).await?;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Ok(Self)
    }
}

/// The epoch and the host of each holder that has been heard since the last call, in the order of the log.
fn tenures(world: &mut World, host: usize) -> Vec<(u64, usize)> {
    world.run_until("a herald", |world| world.queue(host, "tenures").is_some_and(|queue| queue.ready > 0));
    let parse =
        |word: &String| word.split_once(" n").map(|(epoch, host)| (epoch.parse().unwrap(), host.parse().unwrap()));
    let mut tenures: Vec<_> = world.drain(host, "tenures").iter().filter_map(parse).collect();
    tenures.dedup();
    tenures
}

#[test]
fn a_singleton_moves_from_a_cut_off_node_and_what_it_did_there_is_fenced() {
    let mut world = World::with_plugins(3, 1, &[Registered::new::<Herald>(())]);
    let [(1, first)] = tenures(&mut world, 0)[..] else { panic!("there was more than one instance") };
    let other = (first + 1) % 3;
    world.isolate(first);
    let successor = world.find("a successor", |world| tenures(world, other).pop().filter(|(epoch, _)| *epoch > 1));
    assert!(successor.0 == 2 && successor.1 != first);
    world.heal();
    world.run_for(3000);
    assert_eq!(tenures(&mut world, first), [successor]);
}

#[test]
fn no_fault_lets_an_old_instance_act_after_a_new_one_or_leaves_none() {
    for seed in 0..12 {
        let mut world = World::with_plugins([3, 1, 5][seed as usize % 3], seed, &[Registered::new::<Herald>(())]);
        let (mut nemesis, end) = (Nemesis::new(&mut world), world.now + 10_000);
        world.step_millis = 1..=30;
        world.run_until("the faults to end", |world| {
            nemesis.step(world);
            world.now >= end
        });
        world.heal();
        let whole = world.hosts.iter().position(|host| !host.is_damaged).unwrap();
        let heard = [tenures(&mut world, whole), tenures(&mut world, whole)].concat();
        assert!(heard.is_sorted_by(|earlier, later| earlier == later || earlier.0 < later.0), "seed {seed}: {heard:?}");
    }
}

type Journal = Arc<Mutex<Vec<(String, EventKind)>>>;

/// Keeps every event, and routes to all that is bound.
struct Witness(String, Journal);

impl Plugin for Witness {
    const NAME: &str = "witness";
    type Config = Journal;

    fn hooks(hooks: &mut Hooks<Self>, _: &Journal) {
        hooks.events(Self::note).exchange_type("x-all", Self::route);
    }

    async fn start(context: Context, journal: Journal) -> Result<Self> {
        Ok(Self(context.node().into(), journal))
    }
}

impl Witness {
    async fn note(&mut self, events: &mut [Event]) -> Result {
        self.1.lock().extend(events.iter().map(|event| (self.0.clone(), event.kind.clone())));
        Ok(())
    }

    async fn route(&mut self, batch: &mut [Route]) -> Result {
        for route in batch {
            route.exchange_info().bindings.iter().for_each(|binding| route.send_to(&binding.queue));
        }
        Ok(())
    }
}

#[test]
fn a_binding_confirmed_on_another_node_counts_on_one_that_lags() {
    let mut world = World::with_plugins(3, 2, &[Registered::new::<Witness>(Journal::default())]);
    let [leader, lagging] = world.roles();
    world.fill(leader, "q", plain(), [""; 0]);
    let (mut binder, mut publisher) = (world.client(leader), world.confirming_client(lagging));
    world.network().delays.insert((leader, lagging), 300);
    world.ask(&mut binder, declare_exchange("all", "x-all", plain()));
    let (queue, exchange, routing_key) = ("q".into(), "all".into(), "".into());
    world.ask(&mut binder, Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: plain() });
    publisher.publish("all", "", "routed");
    world.hear_confirm(&mut publisher, 1);

    world.hosts.iter_mut().for_each(|host| host.cut_power());
    world.heal();
    let mut publisher = world.confirming_client(leader);
    publisher.publish("all", "", "after a restart");
    world.hear_confirm(&mut publisher, 1);
    assert_eq!(world.drain(lagging, "q"), ["routed", "after a restart"]);
}

#[test]
fn a_plugin_hears_of_leaders_alarms_and_stale_acks_and_of_no_change_twice() {
    let journal = Journal::default();
    let mut world = World::with_plugins(3, 3, &[Registered::new::<Witness>(journal.clone())]);
    let count = |host: usize, is_it: &dyn Fn(&EventKind) -> bool| {
        journal.lock().iter().filter(|(node, kind)| *node == format!("n{host}") && is_it(kind)).count()
    };
    let [old, other] = world.roles();
    world.fill(old, "q", plain(), ["held"]);
    let mut holder = world.client(old);
    world.ask(&mut holder, consume("q", false));
    let tag = world.delivery(&mut holder).tag;
    world.run_until("the other to know of it", |world| world.queue(other, "q").is_some_and(|queue| queue.unacked == 1));
    world.isolate(old);
    world.wait_for_ready(other, "q", 1);
    let new = format!("n{}", world.leader().unwrap());
    assert_eq!(count(other, &|it| matches!(it, EventKind::LeaderChanged { leader: Some(it), .. } if *it == new)), 1);

    holder.ack(tag);
    holder.flush();
    world.heal();
    assert!(matches!(world.hear(&mut holder), Heard::Delivery(_)));
    world.run_until("the stale ack", |_| count(old, &|it| matches!(it, EventKind::StaleAcks { count: 1, .. })) == 1);

    world.hosts[other].kill();
    world.heal();
    world.run_until_serving();
    world.hosts[old].conditions().memory_used = MEMORY;
    let is_alarm =
        |it: &EventKind| matches!(it, EventKind::Alarm { node, memory: true, .. } if *node == format!("n{old}"));
    world.run_until("the alarm", |_| count(other, &is_alarm) == 1);
    for host in 0..3 {
        assert_eq!(count(host, &|it| matches!(it, EventKind::QueueDeclared { name, .. } if name == "q")), 1);
    }
}

#[test]
fn a_plugin_is_told_that_it_may_have_missed_events_while_its_replica_restarted() {
    let journal = Journal::default();
    let mut world = World::with_plugins(1, 4, &[Registered::new::<Witness>(journal.clone())]);
    let is_told = || journal.lock().iter().any(|(_, kind)| matches!(kind, EventKind::Missed { count: None, .. }));
    world.run_for(100);
    assert!(!is_told());
    lockstep_actors::kill_tree(&world.actors(0)[0]);
    world.run_until("the news", |_| is_told());
}

/// Takes a second over each batch, and hangs the first time that it starts.
struct Sluggard;

impl Plugin for Sluggard {
    const NAME: &str = "sluggard";
    type Config = Arc<AtomicBool>;

    fn hooks(hooks: &mut Hooks<Self>, _: &Self::Config) {
        hooks.intercept(Self::dawdle);
    }

    async fn start(_: Context, has_hung: Self::Config) -> Result<Self> {
        if has_hung.swap(true, Ordering::Relaxed) { Ok(Self) } else { std::future::pending().await }
    }
}

impl Sluggard {
    async fn dawdle(&mut self, _: &mut [Publish]) -> Result {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(())
    }
}

#[test]
fn a_start_that_hangs_is_tried_again_and_a_plugin_that_is_only_busy_is_waited_for() {
    let mut world = World::with_plugins(1, 5, &[Registered::new::<Sluggard>(Default::default())]);
    let mut early = world.confirming_client(0);
    early.publish("", "q", "");
    assert!(matches!(world.hear(&mut early), Heard::Method(Method::BasicNack { .. })));
    world.run_for(60_000);
    let mut publishers: Vec<_> = (0..10).map(|_| world.confirming_client(0)).collect();
    for publisher in &mut publishers {
        publisher.publish("", "q", "");
        publisher.flush();
    }
    publishers.iter_mut().for_each(|publisher| world.hear_confirm(publisher, 1));
}
