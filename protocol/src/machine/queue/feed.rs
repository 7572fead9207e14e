//! What a queue keeps for the shovels and mirrors that read it. A feed outlives its reader, so the next can resume.
//!
//! A watching feed notes only which messages it has yet to send, and which of the sent ones have gone. So however
//! long its mirror is away, it pins no body beyond its window, and takes no more memory than the queue has.

use super::Item;
use super::consumers::Consumer;
use super::deduplication::ByAge;
use crate::checkpoint::{FeedRecord, Reader, chunks};
use crate::ids::FeedId;
use crate::limits::CONSUMER_CREDIT_BYTES;
use crate::log::Serial;
use crate::machine::collections::{Keyed, SharedMap, SortedSet};
use crate::machine::{Effect, Fed, FeedEvent, Step};
use crate::message::MessageRef;
use crate::{LogTime, Name, QueueId};
use std::collections::{BTreeMap, VecDeque};

/// How many removals or ids one event names, and the bytes of a feed's window that each takes.
const NAMED_PER_EVENT: usize = 1024;
const REMOVAL_COST: u32 = 16;
const ID_COST: u32 = 24;

/// A feed that has had no reader for this long is forgotten, unless it has taken messages.
const ABSENCE_MILLIS_MAX: u64 = 24 * 3_600_000;

#[derive(Clone, Debug, Default)]
pub struct Feeds(pub BTreeMap<Name, Feed>);

#[derive(Clone, Debug, Default)]
pub struct Feed {
    pub feed_id: FeedId,
    pub reader: Option<Reader>,
    pub absent_since: LogTime,
    pub acknowledged: u64,
    /// The events after the last acknowledged one.
    pub outbox: VecDeque<Entry>,
    pub outbox_cost: u64,
    /// The event number at which the feed stops taking, and the shovel's revision for which that was worked out.
    pub quota: Option<(u64, u64)>,
    pub watch: Option<Watch>,
}

#[derive(Clone, Debug)]
pub enum Entry {
    /// A message that the feed has taken, which counts as unacked in its queue.
    Taken(Item),
    Seen(MessageRef),
    Removed(Vec<Serial>),
    Ids(Vec<ByAge>),
}

#[derive(Clone, Debug, Default)]
pub struct Watch {
    pub unsent: SortedSet<MessageRef>,
    pub removed: SortedSet<MessageRef>,
    /// Absent unless the mirror has asked for the ids, which a mirror of version 1 cannot.
    pub unsent_ids: Option<SortedSet<ByAge>>,
    /// For each message that was amended after it had been sent, the earlier form that the mirror has.
    pub amended: SharedMap<MessageRef, MessageRef>,
}

impl Entry {
    pub fn message(&self) -> Option<MessageRef> {
        match self {
            Self::Taken(Item { message, .. }) | Self::Seen(message) => Some(*message),
            Self::Removed(_) | Self::Ids(_) => None,
        }
    }

    pub fn cost(&self) -> u32 {
        match self {
            Self::Removed(serials) => serials.len() as u32 * REMOVAL_COST,
            Self::Ids(ids) => ids.len() as u32 * ID_COST,
            _ => self.message().map_or(0, |message| message.cost()),
        }
    }

    fn event(&self, now: LogTime) -> FeedEvent {
        match self {
            Self::Taken(Item { message, .. }) | Self::Seen(message) => FeedEvent::Message(*message),
            Self::Removed(serials) => FeedEvent::Removed(serials.clone()),
            Self::Ids(ids) => FeedEvent::Ids(ids.iter().map(|id| id.aged(now)).collect()),
        }
    }
}

impl Feed {
    pub fn last_number(&self) -> u64 {
        self.acknowledged + self.outbox.len() as u64
    }

    pub fn may_take(&self) -> bool {
        self.reader.is_some_and(|reader| reader.is_flowing)
            && self.quota.is_none_or(|(last, _)| self.last_number() < last)
    }

    pub fn push(&mut self, entry: Entry) {
        self.outbox_cost += u64::from(entry.cost());
        self.outbox.push_back(entry);
    }

    pub fn take(&mut self, item: Item, consumer: &mut Consumer) {
        consumer.take(item.message.cost());
        self.push(Entry::Taken(item));
        consumer.awaits_room = !self.may_take();
    }

    pub fn acknowledge_next(&mut self) -> Option<Entry> {
        let entry = self.outbox.pop_front()?;
        (self.acknowledged, self.outbox_cost) = (self.acknowledged + 1, self.outbox_cost - u64::from(entry.cost()));
        Some(entry)
    }

    /// Sends the reader the events after this number.
    pub fn send_after(&self, number: u64, queue: QueueId, step: &mut Step) {
        let Some(Reader { channel, .. }) = self.reader.filter(|_| number < self.last_number()) else { return };
        if step.effects.concerns(channel.node) {
            let unsent = self.outbox.iter().skip((number - self.acknowledged) as usize);
            let events = unsent.map(|entry| entry.event(step.now)).collect();
            step.send(channel, Effect::Fed(Fed { queue, first_number: number + 1, events }));
        }
    }

    pub fn taken(&self) -> impl Iterator<Item = Item> {
        self.outbox.iter().filter_map(|entry| if let Entry::Taken(item) = entry { Some(*item) } else { None })
    }

    pub fn unsent(&self) -> Option<u64> {
        let Watch { unsent, removed, unsent_ids, amended: _ } = self.watch.as_ref()?;
        let id_events = unsent_ids.as_ref().map_or(0, |ids| ids.len().div_ceil(NAMED_PER_EVENT as u64));
        Some(unsent.len() + removed.len() + id_events)
    }

    /// When the feed is given up. `hold_millis` is how long others who want its messages have to wait for them.
    pub fn expiry(&self, hold_millis: Option<u64>) -> LogTime {
        match (self.reader, self.taken().next()) {
            (Some(_), _) => LogTime::NEVER,
            (None, Some(_)) => hold_millis.map_or(LogTime::NEVER, |millis| self.absent_since.plus(millis)),
            (None, None) => self.absent_since.plus(ABSENCE_MILLIS_MAX),
        }
    }

    pub fn save(&self, out: &mut dyn FnMut(FeedRecord)) {
        let &Self { feed_id, reader, absent_since, acknowledged, ref outbox, quota, ref watch, outbox_cost: _ } = self;

        out(FeedRecord::Open { feed_id, reader, absent_since, acknowledged, quota, is_watching: watch.is_some() });
        for entry in outbox {
            out(match entry.clone() {
                Entry::Taken(item) => FeedRecord::Taken(item.into()),
                Entry::Seen(message) => FeedRecord::Seen(message),
                Entry::Removed(serials) => FeedRecord::Removed(serials),
                Entry::Ids(ids) => FeedRecord::Ids(ids.iter().map(ByAge::key).collect()),
            });
        }
        let Some(Watch { unsent, removed, unsent_ids, amended }) = watch else { return };
        chunks(amended.iter().map(|(now, sent)| (*now, *sent))).map(FeedRecord::Amended).for_each(&mut *out);
        if let Some(ids) = unsent_ids {
            out(FeedRecord::WatchesIds);
            chunks(ids.iter().map(ByAge::key)).map(FeedRecord::UnsentIds).for_each(&mut *out);
        }
        chunks(unsent.iter().copied()).map(FeedRecord::UnsentMessages).for_each(&mut *out);
        chunks(removed.iter().copied()).map(FeedRecord::UnsentRemovals).for_each(out);
    }

    /// Returns `None` if the record does not fit those before it.
    pub fn restore(&mut self, record: FeedRecord) -> Option<()> {
        let by_age = |ids: Vec<_>| ids.into_iter().map(|(seen, hash)| ByAge(seen, hash));
        match record {
            FeedRecord::Ids(ids) => self.push(Entry::Ids(by_age(ids).collect())),
            FeedRecord::WatchesIds => self.watch.as_mut()?.unsent_ids = Some(SortedSet::default()),
            FeedRecord::UnsentIds(ids) => self.watch.as_mut()?.unsent_ids.as_mut()?.extend(by_age(ids)),
            FeedRecord::Open { feed_id, reader, absent_since, acknowledged, quota, is_watching } => {
                let watch = is_watching.then(Watch::default);
                *self = Self { feed_id, reader, absent_since, acknowledged, quota, watch, ..Self::default() };
            }
            FeedRecord::Taken(item) => self.push(Entry::Taken(item.into())),
            FeedRecord::Seen(message) => self.push(Entry::Seen(message)),
            FeedRecord::Removed(serials) => self.push(Entry::Removed(serials)),
            FeedRecord::UnsentMessages(messages) => self.watch.as_mut()?.unsent.extend(messages),
            FeedRecord::Amended(messages) => {
                let amended = &mut self.watch.as_mut()?.amended;
                messages.into_iter().for_each(|(now, sent)| _ = amended.insert(now, sent));
            }
            FeedRecord::UnsentRemovals(messages) => self.watch.as_mut()?.removed.extend(messages),
        }
        Some(())
    }

    fn fill_window(&mut self) {
        let window = self.reader.map_or(0, |reader| reader.window.into());
        while self.outbox.len() < window && self.outbox_cost < CONSUMER_CREDIT_BYTES.into() {
            let Some(entry) = self.watch.as_mut().and_then(Watch::next_event) else { return };
            self.push(entry);
        }
    }
}

impl Watch {
    /// Ids go last. A copy that had an id without its message would drop the publisher's retry of that message.
    fn next_event(&mut self) -> Option<Entry> {
        fn some<T: Keyed>(set: &mut SortedSet<T>) -> Option<impl Iterator<Item = T>> {
            (!set.is_empty()).then(|| std::iter::from_fn(|| set.pop_first()).take(NAMED_PER_EVENT))
        }
        (some(&mut self.removed).map(|messages| Entry::Removed(messages.map(Serial::from).collect())))
            .or_else(|| self.unsent.pop_first().map(Entry::Seen))
            .or_else(|| some(self.unsent_ids.as_mut()?).map(|ids| Entry::Ids(ids.collect())))
    }
}

impl Feeds {
    #[inline]
    pub fn note_arrival(&mut self, message: MessageRef) {
        if !self.0.is_empty() {
            self.watches().for_each(|watch| _ = watch.unsent.insert(message));
        }
    }

    /// Each new id also clears out two that the queue has forgotten, so an absent mirror's ids stay bounded.
    pub fn note_id(&mut self, id: ByAge, oldest: Option<&ByAge>) {
        for unsent in self.watches().filter_map(|watch| watch.unsent_ids.as_mut()) {
            unsent.insert(id);
            for _ in 0..2 {
                if unsent.first().map(ByAge::key) < oldest.map(ByAge::key) {
                    unsent.pop_first();
                }
            }
        }
    }

    /// Notes that the message has left the queue for good.
    #[inline]
    pub fn note_removal(&mut self, message: MessageRef) {
        if !self.0.is_empty() {
            for watch in self.watches() {
                if watch.unsent.remove(message.into()).is_none() {
                    watch.removed.insert(watch.amended.remove(&message).unwrap_or(message));
                }
            }
        }
    }

    /// A mirror keeps the form that it has been sent, so that the message keeps its place there and is never absent.
    pub fn note_amendment(&mut self, old: MessageRef, new: MessageRef) {
        for watch in self.watches() {
            if watch.unsent.remove(old.into()).is_some() {
                watch.unsent.insert(new);
            } else {
                let sent = watch.amended.remove(&old).unwrap_or(old);
                watch.amended.insert(new, sent);
            }
        }
    }

    /// Sends the watching feeds' new events, as far as their windows have room.
    pub fn report(&mut self, queue: QueueId, step: &mut Step) {
        for feed in self.0.values_mut().filter(|feed| feed.watch.is_some()) {
            let sent = feed.last_number();
            feed.fill_window();
            feed.send_after(sent, queue, step);
        }
    }

    /// The messages whose bodies are needed for unacknowledged events.
    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.0.values().flat_map(|feed| feed.outbox.iter().filter_map(Entry::message))
    }

    pub fn taken(&self) -> impl Iterator<Item = Item> {
        self.0.values().flat_map(Feed::taken)
    }

    fn watches(&mut self) -> impl Iterator<Item = &mut Watch> {
        self.0.values_mut().filter_map(|feed| feed.watch.as_mut())
    }
}
