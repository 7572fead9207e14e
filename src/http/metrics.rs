//! `/metrics`, in Prometheus's text format.

use super::call::blocking;
use super::problem::served;
use super::{Api, Reply, replicas};
use axum::extract::{RawQuery, State};
use axum::http::header;
use axum::response::IntoResponse;
use lockstep_actors::Histogram;
use lockstep_actors::operator::{Answers, Operator};
use lockstep_protocol::machine::{Metadata, QueueInfo, Subject, Summary};
use lockstep_protocol::peer::NodeReport;
use lockstep_protocol::{GroupId, Name};
use serde_json::Value;
use std::fmt::{Display, Write};
use std::sync::Arc;

/// A metric's name without the prefix, its help text, and its reader. A name that ends in `_total` is a counter.
type Family<T> = (&'static str, &'static str, fn(&T) -> u64);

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

const OF_HOSTS: [Family<Summary>; 8] = [
    ("vhost_queues", "Queues", |host| host.queues),
    ("vhost_messages", "Messages in any state", |host| host.messages),
    ("vhost_messages_parked", "Dead letters that have yet to be rewritten and routed", |host| host.parked),
    ("vhost_messages_published_total", "Messages that entered a queue", |host| host.counters.enqueued),
    ("vhost_messages_delivered_total", "Deliveries and gets", |host| host.counters.delivered),
    ("vhost_messages_acked_total", "Messages that were acked", |host| host.counters.acked),
    ("unroutable_messages_total", "Publishes that found no queue", |host| host.unroutable),
    ("stale_acks_dropped_total", "Acks of messages that had been taken back", |host| host.stale_settlements),
];

const OF_THIS_NODE: [Family<NodeReport>; 6] = [
    ("connections", "AMQP connections to this node", |node| node.connections),
    ("channels", "Their channels", |node| node.channels),
    ("memory_used_bytes", "Resident memory", |node| node.resources.memory_used),
    ("memory_limit_bytes", "Publishers are blocked with more in use", |node| node.resources.memory_max),
    ("disk_free_bytes", "Free space beside the data", |node| node.resources.disk_free),
    ("disk_free_limit_bytes", "Publishers are blocked with less free", |node| node.resources.disk_free_min),
];

const OF_THE_PROCESS: [Family<Operator>; 7] = [
    ("actors", "Actors that are alive", |node| node.actor_count() as u64),
    ("ready", "Whether every group serves here and has a leader", |node| node.is_ready().into()),
    ("elections_total", "Elections that this node has won", |node| node.meters().elections.get()),
    ("digest_mismatches_total", "Replicas that were found to differ", |node| node.meters().digest_mismatches.get()),
    ("failed_audits_total", "Checkpoints at which a counter was wrong", |node| node.meters().failed_audits.get()),
    ("deferrals_total", "Times that costly requests were put behind others", |node| node.meters().deferrals.get()),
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

#[derive(Default)]
struct Exposition(String);

/// Answers even without a majority, which is when the metrics are needed most.
pub(super) async fn get(State(api): State<Arc<Api>>, RawQuery(query): RawQuery) -> Reply {
    let (nodes, mut summaries, mut states) = (api.operator.nodes().await, Vec::new(), Vec::new());
    let has_queues = query.is_none_or(|query| query.split('&').all(|pair| pair != "queues=false"));
    let metadata = served(api.operator.metadata()).await.unwrap_or_default();
    for (name, host) in &metadata.virtual_hosts {
        if api.operator.is_serving(host.group)
            && let Ok(Some((_, summary))) = served(api.operator.summary(host.group, false)).await
        {
            summaries.push((label("vhost", name), summary));
            if has_queues {
                states.extend(api.state(host.group, Subject::Queues).await.map(|state| (label("vhost", name), state)));
            }
        }
    }
    let links = super::links::all(&api.operator, &metadata).await.into_iter().map(|link| {
        let labels = ["vhost", "kind", "name", "src_queue", "src_exchange", "dest_queue", "dest_exchange"];
        let labels = labels.iter().filter_map(|key| Some(label(key, &Name::from_text(link[*key].as_str()?))));
        (Vec::from_iter(labels).join(","), link)
    });
    let links: Vec<_> = links.collect();
    let write = move || {
        let mut out = Exposition::default();
        out.node(&api.operator, &nodes);
        out.cluster(&metadata, &nodes);
        out.families(&OF_HOSTS, || summaries.iter().map(|(labels, summary)| (&**labels, summary)));
        out.families(&OF_LINKS, || links.iter().map(|(labels, link)| (&**labels, link)));
        let queues = states.iter().flat_map(|(host, state)| {
            let labels = move |name: &Name| format!("{host},{}", label("queue", name));
            state.queue_names().filter_map(move |name| Some((labels(name), state.queue_info(name)?)))
        });
        let queues: Vec<_> = queues.collect();
        out.families(&OF_QUEUES, || queues.iter().map(|(labels, queue)| (&**labels, queue)));
        out.fates(&queues);
        out.0
    };
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], blocking(write).await).into_response())
}

impl Exposition {
    fn node(&mut self, operator: &Operator, nodes: &Answers<NodeReport>) {
        let own = || nodes.iter().filter(|(name, _)| *name == operator.settings().name).flat_map(|(_, report)| report);
        self.families(&OF_THIS_NODE, || own().map(|report| ("", report)));
        self.families(&OF_THE_PROCESS, || [("", operator)].into_iter());
        let expiry: Family<u64> =
            ("certificate_expiry_seconds", "When this node's certificate expires, since 1970", |it| *it);
        self.families(&[expiry], || own().filter_map(|report| Some(("", report.certificate_expiry.as_ref()?))));
        self.histogram("sync_seconds", "Writes to a log, with their syncs", &operator.meters().syncs);
        self.histogram("commit_seconds", "From proposing an entry here to applying it", &operator.meters().commits);
    }

    fn cluster(&mut self, metadata: &Metadata, nodes: &Answers<NodeReport>) {
        self.head("node_up", "Whether the member answers this node", "gauge");
        nodes.iter().for_each(|(node, report)| {
            self.sample("node_up", &label("node", node.as_bytes()), u8::from(report.is_some()))
        });
        let help = "Whether the member is short of disk or memory, or has trouble with its certificate";
        self.head("alarm", help, "gauge");
        for (node, report) in nodes.iter().filter_map(|(node, it)| Some((label("node", node.as_bytes()), it.as_ref()?)))
        {
            let alarms = [
                ("disk", report.alarms.disk),
                ("memory", report.alarms.memory),
                ("certificate", report.certificate_alarm.is_some()),
            ];
            for (resource, is_raised) in alarms {
                self.sample("alarm", &format!("{node},resource=\"{resource}\""), u8::from(is_raised));
            }
        }
        let hosts = metadata.virtual_hosts.iter().map(|(name, host)| (&**name, host.group));
        let mut rows = Vec::new();
        for (host, group) in [(&[][..], GroupId::METADATA)].into_iter().chain(hosts) {
            let statuses = super::call::statuses(nodes, metadata, group);
            for (&(node, status), lag) in statuses.iter().zip(replicas::lags(&statuses)) {
                let labels = format!("{},{}", label("vhost", host), label("node", node.as_bytes()));
                let values = status.zip(lag).map(|(it, lag)| {
                    [lag, (it.leader.as_deref() == Some(node)).into(), it.term, it.is_diverged.into()]
                });
                rows.extend(values.map(|values| (labels, values)));
            }
        }
        let families: [Family<[u64; 4]>; 4] = [
            ("replica_lag_entries", "Committed entries that the replica has yet to apply", |values| values[0]),
            ("replica_leader", "Whether it leads", |values| values[1]),
            ("replica_term", "Its Raft term", |values| values[2]),
            ("replica_diverged", "Whether it differs from the others, and is being repaired", |values| values[3]),
        ];
        self.families(&families, || rows.iter().map(|(labels, values)| (&**labels, values)));
    }

    fn fates(&mut self, queues: &[(String, QueueInfo)]) {
        let help = "Messages that were dead-lettered, dropped, refused or kept, by reason";
        self.head("queue_fates_total", help, "counter");
        for (labels, queue) in queues {
            for ((fate, reason), count) in queue.fates.iter().map(|(fate, count)| (fate.words(), count)) {
                self.sample("queue_fates_total", &format!("{labels},fate=\"{fate}\",reason=\"{reason}\""), count);
            }
        }
    }

    fn families<'a, T: 'a, I: Iterator<Item = (&'a str, &'a T)>>(&mut self, all: &[Family<T>], rows: impl Fn() -> I) {
        for (name, help, read) in all {
            self.head(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
            rows().for_each(|(labels, row)| self.sample(name, labels, read(row)));
        }
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.head(name, help, "histogram");
        let mut all = 0;
        for (bound, count) in histogram.buckets() {
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            self.sample(&format!("{name}_bucket"), &label("le", bound.as_bytes()), count);
            all = count;
        }
        self.sample(&format!("{name}_sum"), "", histogram.total().as_secs_f64());
        self.sample(&format!("{name}_count"), "", all);
    }

    fn head(&mut self, name: &str, help: &str, kind: &str) {
        let _ = writeln!(self.0, "# HELP lockstep_{name} {help}.\n# TYPE lockstep_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = match labels {
            "" => writeln!(self.0, "lockstep_{name} {value}"),
            _ => writeln!(self.0, "lockstep_{name}{{{labels}}} {value}"),
        };
    }
}

fn label(name: &str, value: &[u8]) -> String {
    let text = Name::from(value).to_text();
    format!("{name}=\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}
