//! The firehose, the event exchange, and exchanges that choose or remember, with an operator who keeps changing them.
//!
//! They have no promise of their own here. They must break none of the others, and leave replicas equal and disks free.

use super::Feature;
use crate::client::{declare, declare_exchange};
use crate::world::{GROUP, World};
use lockstep_protocol::log::{Binding, Definition, Destination, MetadataCommand};
use lockstep_protocol::message::{EVENT_EXCHANGE, TRACE_EXCHANGE, Table};
use lockstep_protocol::wire::amqp091::Method;
use std::time::Duration;

const QUEUES: [&str; 2] = ["observed", "replayed"];
/// Each is bound to the one before it, and the first to `amq.fanout`.
const CHAIN: [&str; 4] = ["x-random", "x-local-random", "x-modulus-hash", "x-recent-history"];

struct Observer {
    next_act: u64,
}

pub(super) fn begin(world: &mut World) -> Box<dyn Feature> {
    let mut client = world.client(0);
    for queue in QUEUES {
        world.ask(&mut client, declare(queue, false, Table::default().with_integer("x-max-length", 5)));
    }
    let mut bindings =
        Vec::from([EVENT_EXCHANGE, TRACE_EXCHANGE].map(|it| bind(it, Destination::Queue(QUEUES[0].into()), "#")));
    for (kind, source) in CHAIN.into_iter().zip(["amq.fanout"].into_iter().chain(CHAIN)) {
        world.ask(
            &mut client,
            declare_exchange(kind, kind, Table::default().with_integer("x-recent-history-length", 4)),
        );
        bindings.push(bind(source, Destination::Exchange(kind.into()), ""));
        bindings.push(bind(kind, Destination::Queue(QUEUES[1].into()), ""));
    }
    world.operate(0, |operator| async move { operator.define(GROUP, &bindings).await });
    Box::new(Observer { next_act: world.now })
}

fn bind(source: &str, destination: Destination, key: &str) -> Definition {
    Definition::Binding(Binding { source: source.into(), destination, key: key.into(), arguments: Table::default() })
}

impl Feature for Observer {
    fn step(&mut self, world: &mut World) {
        if world.now < self.next_act {
            return;
        }
        self.next_act = world.now + world.random.u64(..1000);
        let (host, is_on) = (world.random.usize(..world.hosts.len()), world.random.bool());
        world.register(host, &[MetadataCommand::Trace { virtual_host: "/".into(), is_on }]);
        // Each new binding has the history replayed.
        let replay = [bind(CHAIN[3], Destination::Queue(QUEUES[1].into()), &world.now.to_string())];
        if let Some(process) = &world.hosts[host].process {
            let operator = process.node.operator();
            let define =
                async move { tokio::time::timeout(Duration::from_secs(2), operator.define(GROUP, &replay)).await };
            process.runtime.spawn(define);
        }
    }

    fn judge(self: Box<Self>, world: &mut World) {
        let host = world.whole_host();
        world.delete_queues(host, &QUEUES);
        let mut client = world.client(host);
        world.ask(&mut client, Method::ExchangeDelete { exchange: CHAIN[3].into(), if_unused: false, no_wait: false });
    }
}
