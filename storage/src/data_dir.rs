//! The data directory as a whole: its lock, its identity, and the stores of its Raft groups.

use crate::error::At;
use crate::generations::{GENERATIONS, Generations};
use crate::migration::check_readable;
use crate::reserve::Reserve;
use crate::store::{Opening, Recovered, Snapshot, Store};
use crate::{Disk, Error, Identity, Result, Space, small_file};
use lockstep_protocol::log::{Configuration, Entry};
use lockstep_protocol::{BASE_VERSION, GroupId, Version};
use parking_lot::{Mutex, RwLock};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) const IDENTITY: &str = "identity";
/// A copy of the identity as of the last change of members, for a member whose flags do not give its node id.
const IDENTITY_COPY: &str = "identity-copy";
const LOCK: &str = "lock";
pub(crate) const UNFINISHED: &str = "unfinished-repair";
const GROUP_PREFIX: &str = "group-";

pub struct DataDir {
    pub(crate) disk: Arc<dyn Disk>,
    reserve: Arc<Reserve>,
    pub(crate) path: PathBuf,
    segment_bytes: u64,
    identity: Mutex<Identity>,
    /// The generations as they are on disk. `None` once closed.
    generations: Mutex<Option<Generations>>,
    /// The latest store of each group, and the lock on the directory. `None` once closed.
    open: Mutex<Option<Open>>,
    /// Held for reading while files are changed that no open store has, so that closing waits for that.
    pub(crate) working: RwLock<()>,
}

struct Open {
    stores: BTreeMap<GroupId, Arc<Store>>,
    /// The removed groups, which an opening that was already under way must not bring back.
    removed: BTreeSet<GroupId>,
    _lock: Box<dyn Any + Send + Sync>,
}

impl DataDir {
    /// Opens the directory if it fits `fresh`, the identity that the flags imply. A new directory gets that identity.
    ///
    /// The machine version in `fresh.members` has to be the latest that this node supports.
    pub fn open(disk: Arc<dyn Disk>, path: &Path, fresh: Identity, segment_bytes: u64) -> Result<Self> {
        if disk.list(path).is_ok_and(|names| names.iter().any(|name| name == UNFINISHED)) {
            return Err(Error::Unfinished(path.into()));
        }
        Self::open_unchecked(disk, path, fresh, segment_bytes)
    }

    pub(crate) fn open_unchecked(
        disk: Arc<dyn Disk>,
        path: &Path,
        mut fresh: Identity,
        segment_bytes: u64,
    ) -> Result<Self> {
        disk.create_directory(path).at(path)?;
        let lock = lock(&*disk, path)?;
        let reserve = Reserve::open(disk, path);
        let disk = reserve.disk();
        let names = disk.list(path).at(path)?;
        let is_new = !names.iter().any(|name| name == IDENTITY || name.starts_with(GROUP_PREFIX));
        let file = path.join(IDENTITY);
        let have = std::mem::take(&mut fresh.members.machine_version);
        let mut found = small_file::read_with_version::<Identity>(&*disk, &file);
        if let Err(error @ Error::Damaged { .. }) = &found
            && let Ok((copy, version)) = small_file::read_with_version::<Identity>(&*disk, &path.join(IDENTITY_COPY))
        {
            tracing::warn!("{error}; using its copy");
            let copy = Identity { groups: names.iter().filter_map(|name| group_of(name)).collect(), ..copy };
            found = small_file::replace_with_version(&*disk, &file, &copy, version).map(|()| (copy, version));
        }
        let (identity, version) = match found {
            Ok((_, version)) if version > have.max(BASE_VERSION) => return Err(Error::TooOld(Version::of(version))),
            Ok((found, _)) if let Some(objection) = found.objection_to(&fresh) => {
                return Err(Error::Unfit { path: path.into(), objection });
            }
            Ok(found) => found,
            Err(error @ Error::Damaged { .. }) if is_new || fresh.founders.len() > 1 => {
                if !is_new {
                    tracing::warn!("{error}; writing a new one");
                }
                fresh.save(&*disk, &file)?;
                (fresh, BASE_VERSION)
            }
            Err(error) => return Err(error),
        };
        let open = Mutex::new(Some(Open { stores: BTreeMap::new(), removed: BTreeSet::new(), _lock: lock }));
        let generations = Mutex::new(Some(Generations::read(&*disk, path, &names)?));
        let identity = Mutex::new(identity);
        let directory =
            Self { disk, reserve, path: path.into(), segment_bytes, identity, generations, open, working: ().into() };
        if version < BASE_VERSION {
            let identity = directory.identity();
            check_readable(&identity, |group| directory.opening(group))?;
            identity.save(&*directory.disk, &file)?;
            tracing::info!(
                "{} now has format version {BASE_VERSION}, which Lockstep 0.1.0 cannot open",
                path.display()
            );
        }
        Ok(directory)
    }

    pub fn identity(&self) -> Identity {
        self.identity.lock().clone()
    }

    /// Changes the identity, and returns once any change is durable.
    pub fn update_identity(&self, change: impl FnOnce(&mut Identity)) -> Result<()> {
        let mut identity = self.identity.lock();
        let mut changed = identity.clone();
        change(&mut changed);
        if changed.founders.len() <= 1 && changed.has_had_peers && changed.members != identity.members {
            changed.save(&*self.disk, &self.path.join(IDENTITY_COPY))?;
        }
        if changed != *identity {
            changed.save(&*self.disk, &self.path.join(IDENTITY))?;
            *identity = changed;
        }
        Ok(())
    }

    pub fn generations(&self) -> Generations {
        self.generations.lock().clone().unwrap_or_default()
    }

    /// Changes the generations durably, and returns them as they then are.
    pub fn update_generations(&self, change: impl FnOnce(&mut Generations)) -> Result<Generations> {
        let mut generations = self.generations.lock();
        let mut changed = generations.clone().ok_or(Error::Closed)?;
        change(&mut changed);
        small_file::replace(&*self.disk, &self.path.join(GENERATIONS), &changed)?;
        Ok(generations.insert(changed).clone())
    }

    /// Opens a group's store, after closing the one that was open and installing `snapshot` if there is one.
    ///
    /// A new store votes at once only if it is given the group's `founders`.
    pub fn open_group(
        &self,
        group: GroupId,
        founders: Option<Configuration>,
        snapshot: Option<Snapshot>,
    ) -> Result<(Arc<Store>, Recovered)> {
        let mut open = self.open.lock();
        let stores = &mut open.as_mut().filter(|open| !open.removed.contains(&group)).ok_or(Error::Closed)?.stores;
        let opening = self.opening(group);
        let synced = stores.get(&group).map(|previous| previous.close());
        let (store, recovered) = Store::open(Opening { synced, founders, snapshot, ..opening })?;
        let store = Arc::new(store);
        stores.insert(group, store.clone());
        self.update_identity(|identity| _ = identity.groups.insert(group))?;
        Ok((store, recovered))
    }

    pub(crate) fn opening(&self, group: GroupId) -> Opening {
        let identity = self.identity();
        Opening {
            disk: self.disk.clone(),
            directory: group_path(&self.path, group),
            group,
            segment_bytes: self.segment_bytes,
            has_peers: identity.has_peers() && !identity.unshared.contains(&group),
            existed: identity.groups.contains(&group),
            history_lost: identity.history_lost || identity.forgotten.contains(&group),
            synced: None,
            founders: None,
            snapshot: None,
        }
    }

    /// Returns the Raft groups that have files here, or should have.
    pub fn groups(&self) -> Result<BTreeSet<GroupId>> {
        let names = self.disk.list(&self.path).at(&self.path)?;
        Ok(names.iter().filter_map(|name| group_of(name)).chain(self.identity().groups).collect())
    }

    /// Closes a group's store until [`Self::expect_group`], and removes its files.
    /// If a crash leaves some of the files, [`Self::groups`] still lists the group.
    pub fn remove_group(&self, group: GroupId) -> Result<()> {
        let _working = self.working.read_recursive();
        self.close_group(group)?;
        // The identity changes first, so that the next start does not take the missing files for damage.
        self.update_identity(|identity| _ = identity.groups.remove(&group))?;
        let directory = group_path(&self.path, group);
        match self.disk.remove_directory(&directory) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.at(&directory),
        }
    }

    /// Keeps a copy of an entry that has been set aside, for a report of the bug.
    pub fn keep_copy(&self, group: GroupId, entry: &Entry) -> Result<()> {
        let path = self.path.join(format!("set-aside-{group}-{}", entry.index));
        self.disk.create(&path).and_then(|file| file.write(0, &entry.data)).at(&path)
    }

    pub(crate) fn close_group(&self, group: GroupId) -> Result<()> {
        let mut open = self.open.lock();
        let Open { stores, removed, .. } = open.as_mut().ok_or(Error::Closed)?;
        removed.insert(group);
        stores.remove(&group).iter().for_each(|store| drop(store.close()));
        Ok(())
    }

    /// Lets a group that was removed be opened again.
    pub fn expect_group(&self, group: GroupId) {
        self.open.lock().iter_mut().for_each(|open| _ = open.removed.remove(&group));
    }

    /// Returns the free space outside the reserve, after bringing the reserve to its proper size if possible.
    pub fn space(&self) -> Result<Space> {
        // The lock is held while a group opens, which can take long.
        if let Some(open) = self.open.try_lock()
            && let Some(Open { stores, .. }) = &*open
        {
            let are_all = self.identity().groups.iter().all(|group| stores.contains_key(group));
            self.reserve.adjust(stores.values().map(|store| store.size()), are_all, self.segment_bytes);
        }
        let space = self.disk.space(&self.path).at(&self.path)?;
        Ok(Space { free: space.free.saturating_sub(self.reserve.shortfall()), ..space })
    }

    /// Whether the disk has been found full since the last call.
    pub fn take_news_of_shortage(&self) -> bool {
        self.reserve.take_was_full()
    }

    /// Waits for the work under way, and releases the directory.
    pub fn close(&self) {
        let _idle = self.working.write();
        self.generations.lock().take();
        if let Some(open) = self.open.lock().take() {
            open.stores.values().for_each(|store| drop(store.close()));
        }
    }
}

pub(crate) fn group_of(directory: &str) -> Option<GroupId> {
    directory.strip_prefix(GROUP_PREFIX)?.parse().ok().map(GroupId)
}

pub(crate) fn group_path(path: &Path, group: GroupId) -> PathBuf {
    path.join(format!("{GROUP_PREFIX}{group}"))
}

/// Locks a data directory until the result is dropped.
pub(crate) fn lock(disk: &dyn Disk, path: &Path) -> Result<Box<dyn Any + Send + Sync>> {
    disk.lock(&path.join(LOCK)).at(path)?.ok_or_else(|| Error::Locked(path.into()))
}
