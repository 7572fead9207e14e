//! The task that samples the cluster into the history, and the rates that requests read from it.

use super::history::{History, INTERVAL_MILLIS, Scope, WHOLE};
use super::statistics::{self, Figure, Statistics, Windows};
use crate::clock::wall_millis;
use lockstep_actors::operator::{Answers, Operator};
use lockstep_protocol::GroupId;
use lockstep_protocol::peer::{ConnectionReport, NodeReport, Process};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

/// How long after a request these are sampled at each interval: clients, exchanges and remote virtual hosts.
const INTEREST_MILLIS: u64 = 60_000;

/// How long one virtual host may hold up the sampling of the others.
const HOST_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Rates {
    history: Arc<Mutex<History>>,
    /// The start, also in milliseconds since 1970, so that setting the clock does not disturb a rate.
    started: (Instant, u64),
    hosts_asked_at: AtomicU64,
    clients_asked_at: AtomicU64,
}

impl Default for Rates {
    fn default() -> Self {
        let started = (Instant::now(), wall_millis());
        // Everything needs a first sample, so the start counts as a request.
        Self { history: Arc::default(), started, hosts_asked_at: started.1.into(), clients_asked_at: 0.into() }
    }
}

impl Rates {
    /// Returns the current figures of something that is sampled, with their rates and the samples asked for.
    pub fn statistics(&self, place: (Scope, u64), figures: &[Figure], windows: &Windows) -> Statistics {
        match place.0 {
            Scope::Host(_) | Scope::Exchanges(_) => self.hosts_asked_at.store(self.now(), Relaxed),
            Scope::Connections(_) | Scope::Channels(_) => self.clients_asked_at.store(self.now(), Relaxed),
            Scope::Node(_) => {}
        }
        let window = |column: usize| windows.of(figures[column].1);
        Statistics::new(figures, self.history.lock().trends(place, self.now(), &values(figures), window))
    }

    /// Returns what gives each of the figures as it was so long ago, if the samples reach that far back.
    pub fn earlier(
        &self,
        place: (Scope, u64),
        figures: &[Figure],
        age_millis: u64,
    ) -> Option<impl Fn(&str) -> u64 + use<>> {
        let values = self.history.lock().at(place, self.now().checked_sub(age_millis)?)?;
        let named = Vec::from_iter(figures.iter().map(|(name, ..)| *name).zip(values));
        Some(move |wanted: &str| named.iter().find(|(name, _)| *name == wanted).map_or(0, |(_, value)| *value))
    }

    /// Never returns.
    pub async fn sample(&self, operator: &Operator) {
        let (mut applied, mut history_bytes) = (BTreeMap::new(), 0);
        loop {
            *operator.meters().process.lock() =
                spawn_blocking(move || process(history_bytes)).await.unwrap_or_default();
            let groups = BTreeSet::from_iter(operator.metadata().await.groups());
            let is_recent = |asked_at: &AtomicU64| self.now() < asked_at.load(Relaxed) + INTEREST_MILLIS;
            let samples_all = is_recent(&self.hosts_asked_at) || self.now() % INTEREST_MILLIS < INTERVAL_MILLIS;
            applied.retain(|group, _| groups.contains(group));
            for &group in groups.iter().filter(|group| samples_all || operator.status(**group).is_some()) {
                self.sample_host(operator, group, applied.entry(group).or_default()).await;
            }
            if samples_all {
                self.sample_exchanges(operator).await;
            }
            let (nodes, samples_clients) = (operator.nodes().await, is_recent(&self.clients_asked_at));
            self.sample_nodes(operator, &nodes, samples_clients).await;
            let members = BTreeSet::from_iter(nodes.iter().map(|(node, _)| key(node)));
            let stays = move |scope| match scope {
                Scope::Host(group) => groups.contains(&group),
                Scope::Node(node) | Scope::Exchanges(node) => members.contains(&node),
                Scope::Connections(node) | Scope::Channels(node) => samples_clients && members.contains(&node),
            };
            history_bytes = self.change(move |history| history.trim(stays)).await as u64;
            sleep(Duration::from_millis(INTERVAL_MILLIS - self.now() % INTERVAL_MILLIS + 1)).await;
        }
    }

    /// `applied` is the log index of the last sample.
    async fn sample_host(&self, operator: &Operator, group: GroupId, applied: &mut Option<u64>) {
        if operator.status(group).is_some_and(|status| status.is_serving && Some(status.applied) == *applied) {
            return self.history.lock().repeat(Scope::Host(group), self.now());
        }
        if applied.is_some() && !operator.is_serving(group) {
            return;
        }
        let Ok(Some((index, summary))) = timeout(HOST_TIMEOUT, operator.summary(group, true)).await else { return };
        let now = self.now();
        *applied = Some(index);
        self.change(move |history| {
            let queues = summary.of_queues.iter();
            let queues = queues.map(|(id, counters, totals)| (id.0, values(&statistics::of_queue(*counters, *totals))));
            history.record(Scope::Host(group), now, queues.chain([(WHOLE, values(&statistics::of_host(&summary)))]));
        })
        .await;
    }

    async fn sample_exchanges(&self, operator: &Operator) {
        for (node, routed) in operator.routed().await {
            let (scope, now, Some(routed)) = (Scope::Exchanges(key(&node)), self.now(), routed) else { continue };
            let rows = routed.into_iter();
            let rows = rows.map(|(group, name, it)| (key((group.0, &*name)), values(&statistics::of_exchange(it))));
            self.change(move |history| history.record(scope, now, rows)).await;
        }
    }

    async fn sample_nodes(&self, operator: &Operator, nodes: &Answers<NodeReport>, with_clients: bool) {
        for (node, report) in nodes.iter().filter_map(|(node, report)| Some((key(node), report.as_ref()?))) {
            self.history.lock().record(Scope::Node(node), self.now(), [(WHOLE, values(&statistics::of_node(report)))]);
        }
        if !with_clients {
            return;
        }
        for (node, reports) in operator.connections(nodes, true).await {
            let (node, now, Some(reports)) = (key(&node), self.now(), reports) else { continue };
            self.change(move |history| {
                let connections =
                    reports.iter().map(|it| (client_key(it, None), values(&statistics::of_connection(it))));
                history.record(Scope::Connections(node), now, connections);
                let channels = reports.iter().flat_map(|report| {
                    let channels = report.channels.iter();
                    channels
                        .map(|it| (client_key(report, Some(it.number)), values(&statistics::of_channel(&it.traffic))))
                });
                history.record(Scope::Channels(node), now, channels);
            })
            .await;
        }
    }

    /// Changes the history on a blocking thread, since the work grows with the number of queues.
    async fn change<T: Send + 'static>(&self, change: impl FnOnce(&mut History) -> T + Send + 'static) -> T {
        let history = self.history.clone();
        match spawn_blocking(move || change(&mut history.lock())).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => std::future::pending().await,
        }
    }

    fn now(&self) -> u64 {
        self.started.1 + self.started.0.elapsed().as_millis() as u64
    }
}

/// Returns the key under which the history knows something.
pub(super) fn key(name: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}

/// Returns the key of a connection, or of one of its channels.
pub(super) fn client_key(ConnectionReport { facts, .. }: &ConnectionReport, channel: Option<u16>) -> u64 {
    key((facts.remote, facts.local, facts.opened_wall_millis, channel))
}

fn values(figures: &[Figure]) -> Vec<u64> {
    figures.iter().map(|(.., value)| *value).collect()
}

fn process(history_bytes: u64) -> Process {
    Process {
        files_open: std::fs::read_dir("/dev/fd").map_or(0, |files| files.count() as u64),
        // Asking for no more than there is changes nothing, and returns the limit.
        files_max: rlimit::increase_nofile_limit(0).unwrap_or(0),
        processors: std::thread::available_parallelism().map_or(1, |count| count.get() as u64),
        history_bytes,
    }
}
