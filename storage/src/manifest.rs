//! Which files make up a group's store. Replacing the manifest is what makes any change of files take effect.

use crate::{Checkpoint, Tail};
use lockstep_protocol::Position;
use rkyv::{Archive, Deserialize, Serialize};

pub const MANIFEST: &str = "manifest";

/// The `last` of the segment that is being appended to.
pub const OPEN_ENDED: u64 = u64::MAX;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub struct Manifest {
    /// The latest checkpoint on which the replicas agreed. Recovery starts from it.
    pub base: Option<Checkpoint>,
    /// Every entry after this position is stored whole.
    pub log_start: Position,
    /// The segments in order of index, without overlap.
    pub parts: Vec<Part>,
    /// The end of the log, while no part is open-ended.
    pub tail: Tail,
    /// The files of a damaged store or of an incomplete snapshot. They are kept until the replica has caught up.
    pub set_aside: Vec<String>,
}

/// A segment, and the range of indexes that are read from it. It may also hold entries that have been superseded.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub file: u64,
    pub first: u64,
    pub last: u64,
    /// The segment holds only the messages that were live when it was written.
    pub thin: bool,
    /// The segment's size, which is zero while it is open-ended.
    pub bytes: u64,
}

impl Part {
    pub fn name(&self) -> String {
        format!("{:010}.{}", self.file, if self.thin { "bodies" } else { "log" })
    }
}

/// Returns the number at the start of the name of a segment, a spare, a checkpoint or a journal that was set aside.
pub fn file_number(name: &str) -> Option<u64> {
    let (number, kind) = name.split_once('.')?;
    matches!(kind, "log" | "bodies" | "checkpoint" | "spare" | "journal").then(|| number.parse().ok())?
}

impl Manifest {
    pub fn position_of(&self, index: u64) -> Option<usize> {
        let position = self.parts.partition_point(|part| part.last < index);
        self.parts.get(position).is_some_and(|part| part.first <= index).then_some(position)
    }

    pub fn part_with(&self, index: u64) -> Option<Part> {
        self.position_of(index).map(|position| self.parts[position])
    }

    pub fn open_part(&self) -> Option<Part> {
        self.parts.last().copied().filter(|part| part.last == OPEN_ENDED)
    }

    pub fn base_index(&self) -> u64 {
        self.base.map_or(0, |base| base.info.position.index)
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        let parts = self.parts.iter().map(Part::name);
        parts.chain(self.base.map(|base| base.name())).chain(self.set_aside.iter().cloned())
    }
}
