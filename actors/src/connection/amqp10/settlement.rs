//! Settles and requeues the deliveries that a session has sent.

use super::Shared;
use super::deliveries::{Unsettled, Waiting};
use super::requests::{Awaited, Enlisted};
use super::session::{Role, Session};
use super::transaction_id;
use bytes::Bytes;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::Outcome;
use lockstep_protocol::wire::amqp10::{Condition, Disposition, Failure, Verdict, Writer};

/// How many requeued deliveries a session remembers one by one.
const REQUEUED_MAX: usize = 1024;

impl Session {
    pub fn take_disposition(&mut self, disposition: &Disposition, shared: &mut Shared) -> Result<(), Failure> {
        let Disposition { is_receiver, first, last, is_settled, state } = *disposition;
        // The broker has settled all that it received by the time that the client could.
        if !is_receiver || !is_settled && state.outcome.is_none() {
            return Ok(());
        }
        let transaction = state.transaction.map(transaction_id).zip(state.outcome);
        // A receiver that settles second may forget its deliveries once it is answered, so they must be gone by then.
        let awaits_answer = !is_settled && transaction.is_none();
        let (mut next, end) = self.numbers_of(first, last)?;
        let mut taken_back = (end.min(self.last_taken_back) + 1).saturating_sub(next);
        let known = self.requeued.range(next.max(self.last_taken_back + 1)..);
        taken_back += known.take_while(|number| **number <= end).count() as u64;
        let mut settled = Vec::new();
        let annotations = state.annotations.map(|annotations| {
            let mut encoded = Vec::new();
            Writer::new(&mut encoded).copy(annotations);
            Bytes::from(encoded)
        });
        while next <= end
            && let Some((number, delivery)) = self.unsettled.first_from(next).filter(|(number, _)| *number <= end)
        {
            next = number + 1;
            taken_back -= u64::from(number <= self.last_taken_back);
            let Unsettled { handle, tag, enlisted_in, .. } = *delivery;
            delivery.is_forgotten |= is_settled;
            match (tag, transaction) {
                (_, Some((id, _))) if enlisted_in.is_some_and(|other| other != id) => {
                    let cause = "the transaction settles a delivery that is part of another one";
                    shared.transactions.fail(id, &Condition::ILLEGAL_STATE.because(cause));
                }
                _ if enlisted_in.is_some() => {}
                (Some(tag), Some((id, outcome))) => {
                    let (place, annotations) = (Some((self.channel, number)), annotations.clone());
                    shared.transactions.enlist(
                        id,
                        Enlisted { place, tag, outcome, annotations },
                        shared.io.broker.unfinished(),
                    )?;
                    delivery.enlisted_in = Some(id);
                }
                _ => {
                    self.unsettled.remove(number);
                    tag.zip(annotations.clone())
                        .into_iter()
                        .for_each(|(tag, added)| shared.requests.annotate(tag, added));
                    let outcome = state.outcome.or_else(|| self.outbound(handle)?.default_outcome);
                    match (tag, outcome.unwrap_or(Outcome::Release)) {
                        (Some(tag), outcome) if awaits_answer => settled.push((tag, outcome)),
                        (Some(tag), outcome) => shared.requests.settle(tag, outcome),
                        (None, _) => {}
                    }
                }
            }
        }
        if let Some((id, _)) = transaction.filter(|_| taken_back > 0) {
            let cause = "the transaction settles a delivery that has gone back to its queue";
            shared.transactions.fail(id, &Condition::ILLEGAL_STATE.because(cause));
        }
        if awaits_answer {
            let verdict = match state.outcome {
                _ if taken_back > 0 => Some(Verdict::Released),
                Some(Outcome::Ack) => Some(Verdict::Accepted),
                Some(Outcome::Release) => Some(Verdict::Released),
                _ => None,
            };
            // Unlike a plain settlement, this is declined if the machine has taken one of them back.
            let commit = Request::Transaction { records: Vec::new(), settled };
            shared.requests.ask(commit, Awaited::Settled { channel: self.channel, ids: [first, last], verdict });
        }
        Ok(())
    }

    /// The first and last numbers that a range of ids stands for. Ids wrap, and the latest use of each is meant.
    fn numbers_of(&self, first: u32, last: u32) -> Result<(u64, u64), Failure> {
        let (sent, span) = (self.unsettled.last_number(), last.wrapping_sub(first) as i32);
        if span < 0 {
            return Err(Condition::INVALID_FIELD.because("a disposition's last comes before its first"));
        }
        let start = sent as i64 + 1 + i64::from(first.wrapping_sub(sent as u32) as i32);
        Ok((start.max(1) as u64, (start + i64::from(span)).max(0) as u64))
    }

    /// Requeues what the leaving links hold, except for deliveries that are in a transaction.
    pub fn take_back(&mut self, is_leaving: impl Fn(u32) -> bool, shared: &mut Shared) {
        let mut next = 0;
        while let Some((number, delivery)) = self.unsettled.first_from(next) {
            next = number + 1;
            delivery.is_forgotten |= is_leaving(delivery.handle);
            if delivery.is_forgotten && delivery.enlisted_in.is_none() {
                // Much of it may be prefetch that nobody saw, so it counts only if the source asked for that. Its other
                // default outcomes are not followed, since they would lose what nobody has handled.
                let role = self.links.get(&delivery.handle).map(|link| &link.role);
                let fails = matches!(role, Some(Role::Outbound(link)) if link.fails_what_is_left);
                let outcome = if fails { Outcome::Fail } else { Outcome::Release };
                if let Some(tag) = delivery.tag {
                    shared.requests.settle(tag, outcome);
                }
                self.note_requeued(number);
            }
        }
        self.backlog.retain(|waiting| match waiting {
            Waiting::Delivery(delivery) if is_leaving(delivery.handle) => {
                if let Some(tag) = delivery.tag {
                    shared.requests.settle(tag, Outcome::Release);
                }
                false
            }
            Waiting::Flow { handle, .. } | Waiting::Turn { handle, .. } | Waiting::Drain(handle) => {
                !is_leaving(*handle)
            }
            _ => true,
        });
    }

    /// Takes a delivery out of a rolled-back transaction. Returns whether the client can still give it another outcome.
    pub fn restore(&mut self, number: u64) -> bool {
        match self.unsettled.first_from(number).filter(|(found, _)| *found == number) {
            Some((_, delivery)) if !delivery.is_forgotten => delivery.enlisted_in.take().is_some(),
            _ => {
                self.note_requeued(number);
                false
            }
        }
    }

    /// Requeues a delivery whose acquisition has been rolled back, unless it has been given an outcome meanwhile.
    pub fn undo_acquisition(&mut self, number: u64, shared: &mut Shared) {
        if let Some(&Unsettled { tag: Some(tag), enlisted_in: None, .. }) = self.unsettled.get(number) {
            self.note_requeued(number);
            shared.requests.settle(tag, Outcome::Fail);
            shared.put_disposition(self.channel, false, [(number - 1) as u32; 2], Some(Verdict::Released));
        }
    }

    /// Settles a delivery after its transaction's commit, whether or not that succeeded.
    pub fn conclude(&mut self, number: u64, is_committed: bool, shared: &mut Shared) {
        let delivery = if is_committed { self.unsettled.remove(number) } else { self.note_requeued(number) };
        if delivery.is_some_and(|delivery| !delivery.is_forgotten) {
            shared.put_disposition(self.channel, false, [(number - 1) as u32; 2], None);
        }
    }

    /// Removes a delivery that goes back to its queue, so that a later outcome for it is known to have no effect.
    fn note_requeued(&mut self, number: u64) -> Option<Unsettled> {
        self.requeued.insert(number);
        let forgotten = (self.requeued.len() > REQUEUED_MAX).then(|| self.requeued.pop_first()).flatten();
        self.last_taken_back = self.last_taken_back.max(forgotten.unwrap_or(0));
        self.unsettled.remove(number)
    }
}
