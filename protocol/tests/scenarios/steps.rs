//! The steps of a scenario. Each that makes a proposal has it committed and applied at once.
//!
//! | Step | Meaning |
//! | --- | --- |
//! | `connect CLIENT to n1 [with confirms]` | A client opens a channel on one of the nodes `n1`, `n2` and `n3`. |
//! | `CLIENT declares QUEUE [ARGUMENT=VALUE…]` | `declares exchange NAME TYPE` declares an exchange. |
//! | `CLIENT binds QUEUE to EXCHANGE [KEY]` | |
//! | `CLIENT publishes BODY… to QUEUE [priority=N] [HEADER=VALUE…]` | `EXCHANGE/KEY` may stand for the queue. |
//! | `CLIENT consumes QUEUE [prefetch=N]`, `CLIENT gets QUEUE`, `CLIENT closes` | |
//! | `CLIENT acks BODY…`, `requeues`, `rejects` | Settles the client's last delivery of each. |
//! | `CLIENT commits REQUEST; REQUEST…` | A transaction of publishes and settlements. |
//! | `restart n1`, `give up n1` | The node registers a new incarnation, or the leader finds it silent. |
//! | `elect` | A new leader begins its term. |
//! | `wait MILLISECONDS`, `route dead letters` | The leader's tick, and the proposal of its dead-letter worker. |
//! | `NAME = STEP`, `append NAME` | The proposal is kept back, to reach the log later, twice or never. |
//! | `show QUEUE` | Lists the queue's messages. |

use crate::cluster::Cluster;
use lockstep_protocol::log::*;
use lockstep_protocol::machine::MessageState;
use lockstep_protocol::message::{Message, Past, Properties, Property, Table};
use lockstep_protocol::{ConsumerId, Epoch, NodeId};
use uuid::Uuid;

/// Runs a step, and returns the lines of its result.
pub fn run(cluster: &mut Cluster, step: &str) -> Vec<String> {
    match Vec::from_iter(step.split_whitespace())[..] {
        ["connect", client, "to", id, ref rest @ ..] => cluster.connect(client, node(id), rest == ["with", "confirms"]),
        ["show", queue] => return show(cluster, queue),
        [name, "=", ref step @ ..] => {
            let proposal = propose(cluster, step);
            cluster.proposals.insert(name.into(), proposal);
        }
        ref step => {
            let proposal = propose(cluster, step);
            return cluster.append(proposal);
        }
    }
    Vec::new()
}

fn node(name: &str) -> NodeId {
    NodeId(name.trim_start_matches('n').parse().unwrap())
}

fn show(cluster: &Cluster, queue: &str) -> Vec<String> {
    let line = |state| {
        let bodies = cluster.host().browse(queue.as_bytes(), state).expect("the queue exists");
        let bodies = Vec::from_iter(bodies.map(|it| cluster.body(it.message))).join(" ");
        (!bodies.is_empty()).then(|| format!("{}: {bodies}", format!("{state:?}").to_lowercase()))
    };
    let states = [MessageState::Ready, MessageState::Delayed, MessageState::Unacked, MessageState::Undelivered];
    let lines = Vec::from_iter(states.into_iter().filter_map(line));
    if lines.is_empty() { vec!["empty".into()] } else { lines }
}

fn propose(cluster: &mut Cluster, step: &[&str]) -> Vec<u8> {
    let mut records = Vec::new();
    match *step {
        ["append", name] => cluster.proposals[name].clone(),
        ["restart", id] => cluster.restart(node(id)),
        ["give", "up", id] => cluster.give_up(node(id)),
        ["elect"] => {
            cluster.term += 1;
            Vec::new()
        }
        ["wait", millis] => {
            cluster.time = cluster.time.plus(millis.parse().unwrap());
            cluster.unnumbered(NodeId(1), GroupCommand::Tick)
        }
        ["route", "dead", "letters"] => {
            for (id, death, message) in cluster.host().dead_letters().parked() {
                put_dead_letter(&mut records, id, |out| death.write_letter(&cluster.message(message), 0, out));
            }
            cluster.numbered(NodeId(1), &records)
        }
        [name, ref request @ ..] => {
            let client = cluster.clients.iter().position(|it| it.name == name);
            let client = client.unwrap_or_else(|| panic!("'{name}' is neither a step nor a client"));
            put_sender(&mut records, cluster.clients[client].sender);
            put_request(cluster, client, request, &mut records);
            cluster.numbered(cluster.clients[client].node, &records)
        }
        [] => panic!("a step is missing"),
    }
}

fn put_request(cluster: &mut Cluster, client: usize, request: &[&str], out: &mut Vec<u8>) {
    let (options, words): (Vec<&str>, Vec<&str>) = request.iter().partition(|word| word.contains('='));
    let (arguments, id) = (table(&options), cluster.new_id());
    let (epoch, number) = (Epoch(Uuid::from_u128(id.into())), |name| arguments.get(name)?.as_integer());
    match words[..] {
        ["commits", ..] => {
            let mut records = Vec::new();
            for request in request[1..].join(" ").split(';') {
                put_request(cluster, client, &Vec::from_iter(request.split_whitespace()), &mut records);
            }
            put_transaction(out, &records);
        }
        ["declares", "exchange", name, kind] => {
            let definition =
                ExchangeDefinition { kind: kind.into(), durable: true, auto_delete: false, internal: false, arguments };
            put_command(out, ChannelCommand::DeclareExchange { name: name.into(), definition, has_plugin: false });
        }
        ["declares", name] => {
            let (name, definition) = (name.into(), QueueDefinition { durable: true, arguments, ..Default::default() });
            put_command(out, ChannelCommand::DeclareQueue { name, definition, generated: false, queues_max: None });
        }
        ["binds", queue, "to", exchange, ref key @ ..] => {
            let (source, destination) = (exchange.into(), Destination::Queue(queue.into()));
            let binding = Binding { source, destination, key: key.concat().as_str().into(), arguments };
            put_command(out, ChannelCommand::Bind(binding.into()));
        }
        ["publishes", ref bodies @ .., "to", address] => {
            let (exchange, key) = address.split_once('/').unwrap_or(("", address));
            let priority = number("priority").map(|it| [it as u8]);
            let properties = Properties::default()
                .with(Property::Headers, Some(arguments.view().as_bytes()))
                .with(Property::Priority, priority.as_ref().map(|it| &it[..]))
                .to_bytes();
            let (exchange, routing_key, properties) = (exchange.as_bytes(), key.as_bytes(), &properties);
            for body in bodies {
                cluster.clients[client].unconfirmed.push(body.to_string());
                let (past, body) = (Past::None, body.as_bytes());
                put_publish(out, false, &Message { past, exchange, routing_key, properties, body, original: None });
            }
        }
        ["consumes", queue] => {
            let subscription = Subscription {
                consumer: ConsumerId(id),
                tag: id.to_string().as_str().into(),
                no_ack: false,
                prefetch: number("prefetch").unwrap_or(0) as u16,
                exclusive: false,
                priority: 0,
                allowance: None,
            };
            put_command(out, ChannelCommand::Consume { queue: queue.into(), epoch, subscription: subscription.into() });
        }
        ["gets", queue] => put_command(out, ChannelCommand::Get { queue: queue.into(), epoch, no_ack: false }),
        ["closes"] => put_command(out, ChannelCommand::Close),
        [verb, ref bodies @ ..] if let Some(outcome) = outcome(verb) => {
            for body in bodies {
                let (epoch, number) = cluster.clients[client].received[*body];
                put_command(out, ChannelCommand::Settle(Settlement { epoch, outcome, runs: vec![(number, 1)] }));
            }
        }
        _ => panic!("{request:?} is not a request"),
    }
}

fn outcome(verb: &str) -> Option<Outcome> {
    let outcomes = [("acks", Outcome::Ack), ("requeues", Outcome::Requeue), ("rejects", Outcome::Discard)];
    outcomes.into_iter().find_map(|(name, outcome)| (name == verb).then_some(outcome))
}

/// Reads words of the form `name=value`, in which a value is a number, a boolean or else a string.
fn table(options: &[&str]) -> Table {
    options.iter().filter_map(|option| option.split_once('=')).fold(Table::default(), |table, (name, value)| {
        match (value.parse(), value.parse()) {
            (Ok(number), _) => table.with_integer(name, number),
            (_, Ok(flag)) => table.with_bool(name, flag),
            _ => table.with_string(name, value),
        }
    })
}
