//! The consumer actor, which works through a backlog whenever that means waiting for the client or for the disk.
//!
//! The backlog is shared with the handle, so it survives the actor. A delivery that waits for nothing is prepared by
//! the handle itself, which saves two wake-ups on the usual path.

use super::backlog::{Backlog, Stop};
use super::{Job, Outlet, Prepared};
use crate::runtime::{Address, Behaviour, Permit, spawn};
use crate::shared::mailboxes::ToChannel;
use lockstep_protocol::ConsumerId;
use parking_lot::Mutex;
use ractor::{ActorCell, ActorId};
use std::sync::Arc;

struct Consumer {
    outlet: Arc<Outlet>,
    backlog: Arc<Mutex<Backlog>>,
}

impl Behaviour for Consumer {
    type Message = ();

    async fn handle(&mut self, (): ()) {
        while self.backlog.lock().release_bodies() {
            self.outlet.output.wait_for_room().await;
            let load = {
                let mut backlog = self.backlog.lock();
                (backlog.prepare() == Stop::OnDisk).then(|| backlog.load())
            };
            self.outlet.channel.send(ToChannel::Resume);
            if let Some(load) = load {
                let loaded = load.await;
                self.backlog.lock().bodies.loaded = loaded;
            }
        }
    }
}

/// A channel's end of a consumer. The actor is started when it is first needed, and ends when this is dropped.
pub(crate) struct ConsumerHandle {
    outlet: Arc<Outlet>,
    backlog: Arc<Mutex<Backlog>>,
    actor: Option<Address<()>>,
}

impl ConsumerHandle {
    /// Makes a handle. Gets and feeds have no id, since the machine keeps no credit for them.
    pub fn new(outlet: &Arc<Outlet>, id: Option<ConsumerId>) -> Self {
        Self { outlet: outlet.clone(), backlog: Arc::new(Backlog::new(outlet.clone(), id).into()), actor: None }
    }

    pub fn add(&mut self, job: Job) {
        if self.backlog.lock().push(job) {
            self.start();
        }
    }

    /// Returns what is ready to go to the client, and whether more is to come.
    pub fn take_prepared(&self) -> (Vec<(Prepared, Permit)>, bool) {
        let mut backlog = self.backlog.lock();
        (std::mem::take(&mut backlog.prepared), backlog.has_jobs())
    }

    /// Drops the backlog, whose messages the machine has returned to their queues or is about to.
    pub fn take_back(&self) {
        self.backlog.lock().clear();
    }

    /// Goes on with the backlog if it is this consumer's actor that has died.
    pub fn recover_from(&mut self, dead: ActorId) {
        if self.actor.take_if(|actor| actor.get_id() == dead).is_some() && self.outlet.replica.is_serving() {
            self.start();
        }
    }

    fn start(&mut self) {
        let mut backlog = self.backlog.lock();
        backlog.prepare();
        if backlog.has_jobs() {
            let spawn = || {
                let consumer = Consumer { outlet: self.outlet.clone(), backlog: self.backlog.clone() };
                let actor = spawn(Some(&self.outlet.replica.supervisors.consumer), |_| consumer);
                self.outlet.channel.monitor(ActorCell::clone(&actor));
                actor
            };
            self.actor.get_or_insert_with(spawn).send(());
        }
    }
}

impl Drop for ConsumerHandle {
    fn drop(&mut self) {
        self.take_back();
        self.actor.iter().for_each(|actor| actor.stop(None));
    }
}
