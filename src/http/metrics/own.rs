//! The metrics under Lockstep's own names.

use super::Scrape;
use super::exposition::{Exposition, Family, label};
use crate::http::findings::Finding;
use crate::http::{call, offsets::lag, replicas};
use lockstep_actors::Histogram;
use lockstep_actors::operator::{Answers, Operator};
use lockstep_protocol::checkpoint::StreamTotals;
use lockstep_protocol::machine::{Metadata, QueueInfo, Summary};
use lockstep_protocol::peer::NodeReport;
use lockstep_protocol::{GroupId, Name};
use serde_json::Value;

/// How many of a stream's stored offsets get a series, since clients choose their names.
const STORED_OFFSETS_MAX: usize = 1000;

const OF_QUEUES: [Family<QueueInfo>; 16] = [
    ("queue_messages", "Messages in any state", QueueInfo::messages),
    ("queue_messages_dlx", "Dead letters that nothing has taken yet", |queue| queue.undelivered),
    ("queue_messages_awaiting_room", "Delayed messages that are due, while it is full", |queue| queue.overdue),
    ("queue_messages_ready", "Messages that wait for a consumer", |queue| queue.ready),
    ("queue_messages_unacked", "Messages that are delivered and not settled", |queue| queue.unacked),
    ("queue_messages_delayed", "Messages that wait for their time, or for a retry", |queue| queue.delayed),
    ("queue_groups", "Ordered groups that have a message", |queue| queue.groups),
    ("queue_deduplication_ids", "Message ids that it remembers", |queue| queue.ids.remembered),
    ("queue_duplicates_total", "Publishes that were confirmed and left out", |queue| queue.ids.duplicates),
    ("queue_ids_evicted_total", "Ids that were forgotten early, at the limit", |queue| queue.ids.evicted),
    ("queue_ready_bytes", "The bodies of the ready messages", |queue| queue.ready_bytes),
    ("queue_consumers", "Consumers on all nodes", |queue| queue.consumers),
    ("queue_messages_published_total", "Messages that entered the queue", |queue| queue.counters.enqueued),
    ("queue_messages_delivered_total", "Deliveries and gets", |queue| queue.counters.delivered),
    ("queue_messages_acked_total", "Messages that were acked", |queue| queue.counters.acked),
    ("queue_messages_requeued_total", "Messages that came back", |queue| queue.counters.returned),
];

/// Each stream, with the lag of the reader that is furthest behind.
const OF_STREAMS: [Family<(StreamTotals, u64)>; 5] = [
    ("stream_first_offset", "The first offset that is retained", |(stream, _)| stream.first),
    ("stream_next_offset", "The offset that the next message gets", |(stream, _)| stream.next),
    ("stream_bytes", "What the retained messages take in the log", |(stream, _)| stream.bytes),
    ("stream_duplicates_total", "Messages that a named producer had sent before", |(stream, _)| stream.duplicates),
    ("stream_reader_lag", "Offsets that the slowest connected reader has yet to read", |(_, lag)| *lag),
];

const OF_HOSTS: [Family<Summary>; 11] = [
    ("vhost_queues", "Queues", |host| host.queues),
    ("vhost_messages", "Messages in any state", |host| host.messages),
    ("vhost_messages_parked", "Dead letters that have yet to be rewritten and routed", |host| host.parked),
    ("vhost_messages_published_total", "Messages that entered a queue", |host| host.counters.enqueued),
    ("vhost_messages_delivered_total", "Deliveries and gets", |host| host.counters.delivered),
    ("vhost_messages_acked_total", "Messages that were acked", |host| host.counters.acked),
    ("mqtt_sessions", "Sessions, whether their clients are connected or not", |host| host.mqtt_sessions),
    ("mqtt_retained_messages", "Topics that have a retained message", |host| host.retained),
    ("mqtt_retained_bytes", "The bodies of those messages", |host| host.retained_bytes),
    ("unroutable_messages_total", "Publishes that found no queue", |host| host.unroutable),
    ("stale_acks_dropped_total", "Acks of messages that had been taken back", |host| host.stale_settlements),
];

const OF_THIS_NODE: [Family<NodeReport>; 6] = [
    ("connections", "Clients' connections to this node", |node| node.connections),
    ("channels", "Their channels", |node| node.channels),
    ("memory_used_bytes", "Resident memory", |node| node.resources.memory_used),
    ("memory_limit_bytes", "Publishers are blocked with more in use", |node| node.resources.memory_max),
    ("disk_free_bytes", "Free space beside the data", |node| node.resources.disk_free),
    ("disk_free_limit_bytes", "Publishers are blocked with less free", |node| node.resources.disk_free_min),
];

const OF_THE_PROCESS: [Family<Operator>; 8] = [
    ("actors", "Actors that are alive", |node| node.actor_count() as u64),
    ("ready", "Whether every group serves here and has a leader", |node| node.is_ready().into()),
    ("elections_total", "Elections that this node has won", |node| node.meters().elections.get()),
    ("digest_mismatches_total", "Replicas that were found to differ", |node| node.meters().digest_mismatches.get()),
    ("failed_audits_total", "Checkpoints at which a counter was wrong", |node| node.meters().failed_audits.get()),
    ("deferrals_total", "Times that costly requests were put behind others", |node| node.meters().deferrals.get()),
    ("dropped_events_total", "Events that a listening virtual host did not get", |node| {
        node.meters().dropped_events.get()
    }),
    ("failed_logins_total", "Over AMQP and HTTP", |node| node.meters().failed_logins.get()),
];

const OF_LINKS: [Family<Value>; 4] = [
    ("link_up", "Whether the link is connected at both ends", |it| {
        matches!(it["state"].as_str(), Some("running" | "blocked")).into()
    }),
    ("link_lag_messages", "What its source had yet to be told is safe", |link| link["lag"].as_u64().unwrap_or(0)),
    ("link_forwarded_total", "What it has passed on", |link| link["forwarded"].as_u64().unwrap_or(0)),
    ("link_failures_total", "How often it has had to connect again", |link| link["failures"].as_u64().unwrap_or(0)),
];

pub(super) fn write(out: &mut Exposition, scrape: &Scrape) {
    out.prefix = "lockstep_";
    node(out, &scrape.api.operator, scrape.own_report());
    cluster(out, &scrape.metadata, &scrape.nodes);
    out.families(&OF_HOSTS, || scrape.hosts.iter().map(|host| (&*host.label, &host.summary)));
    let links = scrape.links.iter().map(|link| {
        let labels = ["vhost", "kind", "name", "src_queue", "src_exchange", "dest_queue", "dest_exchange"];
        let labels = labels.iter().filter_map(|key| Some(label(key, &Name::from_text(link[*key].as_str()?))));
        (Vec::from_iter(labels).join(","), link.clone())
    });
    out.labelled(&OF_LINKS, &Vec::from_iter(links));
    let queues = Vec::from_iter(scrape.hosts.iter().filter(|_| scrape.has_own_queues()).flat_map(|host| host.queues()));
    out.labelled(&OF_QUEUES, &queues);
    fates(out, &queues);
    streams(out, scrape);
    findings(out, &scrape.findings);
}

fn findings(out: &mut Exposition, findings: &[Finding]) {
    let mut counts = std::collections::BTreeMap::<_, u64>::new();
    findings.iter().for_each(|finding| *counts.entry(finding.kind).or_default() += 1);
    out.head("findings", "What is wrong in the cluster now", "gauge");
    counts.into_iter().for_each(|(kind, count)| out.sample("findings", &label("kind", kind.as_bytes()), count));
}

fn streams(out: &mut Exposition, scrape: &Scrape) {
    let (mut totals, mut lags) = (Vec::new(), Vec::new());
    for host in scrape.hosts.iter().filter(|_| scrape.has_own_queues()) {
        let views =
            host.state.iter().flat_map(|state| state.streams().filter_map(|it| Some((it, state.queue_info(it.name)?))));
        for (view, info) in views {
            let labels = format!("{},{}", host.label, label("queue", view.name));
            lags.extend(view.stream.stored_offsets().take(STORED_OFFSETS_MAX).map(|(name, offset)| {
                (format!("{labels},{}", label("reader", name)), lag(&info, offset.saturating_add(1)))
            }));
            totals.push((labels, (*view.stream.totals(), host.readers.lag(&info))));
        }
    }
    out.labelled(&OF_STREAMS, &totals);
    out.labelled(
        &[("stream_stored_offset_lag", "Offsets after the one that is stored for the reader", |lag| *lag)],
        &lags,
    );
}

fn node(out: &mut Exposition, operator: &Operator, own: Option<&NodeReport>) {
    out.families(&OF_THIS_NODE, || own.into_iter().map(|report| ("", report)));
    out.unlabelled(&OF_THE_PROCESS, operator);
    let expiry: Family<u64> =
        ("certificate_expiry_seconds", "When this node's certificate expires, since 1970", |it| *it);
    out.families(&[expiry], || own.into_iter().filter_map(|report| Some(("", report.certificate_expiry.as_ref()?))));
    times(out, "sync_seconds", "Writes to a log, with their syncs", &operator.meters().syncs);
    times(out, "commit_seconds", "From proposing an entry here to applying it", &operator.meters().commits);
    out.head("busy_seconds_total", "Time spent on work that a virtual host does on one thread", "counter");
    for (part, nanos) in [("raft", &operator.meters().raft_nanos), ("applier", &operator.meters().applier_nanos)] {
        out.sample("busy_seconds_total", &label("part", part.as_bytes()), nanos.get() as f64 / 1e9);
    }
}

fn times(out: &mut Exposition, name: &str, help: &str, histogram: &Histogram) {
    let spelt = |(bound, count): (f64, u64)| (if bound.is_finite() { bound.to_string() } else { "+Inf".into() }, count);
    out.histogram(name, help, histogram.buckets().map(spelt), histogram.total().as_secs_f64());
}

fn cluster(out: &mut Exposition, metadata: &Metadata, nodes: &Answers<NodeReport>) {
    out.head("node_up", "Whether the member answers this node", "gauge");
    nodes
        .iter()
        .for_each(|(node, report)| out.sample("node_up", &label("node", node.as_bytes()), u8::from(report.is_some())));
    let help = "Whether the member is short of disk or memory, or has trouble with its certificate";
    out.head("alarm", help, "gauge");
    for (node, report) in nodes.iter().filter_map(|(node, it)| Some((label("node", node.as_bytes()), it.as_ref()?))) {
        let alarms = [
            ("disk", report.alarms.disk),
            ("memory", report.alarms.memory),
            ("certificate", report.certificate_alarm.is_some()),
        ];
        for (resource, is_raised) in alarms {
            out.sample("alarm", &format!("{node},resource=\"{resource}\""), u8::from(is_raised));
        }
    }
    let hosts = metadata.virtual_hosts.iter().map(|(name, host)| (&**name, host.group));
    let mut rows = Vec::new();
    for (host, group) in [(&[][..], GroupId::METADATA)].into_iter().chain(hosts) {
        let statuses = call::statuses(nodes, metadata, group);
        for (&(node, status), lag) in statuses.iter().zip(replicas::lags(&statuses)) {
            let labels = format!("{},{}", label("vhost", host), label("node", node.as_bytes()));
            let values = status
                .zip(lag)
                .map(|(it, lag)| [lag, (it.leader.as_deref() == Some(node)).into(), it.term, it.is_diverged.into()]);
            rows.extend(values.map(|values| (labels, values)));
        }
    }
    let families: [Family<[u64; 4]>; 4] = [
        ("replica_lag_entries", "Committed entries that the replica has yet to apply", |values| values[0]),
        ("replica_leader", "Whether it leads", |values| values[1]),
        ("replica_term", "Its Raft term", |values| values[2]),
        ("replica_diverged", "Whether it differs from the others, and is being repaired", |values| values[3]),
    ];
    out.labelled(&families, &rows);
}

fn fates(out: &mut Exposition, queues: &[(String, QueueInfo)]) {
    let help = "Messages that were dead-lettered, dropped, refused or kept, by reason";
    out.head("queue_fates_total", help, "counter");
    for (labels, queue) in queues {
        for ((fate, reason), count) in queue.fates.iter().map(|(fate, count)| (fate.words(), count)) {
            out.sample("queue_fates_total", &format!("{labels},fate=\"{fate}\",reason=\"{reason}\""), count);
        }
    }
}
