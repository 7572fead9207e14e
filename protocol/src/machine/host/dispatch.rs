//! What follows from a change to a queue, or from the passing of time: first deliveries, then expiries and drops.

use super::VirtualHost;
use crate::command::Settlement;
use crate::machine::Effect;
use crate::machine::step::Step;
use crate::{ChannelKey, LogTime, QueueId};

impl VirtualHost {
    /// When an entry is next needed, even if no client makes one.
    pub fn next_deadline(&self) -> Option<LogTime> {
        let of_mqtt = [self.mqtt_sessions.next_due().map(|(time, _)| *time), self.retained.next_expiry()];
        [self.queues.next_deadline(), self.topology.next_deadline()].into_iter().chain(of_mqtt).flatten().min()
    }

    /// Begins an entry by taking up the work whose time has come.
    pub(in crate::machine) fn wake(&mut self, step: &mut Step) {
        let work = step.work_left();
        step.wall_clock_lead = self.wall_clock_lead;
        if step.version >= 2 {
            self.entry_times.note(step.index, step.now);
        }
        self.topology.resume_policy_change(&mut self.queues, step);
        self.topology.park_due(&mut self.dead_letters, step);
        self.attend_to_mqtt_sessions(step);
        self.retained.expire(step);
        self.queues.wake(work, step);
    }

    pub(in crate::machine) fn end_entry(&mut self, step: &mut Step) {
        self.dispatch(step);
        self.topology.announce_changes(step);
    }

    /// Delivers, expires and drops messages in the changed queues, as far as the step's work and deliveries last.
    pub(super) fn dispatch(&mut self, step: &mut Step) {
        let mut is_first_turn = true;
        while self.sessions.has_room_to_share() || !self.queues.changed().is_empty() {
            self.sessions.share_room(&mut self.queues, &mut self.dead_letters, step);
            for id in self.queues.take_changed() {
                if is_first_turn {
                    step.begin_turn();
                }
                self.process(id, step);
            }
            is_first_turn = false;
        }
    }

    pub(super) fn process(&mut self, id: QueueId, step: &mut Step) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        if !queue.begin_processing(&mut self.dead_letters, step) {
            return drop(self.remove_queue(id, step));
        }
        if let Some(timeout) = queue.timeout_to_check(step.now) {
            self.time_out(id, timeout, step);
        }
        if let Some(queue) = self.queues.get_mut(id) {
            self.sessions.deliver(id, queue, &mut self.dead_letters, step);
        }
        self.queues.finish_processing(id, &mut self.dead_letters, step);
    }

    /// Ends the consumers that have held a message for too long, and returns all that they hold.
    fn time_out(&mut self, id: QueueId, timeout: u64, step: &mut Step) {
        let mut next = None;
        for key in self.queues.get(id).map(|queue| queue.channels().clone()).unwrap_or_default() {
            let late = self.sessions.find_late(key, id, timeout, step.now).unwrap_or_default();
            late.settlement.iter().for_each(|settlement| self.settle(key, settlement, step));
            for consumer in late.consumers {
                step.send(key, Effect::TimedOut(consumer, timeout));
                self.cancel(key, consumer, step);
            }
            next = next.into_iter().chain(late.next).min();
        }
        if let Some(queue) = self.queues.get_mut(id) {
            queue.set_next_timeout(next, timeout, step.now);
        }
    }

    /// Settles what the channel holds under the settlement's epoch. Whatever else it names is dropped and counted.
    pub(super) fn settle(&mut self, key: ChannelKey, settlement: &Settlement, step: &mut Step) {
        let stale = self.sessions.settle((&mut self.queues, &mut self.dead_letters), key, settlement, step);
        self.sessions.count_stale(key, settlement.epoch, stale.unwrap_or_else(|| settlement.ranges().collect()), step);
    }
}
