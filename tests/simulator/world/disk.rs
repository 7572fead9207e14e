//! A disk that keeps only what was synced, and can be made to fail.

use fastrand::Rng;
use lockstep_storage::{Disk, File, Space};
use parking_lot::{Mutex, MutexGuard};
use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{Error, ErrorKind, Result};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const PAGE: usize = 4096;
const SECTOR: usize = 512;
const CAPACITY: u64 = 1 << 40;

type Page = Box<[u8; PAGE]>;
type SharedInode = Arc<Mutex<Inode>>;

/// The hardware, which outlives a node's processes.
#[derive(Clone, Debug)]
pub struct Drive(Arc<Mutex<DriveState>>);

#[derive(Debug)]
pub struct DriveState {
    random: Rng,
    names: BTreeMap<PathBuf, SharedInode>,
    durable_names: BTreeMap<PathBuf, SharedInode>,
    unsynced_names: Vec<NameChange>,
    directories: BTreeSet<PathBuf>,
    /// The process stops dead at this many syncs or changes of names from now.
    pub fuse: Option<u32>,
    /// One in this many operations fails.
    pub error_odds: Option<u32>,
    pub free_pages: Option<u64>,
    /// Files of this kind cannot be created.
    pub failing_suffix: Option<&'static str>,
    pub fails_removals: bool,
    pub fails_trims: bool,
    /// The next sync of a file of this kind fails as Linux's does.
    pub failing_sync: Option<&'static str>,
}

/// The files of a drive at one moment, as a volume snapshot has them.
#[derive(Clone)]
pub struct Image(BTreeMap<PathBuf, Inode>, BTreeSet<PathBuf>);

/// A file gets a name, loses one, or both at once.
#[derive(Debug)]
struct NameChange {
    lost: Option<PathBuf>,
    gained: Option<(PathBuf, SharedInode)>,
}

#[derive(Clone, Debug, Default)]
struct Inode {
    len: u64,
    pages: BTreeMap<u64, Page>,
    /// It cannot be read until it is written again.
    bad_page: Option<u64>,
    /// The pages that it has taken without writing them, as only the reserve does.
    allocated: u64,
    durable_len: u64,
    /// What is on the platter, for each page that has changed since the last sync.
    durable_pages: BTreeMap<u64, Option<Page>>,
    /// The same for pages that a failed sync has marked as clean. No sync writes one until it has changed again.
    unwritten_pages: BTreeMap<u64, Option<Page>>,
}

/// One process's view of the drive.
#[derive(Clone, Debug)]
pub struct Mount {
    pub drive: Drive,
    pub is_alive: Arc<AtomicBool>,
}

#[derive(Debug)]
struct OpenFile(Mount, SharedInode);

impl Drive {
    pub fn new(seed: u64) -> Self {
        let (names, durable_names, unsynced_names, directories) = Default::default();
        let (random, fuse, error_odds, free_pages) = (Rng::with_seed(seed), None, None, None);
        Self(Arc::new(Mutex::new(DriveState {
            random,
            names,
            durable_names,
            unsynced_names,
            directories,
            fuse,
            error_odds,
            free_pages,
            failing_suffix: None,
            fails_removals: false,
            fails_trims: false,
            failing_sync: None,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, DriveState> {
        self.0.lock()
    }
}

impl DriveState {
    pub fn used_bytes(&self) -> u64 {
        self.sizes().map(|(_, bytes)| bytes).sum()
    }

    pub fn sizes(&self) -> impl Iterator<Item = (PathBuf, u64)> {
        self.names.iter().map(|(path, inode)| (path.clone(), (inode.lock().pages.len() * PAGE) as u64))
    }

    /// Those that hold something.
    pub fn files(&self) -> Vec<PathBuf> {
        self.names.keys().filter(|path| !path.ends_with("reserve")).cloned().collect()
    }

    /// Each unsynced sector, length and change of names is kept or lost on its own.
    pub fn lose_power(&mut self) {
        let percent_kept = [0, 50, 90, 100][self.random.usize(..4)];
        let mut is_kept = || self.random.u32(..100) < percent_kept;
        for change in std::mem::take(&mut self.unsynced_names).into_iter().filter(|_| is_kept()) {
            change.apply(&mut self.durable_names);
        }
        self.names = self.durable_names.clone();
        self.names.values().for_each(|inode| inode.lock().lose_unsynced(&mut is_kept));
    }

    pub fn image(&self) -> Image {
        Image(
            self.names.iter().map(|(path, inode)| (path.clone(), inode.lock().clone())).collect(),
            self.directories.clone(),
        )
    }

    pub fn restore(&mut self, Image(files, directories): Image) {
        self.names = files.into_iter().map(|(path, inode)| (path, Arc::new(inode.into()))).collect();
        self.directories = directories;
        self.write_back();
    }

    /// As the kernel does in time.
    pub fn write_back(&mut self) {
        self.unsynced_names.clear();
        self.durable_names = self.names.clone();
        self.names.values().for_each(|inode| inode.lock().sync());
    }

    /// Flips a bit in or near data, since most of a page is often padding.
    pub fn flip_bit(&mut self, path: &Path) {
        self.write_back();
        let inode = &mut *self.names[path].lock();
        let offsets = inode.pages.iter().flat_map(|(number, page)| {
            let used = page.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
            (0..used).map(|offset| (*number, offset))
        });
        if let Some((number, offset)) = self.random.choice(offsets.collect::<Vec<_>>()) {
            inode.pages.get_mut(&number).unwrap()[offset] ^= 1 << self.random.u8(..8);
        }
    }

    pub fn spoil_page(&mut self, path: &Path) {
        self.write_back();
        let inode = &mut *self.names[path].lock();
        inode.bad_page = self.random.choice(inode.pages.keys().copied());
    }

    pub fn delete(&mut self, prefix: &Path) {
        self.names.retain(|path, _| !path.starts_with(prefix));
        self.write_back();
    }

    fn give_back(&mut self, pages: u64) {
        self.free_pages = self.free_pages.map(|free| free + pages);
    }

    fn change_name(&mut self, change: NameChange) {
        let replaced = change.gained.as_ref().and_then(|(path, _)| self.names.get(path));
        self.give_back(replaced.map_or(0, |inode| inode.lock().taken_pages()));
        change.apply(&mut self.names);
        self.unsynced_names.push(change);
    }
}

impl NameChange {
    fn apply(&self, names: &mut BTreeMap<PathBuf, SharedInode>) {
        self.lost.iter().for_each(|path| drop(names.remove(path)));
        names.extend(self.gained.clone());
    }

    fn is_in(&self, directory: &Path) -> bool {
        self.lost.as_ref().or(self.gained.as_ref().map(|(path, _)| path)).and_then(|path| path.parent())
            == Some(directory)
    }
}

impl Inode {
    fn page_mut(&mut self, number: u64) -> &mut Page {
        self.bad_page.take_if(|bad| *bad == number);
        self.durable_pages.extend(self.unwritten_pages.remove_entry(&number));
        self.durable_pages.entry(number).or_insert_with(|| self.pages.get(&number).cloned());
        self.pages.entry(number).or_insert_with(|| Box::new([0; PAGE]))
    }

    fn taken_pages(&self) -> u64 {
        self.pages.len() as u64 + self.allocated
    }

    fn resize(&mut self, len: u64) {
        self.allocated = self.allocated.min(len.div_ceil(PAGE as u64));
        self.durable_pages.extend(self.unwritten_pages.split_off(&len.div_ceil(PAGE as u64)));
        for (number, page) in self.pages.split_off(&len.div_ceil(PAGE as u64)) {
            self.durable_pages.entry(number).or_insert(Some(page));
        }
        if self.pages.contains_key(&(len / PAGE as u64)) {
            self.page_mut(len / PAGE as u64)[len as usize % PAGE..].fill(0);
        }
        self.len = len;
    }

    fn sync(&mut self) {
        self.durable_len = self.len;
        self.durable_pages.clear();
    }

    fn mark_clean(&mut self) {
        self.unwritten_pages.append(&mut self.durable_pages);
    }

    fn lose_unsynced(&mut self, mut is_kept: impl FnMut() -> bool) {
        self.durable_pages.append(&mut self.unwritten_pages);
        for (number, old) in std::mem::take(&mut self.durable_pages) {
            let old = old.unwrap_or_else(|| Box::new([0; PAGE]));
            let page = self.pages.entry(number).or_insert_with(|| old.clone());
            for start in (0..PAGE).step_by(SECTOR).filter(|_| !is_kept()) {
                page[start..start + SECTOR].copy_from_slice(&old[start..start + SECTOR]);
            }
        }
        self.resize(if is_kept() { self.len } else { self.durable_len });
        self.sync();
    }
}

impl Mount {
    fn operation(&self) -> Result<MutexGuard<'_, DriveState>> {
        let mut drive = self.drive.lock();
        if !self.is_alive.load(Ordering::Relaxed) {
            return Err(Error::other("the process is dead"));
        }
        if drive.error_odds.is_some_and(|odds| drive.random.u32(..odds) == 0) {
            return Err(Error::other("injected I/O error"));
        }
        Ok(drive)
    }

    /// An operation just before which it is worth dying.
    fn milestone(&self) -> Result<MutexGuard<'_, DriveState>> {
        let mut drive = self.drive.lock();
        if drive.fuse == Some(0) {
            self.is_alive.store(false, Ordering::Relaxed);
        }
        drive.fuse = drive.fuse.and_then(|fuse| fuse.checked_sub(1));
        drop(drive);
        self.operation()
    }
}

impl Disk for Mount {
    fn open(&self, path: &Path) -> Result<Arc<dyn File>> {
        let inode = self.operation()?.names.get(path).cloned().ok_or(ErrorKind::NotFound)?;
        Ok(Arc::new(OpenFile(self.clone(), inode)))
    }

    fn create(&self, path: &Path) -> Result<Arc<dyn File>> {
        if self.drive.lock().failing_suffix.is_some_and(|suffix| path.extension() == Some(suffix.as_ref())) {
            return Err(ErrorKind::StorageFull.into());
        }
        let inode = SharedInode::default();
        self.milestone()?.change_name(NameChange { lost: None, gained: Some((path.into(), inode.clone())) });
        Ok(Arc::new(OpenFile(self.clone(), inode)))
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let mut drive = self.milestone()?;
        let inode = drive.names.get(from).cloned().ok_or(ErrorKind::NotFound)?;
        drive.change_name(NameChange { lost: Some(from.into()), gained: Some((to.into(), inode)) });
        Ok(())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let mut drive = self.milestone()?;
        if drive.fails_removals {
            return Err(Error::other("injected I/O error"));
        }
        let freed = drive.names.get(path).ok_or(ErrorKind::NotFound)?.lock().taken_pages();
        drive.give_back(freed);
        drive.change_name(NameChange { lost: Some(path.into()), gained: None });
        Ok(())
    }

    fn list(&self, directory: &Path) -> Result<Vec<String>> {
        let drive = self.operation()?;
        let below = drive.names.keys().filter_map(|path| path.strip_prefix(directory).ok()?.iter().next()?.to_str());
        let names: BTreeSet<_> = below.map(String::from).collect();
        if drive.directories.contains(directory) { Ok(Vec::from_iter(names)) } else { Err(ErrorKind::NotFound.into()) }
    }

    fn create_directory(&self, directory: &Path) -> Result<()> {
        self.operation()?.directories.insert(directory.into());
        Ok(())
    }

    fn remove_directory(&self, directory: &Path) -> Result<()> {
        self.list(directory)?.iter().try_for_each(|name| self.remove(&directory.join(name)))?;
        // It cannot go before its files have.
        self.sync_directory(directory)?;
        self.operation()?.directories.remove(directory);
        Ok(())
    }

    fn sync_directory(&self, directory: &Path) -> Result<()> {
        let drive = &mut *self.milestone()?;
        drive
            .unsynced_names
            .extract_if(.., |change| change.is_in(directory))
            .for_each(|it| it.apply(&mut drive.durable_names));
        Ok(())
    }

    fn space(&self, _: &Path) -> Result<Space> {
        Ok(Space { free: self.operation()?.free_pages.map_or(CAPACITY, |free| free * PAGE as u64), total: CAPACITY })
    }

    fn lock(&self, _: &Path) -> Result<Option<Box<dyn Any + Send + Sync>>> {
        Ok(Some(Box::new(())))
    }
}

impl File for OpenFile {
    fn size(&self) -> Result<u64> {
        self.0.operation().map(|_drive| self.1.lock().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let (_drive, inode) = (self.0.operation()?, self.1.lock());
        if offset.saturating_add(out.len() as u64) > inode.len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        for (number, within, range) in spans(offset, out.len()) {
            match inode.pages.get(&number) {
                _ if inode.bad_page == Some(number) => return Err(Error::new(ErrorKind::InvalidData, "a bad sector")),
                Some(page) => out[range.clone()].copy_from_slice(&page[within..within + range.len()]),
                None => out[range].fill(0),
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let (mut drive, mut inode) = (self.0.operation()?, self.1.lock());
        for (number, within, range) in spans(offset, data.len()) {
            if let Some(free) = drive.free_pages.as_mut().filter(|_| !inode.pages.contains_key(&number)) {
                *free = free.checked_sub(1).ok_or(ErrorKind::StorageFull)?;
            }
            inode.len = inode.len.max(offset + range.end as u64);
            inode.page_mut(number)[within..within + range.len()].copy_from_slice(&data[range]);
        }
        Ok(())
    }

    fn resize(&self, size: u64) -> Result<()> {
        let (mut drive, mut inode) = (self.0.operation()?, self.1.lock());
        if drive.fails_trims && size < inode.len {
            return Err(Error::other("injected I/O error"));
        }
        let before = inode.taken_pages();
        inode.resize(size);
        drive.give_back(before - inode.taken_pages());
        Ok(())
    }

    fn allocate(&self, size: u64) -> Result<()> {
        let (mut drive, mut inode, pages) = (self.0.operation()?, self.1.lock(), size.div_ceil(PAGE as u64));
        if let Some(free) = &mut drive.free_pages {
            *free = free.checked_sub(pages - inode.allocated).ok_or(ErrorKind::StorageFull)?;
        }
        (inode.allocated, inode.len) = (pages, size);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        let error = match self.0.milestone() {
            Ok(mut drive) => {
                let is_named = |suffix: &str| {
                    drive
                        .names
                        .iter()
                        .any(|(path, it)| Arc::ptr_eq(it, &self.1) && path.extension() == Some(suffix.as_ref()))
                };
                if drive.failing_sync.is_some_and(is_named) {
                    drive.failing_sync = None;
                    self.1.lock().mark_clean();
                    return Err(Error::other("injected I/O error"));
                }
                self.1.lock().sync();
                return Ok(());
            }
            Err(error) => error,
        };
        // A kernel may forget the pages that it failed to write, or go on showing them as if it had written them.
        let mut drive = self.0.drive.lock();
        match self.0.is_alive.load(Ordering::Relaxed).then(|| drive.random.u8(..3)) {
            Some(0) => self.1.lock().lose_unsynced(|| drive.random.bool()),
            Some(1) => self.1.lock().mark_clean(),
            _ => {}
        }
        Err(error)
    }
}

/// Splits an access into its pages: the page's number, the offset in it, and the range of the buffer.
fn spans(offset: u64, len: usize) -> impl Iterator<Item = (u64, usize, std::ops::Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (position, start) = (offset + done as u64, done);
        let within = position as usize % PAGE;
        done = len.min(done + PAGE - within);
        (start < len).then_some((position / PAGE as u64, within, start..done))
    })
}
