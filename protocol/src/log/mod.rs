//! What a Raft group's log holds.
//!
//! An [`Entry`] carries one proposal: an [`Origin`], then [`Record`]s. Messages lie in their records exactly as they are
//! later delivered, so the log is also the store of bodies and a [`MessageRef`] is all that the machine keeps.

mod record;
mod stream;

pub use crate::command::*;
pub use record::*;
pub use stream::*;

use crate::archive::{Cursor, Malformed};
use crate::{Incarnation, LogTime, NodeId, Position, Unreadable, Version};
use bytes::Bytes;

/// The first byte of every proposal: the version in which its layout last changed.
const ENTRY_VERSION: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub index: u64,
    pub term: u64,
    /// The time that the leader stamped on the entry.
    pub time: LogTime,
    /// A proposal, or nothing in the entry with which a leader begins its term.
    pub data: Bytes,
}

impl Entry {
    pub fn position(&self) -> Position {
        Position { term: self.term, index: self.index }
    }

    /// Roughly what the entry takes in memory.
    pub fn weight(&self) -> usize {
        self.data.len() + 128
    }

    /// The machine runs at least this version from this entry on.
    pub fn version(&self) -> u32 {
        self.data.first().map_or(0, |version| u32::from(*version))
    }

    /// Fails if any of the entry cannot be read.
    pub fn check(&self) -> Result<(), Unreadable> {
        if self.data.is_empty() { Ok(()) } else { Origin::parse(&self.data)?.1.check(crate::READABLE_VERSION) }
    }

    /// Whether the entry is an incarnation's own proposal, and not housekeeping.
    pub fn is_numbered(&self) -> bool {
        Origin::parse(&self.data).is_ok_and(|(origin, _)| origin.number != Origin::UNNUMBERED)
    }

    /// Whether the entry brings back records that the machine has deferred.
    pub fn is_resumption(&self) -> bool {
        let first = Origin::parse(&self.data).ok().and_then(|(_, mut records)| records.next());
        matches!(first, Some(Ok(Record::Command(Command::Host(HostCommand::Resume(_))))))
    }

    pub fn is_checkpoint(&self) -> bool {
        housekeeping_in(&self.data) == Some(GroupCommand::Checkpoint)
    }
}

/// The command of a housekeeping proposal.
fn housekeeping_in(proposal: &[u8]) -> Option<GroupCommand> {
    let (Origin { number: Origin::UNNUMBERED, .. }, mut records) = Origin::parse(proposal).ok()? else { return None };
    if let Ok(Record::Command(Command::Group(command))) = records.next()? { Some(command) } else { None }
}

pub fn configuration_in(proposal: &[u8]) -> Option<Configuration> {
    if let GroupCommand::Reconfigure(configuration) = housekeeping_in(proposal)? { Some(*configuration) } else { None }
}

/// Who made a proposal, and which of theirs it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub node: NodeId,
    pub incarnation: Incarnation,
    /// Counts from 1. The machine applies only the next number, so a proposal may be sent any number of times.
    pub number: u64,
}

impl Origin {
    /// The number of a proposal that does no harm if it is lost or repeated.
    pub const UNNUMBERED: u64 = 0;
    pub const ENCODED_LEN: usize = 25;

    pub fn write(&self, out: &mut Vec<u8>) {
        out.push(ENTRY_VERSION);
        for field in [self.node.0, self.incarnation.0, self.number] {
            out.extend_from_slice(&field.to_be_bytes());
        }
    }

    pub fn parse(proposal: &[u8]) -> Result<(Self, Records<'_>), Unreadable> {
        let mut input = Cursor(proposal);
        match input.u8()? {
            0 => return Err(Malformed("entry: it has no version").into()),
            1..=ENTRY_VERSION => {}
            later => return Err(Unreadable::TooNew(Version::of(later.into()))),
        }
        let origin = Self { node: NodeId(input.u64()?), incarnation: Incarnation(input.u64()?), number: input.u64()? };
        Ok((origin, Records::at(input.0, Self::ENCODED_LEN)))
    }
}
