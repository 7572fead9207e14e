//! The replicated state machine: the same entries give the same state and the same effects on every replica.
//!
//! Nothing here may do I/O, read a clock, draw a random number or iterate in hash order (see `clippy.toml`), and no
//! entry, however stale or wrong, may make it panic.
#![forbid(clippy::disallowed_types, clippy::disallowed_methods, clippy::iter_over_hash_type)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]

mod effects;
mod host;
mod layout;
mod registry;
mod salvage;

pub use effects::*;
pub use host::{
    BUILT_IN_EXCHANGE_TYPES, Browsed, Counters, MessageState, PluginExchange, QueueInfo, Router, SALVAGE_QUEUE,
    VirtualHost,
};
pub use layout::{Layout, Placement};
pub use registry::{HostEntry, Registry, User};

use crate::log::{Command, Entry, GroupCommand, MessageRef, Origin, Record, Records, Seats};
use crate::{GroupId, Incarnation, LogTime, NodeId, Position};
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeMap;

/// The latest that this build has. It goes up whenever the same log would give another result.
pub const MACHINE_VERSION: u32 = 1;

/// Every log begins in it, so that replicas of any age agree until a command switches a later one on.
const FIRST_MACHINE_VERSION: u32 = 1;

/// Cloning is cheap: what is large is shared until it changes, so a checkpoint can be written off-thread.
#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Machine {
    version: u32,
    position: Position,
    time: LogTime,
    /// Empty until the first leader has said.
    seats: Seats,
    proposers: BTreeMap<NodeId, Proposer>,
    state: State,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
struct Proposer {
    incarnation: Incarnation,
    applied: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a node has one registry")]
enum State {
    Registry(Registry),
    Host(Box<VirtualHost>),
}

/// What the code that applies one entry needs to know.
struct Step<'a> {
    index: u64,
    now: LogTime,
    /// The proposer.
    node: NodeId,
    effects: &'a mut Effects,
    work_left: u32,
}

/// How many messages an entry may expire or drop, beyond one for each of its bytes. A tick goes on from there.
const WORK_PER_ENTRY: u32 = 20_000;

impl<'a> Step<'a> {
    fn new(index: u64, now: LogTime, node: NodeId, effects: &'a mut Effects) -> Self {
        Self { index, now, node, effects, work_left: WORK_PER_ENTRY }
    }

    fn has_work(&self) -> bool {
        self.work_left > 0
    }

    /// Whether there was any left to spend.
    fn spend(&mut self) -> bool {
        let had_work = self.has_work();
        self.work_left -= u32::from(had_work);
        had_work
    }
}

impl Machine {
    pub fn new(group: GroupId) -> Self {
        let state = match group {
            GroupId::REGISTRY => State::Registry(Registry::default()),
            _ => State::Host(VirtualHost::fresh().into()),
        };
        let (position, time, seats, proposers) = Default::default();
        Self { version: FIRST_MACHINE_VERSION, position, time, seats, proposers, state }
    }

    pub fn apply(&mut self, entry: &Entry, effects: &mut Effects) {
        self.pass_over(entry);
        let Ok((origin, records)) = Origin::parse(&entry.data) else { return };
        effects.tune(|node| self.incarnation(node));
        let step = &mut Step::new(entry.index, self.time, origin.node, effects);
        step.work_left += entry.data.len() as u32;
        if let State::Host(host) = &mut self.state {
            host.wake(step);
        }
        if origin.number == Origin::UNNUMBERED {
            self.apply_upkeep(origin, records, step);
        } else if self.take_turn(origin) {
            match &mut self.state {
                State::Registry(registry) => registry.apply(records, false),
                State::Host(host) => host.apply(records, step),
            }
        }
        if let State::Host(host) = &mut self.state {
            host.dispatch(step);
            host.announce_changes(step);
        }
    }

    /// In place of applying it. Its incarnation's later proposals then wait for a turn that never comes.
    pub fn pass_over(&mut self, entry: &Entry) {
        (self.position, self.time) = (entry.position(), self.time.max(entry.time));
    }

    fn take_turn(&mut self, origin: Origin) -> bool {
        match self.proposers.get_mut(&origin.node) {
            Some(proposer) if proposer.incarnation == origin.incarnation && proposer.applied + 1 == origin.number => {
                proposer.applied = origin.number;
                true
            }
            _ => false,
        }
    }

    fn apply_upkeep(&mut self, origin: Origin, mut records: Records, step: &mut Step) {
        let Some(Ok(Record::Command(Command::Group(command)))) = records.next() else { return };
        match command {
            GroupCommand::Register { replaces, alone }
                if replaces == self.incarnation(origin.node) && self.seats.includes(origin.node) =>
            {
                self.proposers.insert(origin.node, Proposer { incarnation: origin.incarnation, applied: 0 });
                if let State::Host(host) = &mut self.state {
                    host.forget_node(origin.node, alone, step);
                }
            }
            GroupCommand::NodeLost { node, incarnation } if self.incarnation(node) == Some(incarnation) => {
                if let State::Host(host) = &mut self.state {
                    host.retire_node(node, step);
                }
            }
            GroupCommand::Register { .. } | GroupCommand::NodeLost { .. } | GroupCommand::Tick => {}
            GroupCommand::Seat(seats) => {
                for (node, _) in self.proposers.extract_if(.., |node, _| !seats.includes(*node)) {
                    if let State::Host(host) = &mut self.state {
                        host.forget_node(node, false, step);
                    }
                }
                self.seats = *seats;
            }
            GroupCommand::Upgrade(version) => self.version = self.version.max(version),
            GroupCommand::Checkpoint => step.effects.notices.push(Notice::Checkpoint),
            GroupCommand::Report { checkpoint, digest } => {
                step.effects.notices.push(Notice::Report(Finding { node: origin.node, checkpoint, digest }));
            }
            GroupCommand::Adopt { checkpoint, digest } => {
                step.effects.notices.push(Notice::Adopt(Finding { node: origin.node, checkpoint, digest }));
            }
        }
    }

    pub fn version(&self) -> u32 {
        self.version
    }

    pub fn seats(&self) -> &Seats {
        &self.seats
    }

    /// A copy for a node that has no replica to look at. It has the counts of messages, and not the messages.
    pub fn outline(mut self) -> Self {
        self.host_mut().into_iter().for_each(VirtualHost::hollow);
        self
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn time(&self) -> LogTime {
        self.time
    }

    pub fn incarnation(&self, node: NodeId) -> Option<Incarnation> {
        self.proposers.get(&node).map(|proposer| proposer.incarnation)
    }

    /// The number of the last applied proposal of the node's present incarnation.
    pub fn applied_number(&self, node: NodeId) -> u64 {
        self.proposers.get(&node).map_or(0, |proposer| proposer.applied)
    }

    pub fn registry(&self) -> Option<&Registry> {
        if let State::Registry(registry) = &self.state { Some(registry) } else { None }
    }

    pub fn host(&self) -> Option<&VirtualHost> {
        if let State::Host(host) = &self.state { Some(host) } else { None }
    }

    /// Every message whose body is still needed, once for each queue that has it.
    pub fn live_messages(&self) -> impl Iterator<Item = MessageRef> {
        self.host().into_iter().flat_map(VirtualHost::live_messages)
    }
}
