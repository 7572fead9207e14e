//! The hook runner: an actor between a channel and the log, which shows the channel's records to the plugins' hooks.
//!
//! All that the channel submits passes through it, in order. A refused record is replaced by a command that says so, so
//! that the refusal takes its turn among the channel's other effects. A channel that no hook concerns has none.

mod appends;
mod exchanges;
mod items;
mod screening;

use super::{Client, Role};
use crate::runtime::{Address, Behaviour, Guard, spawn};
use crate::shared::hooks::Principal;
use crate::shared::mailboxes::ToChannel;
use crate::shared::plugin_router::PluginRouter;
use crate::shared::replica::Batch;
use items::Item;
use lockstep_protocol::log::{ChannelCommand, Sender, put_command, put_sender};
use parking_lot::Mutex;
use std::sync::Arc;

/// What has been submitted while the hook runner was busy. It is all taken at once.
#[derive(Default)]
struct Waiting {
    parts: Vec<Vec<u8>>,
    guards: Vec<Guard>,
}

/// A channel's handle to its hook runner. Dropping it ends the actor, after all that has been submitted.
pub(super) struct HookRunnerHandle {
    waiting: Arc<Mutex<Waiting>>,
    address: Address<ToHookRunner>,
}

enum ToHookRunner {
    Pass,
    End,
}

struct HookRunner {
    client: Arc<Client>,
    principal: Arc<Principal>,
    channel: Address<ToChannel>,
    myself: Address<ToHookRunner>,
    waiting: Arc<Mutex<Waiting>>,
    /// The sender as of the last record that was written.
    sender: Sender,
    router: PluginRouter,
    /// The hook runner has submitted a change of topology that this node may not have applied.
    is_behind: bool,
    /// How many transactions the channel has submitted.
    transactions: u64,
    has_ended: bool,
}

impl HookRunnerHandle {
    pub fn start(client: &Arc<Client>, channel: &Address<ToChannel>, sender: Sender) -> Option<Self> {
        let (hooks, role) = (&client.context.plugins.hooks, client.login.role);
        let is_authorized = role.is_user() && !hooks.authorizers.is_empty() || client.login.authority.asks_backend();
        let is_intercepted = role != Role::Plugin && !hooks.interceptors.is_empty();
        if !is_authorized && !is_intercepted && hooks.exchange_types.is_empty() {
            return None;
        }
        let (client, channel, waiting) = (client.clone(), channel.clone(), Arc::<Mutex<Waiting>>::default());
        let (supervisor, shared) = (client.replica.supervisors.channel.clone(), waiting.clone());
        let address = spawn(Some(&supervisor), move |myself| HookRunner {
            principal: Principal::new(&client.login.user, &client.login.virtual_host, role.remote()),
            waiting: shared,
            router: PluginRouter::default(),
            is_behind: false,
            transactions: 0,
            has_ended: false,
            client,
            channel,
            myself,
            sender,
        });
        Some(Self { waiting, address })
    }

    /// Queues a batch. It is charged to its own client, so that a slow plugin holds up no other publisher.
    pub fn submit(&self, client: &Client, mut batch: Batch) {
        let mut waiting = self.waiting.lock();
        if waiting.parts.is_empty() {
            self.address.send(ToHookRunner::Pass);
        }
        waiting.guards.push(Box::new(client.requests.take(batch.parts.iter().map(Vec::capacity).sum())));
        waiting.guards.append(&mut batch.guards);
        waiting.parts.append(&mut batch.parts);
    }
}

impl Drop for HookRunnerHandle {
    fn drop(&mut self) {
        self.address.send(ToHookRunner::End);
    }
}

impl Behaviour for HookRunner {
    type Message = ToHookRunner;

    async fn handle(&mut self, message: ToHookRunner) {
        if let ToHookRunner::End = message {
            self.has_ended = true;
            return self.myself.stop(None);
        }
        let Waiting { parts, guards } = std::mem::take(&mut *self.waiting.lock());
        let mut items = items::read(parts);
        self.ask_backend(&mut items).await;
        self.authorize(&mut items).await;
        self.intercept(&mut items).await;
        self.send_replies(&mut items);
        // A publish has to be routed by the bindings that were made just before it.
        for run in items.chunk_by_mut(|earlier, later| !earlier.changes_routes() || later.changes_routes()) {
            self.route(run).await;
            self.submit(run).await;
            self.is_behind |= run.last().is_some_and(Item::changes_routes);
        }
        self.client.submit(Batch::default().guarded(guards));
    }
}

impl HookRunner {
    async fn submit(&mut self, items: &[Item]) {
        let replica = &self.client.replica;
        for records in items::write(items, &mut self.sender) {
            // Acks alone must pass whatever the publishers are doing.
            if items.iter().any(|item| item.message().is_some() || matches!(item.content, items::Content::Append(_))) {
                replica.publish_budget.wait_for_room().await;
            }
            self.client.submit(Batch::charged(records, &replica.publish_budget));
        }
    }
}

/// Ends the channel if the hook runner dies, since records may have been lost with it.
impl Drop for HookRunner {
    fn drop(&mut self) {
        if !self.has_ended {
            self.channel.send(ToChannel::Dismissed);
            let mut records = Vec::new();
            put_sender(&mut records, self.sender);
            put_command(&mut records, ChannelCommand::Dismiss);
            self.client.submit(Batch::of_records(records));
        }
    }
}
