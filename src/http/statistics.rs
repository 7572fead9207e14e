//! The figures that have a rate and a history, under RabbitMQ's names and in its JSON.

use super::history::{INTERVAL_MILLIS, KEPT_MILLIS, Trend, Window};
use super::{Problem, Reply};
use lockstep_protocol::machine::{Counters, Routed, Summary, Totals};
use lockstep_protocol::peer::{Activity, ConnectionReport, NodeReport, Traffic};
use serde_json::{Value, json};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Lengths,
    Messages,
    Data,
    Resources,
    Churn,
}

/// The start of the query parameters that ask for the samples of each [`Kind`].
const PARAMETERS: [&str; 5] = ["lengths", "msg_rates", "data_rates", "node_stats", "node_stats"];

pub(super) type Figure = (&'static str, Kind, u64);

/// The samples that a request asks for, of each [`Kind`].
#[derive(Clone, Copy, Default)]
pub(super) struct Windows([Option<Window>; 5]);

#[derive(Default)]
pub(super) struct Statistics(Vec<(&'static str, Kind, Trend)>);

pub(super) fn of_queue(counters: Counters, totals: Totals) -> [Figure; 8] {
    [
        ("publish", Kind::Messages, counters.enqueued),
        ("deliver", Kind::Messages, counters.delivered),
        ("deliver_get", Kind::Messages, counters.delivered),
        ("ack", Kind::Messages, counters.acked),
        ("redeliver", Kind::Messages, counters.returned),
        ("messages", Kind::Lengths, totals.messages()),
        ("messages_ready", Kind::Lengths, totals.ready),
        ("messages_unacknowledged", Kind::Lengths, totals.unacked),
    ]
}

pub(super) fn of_host(summary: &Summary) -> Vec<Figure> {
    [&of_queue(summary.counters, summary.totals)[..], &[("drop_unroutable", Kind::Messages, summary.unroutable)]]
        .concat()
}

pub(super) fn of_node(report @ NodeReport { traffic, .. }: &NodeReport) -> [Figure; 14] {
    [
        ("mem_used", Kind::Resources, report.resources.memory_used),
        ("disk_free", Kind::Resources, report.resources.disk_free),
        ("fd_used", Kind::Resources, report.process.files_open),
        ("sockets_used", Kind::Resources, report.connections),
        ("connection_created", Kind::Churn, traffic[Activity::ConnectionOpened]),
        ("connection_closed", Kind::Churn, traffic[Activity::ConnectionClosed]),
        ("channel_created", Kind::Churn, traffic[Activity::ChannelOpened]),
        ("channel_closed", Kind::Churn, traffic[Activity::ChannelClosed]),
        ("queue_declared", Kind::Churn, traffic[Activity::QueueDeclared]),
        ("queue_created", Kind::Churn, traffic[Activity::QueueCreated]),
        ("queue_deleted", Kind::Churn, traffic[Activity::QueueDeleted]),
        ("confirm", Kind::Messages, traffic[Activity::Confirmed]),
        ("return_unroutable", Kind::Messages, traffic[Activity::Returned]),
        ("get_empty", Kind::Messages, traffic[Activity::GotNothing]),
    ]
}

pub(super) fn of_exchange(routed: Routed) -> [Figure; 2] {
    [("publish_in", Kind::Messages, routed.publishes), ("publish_out", Kind::Messages, routed.copies)]
}

pub(super) fn of_connection(report: &ConnectionReport) -> [Figure; 2] {
    [("recv_oct", Kind::Data, report.bytes_received), ("send_oct", Kind::Data, report.bytes_sent)]
}

pub(super) fn of_channel(traffic: &Traffic) -> [Figure; 11] {
    let counts = [
        ("publish", traffic[Activity::Published]),
        ("confirm", traffic[Activity::Confirmed]),
        ("return_unroutable", traffic[Activity::Returned]),
        ("deliver", traffic[Activity::Delivered]),
        ("deliver_no_ack", traffic[Activity::DeliveredNoAck]),
        ("get", traffic[Activity::Got]),
        ("get_no_ack", traffic[Activity::GotNoAck]),
        ("get_empty", traffic[Activity::GotNothing]),
        ("deliver_get", traffic.all_delivered()),
        ("redeliver", traffic[Activity::Redelivered]),
        ("ack", traffic[Activity::Acked]),
    ];
    counts.map(|(name, count)| (name, Kind::Messages, count))
}

impl Windows {
    /// Reads the pairs such as `lengths_age` and `lengths_incr`. As in RabbitMQ, half a pair asks for nothing.
    pub fn parse(query: &BTreeMap<String, String>) -> Reply<Self> {
        let millis = |key: String| match query.get(&key).map(|text| text.parse::<u32>()) {
            None => Ok(None),
            Some(Ok(seconds @ 1..)) => Ok(Some(u64::from(seconds) * 1000)),
            Some(_) => Err(Problem::invalid(format!("'{key}' has to be a whole number of seconds, and at least 1"))),
        };
        let mut windows = Self::default();
        for (window, name) in windows.0.iter_mut().zip(PARAMETERS) {
            *window = millis(format!("{name}_age"))?.zip(millis(format!("{name}_incr"))?).map(|(age, step)| Window {
                age_millis: age.min(KEPT_MILLIS),
                step_millis: step.next_multiple_of(INTERVAL_MILLIS),
            });
        }
        Ok(windows)
    }

    pub fn of(&self, kind: Kind) -> Option<Window> {
        self.0[kind as usize]
    }

    /// The most samples that any one figure gets.
    pub fn samples_max(&self) -> usize {
        self.0.iter().flatten().map(|it| (it.age_millis / it.step_millis) as usize + 1).max().unwrap_or(0)
    }
}

impl Statistics {
    pub fn new(figures: &[Figure], trends: Vec<Trend>) -> Self {
        let named = figures.iter().zip(trends).map(|(&(name, kind, _), trend)| {
            // A counter falls only when its node restarts.
            let is_gauge = matches!(kind, Kind::Lengths | Kind::Resources);
            (name, kind, Trend { rate: if is_gauge { trend.rate } else { trend.rate.max(0.0) }, ..trend })
        });
        Self(named.collect())
    }

    /// Adds the same figures of another object.
    pub fn plus(mut self, other: Self) -> Self {
        if self.0.is_empty() {
            return other;
        }
        self.0.iter_mut().zip(other.0).for_each(|((.., sum), (.., trend))| sum.add(trend));
        self
    }

    pub fn rate(&self, figure: &str) -> Option<f64> {
        self.0.iter().find(|(name, ..)| *name == figure).map(|(.., trend)| trend.rate)
    }

    /// Returns an object with each figure of the kind, and its `_details`.
    pub fn describe(&self, wanted: Kind) -> Value {
        let fields = self.0.iter().filter(|(_, kind, _)| *kind == wanted).flat_map(|(name, _, trend)| {
            [((*name).into(), trend.value.into()), (format!("{name}_details"), details(trend))]
        });
        Value::Object(fields.collect())
    }
}

fn details(Trend { rate, samples, .. }: &Trend) -> Value {
    // Adding zero turns -0.0 into 0.0.
    let rate = (rate * 10.0).round() / 10.0 + 0.0;
    let Some(samples) = samples else { return json!({ "rate": rate }) };
    let ((end, last), (start, first)) = (samples[0], samples[samples.len() - 1]);
    json!({
        "rate": rate,
        "avg": samples.iter().map(|(_, value)| *value as f64).sum::<f64>() / samples.len() as f64,
        "avg_rate": if end > start { (last as f64 - first as f64) * 1000.0 / (end - start) as f64 } else { 0.0 },
        "samples": Value::from_iter(samples.iter().map(|(time, value)| json!({ "sample": value, "timestamp": time }))),
    })
}
