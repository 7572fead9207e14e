//! Checks passwords, and slows down those who guess. Failed logins cannot take more than one core from the traffic.

mod passwords;
mod throttle;

pub(crate) use passwords::{Passwords, salted_sha256, slow_hash};
pub use passwords::{check_hash, is_hash_of};
pub(crate) use throttle::Throttle;

use crate::shared::hooks::Unanswered;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the user name or password is wrong")]
    WrongCredentials,
    #[error("this user can log in only from the node's own machine")]
    LoopbackOnly,
    #[error("too many logins from this address have failed; try again in a few seconds")]
    Throttled,
    #[error("{0}")]
    Denied(String),
    /// A token has a fault, which its bearer may be told.
    #[error("{0}")]
    BadToken(String),
    /// This node takes nobody, and another may.
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Unanswered(#[from] Unanswered),
}
