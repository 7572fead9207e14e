//! Space that is kept in a file and given up when the disk is full, so that acks can still be written and their
//! messages collected.

use crate::{Disk, File, Space};
use parking_lot::Mutex;
use std::any::Any;
use std::io::{ErrorKind, Result};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const RESERVE: &str = "reserve";
/// The reserve per Raft group. An empty segment takes up to 72 KiB, and a group may begin three before it frees one.
const GROUP_BYTES: u64 = 256 << 10;
/// The reserve is released in small steps, since whatever has filled the disk would take any surplus.
const STEP_BYTES: u64 = 4 << 10;

#[derive(Debug)]
pub struct Reserve {
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    state: Mutex<State>,
    was_full: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    file: Option<Arc<dyn File>>,
    bytes: u64,
    /// The reserve's size before anything was drawn from it.
    full_bytes: u64,
    /// The reserve has been drawn on, or is larger than the free space outside it.
    is_short: bool,
    /// How many shortages have begun.
    shortages: u64,
}

impl State {
    fn set_short(&mut self, is_short: bool) {
        self.shortages += u64::from(is_short && !self.is_short);
        self.is_short = is_short;
    }
}

/// The kind of a file, which decides how much of the reserve it may take.
#[derive(Clone, Copy, Debug)]
enum Claim {
    /// A log segment, with the shortage in which it was begun. The alarm was on by then, so it holds no publishes.
    Log(Option<u64>),
    Copy,
    Checkpoint,
    Small,
    /// The store can do without it.
    Journal,
}

impl Reserve {
    pub fn open(disk: Arc<dyn Disk>, directory: &Path) -> Arc<Self> {
        let file = disk.open(&directory.join(RESERVE)).ok();
        let bytes = file.as_ref().and_then(|file| file.size().ok()).unwrap_or(0);
        let mut state = State { file, bytes, full_bytes: bytes, ..State::default() };
        state.set_short(disk.space(directory).is_ok_and(|space| space.free < bytes));
        Arc::new(Self { disk, directory: directory.into(), state: state.into(), was_full: false.into() })
    }

    /// Returns a view of the disk on which a write that finds no room draws on the reserve.
    pub fn disk(self: &Arc<Self>) -> Arc<dyn Disk> {
        Arc::new(Drawing(self.clone()))
    }

    /// Returns the bytes that have been drawn and not put back.
    pub fn shortfall(&self) -> u64 {
        let state = self.state.lock();
        state.full_bytes - state.bytes
    }

    pub fn take_was_full(&self) -> bool {
        self.was_full.swap(false, Ordering::Relaxed)
    }

    /// Sizes the reserve, as far as there is room, for stores with these bytes of segments and of checkpoints.
    /// It shrinks only if those are all the stores.
    pub fn adjust(&self, stores: impl Iterator<Item = (u64, u64)>, are_all: bool, segment_bytes: u64) {
        let can_fill = |space: &Space| space.total < u64::MAX;
        let Some(Space { free, total }) = self.disk.space(&self.directory).ok().filter(can_fill) else { return };
        let (stored, fixed) = stores.fold((0, 0), |(stored, fixed), (segments, checkpoint)| {
            (stored + segments, fixed + GROUP_BYTES + 3 * checkpoint)
        });
        let wanted = (fixed + (segment_bytes / 16 + stored).min(segment_bytes / 2)).min(total / 16);
        let state = &mut *self.state.lock();
        let wanted = if are_all { wanted } else { wanted.max(state.full_bytes) };
        // Half of the free space is left, since the logs may need it just now.
        let bytes = (wanted + wanted / 8).min(total / 16).min(state.bytes + free / 2);
        if state.bytes < wanted && bytes >= state.bytes + STEP_BYTES || state.bytes > 2 * wanted {
            match self.resize(state, bytes) {
                Ok(()) => state.bytes = bytes,
                Err(error) => tracing::debug!("cannot keep a reserve of disk space: {error}"),
            }
        }
        state.full_bytes = state.full_bytes.min(wanted).max(state.bytes);
        state.set_short(state.bytes < state.full_bytes || free < state.bytes);
    }

    /// Takes back what was drawn as soon as a file frees space, before whatever has filled the disk takes it.
    fn refill(&self) {
        let state = &mut *self.state.lock();
        if state.bytes < state.full_bytes
            && let Ok(space) = self.disk.space(&self.directory)
        {
            let bytes = state.full_bytes.min(state.bytes + space.free);
            if bytes > state.bytes && self.resize(state, bytes).is_ok() {
                state.bytes = bytes;
            }
        }
    }

    fn resize(&self, state: &mut State, bytes: u64) -> Result<()> {
        let file = state.file.take().map_or_else(|| self.disk.create(&self.directory.join(RESERVE)), Ok)?;
        let file = state.file.insert(file);
        if bytes > state.bytes { file.allocate(bytes) } else { file.resize(bytes) }
    }

    /// Retries `attempt` while the disk is full and the claim allows a draw. `bytes` is a guess at what it needs.
    fn drawing<T>(&self, claim: Claim, bytes: u64, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(error) if is_for_want_of_room(&error) && self.draw(claim, bytes.max(STEP_BYTES)) => {}
                result => return result,
            }
        }
    }

    fn draw(&self, claim: Claim, bytes: u64) -> bool {
        self.was_full.store(true, Ordering::Relaxed);
        let state = &mut *self.state.lock();
        state.set_short(true);
        let kept = match claim {
            Claim::Log(shortage) if shortage == Some(state.shortages) => 0,
            Claim::Log(_) | Claim::Copy => state.full_bytes / 2,
            Claim::Checkpoint => state.full_bytes / 8,
            Claim::Small => 0,
            Claim::Journal => state.bytes,
        };
        let left = state.bytes.saturating_sub(bytes).max(kept);
        let has_drawn = left < state.bytes && self.resize(state, left).is_ok();
        if has_drawn {
            state.bytes = left;
        }
        has_drawn
    }

    fn claim_of(&self, path: &Path) -> Claim {
        let state = self.state.lock();
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("log") => Claim::Log(state.is_short.then_some(state.shortages)),
            Some("journal") => Claim::Journal,
            Some("bodies") => Claim::Copy,
            Some("checkpoint") => Claim::Checkpoint,
            _ => Claim::Small,
        }
    }
}

fn is_for_want_of_room(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

#[derive(Debug)]
struct Drawing(Arc<Reserve>);

#[derive(Debug)]
struct DrawingFile {
    file: Arc<dyn File>,
    reserve: Arc<Reserve>,
    claim: Claim,
}

impl Drawing {
    fn wrap(&self, path: &Path, file: Arc<dyn File>) -> Arc<dyn File> {
        Arc::new(DrawingFile { file, reserve: self.0.clone(), claim: self.0.claim_of(path) })
    }
}

impl Disk for Drawing {
    fn open(&self, path: &Path) -> Result<Arc<dyn File>> {
        self.0.disk.open(path).map(|file| self.wrap(path, file))
    }

    fn create(&self, path: &Path) -> Result<Arc<dyn File>> {
        self.0.drawing(Claim::Small, 0, || self.0.disk.create(path)).map(|file| self.wrap(path, file))
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.drawing(Claim::Small, 0, || self.0.disk.rename(from, to)).inspect(|()| self.0.refill())
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.0.drawing(Claim::Small, 0, || self.0.disk.remove(path)).inspect(|()| self.0.refill())
    }

    fn list(&self, directory: &Path) -> Result<Vec<String>> {
        self.0.disk.list(directory)
    }

    fn create_directory(&self, directory: &Path) -> Result<()> {
        self.0.disk.create_directory(directory)
    }

    fn remove_directory(&self, directory: &Path) -> Result<()> {
        self.0.disk.remove_directory(directory)
    }

    fn sync_directory(&self, directory: &Path) -> Result<()> {
        self.0.disk.sync_directory(directory)
    }

    fn space(&self, directory: &Path) -> Result<Space> {
        self.0.disk.space(directory)
    }

    fn lock(&self, path: &Path) -> Result<Option<Box<dyn Any + Send + Sync>>> {
        self.0.disk.lock(path)
    }
}

impl File for DrawingFile {
    fn size(&self) -> Result<u64> {
        self.file.size()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read(offset, out)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.reserve.drawing(self.claim, data.len() as u64, || self.file.write(offset, data))
    }

    fn resize(&self, size: u64) -> Result<()> {
        self.reserve.drawing(self.claim, 0, || self.file.resize(size)).inspect(|()| self.reserve.refill())
    }

    fn allocate(&self, size: u64) -> Result<()> {
        self.file.allocate(size)
    }

    /// Never retries, since a failed sync cannot be repeated.
    fn sync(&self) -> Result<()> {
        self.file.sync()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_does_not_shrink_while_some_stores_have_yet_to_open() {
        let directory = tempfile::tempdir().unwrap();
        let size_for = |stores: usize, are_all| {
            let reserve = Reserve::open(Arc::new(crate::OsDisk), directory.path());
            reserve.adjust(std::iter::repeat_n((0, 0), stores), are_all, 0);
            directory.path().join(RESERVE).metadata().unwrap().len()
        };
        let full = size_for(8, true);
        assert!(full >= 8 * GROUP_BYTES && size_for(1, false) >= full && size_for(1, true) < full / 4);
    }
}
