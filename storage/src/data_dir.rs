//! The directory as a whole: its lock, whose it is, and its groups.

use crate::error::At;
use crate::store::{Opening, Recovered, Snapshot, Store};
use crate::{Disk, Error, Result, Space, small_file};
use lockstep_protocol::GroupId;
use parking_lot::Mutex;
use rkyv::{Archive, Deserialize, Serialize};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use uuid::Uuid;

pub(crate) const IDENTITY: &str = "identity";
pub(crate) const LOCK: &str = "lock";
pub(crate) const UNFINISHED: &str = "unfinished-repair";
pub(crate) const GROUP_PREFIX: &str = "group-";

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub node: String,
    /// Sorted. Empty for a node that runs alone.
    pub members: Vec<String>,
    pub directory: Uuid,
    pub cluster: Option<Uuid>,
    /// The directory that each peer had when it was first met. A peer with another has lost its data.
    pub peer_directories: BTreeMap<String, Uuid>,
    /// The groups that have had files here, so that a missing one is noticed.
    pub groups: BTreeSet<GroupId>,
    /// This node once had another directory, and cannot know what it promised then.
    pub history_lost: bool,
}

pub struct DataDir {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    segment_bytes: u64,
    identity: Mutex<Identity>,
    /// The latest store of each group, and the lock on the directory. `None` once closed.
    open: Mutex<Option<Open>>,
}

struct Open {
    stores: BTreeMap<GroupId, Arc<Store>>,
    /// An opening that was already on its way must not bring them back.
    removed: BTreeSet<GroupId>,
    _lock: Box<dyn Any + Send + Sync>,
}

impl DataDir {
    /// Opens the directory, if it belongs to the node and members of `fresh`. A new one gets that identity.
    pub fn open(disk: Arc<dyn Disk>, path: &Path, fresh: Identity, segment_bytes: u64) -> Result<Self> {
        if disk.list(path).is_ok_and(|names| names.iter().any(|name| name == UNFINISHED)) {
            return Err(Error::Unfinished(path.into()));
        }
        Self::open_unchecked(disk, path, fresh, segment_bytes)
    }

    pub(crate) fn open_unchecked(
        disk: Arc<dyn Disk>,
        path: &Path,
        fresh: Identity,
        segment_bytes: u64,
    ) -> Result<Self> {
        disk.create_directory(path).at(path)?;
        let lock = disk.lock(&path.join(LOCK)).at(path)?.ok_or_else(|| Error::Locked(path.into()))?;
        let names = disk.list(path).at(path)?;
        let is_new = !names.iter().any(|name| name == IDENTITY || name.starts_with(GROUP_PREFIX));
        let file = path.join(IDENTITY);
        let identity = match small_file::read::<Identity>(&*disk, &file) {
            Ok(found) if found.node != fresh.node => {
                return Err(Error::OtherNode { path: path.into(), owner: found.node });
            }
            Ok(found) if found.members != fresh.members => {
                let has_joined = found.members.is_empty() || found.cluster.is_some() || found.groups.len() > 1;
                let members = if found.members.is_empty() { found.node } else { found.members.join(", ") };
                return Err(Error::OtherMembers { path: path.into(), members, has_joined });
            }
            Ok(found) => found,
            Err(error @ Error::Damaged { .. }) if is_new || fresh.members.len() > 1 => {
                if !is_new {
                    tracing::warn!("{error}; writing a new one");
                }
                small_file::replace(&*disk, &file, &fresh)?;
                fresh
            }
            Err(error) => return Err(error),
        };
        let open = Mutex::new(Some(Open { stores: BTreeMap::new(), removed: BTreeSet::new(), _lock: lock }));
        Ok(Self { disk, path: path.into(), segment_bytes, identity: Mutex::new(identity), open })
    }

    pub fn identity(&self) -> Identity {
        self.identity.lock().clone()
    }

    /// Returns once the change, if it is one, is durable.
    pub fn update_identity(&self, change: impl FnOnce(&mut Identity)) -> Result<()> {
        let mut identity = self.identity.lock();
        let mut changed = identity.clone();
        change(&mut changed);
        if changed != *identity {
            small_file::replace(&*self.disk, &self.path.join(IDENTITY), &changed)?;
            *identity = changed;
        }
        Ok(())
    }

    /// Opens a group's store, after closing the one that was open and installing `snapshot` if there is one.
    pub fn open_group(&self, group: GroupId, snapshot: Option<Snapshot>) -> Result<(Arc<Store>, Recovered)> {
        let mut open = self.open.lock();
        let stores = &mut open.as_mut().filter(|open| !open.removed.contains(&group)).ok_or(Error::Closed)?.stores;
        let identity = self.identity();
        let (store, recovered) = Store::open(Opening {
            disk: self.disk.clone(),
            directory: self.path.join(format!("{GROUP_PREFIX}{group}")),
            group,
            segment_bytes: self.segment_bytes,
            has_peers: identity.members.len() > 1,
            existed: identity.groups.contains(&group),
            history_lost: identity.history_lost,
            synced: stores.get(&group).map(|previous| previous.close()),
            snapshot,
        })?;
        let store = Arc::new(store);
        stores.insert(group, store.clone());
        self.update_identity(|identity| _ = identity.groups.insert(group))?;
        Ok((store, recovered))
    }

    /// The groups that have files here, or should have.
    pub fn groups(&self) -> Result<BTreeSet<GroupId>> {
        let names = self.disk.list(&self.path).at(&self.path)?;
        Ok(names.iter().filter_map(|name| group_of(name)).chain(self.identity().groups).collect())
    }

    /// Closes a group's store for good, and removes its files. What a crash leaves of them is still among the groups.
    pub fn remove_group(&self, group: GroupId) -> Result<()> {
        let mut open = self.open.lock();
        let Open { stores, removed, .. } = open.as_mut().ok_or(Error::Closed)?;
        removed.insert(group);
        stores.remove(&group).iter().for_each(|store| drop(store.close()));
        // First, so that the next start does not take the missing files for damage.
        self.update_identity(|identity| _ = identity.groups.remove(&group))?;
        let directory = self.path.join(format!("{GROUP_PREFIX}{group}"));
        match self.disk.remove_directory(&directory) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.at(&directory),
        }
    }

    pub fn space(&self) -> Result<Space> {
        self.disk.space(&self.path).at(&self.path)
    }

    /// Waits for the work under way, and releases the directory.
    pub fn close(&self) {
        if let Some(open) = self.open.lock().take() {
            open.stores.values().for_each(|store| drop(store.close()));
        }
    }
}

pub(crate) fn group_of(directory: &str) -> Option<GroupId> {
    directory.strip_prefix(GROUP_PREFIX)?.parse().ok().map(GroupId)
}
