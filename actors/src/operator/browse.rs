//! Reads a queue's messages without taking them.

use super::Operator;
use crate::cluster::forward::{ForwardTarget, target};
use crate::shared::context::Context;
use crate::shared::replica::{Order, Replica};
use lockstep_protocol::log::Serial;
use lockstep_protocol::machine::{Browsed, Machine, MessageState};
use lockstep_protocol::peer::{Operation, Selection, Shown};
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
            ForwardTarget::There(mut socket) => socket.answer(&self.0).await.map_err(|_| super::contents::stopped())?,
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
    let state = replica.inspect(Machine::clone).await.ok_or_else(super::contents::stopped)?;
    let read = move || {
        let (_pin, mut shown, mut bytes) = (pin, Vec::new(), 0);
        let chosen =
            choose(&state, &queue, selection).ok_or_else(|| Cause::NotFound.because(format!("no queue '{queue}'")))?;
        for facts in chosen {
            if bytes >= BROWSED_BYTES_MAX {
                break;
            }
            let bodies = replica.load_bodies(facts.message.span());
            let bodies = bodies.map_err(|error| Cause::InternalError.because(error.to_string()))?;
            let stored = bodies.and_then(|bodies| bodies.get(facts.message)).ok_or_else(super::contents::stopped)?;
            bytes += stored.len();
            let wait = facts.due.map(|due| due.0.saturating_sub(state.time().0));
            shown.push(Shown { facts, wait, stored: stored.to_vec() });
        }
        Ok(shown)
    };
    context.platform.blocking(read).await
}

fn choose(state: &Machine, queue: &Name, selection: Selection) -> Option<Vec<Browsed>> {
    let all = |states: &[MessageState]| {
        let runs = states.iter().map(|wanted| state.host()?.browse(queue, *wanted));
        Some(runs.collect::<Option<Vec<_>>>()?.into_iter().flatten())
    };
    Some(match selection {
        Selection::Page { states, offset, count } => all(&states)?.skip(offset as usize).take(count as usize).collect(),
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
