//! Faults at chosen moments, each told as a client would report it.

mod deferrals;
mod divergence;
mod early_deliveries;
mod five_failures;
mod handles;
mod lone_node;
mod members;
mod operators;
mod plugins;
mod recovery;
mod repairs;
mod resources;
mod snapshots;
mod time;
mod upgrades;

use crate::client::{Client, Event};
use crate::world::World;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;

fn plain() -> Table {
    Table::default()
}

fn reject(tag: u64, requeue: bool) -> Method {
    Method::BasicReject { tag, requeue }
}

impl World {
    fn confirming_client(&mut self, host: usize) -> Client {
        let mut client = self.client(host);
        self.ask(&mut client, Method::ConfirmSelect { no_wait: false });
        client
    }

    fn hear_confirm(&mut self, client: &mut Client, tag: u64) {
        assert_eq!(self.hear(client), Event::Method(Method::BasicAck { tag, multiple: false }));
    }

    fn wait_for_ready(&mut self, host: usize, queue: &str, ready: u64) {
        self.run_until("the queue's length", |world| {
            world.queue(host, queue).is_some_and(|queue| queue.ready == ready)
        });
    }

    /// Waits until every replica has agreed on a checkpoint that covers all that has happened.
    fn wait_for_checkpoint(&mut self) {
        let [leader] = self.roles();
        let mut client = self.client(leader);
        self.ask(&mut client, crate::client::declare("activity", false, plain()));
        let applied = self.status(leader).unwrap().applied;
        self.run_until("a checkpoint on every replica", |world| {
            (0..world.hosts.len())
                .all(|host| world.status(host).and_then(|it| it.agreed).is_some_and(|it| it.position.index >= applied))
        });
    }

    /// Publishes and purges enough that the log before it is not kept for an absent follower.
    fn outrun_followers(&mut self, host: usize) {
        let body = vec![b' '; self.hosts[host].settings.segment_bytes as usize / 4];
        self.fill(host, "ballast", plain(), std::iter::repeat_n(&body, 120));
        let mut client = self.client(host);
        self.ask(&mut client, Method::QueuePurge { queue: "ballast".into(), no_wait: false });
        self.run_for(8000);
    }
}
