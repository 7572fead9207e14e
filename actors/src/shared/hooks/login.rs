//! A login, as a plugin sees it.

use super::hook_queue::Item;
use std::net::SocketAddr;

/// An attempt to log in, over any of the clients' protocols or HTTP.
///
/// If your hook leaves it undecided, it goes to the next plugin, and at last to the broker's own users.
pub struct Login {
    user: String,
    password: Vec<u8>,
    remote: SocketAddr,
    pub(crate) verdict: Option<Result<(), String>>,
    place: usize,
}

impl Login {
    pub(crate) fn new(user: &str, password: &[u8], remote: SocketAddr) -> Self {
        Self { user: user.into(), password: password.into(), remote, verdict: None, place: 0 }
    }

    /// The name that the client gave.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// The password or token that the client gave.
    pub fn password(&self) -> &[u8] {
        &self.password
    }

    /// Compares the password in a time that does not show how much of it is right.
    pub fn has_password(&self, expected: impl AsRef<[u8]>) -> bool {
        subtle::ConstantTimeEq::ct_eq(&self.password[..], expected.as_ref()).into()
    }

    /// Where the client connected from.
    pub fn remote(&self) -> SocketAddr {
        self.remote
    }

    /// Lets the client in under its name, which need not be one of the broker's own users.
    pub fn accept(&mut self) {
        self.verdict = Some(Ok(()));
    }

    /// Turns the client away. The reason is logged, and the client is told it if its protocol has room for that.
    pub fn refuse(&mut self, reason: impl Into<String>) {
        self.verdict = Some(Err(reason.into()));
    }
}

impl Item for Login {
    fn place(&mut self) -> &mut usize {
        &mut self.place
    }
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Login").field("user", &self.user).field("remote", &self.remote).finish_non_exhaustive()
    }
}
