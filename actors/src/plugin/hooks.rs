//! The `Plugin` trait, and the registration of a plugin's hooks.

use super::{Context, Result};
use crate::BoxFuture;
use crate::shared::hooks::{
    Access, Component, Event, Feed, HookQueue, HookQueues, Item, Login, Objection, Parameter, PluginSlot, Publish,
    Route,
};
use std::sync::Arc;
use std::time::Duration;

/// Logins come one from each connection, so those that are waiting share a call, up to this many.
const LOGINS_PER_CALL: usize = 32;

/// The state of a plugin's actor. Each node that has the plugin runs one, and calls its hooks one at a time.
pub trait Plugin: Send + Sized + 'static {
    /// The plugin's name in the log, and in its section of the configuration file: `[plugins.NAME]`.
    const NAME: &'static str;

    /// The plugin's settings. Use `()` if it has none.
    type Config: Clone + Send + Sync + 'static;

    /// Registers the methods that the broker is to call. A hook that no plugin has costs nothing.
    fn hooks(hooks: &mut Hooks<Self>, config: &Self::Config) {
        let _ = (hooks, config);
    }

    /// Makes the plugin's state, when the node starts and after each failure. Calls to its hooks wait for this.
    fn start(context: Context, config: Self::Config) -> impl Future<Output = Result<Self>> + Send;

    /// Is called when the node shuts down, after its clients and channels have gone. It has a few seconds.
    ///
    /// It is not called when the plugin fails, or when the node is killed or dropped.
    fn stop(self) -> impl Future<Output = Result> + Send {
        async { Ok(()) }
    }
}

/// A method of the form `async fn(&mut self, batch: &mut [T]) -> Result`. You do not need to implement this.
pub trait Hook<'a, P: 'a, T: 'a>: Fn(&'a mut P, &'a mut [T]) -> <Self as Hook<'a, P, T>>::Future {
    /// What the method returns.
    type Future: Future<Output = Result> + Send + 'a;
}

impl<'a, P: 'a, T: 'a, F, R> Hook<'a, P, T> for F
where
    F: Fn(&'a mut P, &'a mut [T]) -> R,
    R: Future<Output = Result> + Send + 'a,
{
    type Future = R;
}

/// The builder with which a plugin registers its hooks.
///
/// If a hook fails, panics or takes too long, all of its batch is refused and the plugin is restarted.
pub struct Hooks<P> {
    pub(super) slot: Arc<PluginSlot>,
    pub(super) queues: HookQueues,
    pub(super) handlers: Vec<Handler<P>>,
}

/// Returns the next call that is waiting for one hook.
pub(super) type Handler<P> = Box<dyn Fn(&crate::shared::context::Context) -> Option<Turn<P>> + Send + Sync>;

/// One call of a hook. It owns the state meanwhile, so that it can run on another thread.
pub(super) type Turn<P> = Box<dyn FnOnce(P) -> BoxFuture<'static, Result<P>> + Send>;

impl<P: Plugin> Hooks<P> {
    /// Adds a hook that sees each publish before it enters the log, and may change or refuse it.
    pub fn intercept(&mut self, hook: impl for<'a> Hook<'a, P, Publish> + Send + Sync + 'static) -> &mut Self {
        let hook_queue = self.hook_queue(1, hook);
        self.queues.interceptors.push(hook_queue);
        self
    }

    /// Adds an exchange type, whose name begins with `x-`. The hook chooses the queues of each message.
    pub fn exchange_type(
        &mut self,
        name: impl Into<String>,
        hook: impl for<'a> Hook<'a, P, Route> + Send + Sync + 'static,
    ) -> &mut Self {
        let hook_queue = self.hook_queue(1, hook);
        self.queues.exchange_types.push((name.into(), hook_queue));
        self
    }

    /// Adds a hook that decides on logins, ahead of the broker's own users.
    pub fn authenticate(&mut self, hook: impl for<'a> Hook<'a, P, Login> + Send + Sync + 'static) -> &mut Self {
        let hook_queue = self.hook_queue(LOGINS_PER_CALL, hook);
        self.queues.authenticators.push(hook_queue);
        self
    }

    /// Adds a hook that sees what each logged-in user is about to do, and may deny it.
    pub fn authorize(&mut self, hook: impl for<'a> Hook<'a, P, Access> + Send + Sync + 'static) -> &mut Self {
        let hook_queue = self.hook_queue(LOGINS_PER_CALL, hook);
        self.queues.authorizers.push(hook_queue);
        self
    }

    /// Adds a hook that gets the broker's events in order. The plugin's other hooks wait while it runs.
    pub fn events(&mut self, hook: impl for<'a> Hook<'a, P, Event> + Send + Sync + 'static) -> &mut Self {
        let (feed, hook) = (Arc::new(Feed::new(self.slot.clone())), Arc::new(hook));
        self.queues.followers.push(feed.clone());
        self.handlers.push(Box::new(move |node| {
            let events = feed.take(node.directory.read(|directory| directory.metadata.clone()))?;
            Some(turn(hook.clone(), events, drop))
        }));
        self
    }

    /// Claims the runtime parameters of a component, which [`Context::parameters`] then returns.
    ///
    /// `check` sees each parameter before it is set. It runs on the node's own threads, so it must not block.
    pub fn parameters(
        &mut self,
        component: impl Into<String>,
        check: fn(&Parameter) -> std::result::Result<(), Objection>,
    ) -> &mut Self {
        self.queues.components.push(Component { plugin: P::NAME, name: component.into(), check });
        self
    }

    /// Lets policies have keys that begin with `prefix`. The broker refuses an unknown key, as a likely typo.
    pub fn policy_keys(&mut self, prefix: impl Into<String>) -> &mut Self {
        self.queues.policy_prefixes.push(prefix.into());
        self
    }

    /// Sets how long the broker waits for any of this plugin's hooks, from 1 ms to an hour. The default is 3 s.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.slot.state.update(|state| state.timeout = timeout);
        self
    }

    fn hook_queue<T: Item>(
        &mut self,
        merged_max: usize,
        hook: impl for<'a> Hook<'a, P, T> + Send + Sync + 'static,
    ) -> Arc<HookQueue<T>> {
        let (hook_queue, hook) = (Arc::new(HookQueue::new(self.slot.clone())), Arc::new(hook));
        let calls = hook_queue.clone();
        self.handlers.push(Box::new(move |_| {
            let (batch, callers) = calls.take(merged_max)?;
            Some(turn(hook.clone(), batch, |batch| callers.answer(batch)))
        }));
        hook_queue
    }
}

impl<P> std::fmt::Debug for Hooks<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}

fn turn<P: Plugin, T: Send + 'static>(
    hook: Arc<impl for<'a> Hook<'a, P, T> + Send + Sync + 'static>,
    mut batch: Vec<T>,
    finish: impl FnOnce(Vec<T>) + Send + 'static,
) -> Turn<P> {
    Box::new(move |mut state| {
        Box::pin(async move {
            let call: BoxFuture<Result> = Box::pin(hook(&mut state, &mut batch));
            call.await?;
            finish(batch);
            Ok(state)
        })
    })
}
