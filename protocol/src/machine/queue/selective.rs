//! What a queue does for its consumers with selectors.

use super::{ConsumerKey, Offer, Queue};
use crate::command::Matches;
use crate::limits::SELECTIVE_CONSUMERS_MAX;
use crate::machine::{Effect, Step};
use crate::message::MessageRef;
use crate::selector::{Condition, Fields};
use crate::{Cause, Fault};
use std::cmp::Reverse;
use std::ops::RangeInclusive;

/// So many units of a selector's work are one of an entry's.
const SELECTOR_WORK_PER_COST: u64 = 4;
/// Once an entry has cost this much, what it brings is left to scans.
const JUDGING_COST_MAX: u64 = 1_000_000;
/// Telling so many selections of a message is one unit of work.
const SELECTIONS_PER_WORK: u64 = 8;

impl Queue {
    pub fn check_room_for_selector(&self) -> Result<(), Fault> {
        let cause =
            || format!("queue '{}' has the most consumers with selectors, {SELECTIVE_CONSUMERS_MAX}", self.name);
        let has_room = self.ready.selections.as_ref().is_none_or(|all| all.consumers() < SELECTIVE_CONSUMERS_MAX);
        if has_room { Ok(()) } else { Err(Cause::ResourceError.because(cause())) }
    }

    /// Gives a consumer that has just been added its selector.
    pub fn select(&mut self, key: ConsumerKey, condition: Condition, step: &mut Step) {
        let scan = (self.totals().messages() > 0).then_some(0..=step.index);
        step.cost += condition.source.text.len() as u64 / 2;
        self.ready.selections.get_or_insert_default().add(key, condition, scan);
        self.consumers.update(key, |consumer| consumer.awaits_match = true);
    }

    pub(super) fn forget_selector(&mut self, key: ConsumerKey) {
        self.ready.selections.take_if(|all| {
            all.remove(key);
            all.len() == 0
        });
    }

    pub fn is_selective(&self, key: ConsumerKey) -> bool {
        self.ready.selections.as_ref().is_some_and(|all| all.has(key))
    }

    pub fn has_match_for(&self, key: ConsumerKey) -> bool {
        self.ready.selections.as_ref().is_some_and(|all| all.next_for(key).is_some())
    }

    /// The entries whose messages the consumer's scan has to judge, if it waits for one.
    pub fn entries_to_scan(&self, key: ConsumerKey) -> Option<RangeInclusive<u64>> {
        self.ready.selections.as_ref()?.scan_of(key)
    }

    /// Judges a message that enters the queue, while its content can still be read.
    #[inline]
    pub fn judge(&mut self, offer: &Offer, step: &mut Step) {
        let Some(all) = self.ready.selections.as_mut().filter(|all| !all.all_scan_after(step.index)) else { return };
        let fields = Fields::of(&offer.content, step.wall_millis());
        let (mut work, work_max) = (fields.work(), JUDGING_COST_MAX.saturating_sub(step.cost) * SELECTOR_WORK_PER_COST);
        if !all.judge(offer.arrival.message, &fields, &mut work, work_max) {
            all.scan(step.index..=step.index);
        }
        step.cost += work / SELECTOR_WORK_PER_COST;
    }

    /// Has every consumer with a selector find its matches afresh.
    pub(super) fn scan_again(&mut self, step: &mut Step) {
        if let Some(all) = &mut self.ready.selections {
            all.forget_matches();
            all.scan(0..=step.index);
            step.cost += all.len() as u64;
        }
    }

    /// Takes what a scan has found, unless another has been asked for since.
    pub fn take_matches(
        &mut self,
        key: ConsumerKey,
        Matches { scan, messages, is_last, .. }: &Matches,
        step: &mut Step,
    ) {
        let is_awaited = self.entries_to_scan(key).is_some_and(|entries| entries.end() == scan);
        let Some(mut all) = self.ready.selections.take_if(|_| is_awaited) else { return };
        for &(message, level, place) in messages {
            let position = (Reverse(level), place);
            all.add_match(key, message, self.ready.at(position).filter(|it| it.message == message).map(|_| position));
        }
        is_last.then(|| all.end_scan(key));
        self.ready.selections = Some(all);
        step.cost += 4 * messages.len() as u64;
    }

    /// Asks for the scans that are due, gives ready messages their places as far as the step's work goes, and gives the
    /// consumers with matches their turns.
    pub(super) fn offer_matches(&mut self, step: &mut Step) {
        for ((channel, consumer), scan) in self.ready.selections.iter_mut().flat_map(|all| all.assign_scans()) {
            step.send(channel, Effect::Scan(consumer, scan));
        }
        while step.has_work() && self.ready.has_placing_due() {
            self.ready.place_next();
            step.goes_on_after(1 + self.selections_work());
        }
        for key in self.ready.selections.iter().flat_map(|all| all.with_next()) {
            self.consumers.update(key, |consumer| consumer.awaits_match = false);
        }
    }

    /// What each message's coming or going takes for the selections, in units of work.
    #[inline]
    pub(super) fn selections_work(&self) -> u64 {
        self.ready.selections.as_ref().map_or(0, |all| all.len() as u64 / SELECTIONS_PER_WORK)
    }

    /// The messages that a scan may have to judge, each with its priority level and its place, or zero if it has none.
    /// Those that channels hold are not among them.
    pub fn to_scan(&self) -> impl Iterator<Item = (MessageRef, u8, u64)> + Send {
        let retrying = self.held_back.iter().flat_map(|it| it.retrying.unordered().map(|it| it.item));
        let placed = self.ready.iter().chain(retrying).chain(self.out_of_channels());
        let waiting = self.held_back.iter().flat_map(|it| {
            let arrivals = it.delayed.unordered().chain(it.overdue.messages.unordered()).map(|it| it.message);
            arrivals.chain(it.groups.unordered().map(|item| item.message))
        });
        placed.map(|item| (item.message, item.level, item.place)).chain(waiting.map(|message| (message, 0, 0)))
    }
}
