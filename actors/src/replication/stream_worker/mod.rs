//! The stream worker, which rewrites chunks while this replica leads: it merges small ones, and compacts streams by key.
//!
//! A rewrite goes through the log, so every replica keeps the same messages. The worker may die at any point.

mod compact;
mod merge;

use crate::runtime::spawn_task;
use crate::shared::context::Context;
use crate::shared::replica::{Batch, Replica};
use lockstep_protocol::log::{Chunk, Item, Replaced, RewriteDraft};
use lockstep_protocol::machine::{Machine, StreamView};
use lockstep_protocol::{Name, QueueId};
use ractor::ActorCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(1);

/// About how much is rewritten at a time.
const PIECE_BYTES: usize = 512 << 10;

struct StreamWorker {
    context: Arc<Context>,
    replica: Arc<Replica>,
    /// The offset of each stream up to which nothing is left to merge.
    merged: BTreeMap<QueueId, u64>,
}

/// Consecutive chunks of a stream, as of one revision.
struct Piece {
    id: QueueId,
    name: Name,
    revision: u64,
    chunks: Vec<Chunk>,
}

/// Why work on a stream has ended early. It is taken up again in a later round.
struct Interrupted;

pub(super) fn start(parent: &ActorCell, context: Arc<Context>, replica: Arc<Replica>) -> ActorCell {
    let mut worker = StreamWorker { context, replica, merged: BTreeMap::new() };
    spawn_task(parent, async move {
        worker.replica.streams.are_used.wait(|are_used| are_used.then_some(())).await;
        loop {
            tokio::time::sleep(INTERVAL).await;
            while worker.replica.leads() && worker.replica.is_serving() && worker.go_round().await {}
        }
    })
}

/// How long a time one rewritten chunk may span. Retention drops whole chunks, so it is a small part of the age that is kept.
fn span_max(view: StreamView) -> u64 {
    view.retention.max_age.map_or(u64::MAX, |age| age / 10)
}

impl Piece {
    fn of(view: StreamView, chunks: Vec<Chunk>) -> Self {
        Self { id: view.id, name: view.name.clone(), revision: view.stream.totals().revision, chunks }
    }
}

impl StreamWorker {
    /// Looks at every stream once. Returns whether there is more to do at once.
    async fn go_round(&mut self) -> bool {
        let Some(state) = self.replica.inspect(Machine::clone).await else { return false };
        let (context, merged) = (self.context.clone(), std::mem::take(&mut self.merged));
        let survey = move || {
            let find = |view: StreamView| {
                let merged = merged.get(&view.id).copied().unwrap_or(0);
                let compaction = compact::plan(view, context.platform.wall_millis());
                (view.id, merged, merge::is_due(view, merged, &context.settings), compaction)
            };
            Vec::from_iter(state.host().into_iter().flat_map(|host| host.streams()).map(find))
        };
        let mut has_more = false;
        for (id, mut merged, is_merge_due, compaction) in self.context.platform.blocking(survey).await {
            if let Some(plan) = compaction {
                // Compacting leaves small chunks anywhere, so merging starts over.
                merged = self.compact(id, plan).await.map_or(merged, |()| 0);
            }
            has_more |= is_merge_due && self.merge(id, &mut merged).await.unwrap_or(false);
            self.merged.insert(id, merged);
        }
        has_more
    }

    /// Looks at a stream as it is now. All that `read` sees is on this node's disk by the time that this resolves.
    async fn look<T: Send + 'static>(
        &self,
        id: QueueId,
        read: impl FnOnce(StreamView) -> T + Send + 'static,
    ) -> Result<T, Interrupted> {
        let read = move |machine: &Machine| Some((read(machine.host()?.stream(id)?), machine.position().index));
        let (found, index) =
            self.replica.inspect(read).await.flatten().filter(|_| self.replica.leads()).ok_or(Interrupted)?;
        self.replica.reach(index).await;
        Ok(found)
    }

    /// Folds the items of these chunks into `state`, on a thread that may block.
    async fn fold<T: Send + 'static>(
        &self,
        chunks: &[Chunk],
        mut state: T,
        take: impl Fn(&mut T, Item) + Send + 'static,
    ) -> Result<T, Interrupted> {
        let (replica, chunks) = (self.replica.clone(), chunks.to_vec());
        let read = move || Ok(replica.read_chunks(&chunks, |item| take(&mut state, item))?.then_some(state));
        let read = self.context.platform.blocking(read).await;
        read.map_err(|error| self.replica.fail(error)).ok().flatten().ok_or(Interrupted)
    }

    /// Proposes the draft in place of the piece. Returns whether the stream took it, and had not changed there.
    async fn replace(
        &self,
        Piece { id, name, revision, chunks }: Piece,
        mut draft: RewriteDraft,
    ) -> Result<bool, Interrupted> {
        let offsets = chunks[0].first..chunks[chunks.len() - 1].end;
        let (next_revision, mut records) = (u64::from_be_bytes(self.context.platform.random()), Vec::new());
        (draft.head.stream, draft.head.replaces) =
            (name, Some(Replaced { stream: id, offsets, revision, next_revision }));
        draft.finish(&mut records);
        self.replica.commit(Batch::charged(records, &self.replica.publish_budget)).await;
        self.look(id, move |view| view.stream.totals().revision == next_revision).await
    }
}
