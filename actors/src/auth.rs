//! Who may log in, and into which virtual host.

use crate::plugins::{Access, Login, Need, Unanswered};
use crate::{Platform, context::Context};
use lockstep_protocol::Name;
use lockstep_protocol::log::PasswordHash;
use lockstep_protocol::machine::Registry;
use sha2::{Digest, Sha256};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use subtle::ConstantTimeEq;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the user name or password is wrong")]
    WrongCredentials,
    #[error("this user can log in only from the node's own machine")]
    LoopbackOnly,
    #[error("{0}")]
    ByPlugin(String),
    #[error(transparent)]
    Unanswered(#[from] Unanswered),
}

/// A user in a virtual host, as plugins are shown them.
#[derive(Debug)]
pub(crate) struct Principal {
    pub user: String,
    pub virtual_host: String,
    /// Absent for a handle.
    pub remote: Option<SocketAddr>,
}

impl Principal {
    pub fn new(user: &Name, virtual_host: &Name, remote: Option<SocketAddr>) -> Arc<Self> {
        Arc::new(Self { user: user.to_text(), virtual_host: virtual_host.to_text(), remote })
    }
}

/// The first plugin to decide does so. If none does, the broker's own users are tried.
pub(crate) async fn authenticate(
    context: &Context,
    registry: &Registry,
    user: &[u8],
    password: &[u8],
    from: SocketAddr,
) -> Result<(), Refusal> {
    for port in &context.plugins.ports.authenticators {
        // A name that is not text could pass for another.
        let name = std::str::from_utf8(user).map_err(|_| Refusal::WrongCredentials)?;
        if let Some(verdict) = port.call(Login::new(name, password, from)).await?.verdict {
            return verdict.map_err(|reason| Refusal::ByPlugin(Name::from(reason).to_string()));
        }
    }
    check(registry, user, password, from.ip())
}

pub(crate) async fn authorize_virtual_host(
    context: &Context,
    user: &Name,
    virtual_host: &Name,
    from: SocketAddr,
) -> Result<(), Refusal> {
    for port in &context.plugins.ports.authorizers {
        if let Some(denial) =
            port.call(Access::new(Principal::new(user, virtual_host, Some(from)), Need::VIRTUAL_HOST)).await?.denial()
        {
            return Err(Refusal::ByPlugin(denial));
        }
    }
    Ok(())
}

pub(crate) fn hash_password(platform: &(dyn Platform + 'static), password: &[u8]) -> PasswordHash {
    let salt = platform.random();
    PasswordHash::SaltedSha256 { salt, hash: salted(salt, password) }
}

fn check(registry: &Registry, user: &[u8], password: &[u8], from: IpAddr) -> Result<(), Refusal> {
    let account = registry.users.get(user).ok_or(Refusal::WrongCredentials)?;
    let PasswordHash::SaltedSha256 { salt, hash } = &account.password;
    if !bool::from(salted(*salt, password).ct_eq(hash)) {
        return Err(Refusal::WrongCredentials);
    }
    if account.loopback_only && !from.to_canonical().is_loopback() { Err(Refusal::LoopbackOnly) } else { Ok(()) }
}

fn salted(salt: [u8; 4], password: &[u8]) -> Vec<u8> {
    Sha256::new().chain_update(salt).chain_update(password).finalize().to_vec()
}
