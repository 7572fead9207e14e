//! A batch in the proposer's hands, where it can be cut between its records.

use crate::runtime::{Guard, Permit};
use crate::shared::replica::{Batch, Order};
use bytes::Bytes;
use lockstep_protocol::log::{RecordKind, split_records};
use std::collections::VecDeque;

/// A batch of records. A channel's records have their `Sender` record ahead of them.
#[derive(Default)]
pub(super) struct Pending {
    pub order: Order,
    pub guards: Vec<Guard>,
    pub permits: Vec<Permit>,
    parts: VecDeque<Bytes>,
    bytes: usize,
}

impl From<Batch> for Pending {
    fn from(Batch { parts, guards, permits, order, .. }: Batch) -> Self {
        let bytes = parts.iter().map(Vec::len).sum();
        Self { order, guards, permits, parts: parts.into_iter().map(Bytes::from).collect(), bytes }
    }
}

impl Pending {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn in_order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    pub fn move_records_to(&mut self, out: &mut Vec<u8>) {
        std::mem::take(&mut self.parts).iter().for_each(|part| out.extend_from_slice(part));
        self.bytes = 0;
    }

    pub fn retain(&mut self, keep: impl Fn(&[u8]) -> bool) {
        let kept = self.parts.iter().flat_map(|part| split_records(part)).filter(|(record, _)| keep(record));
        let kept = Bytes::from(Vec::from_iter(kept.map(|(record, _)| record)).concat());
        (self.bytes, self.parts) = (kept.len(), [kept].into());
    }

    /// Keeps what fits in `bytes_max`, or one record that does not, up to the first that `may_go` refuses.
    ///
    /// Returns the rest, if there is any, with the guards.
    pub fn split_off(&mut self, bytes_max: usize, may_go: Option<fn(RecordKind) -> bool>) -> Option<Self> {
        if self.bytes <= bytes_max && may_go.is_none() {
            return None;
        }
        // A `Sender` record goes with the record after it, so a cut falls only behind some other record.
        let (mut sender, mut bytes, mut cut, mut sender_at_cut) = (None, 0, 0, None);
        let mut records = self.parts.iter().flat_map(|part| split_records(part).map(move |it| (part, it)));
        records.find(|&(part, (record, kind))| {
            bytes += record.len();
            if kind == RecordKind::Sender {
                (sender, sender_at_cut) = (Some((part, record)), None);
                return false;
            }
            let stays = cut > 0 && bytes > bytes_max || may_go.is_some_and(|may_go| !may_go(kind));
            if !stays {
                (cut, sender_at_cut) = (bytes, sender);
            }
            stays
        })?;
        drop(records);
        let sender = sender_at_cut.map(|(part, record)| part.slice_ref(record));
        let mut rest = Self { order: self.order.clone(), ..Self::default() };
        std::mem::swap(self, &mut rest);
        while self.bytes < cut
            && let Some(part) = rest.parts.front_mut()
        {
            let front = part.split_to(part.len().min(cut - self.bytes));
            rest.parts.pop_front_if(|part| part.is_empty());
            (self.bytes, rest.bytes) = (self.bytes + front.len(), rest.bytes - front.len());
            self.parts.push_back(front);
        }
        if let Some(sender) = sender {
            rest.bytes += sender.len();
            rest.parts.push_front(sender);
        }
        Some(rest)
    }
}
