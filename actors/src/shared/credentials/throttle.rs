//! Limits on failed logins.
//!
//! They are counted for each address and user, so that neither an outsider nor a neighbour behind one proxy locks a
//! user out. Nor does a client that keeps trying an old password, since a repeat is no new guess. A password that this
//! node has accepted before still gets in, after the same wait that tells a guesser nothing sooner.

use super::Refusal;
use lockstep_protocol::Name;
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// How many logins may fail: `burst` at once, and then one for each interval.
struct Allowance {
    burst: u32,
    interval: Duration,
}

const FOR_ONE_USER: Allowance = Allowance { burst: 10, interval: Duration::from_secs(3) };

/// The allowance of a whole address. Past it the address gets no more slow hashes, but known passwords still work.
const FOR_AN_ADDRESS: Allowance = Allowance { burst: 100, interval: Duration::from_millis(300) };

/// How long a wrong password is remembered. One that a plugin refused may be right later.
const MEMORY: Duration = Duration::from_secs(30);

const RECORDS_MAX: usize = 65_536;
/// Past its allowance, every login of an address and user waits this long, and only so many wait at a time.
const SLOWED_DELAY: Duration = Duration::from_secs(2);
const SLOWED_MAX: usize = 256;
/// Past this many accepted passwords all are forgotten, which is how those that are no longer in use go.
const ACCEPTED_MAX: usize = 200_000;

type Key = (IpAddr, Option<Name>);

#[derive(Default)]
pub(crate) struct Throttle {
    records: Mutex<BTreeMap<Key, Record>>,
    accepted: Mutex<BTreeSet<(Option<Name>, Fingerprint)>>,
}

struct Record {
    forgiven_at: Instant,
    last_wrong: Fingerprint,
    /// A count of the logins that are waiting, each of which has a clone.
    slowed: Arc<()>,
}

pub(crate) struct Guess<'a> {
    throttle: &'a Throttle,
    of_user: Key,
    pub fingerprint: Fingerprint,
}

impl Throttle {
    pub(crate) fn guess(&self, from: IpAddr, user: &Name, fingerprint: Fingerprint) -> Guess<'_> {
        // One machine may have a whole /64.
        let source = match from.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        };
        Guess { throttle: self, of_user: (source, Some(user.clone())), fingerprint }
    }
}

impl Guess<'_> {
    pub async fn wait_for_turn(&self) -> Result<(), Refusal> {
        if self.check_against(&self.of_user, &FOR_ONE_USER).is_ok() {
            return Ok(());
        }
        let place = self.throttle.records.lock().get(&self.of_user).map(|record| record.slowed.clone());
        let _place = place.filter(|place| Arc::strong_count(place) <= SLOWED_MAX + 1).ok_or(Refusal::Throttled)?;
        tokio::time::sleep(SLOWED_DELAY).await;
        if self.was_accepted() { Ok(()) } else { Err(Refusal::Throttled) }
    }

    fn check(&self) -> Result<(), Refusal> {
        if self.was_accepted() { Ok(()) } else { self.check_against(&self.of_user, &FOR_ONE_USER) }
    }

    fn was_accepted(&self) -> bool {
        self.throttle.accepted.lock().contains(&(self.of_user.1.clone(), self.fingerprint))
    }

    pub fn check_before_hashing(&self) -> Result<(), Refusal> {
        self.check().and(self.check_against(&(self.of_user.0, None), &FOR_AN_ADDRESS))
    }

    /// Like `check_before_hashing`, for a back end, which has to be asked again about a password that it has accepted.
    pub fn check_before_asking(&self) -> Result<(), Refusal> {
        if self.was_accepted() { Ok(()) } else { self.check_before_hashing() }
    }

    pub fn has_failed_before(&self) -> bool {
        let is_same = |record: &Record| record.last_wrong == self.fingerprint && record.forgiven_at.elapsed() < MEMORY;
        self.throttle.records.lock().get(&self.of_user).is_some_and(is_same)
    }

    /// Counts a failure. Guesses that were made together must not all be answered, so it checks again first.
    pub fn settle(&self, verdict: Result<(), Refusal>) -> Result<(), Refusal> {
        self.check()?;
        if verdict.as_ref().is_err_and(|refusal| *refusal != Refusal::Throttled) && !self.has_failed_before() {
            self.count(self.fingerprint);
        }
        let (mut accepted, password) = (self.throttle.accepted.lock(), (self.of_user.1.clone(), self.fingerprint));
        if accepted.len() >= ACCEPTED_MAX {
            accepted.clear();
        }
        _ = if verdict.is_ok() { accepted.insert(password) } else { accepted.remove(&password) };
        verdict
    }

    /// Runs `work`, and counts a failure if it is dropped, so that hanging up does not make the work free.
    pub async fn counted_if_abandoned<T>(&self, work: impl Future<Output = T>) -> T {
        struct Unfinished<'a>(Option<&'a Guess<'a>>);

        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                self.0.inspect(|guess| guess.count(Fingerprint::default()));
            }
        }

        let mut unfinished = Unfinished(Some(self));
        let result = work.await;
        unfinished.0.take();
        result
    }

    fn count(&self, last_wrong: Fingerprint) {
        let (mut records, now) = (self.throttle.records.lock(), Instant::now());
        if records.len() >= RECORDS_MAX {
            // Those with the least against them go first, so a flood does not clear an attacker's record.
            let mut times: Vec<_> = records.values().map(|record| record.forgiven_at).collect();
            let median = *times.select_nth_unstable(RECORDS_MAX / 2).1;
            records.retain(|_, record| record.forgiven_at > median);
        }
        for (key, allowance) in [(self.of_user.clone(), FOR_ONE_USER), ((self.of_user.0, None), FOR_AN_ADDRESS)] {
            let since = records.get(&key).map_or(now, |record| record.forgiven_at.max(now));
            let forgiven_at = (since + allowance.interval).min(now + allowance.interval * allowance.burst);
            let slowed = records.remove(&key).map(|record| record.slowed).unwrap_or_default();
            records.insert(key, Record { forgiven_at, last_wrong, slowed });
        }
    }

    fn check_against(&self, key: &Key, allowance: &Allowance) -> Result<(), Refusal> {
        let limit = Instant::now() + allowance.interval * (allowance.burst - 1);
        match self.throttle.records.lock().get(key) {
            Some(record) if record.forgiven_at > limit => Err(Refusal::Throttled),
            _ => Ok(()),
        }
    }
}

/// Stands for a password together with the hash that it was tried against. It is of no use outside this process.
pub(crate) type Fingerprint = [u8; 32];

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_guess_that_is_abandoned_counts_and_does_not_spoil_its_password() {
        let throttle = Throttle::default();
        let guess = throttle.guess([192, 0, 2, 1].into(), &"ann".into(), [1; 32]);
        for _ in 0..FOR_ONE_USER.burst {
            let hashing = guess.counted_if_abandoned(std::future::pending::<()>());
            assert!(guess.check().is_ok() && tokio::time::timeout(Duration::ZERO, hashing).await.is_err());
        }
        assert_eq!((guess.check(), guess.has_failed_before()), (Err(Refusal::Throttled), false));
    }

    #[tokio::test(start_paused = true)]
    async fn guesses_are_slowed_and_a_repeated_one_is_not() {
        let throttle = Throttle::default();
        let attempt = |address: &str, user: &str, password: u8| {
            let verdict = if password == 0 { Ok(()) } else { Err(Refusal::WrongCredentials) };
            throttle.guess(address.parse().unwrap(), &user.into(), [password; 32]).settle(verdict)
        };
        (0..50).for_each(|_| assert_eq!(attempt("2001:db8::1", "ann", 1), Err(Refusal::WrongCredentials)));
        (2..=10).for_each(|guess| assert_eq!(attempt("2001:db8::2", "ann", guess), Err(Refusal::WrongCredentials)));
        assert_eq!(attempt("2001:db8::3", "ann", 0), Err(Refusal::Throttled));
        assert_eq!([attempt("2001:db8::3", "bob", 0), attempt("192.0.2.1", "ann", 0)], [Ok(()), Ok(())]);
        tokio::time::advance(FOR_ONE_USER.interval).await;
        assert_eq!(attempt("2001:db8::3", "ann", 0), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn an_accepted_password_gets_past_a_guesser_and_no_sooner_than_a_wrong_one_is_refused() {
        let throttle = Throttle::default();
        let guess = |password| throttle.guess([192, 0, 2, 1].into(), &"ann".into(), [password; 32]);
        guess(0).settle(Ok(())).unwrap();
        for (password, expected) in [(0, Ok(())), (99, Err(Refusal::Throttled))] {
            (1..=20).for_each(|wrong| _ = guess(wrong).settle(Err(Refusal::WrongCredentials)));
            let began = Instant::now();
            assert_eq!((guess(password).wait_for_turn().await, began.elapsed()), (expected, SLOWED_DELAY));
        }
    }
}
