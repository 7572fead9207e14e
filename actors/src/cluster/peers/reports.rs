//! What a node says of itself and of its clients when it is asked.

use crate::shared::context::{Context, Listed};
use crate::shared::mailboxes::ToClient;
use crate::shared::replica::Replica;
use lockstep_protocol::log::Counted;
use lockstep_protocol::machine::VirtualHost;
use lockstep_protocol::peer::{ChannelReport, ConnectionReport, NodeReport};
use lockstep_protocol::{ChannelKey, NodeId};
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::oneshot;

pub(super) fn describe_node(context: &Context) -> NodeReport {
    let tls = context.settings.tls.as_deref();
    let readers_of = |replica: Arc<Replica>| {
        replica.streams.count_readers().into_iter().map(move |(stream, readers)| ((replica.group, stream), readers))
    };
    let mut failing_entries = context.directory.read(|directory| directory.failing_entries.clone());
    failing_entries.retain(|group, index| context.replica(*group).is_none_or(|it| it.status().applied < *index));
    NodeReport {
        failing_entries: failing_entries.into_iter().collect(),
        superseded: context.directory.read(|directory| directory.superseded.clone()),
        plugin_troubles: context.plugins.troubles(),
        readers: context.replicas().into_iter().flat_map(readers_of).collect(),
        certificate_expiry: tls
            .and_then(|tls| Some(tls.expiry()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs())),
        certificate_alarm: tls.and_then(|tls| tls.alarm()),
        version: env!("CARGO_PKG_VERSION").into(),
        process_id: std::process::id(),
        uptime_millis: context.started.elapsed().as_millis() as u64,
        resources: *context.alarms.resources.lock(),
        alarms: context.alarms.of(context.id),
        is_drained: context.is_drained(),
        relayed: context.relayed_clients.relayed.read(BTreeMap::len) as u64,
        connections: context.client_table.count(Counted::Connections),
        connections_max: context.settings.connections_max as u64,
        channels: context.client_table.count(Counted::Channels),
        listeners: context.settings.listeners.clone(),
        traffic: context.meters.traffic(),
        process: *context.meters.process.lock(),
        replicas: context.replicas().iter().map(|replica| (replica.group, replica.status())).collect(),
    }
}

pub(super) async fn describe_connections(context: &Context, with_channels: bool) -> Vec<ConnectionReport> {
    let ask = |listed: Listed| {
        let (asker, answer) = oneshot::channel();
        let _ = listed.inbox.send(ToClient::Describe { with_channels, asker });
        (listed.group, answer)
    };
    let (mut reports, mut states) = (Vec::new(), BTreeMap::new());
    for (group, answer) in Vec::from_iter(context.client_table.connections().into_iter().map(ask)) {
        let Ok((mut report, channels)) = answer.await else { continue };
        for channel in channels {
            report.channels.extend(channel.await);
        }
        if report.channels.iter().any(|channel| channel.unacked > 0)
            && !states.contains_key(&group)
            && let Some(replica) = context.replica(group)
        {
            states.extend(replica.host().await.map(|it| (group, it)));
        }
        reports.push((group, report));
    }
    let node = context.id;
    let complete = move || {
        for (group, report) in &mut reports {
            let Some(state) = states.get(group) else { continue };
            report.channels.iter_mut().for_each(|channel| add_holdings(channel, node, state));
        }
        reports.into_iter().map(|(_, report)| report).collect()
    };
    context.platform.blocking(complete).await
}

/// Only the machine knows since when each delivery has been held.
fn add_holdings(channel: &mut ChannelReport, node: NodeId, state: &VirtualHost) {
    let mut by_consumer = BTreeMap::new();
    for holding in state.holdings(ChannelKey { node, id: channel.id }) {
        let (count, since) = by_consumer.entry(holding.consumer).or_insert((0, u64::MAX));
        (*count, *since) = (*count + 1, state.wall_millis(holding.since).min(*since));
    }
    channel.unacked_since = by_consumer.values().map(|(_, since)| *since).min();
    for consumer in &mut channel.consumers {
        if let Some(&(count, since)) = by_consumer.get(&Some(consumer.id)) {
            (consumer.unacked, consumer.unacked_since) = (count, Some(since));
        }
    }
}
