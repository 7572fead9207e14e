//! Pending handshakes: sockets whose owners have yet to say who they are.
//!
//! When a port is full, a new socket evicts the one that has been pending longest. So sockets that stall keep nobody
//! out, as they would if new ones were refused or left waiting.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

/// How long a socket is safe from eviction, so that many honest clients at once do not push each other out.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct PendingHandshakes(Arc<Shared>);

#[derive(Default)]
struct Shared {
    pending: Mutex<BTreeMap<u64, Pending>>,
    has_entered: Notify,
    has_left: Notify,
}

struct Pending {
    since: Instant,
    eviction: watch::Sender<bool>,
}

/// A socket can be evicted while this lives. It is dropped by whoever learns who the socket's owner is.
pub struct Evictable(PendingSocket, u64);

/// Lets a socket become pending again, for as long as it keeps the server waiting.
#[derive(Clone)]
pub struct PendingSocket {
    handshakes: PendingHandshakes,
    eviction: watch::Sender<bool>,
}

pub struct Eviction(watch::Receiver<bool>);

impl PendingHandshakes {
    pub(crate) fn count(&self) -> usize {
        self.0.pending.lock().len()
    }

    pub fn enter(&self) -> (Evictable, Eviction) {
        let (eviction, is_evicted) = watch::channel(false);
        (PendingSocket { handshakes: self.clone(), eviction }.enter(), Eviction(is_evicted))
    }

    /// Evicts sockets until `is_full` no longer holds, or none is left.
    pub async fn make_room(&self, is_full: impl Fn() -> bool) {
        loop {
            let has_left = self.0.has_left.notified();
            if !is_full() {
                return;
            }
            let oldest = self.0.pending.lock().values().next().map(|it| (it.since, it.eviction.clone()));
            let Some((since, eviction)) = oldest else { return };
            if timeout_at(since + GRACE, has_left).await.is_err() && is_full() && self.evict(&eviction) {
                eviction.closed().await;
            }
        }
    }

    /// Evicts sockets, whenever they come, for as long as `is_full` holds. It never resolves.
    pub async fn keep_making_room(&self, is_full: impl Fn() -> bool) -> std::convert::Infallible {
        loop {
            let has_entered = self.0.has_entered.notified();
            self.make_room(&is_full).await;
            has_entered.await;
        }
    }

    fn evict(&self, eviction: &watch::Sender<bool>) -> bool {
        let pending = self.0.pending.lock();
        let is_still_there = pending.values().next().is_some_and(|it| it.eviction.same_channel(eviction));
        is_still_there && eviction.send(true).is_ok()
    }
}

impl PendingSocket {
    pub fn enter(&self) -> Evictable {
        let mut pending = self.handshakes.0.pending.lock();
        let number = pending.last_key_value().map_or(0, |(last, _)| last + 1);
        pending.insert(number, Pending { since: Instant::now(), eviction: self.eviction.clone() });
        self.handshakes.0.has_entered.notify_waiters();
        Evictable(self.clone(), number)
    }
}

impl Evictable {
    pub fn socket(&self) -> PendingSocket {
        self.0.clone()
    }
}

impl Eviction {
    /// Runs `serving`, which owns the socket and its [`Evictable`], to its end or until the socket is evicted.
    pub fn with(mut self, serving: impl Future<Output = ()>) -> impl Future<Output = ()> {
        // Unboxed, the future would take its room twice.
        let serving = Box::pin(serving);
        async move {
            tokio::select! {
                biased;
                // The eviction comes first, so that an evicted socket begins nothing more.
                Ok(()) = self.0.changed() => {}
                () = serving => {}
            }
        }
    }
}

impl Drop for Evictable {
    fn drop(&mut self) {
        let Self(PendingSocket { handshakes: PendingHandshakes(shared), .. }, number) = self;
        shared.pending.lock().remove(number);
        shared.has_left.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::future::pending;

    #[tokio::test(start_paused = true)]
    async fn only_the_oldest_goes_and_only_after_its_grace() {
        let (handshakes, began) = (PendingHandshakes::default(), Instant::now());
        let enter = |is_known: bool| {
            let (evictable, eviction) = handshakes.enter();
            let kept = (!is_known).then_some(evictable);
            tokio::spawn(eviction.with(async {
                let _kept = kept;
                pending().await
            }))
        };
        let sockets = [true, false, false].map(enter);
        handshakes.make_room(|| handshakes.count() >= 2).await;
        assert_eq!((sockets.each_ref().map(|it| it.is_finished()), began.elapsed()), ([false, true, false], GRACE));
        handshakes.make_room(|| true).await;
        assert_eq!(sockets.each_ref().map(|it| it.is_finished()), [false, true, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_goes_if_room_has_come_during_the_grace() {
        let (handshakes, began) = (PendingHandshakes::default(), Instant::now());
        let (evictable, eviction) = handshakes.enter();
        let socket = tokio::spawn(eviction.with(async {
            let _kept = evictable;
            pending().await
        }));
        handshakes.make_room(|| began.elapsed() < GRACE / 2).await;
        assert_eq!((handshakes.count(), socket.is_finished()), (1, false));
    }
}
