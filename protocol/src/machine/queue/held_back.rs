//! What a queue keeps beside its ready messages: delays, retries, message groups and deduplication ids.
//!
//! An empty `HeldBack` is not saved, so nothing that the machine does may depend on whether a queue has one.

use super::arrival::{Arrival, Offer, after};
use super::deduplication::{ByAge, SeenIds};
use super::groups::Groups;
use super::settings::Overflow;
use super::{Item, Queue};
use crate::LogTime;
use crate::machine::Step;
use crate::machine::collections::{Keyed, Timed, Timetable};
use crate::message::{Fate, GroupKey, MessageRef};

#[derive(Clone, Debug, Default)]
pub struct HeldBack {
    pub delayed: Timetable<Arrival>,
    pub retrying: Timetable<Retrying>,
    /// The total size of the delayed and retrying bodies.
    pub delayed_bytes: u64,
    pub overdue: Overdue,
    pub groups: Groups,
    pub ids: SeenIds,
}

/// A message that waits for a retry. It stays its group's current message, and keeps its place in the queue.
#[derive(Clone, Copy, Debug)]
pub struct Retrying {
    pub due: LogTime,
    pub item: Item,
}

impl Keyed for Retrying {
    type Key = (LogTime, u64);

    fn key(&self) -> Self::Key {
        (self.due, self.item.place)
    }
}

impl Timed for Retrying {
    fn message(&self) -> MessageRef {
        self.item.message
    }
}

impl HeldBack {
    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        let items = self.retrying.unordered().map(|it| &it.item).chain(self.groups.unordered());
        let arrivals = self.delayed.unordered().chain(self.overdue.messages.unordered());
        arrivals.map(|arrival| arrival.message).chain(items.map(|item| item.message))
    }
}

/// The messages that have fallen due in a delaying exchange, and wait for room in a queue that refuses publishes.
/// Their publishers were given confirms long ago, so a refusal would reach nobody.
#[derive(Clone, Debug, Default)]
pub struct Overdue {
    pub messages: Timetable<Arrival>,
    /// The total size of the bodies.
    pub bytes: u64,
}

impl Overdue {
    pub fn insert(&mut self, arrival: Arrival) {
        self.bytes += u64::from(arrival.body_len) * u64::from(self.messages.insert(arrival));
    }
}

impl Queue {
    /// How many messages are ready, including those that wait behind others of their groups.
    pub fn length(&self) -> u64 {
        self.ready.len() + self.held_back.as_ref().map_or(0, |it| it.groups.len())
    }

    /// The total size of the bodies that `length` counts.
    pub fn bytes(&self) -> u64 {
        self.ready.bytes() + self.held_back.as_ref().map_or(0, |it| it.groups.bytes())
    }

    pub fn delayed(&self) -> u64 {
        self.held_back.as_ref().map_or(0, |it| it.delayed.len() + it.retrying.len() + it.overdue.messages.len())
    }

    /// The ready and held-back messages.
    pub fn unheld(&self) -> impl Iterator<Item = MessageRef> {
        self.ready.messages().chain(self.held_back.iter().flat_map(|it| it.messages()))
    }

    pub fn has_seen(&self, offer: &Offer, now: LogTime) -> bool {
        let (Some(limits), Some(held_back)) = (self.settings.deduplication, &self.held_back) else { return false };
        offer.id().is_some_and(|id| held_back.ids.has(ByAge::of(id, now).1, limits.window, now))
    }

    /// Remembers the message's id, and returns whether the message is no duplicate.
    #[inline]
    pub fn admits_once(&mut self, offer: &Offer, step: &mut Step) -> bool {
        let Some((deduplication, id)) = self.settings.deduplication.and_then(|it| Some((it, offer.id()?))) else {
            return true;
        };
        // If the message were delivered and then lost in a crash, its id would be too, and a repeat would get in.
        step.effects.needs_sync = true;
        let is_new = self.remember(ByAge::of(id, step.now), deduplication, step.now);
        self.held_back.get_or_insert_default().ids.duplicates += u64::from(!is_new);
        is_new
    }

    pub fn delay(&mut self, arrival: Arrival) {
        let held_back = self.held_back.get_or_insert_default();
        held_back.delayed_bytes += u64::from(arrival.body_len) * u64::from(held_back.delayed.insert(arrival));
    }

    /// Puts a message that has been out back in its place, after this many milliseconds.
    pub fn put_back_after(&mut self, item: Item, delay: u64, now: LogTime) {
        if delay == 0 {
            return self.ready.put_back(item);
        }
        // A message that expires meanwhile is brought back to do so on time.
        let latest = if self.settings.version < 2 { LogTime::NEVER } else { item.expires.plus(1) };
        self.retry_at(Retrying { due: after(now, delay).min(latest), item });
    }

    pub fn retry_at(&mut self, retrying: Retrying) {
        let held_back = self.held_back.get_or_insert_default();
        held_back.delayed_bytes += u64::from(retrying.item.body_len);
        held_back.retrying.insert(retrying);
    }

    /// Returns the message, unless it has to wait for another of its group.
    #[inline]
    pub fn enter_group(&mut self, item: Item) -> Option<Item> {
        item.group.map_or(Some(item), |group| self.held_back.get_or_insert_default().groups.enter(group, item))
    }

    #[inline]
    pub fn advance_group(&mut self, group: Option<GroupKey>) {
        if let Some(next) = group.and_then(|group| self.held_back.as_mut()?.groups.advance(group)) {
            self.ready.push(next);
        }
    }

    /// Like `advance_group`, for a queue that drops its oldest messages, which the group's next may well be.
    pub fn advance_group_at_head(&mut self, group: Option<GroupKey>) {
        let Some(next) = group.and_then(|group| self.held_back.as_mut()?.groups.advance(group)) else { return };
        if self.ready.iter().next().is_some_and(|head| next.message < head.message) {
            let place = self.ready.new_place();
            self.ready.put_back(Item { place, ..next });
        } else {
            self.ready.push(next);
        }
    }

    /// Makes the due messages ready, and forgets old ids, for as long as the step's work lasts.
    pub fn advance_held_back(&mut self, step: &mut Step) {
        let (now, window) = (step.now, self.id_window());
        while let Some(held_back) = self.held_back.as_mut().filter(|_| step.has_work()) {
            if let Some(Retrying { item, .. }) = held_back.retrying.pop_first_if(|it| it.due <= now) {
                held_back.delayed_bytes -= u64::from(item.body_len);
                self.ready.put_back(item);
            } else if let Some(arrival) = held_back.delayed.pop_first_if(|it| it.due <= now) {
                held_back.delayed_bytes -= u64::from(arrival.body_len);
                self.make_ready(&arrival, now);
            } else {
                return held_back.ids.sweep(window, now, || step.spend());
            }
            step.spend();
            step.goes_on_after(self.selections_work());
        }
    }

    pub fn next_in_held_back(&self) -> LogTime {
        let Some(held_back) = &self.held_back else { return LogTime::NEVER };
        let due = [held_back.delayed.first().map(|it| it.due), held_back.retrying.first().map(|it| it.due)];
        let times = due.into_iter().flatten().chain(held_back.groups.next_expiry(self.settings.version));
        times.fold(held_back.ids.next_sweep(self.id_window()), LogTime::min)
    }

    /// Removes all ready and held-back messages, and returns their number. The ids stay.
    pub fn clear(&mut self) -> u64 {
        let count = self.length() + self.delayed();
        if let Some(held_back) = &mut self.held_back {
            held_back.groups.clear();
            let retrying = std::mem::take(&mut held_back.retrying);
            let in_play = self.ready.grouped().chain(retrying.unordered().filter_map(|it| it.item.group));
            in_play.for_each(|group| _ = held_back.groups.advance(group));
            (held_back.delayed, held_back.delayed_bytes, held_back.overdue) = Default::default();
        }
        self.ready.clear();
        count
    }

    /// Removes the picked ready and held-back messages, and stops looking once it has found `count`.
    /// Returns those that had become ready, for the caller to pass to [`Self::note_removal`].
    pub fn withdraw(&mut self, count: usize, mut is_picked: impl FnMut(MessageRef) -> bool) -> Vec<Item> {
        let mut items = self.ready.extract(count, &mut is_picked);
        if let Some(held_back) = self.held_back.as_mut().filter(|_| items.len() < count) {
            let delayed = held_back.delayed.extract(|it| is_picked(it.message));
            let retrying = held_back.retrying.extract(|it| is_picked(it.item.message)).into_iter().map(|it| it.item);
            let overdue = held_back.overdue.messages.extract(|it| is_picked(it.message));
            held_back.delayed_bytes -= delayed.iter().map(|it| u64::from(it.body_len)).sum::<u64>();
            held_back.overdue.bytes -= overdue.iter().map(|it| u64::from(it.body_len)).sum::<u64>();
            items.extend(retrying.inspect(|item| held_back.delayed_bytes -= u64::from(item.body_len)));
            items.extend(held_back.groups.extract(|item| is_picked(item.message)));
            delayed.into_iter().chain(overdue).for_each(|arrival| self.forget(arrival.message));
        }
        items
    }

    fn id_window(&self) -> u64 {
        self.settings.deduplication.map_or(0, |deduplication| deduplication.window)
    }

    pub fn overdue(&self) -> u64 {
        self.held_back.as_ref().map_or(0, |it| it.overdue.messages.len())
    }

    /// Whether the queue is set to dead-letter the messages that it refuses.
    pub fn dead_letters_refusals(&self) -> bool {
        self.settings.overflow == Overflow::RefuseAndDeadLetter && self.settings.dead_letter_exchange.is_some()
    }

    pub fn keep_overdue(&mut self, offer: &Offer, step: &mut Step) {
        if self.admits_once(offer, step) {
            let arrival = offer.arrival_under(&self.settings, step.now);
            self.note_arrival(arrival.message);
            self.judge(offer, step);
            self.count(Fate::Overdue);
            self.held_back.get_or_insert_default().overdue.insert(arrival);
        }
    }

    /// An empty queue has room for any one message, or one that is over the limit by itself would wait for ever.
    pub fn has_room_for_overdue(&self) -> bool {
        let Some(HeldBack { overdue, .. }) = self.held_back.as_deref() else { return false };
        let Some(next) = overdue.messages.first() else { return false };
        let (count, bytes) = self.occupancy();
        let (count, bytes) = (count - overdue.messages.len(), bytes - overdue.bytes);
        let fits = !self.settings.is_exceeded_by(count + 1, bytes + u64::from(next.body_len));
        count == 0 || self.settings.overflow == Overflow::DropHead || fits
    }

    /// Makes as many overdue messages ready as there is room and work for. Returns whether there were any.
    pub fn admit_overdue(&mut self, step: &mut Step) -> bool {
        let before = self.overdue();
        while self.has_room_for_overdue()
            && step.spend()
            && let Some(overdue) = self.held_back.as_mut().map(|held_back| &mut held_back.overdue)
            && let Some(arrival) = overdue.messages.pop_first_if(|_| true)
        {
            overdue.bytes -= u64::from(arrival.body_len);
            self.make_ready(&arrival, step.now);
        }
        self.overdue() < before
    }
}
