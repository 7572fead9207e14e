//! What a virtual host remembers as the destination of shovels, federation links, mirrors and restores.
//!
//! The count of a feed's events that have been taken moves in the same entry as they do, so none is taken twice.

use super::collections::SharedMap;
use super::step::Step;
use crate::checkpoint::{HostRecord, Progress};
use crate::{ChannelKey, FeedId, Name, QueueId};
use std::collections::BTreeMap;
/// Past this, the feed that has gone longest without being resumed is forgotten.
const FEEDS_MAX: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub struct IncomingFeeds {
    progress: SharedMap<FeedId, Progress>,
    /// The queues that are copies, by the component and the name of the parameter that each belongs to.
    copies: BTreeMap<(Name, Name), QueueId>,
    /// The queues and exchanges that an unfinished restore has put messages into.
    restored: SharedMap<Name, FeedId>,
}

impl IncomingFeeds {
    pub fn writer_of(&self, feed: FeedId) -> Option<ChannelKey> {
        self.progress.get(&feed)?.writer
    }

    /// Returns how many events have been taken. Nobody will resume the nil feed, so it is not remembered.
    pub fn resume(&mut self, key: ChannelKey, feed: FeedId, acknowledged: u64, step: &mut Step) -> u64 {
        if feed == FeedId::default() {
            return acknowledged;
        }
        let progress = self.entry(feed, step);
        (progress.writer, progress.taken) = (Some(key), progress.taken.max(acknowledged));
        progress.taken
    }

    pub fn taken(&self, feed: FeedId) -> u64 {
        self.progress.get(&feed).map_or(0, |progress| progress.taken)
    }

    /// Counts a batch of a restore, and returns whether it is the next one. The number zero forgets the restore.
    pub fn take_batch(&mut self, restore: FeedId, number: u64, step: &mut Step) -> bool {
        let is_next = number.checked_sub(1) == Some(self.taken(restore));
        if self.writer_of(restore).is_some() {
            return false;
        } else if is_next {
            self.entry(restore, step).taken = number;
        } else if number == 0 {
            self.forget_restore(restore, step);
        }
        is_next
    }

    pub fn note_restored(&mut self, name: &[u8], restore: FeedId) {
        if self.restored.get(name) != Some(&restore) {
            self.restored.insert(name.into(), restore);
        }
    }

    /// A restore cannot go on once what it has brought has been purged or deleted, since it would leave that out.
    pub fn note_emptied(&mut self, name: &[u8], step: &mut Step) {
        if let Some(&restore) = self.restored.get(name) {
            self.forget_restore(restore, step);
        }
    }

    fn forget_restore(&mut self, restore: FeedId, step: &mut Step) {
        let mut rest = SharedMap::default();
        step.cost += self.restored.len() as u64 / 8;
        rest.append(self.restored.iter().filter(|(_, it)| **it != restore).map(|(name, it)| (name.clone(), *it)));
        self.restored = rest;
        self.progress.remove(&restore);
    }

    fn entry(&mut self, feed: FeedId, step: &mut Step) -> &mut Progress {
        let idle = self.progress.iter().filter(|(known, it)| it.writer.is_none() && **known != feed);
        let looked_at = if self.progress.len() >= FEEDS_MAX { usize::MAX } else { 0 };
        if let Some((&oldest, _)) = idle.take(looked_at).min_by_key(|(_, progress)| progress.resumed) {
            self.progress.remove(&oldest);
            step.cost += FEEDS_MAX as u64 / 8;
        }
        let progress = self.progress.get_or_insert_with(feed, Progress::default);
        progress.resumed = step.now;
        progress
    }

    pub fn count_event(&mut self, feed: FeedId) {
        if let Some(it) = self.progress.get_mut(&feed) {
            it.taken = it.taken.saturating_add(1);
        }
    }

    pub fn forget_writer(&mut self, feed: FeedId) {
        if let Some(progress) = self.progress.get_mut(&feed) {
            progress.writer = None;
        }
    }

    pub fn copies(&self) -> &BTreeMap<(Name, Name), QueueId> {
        &self.copies
    }

    /// Notes which queue is the owner's copy, or that none is.
    pub fn set_copy(&mut self, owner: &(Name, Name), queue: Option<QueueId>) {
        self.copies.remove(owner);
        self.copies.extend(queue.map(|queue| (owner.clone(), queue)));
    }

    /// Saves the feeds' progress. The copies are saved with their queues.
    pub fn save(&self, out: &mut dyn FnMut(HostRecord)) {
        self.progress.iter().for_each(|(&feed_id, &progress)| out(HostRecord::FeedProgress { feed_id, progress }));
        self.restored.iter().for_each(|(name, &restore)| out(HostRecord::Restored { name: name.clone(), restore }));
    }

    pub fn restore(&mut self, feed: FeedId, progress: Progress) {
        self.progress.insert(feed, progress);
    }
}
