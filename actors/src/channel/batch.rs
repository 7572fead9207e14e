//! Gathers a client's requests for one channel, so that a run of publishes or of acks costs one message to its actor.

use crate::shared::replica::weight_of_publishes;
use lockstep_protocol::channel::{Label, Request};

/// Roughly what a request takes in memory beside its arguments.
const REQUEST_BYTES: usize = 256;
/// The most that is reserved for publish records before their size is known.
pub(crate) const RESERVE_BYTES_MAX: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Gatherer {
    batch: Requests,
    /// The publish records that follow the batch's last request.
    records: Vec<u8>,
    pub publish_label: Label,
    /// Whether the client has used direct reply-to, so that its publishes have to be searched for replies.
    pub has_replies: bool,
    /// The size of the last run of publishes, as a guess at the next.
    last_run_bytes: usize,
}

/// Requests, with what they take of the client's own budget and of the one that publishers share.
#[derive(Debug, Default)]
pub(crate) struct Requests {
    pub list: Vec<(Request, Label)>,
    pub request_bytes: usize,
    pub publish_bytes: usize,
}

impl Requests {
    #[inline]
    pub fn push(&mut self, request: Request, label: Label) {
        if let Request::Publish { records, .. } = &request {
            self.publish_bytes += weight_of_publishes(records);
        }
        match (self.list.last_mut(), request) {
            // Most clients ack each delivery by itself and in order.
            (
                Some((Request::Settle { first, count, outcome }, last_label)),
                Request::Settle { first: next, count: more, outcome: same },
            ) if first.checked_add(*count) == Some(next) && (*outcome, *last_label) == (same, label) => *count += more,
            (_, request) => {
                self.request_bytes += REQUEST_BYTES;
                self.list.push((request, label));
            }
        }
    }
}

impl FromIterator<Request> for Requests {
    fn from_iter<I: IntoIterator<Item = Request>>(requests: I) -> Self {
        let mut batch = Self::default();
        for request in requests {
            batch.push(request, Label::default());
        }
        batch
    }
}

impl Gatherer {
    /// The buffer to which publish records are added.
    #[inline]
    pub fn records(&mut self) -> &mut Vec<u8> {
        if self.records.capacity() == 0 {
            self.records.reserve(self.last_run_bytes);
        }
        &mut self.records
    }

    pub fn push(&mut self, request: Request) {
        self.push_labelled(request, Label::default(), 0);
    }

    /// `bytes` is the size of the request's arguments.
    #[inline]
    pub fn push_labelled(&mut self, request: Request, label: Label, bytes: usize) {
        self.end_run(self.records.len());
        self.batch.request_bytes += bytes;
        self.batch.push(request, label);
    }

    pub fn is_empty(&self) -> bool {
        self.batch.list.is_empty() && self.records.is_empty()
    }

    pub fn take(&mut self) -> Option<Requests> {
        self.take_before(self.records.len())
    }

    /// Takes the batch, but leaves the records from `offset` on, which are a publish that has not all arrived.
    pub fn take_before(&mut self, offset: usize) -> Option<Requests> {
        self.end_run(offset);
        Some(std::mem::take(&mut self.batch)).filter(|batch| !batch.list.is_empty())
    }

    #[inline]
    fn end_run(&mut self, offset: usize) {
        if offset > 0 {
            self.last_run_bytes = RESERVE_BYTES_MAX.min(self.records.len());
            let mut records = std::mem::take(&mut self.records);
            if offset < records.len() {
                self.records().extend(records.drain(offset..));
            }
            self.batch.push(Request::Publish { records, has_replies: self.has_replies }, self.publish_label);
        }
    }
}
