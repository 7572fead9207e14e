//! All of a virtual host's messages, as a backup takes them out and puts them back.

use super::{VirtualHost, publish::Arrival, ready::Item};
use crate::log::{Enqueue, MessageRef, Placement};
use crate::{LogTime, QueueId};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

type Placed<'a> = (MessageRef, Placement<'a>);
type Run<'a> = Box<dyn Iterator<Item = Placed<'a>> + Send + 'a>;

impl VirtualHost {
    /// In the order of the log, which is also each queue's. Those that are held count as returned, and dead letters that
    /// are on their way as still in their queue and about to expire. Exclusive queues are left out.
    pub fn contents(&self, now: LogTime) -> impl Iterator<Item = Placed<'_>> + Send {
        let place = move |id: QueueId, message, returns, expires: LogTime| {
            let queue = &self.queues.get(id).filter(|queue| queue.owner.is_none())?.name;
            let time_left = if expires == LogTime::NEVER { u64::MAX } else { expires.0.saturating_sub(now.0) };
            Some((message, Placement { queue, returns, time_left }))
        };
        // Fresh messages, which may be millions, are in order already.
        let (mut runs, mut others) = (Vec::<Run>::new(), Vec::new());
        for (&id, queue) in &self.queues.0 {
            for lane in queue.ready.fresh() {
                runs.push(Box::new(lane.filter_map(move |(message, expires)| place(id, message, 0, expires))));
            }
            others.extend(queue.ready.returned().filter_map(|it| place(id, it.message, it.returns, it.expires)));
            others.extend(queue.feeds.taken().filter_map(|it| place(id, it.message, it.returns.max(1), it.expires)));
            let copied = queue.standby.iter().flat_map(|standby| standby.messages());
            others.extend(copied.filter_map(|message| place(id, message, 0, LogTime::NEVER)));
            others.extend(queue.undelivered.messages().filter_map(|message| place(id, message, 1, now)));
        }
        for pair in self.channels.0.values().flat_map(|channel| channel.pairs.values()) {
            let held = pair.held.iter().map(|(_, held)| held.item);
            others.extend(held.filter_map(|it| place(pair.queue, it.message, it.returns.max(1), it.expires)));
        }
        let parked = self.dead_letters.iter();
        others.extend(parked.filter_map(|(death, it)| place(*self.queue_ids.get(&death.queue)?, it, 1, now)));
        others.sort_by_key(|(message, _)| *message);
        runs.push(Box::new(others.into_iter()));
        merge(runs)
    }

    /// A message whose queue is not there is not dropped, but salvaged.
    pub(super) fn place(&mut self, enqueue: &Enqueue, index: u64, now: LogTime) {
        let Arrival { message, body_len, priority, .. } = Arrival::of(&enqueue.publish, index);
        for Placement { queue, returns, time_left } in enqueue.placements {
            let Some((id, queue)) = self.queue_ids.get(queue).and_then(|id| Some((*id, self.queues.get_mut(*id)?)))
            else {
                self.adopt_orphan(message);
                continue;
            };
            // Its source has answered, and decides what it holds.
            if queue.standby.is_some() {
                continue;
            }
            queue.feeds.note_arrival(message);
            let (lane, expires) = (queue.settings.priorities.lane(priority), now.plus(time_left));
            match returns {
                0 => queue.ready.push(lane, message, body_len, expires),
                _ => {
                    let place = queue.ready.new_place();
                    queue.ready.put_back(Item { message, body_len, expires, lane, place, returns });
                }
            }
            (queue.counters.enqueued, queue.last_used) = (queue.counters.enqueued + 1, now);
            queue.stir(id, &mut self.stirred);
        }
    }
}

fn merge<'a>(runs: Vec<Run<'a>>) -> impl Iterator<Item = Placed<'a>> + Send {
    let mut runs: Vec<_> = runs.into_iter().map(Iterator::peekable).collect();
    let heads = runs.iter_mut().enumerate().filter_map(|(number, run)| Some(Reverse((run.peek()?.0, number))));
    let mut heads: BinaryHeap<_> = heads.collect();
    std::iter::from_fn(move || {
        let Reverse((_, number)) = heads.pop()?;
        let run = runs.get_mut(number)?;
        let next = run.next();
        heads.extend(run.peek().map(|(message, _)| Reverse((*message, number))));
        next
    })
}
