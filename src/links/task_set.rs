//! A task for each entry of a map that changes over time.

use lockstep_actors::plugin::Result;
use std::collections::BTreeMap;
use tokio::{sync::watch, task::JoinSet};

/// The latest value for a task. `None` asks the task to finish.
pub(super) type Updates<V> = watch::Receiver<Option<V>>;

/// The running tasks. Dropping the set aborts them.
pub(super) struct TaskSet<K, V, S> {
    start: S,
    jobs: BTreeMap<K, watch::Sender<Option<V>>>,
    tasks: JoinSet<(K, Result)>,
}

impl<K, V, S, F> TaskSet<K, V, S>
where
    K: Clone + Ord + Send + 'static,
    V: PartialEq,
    S: Fn(&K, Updates<V>) -> F,
    F: Future<Output = Result> + Send + 'static,
{
    pub fn new(start: S) -> Self {
        Self { start, jobs: BTreeMap::new(), tasks: JoinSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn assign(&mut self, mut wanted: BTreeMap<K, V>) {
        for (key, sender) in &self.jobs {
            let new = wanted.remove(key);
            if *sender.borrow() != new {
                sender.send_replace(new);
            }
        }
        for (key, job) in wanted {
            let (sender, jobs) = watch::channel(Some(job));
            let task = (self.start)(&key, jobs);
            self.jobs.insert(key.clone(), sender);
            self.tasks.spawn(async move { (key, task.await) });
        }
    }

    /// Waits for a task to finish. It may have missed a new value, so call [`Self::assign`] again afterwards.
    pub async fn next_finished(&mut self) -> Result {
        let Some(ended) = self.tasks.join_next().await else { return std::future::pending().await };
        let (key, result) = ended?;
        self.jobs.remove(&key);
        result
    }
}
