//! A hash of what an entry's effects say, which neither a renaming nor a reworded error changes.

use crate::machine::{Answer, Change, Checkout, Effect, Effects, FeedEvent, Notice};
use crate::wire::amqp091::reply_code;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub fn hash(effects: &Effects) -> u64 {
    let of_channels = effects.channels.iter().map(|(id, all)| format!("{id}:{}", joined(all, describe)));
    xxh3_64(String::from_iter(of_channels).as_bytes())
}

fn joined<'a, T: 'a>(items: impl IntoIterator<Item = &'a T>, describe: impl Fn(&T) -> String) -> String {
    items.into_iter().map(|item| describe(item) + ";").collect()
}

fn describe(effect: &Effect) -> String {
    match effect {
        Effect::Confirmed(count) => format!("confirmed {count}"),
        Effect::Refused(count) => format!("refused {count}"),
        Effect::Returned(stored) => format!("returned {}", xxh3_64(stored)),
        Effect::Delivered(consumer, checkout) => format!("delivered {consumer} {}", describe_checkout(checkout)),
        Effect::Fed(fed) => {
            let events = joined(&fed.events, |event| match event {
                FeedEvent::Message(message) => format!("{}-{}", message.index, message.offset),
                FeedEvent::Removed(serials) => format!("removed {}", joined(serials, ToString::to_string)),
                later => format!("{later:?}"),
            });
            format!("fed {} {} {events}", fed.queue, fed.first_number)
        }
        Effect::Answered(answer) => describe_answer(answer),
        Effect::Cancelled(consumer) => format!("cancelled {consumer}"),
        Effect::TimedOut(consumer, millis) => format!("timed out {consumer} {millis}"),
        Effect::Retired(consumers) => format!("retired {}", joined(consumers, ToString::to_string)),
        Effect::Failed { fault, publishing } => {
            format!("failed {} {publishing}", reply_code(fault.cause).0)
        }
        Effect::Declined { fault, publishing } => {
            format!("declined {} {publishing}", reply_code(fault.cause).0)
        }
        Effect::Closed => "closed".into(),
        later => format!("{later:?}"),
    }
}

fn describe_answer(answer: &Answer) -> String {
    match answer {
        Answer::Done => "done".into(),
        Answer::Queue { name, messages, consumers } => format!("queue {name} {messages} {consumers}"),
        Answer::Removed(count) => format!("removed {count}"),
        Answer::Consuming(queue) => format!("consuming {queue}"),
        Answer::Got { checkout, remaining } => format!("got {} {remaining}", describe_checkout(checkout)),
        Answer::Empty => "empty".into(),
        Answer::Lease(number) => format!("lease {number:?}"),
        Answer::Attached { feed_id, acknowledged, last, .. } => format!("attached {feed_id} {acknowledged} {last:?}"),
        Answer::Unacknowledged(count) => format!("unacknowledged {count}"),
        Answer::Resumed(taken) => format!("resumed {taken:?}"),
        later => format!("{later:?}"),
    }
}

fn describe_checkout(checkout: &Checkout) -> String {
    let messages = joined(&checkout.messages, |it| {
        format!("{}-{} {} {}", it.message.index, it.message.offset, it.returns, checkout.is_redelivery(it))
    });
    format!("{} {} {} {} {messages}", checkout.queue, checkout.epoch, checkout.shows_count, checkout.first_number)
}

/// The hash together with the notices, which the recordings of version 1 lack.
pub fn hash_with_notices(effects: &Effects) -> u64 {
    let notices = String::from_iter(effects.notices.iter().map(|notice| describe_notice(notice) + ";"));
    xxh3_64_with_seed(notices.as_bytes(), hash(effects))
}

fn describe_notice(notice: &Notice) -> String {
    match notice {
        Notice::Checkpoint => "checkpoint".into(),
        Notice::Report(it) => format!("report {} {} {}", it.node, it.checkpoint, it.digest),
        Notice::Adopt(it) => format!("adopt {} {} {}", it.node, it.checkpoint, it.digest),
        Notice::StaleSettlement { count, epoch, numbers } => format!("stale {count} {epoch} {numbers:?}"),
        Notice::Deferred { connection, records } => format!("deferred {connection} {}", xxh3_64(records)),
        Notice::ExclusiveQueueLost { connection, queue } => format!("lost {connection} {queue}"),
        Notice::Topology(Change::QueueDeclared(name), _) => format!("queue {name}"),
        Notice::Topology(Change::QueueDeleted(name), _) => format!("no queue {name}"),
        Notice::Topology(Change::ExchangeDeclared { name, kind }, _) => format!("exchange {name} {kind}"),
        Notice::Topology(Change::ExchangeDeleted(name), _) => format!("no exchange {name}"),
        Notice::Topology(Change::Bound(it), _) => format!("bound {} {}", it.source, it.key),
        Notice::Topology(Change::Unbound(it), _) => format!("unbound {} {}", it.source, it.key),
        Notice::FirstFate { queue, fate } => format!("fate {queue} {:?}", fate.words()),
        Notice::LeaseFreed => "vacancy".into(),
        Notice::Stream { id, is_deleted } => format!("stream {id} {is_deleted}"),
    }
}
