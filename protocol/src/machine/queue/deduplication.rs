//! Deduplication: the message ids that a queue has seen in publishes, a backup or a mirror's source.

use super::Queue;
use super::settings::Deduplication;
use crate::LogTime;
use crate::checkpoint::{DeduplicationRecord, Detail, chunks};
use crate::log::{AgedId, HostCommand, IdHash};
use crate::machine::collections::{Keyed, SortedSet};
use xxhash_rust::xxh3::xxh3_128;

/// A publish forgets this many old ids at most, so that a lower limit takes hold without a pause.
const EVICTED_AT_ONCE: usize = 2;
/// Ids are forgotten in sweeps this far apart, and are already ignored once their time is up.
const SWEEP_MILLIS: u64 = 1000;

/// A time of the log. It is negative for an id from a backup or a mirror that is older than this log.
pub type Seen = i64;

#[derive(Clone, Copy, Debug)]
pub struct ById(IdHash, Seen);

#[derive(Clone, Copy, Debug)]
pub struct ByAge(pub Seen, pub IdHash);

#[derive(Clone, Debug, Default)]
pub struct SeenIds {
    pub by_id: SortedSet<ById>,
    pub by_age: SortedSet<ByAge>,
    pub duplicates: u64,
    /// How many ids were forgotten within their window, to stay under the limit.
    pub evicted: u64,
}

impl Keyed for ById {
    type Key = IdHash;

    fn key(&self) -> IdHash {
        self.0
    }
}

impl Keyed for ByAge {
    type Key = (Seen, IdHash);

    fn key(&self) -> Self::Key {
        (self.0, self.1)
    }
}

impl ByAge {
    pub fn of(id: &[u8], now: LogTime) -> Self {
        let hash = xxh3_128(id);
        Self(now.0 as Seen, [(hash >> 64) as u64, hash as u64])
    }

    pub fn aged(self, now: LogTime) -> AgedId {
        (age(self.0, now), self.1)
    }
}

fn age(seen: Seen, now: LogTime) -> u64 {
    now.0.saturating_sub_signed(seen)
}

/// When an id that was seen at this time is forgotten at the latest.
pub fn sweep_after(seen: Seen, window: u64) -> LogTime {
    LogTime((window + SWEEP_MILLIS).saturating_add_signed(seen))
}

impl SeenIds {
    pub fn len(&self) -> u64 {
        self.by_age.len()
    }

    pub fn has(&self, hash: IdHash, window: u64, now: LogTime) -> bool {
        self.by_id.get(hash).is_some_and(|ById(_, seen)| age(*seen, now) <= window)
    }

    /// Returns whether the id is new. Its window runs from when it was first seen, whatever duplicates come.
    fn insert(&mut self, ByAge(seen, hash): ByAge, limits: Deduplication, now: LogTime) -> bool {
        let Deduplication { window, ids_max } = limits;
        if let Some(&ById(_, first_seen)) = self.by_id.get(hash) {
            if age(first_seen, now) <= window {
                return false;
            }
            self.by_id.remove(hash);
            self.by_age.remove((first_seen, hash));
        }
        for _ in 0..EVICTED_AT_ONCE {
            if self.len() >= ids_max {
                self.evicted += u64::from(self.forget_oldest().is_some_and(|seen| age(seen, now) <= window));
            }
        }
        self.by_id.insert(ById(hash, seen));
        self.by_age.insert(ByAge(seen, hash))
    }

    pub fn next_sweep(&self, window: u64) -> LogTime {
        self.by_age.first().map_or(LogTime::NEVER, |ByAge(seen, _)| sweep_after(*seen, window))
    }

    /// Forgets the ids whose window has passed, for as long as `spend` allows.
    pub fn sweep(&mut self, window: u64, now: LogTime, mut spend: impl FnMut() -> bool) {
        while self.by_age.first().is_some_and(|ByAge(seen, _)| age(*seen, now) > window) && spend() {
            self.forget_oldest();
        }
    }

    pub fn save(&self, detail: Detail, out: &mut dyn FnMut(DeduplicationRecord)) {
        let &Self { ref by_age, duplicates, evicted, by_id: _ } = self;
        if (duplicates, evicted) != (0, 0) {
            out(DeduplicationRecord::Counters { duplicates, evicted });
        }
        if detail == Detail::Whole {
            chunks(by_age.iter().map(ByAge::key)).map(DeduplicationRecord::Ids).for_each(out);
        }
    }

    pub fn restore(&mut self, record: DeduplicationRecord) {
        match record {
            DeduplicationRecord::Counters { duplicates, evicted } => {
                (self.duplicates, self.evicted) = (duplicates, evicted)
            }
            DeduplicationRecord::Ids(ids) => self.by_age.extend(ids.into_iter().map(|(seen, hash)| ByAge(seen, hash))),
        }
    }

    pub fn finish_restoring(&mut self) {
        self.by_id = SortedSet::of_unordered(self.by_age.iter().map(|&ByAge(seen, hash)| ById(hash, seen)));
    }

    fn forget_oldest(&mut self) -> Option<Seen> {
        let ByAge(seen, hash) = self.by_age.pop_first()?;
        self.by_id.remove(hash);
        Some(seen)
    }
}

impl Queue {
    /// Returns whether the id is new.
    pub fn remember(&mut self, id: ByAge, deduplication: Deduplication, now: LogTime) -> bool {
        let ids = &mut self.held_back.get_or_insert_default().ids;
        let is_new = ids.insert(id, deduplication, now);
        if is_new {
            self.feeds.note_id(id, ids.by_age.first());
        }
        is_new
    }

    /// The commands that give another queue of this name the same ids.
    pub fn remembered_ids(&self, now: LogTime) -> impl Iterator<Item = HostCommand> {
        let ids = self.held_back.iter().flat_map(|held_back| held_back.ids.by_age.iter());
        chunks(ids.map(move |id| id.aged(now))).map(|ids| HostCommand::Remember { queue: self.name.clone(), ids })
    }

    /// Takes the ids of a backup, or of a mirror's source.
    pub fn remember_all(&mut self, ids: &[AgedId], now: LogTime) {
        let Some(deduplication) = self.settings.deduplication else { return };
        for &(age, hash) in ids.iter().filter(|(age, _)| *age <= deduplication.window) {
            self.remember(ByAge((now.0 as Seen).saturating_sub_unsigned(age), hash), deduplication, now);
        }
    }
}
