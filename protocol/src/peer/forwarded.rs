//! What a node that has no replica of a virtual host asks of one that has, each on a connection of its own.
//!
//! Every value is sent as its length, its CRC and its encoding. A [`ForwardedRequest`] is answered with whether it is taken.

use super::survey::ConnectionFacts;
use super::{Authority, Search};
use crate::archive::{Cursor, Decode, Encode, Malformed, put_long_with};
use crate::channel::{Event, Request};
use crate::kinds::kinds;
use crate::log::Serial;
use crate::machine::{Browsed, MessageState, Subject};
use crate::reading::Start;
use crate::{Epoch, Fault, GroupId, List, Name, Unreadable};
use rkyv::{Archive, Deserialize, Serialize};
use std::net::SocketAddr;

kinds! {
    #[derive(Clone, Debug)]
    pub enum ForwardedRequest {
        Group { group: GroupId, operation: Operation } = 1,
    }

    /// What a forwarded request asks of a Raft group.
    #[derive(Clone, Debug)]
    pub enum Operation {
        /// A client that has logged in and sent `connection.open`. Its bytes follow, both ways.
        Connection { facts: Box<ConnectionFacts>, authority: Authority } = 1,
        /// [`ChannelInput`] go one way, and lists of [`ChannelOutput`]s the other.
        Channel { user: Name, virtual_host: Name, authority: Authority, role: Role } = 2,
        /// Gets a topology summary of that part of the machine, if possible as of this index.
        TopologySummary { index: u64, subject: Subject } = 3,
        /// Gets `()` once these records, which are idempotent and need this version, have been applied.
        Commit { records: Vec<u8>, version: u32 } = 4,
        /// Gets a topology summary, then batches of messages with counts as `Ok(Some(_))`, up to `Ok(None)` or `Err`.
        Export = 5,
        /// Gets how many batches of this restore have been applied. Then takes batches up to `None`, and answers each.
        Import(Epoch) = 6,
        /// Gets the [`Shown`] messages, or why not.
        Browse { queue: Name, selection: Selection } = 7,
        /// Gets the virtual host's sums, if possible as of this index.
        Summary { index: u64, with_queues: bool } = 8,
        /// Gets each [`Found`](super::Found) as `Ok(Some(_))`, up to `Ok(None)` or `Err`.
        Search(Box<Search>) = 9,
    }

    /// Which of a queue's messages to show.
    #[derive(Clone, Debug)]
    pub enum Selection {
        Page { states: Vec<MessageState>, offset: u64, count: u64 } = 1,
        /// These messages, except those that are unacked.
        These(Vec<Serial>) = 2,
        /// A stream's messages from here on.
        From { start: Start, count: u64 } = 3,
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Shown {
    pub facts: Browsed,
    /// Milliseconds until a delayed message is due.
    pub wait: Option<u64>,
    /// When an unacked message was delivered, in milliseconds since 1970.
    pub held_since: Option<u64>,
    /// A stream's message has an offset, and a time in milliseconds since 1970.
    pub place: Option<(u64, u64)>,
    pub stored: Vec<u8>,
}

/// On whose behalf a channel acts.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A client, with the address that it connected from.
    User(SocketAddr),
    /// The application that embeds the broker. It needs no permissions, and its channels outlive their errors.
    Application,
    /// Like `Application`, but nothing intercepts its publishes, since a hook that published would wait for itself.
    Plugin,
}

impl Role {
    pub fn remote(self) -> Option<SocketAddr> {
        if let Self::User(remote) = self { Some(remote) } else { None }
    }

    pub fn is_user(self) -> bool {
        self.remote().is_some()
    }
}

kinds! {
    #[derive(Clone, Debug)]
    pub enum ChannelInput {
        Batch(List<Request>) = 1,
        /// The deliveries with this receipt have been taken, so their consumer may have more.
        Taken(u64) = 2,
        Close = 3,
    }

    #[derive(Clone, Debug)]
    pub enum ChannelOutput {
        /// An event, with a receipt if its consumer's credit waits for it to be taken.
        Event { event: Event, receipt: Option<u64> } = 1,
        /// The last output. With no fault, all that was asked has been applied.
        Ended(Option<Fault>) = 2,
    }
}

pub fn seal(value: &impl Encode) -> Vec<u8> {
    let (bytes, mut out) = (value.encode(), Vec::new());
    put_long_with(&mut out, |out| {
        out.extend_from_slice(&crc32fast::hash(&bytes).to_be_bytes());
        out.extend_from_slice(&bytes);
    });
    out
}

/// Parses what follows the length.
pub fn unseal<T: Decode>(bytes: &[u8]) -> Result<T, Unreadable> {
    let mut input = Cursor(bytes);
    if input.u32()? == crc32fast::hash(input.0) {
        T::decode(input.0)
    } else {
        Err(Malformed("forwarded request: wrong CRC").into())
    }
}
