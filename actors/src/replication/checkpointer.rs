//! Writes checkpoints and compares their digests with the peers'. If they agree it collects, and otherwise it repairs.

use super::snapshot_receiver::{self, Need};
use super::verdict::Tally;
use crate::runtime::{Address, Behaviour, Exit, spawn, spawn_task};
use crate::shared::context::Context;
use crate::shared::hooks::EventKind;
use crate::shared::replica::{Replica, ToApplier, ToCheckpointer, ToRaft};
use lockstep_protocol::log::GroupCommand;
use lockstep_protocol::machine::{DigestReport, Machine};
use lockstep_protocol::{Digest, GroupId, NodeId};
use lockstep_storage::{Checkpoint, Collected, Error, Result, Store};
use ractor::ActorCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::Instant;

const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// How long the leader waits for an absent member to break a tie.
const SPLIT_TIMEOUT: Duration = Duration::from_secs(10);

/// For how long after a collection the store may keep space to reuse. Under load, the next comes sooner.
const SPARE_SPACE_TIME: Duration = Duration::from_secs(4);

struct Checkpointer {
    context: Arc<Context>,
    replica: Arc<Replica>,
    myself: Address<ToCheckpointer>,
    round: Option<Round>,
    /// The latest agreed checkpoint, for as long as there is more to collect from it.
    agreed: Option<Saved>,
    collected: Collected,
    spare_space_until: Option<Instant>,
    snapshot_receiver: Option<ActorCell>,
    transfers_begun: u32,
    /// The checkpoint at which this replica was found to be wrong, and when.
    diverged_at: Option<(u64, Instant)>,
    lost_verdict: u64,
    is_review_due: bool,
}

#[derive(Clone)]
struct Saved {
    checkpoint: Checkpoint,
    state: Arc<Machine>,
}

/// The comparison of the latest checkpoint.
struct Round {
    index: u64,
    /// The state, until it has been written and so has a digest.
    unwritten: Option<Arc<Machine>>,
    digest: Option<Digest>,
    /// The written checkpoint, until there is a verdict.
    candidate: Option<Saved>,
    tally: Tally,
    named: BTreeSet<NodeId>,
    since: Instant,
}

pub(super) fn start(
    parent: &ActorCell,
    context: Arc<Context>,
    replica: Arc<Replica>,
    lost_verdict: u64,
) -> Address<ToCheckpointer> {
    spawn(Some(parent), move |myself| Checkpointer {
        context,
        replica,
        myself,
        round: None,
        agreed: None,
        collected: Collected::default(),
        spare_space_until: None,
        snapshot_receiver: None,
        transfers_begun: 0,
        diverged_at: None,
        lost_verdict,
        is_review_due: false,
    })
}

impl Behaviour for Checkpointer {
    type Message = ToCheckpointer;

    async fn handle(&mut self, message: ToCheckpointer) {
        if let Err(error) = self.act(message).await {
            (self.round, self.agreed) = (None, None);
            return self.replica.fail(error);
        }
        let is_comparing = self.round.as_ref().is_some_and(|round| round.is_open_for(self.context.id));
        let has_work =
            is_comparing || self.agreed.is_some() || self.diverged_at.is_some() || self.spare_space_until.is_some();
        if has_work && !std::mem::replace(&mut self.is_review_due, true) {
            self.myself.send_after(REVIEW_INTERVAL, ToCheckpointer::Review);
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        if self.snapshot_receiver.take_if(|actor| actor.get_id() == exit.actor).is_some() {
            self.replica.status.lock().fetched = None;
        }
    }
}

impl Round {
    fn is_open_for(&self, node: NodeId) -> bool {
        self.unwritten.is_some() || self.tally.verdict.is_none() || !self.tally.has_heard(node)
    }
}

impl Checkpointer {
    async fn act(&mut self, message: ToCheckpointer) -> Result<()> {
        match message {
            ToCheckpointer::Checkpoint(state) => return self.begin_round(state.into()).await,
            ToCheckpointer::Report(DigestReport { node, checkpoint, digest }) => {
                let Some(round) = self.round.as_mut().filter(|round| round.index == checkpoint) else { return Ok(()) };
                round.tally.report(node, digest);
                return self.act_on_tally().await;
            }
            ToCheckpointer::Adopt(DigestReport { node, checkpoint, digest }) => {
                if self.round.as_mut().is_some_and(|round| round.index == checkpoint && round.tally.adopt(digest)) {
                    let (group, name) = (self.replica.group, self.context.name_of(node));
                    tracing::error!(
                        "no majority of group {group} agrees at entry {checkpoint}; adopting {name}'s state{}",
                        self.context.host_note(self.replica.group)
                    );
                    return self.act_on_tally().await;
                }
            }
            ToCheckpointer::Behind { leader, index } => self.fetch(Need::CatchUp { leader, index }),
            ToCheckpointer::Review => {
                self.is_review_due = false;
                self.write_candidate().await?;
                if let Some((index, since)) = self.diverged_at {
                    self.fetch(Need::Repair { index, since });
                }
                self.release_spare_space().await;
                return self.collect().await;
            }
        }
        Ok(())
    }

    async fn on_disk<T: Send + 'static>(&self, job: impl FnOnce(&Store) -> Result<T> + Send + 'static) -> Result<T> {
        let (store, _turn) = (self.replica.store.clone(), self.context.housekeeping.acquire().await);
        self.context.platform.blocking(move || job(&store)).await
    }

    async fn begin_round(&mut self, state: Arc<Machine>) -> Result<()> {
        let index = state.position().index;
        let is_superseded = index < self.replica.latest_checkpoint.load(Ordering::Relaxed);
        if is_superseded || index <= self.lost_verdict || self.diverged_at.is_some() {
            return Ok(());
        }
        let (tally, named, since) = (Tally::new(state.configuration().clone()), BTreeSet::new(), Instant::now());
        let round = Round { index, unwritten: Some(state), digest: None, candidate: None, tally, named, since };
        let superseded = self.round.replace(round).and_then(|round| round.candidate);
        self.discard(superseded).await?;
        self.write_candidate().await
    }

    async fn write_candidate(&mut self) -> Result<()> {
        if let Some(state) = self.round.as_ref().and_then(|round| round.unwritten.clone()) {
            let (written, context, group) = (state.clone(), self.context.clone(), self.replica.group);
            let write = move |store: &Store| {
                audit(&context, group, &written);
                store.write_checkpoint(&written)
            };
            match (self.on_disk(write).await, &mut self.round) {
                (Ok(checkpoint), Some(round)) => {
                    (round.unwritten, round.digest) = (None, Some(checkpoint.info.digest));
                    round.candidate = Some(Saved { checkpoint, state });
                }
                // The log is unharmed, so consumers can go on draining until the next try.
                (Err(error @ Error::Io { .. }), _) => tracing::warn!("cannot write a checkpoint yet: {error}"),
                (result, _) => _ = result?,
            }
        }
        self.report_digest();
        self.act_on_tally().await
    }

    /// Proposes this replica's digest, or as leader breaks a tie with it. A proposal may be lost, so this is repeated.
    fn report_digest(&self) {
        let Some(round @ &Round { index: checkpoint, digest: Some(digest), .. }) = self.round.as_ref() else { return };
        let raft = &self.replica.actors().raft;
        if !round.tally.has_heard(self.context.id) {
            raft.send(ToRaft::Housekeeping(GroupCommand::Report { checkpoint, digest }));
        } else if round.tally.is_split()
            && (round.tally.has_heard_all() || round.since.elapsed() > SPLIT_TIMEOUT)
            && self.replica.leads()
        {
            raft.send(ToRaft::Housekeeping(GroupCommand::Adopt { checkpoint, digest }));
        }
    }

    async fn act_on_tally(&mut self) -> Result<()> {
        let Some(round) = &mut self.round else { return Ok(()) };
        let (group, index) = (self.replica.group, round.index);
        for node in round.tally.dissenters().filter(|node| round.named.insert(*node)) {
            tracing::error!(
                "node {} has diverged in group {group} by entry {index}{}",
                self.context.name_of(node),
                self.context.host_note(self.replica.group)
            );
            self.replica.status.lock().mismatches += 1;
            self.context.meters.digest_mismatches.add(1);
            self.context.plugins.announce(Some(group), || EventKind::Diverged { node: self.context.name_of(node) });
        }
        let Some(verdict) = round.tally.verdict else { return Ok(()) };
        let Some(candidate) = round.candidate.take() else { return Ok(()) };
        if verdict == candidate.checkpoint.info.digest {
            self.replica.status.lock().agreed = Some(candidate.checkpoint.info);
            let superseded = self.agreed.replace(candidate);
            self.discard(superseded).await?;
            return self.collect().await;
        }
        tracing::error!(
            "this replica of group {group} has diverged; it is fetching the agreed state{}",
            self.context.host_note(self.replica.group)
        );
        self.diverged_at = Some((index, Instant::now()));
        self.replica.status.lock().is_diverged = true;
        self.replica.dismiss_clients("this node's replica differed from the others, and is being repaired");
        self.replica.actors().applier.send(ToApplier::Halt);
        self.replica.actors().raft.send(ToRaft::Yield);
        self.fetch(Need::Repair { index, since: Instant::now() });
        self.discard(Some(candidate)).await
    }

    async fn discard(&self, saved: Option<Saved>) -> Result<()> {
        match saved.map(|saved| saved.checkpoint).filter(|checkpoint| self.replica.store.base() != Some(*checkpoint)) {
            Some(checkpoint) => self.on_disk(move |store| store.discard_checkpoint(checkpoint)).await,
            None => Ok(()),
        }
    }

    async fn collect(&mut self) -> Result<()> {
        let is_pinned = self.replica.pinned_until.lock().is_some_and(|until| Instant::now() < until)
            || self.replica.pins.used() > 0;
        let Some(Saved { checkpoint, state }) = self.agreed.clone().filter(|_| !is_pinned) else { return Ok(()) };
        let is_new = self.replica.store.base() != Some(checkpoint);
        let (keep_after, last) = (self.replica.needed_after.load(Ordering::Relaxed), self.collected.clone());
        self.collected = self.on_disk(move |store| store.collect(checkpoint, &state, keep_after, &last)).await?;
        self.replica.actors().raft.send(ToRaft::Collected(self.collected.log_start));
        if !self.collected.unfinished {
            self.agreed = None;
        }
        // A collection that is only waiting for a follower must not put the release off for ever.
        if is_new || self.spare_space_until.is_none() {
            self.spare_space_until = Some(Instant::now() + SPARE_SPACE_TIME);
        }
        self.release_spare_space().await;
        Ok(())
    }

    async fn release_spare_space(&mut self) {
        let is_short = self.context.alarms.of(self.context.id).disk;
        if self.spare_space_until.take_if(|until| is_short || *until <= Instant::now()).is_some()
            && let Err(error) = self.on_disk(Store::release_spare_space).await
        {
            tracing::warn!("{error}");
            self.spare_space_until = Some(Instant::now() + SPARE_SPACE_TIME);
        }
    }

    fn fetch(&mut self, need: Need) {
        if self.snapshot_receiver.is_none() {
            self.transfers_begun += 1;
            let task = snapshot_receiver::run(self.context.clone(), self.replica.clone(), need, self.transfers_begun);
            self.snapshot_receiver = Some(spawn_task(&self.myself, task));
        }
    }
}

/// Checks the state's counters. A failure is only logged, since every replica would miscount alike.
fn audit(context: &Context, group: GroupId, state: &Machine) {
    if let Some(Err(miscount)) = state.host().map(|host| host.audit()) {
        let index = state.position().index;
        tracing::error!(
            "group {group} fails its audit at entry {index}: {miscount}; please report this{}",
            context.host_note(group)
        );
        context.meters.failed_audits.add(1);
    }
}
