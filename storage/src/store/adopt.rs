//! Taking files that are already here into a snapshot, so that their messages need neither a transfer nor room.

use super::read::digest_of;
use super::{Snapshot, Store};
use crate::Result;
use crate::manifest::{Part, file_number};
use crate::segment::Segment;
use lockstep_protocol::Digest;
use lockstep_protocol::message::MessageRef;
use std::ops::RangeInclusive;

/// A file that may hold all the messages that a snapshot needs of some entries.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    part: Part,
    /// The file was set aside, so nothing says that its entries were ever committed.
    pub is_set_aside: bool,
}

impl Candidate {
    pub fn indexes(&self) -> RangeInclusive<u64> {
        self.part.first..=self.part.last
    }
}

impl Snapshot {
    /// Adds the file to the snapshot. `needed` are all the messages that the snapshot needs from some range of entries.
    pub fn adopt(&mut self, candidate: Candidate, needed: &[MessageRef]) {
        if let (Some(first), Some(last)) = (needed.first(), needed.last()) {
            self.parts.push(Part { first: first.index, last: last.index, ..candidate.part });
        }
    }
}

impl Store {
    /// Returns the sealed parts that end by this index and the files that are set aside, ordered by first entry.
    pub fn candidates(&self, index: u64) -> Result<Vec<Candidate>> {
        self.operate(|| {
            let manifest = self.manifest();
            let sealed = manifest.parts.iter().filter(|part| part.last <= index);
            let mut all = Vec::from_iter(sealed.map(|&part| Candidate { part, is_set_aside: false }));
            let set_aside = manifest.set_aside.iter().filter_map(|name| self.describe(name));
            all.extend(set_aside.map(|part| Candidate { part, is_set_aside: true }));
            all.sort_by_key(|candidate| candidate.part.first);
            Ok(all)
        })
    }

    /// Returns the digest of each run of messages, if the file has all of them and no damage anywhere.
    pub fn digests_in(&self, candidate: Candidate, runs: &[Vec<MessageRef>]) -> Result<Option<Vec<Digest>>> {
        let segment = Segment::existing(self.disk.clone(), self.directory.join(candidate.part.name()), true);
        let read = || {
            let digests: Option<_> =
                runs.iter().map(|run| digest_of(run, |span| segment.bodies(span))).collect::<Result<_>>()?;
            // The file's last sync may have failed.
            if digests.is_some() && candidate.is_set_aside && segment.is_recovered() {
                segment.write_again()?;
            }
            Result::Ok(digests)
        };
        self.operate(|| Ok(read().unwrap_or_default()))
    }

    /// Returns the part that a file would be, or `None` if it is no segment or cannot be read.
    fn describe(&self, name: &str) -> Option<Part> {
        let (file, path) = (file_number(name)?, self.directory.join(name));
        let bytes = self.disk.open(&path).and_then(|file| file.size()).ok()?;
        let segment = Segment::existing(self.disk.clone(), path, false);
        let part =
            Some(Part { file, first: 0, last: 0, thin: segment.is_thin(), bytes }).filter(|it| it.name() == name)?;
        let (first, last) = segment.extent().ok()?.into_inner();
        Some(Part { first, last, ..part })
    }
}
