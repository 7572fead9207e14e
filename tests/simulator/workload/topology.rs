//! The queues of the workload, and the ways to them.

use crate::client;
use crate::world::World;
use lockstep_protocol::amqp091::{Method, Table};

pub struct Queue {
    pub name: &'static str,
    arguments: fn() -> Table,
    /// What it does not keep goes to [`DEAD`].
    pub has_dead_letters: bool,
    /// Its consumers do not ack, so what is on its way to one may be lost.
    pub is_lossy: bool,
}

pub struct Route {
    pub exchange: &'static str,
    pub key: &'static str,
    pub queues: &'static [&'static str],
}

/// It is read only at the end, and so comes last.
pub const DEAD: &str = "dead";

const PLAIN: Queue = Queue {
    name: "",
    arguments: || Table::default().with_integer("x-delivery-limit", -1),
    has_dead_letters: false,
    is_lossy: false,
};

pub const QUEUES: &[Queue] = &[
    Queue { name: "left", ..PLAIN },
    Queue { name: "right", ..PLAIN },
    Queue { name: "unacked", is_lossy: true, ..PLAIN },
    Queue {
        name: "limited",
        arguments: || to_dead().with_integer("x-delivery-limit", 1),
        has_dead_letters: true,
        ..PLAIN
    },
    Queue { name: DEAD, ..PLAIN },
];

pub const ROUTES: &[Route] = &[
    Route { exchange: "", key: "left", queues: &["left"] },
    Route { exchange: "", key: "limited", queues: &["limited"] },
    Route { exchange: "amq.fanout", key: "", queues: &["left", "right", "unacked"] },
    Route { exchange: "amq.topic", key: "a.b", queues: &["right", "limited"] },
];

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
    let mut client = world.client(0);
    let declarations = QUEUES.iter().map(|queue| client::declare(queue.name, false, (queue.arguments)()));
    let bindings = ROUTES.iter().filter(|route| !route.exchange.is_empty()).flat_map(|route| {
        route.queues.iter().map(|queue| {
            let (queue, exchange, routing_key) = ((*queue).into(), route.exchange.into(), route.key.into());
            Method::QueueBind { queue, exchange, routing_key, no_wait: false, arguments: Table::default() }
        })
    });
    for method in declarations.chain(bindings) {
        world.ask(&mut client, method);
    }
}
