//! Imports a backup's messages into a virtual host, in numbered batches of which each is applied once.

use super::Operator;
use super::contents::{BATCH_BYTES, stopped};
use crate::cluster::forward::{self, ForwardTarget, PeerSocket, target};
use crate::shared::context::Context;
use crate::shared::replica::{Batch, Replica};
use lockstep_protocol::limits::RECORD_BYTES_MAX;
use lockstep_protocol::log::{
    Command, Content, HostCommand, Record, Records, RewriteHead, StreamUpkeep, put_restore_batch, split_records,
};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::message::{Message, MessageRef, Properties};
use lockstep_protocol::peer::Operation;
use lockstep_protocol::{Cause, Epoch, Fault, GroupId};
use std::io;
use std::sync::Arc;

/// An import. All of it goes through one incarnation, so that what arrives has no gaps.
pub struct Import {
    context: Arc<Context>,
    target: ForwardTarget,
    restore: Epoch,
    /// How many batches an earlier try has brought, and how many this one has come to.
    applied: u64,
    count: u64,
}

impl Operator {
    /// Begins an import, or goes on with the one of this id. It has to be given the same records from the start.
    pub async fn import(&self, group: GroupId, restore: Epoch) -> Result<Import, Fault> {
        Import::begin(&self.0, target(&self.0, group, || Operation::Import(restore)).await, restore).await
    }

    /// Forgets how far the import of this id has come, so that the next one begins afresh.
    pub async fn forget_import(&self, group: GroupId, restore: Epoch) {
        let mut records = Vec::new();
        put_restore_batch(&mut records, restore, 0, &[]);
        forward::commit(&self.0, group, || Batch::of_records(records.clone())).await;
    }
}

pub(crate) async fn serve_import(
    context: &Arc<Context>,
    replica: Arc<Replica>,
    restore: Epoch,
    mut peer_socket: PeerSocket,
) -> io::Result<()> {
    let mut import =
        Import::begin(context, ForwardTarget::Here(replica), restore).await.map_err(|_| io::ErrorKind::Interrupted)?;
    peer_socket.send(&import.applied).await?;
    while let Some(records) = peer_socket.answer(context).await? {
        let result = import.put(records).await;
        peer_socket.send(&result).await?;
    }
    let result = import.finish().await;
    peer_socket.send(&result).await
}

impl Import {
    async fn begin(context: &Arc<Context>, mut target: ForwardTarget, restore: Epoch) -> Result<Self, Fault> {
        let applied = match &mut target {
            ForwardTarget::Here(replica) => {
                replica.commit(Batch::default()).await;
                let read = move |machine: &Machine| Some(machine.host()?.restored_batches(restore));
                replica.inspect_committed(read).await.flatten()
            }
            ForwardTarget::There(peer_socket) => peer_socket.answer(context).await.ok(),
        };
        Ok(Self { context: context.clone(), target, restore, applied: applied.ok_or_else(stopped)?, count: 0 })
    }

    pub fn is_resumed(&self) -> bool {
        self.applied > 0
    }

    /// Imports records from an export. It waits whenever publishers would.
    pub async fn put(&mut self, records: Vec<u8>) -> Result<(), Fault> {
        let replica = match &mut self.target {
            ForwardTarget::Here(replica) => replica,
            ForwardTarget::There(peer_socket) => return ask(&self.context, peer_socket, Some(records)).await,
        };
        check_exported(&records)?;
        for batch in batches(&records) {
            self.count += 1;
            if self.count > self.applied {
                self.context.alarms.cleared().await;
                replica.publish_budget.wait_for_room().await;
                let (permit, mut record) = (replica.publish_budget.take(batch.len()), Vec::new());
                put_restore_batch(&mut record, self.restore, self.count, batch);
                replica.submit(Batch::of_records(record).guarded(permit));
            }
        }
        replica.is_serving().then_some(()).ok_or_else(stopped)
    }

    /// Resolves once all of the import is committed.
    pub async fn finish(mut self) -> Result<(), Fault> {
        let replica = match &mut self.target {
            ForwardTarget::Here(replica) => replica,
            ForwardTarget::There(peer_socket) => return ask(&self.context, peer_socket, None).await,
        };
        let (restore, is_committed) = (self.restore, replica.commit(Batch::default()).await);
        let applied = replica.inspect(move |machine| Some(machine.host()?.restored_batches(restore))).await;
        match applied.flatten().filter(|_| is_committed).ok_or_else(stopped)? == self.count {
            true => Ok(()),
            false => Err(Cause::PreconditionFailed
                .because("one of its queues has been purged or deleted, or it is running twice")),
        }
    }
}

/// Cuts the records into batches, since each batch is applied in one step.
fn batches(mut records: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        for (record, _) in split_records(records) {
            if bytes > 0 && bytes + record.len() > BATCH_BYTES {
                break;
            }
            bytes += record.len();
        }
        records.split_off(..bytes).filter(|batch| !batch.is_empty())
    })
}

/// Checks that the records are such as an export has.
pub fn check_exported(records: &[u8]) -> Result<(), Fault> {
    let mut unchecked = Records::new(records);
    while let Some((record, bytes)) = unchecked.next_with_bytes() {
        match record? {
            _ if bytes.len() > RECORD_BYTES_MAX => {
                Err(Cause::PreconditionFailed.because(format!("it holds a record of over {RECORD_BYTES_MAX} bytes")))?
            }
            Record::Enqueue(enqueue) => drop(Properties::checked(enqueue.publish.message.properties)?),
            Record::Rewrite(rewrite) if rewrite.head.replaces.is_none() => check_items(&rewrite.head, bytes)?,
            Record::Command(Command::Host(HostCommand::Remember { .. })) => {}
            Record::Command(Command::Host(HostCommand::Stream(it))) if matches!(*it, StreamUpkeep::Restore { .. }) => {}
            _ => Err(Cause::PreconditionFailed.because("it holds something other than messages and their ids"))?,
        }
    }
    Ok(())
}

/// Checks a stream's messages in a backup, which readers will rely on.
fn check_items(head: &RewriteHead, record: &[u8]) -> Result<(), Fault> {
    let (chunk, mut messages, mut end) =
        (head.chunk(MessageRef { index: 0, offset: 0, len: 0 }), 0u64, head.offsets.start);
    let mut growth = 0u64;
    for item in chunk.items(record) {
        growth += u64::from(item.content.growth());
        if let Content::Stored(stored) = item.content {
            Properties::checked(Message::parse(stored)?.properties)?;
        }
        (messages, end) =
            (messages + u64::from(item.content.count()), if item.offset < end { u64::MAX } else { item.end() });
    }
    let is_sound = (messages, growth, end) == (head.messages.into(), head.growth.into(), head.offsets.end)
        && end <= i64::MAX as u64;
    is_sound
        .then_some(())
        .ok_or_else(|| Cause::PreconditionFailed.because("it holds a stream whose offsets do not add up"))
}

async fn ask(context: &Context, peer_socket: &mut PeerSocket, records: Option<Vec<u8>>) -> Result<(), Fault> {
    peer_socket.send(&records).await.map_err(|_| stopped())?;
    peer_socket.answer(context).await.map_err(|_| stopped())?
}
