//! A queue's messages as a backup takes them out and puts them back.

use super::arrival::Arrival;
use super::held_back::HeldBack;
use super::settings::DELIVERY_LIMIT_DEFAULT;
use super::{Item, Offer, Queue};
use crate::LogTime;
use crate::log::{MessageStatus, Outcome};
use crate::machine::Step;
use crate::message::{MessageRef, Reason};

pub type Placed<'a> = (MessageRef, MessageStatus<'a>);
type Run<'a> = Box<dyn Iterator<Item = Placed<'a>> + Send + 'a>;

/// The messages of all queues, before they are merged into the order of the log.
#[derive(Default)]
pub struct Contents<'a> {
    /// Each run is in order already. Fresh messages, which may be millions, come this way.
    pub runs: Vec<Run<'a>>,
    /// The messages that wait for another of their group.
    pub behind: Vec<Run<'a>>,
    pub unordered: Vec<Placed<'a>>,
}

pub fn until(due: LogTime, now: LogTime, (message, placement): Placed) -> Placed {
    (message, MessageStatus { delay: due.0.saturating_sub(now.0), ..placement })
}

/// The rest of a TTL, as [`MessageStatus`] has it.
pub fn time_left(expires: LogTime, now: LogTime) -> u64 {
    if expires == LogTime::NEVER { u64::MAX } else { expires.0.saturating_sub(now.0) }
}

impl Queue {
    fn placed(&self, message: MessageRef, returns: u32, expires: LogTime, now: LogTime) -> Placed<'_> {
        (message, MessageStatus { returns, time_left: time_left(expires, now), ..MessageStatus::in_queue(&self.name) })
    }

    /// A message that is held counts as released.
    pub fn placed_item(&self, item: &Item, is_held: bool, now: LogTime) -> Placed<'_> {
        let (message, placement) = self.placed(item.message, item.failures(), item.expires, now);
        (message, MessageStatus { is_released: item.is_released || item.excused > 0 || is_held, ..placement })
    }

    /// A dead letter on its way counts as still in the queue, and about to die again.
    pub fn placed_letter(&self, message: MessageRef, reason: Reason, now: LogTime) -> Placed<'_> {
        // One that expired could be dropped, which the default delivery limit must not lead to.
        match self.settings.has_default_limit && reason == Reason::DeliveryLimit {
            true => self.placed(message, DELIVERY_LIMIT_DEFAULT, LogTime::NEVER, now),
            false => self.placed(message, 1, now, now),
        }
    }

    /// Adds all but the messages that channels hold.
    pub fn add_contents<'a>(&'a self, now: LogTime, Contents { runs, behind, unordered }: &mut Contents<'a>) {
        let fresh = move |item: Item| self.placed(item.message, 0, item.expires, now);
        self.ready.fresh().for_each(|level| runs.push(Box::new(level.map(fresh))));
        if let Some(HeldBack { delayed, retrying, overdue, groups, .. }) = self.held_back.as_deref() {
            behind.push(Box::new(groups.iter().copied().map(fresh)));
            let delayed = in_log_order(delayed.unordered().chain(overdue.messages.unordered()), |it| it.message);
            let placed =
                move |it: &Arrival| until(it.due, now, self.placed(it.message, 0, now.plus(it.time_left()), now));
            runs.push(Box::new(delayed.map(placed)));
            unordered.extend(retrying.unordered().map(|it| until(it.due, now, self.placed_item(&it.item, false, now))));
        }
        unordered.extend(self.ready.returned().map(|item| self.placed_item(item, false, now)));
        let settling =
            self.settling.items().filter(|(outcome, _)| *outcome != Some(Outcome::Ack)).map(|(_, item)| item);
        unordered.extend(self.feeds.taken().chain(settling).map(|item| self.placed_item(&item, true, now)));
        unordered.extend(self.copied().map(|message| self.placed(message, 0, LogTime::NEVER, now)));
        unordered.extend(self.undelivered.messages.iter().map(|&(letter, why)| self.placed_letter(letter, why, now)));
    }

    pub fn put_from_backup(&mut self, offer: &Offer, placement: MessageStatus, step: &mut Step) {
        let MessageStatus { returns, time_left, delay, is_released, .. } = placement;
        let now = step.now;
        self.note_arrival(offer.arrival.message);
        self.judge(offer, step);
        let is_fresh = returns == 0 && !is_released;
        let arrival = Arrival { due: now.plus(delay), ttl: time_left, ..offer.arrival_under(&self.settings, now) };
        if is_fresh && delay > 0 {
            self.delay(arrival);
        } else if let Some(item) = self.enter_group(self.item_of(&arrival, now.plus(time_left))) {
            if is_fresh {
                self.ready.push(item);
            } else {
                let place = self.ready.new_place();
                self.put_back_after(Item { place, returns, is_released, ..item }, delay, now);
            }
        }
        self.last_used = now;
    }
}

/// Sorts delayed messages for reading. In the order of their times, each would take a read of its whole entry.
pub fn in_log_order<T>(items: impl Iterator<Item = T>, message: fn(&T) -> MessageRef) -> std::vec::IntoIter<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable_by_key(message);
    items.into_iter()
}
