//! What a run of the search may have beside the core workload. To put a feature into the search, add it to [`ALL`].

mod amqp10;
mod jms;
mod links;
mod membership;
mod mqtt;
mod observers;
mod repairs;
mod scheduling;
mod streams;
mod upgrades;

pub use membership::Operator;

use crate::world::World;
use lockstep_actors::plugin::Registered;

/// Clients or an operator that act amid the faults, on queues of their own.
pub trait Feature {
    fn step(&mut self, world: &mut World);
    /// The faults have just ended. It mends whatever would keep the replicas from being placed.
    fn wind_down(&mut self, _: &mut World) {}
    /// The faults are over, and every host has a replica of every virtual host. It leaves no message behind.
    fn judge(self: Box<Self>, _: &mut World) {}
}

#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    pub begin: fn(&mut World) -> Box<dyn Feature>,
    pub plugin: Option<fn() -> Registered>,
    /// The virtual host that it adds.
    pub virtual_host: Option<&'static str>,
    /// It has promises about time, so the clocks have to be right and the steps short.
    pub is_timed: bool,
}

const PLAIN: Kind = Kind { name: "", begin: |_| unreachable!(), plugin: None, virtual_host: None, is_timed: false };

/// Links come first, since they wait for their own consumers to be the only ones.
pub const ALL: [Kind; 9] = [
    Kind { name: "links", begin: links::begin, plugin: Some(links::plugin), virtual_host: Some(links::FAR), ..PLAIN },
    Kind { name: "scheduling", begin: scheduling::begin, is_timed: true, ..PLAIN },
    Kind { name: "AMQP 1.0", begin: amqp10::begin, is_timed: true, ..PLAIN },
    Kind { name: "streams", begin: streams::begin, ..PLAIN },
    Kind { name: "upgrades", begin: upgrades::begin, ..PLAIN },
    Kind { name: "observers", begin: observers::begin, ..PLAIN },
    Kind { name: "MQTT", begin: mqtt::begin, ..PLAIN },
    Kind { name: "JMS", begin: jms::begin, is_timed: true, ..PLAIN },
    Kind { name: "repairs", begin: repairs::begin, ..PLAIN },
];

/// The longest step of a run that is timed, in milliseconds.
pub const TIMED_STEP_MAX: u64 = 10;
