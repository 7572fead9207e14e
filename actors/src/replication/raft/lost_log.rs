//! Lets a replica take part safely after some of its log has been lost, which Raft assumes never happens.
//!
//! The floor is how far the log had reached. Until it is back there, the replica does not stand, and votes only for
//! logs that reach the floor: the same votes as it would have given before. If even that is not known, it does not vote
//! at all, and follows no leader that counts on it until enough voters have told it their terms. A new replica of an
//! old Raft group begins that way too, since the node may have had one before.

use super::Driver;
use lockstep_protocol::peer::{RaftKind, RaftMessage};
use lockstep_protocol::{NodeId, Position};
use raft::eraftpb::{Message, MessageType};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

pub(super) struct LostLog {
    pub floor: Position,
    respondents: BTreeSet<NodeId>,
    /// A leader's term, and who it says the voters are.
    claim: Option<(u64, Vec<NodeId>)>,
}

impl LostLog {
    pub fn new(floor: Position) -> Self {
        Self { floor, respondents: BTreeSet::new(), claim: None }
    }
}

impl Driver {
    pub(super) fn is_short_of_floor(&self) -> bool {
        self.last() < self.lost_log.floor
    }

    /// Updates the floor. A lost directory or an old copy comes to light only when a peer that knows better connects.
    pub(super) fn check_history(&mut self) {
        if self.proposer.is_registered {
            // The registration came after all that earlier incarnations had acknowledged, and it is in this log.
            self.lost_log.floor = Position::default();
        } else if self.lost_log.floor != Position::UNKNOWN && self.context.history_lost.load(Ordering::SeqCst)
            // Nobody can overrule a group of one, or catch it up.
            && !(self.is_alone() && self.last().index > 0)
        {
            self.lost_log.floor = Position::UNKNOWN;
            self.node.raft.become_follower(self.node.raft.term, raft::INVALID_ID);
            self.follow_leader_change();
        }
    }

    /// Whether this replica may once have helped to elect a later leader that the respondents so far do not know of.
    fn lacks_terms(&self, term: u64) -> bool {
        let LostLog { floor, respondents, claim } = &self.lost_log;
        let is_confirmed = |(claimed, voters): &(u64, Vec<NodeId>)| {
            // Enough to meet any majority of these voters, or of a configuration that differs from them by one.
            let needed = (voters.len() / 2 + 1).min(voters.len().saturating_sub(1));
            let heard = voters.iter().filter(|voter| respondents.contains(voter)).count();
            *claimed == term && (!voters.contains(&self.context.id) || heard >= needed)
        };
        *floor == Position::UNKNOWN && !claim.as_ref().is_some_and(is_confirmed)
    }

    /// Asks the voters for their terms, by a pre-vote for the first term: it changes nothing, and is refused with one.
    pub(super) fn ask_for_terms(&mut self) {
        if let Some((_, voters)) = self.lost_log.claim.clone().filter(|(term, _)| self.lacks_terms(*term)) {
            let msg_type = MessageType::MsgRequestPreVote;
            for peer in Vec::from_iter(voters.into_iter().filter(|voter| *voter != self.context.id)) {
                self.send(Message { msg_type, to: peer.0, term: 1, ..Message::default() });
            }
        }
    }

    /// Whether Raft may see the message.
    pub(super) fn admit(&mut self, peer: NodeId, message: &mut RaftMessage) -> bool {
        let (floor, term, last) = (self.lost_log.floor, self.node.raft.term, self.last());
        match message.kind {
            RaftKind::Vote | RaftKind::PreVote => {
                last >= floor || floor != Position::UNKNOWN && (message.log >= floor || message.term < term)
            }
            RaftKind::PreVoteResponse => {
                self.lost_log.respondents.insert(peer);
                // raft-rs ignores an answer from a node that is not in its configuration.
                if floor == Position::UNKNOWN && message.rejected.is_some() && message.term > term {
                    self.node.raft.become_follower(message.term, raft::INVALID_ID);
                }
                true
            }
            RaftKind::TimeoutNow => last >= floor && self.is_voter(),
            RaftKind::Append | RaftKind::SnapshotOffer => !self.lacks_terms(message.term),
            RaftKind::Heartbeat => {
                if floor == Position::UNKNOWN && message.term >= term && !message.voters.is_empty() {
                    self.lost_log.claim = Some((message.term, std::mem::take(&mut message.voters)));
                }
                let claimed = message.commit.index;
                // The claim rests on what the leader remembers of this log, so only an append can bear it out.
                let is_doubted = claimed > last.index || last < floor;
                if is_doubted {
                    message.commit.index = 0;
                }
                // A refusal brings that append, which in an idle group nothing else would.
                if is_doubted && claimed > self.node.raft.raft_log.committed && message.term == term {
                    self.send(Message {
                        msg_type: MessageType::MsgAppendResponse,
                        to: peer.0,
                        term,
                        index: claimed,
                        reject: true,
                        reject_hint: last.index.min(claimed - 1),
                        ..Message::default()
                    });
                }
                true
            }
            RaftKind::AppendResponse | RaftKind::HeartbeatResponse | RaftKind::VoteResponse => true,
        }
    }

    /// As leader, starts over with a follower that has less than it acknowledged. raft-rs would not believe it.
    pub(super) fn reset_if_log_lost(&mut self, peer: NodeId, message: &RaftMessage) -> bool {
        let (Some(hint), Some(_)) = (message.rejected, &self.leadership) else { return false };
        let Some(progress) = self.node.raft.mut_prs().get_mut(peer.0).filter(|it| hint < it.matched) else {
            return false;
        };
        progress.matched = 0;
        progress.become_probe();
        (progress.next_idx, progress.recent_active) = (hint + 1, true);
        self.node.raft.send_append(peer.0);
        true
    }
}
