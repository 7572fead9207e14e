//! Storage errors. Only a file whose content is wrong or missing may be called damaged, since it may then be replaced.

use lockstep_protocol::{GroupId, Unreadable, Version};
use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("the data directory {} is in use by another process; stop that one, or choose another --data-dir", .0.display())]
    Locked(PathBuf),
    /// The file is intact, so it is left as it is.
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: Unreadable },
    #[error("cannot read entry {index} of group {group}: {cause}")]
    UnreadableEntry { group: GroupId, index: u64, cause: Unreadable },
    #[error("the cluster runs format version {}, which needs {}; upgrade this node", .0.number, .0.needed_release())]
    TooOld(Version),
    #[error("the data directory {} {objection}", path.display())]
    Unfit { path: PathBuf, objection: String },
    #[error("this node has been removed from its cluster")]
    Removed,
    #[error("cannot mend {}: {cause}", path.display())]
    NotRepairable { path: PathBuf, cause: &'static str },
    #[error("{} is a repair that did not finish; delete it, and run the command again", .0.display())]
    Unfinished(PathBuf),
    /// The store has been closed or reopened.
    #[error("the store is closed")]
    Closed,
}

impl Error {
    pub(crate) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), cause: cause.to_string() }
    }
}

pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;

    /// Like `at`, for a file that has to exist and be whole, so that its absence is damage.
    fn expected_at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { path: path.into(), source })
    }

    fn expected_at(self, path: &Path) -> Result<T> {
        self.map_err(|source| match source.kind() {
            io::ErrorKind::NotFound => Error::damaged(path, "it is missing"),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => {
                Error::damaged(path, source)
            }
            _ => Error::Io { path: path.into(), source },
        })
    }
}
