//! What is wrong inside a virtual host, by its counts now and a minute ago.

use super::Finding;
use super::Severity::Warning;
use crate::clock::wall_millis;
use crate::http::history::{MINUTE_MILLIS, Scope, WHOLE};
use crate::http::rates::Rates;
use crate::http::statistics;
use lockstep_protocol::Name;
use lockstep_protocol::machine::{Holding, MessageState, QueueInfo, Summary, VirtualHost};
use std::collections::{BTreeMap, BTreeSet};

/// Fewer returns than this in a minute are ordinary retries.
const RETURNS_MIN: u64 = 10;

/// How many of a queue's messages are looked at one by one. One that has come back is near the front.
const HELD_SEEN_MAX: usize = 10_000;
const WAITING_SEEN_MAX: usize = 10;

pub(super) fn findings(rates: &Rates, scope: Scope, state: &VirtualHost, summary: &Summary) -> Vec<Finding> {
    let exchanges = BTreeSet::from_iter(state.topology().exchanges().map(|(name, _)| name));
    let mut found = Vec::new();
    for (name, queue) in state.queue_names().filter_map(|name| Some((name, state.queue_info(name)?))) {
        let mut note = |kind, cause, step| found.push(Finding::new(Warning, kind, &name.to_text(), cause, step));
        if let Some(missing) =
            queue.dead_letter_exchange.as_ref().filter(|it| !it.is_empty() && !exchanges.contains(it))
        {
            let cause = format!("The queue's dead-letter exchange '{missing}' does not exist.");
            note(
                "dead_letter_exchange_missing",
                cause,
                "Declare the exchange and bind a queue to it, or name another.",
            );
        }
        if queue.messages() > 0 && queue.stream.is_none() && queue.copied_by.is_none() {
            let figures = statistics::of_queue(queue.counters, queue.totals());
            let earlier = rates.earlier((scope, queue.id.0), &figures, MINUTE_MILLIS);
            earlier
                .and_then(|earlier| stall_of(&queue, earlier))
                .or_else(|| stall_within(state, name))
                .into_iter()
                .for_each(|(kind, cause, step)| note(kind, cause, step));
        }
    }
    let earlier = rates.earlier((scope, WHOLE), &statistics::of_host(summary), MINUTE_MILLIS);
    if let Some(count @ 1..) = earlier.map(|earlier| summary.unroutable.saturating_sub(earlier("drop_unroutable"))) {
        let cause = format!("In the last minute, {} reached no queue.", crate::text::messages(count));
        let step =
            "Check the publishers' routing keys against the bindings, or give the exchange an alternate exchange.";
        found.push(Finding::new(Warning, "unroutable_publishes", "", cause, step));
    }
    found
}

/// Why the queue's messages are not going anywhere. `earlier` gives each of its figures as it was a minute ago.
fn stall_of(queue: &QueueInfo, earlier: impl Fn(&str) -> u64) -> Option<Stall> {
    let since = |now: u64, name| now.saturating_sub(earlier(name));
    let QueueInfo { counters, unacked, ready, .. } = *queue;
    let (returns, acks) = (since(counters.returned, "redeliver"), since(counters.acked, "ack"));
    let is_undelivered = since(counters.delivered, "deliver") == 0;
    Some(if returns >= RETURNS_MIN && returns > acks.max(2 * queue.messages()) {
        returning(format!("Messages have come back {returns} times in the last minute, and {acks} were acked."))
    } else if acks == 0 && is_undelivered && unacked > 0 && earlier("messages_unacknowledged") > 0 {
        not_acking(format!("Clients have held {unacked} messages for a minute, and acked none."))
    } else if queue.consumers == 0
        && is_undelivered
        && ready > earlier("messages_ready") + earlier("messages_unacknowledged")
        && earlier("messages_ready") > 0
    {
        let cause = format!("The queue has no consumer, and has grown to {ready} messages.");
        ("queue_without_consumer", cause, "Start a consumer, or limit the queue by a policy if nothing is to read it.")
    } else {
        return None;
    })
}

/// Finds one consumer or message that is stuck among others that move. A node without a replica cannot see these.
fn stall_within(state: &VirtualHost, queue: &Name) -> Option<Stall> {
    let first = |wanted, count| state.browse(queue, wanted).into_iter().flatten().take(count);
    let (held, mut holders) = (Vec::from_iter(first(MessageState::Unacked, HELD_SEEN_MAX)), BTreeMap::new());
    let waiting = [MessageState::Ready, MessageState::Delayed].into_iter().flat_map(|it| first(it, WAITING_SEEN_MAX));
    let returns = held.iter().copied().chain(waiting).map(|it| it.returns).max()?;
    if u64::from(returns) >= RETURNS_MIN {
        return Some(returning(format!("A message has come back {returns} times.")));
    }
    for Holding { channel, consumer, since } in held.iter().filter_map(|it| it.holding) {
        let (count, latest) = holders.entry((channel, consumer)).or_insert((0, since));
        (*count, *latest) = (*count + 1, since.max(*latest));
    }
    let now = wall_millis();
    let (count, _) = holders.into_values().find(|(_, latest)| state.wall_millis(*latest) + MINUTE_MILLIS < now)?;
    Some(not_acking(format!("A client has held {count} messages for over a minute, and acked none.")))
}

/// A finding's kind, its cause and the next step.
type Stall = (&'static str, String, &'static str);

fn returning(cause: String) -> Stall {
    (
        "messages_returning",
        cause,
        "Search the queue for a message with many returns, and move it or set a delivery limit.",
    )
}

fn not_acking(cause: String) -> Stall {
    ("consumer_not_acking", cause, "Look at the queue's consumers. Closing their connections returns the messages.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use lockstep_protocol::machine::Counters;

    fn kind(change: impl FnOnce(&mut QueueInfo), [ready, unacked]: [u64; 2]) -> Option<&'static str> {
        let mut queue = QueueInfo {
            counters: Counters { enqueued: 5, delivered: 5, acked: 5, returned: 5 },
            ..QueueInfo::default()
        };
        change(&mut queue);
        let earlier = |name: &str| match name {
            "messages_ready" => ready,
            "messages_unacknowledged" => unacked,
            _ => 5,
        };
        stall_of(&queue, earlier).map(|(kind, ..)| kind)
    }

    #[test]
    fn each_stall_is_told_from_a_queue_that_is_only_busy_or_idle() {
        assert_eq!(kind(|it| it.ready = 9, [3, 0]), Some("queue_without_consumer"));
        assert_eq!(kind(|it| it.ready = 9, [9, 0]), None);
        assert_eq!(kind(|it| it.ready = 9, [3, 6]), None);
        assert_eq!(kind(|it| (it.ready, it.counters.delivered) = (9, 6), [3, 0]), None);
        assert_eq!(kind(|it| it.unacked = 2, [0, 2]), Some("consumer_not_acking"));
        assert_eq!(kind(|it| (it.unacked, it.counters.acked) = (2, 6), [0, 2]), None);
        assert_eq!(kind(|it| it.counters.returned = 50, [0, 0]), Some("messages_returning"));
        assert_eq!(kind(|it| (it.counters.returned, it.counters.acked) = (50, 500), [0, 0]), None);
    }
}
