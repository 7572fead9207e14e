//! The reports that plugins make of themselves, for any node to show.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;

type Describe = Arc<dyn Fn() -> String + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Reports(Arc<Mutex<BTreeMap<(&'static str, u64), Describe>>>);

/// Keeps a [report](crate::plugin::Context::report) on show until it is dropped.
#[must_use]
pub struct Report(Reports, (&'static str, u64));

impl Reports {
    pub fn add(&self, plugin: &'static str, describe: Describe) -> Report {
        let mut all = self.0.lock();
        let key = (plugin, all.range(..(plugin, u64::MAX)).next_back().map_or(0, |((_, number), _)| number + 1));
        all.insert(key, describe);
        Report(self.clone(), key)
    }

    pub fn of(&self, plugin: &str) -> Vec<String> {
        let own =
            Vec::from_iter(self.0.lock().iter().filter(|((name, _), _)| *name == plugin).map(|(_, it)| it.clone()));
        own.into_iter().map(|describe| describe()).collect()
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let removed = self.0.0.lock().remove(&self.1);
        drop(removed);
    }
}

impl std::fmt::Debug for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Report").finish_non_exhaustive()
    }
}
