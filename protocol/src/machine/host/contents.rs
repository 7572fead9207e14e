//! All of a virtual host's messages, as a backup takes them out and puts them back.

use super::VirtualHost;
use crate::log::{Command, Enqueue, HostCommand, MessageStatus, Record, RestoreBatch};
use crate::machine::collections::merge;
use crate::machine::queue::{Contents, Offer, Placed, Queue, in_log_order, time_left, until};
use crate::machine::step::Step;
use crate::message::{MessageRef, Reason};
use crate::topic::TOPIC_EXCHANGE;
use crate::{Epoch, LogTime};

impl VirtualHost {
    /// Returns the messages in each queue's order, and within that in the log's. Exclusive queues are left out.
    pub fn contents<'a>(&'a self, now: LogTime) -> impl Iterator<Item = Placed<'a>> + Send {
        let is_shared = |queue: &&Queue| queue.owner().is_none();
        let in_exchange = move |name: &'a [u8], due, message| {
            until(due, now, (message, MessageStatus { is_exchange: true, ..MessageStatus::in_queue(name) }))
        };
        let mut all = Contents::default();
        self.queues.iter().map(|(_, queue)| queue).filter(is_shared).for_each(|it| it.add_contents(now, &mut all));
        let Contents { mut runs, behind, mut unordered } = all;
        let held = |(id, item)| Some(self.queues.get(id).filter(is_shared)?.placed_item(item, true, now));
        unordered.extend(self.sessions.all_held().filter_map(held));
        unordered.extend(self.dead_letters.iter().filter_map(|(death, message)| match death.reason {
            Reason::Due if !death.queue.is_empty() => {
                Some((message, MessageStatus::in_queue(self.queues.named(&death.queue).filter(is_shared)?.name())))
            }
            Reason::Due => Some(in_exchange(&death.exchange, now, message)),
            reason => Some(self.queues.named(&death.queue).filter(is_shared)?.placed_letter(message, reason, now)),
        }));
        unordered.extend(self.retained.messages().map(|it| {
            let (status, time_left) = (MessageStatus::in_queue(TOPIC_EXCHANGE.as_bytes()), time_left(it.expires, now));
            (it.message, MessageStatus { is_exchange: true, is_retained: true, time_left, ..status })
        }));
        let delayed = in_log_order(self.topology.delayed().iter(), |(.., message)| *message);
        runs.push(Box::new(delayed.map(move |(name, due, message)| in_exchange(name, due, message))));
        unordered.sort_by_key(|(message, _)| *message);
        runs.push(Box::new(unordered.into_iter()));
        // Each message group's current message has to be restored before those that wait for it.
        merge(runs, |(message, _)| *message).chain(merge(behind, |(message, _)| *message))
    }

    /// The commands that give another virtual host the deduplication ids of this one's shared queues.
    pub fn remembered_ids(&self, now: LogTime) -> impl Iterator<Item = HostCommand> {
        self.queues.iter().filter(|(_, it)| it.owner().is_none()).flat_map(move |(_, queue)| queue.remembered_ids(now))
    }

    /// How many batches of an unfinished restore have been applied.
    pub fn restored_batches(&self, restore: Epoch) -> u64 {
        self.incoming_feeds.taken(restore)
    }

    pub(super) fn restore_batch(
        &mut self,
        RestoreBatch { restore, number, mut records }: RestoreBatch,
        step: &mut Step,
    ) {
        let is_next = self.incoming_feeds.take_batch(restore, number, step);
        while is_next && let Some((Ok(record), bytes)) = records.next_with_bytes() {
            match record {
                Record::Enqueue(enqueue) => {
                    enqueue.placements.into_iter().for_each(|it| self.incoming_feeds.note_restored(it.queue, restore));
                    self.place(&enqueue, step)
                }
                Record::Rewrite(rewrite) => {
                    self.incoming_feeds.note_restored(&rewrite.head.stream, restore);
                    self.rewrite(step.place_of(&records, bytes), &rewrite, step)
                }
                Record::Command(Command::Host(command @ (HostCommand::Remember { .. } | HostCommand::Stream(_)))) => {
                    self.apply_host_command(command, step)
                }
                _ => {}
            }
        }
    }

    /// Puts a message from a backup into its queues. If a queue or exchange is missing, the message is salvaged.
    pub(super) fn place(&mut self, enqueue: &Enqueue, step: &mut Step) {
        let (offer, now) = (Offer::new(&enqueue.publish, step).again(step.now), step.now);
        for placement @ MessageStatus { queue: name, is_exchange, delay, .. } in enqueue.placements {
            step.enqueued(1);
            match self.queues.id_of(name).filter(|_| !is_exchange) {
                None if placement.is_retained => {
                    let mut offer = offer;
                    offer.arrival.ttl = placement.time_left;
                    self.retained.offer(&offer, step);
                }
                None if is_exchange && self.topology.delay(name, now.plus(delay), offer.arrival.message) => {}
                None => self.adopt_orphan(offer.arrival.message),
                // The copy's source has answered, and decides what it holds.
                Some(id) if self.queues.get(id).and_then(Queue::copy_owner).is_some() => {}
                Some(id) if self.stream(id).is_some() => self.queues.enqueue(id, &offer, step),
                Some(id) => {
                    self.queues.change(id).into_iter().for_each(|it| it.put_from_backup(&offer, placement, step))
                }
            }
        }
    }

    pub(in crate::machine) fn live_messages(&self) -> impl Iterator<Item = MessageRef> {
        // A queue's iterator is large, and making one for each of many empty queues would take most of the time.
        let queues = self.queues.iter().map(|(_, queue)| queue).filter(|queue| queue.may_have_bodies());
        let in_queues = queues.flat_map(|queue| queue.live_messages());
        let held = self.sessions.all_held().map(|(_, item)| item.message);
        let delayed = self.topology.delayed().iter().map(|(.., message)| message);
        in_queues
            .chain(held)
            .chain(self.dead_letters.iter().map(|(_, message)| message))
            .chain(delayed.chain(self.topology.messages_in_histories()))
            .chain(self.mqtt_sessions.wills().chain(self.retained.messages().map(|it| it.message)))
    }
}
