//! One queue as the records of a checkpoint, and back.

use super::dead_lettering::Undelivered;
use super::held_back::{HeldBack, Retrying};
use super::mirror_copy::{Copied, MirrorCopy};
use super::ready::Ready;
use super::{Counters, Queue};
use crate::checkpoint::{Counts, Detail, HostRecord, QueueRecord, chunks};
use crate::machine::collections::{SortedSet, Timetable};
use crate::{LogTime, QueueId};
use std::num::NonZero;

impl Queue {
    pub fn declaration(&self, id: QueueId) -> HostRecord {
        let (name, definition, last_used) = (self.name.clone(), self.definition.clone(), self.last_used);
        HostRecord::Queue { id, name, definition, owner: self.owner.map(|it| (it.node, it.connection)), last_used }
    }

    /// Saves all of the queue that its declaration record does not hold.
    pub fn save(&self, detail: Detail, out: &mut dyn FnMut(QueueRecord)) {
        let &Self {
            ref ready,
            ref held_back,
            unacked,
            ref settling,
            ref undelivered,
            ref consumers,
            ref channels,
            is_draining,
            next_timeout,
            deadline,
            doubted_through,
            counters,
            ref fates,
            ref feeds,
            ref mirror_copy,
            ref stream,
            #[cfg(feature = "next-version")]
            volume,
            // The declaration has these, or they last only for an entry.
            name: _,
            definition: _,
            owner: _,
            last_used: _,
            is_dirty: _,
            last_arrival: _,
            // These follow from the definition and the policies.
            settings: _,
        } = self;
        if counters != Counters::default() {
            out(QueueRecord::Counters(counters.into()));
        }
        if (deadline, next_timeout, is_draining, doubted_through) != (None, LogTime(0), false, 0) {
            out(QueueRecord::Times { deadline, next_timeout, is_draining, doubted_through });
        }
        fates.counts.iter().for_each(|(&fate, &count)| out(QueueRecord::Fate { fate, count }));
        if unacked > 0 {
            out(QueueRecord::Unacked(unacked));
        }
        #[cfg(feature = "next-version")]
        if volume > 0 {
            out(QueueRecord::Volume(volume));
        }
        consumers.save(&mut |record| out(QueueRecord::Consumers(record)));
        undelivered.save(out);
        stream.iter().for_each(|stream| stream.save(detail, &mut |record| out(QueueRecord::Stream(record))));
        if let Some(MirrorCopy { feed_id, progress, owner, origin, messages: _, bytes: _ }) = mirror_copy.as_deref() {
            let (progress, owner, origin) = (*progress, owner.clone(), origin.clone());
            out(QueueRecord::Copy { feed_id: *feed_id, progress, owner, origin });
        }
        if let Some(held_back) = held_back {
            held_back.ids.save(detail, &mut |record| out(QueueRecord::Deduplication(record)));
        }
        if detail == Detail::TopologySummary {
            out(QueueRecord::Counts(self.counts().into()));
            return ready.oldest_entry().into_iter().for_each(|index| out(QueueRecord::OldestEntry(index)));
        }
        chunks(channels.iter().copied()).map(QueueRecord::Channels).for_each(&mut *out);
        settling.save(out);
        ready.save(&mut |record| out(QueueRecord::Ready(record)));
        if let Some(HeldBack { delayed, overdue, retrying, groups, .. }) = held_back.as_deref() {
            chunks(delayed.iter().map(|it| (*it).into())).map(QueueRecord::Delayed).for_each(&mut *out);
            chunks(overdue.messages.iter().map(|it| (*it).into())).map(QueueRecord::Overdue).for_each(&mut *out);
            chunks(retrying.iter().map(|it| (it.due, it.item.into()))).map(QueueRecord::Retrying).for_each(&mut *out);
            groups.save(&mut |record| out(QueueRecord::Groups(record)));
        }
        for (name, feed) in &feeds.0 {
            feed.save(&mut |record| out(QueueRecord::Feed { name: name.clone(), record }));
        }
        let copied = mirror_copy.iter().flat_map(|copy| copy.messages.iter());
        chunks(copied.map(|&Copied(serial, arrival)| (serial, arrival.into()))).map(QueueRecord::Copied).for_each(out);
    }

    /// Returns `None` if the record does not fit those before it.
    pub fn restore(&mut self, record: QueueRecord) -> Option<()> {
        match record {
            QueueRecord::Counters(counters) => self.counters = counters.into(),
            QueueRecord::Times { deadline, next_timeout, is_draining, doubted_through } => {
                (self.deadline, self.next_timeout) = (deadline, next_timeout);
                (self.is_draining, self.doubted_through) = (is_draining, doubted_through);
            }
            QueueRecord::Unacked(count) => self.unacked = count,
            QueueRecord::Settling { outcome, items } => self.settling.restore(outcome, items),
            QueueRecord::Fate { fate, count } => _ = self.fates.counts.insert(fate, count),
            QueueRecord::Overdue(arrivals) => {
                let overdue = &mut self.held_back.get_or_insert_default().overdue;
                for arrival in arrivals {
                    overdue.insert(arrival.into());
                }
            }
            QueueRecord::Channels(channels) => self.channels.extend(channels),
            QueueRecord::Consumers(record) => self.consumers.restore(record)?,
            QueueRecord::Ready(record) => self.ready.restore(record)?,
            QueueRecord::Delayed(arrivals) => arrivals.into_iter().for_each(|arrival| self.delay(arrival.into())),
            QueueRecord::Retrying(items) => {
                for (due, item) in items {
                    self.retry_at(Retrying { due, item: item.into() });
                }
            }
            QueueRecord::Groups(record) => self.held_back.get_or_insert_default().groups.restore(record),
            QueueRecord::Deduplication(record) => self.held_back.get_or_insert_default().ids.restore(record),
            QueueRecord::Undelivered(messages) => {
                self.undelivered.bytes += messages.iter().map(|(message, _)| u64::from(message.len)).sum::<u64>();
                self.undelivered.messages.append(messages.into_iter());
            }
            QueueRecord::UndeliveredPurged(messages) => self.undelivered.purged.extend(messages),
            QueueRecord::UndeliveredRetried(messages) => self.undelivered.retried.extend(messages),
            QueueRecord::UndeliveredTimer { next_try, interval } => {
                (self.undelivered.next_try, self.undelivered.interval) = (next_try, interval);
            }
            QueueRecord::Feed { name, record } => self.feeds.0.entry(name).or_default().restore(record)?,
            QueueRecord::Copy { feed_id, progress, owner, origin } => {
                let copy = MirrorCopy { feed_id, progress, owner, origin, ..MirrorCopy::default() };
                self.mirror_copy = Some(copy.into());
            }
            QueueRecord::Copied(messages) => {
                let mirror_copy = self.mirror_copy.as_mut()?;
                for (serial, arrival) in messages {
                    mirror_copy.insert(serial, arrival.into());
                }
            }
            QueueRecord::Stream(record) => self.stream.as_mut()?.restore(record),
            QueueRecord::OldestEntry(index) => self.ready.summarised_oldest = NonZero::new(index),
            QueueRecord::Counts(counts) => self.restore_counts(*counts),
            #[cfg(feature = "next-version")]
            QueueRecord::Volume(volume) => self.volume = volume,
        }
        Some(())
    }

    fn counts(&self) -> Counts {
        let copied = self.mirror_copy.as_ref().map_or((0, 0), |copy| (copy.len(), copy.bytes));
        let mut counts = Counts { ready: (self.ready.len(), self.ready.bytes()), copied, ..Counts::default() };
        if let Some(HeldBack { delayed, retrying, delayed_bytes, overdue, groups, ids }) = self.held_back.as_deref() {
            counts.delayed = (delayed.len() + retrying.len(), *delayed_bytes);
            counts.overdue = (overdue.messages.len(), overdue.bytes);
            (counts.behind, counts.groups, counts.ids) = ((groups.len(), groups.bytes()), groups.count(), ids.len());
        }
        counts
    }

    fn restore_counts(&mut self, Counts { ready, delayed, overdue, behind, copied, groups, ids }: Counts) {
        self.ready = Ready::counted(ready);
        if (delayed.0, overdue.0, groups, ids) != (0, 0, 0, 0) {
            let held_back = self.held_back.get_or_insert_default();
            (held_back.delayed, held_back.delayed_bytes) = (Timetable::counted(delayed.0), delayed.1);
            (held_back.overdue.messages, held_back.overdue.bytes) = (Timetable::counted(overdue.0), overdue.1);
            held_back.groups.restore_counts(groups, behind);
            held_back.ids.by_age = SortedSet::counted(ids);
        }
        if let Some(mirror_copy) = &mut self.mirror_copy {
            (mirror_copy.messages, mirror_copy.bytes) = (SortedSet::counted(copied.0), copied.1);
        }
    }
}

impl Undelivered {
    fn save(&self, out: &mut dyn FnMut(QueueRecord)) {
        let &Self { ref messages, ref retried, ref purged, next_try, interval, bytes: _ } = self;
        chunks(messages.iter().copied()).map(QueueRecord::Undelivered).for_each(&mut *out);
        chunks(retried.iter().copied()).map(QueueRecord::UndeliveredRetried).for_each(&mut *out);
        chunks(purged.iter().copied()).map(QueueRecord::UndeliveredPurged).for_each(&mut *out);
        if (next_try, interval) != (LogTime(0), 0) {
            out(QueueRecord::UndeliveredTimer { next_try, interval });
        }
    }
}
