//! Consumer actors, which renew a consumer's credit in the machine as its client takes the deliveries.

use crate::replica::{Batch, Order, Replica};
use crate::runtime::{Address, Behaviour, Guard, spawn};
use lockstep_protocol::limits::CONSUMER_CREDIT_BYTES;
use lockstep_protocol::log::HostCommand;
use lockstep_protocol::{ChannelId, ConsumerId};
use ractor::{ActorCell, ActorId};
use std::sync::Arc;

/// Each renewal is a command, so it is made for a good share of the credit at a time.
const RENEWAL_BYTES: u32 = CONSUMER_CREDIT_BYTES / 4;

struct Consumer {
    replica: Arc<Replica>,
    channel: ChannelId,
    id: ConsumerId,
}

impl Behaviour for Consumer {
    /// Bytes that the client has taken.
    type Message = u32;

    async fn handle(&mut self, bytes: u32) {
        let credit = HostCommand::Credit { channel: self.channel, consumer: self.id, bytes };
        self.replica.submit(Batch::of(credit).in_order(Order::Free));
    }
}

/// The channel's end of a consumer actor, which stops when this is dropped.
pub(crate) struct ConsumerHandle {
    address: Address<u32>,
    unrenewed: u32,
}

impl ConsumerHandle {
    /// Starts the actor, with `watcher` monitoring it.
    pub fn start(replica: &Arc<Replica>, watcher: &ActorCell, channel: ChannelId, id: ConsumerId) -> Self {
        let consumer = Consumer { replica: replica.clone(), channel, id };
        let address = spawn(Some(&replica.supervisors.consumer), |_| consumer);
        watcher.monitor(ActorCell::clone(&address));
        Self { address, unrenewed: 0 }
    }

    pub fn actor(&self) -> ActorId {
        self.address.get_id()
    }

    /// Makes up for whatever a dead predecessor had yet to renew. The machine caps it.
    pub fn renew_in_full(&self) {
        self.address.send(u32::MAX);
    }

    /// Counts deliveries. The guard, if there is one, is to be dropped when the client has taken them.
    pub fn spend(&mut self, bytes: u32) -> Option<Guard> {
        self.unrenewed = self.unrenewed.saturating_add(bytes);
        let is_due = self.unrenewed >= RENEWAL_BYTES;
        is_due.then(|| Box::new(Renewal(self.address.clone(), std::mem::take(&mut self.unrenewed))) as Guard)
    }
}

impl Drop for ConsumerHandle {
    fn drop(&mut self) {
        self.address.stop(None);
    }
}

struct Renewal(Address<u32>, u32);

impl Drop for Renewal {
    fn drop(&mut self) {
        self.0.send(self.1);
    }
}
