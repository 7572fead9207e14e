//! The frames of an established peer connection.

use super::survey::Question;
use crate::archive::{Cursor, Decode, Malformed};
use crate::kinds::{kinds, put_field};
use crate::limits::ENTRY_BYTES_MAX;
use crate::log::Limit;
use crate::message::MessageRef;
use crate::{ChannelId, Digest, GroupId, Incarnation, LogTime, NodeId, Position, Unreadable};
use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

pub const FRAME_BYTES_MAX: usize = ENTRY_BYTES_MAX + (16 << 20);

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub head: Head,
    pub blobs: Vec<Bytes>,
}

kinds! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum Head {
        /// Keeps a peer connection alive.
        Ping {
            alarms: Alarms,
            /// Whether the sender is not to be handed any leadership.
            is_drained: bool,
            /// The sender's latest generation for this peer that is on its disk, or zero.
            generation: u64,
        } = 1,
        /// A Raft message, with one blob for each entry.
        Raft { group: GroupId, message: RaftMessage } = 2,
        /// A proposal for the leader, as the one blob. `oldest` is the sender's first unapplied number.
        /// It is void in any other term.
        Propose { group: GroupId, oldest: u64, term: u64 } = 3,

        /// A direct reply for one of the receiver's channels, as the one blob.
        Reply { group: GroupId, channel: ChannelId } = 6,
        Ask { id: u64, question: Question } = 7,
        /// The answer is the first blob.
        Told { id: u64 } = 8,
        /// How many the sender's clients have of all that is limited.
        Usage(Vec<(Limit, u64)>) = 9,
        /// How far a follower has received the log in this term, synced or not. A leader says that of a majority.
        Received { group: GroupId, position: Position } = 10,
        /// Goes with each ping, and does nothing.
        #[cfg(feature = "next-version")]
        Greeting = 200 since 3,
    }
}

/// The resources that a node is short of.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Alarms {
    pub disk: bool,
    pub memory: bool,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum RaftKind {
    Append,
    AppendResponse,
    Vote,
    VoteResponse,
    PreVote,
    PreVoteResponse,
    Heartbeat,
    HeartbeatResponse,
    /// Says that the log starts after `log`. A follower that is short of that fetches a snapshot outside Raft.
    SnapshotOffer,
    TimeoutNow,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct RaftMessage {
    pub kind: RaftKind,
    /// The sender's incarnation. A later one's answers are no sign that an earlier one lives.
    pub incarnation: Incarnation,
    pub term: u64,
    pub log: Position,
    pub commit: Position,
    /// The index that a refusal hints at.
    pub rejected: Option<u64>,
    /// Whether the leader itself asked for this election, to transfer leadership.
    pub transfer: bool,
    /// The term and time of the entries that follow `log`.
    pub entries: Vec<(u64, LogTime)>,
    /// What time the sender thinks it is.
    pub now: LogTime,
    /// From a leader: some follower still needs the entries after this one.
    pub needed_after: u64,
    /// Whether the sender's disk shows that it has forgotten nothing, so that it can vote.
    pub is_whole: bool,
    /// Whether the sender is serving, and has no reason to hand leadership on.
    pub would_lead: bool,
    /// The voters, in a heartbeat to a replica that is not whole.
    pub voters: Vec<NodeId>,
}

kinds! {
    #[derive(Clone, Debug, PartialEq)]
    pub enum Fetch {
        /// Which agreed checkpoint, at this index or later, can be had?
        Describe { at_least: u64 } = 1,
        Checkpoint { index: u64, offset: u64 } = 2,
        Messages(Vec<MessageRef>) = 3,
        /// The digest of these messages, by which the asker can tell whether its own are the same.
        Digest(Vec<MessageRef>) = 4,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub enum Fetched {
        /// A checkpoint, with the sender's term, which is no lower than the one in which it was committed.
        Described { info: CheckpointInfo, term: u64 } = 1,
        /// The blobs: one piece of the checkpoint, or one for each message.
        Data = 2,
        Unavailable = 3,
        Digest(Digest) = 4,
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckpointInfo {
    pub position: Position,
    pub time: LogTime,
    pub digest: Digest,
    pub len: u64,
}

impl From<Head> for Frame {
    fn from(head: Head) -> Self {
        Self { head, blobs: Vec::new() }
    }
}

impl Frame {
    /// Roughly what the frame takes in memory.
    pub fn weight(&self) -> usize {
        self.blobs.iter().map(|blob| blob.len() + 32).sum::<usize>() + 256
    }

    /// Writes all that precedes the blobs on the wire.
    pub fn write_prefix(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&[0; 8]);
        put_field(out, &self.head);
        out.extend_from_slice(&(self.blobs.len() as u32).to_be_bytes());
        self.blobs.iter().for_each(|blob| out.extend_from_slice(&(blob.len() as u32).to_be_bytes()));

        let mut crc = crc32fast::Hasher::new();
        crc.update(&out[start + 8..]);
        self.blobs.iter().for_each(|blob| crc.update(blob));
        let length = out.len() - start - 4 + self.blobs.iter().map(Bytes::len).sum::<usize>();
        out[start..start + 4].copy_from_slice(&(length as u32).to_be_bytes());
        out[start + 4..start + 8].copy_from_slice(&crc.finalize().to_be_bytes());
    }

    /// Parses what follows a frame's length.
    pub fn parse(bytes: &Bytes) -> Result<Self, Unreadable> {
        let mut input = Cursor(bytes);
        if input.u32()? != crc32fast::hash(input.0) {
            return Err(Malformed("peer frame: wrong CRC").into());
        }
        let head = Head::decode(input.long()?)?;
        let count = input.u32()? as usize;
        let mut lengths = Cursor(input.take(count.saturating_mul(4))?);
        let blobs = (0..count).map(|_| Ok(bytes.slice_ref(input.take(lengths.u32()? as usize)?)));
        Ok(Self { head, blobs: blobs.collect::<Result<_, Malformed>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_round_trips_and_any_flipped_bit_is_noticed() {
        let head = Head::Propose { group: GroupId(1), oldest: 7, term: 3 };
        let frame = Frame { head, blobs: vec![Bytes::from_static(b"one"), Bytes::new()] };
        let mut wire = Vec::new();
        frame.write_prefix(&mut wire);
        wire.extend_from_slice(b"one");
        let rest = Cursor(&wire).long().unwrap();
        assert_eq!(Frame::parse(&Bytes::copy_from_slice(rest)), Ok(frame));
        for bit in 0..rest.len() * 8 {
            let mut damaged = rest.to_vec();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Frame::parse(&damaged.into()).is_err());
        }
    }
}
