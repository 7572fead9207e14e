//! Where a log ends, and what its replica has promised.

use lockstep_protocol::log::{Configuration, Entry, configuration_in};
use lockstep_protocol::{LogTime, Position};
use rkyv::{Archive, Deserialize, Serialize};

/// The log's state, which is written with every commit so that opening a log reads one record.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Tail {
    /// Counts commits. Unlike the last index it never goes down, so a lower one means that something was lost.
    pub sequence: u64,
    pub term: u64,
    pub vote: u64,
    /// A lower bound on the commit index.
    pub commit: u64,
    pub last_index: u64,
    /// The first index of each term in the log.
    pub terms: Vec<Position>,
    /// The last Raft configuration known to be committed and any after it, by index. The founders' is at 0.
    pub configurations: Vec<(u64, Configuration)>,
    /// How far the log reached before part of it was lost. Until it is back there, it cannot decide a vote.
    pub floor: Position,
    /// The group's clock and this machine's wall clock, read together.
    pub time: LogTime,
    pub wall_millis: u64,
}

impl Tail {
    pub fn last(&self) -> Position {
        Position { term: self.terms.last().map_or(0, |run| run.term), index: self.last_index }
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        if index > self.last_index {
            return None;
        }
        self.terms.iter().rfind(|run| run.index <= index).map(|run| run.term).or((index == 0).then_some(0))
    }

    /// Adds entries, which replace any at their indexes and after.
    pub fn extend(&mut self, entries: &[Entry]) {
        let Some(first) = entries.first() else { return };
        self.terms.retain(|run| run.index < first.index);
        self.configurations.retain(|(index, _)| *index < first.index);
        for entry in entries {
            self.configurations.extend(configuration_in(&entry.data).map(|configuration| (entry.index, configuration)));
            if self.terms.last().is_none_or(|run| run.term != entry.term) {
                self.terms.push(entry.position());
            }
            self.last_index = entry.index;
        }
    }

    /// Forgets the terms that ended before `index`, and the Raft configurations that cannot come back.
    pub fn trim(&mut self, index: u64) {
        let ended = self.terms.iter().rposition(|run| run.index <= index).unwrap_or(0);
        self.terms.drain(..ended);
        let superseded = self.configurations.iter().rposition(|(at, _)| *at <= index.max(self.commit)).unwrap_or(0);
        self.configurations.drain(..superseded);
    }

    /// Records a checkpoint's Raft configuration, whose entry may never have been in this log.
    pub(crate) fn configure_at(&mut self, index: u64, configuration: &Configuration) {
        self.configurations.retain(|(at, _)| (index + 1..=self.last_index).contains(at));
        self.configurations.insert(0, (index, configuration.clone()));
    }
}
