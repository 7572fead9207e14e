//! What becomes of the deliveries that a session has sent.

use super::Shared;
use super::outbound::Waiting;
use super::requests::Awaited;
use super::session::Session;
use super::transactions::{Enlisted, parse_id};
use lockstep_protocol::amqp10::{Disposition, Failure, Verdict};
use lockstep_protocol::log::Outcome;

#[derive(Clone, Copy)]
pub(super) struct Unsettled {
    handle: u32,
    /// The channel's. A copy has none.
    tag: Option<u64>,
    /// A transaction has its outcome.
    is_enlisted: bool,
    /// The client has settled it, or left its link, so it cannot be given another.
    is_forgotten: bool,
}

impl Unsettled {
    pub fn new(handle: u32, tag: Option<u64>) -> Self {
        Self { handle, tag, is_enlisted: false, is_forgotten: false }
    }
}

impl Session {
    pub fn take_disposition(&mut self, disposition: &Disposition, shared: &mut Shared) -> Result<(), Failure> {
        let Disposition { is_receiver, first, last, is_settled, state } = *disposition;
        // The broker has settled all that it received by the time that the client could.
        if !is_receiver || !is_settled && state.outcome.is_none() {
            return Ok(());
        }
        let transaction = state.transaction.map(parse_id).zip(state.outcome);
        // Ids wrap, and the latest use of each is meant.
        let sent = self.unsettled.last_number();
        let start = (sent + 1).saturating_add_signed((first.wrapping_sub(sent as u32) as i32).into());
        let (mut next, end) = (start, start + u64::from(last.wrapping_sub(first)));
        while next <= end
            && let Some((number, delivery)) = self.unsettled.first_from(next).filter(|(number, _)| *number <= end)
        {
            next = number + 1;
            let Unsettled { handle, tag, is_enlisted, .. } = *delivery;
            delivery.is_forgotten |= is_settled;
            match (tag, transaction) {
                _ if is_enlisted => {}
                (Some(tag), Some((id, outcome))) => {
                    shared.transactions.enlist(id, Enlisted { place: Some((self.channel, number)), tag, outcome })?;
                    delivery.is_enlisted = true;
                }
                _ => {
                    self.unsettled.remove(number);
                    let outcome = state.outcome.or_else(|| self.outbound(handle)?.default_outcome);
                    tag.into_iter().for_each(|tag| shared.requests.settle(tag, outcome.unwrap_or(Outcome::Release)));
                }
            }
        }
        if !is_settled && transaction.is_none() {
            // A receiver that settles second may forget the deliveries once it hears this, so they have to be gone.
            let verdict = match state.outcome {
                Some(Outcome::Ack) => Some(Verdict::Accepted),
                Some(Outcome::Release) => Some(Verdict::Released),
                _ => None,
            };
            shared.requests.ask_barrier(Awaited::Settled { channel: self.channel, ids: [first, last], verdict });
        }
        Ok(())
    }

    /// Returns what these links hold to its queues, but for what a transaction has.
    pub fn take_back(&mut self, is_leaving: impl Fn(u32) -> bool, shared: &mut Shared) {
        let mut next = 0;
        while let Some((number, delivery)) = self.unsettled.first_from(next) {
            next = number + 1;
            delivery.is_forgotten |= is_leaving(delivery.handle);
            if delivery.is_forgotten && !delivery.is_enlisted {
                delivery.tag.into_iter().for_each(|tag| shared.requests.settle(tag, Outcome::Fail));
                self.unsettled.remove(number);
            }
        }
        self.backlog.retain(|waiting| match waiting {
            Waiting::Delivery(delivery) if is_leaving(delivery.handle) => {
                delivery.tag.into_iter().for_each(|tag| shared.requests.settle(tag, Outcome::Release));
                false
            }
            Waiting::Flow { handle, .. } => !is_leaving(*handle),
            _ => true,
        });
    }

    /// After a rollback. Whether the client still has the delivery, and so can give it another outcome.
    pub fn restore(&mut self, number: u64) -> bool {
        match self.unsettled.first_from(number).filter(|(found, _)| *found == number) {
            Some((_, delivery)) if !delivery.is_forgotten => std::mem::take(&mut delivery.is_enlisted),
            _ => {
                self.unsettled.remove(number);
                false
            }
        }
    }

    /// After a commit, whether or not that succeeded.
    pub fn conclude(&mut self, number: u64, shared: &mut Shared) {
        if self.unsettled.remove(number).is_some_and(|delivery| !delivery.is_forgotten) {
            shared.put_disposition(self.channel, false, [(number - 1) as u32; 2], None);
        }
    }
}
