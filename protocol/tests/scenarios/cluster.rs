//! Three machines behind one log, and as much of their nodes' channels as is needed to word the effects.
//!
//! After every entry the replicas have to hold the same bytes and pass their audit. The third is read back from its
//! checkpoint each time, so state that is not saved shows as a divergence.

use lockstep_protocol::limits::ALLOWANCE_DEFAULT;
use lockstep_protocol::log::{Command, Configuration, Entry, GroupCommand, Origin, Sender, put_command};
use lockstep_protocol::machine::{Answer, Checkout, Effect, Effects, Machine, Notice, VirtualHost};
use lockstep_protocol::message::{Message, MessageRef};
use lockstep_protocol::{ChannelId, ConnectionId, Epoch, GroupId, Incarnation, LogTime, NodeId};
use std::collections::BTreeMap;

pub struct Cluster {
    nodes: BTreeMap<NodeId, Node>,
    log: Vec<Entry>,
    pub term: u64,
    pub time: LogTime,
    pub clients: Vec<Client>,
    /// The proposals that have been given names, and are on their way to a leader.
    pub proposals: BTreeMap<String, Vec<u8>>,
    last_id: u64,
}

struct Node {
    machine: Machine,
    incarnation: Incarnation,
    last_number: u64,
}

/// One connection with one channel.
pub struct Client {
    pub name: String,
    pub node: NodeId,
    pub sender: Sender,
    /// The epoch and the number of the last delivery of each body.
    pub received: BTreeMap<String, (Epoch, u64)>,
    /// The bodies that have been published and have no outcome yet.
    pub unconfirmed: Vec<String>,
}

impl Cluster {
    pub fn new() -> Self {
        let ids = [1, 2, 3].map(NodeId);
        let node = |id| (id, Node { machine: Machine::new(GroupId(1)), incarnation: Incarnation(0), last_number: 0 });
        let (log, time, clients, proposals) = Default::default();
        let mut cluster = Self { nodes: ids.map(node).into(), log, term: 1, time, clients, proposals, last_id: 0 };
        cluster.append(cluster.unnumbered(ids[0], GroupCommand::Reconfigure(Configuration::of(ids).into())));
        for id in ids {
            let registration = cluster.restart(id);
            cluster.append(registration);
        }
        cluster
    }

    pub fn host(&self) -> &VirtualHost {
        self.nodes[&NodeId(1)].machine.host().unwrap()
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn connect(&mut self, name: &str, node: NodeId, confirms: bool) {
        let id = self.new_id();
        let sender = Sender { channel: ChannelId(id), connection: ConnectionId(id), confirms, outlives_errors: false };
        self.clients.push(Client { name: name.into(), node, sender, received: [].into(), unconfirmed: Vec::new() });
    }

    /// Gives the node a new incarnation, and returns the proposal that registers it.
    pub fn restart(&mut self, id: NodeId) -> Vec<u8> {
        let incarnation = Incarnation(self.new_id());
        let node = self.nodes.get_mut(&id).unwrap();
        (node.incarnation, node.last_number) = (incarnation, 0);
        let replaces = node.machine.incarnation(id);
        self.unnumbered(id, GroupCommand::Register { replaces, alone: false, allowance: ALLOWANCE_DEFAULT })
    }

    /// The proposal with which a leader gives the node up.
    pub fn give_up(&self, node: NodeId) -> Vec<u8> {
        let incarnation = self.nodes[&node].machine.incarnation(node).unwrap();
        self.unnumbered(NodeId(1), GroupCommand::NodeLost { node, incarnation })
    }

    pub fn unnumbered(&self, node: NodeId, command: impl Into<Command>) -> Vec<u8> {
        let mut proposal = Vec::new();
        Origin { node, incarnation: self.nodes[&node].incarnation, number: Origin::UNNUMBERED }.write(&mut proposal);
        put_command(&mut proposal, command);
        proposal
    }

    pub fn numbered(&mut self, id: NodeId, records: &[u8]) -> Vec<u8> {
        let (node, mut proposal) = (self.nodes.get_mut(&id).unwrap(), Vec::new());
        node.last_number += 1;
        Origin { node: id, incarnation: node.incarnation, number: node.last_number }.write(&mut proposal);
        [&proposal, records].concat()
    }

    /// Commits and applies an entry, and returns a line for each of its effects.
    pub fn append(&mut self, proposal: Vec<u8>) -> Vec<String> {
        let entry = Entry { index: self.log.len() as u64 + 1, term: self.term, time: self.time, data: proposal.into() };
        let apply = |(id, node): (&NodeId, &mut Node)| {
            if id.0 == 3 {
                node.machine = Machine::read(&node.machine.to_bytes()[..]).unwrap();
            }
            let mut effects = Effects::new(*id, node.incarnation);
            node.machine.apply(&entry, &mut effects).unwrap();
            assert_eq!(node.machine.host().unwrap().audit(), Ok(()));
            (effects, node.machine.to_bytes())
        };
        let (effects, states): (Vec<_>, Vec<_>) = self.nodes.iter_mut().map(apply).unzip();
        assert!(states.iter().all(|state| *state == states[0]), "the replicas differ after entry {}", entry.index);
        self.log.push(entry);

        let mut lines = Vec::new();
        for (Effects { channels, notices, .. }, node) in effects.into_iter().zip(1..) {
            for (channel, effects) in channels {
                let client = self.clients.iter().position(|it| it.sender.channel == channel).unwrap();
                for effect in effects {
                    let text = self.take_effect(client, effect);
                    lines.extend(text.map(|text| format!("{} {text}", self.clients[client].name)));
                }
            }
            lines.extend(notices.iter().filter_map(|notice| match notice {
                Notice::StaleSettlement { count, .. } => Some(format!("n{node} counts {count} stale")),
                _ => None,
            }));
        }
        lines
    }

    pub fn message(&self, MessageRef { index, offset, len }: MessageRef) -> Message<'_> {
        Message::parse(&self.log[index as usize - 1].data[offset as usize..][..len as usize]).unwrap()
    }

    pub fn body(&self, message: MessageRef) -> String {
        String::from_utf8_lossy(self.message(message).body).into()
    }

    /// Words an effect, unless it only says that a request has succeeded.
    fn take_effect(&mut self, client: usize, effect: Effect) -> Option<String> {
        let mut settled = |count| Vec::from_iter(self.clients[client].unconfirmed.drain(..count as usize)).join(" ");
        Some(match effect {
            Effect::Answered(Answer::Done | Answer::Queue { .. } | Answer::Consuming(_)) | Effect::Closed => None?,
            Effect::Confirmed(count) => format!("has a confirm for {}", settled(count)),
            Effect::Refused(count) => format!("has a nack for {}", settled(count)),
            Effect::Delivered(_, checkout) | Effect::Answered(Answer::Got { checkout, .. }) => {
                format!("receives {}", self.receive(client, &checkout))
            }
            Effect::Answered(Answer::Empty) => "receives nothing".into(),
            Effect::Retired(_) => "has its epochs retired".into(),
            Effect::Cancelled(_) => "has its consumer cancelled".into(),
            Effect::Failed { fault, .. } => format!("is closed with {:?}: {fault}", fault.cause),
            other => format!("hears {other:?}"),
        })
    }

    fn receive(&mut self, client: usize, checkout: &Checkout) -> String {
        let receive = |(delivery, number): (&lockstep_protocol::machine::Delivery, u64)| {
            let body = self.body(delivery.message);
            self.clients[client].received.insert(body.clone(), (checkout.epoch, number));
            if checkout.is_redelivery(delivery) { body + "(again)" } else { body }
        };
        Vec::from_iter(checkout.messages.iter().zip(checkout.first_number..).map(receive)).join(" ")
    }
}
