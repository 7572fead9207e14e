//! Format versions. One number covers all that is stored and sent, and what each entry does to the machine.

use rkyv::{Archive, Deserialize, Serialize};

/// The latest version that this release runs.
pub const VERSION: u32 = 2;

/// What a node writes and speaks until its cluster has switched a later version on.
pub const BASE_VERSION: u32 = 2;

/// The first release of each version, from version 1 on. It is stored, so that an older release can name it.
const RELEASES: &[&str] = &[
    "0.1.0",
    "0.2.0",
    #[cfg(feature = "next-version")]
    "0.3.0-test",
];

/// The latest version that this build can read. It is later than [`VERSION`] only in a test of upgrades.
pub const READABLE_VERSION: u32 = RELEASES.len() as u32;

/// A format version, and the first release that has it.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub number: u32,
    /// Empty if this build does not know the release, and has not been told it.
    pub release: String,
}

/// Bytes that are not what their format says.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("malformed {0}")]
pub struct Malformed(pub &'static str);

/// Why something that was stored or sent cannot be used. It is never passed over.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it holds kind {kind} of {of}, which needs a later release than Lockstep {}", env!("CARGO_PKG_VERSION"))]
    UnknownKind { of: &'static str, kind: u8 },
    #[error("it has format version {}, which needs {}", .0.number, .0.needed_release())]
    TooNew(Version),
}

impl Version {
    pub fn of(number: u32) -> Self {
        let release = number.checked_sub(1).and_then(|place| RELEASES.get(place as usize));
        Self { number, release: release.copied().unwrap_or_default().into() }
    }

    /// Fails if a node whose latest version is `latest` cannot run this one.
    pub fn check(self, latest: u32) -> Result<Self, Unreadable> {
        if self.number <= latest { Ok(self) } else { Err(Unreadable::TooNew(self)) }
    }

    pub fn needed_release(&self) -> String {
        match self.release.as_str() {
            "" => format!("a later release than Lockstep {}", env!("CARGO_PKG_VERSION")),
            release => format!("Lockstep {} or later", release.escape_debug()),
        }
    }
}
