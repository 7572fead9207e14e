//! Taking over a data directory that Lockstep 0.1.0 wrote.
//!
//! Its segments stay as they are, since messages are found by their places in them. Its checkpoints are converted as
//! they are read, until the next ones replace them. So a migration only has to prove that all of that can be read, and
//! then to mark the directory, which is one rename: up to that rename no file has changed, and 0.1.0 still opens it.

use crate::store::Opening;
use crate::{Error, Identity, Result};
use lockstep_protocol::GroupId;

pub(crate) fn check_readable(identity: &Identity, opening: impl Fn(GroupId) -> Opening) -> Result<()> {
    for &group in &identity.groups {
        let opening = opening(group);
        let has_peers = opening.has_peers;
        let checked = opening.for_each_unapplied(|entry| match entry.check() {
            Err(cause) if !identity.set_aside.contains(&(group, entry.index)) => {
                Err(Error::UnreadableEntry { group, index: entry.index, cause })
            }
            _ => Ok(()),
        });
        match checked {
            // The replica finds this again when it opens, and then mends itself from its peers.
            Err(Error::Damaged { .. }) if has_peers => {}
            result => result?,
        }
    }
    Ok(())
}
