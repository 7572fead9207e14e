//! Supervises one Raft group's replica. Whatever goes wrong in it is cured by a new incarnation from the disk, unless
//! the replica has met something that this release cannot read.

use super::{applier, checkpointer, dead_letter_worker, metadata, raft, snapshot_sender, stream_worker};
use crate::runtime::{Address, Behaviour, Exit, RESTART_DELAY, kill_tree, spawn};
use crate::shared::context::Context;
use crate::shared::replica::{Actors, Replica, Supervisors, ToGroup, ToRaft};
use lockstep_protocol::{GroupId, Incarnation, Position, Version};
use lockstep_storage::{DataDir, Error, Recovered, Snapshot, Store};
use ractor::ActorCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::Instant;

const RESTART_DELAY_MAX: Duration = Duration::from_secs(5);

struct Group {
    context: Arc<Context>,
    supervisors: Supervisors,
    id: GroupId,
    myself: Address<ToGroup>,
    running: Option<Running>,
    restart_delay: Duration,
    /// Checkpoints up to this one are not compared again.
    lost_verdict: u64,
    /// The entry whose applying ended the last incarnation, or zero.
    failed_entry: u64,
}

struct Running {
    context: Arc<Context>,
    replica: Arc<Replica>,
    actors: Vec<ActorCell>,
    since: Instant,
}

pub(super) fn start(parent: &ActorCell, context: Arc<Context>, supervisors: Supervisors, id: GroupId) -> ActorCell {
    let (running, restart_delay, lost_verdict) = (None, RESTART_DELAY, 0);
    let build =
        move |myself| Group { context, supervisors, id, myself, running, restart_delay, lost_verdict, failed_entry: 0 };
    let group = spawn(Some(parent), build);
    group.send(ToGroup::Open);
    ActorCell::clone(&group)
}

impl Group {
    async fn open(&mut self, snapshot: Option<Snapshot>) {
        let id = self.id;
        let turn = self.context.opening.acquire().await;
        let identity = self.context.on_disk(DataDir::identity).await;
        let founders = metadata::founders(&self.context, &identity, id);
        let opened = self.context.on_disk(move |data_dir| data_dir.open_group(id, founders, snapshot)).await;
        drop(turn);
        let have = self.context.settings.machine_version;
        match opened {
            Ok((_, Recovered { machine, .. })) if machine.version() > have => {
                self.stop(Error::TooOld(Version::of(machine.version())));
            }
            Ok((store, mut recovered)) => {
                if metadata::has_outgrown(&self.context, id, &recovered.tail) {
                    recovered.tail.floor = Position::UNKNOWN;
                }
                let set_aside = identity.set_aside.range((id, 0)..=(id, u64::MAX)).map(|(_, index)| *index);
                self.run(store, recovered, set_aside.collect());
            }
            Err(Error::Closed) => {}
            Err(error @ Error::Unreadable { .. }) => self.stop(error),
            Err(error @ Error::Damaged { .. }) if self.context.is_alone() => self.context.fail(error),
            Err(error) => self.restart_after(error),
        }
    }

    fn run(&mut self, store: Arc<Store>, recovered: Recovered, set_aside: Vec<u64>) {
        let (context, parent) = (&self.context, &*self.myself);
        let (incarnation, owner) = (Incarnation(u64::from_be_bytes(context.platform.random())), self.myself.clone());
        let replica =
            Arc::new(Replica::new(&context.settings, incarnation, self.id, store, owner, self.supervisors.clone()));
        let Recovered { tail, log_start, machine, uncommitted, .. } = recovered;
        self.forget_failing_entry(|index| set_aside.contains(&index));
        let log = raft::Log::new(replica.clone(), tail, log_start, uncommitted);
        let actors = Actors {
            raft: raft::start(parent, context.clone(), replica.clone(), log),
            applier: applier::start(parent, context.clone(), replica.clone(), machine, set_aside),
            checkpointer: checkpointer::start(parent, context.clone(), replica.clone(), self.lost_verdict),
            dead_letter_worker: dead_letter_worker::start(parent, context.clone(), replica.clone()),
            snapshot_sender: snapshot_sender::start(parent, context.clone(), replica.clone()),
        };
        let Actors { raft, applier, checkpointer, snapshot_sender, dead_letter_worker } = &actors;
        let cells: [&ActorCell; 5] = [raft, applier, checkpointer, snapshot_sender, dead_letter_worker];
        let cells = cells
            .into_iter()
            .cloned()
            .chain([stream_worker::start(parent, context.clone(), replica.clone())])
            .collect();
        replica.actors.get_or_init(|| actors).raft.send(ToRaft::Start);
        context.directory.update(|directory| {
            if directory.is_stopping {
                replica.dismiss_clients("the node is stopping");
            }
            directory.stopped.remove(&self.id);
            directory.replicas.insert(self.id, replica.clone())
        });
        self.running = Some(Running { context: context.clone(), replica, actors: cells, since: Instant::now() });
    }

    /// Stops a replica that has met something unreadable, which no restart would change. Its files stay as they are.
    fn stop(&mut self, error: Error) {
        let reason = format!("this node has stopped its replica of the virtual host: {error}");
        self.dismiss_clients(&reason);
        self.running = None;
        if self.id == GroupId::METADATA {
            return self.context.fail(error);
        }
        tracing::error!("stopping the replica of group {}: {error}{}", self.id, self.context.host_note(self.id));
        self.context.directory.update(|directory| directory.stopped.insert(self.id, reason));
    }

    fn restart_after(&mut self, error: Error) {
        self.restart(&error.to_string());
        self.context.last_error.update(|last| *last = Some(Arc::new(error)));
    }

    /// The report of an entry that no longer fails would hide that of a later one.
    fn forget_failing_entry(&self, is_passed: impl Fn(u64) -> bool) {
        let is_kept = |group: &GroupId, index: &mut u64| *group != self.id || !is_passed(*index);
        self.context.directory.update(|directory| directory.failing_entries.retain(is_kept));
    }

    fn restart(&mut self, cause: &str) {
        let applied = self.running.as_ref().map_or(0, |running| running.replica.status().applied);
        self.forget_failing_entry(|index| index <= applied);
        if self.running.take().is_some_and(|running| running.since.elapsed() > 2 * RESTART_DELAY_MAX) {
            self.restart_delay = RESTART_DELAY;
        }
        tracing::error!(
            "restarting the replica of group {} in {:?}: {cause}{}",
            self.id,
            self.restart_delay,
            self.context.host_note(self.id)
        );
        self.myself.send_after(self.restart_delay, ToGroup::Open);
        self.restart_delay = RESTART_DELAY_MAX.min(self.restart_delay * 2);
    }

    fn is_running(&self, incarnation: Incarnation) -> bool {
        self.running.as_ref().is_some_and(|running| running.replica.incarnation == incarnation)
    }

    fn dismiss_clients(&self, reason: &str) {
        self.running.iter().for_each(|running| running.replica.dismiss_clients(reason));
    }
}

impl Behaviour for Group {
    type Message = ToGroup;

    async fn handle(&mut self, message: ToGroup) {
        match message {
            ToGroup::Open => self.open(None).await,
            ToGroup::Failed(it, _) | ToGroup::Spent(it, _) | ToGroup::VerdictLost(it, _) | ToGroup::Install(it, _)
                if !self.is_running(it) => {}
            ToGroup::Failed(_, error @ (Error::Unreadable { .. } | Error::UnreadableEntry { .. })) => self.stop(error),
            ToGroup::Failed(_, error) => {
                self.dismiss_clients("this node's disk has failed it; see its log");
                self.restart_after(error);
            }
            ToGroup::Spent(_, cause) => self.restart(cause),
            ToGroup::VerdictLost(_, index) => {
                self.lost_verdict = index;
                self.restart("no member has the agreed state, so the next checkpoint will settle on another");
            }
            ToGroup::Install(_, snapshot) => {
                self.dismiss_clients("this node fell behind, and has taken its state from a peer");
                self.running = None;
                self.open(Some(snapshot)).await;
            }
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        let is_own = |running: &&Running| running.actors.iter().any(|actor| actor.get_id() == exit.actor);
        let Some(running) = self.running.as_ref().filter(is_own) else { return };
        let cause = exit.crash.as_deref().unwrap_or("one of its actors stopped");
        let is_applier = running.replica.actors().applier.get_id() == exit.actor;
        let index = if is_applier { running.replica.applying.load(Ordering::Relaxed) } else { 0 };
        if index == 0 {
            return self.restart(cause);
        } else if std::mem::replace(&mut self.failed_entry, index) == index {
            self.context.directory.update(|directory| directory.failing_entries.insert(self.id, index));
        }
        let command = if self.id == GroupId::METADATA { "set-aside" } else { "cluster set-aside" };
        self.restart(&format!(
            "applying entry {index} failed: {cause}; if it does again, see `lockstep {command} --help`"
        ));
    }
}

/// Forgets that the replica was stopped: the virtual host may have moved off this node, whose clients are then relayed.
impl Drop for Group {
    fn drop(&mut self) {
        self.context.directory.update(|it| (it.stopped.remove(&self.id), it.failing_entries.remove(&self.id)));
        self.context.events.set_listening(self.id, false);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.replica.dismiss_clients("this node's replica of the virtual host is restarting");
        self.actors.iter().for_each(kill_tree);
        self.context.directory.update(|directory| {
            directory.replicas.retain(|_, replica| !Arc::ptr_eq(replica, &self.replica));
        });
    }
}
