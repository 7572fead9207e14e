//! Local transactions. Each is gathered here, and goes to the channel whole, so it is one entry of the log.

use super::requests::{Awaited, Enlisted};
use super::{Amqp10, LinkId, transaction_id};
use crate::channel::{Staged, Unfinished, check_publishes, check_transaction_size};
use lockstep_protocol::Fault;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::Outcome;
use lockstep_protocol::wire::amqp10::{Condition, Control, Failure, Sections, State, Verdict};
use std::collections::BTreeMap;

const OPEN_MAX: usize = 4096;

/// The most that a settlement takes in the log.
const SETTLEMENT_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct Transactions {
    open: BTreeMap<u64, Transaction>,
    last_id: u64,
    /// The deliveries of transactions whose coordinators have gone.
    abandoned: Vec<Enlisted>,
    /// The deliveries that were acquired in transactions which have been rolled back.
    unacquired: Vec<Enlisted>,
}

#[derive(Default)]
struct Transaction {
    coordinator: LinkId,
    staged: Staged<Enlisted>,
    /// The unsettled deliveries that were acquired in the transaction.
    acquired: Vec<Enlisted>,
    /// How many of its messages have begun to arrive and not ended.
    unfinished: i32,
    /// Why the transaction cannot be committed, if one of its messages was refused.
    failure: Option<Failure>,
}

/// A message to a coordinator.
pub(super) struct Instruction {
    handle: u32,
    delivery_id: u32,
    /// The transaction to discharge, and whether to roll it back. A declare has none.
    discharge: Option<(u64, bool)>,
}

fn unknown() -> Failure {
    Condition::UNKNOWN_TRANSACTION.because("the connection has no open transaction with this id")
}

impl Instruction {
    pub fn parse(handle: u32, delivery_id: u32, payload: &[u8]) -> Result<Self, Failure> {
        let discharge = match Control::parse(Sections::checked(payload)?.body)? {
            Control::Declare { is_distributed: true } => {
                return Err(Condition::NOT_IMPLEMENTED.because("distributed transactions (XA) are not implemented"));
            }
            Control::Declare { .. } => None,
            Control::Discharge { transaction, fails } => Some((transaction_id(transaction), fails)),
        };
        Ok(Self { handle, delivery_id, discharge })
    }
}

impl Transactions {
    pub fn stage(
        &mut self,
        id: u64,
        budget: &Unfinished,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let transaction = self.open.get_mut(&id).ok_or_else(unknown)?;
        transaction.failure.clone().map_or(Ok(()), |cause| Err(rolled_back(&cause)))?;
        let settlements = transaction.staged.settled.len();
        transaction.staged.publish(Some(budget), |out| write(out).and_then(|()| check_size(out.len(), settlements)))
    }

    pub fn enlist(&mut self, id: u64, delivery: Enlisted, budget: &Unfinished) -> Result<(), Failure> {
        let staged = &mut self.open.get_mut(&id).ok_or_else(unknown)?.staged;
        delivery.annotations.iter().try_for_each(|annotations| budget.hold(&mut staged.permit, annotations.len()))?;
        staged.settled.push(delivery);
        Ok(())
    }

    pub fn is_open(&self, id: u64) -> bool {
        self.open.contains_key(&id)
    }

    pub fn check_open(&self, id: &[u8]) -> Result<(), Failure> {
        self.is_open(transaction_id(id)).then_some(()).ok_or_else(unknown)
    }

    /// Makes room for a delivery that is to be sent within a transaction, which may be given the same message again and again.
    pub fn reserve(&mut self, id: u64, budget: &Unfinished) -> Result<(), Failure> {
        Ok(budget.hold(&mut self.open.get_mut(&id).ok_or_else(unknown)?.staged.permit, size_of::<Enlisted>())?)
    }

    /// Notes a delivery that is sent within a transaction. One without a place is presettled, so the commit acks it.
    pub fn acquire(&mut self, id: u64, delivery: Enlisted) {
        if let Some(Transaction { acquired, staged, .. }) = self.open.get_mut(&id) {
            if delivery.place.is_some() { acquired } else { &mut staged.settled }.push(delivery);
        }
    }

    pub fn count_unfinished(&mut self, id: Option<u64>, change: i32) {
        if let Some(transaction) = id.and_then(|id| self.open.get_mut(&id)) {
            transaction.unfinished += change;
        }
    }

    /// Fails the transaction of a frame that is not acted on, so that it cannot be committed without that frame.
    pub fn fail_for(&mut self, state: &State, cause: &Failure) {
        if let Some(id) = state.transaction {
            self.fail(transaction_id(id), cause);
        }
    }

    pub fn fail(&mut self, id: u64, cause: &Failure) {
        if let Some(transaction) = self.open.get_mut(&id) {
            transaction.failure.get_or_insert_with(|| cause.clone());
            transaction.staged.drop_publishes();
        }
    }

    pub fn abandon(&mut self, coordinator: LinkId) {
        let ended = self.open.extract_if(.., |_, transaction| transaction.coordinator == coordinator);
        for (_, transaction) in ended {
            self.abandoned.extend(transaction.staged.settled);
            self.unacquired.extend(transaction.acquired);
        }
    }

    pub fn forget_session(&mut self, channel: u16) {
        let of_open = self.open.values_mut().flat_map(|it| it.staged.settled.iter_mut().chain(&mut it.acquired));
        for delivery in of_open.chain(&mut self.abandoned).chain(&mut self.unacquired) {
            delivery.place.take_if(|(of, _)| *of == channel);
        }
    }
}

fn check_size(record_bytes: usize, settlements: usize) -> Result<(), Failure> {
    let verdict = check_transaction_size(record_bytes + settlements * SETTLEMENT_BYTES);
    verdict.map_err(|fault| Condition::RESOURCE_LIMIT_EXCEEDED.because(fault.text))
}

fn rolled_back(cause: &Failure) -> Failure {
    Condition::ROLLBACK.because(cause.to_string())
}

impl Amqp10 {
    pub(super) fn coordinate(&mut self, channel: u16, Instruction { handle, delivery_id, discharge }: Instruction) {
        let (link, transactions) = ((channel, handle), &mut self.shared.transactions);
        let failure = match discharge {
            None if transactions.open.len() >= OPEN_MAX => {
                Condition::RESOURCE_LIMIT_EXCEEDED.because(format!("the connection has {OPEN_MAX} open transactions"))
            }
            None => {
                transactions.last_id += 1;
                let id = transactions.last_id;
                transactions.open.insert(id, Transaction { coordinator: link, ..Transaction::default() });
                return self.shared.put_disposition(channel, true, [delivery_id; 2], Some(Verdict::Declared(id)));
            }
            Some((id, fails)) => match self.discharge(link, delivery_id, id, fails) {
                Ok(()) => return,
                Err(failure) => failure,
            },
        };
        self.shared.put_disposition(channel, true, [delivery_id; 2], Some(Verdict::Rejected(&failure)));
    }

    fn discharge(&mut self, link: LinkId, delivery_id: u32, id: u64, fails: bool) -> Result<(), Failure> {
        let transaction = self.shared.transactions.open.remove(&id).ok_or_else(unknown)?;
        let Staged { records, settled: enlisted, .. } = transaction.staged;
        // The user's rights may have changed since the messages were sent.
        let rights = self.shared.publishing_rights.as_deref();
        let denial = rights.and_then(|rights| check_publishes(rights, &records).1.err());
        let unfinished = (transaction.unfinished > 0)
            .then(|| Condition::ILLEGAL_STATE.because("one of its messages has not come whole"));
        let oversized = check_size(records.len(), enlisted.len()).err();
        let cause = oversized.or(transaction.failure).or(unfinished).or(denial.map(Failure::from));
        let awaited = |enlisted| Awaited::Discharge { link, delivery_id, enlisted };
        if fails || cause.is_some() {
            self.roll_back(enlisted, transaction.acquired);
            cause.filter(|_| !fails).map_or(Ok(()), |cause| Err(rolled_back(&cause)))?;
            self.shared.requests.ask_barrier(awaited(Vec::new()));
        } else {
            for (tag, annotations) in enlisted.iter().filter_map(|it| Some((it.tag, it.annotations.clone()?))) {
                self.shared.requests.annotate(tag, annotations);
            }
            let settled = enlisted.iter().map(|delivery| (delivery.tag, delivery.outcome)).collect();
            self.shared.requests.ask(Request::Transaction { records, settled }, awaited(enlisted));
        }
        Ok(())
    }

    /// Answers a discharge. If the commit was declined, the channel has requeued the deliveries.
    pub(super) fn conclude(&mut self, channel: u16, delivery_id: u32, enlisted: Vec<Enlisted>, fault: Option<Fault>) {
        for (channel, number) in enlisted.into_iter().filter_map(|delivery| delivery.place) {
            if let Some(session) = self.sessions.get_mut(&channel) {
                session.conclude(number, fault.is_none(), &mut self.shared);
            }
        }
        // A queue may have been deleted since it was declared.
        fault.is_some().then(|| self.shared.declared.clear());
        let failure = fault.map(|fault| rolled_back(&fault.into()));
        let verdict = failure.as_ref().map_or(Verdict::Accepted, Verdict::Rejected);
        self.shared.put_disposition(channel, true, [delivery_id; 2], Some(verdict));
    }

    #[inline]
    pub(super) fn roll_back_abandoned(&mut self) {
        let Transactions { abandoned, unacquired, .. } = &mut self.shared.transactions;
        if !abandoned.is_empty() || !unacquired.is_empty() {
            let (enlisted, acquired) = (std::mem::take(abandoned), std::mem::take(unacquired));
            self.roll_back(enlisted, acquired);
        }
    }

    fn roll_back(&mut self, enlisted: Vec<Enlisted>, acquired: Vec<Enlisted>) {
        for Enlisted { place, tag, .. } in enlisted {
            let restore =
                |(channel, number)| self.sessions.get_mut(&channel).is_some_and(|session| session.restore(number));
            if !place.is_some_and(restore) {
                self.shared.requests.settle(tag, Outcome::Fail);
            }
        }
        for (channel, number) in acquired.into_iter().filter_map(|delivery| delivery.place) {
            self.sessions.get_mut(&channel).into_iter().for_each(|it| it.undo_acquisition(number, &mut self.shared));
        }
    }
}
