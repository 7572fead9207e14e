//! Hashes passwords slowly, and still checks them quickly by remembering those that have matched.

use super::Refusal;
use super::throttle::{Fingerprint, Guess};
use crate::runtime::Platform;
use argon2::{Argon2, Params, PasswordHasher, PasswordVerifier};
use hmac::{Hmac, KeyInit, Mac};
use lockstep_protocol::Name;
use lockstep_protocol::log::{HashAlgorithm, PasswordHash};
use md5::Md5;
use parking_lot::Mutex;
use sha2::{Digest, Sha256, Sha512};
use std::collections::BTreeMap;
use std::sync::Arc;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

const SALT_BYTES: usize = 4;

/// An imported hash must not make a login take all of a node's memory or time.
const ARGON2_KIB_MAX: u32 = 256 << 10;
const ARGON2_PASSES_MAX: u32 = 16;

/// Past this many verified passwords all are forgotten, which is how those of deleted users go.
const VERIFIED_MAX: usize = 200_000;

pub(crate) struct Passwords {
    key: [u8; 32],
    /// Each user's hash, with the password that was found to match it.
    verified: Arc<Mutex<BTreeMap<Name, (PasswordHash, Fingerprint)>>>,
    /// One slow hash at a time, so that logins take at most one core from the traffic. The hashing holds the turn,
    /// since it goes on if its caller leaves.
    turn: Arc<Semaphore>,
}

impl Passwords {
    pub fn new(platform: &(dyn Platform + 'static)) -> Self {
        Self { key: platform.random(), verified: Arc::default(), turn: Semaphore::new(1).into() }
    }

    pub async fn hash(&self, platform: &(dyn Platform + 'static), password: Vec<u8>) -> PasswordHash {
        let (salt, turn) = (platform.random(), self.turn.clone().acquire_owned().await);
        platform.blocking(move || (slow_hash(salt, &password), turn)).await.0
    }

    pub(crate) fn fingerprint(&self, hash: Option<&PasswordHash>, password: &[u8]) -> Fingerprint {
        let mac = Hmac::<Sha256>::new_from_slice(&self.key).expect("HMAC takes a key of any length");
        mac.chain_update(hash.map_or(&[][..], |hash| &hash.bytes)).chain_update(password).finalize().into_bytes().into()
    }

    pub(crate) async fn verify(
        &self,
        platform: &(dyn Platform + 'static),
        user: &Name,
        hash: &PasswordHash,
        password: &[u8],
        guess: &Guess<'_>,
    ) -> Result<(), Refusal> {
        let verdict = |is_right| if is_right { Ok(()) } else { Err(Refusal::WrongCredentials) };
        if hash.algorithm != HashAlgorithm::Argon2 {
            return verdict(is_hash_of(hash, password));
        }
        let recall = || {
            let verified = self.verified.lock();
            let right = verified.get(user).filter(|(known, _)| known == hash).map(|(_, right)| right);
            right.map(|right| right.ct_eq(&guess.fingerprint).into()).or(guess.has_failed_before().then_some(false))
        };
        if let Some(is_right) = recall() {
            return verdict(is_right);
        }
        // When thousands reconnect at once, the first does the work and the others find it done.
        let turn = self.turn.clone().acquire_owned().await;
        if let Some(is_right) = recall() {
            return verdict(is_right);
        }
        guess.check_before_hashing()?;
        let (user, hash, password) = (user.clone(), hash.clone(), password.to_vec());
        let (verified, fingerprint) = (self.verified.clone(), guess.fingerprint);
        // The job notes a match itself, so that a client that gave up or was evicted gets in at its next try.
        let work = move || {
            let is_right = is_hash_of(&hash, &password);
            if is_right {
                let mut verified = verified.lock();
                if verified.len() >= VERIFIED_MAX {
                    verified.clear();
                }
                verified.insert(user, (hash, fingerprint));
            }
            (is_right, turn)
        };
        let (is_right, _turn) = guess.counted_if_abandoned(platform.blocking(work)).await;
        // The guess is counted before the next in line has its turn.
        guess.settle(verdict(is_right))
    }
}

/// Argon2id with 19 MiB and two passes.
pub(crate) fn slow_hash(salt: [u8; 16], password: &[u8]) -> PasswordHash {
    let hash = Argon2::default().hash_password_with_salt(password, &salt).expect("the parameters are the default ones");
    PasswordHash { algorithm: HashAlgorithm::Argon2, bytes: hash.to_string().into() }
}

pub(crate) fn salted_sha256(salt: [u8; SALT_BYTES], password: &[u8]) -> PasswordHash {
    PasswordHash { algorithm: HashAlgorithm::Sha256, bytes: [&salt, &salted::<Sha256>(&salt, password)[..]].concat() }
}

/// Says what is wrong with a hash that was made elsewhere.
pub fn check_hash(hash: &PasswordHash) -> Result<(), String> {
    let digest_bytes = match hash.algorithm {
        HashAlgorithm::Sha256 => 32,
        HashAlgorithm::Sha512 => 64,
        HashAlgorithm::Md5 => 16,
        HashAlgorithm::Argon2 => {
            let params = parse_argon2(hash).and_then(|parsed| Params::try_from(&parsed).ok());
            return match params.filter(|it| it.m_cost() <= ARGON2_KIB_MAX && it.t_cost() <= ARGON2_PASSES_MAX) {
                Some(_) => Ok(()),
                None => Err(format!(
                    "it is not an Argon2 hash of up to {ARGON2_KIB_MAX} KiB and {ARGON2_PASSES_MAX} passes"
                )),
            };
        }
    };
    match (hash.bytes.len(), SALT_BYTES + digest_bytes) {
        (found, expected) if found == expected => Ok(()),
        (found, expected) => Err(format!("it has {found} bytes, and one of its algorithm has {expected}")),
    }
}

/// Whether the password matches the hash. It may take as long as a slow hash does.
pub fn is_hash_of(hash: &PasswordHash, password: &[u8]) -> bool {
    let Some((salt, digest)) = hash.bytes.split_at_checked(SALT_BYTES) else { return false };
    let found = match hash.algorithm {
        HashAlgorithm::Sha256 => salted::<Sha256>(salt, password),
        HashAlgorithm::Sha512 => salted::<Sha512>(salt, password),
        HashAlgorithm::Md5 => salted::<Md5>(salt, password),
        HashAlgorithm::Argon2 => {
            return parse_argon2(hash)
                .is_some_and(|parsed| Argon2::default().verify_password(password, &parsed).is_ok());
        }
    };
    found.ct_eq(digest).into()
}

fn parse_argon2(hash: &PasswordHash) -> Option<argon2::PasswordHash> {
    argon2::PasswordHash::new(std::str::from_utf8(&hash.bytes).ok()?).ok()
}

fn salted<D: Digest>(salt: &[u8], password: &[u8]) -> Vec<u8> {
    D::new().chain_update(salt).chain_update(password).finalize().to_vec()
}
