//! How far a named reader's messages have been acked, which is the offset that its stream stores for it.

use lockstep_protocol::log::{Advance, Outcome, StreamState};
use lockstep_protocol::{Name, QueueId};
use std::collections::BTreeSet;

pub(super) struct Progress {
    stream: QueueId,
    name: Name,
    /// What the stream has stored, once all that has been submitted is applied.
    stored: Option<u64>,
    unsettled: BTreeSet<u64>,
    last_acked: Option<u64>,
    /// The first message that was given back. It comes again only if the stored offset stays before it.
    first_returned: Option<u64>,
}

fn is_final(outcome: Outcome) -> bool {
    matches!(outcome, Outcome::Ack | Outcome::Discard)
}

impl Progress {
    pub fn new(name: Name, stream: &StreamState) -> Self {
        let (unsettled, last_acked, first_returned) = Default::default();
        Self { stream: stream.id, name, stored: stream.stored_offset, unsettled, last_acked, first_returned }
    }

    pub fn deliver(&mut self, offset: u64) {
        self.unsettled.insert(offset);
    }

    pub fn settle(&mut self, offset: u64, outcome: Outcome) {
        self.unsettled.remove(&offset);
        match is_final(outcome) {
            true => self.last_acked = self.last_acked.max(Some(offset)),
            false => self.first_returned = Some(offset.min(self.first_returned.unwrap_or(offset))),
        }
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Whether this settlement is an ack that the stored offset cannot cover yet.
    pub fn is_ahead(&self, offset: u64, outcome: Outcome) -> bool {
        is_final(outcome) && Some(offset) > self.acked_through()
    }

    fn acked_through(&self) -> Option<u64> {
        let first_open = self.unsettled.first().copied().into_iter().chain(self.first_returned).min();
        first_open.map_or(self.last_acked, |open| self.last_acked.min(open.checked_sub(1)))
    }

    pub fn advance(&mut self) -> Option<Advance> {
        let offset = self.acked_through().filter(|offset| Some(*offset) > self.stored)?;
        Some(Advance { stream: self.stream, name: self.name.clone(), after: self.stored.replace(offset), offset })
    }
}
