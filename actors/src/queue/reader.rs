//! Gets a consumer its message bodies: from the replica's cache at once, or from disk through the queue actor.

use crate::runtime::{BoxFuture, RESTART_DELAY};
use crate::shared::replica::{Load, Loaded, Replica, ToQueues};
use bytes::Bytes;
use lockstep_protocol::QueueId;
use lockstep_protocol::message::{MessageRef, Span};
use lockstep_storage::Bodies;
use std::sync::Arc;
use tokio::sync::oneshot;

/// How many spans one load may name, and how many messages are looked through to find them.
const SPANS_MAX: usize = 256;
const LOOKAHEAD: usize = 8192;

pub(crate) struct BodyReader {
    replica: Arc<Replica>,
    /// What the queue actor last read. The cache could lose it before it is used.
    pub loaded: Loaded,
    /// The span of the last message, which the next is likely to share.
    last: Option<(Span, Option<Bodies>)>,
}

pub(crate) enum Body {
    Stored(Bytes),
    /// The message was settled or requeued, and its space has been collected.
    Collected,
    OnDisk,
}

impl BodyReader {
    pub fn new(replica: Arc<Replica>) -> Self {
        Self { replica, loaded: Loaded::new(), last: None }
    }

    #[inline]
    pub fn get(&mut self, message: MessageRef) -> Body {
        let span = message.span();
        if self.last.as_ref().is_none_or(|(last, _)| *last != span) {
            let found = self.loaded.get(&span).cloned().or_else(|| self.replica.cache.bodies(span).map(Some));
            self.last = found.map(|bodies| (span, bodies));
        }
        let Some((_, bodies)) = &self.last else { return Body::OnDisk };
        bodies.as_ref().and_then(|bodies| bodies.get(message)).map_or(Body::Collected, Body::Stored)
    }

    /// Has the queue actor read the first of these messages, and ahead of it. The result belongs in `loaded`.
    pub fn load(&self, queue: QueueId, upcoming: impl Iterator<Item = MessageRef>) -> BoxFuture<'static, Loaded> {
        let mut spans = Vec::from_iter(upcoming.take(LOOKAHEAD).map(|message| message.span()));
        spans.dedup();
        spans.truncate(SPANS_MAX);
        let (asker, answer) = oneshot::channel();
        let load = Load { replica: self.replica.clone(), queue, spans, asker };
        self.replica.supervisors.queue.send(ToQueues::Load(load));
        Box::pin(async {
            let loaded = answer.await;
            if loaded.is_err() {
                // The queue actor has died, and its successor is asked after a pause.
                tokio::time::sleep(RESTART_DELAY).await;
            }
            loaded.unwrap_or_default()
        })
    }

    /// Frees memory before a wait. The next message stays, so that no load is in vain however long the wait.
    pub fn release_all_but(&mut self, next: Option<MessageRef>) {
        self.loaded.retain(|span, _| Some(*span) == next.map(|next| next.span()));
        self.last = None;
    }
}
