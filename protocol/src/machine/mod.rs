//! The replicated state machine: the same entries give the same state and the same effects on every replica.
//!
//! Nothing here may do I/O, read a clock, draw a random number or iterate in hash order (see `clippy.toml`), and no
//! entry, however stale or wrong, may make it panic.
#![forbid(clippy::disallowed_types, clippy::disallowed_methods, clippy::iter_over_hash_type)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]

// The parts of the state. Each may use only those that are listed before it.
mod collections;
mod dead_letters;
mod entry_times;
mod incoming_feeds;
mod stream;

mod queue;

mod mqtt;
mod session;
mod topology;

// The two kinds of Raft group.
mod cluster;
mod host;

mod arguments;
mod effects;
mod records;
mod salvage;
mod step;

pub use cluster::{HostEntry, Metadata, Placement, Placements, Plugins, User};
pub use effects::*;
pub use host::{
    Hop, PARTITION_ORDER, PluginExchange, SALVAGE_QUEUE, SALVAGE_STREAM, StreamView, Subject, Summary, VirtualHost,
};
pub use mqtt::{MqttSessions, Retained};
pub use queue::{Browsed, Counters, Holding, MessageState, QueueInfo, RETAINED_LEVEL, Totals};
pub use stream::{Retention, Stream};
pub use topology::{BUILT_IN_EXCHANGE_TYPES, LATER_EXCHANGE_TYPES};

use crate::log::{Command, Configuration, Entry, GroupCommand, Origin, Record, Records};
use crate::message::MessageRef;
use crate::sequence::Sequence;
use crate::{ConnectionId, GroupId, Incarnation, LogTime, NodeId, Position, READABLE_VERSION, Unreadable};
use host::Admission;
use std::collections::{BTreeMap, BTreeSet};
use step::{Step, WORK_PER_QUEUE};

/// Cloning is cheap: what is large is shared until it changes, so a checkpoint can be written off-thread.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The format version that the log has reached. It only goes up.
    version: u32,
    position: Position,
    time: LogTime,
    /// The Raft configuration, which is empty until the first leader has logged it.
    configuration: Configuration,
    proposers: BTreeMap<NodeId, Proposer>,
    state: State,
}

#[derive(Clone, Debug)]
struct Proposer {
    incarnation: Incarnation,
    applied: Sequence,
    /// The work that each of the proposer's entries may take, beyond what their bytes allow.
    allowance: u32,
    /// The connections whose records go back to the proposer.
    deferred: BTreeSet<ConnectionId>,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a node has one metadata group")]
enum State {
    Metadata(Metadata),
    Host(Box<VirtualHost>),
}

impl Machine {
    pub fn new(group: GroupId) -> Self {
        let state = match group {
            GroupId::METADATA => State::Metadata(Metadata::default()),
            _ => State::Host(VirtualHost::fresh().into()),
        };
        let (position, time, configuration, proposers) = Default::default();
        // Every log begins in version 1, and leaves it with its first entry of a later one.
        Self { version: 1, position, time, configuration, proposers, state }
    }

    /// After an error the machine and the effects hold part of the entry, and have to be thrown away.
    pub fn apply(&mut self, entry: &Entry, effects: &mut Effects) -> Result<(), Unreadable> {
        let Some((origin, records)) = self.enter(entry)? else { return Ok(()) };
        effects.tune(|node| self.incarnation(node));
        let step = &mut Step::of_entry(self.version, entry, self.time, origin.node, effects);
        if origin.number == Origin::UNNUMBERED {
            step.ask_for_all_work();
        }
        if let State::Host(host) = &mut self.state {
            host.wake(step);
        }
        if origin.number == Origin::UNNUMBERED {
            self.apply_housekeeping(origin, records, step)?;
        } else if let Some(proposer) = self.proposers.get_mut(&origin.node)
            && proposer.incarnation == origin.incarnation
            && proposer.applied.take(origin.number)
        {
            match &mut self.state {
                State::Metadata(metadata) => metadata.apply(records, false, step)?,
                State::Host(host) => {
                    host.apply(records, Admission::new(proposer.allowance, &mut proposer.deferred), step)?
                }
            }
        }
        if let State::Host(host) = &mut self.state {
            host.end_entry(step);
        }
        Ok(())
    }

    /// Moves on to an entry, and returns its proposal if it has one.
    fn enter<'a>(&mut self, entry: &'a Entry) -> Result<Option<(Origin, Records<'a>)>, Unreadable> {
        let proposal = (!entry.data.is_empty()).then(|| Origin::parse(&entry.data)).transpose()?;
        self.pass_over(entry);
        self.raise_version(entry.version());
        Ok(proposal)
    }

    /// Moves to a later version. A repair calls this too, since a hole may have held the command that switched it on.
    pub fn raise_version(&mut self, version: u32) {
        if version > self.version {
            if let (1, State::Metadata(metadata)) = (self.version, &mut self.state) {
                metadata.leave_version_1();
            }
            self.version = version;
            let now = self.time;
            if let Some(host) = self.host_mut() {
                host.set_version(version, now);
            }
        }
    }

    /// Skips an entry without applying it. No later proposal of its incarnation can then be applied.
    pub fn pass_over(&mut self, entry: &Entry) {
        (self.position, self.time) = (entry.position(), self.time.max(entry.time));
    }

    fn apply_housekeeping(&mut self, origin: Origin, mut records: Records, step: &mut Step) -> Result<(), Unreadable> {
        let first = records.next().map(|record| step.accept(record)).transpose()?;
        let Some(Record::Command(Command::Group(command))) = first else { return Ok(()) };
        match command {
            GroupCommand::Register { replaces, alone, allowance }
                if replaces == self.incarnation(origin.node) && self.configuration.includes(origin.node) =>
            {
                let (incarnation, applied, deferred) = (origin.incarnation, Sequence::default(), BTreeSet::new());
                self.proposers.insert(origin.node, Proposer { incarnation, applied, allowance, deferred });
                if let Some(host) = self.host_mut() {
                    host.forget_node(origin.node, alone, step);
                }
            }
            GroupCommand::NodeLost { node, incarnation } if self.incarnation(node) == Some(incarnation) => {
                if let Some(host) = self.host_mut() {
                    host.retire_node(node, step);
                }
            }
            GroupCommand::Register { .. } | GroupCommand::NodeLost { .. } | GroupCommand::Tick => {}
            GroupCommand::Reconfigure(configuration) => {
                for (node, _) in self.proposers.extract_if(.., |node, _| !configuration.includes(*node)) {
                    if let State::Host(host) = &mut self.state {
                        host.forget_node(node, false, step);
                    }
                }
                self.configuration = *configuration;
            }
            GroupCommand::Upgrade(version) => {
                self.raise_version(version.check(READABLE_VERSION)?.number);
                step.version = self.version;
            }
            GroupCommand::WallClock(lead) => self.host_mut().into_iter().for_each(|host| host.set_wall_clock(lead)),
            GroupCommand::DoubtDeliveries => {
                let term = self.position.term;
                self.host_mut().into_iter().for_each(|host| host.doubt_deliveries(term, step));
            }
            GroupCommand::Checkpoint => step.effects.notices.push(Notice::Checkpoint),
            GroupCommand::Report { checkpoint, digest } => {
                step.effects.notices.push(Notice::Report(DigestReport { node: origin.node, checkpoint, digest }));
            }
            GroupCommand::Adopt { checkpoint, digest } => {
                step.effects.notices.push(Notice::Adopt(DigestReport { node: origin.node, checkpoint, digest }));
            }
        }
        Ok(())
    }

    pub fn version(&self) -> u32 {
        self.version
    }

    pub fn configuration(&self) -> &Configuration {
        &self.configuration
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
        self.proposers.get(&node).map_or(0, |proposer| proposer.applied.last())
    }

    pub fn metadata(&self) -> Option<&Metadata> {
        if let State::Metadata(metadata) = &self.state { Some(metadata) } else { None }
    }

    pub fn host(&self) -> Option<&VirtualHost> {
        if let State::Host(host) = &self.state { Some(host) } else { None }
    }

    /// Every message whose body is still needed, once for each queue that has it.
    pub fn live_messages(&self) -> impl Iterator<Item = MessageRef> {
        self.host().into_iter().flat_map(VirtualHost::live_messages)
    }
}

#[cfg(test)]
mod selector_tests;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod work_tests;
