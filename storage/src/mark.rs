//! A note, outside the log, of how far the log has reached.
//!
//! redb cannot tell a damaged last commit from one that a crash cut short, and drops either in silence. The mark shows
//! that something was acknowledged and then lost, and keeps the term and vote when the log is gone altogether.

use crate::error::At;
use crate::{Disk, File, Result, Tail, small_file};
use lockstep_protocol::{BASE_VERSION, Position};
use rkyv::{Archive, Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub const MARK: &str = "mark";

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    pub sequence: u64,
    pub term: u64,
    pub vote: u64,
    pub reached: Position,
}

impl From<&Tail> for Mark {
    fn from(tail: &Tail) -> Self {
        Self { sequence: tail.sequence, term: tail.term, vote: tail.vote, reached: tail.last().max(tail.floor) }
    }
}

pub struct MarkFile {
    path: PathBuf,
    file: Arc<dyn File>,
    written: Mark,
}

impl MarkFile {
    /// Opens the file, and replaces it unless it was `found` to hold `mark`.
    pub fn open(disk: &dyn Disk, directory: &Path, found: Option<Mark>, mark: Mark) -> Result<Self> {
        let path = directory.join(MARK);
        // A write in place is atomic only if it leaves the length alone, and the header of version 1 is shorter.
        let length = small_file::encode(&mark, BASE_VERSION).len() as u64;
        if found != Some(mark) || disk.open(&path).and_then(|file| file.size()).at(&path)? != length {
            small_file::replace(disk, &path, &mark)?;
        }
        Ok(Self { file: disk.open(&path).at(&path)?, path, written: mark })
    }

    /// Overwrites the mark in place: it fits in a sector. Only a new term or vote is worth a second sync.
    pub fn write(&mut self, mark: Mark) -> Result<()> {
        self.file.write(0, &small_file::encode(&mark, BASE_VERSION)).at(&self.path)?;
        if (mark.term, mark.vote) != (self.written.term, self.written.vote) {
            self.file.sync().at(&self.path)?;
        }
        self.written = mark;
        Ok(())
    }
}
