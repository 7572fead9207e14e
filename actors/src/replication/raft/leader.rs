//! A leader's duties beyond Raft's. All are commands, and none is remembered, so a leader may die at any point.

use super::followers::Follower;
use super::{APPEND_BYTES_MAX, APPENDS_IN_FLIGHT_MAX, Driver, TICK, wire};
use crate::shared::replica::{Applied, ToApplier, ToRaft};
use bytes::Bytes;
use lockstep_protocol::log::{Entry, GroupCommand, Origin};
use lockstep_protocol::peer::RaftMessage;
use lockstep_protocol::{GroupId, Incarnation, LogTime, NodeId, Position, Sequence, Version};
use raft::eraftpb::{Message, MessageType};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

const TICKS_PER_SECOND: u64 = 1000 / TICK.as_millis() as u64;

/// For how long the log is kept for a follower that has gone silent.
const ABSENCE_TICKS: u64 = 60 * TICKS_PER_SECOND;

/// How soon after a little activity a checkpoint follows, which is when its disk space comes back.
const CHECKPOINT_DELAY_TICKS: u64 = 3 * TICKS_PER_SECOND;

/// An election can leave a replica with a cut segment, so each term has a checkpoint, even in an idle group.
const FIRST_CHECKPOINT_TICKS: u64 = 40 * TICKS_PER_SECOND;

/// A large state waits longer, so that checkpoints after a little activity write no more than this.
const CHECKPOINT_BYTES_PER_TICK: u64 = (2 << 20) / TICKS_PER_SECOND;

/// The least that a message takes in a checkpoint.
const STATE_BYTES_PER_MESSAGE: u64 = 20;

/// Under load, the log between checkpoints is at least this many times the state.
const LOG_PER_STATE: u64 = 8;

/// How long a checkpoint may wait for its verdict before another is taken. It doubles, for a slowly written state.
const VERDICT_TICKS: u64 = 15 * TICKS_PER_SECOND;

/// A follower that lags takes its backlog in small syncs, so that it does not hold up others on its disk or network.
const LAGGING_APPENDS_IN_FLIGHT: usize = 4;
/// It gets one more append in flight for each this much of its round trip, or distance would leave its disk idle.
const MILLIS_PER_APPEND: usize = 2;

/// The machine is told again when the wall clock has moved this far against the log's.
const WALL_CLOCK_DRIFT_MILLIS: u64 = 5;

/// The same while there is no stream. Such an entry waits for its sync, and holds up early deliveries.
const UNUSED_WALL_CLOCK_DRIFT_MILLIS: u64 = 1000;

#[derive(Default)]
pub(super) struct Leadership {
    /// Each proposer's proposals that have been appended. This only saves space: the machine checks again.
    appended: BTreeMap<NodeId, (Incarnation, Sequence)>,
    pub followers: BTreeMap<NodeId, Follower>,
    /// The commit index at the start of the last second, and of this one.
    recent_commits: [u64; 2],
    /// For how many ticks each incarnation that holds something has been silent.
    silent_holders: BTreeMap<(NodeId, Incarnation), u64>,
    /// The commit index and the last index at the last tick, and the bytes appended since.
    last_tick: (u64, u64),
    bytes_since_tick: usize,
    /// The index of the last checkpoint proposed in this term.
    checkpoint: u64,
    ticks_since_checkpoint: u64,
    active_ticks: u64,
    checkpoints_without_verdict: u32,
    /// The id of the last dead letter of which the dead-letter worker has been told.
    last_parked: Option<u64>,
    /// The index of the last tick command, and the time for which a timer has been set.
    tick_command: u64,
    timer: Option<LogTime>,
    /// How far the wall clock was ahead of the log's when the machine was last told.
    wall_clock_lead: Option<i64>,
}

impl Driver {
    /// Appends a proposal, unless it is a repeat or comes after a gap.
    pub(super) fn accept(&mut self, proposal: Bytes, oldest: u64) {
        let Ok((origin, _)) = Origin::parse(&proposal) else { return };
        let is_numbered = origin.number != Origin::UNNUMBERED;
        // Housekeeping appends to no stream, and an entry beside each report would keep an idle log checkpointing.
        if is_numbered {
            self.state_wall_clock();
        }
        let Some(leadership) = &mut self.leadership else { return };
        let known = leadership.appended.get(&origin.node).filter(|(incarnation, _)| *incarnation == origin.incarnation);
        let mut sequence = Sequence::after(known.map_or(0, |(_, it)| it.last()).max(oldest.saturating_sub(1)));
        if is_numbered && !sequence.take(origin.number) {
            return;
        }
        leadership.bytes_since_tick += proposal.len();
        let entry = wire::entry_to_raft(&Entry { index: 0, term: 0, time: self.clock.now(), data: proposal });
        let (msg_type, from) = (MessageType::MsgPropose, self.context.id.0);
        let appended = self.node.step(Message { msg_type, from, entries: vec![entry].into(), ..Message::default() });
        if appended.is_ok() && is_numbered {
            leadership.appended.insert(origin.node, (origin.incarnation, sequence));
        }
    }

    /// Keeps the machine's idea of the wall clock right for the entry that is about to be appended.
    fn state_wall_clock(&mut self) {
        let Some(leadership) = self.leadership.as_mut().filter(|_| self.replica.group != GroupId::METADATA) else {
            return;
        };
        let lead = self.context.platform.wall_millis() as i64 - self.clock.now().0 as i64;
        let is_used = self.replica.streams.are_used.read(|are_used| *are_used);
        let drift_max = if is_used { WALL_CLOCK_DRIFT_MILLIS } else { UNUSED_WALL_CLOCK_DRIFT_MILLIS };
        if leadership.wall_clock_lead.is_none_or(|told| told.abs_diff(lead) > drift_max) {
            leadership.wall_clock_lead = Some(lead);
            self.propose_housekeeping(GroupCommand::WallClock(lead));
        }
    }

    pub(super) fn hear_follower(&mut self, peer: NodeId, message: &RaftMessage) {
        if let Some(leadership) = &mut self.leadership {
            leadership.followers.entry(peer).or_default().hear(message);
            leadership.silent_holders.remove(&(peer, message.incarnation));
        }
    }

    pub(super) fn tick_leader(&mut self) {
        let Some(leadership) = &mut self.leadership else { return };
        leadership.ticks_since_checkpoint += 1;
        leadership.active_ticks += u64::from(self.applied.as_ref().is_some_and(|it| it.bytes_since_checkpoint > 0));
        // A checkpoint is being put off for its size, which a purge or a drain may have changed.
        let active_ticks = leadership.active_ticks;
        if active_ticks > CHECKPOINT_DELAY_TICKS && active_ticks.is_multiple_of(TICKS_PER_SECOND) {
            self.replica.actors().applier.send(ToApplier::Recount);
        }
        let (configuration, committed) = (&self.in_force.configuration, self.node.raft.raft_log.committed);
        leadership.followers.retain(|peer, _| configuration.includes(*peer));
        let peers = configuration.all().filter(|node| *node != self.context.id);
        peers.for_each(|peer| leadership.followers.entry(peer).or_default().tick());
        match leadership.recent_commits {
            [0, _] => leadership.recent_commits = [committed; 2],
            [_, last] if self.ticks.is_multiple_of(TICKS_PER_SECOND) => leadership.recent_commits = [last, committed],
            _ => {}
        }
        let [recent_commit, _] = leadership.recent_commits;
        let present = self.peers().into_iter().filter(|peer| self.follower(*peer).silent_ticks < ABSENCE_TICKS);
        let needed_after = present.map(|peer| self.matched(peer)).min().unwrap_or(u64::MAX);
        self.replica.needed_after.store(needed_after, Ordering::Relaxed);
        self.throttle_slow_followers();

        if !self.should_yield() {
            self.retire_silent_nodes();
            self.watch_deadline();
            self.consider_checkpoint();
        }
        if !self.should_yield() && self.is_voter() {
            self.reconfigure(recent_commit);
        }
        let should_go = self.should_yield() || self.context.is_drained() || !self.is_voter();
        if should_go && self.ticks.is_multiple_of(TICKS_PER_SECOND) {
            self.hand_over();
        }
    }

    fn throttle_slow_followers(&mut self) {
        let Some(leadership) = &mut self.leadership else { return };
        let log = &self.node.raft.raft_log;
        let (committed, appended) = std::mem::replace(&mut leadership.last_tick, (log.committed, log.last_index()));
        // A lagging follower has to outrun the load, and is not held back while commits may be waiting for it.
        let load = std::mem::take(&mut leadership.bytes_since_tick) / self.context.settings.scaled(APPEND_BYTES_MAX);
        let paced = if log.committed < appended { usize::MAX } else { LAGGING_APPENDS_IN_FLIGHT + 2 * load };
        for peer in self.peers() {
            let paced = paced.saturating_add(self.follower(peer).round_trip.as_millis() as usize / MILLIS_PER_APPEND);
            let window = APPENDS_IN_FLIGHT_MAX.min(if self.matched(peer) < committed { paced } else { usize::MAX });
            self.node.raft.adjust_max_inflight_msgs(peer.0, window);
        }
    }

    fn retire_silent_nodes(&mut self) {
        let limit = self.node_timeout_ticks();
        let (Some(leadership), Some(applied)) = (&mut self.leadership, &self.applied) else { return };
        leadership.silent_holders.retain(|holder, _| applied.holders.contains(holder));
        let mut lost = Vec::new();
        for holder in &applied.holders {
            let silence = leadership.silent_holders.entry(*holder).or_default();
            *silence += 1;
            if *silence > limit {
                *silence = 0;
                lost.push(*holder);
            }
        }
        for (node, incarnation) in lost {
            tracing::warn!("node {} is silent; taking back what its clients hold", self.context.name_of(node));
            self.propose_housekeeping(GroupCommand::NodeLost { node, incarnation });
        }
    }

    /// Proposes a tick when something falls due, since the machine tells time only by its entries.
    pub(super) fn watch_deadline(&mut self) {
        let (Some(leadership), Some(applied)) = (&mut self.leadership, &self.applied) else { return };
        let is_current =
            applied.position.term == self.node.raft.term && applied.position.index >= leadership.tick_command;
        let Some(deadline) = applied.deadline.filter(|_| is_current && !self.is_diverged) else { return };
        let wait = Duration::from_millis(deadline.0.saturating_sub(self.clock.now().0));
        if wait.is_zero() {
            self.propose_housekeeping(GroupCommand::Tick);
            if let Some(leadership) = &mut self.leadership {
                leadership.tick_command = self.node.raft.raft_log.last_index();
            }
        } else if wait < 2 * TICK && leadership.timer.is_none_or(|set| deadline < set) {
            leadership.timer = Some(deadline);
            self.myself.send_after(wait, ToRaft::Deadline);
        }
    }

    pub(super) fn on_deadline(&mut self) {
        if let Some(leadership) = &mut self.leadership {
            leadership.timer = None;
        }
        self.watch_deadline();
    }

    /// Switches on the format version that every member has.
    pub(super) fn consider_upgrade(&mut self) {
        let version = self.context.members().machine_version;
        if !self.replica.runs(version) {
            self.propose_housekeeping(GroupCommand::Upgrade(Version::of(version)));
        }
    }

    pub(super) fn call_dead_letter_worker(&mut self) {
        if let (Some(leadership), Some(Applied { last_parked: Some(letter_id), .. })) =
            (&mut self.leadership, &self.applied)
            && self.proposer.is_registered
            && leadership.last_parked.replace(*letter_id) != Some(*letter_id)
        {
            self.replica.actors().dead_letter_worker.send(*letter_id);
        }
    }

    pub(super) fn consider_checkpoint(&mut self) {
        let (Some(leadership), Some(applied)) = (&self.leadership, &self.applied) else { return };
        let Position { term, index } = applied.position;
        if self.is_diverged || term < self.node.raft.term || index < leadership.checkpoint {
            return;
        }
        let agreed = self.replica.status.lock().agreed;
        let (agreed_index, state_bytes) = agreed.map_or((0, 0), |info| (info.position.index, info.len));
        let state_bytes = state_bytes.saturating_sub(applied.messages_removed * STATE_BYTES_PER_MESSAGE);
        let is_undecided = agreed_index < applied.last_checkpoint;
        let is_due = if is_undecided {
            leadership.ticks_since_checkpoint > VERDICT_TICKS << leadership.checkpoints_without_verdict.min(6)
        } else {
            let log_bytes_max = (self.context.settings.segment_bytes / 4 * 3).max(LOG_PER_STATE * state_bytes);
            applied.bytes_since_checkpoint >= log_bytes_max
                || leadership.checkpoint == 0 && leadership.ticks_since_checkpoint >= FIRST_CHECKPOINT_TICKS
                || leadership.active_ticks >= CHECKPOINT_DELAY_TICKS.max(state_bytes / CHECKPOINT_BYTES_PER_TICK)
        };
        if is_due {
            self.propose_housekeeping(GroupCommand::Checkpoint);
            let checkpoint = self.last().index;
            if let Some(leadership) = &mut self.leadership {
                (leadership.checkpoint, leadership.ticks_since_checkpoint, leadership.active_ticks) =
                    (checkpoint, 0, 0);
                leadership.checkpoints_without_verdict =
                    if is_undecided { leadership.checkpoints_without_verdict + 1 } else { 0 };
            }
        }
    }
}
