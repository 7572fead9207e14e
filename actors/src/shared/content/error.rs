//! The errors of the handles.

use lockstep_protocol::{Cause, Fault};

/// Why a request on a [`Channel`](crate::handles::Channel) was not carried out.
///
/// Only [`Closed`](Self::Closed) ends the channel. After any other error, the channel goes on working.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no such queue or exchange.
    #[error("{0}")]
    NotFound(String),
    /// The name is reserved, the exchange is internal, the queue has an exclusive consumer, or a plugin refused it.
    #[error("{0}")]
    Forbidden(String),
    /// The queue is exclusive to another channel or connection.
    #[error("{0}")]
    Locked(String),
    /// An argument is wrong or too large, or does not fit what exists.
    #[error("{0}")]
    Invalid(String),
    /// A queue with `reject-publish` was full. Any other queues that the message was routed to have it.
    #[error("a full queue refused the message")]
    Full,
    /// The message was [mandatory](super::Message::mandatory), and no queue took it.
    #[error("no queue took the message")]
    Unroutable,
    /// A plugin that had to see the request failed or took too long. Nothing was done, and you may try again.
    #[error("{0}")]
    Unavailable(String),
    /// The channel is closed. What was under way may or may not have been done.
    #[error("the channel is closed: {0}")]
    Closed(String),
}

impl Error {
    pub(crate) fn of(Fault { cause, text }: Fault) -> Self {
        match cause {
            Cause::NotFound => Self::NotFound(text),
            Cause::AccessRefused => Self::Forbidden(text),
            Cause::ResourceLocked => Self::Locked(text),
            Cause::ResourceError => Self::Unavailable(text),
            _ => Self::Invalid(text),
        }
    }
}
