//! Message rates, worked out from the machines' counters and earlier samples of them.

use lockstep_actors::operator::Operator;
use lockstep_protocol::machine::{Counters, Summary};
use lockstep_protocol::{GroupId, QueueId};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep, timeout};

/// The time between samples. A rate is measured from the sample before the last, so over one to two intervals.
const INTERVAL: Duration = Duration::from_secs(5);

/// How long after a request other nodes are sampled too, which costs a forwarded request each time.
const INTEREST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Rates {
    samples: Mutex<BTreeMap<GroupId, [Past; 2]>>,
    last_asked: Mutex<Option<Instant>>,
}

#[derive(Clone)]
pub(super) struct Past {
    taken: Instant,
    sample: Arc<Sample>,
}

struct Sample {
    applied: u64,
    total: Counters,
    /// Each queue's counters by id, without the queues that have counted nothing.
    queues: Vec<(QueueId, Counters)>,
}

/// Counters with their rates: enqueued, delivered, acked and returned.
#[derive(Clone, Copy, Default)]
pub(super) struct Flow([(u64, f64); 4]);

impl Rates {
    pub async fn sample(&self, operator: &Operator) {
        loop {
            let (metadata, mut samples) = (operator.metadata().await, BTreeMap::new());
            let is_wanted = self.last_asked.lock().is_some_and(|asked| asked.elapsed() < INTEREST);
            for group in metadata.groups().filter(|group| is_wanted || operator.status(*group).is_some()) {
                let last = self.samples.lock().get(&group).map(|[_, last]| last.clone());
                let applied = operator.status(group).filter(|status| status.is_serving).map(|status| status.applied);
                let sample = match last.as_ref().filter(|last| Some(last.sample.applied) == applied) {
                    Some(unchanged) => Some(unchanged.sample.clone()),
                    None if !operator.is_serving(group) && last.is_some() => None,
                    None => timeout(INTERVAL / 10, operator.summary(group, true)).await.ok().flatten().map(Sample::of),
                };
                let Some(now) = sample.map(|sample| Past { taken: Instant::now(), sample }) else { continue };
                samples.insert(group, [last.unwrap_or_else(|| now.clone()), now]);
            }
            *self.samples.lock() = samples;
            sleep(INTERVAL).await;
        }
    }

    pub fn past(&self, group: GroupId) -> Option<Past> {
        *self.last_asked.lock() = Some(Instant::now());
        self.samples.lock().get(&group).map(|[earlier, _]| earlier.clone())
    }
}

impl Sample {
    fn of((applied, summary): (u64, Summary)) -> Arc<Self> {
        Arc::new(Self { applied, total: summary.counters, queues: summary.of_queues })
    }
}

impl Flow {
    /// Returns the rates of one queue, or of the whole virtual host.
    pub fn since(past: Option<&Past>, queue: Option<QueueId>, now: Counters) -> Self {
        let before = past.map_or(now, |Past { sample, .. }| match queue {
            None => sample.total,
            Some(id) => {
                sample.queues.binary_search_by_key(&id, |it| it.0).map_or(Counters::default(), |at| sample.queues[at].1)
            }
        });
        let seconds = past.map_or(1.0, |past| past.taken.elapsed().as_secs_f64().max(1.0));
        let [now, before] = [now, before].map(|it| [it.enqueued, it.delivered, it.acked, it.returned]);
        Self(std::array::from_fn(|kind| (now[kind], now[kind].saturating_sub(before[kind]) as f64 / seconds)))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|kind| (self.0[kind].0 + other.0[kind].0, self.0[kind].1 + other.0[kind].1)))
    }

    /// Returns RabbitMQ's `message_stats`.
    pub fn describe(self) -> Value {
        let [enqueued, delivered, acked, returned] = self.0;
        let named = [
            ("publish", enqueued),
            ("deliver", delivered),
            ("deliver_get", delivered),
            ("ack", acked),
            ("redeliver", returned),
        ];
        let fields = named.into_iter().flat_map(|(name, (count, rate))| {
            [(name.into(), count.into()), (format!("{name}_details"), json!({ "rate": (rate * 10.0).round() / 10.0 }))]
        });
        Value::Object(fields.collect())
    }
}
