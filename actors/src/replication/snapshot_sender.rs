//! Serves snapshots to peers. They pull them piece by piece, so nothing is kept here for them but a pin.

use crate::runtime::{Address, Behaviour, spawn};
use crate::shared::context::Context;
use crate::shared::replica::{FetchRequest, Replica};
use bytes::Bytes;
use lockstep_protocol::peer::{Fetch, Fetched};
use lockstep_storage::Result;
use ractor::ActorCell;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// The most that one request asks for, unless one message is more.
pub(super) const PIECE_BYTES: usize = 1 << 20;

/// How long after a peer's last request nothing is collected.
pub(super) const PIN: Duration = Duration::from_secs(10);

struct SnapshotSender {
    context: Arc<Context>,
    replica: Arc<Replica>,
}

pub(super) fn start(parent: &ActorCell, context: Arc<Context>, replica: Arc<Replica>) -> Address<FetchRequest> {
    spawn(Some(parent), |_| SnapshotSender { context, replica })
}

impl Behaviour for SnapshotSender {
    type Message = FetchRequest;

    async fn handle(&mut self, FetchRequest { fetch, asker }: FetchRequest) {
        let answer = match self.find(fetch).await {
            Ok(Some(found)) => {
                *self.replica.pinned_until.lock() = Some(Instant::now() + PIN);
                found
            }
            // An idle group has no write that would bring the restart about.
            Err(error) if self.replica.store.needs_reopening_after(&error) => return self.replica.fail(error),
            Err(error) => {
                tracing::warn!("cannot serve a snapshot: {error}");
                (Fetched::Unavailable, Vec::new())
            }
            Ok(None) => (Fetched::Unavailable, Vec::new()),
        };
        let _ = asker.send(answer);
    }
}

impl SnapshotSender {
    async fn find(&self, fetch: Fetch) -> Result<Option<(Fetched, Vec<Bytes>)>> {
        let (store, platform) = (self.replica.store.clone(), &self.context.platform);
        let blobs = match fetch {
            Fetch::Describe { at_least } => {
                let base = store.base().map(|base| base.info).filter(|info| info.position.index >= at_least);
                return Ok(base.map(|info| (Fetched::Described { info, term: self.replica.status().term }, Vec::new())));
            }
            Fetch::Checkpoint { index, offset } => {
                let len = self.context.settings.scaled(PIECE_BYTES) as u64;
                platform.blocking(move || store.read_checkpoint(index, offset, len)).await?.map(|piece| vec![piece])
            }
            Fetch::Digest(references) => {
                let digest = platform.blocking(move || store.digest(&references)).await?;
                return Ok(digest.map(|digest| (Fetched::Digest(digest), Vec::new())));
            }
            Fetch::Messages(references) => platform.blocking(move || store.messages(&references)).await?,
        };
        Ok(blobs.map(|blobs| (Fetched::Data, blobs)))
    }
}
