//! Marking an entry as not to be applied, since applying it stops its virtual host.

use super::GroupFiles;
use crate::data_dir::{IDENTITY, group_path, lock};
use crate::error::At;
use crate::{Disk, Error, Identity, Result, small_file};
use lockstep_protocol::{GroupId, log::Entry};
use std::path::Path;

/// Marks the entry in the identity file and returns it. The entry stays in the log.
pub fn set_aside(disk: &dyn Disk, path: &Path, group: GroupId, index: u64) -> Result<Entry> {
    let refuse = |cause| Error::NotRepairable { path: path.into(), cause };
    if !disk.list(path).at(path)?.iter().any(|name| name == IDENTITY) {
        return Err(refuse("it is not a data directory; check --data-dir"));
    }
    let _lock = lock(disk, path)?;
    let (mut identity, version): (Identity, _) = small_file::read_with_version(disk, &path.join(IDENTITY))?;
    if !identity.groups.contains(&group) {
        return Err(refuse("it has no replica of that group"));
    }
    let mut files = GroupFiles::survey(disk, &group_path(path, group))?;
    if files.checkpoint.as_ref().is_some_and(|state| state.position().index >= index) {
        return Err(refuse("that entry has been applied, and a checkpoint has its result"));
    }
    let entry = files.whole(index)?.ok_or_else(|| refuse("its log has no such entry"))?;
    if lockstep_protocol::log::configuration_in(&entry.data).is_some() {
        return Err(refuse("that entry changes the group's replicas, which cannot be left out"));
    }
    identity.set_aside.insert((group, index));
    small_file::replace_with_version(disk, &path.join(IDENTITY), &identity, version).map(|()| entry)
}
