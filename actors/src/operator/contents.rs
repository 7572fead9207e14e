//! Taking a copy of a virtual host's messages while it runs, and putting them into another.

use super::Operator;
use crate::context::Context;
use crate::replication::{Batch, Replica};
use crate::runtime::Permit;
use lockstep_protocol::amqp091::Properties;
use lockstep_protocol::log::{Record, Records, put_enqueue};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::{Code, Fault, GroupId};
use std::sync::Arc;

const BATCH_BYTES: usize = 256 << 10;

/// A virtual host at one moment. Nothing of it is collected while this lives.
pub struct Export {
    pub state: Machine,
    replica: Arc<Replica>,
    _pin: Permit,
}

/// All goes through one incarnation, so that what arrives has neither gaps nor repeats.
pub struct Import {
    context: Arc<Context>,
    replica: Arc<Replica>,
}

impl Operator {
    pub async fn export(&self, group: GroupId) -> Option<Export> {
        let replica = self.0.serving_replica(group).await;
        // A collection that is already under way spares all that is live after its checkpoint.
        let pin = replica.pins.take(1);
        Some(Export { state: replica.inspect(Machine::clone).await?, replica, _pin: pin })
    }

    pub async fn import(&self, group: GroupId) -> Import {
        Import { context: self.0.clone(), replica: self.0.serving_replica(group).await }
    }
}

impl Export {
    /// Gives `take` each batch of records with how many places in queues it fills. It waits for the disk.
    pub fn read(&self, mut take: impl FnMut(Vec<u8>, u64) -> Result<(), String>) -> Result<(), String> {
        let mut contents = self.state.host().into_iter().flat_map(|host| host.contents(self.state.time())).peekable();
        let (mut records, mut count, mut entry) = (Vec::new(), 0, (0, None));
        while let Some((message, first)) = contents.next() {
            if entry.0 != message.index {
                // Past the cache, which belongs to the consumers.
                let bodies = self.replica.store.bodies(message.index).map_err(|error| error.to_string())?;
                entry = (message.index, bodies);
            }
            let stored =
                entry.1.as_ref().and_then(|bodies| bodies.get(message)).ok_or("a message is no longer there")?;
            let others = std::iter::from_fn(|| contents.next_if(|(next, _)| *next == message).map(|(_, it)| it));
            put_enqueue(&mut records, std::iter::once(first).chain(others).inspect(|_| count += 1), &stored);
            if records.len() >= BATCH_BYTES || contents.peek().is_none() {
                take(std::mem::take(&mut records), std::mem::take(&mut count))?;
            }
        }
        Ok(())
    }
}

impl Import {
    /// Takes a batch that an export gave. It waits while publishers would.
    pub async fn put(&self, records: Vec<u8>) -> Result<(), Fault> {
        for record in Records::new(&records) {
            let Record::Enqueue(enqueue) = record? else {
                return Err(Code::PreconditionFailed.because("it holds something other than messages"));
            };
            Properties::checked(enqueue.publish.message.properties)?;
        }
        self.context.alarms.cleared().await;
        self.replica.publish_budget.wait_for_room().await;
        let permit = self.replica.publish_budget.take(records.len());
        self.replica.submit(Batch::of_records(records).guarded(permit));
        self.check()
    }

    /// Resolves once all of it is safe.
    pub async fn finish(self) -> Result<(), Fault> {
        self.replica.caught_up().await;
        self.check()
    }

    fn check(&self) -> Result<(), Fault> {
        match self.replica.is_serving() {
            true => Ok(()),
            false => Err(Code::ConnectionForced.because("this node's replica of the virtual host has stopped")),
        }
    }
}
