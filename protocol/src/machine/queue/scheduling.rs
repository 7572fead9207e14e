//! Moving messages between a queue's sidings and its line.

use super::arrival::{Arrival, Offer, after};
use super::held_back::{HeldBack, Retrying};
use super::seen_ids::ByAge;
use super::{Item, Queue};
use crate::LogTime;
use crate::machine::Step;
use crate::message::{GroupKey, MessageRef};

impl Queue {
    /// How many messages are ready, including those that wait behind others of their groups.
    pub fn length(&self) -> u64 {
        self.ready.len() + self.held_back.as_ref().map_or(0, |held_back| held_back.groups.len())
    }

    /// The total size of the bodies that `length` counts.
    pub fn bytes(&self) -> u64 {
        self.ready.bytes() + self.held_back.as_ref().map_or(0, |held_back| held_back.groups.bytes())
    }

    pub fn delayed(&self) -> u64 {
        self.held_back.as_ref().map_or(0, |held_back| {
            held_back.delayed.len() + held_back.retrying.len() + held_back.overdue.messages.len()
        })
    }

    pub fn delayed_bytes(&self) -> u64 {
        self.held_back.as_ref().map_or(0, |held_back| held_back.delayed_bytes + held_back.overdue.bytes)
    }

    /// The ready and held-back messages.
    pub fn unheld(&self) -> impl Iterator<Item = MessageRef> {
        self.ready.messages().chain(self.held_back.iter().flat_map(|held_back| held_back.messages()))
    }

    pub fn has_seen(&self, offer: &Offer, now: LogTime) -> bool {
        let known = self.settings.deduplication.zip(self.held_back.as_ref());
        known.is_some_and(|(it, held_back)| {
            offer.id().is_some_and(|id| held_back.ids.has(ByAge::of(id, now).1, it.window, now))
        })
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
                self.line_up(&arrival, now);
            } else {
                return held_back.ids.sweep(window, now, || step.spend());
            }
            step.spend();
        }
    }

    pub fn next_in_held_back(&self) -> LogTime {
        let Some(HeldBack { delayed, retrying, groups, ids, .. }) = self.held_back.as_deref() else {
            return LogTime::NEVER;
        };
        let times = [
            delayed.first().map(|it| it.due),
            retrying.first().map(|it| it.due),
            groups.next_expiry(self.settings.version),
        ];
        times.into_iter().flatten().fold(ids.next_sweep(self.id_window()), LogTime::min)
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
            for (message, body_len) in delayed.iter().map(|it| (it.message, it.body_len)) {
                held_back.delayed_bytes -= u64::from(body_len);
                self.feeds.note_removal(message);
            }
            held_back.overdue.extract(&mut is_picked).iter().for_each(|it| self.feeds.note_removal(it.message));
            items.extend(retrying.inspect(|item| held_back.delayed_bytes -= u64::from(item.body_len)));
            items.extend(held_back.groups.extract(|item| is_picked(item.message)));
        }
        items
    }

    fn id_window(&self) -> u64 {
        self.settings.deduplication.map_or(0, |deduplication| deduplication.window)
    }
}
