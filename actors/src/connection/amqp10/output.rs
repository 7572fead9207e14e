//! From the channel's outputs to frames.

use super::deliveries::{Delivery, Waiting};
use super::inbound::Sink;
use super::link::Stage;
use super::outbound::Outbound;
use super::requests::{Awaited, Unconfirmed};
use super::session::{Role, Session};
use super::{Connection, Shared};
use crate::mailboxes::Output;
use crate::runtime::Guard;
use lockstep_protocol::Fault;
use lockstep_protocol::amqp10::{Condition, Descriptor, Failure, Verdict, Writer};
use lockstep_protocol::amqp091::Method;
use lockstep_protocol::log::Outcome;

pub(super) fn crashed() -> Failure {
    Condition::INTERNAL_ERROR.because("an actor of the connection crashed; its messages have been returned")
}

impl Connection {
    pub(super) fn take_output(&mut self, output: Output) -> Result<(), Failure> {
        match output {
            Output::Deliveries { consumer, first_tag, messages, credit } => {
                let (channel, handle) = Outbound::link_of(&consumer).ok_or_else(crashed)?;
                let deliveries = messages.into_iter().zip(first_tag..).map(|((stored, is_redelivered), tag)| {
                    Delivery { handle, tag: Some(tag), stored, is_redelivered, progress: None }
                });
                self.deliver((channel, handle), deliveries, credit);
            }
            Output::Method(Method::BasicAck { tag, .. }) => self.confirm(tag, true),
            Output::Method(Method::BasicNack { tag, .. }) => self.confirm(tag, false),
            Output::Content(..) => self.shared.requests.mishap = Some(None),
            Output::Declined { fault, publishing: true } => self.shared.requests.mishap = Some(Some(fault.into())),
            Output::Method(Method::BasicCancel { consumer_tag, .. }) => {
                let cause =
                    "the queue has been deleted, or has ended the link for holding a message past its consumer timeout";
                self.fail_link(
                    Outbound::link_of(&consumer_tag).ok_or_else(crashed)?,
                    Condition::RESOURCE_DELETED.because(cause),
                );
            }
            Output::Method(method) => self.take_answer(Ok(method)),
            Output::Declined { fault, .. } => self.take_answer(Err(fault)),
            Output::Events(_) | Output::Lease(_) => unreachable!("these are not asked for"),
        }
        self.roll_back_abandoned();
        Ok(())
    }

    pub(super) fn fail_link(&mut self, (channel, handle): (u16, u32), failure: Failure) {
        self.sessions
            .get_mut(&channel)
            .into_iter()
            .for_each(|session| session.close_link(handle, Some(failure.clone()), true, &mut self.shared));
    }

    pub(super) fn deliver(
        &mut self,
        (channel, handle): (u16, u32),
        deliveries: impl Iterator<Item = Delivery>,
        guard: Option<Guard>,
    ) {
        let Some(session) = self.sessions.get_mut(&channel).and_then(|it| it.outbound(handle).is_some().then_some(it))
        else {
            deliveries
                .filter_map(|delivery| delivery.tag)
                .for_each(|tag| self.shared.requests.settle(tag, Outcome::Release));
            return;
        };
        let mut bytes = 0;
        session
            .backlog
            .extend(deliveries.inspect(|it| bytes += it.stored.len() + size_of::<Waiting>()).map(Waiting::Delivery));
        session.backlog.extend(guard.map(Waiting::Guard));
        session.send_backlog(&mut self.shared);
        // Held against the channel's output they stop all other sessions, so that is the last resort.
        if !session.backlog.is_empty() {
            let Shared { backlogs, client, .. } = &self.shared;
            let budget = if backlogs.has_room() { backlogs } else { &client.output };
            session.backlog.push_back(Waiting::Guard(Box::new(budget.take(bytes))));
        }
    }

    /// Of the publishes up to this number.
    fn confirm(&mut self, through: u64, is_taken: bool) {
        let mut left = through - std::mem::replace(&mut self.shared.requests.last_confirmed, through);
        while left > 0
            && let Some(run) = self.shared.requests.unconfirmed.front_mut()
        {
            let mishap = self.shared.requests.mishap.take();
            let count = if mishap.is_some() { 1 } else { left.min(run.count.into()) as u32 };
            let Unconfirmed { link, first_id, is_settled, .. } = *run;
            (run.first_id, run.count, left) =
                (first_id.wrapping_add(count), run.count - count, left - u64::from(count));
            self.shared.requests.unconfirmed.pop_front_if(|run| run.count == 0);
            let full = (!is_taken)
                .then(|| Condition::RESOURCE_LIMIT_EXCEEDED.because("a queue is full, or takes no messages"));
            let verdict = match (&mishap, &full) {
                (Some(Some(failure)), _) | (None, Some(failure)) => Verdict::Rejected(failure),
                (Some(None), _) => Verdict::Released,
                (None, None) => Verdict::Accepted,
            };
            if !is_settled {
                self.shared.put_disposition(link.0, true, [first_id, first_id.wrapping_add(count - 1)], Some(verdict));
            }
            mishap.into_iter().for_each(|mishap| self.review_target(link, mishap, is_settled));
        }
    }

    /// Ends a link whose node has gone, or whose sender would not otherwise hear of a failure.
    fn review_target(&mut self, (channel, handle): (u16, u32), mishap: Option<Failure>, is_settled: bool) {
        let role = self.sessions.get(&channel).and_then(|session| session.links.get(&handle)).map(|link| &link.role);
        let Some(Role::Inbound(inbound)) = role else { return };
        let failure = match (&inbound.sink, mishap) {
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

    fn take_answer(&mut self, answer: Result<Method, Fault>) {
        let awaited = self.shared.requests.awaited.pop_front().expect("the channel answers only what it was asked");
        let channel = match awaited {
            Awaited::Nothing => return,
            Awaited::Discharge { link, delivery_id, enlisted } => {
                return self.conclude(link.0, delivery_id, enlisted, answer.err());
            }
            Awaited::Node(link)
            | Awaited::Attach(link, _)
            | Awaited::Flow { link, .. }
            | Awaited::Detach { link, .. } => link.0,
            Awaited::Settled { channel, .. } | Awaited::End { channel, .. } => channel,
        };
        let Self { sessions, shared, .. } = self;
        let Some(session) = sessions.get_mut(&channel) else { return };
        match (awaited, answer) {
            (Awaited::Node((_, handle)), Ok(Method::QueueDeclareOk { queue, .. })) => {
                session.take_node(handle, queue, shared)
            }
            (Awaited::Node(link), Err(fault)) => Session::refuse_node(link, fault, shared),
            (Awaited::Nothing | Awaited::Node(_) | Awaited::Discharge { .. }, _) => {}
            (Awaited::Attach((_, handle), reply), answer) => {
                session.answer_attach(handle, *reply, answer.err(), shared)
            }
            (Awaited::Flow { link: (_, handle), .. }, Err(_)) => session.backlog.push_back(Waiting::Drain(handle)),
            (Awaited::Flow { link: (_, handle), drained }, _) => {
                let is_live = session.outbound(handle).is_some();
                session.backlog.extend(is_live.then_some(Waiting::Flow { handle, drained }));
            }
            (Awaited::Settled { channel, ids, verdict }, answer) => {
                shared.put_disposition(channel, false, ids, answer.map_or(Some(Verdict::Released), |_| verdict))
            }
            (Awaited::Detach { link: (_, handle), failure, is_closing }, _) => {
                session.put_detach(handle, failure.as_ref(), is_closing, shared);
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
