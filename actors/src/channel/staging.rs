//! What a client has begun and not finished: its open transactions, and messages whose bodies are still arriving.

use crate::runtime::{Budget, Permit};
use lockstep_protocol::limits::TRANSACTION_BYTES_MAX;
use lockstep_protocol::{Cause, Fault};

/// A connection's limit on unfinished data. Waiting would free none of it, so past the limit a request fails.
const UNFINISHED_BYTES_MAX: usize = 512 << 20;

/// One connection's budget for what is unfinished.
#[derive(Clone)]
pub(crate) struct Unfinished(Budget);

/// A transaction's publish records and settlements, until it is committed as one record of the log.
#[derive(Debug)]
pub(crate) struct Staged<S> {
    pub records: Vec<u8>,
    pub settled: Vec<S>,
    pub permit: Option<Permit>,
}

impl Default for Unfinished {
    fn default() -> Self {
        Self(Budget::new(UNFINISHED_BYTES_MAX))
    }
}

impl Unfinished {
    /// Charges `bytes` more to the permit, which frees them when it is dropped.
    pub fn hold(&self, permit: &mut Option<Permit>, bytes: usize) -> Result<(), Fault> {
        if self.0.room() < bytes {
            return Err(Cause::PreconditionFailed.because(format!(
                "the connection's open transactions and unfinished messages exceed {UNFINISHED_BYTES_MAX} bytes"
            )));
        }
        permit.get_or_insert_with(|| self.0.take(0)).grow(bytes);
        Ok(())
    }
}

impl<S> Default for Staged<S> {
    fn default() -> Self {
        Self { records: Vec::new(), settled: Vec::new(), permit: None }
    }
}

impl<S> Staged<S> {
    /// Has `write` add publish records. If that fails or passes a limit, the transaction stays as it was.
    pub fn publish<E: From<Fault>>(
        &mut self,
        budget: Option<&Unfinished>,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        let before = self.records.len();
        let staged = write(&mut self.records).and_then(|()| {
            check_transaction_size(self.records.len())?;
            Ok(budget.map_or(Ok(()), |budget| budget.hold(&mut self.permit, self.records.len() - before))?)
        });
        staged.inspect_err(|_| self.records.truncate(before))
    }

    pub fn drop_publishes(&mut self) {
        (self.records, self.permit) = Default::default();
    }
}

pub(crate) fn check_transaction_size(bytes: usize) -> Result<(), Fault> {
    let cause = || format!("the transaction is larger than the limit of {TRANSACTION_BYTES_MAX} bytes");
    if bytes > TRANSACTION_BYTES_MAX { Err(Cause::PreconditionFailed.because(cause())) } else { Ok(()) }
}
