//! Turns the machine's effects on a channel into the events that its client hears.

use super::outbox::{Item, Recipient};
use super::requests::Expected;
use super::submission::Unacked;
use super::{Channel, State};
use crate::consumer::Job;
use crate::shared::mailboxes::ToChannel;
use lockstep_protocol::channel::{Event, Reply};
use lockstep_protocol::log::Outcome;
use lockstep_protocol::machine::{Answer, Effect};
use lockstep_protocol::{Cause, Fault};
use std::time::Duration;

const DRAIN_PAUSE: Duration = Duration::from_millis(20);

impl Channel {
    pub(super) fn take_effect(&mut self, effect: Effect) {
        self.count_effect(&effect);
        match effect {
            _ if self.state == State::Closed => {}
            Effect::Confirmed(count) => self.outbox.push(Event::Confirmed { count: count.into(), is_taken: true }),
            Effect::Refused(count) => self.outbox.push(Event::Confirmed { count: count.into(), is_taken: false }),
            Effect::Returned(message) => self.outbox.push(Event::Returned(message)),
            // The close that is on its way will requeue the messages.
            Effect::Delivered(..) | Effect::Fed(_) if self.state != State::Open => {}
            Effect::Delivered(id, checkout) => {
                self.outbox.push(Item::Job(Recipient::Consumer(id), Job::Deliver(checkout)))
            }
            Effect::Fed(fed) => self.outbox.push(Item::Job(Recipient::Feed, Job::Feed(fed))),
            Effect::Answered(answer) => {
                let (_, expected) = self.awaiting.pop_front().expect("the machine answers only what it was asked");
                self.answer(expected, answer);
                self.release_local_replies();
            }
            Effect::Turn(consumer, is_active) => self.give_turn(consumer, is_active),
            Effect::Scan(consumer, scan) => {
                self.consumers.by_id.get_mut(&consumer).into_iter().for_each(|it| it.scan(&self.outlet, scan))
            }
            Effect::Cancelled(consumer) => self.end_consumer(consumer),
            Effect::TimedOut(consumer, millis) => self.time_out(consumer, millis),
            Effect::Retired(consumers) => {
                self.take_back(|_| true);
                self.restore(&consumers);
            }
            Effect::Failed { mut fault, publishing } => {
                if fault.cause == Cause::NotFound {
                    fault.text += &format!(" in vhost '{}'", self.client.login.virtual_host);
                }
                let asked = self.awaiting.front().filter(|_| !publishing).map(|(label, _)| *label);
                self.is_known_to_machine = true;
                self.fail(fault, asked.unwrap_or(self.publish_label));
                self.state = State::Closed;
            }
            Effect::Declined { fault, publishing: true } => self.outbox.push(Event::PublishDeclined(fault)),
            Effect::Declined { fault, publishing: false } => self.decline(fault),
            Effect::Closed => self.state = State::Closed,
        }
    }

    /// Reports a declined request. A declined consumer or browser stays until the client cancels it, like any other.
    fn decline(&mut self, fault: Fault) {
        match self.awaiting.pop_front().map(|(_, expected)| expected) {
            // A scan may take long, and each try is an entry of the log.
            Some(Expected::Drained(id, _)) if self.consumers.by_id.get(&id).is_some_and(|it| it.selector.is_some()) => {
                self.outlet.channel.send_when(tokio::time::sleep(DRAIN_PAUSE), ToChannel::DrainAgain(id))
            }
            Some(Expected::Drained(id, _)) => self.outbox.push(Item::Drained(id, None)),
            expected => {
                if let (Some(Expected::Committed(number, deliveries)), State::Open) = (expected, &self.state) {
                    self.held_replies.remove(&number);
                    for delivery in deliveries {
                        match delivery {
                            Unacked::Held(held) => self.submission.settle(held, Outcome::Requeue),
                            Unacked::Read { reader, offset } => self.unsettle_read(reader, offset),
                        }
                    }
                }
                self.outbox.push(Event::Declined(fault));
            }
        }
        self.release_local_replies();
    }

    pub(super) fn release_local_replies(&mut self) {
        while self.awaiting.pop_front_if(|(_, expected)| matches!(expected, Expected::Nothing)).is_some() {
            self.outbox.push(Event::Reply(Reply::Done));
        }
    }

    fn answer(&mut self, expected: Expected, answer: Answer) {
        match (expected, answer) {
            (Expected::Committed(number, _), _) => {
                self.held_replies.remove(&number).into_iter().flatten().for_each(|it| self.client.send_reply(it));
            }
            (Expected::Subscribed(id), Answer::Consuming(queue)) => {
                self.consumers.known(id).queue = Some(queue);
                self.publish_consumer_event("consumer.created", id);
            }
            (Expected::Subscribed(id), Answer::Stream(stream)) => {
                self.open_reader(id, &stream);
                self.publish_consumer_event("consumer.created", id);
                return self.outbox.push(Event::Reply(Reply::Stream(stream)));
            }
            (Expected::Addressed(name), _) => {
                return self.outbox.push(Event::Reply(Reply::Queue { name, messages: 0, consumers: 1 }));
            }
            (Expected::Browsing(id), _) => self.start_browser(id),
            (Expected::Cancelled(id), _) => self.outbox.push(Item::Forget(id)),
            (Expected::Drained(id, through), _) => return self.outbox.push(Item::Drained(id, Some(through))),
            (Expected::Got { no_ack, traced }, Answer::Got { checkout, remaining }) if self.state == State::Open => {
                self.traced_gets.extend(traced.map(|queue| (checkout.epoch, queue)));
                return self.outbox.push(Item::Job(Recipient::Get { no_ack, remaining }, Job::Deliver(checkout)));
            }
            (_, answer) => return self.outbox.push(Event::Reply(reply_of(answer))),
        }
        self.outbox.push(Event::Reply(Reply::Done));
    }
}

fn reply_of(answer: Answer) -> Reply {
    match answer {
        Answer::Done | Answer::Consuming(_) => Reply::Done,
        Answer::Queue { name, messages, consumers } => Reply::Queue { name, messages, consumers },
        Answer::Removed(count) => Reply::Removed(count),
        Answer::Got { .. } | Answer::Empty => Reply::Got(None),
        Answer::Lease(token) => Reply::Lease(token),
        Answer::Attached { feed_id, acknowledged, last, arguments } => {
            Reply::Attached { feed_id, acknowledged, last, arguments }
        }
        Answer::Unacknowledged(count) => Reply::Unacknowledged(count),
        Answer::Resumed(taken) => Reply::Resumed(taken),
        Answer::Stream(stream) => Reply::Stream(stream),
        Answer::Session(state) => Reply::Session(state),
        Answer::Replayed(next) => Reply::Replayed(next),
        Answer::Described(description) => Reply::Described(description),
        Answer::Bindings(bindings) => Reply::Bindings(bindings),
        Answer::Partitions(partitions) => Reply::Partitions(partitions),
    }
}
