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
    #[error(
        "{} has format version {found}, and this Lockstep reads up to {}; upgrade Lockstep",
        path.display(),
        crate::FORMAT_VERSION
    )]
    Newer { path: PathBuf, found: u32 },
    #[error(
        "the data directory {} belongs to node '{owner}'; start it with --node {owner}, or choose another --data-dir",
        path.display()
    )]
    OtherNode { path: PathBuf, owner: String },
    #[error(
        "the data directory {} belongs to a cluster of [{members}]; {}",
        path.display(),
        if *has_joined { "give it the --peers it had, or choose another --data-dir" } else { "it never joined that cluster, so delete it if --peers is right now" }
    )]
    OtherMembers { path: PathBuf, members: String, has_joined: bool },
    #[error("cannot repair {}: {cause}", path.display())]
    NotRepairable { path: PathBuf, cause: &'static str },
    #[error("{} is a repair that did not finish; delete it, and run `lockstep repair` again", .0.display())]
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

    /// For a file that has to be there and whole, so that its absence is damage.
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
