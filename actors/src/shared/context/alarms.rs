//! Resource alarms, which block publishers while any member is short of disk or memory.

use super::Context;
use crate::runtime::Watched;
use crate::shared::hooks::EventKind;
use lockstep_protocol::NodeId;
use lockstep_protocol::message::Table;
use lockstep_protocol::peer::{Alarms, Resources};
use lockstep_storage::DataDir;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::Instant;

/// The default for free disk: enough for what is on its way to the log at an alarm, a checkpoint and a compaction.
const DISK_FREE_MIN: u64 = 256 << 20;

/// A rate faster than publishers can fill a disk or memory. It sets how soon the next check has to be.
const FILL_BYTES_PER_MILLI: u64 = 1 << 20;

/// How often the node reloads its certificate's files.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// The members that have an alarm.
#[derive(Default)]
pub(crate) struct ClusterAlarms {
    by_node: Watched<BTreeMap<NodeId, Alarms>>,
    /// This node's resources at the last check.
    pub resources: parking_lot::Mutex<Resources>,
    pub check_now: Notify,
}

impl ClusterAlarms {
    pub fn of(&self, node: NodeId) -> Alarms {
        self.by_node.read(|by_node| by_node.get(&node).copied().unwrap_or_default())
    }

    pub fn is_any_low_on_memory(&self) -> bool {
        self.by_node.read(|by_node| by_node.values().any(|it| it.memory))
    }

    /// Why publishers are blocked, in RabbitMQ's words.
    pub fn reason(&self) -> Option<&'static str> {
        self.by_node.read(|all| match (all.values().any(|it| it.disk), all.values().any(|it| it.memory)) {
            (true, true) => Some("low on disk & memory"),
            (true, false) => Some("low on disk"),
            (false, true) => Some("low on memory"),
            (false, false) => None,
        })
    }

    pub async fn cleared(&self) {
        self.by_node.wait(|by_node| by_node.is_empty().then_some(())).await;
    }
}

pub(crate) fn hear(context: &Context, peer: NodeId, alarms: Alarms) {
    if alarms == context.alarms.of(peer) {
        return;
    }
    let name = context.name_of(peer);
    match alarms {
        Alarms { disk: true, .. } => tracing::warn!("node {name} is low on disk; publishers are blocked"),
        Alarms { memory: true, .. } => tracing::warn!("node {name} is low on memory; publishers are blocked"),
        _ => tracing::info!("node {name} is no longer short of disk or memory"),
    }
    note(context, peer, alarms);
}

pub(crate) fn note(context: &Context, node: NodeId, alarms @ Alarms { disk, memory }: Alarms) {
    if context.alarms.of(node) != alarms {
        let is_clear = alarms == Alarms::default();
        context.alarms.by_node.update(|all| if is_clear { all.remove(&node) } else { all.insert(node, alarms) });
        context.client_table.announce_alarm();
        context.plugins.announce(None, || EventKind::Alarm { node: context.name_of(node), disk, memory });
    }
}

pub(crate) async fn watch_resources(context: Arc<Context>) {
    let (settings, platform) = (&context.settings, context.platform.clone());
    let memory_max = settings.memory_max.unwrap_or_else(|| platform.memory_total() / 5 * 3);
    let mut last_reload = Instant::now();
    loop {
        if let Some(tls) = settings.tls.clone().filter(|_| last_reload.elapsed() >= RELOAD_INTERVAL) {
            platform.blocking(move || tls.reload()).await;
            last_reload = Instant::now();
        }
        let platform = platform.clone();
        let look = move |data_dir: &DataDir| {
            if platform.memory_used() > memory_max {
                platform.release_memory();
            }
            (data_dir.space(), platform.memory_used())
        };
        let (space, memory) = context.on_disk(look).await;
        let before = context.alarms.of(context.id);
        let disk = space.ok().map(|it| (it.free, settings.disk_free_min.unwrap_or(DISK_FREE_MIN.min(it.total / 8))));
        let (disk_free, disk_free_min) = disk.unwrap_or_default();
        *context.alarms.resources.lock() = Resources { memory_used: memory, memory_max, disk_free, disk_free_min };
        let spare = disk.map(|(free, limit)| free.saturating_sub(limit));
        let alarms = Alarms { disk: spare.map_or(before.disk, |spare| spare == 0), memory: memory > memory_max };
        if let (false, true, Some((free, limit))) = (before.disk, alarms.disk, disk) {
            tracing::warn!(
                "low on disk: {free} bytes are free, and --disk-free-limit is {limit}; publishers are blocked"
            );
        }
        if alarms.memory && !before.memory {
            tracing::warn!(
                "low on memory: {memory} bytes are in use, and --memory-limit is {memory_max}; publishers are blocked"
            );
        }
        if alarms == Alarms::default() && before != alarms {
            tracing::info!("no longer short of disk or memory");
        }
        if alarms != before {
            for (resource, was, is) in [("disk", before.disk, alarms.disk), ("memory", before.memory, alarms.memory)] {
                let describe = |headers: Table| {
                    headers.with_string("source", resource).with_string("node", &context.settings.name)
                };
                (was != is)
                    .then(|| context.publish_event(b"", if is { "alarm.set" } else { "alarm.cleared" }, describe));
            }
            note(&context, context.id, alarms);
            context.peers.announce(&context);
        }
        let headroom = spare.unwrap_or(0).min(memory_max.saturating_sub(memory));
        let millis = if alarms.disk || alarms.memory { 200 } else { (headroom / FILL_BYTES_PER_MILLI).clamp(20, 1000) };
        let _ = tokio::time::timeout(Duration::from_millis(millis), context.alarms.check_now.notified()).await;
    }
}
