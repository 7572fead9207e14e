//! Routes for the overview of the cluster, and for its nodes.

use super::call::{Call, Host, done};
use super::{Problem, Reply, json::joined, login::Rank, rates::Flow};
use crate::input::Object;
use lockstep_protocol::log::MetadataCommand;
use lockstep_protocol::machine;
use lockstep_protocol::peer::NodeReport;
use serde_json::{Value, json};

/// The RabbitMQ version to report, by which tools choose their routes.
pub(super) const RABBITMQ_VERSION: &str = "4.2.0";

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    counts: machine::Totals,
    queues: u64,
    exchanges: u64,
    unroutable: u64,
    parked: u64,
    flow: Flow,
}

impl Totals {
    /// Adds up the virtual hosts that are serving, so that an outage of one does not hide the rest.
    pub async fn of(call: &Call, hosts: &[Host]) -> Self {
        let operator = &call.api.operator;
        let is_serving = |host: &Host| operator.is_serving(host.group) && call.is_served_anywhere(host.group);
        let (serving, others): (Vec<_>, Vec<_>) = hosts.iter().cloned().partition(is_serving);
        call.left_out.lock().extend(others.into_iter().map(|host| host.name));
        let summaries = call.read_each(&serving, |host| operator.summary(host.group, false)).await;
        summaries.into_iter().fold(Self::default(), |sum, (host, (_, summary))| Self {
            counts: sum.counts + summary.totals,
            queues: sum.queues + summary.queues,
            exchanges: sum.exchanges + summary.exchanges + 1,
            unroutable: sum.unroutable + summary.unroutable,
            parked: sum.parked + summary.parked,
            flow: sum.flow.plus(Flow::since(call.api.rates.past(host.group).as_ref(), None, summary.counters)),
        })
    }

    pub fn depth(&self) -> Value {
        json!({
            "messages": self.counts.messages(),
            "messages_ready": self.counts.ready,
            "messages_delayed": self.counts.delayed,
            "messages_unacknowledged": self.counts.unacked,
            "messages_dlx": self.counts.undelivered,
            "messages_parked": self.parked,
        })
    }

    pub fn message_stats(&self) -> Value {
        joined(self.flow.describe(), json!({ "drop_unroutable": self.unroutable }))
    }
}

pub(super) async fn get(call: Call) -> Reply {
    let totals = Totals::of(&call, &call.hosts_seen_by(Rank::Monitoring).await?).await;
    let (operator, version) = (&call.api.operator, env!("CARGO_PKG_VERSION"));

    let (connections, channels) = match call.caller.is(Rank::Monitoring) {
        true => call.reports().fold((0, 0), |sum, (_, it)| (sum.0 + it.connections, sum.1 + it.channels)),
        false => {
            call.connections(false).await?.iter().fold((0, 0), |sum, (_, it)| (sum.0 + 1, sum.1 + it.channel_count))
        }
    };
    let listeners = call.reports().filter(|_| call.caller.is(Rank::Monitoring)).flat_map(|(node, report)| {
        report.listeners.iter().map(move |(protocol, address)| {
            json!({ "node": node, "protocol": protocol, "ip_address": address.ip(), "port": address.port() })
        })
    });
    let exchange_types = operator.extensions().exchange_types.into_iter();
    let exchange_types = exchange_types.map(|name| json!({ "name": name, "description": "", "enabled": true }));
    call.one(json!({
        "product_name": "Lockstep",
        "product_version": version,
        "rabbitmq_version": RABBITMQ_VERSION,
        "management_version": RABBITMQ_VERSION,
        "erlang_version": "",
        "erlang_full_version": "",
        "cluster_name": operator.cluster_name(),
        "node": operator.settings().name,
        "rates_mode": "basic",
        "statistics_db_event_queue": 0,
        "exchange_types": Value::from_iter(exchange_types),
        "listeners": Value::from_iter(listeners),
        "alarms": super::health::alarms(&call, None),
        "message_stats": totals.message_stats(),
        "queue_totals": totals.depth(),
        "object_totals": {
            "connections": connections, "channels": channels, "consumers": totals.counts.consumers,
            "queues": totals.queues, "exchanges": totals.exchanges,
        },
    }))
}

pub(super) async fn nodes(call: Call) -> Reply {
    call.list(call.nodes.iter().map(describe_node))
}

pub(super) async fn node(call: Call) -> Reply {
    let name = call.name("name");
    let found = call.nodes.iter().find(|(node, _)| node.as_bytes() == &*name);
    call.one(found.map(describe_node).ok_or_else(|| Problem::missing(format!("no node '{name}'")))?)
}

fn describe_node((name, report): &(String, Option<NodeReport>)) -> Value {
    let is_drained = report.as_ref().is_some_and(|report| report.is_drained);
    let known = json!({ "name": name, "type": "disc", "running": report.is_some(), "being_drained": is_drained, "partitions": [] });
    let Some(report) = report else { return known };
    let reported = json!({
        "version": report.version,
        "os_pid": report.process_id.to_string(),
        "uptime": report.uptime_millis,
        "mem_used": report.resources.memory_used,
        "mem_limit": report.resources.memory_max,
        "mem_alarm": report.alarms.memory,
        "disk_free": report.resources.disk_free,
        "disk_free_limit": report.resources.disk_free_min,
        "disk_free_alarm": report.alarms.disk,
        "certificate_expiry": report.certificate_expiry,
        "certificate_alarm": report.certificate_alarm,
        "sockets_used": report.connections,
        "sockets_total": report.connections_max,
        "enabled_plugins": [],
        "rates_mode": "basic",
        // Some tools need these fields, which mean nothing here.
        "run_queue": 0, "processors": 0, "fd_total": 0, "proc_total": 0,
    });
    joined(known, reported)
}

pub(super) async fn cluster_name(call: Call) -> Reply {
    call.one(json!({ "name": call.api.operator.cluster_name() }))
}

pub(super) async fn rename(call: Call, body: Object) -> Reply {
    call.register(&[MetadataCommand::ClusterName(Some(body.name("name")?.to_text()))]).await.and(done())
}

/// Answers with an empty list, for things that tools ask about and Lockstep does not have.
pub(super) async fn nothing(call: Call) -> Reply {
    call.list::<Value>([])
}
