//! Founds a virtual host's new Raft group from an old replica in a running node's directory.

use super::group_files::GroupFiles;
use super::{Open, replay, save};
use crate::data_dir::group_path;
use crate::store::Opening;
use crate::{DataDir, Disk, Identity, Result, Store};
use lockstep_protocol::GroupId;
use std::path::Path;
use std::sync::Arc;

impl DataDir {
    /// Founds `group` with what the latest of these Raft groups has left here, if any has, and gives that one up.
    ///
    /// The identity changes last and in one step, so after a crash the copy is either complete or made again.
    pub fn recover_group(&self, earlier: &[GroupId], group: GroupId) -> Result<()> {
        let _working = self.working.read();
        let identity = self.identity();
        let old = earlier.iter().copied().rfind(|old| self.has_log(*old));
        let Some(old) = old.filter(|_| !identity.groups.contains(&group)) else { return Ok(()) };
        self.close_group(old)?;
        self.remove_group(group)?;
        let open = |founders, snapshot| {
            let opening = Opening { founders, snapshot, has_peers: false, history_lost: false, ..self.opening(group) };
            Store::open(opening).map(|(store, _)| Arc::new(store))
        };
        if let Err(error) = copy_group(&*self.disk, &self.path, old, &identity, open) {
            return self.remove_group(group).and(Err(error));
        }
        self.update_identity(|identity| {
            identity.groups.retain(|held| !earlier.contains(held));
            identity.groups.insert(group);
        })
    }

    /// Whether this node has a replica of the Raft group that has ever had an entry. A damaged one may have.
    pub fn has_log(&self, group: GroupId) -> bool {
        let is_blank = |files: GroupFiles| files.last_index == 0 && !files.is_end_unknown;
        self.identity().groups.contains(&group)
            && !GroupFiles::survey(&*self.disk, &group_path(&self.path, group)).is_ok_and(is_blank)
    }
}

/// Salvages a Raft group of the directory into the store that `open` gives, with the node as its only member.
fn copy_group(disk: &dyn Disk, path: &Path, group: GroupId, identity: &Identity, open: impl Open) -> Result<()> {
    let mut files = GroupFiles::survey(disk, &group_path(path, group))?;
    let mut salvaged = replay(group, &mut files, identity)?;
    salvaged.state.give_to(identity.id);
    save(&mut salvaged, &mut files, open)?;
    let (index, holes, lost) =
        (files.last_index, salvaged.lost_entries.len(), salvaged.lost_messages.values().sum::<u64>());
    tracing::warn!(
        "recovered group {group} up to entry {index}, with {holes} holes in its log and {lost} damaged messages"
    );
    Ok(())
}
