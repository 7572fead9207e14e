//! Publishes and settlements: at once, or gathered into a transaction.

use super::requests::Request;
use super::submission::{Settlements, Unacked};
use super::{Awaited, Channel, Reply};
use crate::OUTCOMES;
use crate::runtime::Permit;

use lockstep_protocol::amqp091::Method;
use lockstep_protocol::limits::TRANSACTION_BYTES_MAX;
use lockstep_protocol::log::{ChannelCommand, Command, Outcome, Record, Records};
use lockstep_protocol::{Code, Fault};

#[derive(Default)]
pub(super) struct Transaction {
    pub publishes: Vec<u8>,
    pub permits: Vec<Permit>,
    /// By tag, so that a rollback can put them back.
    settled: Vec<(u64, Unacked, Outcome)>,
}

impl Channel {
    pub(super) fn publish(&mut self, records: Vec<u8>) -> Result<(), Fault> {
        match &mut self.transaction {
            Some(transaction) => {
                check_size(transaction.publishes.len() + records.len())?;
                transaction.permits.push(self.client.hold_unfinished(records.len())?);
                // Doubling would reserve far more than a transaction may hold.
                let (publishes, needed) = (&mut transaction.publishes, records.len());
                if publishes.capacity() - publishes.len() < needed {
                    publishes.reserve_exact(publishes.len().min(TRANSACTION_BYTES_MAX - publishes.len()).max(needed));
                }
                publishes.extend_from_slice(&records);
            }
            None => self.submission.publishes(records),
        }
        Ok(())
    }

    pub(super) fn settle(&mut self, tag: u64, multiple: bool, outcome: Outcome) -> Result<(), Fault> {
        let is_all = multiple && tag == 0;
        if !is_all && self.unacked.get(tag).is_none() {
            return Err(unknown_tag(tag));
        }
        let last = if is_all { u64::MAX } else { tag };
        loop {
            let next =
                if multiple { self.unacked.pop_through(last) } else { self.unacked.remove(tag).map(|it| (tag, it)) };
            let Some((tag, delivery)) = next else { return Ok(()) };
            tracing::trace!(target: OUTCOMES, client = self.client.login.role.remote().map(tracing::field::display), tag, epoch = %delivery.epoch, number = delivery.number, "settled");
            match &mut self.transaction {
                Some(transaction) => transaction.settled.push((tag, delivery, outcome)),
                None => self.submission.settle(delivery, outcome),
            }
            if !multiple {
                return Ok(());
            }
        }
    }

    pub(super) fn recover(&mut self, requeue: bool) -> Result<(), Fault> {
        if !requeue {
            return Err(Code::NotImplemented.because("requeue=false"));
        }
        while let Some((_, delivery)) = self.unacked.pop_through(u64::MAX) {
            self.submission.settle(delivery, Outcome::Requeue);
        }
        Ok(())
    }

    pub(super) fn select_confirms(&mut self) -> Result<Request, Fault> {
        if self.transaction.is_some() {
            return Err(Code::PreconditionFailed.because("cannot switch from tx to confirm mode"));
        }
        self.submission.start_confirming();
        Ok(Request::Local(Method::ConfirmSelectOk))
    }

    pub(super) fn select_transactions(&mut self) -> Result<Request, Fault> {
        if self.submission.confirms() {
            return Err(Code::PreconditionFailed.because("cannot switch from confirm to tx mode"));
        }
        self.transaction.get_or_insert_default();
        Ok(Request::Local(Method::TxSelectOk))
    }

    pub(super) fn commit(&mut self) -> Result<Request, Fault> {
        let Transaction { publishes, settled, .. } = self.end_transaction()?;
        if publishes.is_empty() && settled.is_empty() {
            return Ok(Request::Local(Method::TxCommitOk));
        }
        let mut settlements = Settlements::default();
        settled.into_iter().for_each(|(_, delivery, outcome)| settlements.add(delivery, outcome));
        let number = self.submit_transaction(publishes, settlements)?;
        Ok(Request::Submitted(Reply::Committed(number, Vec::new())))
    }

    pub(super) fn commit_at_once(&mut self, records: Vec<u8>, settled: Vec<(u64, Outcome)>) -> Result<(), Fault> {
        if let Some(Ok(Record::Command(Command::Channel(command)))) = Records::new(&records).next()
            && let refusal @ ChannelCommand::Refuse { .. } = self.screened(command)?
        {
            self.submission.question(refusal);
            self.awaiting.push_back(Awaited::of(Reply::Fixed(Method::TxCommitOk)));
            return Ok(());
        }

        let (mut settlements, mut deliveries) = (Settlements::default(), Vec::new());
        for (tag, outcome) in settled {
            let delivery = self.unacked.remove(tag).ok_or_else(|| unknown_tag(tag))?;
            settlements.add(delivery, outcome);
            deliveries.push(delivery);
        }
        let number = self.submit_transaction(records, settlements).unwrap_or_else(|fault| {
            // Its turn comes as a refusal, which returns the deliveries.
            self.submission.question(ChannelCommand::Refuse { fault, publishing: false });
            0
        });
        self.awaiting.push_back(Awaited::of(Reply::Committed(number, deliveries)));
        Ok(())
    }

    /// Gives its number, unless it is too large. A gate takes the direct replies out itself, once the hooks have seen them.
    fn submit_transaction(&mut self, mut records: Vec<u8>, settlements: Settlements) -> Result<u64, Fault> {
        let replies = if self.submission.has_gate() { Vec::new() } else { super::direct::take_out(&mut records) };
        settlements.write(&mut records);
        check_size(records.len())?;
        let number = self.submission.transaction(&records);
        self.submission.charge(self.client.replica.publish_budget.take(records.len()));
        self.held_replies.extend((!replies.is_empty()).then_some((number, replies)));
        Ok(number)
    }

    pub(super) fn roll_back(&mut self) -> Result<Request, Fault> {
        let settled = self.end_transaction()?.settled;
        if !settled.is_empty() {
            self.unacked.restore(settled.into_iter().map(|(tag, delivery, _)| (tag, delivery)));
        }
        Ok(Request::Local(Method::TxRollbackOk))
    }

    fn end_transaction(&mut self) -> Result<Transaction, Fault> {
        let transaction = self.transaction.as_mut().map(std::mem::take);
        transaction.ok_or_else(|| Code::PreconditionFailed.because("channel is not transactional"))
    }
}

fn unknown_tag(tag: u64) -> Fault {
    Code::PreconditionFailed.because(format!("unknown delivery tag {tag}"))
}

fn check_size(bytes: usize) -> Result<(), Fault> {
    if bytes > TRANSACTION_BYTES_MAX {
        return Err(Code::PreconditionFailed
            .because(format!("the transaction is larger than the limit of {TRANSACTION_BYTES_MAX} bytes")));
    }
    Ok(())
}
