//! Reads a queue's messages without taking them.

use super::Operator;
use super::contents::{stopped, unreadable};
use crate::cluster::forward::{ForwardTarget, target};
use crate::shared::context::Context;
use crate::shared::replica::{Order, Replica};
use lockstep_protocol::log::{Item, Serial};
use lockstep_protocol::machine::{Browsed, Machine, MessageState, StreamView};
use lockstep_protocol::message::Message;
use lockstep_protocol::peer::{Operation, Selection, Shown};
use lockstep_protocol::reading::Start;
use lockstep_protocol::wire::stream::{for_each_message, stored_of};
use lockstep_protocol::{Cause, Fault, GroupId, Name};
use std::collections::BTreeSet;
use std::sync::Arc;

/// A browse adds no more messages once they come to this many bytes.
pub const BROWSED_BYTES_MAX: usize = 32 << 20;

impl Operator {
    /// Returns the selected messages in the queue's order. It may stop short, at [`BROWSED_BYTES_MAX`].
    pub async fn browse(&self, group: GroupId, queue: Name, selection: Selection) -> Result<Vec<Shown>, Fault> {
        let operation = || Operation::Browse { queue: queue.clone(), selection: selection.clone() };
        match target(&self.0, group, operation).await {
            ForwardTarget::Here(replica) => browse(&self.0, replica, queue, selection).await,
            ForwardTarget::There(mut socket) => socket.answer(&self.0).await.map_err(|_| stopped())?,
        }
    }
}

pub(crate) async fn browse(
    context: &Context,
    replica: Arc<Replica>,
    queue: Name,
    selection: Selection,
) -> Result<Vec<Shown>, Fault> {
    let pin = replica.pins.take(1);
    // This replica may be behind the one that the caller last heard from, and an idle log's time stands still.
    replica.caught_up(Order::Free).await;
    let state = replica.inspect_committed(Machine::clone).await.ok_or_else(stopped)?;
    let wall_millis = context.platform.wall_millis();
    let read = move || {
        let (_pin, mut shown, mut bytes) = (pin, Vec::new(), 0);
        if let Some(view) = state.host().and_then(|host| host.stream_named(&queue)) {
            return browse_stream(&replica, view, selection, wall_millis);
        }
        if matches!(selection, Selection::From { .. })
            && state.host().is_some_and(|host| host.queue_info(&queue).is_some())
        {
            return Err(has_no_offsets(&queue));
        }
        let chosen =
            choose(&state, &queue, selection).ok_or_else(|| Cause::NotFound.because(format!("no queue '{queue}'")))?;
        for facts in chosen {
            if bytes >= BROWSED_BYTES_MAX {
                break;
            }
            let bodies = replica.load_bodies(facts.message.span()).map_err(unreadable)?;
            let stored = bodies.and_then(|bodies| bodies.get(facts.message)).ok_or_else(stopped)?;
            bytes += stored.len();
            shown.push(self::shown(&state, facts, &stored));
        }
        Ok(shown)
    };
    context.platform.blocking(read).await
}

pub(super) fn shown(state: &Machine, facts: Browsed, stored: &[u8]) -> Shown {
    let wait = facts.due.map(|due| due.0.saturating_sub(state.time().0));
    let held_since = facts.holding.zip(state.host()).map(|(holding, host)| host.wall_millis(holding.since));
    Shown { facts, wait, held_since, place: None, stored: stored.to_vec() }
}

pub(super) fn has_no_offsets(queue: &Name) -> Fault {
    Cause::PreconditionFailed.because(format!("queue '{queue}' is not a stream, so it has no offsets"))
}

/// The least offset and the earliest time of the messages from `start` on.
pub(super) fn stream_range(view: &StreamView, start: Start, wall_millis: u64) -> (u64, u64) {
    let (offset, time) = start.resolve(&view.stream.state(view.id, b""), wall_millis);
    (offset.max(view.stream.offset_before(time)), time)
}

fn browse_stream(
    replica: &Replica,
    view: StreamView,
    selection: Selection,
    wall_millis: u64,
) -> Result<Vec<Shown>, Fault> {
    let (start, count) = match selection {
        Selection::From { start, count } => (start, count as usize),
        Selection::Page { offset, count, .. } => {
            (Start::Offset(view.stream.totals().first.saturating_add(offset)), count as usize)
        }
        Selection::These(_) => return Ok(Vec::new()),
    };
    let (offset, time) = stream_range(&view, start, wall_millis);
    let (mut shown, mut bytes) = (Vec::new(), 0);
    for chunk in view.stream.chunks_from(offset) {
        let facts = Browsed::new(chunk.records, MessageState::Ready);
        let show = |item: Item| {
            if item.end() > offset && item.time >= time && shown.len() < count && bytes < BROWSED_BYTES_MAX {
                for_each_message(item, |message| {
                    if message.offset >= offset && shown.len() < count {
                        let stored = stored_of(message.content, view.name).into_owned();
                        bytes += stored.len();
                        shown.push(Shown {
                            facts,
                            wait: None,
                            held_since: None,
                            place: Some((message.offset, message.time)),
                            stored,
                        });
                    }
                });
            }
        };
        let is_there = replica.read_chunks(&[*chunk], show).map_err(unreadable)?;
        if !is_there {
            return Err(stopped());
        } else if shown.len() >= count || bytes >= BROWSED_BYTES_MAX {
            break;
        }
    }
    Ok(shown)
}

fn choose(state: &Machine, queue: &Name, selection: Selection) -> Option<Vec<Browsed>> {
    let all = |states: &[MessageState]| {
        let runs = states.iter().map(|wanted| state.host()?.browse(queue, *wanted));
        Some(runs.collect::<Option<Vec<_>>>()?.into_iter().flatten())
    };
    Some(match selection {
        Selection::Page { states, offset, count } => all(&states)?.skip(offset as usize).take(count as usize).collect(),
        Selection::From { .. } => Vec::new(),
        Selection::These(serials) => {
            let serials = BTreeSet::from_iter(serials);
            let is_chosen = |it: &Browsed| serials.contains(&Serial::from(it.message));
            let waiting = all(&[MessageState::Undelivered, MessageState::Ready, MessageState::Delayed])?;
            let mut chosen = Vec::from_iter(waiting.filter(is_chosen).take(serials.len()));
            // A message that waits for a retry is ahead of the rest of its message group.
            chosen.sort_by_key(|it| !(it.state == MessageState::Delayed && it.returns > 0));
            chosen
        }
    })
}

/// Where a message of `queue` last died, why, and when in seconds since 1970. A letter that waits has died in its own queue.
pub fn death_of<'a>(
    queue: &'a [u8],
    facts: &Browsed,
    message: &Message<'a>,
) -> Option<(&'a [u8], &'a [u8], Option<u64>)> {
    match facts.state {
        MessageState::Undelivered => Some((queue, facts.reason.map_or("", |it| it.word()).as_bytes(), None)),
        _ => message.last_death(),
    }
}
