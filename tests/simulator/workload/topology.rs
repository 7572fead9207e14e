//! The queues of the workload, and the ways to them.

use crate::client;
use crate::client::{Event, declare_exchange as exchange};
use crate::world::World;
use lockstep_protocol::log::{AppliesTo, Policy, PolicyKind};
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;

pub struct Queue {
    pub name: &'static str,
    arguments: fn() -> Table,
    /// What it does not keep goes to [`DEAD`].
    pub has_dead_letters: bool,
    /// Its consumers do not ack, so what is on its way to one may be lost.
    pub is_lossy: bool,
    pub may_refuse: bool,
    /// Its deliveries show no count, so a lone node makes them ahead of its syncs.
    pub is_hasty: bool,
    /// How many priorities it tells apart.
    pub levels: usize,
}

pub struct Route {
    pub exchange: &'static str,
    pub key: &'static str,
    pub queues: &'static [&'static str],
}

/// It is read only at the end, and so comes last.
pub const DEAD: &str = "dead";

/// It leads to [`DEAD`], but only once the faults are over.
const LATER: &str = "amq.headers";

/// A message's priority is its number modulo this.
pub const PRIORITIES: usize = 3;

const PLAIN: Queue = Queue {
    name: "",
    arguments: counted,
    has_dead_letters: false,
    is_lossy: false,
    may_refuse: false,
    is_hasty: false,
    levels: 1,
};

pub const QUEUES: &[Queue] = &[
    Queue { name: "left", ..PLAIN },
    Queue { name: "right", ..PLAIN },
    Queue { name: "hasty", arguments: Table::default, is_hasty: true, ..PLAIN },
    Queue { name: "unacked", is_lossy: true, ..PLAIN },
    Queue {
        name: "limited",
        arguments: || to_dead().with_integer("x-delivery-limit", 1),
        has_dead_letters: true,
        ..PLAIN
    },
    Queue {
        name: "brief",
        arguments: || {
            to_dead()
                .with_integer("x-delivery-limit", -1)
                .with_integer("x-message-ttl", 400)
                .with_integer("x-max-length", 15)
        },
        has_dead_letters: true,
        ..PLAIN
    },
    Queue {
        name: "patient",
        arguments: || {
            let to_later = counted().with_string("x-dead-letter-exchange", LATER).with_integer("x-message-ttl", 600);
            to_later.with_string("x-dead-letter-strategy", "at-least-once").with_string("x-overflow", "reject-publish")
        },
        has_dead_letters: true,
        ..PLAIN
    },
    Queue {
        name: "capped",
        arguments: || counted().with_integer("x-max-length", 25).with_string("x-overflow", "reject-publish"),
        may_refuse: true,
        ..PLAIN
    },
    Queue {
        name: "ranked",
        arguments: || {
            let single = counted().with_bool("x-single-active-consumer", true).with_integer("x-consumer-timeout", 900);
            single.with_string("x-queue-type", "quorum").with_integer("x-max-priority", PRIORITIES as i64 - 1)
        },
        levels: PRIORITIES,
        ..PLAIN
    },
    Queue { name: DEAD, ..PLAIN },
];

pub const ROUTES: &[Route] = &[
    Route { exchange: "", key: "left", queues: &["left"] },
    Route { exchange: "", key: "limited", queues: &["limited"] },
    Route { exchange: "amq.fanout", key: "", queues: &["left", "right", "unacked"] },
    Route { exchange: "amq.topic", key: "a.b", queues: &["right", "limited", "hasty"] },
    Route { exchange: "", key: "hasty", queues: &["hasty"] },
    Route { exchange: "amq.direct", key: "timed", queues: &["brief", "ranked"] },
    Route { exchange: "", key: "capped", queues: &["capped"] },
    Route { exchange: "front", key: "roundabout", queues: &["patient", "ranked"] },
];

/// With a limit, even of none, deliveries show their counts.
fn counted() -> Table {
    Table::default().with_integer("x-delivery-limit", -1)
}

fn to_dead() -> Table {
    Table::default().with_string("x-dead-letter-exchange", "").with_string("x-dead-letter-routing-key", DEAD)
}

pub fn queue(name: &str) -> &'static Queue {
    QUEUES.iter().find(|queue| queue.name == name).unwrap()
}

pub fn any_to_consume(random: &mut fastrand::Rng) -> &'static Queue {
    &QUEUES[random.usize(..QUEUES.len() - 1)]
}

pub fn declare(world: &mut World) {
    // `front` has no bindings, so all goes through its alternate, and from there to `back`.
    let (source, destination, routing_key) = ("spare".into(), "back".into(), "1".into());
    let exchanges = [
        exchange("front", "direct", Table::default().with_string("alternate-exchange", "spare")),
        exchange("spare", "x-consistent-hash", Table::default()),
        exchange("back", "topic", Table::default()),
        Method::ExchangeBind { source, destination, routing_key, no_wait: false, arguments: Table::default() },
    ];
    let queues = QUEUES.iter().map(|queue| client::declare(queue.name, false, (queue.arguments)()));
    let bindings = ROUTES.iter().filter(|route| !route.exchange.is_empty()).flat_map(|route| {
        let exchange = if route.exchange == "front" { "back" } else { route.exchange };
        route.queues.iter().map(move |queue| bind(queue, exchange, route.key))
    });
    let (mut client, methods) = (world.client(0), Vec::from_iter(exchanges.into_iter().chain(queues).chain(bindings)));
    methods.iter().for_each(|method| client.send(method.clone()));
    for method in methods {
        assert!(matches!(world.hear(&mut client), Event::Method(reply) if reply.id().0 == method.id().0));
    }
}

pub fn open_the_way_to_dead() -> Method {
    bind(DEAD, LATER, "")
}

fn bind(queue: &str, exchange: &str, key: &str) -> Method {
    let (queue, exchange, routing_key) = (queue.into(), exchange.into(), key.into());
    Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: Table::default() }
}

/// Limits for the queues that dead-letter what they drop, so that nothing is lost by them.
pub fn any_policy(random: &mut fastrand::Rng) -> (PolicyKind, Option<Policy>) {
    let key = ["max-length", "max-length-bytes", "message-ttl"][random.usize(..3)];
    let definition = Table::default().with_integer(key, random.i64(0..300));
    let policy = Policy { pattern: "^(limited|brief)$".into(), applies_to: AppliesTo::Queues, priority: 0, definition };
    (if random.bool() { PolicyKind::User } else { PolicyKind::Operator }, random.bool().then_some(policy))
}
