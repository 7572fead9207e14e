//! From the machine's effects to what the client is told.

use super::outbox::{Item, Recipient};
use super::{Awaited, Channel, Reply, State};
use lockstep_protocol::amqp091::{Method, MethodId};
use lockstep_protocol::machine::{Answer, Effect};
use lockstep_protocol::{Code, Fault, log::Outcome};

impl Channel {
    pub(super) fn take_effect(&mut self, effect: Effect) {
        match effect {
            _ if self.state == State::Closed => {}
            Effect::Confirmed(count) => self.outbox.push(Item::Outcomes { count: count.into(), is_taken: true }),
            Effect::Refused(count) => self.outbox.push(Item::Outcomes { count: count.into(), is_taken: false }),
            Effect::Returned(message) => self.outbox.push(Item::Returned(message)),
            Effect::Delivered(consumer, checkout) if self.state == State::Open => {
                self.outbox.push(Item::deliveries(Recipient::Consumer(consumer), checkout));
            }
            Effect::Fed(fed) if self.state == State::Open => self.outbox.push(Item::Events(fed)),
            // The close that is on its way returns them.
            Effect::Delivered(..) | Effect::Fed(_) => {}
            Effect::Answered(answer) => {
                let awaited = self.awaiting.pop_front().expect("the machine answers only what it was asked");
                self.answer(awaited, answer);
                self.release_local_replies();
            }
            Effect::Cancelled(consumer) => self.end_consumer(consumer),
            Effect::TimedOut(consumer, millis) => self.time_out(consumer, millis),
            Effect::Retired(consumers) => {
                self.outbox.take_back_deliveries();
                self.restore(&consumers);
            }
            Effect::Failed { mut fault, publishing } => {
                if fault.code == Code::NotFound {
                    fault.cause += &format!(" in vhost '{}'", self.client.login.virtual_host);
                }
                let asked = self.awaiting.front().filter(|_| !publishing).map(|awaited| awaited.method);
                self.is_known_to_machine = true;
                self.fail(fault, asked.unwrap_or(MethodId::BASIC_PUBLISH));
                self.state = State::Closed;
            }
            Effect::Declined { fault, publishing } => self.decline(fault, publishing),
            Effect::Closed => self.state = State::Closed,
        }
    }

    fn decline(&mut self, fault: Fault, publishing: bool) {
        self.outbox.push(Item::Declined { fault, publishing });
        match self.awaiting.pop_front_if(|_| !publishing).map(|awaited| awaited.reply) {
            Some(Reply::Committed(number, deliveries)) if self.state == State::Open => {
                self.held_replies.remove(&number);
                deliveries.into_iter().for_each(|delivery| self.submission.settle(delivery, Outcome::Requeue));
            }
            Some(Reply::Drained(id, _)) => self.outbox.push(Item::Drained(id, None)),
            // The handle cancels a consumer that was declined, like any other.
            _ => {}
        }
        self.release_local_replies();
    }

    pub(super) fn release_local_replies(&mut self) {
        while let Some(awaited) = self.awaiting.pop_front_if(|awaited| matches!(awaited.reply, Reply::Local(_))) {
            self.answer(awaited, Answer::Done);
        }
    }

    fn answer(&mut self, Awaited { reply, no_wait, .. }: Awaited, answer: Answer) {
        let method = match (reply, answer) {
            (Reply::Local(method) | Reply::Fixed(method), _) => method,
            (Reply::QueueDeclared, Answer::Queue { name, messages, consumers }) => {
                Method::QueueDeclareOk { queue: name, messages, consumers }
            }
            (Reply::Committed(number, _), _) => {
                self.held_replies
                    .remove(&number)
                    .into_iter()
                    .flatten()
                    .for_each(|stored| self.client.send_reply(stored));
                Method::TxCommitOk
            }

            (Reply::Lease, Answer::Lease(epoch)) => return self.outbox.push(Item::Lease(epoch)),
            (Reply::Link, Answer::Attached { stream, acknowledged, last, arguments }) => {
                Method::LinkAttachOk { stream, acknowledged, last: last.unwrap_or(u64::MAX), arguments }
            }
            (Reply::Link, Answer::Unacknowledged(unacknowledged)) => Method::LinkCountOk { unacknowledged },
            (Reply::Link, Answer::Resumed(taken)) => {
                Method::LinkResumeOk { taken: taken.unwrap_or(0), lost: taken.is_none() }
            }
            (Reply::QueuePurged, Answer::Removed(messages)) => Method::QueuePurgeOk { messages },
            (Reply::QueueDeleted, Answer::Removed(messages)) => Method::QueueDeleteOk { messages },
            (Reply::Consuming(id), Answer::Consuming(queue)) => {
                let consumer =
                    self.consumers.by_id.get_mut(&id).expect("a consumer is forgotten after its last answer");
                consumer.queue = Some(queue);
                Method::BasicConsumeOk { consumer_tag: consumer.subscription.tag.clone() }
            }
            (Reply::Cancelled(id), _) => {
                self.outbox.push(Item::Forget(id));
                Method::BasicCancelOk { consumer_tag: self.consumers.by_id[&id].subscription.tag.clone() }
            }
            (Reply::Drained(id, through), _) => {
                self.outbox.push(Item::Drained(id, Some(through)));
                Method::BasicQosOk
            }
            (Reply::Got { no_ack }, Answer::Got { checkout, remaining }) if self.state == State::Open => {
                return self.outbox.push(Item::deliveries(Recipient::Get { no_ack, remaining }, checkout));
            }
            (Reply::Got { .. }, _) => Method::BasicGetEmpty,
            (_, answer) => unreachable!("{answer:?} does not fit what was asked"),
        };
        if !no_wait {
            self.outbox.push(Item::Method(method));
        }
    }
}
