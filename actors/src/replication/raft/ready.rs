//! Carries out what Raft has decided: writes, sends, and releases committed entries. No promise leaves before its sync.

use super::{APPEND_BYTES_MAX, Driver, wire};
use crate::replication::writer::Writer;
use crate::runtime::spawn_task;
use crate::shared::replica::{Replica, ToApplier, ToRaft};
use lockstep_protocol::log::Entry;
use lockstep_protocol::peer::{Frame, Head, RaftKind};
use lockstep_protocol::{NodeId, Position};
use lockstep_storage::Append;
use raft::eraftpb::{Message, MessageType};
use raft::{Ready, SnapshotStatus};
use std::collections::VecDeque;
use std::sync::Arc;

pub(super) struct Writes {
    writer: Arc<Writer>,
    unsynced: VecDeque<Write>,
    written_floor: Position,
    pub synced_floor: Position,
    synced_term: u64,
    /// For how many ticks a sync has been under way.
    pub stalled_ticks: u64,
}

struct Write {
    number: u64,
    /// The last `Ready` that waits for nothing but this write.
    last_ready: u64,
    bytes: usize,
    floor: Position,
    term: u64,
    /// The messages that may be sent only once this write is synced.
    promises: Vec<Message>,
}

impl Writes {
    pub fn new(writer: Arc<Writer>, floor: Position, synced_term: u64) -> Self {
        Self {
            writer,
            unsynced: VecDeque::new(),
            written_floor: floor,
            synced_floor: floor,
            synced_term,
            stalled_ticks: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.unsynced.is_empty()
    }

    pub fn unsynced_bytes(&self) -> usize {
        self.unsynced.iter().map(|write| write.bytes).sum()
    }
}

impl Driver {
    pub(super) fn handle_ready(&mut self) {
        while self.node.has_ready() || self.writes.written_floor != self.lost_log.floor {
            let mut ready = self.node.ready();
            let first_new = ready.entries().first().map_or(u64::MAX, |entry| entry.index);
            if self.node.store().ahead().is_some_and(|last| first_new <= last.index) {
                self.ahead.is_wrong = true;
                return self.replica.restart("it has delivered ahead of an entry that a crash has lost");
            }
            let (number, mut at_once, persisted) =
                (ready.number(), ready.take_messages(), ready.take_persisted_messages());
            // A sole voter leads before its term is synced, so after a crash it could lead that term with other entries.
            // Its learners must not have the first ones. A later heartbeat makes up for what is dropped.
            if self.writes.synced_term < self.node.raft.term {
                at_once.clear();
            }
            self.write(&mut ready);
            let committed = ready.committed_entries().last().map(|entry| entry.index);
            self.node.advance_append_async(ready);
            self.follow_configuration();
            if let Some(index) = committed {
                self.node.mut_store().release_through(index);
                self.node.advance_apply_to(index);
                self.replica.actors().applier.send(ToApplier::Committed(index));
            }
            let (harmless, mut promises): (Vec<_>, Vec<_>) = persisted.into_iter().partition(promises_nothing);
            promises.iter().for_each(|promise| self.note_receipt(promise));
            match self.writes.unsynced.back_mut() {
                Some(write) => {
                    write.last_ready = number;
                    write.promises.append(&mut promises);
                    // While a sync hangs, each heartbeat leads to the same answer again.
                    write.promises.dedup();
                }
                None => self.node.on_persist_ready(number),
            }
            at_once.into_iter().chain(harmless).chain(promises).for_each(|message| self.send(message));
        }
        self.run_ahead();
        self.start_reads();
        let (log, mut status) = (&self.node.raft.raft_log, self.replica.status.lock());
        (status.last_index, status.last_written, status.committed) = (log.last_index(), log.persisted, log.committed);
        (status.last_term, status.has_lost_log) = (log.last_term(), self.is_short_of_floor());
    }

    fn write(&mut self, ready: &mut Ready) {
        let floor = self.lost_log.floor;
        if std::mem::replace(&mut self.writes.written_floor, floor) == floor && !ready.must_sync() {
            return;
        }
        let entries: Vec<_> = ready.take_entries().into_iter().map(wire::entry_from_raft).collect();
        self.node.mut_store().extend(&entries);
        entries.iter().for_each(|entry| self.clock.see_entry(entry.time));
        let (number, bytes) = (ready.number(), entries.iter().map(Entry::weight).sum());
        let state = self.node.raft.hard_state();
        self.writes.unsynced.push_back(Write {
            number,
            last_ready: number,
            bytes,
            floor,
            term: state.term,
            promises: Vec::new(),
        });
        let (time, wall_millis) = (self.clock.now(), self.context.platform.wall_millis());
        let append =
            Append { entries, term: state.term, vote: state.vote, commit: state.commit, floor, time, wall_millis };
        self.writes.writer.write(number, append);
    }

    pub(super) fn on_synced(&mut self, number: u64) {
        self.writes.stalled_ticks = 0;
        while let Some(write) = self.writes.unsynced.pop_front_if(|write| write.number <= number) {
            (self.writes.synced_floor, self.writes.synced_term) = (write.floor, write.term);
            self.node.on_persist_ready(write.last_ready);
            for message in write.promises {
                self.send(message);
            }
        }
    }

    pub(super) fn send(&mut self, message: Message) {
        let peer = NodeId(message.to);
        let Some((message, blobs)) = self.to_wire(message) else { return };
        let (kind, is_refusal) = (message.kind, message.rejected.is_some());
        let is_sent =
            self.context.peers.send(peer, Frame { head: Head::Raft { group: self.replica.group, message }, blobs });
        match kind {
            // The follower fetches the snapshot in its own time. Meanwhile the offer is repeated with each heartbeat.
            RaftKind::SnapshotOffer => self.node.report_snapshot(peer.0, SnapshotStatus::Failure),
            RaftKind::Append if !is_sent => self.node.report_unreachable(peer.0),
            RaftKind::PreVoteResponse if !is_refusal => self.election.hold_back(),
            _ => {}
        }
    }

    fn start_reads(&mut self) {
        let (last, bytes_max) = (self.node.raft.raft_log.applied, self.context.settings.scaled(APPEND_BYTES_MAX));
        for first in self.node.mut_store().take_wanted() {
            let (platform, replica) = (self.context.platform.clone(), self.replica.clone());
            let mut answer = ReadAnswer { replica: replica.clone(), first, entries: Vec::new() };
            spawn_task(&self.myself, async move {
                let store = replica.store.clone();
                match platform.blocking(move || store.entries(first..=last, bytes_max)).await {
                    Ok(entries) => answer.entries = entries,
                    Err(error) => replica.fail(error),
                }
                drop(answer);
            });
        }
    }

    /// Sends old entries to followers. If they have been collected, a later heartbeat leads to a snapshot offer.
    pub(super) fn on_read(&mut self, first: u64, entries: Vec<Entry>) {
        self.node.mut_store().reading.remove(&first);
        if entries.is_empty() || self.leadership.is_none() {
            return;
        }
        self.node.mut_store().read = entries.into();
        for peer in self.peers() {
            if self.node.raft.prs().get(peer.0).is_some_and(|progress| progress.next_idx == first) {
                // The second call asks for the next read, so that it overlaps with sending this one.
                self.node.raft.send_append(peer.0);
                self.node.raft.send_append(peer.0);
            }
        }
        self.node.mut_store().read.clear();
    }
}

/// The result of a read. It is sent when it is dropped, so that a read that dies is not waited for.
struct ReadAnswer {
    replica: Arc<Replica>,
    first: u64,
    entries: Vec<Entry>,
}

impl Drop for ReadAnswer {
    fn drop(&mut self) {
        self.replica.actors().raft.send(ToRaft::Read(self.first, std::mem::take(&mut self.entries)));
    }
}

/// Whether the message need not wait for the disk. Because of these, a slow sync causes no election.
fn promises_nothing(message: &Message) -> bool {
    use MessageType::*;
    matches!(message.msg_type, MsgHeartbeatResponse | MsgRequestPreVote | MsgRequestPreVoteResponse)
}
