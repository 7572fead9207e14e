//! Fetches a snapshot from a peer: an agreed checkpoint, and then the messages that it needs.

use super::source::{PIECE_BYTES, PIN};
use crate::context::Context;
use crate::replica::{FetchAnswer, Replica, ToGroup};
use bytes::Bytes;
use lockstep_protocol::NodeId;
use lockstep_protocol::log::MessageRef;
use lockstep_protocol::peer::{CheckpointInfo, Fetch, Fetched, Head};
use lockstep_storage::{Snapshot, Store};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

/// It grows with each attempt, so that a piece that takes longer gets through in the end.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT_MAX: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(300);

/// How long a diverged replica waits for some peer to have the agreed state.
const VERDICT_PATIENCE: Duration = Duration::from_secs(20);

/// Messages are stored in parts of about this size.
const PART_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub(super) enum Need {
    /// The leader's log starts after `index`.
    CatchUp { leader: NodeId, index: u64 },
    /// This replica's state was wrong at `index`.
    Repair { index: u64, since: Instant },
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the peer stopped answering")]
    Peer,
    #[error("the peer no longer has it")]
    Unavailable,
    #[error(transparent)]
    Disk(#[from] lockstep_storage::Error),
}

struct Transfer {
    context: Arc<Context>,
    replica: Arc<Replica>,
    answers: UnboundedReceiver<FetchAnswer>,
    /// Messages up to this index are looked for on this node's own disk first.
    trusted_through: u64,
    patience: Duration,
}

/// Makes one attempt. While the need lasts, the keeper starts another.
pub(super) async fn run(
    context: Arc<Context>,
    replica: Arc<Replica>,
    need: Need,
    attempt: u32,
    answers: UnboundedReceiver<FetchAnswer>,
) {
    let seats = replica.status().seats;
    let (peers, at_least, trusted_through) = match need {
        Need::CatchUp { leader, index } => (vec![leader], index, replica.status().applied),
        Need::Repair { index, .. } => (seats.all().filter(|node| *node != context.id).collect(), index, 0),
    };
    let patience = ANSWER_TIMEOUT_MAX.min(ANSWER_TIMEOUT * attempt);
    let mut transfer =
        Transfer { context: context.clone(), replica: replica.clone(), answers, trusted_through, patience };
    // The voters that lack it: this one, and those that say so.
    let mut lacking = usize::from(seats.voters.contains(&context.id));
    for peer in peers {
        let described = transfer.ask(peer, Fetch::Describe { at_least }).await;
        let Ok((Fetched::Described { info, term }, _)) = described else {
            lacking += usize::from(seats.voters.contains(&peer) && matches!(described, Err(Failure::Unavailable)));
            continue;
        };
        let (group, name, index) = (replica.group, context.name_of(peer), info.position.index);
        tracing::info!("fetching a snapshot of group {group} at entry {index} from node {name}");
        match transfer.fetch(peer, info, term).await {
            Ok(snapshot) if matches!(need, Need::CatchUp { .. }) && replica.status().applied >= at_least => {
                let _ = transfer.on_disk(move |store| store.discard_snapshot(&snapshot)).await;
                return;
            }
            Ok(snapshot) => {
                tracing::info!("installing the snapshot of group {group}");
                replica.owner.send(ToGroup::Install(replica.incarnation, snapshot));
                // Until the group ends this incarnation, no other transfer must start.
                return std::future::pending().await;
            }
            Err(Failure::Disk(error @ lockstep_storage::Error::Unreadable { .. })) => {
                replica.fail(error);
                return std::future::pending().await;
            }
            Err(failure) => {
                tracing::warn!("cannot fetch the snapshot of group {group} from node {name}: {failure}");
                if let Failure::Disk(_) = failure {
                    // Trying again at once would keep the peer from ever collecting.
                    sleep(PIN + PIN / 2).await;
                }
            }
        }
    }
    // Those who had it may have died before they saved it. Waiting for them would leave a majority that does not serve.
    if let Need::Repair { index, since } = need
        && lacking >= seats.majority()
        && (seats.is_only(context.id) || since.elapsed() > VERDICT_PATIENCE)
    {
        replica.owner.send(ToGroup::VerdictLost(replica.incarnation, index));
    }
    sleep(RETRY_DELAY).await;
}

impl Transfer {
    async fn ask(&mut self, peer: NodeId, request: Fetch) -> Result<(Fetched, Vec<Bytes>), Failure> {
        let patience = if matches!(request, Fetch::Describe { .. }) { ANSWER_TIMEOUT } else { self.patience };
        let id = u64::from_be_bytes(self.context.platform.random());
        if !self.context.peers.send(peer, Head::Fetch { group: self.replica.group, id, request }) {
            return Err(Failure::Peer);
        }
        loop {
            match timeout(patience, self.answers.recv()).await {
                Ok(Some((answered, ..))) if answered != id => {}
                Ok(Some((_, Fetched::Unavailable, _))) => return Err(Failure::Unavailable),
                Ok(None) | Err(_) => return Err(Failure::Peer),
                Ok(Some((_, answer, blobs))) => return Ok((answer, blobs)),
            }
        }
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Store) -> lockstep_storage::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let store = self.replica.store.clone();
        Ok(self.context.platform.blocking(move || job(&store)).await?)
    }

    async fn fetch(&mut self, peer: NodeId, info: CheckpointInfo, term: u64) -> Result<Snapshot, Failure> {
        let mut snapshot = self.on_disk(move |store| store.begin_snapshot(info, term)).await?;
        let fetched = match self.fetch_checkpoint(peer, info, &snapshot).await {
            Ok(needed) => self.fetch_messages(peer, info, &needed, &mut snapshot).await,
            Err(failure) => Err(failure),
        };
        if let Err(failure) = fetched {
            self.on_disk(move |store| store.discard_snapshot(&snapshot)).await?;
            return Err(failure);
        }
        Ok(snapshot)
    }

    async fn fetch_checkpoint(
        &mut self,
        peer: NodeId,
        info: CheckpointInfo,
        snapshot: &Snapshot,
    ) -> Result<Vec<MessageRef>, Failure> {
        let mut offset = 0;
        while offset < info.len {
            let (_, mut blobs) = self.ask(peer, Fetch::Checkpoint { index: info.position.index, offset }).await?;
            let piece = blobs.pop().filter(|piece| !piece.is_empty()).ok_or(Failure::Peer)?;
            let (snapshot, len) = (snapshot.clone(), piece.len() as u64);
            self.on_disk(move |store| store.receive_checkpoint(&snapshot, offset, &piece)).await?;
            offset += len;
        }
        let snapshot = snapshot.clone();
        self.on_disk(move |store| store.needed_messages(&snapshot)).await
    }

    async fn fetch_messages(
        &mut self,
        peer: NodeId,
        info: CheckpointInfo,
        mut needed: &[MessageRef],
        snapshot: &mut Snapshot,
    ) -> Result<(), Failure> {
        let (piece_bytes, part_bytes) =
            (self.context.settings.scaled(PIECE_BYTES), self.context.settings.scaled(PART_BYTES));
        let bytes = needed.iter().map(|reference| u64::from(reference.cost())).sum();
        self.on_disk(move |store| store.make_room(bytes)).await?;
        let mut done = 0;
        while !needed.is_empty() {
            let (mut part, mut messages) = (take_entries(&mut needed, part_bytes), Vec::new());
            while !part.is_empty() {
                let references = take_entries(&mut part, piece_bytes);
                messages.extend(references.iter().copied().zip(self.messages(peer, references).await?));
                done += references.iter().map(|reference| u64::from(reference.cost())).sum::<u64>();
                self.replica.status.lock().fetched = Some((done, bytes));
            }
            let mut grown = snapshot.clone();
            *snapshot =
                self.on_disk(move |store| store.receive_messages(&mut grown, &messages).map(|()| grown)).await?;
            // Renews the pin, in case all of that part was found here.
            self.ask(peer, Fetch::Describe { at_least: info.position.index }).await?;
        }
        Ok(())
    }

    async fn messages(&mut self, peer: NodeId, references: &[MessageRef]) -> Result<Vec<Bytes>, Failure> {
        if references.iter().all(|reference| reference.index <= self.trusted_through) {
            let wanted = references.to_vec();
            if let Ok(Some(messages)) = self.on_disk(move |store| store.messages(&wanted)).await {
                return Ok(messages);
            }
        }
        let (_, messages) = self.ask(peer, Fetch::Messages(references.to_vec())).await?;
        let is_as_asked = messages.iter().map(Bytes::len).eq(references.iter().map(|reference| reference.len as usize));
        if is_as_asked { Ok(messages) } else { Err(Failure::Peer) }
    }
}

/// Takes the references of whole entries off the front: those of one, and more while they fit in `bytes_max`.
fn take_entries<'a>(references: &mut &'a [MessageRef], bytes_max: usize) -> &'a [MessageRef] {
    let (mut count, mut bytes) = (0, 0);
    for entry in references.chunk_by(|left, right| left.index == right.index) {
        bytes += entry.iter().map(|reference| reference.len as usize + size_of::<(MessageRef, Bytes)>()).sum::<usize>();
        if count > 0 && bytes > bytes_max {
            break;
        }
        count += entry.len();
    }
    references.split_off(..count).unwrap_or_default()
}
