//! What a queue keeps for the links that read it. A feed outlives its reader, so that the next goes on where that one was.
//!
//! One that watches notes only which messages it has yet to send, and which of those that it sent have gone. So however
//! long its mirror is away, it pins no body beyond its window, and takes no more memory than the queue has.

use super::{consumers::Consumer, ready::Item, roster::Roster};
use crate::checkpoint::{FeedRecord, chunks};
use crate::limits::CONSUMER_CREDIT_BYTES;
use crate::log::{MessageRef, Serial};
use crate::machine::saving::stored_as;
use crate::machine::{Effect, Fed, FeedEvent, Step};
use crate::{ChannelKey, ConsumerId, Epoch, LogTime, Name, QueueId};
use std::collections::{BTreeMap, VecDeque};

const REMOVALS_PER_EVENT: usize = 1024;

/// The bytes of a feed's window that naming one removed message takes.
const REMOVAL_COST: u32 = 16;

/// A feed that has had no reader for this long is forgotten, unless it has taken messages.
const ABSENCE_MILLIS_MAX: u64 = 24 * 3_600_000;

#[derive(Clone, Debug, Default)]
pub(super) struct Feeds(pub BTreeMap<Name, Feed>);

#[derive(Clone, Debug, Default)]
pub(super) struct Feed {
    pub stream: Epoch,
    pub reader: Option<Reader>,
    pub absent_since: LogTime,
    pub acknowledged: u64,
    /// The events after that one.
    pub outbox: VecDeque<Entry>,
    outbox_cost: u64,
    /// The number at which it stops taking, and the revision of the link for which that was worked out.
    pub quota: Option<(u64, u64)>,
    pub watch: Option<Watch>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Reader {
    pub channel: ChannelKey,
    pub consumer: Option<ConsumerId>,
    pub window: u16,
    pub is_flowing: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Entry {
    /// It counts as unacked in its queue.
    Taken(Item),
    Seen(MessageRef),
    Removed(Vec<Serial>),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Watch {
    pub unsent: Roster<MessageRef>,
    removed: Roster<MessageRef>,
}

stored_as!(Reader, crate::checkpoint::Reader, { channel, consumer, window, is_flowing });

impl Entry {
    pub fn message(&self) -> Option<MessageRef> {
        match self {
            Self::Taken(Item { message, .. }) | Self::Seen(message) => Some(*message),
            Self::Removed(_) => None,
        }
    }

    pub fn cost(&self) -> u32 {
        match self {
            Self::Removed(serials) => serials.len() as u32 * REMOVAL_COST,
            _ => self.message().map_or(0, |message| message.cost()),
        }
    }

    fn event(&self) -> FeedEvent {
        match self {
            Self::Taken(Item { message, .. }) | Self::Seen(message) => FeedEvent::Message(*message),
            Self::Removed(serials) => FeedEvent::Removed(serials.clone()),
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
        consumer.is_gated = !self.may_take();
    }

    pub fn acknowledge_next(&mut self) -> Option<Entry> {
        let entry = self.outbox.pop_front()?;
        (self.acknowledged, self.outbox_cost) = (self.acknowledged + 1, self.outbox_cost - u64::from(entry.cost()));
        Some(entry)
    }

    /// Gives the reader the events after this number.
    pub fn send_after(&self, number: u64, queue: QueueId, step: &mut Step) {
        let Some(Reader { channel, .. }) = self.reader.filter(|_| number < self.last_number()) else { return };
        if step.effects.concerns(channel.node) {
            let events = self.outbox.iter().skip((number - self.acknowledged) as usize).map(Entry::event).collect();
            step.send(channel, Effect::Fed(Fed { queue, first_number: number + 1, events }));
        }
    }

    pub fn taken(&self) -> impl Iterator<Item = Item> {
        self.outbox.iter().filter_map(|entry| if let Entry::Taken(item) = entry { Some(*item) } else { None })
    }

    pub fn unsent(&self) -> Option<u64> {
        self.watch.as_ref().map(|watch| watch.unsent.len() + watch.removed.len())
    }

    /// When it is given up. `patience` is how long others who want its messages have to wait for them.
    pub fn expiry(&self, patience: Option<u64>) -> LogTime {
        match (self.reader, self.taken().next()) {
            (Some(_), _) => LogTime::NEVER,
            (None, Some(_)) => patience.map_or(LogTime::NEVER, |millis| self.absent_since.plus(millis)),
            (None, None) => self.absent_since.plus(ABSENCE_MILLIS_MAX),
        }
    }

    pub fn save(&self, out: &mut dyn FnMut(FeedRecord)) {
        let &Self { stream, reader, absent_since, acknowledged, ref outbox, quota, ref watch, outbox_cost: _ } = self;
        let (reader, is_watching) = (reader.map(Into::into), watch.is_some());
        out(FeedRecord::Open { stream, reader, absent_since, acknowledged, quota, is_watching });
        for entry in outbox {
            out(match entry.clone() {
                Entry::Taken(item) => FeedRecord::Taken(item.into()),
                Entry::Seen(message) => FeedRecord::Seen(message),
                Entry::Removed(serials) => FeedRecord::Removed(serials),
            });
        }
        let Some(Watch { unsent, removed }) = watch else { return };
        chunks(unsent.iter().copied()).map(FeedRecord::UnsentMessages).for_each(&mut *out);
        chunks(removed.iter().copied()).map(FeedRecord::UnsentRemovals).for_each(out);
    }

    /// `None` if the record does not fit those before it.
    pub fn restore(&mut self, record: FeedRecord) -> Option<()> {
        match record {
            FeedRecord::Open { stream, reader, absent_since, acknowledged, quota, is_watching } => {
                let (reader, watch) = (reader.map(Into::into), is_watching.then(Watch::default));
                *self = Self { stream, reader, absent_since, acknowledged, quota, watch, ..Self::default() };
            }
            FeedRecord::Taken(item) => self.push(Entry::Taken(item.into())),
            FeedRecord::Seen(message) => self.push(Entry::Seen(message)),
            FeedRecord::Removed(serials) => self.push(Entry::Removed(serials)),
            FeedRecord::UnsentMessages(messages) => self.watch.as_mut()?.unsent.extend(messages),
            FeedRecord::UnsentRemovals(messages) => self.watch.as_mut()?.removed.extend(messages),
        }
        Some(())
    }

    fn fill_window(&mut self) {
        let window = self.reader.map_or(0, |reader| reader.window.into());
        while self.outbox.len() < window && self.outbox_cost < CONSUMER_CREDIT_BYTES.into() {
            let Some(Watch { unsent, removed }) = &mut self.watch else { return };
            let serials = std::iter::from_fn(|| removed.pop_first()).take(REMOVALS_PER_EVENT).map(Serial::from);
            let removals = Some(Vec::from_iter(serials)).filter(|serials| !serials.is_empty());
            let Some(entry) = removals.map(Entry::Removed).or_else(|| unsent.pop_first().map(Entry::Seen)) else {
                return;
            };
            self.push(entry);
        }
    }
}

impl Feeds {
    #[inline]
    pub fn note_arrival(&mut self, message: MessageRef) {
        if !self.0.is_empty() {
            self.watches().for_each(|watch| _ = watch.unsent.insert(message));
        }
    }

    /// The message has left the queue for good.
    #[inline]
    pub fn note_removal(&mut self, message: MessageRef) {
        if !self.0.is_empty() {
            for watch in self.watches() {
                if watch.unsent.remove(message.into()).is_none() {
                    watch.removed.insert(message);
                }
            }
        }
    }

    /// Sends what those that watch have room for.
    pub fn report(&mut self, queue: QueueId, step: &mut Step) {
        for feed in self.0.values_mut().filter(|feed| feed.watch.is_some()) {
            let sent = feed.last_number();
            feed.fill_window();
            feed.send_after(sent, queue, step);
        }
    }

    /// Those whose bodies are needed for the events that are on their way.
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
