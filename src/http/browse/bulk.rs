//! Moves or deletes what a search finds. Each batch is one transaction, so a message goes once or not at all.

use super::{MESSAGES_MAX, is_about, read, redriven, withdraw};
use crate::http::Reply;
use crate::http::call::Call;
use crate::http::json::joined;
use lockstep_protocol::log::Serial;
use lockstep_protocol::machine::MessageState;
use lockstep_protocol::message::Message;
use lockstep_protocol::peer::{Selection, Shown};
use lockstep_protocol::{Cause, Name};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

pub(super) enum Action {
    /// Moves each to this queue, or else to the one in which it died.
    Redrive(Option<Name>),
    Delete,
}

pub(super) struct Bulk {
    action: Action,
    done: u64,
    /// The messages that a consumer or an expiry has taken first.
    gone: u64,
    /// For each queue that takes no more, the cause and the number of messages that stay. `None` is for those that have no queue.
    left: BTreeMap<Option<Name>, (String, u64)>,
}

impl Bulk {
    pub fn new(action: Action) -> Self {
        Self { action, done: 0, gone: 0, left: BTreeMap::new() }
    }

    pub async fn take(&mut self, call: &Call, mut shown: Vec<Shown>) -> Reply<()> {
        // A message that waits for a retry is ahead of the rest of its message group.
        shown.sort_by_key(|it| !(it.facts.state == MessageState::Delayed && it.facts.returns > 0));
        let (queue, mut seen, mut by_destination) = (call.name("name"), BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
        for it in shown.iter().filter(|it| seen.insert(it.facts.message)) {
            let moved = match &self.action {
                Action::Delete => None,
                Action::Redrive(to) if let moved @ Some(_) = redriven(it, &queue, to.as_ref())? => moved,
                Action::Redrive(_) => {
                    let cause = "they were never dead-lettered, so they need a queue to go to";
                    self.left.entry(None).or_insert_with(|| (cause.into(), 0)).1 += 1;
                    continue;
                }
            };
            let destination = moved.as_ref().map(|(queue, _)| queue.clone());
            by_destination.entry(destination).or_default().push((Serial::from(it.facts.message), moved));
        }
        for (destination, messages) in by_destination {
            for batch in messages.chunks(MESSAGES_MAX as usize) {
                self.take_batch(call, &destination, batch.into()).await?;
            }
        }
        Ok(())
    }

    /// A refusal may be due to one message that has left, so the batch is tried again with those that are still there.
    async fn take_batch(
        &mut self,
        call: &Call,
        destination: &Option<Name>,
        mut batch: Vec<(Serial, Option<(Name, Message<'_>)>)>,
    ) -> Reply<()> {
        while !batch.is_empty() {
            if let Some((_, count)) = self.left.get_mut(destination) {
                *count += batch.len() as u64;
                break;
            }
            let ids = Vec::from_iter(batch.iter().map(|(id, _)| *id));
            let moved = Vec::from_iter(batch.iter().filter_map(|(_, moved)| moved.clone()));
            let Err(fault) = withdraw(call, &ids, &moved).await? else {
                self.done += batch.len() as u64;
                break;
            };
            if !matches!(fault.cause, Cause::PreconditionFailed | Cause::NotFound | Cause::AccessRefused) {
                return Err(fault.into());
            }
            let waiting = read(call, Selection::These(ids.clone())).await?;
            let waiting = BTreeSet::from_iter(waiting.iter().map(|it| Serial::from(it.facts.message)));
            batch.retain(|(id, _)| waiting.contains(id));
            self.gone += (ids.len() - batch.len()) as u64;
            // A message that was unacked at the withdrawal may be back by now, which is no fault of the destination's.
            if let Some(place) = batch.iter().position(|(id, _)| is_about(&fault, id)) {
                batch.remove(place);
                self.gone += 1;
            } else if batch.len() == ids.len() {
                self.left.insert(destination.clone(), (fault.text, 0));
            }
        }
        Ok(())
    }

    pub fn count(&self) -> Value {
        json!({ (if let Action::Delete = self.action { "deleted" } else { "moved" }): self.done })
    }

    pub fn summary(self) -> Value {
        let left = self.left.iter().map(|(queue, (cause, count))| json!({ "queue": queue.as_ref().map(Name::to_text), "cause": cause, "count": count }));
        joined(self.count(), json!({ "gone": self.gone, "left": Value::from_iter(left) }))
    }
}
