//! All of a virtual host's messages, as a backup takes them out and puts them back.

use super::settings::DELIVERY_LIMIT_DEFAULT;
use super::{VirtualHost, arrival::Arrival, arrival::Offer, lane::Item, timetable::merge};
use crate::log::{Enqueue, MessageRef, Outcome, Placement, Reason};
use crate::machine::Step;
use crate::{LogTime, QueueId};

type Placed<'a> = (MessageRef, Placement<'a>);
type Run<'a> = Box<dyn Iterator<Item = Placed<'a>> + Send + 'a>;

impl VirtualHost {
    /// In each queue's order, and as far as that allows in the log's. Those that are held count as released, and dead letters
    /// that are on their way as still in their queue and about to die again. Exclusive queues are left out.
    pub fn contents<'a>(&'a self, now: LogTime) -> impl Iterator<Item = Placed<'a>> + Send {
        let place = move |id: QueueId, message, returns, expires: LogTime| {
            let queue = &self.queues.get(id).filter(|queue| queue.owner.is_none())?.name;
            let time_left = if expires == LogTime::NEVER { u64::MAX } else { expires.0.saturating_sub(now.0) };
            Some((message, Placement { returns, time_left, ..Placement::in_queue(queue) }))
        };
        let place_item = move |id, item: &Item, is_held: bool| {
            let (message, placement) = place(id, item.message, item.failures(), item.expires)?;
            Some((message, Placement { is_released: item.is_released || item.excused > 0 || is_held, ..placement }))
        };
        // One that expired could be dropped, which the default delivery limit must not lead to.
        let place_letter = move |id, message, reason| match self.queues.get(id)?.settings.has_default_limit {
            true if reason == Reason::DeliveryLimit => place(id, message, DELIVERY_LIMIT_DEFAULT, LogTime::NEVER),
            _ => place(id, message, 1, now),
        };
        let until = move |due: LogTime, (message, placement): Placed<'a>| {
            (message, Placement { delay: due.0.saturating_sub(now.0), ..placement })
        };
        let in_exchange = move |name: &'a [u8], due, message| {
            until(due, (message, Placement { is_exchange: true, ..Placement::in_queue(name) }))
        };
        // Fresh messages, which may be millions, are in order already.
        let (mut runs, mut behind, mut others) = (Vec::<Run>::new(), Vec::<Run>::new(), Vec::new());
        for (&id, queue) in self.queues.0.iter() {
            for lane in queue.ready.fresh() {
                runs.push(Box::new(lane.filter_map(move |it| place(id, it.message, 0, it.expires))));
            }
            if let Some(sidings) = &queue.sidings {
                behind.push(Box::new(sidings.groups.iter().filter_map(move |it| place(id, it.message, 0, it.expires))));
                let delayed =
                    in_log_order(sidings.delayed.unordered().chain(sidings.overdue.messages.unordered()), |it| {
                        it.message
                    });
                runs.push(Box::new(
                    delayed.filter_map(move |it| Some(until(it.due, place(id, it.message, 0, now.plus(it.ttl))?))),
                ));
                others.extend(
                    sidings.retrying.unordered().filter_map(|it| Some(until(it.due, place_item(id, &it.item, false)?))),
                );
            }
            others.extend(queue.ready.returned().filter_map(|it| place_item(id, it, false)));
            let settling = queue.settling.items().filter(|(outcome, _)| *outcome != Some(Outcome::Ack));
            others.extend(
                queue.feeds.taken().chain(settling.map(|(_, item)| item)).filter_map(|it| place_item(id, &it, true)),
            );
            let copied = queue.standby.iter().flat_map(|standby| standby.messages());
            others.extend(copied.filter_map(|message| place(id, message, 0, LogTime::NEVER)));
            others.extend(
                queue.undelivered.messages.iter().filter_map(|(message, reason)| place_letter(id, *message, *reason)),
            );
        }
        for pair in self.channels.0.values().flat_map(|channel| channel.pairs.values()) {
            others.extend(pair.held.values().filter_map(|held| place_item(pair.queue, &held.item, true)));
        }
        let parked = self.dead_letters.iter();
        others.extend(parked.filter_map(|(death, it)| match death.reason {
            Reason::Due => Some(in_exchange(&death.exchange, now, it)),
            reason => place_letter(*self.queue_ids.get(&death.queue)?, it, reason),
        }));
        let postponed = in_log_order(self.postponed.iter(), |(.., message)| *message);
        runs.push(Box::new(postponed.map(move |(name, due, message)| in_exchange(name, due, message))));
        others.sort_by_key(|(message, _)| *message);
        runs.push(Box::new(others.into_iter()));
        // Each group's message in play has to be back before those that wait for it.
        merge(runs, |(message, _)| *message).chain(merge(behind, |(message, _)| *message))
    }

    /// A message whose queue is not there is not dropped, but salvaged.
    pub(super) fn place(&mut self, enqueue: &Enqueue, step: &mut Step) {
        let (offer, now) = (Offer::new(&enqueue.publish, step).again(step.now), step.now);
        let message = offer.arrival.message;
        for Placement { queue, returns, time_left, delay, is_exchange, is_released } in enqueue.placements {
            step.enqueued(1);
            if is_exchange {
                match self.exchanges.contains_key(queue) {
                    true => self.postponed.add(queue, now.plus(delay), message),
                    false => self.adopt_orphan(message),
                }
                continue;
            }
            let Some((id, queue)) = self.queue_ids.get(queue).and_then(|id| Some((*id, self.queues.get_mut(*id)?)))
            else {
                self.adopt_orphan(message);
                continue;
            };
            // Its source has answered, and decides what it holds.
            if queue.standby.is_some() {
                continue;
            }
            queue.note_arrival(message);
            let is_fresh = returns == 0 && !is_released;
            let arrival = Arrival { due: now.plus(delay), ttl: time_left, ..offer.arrival_under(&queue.settings, now) };
            if is_fresh && delay > 0 {
                queue.delay(arrival);
            } else if let Some(item) = queue.enter_group(queue.item_of(&arrival, now.plus(time_left))) {
                if is_fresh {
                    queue.ready.push(item);
                } else {
                    let place = queue.ready.new_place();
                    queue.put_back_after(Item { place, returns, is_released, ..item }, delay, now);
                }
            }
            queue.last_used = now;
            queue.stir(id, &mut self.stirred);
        }
    }
}

/// In the order of their times, each would take a read of its whole entry.
fn in_log_order<T>(items: impl Iterator<Item = T>, message: fn(&T) -> MessageRef) -> std::vec::IntoIter<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable_by_key(message);
    items.into_iter()
}
