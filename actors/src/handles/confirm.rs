//! The outcomes of publishes.

use crate::shared::content::Error;
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

/// How many publishes share one record of outcomes, which is freed when the last of their confirms is dropped.
const PUBLISHES_PER_RECORD: u32 = 1024;

/// A future that resolves once a published message is synced to disk on a majority of the nodes.
///
/// Confirms resolve in the order of their publishes. Dropping one changes nothing about its message.
#[derive(Debug)]
pub struct Confirm {
    outcomes: Arc<Mutex<Outcomes>>,
    place: u32,
}

#[derive(Debug, Default)]
struct Outcomes {
    decided: u32,
    errors: BTreeMap<u32, Error>,
    wakers: BTreeMap<u32, Waker>,
}

/// A channel's publishes that have no outcome yet.
#[derive(Default)]
pub(super) struct Unconfirmed {
    records: VecDeque<Arc<Mutex<Outcomes>>>,
    published: u64,
    decided: u64,
}

impl Unconfirmed {
    pub fn push(&mut self) -> Confirm {
        let place = (self.published % u64::from(PUBLISHES_PER_RECORD)) as u32;
        if place == 0 {
            self.records.push_back(Arc::default());
        }
        self.published += 1;
        Confirm { outcomes: self.records.back().expect("it stays until it is full").clone(), place }
    }

    /// Fails the next publish with this error, whatever outcome then follows for it.
    pub fn fail_next(&mut self, error: Error) {
        if let Some(mut outcomes) = self.records.front().map(|record| record.lock()) {
            let next = outcomes.decided;
            outcomes.errors.insert(next, error);
        }
    }

    /// Resolves the next `count` publishes, with the error if there is one.
    pub fn decide(&mut self, count: u64, error: Option<&Error>) {
        let last = self.published.min(self.decided.saturating_add(count));
        while self.decided < last {
            let record = self.records[0].clone();
            let outcomes = &mut *record.lock();
            let count = u64::from(PUBLISHES_PER_RECORD - outcomes.decided).min(last - self.decided);
            let end = outcomes.decided + count as u32;
            if let Some(error) = error {
                (outcomes.decided..end)
                    .for_each(|place| _ = outcomes.errors.entry(place).or_insert_with(|| error.clone()));
            }
            outcomes.wakers.extract_if(..end, |_, _| true).for_each(|(_, waker)| waker.wake());
            (outcomes.decided, self.decided) = (end, self.decided + count);
            if end == PUBLISHES_PER_RECORD {
                self.records.pop_front();
            }
        }
    }
}

impl Future for Confirm {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let mut outcomes = self.outcomes.lock();
        if self.place < outcomes.decided {
            return Poll::Ready(outcomes.errors.get(&self.place).cloned().map_or(Ok(()), Err));
        }
        outcomes.wakers.insert(self.place, context.waker().clone());
        Poll::Pending
    }
}
