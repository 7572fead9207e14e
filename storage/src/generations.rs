//! Numbers by which a node's peers can tell that its directory is an old copy, such as a restored volume snapshot.
//!
//! A node raises its generation for each peer from time to time, and tells the peer once that is on disk. So a peer that
//! has heard a higher one than the directory has told knows of a past that the directory lacks.

use crate::{Disk, Error, Result, small_file};
use lockstep_protocol::NodeId;
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::Path;

pub(crate) const GENERATIONS: &str = "generations";

/// More than a node raises a generation in a hundred years.
const LEAP: u64 = 1 << 32;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Generations {
    /// The lowest generation for any peer.
    floor: u64,
    /// The generation told to each peer. With one for all, an old copy could catch up beside a peer that cannot tell.
    told: BTreeMap<NodeId, u64>,
    pub heard: BTreeMap<NodeId, u64>,
}

impl Generations {
    pub fn told(&self, peer: NodeId) -> u64 {
        self.told.get(&peer).map_or(self.floor, |told| self.floor.max(*told))
    }

    pub fn raise(&mut self, peer: NodeId) {
        self.told.insert(peer, self.told(peer) + 1);
    }

    /// Moves past every generation that the lost history can have told any peer, given what one peer heard.
    pub fn leap_past(&mut self, heard: u64) {
        self.floor = self.floor.max(heard) + LEAP;
    }

    pub fn retain(&mut self, is_member: impl Fn(NodeId) -> bool) {
        for all in [&mut self.told, &mut self.heard] {
            all.retain(|peer, _| is_member(*peer));
        }
    }

    /// Reads the file. Damage is no sign of an old copy, so the replacement starts past anything it can have held.
    pub(crate) fn read(disk: &dyn Disk, directory: &Path, names: &[String]) -> Result<Self> {
        if !names.iter().any(|name| name == GENERATIONS) {
            return Ok(Self::default());
        }
        match small_file::read(disk, &directory.join(GENERATIONS)) {
            Err(error @ Error::Damaged { .. }) => {
                tracing::warn!("{error}; writing a new one");
                Ok(Self { floor: 1 << 62, ..Self::default() })
            }
            result => result,
        }
    }
}
