//! The queues of a virtual host: their messages, their consumers, and the feeds that read them.
//!
//! A queue's fields are private to this folder. Whoever may have given a queue something to deliver, drop or wait for
//! reaches it through [`Queues::change`], so that it is processed before the entry ends.

mod all;
mod arrival;
mod audit;
mod backup;
mod consumers;
mod dead_lettering;
mod deduplication;
mod delivery;
mod feed;
mod feed_reader;
mod groups;
mod held_back;
mod inspect;
mod level;
mod mirror_copy;
mod mqtt;
mod ready;
mod records;
mod selections;
mod selective;
mod settings;
mod settling;
mod stream;

pub use all::{Owner, Queues, no_queue};
pub use arrival::{Arrival, Offer};
pub use audit::{Holdings, first_miscount};
pub use backup::{Contents, Placed, in_log_order, time_left, until};
pub use consumers::{Consumer, ConsumerKey};
pub use delivery::{Deliveries, Held};
pub use inspect::{Browsed, Counters, Holding, MessageState, QueueInfo, Totals};
pub use level::Item;
pub use mqtt::RETAINED_LEVEL;
pub use settings::{COMPARED, Settings, UNCOMPARED};

use super::dead_letters::DeadLetters;
use super::step::wire_count;
use super::stream::Stream;

use crate::log::QueueDefinition;
use crate::machine::{Answer, Step};
use crate::message::{MessageRef, Reason};
use crate::{Cause, ChannelKey, Fault, LogTime, Name, NodeId};
use consumers::Consumers;
use dead_lettering::{Fates, Undelivered};
use deduplication::{Seen, sweep_after};
use feed::Feeds;
use held_back::HeldBack;
use mirror_copy::MirrorCopy;
use ready::Ready;
use settings::{Overflow, Return};
use settling::Settling;
use std::collections::BTreeSet;

/// The work of finding the next message to expire, which can be anywhere in its chunk.
const EXPIRY_SEARCH_WORK: u64 = 2;

/// The work of the first arrival at a queue in an entry, which finds it in no cache.
const FIRST_ARRIVAL_COST: u64 = 12;

#[derive(Clone, Debug, Default)]
pub struct Queue {
    name: Name,
    definition: QueueDefinition,
    settings: Settings,
    owner: Option<Owner>,
    ready: Ready,
    held_back: Option<Box<HeldBack>>,
    unacked: u64,
    settling: Settling,
    undelivered: Undelivered,
    consumers: Consumers,
    /// The channels that have an epoch with this queue.
    channels: BTreeSet<ChannelKey>,
    /// When the queue was last declared or got from, or lost a consumer.
    last_used: LogTime,
    /// As in RabbitMQ, a quorum queue is in use for as long as any of its messages is held.
    is_draining: bool,
    /// No delivery times out before this.
    next_timeout: LogTime,
    /// The queue's entry among the deadlines of [`Queues`].
    deadline: Option<LogTime>,
    /// Whether the queue is among those to be processed when the entry ends.
    is_dirty: bool,
    /// The entry that last brought a message. It matters only within that entry, and so is not stored.
    last_arrival: u64,
    /// See [`Checkout::doubted_through`](crate::machine::Checkout).
    doubted_through: u64,
    counters: Counters,
    fates: Fates,
    feeds: Feeds,
    /// Present while the queue is a mirror's copy. It then has nothing ready.
    mirror_copy: Option<Box<MirrorCopy>>,
    /// Present if the queue is a stream. It then has nothing ready, and no consumers.
    stream: Option<Box<Stream>>,
    /// The bytes that have been enqueued since version 3 was switched on.
    #[cfg(feature = "next-version")]
    pub volume: u64,
}

impl Queue {
    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn definition(&self) -> &QueueDefinition {
        &self.definition
    }

    pub fn owner(&self) -> Option<Owner> {
        self.owner
    }

    /// Whether one of its consumers is a client of this node.
    pub fn is_consumed_on(&self, node: NodeId) -> bool {
        self.consumers.has_any_on(node)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// A new policy must not delete a queue for having been unused before it.
    pub fn set_settings(&mut self, settings: Settings, now: LogTime) {
        (self.settings, self.last_used, self.next_timeout) = (settings, now, now);
    }

    /// Returns whether the queue has to be processed when the entry ends.
    #[inline]
    fn enqueue(&mut self, offer: &Offer, step: &mut Step) -> bool {
        step.enqueued(1);
        if std::mem::replace(&mut self.last_arrival, step.index) != step.index {
            step.cost += FIRST_ARRIVAL_COST;
        }
        if self.append_routed(offer, step) || self.drops_at_qos_0(offer, step) {
            return true;
        }
        let (settings, arrival) = (&self.settings, &offer.arrival);
        let waits = arrival.due > step.now || settings.default_delay.is_some();
        let is_scheduled =
            waits || arrival.group.is_some() || settings.group_header.is_some() || settings.deduplication.is_some();
        if is_scheduled {
            step.cost += offer.reading_cost();
        }
        self.admits_once(offer, step) && {
            #[cfg(feature = "next-version")]
            if step.version >= 3 {
                self.volume += u64::from(offer.arrival.body_len);
            }
            self.judge(offer, step);
            let arrival = offer.arrival_under(&self.settings, step.now);
            self.push(&arrival, step.now);
            // Most of a wide fan-out only lengthens queues, and a second look at each would double its cost.
            let has_readers = self.consumers.is_waiting() || self.watches_messages();
            // A queue that is late does not wait to be woken, or its expiries could fall ever further behind.
            let deadline = self.deadline.unwrap_or(LogTime::NEVER);
            let is_due = deadline <= step.now || self.deadline_for(&arrival, step.now) < deadline;
            is_due || has_readers || self.is_too_long() || !step.is_bounded
        }
    }

    /// When the queue has to be looked at for the sake of a message that has just arrived.
    #[inline]
    fn deadline_for(&self, arrival: &Arrival, now: LogTime) -> LogTime {
        let change = if arrival.due > now { arrival.due } else { self.expiry_of(arrival, now) };
        self.settings.deduplication.map_or(change, |it| change.min(sweep_after(now.0 as Seen, it.window)))
    }

    #[inline]
    fn expiry_of(&self, arrival: &Arrival, now: LogTime) -> LogTime {
        match arrival.ttl {
            Arrival::EXPIRED => LogTime(now.0.saturating_sub(1)),
            ttl => now.plus(ttl.min(self.settings.message_ttl.unwrap_or(u64::MAX))),
        }
    }

    /// Returns the number of messages that it removed.
    pub fn purge(&mut self, step: &mut Step) -> u64 {
        step.cost += self.held_back.as_ref().map_or(0, |held_back| 4 * held_back.groups.count()) + self.length() / 64;
        self.scan_again(step);
        self.clear() + self.undelivered.purge(step.version)
    }

    /// Returns the number of messages that a deletion would remove.
    pub fn check_deletion(&self, if_unused: bool, if_empty: bool, step: &Step) -> Result<u64, Fault> {
        let refuse = |why| Err(Cause::PreconditionFailed.because(format!("queue '{}' {why}", self.name)));
        match self.waiting() + self.delayed() + self.undelivered.len() {
            _ if if_unused && self.stream().is_some() => refuse("is a stream, which does not know if it is unused"),
            _ if if_unused && self.consumers.len() > 0 => refuse("in use"),
            1.. if if_empty => refuse("not empty"),
            _ if if_unused && if_empty && step.version >= 2 && self.totals().messages() > 0 => refuse("in use"),
            messages => Ok(messages),
        }
    }

    /// How many messages are ready, or would be if the queue were not a copy or a stream.
    pub fn waiting(&self) -> u64 {
        let in_stream = self.stream().map_or(0, |stream| stream.totals().messages);
        self.length() + self.mirror_copy.as_ref().map_or(0, |copy| copy.len()) + in_stream
    }

    /// The messages and bytes that count against a limit which refuses. The delayed ones have their room kept.
    pub fn occupancy(&self) -> (u64, u64) {
        let delayed_bytes = self.held_back.as_ref().map_or(0, |it| it.delayed_bytes + it.overdue.bytes);
        (self.length() + self.delayed() + self.undelivered.len(), self.bytes() + delayed_bytes + self.undelivered.bytes)
    }

    pub fn may_refuse(&self) -> bool {
        self.mirror_copy.is_some() || self.settings.overflow != Overflow::DropHead
    }

    /// Whether the queue would refuse that many more messages, with that many bytes.
    pub fn would_refuse(&self, count: u64, bytes: u64) -> bool {
        let is_full = |(held, held_bytes): (u64, u64)| self.settings.is_exceeded_by(held + count, held_bytes + bytes);
        self.mirror_copy.is_some() || self.settings.overflow != Overflow::DropHead && is_full(self.occupancy())
    }

    #[inline]
    pub fn note_arrival(&mut self, message: MessageRef) {
        self.counters.enqueued += 1;
        self.feeds.note_arrival(message);
    }

    pub fn push(&mut self, arrival: &Arrival, now: LogTime) {
        self.note_arrival(arrival.message);
        if arrival.due > now { self.delay(*arrival) } else { self.make_ready(arrival, now) }
    }

    /// Makes a message ready, unless it has to wait for its group. Its TTL begins here.
    #[inline]
    pub fn make_ready(&mut self, arrival: &Arrival, now: LogTime) {
        if let Some(item) = self.enter_group(self.item_of(arrival, self.expiry_of(arrival, now))) {
            self.ready.push(item);
        }
    }

    #[inline]
    pub fn item_of(&self, &Arrival { message, body_len, priority, group, .. }: &Arrival, expires: LogTime) -> Item {
        Item::fresh(message, body_len, expires, self.settings.priorities.level(priority), group)
    }

    /// Takes the next unexpired message. Returns `None` also if work, or room for dead letters, ran out on the way.
    pub fn pop(&mut self, dead_letters: &mut DeadLetters, step: &mut Step) -> Option<Item> {
        self.pop_for(None, dead_letters, step)
    }

    /// Like [`Self::pop`], but takes only a match if a consumer with a selector is named.
    #[inline]
    pub fn pop_for(
        &mut self,
        selective: Option<ConsumerKey>,
        dead_letters: &mut DeadLetters,
        step: &mut Step,
    ) -> Option<Item> {
        let mut parked_max = None;
        loop {
            let item = match selective {
                Some(key) => self.ready.pop_match(key)?,
                None => self.ready.pop(self.settings.priorities, self.settings.version)?,
            };
            step.cost += self.selections_work();
            // A message that expires just now still goes out, which is what a TTL of zero asks for.
            if item.expires >= step.now {
                // A crash must not bring back the previous message of its group.
                step.effects.needs_sync |= item.group.is_some();
                return Some(item);
            }
            let parked_max = *parked_max.get_or_insert_with(|| self.parked_max(dead_letters, step));
            self.discard(&item, Reason::Expired, dead_letters);
            if !step.spend() || dead_letters.len() >= parked_max {
                return None;
            }
        }
    }

    /// Removes what has expired, and then what is over the limits, for as long as the step's work lasts.
    pub fn drop_excess(&mut self, dead_letters: &mut DeadLetters, step: &mut Step) {
        let parked_max = self.parked_max(dead_letters, step);
        while step.has_work() && dead_letters.len() < parked_max {
            let (item, reason) = match self.pop_expired(step.now) {
                None if self.is_too_long() => (self.pop_oldest(), Reason::MaxLength),
                expired => (expired, Reason::Expired),
            };
            let Some(item) = item else { return };
            self.discard(&Item { group: None, ..item }, reason, dead_letters);
            self.advance_group_at_head(item.group);
            step.spend();
            step.goes_on_after(if reason == Reason::Expired { EXPIRY_SEARCH_WORK } else { 0 });
            step.goes_on_after(self.selections_work());
        }
    }

    fn pop_expired(&mut self, now: LogTime) -> Option<Item> {
        let version = self.settings.version;
        self.ready.pop_expired(now, version).or_else(|| self.held_back.as_mut()?.groups.pop_expired(now, version))
    }

    /// Takes the first ready message, unless an older one waits behind its group. So a busy group pushes out its own.
    fn pop_oldest(&mut self) -> Option<Item> {
        let is_older = |behind: &Item| self.ready.iter().next().is_none_or(|head| behind.message < head.message);
        match self.held_back.as_mut().filter(|held_back| held_back.groups.iter().next().is_some_and(is_older)) {
            Some(held_back) => held_back.groups.pop_oldest(),
            None => self.ready.pop(self.settings.priorities, self.settings.version),
        }
    }

    pub fn is_too_long(&self) -> bool {
        self.settings.overflow == Overflow::DropHead && self.settings.is_exceeded_by(self.length(), self.bytes())
    }

    /// Puts a message back in its place, unless it has come back too often. `how` says whether and when that was a try.
    pub fn requeue(&mut self, item: Item, how: Option<(Return, LogTime)>, dead_letters: &mut DeadLetters) {
        self.counters.returned += 1;
        let item = Item { returns: item.returns.saturating_add(1), ..item };
        match (self.settings.delivery_limit, how) {
            (Some(limit), _) if u64::from(item.failures()) > limit => {
                self.discard(&item, Reason::DeliveryLimit, dead_letters)
            }
            (_, Some((how, now))) => self.put_back_after(item, self.settings.wait(how, item.failures()), now),
            (_, None) => self.ready.put_back(item),
        }
    }

    /// Puts back at once a message that the broker has taken from its holder. That counts towards no limit.
    pub fn take_back(&mut self, item: Item) {
        self.counters.returned += 1;
        let (returns, excused) = (item.returns.saturating_add(1), item.excused.saturating_add(1));
        self.ready.put_back(Item { returns, excused, ..item });
    }

    /// Puts back a message that was never tried.
    pub fn release(&mut self, item: Item, now: LogTime) {
        self.counters.returned += 1;
        let wait = self.settings.retry.map_or(0, |retry| retry.wait(Return::Given, item.failures().max(1)));
        self.put_back_after(Item { is_released: true, ..item }, wait, now);
    }

    pub fn discard(&mut self, item: &Item, reason: Reason, dead_letters: &mut DeadLetters) {
        self.note_removal(item);
        self.dead_letter(item.message, reason, dead_letters);
    }

    /// Tells the feeds, the selections and the message's group that the message has left the queue for good.
    #[inline]
    pub fn note_removal(&mut self, item: &Item) {
        self.forget(item.message);
        self.advance_group(item.group);
    }

    #[inline]
    fn forget(&mut self, message: MessageRef) {
        self.feeds.note_removal(message);
        self.ready.selections.iter_mut().for_each(|selections| selections.note_removal(message));
    }

    /// Whether feeds or selections have to hear of each message that comes or goes.
    #[inline]
    fn watches_messages(&self) -> bool {
        !self.feeds.0.is_empty() || self.ready.selections.is_some()
    }

    /// Has a message take the place of one that a channel holds.
    pub fn amend(&mut self, item: &mut Item, offer: &Offer, step: &mut Step) {
        self.feeds.note_amendment(item.message, offer.arrival.message);
        self.ready.selections.iter_mut().for_each(|selections| selections.note_removal(item.message));
        (item.message, item.body_len) = (offer.arrival.message, offer.arrival.body_len);
        self.judge(offer, step);
    }

    pub fn note_draining(&mut self, now: LogTime) {
        let is_draining = self.settings.expires.is_some() && self.unacked > 0 && self.definition.is_quorum();
        if std::mem::replace(&mut self.is_draining, is_draining) {
            self.last_used = now;
        }
    }

    pub fn unused_until(&self) -> LogTime {
        let is_unused = self.consumers.len() == 0 && !self.is_draining && self.mirror_copy.is_none();
        self.settings.expires.filter(|_| is_unused).map_or(LogTime::NEVER, |after| self.last_used.plus(after))
    }

    /// When the queue has to be looked at again, even if nothing happens to it.
    pub fn next_deadline(&self, now: LogTime) -> Option<LogTime> {
        let timeout = self.settings.consumer_timeout.map_or(LogTime::NEVER, |_| self.next_timeout);
        let earliest = self.ready.next_expiry(self.settings.version).min(self.unused_until()).min(timeout);
        let earliest = earliest.min(self.undelivered.next_try()).min(self.next_in_held_back());
        let in_stream =
            self.stream().zip(self.settings.retention.as_deref()).and_then(|(it, kept)| it.next_expiry(kept));
        let earliest = earliest.min(in_stream.unwrap_or(LogTime::NEVER));
        let earliest = self.feed_expiries(self.consumers.len() > 0).fold(earliest, |time, (_, it)| time.min(it));
        let is_unfinished =
            self.is_settling() || self.is_too_long() || self.has_room_for_overdue() || self.has_deliveries_due();
        let is_unfinished = is_unfinished || self.has_placing_due();
        if is_unfinished { Some(now) } else { Some(earliest).filter(|time| *time != LogTime::NEVER) }
    }

    /// Answers a declaration, which counts as a use of the queue.
    pub fn redeclare(&mut self, now: LogTime) -> Answer {
        self.last_used = now;
        let (messages, consumers) = (wire_count(self.waiting()), wire_count(self.consumers.len()));
        Answer::Queue { name: self.name.clone(), messages, consumers }
    }
}
