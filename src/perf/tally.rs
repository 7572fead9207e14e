//! Counts and latencies, and how they are shown.

use hdrhistogram::Histogram;
use serde_json::{Value, json};
use std::time::Duration;

#[derive(Clone)]
pub(super) struct Tally {
    pub sent: u64,
    pub confirmed: u64,
    pub nacked: u64,
    pub received: u64,
    /// The latencies in microseconds, from when each publish was due.
    pub confirm_latency: Histogram<u64>,
    pub delivery_latency: Histogram<u64>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    pub producing: Duration,
    pub consuming: Duration,
}

const PERCENTILES: [f64; 4] = [50.0, 95.0, 99.0, 99.9];

impl Default for Tally {
    fn default() -> Self {
        let empty = || Histogram::new(3).expect("three figures are within its range");
        Self { sent: 0, confirmed: 0, nacked: 0, received: 0, confirm_latency: empty(), delivery_latency: empty() }
    }
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        (self.sent, self.confirmed) = (self.sent + other.sent, self.confirmed + other.confirmed);
        (self.nacked, self.received) = (self.nacked + other.nacked, self.received + other.received);
        self.confirm_latency += &other.confirm_latency;
        self.delivery_latency += &other.delivery_latency;
    }

    fn counts(&self) -> [(&'static str, u64); 4] {
        [("sent", self.sent), ("confirmed", self.confirmed), ("nacked", self.nacked), ("received", self.received)]
    }

    fn latencies(&self) -> impl Iterator<Item = (&'static str, [f64; 4])> {
        let measured = [("confirm", &self.confirm_latency), ("delivery", &self.delivery_latency)];
        let millis =
            |histogram: &Histogram<u64>| PERCENTILES.map(|it| histogram.value_at_percentile(it) as f64 / 1000.0);
        measured.into_iter().filter(|(_, it)| !it.is_empty()).map(move |(name, histogram)| (name, millis(histogram)))
    }

    /// Formats the rates and latencies. The consumers may have run for longer than the producers.
    pub fn line(&self, Times { producing, consuming }: Times) -> String {
        let counts =
            self.counts().into_iter().filter(|(name, count)| *count > 0 || ["sent", "received"].contains(name));
        let seconds = |name| if name == "received" { consuming } else { producing }.as_secs_f64().max(1e-6);
        let rates = counts.map(|(name, count)| format!("{name} {:.0}/s", count as f64 / seconds(name)));
        let latencies = self.latencies().map(|(name, millis)| {
            format!("{name} p50/95/99/99.9 {} ms", millis.map(|millis| format!("{millis:.2}")).join("/"))
        });
        rates.chain(latencies).collect::<Vec<_>>().join(", ")
    }

    /// Formats the counts and times that the rates come from.
    pub fn extent(&self, Times { producing, consuming }: Times) -> String {
        format!("{} sent in {producing:.2?}, {} received in {consuming:.2?}", self.sent, self.received)
    }

    pub fn json(&self, Times { producing, consuming }: Times) -> Value {
        let mut summary =
            json!({ "seconds": producing.max(consuming).as_secs_f64(), "sending_seconds": producing.as_secs_f64() });
        for (name, count) in self.counts() {
            summary[name] = count.into();
        }
        for (name, millis) in self.latencies() {
            let named = PERCENTILES.iter().zip(millis).map(|(percentile, millis)| (format!("p{percentile}"), millis));
            summary[format!("{name}_ms")] = named.collect();
        }
        summary
    }
}
