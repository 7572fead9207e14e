//! Passwords.

use crate::Platform;
use lockstep_protocol::log::PasswordHash;
use lockstep_protocol::machine::Registry;
use sha2::{Digest, Sha256};
use std::net::IpAddr;
use subtle::ConstantTimeEq;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the user name or password is wrong")]
    WrongCredentials,
    #[error("this user can log in only from the node's own machine")]
    LoopbackOnly,
}

pub(crate) fn hash_password(platform: &(dyn Platform + 'static), password: &[u8]) -> PasswordHash {
    let salt = platform.random();
    PasswordHash::SaltedSha256 { salt, hash: salted(salt, password) }
}

pub(crate) fn check(registry: &Registry, user: &[u8], password: &[u8], from: IpAddr) -> Result<(), Refusal> {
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
