//! Fetches a snapshot from a peer: an agreed checkpoint, and then the messages that it needs.

use super::pipeline::{Failure, Pipeline};
use super::snapshot_sender::{PIECE_BYTES, PIN};
use crate::shared::context::Context;
use crate::shared::replica::{Replica, ToGroup};
use bytes::Bytes;
use lockstep_protocol::NodeId;
use lockstep_protocol::message::MessageRef;
use lockstep_protocol::peer::{CheckpointInfo, Fetch, Fetched};
use lockstep_storage::{Candidate, Snapshot, Store};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const RETRY_DELAY: Duration = Duration::from_millis(300);

/// How long a diverged replica waits for some peer to have the agreed state.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(20);

/// Messages are stored in parts of about this size.
const PART_BYTES: usize = 16 << 20;

/// A transfer that can wait rests for this many times as long as it has worked, to leave the peer to its clients.
const REST_RATIO: u32 = 3;

#[derive(Clone, Copy)]
pub(super) enum Need {
    /// The leader's log starts after `index`.
    CatchUp { leader: NodeId, index: u64 },
    /// This replica's state was wrong at `index`.
    Repair { index: u64, since: Instant },
}

struct SnapshotReceiver {
    context: Arc<Context>,
    replica: Arc<Replica>,
    pipeline: Pipeline,
    need: Need,
    /// This node's own log is right up to this index.
    trusted_through: u64,
    /// The bytes of messages that are done, and of all that are needed.
    progress: (u64, u64),
}

/// Makes one attempt at fetching a snapshot. While the need lasts, the checkpointer starts another.
pub(super) async fn run(context: Arc<Context>, replica: Arc<Replica>, need: Need, attempt: u32) {
    let configuration = replica.status().configuration;
    let (peers, at_least, trusted_through) = match need {
        Need::CatchUp { leader, index } => (vec![leader], index, replica.status().applied),
        Need::Repair { index, .. } => (configuration.all().filter(|node| *node != context.id).collect(), index, 0),
    };
    let pipeline = Pipeline::new(context.clone(), replica.group, attempt);
    let progress = (0, 0);
    let mut receiver = SnapshotReceiver {
        context: context.clone(),
        replica: replica.clone(),
        pipeline,
        need,
        trusted_through,
        progress,
    };
    // The local files that the snapshot adopts must not be collected.
    let pin = replica.pins.take(1);
    // The count of voters that lack the snapshot: this one, and those that say so.
    let mut lacking = usize::from(configuration.voters.contains(&context.id));
    for peer in peers {
        let described = receiver.pipeline.describe(peer, at_least).await;
        let Ok((info, term)) = described else {
            lacking +=
                usize::from(configuration.voters.contains(&peer) && matches!(described, Err(Failure::Unavailable)));
            continue;
        };
        let (group, name, index) = (replica.group, context.name_of(peer), info.position.index);
        tracing::info!("fetching a snapshot of group {group} at entry {index} from node {name}");
        match receiver.fetch(info, term).await {
            Ok(snapshot) if matches!(need, Need::CatchUp { .. }) && replica.status().applied >= at_least => {
                let _ = receiver.on_disk(move |store| store.discard_snapshot(&snapshot)).await;
                return;
            }
            Ok(snapshot) => {
                tracing::info!("installing the snapshot of group {group}");
                replica.owner.send(ToGroup::Install(replica.incarnation, snapshot));
                // Until this incarnation has been ended, no other transfer must start.
                return std::future::pending().await;
            }
            Err(Failure::Disk(error @ lockstep_storage::Error::Unreadable { .. })) => {
                replica.fail(error);
                return std::future::pending().await;
            }
            Err(Failure::NoRoom) => {
                replica.restart("the snapshot does not fit beside its outdated log, which it gives up");
                return std::future::pending().await;
            }
            Err(failure) => {
                tracing::warn!(
                    "cannot fetch the snapshot of group {group} from node {name}: {failure}{}",
                    context.host_note(group)
                );
                if let Failure::Disk(_) = failure {
                    // Trying again at once would keep the peer from ever collecting.
                    sleep(PIN + PIN / 2).await;
                }
            }
        }
    }
    drop(pin);
    // Those who had the state may have died before saving it. Waiting would leave a majority that does not serve.
    if let Need::Repair { index, since } = need
        && lacking >= configuration.majority()
        && (configuration.is_only(context.id) || since.elapsed() > VERDICT_TIMEOUT)
    {
        replica.owner.send(ToGroup::VerdictLost(replica.incarnation, index));
    }
    sleep(RETRY_DELAY).await;
}

impl SnapshotReceiver {
    async fn on_disk<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Store) -> lockstep_storage::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let store = self.replica.store.clone();
        Ok(self.context.platform.blocking(move || job(&store)).await?)
    }

    async fn fetch(&mut self, info: CheckpointInfo, term: u64) -> Result<Snapshot, Failure> {
        let mut snapshot = self.on_disk(move |store| store.begin_snapshot(info, term)).await?;
        if let Err(failure) = self.fill(info, &mut snapshot).await {
            self.on_disk(move |store| store.discard_snapshot(&snapshot)).await?;
            return Err(failure);
        }
        Ok(snapshot)
    }

    async fn fill(&mut self, info: CheckpointInfo, snapshot: &mut Snapshot) -> Result<(), Failure> {
        let needed = self.fetch_checkpoint(info, snapshot).await?;
        self.progress = (0, cost_of(&needed));
        let gaps = self.adopt(info.position.index, &needed, snapshot).await?;
        let share = (100 * self.progress.0).checked_div(self.progress.1).unwrap_or(100);
        tracing::info!("{share}% of the snapshot of group {} is here already", self.replica.group);
        let (begun, missing) = (snapshot.clone(), self.progress.1 - self.progress.0);
        if !self.on_disk(move |store| store.make_room(&begun, missing)).await?
            && matches!(self.need, Need::CatchUp { index, .. } if self.replica.status().applied < index)
        {
            self.on_disk(Store::give_up_log).await?;
            return Err(Failure::NoRoom);
        }
        self.fetch_messages(info.position.index, gaps, snapshot).await
    }

    /// Fetches the checkpoint, and returns the messages that it refers to.
    async fn fetch_checkpoint(
        &mut self,
        info: CheckpointInfo,
        snapshot: &Snapshot,
    ) -> Result<Vec<MessageRef>, Failure> {
        let (index, step) = (info.position.index, self.piece_bytes());
        let mut unasked = (0..info.len).step_by(step);
        for offset in unasked.clone() {
            while self.pipeline.has_room()
                && let Some(offset) = unasked.next()
            {
                self.pipeline.ask(Fetch::Checkpoint { index, offset }, step)?;
            }
            let is_as_asked = |piece: &Bytes| piece.len() as u64 == (info.len - offset).min(step as u64);
            let piece = self.pipeline.next().await?.1.pop().filter(is_as_asked).ok_or(Failure::Peer)?;
            let snapshot = snapshot.clone();
            self.on_disk(move |store| store.receive_checkpoint(&snapshot, offset, &piece)).await?;
        }
        let snapshot = snapshot.clone();
        self.on_disk(move |store| store.needed_messages(&snapshot)).await
    }

    /// Adopts the local files that have what is needed of their entries. Returns the runs of messages between those.
    async fn adopt<'a>(
        &mut self,
        index: u64,
        mut needed: &'a [MessageRef],
        snapshot: &mut Snapshot,
    ) -> Result<Vec<&'a [MessageRef]>, Failure> {
        let mut gaps = Vec::new();
        for candidate in self.on_disk(move |store| store.candidates(index)).await? {
            let (first, last) = candidate.indexes().into_inner();
            let (before, onward) = needed.split_at(needed.partition_point(|it| it.index < first));
            let (within, after) = onward.split_at(onward.partition_point(|it| it.index <= last));
            if !within.is_empty() && self.has_all(candidate, within, index).await? {
                snapshot.adopt(candidate, within);
                self.advance(within);
                gaps.push(before);
                needed = after;
            }
        }
        gaps.push(needed);
        Ok(gaps)
    }

    async fn has_all(&mut self, candidate: Candidate, messages: &[MessageRef], index: u64) -> Result<bool, Failure> {
        let (step, is_trusted) =
            (self.piece_bytes(), !candidate.is_set_aside && *candidate.indexes().end() <= self.trusted_through);
        let runs = Vec::from_iter(pieces(messages, step).map(Vec::from));
        let (own, runs) = self.on_disk(move |store| Ok((store.digests_in(candidate, &runs)?, runs))).await?;
        self.pipeline.renew_pin(index)?;
        let Some(own) = own else { return Ok(false) };
        let (mut unasked, mut are_same) = (runs.into_iter(), true);
        for own in own.into_iter().filter(|_| !is_trusted) {
            while self.pipeline.has_room()
                && let Some(run) = unasked.next()
            {
                self.pipeline.ask(Fetch::Digest(run), step)?;
            }
            are_same &= self.pipeline.next().await?.0 == Fetched::Digest(own);
        }
        Ok(are_same)
    }

    async fn fetch_messages(
        &mut self,
        index: u64,
        gaps: Vec<&[MessageRef]>,
        snapshot: &mut Snapshot,
    ) -> Result<(), Failure> {
        let (step, part_bytes) = (self.piece_bytes(), self.context.settings.scaled(PART_BYTES));
        let parts = Vec::from_iter(gaps.into_iter().flat_map(|gap| parts(gap, part_bytes)));
        let mut unasked = parts.iter().flat_map(|part| pieces(part, step)).collect::<VecDeque<_>>();
        let mut busy_since = Instant::now();
        for part in parts {
            let mut messages = Vec::with_capacity(part.len());
            for piece in pieces(part, step) {
                let can_wait = self.can_wait();
                if can_wait {
                    sleep((REST_RATIO * busy_since.elapsed()).min(PIN / 10)).await;
                    busy_since = Instant::now();
                }
                while if can_wait { self.pipeline.is_empty() } else { self.pipeline.has_room() }
                    && let Some(next) = unasked.pop_front()
                {
                    self.ask_for(next).await?;
                }
                let (_, blobs) = self.pipeline.next().await?;
                if !blobs.iter().map(Bytes::len).eq(piece.iter().map(|reference| reference.len as usize)) {
                    return Err(Failure::Peer);
                }
                messages.extend(piece.iter().copied().zip(blobs));
                self.advance(piece);
            }
            let mut grown = snapshot.clone();
            *snapshot =
                self.on_disk(move |store| store.receive_messages(&mut grown, &messages).map(|()| grown)).await?;
            self.pipeline.renew_pin(index)?;
        }
        Ok(())
    }

    fn can_wait(&self) -> bool {
        self.context.read_metadata(|metadata| self.context.is_only_a_share(metadata, self.replica.group)) == Some(true)
    }

    async fn ask_for(&mut self, piece: &[MessageRef]) -> Result<(), Failure> {
        let (wanted, bytes) = (piece.to_vec(), piece.iter().map(weight_of).sum());
        if piece.iter().all(|reference| reference.index <= self.trusted_through)
            && let Ok(Some(messages)) = self.on_disk(move |store| store.messages(&wanted)).await
        {
            self.pipeline.supply(messages, bytes);
            return Ok(());
        }
        self.pipeline.ask(Fetch::Messages(piece.to_vec()), bytes)
    }

    fn advance(&mut self, done: &[MessageRef]) {
        self.progress.0 += cost_of(done);
        self.replica.status.lock().fetched = Some(self.progress);
    }

    fn piece_bytes(&self) -> usize {
        self.context.settings.scaled(PIECE_BYTES)
    }
}

fn cost_of(references: &[MessageRef]) -> u64 {
    references.iter().map(|reference| u64::from(reference.cost())).sum()
}

fn weight_of(reference: &MessageRef) -> usize {
    reference.len as usize + size_of::<(MessageRef, Bytes)>()
}

/// Runs that each come to `bytes`, unless they are the last.
fn pieces(references: &[MessageRef], bytes: usize) -> impl Iterator<Item = &[MessageRef]> {
    runs(references, bytes, |_, _| true)
}

/// Like [`pieces`], but each run has all the messages of its entries.
fn parts(references: &[MessageRef], bytes: usize) -> impl Iterator<Item = &[MessageRef]> {
    runs(references, bytes, |left, right| left.index != right.index)
}

fn runs(
    references: &[MessageRef],
    bytes: usize,
    may_end: fn(&MessageRef, &MessageRef) -> bool,
) -> impl Iterator<Item = &[MessageRef]> {
    let mut sum = 0;
    references.chunk_by(move |left, right| {
        sum += weight_of(left);
        let ends = sum >= bytes && may_end(left, right);
        sum *= usize::from(!ends);
        !ends
    })
}
