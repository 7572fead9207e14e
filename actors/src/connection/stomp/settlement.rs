//! ACK and NACK, and the transactions that gather them with sends.

use super::Stomp;
use crate::channel::{Staged, check_transaction_size};
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::Outcome;
use lockstep_protocol::wire::stomp::Frame;
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::BTreeMap;

const TRANSACTIONS_MAX: usize = 1024;

/// The limit on the ACKs and NACKs in a connection's open transactions.
const STAGED_MAX: usize = 1_000_000;

/// A subscription's number, and a delivery's tag.
pub(super) type MessageId = (u64, u64);

/// A transaction's publish records, and its settlements by tag.
type Committed = (Vec<u8>, Vec<(u64, Outcome)>);

#[derive(Default)]
pub(super) struct Settlement {
    /// Each delivery with whether settling it also settles its subscription's earlier ones. It outlasts an UNSUBSCRIBE.
    pub unacked: BTreeMap<MessageId, bool>,
    transactions: BTreeMap<Name, Staged<(MessageId, Outcome)>>,
    staged_count: usize,
}

fn unknown(name: &[u8]) -> Fault {
    Cause::PreconditionFailed.because(format!("there is no transaction '{}'", Name::from(name)))
}

impl Settlement {
    pub fn open(&mut self, frame: &Frame) -> Result<&mut Staged<(MessageId, Outcome)>, Fault> {
        let name = frame.require("transaction")?;
        self.transactions.get_mut(name).ok_or_else(|| unknown(name))
    }

    pub fn end(&mut self, frame: &Frame) -> Result<Staged<(MessageId, Outcome)>, Fault> {
        let name = frame.require("transaction")?;
        let staged = self.transactions.remove(name).ok_or_else(|| unknown(name))?;
        self.staged_count -= staged.settled.len();
        Ok(staged)
    }

    pub fn commit(&mut self, frame: &Frame) -> Result<Committed, Fault> {
        let (Staged { records, settled, .. }, mut by_tag) = (self.end(frame)?, Vec::new());
        check_transaction_size(records.len())?;
        for (id, outcome) in settled {
            by_tag.extend(self.take(id).map(|tag| (tag, outcome)));
        }
        Ok((records, by_tag))
    }

    /// Takes the tags that settling this message settles. One that has been settled already has none.
    fn take(&mut self, id @ (subscription, _): MessageId) -> impl Iterator<Item = u64> {
        let first = if self.unacked.get(&id) == Some(&true) { (subscription, 0) } else { id };
        self.unacked.extract_if(first..=id, |_, _| true).map(|((_, tag), _)| tag)
    }
}

impl Stomp {
    pub(super) fn message_id(&self, (subscription, tag): MessageId) -> String {
        format!("{}.{subscription}.{tag}", self.session)
    }

    pub(super) fn settle(&mut self, frame: &Frame) -> Result<(), Fault> {
        // Clients do not all use the header that their version has.
        let names = if self.minor == 2 { ["id", "message-id"] } else { ["message-id", "id"] };
        let text = Name::from(frame.require(names[0]).or_else(|fault| frame.get(names[1]).ok_or(fault))?).to_text();
        let numbers = text.strip_prefix(&format!("{}.", self.session)).and_then(|rest| rest.split_once('.'));
        let id = numbers.and_then(|(subscription, tag)| subscription.parse().ok().zip(tag.parse().ok()));
        let id =
            id.ok_or_else(|| Cause::PreconditionFailed.because(format!("this connection had no message '{text}'")))?;
        let outcome = match frame.command {
            b"ACK" => Outcome::Ack,
            _ if frame.flag("requeue")? == Some(false) => Outcome::Discard,
            _ => Outcome::Requeue,
        };
        if frame.get("transaction").is_none() {
            self.settlement.take(id).for_each(|tag| self.requests.push(Request::settle(tag, outcome)));
        } else if self.settlement.staged_count == STAGED_MAX {
            return Err(Cause::PreconditionFailed.because(format!("open transactions hold at most {STAGED_MAX} acks")));
        } else {
            self.settlement.open(frame)?.settled.push((id, outcome));
            self.settlement.staged_count += 1;
        }
        Ok(())
    }

    pub(super) fn begin(&mut self, frame: &Frame) -> Result<(), Fault> {
        let name = Name::from(frame.short("transaction").and(frame.require("transaction"))?);
        let all = &mut self.settlement.transactions;
        if all.contains_key(&name) {
            return Err(Cause::PreconditionFailed.because(format!("transaction '{name}' has begun already")));
        } else if all.len() == TRANSACTIONS_MAX {
            return Err(Cause::PreconditionFailed.because(format!("{TRANSACTIONS_MAX} transactions are open")));
        }
        all.insert(name, Staged::default());
        Ok(())
    }
}
