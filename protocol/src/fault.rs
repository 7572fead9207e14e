//! Why a request is refused, or a channel or connection is closed.

use rkyv::{Archive, Deserialize, Serialize};

/// What kind of thing went wrong. Each protocol maps it to a code of its own. Its order is stored, so it never changes.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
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

impl Cause {
    pub fn because(self, text: impl Into<String>) -> Fault {
        Fault { cause: self, text: text.into() }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Fault {
    pub cause: Cause,
    pub text: String,
}
