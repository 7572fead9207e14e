//! A log that is made up from bytes, as its machine applies it.

use super::dice::Dice;
use super::host_commands::Known;
use crate::limits::ALLOWANCE_DEFAULT;
use crate::log::*;
use crate::machine::{Answer, Effect, Effects, Machine, Notice};
use crate::message::{Message, MessageRef};
use crate::{ConnectionId, Digest, GroupId, Incarnation, LogTime, NodeId, Unreadable, VERSION, Version};

const NODES: [NodeId; 2] = [NodeId(1), NodeId(2)];

/// Yields each entry once it has been applied, with the effects for the node that proposed it.
pub struct Script<'a> {
    pub machine: Machine,
    pub log: Vec<Entry>,
    dice: Dice<'a>,
    known: Known,
    deferred: Vec<ConnectionId>,
}

impl<'a> Script<'a> {
    pub fn new(group: GroupId, bytes: &'a [u8]) -> Self {
        let (log, known, deferred) = Default::default();
        Self { machine: Machine::new(group), log, dice: Dice(bytes), known, deferred }
    }

    pub fn bytes_at(&self, MessageRef { index, offset, len }: MessageRef) -> &[u8] {
        &self.log[index as usize - 1].data[offset as usize..][..len as usize]
    }

    pub fn stored(&self, message: MessageRef) -> Message<'_> {
        Message::parse(self.bytes_at(message)).expect("it refers to a message")
    }

    fn proposal(&mut self, node: NodeId) -> Vec<u8> {
        let (mut out, registered) = (Vec::new(), self.machine.incarnation(node));
        let housekeeping = match registered {
            _ if !self.machine.configuration().includes(node) => {
                Some(GroupCommand::Reconfigure(Configuration::of(NODES).into()))
            }
            None => Some(GroupCommand::Register { replaces: None, alone: false, allowance: self.allowance() }),
            Some(incarnation) => self.dice.one_in(12).then(|| self.housekeeping(node, incarnation)),
        };
        let incarnation = match (&housekeeping, registered) {
            (Some(GroupCommand::Register { .. }), _) | (_, None) => Incarnation(self.known.index),
            (_, Some(incarnation)) => incarnation,
        };
        let number = if housekeeping.is_some() { Origin::UNNUMBERED } else { self.machine.applied_number(node) + 1 };
        Origin { node, incarnation, number }.write(&mut out);
        match (housekeeping, self.machine.host()) {
            (Some(command), _) => put_command(&mut out, command),
            (None, None) => put_command(&mut out, self.dice.metadata_command()),
            (None, Some(host)) => {
                for connection in self.deferred.extract_if(.., |_| !self.dice.one_in(4)) {
                    put_command(&mut out, HostCommand::Resume(connection));
                }
                for (letter_id, death, message) in host.dead_letters().parked().take(self.dice.below(4)) {
                    put_dead_letter(&mut out, letter_id, |out| death.write_letter(&self.stored(message), 0, out));
                }
                self.dice.put_records(&mut out, &self.known);
            }
        }
        out
    }

    /// Picks an allowance. The lower ones cause records to be deferred.
    fn allowance(&mut self) -> u32 {
        self.dice.pick(&[ALLOWANCE_DEFAULT, ALLOWANCE_DEFAULT, 200, 20])
    }

    fn housekeeping(&mut self, node: NodeId, incarnation: Incarnation) -> GroupCommand {
        let (checkpoint, digest) = (self.dice.number(), Digest(1));
        match self.dice.below(12) {
            0 => GroupCommand::Register {
                replaces: Some(incarnation),
                alone: self.dice.flag(),
                allowance: self.allowance(),
            },
            1 => GroupCommand::NodeLost { node, incarnation },
            2 => GroupCommand::Reconfigure(Configuration::of([node]).into()),
            3 => GroupCommand::Checkpoint,
            4 => GroupCommand::Report { checkpoint, digest },
            5 => GroupCommand::Adopt { checkpoint, digest },
            6 => GroupCommand::Upgrade(Version::of(VERSION)),
            7 => GroupCommand::WallClock(self.dice.number() as i64),
            8 => GroupCommand::DoubtDeliveries,
            _ => GroupCommand::Tick,
        }
    }

    /// Applies an entry, and returns the effects for its proposer.
    pub fn apply(machine: &mut Machine, entry: &Entry) -> Result<Effects, Unreadable> {
        let origin = Origin::parse(&entry.data).map(|(origin, _)| (origin.node, origin.incarnation));
        let (node, incarnation) = origin.unwrap_or_default();
        let mut effects = Effects::new(node, incarnation);
        machine.apply(entry, &mut effects).map(|()| effects)
    }
}

impl Iterator for Script<'_> {
    type Item = (Entry, Effects);

    fn next(&mut self) -> Option<Self::Item> {
        self.dice.0.first()?;
        self.known.index += 1;
        let node = NODES[usize::from(self.dice.one_in(8))];
        let time = LogTime(self.machine.time().0 + self.dice.pick(&[0, 0, 0, 0, 0, 1, 1, 2, 3, 200_000]));
        let entry = Entry { index: self.known.index, term: 1, time, data: self.proposal(node).into() };
        let effects = Self::apply(&mut self.machine, &entry).expect("it is well formed");
        for (channel, effect) in effects.channels.iter().flat_map(|(id, all)| all.iter().map(move |it| (*id, it))) {
            if let Effect::Delivered(_, checkout) | Effect::Answered(Answer::Got { checkout, .. }) = effect {
                let latest = checkout.first_number + checkout.messages.len() as u64 - 1;
                self.known.epochs.push((channel, checkout.epoch, latest));
            } else if let Effect::Scan(consumer, scan) = effect {
                self.known.scans.push((channel, *consumer, *scan));
            }
        }
        self.deferred.extend(effects.notices.iter().filter_map(|notice| match notice {
            Notice::Deferred { connection, .. } => Some(*connection),
            _ => None,
        }));
        self.known.messages = self.machine.live_messages().take(100).collect();
        self.log.push(entry.clone());
        Some((entry, effects))
    }
}
