//! A channel's publishes and settlements, which are submitted at once or gathered into a transaction.

use super::requests::Expected;
use super::submission::{Held, Settlements, Unacked};
use super::{Channel, Staged, check_transaction_size};
use crate::OUTCOMES;
use lockstep_protocol::limits::TRANSACTION_BYTES_MAX;
use lockstep_protocol::log::{ChannelCommand, Command, Outcome, Record, Records, StreamCommand, put_command};
use lockstep_protocol::{Cause, Fault};

/// An open transaction. Each settlement has its tag, so that a rollback can put the delivery back.
pub(super) type Transaction = Staged<(u64, Unacked, Outcome)>;

impl Channel {
    pub(super) fn publish(&mut self, records: Vec<u8>) -> Result<(), Fault> {
        let Some(transaction) = &mut self.transaction else {
            self.is_traced().then(|| self.trace_publishes(&records));
            self.submission.publishes(records);
            return Ok(());
        };
        transaction.publish(Some(&self.client.unfinished), |staged| {
            check_transaction_size(staged.len() + records.len())?;
            // Doubling would reserve far more than a transaction may hold.
            if staged.capacity() - staged.len() < records.len() {
                staged.reserve_exact(staged.len().min(TRANSACTION_BYTES_MAX - staged.len()).max(records.len()));
            }
            staged.extend_from_slice(&records);
            Ok(())
        })
    }

    #[inline]
    pub(super) fn settle(&mut self, tag: u64, outcome: Outcome) -> Result<(), Fault> {
        let delivery = self.unacked.remove(tag).ok_or_else(|| unknown_tag(tag))?;
        self.add_settlement(tag, delivery, outcome);
        Ok(())
    }

    pub(super) fn settle_through(&mut self, last: u64, outcome: Outcome) -> Result<(), Fault> {
        if last > 0 && self.unacked.get(last).is_none() {
            return Err(unknown_tag(last));
        }
        while let Some((tag, delivery)) = self.unacked.pop_through(if last == 0 { u64::MAX } else { last }) {
            self.add_settlement(tag, delivery, outcome);
        }
        Ok(())
    }

    #[inline]
    fn add_settlement(&mut self, tag: u64, delivery: Unacked, outcome: Outcome) {
        if let Unacked::Held(Held { epoch, number }) = delivery {
            let client = || self.client.login.role.remote().map(tracing::field::display);
            tracing::trace!(target: OUTCOMES, client = client(), tag, %epoch, number, "settled");
        }
        match &mut self.transaction {
            Some(transaction) => transaction.settled.push((tag, delivery, outcome)),
            None => self.pass_on_settlement(delivery, outcome),
        }
    }

    #[inline]
    pub(super) fn pass_on_settlement(&mut self, delivery: Unacked, outcome: Outcome) {
        match delivery {
            Unacked::Held(held) => self.submission.settle(held, outcome),
            Unacked::Read { reader, offset } => self.settle_read(reader, offset, outcome),
        }
    }

    pub(super) fn recover(&mut self) {
        while let Some((_, delivery)) = self.unacked.pop_through(u64::MAX) {
            self.pass_on_settlement(delivery, Outcome::Requeue);
        }
    }

    pub(super) fn select_confirms(&mut self) -> Result<Expected, Fault> {
        if self.transaction.is_some() {
            return Err(Cause::PreconditionFailed.because("cannot switch from tx to confirm mode"));
        }
        self.submission.start_confirming();
        Ok(Expected::Nothing)
    }

    pub(super) fn select_transactions(&mut self) -> Result<Expected, Fault> {
        if self.submission.confirms() {
            return Err(Cause::PreconditionFailed.because("cannot switch from confirm to tx mode"));
        }
        self.transaction.get_or_insert_default();
        Ok(Expected::Nothing)
    }

    pub(super) fn commit(&mut self) -> Result<Expected, Fault> {
        let Transaction { records, settled, .. } = self.end_transaction()?;
        if records.is_empty() && settled.is_empty() {
            return Ok(Expected::Nothing);
        }
        let settled = Vec::from_iter(settled.into_iter().map(|(_, delivery, outcome)| (delivery, outcome)));
        Ok(Expected::Committed(self.submit_transaction(records, &settled)?, Vec::new()))
    }

    pub(super) fn commit_at_once(&mut self, records: Vec<u8>, settled: Vec<(u64, Outcome)>) -> Result<Expected, Fault> {
        if let Some(Ok(Record::Command(Command::Channel(command)))) = Records::new(&records).next()
            && let refusal @ ChannelCommand::Refuse { .. } = self.screened(command)?
        {
            return self.ask(refusal);
        }

        let find = |(tag, outcome)| Ok((self.unacked.remove(tag).ok_or_else(|| unknown_tag(tag))?, outcome));
        let settled = settled.into_iter().map(find).collect::<Result<Vec<_>, Fault>>()?;
        let number = self.submit_transaction(records, &settled).unwrap_or_else(|fault| {
            // The fault is reported in its turn as a refusal, which requeues the deliveries.
            self.submission.question(ChannelCommand::Refuse { fault, publishing: false });
            0
        });
        Ok(Expected::Committed(number, settled.into_iter().map(|(delivery, _)| delivery).collect()))
    }

    /// Submits a transaction and returns its number. With a hook runner, direct replies stay in for the hooks to see.
    fn submit_transaction(&mut self, mut records: Vec<u8>, settled: &[(Unacked, Outcome)]) -> Result<u64, Fault> {
        let (mut settlements, mut reads) = (Settlements::default(), Vec::new());
        for &(delivery, outcome) in settled {
            match delivery {
                Unacked::Held(held) => settlements.add(held, outcome),
                Unacked::Read { reader, offset } => reads.push((reader, offset, outcome)),
            }
        }
        let advances = self.settle_reads(&reads)?;
        let replies =
            if self.submission.has_hook_runner() { Vec::new() } else { super::direct::take_out(&mut records) };
        settlements.write(&mut records);
        for it in advances {
            put_command(&mut records, ChannelCommand::from(StreamCommand::Advance(it)));
        }
        check_transaction_size(records.len())?;
        self.is_traced().then(|| self.trace_publishes(&records));
        let number = self.submission.transaction(&records);
        self.submission.charge(self.client.replica.publish_budget.take(records.len()));
        self.held_replies.extend((!replies.is_empty()).then_some((number, replies)));
        Ok(number)
    }

    pub(super) fn roll_back(&mut self) -> Result<Expected, Fault> {
        let settled = self.end_transaction()?.settled;
        if !settled.is_empty() {
            self.unacked.restore(settled.into_iter().map(|(tag, delivery, _)| (tag, delivery)));
        }
        Ok(Expected::Nothing)
    }

    fn end_transaction(&mut self) -> Result<Transaction, Fault> {
        let transaction = self.transaction.as_mut().map(std::mem::take);
        transaction.ok_or_else(|| Cause::PreconditionFailed.because("channel is not transactional"))
    }
}

fn unknown_tag(tag: u64) -> Fault {
    Cause::PreconditionFailed.because(format!("unknown delivery tag {tag}"))
}
