//! Converts between raft-rs's protobuf types and Lockstep's own. No protobuf is ever parsed.

use super::Driver;
use bytes::Bytes;
use lockstep_protocol::log::{Configuration, Entry};
use lockstep_protocol::peer::{RaftKind, RaftMessage};
use lockstep_protocol::{Incarnation, LogTime, NodeId, Position};
use raft::eraftpb::{self, ConfState, Message, MessageType};
use std::sync::atomic::Ordering;

const KINDS: [(RaftKind, MessageType); 10] = [
    (RaftKind::Append, MessageType::MsgAppend),
    (RaftKind::AppendResponse, MessageType::MsgAppendResponse),
    (RaftKind::Heartbeat, MessageType::MsgHeartbeat),
    (RaftKind::HeartbeatResponse, MessageType::MsgHeartbeatResponse),
    (RaftKind::Vote, MessageType::MsgRequestVote),
    (RaftKind::VoteResponse, MessageType::MsgRequestVoteResponse),
    (RaftKind::PreVote, MessageType::MsgRequestPreVote),
    (RaftKind::PreVoteResponse, MessageType::MsgRequestPreVoteResponse),
    (RaftKind::SnapshotOffer, MessageType::MsgSnapshot),
    (RaftKind::TimeoutNow, MessageType::MsgTimeoutNow),
];

pub(super) fn members(configuration: &Configuration) -> ConfState {
    let [voters, learners] =
        [&configuration.voters, &configuration.learners].map(|nodes| nodes.iter().map(|id| id.0).collect());
    ConfState { voters, learners, ..ConfState::default() }
}

pub(super) fn offer(position: Position, members: ConfState) -> eraftpb::Snapshot {
    let mut snapshot = eraftpb::Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (position.index, position.term);
    metadata.set_conf_state(members);
    snapshot
}

/// Converts an entry for raft-rs. The time travels as the entry's context.
pub(super) fn entry_to_raft(entry: &Entry) -> eraftpb::Entry {
    let context = Bytes::copy_from_slice(&entry.time.0.to_be_bytes());
    eraftpb::Entry { index: entry.index, term: entry.term, data: entry.data.clone(), context, ..Default::default() }
}

pub(super) fn entry_from_raft(entry: eraftpb::Entry) -> Entry {
    let time = LogTime(entry.context[..].try_into().map_or(0, u64::from_be_bytes));
    Entry { index: entry.index, term: entry.term, time, data: entry.data }
}

impl Driver {
    /// Converts a message of raft-rs, and adds what every message says about its sender.
    pub(super) fn to_wire(&self, mut message: Message) -> Option<(RaftMessage, Vec<Bytes>)> {
        let needs_voters = message.msg_type == MessageType::MsgHeartbeat && !self.follower(NodeId(message.to)).is_whole;
        let (kind, _) = *KINDS.iter().find(|(_, kind)| *kind == message.msg_type)?;
        let entries = message.take_entries().into_iter().map(entry_from_raft);
        let (entries, blobs) = entries.map(|entry| ((entry.term, entry.time), entry.data)).unzip();
        let start = message.get_snapshot().get_metadata();
        let head = RaftMessage {
            kind,
            term: message.term,
            log: match kind {
                RaftKind::SnapshotOffer => Position { term: start.term, index: start.index },
                _ => Position { term: message.log_term, index: message.index },
            },
            commit: Position { term: message.commit_term, index: message.commit },
            rejected: message.reject.then_some(message.reject_hint),
            transfer: message.context == raft::CAMPAIGN_TRANSFER,
            entries,
            // What this node's clients hold is of no use to them while nothing is applied here.
            incarnation: if self.is_disk_stuck() { Incarnation::default() } else { self.replica.incarnation },
            now: self.clock.now(),
            needed_after: self.replica.needed_after.load(Ordering::Relaxed),
            is_whole: match kind {
                // Until it has registered, it may lack entries that its last incarnation had received and not synced.
                RaftKind::VoteResponse => self.proposer.is_registered,
                _ => !self.is_short_of_floor() && self.last() >= self.writes.synced_floor,
            },
            would_lead: self.would_lead(),
            voters: self.in_force.configuration.voters.iter().copied().filter(|_| needs_voters).collect(),
        };
        Some((head, blobs))
    }
}

pub(super) fn to_raft(from: NodeId, to: NodeId, head: RaftMessage, blobs: Vec<Bytes>) -> Option<Message> {
    // raft-rs takes a message without a term for one of its own.
    if head.entries.len() != blobs.len() || head.term == 0 {
        return None;
    }
    let entries = head.entries.into_iter().zip(blobs).zip(head.log.index + 1..);
    let entries = entries.map(|(((term, time), data), index)| entry_to_raft(&Entry { index, term, time, data }));
    let mut message = Message {
        msg_type: KINDS.iter().find(|(kind, _)| *kind == head.kind)?.1,
        from: from.0,
        to: to.0,
        term: head.term,
        log_term: head.log.term,
        index: head.log.index,
        commit: head.commit.index,
        commit_term: head.commit.term,
        reject: head.rejected.is_some(),
        reject_hint: head.rejected.unwrap_or(0),
        context: if head.transfer { Bytes::from_static(raft::CAMPAIGN_TRANSFER) } else { Bytes::new() },
        entries: entries.collect(),
        ..Message::default()
    };
    if head.kind == RaftKind::SnapshotOffer {
        // Only an offer that the log already reaches gets this far, and raft-rs reads nothing but that it is included.
        message.set_snapshot(offer(head.log, members(&Configuration::of([to]))));
    }
    Some(message)
}
