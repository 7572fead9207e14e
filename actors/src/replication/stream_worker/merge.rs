//! Merges runs of small chunks, so that a stream's memory follows its bytes and not the number of its appends.

use super::{Interrupted, PIECE_BYTES, Piece, StreamWorker, span_max};
use crate::shared::settings::Settings;
use lockstep_protocol::QueueId;
use lockstep_protocol::log::{Chunk, RewriteDraft};
use lockstep_protocol::machine::StreamView;

/// A chunk of this size is left alone. It takes about a five-hundredth of that in memory.
const SMALL_BYTES: usize = 32 << 10;

/// Shorter runs are not worth writing again. At the end of a stream a run is still growing, so it has to be longer.
const RUN_MIN: usize = 8;
const LAST_RUN_MIN: usize = 256;

/// How many chunks are looked at, and so merged, at a time.
const SCAN_MAX: usize = 4096;

/// How many pieces one stream has rewritten before the next has its turn.
const PIECES_PER_TURN: usize = 16;

pub(super) fn is_due(view: StreamView, merged: u64, settings: &Settings) -> bool {
    view.stream.chunks_from(merged).nth(last_run_min(settings) - 1).is_some()
}

fn last_run_min(settings: &Settings) -> usize {
    settings.scaled(LAST_RUN_MIN).max(RUN_MIN)
}

/// Returns the next run to merge if there is one, and the offset before which there is none.
fn next_run(view: StreamView, mut merged: u64, settings: &Settings) -> (u64, Option<Piece>) {
    let (mut run, mut bytes) = (Vec::<Chunk>::new(), 0);
    for chunk in view.stream.chunks_from(merged).take(SCAN_MAX) {
        let is_small = chunk.unpacked_bytes() < settings.scaled(SMALL_BYTES).max(1 << 10);
        let is_near = run.first().is_none_or(|first| chunk.time.saturating_sub(first.time) <= span_max(view));
        if !is_small || !is_near || bytes >= PIECE_BYTES {
            if run.len() >= RUN_MIN {
                return (merged, Some(Piece::of(view, run)));
            }
            (run, bytes, merged) = (Vec::new(), 0, if is_small { chunk.first } else { chunk.end });
        }
        if is_small {
            run.push(*chunk);
            bytes += chunk.unpacked_bytes();
        }
    }
    (merged, (run.len() >= last_run_min(settings)).then(|| Piece::of(view, run)))
}

impl StreamWorker {
    /// Takes one turn at a stream, and moves `merged` on. Returns whether there is more to merge.
    pub(super) async fn merge(&self, id: QueueId, merged: &mut u64) -> Result<bool, Interrupted> {
        for _ in 0..PIECES_PER_TURN {
            let (before, context) = (*merged, self.context.clone());
            let piece;
            (*merged, piece) = self.look(id, move |view| next_run(view, before, &context.settings)).await?;
            let Some(piece) = piece else { if *merged == before { return Ok(false) } else { continue } };
            let draft = self.fold(&piece.chunks, RewriteDraft::default(), |draft, item| draft.push(item)).await?;
            let end = piece.chunks[piece.chunks.len() - 1].end;
            if !self.replace(piece, draft).await? {
                // Retention is at this run, and would get in the way of another try too.
                *merged = end;
            }
        }
        Ok(true)
    }
}
