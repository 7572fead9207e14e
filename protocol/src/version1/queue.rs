//! A queue in a checkpoint of version 1. Its indexes and settings are read only because they lie between the other fields.

use crate::checkpoint::{
    Arrival, Consumer, ConsumerRecord, Counters, DeduplicationRecord, FeedRecord, GroupRecord, HostRecord, Progress,
    QueueRecord, Reader, ReadyRecord, chunks,
};
use crate::command::{QueueDefinition, Serial};
use crate::ids::FeedId;
use crate::message::{GroupKey, MessageRef, Reason, Table};
use crate::{ChannelKey, ConnectionId, ConsumerId, LogTime, Name, NodeId, QueueId, checkpoint};
use rkyv::{Archive, Deserialize};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub(super) type Bound = (Name, Name, Table);

#[derive(Archive, Deserialize)]
pub(super) struct Queue {
    name: Name,
    definition: QueueDefinition,
    settings: Settings,
    owner: Option<(NodeId, ConnectionId)>,
    ready: Ready,
    held_back: Option<Box<HeldBack>>,
    unacked: u64,
    undelivered: Undelivered,
    consumers: Consumers,
    channels: BTreeSet<ChannelKey>,
    bindings: Arc<BTreeSet<Bound>>,
    last_used: LogTime,
    is_draining: bool,
    next_timeout: LogTime,
    deadline: Option<LogTime>,
    is_dirty: bool,
    doubted_through: u64,
    counters: Counters,
    feeds: BTreeMap<Name, Feed>,
    mirror_copy: Option<Box<MirrorCopy>>,
}

#[derive(Archive, Deserialize)]
struct Settings {
    message_ttl: Option<u64>,
    expires: Option<u64>,
    max_length: Option<u64>,
    max_bytes: Option<u64>,
    overflow: u8,
    dead_letter_exchange: Option<Name>,
    dead_letter_routing_key: Option<Name>,
    keeps_dead_letters: bool,
    delivery_limit: Option<u64>,
    shows_delivery_count: bool,
    priorities: Priorities,
    consumer_timeout: Option<u64>,
    default_delay: Option<u64>,
    deduplication: Option<(u64, u64)>,
    group_header: Option<Name>,
    retry: Option<(Option<u8>, u64, u64)>,
}

#[derive(Archive, Deserialize)]
enum Priorities {
    Ignored,
    Strict(u8),
    TwoToOne,
}

#[derive(Archive, Deserialize)]
struct Ready {
    levels: BTreeMap<u8, Level>,
    last_place: u64,
    streak: u8,
    len: u64,
    bytes: u64,
}

#[derive(Archive, Deserialize, Clone, Copy)]
pub(super) struct Item {
    message: MessageRef,
    body_len: u32,
    expires: LogTime,
    level: u8,
    place: u64,
    returns: u32,
    is_released: bool,
    group: Option<GroupKey>,
}

#[derive(Archive, Deserialize)]
struct Level {
    returned: BTreeMap<u64, Item>,
    fresh: VecDeque<Arc<Chunk>>,
}

#[derive(Archive, Deserialize, Clone)]
struct Chunk {
    messages: Vec<MessageRef>,
    body_lens: Vec<u32>,
    expiries: Vec<LogTime>,
    groups: Vec<Option<GroupKey>>,
}

#[derive(Archive, Deserialize)]
struct HeldBack {
    delayed: Timetable<Arrival>,
    retrying: Timetable<(LogTime, Item)>,
    delayed_bytes: u64,
    groups: Groups,
    ids: SeenIds,
}

#[derive(Archive, Deserialize)]
pub(super) struct Timetable<T> {
    recent: SortedSet<T>,
    sealed: Vec<SortedSet<T>>,
    len: u64,
}

#[derive(Archive, Deserialize)]
struct SortedSet<T> {
    chunks: VecDeque<Arc<VecDeque<T>>>,
    len: u64,
}

#[derive(Archive, Deserialize)]
struct Groups {
    in_play: SortedSet<GroupKey>,
    behind: SortedSet<Item>,
    by_age: SortedSet<(u64, Option<GroupKey>)>,
    last_place: u64,
    bytes: u64,
}

#[derive(Archive, Deserialize)]
struct SeenIds {
    by_id: SortedSet<([u64; 2], LogTime)>,
    by_age: SortedSet<(LogTime, [u64; 2])>,
    duplicates: u64,
    evicted: u64,
}

#[derive(Archive, Deserialize)]
struct Undelivered {
    messages: VecDeque<(MessageRef, Reason)>,
    bytes: u64,
    retried: VecDeque<MessageRef>,
    next_try: LogTime,
    interval: u64,
}

#[derive(Archive, Deserialize)]
struct Consumers {
    all: BTreeMap<(ChannelKey, ConsumerId), Consumer>,
    line: BTreeMap<(i64, u64), (ChannelKey, ConsumerId)>,
    last_turn_number: u64,
    is_exclusive: bool,
    single: Option<Single>,
}

#[derive(Archive, Deserialize)]
struct Single {
    uses_priority: bool,
    active: Option<(ChannelKey, ConsumerId)>,
    successor: Option<(ChannelKey, ConsumerId)>,
}

#[derive(Archive, Deserialize)]
struct Feed {
    feed_id: FeedId,
    reader: Option<Reader>,
    absent_since: LogTime,
    acknowledged: u64,
    outbox: VecDeque<Entry>,
    outbox_cost: u64,
    quota: Option<(u64, u64)>,
    watch: Option<Watch>,
}

#[derive(Archive, Deserialize)]
enum Entry {
    Taken(Item),
    Seen(MessageRef),
    Removed(Vec<Serial>),
}

#[derive(Archive, Deserialize)]
struct Watch {
    unsent: SortedSet<MessageRef>,
    removed: SortedSet<MessageRef>,
}

#[derive(Archive, Deserialize)]
struct MirrorCopy {
    feed_id: FeedId,
    progress: Progress,
    owner: (Name, Name),
    origin: Name,
    messages: SortedSet<(Serial, Arrival)>,
    bytes: u64,
}

impl<T: Clone> SortedSet<T> {
    fn items(&self) -> impl Iterator<Item = T> {
        self.chunks.iter().flat_map(|chunk| chunk.iter().cloned())
    }
}

impl<T: Clone> Timetable<T> {
    pub fn items(&self) -> impl Iterator<Item = T> {
        self.sealed.iter().chain([&self.recent]).flat_map(SortedSet::items)
    }
}

impl Item {
    pub fn convert(self) -> checkpoint::Item {
        let Self { message, body_len, expires, level, place, returns, is_released, group } = self;
        checkpoint::Item { message, body_len, expires, level, place, returns, excused: 0, is_released, group }
    }
}

impl Queue {
    pub fn convert(&self, id: QueueId, out: &mut dyn FnMut(HostRecord)) {
        let &Self { owner, last_used, deadline, next_timeout, is_draining, doubted_through, .. } = self;
        out(HostRecord::Queue { id, name: self.name.clone(), definition: self.definition.clone(), owner, last_used });
        let out = &mut |record| out(HostRecord::OfQueue { id, record });
        out(QueueRecord::Counters(self.counters));
        out(QueueRecord::Times { deadline, next_timeout, is_draining, doubted_through });
        out(QueueRecord::Unacked(self.unacked));
        out(QueueRecord::Channels(self.channels.iter().copied().collect()));
        self.consumers.convert(&mut |record| out(QueueRecord::Consumers(record)));
        self.ready.convert(&mut |record| out(QueueRecord::Ready(record)));
        self.held_back.iter().for_each(|held_back| held_back.convert(out));
        let Undelivered { messages, retried, next_try, interval, .. } = &self.undelivered;
        out(QueueRecord::Undelivered(messages.clone().into()));
        out(QueueRecord::UndeliveredRetried(retried.clone().into()));
        out(QueueRecord::UndeliveredTimer { next_try: *next_try, interval: *interval });
        for (name, feed) in &self.feeds {
            feed.convert(&mut |record| out(QueueRecord::Feed { name: name.clone(), record }));
        }
        if let Some(MirrorCopy { feed_id, progress, owner, origin, messages, .. }) = self.mirror_copy.as_deref() {
            let (owner, origin) = (owner.clone(), origin.clone());
            out(QueueRecord::Copy { feed_id: *feed_id, progress: *progress, owner, origin });
            chunks(messages.items()).map(QueueRecord::Copied).for_each(out);
        }
    }
}

impl Consumers {
    fn convert(&self, out: &mut dyn FnMut(ConsumerRecord)) {
        out(ConsumerRecord::Turns { last_turn_number: self.last_turn_number, is_exclusive: self.is_exclusive });
        self.all.iter().for_each(|(&(channel, id), &consumer)| out(ConsumerRecord::Consumer { channel, id, consumer }));
        let Some(Single { active, successor, .. }) = self.single else { return };
        out(ConsumerRecord::Single { active, successor });
    }
}

impl Ready {
    fn convert(&self, out: &mut dyn FnMut(ReadyRecord)) {
        out(ReadyRecord::Order { last_place: self.last_place, streak: self.streak });
        for (&level, Level { returned, fresh }) in &self.levels {
            chunks(returned.values().map(|item| item.convert())).map(ReadyRecord::Returned).for_each(&mut *out);
            // Each chunk stays one, since a withdrawal in an entry of version 1 depends on where they begin.
            for Chunk { messages, body_lens, expiries, groups } in fresh.iter().map(|chunk| Chunk::clone(chunk)) {
                out(ReadyRecord::Fresh { level, messages, body_lens, expiries, groups });
            }
        }
    }
}

impl HeldBack {
    fn convert(&self, out: &mut dyn FnMut(QueueRecord)) {
        let Self { delayed, retrying, groups, ids, .. } = self;
        chunks(delayed.items()).map(QueueRecord::Delayed).for_each(&mut *out);
        let retrying = retrying.items().map(|(due, item)| (due, item.convert()));
        chunks(retrying).map(QueueRecord::Retrying).for_each(&mut *out);
        out(QueueRecord::Groups(GroupRecord::LastPlace(groups.last_place)));
        chunks(groups.in_play.items()).map(GroupRecord::InPlay).map(QueueRecord::Groups).for_each(&mut *out);
        let behind = groups.behind.items().map(Item::convert);
        chunks(behind).map(GroupRecord::Behind).map(QueueRecord::Groups).for_each(&mut *out);
        let &SeenIds { duplicates, evicted, .. } = ids;
        out(QueueRecord::Deduplication(DeduplicationRecord::Counters { duplicates, evicted }));
        let ids = ids.by_age.items().map(|(seen, hash)| (seen.0 as i64, hash));
        chunks(ids).map(DeduplicationRecord::Ids).map(QueueRecord::Deduplication).for_each(out);
    }
}

impl Feed {
    fn convert(&self, out: &mut dyn FnMut(FeedRecord)) {
        let &Self { feed_id, reader, absent_since, acknowledged, quota, .. } = self;
        out(FeedRecord::Open { feed_id, reader, absent_since, acknowledged, quota, is_watching: self.watch.is_some() });
        for entry in &self.outbox {
            out(match entry {
                Entry::Taken(item) => FeedRecord::Taken(item.convert()),
                Entry::Seen(message) => FeedRecord::Seen(*message),
                Entry::Removed(serials) => FeedRecord::Removed(serials.clone()),
            });
        }
        let Some(Watch { unsent, removed }) = &self.watch else { return };
        chunks(unsent.items()).map(FeedRecord::UnsentMessages).for_each(&mut *out);
        chunks(removed.items()).map(FeedRecord::UnsentRemovals).for_each(out);
    }
}
