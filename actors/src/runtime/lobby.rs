//! Sockets whose owners have yet to say who they are.
//!
//! When a port is full, a newcomer takes the place of the stranger who has been there longest. So sockets that stall keep
//! nobody out, as they would if newcomers were refused or left waiting.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

/// A crowd of honest clients must not push each other out.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Lobby(Arc<Shared>);

#[derive(Default)]
struct Shared {
    strangers: Mutex<BTreeMap<u64, Stranger>>,
    has_entered: Notify,
    has_left: Notify,
}

struct Stranger {
    since: Instant,
    dismissal: watch::Sender<bool>,
}

/// Dropped by whoever learns who the stranger is. After that it cannot be turned out.
pub struct Ticket(Pass, u64);

/// Lets a socket become a stranger again, for as long as it keeps the server waiting.
#[derive(Clone)]
pub struct Pass {
    lobby: Lobby,
    dismissal: watch::Sender<bool>,
}

pub struct Stay(watch::Receiver<bool>);

impl Lobby {
    pub(crate) fn count(&self) -> usize {
        self.0.strangers.lock().len()
    }

    pub fn enter(&self) -> (Ticket, Stay) {
        let (dismissal, is_dismissed) = watch::channel(false);
        (Pass { lobby: self.clone(), dismissal }.enter(), Stay(is_dismissed))
    }

    /// Resolves when `is_full` no longer holds, or no stranger is left to be turned out.
    pub async fn make_room(&self, is_full: impl Fn() -> bool) {
        loop {
            let has_left = self.0.has_left.notified();
            if !is_full() {
                return;
            }
            let oldest = self.0.strangers.lock().values().next().map(|it| (it.since, it.dismissal.clone()));
            let Some((since, dismissal)) = oldest else { return };
            if timeout_at(since + GRACE, has_left).await.is_err() && is_full() && self.dismiss(&dismissal) {
                dismissal.closed().await;
            }
        }
    }

    /// Turns strangers out, whenever they come, for as long as `is_full` holds. It never resolves.
    pub async fn keep_making_room(&self, is_full: impl Fn() -> bool) -> std::convert::Infallible {
        loop {
            let has_entered = self.0.has_entered.notified();
            self.make_room(&is_full).await;
            has_entered.await;
        }
    }

    fn dismiss(&self, dismissal: &watch::Sender<bool>) -> bool {
        let strangers = self.0.strangers.lock();
        let is_still_there = strangers.values().next().is_some_and(|it| it.dismissal.same_channel(dismissal));
        is_still_there && dismissal.send(true).is_ok()
    }
}

impl Pass {
    pub fn enter(&self) -> Ticket {
        let mut strangers = self.lobby.0.strangers.lock();
        let number = strangers.last_key_value().map_or(0, |(last, _)| last + 1);
        strangers.insert(number, Stranger { since: Instant::now(), dismissal: self.dismissal.clone() });
        self.lobby.0.has_entered.notify_waiters();
        Ticket(self.clone(), number)
    }
}

impl Ticket {
    pub fn pass(&self) -> Pass {
        self.0.clone()
    }
}

impl Stay {
    /// Runs `serving`, which has the socket and the ticket, to its end or until the stranger is turned out.
    pub fn with(mut self, serving: impl Future<Output = ()>) -> impl Future<Output = ()> {
        // Unboxed, it would take its room twice.
        let serving = Box::pin(serving);
        async move {
            tokio::select! {
                biased;
                // First, so that a stranger who has been turned out begins nothing more.
                Ok(()) = self.0.changed() => {}
                () = serving => {}
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Self(Pass { lobby: Lobby(shared), .. }, number) = self;
        shared.strangers.lock().remove(number);
        shared.has_left.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::future::pending;

    #[tokio::test(start_paused = true)]
    async fn only_the_oldest_stranger_goes_and_only_after_its_grace() {
        let (lobby, began) = (Lobby::default(), Instant::now());
        let enter = |is_known: bool| {
            let (ticket, stay) = lobby.enter();
            let kept = (!is_known).then_some(ticket);
            tokio::spawn(stay.with(async {
                let _kept = kept;
                pending().await
            }))
        };
        let guests = [true, false, false].map(enter);
        lobby.make_room(|| lobby.count() >= 2).await;
        assert_eq!((guests.each_ref().map(|it| it.is_finished()), began.elapsed()), ([false, true, false], GRACE));
        lobby.make_room(|| true).await;
        assert_eq!(guests.each_ref().map(|it| it.is_finished()), [false, true, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn nobody_goes_if_room_has_come_during_the_grace() {
        let (lobby, began) = (Lobby::default(), Instant::now());
        let (ticket, stay) = lobby.enter();
        let guest = tokio::spawn(stay.with(async {
            let _kept = ticket;
            pending().await
        }));
        lobby.make_room(|| began.elapsed() < GRACE / 2).await;
        assert_eq!((lobby.count(), guest.is_finished()), (1, false));
    }
}
