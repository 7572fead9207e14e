//! A plugin's actor: it holds the state, and calls the hooks one at a time.

use super::aside::aside;
use super::context::fail;
use super::hooks::Handler;
use super::{Context, Plugin, Result};
use crate::BoxFuture;
use crate::handles::Opener;
use crate::runtime::{Address, Behaviour, Exit, spawn};
use crate::shared::context::Context as Node;
use crate::shared::hooks::{PluginSlot, ToHost};
use ractor::ActorCell;
use std::sync::Arc;
use std::time::Duration;

const START_TIMEOUT: Duration = Duration::from_secs(60);

struct Host<P: Plugin> {
    node: Arc<Node>,
    myself: Address<ToHost>,
    slot: Arc<PluginSlot>,
    handlers: Arc<[Handler<P>]>,
    config: P::Config,
    /// The plugin's state, which is absent until it has started, and once it has failed.
    state: Option<P>,
}

pub(super) fn start<P: Plugin>(
    parent: &ActorCell,
    node: Arc<Node>,
    slot: Arc<PluginSlot>,
    handlers: Arc<[Handler<P>]>,
    config: P::Config,
) -> ActorCell {
    let host = spawn(Some(parent), move |myself| Host { node, myself, slot, handlers, config, state: None });
    host.send(ToHost::Start);
    ActorCell::clone(&host)
}

impl<P: Plugin> Host<P> {
    async fn start(&mut self) -> Result {
        let (root, virtual_host) = (ActorCell::clone(&self.myself), crate::handles::VIRTUAL_HOST.into());
        let opener = Opener { context: self.node.clone(), root, is_plugin: true, virtual_host };
        let (context, config) = (Context { name: P::NAME, slot: self.slot.clone(), opener }, self.config.clone());
        let limit = START_TIMEOUT.max(self.slot.timeout());
        // A start that keeps failing must go on showing, so only one that succeeds clears the last failure.
        let failure = self.slot.state.read(|state| state.trouble.clone());
        self.run("its start", limit, Box::pin(async { P::start(context, config).await })).await?;
        self.slot.state.update(|state| {
            (state.address, state.has_tried) = (Some(self.myself.clone()), true);
            state.trouble.take_if(|trouble| Some(&*trouble) == failure.as_ref());
        });
        self.slot.wake();
        Ok(())
    }

    async fn run(&mut self, what: &str, limit: Duration, code: BoxFuture<'static, Result<P>>) -> Result {
        let done = tokio::time::timeout(limit, aside(&*self.node.platform, &self.slot.threads, code)).await;
        self.state = Some(done.map_err(|_| format!("{what} took longer than {limit:?}"))??);
        Ok(())
    }

    async fn stop(&mut self) -> Result {
        self.work().await?;
        let Some(state) = self.state.take() else { return Ok(()) };
        aside(&*self.node.platform, &self.slot.threads, Box::pin(async { P::stop(state).await })).await
    }

    /// Calls each hook at most once, so that none starves another.
    async fn work(&mut self) -> Result {
        let mut has_worked = false;
        for handler in self.handlers.clone().iter() {
            if self.state.is_some()
                && let Some(turn) = handler(&self.node)
                && let Some(state) = self.state.take()
            {
                self.run("a hook", self.slot.timeout(), turn(state)).await?;
                has_worked = true;
            }
        }
        if has_worked {
            self.myself.send(ToHost::Work);
        }
        Ok(())
    }
}

impl<P: Plugin> Behaviour for Host<P> {
    type Message = ToHost;

    async fn handle(&mut self, message: ToHost) {
        let result = match message {
            ToHost::Start => self.start().await,
            ToHost::Work => self.work().await,
            ToHost::Stop(_guard) => self.stop().await,
        };
        if let Err(error) = result {
            fail(&self.slot, &self.myself, error);
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        if let Some(crash) = exit.crash {
            fail(&self.slot, &self.myself, crash);
        }
    }
}
