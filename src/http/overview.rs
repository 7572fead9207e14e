//! Routes for the overview of the cluster.

use super::call::{Call, Host, done};
use super::history::{FINE_MILLIS, KEPT_MILLIS, Scope, Trend, WHOLE};
use super::statistics::{self, Kind, Statistics};
use super::{RABBITMQ_VERSION, Reply, json::joined, login::Rank, nodes};
use crate::input::Object;
use lockstep_protocol::log::MetadataCommand;
use lockstep_protocol::machine;
use serde_json::{Value, json};

#[derive(Default)]
pub(super) struct Totals {
    counts: machine::Totals,
    queues: u64,
    exchanges: u64,
    parked: u64,
    statistics: Statistics,
}

impl Totals {
    /// Adds up the virtual hosts that are serving, so that an outage of one does not hide the rest.
    pub async fn of(call: &Call, hosts: &[Host]) -> Self {
        let operator = &call.api.operator;
        let is_serving = |host: &Host| operator.is_serving(host.group) && call.is_served_anywhere(host.group);
        let (serving, others): (Vec<_>, Vec<_>) = hosts.iter().cloned().partition(is_serving);
        call.left_out.lock().extend(others.into_iter().map(|host| host.name));
        let summaries = call.read_each(&serving, |host| operator.summary(host.group, false)).await;
        if summaries.is_empty() {
            let zeros = statistics::of_host(&machine::Summary::default());
            return Self {
                statistics: Statistics::new(&zeros, vec![Trend::default(); zeros.len()]),
                ..Self::default()
            };
        }
        summaries.into_iter().fold(Self::default(), |sum, (host, (_, summary))| Self {
            counts: sum.counts + summary.totals,
            queues: sum.queues + summary.queues,
            exchanges: sum.exchanges + summary.exchanges + 1,
            parked: sum.parked + summary.parked,
            statistics: sum
                .statistics
                .plus(call.statistics((Scope::Host(host.group), WHOLE), &statistics::of_host(&summary))),
        })
    }

    pub fn depth(&self) -> Value {
        let more = json!({
            "messages_delayed": self.counts.delayed,
            "messages_dlx": self.counts.undelivered,
            "messages_parked": self.parked,
        });
        joined(self.statistics.describe(Kind::Lengths), more)
    }

    pub fn message_stats(&self) -> Value {
        self.statistics.describe(Kind::Messages)
    }
}

pub(super) async fn get(call: Call) -> Reply {
    let hosts = call.hosts_seen_by(Rank::Monitoring).await?;
    let totals = Totals::of(&call, &hosts).await;
    let (operator, version) = (&call.api.operator, env!("CARGO_PKG_VERSION"));

    let is_seen = |group| hosts.iter().any(|host| host.group == group);
    let readers = call.reports().flat_map(|(_, it)| &it.readers).filter(|((group, _), _)| is_seen(*group));
    let readers: u64 = readers.map(|(_, (count, _))| count).sum();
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
    let of_nodes = call.reports().map(|(node, report)| nodes::statistics(&call, node, report));
    let of_nodes = of_nodes.fold(Statistics::default(), Statistics::plus);
    // What the nodes count covers every virtual host.
    let of_channels = call.caller.is(Rank::Monitoring).then(|| of_nodes.describe(Kind::Messages));
    let retention = [FINE_MILLIS / 1000, KEPT_MILLIS / 1000];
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
        "sample_retention_policies": { "global": retention, "basic": retention, "detailed": retention },
        "disable_stats": call.flag("disable_stats"),
        "enable_queue_totals": call.flag("enable_queue_totals"),
        "default_queue_type": "classic",
        "is_op_policy_updating_enabled": true,
        "cluster_tags": {},
        "node_tags": {},
        "statistics_db_event_queue": 0,
        "exchange_types": Value::from_iter(exchange_types),
        "listeners": Value::from_iter(listeners),
        "alarms": super::health::alarms(&call, None),
        "message_stats": joined(totals.message_stats(), of_channels.unwrap_or_default()),
        "churn_rates": of_nodes.describe(Kind::Churn),
        "queue_totals": totals.depth(),
        "object_totals": {
            "connections": connections, "channels": channels, "consumers": totals.counts.consumers + readers,
            "queues": totals.queues, "exchanges": totals.exchanges,
        },
    }))
}

pub(super) async fn version() -> axum::Json<&'static str> {
    axum::Json(RABBITMQ_VERSION)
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
