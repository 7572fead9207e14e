//! Clients that act at random, and what must be true of all that they saw.
//!
//! To put a feature under test, add a queue that uses it to [`topology::QUEUES`], or a [`Role`] that sends its commands to
//! [`EVERY_ROLE`]. The checks in [`history`] then apply to it.

mod administration;
mod caller;
mod consumer;
pub mod detour;
mod history;
mod publisher;
mod topology;
mod transactor;

use crate::client::{Client, Event, declare};
use crate::world::{World, log, traces};
use fastrand::Rng;
use history::History;
use lockstep_protocol::machine::{QueueInfo, VirtualHost};
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;
use std::path::PathBuf;
use topology::{DEAD, QUEUES};

/// Begins a role, on a channel that has just been opened.
pub type Cast = fn(&mut Stage) -> Box<dyn Role>;

pub const PUBLISHER: Cast = publisher::Publisher::begin;
pub const CONSUMER: Cast = consumer::Consumer::begin;
pub const TRANSACTOR: Cast = transactor::Transactor::begin;
pub const EVERY_ROLE: &[Cast] =
    &[PUBLISHER, PUBLISHER, CONSUMER, CONSUMER, CONSUMER, TRANSACTOR, caller::Caller::begin];

/// Each group's open segment, and one old message's.
const IDLE_SEGMENTS_MAX: usize = 3;
/// A redb file takes up to 72 KiB with nothing in it, and each group's journal 16 KiB.
const IDLE_DISK_BYTES_MAX: u64 = (3 * 72 + 2 * 16 + 32) << 10;

/// It lives through every compaction, snapshot and repair.
const PIN: &str = "an old message must not pin the log";

pub struct Stage<'a> {
    pub client: &'a mut Client,
    pub history: &'a mut History,
    pub random: &'a mut Rng,
    /// The faults are over: finish what is under way, and keep the channel open.
    pub is_winding_down: bool,
    pub hangs_up: bool,
}

pub trait Role {
    fn act(&mut self, stage: &mut Stage);
    fn hear(&mut self, event: Event, stage: &mut Stage);
    /// It holds nothing and waits for nothing.
    fn is_at_rest(&self) -> bool;

    fn is_subscribed(&self) -> bool {
        false
    }
}

struct Participant {
    cast: Cast,
    client: Option<Client>,
    role: Option<Box<dyn Role>>,
}

pub struct Workload {
    participants: Vec<Participant>,
    pub history: History,
    is_winding_down: bool,
}

impl Workload {
    pub fn begin(world: &mut World, casts: &[Cast]) -> Self {
        topology::declare(world);
        world.fill(0, "pin", Table::default(), [PIN]);
        let participants = casts.iter().map(|cast| Participant { cast: *cast, client: None, role: None }).collect();
        let mut history = History::default();
        history.has_plugins = world.has_detour;
        Self { participants, history, is_winding_down: false }
    }

    pub fn step(&mut self, world: &mut World) {
        if !self.is_winding_down && world.random.u8(..) == 0 {
            let (host, (kind, policy)) =
                (world.random.usize(..world.hosts.len()), topology::any_policy(&mut world.random));
            world.try_policy(host, kind, "limits", policy);
        }
        if !self.is_winding_down && world.random.u8(..) == 0 {
            let (host, change) =
                (world.random.usize(..world.hosts.len()), administration::any_change(&mut world.random));
            world.register(host, &[change]);
        }
        for participant in &mut self.participants {
            if participant.client.is_none() && !self.is_winding_down && world.random.u8(..4) == 0 {
                let host = world.random.usize(..world.hosts.len());
                participant.client = Client::dial(world, host);
            }
            let Some(client) = &mut participant.client else { continue };
            let (history, random, is_winding_down) = (&mut self.history, &mut world.random, self.is_winding_down);
            let stage = &mut Stage { client, history, random, is_winding_down, hangs_up: false };
            while !stage.hangs_up
                && let Some(event) = stage.client.poll()
            {
                match (event, &mut participant.role) {
                    (Event::Hangup | Event::Method(Method::ConnectionClose { code: 320, .. }), _) => {
                        stage.hangs_up = true
                    }
                    (Event::Method(Method::ConnectionClose { code: 541, text, .. }), _)
                        if text.to_text().contains("crashed") =>
                    {
                        stage.hangs_up = true;
                    }
                    (Event::Method(Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked), _) => {}
                    (Event::Method(Method::ChannelOpenOk), role @ None) => *role = Some((participant.cast)(stage)),
                    (event, Some(role)) => role.hear(event, stage),
                    (event, None) => panic!("a new connection met {event:?}"),
                }
            }
            if let Some(role) = participant.role.as_mut().filter(|_| !stage.hangs_up) {
                role.act(stage);
            }
            stage.client.flush();
            if stage.hangs_up {
                (participant.client, participant.role) = (None, None);
            }
        }
    }

    pub fn run_for(&mut self, world: &mut World, millis: u64) {
        let end = world.now + millis;
        self.run_until(world, "time to pass", |_, world| world.now >= end);
    }

    pub fn run_until(&mut self, world: &mut World, what: &str, mut is_done: impl FnMut(&Self, &mut World) -> bool) {
        world.run_until(what, |world| {
            self.step(world);
            is_done(self, world)
        });
    }

    fn roles(&self) -> impl Iterator<Item = &dyn Role> {
        self.participants.iter().filter_map(|participant| participant.role.as_deref())
    }

    /// Ends the faults, and checks every promise.
    pub fn finish(mut self, world: &mut World) {
        self.wind_down(world);
        self.judge(world);
    }

    pub fn wind_down(&mut self, world: &mut World) {
        log::note(format_args!("all faults end"));
        world.heal();
        let total = |world: &World, count: fn(QueueInfo) -> u64| {
            QUEUES.iter().map(|queue| world.queue(world.leader()?, queue.name).map(count)).sum::<Option<u64>>()
        };
        self.run_until(world, "the broker's consumers to be the clients'", |workload, world| {
            total(world, |queue| queue.consumers)
                == Some(workload.roles().filter(|role| role.is_subscribed()).count() as u64)
        });
        self.is_winding_down = true;
        self.run_until(world, "every request to be answered", |workload, _| workload.roles().all(Role::is_at_rest));
        self.run_until(world, "what no client holds to be returned", |workload, world| {
            total(world, |queue| queue.unacked + queue.consumers) == Some(0) && workload.roles().all(Role::is_at_rest)
        });
        self.participants.clear();
        world.step_millis = 10..=30;
    }

    /// Every host has to have a replica.
    pub fn judge(mut self, world: &mut World) {
        wait_for_stragglers(world);
        administration::tidy_up(world);
        self.drain(world);
        log::note(format_args!("the clients saw {}", self.history.summary()));

        (0..world.hosts.len()).for_each(|host| read_pin(world, host));
        world.step_millis = 50..=100;
        let mut noted = Vec::new();
        world.run_until("the disks to be given back", |world| {
            let mut disks = world.hosts.iter().map(|host| (host.number, Vec::from_iter(host.drive.lock().sizes())));
            let Some((host, files)) = disks.find(|(_, files)| !is_idle(files)) else { return true };
            if std::mem::replace(&mut noted, files) != noted {
                log::note(format_args!("n{host} still has {noted:?}"));
            }
            false
        });
        world.assert_replicas_identical();
    }

    fn drain(&mut self, world: &mut World) {
        world.run_until_serving();
        // A replica that comes upon its damage closes its connections.
        let whole: Vec<_> = world.hosts.iter().filter(|host| !host.is_damaged).map(|host| host.number).collect();
        let healthy = whole[world.random.usize(..whole.len())];
        let mut client = world.client(healthy);
        world.ask(&mut client, topology::open_the_way_to_dead());
        for queue in QUEUES {
            world.ask(&mut client, declare(queue.name, true, Table::default()));
            world.run_until("the dead letters to move", |world| {
                let is_moving = |host: &VirtualHost| {
                    host.dead_letters().last_parked().is_some()
                        || queue.name == DEAD
                            && QUEUES.iter().any(|it| host.queue_info(it.name.as_bytes()).unwrap().undelivered > 0)
                };
                world.inspect(healthy, move |machine| is_moving(machine.host().unwrap())) == Some(false)
            });
            self.history.drained(queue, &world.take_all(healthy, queue.name));
        }
        self.history.judge(&traces::take());
        // The drain's own acks are stale if an election held them up past a consumer timeout.
        for queue in QUEUES {
            world.ask(&mut client, Method::QueuePurge { queue: queue.name.into(), no_wait: false });
        }
    }
}

fn is_idle(files: &[(PathBuf, u64)]) -> bool {
    let is_segment = |path: &PathBuf| path.extension().is_some_and(|it| it == "log" || it == "bodies" || it == "spare");
    files.iter().filter(|(path, _)| is_segment(path)).count() <= IDLE_SEGMENTS_MAX
        && files.iter().map(|(_, bytes)| bytes).sum::<u64>() <= IDLE_DISK_BYTES_MAX
}

/// What a client published before it hung up may still be with a slow plugin, or on its way to a new leader.
fn wait_for_stragglers(world: &mut World) {
    world.run_until("every channel to end", |world| {
        world.hosts.iter().flat_map(|host| host.node()).all(|node| !node.has_channels())
    });
    for host in 0..world.hosts.len() {
        // Another client's request would overtake deferred records.
        world.flush(host);
        // The answer shows that the node serves, and a close with 320 that it has come upon damage.
        let mut client = world.client(host);
        client.send(declare("pin", true, Table::default()));
        let answer = world.hear(&mut client);
        assert!(
            matches!(answer, Event::Method(Method::QueueDeclareOk { .. } | Method::ConnectionClose { code: 320, .. })),
            "{answer:?}"
        );
    }
}

/// A node that comes upon damage now closes the connection, and has the message once it is repaired.
fn read_pin(world: &mut World, host: usize) {
    loop {
        let mut client = world.client(host);
        client.send(Method::BasicGet { queue: "pin".into(), no_ack: false });
        match world.hear(&mut client) {
            Event::Delivery(delivery) => return assert_eq!(delivery.text(), PIN),
            Event::Method(Method::ConnectionClose { code: 320, .. }) => {}
            Event::Method(Method::BasicGetEmpty) => {
                world.run_until("the pin to come back", |world| {
                    world.queue(host, "pin").is_some_and(|pin| pin.ready == 1)
                });
            }
            other => panic!("reading the pin met {other:?}"),
        }
    }
}
