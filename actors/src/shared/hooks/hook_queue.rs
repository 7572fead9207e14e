//! The queues in which calls to a hook wait for their plugin.

use crate::runtime::{Address, Budget, Watched};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;

const TIMEOUT_DEFAULT: Duration = Duration::from_secs(3);

/// The most items in one call of a hook. A call has to be bounded, since the timeout is for each call.
pub(crate) const BATCH_MAX: usize = 1024;

/// A plugin's state in the broker, which outlives its restarts.
pub(crate) struct PluginSlot {
    pub name: &'static str,
    pub state: Watched<SlotState>,
    pub threads: Budget,
}

#[derive(Default)]
pub(crate) struct SlotState {
    pub timeout: Duration,
    pub address: Option<Address<ToHost>>,
    /// The plugin's first start has ended, well or badly.
    pub has_tried: bool,
    /// How many calls the plugin has answered, in all its runs.
    pub answered: u64,
    /// The node is stopping, and waits for the plugin no longer.
    pub is_closed: bool,
    /// Why the plugin is down, or what it has reported.
    pub trouble: Option<String>,
}

pub(crate) struct HookQueue<T> {
    slot: Arc<PluginSlot>,
    calls: Mutex<VecDeque<(Vec<T>, Caller<T>)>>,
}

type Caller<T> = oneshot::Sender<Vec<T>>;

/// The callers whose items share a batch, each with how many of them are its own.
pub(crate) struct Callers<T>(Arc<PluginSlot>, Vec<(usize, Caller<T>)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the plugin '{0}' failed, or did not answer in time")]
pub struct Unanswered(&'static str);

/// An item that knows its place in the batch, so that its verdict reaches its caller even if a hook sorts the batch.
pub(crate) trait Item: Send + 'static {
    fn place(&mut self) -> &mut usize;
}

impl PluginSlot {
    pub fn new(name: &'static str) -> Self {
        let slot = Self { name, state: Watched::default(), threads: Budget::new(THREADS_MAX) };
        slot.state.update(|state| state.timeout = TIMEOUT_DEFAULT);
        slot
    }

    pub fn timeout(&self) -> Duration {
        self.state.read(|state| state.timeout)
    }

    /// Resolves once the plugin has answered nobody for its timeout. A plugin that is only busy is waited for.
    async fn stalled(&self) {
        loop {
            let (seen, limit) = self.state.read(|state| (state.answered, state.timeout));
            let changed =
                self.state.wait(|state| (state.is_closed || state.answered != seen).then_some(state.is_closed));
            if tokio::time::timeout(limit, changed).await.unwrap_or(true) {
                return;
            }
        }
    }

    pub fn wake(&self) {
        self.state.read(|state| state.address.iter().for_each(|address| address.send(ToHost::Work)));
    }
}

impl<T: Item> HookQueue<T> {
    pub(crate) fn new(slot: Arc<PluginSlot>) -> Self {
        Self { slot, calls: Mutex::default() }
    }

    pub fn plugin(&self) -> &'static str {
        self.slot.name
    }

    /// Returns the items in order, once the hook has seen them. After an unanswered batch, the rest are not tried.
    pub async fn call_all(&self, items: Vec<T>) -> impl Iterator<Item = Result<T, Unanswered>> + use<T> {
        let (count, mut items, mut answered) = (items.len(), items.into_iter(), Vec::new());
        while answered.len() < count
            && let Ok(mut batch) = self.call_batch(items.by_ref().take(BATCH_MAX).collect()).await
        {
            answered.append(&mut batch);
        }
        answered.into_iter().map(Ok).chain(std::iter::repeat_n(Unanswered(self.slot.name), count).map(Err)).take(count)
    }

    pub async fn call(&self, item: T) -> Result<T, Unanswered> {
        Ok(self.call_batch(vec![item]).await?.remove(0))
    }

    async fn call_batch(&self, batch: Vec<T>) -> Result<Vec<T>, Unanswered> {
        let (caller, answer) = oneshot::channel();
        self.calls.lock().push_back((batch, caller));
        self.slot.wake();
        let answer = tokio::select! {
            biased;
            answer = answer => answer.ok(),
            () = self.slot.stalled() => None,
        };
        answer.ok_or_else(|| {
            // While the plugin is down, nothing else would free the calls that have timed out.
            self.calls.lock().retain(|(_, caller)| !caller.is_closed());
            Unanswered(self.slot.name)
        })
    }

    /// Takes the oldest call, and those behind it for as long as the batch stays within `merged_max` items.
    pub(crate) fn take(&self, merged_max: usize) -> Option<(Vec<T>, Callers<T>)> {
        let (mut calls, mut batch, mut callers) = (self.calls.lock(), Vec::new(), Vec::new());
        while let Some((mut items, caller)) =
            calls.pop_front_if(|(items, _)| batch.is_empty() || batch.len() + items.len() <= merged_max)
        {
            if !caller.is_closed() {
                callers.push((items.len(), caller));
                batch.append(&mut items);
            }
        }
        batch.iter_mut().enumerate().for_each(|(place, item)| *item.place() = place);
        (!batch.is_empty()).then(|| (batch, Callers(self.slot.clone(), callers)))
    }
}

impl<T: Item> Callers<T> {
    pub fn answer(self, mut batch: Vec<T>) {
        for place in 0..batch.len() {
            while let own = *batch[place].place()
                && own != place
            {
                batch.swap(place, own);
            }
        }
        self.0.state.update(|state| state.answered += 1);
        let mut items = batch.into_iter();
        for (count, caller) in self.1 {
            let _ = caller.send(items.by_ref().take(count).collect());
        }
    }
}

pub(crate) enum ToHost {
    Start,
    /// Some hook may have a call waiting.
    Work,
    /// The guard is dropped once the plugin's stop hook has ended.
    Stop(oneshot::Sender<()>),
}

/// The most threads for one plugin. It uses one at a time, and the rest are those that its earlier runs still block.
pub(crate) const THREADS_MAX: usize = 16;
