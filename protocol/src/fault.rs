//! Why a request is refused, or a channel or connection is closed.

use rkyv::{Archive, Deserialize, Serialize};

/// What kind of thing went wrong. Each protocol maps it to a code of its own. Its order is stored, so it never changes.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    NoRoute,
    ConnectionForced,
    AccessRefused,
    NotFound,
    ResourceLocked,
    PreconditionFailed,
    FrameError,
    SyntaxError,
    CommandInvalid,
    ChannelError,
    UnexpectedFrame,
    ResourceError,
    NotAllowed,
    NotImplemented,
    InternalError,
}

impl Code {
    pub fn because(self, cause: impl Into<String>) -> Fault {
        Fault { code: self, cause: cause.into() }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Fault {
    pub code: Code,
    pub cause: String,
}
