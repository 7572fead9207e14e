//! The requests for a snapshot that are on their way to one peer. Their answers are taken in order.

use crate::cluster::peers;
use crate::shared::context::Context;
use bytes::Bytes;
use lockstep_protocol::archive::{Decode, Encode};
use lockstep_protocol::peer::{CheckpointInfo, Fetch, Fetched, Question};
use lockstep_protocol::{GroupId, NodeId};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::timeout;

/// How long an answer may take. It grows with each attempt, so that a slow piece gets through in the end.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT_MAX: Duration = Duration::from_secs(60);
/// How much may be asked for and not yet taken. It keeps a disk busy across a round trip of 50 ms.
const WINDOW_BYTES: usize = 48 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the peer stopped answering")]
    Peer,
    #[error("the peer no longer has it")]
    Unavailable,
    #[error("there is no room for it")]
    NoRoom,
    #[error(transparent)]
    Disk(#[from] lockstep_storage::Error),
}

pub(super) struct Pipeline {
    context: Arc<Context>,
    group: GroupId,
    peer: NodeId,
    time_limit: Duration,
    /// The open requests, each with about the size of its answer.
    requests: VecDeque<(oneshot::Receiver<Vec<Bytes>>, usize)>,
    bytes: usize,
}

impl Pipeline {
    pub fn new(context: Arc<Context>, group: GroupId, attempt: u32) -> Self {
        let time_limit = ANSWER_TIMEOUT_MAX.min(ANSWER_TIMEOUT * attempt);
        Self { context, group, peer: NodeId::default(), time_limit, requests: VecDeque::new(), bytes: 0 }
    }

    /// Begins afresh with this peer. Returns its checkpoint and its term.
    pub async fn describe(&mut self, peer: NodeId, at_least: u64) -> Result<(CheckpointInfo, u64), Failure> {
        (self.peer, self.requests, self.bytes) = (peer, VecDeque::new(), 0);
        self.ask(Fetch::Describe { at_least }, 0)?;
        match timeout(ANSWER_TIMEOUT, self.next()).await.map_err(|_| Failure::Peer)?? {
            (Fetched::Described { info, term }, _) => Ok((info, term)),
            _ => Err(Failure::Peer),
        }
    }

    /// Keeps the peer from collecting while nothing else is asked of it.
    pub fn renew_pin(&self, at_least: u64) -> Result<(), Failure> {
        self.send(Fetch::Describe { at_least }).map(drop)
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.bytes < self.context.settings.scaled(WINDOW_BYTES)
    }

    /// Sends a request. `bytes` is about the size of the answer.
    pub fn ask(&mut self, request: Fetch, bytes: usize) -> Result<(), Failure> {
        self.requests.push_back((self.send(request)?, bytes));
        self.bytes += bytes;
        Ok(())
    }

    /// Puts messages that were found on this node in the place of an answer.
    pub fn supply(&mut self, messages: Vec<Bytes>, bytes: usize) {
        let (found, answer) = oneshot::channel();
        let _ = found.send([Fetched::Data.encode().into()].into_iter().chain(messages).collect());
        self.requests.push_back((answer, bytes));
        self.bytes += bytes;
    }

    /// The answer to the oldest request.
    pub async fn next(&mut self) -> Result<(Fetched, Vec<Bytes>), Failure> {
        let (answer, bytes) = self.requests.pop_front().ok_or(Failure::Peer)?;
        self.bytes -= bytes;
        let mut blobs =
            timeout(self.time_limit, answer).await.ok().and_then(Result::ok).unwrap_or_default().into_iter();
        match blobs.next().and_then(|head| Fetched::decode(&head).ok()).ok_or(Failure::Peer)? {
            Fetched::Unavailable => Err(Failure::Unavailable),
            fetched => Ok((fetched, blobs.collect())),
        }
    }

    fn send(&self, request: Fetch) -> Result<oneshot::Receiver<Vec<Bytes>>, Failure> {
        peers::ask(&self.context, self.peer, Question::Fetch { group: self.group, request }).ok_or(Failure::Peer)
    }
}
