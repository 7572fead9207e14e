//! The log writer. All that gathers during one sync shares the next, and syncs are reported in the order of the log.

use crate::runtime::{Address, Behaviour, spawn};
use crate::shared::context::Context;
use crate::shared::replica::{Replica, ToRaft};
use lockstep_storage::Append;
use parking_lot::Mutex;
use ractor::ActorCell;
use std::sync::Arc;

/// What waits for the next sync, with the number of the last write in it.
type Gathered = Arc<Mutex<Option<(u64, Append)>>>;

#[derive(Clone)]
pub(super) struct WriterHandle {
    gathered: Gathered,
    pub address: Address<()>,
}

struct Writer {
    context: Arc<Context>,
    replica: Arc<Replica>,
    gathered: Gathered,
    has_failed: bool,
}

pub(super) fn start(parent: &ActorCell, context: Arc<Context>, replica: Arc<Replica>) -> WriterHandle {
    let gathered = Gathered::default();
    let writer = Writer { context, replica, gathered: gathered.clone(), has_failed: false };
    WriterHandle { gathered, address: spawn(Some(parent), |_| writer) }
}

impl WriterHandle {
    pub fn write(&self, number: u64, append: Append) {
        match &mut *self.gathered.lock() {
            Some((last_number, earlier)) => {
                *last_number = number;
                earlier.absorb(append);
            }
            nothing => {
                *nothing = Some((number, append));
                self.address.send(());
            }
        }
    }
}

impl Behaviour for Writer {
    type Message = ();

    async fn handle(&mut self, (): ()) {
        // A later write that succeeded would pass for proof of the one that failed.
        if self.has_failed {
            return;
        }
        let (gathered, store) = (self.gathered.clone(), self.replica.store.clone());
        let write = move || {
            let (number, append) = gathered.lock().take().expect("each message stands for one gathering");
            store.append(&append).map(|()| number)
        };
        let began = tokio::time::Instant::now();
        let written = self.context.platform.blocking(write).await;
        if self.context.data_dir.take_news_of_shortage() {
            self.context.alarms.check_now.notify_one();
        }
        match written.inspect(|_| self.context.meters.syncs.record(began.elapsed())) {
            Ok(number) => self.replica.actors().raft.send(ToRaft::Synced(number)),
            Err(error) => {
                self.has_failed = true;
                self.replica.fail(error);
            }
        }
    }
}
