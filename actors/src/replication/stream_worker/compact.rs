//! Compaction, which keeps only the last message of each key. The offsets of those that stay do not change.
//!
//! One pass notes the last offset of each key in the part that is new, and a second rewrites all that comes before its end.

use super::{Interrupted, PIECE_BYTES, Piece, StreamWorker, span_max};
use crate::shared::content::parse;
use crate::shared::replica::{Batch, piece_of};
use lockstep_protocol::log::{Compaction, HostCommand, Item, RewriteDraft, StreamUpkeep};
use lockstep_protocol::machine::StreamView;
use lockstep_protocol::wire::stream::{for_each_message, stored_of};
use lockstep_protocol::{Name, QueueId};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::sync::Arc;

/// Newer messages are left alone, so that a reader which keeps up sees them all.
const AGE_MIN_MILLIS: u64 = 5000;

/// A stream is compacted when its new part is half as large as the rest. A smaller part waits a millisecond for each
/// byte of the rest, so that a trickle of messages causes little writing, but at most this long.
const WAIT_MAX_MILLIS: u64 = 60 * 60 * 1000;

/// How many keys one compaction takes in, at about 40 bytes each. The next goes on from there.
const KEYS_MAX: usize = 500_000;

/// An AMQP 1.0 body that is the value null.
const NULL_BODY: &[u8] = b"\x00\x53\x77\x40";

pub(super) struct Plan {
    name: Name,
    done: Compaction,
    /// Only chunks that began by this time are taken in, and only tombstones up to the other are dropped.
    newest: u64,
    newest_expired: u64,
}

/// The last offset of each key. Keys are hashed so that no client can make two collide.
type Latest = BTreeMap<[u8; 16], u64>;

#[derive(Default)]
struct Survivors {
    draft: RewriteDraft,
    has_dropped: bool,
    oldest_tombstone: Option<u64>,
}

/// Returns what to do if the stream is due to be compacted.
pub(super) fn plan(StreamView { name, stream, retention, .. }: StreamView, now: u64) -> Option<Plan> {
    let key = retention.compaction_key.clone()?;
    let done = Some(stream.compaction().clone())
        .filter(|done| done.key == key)
        .unwrap_or(Compaction { key, ..Default::default() });
    let (newest, age) = (now.saturating_sub(AGE_MIN_MILLIS), retention.tombstone_max_age);
    let (mut all_new, mut due, mut oldest) = (0, 0, u64::MAX);
    for chunk in stream.chunks_from(done.end) {
        all_new += u64::from(chunk.records.len);
        due += if chunk.time <= newest { u64::from(chunk.records.len) } else { 0 };
        oldest = oldest.min(chunk.time);
    }
    let rest = stream.totals().bytes - all_new;
    let is_due = due > 0 && (2 * due >= rest || oldest.saturating_add(rest.min(WAIT_MAX_MILLIS)) <= newest)
        // The extra tenth lets tombstones gather, or each would cost a pass of its own.
        || done.oldest_tombstone.is_some_and(|time| time.saturating_add(age).saturating_add(age / 10) <= now);
    is_due.then(|| Plan { name: name.clone(), done, newest, newest_expired: now.saturating_sub(age) })
}

impl Plan {
    /// Returns the hash of a message's key if it has one, and whether the message is a tombstone.
    fn key_of(&self, message: &Item) -> Option<([u8; 16], bool)> {
        let stored = stored_of(message.content, &self.name);
        let message = parse(&stored);
        let key = message.parsed_properties().headers().get(&*self.done.key).filter(|key| !key.is_void())?;
        // Clients differ in the width that they give an integer.
        let hash = key.as_integer().map_or_else(|| Sha256::digest(key.as_bytes()), |it| Sha256::digest(it.to_string()));
        Some((*hash.first_chunk()?, message.body.is_empty() || message.original.is_some() && message.body == NULL_BODY))
    }

    fn keeps(&self, latest: &Latest, oldest_tombstone: &mut Option<u64>, message: Item) -> bool {
        let Some((key, is_tombstone)) = self.key_of(&message) else { return true };
        let is_superseded = latest.get(&key).is_some_and(|last| *last > message.offset);
        // A tombstone goes only once an earlier compaction has dropped all that it deletes.
        let is_expired = is_tombstone && message.offset < self.done.end && message.time <= self.newest_expired;
        let is_kept = !is_superseded && !is_expired;
        if is_kept && is_tombstone {
            oldest_tombstone.get_or_insert(message.time);
        }
        is_kept
    }

    /// Adds what is kept of an item to the survivors. A sub-batch is unpacked only if it loses a message.
    fn sift(&self, latest: &Latest, survivors: &mut Survivors, item: Item) {
        let mut are_kept = Vec::new();
        for_each_message(item, |it| are_kept.push(self.keeps(latest, &mut survivors.oldest_tombstone, it)));
        if !are_kept.contains(&false) {
            return survivors.draft.push(item);
        }
        survivors.has_dropped = true;
        for_each_message(item, |message| {
            if are_kept[(message.offset - item.offset) as usize] {
                survivors.draft.push(message);
            }
        });
    }
}

impl StreamWorker {
    pub(super) async fn compact(&self, id: QueueId, plan: Plan) -> Result<(), Interrupted> {
        let plan = Arc::new(plan);
        let (latest, end) = self.find_latest(id, &plan).await?;
        let (latest, mut offset, mut oldest_tombstone) = (Arc::new(latest), 0, None);
        loop {
            let choose = move |view: StreamView| {
                let mut chunks = view.stream.chunks_from(offset).take_while(|it| it.first < end).peekable();
                let latest_time = chunks.peek().map_or(0, |first| first.time.saturating_add(span_max(view)));
                Piece::of(view, piece_of(chunks.take_while(|it| it.time <= latest_time), PIECE_BYTES))
            };
            let piece = self.look(id, choose).await?;
            let Some(next) = piece.chunks.last().map(|chunk| chunk.end) else { break };
            let (plan, latest) = (plan.clone(), latest.clone());
            let sift = move |all: &mut Survivors, item: Item| plan.sift(&latest, all, item);
            let survivors = self.fold(&piece.chunks, Survivors::default(), sift).await?;
            if !survivors.has_dropped || self.replace(piece, survivors.draft).await? {
                (offset, oldest_tombstone) = (next, oldest_tombstone.or(survivors.oldest_tombstone));
            }
        }
        let compaction = Compaction { key: plan.done.key.clone(), end, oldest_tombstone };
        self.replica
            .commit(Batch::of(HostCommand::Stream(StreamUpkeep::Compacted { stream: id, compaction }.into())))
            .await;
        Ok(())
    }

    /// Reads the part that has not been compacted. Returns its keys, and the offset up to which it was read.
    async fn find_latest(&self, id: QueueId, plan: &Arc<Plan>) -> Result<(Latest, u64), Interrupted> {
        let (mut latest, mut end, newest) = (Latest::new(), plan.done.end, plan.newest);
        while latest.len() < KEYS_MAX {
            let choose = move |view: StreamView| {
                piece_of(view.stream.chunks_from(end).take_while(|it| it.time <= newest), PIECE_BYTES)
            };
            let (chunks, plan) = (self.look(id, choose).await?, plan.clone());
            let Some(last) = chunks.last() else { break };
            let note = move |latest: &mut Latest, item: Item| {
                for_each_message(item, |message| {
                    latest.extend(plan.key_of(&message).map(|(key, _)| (key, message.offset)))
                })
            };
            (latest, end) = (self.fold(&chunks, latest, note).await?, last.end);
        }
        Ok((latest, end))
    }
}
