//! Bounds on the bytes in mailboxes, which ractor leaves unbounded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tokio::sync::Notify;

/// A budget of bytes. Taking never fails, so nothing is too large to pass. Producers wait for room before they go on.
#[derive(Clone, Debug)]
pub(crate) struct Budget(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
}

/// Bytes taken from a budget, which are freed when this is dropped.
#[derive(Debug)]
pub(crate) struct Permit {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared { limit, used: AtomicUsize::new(0), freed: Notify::new() }))
    }

    pub fn used(&self) -> usize {
        self.0.used.load(SeqCst)
    }

    pub fn room(&self) -> usize {
        self.0.limit.saturating_sub(self.used())
    }

    pub fn has_room(&self) -> bool {
        self.room() > 0
    }

    /// Like `has_room`, but small amounts may overdraw the budget, so that a heavy user keeps no light one waiting.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.has_room() || bytes <= self.0.limit / 128 && self.used() / 2 < self.0.limit
    }

    pub async fn wait_for_room(&self) {
        loop {
            let freed = self.0.freed.notified();
            if self.has_room() {
                return;
            }
            freed.await;
        }
    }

    pub fn take(&self, bytes: usize) -> Permit {
        let mut permit = Permit { budget: self.clone(), bytes: 0 };
        permit.grow(bytes);
        permit
    }
}

impl Permit {
    pub fn budget(&self) -> Budget {
        self.budget.clone()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes over the bytes of another permit of the same budget.
    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    pub fn grow(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.budget.0.used.fetch_add(bytes, SeqCst);
    }

    pub fn resize(&mut self, bytes: usize) {
        if bytes > self.bytes { self.grow(bytes - self.bytes) } else { self.shrink(self.bytes - bytes) }
    }

    fn shrink(&mut self, bytes: usize) {
        self.bytes -= bytes;
        let shared = &self.budget.0;
        let before = shared.used.fetch_sub(bytes, SeqCst);
        if before >= shared.limit && before - bytes < shared.limit {
            shared.freed.notify_waiters();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}
