//! A hash of an entry's effects together with its notices, which the recordings of version 1 lack.

use crate::machine::{Change, Effects, Notice};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub fn hash(effects: &Effects) -> u64 {
    let notices = String::from_iter(effects.notices.iter().map(|notice| describe(notice) + ";"));
    xxh3_64_with_seed(notices.as_bytes(), super::effects::hash(effects))
}

fn describe(notice: &Notice) -> String {
    match notice {
        Notice::Checkpoint => "checkpoint".into(),
        Notice::Report(it) => format!("report {} {} {}", it.node, it.checkpoint, it.digest),
        Notice::Adopt(it) => format!("adopt {} {} {}", it.node, it.checkpoint, it.digest),
        Notice::StaleSettlement { count, epoch, numbers } => format!("stale {count} {epoch} {numbers:?}"),
        Notice::Deferred { connection, records } => format!("deferred {connection} {}", xxh3_64(records)),
        Notice::ExclusiveQueueLost { connection, queue } => format!("lost {connection} {queue}"),
        Notice::Topology(Change::QueueDeclared(name)) => format!("queue {name}"),
        Notice::Topology(Change::QueueDeleted(name)) => format!("no queue {name}"),
        Notice::Topology(Change::ExchangeDeclared { name, kind }) => format!("exchange {name} {kind}"),
        Notice::Topology(Change::ExchangeDeleted(name)) => format!("no exchange {name}"),
        Notice::Topology(Change::Bound(it)) => format!("bound {} {}", it.source, it.key),
        Notice::Topology(Change::Unbound(it)) => format!("unbound {} {}", it.source, it.key),
        Notice::FirstFate { queue, fate } => format!("fate {queue} {:?}", fate.words()),
        Notice::LeaseFreed => "vacancy".into(),
    }
}
