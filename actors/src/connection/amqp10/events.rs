//! Turns the channel's events into frames.

use super::deliveries::{Delivery, Waiting};
use super::inbound::Sink;
use super::outbound::{Origin, Outbound};
use super::requests::{Awaited, Unconfirmed};
use super::session::Role;
use super::{Amqp10, LinkId, Shared, Stage, management};
use crate::runtime::Guard;
use bytes::Bytes;
use lockstep_protocol::channel::{Event, Reply};
use lockstep_protocol::log::Outcome;
use lockstep_protocol::wire::amqp10::{Condition, Descriptor, Failure, Verdict, Writer};
use lockstep_protocol::{Cause, Fault};

impl Amqp10 {
    pub(super) fn put_event(&mut self, event: Event, guard: Option<Guard>) {
        match event {
            Event::Delivered { consumer, first_tag, messages } => {
                self.deliver(&consumer, Some(first_tag), messages, guard)
            }
            Event::Browsed { consumer, messages } => self.deliver(&consumer, None, messages, guard),
            Event::Confirmed { count, is_taken } => self.confirm(count, is_taken),
            Event::Returned(_) => self.shared.requests.unrouted = Some(None),
            Event::PublishDeclined(fault) => self.shared.requests.unrouted = Some(Some(fault.into())),
            Event::Drained { consumer, through } => {
                let link @ (_, handle) = Outbound::link_of(&consumer);
                let waiting = through.map_or(Waiting::Drain(handle), |_| Waiting::Flow { handle, drained: through });
                self.enqueue(link, waiting);
            }
            Event::Cancelled { consumer, fault } => {
                let cause =
                    "the queue has been deleted, or has ended the link for holding a message past its consumer timeout";
                let failure = match fault {
                    None => Condition::RESOURCE_DELETED.because(cause),
                    Some(Fault { cause: Cause::NotFound, text }) => Condition::RESOURCE_DELETED.because(text),
                    Some(fault) => fault.into(),
                };
                self.fail_link(Outbound::link_of(&consumer), failure);
            }
            Event::Reply(reply) => self.take_answer(Ok(reply)),
            Event::Declined(fault) => self.take_answer(Err(fault)),
            Event::Turn { consumer, is_active } => {
                let link @ (_, handle) = Outbound::link_of(&consumer);
                self.enqueue(link, Waiting::Turn { handle, is_active });
            }
            Event::FeedEvents(_) | Event::Chunks { .. } | Event::Placed(_) => {
                unreachable!("none is asked for")
            }
        }
        self.roll_back_abandoned();
    }

    /// Puts a flow behind the deliveries of an outbound link, unless that has ended.
    fn enqueue(&mut self, (channel, handle): LinkId, waiting: Waiting) {
        if let Some(session) = self.sessions.get_mut(&channel) {
            let is_live = session.outbound(handle).is_some();
            session.backlog.extend(is_live.then_some(waiting));
            session.catch_up(&mut self.shared);
        }
    }

    fn fail_link(&mut self, (channel, handle): LinkId, failure: Failure) {
        if let Some(session) = self.sessions.get_mut(&channel) {
            session.close_link(handle, Some(failure), true, &mut self.shared);
        }
    }

    /// Queues messages for a link. `first_tag` is absent for a browser's copies and for direct replies.
    fn deliver(&mut self, consumer: &[u8], first_tag: Option<u64>, messages: Vec<(Bytes, bool)>, guard: Option<Guard>) {
        let (channel, handle) = Outbound::link_of(consumer);
        let deliveries = messages.into_iter().zip(0..).map(|((content, is_redelivered), place)| {
            let tag = first_tag.map(|first| first + place);
            Delivery { handle, tag, content, is_payload: false, is_redelivered, progress: None }
        });
        let session = self.sessions.get_mut(&channel).and_then(|it| it.outbound(handle).is_some().then_some(it));
        let Some(session) = session else {
            let tags = deliveries.filter_map(|delivery| delivery.tag);
            return tags.for_each(|tag| self.shared.requests.settle(tag, Outcome::Release));
        };
        if session.outbound(handle).is_some_and(|link| link.origin == Origin::DirectReplies) {
            deliveries.for_each(|delivery| session.hold(delivery, &mut self.shared));
            return session.catch_up(&mut self.shared);
        }
        let mut bytes = 0;
        let deliveries = deliveries.inspect(|it| bytes += it.bytes());
        session.backlog.extend(deliveries.map(Waiting::Delivery));
        session.backlog.extend(guard.map(Waiting::Guard));
        session.send_backlog(&mut self.shared);
        // Charging a backlog to the channel's output stops all other sessions, so that is the last resort.
        if !session.backlog.is_empty() {
            let Shared { backlogs, io, .. } = &self.shared;
            let guard =
                if backlogs.has_room() { Box::new(backlogs.take(bytes)) } else { io.broker.charge_output(bytes) };
            session.backlog.push_back(Waiting::Guard(guard));
        }
    }

    /// Settles the next `left` publishes with their outcome.
    fn confirm(&mut self, mut left: u64, is_taken: bool) {
        while left > 0
            && let Some(run) = self.shared.requests.unconfirmed.front_mut()
        {
            let unrouted = self.shared.requests.unrouted.take();
            let count = if unrouted.is_some() { 1 } else { left.min(run.count.into()) as u32 };
            let Unconfirmed { link, first_id, is_settled, .. } = *run;
            (run.first_id, run.count, left) =
                (first_id.wrapping_add(count), run.count - count, left - u64::from(count));
            self.shared.requests.unconfirmed.pop_front_if(|run| run.count == 0);
            let full = (!is_taken)
                .then(|| Condition::RESOURCE_LIMIT_EXCEEDED.because("a queue is full, or takes no messages"));
            let verdict = match (&unrouted, &full) {
                (Some(Some(failure)), _) | (None, Some(failure)) => Verdict::Rejected(failure),
                (Some(None), _) => Verdict::Released,
                (None, None) => Verdict::Accepted,
            };
            if !is_settled {
                self.shared.put_disposition(link.0, true, [first_id, first_id.wrapping_add(count - 1)], Some(verdict));
            }
            if let Some(unrouted) = unrouted {
                self.review_target(link, unrouted, is_settled);
            }
        }
    }

    /// Ends a link whose node has gone, or whose sender would not otherwise hear of a failure.
    fn review_target(&mut self, (channel, handle): (u16, u32), unrouted: Option<Failure>, is_settled: bool) {
        let role = self.sessions.get(&channel).and_then(|session| session.links.get(&handle)).map(|link| &link.role);
        let Some(Role::Inbound(inbound)) = role else { return };
        // A queue may have been deleted since it was declared.
        self.shared.declared.clear();
        let failure = match (&inbound.sink, unrouted) {
            (Sink::Fixed(address), None) if address.queue().is_some() => {
                Condition::RESOURCE_DELETED.because(format!("the queue '{}' has been deleted", address.key))
            }
            (Sink::Fixed(_), Some(failure)) if failure.condition == Condition::NOT_FOUND => {
                Condition::RESOURCE_DELETED.because(failure.description)
            }
            (_, Some(failure)) if is_settled => failure,
            _ => return,
        };
        self.fail_link((channel, handle), failure);
    }

    fn take_answer(&mut self, answer: Result<Reply, Fault>) {
        let awaited = self.shared.requests.awaited.pop_front().expect("the channel answers only what it was asked");
        let channel = match awaited {
            Awaited::Nothing => return,
            Awaited::Echo(link) => return self.enqueue(link, Waiting::Flow { handle: link.1, drained: None }),
            Awaited::Discharge { link, delivery_id, enlisted } => {
                return self.conclude(link.0, delivery_id, enlisted, answer.err());
            }
            Awaited::Existence | Awaited::Declaration => {
                return management::take_step(awaited, answer.err(), &mut self.shared);
            }
            Awaited::Response(ref pending) => pending.link.0,
            Awaited::Step(link) | Awaited::Attach(link, _) | Awaited::Detach { link, .. } => link.0,
            Awaited::Settled { channel, .. } | Awaited::End { channel, .. } => channel,
        };
        let Self { sessions, shared, .. } = self;
        let Some(session) = sessions.get_mut(&channel) else { return };
        match (awaited, answer) {
            (
                Awaited::Nothing
                | Awaited::Echo(_)
                | Awaited::Discharge { .. }
                | Awaited::Existence
                | Awaited::Declaration,
                _,
            ) => {}
            (Awaited::Step(link), answer) => session.take_step(link, answer, shared),
            (Awaited::Response(pending), answer) => session.respond(*pending, answer, shared),
            (Awaited::Attach(link, reply), answer) => session.answer_attach(link.1, *reply, answer, shared),
            (Awaited::Settled { channel, ids, verdict }, answer) => {
                shared.put_disposition(channel, false, ids, answer.map_or(Some(Verdict::Released), |_| verdict))
            }
            (Awaited::Detach { link: (_, handle), failure, is_closing }, answer) => {
                let refusal = answer.err().map(|fault| match fault.cause {
                    Cause::PreconditionFailed => Condition::RESOURCE_LOCKED.because(fault.text),
                    _ => fault.into(),
                });
                session.put_detach(handle, failure.or(refusal).as_ref(), is_closing, shared);
            }
            (Awaited::End { channel, failure }, _) => {
                shared.put(channel, Descriptor::End, |fields| _ = fields.maybe(failure.as_ref(), Writer::failure));
                session.stage = Stage::Closed;
                session.is_ended_by_client.then(|| sessions.remove(&channel));
                return;
            }
        }
        session.catch_up(shared);
    }
}
