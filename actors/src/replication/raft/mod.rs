//! The Raft actor, and all that knows of raft-rs. It never waits for the disk or the machine, so it ticks on time.

mod ahead;
mod backlog;
mod clock;
mod configuration;
mod election;
mod followers;
mod leader;
mod log;
mod lost_log;
mod pending;
mod proposer;
mod ready;
mod reconfigure;
mod wire;

pub(super) use log::Log;

use super::writer::Writer;
use crate::runtime::{Address, Behaviour, spawn};
use crate::shared::context::Context;
use crate::shared::hooks::EventKind;
use crate::shared::replica::{Applied, PeerEvent, Replica, ToApplier, ToCheckpointer, ToRaft};
use bytes::Bytes;
use lockstep_protocol::limits::ENTRY_BYTES_MAX;
use lockstep_protocol::peer::{FRAME_BYTES_MAX, RaftKind, RaftMessage};
use lockstep_protocol::{GroupId, NodeId, Position};
use ractor::ActorCell;
use raft::{Config, RawNode, StateRole};
use slog::{Drain, Level, Logger, OwnedKVList, Record};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

const TICK: Duration = Duration::from_millis(100);

/// The most that one append carries, unless one entry is more.
const APPEND_BYTES_MAX: usize = 1 << 20;
const _: () = assert!(APPEND_BYTES_MAX + ENTRY_BYTES_MAX + (8 << 20) <= FRAME_BYTES_MAX);
const APPENDS_IN_FLIGHT_MAX: usize = 64;

/// Past this, what peers send for the log is dropped. They send it again.
const UNSYNCED_BYTES_MAX: usize = 64 << 20;

const CACHE_IDLE_TICKS: u64 = 100;

struct Driver {
    context: Arc<Context>,
    replica: Arc<Replica>,
    myself: Address<ToRaft>,
    node: RawNode<Log>,
    writes: ready::Writes,
    ahead: ahead::Ahead,
    proposer: proposer::Proposer,
    election: election::Election,
    lost_log: lost_log::LostLog,
    in_force: configuration::InForce,
    /// Present while this replica leads.
    leadership: Option<leader::Leadership>,
    clock: clock::Clock,
    /// The machine's last report, which is absent until it has made one.
    applied: Option<Applied>,
    /// The term and leader that were last acted on.
    term_and_leader: (u64, u64),
    ticks: u64,
    is_diverged: bool,
    is_flush_due: bool,
}

pub(super) fn start(parent: &ActorCell, context: Arc<Context>, replica: Arc<Replica>, log: Log) -> Address<ToRaft> {
    let config = Config {
        id: context.id.0,
        applied: log.tail().commit,
        heartbeat_tick: 1,
        election_tick: election::TIMEOUT_TICKS.start,
        min_election_tick: election::TIMEOUT_TICKS.start,
        max_election_tick: election::TIMEOUT_TICKS.end << election::DOUBLINGS_MAX,
        max_size_per_msg: context.settings.scaled(APPEND_BYTES_MAX) as u64,
        max_inflight_msgs: APPENDS_IN_FLIGHT_MAX,
        check_quorum: true,
        pre_vote: true,
        ..Config::default()
    };
    replica.status.lock().term = log.tail().term;
    replica.status.lock().configuration = log.latest_configuration().1.clone();
    spawn(Some(parent), move |myself| Driver {
        writes: ready::Writes::new(Writer::new(context.clone(), replica.clone()), log.tail().floor, log.tail().term),
        proposer: proposer::Proposer::new(&context, &replica),
        ahead: ahead::Ahead::new(&context),
        election: election::Election::default(),
        lost_log: lost_log::LostLog::new(log.tail().floor),
        in_force: configuration::InForce::of(&log),
        clock: clock::Clock::resume(log.tail(), context.platform.wall_millis()),
        node: RawNode::new(&config, log, &Logger::root(ToTracing, slog::o!())).expect("the configuration is valid"),
        leadership: None,
        applied: None,
        term_and_leader: (0, 0),
        ticks: 0,
        is_diverged: false,
        is_flush_due: false,
        context,
        replica,
        myself,
    })
}

impl Behaviour for Driver {
    type Message = ToRaft;

    async fn handle(&mut self, message: ToRaft) {
        let began = tokio::time::Instant::now();
        if !self.ahead.is_wrong {
            self.take(message);
        }
        self.context.meters.raft_nanos.add(began.elapsed().as_nanos() as u64);
    }
}

impl Driver {
    fn take(&mut self, message: ToRaft) {
        self.check_history();
        match message {
            ToRaft::Flush => {
                self.is_flush_due = false;
                self.send_proposals();
                return self.handle_ready();
            }
            ToRaft::Start => {
                self.replica.actors().applier.send(ToApplier::Committed(self.node.raft.raft_log.applied));
                self.myself.send_after(TICK, ToRaft::Tick);
                self.start_fast_election(None);
            }
            ToRaft::Tick => self.tick(),
            ToRaft::FastElection => self.take_election_turn(),
            ToRaft::Deadline => self.on_deadline(),
            ToRaft::AdvanceClock(millis) => self.clock.set(self.clock.now().plus(millis)),
            ToRaft::Submit(batch) => self.take_batch(batch),
            ToRaft::Ping(answer) => _ = answer.send(()),
            ToRaft::WaitOver => self.proposer.end_wait(),
            ToRaft::Housekeeping(command) => self.propose_housekeeping(command),
            ToRaft::Message(peer, message, blobs) => self.receive(peer, message, blobs),
            ToRaft::Forwarded { term, .. } if term != self.node.raft.term || self.is_disk_behind() => {}
            ToRaft::Forwarded { proposal, oldest, .. } => self.accept(proposal, oldest),
            ToRaft::Received(peer, position) => self.on_received(peer, position),
            ToRaft::Peer(peer, event) => self.on_peer(peer, event),
            ToRaft::Synced(number) => self.on_synced(number),
            ToRaft::Deferred(connection, records) => {
                self.context.meters.deferrals.add(1);
                self.proposer.take_back(connection, records);
            }
            ToRaft::Applied(applied) => self.on_applied(applied),
            ToRaft::Read(first, entries) => self.on_read(first, entries),
            ToRaft::Collected(start) => self.node.mut_store().start_after(start),
            ToRaft::HandOver => self.hand_over(),
            ToRaft::Yield => {
                self.is_diverged = true;
                self.hand_over();
            }
        }
        self.follow_leader_change();
        if !std::mem::replace(&mut self.is_flush_due, true) {
            self.myself.send(ToRaft::Flush);
        }
    }

    fn leader(&self) -> Option<NodeId> {
        Some(NodeId(self.node.raft.leader_id)).filter(|leader| leader.0 != raft::INVALID_ID)
    }

    fn last(&self) -> Position {
        let log = &self.node.raft.raft_log;
        Position { term: log.last_term(), index: log.last_index() }
    }

    fn is_disk_behind(&self) -> bool {
        self.writes.unsynced_bytes() > self.context.settings.scaled(UNSYNCED_BYTES_MAX)
    }

    fn node_timeout_ticks(&self) -> u64 {
        (self.context.settings.node_timeout.as_millis() / TICK.as_millis()) as u64
    }

    fn is_disk_stuck(&self) -> bool {
        self.writes.stalled_ticks > self.node_timeout_ticks()
    }

    fn should_yield(&self) -> bool {
        self.is_diverged || self.is_disk_stuck()
    }

    /// Runs a tick. The next is timed from this one, so that a paused node does not take the others for silent.
    fn tick(&mut self) {
        self.myself.send_after(TICK, ToRaft::Tick);
        self.ticks += 1;
        self.writes.stalled_ticks += u64::from(!self.writes.is_idle());
        self.tick_election();
        self.follow_leader_change();
        self.tell_of_majority();
        self.ask_for_terms();
        self.register();
        self.proposer.tick(&self.context, &self.replica);
        self.tick_leader();
        self.follow_placement();
        let is_due = self.ticks.is_multiple_of(CACHE_IDLE_TICKS) || self.context.alarms.of(self.context.id).memory;
        if is_due && self.node.store().ahead().is_none() {
            self.replica.cache.clear_if_idle();
        }
    }

    /// Acts on a change of term or leader.
    fn follow_leader_change(&mut self) {
        let term_and_leader = (self.node.raft.term, self.node.raft.leader_id);
        let before = std::mem::replace(&mut self.term_and_leader, term_and_leader);
        if before == term_and_leader {
            return;
        }
        let leader = self.leader().map(|leader| self.context.name_of(leader));
        if let Some(leader) = leader.as_ref().filter(|_| !self.is_alone()) {
            tracing::info!("node {leader} leads group {} in term {}", self.replica.group, term_and_leader.0);
        }
        let was_or_is_led = (before.1, term_and_leader.1) != (raft::INVALID_ID, raft::INVALID_ID);
        if self.replica.group != GroupId::METADATA && was_or_is_led {
            let event = || EventKind::LeaderChanged { leader: leader.clone(), term: term_and_leader.0 };
            self.context.plugins.announce(Some(self.replica.group), event);
        }
        let mut status = self.replica.status.lock();
        (status.term, status.leader) = (term_and_leader.0, leader);
        drop(status);
        self.replica.leads.store(self.node.raft.state == StateRole::Leader, Ordering::Relaxed);
        // Connections may be waiting for a leader.
        self.context.directory.update(|_| ());
        self.leadership = (self.node.raft.state == StateRole::Leader).then(leader::Leadership::default);
        if self.leadership.is_some() {
            self.clock.begin_leading();
            self.context.meters.elections.add(1);
            self.record_founders();
            self.doubt_deliveries();
            // A new virtual host then runs the cluster's version from its first client on.
            self.consider_upgrade();
        }
        if before.0 != term_and_leader.0 {
            self.clock.voters.clear();
            self.election.begin_term();
        }
        if self.leader().is_some() {
            self.election.note_leader();
            self.tell_of_majority();
        }
        self.proposer.start_over();
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent) {
        match (event, self.leader()) {
            (PeerEvent::Connected, None) => self.start_fast_election(None),
            (PeerEvent::Connected, Some(leader)) if leader == peer => self.proposer.start_over(),
            (PeerEvent::Connected, _) => self.node.ping(),
            (PeerEvent::Reset | PeerEvent::Silent, Some(leader)) if leader == peer => {
                self.node.raft.become_follower(self.node.raft.term, raft::INVALID_ID);
                self.start_fast_election(Some(peer));
            }
            (PeerEvent::Reset, _) => self.node.report_unreachable(peer.0),
            (PeerEvent::Silent, _) => {}
        }
    }

    fn receive(&mut self, peer: NodeId, mut message: RaftMessage, blobs: Vec<Bytes>) {
        if !self.admit(peer, &mut message) || !blobs.is_empty() && self.is_disk_behind() {
            return;
        }
        let is_current = message.term >= self.node.raft.term;
        match message.kind {
            RaftKind::Append | RaftKind::Heartbeat if is_current => {
                self.clock.set(message.now);
                self.replica.needed_after.store(message.needed_after, Ordering::Relaxed);
            }
            RaftKind::VoteResponse if is_current => {
                self.clock.voters.insert(peer, message.now);
                if message.rejected.is_none() && !message.is_whole {
                    self.ahead.doubtful_term = message.term;
                }
            }
            RaftKind::AppendResponse | RaftKind::HeartbeatResponse if message.term == self.node.raft.term => {
                self.hear_follower(peer, &message);
                if self.reset_if_log_lost(peer, &message) {
                    return;
                }
            }
            RaftKind::SnapshotOffer if !self.reaches(message.log) => {
                if is_current {
                    let behind = ToCheckpointer::Behind { leader: peer, index: message.log.index };
                    self.replica.actors().checkpointer.send(behind);
                }
                return;
            }
            _ => {}
        }
        let may_reconfigure = !blobs.is_empty() && self.may_be_reconfigured(&blobs);
        let only_commits = message.kind == RaftKind::Append && blobs.is_empty();
        if let Some(message) = wire::to_raft(peer, self.context.id, message, blobs) {
            let _ = self.node.step(message);
        }
        only_commits.then(|| self.drop_repeated_answer());
        if may_reconfigure {
            self.handle_ready();
        }
    }

    fn reaches(&self, position: Position) -> bool {
        let log = &self.node.raft.raft_log;
        position.index <= log.committed || log.match_term(position.index, position.term)
    }
}

/// Passes on what raft-rs logs through slog, at a lower level, since it is very detailed.
struct ToTracing;

impl Drain for ToTracing {
    type Ok = ();
    type Err = slog::Never;

    fn log(&self, record: &Record, _: &OwnedKVList) -> Result<(), slog::Never> {
        match record.level() {
            Level::Critical | Level::Error => tracing::error!("raft: {}", record.msg()),
            Level::Warning | Level::Info => tracing::debug!("raft: {}", record.msg()),
            Level::Debug | Level::Trace => {}
        }
        Ok(())
    }
}
