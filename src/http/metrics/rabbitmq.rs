//! The metrics under RabbitMQ's names.
//!
//! Its dashboards sum over the nodes. So a node reports only its own clients, and the queues of the virtual hosts that
//! it leads.

use super::exposition::{Exposition, Family, label};
use super::{Endpoint, Scrape, ScrapedHost};
use crate::http::RABBITMQ_VERSION;
use crate::http::clients::channel_name;
use lockstep_actors::Meters;
use lockstep_protocol::machine::{QueueInfo, Routed, Totals};
use lockstep_protocol::peer::Activity::*;
use lockstep_protocol::peer::{ChannelReport, ConnectionReport, NodeReport, Traffic};

/// Metrics, with the name by which `/metrics/detailed?family=` asks for them.
type Group<T> = (&'static str, &'static [Family<T>]);

const OF_THE_NODE: [Group<NodeReport>; 5] = [
    (
        "connection_churn_metrics",
        &[
            ("connections_opened_total", "Connections that were opened", |it| it.traffic[ConnectionOpened]),
            ("connections_closed_total", "Connections that were closed", |it| it.traffic[ConnectionClosed]),
            ("channels_opened_total", "Channels that were opened", |it| it.traffic[ChannelOpened]),
            ("channels_closed_total", "Channels that were closed", |it| it.traffic[ChannelClosed]),
            ("queues_declared_total", "Declarations, also of queues that existed", |it| it.traffic[QueueDeclared]),
            ("queues_created_total", "Queues that were created under this leader", |it| it.traffic[QueueCreated]),
            ("queues_deleted_total", "Queues that were deleted under this leader", |it| it.traffic[QueueDeleted]),
        ],
    ),
    (
        "node_coarse_metrics",
        &[
            ("process_open_fds", "Open file descriptors", |it| it.process.files_open),
            ("process_resident_memory_bytes", "Resident memory", |it| it.resources.memory_used),
            ("disk_space_available_bytes", "Free space beside the data", |it| it.resources.disk_free),
        ],
    ),
    (
        "node_metrics",
        &[
            ("process_max_fds", "The limit on file descriptors", |it| it.process.files_max),
            ("resident_memory_limit_bytes", "Publishers are blocked with more in use", |it| it.resources.memory_max),
            ("disk_space_available_limit_bytes", "Publishers are blocked with less free", |it| {
                it.resources.disk_free_min
            }),
            ("erlang_uptime_seconds", "The time since the node started", |it| it.uptime_millis / 1000),
        ],
    ),
    (
        "channel_exchange_metrics",
        &[
            ("channel_messages_published_total", "Publishes", |it| it.traffic[Published]),
            ("channel_messages_confirmed_total", "Confirmed publishes", |it| it.traffic[Confirmed]),
            ("channel_messages_unroutable_returned_total", "Unroutable and returned", |it| it.traffic[Returned]),
            ("channel_messages_unroutable_dropped_total", "Unroutable and dropped", |it| it.traffic[Dropped]),
        ],
    ),
    (
        "channel_queue_metrics",
        &[
            ("channel_get_ack_total", "Gets that need an ack", |it| it.traffic[Got]),
            ("channel_get_total", "Gets that need no ack", |it| it.traffic[GotNoAck]),
            ("channel_get_empty_total", "Gets that found nothing", |it| it.traffic[GotNothing]),
            ("channel_messages_delivered_ack_total", "Deliveries that need an ack", |it| it.traffic[Delivered]),
            ("channel_messages_delivered_total", "Deliveries that need no ack", |it| it.traffic[DeliveredNoAck]),
            ("channel_messages_redelivered_total", "Redeliveries", |it| it.traffic[Redelivered]),
            ("channel_messages_acked_total", "Acks", |it| it.traffic[Acked]),
        ],
    ),
];

const GLOBAL: [Family<Traffic>; 14] = [
    ("received_total", "Publishes", |it| it[Published]),
    ("received_confirm_total", "Publishes that asked for a confirm", |it| it[PublishedToConfirm]),
    ("confirmed_total", "Confirmed publishes", |it| it[Confirmed]),
    ("routed_total", "Publishes, once for each queue that they were routed to", |it| it[Routed]),
    ("unroutable_dropped_total", "Publishes that found no queue, and were dropped", |it| it[Dropped]),
    ("unroutable_returned_total", "Publishes that found no queue, and were returned", |it| it[Returned]),
    ("delivered_total", "Deliveries and gets", Traffic::all_delivered),
    ("delivered_consume_manual_ack_total", "Deliveries that need an ack", |it| it[Delivered]),
    ("delivered_consume_auto_ack_total", "Deliveries that need no ack", |it| it[DeliveredNoAck]),
    ("delivered_get_manual_ack_total", "Gets that need an ack", |it| it[Got]),
    ("delivered_get_auto_ack_total", "Gets that need no ack", |it| it[GotNoAck]),
    ("get_empty_total", "Gets that found nothing", |it| it[GotNothing]),
    ("redelivered_total", "Redeliveries", |it| it[Redelivered]),
    ("acknowledged_total", "Acks", |it| it[Acked]),
];

const STANDING: [Family<NodeReport>; 5] = [
    ("connections", "Connections to this node", |it| it.connections),
    ("channels", "Their channels", |it| it.channels),
    ("alarms_memory_used_watermark", "Whether the node is short of memory", |it| it.alarms.memory.into()),
    ("alarms_free_disk_space_watermark", "Whether the node is short of disk", |it| it.alarms.disk.into()),
    ("alarms_file_descriptor_limit", "Whether the node has no room for a connection", |it| {
        (it.connections >= it.connections_max).into()
    }),
];

const OF_METERS: [Family<Meters>; 4] = [
    ("consumers", "Consumers on this node", |it| it.consumers.get()),
    ("global_consumers", "Consumers on this node", |it| it.consumers.get()),
    ("global_publishers", "Open channels that have published", |it| it.publishers.get()),
    ("auth_attempts_failed_total", "Failed logins", |it| it.failed_logins.get()),
];

const DEPTH: [Family<Totals>; 3] = [
    ("queue_messages_ready", "Messages that wait for a consumer", |it| it.ready),
    ("queue_messages_unacked", "Messages that are delivered and not settled", |it| it.unacked),
    ("queue_messages", "Messages in any state", Totals::messages),
];

const CONSUMERS: [Family<Totals>; 1] = [("queue_consumers", "Consumers on all nodes", |it| it.consumers)];

const OF_QUEUES: [Group<QueueInfo>; 3] = [
    ("queue_metrics", &[("queue_messages_ready_bytes", "The bodies of the ready messages", |it| it.ready_bytes)]),
    (
        "channel_queue_exchange_metrics",
        &[("queue_messages_published_total", "Messages that entered the queue", |it| it.counters.enqueued)],
    ),
    (
        "queue_delivery_metrics",
        &[
            ("queue_messages_delivered_ack_total", "Deliveries and gets", |it| it.counters.delivered),
            ("queue_messages_redelivered_total", "Messages that came back", |it| it.counters.returned),
            ("queue_messages_acked_total", "Messages that were acked", |it| it.counters.acked),
        ],
    ),
];

const OF_EXCHANGES: Group<Routed> =
    ("exchange_metrics", &[("exchange_messages_published_total", "Publishes on this node", |it| it.publishes)]);

const OF_CONNECTIONS: [Group<ConnectionReport>; 2] = [
    (
        "connection_coarse_metrics",
        &[
            ("connection_incoming_bytes_total", "Bytes that were received", |it| it.bytes_received),
            ("connection_outgoing_bytes_total", "Bytes that were sent", |it| it.bytes_sent),
        ],
    ),
    ("connection_metrics", &[("connection_channels", "The connection's channels", |it| it.channel_count)]),
];

const OF_CHANNELS: Group<ChannelReport> = (
    "channel_metrics",
    &[
        ("channel_consumers", "The channel's consumers", |it| it.consumers.len() as u64),
        ("channel_messages_unacked", "Deliveries that are not settled", |it| it.unacked),
        ("consumer_prefetch", "The prefetch limit of each consumer", |it| it.prefetch.into()),
        ("channel_prefetch", "The prefetch limit that the consumers share", |it| it.shared_prefetch.into()),
    ],
);

/// The bounds of [`lockstep_actors::Sizes`], spelt as the dashboard's queries have them.
const SIZE_BOUNDS: [&str; 9] = ["100.0", "1000.0", "10000.0", "100000.0", "1e+06", "1e+07", "5e+07", "1e+08", "+Inf"];

pub(super) fn needs_connections(scrape: &Scrape) -> bool {
    let mut groups = OF_CONNECTIONS.iter().map(|(group, _)| *group).chain([OF_CHANNELS.0]);
    scrape.endpoint != Endpoint::Aggregated && groups.any(|group| wants(scrape, group))
}

pub(super) fn write(out: &mut Exposition, scrape: &Scrape) {
    let led = Vec::from_iter(scrape.hosts.iter().filter(|host| host.is_led));
    out.prefix = "rabbitmq_";
    identity(out, scrape);
    if scrape.endpoint == Endpoint::Detailed {
        out.prefix = "rabbitmq_cluster_";
        topology(out, scrape, &led);
        out.prefix = "rabbitmq_detailed_";
    } else {
        totals(out, scrape, &led);
    }
    for (_, families) in OF_THE_NODE.iter().filter(|(group, _)| wants(scrape, group)) {
        out.families(families, || scrape.own_report().into_iter().map(|report| ("", report)));
    }
    if scrape.endpoint == Endpoint::Aggregated {
        let sum = led.iter().fold(Totals::default(), |sum, host| sum + host.summary.totals);
        out.unlabelled(&[&DEPTH[..], &CONSUMERS].concat(), &sum);
    } else {
        queues(out, scrape, &led);
        out.labelled(if wants(scrape, OF_EXCHANGES.0) { OF_EXCHANGES.1 } else { &[] }, &scrape.exchanges);
        clients(out, scrape);
    }
}

fn wants(scrape: &Scrape, group: &str) -> bool {
    scrape.endpoint != Endpoint::Detailed || scrape.values("family").any(|family| family == group)
}

fn identity(out: &mut Exposition, scrape: &Scrape) {
    let operator = &scrape.api.operator;
    let endpoint = match scrape.endpoint {
        Endpoint::Aggregated => "aggregated",
        Endpoint::PerObject => "per-object",
        Endpoint::Detailed => "detailed",
    };
    let mut info = |name, help, labels: &[(&str, &str)]| {
        let labels = Vec::from_iter(labels.iter().map(|(key, value)| label(key, value.as_bytes()))).join(",");
        out.labelled(&[(name, help, |_| 1)], &[(labels, ())]);
    };
    info(
        "identity_info",
        "The node and its cluster",
        &[
            ("rabbitmq_node", &operator.settings().name),
            ("rabbitmq_cluster", &operator.cluster_name()),
            ("rabbitmq_cluster_permanent_id", &scrape.metadata.cluster.map(|id| id.to_string()).unwrap_or_default()),
            ("rabbitmq_endpoint", endpoint),
        ],
    );
    info(
        "build_info",
        "Lockstep's version, and the RabbitMQ version that it is compatible with",
        &[
            ("rabbitmq_version", RABBITMQ_VERSION),
            ("product_name", "Lockstep"),
            ("product_version", env!("CARGO_PKG_VERSION")),
        ],
    );
}

fn totals(out: &mut Exposition, scrape: &Scrape, led: &[&ScrapedHost]) {
    let meters = scrape.api.operator.meters();
    out.families(&STANDING, || scrape.own_report().into_iter().map(|report| ("", report)));
    out.unlabelled(&OF_METERS, meters);
    let queues: u64 = led.iter().map(|host| host.summary.queues).sum();
    out.unlabelled(&[("queues", "The queues that this node leads", |count: &u64| *count)], &queues);
    let silent = scrape.nodes.iter().filter(|(_, report)| report.is_none()).count() as u64;
    out.unlabelled(&[("unreachable_cluster_peers_count", "Members that do not answer", |count: &u64| *count)], &silent);
    let sizes = *meters.sizes.lock();
    let buckets = SIZE_BOUNDS.into_iter().zip(sizes.cumulative());
    out.histogram("message_size_bytes", "The bodies of published messages", buckets, sizes.bytes as f64);
    let prefix = std::mem::replace(&mut out.prefix, "rabbitmq_global_messages_");
    out.unlabelled(&GLOBAL, &meters.traffic());
    out.prefix = prefix;
}

fn queues(out: &mut Exposition, scrape: &Scrape, led: &[&ScrapedHost]) {
    let queues = Vec::from_iter(led.iter().flat_map(|host| host.queues()));
    let totals = Vec::from_iter(queues.iter().map(|(_, queue)| queue.totals()));
    let rows = || queues.iter().zip(&totals).map(|((labels, _), totals)| (&**labels, totals));
    let has_depth = wants(scrape, "queue_coarse_metrics");
    let has_consumers = wants(scrape, "queue_consumer_count") || wants(scrape, "queue_metrics");
    out.families(if has_depth { &DEPTH } else { &[] }, rows);
    out.families(if has_consumers { &CONSUMERS } else { &[] }, rows);
    OF_QUEUES.iter().filter(|(group, _)| wants(scrape, group)).for_each(|(_, all)| out.labelled(all, &queues));
    if has_depth || has_consumers {
        out.head("queue_info", "The queue's type", "gauge");
        for (labels, queue) in &queues {
            let kind = label("queue_type", &[b"rabbit_", queue.definition.kind(), b"_queue"].concat());
            out.sample("queue_info", &format!("{labels},{kind},membership=\"leader\""), 1);
        }
    }
}

/// RabbitMQ calls the label `channel` for a connection too.
fn clients(out: &mut Exposition, scrape: &Scrape) {
    let names = Vec::from_iter(scrape.connections.iter().map(|it| label("channel", it.facts.name().as_bytes())));
    for (_, families) in OF_CONNECTIONS.iter().filter(|(group, _)| wants(scrape, group)) {
        out.families(families, || names.iter().map(String::as_str).zip(&scrape.connections));
    }
    if wants(scrape, OF_CHANNELS.0) {
        let channels =
            Vec::from_iter(scrape.connections.iter().flat_map(|ConnectionReport { facts, channels, .. }| {
                channels.iter().map(|it| (label("channel", channel_name(facts, it).as_bytes()), it))
            }));
        out.families(OF_CHANNELS.1, || channels.iter().map(|(labels, channel)| (&**labels, *channel)));
    }
}

fn topology(out: &mut Exposition, scrape: &Scrape, led: &[&ScrapedHost]) {
    if wants(scrape, "vhost_status") {
        let hosts = scrape.metadata.virtual_hosts.iter().filter(|(name, _)| scrape.covers(name));
        let rows =
            Vec::from_iter(hosts.map(|(name, it)| (label("vhost", name), scrape.api.operator.is_serving(it.group))));
        out.labelled(
            &[("vhost_status", "Whether the virtual host serves on this node", |it: &bool| (*it).into())],
            &rows,
        );
    }
    let groups: [Group<u64>; 2] = [
        ("exchange_names", &[("exchange_name", "The exchange exists", |_| 1)]),
        ("exchange_bindings", &[("exchange_bindings", "The bindings from the exchange", |count| *count)]),
    ];
    for (_, families) in groups.iter().filter(|(group, _)| wants(scrape, group)) {
        let states = led.iter().filter_map(|host| Some((&host.label, host.state.as_ref()?)));
        let exchanges = states.flat_map(|(host, state)| {
            state.topology().exchanges().map(move |(name, definition)| {
                let labels = format!("{host},{},{}", label("exchange", name), label("type", &definition.kind));
                (labels, state.bindings_from(name).count() as u64)
            })
        });
        out.labelled(families, &Vec::from_iter(exchanges));
    }
}
